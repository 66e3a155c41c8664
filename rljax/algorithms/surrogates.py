"""The losses that `loss.surrogate` names. A user's own is written in the same way."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from rljax import losses

Result = tuple[jax.Array, dict[str, jax.Array]]


def _skipping_zero_advantages(function: Any) -> Callable[..., Result]:
    function.skips_zero_advantages = True
    return function


@_skipping_zero_advantages
def ppo_clip(
    logprobs: jax.Array,
    old_logprobs: jax.Array,
    advantages: jax.Array,
    clip_low: float = 0.2,
    clip_high: float = 0.2,
    dual_clip: float | None = None,
) -> Result:
    limits = {"clip_low": clip_low, "clip_high": clip_high}
    loss = losses.ppo_clip(logprobs, old_logprobs, advantages, dual_clip=dual_clip, **limits)
    return loss, _clipped(logprobs - old_logprobs, advantages < 0, advantages > 0, **limits)


@_skipping_zero_advantages
def gspo(
    logprobs: jax.Array,
    old_logprobs: jax.Array,
    advantages: jax.Array,
    mask: jax.Array,
    clip_low: float = 3e-4,
    clip_high: float = 4e-4,
) -> Result:
    limits = {"clip_low": clip_low, "clip_high": clip_high}
    loss = losses.gspo(logprobs, old_logprobs, advantages, mask, segment_ids=None, **limits)
    log_ratio = jnp.mean(logprobs - old_logprobs, axis=-1, where=mask, keepdims=True)
    return loss, _clipped(log_ratio, advantages < 0, advantages > 0, **limits)


@_skipping_zero_advantages
def cispo(
    logprobs: jax.Array,
    old_logprobs: jax.Array,
    advantages: jax.Array,
    mask: jax.Array,
    clip_low: float = 1.0,
    clip_high: float = 4.0,
) -> Result:
    limits = {"clip_low": clip_low, "clip_high": clip_high}
    loss = losses.cispo(logprobs, old_logprobs, advantages, **limits)
    return loss, _clipped(logprobs - old_logprobs, mask, mask, **limits)


@_skipping_zero_advantages
def cross_entropy(logprobs: jax.Array, advantages: jax.Array) -> Result:
    """A demonstration has the advantage 1."""
    return -advantages * logprobs, {}


def _clipped(
    log_ratio: jax.Array, has_low: jax.Array, has_high: jax.Array, clip_low: float, clip_high: float
) -> dict[str, jax.Array]:
    ratio = jnp.exp(log_ratio)
    return {
        "clip_low_fraction": has_low & (ratio < 1 - clip_low),
        "clip_high_fraction": has_high & (ratio > 1 + clip_high),
    }
