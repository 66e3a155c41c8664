"""Attention over a paged cache, as one Triton kernel for decoding and for prefill.

Each program reads its row's pages where they lie. With few rows, a row's keys are split among
several programs, whose partial softmaxes are then merged (Flash-Decoding).
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton

from rljax import buckets
from rljax.models.kernels.flash_attention import BITS_PER_NAT, Running, causal
from rljax.models.kernels.products import tile_product
from rljax.models.kernels.tiles import SMALLEST_GPU_TILE, Tile, Tiles

TRANSPOSED_KEYS = False
_ENOUGH_PROGRAMS = 2048  # To keep every core busy while the rows' lengths differ.
_MOST_SPLITS = 16


def cached_head_dim(head_dim: int) -> int:
    return buckets.round_up_by_doubling(SMALLEST_GPU_TILE, head_dim)


def attend(
    queries: jax.Array,
    keys: jax.Array,
    values: jax.Array,
    tables: jax.Array,
    starts: jax.Array,
    *,
    scale: float,
    window: int,
    tiles: Tiles,
    on_cpu: bool,
) -> jax.Array:
    """Queries [B, K, G, T, D] from [B] positions on, over [pages, K, page, D] keys and values."""
    rows, kv_heads, group, tokens, head_dim = queries.shape
    height = group * tokens  # The queries that read one key-value head.
    tile = tiles.paged.for_heads_of(head_dim * keys.dtype.itemsize)
    tile = tile._replace(
        block=min(tile.block, buckets.round_up_by_doubling(SMALLEST_GPU_TILE, height))
    )
    splits = 1
    if tokens == 1:
        splits = max(min(_ENOUGH_PROGRAMS // (rows * kv_heads), _MOST_SPLITS, tables.shape[1]), 1)

    head_pages = pl.BlockSpec(
        (len(keys), None, *keys.shape[2:]), lambda row, head, _: (0, head, 0, 0)
    )

    def of_row_and_head(*shape: int) -> pl.BlockSpec:
        return pl.BlockSpec(
            (None, None, *shape), lambda row, head, _: (row, head, *[0] * len(shape))
        )

    partials = (rows, kv_heads, splits, height)
    mixed, log_totals = pl.pallas_call(
        partial(_kernel, scale, window, tokens, tile),
        grid=(rows, kv_heads, splits * buckets.ceil_div(height, tile.block)),
        in_specs=(
            of_row_and_head(height, head_dim),
            head_pages,
            head_pages,
            pl.BlockSpec(),
            pl.BlockSpec(),
        ),
        out_specs=(of_row_and_head(splits, height, head_dim), of_row_and_head(splits, height)),
        out_shape=(
            jax.ShapeDtypeStruct((*partials, head_dim), jnp.float32 if splits > 1 else keys.dtype),
            jax.ShapeDtypeStruct(partials, jnp.float32),
        ),
        compiler_params=triton.CompilerParams(num_warps=tile.warps, num_stages=tile.stages),
        interpret=on_cpu,
        name="paged_attention",
    )(queries.reshape(rows, kv_heads, height, head_dim), keys, values, tables, starts)
    if splits > 1:
        weights = jax.nn.softmax(log_totals / BITS_PER_NAT, axis=2)
        mixed = jnp.sum(weights[..., None] * mixed, axis=2)
    return mixed.reshape(queries.shape)


def _kernel(scale: float, window: int, tokens: int, tile: Tile, *refs: Any) -> None:
    queries, keys, values, tables, starts, mixed, log_total = refs
    splits, height = log_total.shape
    row = pl.program_id(0)
    split = jax.lax.rem(pl.program_id(2), splits)
    first_query = jax.lax.div(pl.program_id(2), splits) * tile.block

    # A product needs 16 queries, and decoding has fewer. The rest are neither read nor written.
    block = pl.ds(first_query, tile.block)
    indices = first_query + jnp.arange(tile.block)
    is_real = indices < height
    block_queries = triton.load(queries.at[block, :], mask=is_real[:, None], other=0.0)
    start = starts[row]
    positions = start + jax.lax.rem(indices, tokens)
    steps_per_page = keys.shape[1] // tile.step

    def visit(number: jax.Array, running: Running) -> Running:
        step = number * splits + split
        page = tables[row, jax.lax.div(step, steps_per_page)]
        span = pl.ds(jax.lax.rem(step, steps_per_page) * tile.step, tile.step)
        key_positions = step * tile.step + jnp.arange(tile.step)
        return running.add(
            tile_product(block_queries, keys[page, span, :], (1, 1)) * (scale * BITS_PER_NAT),
            causal(positions[:, None], key_positions[None], window),
            partial(tile_product, right=values[page, span, :]),
        )

    steps = jax.lax.div(start + tokens + tile.step - 1, tile.step)
    visits = jax.lax.div(steps - split + splits - 1, splits)
    running = jax.lax.fori_loop(0, visits, visit, Running.empty(block_queries.shape))
    block_mixed, block_log_total = running.result()
    triton.store(mixed.at[split, block, :], block_mixed.astype(mixed.dtype), mask=is_real[:, None])
    triton.store(log_total.at[split, block], block_log_total, mask=is_real)
