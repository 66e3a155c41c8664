"""Advantages from one scalar reward per response."""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from rljax.advantages import moments
from rljax.advantages.moments import AxisName

# Advantages from one scalar reward per response.

_AXES = {"group": 1, "batch": None}


def normalize(
    rewards: ArrayLike,
    *,
    center: str = "group",
    scale: str = "group",
    eps: float = 1e-6,
    axis_name: AxisName = None,
) -> jax.Array:
    """A = (r − mean) / (std + eps), with each statistic taken over the group or the batch.

    The std has ddof = 1 and is of the raw rewards. Source: arXiv 2508.08221.

    Args:
        rewards: [P, G], for P prompts with G responses each. NaN is a missing reward: it enters
            no statistic and gets advantage 0.
        center: "group" or "batch".
        scale: "group", "batch" or "none".
        eps: added to the std.
        axis_name: the mapped axis that splits the batch's prompts, as under `shard_map`.

    Returns:
        [P, G], float32. A group of equal rewards is exactly 0 when centred on the group.
    """
    if center not in _AXES:
        raise ValueError(f"center must be 'group' or 'batch', not {center!r}")
    if scale not in (*_AXES, "none"):
        raise ValueError(f"scale must be 'group', 'batch' or 'none', not {scale!r}")
    rewards = moments.as_float32(rewards, "rewards", "P", "G")
    axis_name = axis_name if "batch" in (center, scale) else ()
    rewards = moments.whole(rewards, axis_name)
    centered = moments.deviations(rewards, _AXES[center])
    if scale != "none":
        divisor = moments.std(rewards, _AXES[scale]) + eps
        centered /= jnp.where(divisor > 0, divisor, 1.0)
    return moments.own(centered, axis_name)


def grpo(rewards: ArrayLike) -> jax.Array:
    """A = (r − group mean) / group std. [P, G] → [P, G]. Source: arXiv 2402.03300."""
    return normalize(rewards, center="group", scale="group")


def lite_ppo(rewards: ArrayLike, *, axis_name: AxisName = None) -> jax.Array:
    """A = (r − group mean) / batch std. [P, G] → [P, G]. Source: arXiv 2508.08221."""
    return normalize(rewards, center="group", scale="batch", axis_name=axis_name)


def dr_grpo(rewards: ArrayLike) -> jax.Array:
    """A = r − group mean. [P, G] → [P, G]. Source: arXiv 2503.20783."""
    return normalize(rewards, center="group", scale="none")


def rloo(rewards: ArrayLike) -> jax.Array:
    """A = r − the mean of the group's other rewards. [P, G] → [P, G]. Source: arXiv 2402.14740.

    That is (r − group mean)·n/(n − 1), for the n rewards that the group has.
    """
    rewards = moments.as_float32(rewards, "rewards", "P", "G")
    present = moments.count(rewards, 1)
    return moments.deviations(rewards, 1) * present / jnp.maximum(present - 1, 1)


def reinforce_pp(
    rewards: ArrayLike, lengths: ArrayLike, *, axis_name: AxisName = None
) -> jax.Array:
    """A = (r − mean) / std over the batch's tokens: each reward counts `length` times.

    Rewards and lengths are [P, G], and so is the result. G may be 1. Source: arXiv 2501.03262.
    """
    rewards = moments.as_float32(rewards, "rewards", "P", "G")
    lengths = moments.as_float32(lengths, "lengths", "P", "G")
    if lengths.shape != rewards.shape:
        raise ValueError(f"lengths have shape {lengths.shape}, but rewards {rewards.shape}")
    rewards, lengths = (moments.whole(x, axis_name) for x in (rewards, lengths))
    return moments.own(moments.standardize(rewards, None, lengths), axis_name)


# GFPO: sample many responses, and learn from the best few (arXiv 2508.09726).


def select(scores: ArrayLike, k: ArrayLike) -> jax.Array:
    """True at the k highest of each group's [P, G] scores. `k` is an int or [P].

    A NaN is never kept, and a tie goes to the lower index. Source: arXiv 2508.09726.
    """
    scores, k = moments.as_float32(scores, "scores", "P", "G"), jnp.asarray(k)
    if k.shape not in ((), scores.shape[:1]):
        raise ValueError(f"k must be an int or have shape [{len(scores)}], not {list(k.shape)}")
    own, other = scores[:, :, None], scores[:, None, :]
    earlier = jnp.tri(scores.shape[1], k=-1, dtype=bool)
    rank = jnp.sum((other > own) | ((other == own) & earlier), axis=2)
    return (rank < k[..., None]) & ~jnp.isnan(scores)


def gfpo(rewards: ArrayLike, scores: ArrayLike, k: ArrayLike) -> tuple[jax.Array, jax.Array]:
    """GRPO within the k best-scoring responses that have a reward. The others get 0.

    Rewards and scores are [P, G]: pass −length to keep the shortest, or reward / length for token
    efficiency. Returns the advantages and the kept mask, both [P, G]. Source: arXiv 2508.09726.
    """
    rewards = moments.as_float32(rewards, "rewards", "P", "G")
    scores = moments.as_float32(scores, "scores", "P", "G")
    if scores.shape != rewards.shape:
        raise ValueError(f"scores have shape {scores.shape}, but rewards {rewards.shape}")
    keep = select(jnp.where(jnp.isnan(rewards), jnp.nan, scores), k)
    return grpo(jnp.where(keep, rewards, jnp.nan)), keep
