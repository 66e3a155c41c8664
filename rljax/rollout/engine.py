"""The generation engine, in the shape of JetStream's: prefill, insert, generate."""

import itertools
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import jax
import numpy as np

from rljax import buckets, sharding
from rljax.errors import RljaxError
from rljax.models.decoder import ModelSpec, constrain_params, unstack
from rljax.models.layout import weight_table
from rljax.models.weights import Params, abstract_params
from rljax.rollout import cache, programs
from rljax.rollout.buffer import Piece
from rljax.rollout.programs import DISPATCH_STEPS, PREFIX_AXES, Rows, Weights
from rljax.rollout.sampling import Sampling

_CACHE_SHARE_OF_MEMORY = 0.2
_WARM_UP_TOKENS = 1024


class Prefix(NamedTuple):
    """A prefilled sequence.

    Its last token is left for the first decode step. So prefill draws nothing, and one prefix
    serves every response to a prompt.
    """

    tokens: np.ndarray
    cache: cache.KeysValues


@dataclass
class DecodeState:
    """The cache, and a row for each slot. The engine's methods update it in place."""

    pool: cache.PagePool
    rows: Rows


class Engine:
    def __init__(
        self,
        spec: ModelSpec,
        sampling: Sampling,
        end_tokens: tuple[int, ...],
        *,
        slots: int,
        max_length: int,
        cache_tokens: int = 0,
    ) -> None:
        """`max_length` covers prompt and response. `cache_tokens` = 0 derives the budget."""
        self.spec, self.sampling, self.end_tokens = spec, sampling, end_tokens
        self.slots, self.max_length = slots, max_length
        self._page_tokens = page = spec.hardware.page_tokens
        longest = self._pages_for(max_length)
        if 0 < cache_tokens < longest * page:
            raise RljaxError(
                f"rollout.cache_tokens is {cache_tokens}, but one sequence of full length needs "
                f"{longest * page}. Raise it, or lower max_new_tokens."
            )
        arch = spec.arch
        token_bytes = (
            2 * arch.layers * arch.kv_heads * arch.head_dim * jax.numpy.dtype(spec.dtype).itemsize
        )
        affordable = int(
            spec.hardware.memory_bytes * spec.mesh.size * _CACHE_SHARE_OF_MEMORY / token_bytes
        )
        self._budget = max(longest, min((cache_tokens or affordable) // page, slots * longest))

        def in_shards(size: int) -> int:
            return size + -size % sharding.shard_count(spec.mesh, "batch")

        # The ladders double, but for one more rung where most decode steps are spent.
        pools = buckets.ladder(in_shards(2 * slots), in_shards(self._budget))
        rows = buckets.ladder(in_shards(max(8, slots // 8)), in_shards(slots))
        self._pool_rungs = sorted({*pools, min(in_shards(3 * slots), pools[-1])})
        self._row_rungs = sorted({*rows, max(in_shards(slots * 3 // 32 * 8), rows[0])})

    @property
    def most_pages(self) -> int:
        return self._pool_rungs[-1]

    def load_params(self, params: Params) -> Weights:
        """The weights as the other methods take them: matrices in the compute dtype."""
        spec = self.spec
        wanted = abstract_params(weight_table(spec.arch) | spec.adapters, spec.mesh, spec.dtype)
        wide = {name: x for name, x in params.items() if x.dtype != wanted[name].dtype}
        params = params | _cast(spec, wide) if wide else params
        layers = range(spec.arch.layers if spec.unrolls_decode else 0)
        return Weights(params, tuple(unstack(spec, params, index) for index in layers))

    def fits(self, lengths: Iterable[int]) -> bool:
        """Whether sequences of these lengths can all take one more call of `generate`."""
        return sum(map(self._pages_for, lengths)) <= self._budget

    def init_decode_state(self) -> DecodeState:
        pool = cache.PagePool(self.spec, self._page_tokens, self._pool_rungs)
        return DecodeState(pool, _idle_rows(self.slots))

    def prefill(
        self,
        *,
        params: Weights,
        existing_prefix: Prefix | None = None,
        padded_tokens: np.ndarray,
        true_length: int,
    ) -> Prefix:
        """Runs tokens through the model in chunks, after those of `existing_prefix`."""
        page, tokens = self._page_tokens, np.asarray(padded_tokens, np.int32)[:true_length]
        if existing_prefix is None:
            cached, arrays = 0, cache.empty(self.spec, 2, page, PREFIX_AXES)
        else:
            cached, arrays = len(existing_prefix.tokens) - 1, existing_prefix.cache
            tokens = np.concatenate([existing_prefix.tokens, tokens])
        while (capacity := arrays.keys.shape[1] * page) < len(tokens) - 1:
            arrays = programs.doubled(self.spec, arrays)
        chunk = programs.prefill_chunk(capacity, page)
        padded = np.pad(tokens[:-1], (0, capacity - len(tokens) + 1))
        chunks = cached // chunk, buckets.ceil_div(len(tokens) - 1, chunk)
        return Prefix(tokens, programs.prefill(self.spec, params.stacked, arrays, padded, *chunks))

    def insert(
        self,
        prefix: Prefix,
        decode_state: DecodeState,
        slot: int,
        *,
        key: np.ndarray,
        max_tokens: int,
    ) -> DecodeState:
        """Starts a response. Its draws depend on `key` ([2], uint32) and position alone."""
        pool, rows = decode_state.pool, decode_state.rows
        pool.release(slot)
        pool.reserve(slot, len(prefix.tokens))
        pool.write(slot, prefix.cache)
        rows.tokens[slot], rows.positions[slot] = prefix.tokens[-1], len(prefix.tokens) - 1
        rows.remaining[slot], rows.keys[slot] = max_tokens, key
        return decode_state

    def release(self, decode_state: DecodeState, slot: int) -> None:
        decode_state.pool.release(slot)
        decode_state.rows.remaining[slot] = 0

    def generate(
        self, params: Weights, decode_state: DecodeState, *, max_steps: int = DISPATCH_STEPS
    ) -> tuple[DecodeState, dict[int, Piece]]:
        """Decodes several tokens for each running slot, and frees the slots that end."""
        pool, table = decode_state.pool, decode_state.rows
        live = np.flatnonzero(table.remaining).tolist()
        steps = min(max_steps, DISPATCH_STEPS)
        for slot in live:
            pool.reserve(slot, table.positions[slot] + min(steps, table.remaining[slot]))
        pool.shrink()
        for slot in live:
            current = table.positions[slot] // self._page_tokens
            table.pages[slot] = pool.pages[slot][current : current + 2]
        rows = _idle_rows(buckets.fit(self._row_rungs, len(live)))
        for padded, column in zip(rows, table, strict=True):
            padded[: len(live)] = column[live]
        min_live = programs.rows_to_go_on(len(live))
        after, drawn = jax.device_get(self._decode(params, pool, live, rows, steps, min_live))

        pieces = {}
        for row, slot in enumerate(live):
            count = after.positions[row] - table.positions[slot]
            tokens, logprobs, entropy = (column[row, :count] for column in drawn)
            pieces[slot] = Piece(tokens, logprobs, entropy, ended=tokens[-1] in self.end_tokens)
            for column, new in zip(table, after, strict=True):
                column[slot] = new[row]
            if not table.remaining[slot]:
                pool.release(slot)
        return decode_state, pieces

    def warm_up(self, params: Weights, longest_prefill: int) -> None:
        """Compiles every program that sequences of up to 1,024 tokens can need."""
        page, length = self._page_tokens, min(self.max_length, _WARM_UP_TOKENS)
        prefixes = [cache.empty(self.spec, 2, page, PREFIX_AXES)]
        while prefixes[-1].keys.shape[1] * page < min(longest_prefill, length) - 1:
            prefixes.append(programs.doubled(self.spec, prefixes[-1]))
        for prefix in prefixes:
            tokens = np.zeros(prefix.keys.shape[1] * page, np.int32)
            programs.prefill(self.spec, params.stacked, prefix, tokens, 0, 0)

        pool = self.init_decode_state().pool
        pool.reserve(0, 0)
        for below, size in itertools.pairwise([0, *self._pool_rungs]):
            if below * 7 // 8 >= self.slots * self._pages_for(length):
                break
            if below:
                pool.resize(size)
            for prefix in prefixes:
                pool.write(0, prefix)
            for count in self._row_rungs:
                if count * self._pages_for(length) > below * 7 // 8:
                    self._decode(params, pool, [], _idle_rows(count), 0, 1)
        pool.shrink()

    def _decode(
        self, params: Weights, pool: cache.PagePool, live: list[int], rows: Rows, *limits: int
    ) -> tuple[Rows, programs.Drawn]:
        settings = (self.spec, self.sampling, self.end_tokens)
        pool.arrays, rows, drawn = programs.decode(
            *settings, params, pool.arrays, pool.layout(live), rows, *limits
        )
        return rows, drawn

    def _pages_for(self, length: int) -> int:
        return buckets.ceil_div(min(length + DISPATCH_STEPS, self.max_length), self._page_tokens)


@partial(jax.jit, static_argnums=0)
def _cast(spec: ModelSpec, params: Params) -> Params:
    return constrain_params(spec, {name: x.astype(spec.dtype) for name, x in params.items()})


def _idle_rows(count: int) -> Rows:
    tokens, positions, remaining = np.zeros((3, count), np.int32)
    keys, pages = np.zeros((count, 2), np.uint32), np.zeros((count, 2), np.int32)
    return Rows(tokens, positions, remaining, keys, pages)
