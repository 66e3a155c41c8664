"""The paged KV cache: its arrays on the devices, and the page allocator on the host.

Each replica has pages for its attention layers, and state slots for its recurrent layers. A
sequence has as many pages as its length needs, and one state slot.

The cache is a tuple of parts. If the layers are unrolled, each layer has a part. Under a scan, the
attention layers share one part and the recurrent layers another, and the l-th layer's page or
state slot p is at p × layers + l.

`engine.py` says what happens when the cache is full, and `capacity.py` chooses its size.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, PartitionSpec

from rljax.devices import sharding
from rljax.models.kernels.delta_rule import RecurrentStates
from rljax.models.kernels.dispatch import PAGE_AXES, Pages, on_each_device
from rljax.models.kernels.products import pad_to
from rljax.rollout.placement import Placement

KVCache = tuple[Pages | RecurrentStates, ...]


class Allocation(NamedTuple):
    """One sequence's share of the KV cache."""

    replica: int
    pages: list[int]
    state_slot: int


class PageAllocator:
    """Records which pages and state slot each decode slot has, and which are free.

    Pages have reference counts, since the responses of a group share their prompt's.

    Args:
        table_width: the most pages that a sequence can have.
        pages: the number in each replica, like `state_slots`.

    Attributes:
        page_tables: [slots, table_width]. The first `page_counts[slot]` of a row are valid.
        state_slots: [slots], the state slot of each decode slot.
        replica_of_slot: [slots], and −1 for a free slot.
        running: the number of slots in use on each replica.
        high_water_mark: no page with this number or a higher one has been used.
    """

    def __init__(
        self, *, slots: int, table_width: int, replicas: int, pages: int, state_slots: int
    ) -> None:
        self.page_tables = np.zeros((slots, table_width), np.int32)
        self.page_counts = np.zeros(slots, np.int32)
        self.state_slots = np.zeros(slots, np.int32)
        self.replica_of_slot = np.full(slots, -1)
        self.running = [0] * replicas
        self.high_water_mark = 0
        # Stacks that give out low and lately used pages first, so a growing cache stays small.
        self._free_pages = [list(range(pages))[::-1] for _ in range(replicas)]
        self._free_state_slots = [list(range(state_slots))[::-1] for _ in range(replicas)]
        self._reference_counts = [[0] * pages for _ in range(replicas)]

    def free_page_count(self, replica: int) -> int:
        return len(self._free_pages[replica])

    def free_state_slot_count(self, replica: int) -> int:
        return len(self._free_state_slots[replica])

    def allocate(self, replica: int, page_count: int, shared: Sequence[int] = ()) -> Allocation:
        """Allocates a state slot and `page_count` pages, of which the first are `shared`."""
        for page in shared:
            self._reference_counts[replica][page] += 1
        state_slot = self._free_state_slots[replica].pop()
        return self.extended(Allocation(replica, list(shared), state_slot), page_count)

    def extended(self, allocation: Allocation, page_count: int) -> Allocation:
        """Returns the allocation with new pages added, so that it has `page_count`."""
        added = self._take_pages(allocation.replica, page_count - len(allocation.pages))
        return allocation._replace(pages=allocation.pages + added)

    def free(self, allocation: Allocation) -> None:
        """Frees the allocation's state slot, and those of its pages that aren't shared."""
        self._release_pages(allocation.replica, allocation.pages)
        self._free_state_slots[allocation.replica].append(allocation.state_slot)

    def assign(self, slot: int, allocation: Allocation) -> None:
        """Gives an allocation to a free decode slot."""
        replica, pages, state_slot = allocation
        self.replica_of_slot[slot] = replica
        self.state_slots[slot] = state_slot
        self.page_tables[slot, : len(pages)] = pages
        self.page_counts[slot] = len(pages)
        self.running[replica] += 1

    def append_page(self, slots: np.ndarray) -> None:
        """Gives each of the slots one more page."""
        for replica in np.unique(self.replica_of_slot[slots]).tolist():
            on_replica = slots[self.replica_of_slot[slots] == replica]
            new_pages = self._take_pages(replica, len(on_replica))
            self.page_tables[on_replica, self.page_counts[on_replica]] = new_pages
        self.page_counts[slots] += 1

    def vacate(self, slot: int, kept_pages: int = 0) -> Allocation:
        """Frees a decode slot, and returns what stays allocated: its state slot and first pages."""
        replica = int(self.replica_of_slot[slot])
        pages = self.page_tables[slot, : self.page_counts[slot]].tolist()
        self._release_pages(replica, pages[kept_pages:])
        self.running[replica] -= 1
        self.page_counts[slot] = 0
        self.replica_of_slot[slot] = -1
        return Allocation(replica, pages[:kept_pages], int(self.state_slots[slot]))

    def _take_pages(self, replica: int, count: int) -> list[int]:
        pages = [self._free_pages[replica].pop() for _ in range(count)]
        self.high_water_mark = max(self.high_water_mark, max(pages, default=0) + 1)
        for page in pages:
            self._reference_counts[replica][page] += 1
        return pages

    def _release_pages(self, replica: int, pages: list[int]) -> None:
        reference_counts = self._reference_counts[replica]
        for page in pages:
            reference_counts[page] -= 1
            if not reference_counts[page]:
                self._free_pages[replica].append(page)


def abstract_cache(placement: Placement, pages: int, state_slots: int) -> KVCache:
    """Returns the shapes and shardings of a cache with that many pages and slots per replica."""
    spec = placement.spec
    arch = spec.arch
    replicas = sharding.shard_count(spec.mesh, "batch")

    all_pages = replicas * pages * layers_per_part(placement, recur=False)
    shape = (all_pages, arch.kv_heads, spec.hardware.page_tokens, arch.head_dim)
    keys = values = jax.ShapeDtypeStruct(shape, spec.dtype)
    parts: list[Any] = [jax.eval_shape(spec.kernels.as_pages, keys, values)]
    sizes = arch.recurrence
    if sizes and arch.layers_that(recur=True):
        all_states = replicas * state_slots * layers_per_part(placement, recur=True)
        leading = (all_states, sizes.key_heads)
        memory_shape = (*leading, sizes.group, sizes.key_dim, sizes.value_dim)
        memory = jax.ShapeDtypeStruct(memory_shape, "float32")
        recent = jax.ShapeDtypeStruct((*leading, sizes.taps - 1, sizes.channels), spec.dtype)
        parts.append(RecurrentStates(memory, recent))

    def with_sharding(array: Any, axes: sharding.Axes) -> Any:
        return sharding.abstract_array(spec.mesh, array.shape, array.dtype, axes)

    sharded = _map_with_axes(with_sharding, parts)
    if placement.unrolled:
        return tuple(sharded[int(arch.kind(layer).recurrent)] for layer in range(arch.layers))
    return sharded


def layers_per_part(placement: Placement, *, recur: bool) -> int:
    """Returns how many recurrent layers, or attention layers, share one part of the cache."""
    return 1 if placement.unrolled else len(placement.spec.arch.layers_that(recur=recur))


def constrain(mesh: Mesh, cache: KVCache) -> KVCache:
    """Keeps a traced cache sharded by replica and by head."""
    return _map_with_axes(lambda array, axes: sharding.constrain(array, mesh, axes), cache)


def grow(placement: Placement, cache: KVCache, pages: int) -> KVCache:
    """Returns the cache with `pages` pages for each replica, and deletes the old arrays.

    It works one array at a time, so that the old cache and the new are never both whole.
    """
    size = pages * layers_per_part(placement, recur=False)

    def grow_array(old: jax.Array) -> jax.Array:
        new = _padded(placement.spec.mesh, size, old)
        old.delete()
        return new

    return tuple(
        jax.tree.map(grow_array, part) if isinstance(part, Pages) else part for part in cache
    )


@partial(jax.jit, static_argnums=0, donate_argnums=1)
def copy(placement: Placement, cache: KVCache, copies: jax.Array) -> KVCache:
    """Copies pages and state slots within each replica, in place.

    Args:
        copies: [replicas × N, 2, 2]. Each entry has a (source, target) for a page, and one for a
            state slot. (−1, −1) copies nothing.
    """
    mesh = placement.spec.mesh

    def copy_in_array(copies: jax.Array, recur: bool, array: jax.Array) -> jax.Array:
        by_layer = array.reshape(-1, layers_per_part(placement, recur=recur), *array.shape[1:])
        sources, targets = copies[:, int(recur)].T
        targets = jnp.where(targets < 0, len(by_layer), targets)  # Out of range, so it is dropped.
        return by_layer.at[targets].set(by_layer[sources], mode="drop").reshape(array.shape)

    def copy_on_device(cache: KVCache, copies: jax.Array) -> KVCache:
        return tuple(
            jax.tree.map(partial(copy_in_array, copies, isinstance(part, RecurrentStates)), part)
            for part in cache
        )

    specs = _map_with_axes(partial(sharding.spec_of, mesh), cache)
    by_replica = PartitionSpec(sharding.spec_of(mesh, copies, ("batch", None, None))[0])
    return on_each_device(copy_on_device, mesh, (specs, by_replica), specs)(cache, copies)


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
