"""Attention over a paged cache on a TPU.

JAX's kernel decodes. It has no prefill and no window, and it rounds a float32 cache to bfloat16,
so a plainer kernel does those.
"""

import contextlib
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu
from jax.experimental.pallas.ops.tpu.paged_attention import paged_attention

from rljax import buckets
from rljax.models.kernels.flash_attention import causal
from rljax.models.kernels.products import MASKED, pad_to, tile_product
from rljax.models.kernels.tiles import Tiles

TRANSPOSED_KEYS = False
_TABLE_ENTRIES = 2**16  # A call's tables must fit in scalar memory.


def cached_head_dim(head_dim: int) -> int:
    return buckets.round_up(head_dim, 128)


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
    rows, kv_heads, _, tokens, _ = queries.shape
    entries_per_row = tables.shape[1]
    if tokens == 1 and keys.dtype == jnp.bfloat16 and not window:
        kernel = partial(_decode, tiles.paged.step // keys.shape[2])
        entries_per_row *= kv_heads
    else:
        kernel = partial(_page_by_page, window)
    size = max(_TABLE_ENTRIES // entries_per_row, 1)
    parts = [slice(first, first + size) for first in range(0, rows, size)]
    # Rounded as in training, which scales the queries before Splash attention too.
    scaled = queries * scale
    mixed = [
        kernel(on_cpu, scaled[part], keys, values, tables[part], starts[part]) for part in parts
    ]
    return jnp.concatenate(mixed).reshape(queries.shape)


def _decode(pages_per_step: int, interpret: bool, *inputs: jax.Array) -> jax.Array:
    """JAX's kernel wants the heads before the pages, so each head is given as a row of its own."""
    queries, keys, values, tables, starts = inputs
    _, kv_heads, group, _, head_dim = queries.shape
    pages_per_step = min(pages_per_step, tables.shape[1])
    tables = pad_to(tables, buckets.round_up(tables.shape[1], pages_per_step))
    head_tables = tables[:, None] * kv_heads + jnp.arange(kv_heads)[:, None]
    lengths = jnp.maximum(starts + 1, 1)  # It would leave an empty row's result unwritten.
    with tpu.force_tpu_interpret_mode() if interpret else contextlib.nullcontext():
        mixed = paged_attention(
            # It sums in the queries' dtype, and in bfloat16 the error grows with the context.
            queries.reshape(-1, group, head_dim).astype(jnp.float32),
            jax.lax.collapse(keys, 0, 2)[None],
            jax.lax.collapse(values, 0, 2)[None],
            jnp.repeat(lengths, kv_heads),
            jax.lax.collapse(head_tables, 0, 2),
            pages_per_compute_block=pages_per_step,
        )
    return mixed.reshape(queries.shape)


def _page_by_page(window: int, interpret: bool, *inputs: jax.Array) -> jax.Array:
    queries, keys, values, tables, starts = inputs
    rows, kv_heads, group, tokens, head_dim = queries.shape
    starts, height, page_tokens = jnp.maximum(starts, 0), group * tokens, keys.shape[2]

    def page(row: Any, head: Any, index: Any, starts: Any, pages: Any) -> tuple:
        last = jax.lax.div(starts[row], page_tokens)  # Naming it again fetches nothing.
        return pages[row * tables.shape[1] + jnp.minimum(index, last)], head, 0, 0

    own = pl.BlockSpec((None, None, height, head_dim), lambda row, head, *_: (row, head, 0, 0))
    pool = pl.BlockSpec((None, None, page_tokens, head_dim), page)
    return pl.pallas_call(
        partial(_kernel, window, tokens),
        grid_spec=tpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=2,
            grid=(rows, kv_heads, starts.max() // page_tokens + 1),
            in_specs=(own, pool, pool),
            out_specs=own,
            scratch_shapes=[tpu.VMEM((height, n), jnp.float32) for n in (1, 1, head_dim)],
        ),
        out_shape=jax.ShapeDtypeStruct((rows, kv_heads, height, head_dim), queries.dtype),
        compiler_params=tpu.CompilerParams(
            dimension_semantics=("parallel", "parallel", "arbitrary")
        ),
        interpret=interpret,
        name="paged_attention_by_page",
    )(starts, tables.ravel(), queries.reshape(rows, kv_heads, height, head_dim), keys, values)


def _kernel(window: int, tokens: int, *refs: Any) -> None:
    """The running softmax keeps two axes throughout, as a TPU's registers do."""
    starts, _, queries, keys, values, result, peak, total, mixed = refs
    index, start, page_tokens = pl.program_id(2), starts[pl.program_id(0)], keys.shape[0]
    last = jax.lax.div(start, page_tokens)

    @pl.when(index == 0)
    def begin() -> None:
        for ref, value in ((peak, MASKED), (total, 0), (mixed, 0)):
            ref[...] = jnp.full(ref.shape, value, jnp.float32)

    @pl.when(index <= last)
    def visit() -> None:
        scores = tile_product(queries[...], keys[...], (1, 1))
        row, column = (jax.lax.broadcasted_iota(jnp.int32, scores.shape, axis) for axis in (0, 1))
        visible = causal(start + jax.lax.rem(row, tokens), index * page_tokens + column, window)
        scores = jnp.where(visible, scores, MASKED)
        highest = jnp.maximum(peak[...], scores.max(1, keepdims=True))
        weights, fading = jnp.exp(scores - highest), jnp.exp(peak[...] - highest)
        total[...] = fading * total[...] + weights.sum(1, keepdims=True)
        mixed[...] = fading * mixed[...] + tile_product(weights, values[...])
        peak[...] = highest

    @pl.when(index == last)
    def end() -> None:
        result[...] = (mixed[...] / total[...]).astype(result.dtype)
