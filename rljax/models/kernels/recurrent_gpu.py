"""One token of the gated delta rule, as a Triton kernel that reads and writes a state once."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton

from rljax.models.kernels.tiles import Tiles


def step(
    memory: jax.Array,
    slots: jax.Array,
    queries: jax.Array,
    keys: jax.Array,
    values: jax.Array,
    decay: jax.Array,
    strength: jax.Array,
    *,
    tiles: Tiles,
    on_cpu: bool,
) -> tuple[jax.Array, jax.Array]:
    """Returns the outputs and the updated memory. `recurrent_portable.step` has the shapes.

    `key_dim` and `value_dim` must be powers of two.
    """
    slot_count, key_heads, group, key_dim, value_dim = memory.shape
    heads = key_heads * group
    tile = tiles.recurrent
    width = min(tile.block, value_dim)  # A state's columns don't depend on each other.

    by_key_head = pl.BlockSpec(
        (None, None, key_dim), lambda row, head, _: (row, jax.lax.div(head, group), 0)
    )
    by_column = pl.BlockSpec((None, None, width), lambda row, head, part: (row, head, part))
    states = pl.BlockSpec(
        (slot_count, None, key_dim, width), lambda _, head, part: (0, head, 0, part)
    )
    whole = pl.BlockSpec()
    flat_memory = memory.reshape(slot_count, heads, key_dim, value_dim)
    flat_values = values.reshape(len(slots), heads, value_dim)
    gates = [gate.reshape(len(slots), heads) for gate in (decay, strength)]
    output, flat_memory = pl.pallas_call(
        _kernel,
        grid=(len(slots), heads, value_dim // width),
        in_specs=(states, whole, by_key_head, by_key_head, by_column, whole, whole),
        out_specs=(by_column, states),
        out_shape=[
            jax.ShapeDtypeStruct(flat_values.shape, jnp.float32),
            jax.ShapeDtypeStruct(flat_memory.shape, jnp.float32),
        ],
        input_output_aliases={0: 1},
        compiler_params=triton.CompilerParams(num_warps=tile.warps, num_stages=tile.stages),
        interpret=on_cpu,
        name="delta_rule_step",
    )(flat_memory, slots, queries, keys, flat_values, *gates)
    return output.reshape(values.shape), flat_memory.reshape(memory.shape)


def _kernel(*refs: Any) -> None:
    """Updates some columns of the state of one row and value head."""
    old_memory, slots, queries, keys, values, decay, strength, output, new_memory = refs
    row = pl.program_id(0)
    head = pl.program_id(1)
    slot = slots[row]
    is_live = slot < old_memory.shape[0]

    @pl.when(is_live)
    def update() -> None:
        key = keys[...][:, None]
        state = old_memory[slot, :, :] * decay[row, head]
        delta = strength[row, head] * (values[...] - jnp.sum(state * key, axis=0))
        state += key * delta[None]
        new_memory[slot, :, :] = state
        output[...] = jnp.sum(state * queries[...][:, None], axis=0)

    @pl.when(~is_live)
    def stay_idle() -> None:
        output[...] = jnp.zeros(output.shape, output.dtype)
