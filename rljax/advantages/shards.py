"""Statistics over a batch that a mapped axis splits, as `shard_map` does."""

from collections.abc import Hashable

import jax
import jax.numpy as jnp

AxisName = Hashable | None  # A name, or a tuple of them. The empty tuple keeps to one shard.


def check_named(axis_name: AxisName) -> None:
    """Refuses to take one shard's statistics where the whole batch's may be meant."""
    mesh = jax.sharding.get_abstract_mesh()
    split = [name for name in mesh.manual_axes if mesh.shape[name] > 1]
    if axis_name is None and split:
        raise ValueError(
            f"Inside shard_map, this would take the statistics of one shard. For the whole "
            f"batch's, pass axis_name={split[0]!r}; to keep to the shard, pass axis_name=()."
        )


def total(values: jax.Array, axis_name: AxisName) -> jax.Array:
    return values if axis_name in (None, ()) else jax.lax.psum(values, axis_name)


def whole(values: jax.Array, axis_name: AxisName) -> jax.Array:
    """Every shard's groups, along the first axis. Rewards are small enough to gather."""
    check_named(axis_name)
    if axis_name in (None, ()):
        return values
    # Unlike a gather's result, a sum's is known to be the same on every shard.
    places = jnp.arange(jax.lax.axis_size(axis_name)).reshape(-1, *[1] * values.ndim)  # type: ignore[arg-type]
    placed = jnp.where(places == jax.lax.axis_index(axis_name), values, 0)
    return total(placed, axis_name).reshape(-1, *values.shape[1:])


def own(values: jax.Array, axis_name: AxisName) -> jax.Array:
    """This shard's groups, of those that `whole` gave."""
    if axis_name in (None, ()):
        return values
    by_shard = values.reshape(jax.lax.axis_size(axis_name), -1, *values.shape[1:])  # type: ignore[arg-type]
    return by_shard[jax.lax.axis_index(axis_name)]
