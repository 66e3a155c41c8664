"""The generation engine: which sequence is where, and what has been asked for."""

import itertools
from collections import deque
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax
import numpy as np

from rljax import buckets
from rljax.devices import process, sharding
from rljax.errors import RljaxError
from rljax.models.weights import Params
from rljax.rollout import forward_passes, kv_cache
from rljax.rollout.capacity import COPIES_PER_CALL, Capacity
from rljax.rollout.forward_passes import ON_DEVICE, Blocks, Drawn, Rows
from rljax.rollout.interfaces import Decoded
from rljax.rollout.kv_cache import Allocation, PageAllocator
from rljax.rollout.placement import RolloutWeights
from rljax.trajectories import Tokens

# What an engine keeps on the devices. Each method only queues work there.


class DeviceState:
    def __init__(self, capacity: Capacity) -> None:
        self._capacity, self._placement = capacity, capacity.placement
        self._newest = sharding.zeros(
            sharding.abstract_array(capacity.spec.mesh, (capacity.slots,), "int32")
        )
        self.weights = RolloutWeights({})
        self.pool: kv_cache.Pool = ()
        self.pages = 0  # In each replica's pool.

    def load(self, params: Params) -> None:
        self.weights = self._placement.lay_out(params)

    def unload(self, *, keep_pool: bool) -> None:
        self.weights = RolloutWeights({})
        if not keep_pool:
            self.pool, self.pages = (), 0

    def reserve(self, pages: int) -> None:
        """Makes the pool, or grows it, so that each replica has that many pages."""
        rungs = self._capacity.pool_rungs
        if not self.pool:
            self.pool, self.pages = (
                sharding.zeros(kv_cache.abstract(self._placement, rungs[0], self._capacity.cells)),
                rungs[0],
            )
        while self.pages < pages:
            self.pages = buckets.bucket_for(rungs, self.pages + 1)
            self.pool = kv_cache.grown(self._placement, self.pool, self.pages)
            process.return_freed_memory()

    def lowered(self, pages: int) -> Iterator[jax.stages.Lowered]:
        """Yields every decode and prefill program for a pool of that many pages."""
        capacity = self._capacity
        pool = kv_cache.abstract(self._placement, pages, capacity.cells)
        for count in capacity.row_rungs:
            rows = capacity.idle_rows(count)
            yield forward_passes.decode.lower(
                self._placement, capacity.decoding, self.weights, pool, self._newest, rows
            )
        for count in capacity.block_rungs:
            blocks = capacity.idle_blocks(count)
            yield forward_passes.prefill.lower(self._placement, self.weights, pool, blocks)

    def prefill(self, blocks: Blocks) -> None:
        self.pool = forward_passes.prefill(self._placement, self.weights, self.pool, blocks)

    def copy(self, moves: np.ndarray) -> None:
        self.pool = kv_cache.copy(self._placement, self.pool, moves)

    def decode(self, rows: Rows) -> Drawn:
        self.pool, self._newest, drawn = forward_passes.decode(
            self._placement, self._capacity.decoding, self.weights, self.pool, self._newest, rows
        )
        return jax.copy_to_host_async(drawn)


# Gathers the prefills of many sequences, to run them in batches.

Move = tuple[int, int]  # A source and a target.
NO_MOVE = (-1, -1)


class _Sequence(NamedTuple):
    tokens: np.ndarray
    cached: int  # The tokens that the cache has already.
    holding: Allocation


class PrefillQueue:
    """The prompts run first, then the copies of them, and then what goes on from those."""

    def __init__(self, capacity: Capacity) -> None:
        self._capacity = capacity
        self._clear()

    def __bool__(self) -> bool:
        return any(self._prompts) or any(self._moves) or any(self._sequels)

    def add(self, holding: Allocation, tokens: np.ndarray, *, cached: int | None = None) -> None:
        """Fills the cache of a prompt, or of a sequence whose first tokens are `cached`."""
        queue = self._prompts if cached is None else self._sequels
        if len(tokens) > (cached or 0):
            queue[holding.replica].append(_Sequence(tokens, cached or 0, holding))

    def copy(self, replica: int, page: Move, cell: Move) -> None:
        self._moves[replica].append((page, cell))

    def run(self, device: DeviceState) -> None:
        self._prefill(device, self._prompts)
        for first in range(0, max(map(len, self._moves)), COPIES_PER_CALL):
            padded = self._capacity.idle_moves()
            for own, moves in zip(np.split(padded, len(self._moves)), self._moves, strict=True):
                if part := moves[first : first + COPIES_PER_CALL]:
                    own[: len(part)] = part
            device.copy(padded)
        self._prefill(device, self._sequels)
        self._clear()

    def _prefill(self, device: DeviceState, by_replica: list[list[_Sequence]]) -> None:
        rungs = self._capacity.block_rungs
        chunks = [self._in_chunks(sequences, rungs[-1]) for sequences in by_replica]
        for parts in itertools.zip_longest(*chunks):
            size = buckets.bucket_for(rungs, max(len(part.starts) for part in parts if part))
            batch = self._capacity.idle_blocks(size)
            for replica, part in enumerate(parts):
                for column, values in zip(batch, part or (), strict=False):
                    column[replica * size :][: len(values)] = values
            device.prefill(batch)

    def _in_chunks(self, sequences: list[_Sequence], most_blocks: int) -> Iterator[Blocks]:
        """Cuts one replica's sequences into blocks of a page, and yields them a few at a time."""
        if not sequences:
            return
        page_tokens = self._capacity.page_tokens
        tables = np.zeros((len(sequences), self._capacity.table_width), np.int32)
        tokens, starts = [], []
        for table, (token_ids, cached, holding) in zip(tables, sequences, strict=True):
            table[: len(holding.pages)] = holding.pages
            first = cached - cached % page_tokens
            padded = np.pad(token_ids[first:], (0, -len(token_ids) % page_tokens))
            tokens.append(padded.reshape(-1, page_tokens))
            starts.append(np.maximum(np.arange(first, len(token_ids), page_tokens), cached))
        owners = np.repeat(np.arange(len(sequences)), [len(x) for x in starts])
        all_tokens = np.concatenate(tokens)
        all_starts = np.concatenate(starts)
        stops = np.array([len(sequence.tokens) for sequence in sequences])
        cells = np.array([sequence.holding.cell for sequence in sequences])
        for first in range(0, len(owners), most_blocks):
            chunk = slice(first, first + most_blocks)
            yield Blocks(
                tokens=all_tokens[chunk],
                starts=all_starts[chunk],
                stops=stops[owners[chunk]],
                tables=tables[owners[chunk]],
                cells=cells[owners[chunk]],
            )

    def _clear(self) -> None:
        replicas = range(self._capacity.replicas)
        self._prompts: list[list[_Sequence]] = [[] for _ in replicas]
        self._moves: list[list[tuple[Move, Move]]] = [[] for _ in replicas]
        self._sequels: list[list[_Sequence]] = [[] for _ in replicas]


# The generation engine: which sequence is where, and what has been asked for.

_WARM_UP_TOKENS = 1024


class _Prefix(NamedTuple):
    """A prefilled prompt. Its last token is left for decoding, so it serves every response."""

    prompt: tuple[int, ...]
    holding: Allocation


class _Parked(NamedTuple):
    """The cache of a response that has no slot while it waits for an answer."""

    holding: Allocation
    tokens: int


class _Dispatch(NamedTuple):
    slots: np.ndarray
    turns: np.ndarray
    rows: np.ndarray
    positions: np.ndarray
    budgets: np.ndarray
    drawn: Drawn | None


class Engine:
    def __init__(self, capacity: Capacity, seed: Sequence[int]) -> None:
        self.slots, self.ahead = capacity.slots, capacity.spec.hardware.dispatches_ahead
        self.capacity, self.device, self._seed = capacity, DeviceState(capacity), tuple(seed)
        self._pages, self._prefills = self._new_tables(), PrefillQueue(capacity)
        # A group's responses start one after the other, so one remembered prompt is enough.
        self._prefix: _Prefix | None = None
        self._earlier: list[_Prefix] = []  # They keep their pages until the prefills have run.
        self._parked: dict[tuple[int, ...], _Parked] = {}
        self._queued: deque[_Dispatch] = deque()
        # For each slot, as they will be once the queued dispatches have run to their end.
        self._tokens, self._positions, self._remaining = np.zeros((3, self.slots), np.int32)
        self._keys = np.zeros((self.slots, 2), np.uint32)
        self._turns = np.zeros(self.slots, np.int64)  # It tells a slot's responses apart.
        self._ended_at = np.full(self.slots, -1)  # The tokens cached, if an end token stopped it.

    def load(self, params: Params) -> None:
        self.device.load(params)

    def unload(self) -> None:
        """Frees for the learner whatever no running response needs."""
        self._forget_prefix()
        is_used = any(self._pages.rows) or bool(self._parked)
        self.device.unload(keep_pool=is_used)
        if not is_used:
            self._pages = self._new_tables()

    def warm_up(self, longest_prefill: int) -> None:
        """Compiles every program. A pool that grows is taken only as far as 1,024 tokens a row.

        A prefill of any length uses the same ones.
        """
        capacity, device = self.capacity, self.device
        per_row = self._pages_for(min(capacity.max_length, _WARM_UP_TOKENS)) + 1
        for pages in capacity.pool_rungs:
            process.compile_in_parallel(device.lowered(pages))
            device.reserve(pages)
            device.copy(capacity.idle_moves())
            for count in capacity.block_rungs:
                device.prefill(capacity.idle_blocks(count))
            for count in capacity.row_rungs:
                device.decode(capacity.idle_rows(count))
            if pages >= capacity.most_rows * per_row:
                break

    def start(
        self, slot: int, identity: tuple[int, ...], prompt: Tokens, so_far: Tokens, max_tokens: int
    ) -> int | None:
        """The response's draws depend on the seed, its identity and their position alone."""
        if self._go_on(slot, identity, prompt, so_far):
            prefilled: int | None = 0
        elif (prefilled := self._begin(slot, tuple(prompt), so_far)) is None:
            return None
        self._tokens[slot] = so_far[-1] if len(so_far) else prompt[-1]
        self._positions[slot], self._remaining[slot] = len(prompt) + len(so_far) - 1, max_tokens
        self._keys[slot] = np.random.SeedSequence([*self._seed, *identity]).generate_state(2)
        return prefilled

    def stop(self, slot: int) -> None:
        self._pages.let_go(self._vacate(slot))

    def park(self, slot: int, identity: tuple[int, ...], length: int) -> None:
        cached = length - 1  # The last token was drawn, but hasn't been through the model.
        # Decoding runs on past a stop string, and a recurrent state can't be taken back.
        if self.capacity.has_states and self._ended_at[slot] != cached:
            return self.stop(slot)
        self._parked[identity] = _Parked(self._vacate(slot, self._pages_for(cached)), cached)

    def free_parked(self, identity: tuple[int, ...]) -> None:
        if kept := self._parked.pop(identity, None):
            self._pages.let_go(kept.holding)

    def preemption_candidates(self) -> list[int]:
        self._run_prefills()
        replicas = self._pages.replicas
        growing = replicas[self._growing(self._next_budgets())]
        for replica, wanted in enumerate(np.bincount(growing)):
            if wanted > self._pages.free(replica):
                self._forget_prefix()
            if not self._evict_for(replica, wanted):
                return np.flatnonzero(replicas == replica).tolist()
        return []

    def dispatch(self, max_steps: int) -> int:
        capacity, budgets = self.capacity, np.minimum(self._next_budgets(), max_steps)
        self._run_prefills()
        self._pages.extend(self._growing(budgets))
        slots = np.flatnonzero(budgets)
        # Rows of like length are neighbours, and the longest start first.
        slots = slots[np.lexsort((-self._positions[slots], self._pages.replicas[slots]))]
        replicas = self._pages.replicas[slots]
        ranks = np.arange(len(slots)) - np.searchsorted(replicas, replicas)
        size = buckets.bucket_for(capacity.row_rungs, ranks.max(initial=0) + 1)
        places, rows, drawn = replicas * size + ranks, capacity.idle_rows(size), None
        columns: list[np.ndarray] = [
            np.arange(self.slots),
            self._tokens,
            self._positions,
            budgets,
            self._keys,
        ]
        for padded, column in zip(
            rows, [*columns, self._pages.tables, self._pages.cells], strict=True
        ):
            padded[places] = column[slots]
        if len(slots):
            self.device.reserve(self._pages.reach)
            drawn = self.device.decode(rows)
        turns, positions = self._turns[slots], self._positions[slots]
        self._queued.append(_Dispatch(slots, turns, places, positions, budgets[slots], drawn))
        self._tokens[slots] = ON_DEVICE
        self._positions += budgets
        self._remaining -= budgets
        return int(budgets.max())

    def collect(self) -> Decoded:
        dispatch = self._queued.popleft()
        is_current = dispatch.turns == self._turns[dispatch.slots]
        if not is_current.any():
            return Decoded.empty()
        slots, rows = dispatch.slots[is_current], dispatch.rows[is_current]
        drawn = Drawn(*(column[rows] for column in jax.device_get(dispatch.drawn)))
        is_real = np.arange(drawn.tokens.shape[1]) < drawn.counts[:, None]
        if not np.isfinite(drawn.logprobs[is_real]).all():
            raise _overflow(self.capacity.spec.dtype)
        last = drawn.tokens[np.arange(len(slots)), drawn.counts - 1]
        ended = np.isin(last, self.capacity.decoding.end_tokens)
        self._ended_at[slots[ended]] = (dispatch.positions[is_current] + drawn.counts)[ended]
        undone = dispatch.budgets[is_current] - drawn.counts
        self._positions[slots] -= undone
        self._remaining[slots] = np.where(ended, 0, self._remaining[slots] + undone)
        return Decoded(slots, *drawn, ended)

    def _vacate(self, slot: int, kept_pages: int = 0) -> Allocation:
        self._run_prefills()  # None may write to a page after it has changed hands.
        self._remaining[slot], self._ended_at[slot] = 0, -1
        self._turns[slot] += 1
        return self._pages.close(slot, kept_pages)

    def _begin(self, slot: int, prompt: tuple[int, ...], so_far: Tokens) -> int | None:
        """Gives the slot its cache, and queues the prefill of all that a shared prompt lacks."""
        needed = self._pages_for(length := len(prompt) + len(so_far))
        shared = (len(prompt) - 1) // self.capacity.page_tokens
        prefix = self._prefix.holding if self._prefix and self._prefix.prompt == prompt else None
        # A prompt counts once, however many replicas its group is spread over.
        prefilled = len(so_far) if prefix else length
        if not (prefix and self._has_room(prefix.replica, needed - shared)):
            by_load = sorted(range(self.capacity.replicas), key=self._pages.rows.__getitem__)
            if (
                replica := next((r for r in by_load if self._has_room(r, needed + 1)), None)
            ) is None:
                return None
            self._forget_prefix()
            self._evict_for(replica, needed + 1, cells=2)
            prefix = self._prefill_prompt(prompt, replica)

        self._evict_for(prefix.replica, needed - shared, cells=1)
        own = self._pages.new(prefix.replica, needed, prefix.pages[:shared])
        self._pages.open(slot, own)
        # The response goes on in the prompt's last page, so it needs its own.
        page = (prefix.pages[shared], own.pages[shared]) if prefix.pages[shared:] else NO_MOVE
        self._prefills.copy(own.replica, page, (prefix.cell, own.cell))
        if len(so_far):
            self._prefills.add(own, np.concatenate([prompt, so_far[:-1]]), cached=len(prompt) - 1)
        return prefilled

    def _go_on(self, slot: int, identity: tuple[int, ...], prompt: Tokens, so_far: Tokens) -> bool:
        """Gives the slot a parked response's cache, and queues the prefill of its answer."""
        if not (kept := self._parked.pop(identity, None)):
            return False
        tokens, (replica, pages, _) = np.concatenate([prompt, so_far[:-1]]), kept.holding
        needed = self._pages_for(len(tokens) + 1)
        has_row = self._pages.rows[replica] < self.capacity.most_rows
        if not (has_row and self._evict_for(replica, needed - len(pages))):
            self._pages.let_go(kept.holding)
            return False
        self._pages.open(slot, own := self._pages.grown(kept.holding, needed))
        self._prefills.add(own, tokens, cached=kept.tokens)
        return True

    def _evict_for(self, replica: int, pages: int, cells: int = 0) -> bool:
        """Drops the youngest parked caches until that many are free. Returns if they are."""
        if self._pages.free_cells(replica) < cells:
            self._run_prefills()  # It frees the earlier prompts'.
        while self._pages.free(replica) < pages or self._pages.free_cells(replica) < cells:
            own = [key for key, kept in self._parked.items() if kept.holding.replica == replica]
            if not own:
                return False
            self.free_parked(max(own))
        return True

    def _new_tables(self) -> PageAllocator:
        sizes = self.capacity
        return PageAllocator(
            sizes.slots, sizes.table_width, sizes.replicas, sizes.pages, sizes.cells
        )

    def _pages_for(self, tokens: int) -> int:
        return buckets.ceil_div(tokens, self.capacity.page_tokens)

    def _has_room(self, replica: int, pages: int) -> bool:
        """Asking for room to grow keeps a response from being paused as soon as it has started."""
        capacity, rows = self.capacity, self._pages.rows[replica]
        used = capacity.pages - self._pages.free(replica) + pages
        never_fills = capacity.never_fills and not self._parked
        is_roomy = never_fills or used + used // 4 + rows <= capacity.pages
        return rows == 0 or (rows < capacity.most_rows and is_roomy)

    def _next_budgets(self) -> np.ndarray:
        return np.minimum(self._remaining, self.capacity.decoding.steps)

    def _growing(self, budgets: np.ndarray) -> np.ndarray:
        """The slots that need another page."""
        held = self._pages.counts * self.capacity.page_tokens
        return np.flatnonzero((budgets > 0) & (self._positions + budgets > held))

    def _prefill_prompt(self, prompt: tuple[int, ...], replica: int) -> Allocation:
        if self._pages.free(replica) <= self.capacity.table_width:
            self._run_prefills()
        holding = self._pages.new(replica, self._pages_for(len(prompt) - 1))
        self._prefills.add(holding, np.array(prompt[:-1], np.int32))
        self._prefix = _Prefix(prompt, holding)
        return holding

    def _forget_prefix(self) -> None:
        if self._prefix:
            self._earlier.append(self._prefix)
        self._prefix = None
        if not self._prefills:
            self._run_prefills()

    def _run_prefills(self) -> None:
        if self._prefills:
            self.device.reserve(self._pages.reach)
            self._prefills.run(self.device)
        while self._earlier:
            self._pages.let_go(self._earlier.pop().holding)


def _overflow(dtype: str) -> RljaxError:
    wider = "" if dtype == "float32" else "Set model.dtype to float32, or check the checkpoint. "
    return RljaxError(
        f"The model overflows in {dtype}: its log-probs aren't finite. {wider}"
        "If training brought it there, lower the learning rate."
    )
