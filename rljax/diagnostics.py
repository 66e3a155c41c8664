"""Measures of how well several rewards are used (arXiv 2605.13641), and of shortening.

`components` are the [P, G, R] terms that a method sums, for one task. NaN is missing, and a
dimension that is missing everywhere isn't one of the n.
"""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from rljax.advantages import moments

__all__ = [
    "domination",
    "eta_corr",
    "eta_eff",
    "eta_proj",
    "excess_length_reduction",
    "mean_absolute_correlation",
    "participation",
]


def eta_proj(components: ArrayLike) -> jax.Array:
    """(Σw)² / (n·Σw²), for the components' stds w: 1 if they weigh alike, 1/n if one rules."""
    flat, active = _flatten(components)
    w = moments.std(flat, 0)
    return jnp.sum(w) ** 2 / (jnp.sum(active) * jnp.sum(w * w))


def eta_corr(components: ArrayLike) -> jax.Array:
    """n / Σ|correlation matrix|: 1 if the components are uncorrelated, 1/n if they are copies."""
    n, off_diagonal = _correlations(components)
    return n / (n + off_diagonal)


def eta_eff(components: ArrayLike) -> jax.Array:
    """η_proj · η_corr. It is NaN if no component varies."""
    return eta_proj(components) * eta_corr(components)


def mean_absolute_correlation(components: ArrayLike) -> jax.Array:
    """The mean of |correlation| over pairs of different components. A constant one has 0."""
    n, off_diagonal = _correlations(components)
    return off_diagonal / jnp.maximum(n * (n - 1), 1)


def domination(advantages: ArrayLike) -> jax.Array:
    """max p, with p = |A| / Σ|A| in a group, averaged over the [P, G] groups that aren't flat."""
    shares, _ = _shares(advantages)
    return jnp.nanmean(jnp.max(shares, axis=1))


def participation(advantages: ArrayLike) -> jax.Array:
    """1 / (G·Σp²), with p = |A| / Σ|A|, averaged over the [P, G] groups that aren't flat."""
    shares, sizes = _shares(advantages)
    return jnp.nanmean(1 / (sizes * jnp.sum(shares * shares, axis=1)))


def excess_length_reduction(baseline: ArrayLike, method: ArrayLike, start: ArrayLike) -> jax.Array:
    """(L_baseline − L_method) / (L_baseline − L_start), from mean lengths (arXiv 2508.09726)."""
    return jnp.subtract(baseline, method) / jnp.subtract(baseline, start)


def _flatten(components: ArrayLike) -> tuple[jax.Array, jax.Array]:
    values = moments.unsharded(moments.as_float32(components, "components", "P", "G", "R"))
    flat = values.reshape(-1, values.shape[2])
    return flat, moments.count(flat, 0)[0] > 0


def _correlations(components: ArrayLike) -> tuple[jax.Array, jax.Array]:
    """n, and the sum of the absolute correlations off the diagonal."""
    flat, active = _flatten(components)
    covariance, variance, _ = moments.pairwise(flat)
    scale = variance * variance.T
    defined = (scale > 0) & ~jnp.eye(len(active), dtype=bool)
    correlations = covariance * jax.lax.rsqrt(jnp.where(defined, scale, 1.0))
    return jnp.sum(active), jnp.sum(jnp.where(defined, jnp.abs(correlations), 0.0))


def _shares(advantages: ArrayLike) -> tuple[jax.Array, jax.Array]:
    """Each response's p, which is NaN in a flat group, and the number of responses per group."""
    values = moments.as_float32(advantages, "advantages", "P", "G")
    sizes = jnp.abs(jnp.nan_to_num(values))
    shares = jnp.where(
        moments.std(values, 1) > 0, sizes / jnp.sum(sizes, 1, keepdims=True), jnp.nan
    )
    return shares, moments.count(values, 1)[:, 0]
