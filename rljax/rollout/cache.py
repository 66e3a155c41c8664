"""The decode cache: a pool of pages, each holding consecutive tokens of one sequence.

The pool's size is a rung of a ladder, and follows the pages in use. So a long response costs its
own tokens only, and a length limit costs nothing until it is approached.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from rljax import buckets, sharding
from rljax.models.attention import MASKED, contract
from rljax.models.decoder import ModelSpec

POOL_AXES = (None, "batch", "heads", None, None)


class KeysValues(NamedTuple):
    """Pages, with the keys transposed: each is laid out as its matrix product reads it."""

    keys: jax.Array  # [layers, pages, kv_heads, head_dim, page_tokens]
    values: jax.Array  # [layers, pages, kv_heads, page_tokens, head_dim]


Pool = tuple[KeysValues, ...]  # One for all the layers, or one for each if decoding is unrolled.


class PagePool:
    """The pages on the device, and the host's record of which slot owns which."""

    def __init__(self, spec: ModelSpec, page_tokens: int, rungs: Sequence[int]) -> None:
        self._spec, self._page_tokens, self._rungs = spec, page_tokens, list(rungs)
        self.arrays = _empty_pool(spec, rungs[0], page_tokens)
        self.pages: dict[int, list[int]] = {}
        self._free = list(range(rungs[0]))

    @property
    def size(self) -> int:
        return self.arrays[0].keys.shape[1]

    def reserve(self, slot: int, tokens: int) -> None:
        """Gives a slot the pages for that many tokens, moving up the ladder if need be."""
        pages = self.pages.setdefault(slot, [])
        while len(pages) * self._page_tokens < tokens:
            if not self._free:
                if self.size == self._rungs[-1]:
                    raise RuntimeError("the decode cache is full: ask Engine.fits first")
                self.resize(buckets.fit(self._rungs, self.size + 1))
            pages.append(self._free.pop())

    def release(self, slot: int) -> None:
        self._free += self.pages.pop(slot, [])

    def write(self, slot: int, prefix: KeysValues) -> None:
        """Copies a prefix into the slot's pages."""
        count = prefix.keys.shape[1]
        targets = np.array((self.pages[slot] + [self.size] * count)[:count], np.int32)
        self.arrays = _write(self._spec, self.arrays, prefix, targets)

    def shrink(self) -> None:
        """Moves down the ladder. It leaves some room, so as not to move straight up again."""
        for smaller in reversed([rung for rung in self._rungs if rung < self.size]):
            if self.size - len(self._free) > smaller * 7 // 8:
                break
            self.resize(smaller)

    def resize(self, size: int) -> None:
        """Gathers the pages in use at the start of a pool of another size."""
        sources = np.zeros(size, np.int32)
        used = 0
        for pages in self.pages.values():
            sources[used : used + len(pages)] = pages
            pages[:] = range(used, used + len(pages))
            used += len(pages)
        self.arrays = _gather(self._spec, self.arrays, sources)
        self._free = list(range(used, size))

    def layout(self, slots: Sequence[int]) -> tuple[np.ndarray, np.ndarray]:
        """For each page, its owner's index in `slots` (or −1), and its first token's position."""
        owners, starts = np.full(self.size, -1, np.int32), np.zeros(self.size, np.int32)
        for row, slot in enumerate(slots):
            owners[self.pages[slot]] = row
            starts[self.pages[slot]] = np.arange(len(self.pages[slot])) * self._page_tokens
        return owners, starts


def attend_pages(
    queries: jax.Array,
    pool: KeysValues,
    layer: jax.Array,
    owners: jax.Array,
    starts: jax.Array,
    positions: jax.Array,
) -> jax.Array:
    """Attention of [B, H, D] queries, at [B] positions, over the pages that each row owns.

    Every page meets its owner's query where it lies, and the rows merge their pages' partial
    softmaxes. Nothing the size of the cache is gathered.
    """
    keys, values = pool.keys[layer], pool.values[layer]
    rows, _, head_dim = queries.shape
    _, kv_heads, page_tokens, _ = values.shape
    grouped = queries.reshape(rows, kv_heads, -1, head_dim)
    # Products with this gather and scatter. Unlike a scatter-add, one sums in the same order every
    # time on a GPU. Unlike a gather, it doesn't get the queries recomputed for each page on a CPU.
    owns = owners == jnp.arange(rows)[:, None]
    by_page = contract("nb,bkgd->nkgd", owns.T, grouped)
    scores = contract("nkgd,nkdp->nkgp", by_page, keys) * head_dim**-0.5
    visible = starts[:, None] + jnp.arange(page_tokens) <= positions[owners][:, None]
    visible = (visible & (owners >= 0)[:, None])[:, None, None]
    scores = jnp.where(visible, scores, MASKED)
    peak = jnp.max(jnp.where(owns[..., None, None], scores.max(-1), MASKED), axis=1)
    weights = jnp.where(visible, jnp.exp(scores - peak[owners][..., None]), 0.0)
    mixed = contract("bn,nkgd->bkgd", owns, contract("nkgp,nkpd->nkgd", weights, values))
    total = contract("bn,nkg->bkg", owns, weights.sum(-1))
    return (mixed / jnp.maximum(total, 1.0)[..., None]).reshape(queries.shape)


def constrain(spec: ModelSpec, arrays: Any, axes: sharding.Axes = POOL_AXES) -> Any:
    return jax.tree.map(lambda x: sharding.constrain(x, spec.mesh, axes), arrays)


@partial(jax.jit, static_argnums=(0, 1, 2, 3))
def empty(spec: ModelSpec, pages: int, page_tokens: int, axes: sharding.Axes) -> KeysValues:
    shape = (spec.arch.layers, pages, spec.arch.kv_heads, page_tokens, spec.arch.head_dim)
    values = jnp.zeros(shape, spec.dtype)
    return constrain(spec, KeysValues(values.mT, values), axes)


@partial(jax.jit, static_argnums=(0, 1, 2))
def _empty_pool(spec: ModelSpec, pages: int, page_tokens: int) -> Pool:
    return constrain(spec, _split(spec, empty(spec, pages, page_tokens, POOL_AXES)))


def _split(spec: ModelSpec, arrays: KeysValues) -> Pool:
    parts = spec.arch.layers if spec.unrolls_decode else 1
    return tuple(map(KeysValues, *(jnp.split(x, parts) for x in arrays)))


@partial(jax.jit, static_argnums=0, donate_argnums=1)
def _write(spec: ModelSpec, pool: Pool, prefix: KeysValues, targets: jax.Array) -> Pool:
    parts = _split(spec, prefix)
    return constrain(
        spec, jax.tree.map(lambda x, new: x.at[:, targets].set(new, mode="drop"), pool, parts)
    )


@partial(jax.jit, static_argnums=0)
def _gather(spec: ModelSpec, pool: Pool, sources: jax.Array) -> Pool:
    return constrain(spec, jax.tree.map(lambda x: x[:, sources], pool))
