"""Runs the delta rule on every device's own rows and heads."""

from functools import partial

import jax
from jax.sharding import Mesh, PartitionSpec

from rljax.devices import sharding
from rljax.models.layer_kinds import Recurrence
from rljax.models.ops import delta_rule
from rljax.models.ops.delta_rule import States, Tokens
from rljax.models.ops.kernels import Kernels, on_each_device


def packed(
    mesh: Mesh, sizes: Recurrence, filters: jax.Array, new: Tokens, positions: jax.Array
) -> jax.Array:
    """Rows of whole sequences → [B, T, K, G, value_dim]."""
    rows, _, heads = tokens = _spec(mesh, new)
    specs = PartitionSpec(None, heads), tokens, PartitionSpec(rows)
    local = partial(delta_rule.packed, sizes)
    return on_each_device(local, mesh, specs, tokens)(filters, new, positions)


def cached(
    mesh: Mesh,
    kernels: Kernels,
    sizes: Recurrence,
    filters: jax.Array,
    new: Tokens,
    states: States,
    *per_row: jax.Array,
) -> tuple[jax.Array, States]:
    """The same for tokens that go on from a state. `per_row` is as for `delta_rule.prefill`."""
    rows, _, heads = tokens = _spec(mesh, new)
    pool = PartitionSpec(rows, heads)
    specs = PartitionSpec(None, heads), tokens, pool, *[PartitionSpec(rows)] * len(per_row)
    if new.channels.shape[1] == 1:
        local = partial(delta_rule.decode, kernels.recurrent_step, sizes)
    else:
        local = partial(delta_rule.prefill, sizes)
    results = on_each_device(local, mesh, specs, (tokens, pool))(filters, new, states, *per_row)
    # Or XLA would hold every layer's new states, and store them all at the end.
    return jax.lax.optimization_barrier(results)


def _spec(mesh: Mesh, new: Tokens) -> PartitionSpec:
    return sharding.named(mesh, new.channels.shape[:3], ("batch", None, "heads")).spec
