"""Attention and the grouped matmul on a TPU, by JAX's own kernels wherever they can do the job.

Each public function has a namesake in portable.py, whose docstring gives the shapes. Each of JAX's
kernels is imported where it is used, so that if a release of JAX moves one, the others still run.
"""

import contextlib
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu

from rljax import buckets
from rljax.models.kernels.portable import causal_mask
from rljax.models.kernels.products import COSTLY, MASKED, at_full_precision, pad_to, tile_product
from rljax.models.kernels.tiles import Tiles

# Attention over a packed row.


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
    """Returns the attention output for one packed row, by JAX's Splash kernel.

    Splash has no mask for a shared prompt, so each sequence in the row has a copy of its prompt.
    """
    from jax.experimental.pallas.ops.tpu import splash_attention as splash

    length, heads, head_dim = queries.shape
    mask = _quick_mask_class()((length, length), (window - 1 if window else None, 0), offset=0)
    forward = tiles.packed
    backward = tiles.packed_backward
    block_sizes = splash.BlockSizes(
        block_q=forward.block,
        block_kv=forward.step,
        block_kv_compute=forward.step,
        block_q_dkv=backward.step,
        block_kv_dkv=backward.block,
        block_kv_dkv_compute=backward.block,
        block_q_dq=backward.block,
        block_kv_dq=backward.step,
    )
    kernel = splash.make_splash_mha_single_device(
        splash.MultiHeadMask([mask] * heads),
        block_sizes=block_sizes,
        residual_checkpoint_name=COSTLY,
        interpret=on_cpu,
    )
    by_head = [
        pad_to(array, buckets.round_up(head_dim, 128)).swapaxes(0, 1)
        for array in (queries * head_dim**-0.5, keys, values)
    ]
    # All the tokens of a sequence have the same end, so that serves as the sequence's id.
    output = at_full_precision(_call_splash, *by_head, splash.SegmentIds(ends, ends), kernel)
    return output.swapaxes(0, 1)[..., :head_dim]


@functools.cache
def _quick_mask_class() -> type:
    """Returns a class of causal masks that is quick for blocks that are all true or all false.

    Splash reads the whole mask while tracing, which otherwise takes minutes at 128k tokens.
    """
    from jax.experimental.pallas.ops.tpu import splash_attention as splash

    class QuickMask(splash.LocalMask):
        def __getitem__(self, index: tuple[slice, ...]) -> np.ndarray:
            queries, keys = (range(self.shape[0])[part] for part in index)
            least_distance = queries[0] - keys[-1]
            most_distance = queries[-1] - keys[0]
            reach = self.shape[0] if self.window_size[0] is None else self.window_size[0]
            all_visible = least_distance >= 0 and most_distance <= reach
            none_visible = most_distance < 0 or least_distance > reach
            if all_visible or none_visible:
                return np.full((len(queries), len(keys)), all_visible)
            return super().__getitem__(index)

    return QuickMask


def _call_splash(*inputs: Any) -> jax.Array:
    """Calls the last input on the others. A Splash kernel holds arrays, so it must be an input."""
    *arrays, kernel = inputs
    return kernel(*arrays)


# Attention over the paged KV cache.

TRANSPOSED_KEYS = False
_MOST_TABLE_ENTRIES = 2**16  # A call's page tables must fit in scalar memory.


def cached_head_dim(head_dim: int) -> int:
    """Returns the size of a head in the KV cache. A TPU needs a multiple of 128."""
    return buckets.round_up(head_dim, 128)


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

    JAX's paged attention kernel does the decoding in bfloat16. It has no prefill and no window, it
    rounds a float32 cache to bfloat16, and it would copy an int8 cache's scales out to the size of
    its pages. A plainer kernel that reads one page at a time does those.
    """
    rows, kv_heads, _, tokens, _ = queries.shape
    entries_per_row = tables.shape[1]
    if tokens == 1 and keys.dtype == jnp.bfloat16 and not window:
        kernel = functools.partial(_paged_decode, tiles.paged.step // keys.shape[2])
        entries_per_row *= kv_heads
    else:
        kernel = functools.partial(_page_by_page, window, cache_scales)
    rows_per_call = max(_MOST_TABLE_ENTRIES // entries_per_row, 1)
    parts = [slice(first, first + rows_per_call) for first in range(0, rows, rows_per_call)]
    # Rounded as in training, which scales the queries before Splash attention too.
    scaled = queries * scale
    outputs = [
        kernel(on_cpu, scaled[part], keys, values, tables[part], starts[part]) for part in parts
    ]
    return jnp.concatenate(outputs).reshape(queries.shape)


def _paged_decode(pages_per_step: int, interpret: bool, *inputs: jax.Array) -> jax.Array:
    """Decodes with JAX's kernel. That wants the heads before the pages, so each head is a row."""
    from jax.experimental.pallas.ops.tpu.paged_attention import paged_attention

    queries, keys, values, tables, starts = inputs
    _, kv_heads, group, _, head_dim = queries.shape
    pages_per_step = min(pages_per_step, tables.shape[1])
    tables = pad_to(tables, buckets.round_up(tables.shape[1], pages_per_step))
    head_tables = tables[:, None] * kv_heads + jnp.arange(kv_heads)[:, None]
    lengths = jnp.maximum(starts + 1, 1)  # The kernel wouldn't write an empty row's output.
    with tpu.force_tpu_interpret_mode() if interpret else contextlib.nullcontext():
        output = paged_attention(
            # The kernel sums in the queries' dtype. In bfloat16 the error grows with the context.
            queries.reshape(-1, group, head_dim).astype(jnp.float32),
            jax.lax.collapse(keys, 0, 2)[None],
            jax.lax.collapse(values, 0, 2)[None],
            jnp.repeat(lengths, kv_heads),
            jax.lax.collapse(head_tables, 0, 2),
            pages_per_compute_block=pages_per_step,
        )
    return output.reshape(queries.shape)


def _page_by_page(
    window: int, cache_scales: tuple[jax.Array, ...], interpret: bool, *inputs: jax.Array
) -> jax.Array:
    """Attends on a grid of rows, key-value heads and pages, where the pages run in order."""
    queries, keys, values, tables, starts = inputs
    rows, kv_heads, group, tokens, head_dim = queries.shape
    starts = jnp.maximum(starts, 0)
    query_count = group * tokens  # The queries that read one key-value head.
    page_tokens = keys.shape[2]

    def page_to_fetch(row: Any, head: Any, index: Any, starts: Any, pages: Any) -> tuple:
        # Past its last page a row names that page again, which fetches nothing.
        last = jax.lax.div(starts[row], page_tokens)
        return pages[row * tables.shape[1] + jnp.minimum(index, last)], head, 0, 0

    head_spec = pl.BlockSpec(
        (None, None, query_count, head_dim), lambda row, head, *_: (row, head, 0, 0)
    )
    cache = (keys, values, *cache_scales)
    page_specs = [pl.BlockSpec((None, None, *array.shape[2:]), page_to_fetch) for array in cache]
    return pl.pallas_call(
        functools.partial(_page_kernel, window, tokens),
        grid_spec=tpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=2,
            grid=(rows, kv_heads, starts.max() // page_tokens + 1),
            in_specs=(head_spec, *page_specs),
            out_specs=head_spec,
            scratch_shapes=[
                tpu.VMEM((query_count, width), jnp.float32) for width in (1, 1, head_dim)
            ],
        ),
        out_shape=jax.ShapeDtypeStruct((rows, kv_heads, query_count, head_dim), queries.dtype),
        compiler_params=tpu.CompilerParams(
            dimension_semantics=("parallel", "parallel", "arbitrary")
        ),
        interpret=interpret,
        name="paged_attention_by_page",
    )(starts, tables.ravel(), queries.reshape(rows, kv_heads, query_count, head_dim), *cache)


def _page_kernel(window: int, tokens: int, *refs: Any) -> None:
    """Adds one page to the online softmax of one row and key-value head.

    It can't use `OnlineSoftmax`, because every array needs two axes, as a TPU's registers have.
    """
    starts, _, queries, keys, values, *cache_scales, output, max_score, weight_sum, value_sum = refs
    index = pl.program_id(2)
    start = starts[pl.program_id(0)]
    page_tokens = keys.shape[0]
    last = jax.lax.div(start, page_tokens)

    @pl.when(index == 0)
    def begin() -> None:
        for ref, value in ((max_score, MASKED), (weight_sum, 0), (value_sum, 0)):
            ref[...] = jnp.full(ref.shape, value, jnp.float32)

    @pl.when(index <= last)
    def add_page() -> None:
        page_keys = keys[...]
        page_values = values[...]
        key_scales = value_scales = 1.0
        if cache_scales:
            page_keys = page_keys.astype(queries.dtype)
            page_values = page_values.astype(queries.dtype)
            key_scales, value_scales = (scales[...] for scales in cache_scales)
        scores = tile_product(queries[...], page_keys, (1, 1)) * key_scales
        row, column = (jax.lax.broadcasted_iota(jnp.int32, scores.shape, axis) for axis in (0, 1))
        query_positions = start + jax.lax.rem(row, tokens)
        visible = causal_mask(query_positions, index * page_tokens + column, window)
        scores = jnp.where(visible, scores, MASKED)
        new_max = jnp.maximum(max_score[...], scores.max(1, keepdims=True))
        weights = jnp.exp(scores - new_max)
        rescale = jnp.exp(max_score[...] - new_max)
        weight_sum[...] = rescale * weight_sum[...] + weights.sum(1, keepdims=True)
        added = tile_product(weights * value_scales, page_values)
        value_sum[...] = rescale * value_sum[...] + added
        max_score[...] = new_max

    @pl.when(index == last)
    def end() -> None:
        output[...] = (value_sum[...] / weight_sum[...]).astype(output.dtype)


# The grouped matmul.


def multiply_grouped(
    inputs: jax.Array,
    matrices: jax.Array,
    group_blocks: jax.Array,
    *,
    block_rows: int,
    tiles: Tiles,
    on_cpu: bool,
) -> jax.Array:
    """Multiplies each group of rows by its matrix, by JAX's Megablox kernel."""
    from jax.experimental.pallas.ops.tpu import megablox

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
