"""The decode cache on the devices. Each replica has pages for attention, and cells for recurrence.

A sequence has as many pages as it is long, and one cell. Unrolled layers have a part of the pool
each. Under a scan all the layers of one sort share a part, and the l-th one's page or cell
p is at p × layers + l.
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

# The decode cache on the devices. Each replica has pages for attention, and cells for recurrence.
#
# A sequence has as many pages as it is long, and one cell. Unrolled layers have a part of the pool
# each. Under a scan all the layers of one sort share a part, and the l-th one's page or cell
# p is at p × layers + l.

Pool = tuple[Pages | RecurrentStates, ...]


def layers_per_part(placement: Placement, *, recur: bool) -> int:
    return 1 if placement.unrolled else len(placement.spec.arch.layers_that(recur=recur))


def abstract(placement: Placement, pages: int, cells: int) -> Pool:
    """A pool with that many of each for each replica."""
    spec, arch = placement.spec, placement.spec.arch

    def count(each: int, *, recur: bool) -> int:
        replicas = sharding.shard_count(spec.mesh, "batch")
        return replicas * each * layers_per_part(placement, recur=recur)

    shape = (count(pages, recur=False), arch.kv_heads, spec.hardware.page_tokens, arch.head_dim)
    plain = jax.ShapeDtypeStruct(shape, spec.dtype)
    parts: list[Any] = [jax.eval_shape(spec.kernels.as_pages, plain, plain)]
    if (sizes := arch.recurrence) and arch.layers_that(recur=True):
        heads = count(cells, recur=True), sizes.key_heads
        memory = (*heads, sizes.group, sizes.key_dim, sizes.value_dim), "float32"
        recent = (*heads, sizes.taps - 1, sizes.channels), spec.dtype
        parts.append(RecurrentStates(jax.ShapeDtypeStruct(*memory), jax.ShapeDtypeStruct(*recent)))
    placed = _each(
        parts, lambda x, axes: sharding.abstract_array(spec.mesh, x.shape, x.dtype, axes)
    )
    if placement.unrolled:
        return tuple(placed[arch.kind(layer).recurrent] for layer in range(arch.layers))
    return placed


def constrained(mesh: Mesh, pool: Pool) -> Pool:
    return _each(pool, lambda x, axes: sharding.constrain(x, mesh, axes))


def _each(pool: Sequence[Any], function: Callable[[Any, sharding.Axes], Any]) -> Pool:
    """Maps over the arrays, each with its logical axes."""
    return jax.tree.map(
        lambda x: function(x, ("batch", "heads", *[None] * (x.ndim - 2))), tuple(pool)
    )


def grown(placement: Placement, pool: Pool, pages: int) -> Pool:
    """Part by part, so that the old pool and the new are never both whole."""
    size = pages * layers_per_part(placement, recur=False)

    def grow(old: jax.Array) -> jax.Array:
        new = _padded(placement.spec.mesh, size, old)
        old.delete()
        return new

    return tuple(jax.tree.map(grow, part) if isinstance(part, Pages) else part for part in pool)


@partial(jax.jit, static_argnums=(0, 1))
def _padded(mesh: Mesh, size: int, part: jax.Array) -> jax.Array:
    spec = sharding.spec_of(mesh, part, PAGE_AXES)
    return on_each_device(lambda x: pad_to(x, size, axis=0), mesh, spec, spec)(part)


@partial(jax.jit, static_argnums=0, donate_argnums=1)
def copy(placement: Placement, pool: Pool, moves: jax.Array) -> Pool:
    """`moves` is [replicas × N, 2, 2]: for a page and for a cell, a source and a target, or −1s."""
    mesh = placement.spec.mesh

    def copy_within(moves: jax.Array, recur: bool, array: jax.Array) -> jax.Array:
        by_layer = array.reshape(-1, layers_per_part(placement, recur=recur), *array.shape[1:])
        sources, targets = moves[:, int(recur)].T
        targets = jnp.where(targets < 0, len(by_layer), targets)
        return by_layer.at[targets].set(by_layer[sources], mode="drop").reshape(array.shape)

    def local(pool: Pool, moves: jax.Array) -> Pool:
        return tuple(
            jax.tree.map(partial(copy_within, moves, isinstance(part, RecurrentStates)), part)
            for part in pool
        )

    specs = _each(pool, partial(sharding.spec_of, mesh))
    rows = PartitionSpec(sharding.spec_of(mesh, moves, ("batch", None, None))[0])
    return on_each_device(local, mesh, (specs, rows), specs)(pool, moves)


# The host's record of the cache: which pages and cell each slot has, and which are free.


class Allocation(NamedTuple):
    """One sequence's part of the cache."""

    replica: int
    pages: list[int]
    cell: int


class PageAllocator:
    """A page may have several holders, as a prompt's do. It is free once they have all let go."""

    def __init__(self, slots: int, width: int, replicas: int, pages: int, cells: int) -> None:
        self.tables = np.zeros((slots, width), np.int32)
        self.counts, self.cells = np.zeros((2, slots), np.int32)
        self.replicas = np.full(slots, -1)  # Where each slot's pages are, or −1 if it is free.
        self.rows = [0] * replicas  # The slots in use on each.
        self.reach = 0  # No page from here on has been used.
        # Low and lately used pages go first, so that a pool need be no larger than the work.
        self._free = [list(range(pages))[::-1] for _ in range(replicas)]
        self._free_cells = [list(range(cells))[::-1] for _ in range(replicas)]
        self._holders = [[0] * pages for _ in range(replicas)]

    def free(self, replica: int) -> int:
        return len(self._free[replica])

    def free_cells(self, replica: int) -> int:
        return len(self._free_cells[replica])

    def new(self, replica: int, count: int, shared: Sequence[int] = ()) -> Allocation:
        """A cell and `count` pages, beginning with the shared ones."""
        for page in shared:
            self._holders[replica][page] += 1
        return self.grown(Allocation(replica, list(shared), self._free_cells[replica].pop()), count)

    def grown(self, holding: Allocation, count: int) -> Allocation:
        added = self._take(holding.replica, count - len(holding.pages))
        return holding._replace(pages=holding.pages + added)

    def let_go(self, holding: Allocation) -> None:
        self._drop(holding.replica, holding.pages)
        self._free_cells[holding.replica].append(holding.cell)

    def open(self, slot: int, holding: Allocation) -> None:
        self.replicas[slot], pages, self.cells[slot] = holding
        self.tables[slot, : len(pages)], self.counts[slot] = pages, len(pages)
        self.rows[holding.replica] += 1

    def extend(self, slots: np.ndarray) -> None:
        """Gives each of the slots one more page."""
        for replica in np.unique(self.replicas[slots]).tolist():
            own = slots[self.replicas[slots] == replica]
            self.tables[own, self.counts[own]] = self._take(replica, len(own))
        self.counts[slots] += 1

    def close(self, slot: int, kept_pages: int = 0) -> Allocation:
        """Frees the slot, and returns what is still held: its cell and its first pages."""
        replica, pages = int(self.replicas[slot]), self.tables[slot, : self.counts[slot]].tolist()
        self._drop(replica, pages[kept_pages:])
        self.rows[replica] -= 1
        self.counts[slot], self.replicas[slot] = 0, -1
        return Allocation(replica, pages[:kept_pages], int(self.cells[slot]))

    def _take(self, replica: int, count: int) -> list[int]:
        pages = [self._free[replica].pop() for _ in range(count)]
        self.reach = max(self.reach, max(pages, default=0) + 1)
        for page in pages:
            self._holders[replica][page] += 1
        return pages

    def _drop(self, replica: int, pages: list[int]) -> None:
        holders = self._holders[replica]
        for page in pages:
            holders[page] -= 1
            if not holders[page]:
                self._free[replica].append(page)
