"""The grouped matmul and its gradient, as Triton kernels on a fixed grid."""

import math
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton

from rljax import buckets
from rljax.models.kernels.grouped_portable import groups_of_blocks
from rljax.models.kernels.products import pad_to, tile_product
from rljax.models.kernels.tiles import SMALLEST_GPU_TILE, Tile, Tiles


class _Settings(NamedTuple):
    block_rows: int
    tile: Tile
    interpret: bool


def multiply(
    inputs: jax.Array,
    matrices: jax.Array,
    group_blocks: jax.Array,
    *,
    block_rows: int,
    tiles: Tiles,
    on_cpu: bool,
) -> jax.Array:
    """Multiplies each group of rows by its matrix. `grouped_portable.multiply` has the shapes."""
    _, in_width, out_width = matrices.shape
    padded_in = buckets.round_up(in_width, SMALLEST_GPU_TILE)
    padded_out = buckets.round_up(out_width, SMALLEST_GPU_TILE)
    matrices = pad_to(pad_to(matrices, padded_in, axis=1), padded_out)
    # The table's steps are for bfloat16. Half as many float32 values take the same memory.
    tile = tiles.grouped._replace(step=tiles.grouped.step * 2 // inputs.itemsize)
    settings = _Settings(block_rows, tile, interpret=on_cpu)
    return _multiply(settings, pad_to(inputs, padded_in), matrices, group_blocks)[:, :out_width]


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _multiply(
    settings: _Settings, inputs: jax.Array, matrices: jax.Array, group_blocks: jax.Array
) -> jax.Array:
    return _grouped_product(settings, inputs, matrices, group_blocks, transpose_matrices=False)


def _forward(settings: _Settings, *arrays: jax.Array) -> tuple[jax.Array, tuple]:
    return _multiply(settings, *arrays), arrays


def _backward(settings: _Settings, residuals: tuple, doutput: jax.Array) -> tuple:
    inputs, matrices, group_blocks = residuals
    dmatrices = _matrices_gradient(settings, inputs, matrices, group_blocks, doutput)
    dinputs = _grouped_product(settings, doutput, matrices, group_blocks, transpose_matrices=True)
    return dinputs, dmatrices, None


_multiply.defvjp(_forward, _backward)


def _grouped_product(
    settings: _Settings,
    inputs: jax.Array,
    matrices: jax.Array,
    group_blocks: jax.Array,
    *,
    transpose_matrices: bool,
) -> jax.Array:
    """Returns the product. Each program computes one tile of columns for one block of rows."""
    block_rows, tile, interpret = settings
    rows, in_width = inputs.shape
    out_width = matrices.shape[1 if transpose_matrices else 2]
    tile_width = math.gcd(out_width, tile.block)
    step = math.gcd(in_width, tile.step)

    def kernel(groups: Any, block_inputs: Any, matrices: Any, output: Any) -> None:
        group = groups[pl.program_id(0)]
        columns = pl.ds(pl.program_id(1) * tile_width, tile_width)

        def add_step(index: jax.Array, total: jax.Array) -> jax.Array:
            span = pl.ds(index * step, step)
            if transpose_matrices:
                matrix_tile = matrices[group, columns, span]
                return total + tile_product(block_inputs[:, span], matrix_tile, over=(1, 1))
            matrix_tile = matrices[group, span, columns]
            return total + tile_product(block_inputs[:, span], matrix_tile)

        # An unused block takes no steps.
        is_used = group < matrices.shape[0]
        steps = is_used.astype(jnp.int32) * (in_width // step)
        total = jax.lax.fori_loop(0, steps, add_step, jnp.zeros(output.shape, jnp.float32))
        output[...] = total.astype(output.dtype)

    whole = pl.BlockSpec()
    return pl.pallas_call(
        kernel,
        grid=(rows // block_rows, out_width // tile_width),
        in_specs=(whole, pl.BlockSpec((block_rows, in_width), lambda block, _: (block, 0)), whole),
        out_specs=pl.BlockSpec((block_rows, tile_width), lambda *index: index),
        out_shape=jax.ShapeDtypeStruct((rows, out_width), inputs.dtype),
        compiler_params=triton.CompilerParams(num_warps=tile.warps, num_stages=tile.stages),
        interpret=interpret,
        name="grouped_product",
    )(groups_of_blocks(group_blocks, rows // block_rows), inputs, matrices)


def _matrices_gradient(
    settings: _Settings,
    inputs: jax.Array,
    matrices: jax.Array,
    group_blocks: jax.Array,
    doutput: jax.Array,
) -> jax.Array:
    """Returns inputsᵀ · doutput for each group. Each program computes one tile of one matrix."""
    block_rows, tile, interpret = settings
    group_count, in_width, out_width = matrices.shape
    tile_height = math.gcd(in_width, tile.block)
    tile_width = math.gcd(out_width, tile.block)
    step = min(block_rows, tile.step)

    def kernel(first_steps: Any, inputs: Any, doutput: Any, dmatrix: Any) -> None:
        def add_step(index: jax.Array, total: jax.Array) -> jax.Array:
            span = pl.ds(index * step, step)
            return total + tile_product(inputs[span, :], doutput[span, :], over=(0, 0))

        group = pl.program_id(0)
        zeros = jnp.zeros(dmatrix.shape, jnp.float32)
        total = jax.lax.fori_loop(first_steps[group], first_steps[group + 1], add_step, zeros)
        dmatrix[...] = total.astype(dmatrix.dtype)

    first_steps = jnp.cumulative_sum(group_blocks, include_initial=True) * (block_rows // step)
    return pl.pallas_call(
        kernel,
        grid=(group_count, in_width // tile_height, out_width // tile_width),
        in_specs=(
            pl.BlockSpec(),
            pl.BlockSpec((len(inputs), tile_height), lambda _, row, column: (0, row)),
            pl.BlockSpec((len(inputs), tile_width), lambda _, row, column: (0, column)),
        ),
        out_specs=pl.BlockSpec((None, tile_height, tile_width), lambda *index: index),
        out_shape=jax.ShapeDtypeStruct(matrices.shape, matrices.dtype),
        compiler_params=triton.CompilerParams(num_warps=tile.warps, num_stages=tile.stages),
        interpret=interpret,
        name="grouped_product_gradient",
    )(first_steps, inputs, doutput)
