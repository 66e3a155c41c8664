"""Attention over a paged cache, in plain JAX: it gathers a few rows' next pages at a time."""

from functools import partial

import jax
import jax.numpy as jnp

from rljax import buckets
from rljax.models.kernels.flash_attention import BITS_PER_NAT, Running, causal
from rljax.models.kernels.products import contract, pad_to
from rljax.models.kernels.tiles import Tiles

TRANSPOSED_KEYS = True  # A CPU would otherwise repack each page for its product.
# The keys of one visit on a CPU. With more they leave its cache, and with fewer the loop itself
# is the cost.
_MOST_VISIT_BYTES = 2**20
_LEAST_VISIT_BYTES = 2**18
_PAGES_ELSEWHERE = 4


def cached_head_dim(head_dim: int) -> int:
    return head_dim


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
    """Queries [B, K, G, T, D] from [B] positions on, over [pages, K, page, D] values."""
    rows, kv_heads, group, tokens, head_dim = queries.shape
    page_tokens = values.shape[2]
    if on_cpu:
        page_bytes = kv_heads * page_tokens * head_dim * values.dtype.itemsize
        most_rows = max(_MOST_VISIT_BYTES // page_bytes, 1)
        rows_per_visit = max(n for n in range(1, most_rows + 1) if rows % n == 0)
        pages_per_visit = max(_LEAST_VISIT_BYTES // (rows_per_visit * page_bytes * tokens), 1)
    else:
        rows_per_visit = rows
        pages_per_visit = _PAGES_ELSEWHERE
    pages_per_visit = min(pages_per_visit, tables.shape[1])
    tables = pad_to(tables, buckets.round_up(tables.shape[1], pages_per_visit))
    span = pages_per_visit * page_tokens

    def gather(cache: jax.Array, pages: jax.Array) -> jax.Array:
        """[rows, pages] → [rows, K, pages, ...]."""
        heads = pages[:, None] * kv_heads + jnp.arange(kv_heads)[:, None]
        return jax.lax.collapse(cache, 0, 2).at[heads].get(mode="promise_in_bounds")

    def attend_rows(inputs: tuple[jax.Array, ...]) -> jax.Array:
        queries, tables, starts = inputs
        positions = (starts[:, None] + jnp.arange(group * tokens) % tokens)[:, None, :, None]

        def visit(index: jax.Array, running: Running) -> Running:
            pages = tables.reshape(rows_per_visit, -1, pages_per_visit)[:, index]
            span_keys = jax.lax.collapse(gather(keys, pages).swapaxes(2, 3), 3)
            span_values = jax.lax.collapse(gather(values, pages), 2, 4)
            return running.add(
                contract("bkmd,bkds->bkms", queries, span_keys) * (scale * BITS_PER_NAT),
                causal(positions, index * span + jnp.arange(span), window),
                partial(contract, "bkms,bksd->bkmd", right=span_values),
            )

        visits = -(-(starts.max() + tokens) // span)
        return jax.lax.fori_loop(0, visits, visit, Running.empty(queries.shape)).result()[0]

    inputs = queries.reshape(rows, kv_heads, -1, head_dim), tables, starts
    parts = tuple(x.reshape(-1, rows_per_visit, *x.shape[1:]) for x in inputs)
    return jax.lax.map(attend_rows, parts).reshape(queries.shape)
