"""The decode cache on the devices. Each replica has pages for attention, and cells for recurrence.

A sequence has as many pages as it is long, and one cell. Unrolled layers have a part of the pool
each. Under a scan all the layers of one sort share a part, and the l-th one's page or cell
p is at p × layers + l.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, PartitionSpec

from rljax.devices import sharding
from rljax.models.ops.delta_rule import States
from rljax.models.ops.kernels import PAGE_AXES, Pages, on_each_device
from rljax.models.ops.products import pad_to
from rljax.rollout.placement import Placement

Pool = tuple[Pages | States, ...]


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
        parts.append(States(jax.ShapeDtypeStruct(*memory), jax.ShapeDtypeStruct(*recent)))
    placed = _each(parts, lambda x, axes: sharding.abstract(spec.mesh, x.shape, x.dtype, axes))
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
            jax.tree.map(partial(copy_within, moves, isinstance(part, States)), part)
            for part in pool
        )

    specs = _each(pool, partial(sharding.spec_of, mesh))
    rows = PartitionSpec(sharding.spec_of(mesh, moves, ("batch", None, None))[0])
    return on_each_device(local, mesh, (specs, rows), specs)(pool, moves)
