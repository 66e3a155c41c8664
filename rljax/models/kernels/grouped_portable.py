"""A product in which each group of rows has its own matrix, as a loop over blocks of rows.

`jax.lax.ragged_dot` isn't used because it is dense on a CPU and on a GPU.
"""

from functools import partial

import jax
import jax.numpy as jnp

from rljax.models.kernels.products import contract
from rljax.models.kernels.tiles import Tiles


def owners(blocks: jax.Array, count: int) -> jax.Array:
    """The group of each of `count` blocks, or the number of groups for a block that is unused."""
    return jnp.sum(jnp.cumsum(blocks) <= jnp.arange(count)[:, None], axis=1, dtype=jnp.int32)


def multiply(
    x: jax.Array, matrices: jax.Array, blocks: jax.Array, *, size: int, tiles: Tiles, on_cpu: bool
) -> jax.Array:
    """[M, in] and [E, in, out] → [M, out]. Group e is the next `blocks[e]` × `size` rows."""
    return _multiply(on_cpu, x.reshape(-1, size, x.shape[1]), matrices, blocks).reshape(len(x), -1)


def _visits(on_cpu: bool, x: jax.Array, blocks: jax.Array) -> jax.Array | int:
    """A GPU would wait for its host at each turn of a loop whose length depends on the data."""
    return blocks.sum() if on_cpu else len(x)


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _multiply(on_cpu: bool, x: jax.Array, matrices: jax.Array, blocks: jax.Array) -> jax.Array:
    groups = owners(blocks, len(x))

    def visit(index: jax.Array, y: jax.Array) -> jax.Array:
        own = contract("ti,io->to", x[index], matrices[groups[index]])
        return jax.lax.dynamic_update_index_in_dim(y, own.astype(y.dtype), index, 0)

    zeros = jnp.zeros((*x.shape[:2], matrices.shape[2]), x.dtype)
    return jax.lax.fori_loop(0, _visits(on_cpu, x, blocks), visit, zeros)


def _backward(on_cpu: bool, inputs: tuple, dy: jax.Array) -> tuple:
    x, matrices, blocks = inputs
    groups = owners(blocks, len(x))

    def visit(index: jax.Array, totals: tuple[jax.Array, jax.Array]) -> tuple:
        dx = contract("to,io->ti", dy[index], matrices[groups[index]]).astype(x.dtype)
        dmatrix = contract("ti,to->io", x[index], dy[index])
        return totals[0].at[index].set(dx), totals[1].at[groups[index]].add(dmatrix, mode="drop")

    zeros = jnp.zeros_like(x), jnp.zeros(matrices.shape, jnp.float32)
    dx, dmatrices = jax.lax.fori_loop(0, _visits(on_cpu, x, blocks), visit, zeros)
    return dx, dmatrices.astype(matrices.dtype), None


_multiply.defvjp(lambda on_cpu, *inputs: (_multiply(on_cpu, *inputs), inputs), _backward)
