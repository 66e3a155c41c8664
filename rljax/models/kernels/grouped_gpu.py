"""A product in which each group of rows has its own matrix, as Triton kernels on a fixed grid."""

import math
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton

from rljax import buckets
from rljax.models.kernels.grouped_portable import owners
from rljax.models.kernels.products import pad_to, tile_product
from rljax.models.kernels.tiles import SMALLEST_GPU_TILE, Tile, Tiles


def multiply(
    x: jax.Array, matrices: jax.Array, blocks: jax.Array, *, size: int, tiles: Tiles, on_cpu: bool
) -> jax.Array:
    """[M, in] and [E, in, out] → [M, out]. Group e is the next `blocks[e]` × `size` rows."""
    inputs, outputs = (buckets.round_up(n, SMALLEST_GPU_TILE) for n in matrices.shape[1:])
    padded = pad_to(pad_to(matrices, inputs, axis=1), outputs)
    # The table's steps are for bfloat16. Half as many float32 values take the same memory.
    tile = tiles.grouped._replace(step=tiles.grouped.step * 2 // x.itemsize)
    return _multiply(size, tile, on_cpu, pad_to(x, inputs), padded, blocks)[:, : matrices.shape[2]]


@partial(jax.custom_vjp, nondiff_argnums=(0, 1, 2))
def _multiply(size: int, tile: Tile, interpret: bool, *inputs: jax.Array) -> jax.Array:
    return _product(size, tile, interpret, *inputs, summed_axis=0)


def _product(
    size: int, tile: Tile, interpret: bool, *inputs: jax.Array, summed_axis: int
) -> jax.Array:
    x, matrices, blocks = inputs
    width = matrices.shape[2 - summed_axis]
    tile_width = math.gcd(width, tile.block)
    step = math.gcd(x.shape[1], tile.step)

    def kernel(groups: Any, rows: Any, matrices: Any, y: Any) -> None:
        group, columns = groups[pl.program_id(0)], pl.ds(pl.program_id(1) * tile_width, tile_width)

        def visit(index: jax.Array, total: jax.Array) -> jax.Array:
            span = pl.ds(index * step, step)
            own = matrices[group, columns, span] if summed_axis else matrices[group, span, columns]
            return total + tile_product(rows[:, span], own, (1, summed_axis))

        visits = (group < matrices.shape[0]).astype(jnp.int32) * (x.shape[1] // step)
        total = jax.lax.fori_loop(0, visits, visit, jnp.zeros(y.shape, jnp.float32))
        y[...] = total.astype(y.dtype)

    rows = pl.BlockSpec((size, x.shape[1]), lambda block, _: (block, 0))
    return pl.pallas_call(
        kernel,
        grid=(len(x) // size, width // tile_width),
        in_specs=(pl.BlockSpec(), rows, pl.BlockSpec()),
        out_specs=pl.BlockSpec((size, tile_width), lambda *index: index),
        out_shape=jax.ShapeDtypeStruct((len(x), width), x.dtype),
        compiler_params=triton.CompilerParams(num_warps=tile.warps, num_stages=tile.stages),
        interpret=interpret,
        name="grouped_product",
    )(owners(blocks, len(x) // size), x, matrices)


def _backward(size: int, tile: Tile, interpret: bool, inputs: tuple, dy: jax.Array) -> tuple:
    x, matrices, blocks = inputs
    height, width = (math.gcd(n, tile.block) for n in matrices.shape[1:])
    step = min(size, tile.step)

    def kernel(edges: Any, x: Any, dy: Any, dmatrix: Any) -> None:
        def visit(index: jax.Array, total: jax.Array) -> jax.Array:
            span = pl.ds(index * step, step)
            return total + tile_product(x[span, :], dy[span, :], (0, 0))

        group, zeros = pl.program_id(0), jnp.zeros(dmatrix.shape, jnp.float32)
        total = jax.lax.fori_loop(edges[group], edges[group + 1], visit, zeros)
        dmatrix[...] = total.astype(dmatrix.dtype)

    dmatrices = pl.pallas_call(
        kernel,
        grid=(len(matrices), matrices.shape[1] // height, matrices.shape[2] // width),
        in_specs=(
            pl.BlockSpec(),
            pl.BlockSpec((len(x), height), lambda _, row, column: (0, row)),
            pl.BlockSpec((len(x), width), lambda _, row, column: (0, column)),
        ),
        out_specs=pl.BlockSpec((None, height, width), lambda *index: index),
        out_shape=jax.ShapeDtypeStruct(matrices.shape, matrices.dtype),
        compiler_params=triton.CompilerParams(num_warps=tile.warps, num_stages=tile.stages),
        interpret=interpret,
        name="grouped_product_gradient",
    )(jnp.cumulative_sum(blocks, include_initial=True) * (size // step), x, dy)
    return _product(size, tile, interpret, dy, matrices, blocks, summed_axis=1), dmatrices, None


_multiply.defvjp(lambda *arguments: (_multiply(*arguments), arguments[3:]), _backward)
