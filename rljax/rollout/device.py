"""What an engine keeps on the devices. Each method only queues work there."""

from collections.abc import Iterator

import jax
import numpy as np

from rljax import ladders
from rljax.devices import process, sharding
from rljax.models.weights import Params
from rljax.rollout import cache, forward_passes
from rljax.rollout.capacity import Capacity
from rljax.rollout.forward_passes import Blocks, Drawn, Rows
from rljax.rollout.placement import Weights


class DeviceState:
    def __init__(self, capacity: Capacity) -> None:
        self._capacity, self._placement = capacity, capacity.placement
        self._newest = sharding.zeros(
            sharding.abstract(capacity.spec.mesh, (capacity.slots,), "int32")
        )
        self.weights = Weights({})
        self.pool: cache.Pool = ()
        self.pages = 0  # In each replica's pool.

    def load(self, params: Params) -> None:
        self.weights = self._placement.lay_out(params)

    def unload(self, *, keep_pool: bool) -> None:
        self.weights = Weights({})
        if not keep_pool:
            self.pool, self.pages = (), 0

    def reserve(self, pages: int) -> None:
        """Makes the pool, or grows it, so that each replica has that many pages."""
        rungs = self._capacity.pool_rungs
        if not self.pool:
            self.pool, self.pages = (
                sharding.zeros(cache.abstract(self._placement, rungs[0], self._capacity.cells)),
                rungs[0],
            )
        while self.pages < pages:
            self.pages = ladders.fit(rungs, self.pages + 1)
            self.pool = cache.grown(self._placement, self.pool, self.pages)
            process.return_freed_memory()

    def lowered(self, pages: int) -> Iterator[jax.stages.Lowered]:
        """Yields every decode and prefill program for a pool of that many pages."""
        capacity = self._capacity
        pool = cache.abstract(self._placement, pages, capacity.cells)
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
        self.pool = cache.copy(self._placement, self.pool, moves)

    def decode(self, rows: Rows) -> Drawn:
        self.pool, self._newest, drawn = forward_passes.decode(
            self._placement, self._capacity.decoding, self.weights, self.pool, self._newest, rows
        )
        return jax.copy_to_host_async(drawn)
