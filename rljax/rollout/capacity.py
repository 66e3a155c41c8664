"""An engine's sizes: its replicas, its KV cache, and the bucket sizes that it compiles.

On an accelerator the KV cache takes the free memory, unless `rollout.cache_tokens` sets its size.
That field does the job of vLLM's `gpu_memory_utilization`, in tokens.
"""

import math

import numpy as np

from rljax import buckets
from rljax.devices import sharding
from rljax.devices.hardware import USABLE_SHARE
from rljax.errors import RljaxError
from rljax.models.architecture import CACHES
from rljax.models.layout import weight_table
from rljax.models.spec import ModelSpec
from rljax.models.weights import abstract_params
from rljax.rollout import kv_cache
from rljax.rollout.forward_passes import DISPATCH_STEPS, Blocks, DecodeSettings, Rows
from rljax.rollout.kv_cache import CacheSize, WindowSizes
from rljax.rollout.placement import choose_placement
from rljax.rollout.sampling import SamplingParams

COPIES_PER_CALL = 16  # For each replica.
_CPU_CACHE_SHARE = 0.2  # Of the memory, which a CPU shares with every other program.
_STATES_SHARE = 0.6  # Of the cache's memory, for recurrent states. Past it, fewer rows run at once.
_FIRST_TOKENS_PER_ROW = 256  # The first size of a KV cache that grows.


class Capacity:
    """An engine's sizes. They come from shapes alone, so a run can be planned with no devices.

    On an accelerator, the KV cache gets the usable memory, less `held_bytes`, the weights' copy for
    decoding and the activations. On a CPU it gets a fifth of the memory. Either way it holds at
    least one sequence of full length, and no more than the slots can use.

    Args:
        max_length: of prompt and response together.
        parked: the number of sequences whose KV cache is worth keeping while they await a tool.
        cache_tokens: the KV cache's size over all replicas. 0 takes the memory that is free.
        held_bytes: what each device holds for others, including the weights as they are given.
        most_cache_bytes: a limit for each device, if the cache must also fit beside an update.
        caches: the number of caches like this one that will share the free memory.
        grows: the cache starts small and doubles, as it always does on a CPU.
        is_cast: the weights will be given in the compute dtype.
        steps: the most tokens per row in a dispatch.

    Attributes:
        spec: the model, on the mesh that decodes.
        table_width: the number of pages in a sequence of full length.
        never_fills: every running sequence can reach full length, so none is ever preempted.

    These attributes count for one replica:
        most_rows: the sequences that can decode at once.
        pages: the KV cache's full size.
        window: the sizes of the sliding-window layers' pages, or None if no sequence outgrows a
            window. Those layers then have a page wherever the others do.
        state_slots: the slots for recurrent states.
        row_buckets: the bucket sizes for a decode call's rows.
        block_buckets: the bucket sizes for a prefill's blocks.
        page_buckets: the sizes that the KV cache grows through. The last is `pages`.
    """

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
        if 0 < cache_tokens < max_length:
            raise RljaxError(
                f"rollout.cache_tokens is {cache_tokens}, but one sequence of full length needs "
                f"{max_length}. Raise it, or lower max_new_tokens."
            )
        devices = spec.hardware
        free_bytes = USABLE_SHARE * devices.memory_bytes - held_bytes
        self.placement = choose_placement(
            spec, free_bytes, max_length, is_cast=is_cast or spec.dtype == "float32"
        )
        self.spec = self.placement.spec
        self.decoding = DecodeSettings(sampling, end_tokens, steps)
        self.slots = slots
        self.max_length = max_length
        self.page_tokens = devices.page_tokens
        self.replicas = sharding.shard_count(self.spec.mesh, "batch")
        self.table_width = buckets.ceil_div(max_length, self.page_tokens)

        # Experts see the tokens of every device that shares them, so each device prefills fewer.
        expert_shards = self.spec.mesh.shape["fsdp"] if spec.arch.experts else 1
        self.block_buckets = sorted(
            {max(pages // expert_shards, 1) for pages in devices.prefill_pages}
        )
        slots_per_replica = buckets.ceil_div(slots, self.replicas)
        parked_per_replica = buckets.ceil_div(parked, self.replicas)
        # A replica may go a little past its share of the slots, to keep a group with its prompt.
        self.most_rows = min(slots_per_replica + slots_per_replica // 64 * 8, slots)

        if devices.is_cpu:
            cache_budget = _CPU_CACHE_SHARE * devices.memory_bytes
        else:
            cache_budget = (free_bytes - self.placement.copied_bytes - self.working_bytes) / caches
        cache_budget = min(cache_budget, most_cache_bytes)

        # Each row has a state slot, and so has each prompt that is being prefilled.
        state_bytes = self._bytes_of(CacheSize(0, 0, 1))
        self.has_recurrent_states = state_bytes > 0
        if self.has_recurrent_states:
            wanted = self.most_rows + parked_per_replica + buckets.ceil_div(self.most_rows, 8)
            affordable = int(_STATES_SHARE * cache_budget / state_bytes)
            self.state_slots = max(min(wanted, affordable), 2)
            self.most_rows = min(self.most_rows, self.state_slots - 1)
        else:  # They take no memory, so there can be plenty.
            self.state_slots = 2 * self.most_rows + parked_per_replica + 1
        self.row_buckets = _row_buckets(min(slots_per_replica, self.most_rows), self.most_rows)

        # One page more than its length: a prompt's last page is kept until it has been copied.
        pages_per_sequence = self.table_width + 1
        pages_for_all_rows = self.most_rows * pages_per_sequence
        most_useful_pages = (self.most_rows + parked_per_replica) * pages_per_sequence
        page_budget = cache_budget - state_bytes * self.state_slots
        self.window = None
        if cache_tokens:
            pages = cache_tokens // self.page_tokens // self.replicas
        else:
            pages = int(page_budget / self._bytes_of(CacheSize(1, 1, 0)))
        if cache_tokens >= slots * max_length:  # Rounding to pages mustn't then cause preemption.
            pages = max(pages, pages_for_all_rows)
        window = self._window_for(self.most_rows + parked_per_replica)
        if window and cache_tokens:
            # The setting counts the tokens of both kinds of page.
            self.window = window._replace(pages=min(window.pages, max(pages, pages_per_sequence)))
        elif window:
            pages, self.window = self._divide_pages(page_budget, window, most_useful_pages)
        self.pages = min(max(pages, pages_per_sequence), most_useful_pages)
        self.never_fills = self.pages >= pages_for_all_rows
        if self.window and (for_all_rows := self._window_for(self.most_rows)):
            self.never_fills &= self.window.pages >= for_all_rows.pages

        self.page_buckets = [self.pages]
        if grows or devices.is_cpu:
            first = self.most_rows * buckets.ceil_div(_FIRST_TOKENS_PER_ROW, self.page_tokens)
            self.page_buckets = buckets.bucket_sizes(first, self.pages)

    @property
    def warnings(self) -> list[str]:
        """Messages for the user, if a lack of memory will slow decoding down."""
        warnings = []
        if self.placement.gathers:
            warnings.append(
                "Decoding will be slow: the weights don't fit when split by the model's key-value "
                "heads, so each token gathers them. Use more devices, or ones with more memory."
            )
        running = self.replicas * self.most_rows
        if running < self.slots:
            warnings.append(
                f"Only {running} of the {self.slots} slots can decode at once: there is no memory "
                "for more recurrent states. Lower rollout.slots, or use more devices."
            )
        return warnings

    @property
    def cache_tokens(self) -> int:
        """The KV cache's full size, over all replicas."""
        return self.replicas * self.pages * self.page_tokens

    @property
    def full_sequences(self) -> int:
        """How many sequences of full length the KV cache holds, over all replicas."""
        count = self.pages // self.table_width
        if self.window:
            count = min(count, self.window.pages // self.window.while_decoding)
        return self.replicas * count

    def cache_size(self, pages: int) -> CacheSize:
        """Returns the size of a KV cache that has grown to `pages` pages for each replica."""
        window_pages = min(pages, self.window.pages) if self.window else pages
        return CacheSize(pages, window_pages, self.state_slots)

    def abstract_cache(self, pages: int) -> kv_cache.KVCache:
        return kv_cache.abstract_cache(self.placement, self.cache_size(pages))

    def cache_bytes(self, pages: int) -> int:
        """Returns the bytes on each device of a KV cache with `pages` pages for each replica."""
        return self._bytes_of(self.cache_size(pages))

    @property
    def total_bytes(self) -> int:
        """The most that the engine takes on each device, beside the weights as they are given."""
        return self.placement.copied_bytes + self.cache_bytes(self.pages) + self.working_bytes

    @property
    def working_bytes(self) -> int:
        """An estimate of the activations on each device, in the larger of prefill and decode."""
        arch = self.spec.arch
        tensor = self.spec.mesh.shape["tensor"]
        fsdp = self.spec.mesh.shape["fsdp"]
        itemsize = np.dtype(self.spec.activation_dtype).itemsize
        per_token = 12 * arch.width + (8 + itemsize) * arch.mlp_width // tensor
        if arch.experts:
            per_token += arch.experts.active * fsdp * itemsize * (2 * arch.width + arch.mlp_width)
            per_token += (8 + itemsize) * arch.dense_width // tensor
        per_token += 12 * arch.layers * arch.per_layer_width
        per_prefilled_token = per_token
        per_decoded_row = per_token + 8 * arch.vocab_size // tensor  # With its logits.
        if sizes := arch.recurrence:
            heads = sizes.value_heads // math.gcd(sizes.key_heads, tensor)
            widths = sizes.key_dim + sizes.value_dim + self.page_tokens
            per_prefilled_token += 4 * heads * 10 * widths
            per_decoded_row += 4 * heads * sizes.key_dim * sizes.value_dim
        prefilled_tokens = self.block_buckets[-1] * self.page_tokens
        working = max(prefilled_tokens * per_prefilled_token, self.most_rows * per_decoded_row)
        if not self.placement.unstacked:
            # A layer is copied out of its stack, dequantized or gathered.
            weights = abstract_params(weight_table(arch), self.spec.mesh, self.spec.dtype)
            weight_bytes = sharding.device_bytes(weights) * fsdp
            working += 2 * weight_bytes // arch.layers
        return working

    def idle_rows(self, per_replica: int) -> Rows:
        """Returns a decode batch that is all padding, for the engine to fill in."""
        count = per_replica * self.replicas
        return Rows(
            slots=np.full(count, self.slots, np.int32),
            tokens=np.zeros(count, np.int32),
            positions=np.zeros(count, np.int32),
            budgets=np.zeros(count, np.int32),
            keys=np.zeros((count, 2), np.uint32),
            tables=np.zeros((count, self.table_width), np.int32),
            state_slots=np.zeros(count, np.int32),
            window_tables=np.zeros((count, self.table_width), np.int32) if self.window else None,
        )

    def idle_blocks(self, per_replica: int) -> Blocks:
        """Returns a prefill batch that is all padding, for the engine to fill in."""
        count = per_replica * self.replicas
        return Blocks(
            tokens=np.zeros((count, self.page_tokens), np.int32),
            starts=np.full(count, -self.page_tokens, np.int32),
            stops=np.full(count, -self.page_tokens, np.int32),
            tables=np.zeros((count, self.table_width), np.int32),
            state_slots=np.zeros(count, np.int32),
            window_tables=np.zeros((count, self.table_width), np.int32) if self.window else None,
            experts=self.spec.expert_column(count, self.page_tokens),
        )

    def idle_copies(self) -> np.ndarray:
        """Returns an argument for `kv_cache.copy` that is all padding."""
        return np.full((self.replicas * COPIES_PER_CALL, len(CACHES), 2), -1, np.int32)

    def _bytes_of(self, size: CacheSize) -> int:
        return sharding.device_bytes(kv_cache.abstract_cache(self.placement, size))

    def _window_for(self, sequences: int) -> WindowSizes | None:
        """Returns the window's sizes, with all the pages that so many sequences could need."""
        window = max(kind.window for kind in self.spec.arch.kinds)
        # A response that ends at a stop string goes back by the dispatches that ran past it.
        kept_tokens = window + (self.spec.hardware.dispatches_ahead + 1) * self.decoding.steps
        while_decoding = buckets.ceil_div(kept_tokens + self.decoding.steps, self.page_tokens) + 1
        if not window or while_decoding >= self.table_width:
            return None
        # A prefill stores a whole batch of pages before it attends to the window behind the first.
        while_prefilling = while_decoding + self.block_buckets[-1]
        pages = sequences * (while_decoding + 1) + 2 * while_prefilling + 1
        return WindowSizes(
            pages=min(pages, max(sequences, 1) * (self.table_width + 1)),
            kept_tokens=kept_tokens,
            while_decoding=while_decoding,
            while_prefilling=while_prefilling,
        )

    def _divide_pages(
        self, budget: float, window: WindowSizes, most_useful_pages: int
    ) -> tuple[int, WindowSizes]:
        """Divides the bytes between the two kinds of page, to suit sequences of half the limit.

        Returns the full-attention layers' pages, and the window's sizes with its pages.
        """
        full_bytes = self._bytes_of(CacheSize(1, 0, 0))
        window_bytes = self._bytes_of(CacheSize(0, 1, 0))
        window_share = min(2 * window.while_decoding / self.table_width, 1.0)
        balanced = budget * window_share / (full_bytes + window_share * window_bytes)
        left_over = (budget - most_useful_pages * full_bytes) / window_bytes
        for_one_sequence = min(2 * window.while_prefilling, self.table_width) + 1
        window_pages = max(min(int(max(balanced, left_over)), window.pages), for_one_sequence)
        pages = most_useful_pages
        if full_bytes:
            pages = int((budget - window_pages * window_bytes) / full_bytes)
        return max(pages, window_pages), window._replace(pages=window_pages)


def _row_buckets(usual_rows: int, most_rows: int) -> list[int]:
    """Returns sizes that double, and one near three quarters full, where most steps are spent."""
    doubling = buckets.bucket_sizes(max(8, usual_rows // 8), usual_rows)
    three_quarters = max(usual_rows * 3 // 32 * 8, doubling[0])
    return sorted({*doubling, three_quarters, most_rows})
