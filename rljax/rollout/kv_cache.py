"""The paged KV cache: the host's page allocator, and then the arrays on the devices.

Each replica has pages for its layers of full attention, pages for those with a sliding window, and
state slots for its recurrent layers. A sequence has a page of the first kind for every page of its
tokens. Its pages of the second kind are freed as they leave the window. It has one state slot.

On the devices the cache is a tuple of parts. If the layers are unrolled, each layer has a part,
which is empty if the layer reuses another's keys and values. Under a scan, the layers of one of the
three kinds share a part, and the l-th layer's page or state slot p is at p × layers + l.

`Engine` shares a prompt's full pages within its group, and a page is freed when its reference count
reaches 0. `engine.py` says what happens when the cache is full, and `capacity.py` chooses its size.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, PartitionSpec

from rljax.devices import sharding
from rljax.models.architecture import CACHES
from rljax.models.kernels.delta_rule import RecurrentStates
from rljax.models.kernels.dispatch import PAGE_AXES, Pages, on_each_device
from rljax.models.kernels.products import pad_to
from rljax.rollout.placement import Placement

KVCache = tuple[Pages | RecurrentStates | None, ...]


class WindowSizes(NamedTuple):
    """The sizes of one replica's pages for the layers with a sliding window."""

    pages: int
    kept_tokens: int  # How many of a sequence's last tokens must stay in the cache.
    while_decoding: int  # The most pages that a decoding sequence has.
    while_prefilling: int  # A longer prefill writes to this many pages in a cycle.


class Allocation(NamedTuple):
    """One sequence's share of the KV cache. Entry i of each list is for its i-th page of tokens."""

    replica: int
    pages: list[int]
    state_slot: int
    window_pages: Sequence[int] = ()  # It is empty if the window's layers use `pages` too.
    freed: int = 0  # The first so many of `window_pages` have left the window, and been freed.


class _PagePool:
    """One replica's free pages of one kind, and the reference count of each page."""

    def __init__(self, size: int) -> None:
        self.size = size
        # A stack that gives out low and lately used pages first, so a growing cache stays small.
        self.free = list(range(size))[::-1]
        self._reference_counts = [0] * size

    def allocate(self, count: int, most_distinct: int | None = None) -> list[int]:
        """Returns `count` free pages. Past `most_distinct`, they repeat from the first."""
        distinct = [self.free.pop() for _ in range(min(count, most_distinct or count))]
        pages = [distinct[index % len(distinct)] for index in range(count)]
        self.share(pages)
        return pages

    def share(self, pages: Sequence[int]) -> None:
        for page in pages:
            self._reference_counts[page] += 1

    def release(self, pages: Sequence[int]) -> None:
        for page in pages:
            self._reference_counts[page] -= 1
            if not self._reference_counts[page]:
                self.free.append(page)


class PageAllocator:
    """Records which pages and state slot each decode slot has, and which are free.

    Pages have reference counts, since the responses of a group share their prompt's pages.

    Args:
        table_width: the most pages that a sequence can have.
        pages: the number of pages in each replica.
        state_slots: the number of state slots in each replica.
        window: None unless sequences outgrow a sliding window.

    Attributes:
        page_tables: [slots, table_width]. The first `page_counts[slot]` of a row are valid.
        window_tables: the same for the layers with a window, if they have pages of their own.
        state_slots: [slots], the state slot of each decode slot.
        replica_of_slot: [slots], and −1 for a free slot.
        running: the number of slots in use on each replica.
        high_water_mark: no page with this number or a higher one has been used.
    """

    def __init__(
        self,
        *,
        slots: int,
        table_width: int,
        replicas: int,
        pages: int,
        state_slots: int,
        window: WindowSizes | None = None,
    ) -> None:
        self.page_tables = np.zeros((slots, table_width), np.int32)
        self.window_tables = np.zeros((slots, table_width if window else 0), np.int32)
        self.page_counts = np.zeros(slots, np.int32)
        self.state_slots = np.zeros(slots, np.int32)
        self.replica_of_slot = np.full(slots, -1)
        self.running = [0] * replicas
        self.high_water_mark = 0
        self._window = window
        self._freed_counts = np.zeros(slots, np.int32)
        self._pools = [_PagePool(pages) for _ in range(replicas)]
        self._window_pools = [_PagePool(window.pages if window else 0) for _ in range(replicas)]
        self._free_state_slots = [list(range(state_slots))[::-1] for _ in range(replicas)]

    def free_page_count(self, replica: int) -> int:
        return len(self._pools[replica].free)

    def free_state_slot_count(self, replica: int) -> int:
        return len(self._free_state_slots[replica])

    def has_free(self, replica: int, pages: int, sequences: int = 1) -> bool:
        """Returns whether so many sequences can get `pages` more pages of tokens among them."""
        needs = self._needs(replica, pages, sequences)
        return all(needed <= len(pool.free) for pool, needed in needs)

    def has_room_to_grow(self, replica: int, pages: int) -> bool:
        """Returns whether the pages in use could still grow by 25%, after `pages` more of them."""
        for pool, needed in self._needs(replica, pages, sequences=1):
            used = pool.size - len(pool.free) + needed
            if used + used // 4 + self.running[replica] > pool.size:
                return False
        return True

    def allocate(
        self, replica: int, page_count: int, source: Allocation | None = None, shared: int = 0
    ) -> Allocation:
        """Allocates a state slot and `page_count` pages. The first `shared` are `source`'s."""
        allocation = Allocation(replica, [], self._free_state_slots[replica].pop())
        if source:
            allocation = allocation._replace(
                pages=source.pages[:shared],
                window_pages=source.window_pages[:shared],
                freed=min(source.freed, shared),
            )
            self._pools[replica].share(allocation.pages)
            self._window_pools[replica].share(allocation.window_pages[allocation.freed :])
        return self.extend(allocation, page_count)

    def extend(self, allocation: Allocation, page_count: int) -> Allocation:
        """Allocates more pages, and returns the allocation with `page_count` in all."""
        count = page_count - len(allocation.pages)
        pages, window_pages = self._new_pages(allocation.replica, count, is_one_sequence=True)
        return allocation._replace(
            pages=allocation.pages + pages, window_pages=[*allocation.window_pages, *window_pages]
        )

    def free(self, allocation: Allocation) -> None:
        """Frees the allocation's state slot, and those of its pages that aren't shared."""
        self._truncate(allocation, 0)
        self._free_state_slots[allocation.replica].append(allocation.state_slot)

    def assign(self, slot: int, allocation: Allocation) -> None:
        """Gives an allocation to a free decode slot."""
        self.replica_of_slot[slot] = allocation.replica
        self.state_slots[slot] = allocation.state_slot
        self.page_tables[slot, : len(allocation.pages)] = allocation.pages
        self.window_tables[slot, : len(allocation.window_pages)] = allocation.window_pages
        self.page_counts[slot] = len(allocation.pages)
        self._freed_counts[slot] = allocation.freed
        self.running[allocation.replica] += 1

    def append_page(self, slots: np.ndarray) -> None:
        """Gives each of the slots one more page."""
        for replica in np.unique(self.replica_of_slot[slots]).tolist():
            on_replica = slots[self.replica_of_slot[slots] == replica]
            pages, window_pages = self._new_pages(replica, len(on_replica), is_one_sequence=False)
            self.page_tables[on_replica, self.page_counts[on_replica]] = pages
            if self._window:
                self.window_tables[on_replica, self.page_counts[on_replica]] = window_pages
        self.page_counts[slots] += 1

    def free_outside_window(self, first_kept: np.ndarray) -> None:
        """Frees each slot's window pages before the index `first_kept[slot]`."""
        first_kept = np.minimum(first_kept, self.page_counts)
        for slot in np.flatnonzero(first_kept > self._freed_counts).tolist():
            left = self.window_tables[slot, self._freed_counts[slot] : first_kept[slot]]
            self._window_pools[self.replica_of_slot[slot]].release(left.tolist())
            self._freed_counts[slot] = first_kept[slot]

    def free_window_pages_before(self, allocation: Allocation, first_kept: int) -> Allocation:
        """Does the same as `free_outside_window`, for an allocation that has no slot."""
        left = allocation.window_pages[allocation.freed : first_kept]
        self._window_pools[allocation.replica].release(left)
        return allocation._replace(freed=allocation.freed + len(left))

    def vacate(self, slot: int, kept_pages: int = 0) -> Allocation:
        """Frees a decode slot, and returns what stays allocated: its state slot and first pages."""
        count = self.page_counts[slot]
        allocation = Allocation(
            replica=int(self.replica_of_slot[slot]),
            pages=self.page_tables[slot, :count].tolist(),
            state_slot=int(self.state_slots[slot]),
            window_pages=self.window_tables[slot, :count].tolist(),
            freed=int(self._freed_counts[slot]),
        )
        self.running[allocation.replica] -= 1
        self.page_counts[slot] = 0
        self.replica_of_slot[slot] = -1
        return self._truncate(allocation, kept_pages)

    def _truncate(self, allocation: Allocation, count: int) -> Allocation:
        """Releases all but the allocation's first `count` pages."""
        replica = allocation.replica
        self._pools[replica].release(allocation.pages[count:])
        self._window_pools[replica].release(allocation.window_pages[max(count, allocation.freed) :])
        return allocation._replace(
            pages=allocation.pages[:count],
            window_pages=allocation.window_pages[:count],
            freed=min(allocation.freed, count),
        )

    def _new_pages(
        self, replica: int, count: int, *, is_one_sequence: bool
    ) -> tuple[list[int], list[int]]:
        """Allocates `count` pages of each kind."""
        pages = self._pools[replica].allocate(count)
        window_pages = []
        if self._window:
            most_distinct = self._window.while_prefilling if is_one_sequence else None
            window_pages = self._window_pools[replica].allocate(count, most_distinct)
        self.high_water_mark = max(
            self.high_water_mark, max([*pages, *window_pages], default=0) + 1
        )
        return pages, window_pages

    def _needs(self, replica: int, pages: int, sequences: int) -> list[tuple[_PagePool, int]]:
        """Returns each pool with the most that those new pages of tokens can take from it."""
        needs = [(self._pools[replica], pages)]
        if self._window:
            # A sequence may have to prefill both its prompt and its response so far.
            per_sequence = 2 * self._window.while_prefilling + 1
            needs.append((self._window_pools[replica], min(pages, sequences * per_sequence)))
        return needs


class CacheSize(NamedTuple):
    """The pages or state slots that each replica has, in the order of `architecture.CACHES`."""

    full: int
    window: int
    recurrent: int


def abstract_cache(placement: Placement, size: CacheSize) -> KVCache:
    """Returns the shapes and shardings of a cache of this size."""
    spec = placement.spec
    replicas = sharding.shard_count(spec.mesh, "batch")
    parts: dict[str, Any] = {"": None}
    for cache, arch in spec.arch.caches.items():
        count = replicas * getattr(size, cache) * layers_per_part(placement, cache)
        if cache == "recurrent":
            sizes = arch.recurrence
            assert sizes
            leading = (count, sizes.key_heads)
            memory_shape = (*leading, sizes.group, sizes.key_dim, sizes.value_dim)
            memory = jax.ShapeDtypeStruct(memory_shape, "float32")
            recent = jax.ShapeDtypeStruct((*leading, sizes.taps - 1, sizes.channels), spec.dtype)
            parts[cache] = RecurrentStates(memory, recent)
        else:
            shape = (count, arch.kv_heads, spec.hardware.page_tokens, arch.head_dim)
            keys = values = jax.ShapeDtypeStruct(shape, spec.dtype)
            parts[cache] = jax.eval_shape(spec.kernels.as_pages, keys, values)

    def with_sharding(array: Any, axes: sharding.Axes) -> Any:
        return sharding.abstract_array(spec.mesh, array.shape, array.dtype, axes)

    sharded = dict(zip(parts, _map_with_axes(with_sharding, list(parts.values())), strict=True))
    return tuple(sharded[cache] for cache in _part_names(placement))


def layers_per_part(placement: Placement, cache: str) -> int:
    """Returns how many layers share one part of the cache that `architecture.CACHES` names."""
    return 1 if placement.unrolled else len(placement.spec.arch.layers_that_write(cache))


def constrain(mesh: Mesh, cache: KVCache) -> KVCache:
    """Keeps a traced cache sharded by replica and by head."""
    return _map_with_axes(lambda array, axes: sharding.constrain(array, mesh, axes), cache)


def grow(placement: Placement, cache: KVCache, size: CacheSize) -> KVCache:
    """Returns the cache with the pages of this size, and deletes the old arrays.

    It works one array at a time, so that the old cache and the new are never both whole.
    """
    mesh = placement.spec.mesh

    def grow_array(name: str, old: jax.Array) -> jax.Array:
        pages = getattr(size, name) * layers_per_part(placement, name)
        if pages * sharding.shard_count(mesh, "batch") == len(old):
            return old
        new = _padded(mesh, pages, old)
        old.delete()
        return new

    parts = zip(_part_names(placement), cache, strict=True)
    return tuple(jax.tree.map(partial(grow_array, name), part) for name, part in parts)


@partial(jax.jit, static_argnums=0, donate_argnums=1)
def copy(placement: Placement, cache: KVCache, copies: jax.Array) -> KVCache:
    """Copies pages and state slots within each replica, in place.

    Args:
        copies: [replicas × N, 3, 2]. Each entry has a (source, target) for each of
            `architecture.CACHES`. (−1, −1) copies nothing.
    """
    mesh = placement.spec.mesh

    def copy_in_array(copies: jax.Array, name: str, array: jax.Array) -> jax.Array:
        by_layer = array.reshape(-1, layers_per_part(placement, name), *array.shape[1:])
        sources, targets = copies[:, CACHES.index(name)].T
        targets = jnp.where(targets < 0, len(by_layer), targets)  # Out of range, so it is dropped.
        return by_layer.at[targets].set(by_layer[sources], mode="drop").reshape(array.shape)

    def copy_on_device(cache: KVCache, copies: jax.Array) -> KVCache:
        parts = zip(_part_names(placement), cache, strict=True)
        return tuple(
            jax.tree.map(partial(copy_in_array, copies, name), part) for name, part in parts
        )

    specs = _map_with_axes(partial(sharding.spec_of, mesh), cache)
    by_replica = PartitionSpec(sharding.spec_of(mesh, copies, ("batch", None, None))[0])
    return on_each_device(copy_on_device, mesh, (specs, by_replica), specs)(cache, copies)


def _part_names(placement: Placement) -> list[str]:
    """Returns which of `architecture.CACHES` each part of the cache is, or "" for an empty part."""
    arch = placement.spec.arch
    if not placement.unrolled:
        return list(arch.caches)
    kinds = map(arch.kind, range(arch.layers))
    return ["" if kind.reuses_kv else kind.cache for kind in kinds]


@partial(jax.jit, static_argnums=(0, 1))
def _padded(mesh: Mesh, size: int, pages: jax.Array) -> jax.Array:
    """Pads each device's shard to `size` pages."""
    spec = sharding.spec_of(mesh, pages, PAGE_AXES)
    return on_each_device(lambda shard: pad_to(shard, size, axis=0), mesh, spec, spec)(pages)


def _map_with_axes(function: Callable[[Any, sharding.Axes], Any], cache: Sequence[Any]) -> KVCache:
    """Calls `function` on each of the cache's arrays, with that array's logical axes."""
    return jax.tree.map(
        lambda array: function(array, ("batch", "heads", *[None] * (array.ndim - 2))), tuple(cache)
    )
