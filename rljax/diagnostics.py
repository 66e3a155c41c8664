"""Measures of how well a method uses several rewards, and of how much it shortens responses.

`components` are the [P, G, R] terms that a method sums, for one task with P prompts, G responses
and R rewards. NaN is missing. The formulas' n counts the rewards that aren't missing everywhere.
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
    """Measures how evenly the n components contribute to their sum.

    η_proj = (Σw)² / (n·Σw²), where w is each component's std over the batch.
    Source: arXiv 2605.13641.

    Args:
        components: [P, G, R], the terms that a method sums. NaN is missing.

    Returns:
        A scalar: 1 if the components have equal stds, and 1/n if only one varies.
    """
    flat, active = _flatten(components)
    stds = moments.std(flat, 0)
    return jnp.sum(stds) ** 2 / (jnp.sum(active) * jnp.sum(stds * stds))


def eta_corr(components: ArrayLike) -> jax.Array:
    """Measures how little the n components repeat each other.

    η_corr = n / Σ|c|, summed over every entry c of the components' correlation matrix.
    Source: arXiv 2605.13641.

    Args:
        components: [P, G, R], the terms that a method sums. NaN is missing.

    Returns:
        A scalar: 1 if the components are uncorrelated, and 1/n if they are copies.
    """
    n, off_diagonal = _correlations(components)
    return n / (n + off_diagonal)


def eta_eff(components: ArrayLike) -> jax.Array:
    """Measures the components' overall efficiency.

    η_eff = η_proj·η_corr.
    Source: arXiv 2605.13641.

    Args:
        components: [P, G, R], the terms that a method sums. NaN is missing.

    Returns:
        A scalar of at most 1, which is NaN if no component varies.
    """
    return eta_proj(components) * eta_corr(components)


def mean_absolute_correlation(components: ArrayLike) -> jax.Array:
    """Measures how strongly the n components are correlated.

    It is Σ|c| / (n·(n − 1)), summed over the correlation matrix's entries c off the diagonal.
    Source: arXiv 2605.13641.

    Args:
        components: [P, G, R], the terms that a method sums. NaN is missing.

    Returns:
        A scalar from 0 to 1. A constant component's correlations count as 0.
    """
    n, off_diagonal = _correlations(components)
    return off_diagonal / jnp.maximum(n * (n - 1), 1)


def domination(advantages: ArrayLike) -> jax.Array:
    """Measures how much of a group's total advantage goes to a single response.

    It is max p, where p = |A| / Σ|A| within a group.
    Source: arXiv 2605.13641.

    Args:
        advantages: [P, G]. NaN is missing.

    Returns:
        A scalar: the mean over the groups whose advantages aren't all equal.
    """
    shares, _ = _shares(advantages)
    return jnp.nanmean(jnp.max(shares, axis=1))


def participation(advantages: ArrayLike) -> jax.Array:
    """Measures the effective share of a group's responses that carry its advantage.

    It is 1 / (G·Σp²), where p = |A| / Σ|A| within a group.
    Source: arXiv 2605.13641.

    Args:
        advantages: [P, G]. NaN is missing.

    Returns:
        A scalar: the mean over the groups whose advantages aren't all equal.
    """
    shares, sizes = _shares(advantages)
    return jnp.nanmean(1 / (sizes * jnp.sum(shares * shares, axis=1)))


def excess_length_reduction(baseline: ArrayLike, method: ArrayLike, start: ArrayLike) -> jax.Array:
    """Measures how much of a baseline's growth in response length a method avoids.

    It is (L_baseline − L_method) / (L_baseline − L_start). Source: arXiv 2508.09726.

    Args:
        baseline: the mean length after training by the baseline, such as GRPO.
        method: the mean length after training by the method.
        start: the mean length before training.

    Returns:
        The share, in the arguments' broadcast shape: 0 if the method's responses are as long as
        the baseline's, and 1 if they are as short as at the start.
    """
    return jnp.subtract(baseline, method) / jnp.subtract(baseline, start)


def _flatten(components: ArrayLike) -> tuple[jax.Array, jax.Array]:
    """Returns the components as [P·G, R], and which of the R aren't missing everywhere."""
    values = moments.unsharded(moments.as_float32(components, "components", "P", "G", "R"))
    flat = values.reshape(-1, values.shape[2])
    return flat, moments.count(flat, 0)[0] > 0


def _correlations(components: ArrayLike) -> tuple[jax.Array, jax.Array]:
    """Returns n, and the sum of the absolute correlations off the diagonal."""
    flat, active = _flatten(components)
    covariance, variance, _ = moments.pairwise(flat)
    scale = variance * variance.T
    defined = (scale > 0) & ~jnp.eye(len(active), dtype=bool)
    correlations = covariance * jax.lax.rsqrt(jnp.where(defined, scale, 1.0))
    return jnp.sum(active), jnp.sum(jnp.where(defined, jnp.abs(correlations), 0.0))


def _shares(advantages: ArrayLike) -> tuple[jax.Array, jax.Array]:
    """Returns each response's p, which is NaN in a constant group, and each group's size."""
    values = moments.as_float32(advantages, "advantages", "P", "G")
    magnitudes = jnp.abs(jnp.nan_to_num(values))
    shares = jnp.where(
        moments.std(values, 1) > 0, magnitudes / jnp.sum(magnitudes, 1, keepdims=True), jnp.nan
    )
    return shares, moments.count(values, 1)[:, 0]
