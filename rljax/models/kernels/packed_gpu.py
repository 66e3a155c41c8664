"""Flash attention over a packed row, as Triton kernels (arXiv 2307.08691).

They share prompts, skip the blocks that don't see each other, and sum in a fixed order.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton

from rljax import buckets
from rljax.models.kernels import flash_attention
from rljax.models.kernels.flash_attention import BITS_PER_NAT, KeyBlocks, Mask, Running, Span
from rljax.models.kernels.products import COSTLY, pad_to, tile_product
from rljax.models.kernels.tiles import SMALLEST_GPU_TILE, Tile, Tiles


def block_tokens(length: int, *, tiles: Tiles, on_cpu: bool) -> int:
    return max(tiles.packed.block, tiles.packed_backward.block)


def attend(
    queries: jax.Array,
    keys: jax.Array,
    values: jax.Array,
    ends: jax.Array,
    positions: jax.Array,
    *,
    window: int,
    tiles: Tiles,
    on_cpu: bool,
) -> jax.Array:
    """Queries [T, H, D], keys and values [T, K, D], and ends and positions [T] → [T, H, D]."""
    head_dim = queries.shape[-1]
    padded_dim = buckets.round_up_by_doubling(SMALLEST_GPU_TILE, head_dim)
    head_bytes = padded_dim * queries.dtype.itemsize
    settings = _Settings(
        scale=head_dim**-0.5,
        forward=tiles.packed.for_heads_of(head_bytes),
        backward=tiles.packed_backward.for_heads_of(head_bytes),
        interpret=on_cpu,
    )
    padded = (pad_to(x, padded_dim) for x in (queries, keys, values))
    return _attend(settings, *padded, Mask.of(ends, positions, window))[..., :head_dim]


class _Settings(NamedTuple):
    scale: float
    forward: Tile
    backward: Tile
    interpret: bool


def _span(block: jax.Array, size: int) -> Span:
    return Span(pl.ds(block * size, size), block * size + jnp.arange(size))


def _forward_kernel(scale: float, step: int, *refs: Any) -> None:
    blocks, mask, queries, keys, values, mixed, log_total = refs
    seen, rows = KeyBlocks(*(x[pl.program_id(0)] for x in blocks)), queries[...]
    own = _span(pl.program_id(0), len(rows))

    def visit(number: jax.Array, running: Running) -> Running:
        span, _ = other = _span(seen.block(number), step)
        return running.add(
            tile_product(rows, keys[span, :], (1, 1)) * (scale * BITS_PER_NAT),
            mask.visible(own, other),
            partial(tile_product, right=values[span, :]),
        )

    result = jax.lax.fori_loop(0, seen.visits, visit, Running.empty(rows.shape)).result()
    mixed[...], log_total[...] = result[0].astype(mixed.dtype), result[1]


def _queries_kernel(scale: float, step: int, *refs: Any) -> None:
    blocks, mask, queries, keys, values, dmixed, log_total, expected, dqueries = refs
    seen = KeyBlocks(*(x[pl.program_id(0)] for x in blocks))
    rows, drows, shift, mean = queries[...], dmixed[...], log_total[...], expected[...]
    own = _span(pl.program_id(0), len(rows))

    def visit(number: jax.Array, total: jax.Array) -> jax.Array:
        span, _ = other = _span(seen.block(number), step)
        own_keys = keys[span, :]
        scores = tile_product(rows, own_keys, (1, 1)) * (scale * BITS_PER_NAT)
        visible = mask.visible(own, other)
        weights = jnp.where(visible, jnp.exp2(scores - shift[:, None]), 0.0)
        dweights = tile_product(drows, values[span, :], (1, 1))
        return total + tile_product(weights * (dweights - mean[:, None]), own_keys)

    total = jax.lax.fori_loop(0, seen.visits, visit, jnp.zeros(rows.shape, jnp.float32))
    dqueries[...] = (total * scale).astype(dqueries.dtype)


def _keys_kernel(scale: float, step: int, *refs: Any) -> None:
    stops, mask, queries, keys, values, dmixed, log_total, expected, dkeys, dvalues = refs
    own_keys, own_values, group = keys[...], values[...], queries.shape[1] // pl.num_programs(1)
    own, first = _span(pl.program_id(0), len(own_keys)), pl.program_id(0) * (len(own_keys) // step)
    first_head = pl.program_id(1) * group

    def visit(number: jax.Array, totals: tuple[jax.Array, jax.Array]) -> tuple:
        span, _ = other = _span(first + jax.lax.div(number, group), step)
        head = first_head + jax.lax.rem(number, group)
        rows, drows = queries[span, head, :], dmixed[span, head, :]
        scores = tile_product(own_keys, rows, (1, 1)) * (scale * BITS_PER_NAT)
        visible = mask.visible(other, own, transposed=True)
        weights = jnp.where(visible, jnp.exp2(scores - log_total[head, span][None]), 0.0)
        dscores = weights * (tile_product(own_values, drows, (1, 1)) - expected[head, span][None])
        return totals[0] + tile_product(dscores, rows), totals[1] + tile_product(weights, drows)

    zeros, visits = jnp.zeros(own_keys.shape, jnp.float32), stops[pl.program_id(0)] - first
    totals = jax.lax.fori_loop(0, visits * group, visit, (zeros, zeros))
    dkeys[...] = (totals[0] * scale).astype(dkeys.dtype)
    dvalues[...] = totals[1].astype(dvalues.dtype)


def _call(kernel: Any, settings: _Settings, tile: Tile, owned: jax.Array, **layout: Any) -> Any:
    """One program for each block and head of `owned`."""
    return pl.pallas_call(
        partial(kernel, settings.scale, tile.step),
        grid=(len(owned) // tile.block, owned.shape[1]),
        compiler_params=triton.CompilerParams(num_warps=tile.warps, num_stages=tile.stages),
        interpret=settings.interpret,
        name=f"flash_attention{kernel.__name__}",
        **layout,
    )


def _specs(queries: jax.Array, keys: jax.Array, tile: Tile) -> tuple[Any, Any, Any, Any]:
    """For a whole array, a block of one head, its per-token figures, and a whole key head."""
    length, heads, head_dim = queries.shape
    group = heads // keys.shape[1]
    return (
        pl.BlockSpec(),
        pl.BlockSpec((tile.block, None, head_dim), lambda block, head: (block, head, 0)),
        pl.BlockSpec((None, tile.block), lambda block, head: (head, block)),
        pl.BlockSpec((length, None, head_dim), lambda _, head: (0, jax.lax.div(head, group), 0)),
    )


def _like(x: jax.Array) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(x.shape, x.dtype)


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _attend(settings: _Settings, *inputs: Any) -> jax.Array:
    return _forward(settings, *inputs)[0]


def _forward(settings: _Settings, *inputs: Any) -> tuple[jax.Array, tuple]:
    queries, keys, values, mask = inputs
    ends, masks = mask.ends, jax.tree.map(lambda _: pl.BlockSpec(), mask)
    tile = settings.forward
    whole, block, figures, key_head = _specs(queries, keys, tile)
    results = _call(
        *(_forward_kernel, settings, tile, queries),
        in_specs=((whole,) * 4, masks, block, key_head, key_head),
        out_specs=(block, figures),
        out_shape=(_like(queries), jax.ShapeDtypeStruct(queries.shape[1::-1], jnp.float32)),
    )(tuple(flash_attention.key_blocks(ends, tile.block, tile.step)), mask, queries, keys, values)
    mixed, log_total = checkpoint_name(results, COSTLY)
    return mixed, (*inputs, mixed, log_total)


def _backward(settings: _Settings, saved: tuple, dmixed: jax.Array) -> tuple:
    queries, keys, values, mask, mixed, log_total = saved
    ends, masks = mask.ends, jax.tree.map(lambda _: pl.BlockSpec(), mask)
    tile = settings.backward
    whole, block, figures, key_head = _specs(queries, keys, tile)
    expected = jnp.sum(dmixed.astype(jnp.float32) * mixed, -1).T
    shared = mask, queries, keys, values, dmixed, log_total, expected
    dqueries = _call(
        *(_queries_kernel, settings, tile, queries),
        in_specs=((whole,) * 4, masks, block, key_head, key_head, block, figures, figures),
        out_specs=block,
        out_shape=_like(queries),
    )(tuple(flash_attention.key_blocks(ends, tile.block, tile.step)), *shared)
    dkeys, dvalues = _call(
        *(_keys_kernel, settings, tile, keys),
        in_specs=(whole, masks, whole, block, block, whole, whole, whole),
        out_specs=(block, block),
        out_shape=(_like(keys), _like(values)),
    )(flash_attention.query_block_stops(ends, tile.step, tile.block), *shared)
    return dqueries, dkeys, dvalues, None


_attend.defvjp(_forward, _backward)
