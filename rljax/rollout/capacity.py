"""An engine's sizes: its replicas, its cache, and the few shapes that it compiles."""

import math

import numpy as np

from rljax import buckets
from rljax.devices import sharding
from rljax.devices.hardware import USABLE_SHARE
from rljax.errors import RljaxError
from rljax.models.spec import ModelSpec
from rljax.rollout import kv_cache, placement
from rljax.rollout.forward_passes import DISPATCH_STEPS, Blocks, Decoding, Rows
from rljax.rollout.sampling import SamplingParams

COPIES_PER_CALL = 16  # For each replica.
_CPU_CACHE_SHARE = 0.2  # Of the memory, which a CPU shares with every other program.
_STATES_SHARE = 0.6  # Of the cache's room. Past it, fewer rows run at once.
_FIRST_TOKENS_PER_ROW = 256  # Where a pool that grows starts.


class Capacity:
    """Worked out from shapes alone, so that a run can be planned with no devices."""

    def __init__(
        self,
        spec: ModelSpec,
        sampling: SamplingParams,
        end_tokens: tuple[int, ...],
        *,
        slots: int,
        max_length: int,
        parked: int = 0,
        cache_tokens: int = 0,
        held_bytes: int = 0,
        most_cache_bytes: float = np.inf,
        caches: int = 1,
        grows: bool = False,
        is_cast: bool = False,
        steps: int = DISPATCH_STEPS,
    ) -> None:
        """
        Args:
            max_length: of prompt and response together.
            parked: the sequences whose cache is worth keeping while they have no slot.
            cache_tokens: the cache's size over all replicas. 0 takes the memory that is free.
            held_bytes: what each device holds for others, the weights as they are given included.
            most_cache_bytes: for each device, if the cache must also fit beside something else.
            caches: how many like this one will share the free memory.
            grows: the cache starts small and doubles, as it always does on a CPU.
            is_cast: the weights will be given in the compute dtype.
            steps: the most tokens per row in a dispatch.
        """
        devices = spec.hardware
        free = USABLE_SHARE * devices.memory_bytes - held_bytes
        self.placement = placement.choose(
            spec, free, max_length, is_cast=is_cast or spec.dtype == "float32"
        )
        self.spec, self.decoding = self.placement.spec, Decoding(sampling, end_tokens, steps)
        self.slots, self.max_length, self.page_tokens = slots, max_length, devices.page_tokens
        self.replicas = sharding.shard_count(self.spec.mesh, "batch")
        self.table_width = buckets.ceil_div(max_length, self.page_tokens)
        if 0 < cache_tokens < max_length:
            raise RljaxError(
                f"rollout.cache_tokens is {cache_tokens}, but one sequence of full length needs "
                f"{max_length}. Raise it, or lower max_new_tokens."
            )

        # The sizes from here on are for one replica.
        # Experts see the tokens of every device that shares them.
        sharers = self.spec.mesh.shape["fsdp"] if spec.arch.experts else 1
        self.block_rungs = sorted({max(n // sharers, 1) for n in devices.prefill_pages})
        # It may go a little past its share of the slots, to keep a group with its prompt.
        share, waiting = (buckets.ceil_div(n, self.replicas) for n in (slots, parked))
        self.most_rows = rows = min(share + share // 64 * 8, slots)
        room = free - self.placement.copied_bytes - self.working_bytes
        room = _CPU_CACHE_SHARE * devices.memory_bytes if devices.is_cpu else room / caches
        room = min(room, most_cache_bytes)

        # Each row has a cell, and so has each prompt that is being prefilled.
        cell_bytes = sharding.device_bytes(kv_cache.abstract(self.placement, 0, 1))
        self.has_states, self.cells = bool(cell_bytes), 2 * rows + waiting + 1
        if self.has_states:
            wanted = rows + waiting + buckets.ceil_div(rows, 8)
            self.cells = max(min(wanted, int(_STATES_SHARE * room / cell_bytes)), 2)
            self.most_rows = rows = min(rows, self.cells - 1)
        # Its rows double, but for one more rung where most decode steps are spent.
        share = min(share, rows)
        rungs = buckets.bucket_sizes(max(8, share // 8), share)
        self.row_rungs = sorted({*rungs, max(share * 3 // 32 * 8, rungs[0]), rows})

        pages = int((room - self.cache_bytes(0)) / (self.cache_bytes(1) - self.cache_bytes(0)))
        pages = cache_tokens // self.page_tokens // self.replicas if cache_tokens else pages
        # A prompt's last page is kept until its responses have each taken a copy.
        longest = self.table_width + 1
        pages = max(pages, rows * longest) if cache_tokens >= slots * max_length else pages
        most = (rows + waiting) * longest
        self.pages = min(max(pages, longest), most)
        self.never_fills = self.pages >= rows * longest  # With running sequences.
        first = rows * buckets.ceil_div(_FIRST_TOKENS_PER_ROW, self.page_tokens)
        grows = grows or devices.is_cpu
        self.pool_rungs = buckets.bucket_sizes(first, self.pages) if grows else [self.pages]

    @property
    def warnings(self) -> list[str]:
        gathering = (
            "Decoding will be slow: the weights don't fit when split by the model's key-value "
            "heads, so each token gathers them. Use more devices, or ones with more memory."
        )
        running = self.replicas * self.most_rows
        crowding = (
            f"Only {running} of the {self.slots} slots can decode at once: there is no memory "
            "for more recurrent states. Lower rollout.slots, or use more devices."
        )
        return [gathering] * self.placement.gathers + [crowding] * (running < self.slots)

    @property
    def cache_tokens(self) -> int:
        return self.replicas * self.pages * self.page_tokens

    def cache_bytes(self, pages: int) -> int:
        """On each device."""
        return sharding.device_bytes(kv_cache.abstract(self.placement, pages, self.cells))

    @property
    def own_bytes(self) -> int:
        """The most that it takes on each device, beside the weights as they are given."""
        return self.placement.copied_bytes + self.cache_bytes(self.pages) + self.working_bytes

    @property
    def working_bytes(self) -> int:
        """What the larger of prefill and decode needs on each device, beside its arguments."""
        arch, shape = self.spec.arch, self.spec.mesh.shape
        size = np.dtype(self.spec.dtype).itemsize
        inside = 12 * arch.width + (8 + size) * arch.mlp_width // shape["tensor"]
        if arch.experts:
            inside += arch.experts.active * shape["fsdp"] * size * (2 * arch.width + arch.mlp_width)
        logits = 8 * arch.vocab_size // shape["tensor"]
        prefilled = self.block_rungs[-1] * self.page_tokens
        per_prefilled, per_row = inside, inside + logits
        if sizes := arch.recurrence:
            heads = sizes.value_heads // math.gcd(sizes.key_heads, shape["tensor"])
            per_prefilled += 4 * heads * 10 * (sizes.key_dim + sizes.value_dim + self.page_tokens)
            per_row += 4 * heads * sizes.key_dim * sizes.value_dim
        working = max(prefilled * per_prefilled, self.most_rows * per_row)
        if not self.placement.unstacked:
            # A layer is copied out of its stack, or gathered.
            weights = sharding.device_bytes(self.placement.abstract()) * shape["fsdp"]
            working += 2 * weights // arch.layers
        return working

    def idle_rows(self, per_replica: int) -> Rows:
        count = per_replica * self.replicas
        tokens, positions, budgets, cells = np.zeros((4, count), np.int32)
        keys, tables = (
            np.zeros((count, 2), np.uint32),
            np.zeros((count, self.table_width), np.int32),
        )
        slots = np.full(count, self.slots, np.int32)
        return Rows(slots, tokens, positions, budgets, keys, tables, cells)

    def idle_blocks(self, per_replica: int) -> Blocks:
        count = per_replica * self.replicas
        starts, stops = np.full((2, count), -self.page_tokens, np.int32)
        tokens, tables = (
            np.zeros((count, n), np.int32) for n in (self.page_tokens, self.table_width)
        )
        return Blocks(tokens, starts, stops, tables, np.zeros(count, np.int32))

    def idle_moves(self) -> np.ndarray:
        return np.full((self.replicas * COPIES_PER_CALL, 2, 2), -1, np.int32)
