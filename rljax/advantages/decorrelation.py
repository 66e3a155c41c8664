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
    """The running covariance of the rewards, which `whiten` and `rdpo` take and return."""

    covariance: jax.Array  # [R, R]
    estimated: jax.Array  # [R, R]: whether the entry has been estimated from a batch yet.
    calls: jax.Array  # The number of batches so far.


def gdpo(
    rewards: ArrayLike, weights: ArrayLike | None = None, *, axis_name: AxisName = None
) -> jax.Array:
    """Computes GDPO's advantages, which standardise each reward in its group before summing.

    With z = (r − group mean) / group std for each reward, and s = Σ weight·z,
    A = (s − batch mean) / batch std. Source: arXiv 2601.05242.

    Args:
        rewards: [P, G, R], for P prompts with G responses and R rewards. NaN is a missing reward.
        weights: [R], or [P, R] for weights that depend on the prompt. By default they are all 1.
        axis_name: the mapped axis that splits the batch's prompts, as under `shard_map`.

    Returns:
        [P, G] advantages, which are 0 for a response that has no reward.
    """
    return combine(z_scores(rewards), weights, axis_name=axis_name)


def maq(
    rewards: ArrayLike, *, beta: float = 1.0, recenter: bool = False, axis_name: AxisName = None
) -> jax.Array:
    """Computes the magnitude-aware quantile (MAQ) score of each reward in its group.

    Between a group's n sorted rewards, gap = log(1 + difference / (β·s)), where s is that reward's
    interquartile range over the batch (or else its std, or else 1). With u the share of the gaps
    that lie below a response, its score is Φ⁻¹((0.5 + (n − 1)·u) / n). Source: arXiv 2605.13641.

    Args:
        rewards: [P, G, R], for P prompts with G responses and R rewards. NaN is a missing reward.
        beta: β, which scales the gaps. A large one makes them nearly linear in the differences.
        recenter: whether to subtract each group's mean score.
        axis_name: the mapped axis that splits the batch's prompts, as under `shard_map`.

    Returns:
        [P, G, R] scores. Ties share a score, a constant group gives 0, and NaN stays NaN.
    """
    rewards = moments.as_float32(rewards, "rewards", "P", "G", "R")
    present = ~jnp.isnan(rewards)
    n = moments.count(rewards, 1)
    # Each response has the gap down to the next lower reward. Among ties, only the first has it.
    reward = rewards[:, :, None]
    other = rewards[:, None]
    below = jnp.max(jnp.where(other < reward, other, -jnp.inf), axis=2)
    earlier = jnp.tri(rewards.shape[1], k=-1, dtype=bool)[..., None]
    has_gap = jnp.isfinite(below) & ~jnp.any((other == reward) & earlier, axis=2)
    scale = beta * _batch_scale(moments.gather_shards(rewards, axis_name))
    gaps = jnp.log1p(jnp.where(has_gap, rewards - below, 0.0) / scale)
    total = jnp.sum(gaps, axis=1, keepdims=True)
    gaps_below = jnp.sum(jnp.where(other <= reward, gaps[:, None], 0.0), axis=2)
    u = gaps_below / jnp.where(total > 0, total, 1)
    # Φ⁻¹(p) = √2·erf⁻¹(2p − 1). JAX's reward ndtri fails on explicit mesh axes.
    scores = 2**0.5 * jax.lax.erf_inv((n - 1) * (2 * u - 1) / jnp.maximum(n, 1))
    scores = jnp.where(total > 0, scores, 0.0)
    if recenter:
        scores = moments.deviations(jnp.where(present, scores, jnp.nan), 1)
    return jnp.where(present, scores, jnp.nan)


def init_whitening(num_rewards: int) -> WhiteningState:
    """Creates the state for `whiten` and `rdpo`.

    Args:
        num_rewards: R, the number of rewards.

    Returns:
        A pytree, whose [R, R] covariance starts as the identity.
    """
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
    """Decorrelates the rewards' scores by a running estimate of their covariance Σ.

    First Σ ← (1 − α)·Σ + α·Σ_batch. An entry of Σ_batch is taken over the responses that have both
    rewards, and its first estimate replaces the starting value. Then a response that has the
    rewards S gets Σ_S^(−1/2)·A_S. Eigenvalues are floored at 1e-2, no mean is subtracted, and no
    gradient flows through Σ. Source: arXiv 2605.13641.

    Args:
        state: from `init_whitening`, or from the previous call.
        values: [P, G, R], the scores A of P prompts with G responses and R rewards. NaN is missing.
        alpha: α, the weight of each new batch in Σ.
        warmup: the number of first calls that update Σ but don't whiten.
        axis_name: the mapped axis that splits the batch's prompts, as under `shard_map`.

    Returns:
        The [P, G, R] whitened values, in which NaN stays NaN, and the new state.
    """
    values = moments.as_float32(values, "values", "P", "G", "R")
    size = values.shape[2]
    if state.covariance.shape != (size, size):
        raise ValueError(f"the state is for {len(state.covariance)} rewards, not {size}")
    values = moments.gather_shards(values, axis_name)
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
    return moments.local_shard(whitened.reshape(values.shape), axis_name), state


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
    """Computes RDPO's advantages, which decorrelate the rewards before summing them.

    A = `combine(whiten(maq(rewards)), weights)`. Source: arXiv 2605.13641.

    Args:
        state: from `init_whitening`, or from the previous call.
        rewards: [P, G, R], for P prompts with G responses and R rewards. NaN is a missing reward.
        weights: [R], or [P, R] for weights that depend on the prompt. By default they are all 1.
        beta: β, which scales the gaps. A large one makes them nearly linear in the differences.
        recenter: whether to subtract each group's mean score.
        alpha: α, the weight of each new batch in Σ.
        warmup: the number of first calls that update Σ but don't whiten.
        axis_name: the mapped axis that splits the batch's prompts, as under `shard_map`.

    Returns:
        The [P, G] advantages, and the new state.
    """
    scores = maq(rewards, beta=beta, recenter=recenter, axis_name=axis_name)
    whitened, state = whiten(state, scores, alpha=alpha, warmup=warmup, axis_name=axis_name)
    return combine(whitened, weights, axis_name=axis_name), state


def z_scores(rewards: ArrayLike) -> jax.Array:
    """Standardises each reward in its group.

    z = (r − group mean) / group std. Source: arXiv 2601.05242.

    Args:
        rewards: [P, G, R], for P prompts with G responses and R rewards. NaN is a missing reward.

    Returns:
        [P, G, R] scores, in which NaN stays NaN.
    """
    rewards = moments.as_float32(rewards, "rewards", "P", "G", "R")
    return jnp.where(jnp.isnan(rewards), jnp.nan, moments.standardize(rewards, 1))


def combine(
    components: ArrayLike, weights: ArrayLike | None = None, *, axis_name: AxisName = None
) -> jax.Array:
    """Sums each response's weighted components, and standardises the sums over the batch.

    With s = Σ weight·component, A = (s − batch mean) / batch std. Source: arXiv 2601.05242.

    Args:
        components: [P, G, R], such as the result of `z_scores` or `whiten`. NaN is missing.
        weights: [R], or [P, R] for weights that depend on the prompt. By default they are all 1.
        axis_name: the mapped axis that splits the batch's prompts, as under `shard_map`.

    Returns:
        [P, G] advantages. A response that has no component enters no statistic, and gets 0.
    """
    terms = _weighted(moments.as_float32(components, "components", "P", "G", "R"), weights)
    sums = jnp.where(jnp.all(jnp.isnan(terms), axis=2), jnp.nan, jnp.nansum(terms, axis=2))
    return moments.local_shard(
        moments.standardize(moments.gather_shards(sums, axis_name), None), axis_name
    )


def _weighted(components: jax.Array, weights: ArrayLike | None) -> jax.Array:
    if weights is None:
        return components
    weights = jnp.asarray(weights, jnp.float32)
    prompts, _, size = components.shape
    if weights.shape not in ((size,), (prompts, size)):
        raise ValueError(
            f"weights must be [{size}] or [{prompts}, {size}], not {list(weights.shape)}"
        )
    scaled = jnp.nan_to_num(components) * weights[..., None, :]
    return jnp.where(jnp.isnan(components), jnp.nan, scaled)


def _batch_scale(rewards: jax.Array) -> jax.Array:
    """Returns each reward's interquartile range over the batch, or else its std, or else 1."""
    flat = moments.unsharded(rewards).reshape(-1, rewards.shape[2])
    ordered = jnp.nan_to_num(jnp.sort(flat, axis=0))
    positions = jnp.array([[0.25], [0.75]]) * jnp.maximum(moments.count(flat, 0) - 1, 0)
    low, high = (
        jnp.take_along_axis(ordered, rounded(positions).astype(int), axis=0)
        for rounded in (jnp.floor, jnp.ceil)
    )
    # Interpolating in this form gives a range of exactly 0 where the values are equal.
    first, third = low + (positions % 1) * (high - low)
    std = moments.std(flat, 0)[0]
    return jnp.where(third > first, third - first, jnp.where(std > 0, std + moments.EPS, 1.0))


def _inverse_roots(covariance: jax.Array, active: jax.Array) -> jax.Array:
    """Returns [N, R, R] matrices: Σ_S^(−1/2) on each [N, R] subset S, and the identity off it."""
    inside = active[:, :, None] & active[:, None, :]
    values, vectors = jnp.linalg.eigh(jnp.where(inside, covariance, jnp.eye(len(covariance))))
    scales = jax.lax.rsqrt(jnp.maximum(values, _SMALLEST_EIGENVALUE))
    return jnp.einsum("nik,nk,njk->nij", vectors, scales, vectors, precision="highest")
