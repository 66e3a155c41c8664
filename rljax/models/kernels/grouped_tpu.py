"""A product in which each group of rows has its own matrix, by JAX's Megablox kernel."""

import math

import jax
from jax.experimental.pallas.ops.tpu import megablox

from rljax import buckets
from rljax.models.kernels.products import at_full_precision
from rljax.models.kernels.tiles import Tiles


def multiply(
    x: jax.Array, matrices: jax.Array, blocks: jax.Array, *, size: int, tiles: Tiles, on_cpu: bool
) -> jax.Array:
    """[M, in] and [E, in, out] → [M, out]. Group e is the next `blocks[e]` × `size` rows."""
    # The backward pass swaps the two widths and keeps the tiles, so one size must suit both.
    widths = [buckets.round_up(n, 128) for n in matrices.shape[1:]]
    tile = math.gcd(tiles.grouped.block, *widths)

    def product(x: jax.Array, matrices: jax.Array, group_sizes: jax.Array) -> jax.Array:
        tiling = (size, tile, tile)
        return megablox.gmm(x, matrices, group_sizes, x.dtype, tiling, None, None, False, on_cpu)

    return at_full_precision(product, x, matrices, blocks * size)
