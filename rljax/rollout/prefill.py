"""Gathers the prefills of many sequences, to run them in batches."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from rljax import ladders
from rljax.rollout.capacity import COPIES_PER_CALL, Capacity
from rljax.rollout.device import DeviceState
from rljax.rollout.forward_passes import Blocks
from rljax.rollout.pages import Holding

Move = tuple[int, int]  # A source and a target.
NO_MOVE = (-1, -1)


class _Sequence(NamedTuple):
    tokens: np.ndarray
    cached: int  # The tokens that the cache has already.
    holding: Holding


class PrefillQueue:
    """The prompts run first, then the copies of them, and then what goes on from those."""

    def __init__(self, capacity: Capacity) -> None:
        self._capacity = capacity
        self._clear()

    def __bool__(self) -> bool:
        return any(self._prompts) or any(self._moves) or any(self._sequels)

    def add(self, holding: Holding, tokens: np.ndarray, *, cached: int | None = None) -> None:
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
            size = ladders.fit(rungs, max(len(part.starts) for part in parts if part))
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
