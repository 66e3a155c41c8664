"""Advantages from one scalar reward per response: GRPO, its relatives, and GFPO's selection."""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from rljax.advantages import moments
from rljax.advantages.moments import AxisName

_AXES = {"group": 1, "batch": None}


def normalize(
    rewards: ArrayLike,
    *,
    center: str = "group",
    scale: str = "group",
    eps: float = 1e-6,
    axis_name: AxisName = None,
) -> jax.Array:
    """Centres and scales rewards, with each statistic taken over the group or the whole batch.

    A = (r − mean) / (std + eps), where the std is of the raw rewards and has ddof = 1.
    Source: arXiv 2508.08221.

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
    if "batch" not in (center, scale):
        axis_name = ()  # A group's statistics need no other shard.
    rewards = moments.gather_shards(rewards, axis_name)
    centered = moments.deviations(rewards, _AXES[center])
    if scale != "none":
        divisor = moments.std(rewards, _AXES[scale]) + eps
        centered /= jnp.where(divisor > 0, divisor, 1.0)
    return moments.local_shard(centered, axis_name)


def grpo(rewards: ArrayLike) -> jax.Array:
    """Computes GRPO's advantages, which standardise each group.

    A = (r − group mean) / group std. Source: arXiv 2402.03300.

    Args:
        rewards: [P, G], for P prompts with G responses each. NaN is a missing reward.

    Returns:
        [P, G] advantages, which are 0 where the reward is missing.
    """
    return normalize(rewards, center="group", scale="group")


def lite_ppo(rewards: ArrayLike, *, axis_name: AxisName = None) -> jax.Array:
    """Computes Lite PPO's advantages, which centre on the group and scale by the batch.

    A = (r − group mean) / batch std. Source: arXiv 2508.08221.

    Args:
        rewards: [P, G], for P prompts with G responses each. NaN is a missing reward.
        axis_name: the mapped axis that splits the batch's prompts, as under `shard_map`.

    Returns:
        [P, G] advantages, which are 0 where the reward is missing.
    """
    return normalize(rewards, center="group", scale="batch", axis_name=axis_name)


def dr_grpo(rewards: ArrayLike) -> jax.Array:
    """Computes Dr. GRPO's advantages, which centre each group and don't scale it.

    A = r − group mean. Source: arXiv 2503.20783.

    Args:
        rewards: [P, G], for P prompts with G responses each. NaN is a missing reward.

    Returns:
        [P, G] advantages, which are 0 where the reward is missing.
    """
    return normalize(rewards, center="group", scale="none")


def rloo(rewards: ArrayLike) -> jax.Array:
    """Computes RLOO's advantages, whose baseline is the mean of the group's other rewards.

    A = (r − group mean)·n / (n − 1), for the n rewards that the group has.
    Source: arXiv 2402.14740.

    Args:
        rewards: [P, G], for P prompts with G responses each. NaN is a missing reward.

    Returns:
        [P, G] advantages, which are 0 where the reward is missing.
    """
    rewards = moments.as_float32(rewards, "rewards", "P", "G")
    present = moments.count(rewards, 1)
    return moments.deviations(rewards, 1) * present / jnp.maximum(present - 1, 1)


def reinforce_pp(
    rewards: ArrayLike, lengths: ArrayLike, *, axis_name: AxisName = None
) -> jax.Array:
    """Computes REINFORCE++'s advantages, which standardise over all the batch's tokens.

    A = (r − mean) / std, where each reward counts once for every token of its response. No group
    statistic is used, so G may be 1. Source: arXiv 2501.03262.

    Args:
        rewards: [P, G], for P prompts with G responses each. NaN is a missing reward.
        lengths: [P, G], each response's number of tokens.
        axis_name: the mapped axis that splits the batch's prompts, as under `shard_map`.

    Returns:
        [P, G] advantages, which are 0 where the reward is missing.
    """
    rewards = moments.as_float32(rewards, "rewards", "P", "G")
    lengths = moments.as_float32(lengths, "lengths", "P", "G")
    if lengths.shape != rewards.shape:
        raise ValueError(f"lengths have shape {lengths.shape}, but rewards {rewards.shape}")
    rewards = moments.gather_shards(rewards, axis_name)
    lengths = moments.gather_shards(lengths, axis_name)
    return moments.local_shard(moments.standardize(rewards, None, lengths), axis_name)


def select(scores: ArrayLike, k: ArrayLike) -> jax.Array:
    """Marks the k highest scores of each group.

    A NaN is never kept, and a tie goes to the lower index. Source: arXiv 2508.09726.

    Args:
        scores: [P, G], for P prompts with G responses each.
        k: an int, or [P].

    Returns:
        [P, G] booleans, true for the responses that are kept.
    """
    scores = moments.as_float32(scores, "scores", "P", "G")
    k = jnp.asarray(k)
    if k.shape not in ((), scores.shape[:1]):
        raise ValueError(f"k must be an int or have shape [{len(scores)}], not {list(k.shape)}")
    # A response's rank is the number of others that beat it.
    score = scores[:, :, None]
    other = scores[:, None, :]
    earlier = jnp.tri(scores.shape[1], k=-1, dtype=bool)
    rank = jnp.sum((other > score) | ((other == score) & earlier), axis=2)
    return (rank < k[..., None]) & ~jnp.isnan(scores)


def gfpo(rewards: ArrayLike, scores: ArrayLike, k: ArrayLike) -> tuple[jax.Array, jax.Array]:
    """Computes GFPO's advantages: GRPO's, among the k best-scoring responses of each group.

    A = (r − mean of the kept) / std of the kept, and the others get 0. A response without a reward
    is never kept. Source: arXiv 2508.09726.

    Args:
        rewards: [P, G], for P prompts with G responses each. NaN is a missing reward.
        scores: [P, G]. Pass −length to keep the shortest, or reward / length for token efficiency.
        k: how many responses to keep: an int, or [P].

    Returns:
        The advantages and the mask of kept responses, both [P, G].
    """
    rewards = moments.as_float32(rewards, "rewards", "P", "G")
    scores = moments.as_float32(scores, "scores", "P", "G")
    if scores.shape != rewards.shape:
        raise ValueError(f"scores have shape {scores.shape}, but rewards {rewards.shape}")
    keep = select(jnp.where(jnp.isnan(rewards), jnp.nan, scores), k)
    return grpo(jnp.where(keep, rewards, jnp.nan)), keep
