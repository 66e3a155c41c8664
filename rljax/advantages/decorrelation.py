"""Advantages from several rewards: GDPO (arXiv 2601.05242) and RDPO (arXiv 2605.13641).

Rewards are [P, G, R], with NaN in the dimensions that a response lacks.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from rljax.advantages import moments
from rljax.advantages.moments import AxisName

_SMALLEST_EIGENVALUE = 1e-2


class WhiteningState(NamedTuple):
    covariance: jax.Array  # [R, R]
    estimated: jax.Array  # [R, R]: the entry no longer has its starting value.
    calls: jax.Array


def gdpo(
    rewards: ArrayLike, weights: ArrayLike | None = None, *, axis_name: AxisName = None
) -> jax.Array:
    """Standardises each reward in its group, sums them, and standardises that over the batch.

    Rewards are [P, G, R], weights [R] or [P, R], and the result [P, G]. Source: arXiv 2601.05242.
    """
    return combine(z_scores(rewards), weights, axis_name=axis_name)


def maq(
    rewards: ArrayLike, *, beta: float = 1.0, recenter: bool = False, axis_name: AxisName = None
) -> jax.Array:
    """Magnitude-aware quantile scores of each reward in its group. [P, G, R] → [P, G, R].

    Between a group's n sorted rewards, gap = log(1 + difference / (β·s)), where s is that reward's
    interquartile range over the batch (or else its std, or else 1). With u the share of the gaps
    that lie below a response, its score is Φ⁻¹((0.5 + (n − 1)·u) / n). Ties share a score, a
    constant group gives 0, and NaN stays NaN. `recenter` subtracts the group's mean.
    Source: arXiv 2605.13641.
    """
    rewards = moments.as_float32(rewards, "rewards", "P", "G", "R")
    present, n = ~jnp.isnan(rewards), moments.count(rewards, 1)
    own, other = rewards[:, :, None], rewards[:, None]
    below = jnp.max(jnp.where(other < own, other, -jnp.inf), axis=2)
    earlier = jnp.tri(rewards.shape[1], k=-1, dtype=bool)[..., None]
    has_gap = jnp.isfinite(below) & ~jnp.any((other == own) & earlier, axis=2)
    scale = beta * _batch_scale(moments.whole(rewards, axis_name))
    gaps = jnp.log1p(jnp.where(has_gap, rewards - below, 0.0) / scale)
    total = jnp.sum(gaps, axis=1, keepdims=True)
    u = jnp.sum(jnp.where(other <= own, gaps[:, None], 0.0), axis=2) / jnp.where(
        total > 0, total, 1
    )
    # Φ⁻¹(p) = √2·erf⁻¹(2p − 1). JAX's own ndtri fails on explicit mesh axes.
    scores = 2**0.5 * jax.lax.erf_inv((n - 1) * (2 * u - 1) / jnp.maximum(n, 1))
    scores = jnp.where(total > 0, scores, 0.0)
    if recenter:
        scores = moments.deviations(jnp.where(present, scores, jnp.nan), 1)
    return jnp.where(present, scores, jnp.nan)


def init_whitening(num_rewards: int) -> WhiteningState:
    """The state for `whiten` and `rdpo`: a pytree, whose covariance starts as the identity."""
    unseen = jnp.zeros((num_rewards, num_rewards), bool)
    return WhiteningState(jnp.eye(num_rewards, dtype=jnp.float32), unseen, jnp.int32(0))


def whiten(
    state: WhiteningState,
    values: ArrayLike,
    *,
    alpha: float = 0.1,
    warmup: int = 5,
    axis_name: AxisName = None,
) -> tuple[jax.Array, WhiteningState]:
    """Σ ← (1 − α)·Σ + α·Σ_batch, then Σ_S^(−1/2)·A_S for a response that has the rewards S.

    An entry of Σ_batch is taken over the responses that have both rewards, and its first estimate
    replaces the starting value. Eigenvalues are floored at 1e-2, and no mean is subtracted. The
    first `warmup` calls pass the values through. Values and result are [P, G, R]; no gradient
    flows through Σ. Source: arXiv 2605.13641.
    """
    values = moments.as_float32(values, "values", "P", "G", "R")
    size = values.shape[2]
    if state.covariance.shape != (size, size):
        raise ValueError(f"the state is for {len(state.covariance)} rewards, not {size}")
    values = moments.whole(values, axis_name)
    flat = moments.unsharded(values).reshape(-1, size)
    batch, _, pairs = moments.pairwise(jax.lax.stop_gradient(flat))
    blended = jnp.where(state.estimated, (1 - alpha) * state.covariance + alpha * batch, batch)
    covariance = jnp.where(pairs >= 2, blended, state.covariance)
    state = WhiteningState(covariance, state.estimated | (pairs >= 2), state.calls + 1)

    present = ~jnp.isnan(flat)
    if 2**size < len(flat):  # There are fewer subspaces than responses, so factor each once.
        bits = 1 << jnp.arange(size)
        subspaces = (jnp.arange(2**size)[:, None] & bits) > 0
        roots = _inverse_roots(covariance, subspaces)[jnp.sum(present * bits, axis=1)]
    else:
        roots = _inverse_roots(covariance, present)
    whitened = jnp.sum(roots * jnp.where(present, flat, 0.0)[:, None], axis=2)
    whitened = jnp.where(present & (state.calls > warmup), whitened, flat)
    return moments.own(whitened.reshape(values.shape), axis_name), state


def rdpo(
    state: WhiteningState,
    rewards: ArrayLike,
    weights: ArrayLike | None = None,
    *,
    beta: float = 1.0,
    recenter: bool = False,
    alpha: float = 0.1,
    warmup: int = 5,
    axis_name: AxisName = None,
) -> tuple[jax.Array, WhiteningState]:
    """`maq`, then `whiten`, then the weighted sum, standardised over the batch.

    Rewards are [P, G, R], and weights [R] or [P, R]. Returns [P, G] advantages and the new state.
    Source: arXiv 2605.13641.
    """
    scores = maq(rewards, beta=beta, recenter=recenter, axis_name=axis_name)
    whitened, state = whiten(state, scores, alpha=alpha, warmup=warmup, axis_name=axis_name)
    return combine(whitened, weights, axis_name=axis_name), state


def z_scores(rewards: ArrayLike) -> jax.Array:
    """(r − group mean) / group std for each reward, and NaN stays NaN. [P, G, R] → [P, G, R].

    Source: arXiv 2601.05242.
    """
    rewards = moments.as_float32(rewards, "rewards", "P", "G", "R")
    return jnp.where(jnp.isnan(rewards), jnp.nan, moments.standardize(rewards, 1))


def _weighted(components: jax.Array, weights: ArrayLike | None) -> jax.Array:
    if weights is None:
        return components
    weights, (prompts, _, size) = jnp.asarray(weights, jnp.float32), components.shape
    if weights.shape not in ((size,), (prompts, size)):
        raise ValueError(
            f"weights must be [{size}] or [{prompts}, {size}], not {list(weights.shape)}"
        )
    scaled = jnp.nan_to_num(components) * weights[..., None, :]
    return jnp.where(jnp.isnan(components), jnp.nan, scaled)


def combine(
    components: ArrayLike, weights: ArrayLike | None = None, *, axis_name: AxisName = None
) -> jax.Array:
    """Each response's weighted sum, standardised over the batch's responses that have any.

    Components are [P, G, R], weights [R] or [P, R], and the result [P, G].
    Source: arXiv 2601.05242.
    """
    terms = _weighted(moments.as_float32(components, "components", "P", "G", "R"), weights)
    sums = jnp.where(jnp.all(jnp.isnan(terms), axis=2), jnp.nan, jnp.nansum(terms, axis=2))
    return moments.own(moments.standardize(moments.whole(sums, axis_name), None), axis_name)


def _batch_scale(rewards: jax.Array) -> jax.Array:
    flat = moments.unsharded(rewards).reshape(-1, rewards.shape[2])
    ordered = jnp.nan_to_num(jnp.sort(flat, axis=0))
    places = jnp.array([[0.25], [0.75]]) * jnp.maximum(moments.count(flat, 0) - 1, 0)
    low, high = (
        jnp.take_along_axis(ordered, rounded(places).astype(int), axis=0)
        for rounded in (jnp.floor, jnp.ceil)
    )
    # Interpolating in this form gives a range of exactly 0 where the values are equal.
    first, third = low + (places % 1) * (high - low)
    std = moments.std(flat, 0)[0]
    return jnp.where(third > first, third - first, jnp.where(std > 0, std + moments.EPS, 1.0))


def _inverse_roots(covariance: jax.Array, active: jax.Array) -> jax.Array:
    """For [N, R] subspaces: Σ_S^(−1/2) inside each, and the identity outside."""
    inside = active[:, :, None] & active[:, None, :]
    values, vectors = jnp.linalg.eigh(jnp.where(inside, covariance, jnp.eye(len(covariance))))
    scales = jax.lax.rsqrt(jnp.maximum(values, _SMALLEST_EIGENVALUE))
    return jnp.einsum("nik,nk,njk->nij", vectors, scales, vectors, precision="highest")
