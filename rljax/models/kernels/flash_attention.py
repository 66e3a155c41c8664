"""The parts of flash attention that its versions share: the online softmax, and the masks.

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
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from rljax.buckets import ceil_div
from rljax.models.kernels.products import MASKED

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


def key_blocks(ends: jax.Array, queries_per_block: int, keys_per_block: int) -> KeyBlocks:
    """Returns the key blocks to visit. Each field has an entry for each block of queries."""
    query_starts = jnp.arange(0, len(ends), queries_per_block)[:, None]
    block_ends = ends.reshape(-1, keys_per_block).max(1)
    blocks = jnp.arange(len(block_ends))
    stop = ceil_div(query_starts + queries_per_block, keys_per_block)  # type: ignore[arg-type]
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
