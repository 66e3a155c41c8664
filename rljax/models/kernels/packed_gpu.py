"""Flash attention over a packed row, as Triton kernels (arXiv 2307.08691).

There is one kernel for the forward pass, one for the queries' gradient, and one for the keys' and
values' gradients. Unlike JAX's attention kernels, they let responses share a prompt. They skip the
blocks that don't see each other, and sum in a fixed order, so that a run repeats exactly.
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
from rljax.models.kernels.flash_attention import (
    BITS_PER_NAT,
    KeyBlocks,
    OnlineSoftmax,
    PackedMask,
    TokenBlock,
)
from rljax.models.kernels.products import COSTLY, pad_to, tile_product
from rljax.models.kernels.tiles import SMALLEST_GPU_TILE, Tile, Tiles


class _Settings(NamedTuple):
    scale: float
    forward_tile: Tile
    backward_tile: Tile
    interpret: bool


def block_tokens(length: int, *, tiles: Tiles, on_cpu: bool) -> int:
    """Returns the number of tokens of which a row's length must be a multiple."""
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
    """Returns the attention output for one packed row. `packed_portable.attend` has the shapes."""
    head_dim = queries.shape[-1]
    padded_dim = buckets.round_up_by_doubling(SMALLEST_GPU_TILE, head_dim)
    head_bytes = padded_dim * queries.dtype.itemsize
    settings = _Settings(
        scale=head_dim**-0.5,
        forward_tile=tiles.packed.for_heads_of(head_bytes),
        backward_tile=tiles.packed_backward.for_heads_of(head_bytes),
        interpret=on_cpu,
    )
    padded = [pad_to(array, padded_dim) for array in (queries, keys, values)]
    return _attend(settings, *padded, PackedMask.build(ends, positions, window))[..., :head_dim]


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _attend(
    settings: _Settings, queries: jax.Array, keys: jax.Array, values: jax.Array, mask: PackedMask
) -> jax.Array:
    output, _ = _forward(settings, queries, keys, values, mask)
    return output


def _forward(
    settings: _Settings, queries: jax.Array, keys: jax.Array, values: jax.Array, mask: PackedMask
) -> tuple[jax.Array, tuple]:
    """Returns the output, and the residuals that the backward pass needs."""
    length, heads, _ = queries.shape
    tile = settings.forward_tile
    whole, block, per_token, kv_head = _block_specs(queries, keys, tile)
    mask_specs = jax.tree.map(lambda _: whole, mask)
    key_blocks = tuple(flash_attention.key_blocks(mask.ends, tile.block, tile.step))
    results = _pallas_call(
        _forward_kernel,
        settings,
        tile,
        grid_over=queries,
        in_specs=((whole,) * len(key_blocks), mask_specs, block, kv_head, kv_head),
        out_specs=(block, per_token),
        out_shape=(_shape_of(queries), jax.ShapeDtypeStruct((heads, length), jnp.float32)),
    )(key_blocks, mask, queries, keys, values)
    output, log_sum = checkpoint_name(results, COSTLY)
    return output, (queries, keys, values, mask, output, log_sum)


def _backward(settings: _Settings, residuals: tuple, doutput: jax.Array) -> tuple:
    """Returns the inputs' gradients. The softmax's weights are recomputed from `log_sum`."""
    queries, keys, values, mask, output, log_sum = residuals
    tile = settings.backward_tile
    whole, block, per_token, kv_head = _block_specs(queries, keys, tile)
    mask_specs = jax.tree.map(lambda _: whole, mask)
    # Σ weights · dweights for each query, which FlashAttention-2 calls D.
    mean_dweights = jnp.sum(doutput.astype(jnp.float32) * output, -1).T
    inputs = (mask, queries, keys, values, doutput, log_sum, mean_dweights)

    key_blocks = tuple(flash_attention.key_blocks(mask.ends, tile.block, tile.step))
    input_specs = (mask_specs, block, kv_head, kv_head, block, per_token, per_token)
    dqueries = _pallas_call(
        _queries_kernel,
        settings,
        tile,
        grid_over=queries,
        in_specs=((whole,) * len(key_blocks), *input_specs),
        out_specs=block,
        out_shape=_shape_of(queries),
    )(key_blocks, *inputs)

    stops = flash_attention.query_block_stops(mask.ends, tile.step, tile.block)
    dkeys, dvalues = _pallas_call(
        _keys_kernel,
        settings,
        tile,
        grid_over=keys,
        in_specs=(whole, mask_specs, whole, block, block, whole, whole, whole),
        out_specs=(block, block),
        out_shape=(_shape_of(keys), _shape_of(values)),
    )(stops, *inputs)
    return dqueries, dkeys, dvalues, None


_attend.defvjp(_forward, _backward)


def _forward_kernel(scale: float, step: int, *refs: Any) -> None:
    """Computes the output of one block of queries in one head, from `step` keys at a time."""
    key_blocks, mask, queries, keys, values, output, log_sum = refs
    to_visit = KeyBlocks(*(field[pl.program_id(0)] for field in key_blocks))
    block_queries = queries[...]
    query_block = _token_block(pl.program_id(0), len(block_queries))

    def add_key_block(visit: jax.Array, softmax: OnlineSoftmax) -> OnlineSoftmax:
        key_block = _token_block(to_visit.block(visit), step)
        span = key_block.selector
        return softmax.add(
            tile_product(block_queries, keys[span, :], (1, 1)) * (scale * BITS_PER_NAT),
            mask.visible(query_block, key_block),
            partial(tile_product, right=values[span, :]),
        )

    empty = OnlineSoftmax.empty(block_queries.shape)
    softmax = jax.lax.fori_loop(0, to_visit.visits, add_key_block, empty)
    block_output, block_log_sum = softmax.result()
    output[...] = block_output.astype(output.dtype)
    log_sum[...] = block_log_sum


def _queries_kernel(scale: float, step: int, *refs: Any) -> None:
    """Computes the gradient of one block of queries in one head, from `step` keys at a time."""
    key_blocks, mask, queries, keys, values, doutput, log_sum, mean_dweights, dqueries = refs
    to_visit = KeyBlocks(*(field[pl.program_id(0)] for field in key_blocks))
    block_queries = queries[...]
    block_doutput = doutput[...]
    block_log_sum = log_sum[...]
    block_mean_dweights = mean_dweights[...]
    query_block = _token_block(pl.program_id(0), len(block_queries))

    def add_key_block(visit: jax.Array, gradient: jax.Array) -> jax.Array:
        key_block = _token_block(to_visit.block(visit), step)
        block_keys = keys[key_block.selector, :]
        scores = tile_product(block_queries, block_keys, (1, 1)) * (scale * BITS_PER_NAT)
        visible = mask.visible(query_block, key_block)
        weights = jnp.where(visible, jnp.exp2(scores - block_log_sum[:, None]), 0.0)
        dweights = tile_product(block_doutput, values[key_block.selector, :], (1, 1))
        dscores = weights * (dweights - block_mean_dweights[:, None])
        return gradient + tile_product(dscores, block_keys)

    zeros = jnp.zeros(block_queries.shape, jnp.float32)
    gradient = jax.lax.fori_loop(0, to_visit.visits, add_key_block, zeros)
    dqueries[...] = (gradient * scale).astype(dqueries.dtype)


def _keys_kernel(scale: float, step: int, *refs: Any) -> None:
    """Computes the gradients of one block of keys and values in one key-value head.

    Each visit reads `step` queries of one of the query heads that share that key-value head.
    """
    stops, mask, queries, keys, values, doutput, log_sum, mean_dweights, dkeys, dvalues = refs
    block_keys = keys[...]
    block_values = values[...]
    group = queries.shape[1] // pl.num_programs(1)
    key_block = _token_block(pl.program_id(0), len(block_keys))
    first_query_block = pl.program_id(0) * (len(block_keys) // step)
    first_head = pl.program_id(1) * group

    def add_query_block(visit: jax.Array, gradients: tuple[jax.Array, jax.Array]) -> tuple:
        block_dkeys, block_dvalues = gradients
        query_block = _token_block(first_query_block + jax.lax.div(visit, group), step)
        span = query_block.selector
        head = first_head + jax.lax.rem(visit, group)
        block_queries = queries[span, head, :]
        block_doutput = doutput[span, head, :]
        scores = tile_product(block_keys, block_queries, (1, 1)) * (scale * BITS_PER_NAT)
        visible = mask.visible(query_block, key_block, transposed=True)
        weights = jnp.where(visible, jnp.exp2(scores - log_sum[head, span][None]), 0.0)
        dweights = tile_product(block_values, block_doutput, (1, 1))
        dscores = weights * (dweights - mean_dweights[head, span][None])
        return (
            block_dkeys + tile_product(dscores, block_queries),
            block_dvalues + tile_product(weights, block_doutput),
        )

    zeros = jnp.zeros(block_keys.shape, jnp.float32)
    visits = (stops[pl.program_id(0)] - first_query_block) * group
    block_dkeys, block_dvalues = jax.lax.fori_loop(0, visits, add_query_block, (zeros, zeros))
    dkeys[...] = (block_dkeys * scale).astype(dkeys.dtype)
    dvalues[...] = block_dvalues.astype(dvalues.dtype)


def _token_block(block: jax.Array, size: int) -> TokenBlock:
    return TokenBlock(pl.ds(block * size, size), block * size + jnp.arange(size))


def _pallas_call(
    kernel: Any, settings: _Settings, tile: Tile, *, grid_over: jax.Array, **layout: Any
) -> Any:
    """Returns `kernel` as a function that runs a program for each block and head of `grid_over`."""
    length, heads, _ = grid_over.shape
    return pl.pallas_call(
        partial(kernel, settings.scale, tile.step),
        grid=(length // tile.block, heads),
        compiler_params=triton.CompilerParams(num_warps=tile.warps, num_stages=tile.stages),
        interpret=settings.interpret,
        name=f"flash_attention{kernel.__name__}",
        **layout,
    )


def _block_specs(queries: jax.Array, keys: jax.Array, tile: Tile) -> tuple[Any, Any, Any, Any]:
    """Returns the four ways in which a program sees an array."""
    length, heads, head_dim = queries.shape
    group = heads // keys.shape[1]
    whole = pl.BlockSpec()
    # The program's tokens and head, of a [T, heads, D] array and of a [heads, T] array.
    block = pl.BlockSpec((tile.block, None, head_dim), lambda block, head: (block, head, 0))
    per_token = pl.BlockSpec((None, tile.block), lambda block, head: (head, block))
    # All the tokens of the key-value head that the program's query head reads.
    kv_head = pl.BlockSpec(
        (length, None, head_dim), lambda _, head: (0, jax.lax.div(head, group), 0)
    )
    return whole, block, per_token, kv_head


def _shape_of(array: jax.Array) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(array.shape, array.dtype)
