"""The built-in advantage estimators and losses, as plug-ins. A user's are written in the same way.

`advantage.estimator` names an estimator, which wraps the pure functions of `rljax.advantages`. It
gets the arguments that it names: `rewards` [P, G], `reward_vectors` [P, G, R], `weights` [P, R],
per-token arrays [P, G, T] and config fields, for P prompts with G responses and R rewards. The
estimators that read each reward also return the components that they summed, for the η diagnostics.

`loss.surrogate` names a loss, which wraps the pure functions of `rljax.losses`. Its arrays are
[B, T], with one response in a row. It returns each token's loss and per-token metrics, and the
learner reduces both. In its formula, A is the advantage and ρ = π / π_old.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from rljax import advantages, losses
from rljax.advantages import moments
from rljax.advantages.decorrelation import WhiteningState

# The advantages, and named arrays beside them.
EstimatorResult = tuple[jax.Array, dict[str, jax.Array]]
# Each token's loss, and the metrics.
LossResult = tuple[jax.Array, dict[str, jax.Array]]

_MAQ_SETTINGS = ("maq_beta", "recenter")
_WHITENING_SETTINGS = ("whitening_alpha", "whitening_warmup")


# The estimators.


@jax.jit
def gdpo(reward_vectors: jax.Array, weights: jax.Array) -> EstimatorResult:
    """Sums each reward's z-score in its group, and standardises the sum (arXiv 2601.05242)."""
    return _combine(advantages.z_scores(reward_vectors), weights)


@partial(jax.jit, static_argnames=_MAQ_SETTINGS)
def maq(
    reward_vectors: jax.Array, weights: jax.Array, maq_beta: float, recenter: bool
) -> EstimatorResult:
    """Computes GDPO with magnitude-aware quantiles in place of z-scores (arXiv 2605.13641)."""
    return _combine(advantages.maq(reward_vectors, beta=maq_beta, recenter=recenter), weights)


@jax.jit
def gae(
    rewards: jax.Array,
    values: jax.Array,
    mask: jax.Array,
    gamma: float,
    lam: float,
    adaptive_lam: float | None = None,
) -> EstimatorResult:
    """Computes each token's advantage by GAE, standardised over the batch, and a critic's returns.

    The reward falls on the last token that the model wrote. `adaptive_lam` is VAPO's α
    (arXiv 2504.05118): the advantages, but not the returns, then use λ = 1 − 1 / (α · length).
    """
    return _gae(_on_last_token(rewards, mask), values, mask, gamma, lam, adaptive_lam)


@jax.jit
def gae_with_kl_penalty(
    rewards: jax.Array,
    values: jax.Array,
    mask: jax.Array,
    sampler_logprobs: jax.Array,
    ref_logprobs: jax.Array,
    kl_penalty: float,
    gamma: float,
    lam: float,
    adaptive_lam: float | None = None,
) -> EstimatorResult:
    """Computes `gae` with the KL in the reward, as classic RLHF does (arXiv 1909.08593).

    Each token's reward is lowered by kl_penalty · (log π_sampler − log π_ref).
    """
    log_ratio = jnp.where(mask, sampler_logprobs - ref_logprobs, 0.0)
    token_rewards = _on_last_token(rewards, mask) - kl_penalty * log_ratio
    estimates, outputs = _gae(token_rewards, values, mask, gamma, lam, adaptive_lam)
    return estimates, outputs | {"reward_kl": log_ratio.sum() / jnp.maximum(mask.sum(), 1)}


def _on_last_token(rewards: jax.Array, mask: jax.Array) -> jax.Array:
    """Returns [P, G, T] zeros, with each of the [P, G] rewards at its response's last token."""
    is_last = mask & (jnp.cumsum(mask, axis=-1) == mask.sum(axis=-1, keepdims=True))
    return jnp.where(is_last, rewards[..., None], 0.0)


def _gae(
    token_rewards: jax.Array,
    values: jax.Array,
    mask: jax.Array,
    gamma: float,
    lam: float,
    adaptive_lam: float | None,
) -> EstimatorResult:
    shape = mask.shape
    token_rewards = token_rewards.reshape(-1, shape[-1])
    values = values.reshape(-1, shape[-1])
    mask = mask.reshape(-1, shape[-1])
    estimates, returns = advantages.gae(token_rewards, values, mask, gamma=gamma, lam=lam)
    if adaptive_lam is not None:
        lam_by_length = jnp.clip(1 - 1 / (adaptive_lam * mask.sum(axis=1)), 0, 1)
        estimates, _ = advantages.gae(token_rewards, values, mask, gamma=gamma, lam=lam_by_length)
    estimates = moments.standardize(jnp.where(mask, estimates, jnp.nan), None)
    return estimates.reshape(shape), {"returns": returns.reshape(shape)}


class _Whitening:
    """The base of estimators whose state is a running covariance of the rewards' scores."""

    @staticmethod
    def init(reward_vectors: jax.Array) -> WhiteningState:
        return advantages.init_whitening(reward_vectors.shape[-1])


class WhitenedGdpo(_Whitening):
    """GDPO, with the z-scores whitened before they are summed (arXiv 2605.13641)."""

    @staticmethod
    @partial(jax.jit, static_argnames=_WHITENING_SETTINGS)
    def update(
        state: WhiteningState,
        reward_vectors: jax.Array,
        weights: jax.Array,
        whitening_alpha: float,
        whitening_warmup: int,
    ) -> tuple[EstimatorResult, WhiteningState]:
        scores = advantages.z_scores(reward_vectors)
        scores, state = advantages.whiten(
            state, scores, alpha=whitening_alpha, warmup=whitening_warmup
        )
        return _combine(scores, weights), state


class Rdpo(_Whitening):
    """RDPO: magnitude-aware quantiles, whitened before they are summed (arXiv 2605.13641)."""

    @staticmethod
    @partial(jax.jit, static_argnames=_MAQ_SETTINGS + _WHITENING_SETTINGS)
    def update(
        state: WhiteningState,
        reward_vectors: jax.Array,
        weights: jax.Array,
        maq_beta: float,
        recenter: bool,
        whitening_alpha: float,
        whitening_warmup: int,
    ) -> tuple[EstimatorResult, WhiteningState]:
        scores = advantages.maq(reward_vectors, beta=maq_beta, recenter=recenter)
        scores, state = advantages.whiten(
            state, scores, alpha=whitening_alpha, warmup=whitening_warmup
        )
        return _combine(scores, weights), state


def _combine(scores: jax.Array, weights: jax.Array) -> EstimatorResult:
    """Returns the standardised weighted sum of [P, G, R] scores, with the terms of the sum."""
    return advantages.combine(scores, weights), {"components": scores * weights[:, None]}


ESTIMATORS_BY_NAME: dict[str, Any] = {
    "lite_ppo": jax.jit(advantages.lite_ppo),
    "grpo": jax.jit(advantages.grpo),
    "dr_grpo": jax.jit(advantages.dr_grpo),
    "rloo": jax.jit(advantages.rloo),
    "reinforce_pp": jax.jit(advantages.reinforce_pp),
    "gae": gae,
    "gdpo": gdpo,
    "maq": maq,
    "whitened_gdpo": WhitenedGdpo,
    "rdpo": Rdpo,
}


# The losses. Their argument `advantages` is an array, and hides the module of that name.


def _skips_zero_advantages(function: Any) -> Callable[..., LossResult]:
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
) -> LossResult:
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
) -> LossResult:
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
) -> LossResult:
    """Returns −clip(ρ)·A·log π, with no gradient through the clipped ratio (arXiv 2506.13585)."""
    limits = {"clip_low": clip_low, "clip_high": clip_high}
    loss = losses.cispo(logprobs, old_logprobs, advantages, **limits)
    return loss, _clip_metrics(logprobs - old_logprobs, mask, mask, **limits)


@_skips_zero_advantages
def cross_entropy(logprobs: jax.Array, advantages: jax.Array) -> LossResult:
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
