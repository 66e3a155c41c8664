"""Every operation as a Triton kernel, for a GPU.

Each public function has a namesake in portable.py, whose docstring gives the shapes.
"""

import math
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton

from rljax import buckets
from rljax.models.kernels import portable
from rljax.models.kernels.portable import (
    BITS_PER_NAT,
    KeyBlocks,
    OnlineSoftmax,
    PackedMask,
    TokenBlock,
    causal_mask,
    groups_of_blocks,
)
from rljax.models.kernels.products import COSTLY, pad_to, tile_product
from rljax.models.kernels.tiles import SMALLEST_GPU_TILE, Tile, Tiles

# Attention over a packed row.


class _PackedSettings(NamedTuple):
    scale: float
    forward_tile: Tile
    backward_tile: Tile
    interpret: bool


def packed_block_tokens(length: int, *, tiles: Tiles, on_cpu: bool) -> int:
    """Returns the number of tokens of which a row's length must be a multiple."""
    return max(tiles.packed.block, tiles.packed_backward.block)


def attend_packed(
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
    """Returns the attention output for one packed row, by flash attention (arXiv 2307.08691).

    There is one kernel for the forward pass, one for the queries' gradient, and one for the keys'
    and values' gradients. Unlike JAX's attention kernels, they let responses share a prompt. They
    skip the blocks that don't see each other, and sum in a fixed order, so a run repeats exactly.
    """
    head_dim = queries.shape[-1]
    padded_dim = buckets.round_up_by_doubling(SMALLEST_GPU_TILE, head_dim)
    head_bytes = padded_dim * queries.dtype.itemsize
    settings = _PackedSettings(
        scale=head_dim**-0.5,
        forward_tile=tiles.packed.for_heads_of(head_bytes),
        backward_tile=tiles.packed_backward.for_heads_of(head_bytes),
        interpret=on_cpu,
    )
    padded = [pad_to(array, padded_dim) for array in (queries, keys, values)]
    return _packed(settings, *padded, PackedMask.build(ends, positions, window))[..., :head_dim]


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _packed(
    settings: _PackedSettings,
    queries: jax.Array,
    keys: jax.Array,
    values: jax.Array,
    mask: PackedMask,
) -> jax.Array:
    output, _ = _packed_forward(settings, queries, keys, values, mask)
    return output


def _packed_forward(
    settings: _PackedSettings,
    queries: jax.Array,
    keys: jax.Array,
    values: jax.Array,
    mask: PackedMask,
) -> tuple[jax.Array, tuple]:
    """Returns the output, and the residuals that the backward pass needs."""
    length, heads, _ = queries.shape
    tile = settings.forward_tile
    whole, block, per_token, kv_head = _packed_block_specs(queries, keys, tile)
    mask_specs = jax.tree.map(lambda _: whole, mask)
    key_blocks = tuple(portable.key_blocks_to_visit(mask.ends, tile.block, tile.step))
    results = _call_packed_kernel(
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


def _packed_backward(settings: _PackedSettings, residuals: tuple, doutput: jax.Array) -> tuple:
    """Returns the inputs' gradients. The softmax's weights are recomputed from `log_sum`."""
    queries, keys, values, mask, output, log_sum = residuals
    tile = settings.backward_tile
    whole, block, per_token, kv_head = _packed_block_specs(queries, keys, tile)
    mask_specs = jax.tree.map(lambda _: whole, mask)
    # Σ weights · dweights for each query, which FlashAttention-2 calls D.
    mean_dweights = jnp.sum(doutput.astype(jnp.float32) * output, -1).T
    inputs = (mask, queries, keys, values, doutput, log_sum, mean_dweights)

    key_blocks = tuple(portable.key_blocks_to_visit(mask.ends, tile.block, tile.step))
    input_specs = (mask_specs, block, kv_head, kv_head, block, per_token, per_token)
    dqueries = _call_packed_kernel(
        _queries_kernel,
        settings,
        tile,
        grid_over=queries,
        in_specs=((whole,) * len(key_blocks), *input_specs),
        out_specs=block,
        out_shape=_shape_of(queries),
    )(key_blocks, *inputs)

    stops = portable.query_block_stops(mask.ends, tile.step, tile.block)
    dkeys, dvalues = _call_packed_kernel(
        _keys_kernel,
        settings,
        tile,
        grid_over=keys,
        in_specs=(whole, mask_specs, whole, block, block, whole, whole, whole),
        out_specs=(block, block),
        out_shape=(_shape_of(keys), _shape_of(values)),
    )(stops, *inputs)
    return dqueries, dkeys, dvalues, None


_packed.defvjp(_packed_forward, _packed_backward)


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


def _call_packed_kernel(
    kernel: Any, settings: _PackedSettings, tile: Tile, *, grid_over: jax.Array, **layout: Any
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


def _packed_block_specs(
    queries: jax.Array, keys: jax.Array, tile: Tile
) -> tuple[Any, Any, Any, Any]:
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


# Attention over the paged KV cache.

TRANSPOSED_KEYS = False
_ENOUGH_PROGRAMS = 2048  # To keep every core busy while the rows' lengths differ.
_MOST_SPLITS = 16


def cached_head_dim(head_dim: int) -> int:
    """Returns the size of a head in the KV cache. Triton needs a power of two."""
    return buckets.round_up_by_doubling(SMALLEST_GPU_TILE, head_dim)


def attend_paged(
    queries: jax.Array,
    keys: jax.Array,
    values: jax.Array,
    tables: jax.Array,
    starts: jax.Array,
    *,
    cache_scales: tuple[jax.Array, ...],
    scale: float,
    window: int,
    tiles: Tiles,
    on_cpu: bool,
) -> jax.Array:
    """Returns the attention output of each row's tokens, for decoding and for prefill.

    Each program reads its row's pages where they lie. With few rows, a row's keys are split among
    several programs, whose partial softmaxes are then merged (Flash-Decoding).
    """
    rows, kv_heads, group, tokens, head_dim = queries.shape
    query_count = group * tokens  # The queries that read one key-value head.
    dtype = queries.dtype if cache_scales else keys.dtype  # Of the products.
    tile = tiles.paged.for_heads_of(head_dim * dtype.itemsize)
    tile = tile._replace(
        block=min(tile.block, buckets.round_up_by_doubling(SMALLEST_GPU_TILE, query_count))
    )
    splits = 1
    if tokens == 1:
        wanted_splits = _ENOUGH_PROGRAMS // (rows * kv_heads)
        splits = max(min(wanted_splits, _MOST_SPLITS, tables.shape[1]), 1)

    def pages_spec(pages: jax.Array) -> pl.BlockSpec:
        return pl.BlockSpec(
            (len(pages), None, *pages.shape[2:]), lambda row, head, _: (0, head, 0, 0)
        )

    def row_and_head_spec(*shape: int) -> pl.BlockSpec:
        return pl.BlockSpec(
            (None, None, *shape), lambda row, head, _: (row, head, *[0] * len(shape))
        )

    by_head = queries.reshape(rows, kv_heads, query_count, head_dim)
    per_split = (rows, kv_heads, splits, query_count)
    output_dtype = jnp.float32 if splits > 1 else dtype
    output, log_sums = pl.pallas_call(
        partial(_paged_kernel, scale, window, tokens, tile),
        grid=(rows, kv_heads, splits * buckets.ceil_div(query_count, tile.block)),
        in_specs=(
            row_and_head_spec(query_count, head_dim),
            pages_spec(keys),
            pages_spec(values),
            pl.BlockSpec(),
            pl.BlockSpec(),
            *map(pages_spec, cache_scales),
        ),
        out_specs=(
            row_and_head_spec(splits, query_count, head_dim),
            row_and_head_spec(splits, query_count),
        ),
        out_shape=(
            jax.ShapeDtypeStruct((*per_split, head_dim), output_dtype),
            jax.ShapeDtypeStruct(per_split, jnp.float32),
        ),
        compiler_params=triton.CompilerParams(num_warps=tile.warps, num_stages=tile.stages),
        interpret=on_cpu,
        name="paged_attention",
    )(by_head, keys, values, tables, starts, *cache_scales)
    if splits > 1:
        weights = jax.nn.softmax(log_sums / BITS_PER_NAT, axis=2)
        output = jnp.sum(weights[..., None] * output, axis=2)
    return output.reshape(queries.shape)


def _paged_kernel(scale: float, window: int, tokens: int, tile: Tile, *refs: Any) -> None:
    """Attends one block of queries of one row and key-value head to one split of its keys."""
    queries, keys, values, tables, starts, *cache_scales, output, log_sum = refs
    splits, query_count = log_sum.shape
    row = pl.program_id(0)
    split = jax.lax.rem(pl.program_id(2), splits)
    first_query = jax.lax.div(pl.program_id(2), splits) * tile.block

    # A product needs 16 queries, and decoding has fewer. The rest are neither read nor written.
    block = pl.ds(first_query, tile.block)
    indices = first_query + jnp.arange(tile.block)
    is_real = indices < query_count
    block_queries = triton.load(queries.at[block, :], mask=is_real[:, None], other=0.0)
    start = starts[row]
    positions = start + jax.lax.rem(indices, tokens)
    steps_per_page = keys.shape[1] // tile.step

    def add_keys(visit: jax.Array, softmax: OnlineSoftmax) -> OnlineSoftmax:
        step = visit * splits + split
        page = tables[row, jax.lax.div(step, steps_per_page)]
        span = pl.ds(jax.lax.rem(step, steps_per_page) * tile.step, tile.step)
        key_positions = step * tile.step + jnp.arange(tile.step)
        step_keys = keys[page, span, :]
        step_values = values[page, span, :]
        key_scales = value_scales = 1.0
        if cache_scales:
            step_keys = step_keys.astype(queries.dtype)
            step_values = step_values.astype(queries.dtype)
            key_scales, value_scales = (scales[page, 0, span][None] for scales in cache_scales)
        scores = tile_product(block_queries, step_keys, (1, 1))
        return softmax.add(
            scores * (key_scales * scale * BITS_PER_NAT),
            causal_mask(positions[:, None], key_positions[None], window),
            lambda weights: tile_product(weights * value_scales, step_values),
        )

    steps = jax.lax.div(start + tokens + tile.step - 1, tile.step)
    visits = jax.lax.div(steps - split + splits - 1, splits)
    softmax = jax.lax.fori_loop(0, visits, add_keys, OnlineSoftmax.empty(block_queries.shape))
    block_output, block_log_sum = softmax.result()
    triton.store(
        output.at[split, block, :], block_output.astype(output.dtype), mask=is_real[:, None]
    )
    triton.store(log_sum.at[split, block], block_log_sum, mask=is_real)


# The grouped matmul.


class _GroupedSettings(NamedTuple):
    block_rows: int
    tile: Tile
    interpret: bool


def multiply_grouped(
    inputs: jax.Array,
    matrices: jax.Array,
    group_blocks: jax.Array,
    *,
    block_rows: int,
    tiles: Tiles,
    on_cpu: bool,
) -> jax.Array:
    """Multiplies each group of rows by its matrix. It and its gradient run on a fixed grid."""
    _, in_width, out_width = matrices.shape
    padded_in = buckets.round_up(in_width, SMALLEST_GPU_TILE)
    padded_out = buckets.round_up(out_width, SMALLEST_GPU_TILE)
    matrices = pad_to(pad_to(matrices, padded_in, axis=1), padded_out)
    # The table's steps are for bfloat16. Half as many float32 values take the same memory.
    tile = tiles.grouped._replace(step=tiles.grouped.step * 2 // inputs.itemsize)
    settings = _GroupedSettings(block_rows, tile, interpret=on_cpu)
    return _grouped(settings, pad_to(inputs, padded_in), matrices, group_blocks)[:, :out_width]


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _grouped(
    settings: _GroupedSettings, inputs: jax.Array, matrices: jax.Array, group_blocks: jax.Array
) -> jax.Array:
    return _grouped_product(settings, inputs, matrices, group_blocks, transpose_matrices=False)


def _grouped_forward(settings: _GroupedSettings, *arrays: jax.Array) -> tuple[jax.Array, tuple]:
    return _grouped(settings, *arrays), arrays


def _grouped_backward(settings: _GroupedSettings, residuals: tuple, doutput: jax.Array) -> tuple:
    inputs, matrices, group_blocks = residuals
    dmatrices = _matrices_gradient(settings, inputs, matrices, group_blocks, doutput)
    dinputs = _grouped_product(settings, doutput, matrices, group_blocks, transpose_matrices=True)
    return dinputs, dmatrices, None


_grouped.defvjp(_grouped_forward, _grouped_backward)


def _grouped_product(
    settings: _GroupedSettings,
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
    settings: _GroupedSettings,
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


# The product with a quantized matrix.

_MOST_TOKENS_PER_PROGRAM = {2: 64, 4: 32}  # By an input's bytes, to fit an L4's shared memory.


def multiply_quantized(
    inputs: jax.Array,
    codes: jax.Array,
    scales: jax.Array,
    offsets: jax.Array,
    layer: jax.Array,
    *,
    bits: int,
    tiles: Tiles,
    on_cpu: bool,
) -> jax.Array:
    """Multiplies the inputs by one layer's quantized matrix, for decoding.

    The kernel reads the codes where they lie in the stack, and dequantizes them in registers.
    """
    tokens, in_width = inputs.shape
    _, groups, out_width = scales.shape
    tile = tiles.quantized
    columns = math.gcd(out_width, tile.block)
    if min(columns, codes.shape[1] // groups) < SMALLEST_GPU_TILE:
        return portable.multiply_quantized(
            inputs, codes, scales, offsets, layer, bits=bits, tiles=tiles, on_cpu=on_cpu
        )
    most_rows = _MOST_TOKENS_PER_PROGRAM[inputs.dtype.itemsize]
    rows = min(buckets.round_up_by_doubling(SMALLEST_GPU_TILE, tokens), most_rows)
    inputs = pad_to(inputs, buckets.round_up(tokens, rows), axis=0)
    groups_per_step = math.gcd(groups, max(tile.step * groups // in_width, 1))

    def columns_of(stack: jax.Array) -> pl.BlockSpec:
        return pl.BlockSpec((*stack.shape[:2], columns), lambda _, column: (0, 0, column))

    output = pl.pallas_call(
        partial(_quantized_kernel, bits, groups_per_step),
        # Programs that read the same columns run together, so all but one find them in the cache.
        grid=(len(inputs) // rows, out_width // columns),
        in_specs=(
            pl.BlockSpec((rows, in_width), lambda row, _: (row, 0)),
            *map(columns_of, (codes, scales, offsets)),
            pl.BlockSpec(),
        ),
        out_specs=pl.BlockSpec((rows, columns), lambda row, column: (row, column)),
        out_shape=jax.ShapeDtypeStruct((len(inputs), out_width), jnp.float32),
        compiler_params=triton.CompilerParams(num_warps=tile.warps, num_stages=tile.stages),
        interpret=on_cpu,
        name="quantized_product",
    )(inputs, codes, scales, offsets, jnp.reshape(layer, 1))
    return output[:tokens]


def _quantized_kernel(bits: int, groups_per_step: int, *refs: Any) -> None:
    """Computes one tile of the result, from a few groups of the matrix's inputs at a time."""
    inputs, codes, scales, offsets, layers, output = refs
    layer = layers[0]
    groups = scales.shape[1]
    group_bytes = codes.shape[1] // groups
    codes_per_byte = 8 // bits

    def add_group(group: jax.Array, total: jax.Array) -> jax.Array:
        packed = codes[layer, pl.ds(group * group_bytes, group_bytes), :].astype(jnp.int32)
        scale = scales[layer, group, :].astype(jnp.float32)
        offset = offsets[layer, group, :].astype(jnp.float32)
        for part in range(codes_per_byte):
            part_codes = (packed >> (part * bits)) & (2**bits - 1)
            weights = part_codes.astype(jnp.float32) * scale[None] + offset[None]
            span = pl.ds((group * codes_per_byte + part) * group_bytes, group_bytes)
            total += tile_product(inputs[:, span], weights.astype(inputs.dtype))
        return total

    def add_step(step: jax.Array, total: jax.Array) -> jax.Array:
        for index in range(groups_per_step):
            total = add_group(step * groups_per_step + index, total)
        return total

    zeros = jnp.zeros(output.shape, jnp.float32)
    output[...] = jax.lax.fori_loop(0, groups // groups_per_step, add_step, zeros)


# The gated delta rule.


def recurrent_step(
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
    """Runs the gated delta rule for one token, and reads and writes each state only once.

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
        _recurrent_kernel,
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


def _recurrent_kernel(*refs: Any) -> None:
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
