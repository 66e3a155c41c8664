"""The losses that `loss.surrogate` names. A user's is written in the same way.

These wrap the pure functions of `rljax.losses`. Every array is [B, T], with one response in a row.
A loss returns each token's loss and per-token metrics, and the learner reduces both. Below, A is
the advantage and ρ = π / π_old.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from rljax import losses

Result = tuple[jax.Array, dict[str, jax.Array]]  # Each token's loss, and the metrics.


def _skips_zero_advantages(function: Any) -> Callable[..., Result]:
    """Marks a loss with no gradient where A = 0, so such responses need no backward pass."""
    function.skips_zero_advantages = True
    return function


@_skips_zero_advantages
def ppo_clip(
    logprobs: jax.Array,
    old_logprobs: jax.Array,
    advantages: jax.Array,
    clip_low: float = 0.2,
    clip_high: float = 0.2,
    dual_clip: float | None = None,
) -> Result:
    """Returns −min(ρ·A, clip(ρ, 1 − clip_low, 1 + clip_high)·A) (arXiv 1707.06347)."""
    limits = {"clip_low": clip_low, "clip_high": clip_high}
    loss = losses.ppo_clip(logprobs, old_logprobs, advantages, dual_clip=dual_clip, **limits)
    return loss, _clip_metrics(logprobs - old_logprobs, advantages < 0, advantages > 0, **limits)


@_skips_zero_advantages
def gspo(
    logprobs: jax.Array,
    old_logprobs: jax.Array,
    advantages: jax.Array,
    mask: jax.Array,
    clip_low: float = 3e-4,
    clip_high: float = 4e-4,
) -> Result:
    """Returns PPO's clipped loss with one ratio for each response (arXiv 2507.18071)."""
    limits = {"clip_low": clip_low, "clip_high": clip_high}
    loss = losses.gspo(logprobs, old_logprobs, advantages, mask, segment_ids=None, **limits)
    log_ratio = jnp.mean(logprobs - old_logprobs, axis=-1, where=mask, keepdims=True)
    return loss, _clip_metrics(log_ratio, advantages < 0, advantages > 0, **limits)


@_skips_zero_advantages
def cispo(
    logprobs: jax.Array,
    old_logprobs: jax.Array,
    advantages: jax.Array,
    mask: jax.Array,
    clip_low: float = 1.0,
    clip_high: float = 4.0,
) -> Result:
    """Returns −clip(ρ)·A·log π, with no gradient through the clipped ratio (arXiv 2506.13585)."""
    limits = {"clip_low": clip_low, "clip_high": clip_high}
    loss = losses.cispo(logprobs, old_logprobs, advantages, **limits)
    return loss, _clip_metrics(logprobs - old_logprobs, mask, mask, **limits)


@_skips_zero_advantages
def cross_entropy(logprobs: jax.Array, advantages: jax.Array) -> Result:
    """Returns −A·log π, the loss of SFT, in which every trained token has A = 1."""
    return -advantages * logprobs, {}


def _clip_metrics(
    log_ratio: jax.Array,
    low_applies: jax.Array,
    high_applies: jax.Array,
    clip_low: float,
    clip_high: float,
) -> dict[str, jax.Array]:
    """Marks the tokens whose ratio is past a bound, among those to which that bound applies."""
    ratio = jnp.exp(log_ratio)
    return {
        "clip_low_fraction": low_applies & (ratio < 1 - clip_low),
        "clip_high_fraction": high_applies & (ratio > 1 + clip_high),
    }
