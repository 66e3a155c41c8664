"""An embedding lookup whose gradient is the same, bit for bit, at every run on a GPU.

The usual gradient is a scatter-add, and a GPU adds to a repeated token's row in no fixed order.
Here each token's occurrences are summed first, so that no row is written twice.
"""

from functools import partial

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, PartitionSpec

from rljax.devices import sharding
from rljax.models.ops.kernels import on_each_device


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def lookup(mesh: Mesh, table: jax.Array, tokens: jax.Array) -> jax.Array:
    """[V, width] and [B, T] → [B, T, width]."""
    return table[tokens]


def _backward(mesh: Mesh, saved: tuple[jax.Array, jax.Array], dy: jax.Array) -> tuple:
    table, tokens = saved
    table_spec = sharding.spec_of(mesh, table, ("vocab", "embed"))
    vocab_axes = sharding.mesh_axes(table_spec, 0)
    width_axes = sharding.mesh_axes(table_spec, 1)
    batch_axes = sharding.mesh_axes(sharding.spec_of(mesh, tokens, ("batch", None)), 0)
    # A device that has some of the table's columns needs those columns of its peers' tokens.
    replica_axes = tuple(name for name in batch_axes if name not in width_axes)

    def local(tokens: jax.Array, dy: jax.Array) -> jax.Array:
        rows = len(table) // jax.lax.axis_size(vocab_axes)
        first = rows * jax.lax.axis_index(vocab_axes) if vocab_axes else 0
        sums = _sum_by_index(tokens.ravel() - first, jax.lax.collapse(dy, 0, 2), rows)
        return jax.lax.psum(sums, replica_axes)

    batch = replica_axes or None
    in_specs = PartitionSpec(batch), PartitionSpec(batch, None, table_spec[1])
    return on_each_device(local, mesh, in_specs, table_spec)(tokens, dy), None


lookup.defvjp(lambda mesh, table, tokens: (table[tokens], (table, tokens)), _backward)


def _sum_by_index(indices: jax.Array, values: jax.Array, rows: int) -> jax.Array:
    """[N] and [N, width] → [rows, width]. An index outside the rows adds nothing."""
    order = jnp.argsort(indices)
    indices = indices[order]
    places = jnp.arange(len(indices))

    def add_earlier(level: jax.Array, sums: jax.Array) -> jax.Array:
        """Afterwards each place has the sum of up to 2^(level + 1) values of its index."""
        earlier = places - (1 << level)
        is_same = (earlier >= 0) & (indices[earlier] == indices)
        return sums + jnp.where(is_same[:, None], sums[earlier], 0)

    sums = jax.lax.fori_loop(0, (len(indices) - 1).bit_length(), add_earlier, values[order])
    is_last = jnp.append(indices[1:] != indices[:-1], True)
    targets = jnp.where(is_last & (indices >= 0) & (indices < rows), indices, rows + places)
    zeros = jnp.zeros((rows, values.shape[1]), values.dtype)
    return zeros.at[targets].set(sums, mode="drop", unique_indices=True)
