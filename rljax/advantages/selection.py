"""GFPO: sample many responses, and learn from the best few (arXiv 2508.09726)."""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from rljax.advantages import moments
from rljax.advantages.baselines import grpo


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
