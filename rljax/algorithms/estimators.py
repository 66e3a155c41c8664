"""The estimators that `advantage.estimator` names. A user's own is written in the same way.

Those on each reward also return the components that they summed, for the η diagnostics.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from rljax import advantages
from rljax.advantages import moments
from rljax.advantages.decorrelation import WhiteningState

Result = tuple[jax.Array, dict[str, jax.Array]]

_MAQ, _WHITENING = ("maq_beta", "recenter"), ("whitening_alpha", "whitening_warmup")


def _combined(scores: jax.Array, weights: jax.Array) -> Result:
    return advantages.combine(scores, weights), {"components": scores * weights[:, None]}


@jax.jit
def gdpo(reward_vectors: jax.Array, weights: jax.Array) -> Result:
    return _combined(advantages.z_scores(reward_vectors), weights)


@partial(jax.jit, static_argnames=_MAQ)
def maq(reward_vectors: jax.Array, weights: jax.Array, maq_beta: float, recenter: bool) -> Result:
    return _combined(advantages.maq(reward_vectors, beta=maq_beta, recenter=recenter), weights)


@jax.jit
def gae(
    rewards: jax.Array,
    values: jax.Array,
    mask: jax.Array,
    gamma: float,
    lam: float,
    adaptive_lam: float | None = None,
) -> Result:
    """The reward falls on the last written token. `adaptive_lam` is VAPO's α (arXiv 2504.05118)."""
    shape = mask.shape
    values, mask = values.reshape(-1, shape[-1]), mask.reshape(-1, shape[-1])
    lengths = mask.sum(axis=1)
    is_last = mask & (jnp.cumsum(mask, axis=1) == lengths[:, None])
    rewards = jnp.where(is_last, rewards.reshape(-1, 1), 0.0)
    gains, returns = advantages.gae(rewards, values, mask, gamma=gamma, lam=lam)
    if adaptive_lam is not None:
        by_length = jnp.clip(1 - 1 / (adaptive_lam * lengths), 0, 1)
        gains, _ = advantages.gae(rewards, values, mask, gamma=gamma, lam=by_length)
    gains = moments.standardize(jnp.where(mask, gains, jnp.nan), None)
    return gains.reshape(shape), {"returns": returns.reshape(shape)}


class _Whitening:
    @staticmethod
    def init(reward_vectors: jax.Array) -> WhiteningState:
        return advantages.init_whitening(reward_vectors.shape[-1])


class WhitenedGdpo(_Whitening):
    @staticmethod
    @partial(jax.jit, static_argnames=_WHITENING)
    def update(
        state: WhiteningState,
        reward_vectors: jax.Array,
        weights: jax.Array,
        whitening_alpha: float,
        whitening_warmup: int,
    ) -> tuple[Result, WhiteningState]:
        scores = advantages.z_scores(reward_vectors)
        scores, state = advantages.whiten(
            state, scores, alpha=whitening_alpha, warmup=whitening_warmup
        )
        return _combined(scores, weights), state


class Rdpo(_Whitening):
    @staticmethod
    @partial(jax.jit, static_argnames=_MAQ + _WHITENING)
    def update(
        state: WhiteningState,
        reward_vectors: jax.Array,
        weights: jax.Array,
        maq_beta: float,
        recenter: bool,
        whitening_alpha: float,
        whitening_warmup: int,
    ) -> tuple[Result, WhiteningState]:
        scores = advantages.maq(reward_vectors, beta=maq_beta, recenter=recenter)
        scores, state = advantages.whiten(
            state, scores, alpha=whitening_alpha, warmup=whitening_warmup
        )
        return _combined(scores, weights), state


BY_NAME: dict[str, Any] = {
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
