"""The grouped matmul, in which each group of rows has its own matrix, as a loop over blocks.

`jax.lax.ragged_dot` isn't used because it is dense on a CPU and on a GPU.
"""

from functools import partial

import jax
import jax.numpy as jnp

from rljax.models.kernels.products import contract
from rljax.models.kernels.tiles import Tiles


def multiply(
    inputs: jax.Array,
    matrices: jax.Array,
    group_blocks: jax.Array,
    *,
    block_rows: int,
    tiles: Tiles,
    on_cpu: bool,
) -> jax.Array:
    """Multiplies each group of rows of `inputs` [M, in] by its matrix, of `matrices` [E, in, out].

    Group e is the next `group_blocks[e]` × `block_rows` rows. The result is [M, out], and its rows
    past the last group mean nothing.
    """
    in_blocks = inputs.reshape(-1, block_rows, inputs.shape[1])
    return _multiply(on_cpu, in_blocks, matrices, group_blocks).reshape(len(inputs), -1)


def groups_of_blocks(group_blocks: jax.Array, block_count: int) -> jax.Array:
    """Returns the group of each block, or the number of groups for a block that is unused."""
    is_past_group = jnp.cumsum(group_blocks) <= jnp.arange(block_count)[:, None]
    return jnp.sum(is_past_group, axis=1, dtype=jnp.int32)


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _multiply(
    on_cpu: bool, inputs: jax.Array, matrices: jax.Array, group_blocks: jax.Array
) -> jax.Array:
    """Multiplies `inputs` that are already in blocks, as [blocks, rows, in]."""
    groups = groups_of_blocks(group_blocks, len(inputs))

    def multiply_block(block: jax.Array, output: jax.Array) -> jax.Array:
        product = contract("ti,io->to", inputs[block], matrices[groups[block]])
        return jax.lax.dynamic_update_index_in_dim(output, product.astype(output.dtype), block, 0)

    zeros = jnp.zeros((*inputs.shape[:2], matrices.shape[2]), inputs.dtype)
    return jax.lax.fori_loop(0, _loop_length(on_cpu, inputs, group_blocks), multiply_block, zeros)


def _forward(on_cpu: bool, *arrays: jax.Array) -> tuple[jax.Array, tuple]:
    return _multiply(on_cpu, *arrays), arrays


def _backward(on_cpu: bool, residuals: tuple, doutput: jax.Array) -> tuple:
    inputs, matrices, group_blocks = residuals
    groups = groups_of_blocks(group_blocks, len(inputs))

    def add_block(block: jax.Array, gradients: tuple[jax.Array, jax.Array]) -> tuple:
        dinputs, dmatrices = gradients
        dblock = contract("to,io->ti", doutput[block], matrices[groups[block]]).astype(inputs.dtype)
        dmatrix = contract("ti,to->io", inputs[block], doutput[block])
        return dinputs.at[block].set(dblock), dmatrices.at[groups[block]].add(dmatrix, mode="drop")

    zeros = (jnp.zeros_like(inputs), jnp.zeros(matrices.shape, jnp.float32))
    length = _loop_length(on_cpu, inputs, group_blocks)
    dinputs, dmatrices = jax.lax.fori_loop(0, length, add_block, zeros)
    return dinputs, dmatrices.astype(matrices.dtype), None


_multiply.defvjp(_forward, _backward)


def _loop_length(on_cpu: bool, inputs: jax.Array, group_blocks: jax.Array) -> jax.Array | int:
    """Returns how many blocks to visit. Only a CPU skips the unused ones.

    A GPU would wait for its host at each iteration of a loop whose length depends on the data.
    """
    return group_blocks.sum() if on_cpu else len(inputs)
