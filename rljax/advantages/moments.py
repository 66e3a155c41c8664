"""Float32 statistics that skip missing (NaN) values and have finite gradients.

The last four functions extend them to a batch that a mapped axis splits, as `shard_map` does.
"""

from collections.abc import Hashable

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

Axis = int | tuple[int, ...] | None
AxisName = Hashable | None  # A name, or a tuple of them. The empty tuple keeps to one shard.

EPS = 1e-6


def as_float32(values: ArrayLike, name: str, *axes: str) -> jax.Array:
    """Converts to float32, and checks for one dimension per name in `axes`. None becomes NaN."""
    if not isinstance(values, jax.Array):
        values = np.asarray(values, np.float32)
    if values.ndim != len(axes):
        raise ValueError(f"{name} must have shape [{', '.join(axes)}], not {list(values.shape)}")
    return jnp.asarray(values, jnp.float32)


def count(values: jax.Array, axis: Axis) -> jax.Array:
    """Counts the values that aren't missing over `axis`, which is kept with size 1."""
    return jnp.sum(~jnp.isnan(values), axis, keepdims=True, dtype=jnp.float32)


def deviations(values: jax.Array, axis: Axis, weights: jax.Array | float = 1.0) -> jax.Array:
    """Returns the values minus their weighted mean over `axis`, and 0 where they are missing."""
    present = ~jnp.isnan(values)
    weights = jnp.where(present, weights, 0.0)
    # A mean of equal values can round to a different value. A mean of zeros can't.
    largest = jnp.max(jnp.where(present, values, -jnp.inf), axis, keepdims=True)
    shifted = jnp.where(present, values - jax.lax.stop_gradient(largest), 0.0)
    total = jnp.sum(weights, axis, keepdims=True)
    mean = jnp.sum(weights * shifted, axis, keepdims=True) / jnp.where(total > 0, total, 1.0)
    return jnp.where(present, shifted - mean, 0.0)


def std(values: jax.Array, axis: Axis, weights: jax.Array | float = 1.0) -> jax.Array:
    """Returns the standard deviation (ddof = 1) over `axis`. A weight counts as repetitions."""
    weights = jnp.where(jnp.isnan(values), 0.0, weights)
    squares = jnp.sum(weights * deviations(values, axis, weights) ** 2, axis, keepdims=True)
    variance = squares / jnp.maximum(jnp.sum(weights, axis, keepdims=True) - 1, 1)
    return jnp.where(variance > 0, jnp.sqrt(jnp.where(variance > 0, variance, 1.0)), 0.0)


def standardize(values: jax.Array, axis: Axis, weights: jax.Array | float = 1.0) -> jax.Array:
    """Returns z-scores over `axis`, and 0 where a value is missing."""
    return deviations(values, axis, weights) / (std(values, axis, weights) + EPS)


def pairwise(values: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Returns statistics of each pair of [N, R] columns, over the rows that have both values.

    The three results are [R, R]: the covariance, the first column's variance, and the row count.
    """
    both = ~jnp.isnan(values[:, :, None] + values[:, None, :])
    first = deviations(jnp.where(both, values[:, :, None], jnp.nan), 0)
    rows = jnp.sum(both, axis=0)
    degrees = jnp.maximum(rows - 1, 1)
    return jnp.sum(first * first.mT, 0) / degrees, jnp.sum(first * first, 0) / degrees, rows


def unsharded(values: jax.Array) -> jax.Array:
    """Replicates an array, since explicit mesh axes allow no sort or gather across shards."""
    sharding = jax.typeof(values).sharding
    if not any(sharding.spec):
        return values
    return jax.sharding.reshard(values, sharding.update(spec=jax.sharding.PartitionSpec()))


def check_named(axis_name: AxisName) -> None:
    """Refuses to take one shard's statistics where the whole batch's may be meant."""
    mesh = jax.sharding.get_abstract_mesh()
    split = [name for name in mesh.manual_axes if mesh.shape[name] > 1]
    if axis_name is None and split:
        raise ValueError(
            f"Inside shard_map, this would take the statistics of one shard. For the whole "
            f"batch's, pass axis_name={split[0]!r}; to keep to the shard, pass axis_name=()."
        )


def sum_shards(values: jax.Array, axis_name: AxisName) -> jax.Array:
    """Sums over the mapped axis, if there is one."""
    return values if axis_name in (None, ()) else jax.lax.psum(values, axis_name)


def gather_shards(values: jax.Array, axis_name: AxisName) -> jax.Array:
    """Concatenates every shard's groups along the first axis. Rewards are small enough for that."""
    check_named(axis_name)
    if axis_name in (None, ()):
        return values
    # Unlike a gather's result, a sum's is known to be the same on every shard.
    shards = jnp.arange(jax.lax.axis_size(axis_name)).reshape(-1, *[1] * values.ndim)  # type: ignore[arg-type]
    placed = jnp.where(shards == jax.lax.axis_index(axis_name), values, 0)
    return sum_shards(placed, axis_name).reshape(-1, *values.shape[1:])


def local_shard(values: jax.Array, axis_name: AxisName) -> jax.Array:
    """Returns this shard's groups of the whole batch, which undoes `gather_shards`."""
    if axis_name in (None, ()):
        return values
    by_shard = values.reshape(jax.lax.axis_size(axis_name), -1, *values.shape[1:])  # type: ignore[arg-type]
    return by_shard[jax.lax.axis_index(axis_name)]
