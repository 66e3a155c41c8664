"""A softmax-weighted sum, built up one block of keys at a time (arXiv 2205.14135).

Scores are in bits, since a GPU has an instruction for 2ˣ.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from rljax.buckets import ceil_div
from rljax.models.kernels.products import MASKED

# A softmax-weighted sum, built up one block of keys at a time (arXiv 2205.14135).
#
# Scores are in bits, since a GPU has an instruction for 2ˣ.

BITS_PER_NAT = math.log2(math.e)


def causal(queries: jax.Array, keys: jax.Array, window: int) -> jax.Array:
    """Who sees whom, from positions in shapes that broadcast. A window of 0 is none."""
    return (keys <= queries) & (keys > queries - window) if window else keys <= queries


class Running(NamedTuple):
    peak: jax.Array  # [..., queries]: the largest score so far.
    total: jax.Array  # [..., queries]: Σ 2^(score − peak).
    mixed: jax.Array  # [..., queries, D]: Σ 2^(score − peak) · value.

    @classmethod
    def empty(cls, shape: tuple[int, ...]) -> "Running":
        zeros = jnp.zeros(shape[:-1], jnp.float32)
        return cls(zeros + MASKED, zeros, jnp.zeros(shape, jnp.float32))

    def add(
        self, scores: jax.Array, visible: jax.Array, mix: Callable[[jax.Array], jax.Array]
    ) -> "Running":
        """Scores are [..., queries, keys], and `mix` multiplies such weights by the values."""
        scores = jnp.where(visible, scores, MASKED)
        peak = jnp.maximum(self.peak, scores.max(-1))
        weights, fading = jnp.exp2(scores - peak[..., None]), jnp.exp2(self.peak - peak)
        total = fading * self.total + weights.sum(-1)
        return Running(peak, total, fading[..., None] * self.mixed + mix(weights))

    def result(self) -> tuple[jax.Array, jax.Array]:
        """The weighted mean of the values, and log₂ Σ 2^score. With no key, the mean is 0."""
        total = jnp.maximum(self.total, 1.0)
        return self.mixed / total[..., None], self.peak + jnp.log2(total)


# Which tokens of a packed row see which.
#
# One array says it all: query i sees key j if j ≤ i < ends[j]. A prompt's tokens end where its last
# response does, and a response's tokens where it does. A padding token j ends at j + 1.
#
# A window counts positions, which jump where responses share a prompt. So with one, a second array
# has the first place that each query sees.


class KeyBlocks(NamedTuple):
    """The blocks of keys that a block of queries must visit: its prompt's, and then its own."""

    visits: Any
    first: Any
    before_gap: Any  # How many come before the other responses to the same prompt.
    gap: Any  # The blocks that those fill.

    def block(self, visit: jax.Array) -> jax.Array:
        return self.first + visit + jnp.where(visit < self.before_gap, 0, self.gap)


class Span(NamedTuple):
    """Some tokens of a row."""

    index: Any  # It takes them out of an array.
    places: jax.Array


class Mask(NamedTuple):
    ends: Any
    firsts: Any = None  # Only with a window.

    @classmethod
    def of(cls, ends: jax.Array, positions: jax.Array, window: int) -> "Mask":
        if not window:
            return cls(ends)
        places, oldest = jnp.arange(len(ends)), jnp.maximum(positions - window + 1, 0)
        behind = jnp.maximum(places - (positions - oldest), 0)
        is_own = (positions[behind] == oldest) & (ends[behind] == ends)
        in_prompt = jax.lax.cummax(jnp.where(positions == 0, places, 0)) + oldest
        firsts = jnp.where(is_own, behind, in_prompt)
        # Each key now ends at its last reader, so that the blocks after that are skipped.
        is_shared = positions[ends - 1] - positions != ends - 1 - places
        earliest = jax.lax.cummin(firsts, reverse=True)
        passed = jnp.searchsorted(earliest, places, "right", method="sort")
        return cls(jnp.minimum(ends, jnp.where(is_shared, passed, places + window)), firsts)

    def visible(self, queries: Span, keys: Span, *, transposed: bool = False) -> jax.Array:
        """[queries, keys], or the transpose."""
        down, across = ((slice(None), None), (None, slice(None)))[:: -1 if transposed else 1]
        places, ends = queries.places[down], self.ends[keys.index][across]
        seen = (keys.places[across] <= places) & (places < ends)
        if self.firsts is None:
            return seen
        return seen & (self.firsts[queries.index][down] <= keys.places[across])


def key_blocks(ends: jax.Array, queries_per_block: int, keys_per_block: int) -> KeyBlocks:
    """Each field has an entry for each block of queries."""
    starts = jnp.arange(0, len(ends), queries_per_block)[:, None]
    reach = ends.reshape(-1, keys_per_block).max(1)
    index, stop = jnp.arange(len(reach)), ceil_div(starts + queries_per_block, keys_per_block)  # type: ignore[arg-type]
    is_seen = reach > starts
    first = jnp.argmax(is_seen, axis=1).astype(jnp.int32)
    gap_stop = jnp.max(jnp.where(is_seen, 0, index + 1), axis=1)
    gap_start = jnp.max(jnp.where(is_seen & (index < gap_stop[:, None]), index + 1, 0), axis=1)
    gap = jnp.where(gap_start > 0, gap_stop - gap_start, 0)
    return KeyBlocks(jnp.ravel(stop) - first - gap, first, gap_start - first, gap)


def query_block_stops(ends: jax.Array, queries_per_block: int, keys_per_block: int) -> jax.Array:
    """For each block of keys, the first block of queries that is past all that see it."""
    return -(-ends.reshape(-1, keys_per_block).max(1) // queries_per_block)
