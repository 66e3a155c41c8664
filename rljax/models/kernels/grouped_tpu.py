"""The grouped matmul on a TPU, by JAX's Megablox kernel."""

import math

import jax
from jax.experimental.pallas.ops.tpu import megablox

from rljax import buckets
from rljax.models.kernels.products import at_full_precision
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
    """Multiplies each group of rows by its matrix. `grouped_portable.multiply` has the shapes."""
    # The backward pass swaps the two widths and keeps the tiles, so one size must suit both.
    widths = [buckets.round_up(width, 128) for width in matrices.shape[1:]]
    tile = math.gcd(tiles.grouped.block, *widths)

    def product(inputs: jax.Array, matrices: jax.Array, group_sizes: jax.Array) -> jax.Array:
        return megablox.gmm(
            inputs,
            matrices,
            group_sizes,
            preferred_element_type=inputs.dtype,
            tiling=(block_rows, tile, tile),
            interpret=on_cpu,
        )

    return at_full_precision(product, inputs, matrices, group_blocks * block_rows)
