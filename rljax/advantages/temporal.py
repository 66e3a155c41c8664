"""Advantages for each token, from a critic's values."""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from rljax.advantages.moments import as_float32

Pair = tuple[jax.Array, jax.Array]


def gae(
    rewards: ArrayLike,
    values: ArrayLike,
    mask: ArrayLike,
    *,
    gamma: ArrayLike = 1.0,
    lam: ArrayLike = 1.0,
) -> Pair:
    """Computes generalised advantage estimates (GAE) from a critic's values.

    δ_t = r_t + γ·V_next − V_t, and A_t = δ_t + γλ·A_next. "Next" is the next token in the mask,
    and nothing follows the last. Source: arXiv 1506.02438.

    Args:
        rewards: [B, T], each token's reward, with one response in a row.
        values: [B, T], the critic's values V.
        mask: [B, T]. The tokens outside it are skipped, whatever they hold.
        gamma: the discount γ: a number, or [B].
        lam: λ: a number, or [B].

    Returns:
        The advantages A and the returns A + V. Both are [B, T], and 0 outside the mask.
    """
    rewards = as_float32(rewards, "rewards", "B", "T")
    values = as_float32(values, "values", "B", "T")
    mask = as_float32(mask, "mask", "B", "T")
    if not rewards.shape == values.shape == mask.shape:
        shapes = [list(array.shape) for array in (rewards, values, mask)]
        raise ValueError(f"rewards, values and mask must have one shape, not {shapes}")
    discount = jnp.asarray(gamma)
    trace = jnp.asarray(lam)
    if {discount.shape, trace.shape} - {(), mask.shape[:1]}:
        raise ValueError(f"gamma and lam must be numbers, or have the shape [{len(mask)}]")
    in_mask = mask != 0
    rewards = jnp.where(in_mask, rewards, 0.0)
    values = jnp.where(in_mask, values, 0.0)

    def step(following: Pair, token: tuple[jax.Array, ...]) -> tuple[Pair, jax.Array]:
        next_value, next_advantage = following
        reward, value, is_counted = token
        advantage = reward + discount * (next_value + trace * next_advantage) - value
        kept = (
            jnp.where(is_counted, value, next_value),
            jnp.where(is_counted, advantage, next_advantage),
        )
        return kept, jnp.where(is_counted, advantage, 0.0)

    zeros = jnp.zeros_like(values.sum(axis=1))
    _, advantages = jax.lax.scan(
        step, (zeros, zeros), (rewards.T, values.T, in_mask.T), reverse=True
    )
    return advantages.T, advantages.T + values
