"""Every operation in plain JAX. It runs anywhere, and is the reference for gpu.py and tpu.py.

Attention comes first, with the online softmax and the masks that the other versions use too.
Flash attention (arXiv 2205.14135) builds up softmax(scores) · values one block of keys at a time.
Scores are in bits (logarithms to base 2), since a GPU has an instruction for 2ˣ.

In a packed row, one array says which tokens see which: query i sees key j if j ≤ i < ends[j].
A response's tokens end where that response does, and a shared prompt's tokens end where its last
response does. A padding token j ends at j + 1.

A token's index is where it lies in the row, and its position is where it lies in its sequence.
A sliding window counts positions, which jump where responses share a prompt. So with a window, a
second array has the index of the first key that each query sees.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from rljax import buckets
from rljax.models.kernels.products import (
    COSTLY,
    MASKED,
    contract,
    contract_then_transpose,
    materialized,
    pad_to,
)
from rljax.models.kernels.tiles import Tiles

BITS_PER_NAT = math.log2(math.e)

_AS_COLUMN = (slice(None), None)
_AS_ROW = (None, slice(None))


class OnlineSoftmax(NamedTuple):
    """A softmax-weighted sum of values, over the blocks of keys that have been added so far."""

    max_score: jax.Array  # [..., queries]
    weight_sum: jax.Array  # [..., queries]: Σ 2^(score − max_score).
    value_sum: jax.Array  # [..., queries, D]: Σ 2^(score − max_score) · value.

    @classmethod
    def empty(cls, shape: tuple[int, ...]) -> "OnlineSoftmax":
        """Returns the sum over no keys, for queries of shape [..., queries, D]."""
        zeros = jnp.zeros(shape[:-1], jnp.float32)
        return cls(zeros + MASKED, zeros, jnp.zeros(shape, jnp.float32))

    def add(
        self, scores: jax.Array, visible: jax.Array, times_values: Callable[[jax.Array], jax.Array]
    ) -> "OnlineSoftmax":
        """Adds one block of keys, whose scores are [..., queries, keys].

        `times_values` multiplies weights of that shape by the block's values.
        """
        scores = jnp.where(visible, scores, MASKED)
        max_score = jnp.maximum(self.max_score, scores.max(-1))
        weights = jnp.exp2(scores - max_score[..., None])
        rescale = jnp.exp2(self.max_score - max_score)
        weight_sum = rescale * self.weight_sum + weights.sum(-1)
        value_sum = rescale[..., None] * self.value_sum + times_values(weights)
        return OnlineSoftmax(max_score, weight_sum, value_sum)

    def result(self) -> tuple[jax.Array, jax.Array]:
        """Returns the attention output, which is 0 if no key was added, and log₂ Σ 2^score."""
        weight_sum = jnp.maximum(self.weight_sum, 1.0)
        return self.value_sum / weight_sum[..., None], self.max_score + jnp.log2(weight_sum)


def causal_mask(query_positions: jax.Array, key_positions: jax.Array, window: int) -> jax.Array:
    """Returns whether each query sees each key. The shapes broadcast, and a window of 0 is none."""
    visible = key_positions <= query_positions
    if window:
        visible = visible & (key_positions > query_positions - window)
    return visible


class TokenBlock(NamedTuple):
    """Some tokens of a packed row."""

    selector: Any  # `array[selector]` has these tokens' entries, however `array` is laid out.
    indices: jax.Array  # In the row.


class PackedMask(NamedTuple):
    """The attention mask of a packed row, in memory that is linear in the row's length."""

    ends: Any  # For each key, the index past the last query that sees it.
    first_keys: Any = None  # With a window: for each query, the index of the first key it sees.

    @classmethod
    def build(cls, ends: jax.Array, positions: jax.Array, window: int) -> "PackedMask":
        """Returns the mask for `ends` and `positions` of shape [T]. A window of 0 is none."""
        if not window:
            return cls(ends)
        indices = jnp.arange(len(ends))
        first_position = jnp.maximum(positions - window + 1, 0)
        # A query's window starts either in the query's response, or in the shared prompt.
        in_response = jnp.maximum(indices - (positions - first_position), 0)
        is_in_response = (positions[in_response] == first_position) & (ends[in_response] == ends)
        in_prompt = jax.lax.cummax(jnp.where(positions == 0, indices, 0)) + first_position
        first_keys = jnp.where(is_in_response, in_response, in_prompt)

        # Each key ends at the last query that sees it, so that the blocks after that are skipped.
        is_shared = positions[ends - 1] - positions != ends - 1 - indices
        earliest_key_from_here = jax.lax.cummin(first_keys, reverse=True)
        shared_ends = jnp.searchsorted(earliest_key_from_here, indices, "right", method="sort")
        window_ends = jnp.where(is_shared, shared_ends, indices + window)
        return cls(jnp.minimum(ends, window_ends), first_keys)

    def visible(
        self, queries: TokenBlock, keys: TokenBlock, *, transposed: bool = False
    ) -> jax.Array:
        """Returns whether each query sees each key, as [queries, keys] or as the transpose."""
        query_axis = _AS_ROW if transposed else _AS_COLUMN
        key_axis = _AS_COLUMN if transposed else _AS_ROW
        query_indices = queries.indices[query_axis]
        ends = self.ends[keys.selector][key_axis]
        visible = (keys.indices[key_axis] <= query_indices) & (query_indices < ends)
        if self.first_keys is None:
            return visible
        return visible & (self.first_keys[queries.selector][query_axis] <= keys.indices[key_axis])


class KeyBlocks(NamedTuple):
    """The blocks of keys that a block of queries must visit: its prompt's, then its response's.

    Between the two is a gap, which the earlier responses to the same prompt fill.
    """

    visits: Any  # How many blocks to visit.
    first: Any
    visits_before_gap: Any
    gap_size: Any

    def block(self, visit: jax.Array) -> jax.Array:
        """Returns the index of the block to read at a visit, which counts from 0."""
        return self.first + visit + jnp.where(visit < self.visits_before_gap, 0, self.gap_size)


def key_blocks_to_visit(ends: jax.Array, queries_per_block: int, keys_per_block: int) -> KeyBlocks:
    """Returns the key blocks to visit. Each field has an entry for each block of queries."""
    query_starts = jnp.arange(0, len(ends), queries_per_block)[:, None]
    block_ends = ends.reshape(-1, keys_per_block).max(1)
    blocks = jnp.arange(len(block_ends))
    stop = buckets.ceil_div(query_starts + queries_per_block, keys_per_block)  # type: ignore[arg-type]
    is_seen = block_ends > query_starts  # [query blocks, key blocks], but for causality.
    first = jnp.argmax(is_seen, axis=1).astype(jnp.int32)
    gap_stop = jnp.max(jnp.where(is_seen, 0, blocks + 1), axis=1)
    gap_start = jnp.max(jnp.where(is_seen & (blocks < gap_stop[:, None]), blocks + 1, 0), axis=1)
    gap_size = jnp.where(gap_start > 0, gap_stop - gap_start, 0)
    return KeyBlocks(
        visits=jnp.ravel(stop) - first - gap_size,
        first=first,
        visits_before_gap=gap_start - first,
        gap_size=gap_size,
    )


def query_block_stops(ends: jax.Array, queries_per_block: int, keys_per_block: int) -> jax.Array:
    """Returns, for each block of keys, the index past the last block of queries that sees it."""
    return -(-ends.reshape(-1, keys_per_block).max(1) // queries_per_block)


# Attention over a packed row.


def packed_block_tokens(length: int, *, tiles: Tiles, on_cpu: bool) -> int:
    """Returns a block size, of at most the tile's, that divides the row with little padding."""
    blocks = buckets.ceil_div(length, tiles.packed.block)
    return buckets.round_up(buckets.ceil_div(length, blocks), 16)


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
    """Returns the attention output, [T, H, D], for one packed row.

    Queries are [T, H, D], keys and values are [T, K, D], and `ends` and `positions` are [T].
    T is a multiple of `packed_block_tokens`. The top of this file describes the mask. Blocks that
    don't see each other are skipped.
    """
    block_size = packed_block_tokens(len(ends), tiles=tiles, on_cpu=on_cpu)
    _, kv_heads, head_dim = keys.shape

    def in_blocks(array: jax.Array) -> jax.Array:
        """Returns [blocks, K, rows, D]. The rows run through each query head of a key head."""
        by_head = array.reshape(-1, block_size, *array.shape[1:]).swapaxes(1, 2)
        return by_head.reshape(len(by_head), kv_heads, -1, head_dim)

    mask = PackedMask.build(ends, positions, window)
    mask = jax.tree.map(lambda array: array.reshape(-1, block_size), mask)
    output = _packed(in_blocks(queries), in_blocks(keys), in_blocks(values), mask)
    by_head = output.reshape(len(output), -1, block_size, head_dim)
    return by_head.swapaxes(1, 2).reshape(queries.shape)


@jax.custom_vjp
def _packed(queries: jax.Array, keys: jax.Array, values: jax.Array, mask: PackedMask) -> jax.Array:
    output, _ = _packed_forward(queries, keys, values, mask)
    return output


def _packed_forward(
    queries: jax.Array, keys: jax.Array, values: jax.Array, mask: PackedMask
) -> tuple[jax.Array, tuple]:
    """Returns the output, and the residuals that the backward pass needs."""
    block_count, block_size = mask.ends.shape
    scale_to_bits = keys.shape[-1] ** -0.5 * BITS_PER_NAT

    def attend_query_block(inputs: tuple) -> tuple[jax.Array, jax.Array]:
        query_block, block_queries, to_visit = inputs

        def add_key_block(visit: jax.Array, softmax: OnlineSoftmax) -> OnlineSoftmax:
            key_block = to_visit.block(visit)
            return softmax.add(
                contract("kmd,ksd->kms", block_queries, keys[key_block]) * scale_to_bits,
                _visible(mask, block_queries.shape[1], query_block, key_block),
                partial(contract, "kms,ksd->kmd", right=values[key_block]),
            )

        empty = OnlineSoftmax.empty(block_queries.shape)
        output, log_sum = jax.lax.fori_loop(0, to_visit.visits, add_key_block, empty).result()
        return output.astype(block_queries.dtype), log_sum

    query_blocks = jnp.arange(block_count)
    key_blocks = key_blocks_to_visit(mask.ends.ravel(), block_size, block_size)
    results = jax.lax.map(attend_query_block, (query_blocks, queries, key_blocks))
    output, log_sum = checkpoint_name(results, COSTLY)
    return output, (queries, keys, values, mask, output, log_sum)


def _packed_backward(residuals: tuple, doutput: jax.Array) -> tuple:
    """Returns the inputs' gradients. The softmax's weights are recomputed from `log_sum`."""
    queries, keys, values, mask, output, log_sum = residuals
    block_count, block_size = mask.ends.shape
    scale = keys.shape[-1] ** -0.5
    # Σ weights · dweights for each query, which FlashAttention-2 calls D.
    mean_dweights = jnp.sum(doutput.astype(jnp.float32) * output, -1)

    def differentiate_key_block(dqueries: jax.Array, inputs: tuple) -> tuple[jax.Array, tuple]:
        key_block, block_keys, block_values, stop = inputs
        transposed_keys = block_keys.mT

        def add_query_block(query_block: jax.Array, gradients: tuple) -> tuple:
            dqueries, dkeys, dvalues = gradients
            block_queries = queries[query_block]
            block_doutput = doutput[query_block]
            scores = contract("ksd,kmd->ksm", block_keys, block_queries) * (scale * BITS_PER_NAT)
            visible = _visible(mask, block_queries.shape[1], query_block, key_block).T
            weights = jnp.exp2(jnp.where(visible, scores, MASKED) - log_sum[query_block][:, None])
            dweights = contract("ksd,kmd->ksm", block_values, block_doutput)
            dscores = weights * (dweights - mean_dweights[query_block][:, None]) * scale
            dscores = dscores.astype(block_queries.dtype)
            block_dqueries = dqueries[query_block]
            block_dqueries += contract_then_transpose("kds,ksm->kdm", transposed_keys, dscores)
            return (
                jax.lax.dynamic_update_index_in_dim(dqueries, block_dqueries, query_block, 0),
                dkeys + contract("ksm,kmd->ksd", dscores, block_queries),
                dvalues + contract("ksm,kmd->ksd", weights, block_doutput),
            )

        zeros = jnp.zeros(block_keys.shape, jnp.float32)
        dqueries, dkeys, dvalues = jax.lax.fori_loop(
            key_block, stop, add_query_block, (dqueries, zeros, zeros)
        )
        return dqueries, (dkeys.astype(keys.dtype), dvalues.astype(keys.dtype))

    stops = query_block_stops(mask.ends.ravel(), block_size, block_size)
    dqueries, (dkeys, dvalues) = jax.lax.scan(
        differentiate_key_block,
        jnp.zeros(queries.shape, jnp.float32),
        (jnp.arange(block_count), keys, values, stops),
    )
    return dqueries.astype(queries.dtype), dkeys, dvalues, None


_packed.defvjp(_packed_forward, _packed_backward)


def _visible(
    mask: PackedMask, rows: int, query_block: jax.Array, key_block: jax.Array
) -> jax.Array:
    """Returns the mask between two blocks, as [rows, keys]. It repeats for each query head."""
    block_size = mask.ends.shape[1]
    offsets = jnp.arange(rows) % block_size
    queries = TokenBlock((query_block, offsets), query_block * block_size + offsets)
    keys = TokenBlock(key_block, key_block * block_size + jnp.arange(block_size))
    return mask.visible(queries, keys)


# Attention over the paged KV cache.

TRANSPOSED_KEYS = True  # A CPU would otherwise repack each page for its product.
# How many bytes of keys a CPU gathers at a time. With more, the keys and values don't fit in a
# core's cache, and more idle rows are gathered beside a long one. With fewer, the loop itself is
# the cost.
_MOST_VISIT_BYTES = 2**19
_LEAST_VISIT_BYTES = 2**18
_ACCELERATOR_PAGES_PER_VISIT = 4


def cached_head_dim(head_dim: int) -> int:
    """Returns the size of a head in the KV cache. This version needs no padding."""
    return head_dim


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
    """Returns the causal attention output of T tokens in each row, shaped like the queries.

    Queries are [B, K, G, T, D], where G query heads share each of K key-value heads. Keys and
    values are [pages, K, page_tokens, D], but the keys' last two axes are swapped if the version
    has `TRANSPOSED_KEYS`. `tables` [B, P] lists each row's pages, and `starts` [B] has the position
    of each row's first query. If the cache is int8, `cache_scales` has the scales of its keys and
    of its values, each [pages, K, 1, page_tokens]. Otherwise it is empty.

    This version gathers a few rows' pages at a time.
    """
    rows, kv_heads, group, tokens, head_dim = queries.shape
    page_tokens = values.shape[2]
    if on_cpu:
        page_bytes = kv_heads * page_tokens * head_dim * values.dtype.itemsize
        most_rows = max(_MOST_VISIT_BYTES // page_bytes, 1)
        rows_per_visit = max(count for count in range(1, most_rows + 1) if rows % count == 0)
        pages_per_visit = max(_LEAST_VISIT_BYTES // (rows_per_visit * page_bytes * tokens), 1)
    else:
        rows_per_visit = rows
        pages_per_visit = _ACCELERATOR_PAGES_PER_VISIT
    pages_per_visit = min(pages_per_visit, tables.shape[1])
    tables = pad_to(tables, buckets.round_up(tables.shape[1], pages_per_visit))
    keys_per_visit = pages_per_visit * page_tokens

    def gather(cache: jax.Array, pages: jax.Array) -> jax.Array:
        """Returns the contents of `pages` [rows, pages], as [rows, K, pages, ...]."""
        heads = pages[:, None] * kv_heads + jnp.arange(kv_heads)[:, None]
        contents = jax.lax.collapse(cache, 0, 2).at[heads].get(mode="promise_in_bounds")
        # Only float32 was timed. In float16, `materialized` would also hide an overflow to -inf.
        return materialized(contents) if on_cpu and cache.dtype == jnp.float32 else contents

    def attend_rows(inputs: tuple[jax.Array, ...]) -> jax.Array:
        queries, tables, starts = inputs
        positions = (starts[:, None] + jnp.arange(group * tokens) % tokens)[:, None, :, None]

        def add_pages(visit: jax.Array, softmax: OnlineSoftmax) -> OnlineSoftmax:
            pages = tables.reshape(rows_per_visit, -1, pages_per_visit)[:, visit]
            block_keys = jax.lax.collapse(gather(keys, pages).swapaxes(2, 3), 3)
            block_values = jax.lax.collapse(gather(values, pages), 2, 4)
            key_scales: jax.Array | float = 1.0
            value_scales: jax.Array | float = 1.0
            if cache_scales:
                block_keys = block_keys.astype(queries.dtype)
                block_values = block_values.astype(queries.dtype)
                key_scales, value_scales = (
                    gather(scales, pages).reshape(rows_per_visit, kv_heads, 1, keys_per_visit)
                    for scales in cache_scales
                )
            scores = contract("bkmd,bkds->bkms", queries, block_keys) * key_scales
            return softmax.add(
                scores * (scale * BITS_PER_NAT),
                causal_mask(positions, visit * keys_per_visit + jnp.arange(keys_per_visit), window),
                lambda weights: contract("bkms,bksd->bkmd", weights * value_scales, block_values),
            )

        visits = -(-(starts.max() + tokens) // keys_per_visit)
        softmax = jax.lax.fori_loop(0, visits, add_pages, OnlineSoftmax.empty(queries.shape))
        output, _ = softmax.result()
        return output

    inputs = (queries.reshape(rows, kv_heads, -1, head_dim), tables, starts)
    row_batches = tuple(array.reshape(-1, rows_per_visit, *array.shape[1:]) for array in inputs)
    return jax.lax.map(attend_rows, row_batches).reshape(queries.shape)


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
    """Multiplies each group of rows of `inputs` [M, in] by its matrix, of `matrices` [E, in, out].

    Group e is the next `group_blocks[e]` × `block_rows` rows. The result is [M, out], and its rows
    past the last group mean nothing. This is a loop over blocks of rows, because
    `jax.lax.ragged_dot` is dense on a CPU and on a GPU.
    """
    in_blocks = inputs.reshape(-1, block_rows, inputs.shape[1])
    return _grouped(on_cpu, in_blocks, matrices, group_blocks).reshape(len(inputs), -1)


def groups_of_blocks(group_blocks: jax.Array, block_count: int) -> jax.Array:
    """Returns the group of each block, or the number of groups for a block that is unused."""
    is_past_group = jnp.cumsum(group_blocks) <= jnp.arange(block_count)[:, None]
    return jnp.sum(is_past_group, axis=1, dtype=jnp.int32)


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _grouped(
    on_cpu: bool, inputs: jax.Array, matrices: jax.Array, group_blocks: jax.Array
) -> jax.Array:
    """Multiplies `inputs` that are already in blocks, as [blocks, rows, in]."""
    groups = groups_of_blocks(group_blocks, len(inputs))

    def multiply_block(block: jax.Array, output: jax.Array) -> jax.Array:
        product = contract("ti,io->to", inputs[block], matrices[groups[block]])
        return jax.lax.dynamic_update_index_in_dim(output, product.astype(output.dtype), block, 0)

    zeros = jnp.zeros((*inputs.shape[:2], matrices.shape[2]), inputs.dtype)
    return jax.lax.fori_loop(0, _loop_length(on_cpu, inputs, group_blocks), multiply_block, zeros)


def _grouped_forward(on_cpu: bool, *arrays: jax.Array) -> tuple[jax.Array, tuple]:
    return _grouped(on_cpu, *arrays), arrays


def _grouped_backward(on_cpu: bool, residuals: tuple, doutput: jax.Array) -> tuple:
    inputs, matrices, group_blocks = residuals
    groups = groups_of_blocks(group_blocks, len(inputs))

    def add_block(block: jax.Array, gradients: tuple[jax.Array, jax.Array]) -> tuple:
        dinputs, dmatrices = gradients
        dblock = contract("to,io->ti", doutput[block], matrices[groups[block]]).astype(inputs.dtype)
        dmatrix = contract("ti,to->io", inputs[block], doutput[block])
        return dinputs.at[block].set(dblock), dmatrices.at[groups[block]].add(dmatrix, mode="drop")

    zeros = (jnp.zeros_like(inputs), jnp.zeros(matrices.shape, jnp.float32))
    length = _loop_length(on_cpu, inputs, group_blocks)
    dinputs, dmatrices = jax.lax.fori_loop(0, length, add_block, zeros)
    return dinputs, dmatrices.astype(matrices.dtype), None


_grouped.defvjp(_grouped_forward, _grouped_backward)


def _loop_length(on_cpu: bool, inputs: jax.Array, group_blocks: jax.Array) -> jax.Array | int:
    """Returns how many blocks to visit. Only a CPU skips the unused ones.

    A GPU would wait for its host at each iteration of a loop whose length depends on the data.
    """
    return group_blocks.sum() if on_cpu else len(inputs)


# The product with a quantized matrix.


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
    """Multiplies `inputs` [T, in] by one layer's matrix, and returns [T, out] in float32.

    `codes` is [layers, in × bits / 8, out], and `scales` and `offsets` are [layers, groups, out].
    The matrix is dequantized first, and rounded to the dtype of the inputs.
    """
    matrix = dequantize(codes[layer], scales[layer], offsets[layer], bits, inputs.dtype)
    return contract("ti,io->to", inputs, matrix)


def pack_codes(codes: jax.Array, bits: int) -> jax.Array:
    """Packs [..., groups, group size, out] codes into [..., in × bits / 8, out] bytes.

    With 8 bits, a byte is one code. With 4 bits, a group's first half is in the low bits of its
    bytes and its second half in the high bits, so that each half multiplies a run of inputs.
    """
    if bits == 4:
        first_half, second_half = jnp.split(codes, 2, axis=-2)
        codes = first_half | (second_half << 4)
    return jax.lax.collapse(codes, codes.ndim - 3, codes.ndim - 1)


def dequantize(
    codes: jax.Array, scales: jax.Array, offsets: jax.Array, bits: int, dtype: Any
) -> jax.Array:
    """Returns the [..., in, out] matrices in `dtype`, from packed codes and their groups' grids."""
    *leading, groups, outputs = scales.shape
    codes = codes.reshape(*leading, groups, 1, -1, outputs)
    if bits == 4:
        codes = (codes >> jnp.array([0, 4], jnp.uint8)[:, None, None]) & 15
    scales, offsets = (part.astype(jnp.float32)[..., None, None, :] for part in (scales, offsets))
    return (codes * scales + offsets).astype(dtype).reshape(*leading, -1, outputs)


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
    """Runs the gated delta rule for one token. delta_rule.py gives the formula.

    Returns each row's output, [B, K, G, value_dim], and the updated memory.

    `memory` is [N, K, G, key_dim, value_dim], and `slots` [B] has each row's state slot. A row
    whose slot is N changes nothing. Queries and keys are [B, K, key_dim], values are shaped like
    the output, and `decay` (e^g) and `strength` (β) are [B, K, G].
    """
    states = memory[slots] * decay[..., None, None]
    # The matrix products are written as sums, since XLA fuses those with the gather.
    queries = queries[:, :, None, :, None]
    keys = keys[:, :, None, :, None]
    delta = strength[..., None] * (values - jnp.sum(states * keys, axis=3))
    output = jnp.sum(states * queries, axis=3) + jnp.sum(queries * keys, axis=3) * delta
    return output, memory.at[slots].set(states + keys * delta[..., None, :], mode="drop")
