"""Chooses each operation's version, and runs it on every device's own rows and heads."""

import importlib
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, PartitionSpec

from rljax import buckets
from rljax.devices import sharding
from rljax.models.families import Recurrence
from rljax.models.kernels import delta_rule, tiles
from rljax.models.kernels.delta_rule import States, Tokens
from rljax.models.kernels.products import pad_to

# Chooses each operation's version, and runs it on every device's own rows and heads.

PAGE_AXES = ("batch", "heads", None, None)
_HEAD_AXES = ("batch", None, "heads", None)


class Pages(NamedTuple):
    """Each is [pages, kv_heads, ...], as `as_pages` has it. A replica numbers its own from 0."""

    keys: Any
    values: Any


@dataclass(frozen=True)
class Kernels:
    """Each operation's version is "portable", "gpu" or "tpu". A CPU interprets the last two."""

    packed: str = "portable"
    paged: str = "portable"
    grouped: str = "portable"
    recurrent: str = "portable"  # It has no version for a TPU.
    on_cpu: bool = True
    generation: str = ""  # A GPU's.
    short_sequences: bool = False  # No packed one is longer than `tiles.SHORT_SEQUENCE_TOKENS`.
    tried_tiles: tiles.Tiles | None = None  # In place of the table's, to time them.

    @property
    def shares_prompts(self) -> bool:
        return self.packed != "tpu"

    def tiles_of(self, operation: str) -> tiles.Tiles:
        version = getattr(self, operation)
        listed = tiles.choose(version, self.generation, self.on_cpu, self.short_sequences)
        return self.tried_tiles or listed

    def as_pages(self, keys: jax.Array, values: jax.Array) -> Pages:
        """[..., tokens, D] keys and values, padded and turned as the paged kernel reads them."""
        version = self._module("paged")
        keys, values = (pad_to(x, version.cached_head_dim(x.shape[-1])) for x in (keys, values))
        return Pages(keys.mT if version.TRANSPOSED_KEYS else keys, values)

    def attend_packed(
        self,
        mesh: Mesh,
        queries: jax.Array,
        keys: jax.Array,
        values: jax.Array,
        ends: jax.Array,
        positions: jax.Array,
        window: int = 0,
    ) -> jax.Array:
        """Queries [B, T, H, D] and keys and values [B, T, K, D] → [B, T, H, D].

        Query i sees key j if j ≤ i < ends[b, j], and with a window, if their positions are less
        than that apart. Memory is linear in T.
        """

        def local(ends: jax.Array, *others: jax.Array) -> Any:
            version, used = self._module("packed"), ends.size
            options = self._options("packed")
            length = buckets.round_up(used, version.block_tokens(used, **options))
            ends = (ends + jnp.arange(0, used, ends.shape[1])[:, None]).ravel()
            positions, *heads = (pad_to(jax.lax.collapse(x, 0, 2), length, 0) for x in others)
            ends = jnp.concatenate([ends, jnp.arange(used, length) + 1])
            mixed = version.attend(*heads, ends, positions, window=window, **options)
            return mixed[:used].reshape(others[1].shape)

        heads, rows = (
            sharding.spec_of(mesh, keys, _HEAD_AXES),
            sharding.spec_of(mesh, ends, ("batch", None)),
        )
        return on_each_device(local, mesh, (rows, rows, heads, heads, heads), heads)(
            ends, positions, queries, keys, values
        )

    def attend_paged(
        self,
        mesh: Mesh,
        queries: jax.Array,
        keys: jax.Array,
        values: jax.Array,
        pages: Pages,
        tables: jax.Array,
        starts: jax.Array,
        window: int = 0,
    ) -> tuple[jax.Array, Pages]:
        """Stores T new tokens for each row, and attends to all that it has so far, causally.

        Queries are [B, T, H, D], and keys and values [B, T, K, D]. T is 1, or a whole page.
        `tables` [B, P] lists each row's pages, and `starts` [B] has its first new token's position.
        If that is inside the page, the tokens before it keep the keys and values that they have.
        A row that starts at −T is idle: it stores nothing, and its result means nothing.
        """
        heads, pool = (
            sharding.spec_of(mesh, keys, _HEAD_AXES),
            sharding.spec_of(mesh, pages.keys, PAGE_AXES),
        )
        rows = sharding.spec_of(mesh, starts, ("batch",))
        specs = (heads, heads, heads, pool, rows, rows)
        return on_each_device(partial(self._attend_own_pages, window), mesh, specs, (heads, pool))(
            queries, keys, values, pages, tables, starts
        )

    def multiply_grouped(
        self, x: jax.Array, matrices: jax.Array, blocks: jax.Array, size: int
    ) -> jax.Array:
        """[M, in] and [E, in, out] → [M, out], on one device.

        Matrix e takes the next `blocks[e]` × `size` rows. Results past the last mean nothing.
        """
        options = self._options("grouped")
        return self._module("grouped").multiply(x, matrices, blocks, size=size, **options)

    def recurrent_step(self, *arrays: jax.Array) -> tuple[jax.Array, jax.Array]:
        """One token of the delta rule, on one device. `recurrent_portable.step` has the shapes."""
        return self._module("recurrent").step(*arrays, **self._options("recurrent"))

    def _attend_own_pages(
        self,
        window: int,
        queries: jax.Array,
        keys: jax.Array,
        values: jax.Array,
        pages: Pages,
        tables: jax.Array,
        starts: jax.Array,
    ) -> tuple[jax.Array, Pages]:
        rows, tokens, kv_heads, head_dim = keys.shape
        pages = self._store(pages, keys.swapaxes(1, 2), values.swapaxes(1, 2), tables, starts)
        starts -= starts % tokens
        if window:
            tables, starts = _within(window, pages.values.shape[2], tables, starts)
        by_head = pad_to(queries, pages.values.shape[-1]).swapaxes(1, 2)
        mixed = self._module("paged").attend(
            by_head.reshape(rows, kv_heads, -1, *by_head.shape[2:]),
            *(*pages, tables, starts),
            scale=head_dim**-0.5,
            window=window,
            **self._options("paged"),
        )
        mixed = mixed[..., :head_dim].reshape(rows, -1, tokens, head_dim).swapaxes(1, 2)
        return mixed.astype(queries.dtype), pages

    def _store(
        self, pages: Pages, keys: jax.Array, values: jax.Array, tables: jax.Array, starts: jax.Array
    ) -> Pages:
        """Heads and pages are made one axis, or XLA would transpose the pool for its scatter."""
        count, kv_heads, page_tokens, _ = pages.values.shape
        page = jnp.take_along_axis(tables, jnp.maximum(starts, 0)[:, None] // page_tokens, axis=1)
        page = jnp.where(starts[:, None] < 0, count, page) * kv_heads + jnp.arange(kv_heads)
        new, offset = self.as_pages(keys, values), starts[:, None] % page_tokens

        def store(pool: jax.Array, new: jax.Array, is_transposed: bool) -> jax.Array:
            place: Any = page
            flat = jax.lax.collapse(pool, 0, 2)
            if keys.shape[2] == 1:
                place = (page, slice(None), offset) if is_transposed else (page, offset)
                new = new.reshape(*page.shape, -1)
            else:
                is_new = (jnp.arange(page_tokens) >= offset)[:, None, None]
                # Fused with the scatter, this read would make XLA copy the pool.
                old = jax.lax.optimization_barrier(flat[page])
                new = jnp.where(is_new if is_transposed else is_new.mT, new, old)
            return flat.at[place].set(new, mode="drop").reshape(pool.shape)

        return jax.tree.map(store, pages, new, Pages(self._module("paged").TRANSPOSED_KEYS, False))

    def _options(self, operation: str) -> dict[str, Any]:
        """The keyword arguments that every version of every operation takes."""
        return {"tiles": self.tiles_of(operation), "on_cpu": self.on_cpu}

    def _module(self, operation: str) -> Any:
        """Imported on first use, so that a kernel that JAX can't import is one that fails."""
        return importlib.import_module(
            f"rljax.models.kernels.{operation}_{getattr(self, operation)}"
        )


def _within(
    window: int, page_tokens: int, tables: jax.Array, starts: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """The tables and starts of rows that have lost the pages before their window."""
    lost = jnp.maximum(starts - window + 1, 0) // page_tokens
    width = min(buckets.ceil_div(window - 1, page_tokens) + 1, tables.shape[1])
    kept = jnp.take_along_axis(tables, lost[:, None] + jnp.arange(width), axis=1, mode="clip")
    return kept, starts - lost * page_tokens


def on_each_device(function: Any, mesh: Mesh, in_specs: Any, out_specs: Any) -> Any:
    if mesh == sharding.unplaced():
        return function
    return jax.shard_map(
        function, mesh=mesh, in_specs=in_specs, out_specs=out_specs, check_vma=False
    )


# Runs the delta rule on every device's own rows and heads.


def packed_delta_rule(
    mesh: Mesh, sizes: Recurrence, filters: jax.Array, new: Tokens, positions: jax.Array
) -> jax.Array:
    """Rows of whole sequences → [B, T, K, G, value_dim]."""
    rows, _, heads = tokens = _spec(mesh, new)
    specs = PartitionSpec(None, heads), tokens, PartitionSpec(rows)
    local = partial(delta_rule.packed, sizes)
    return on_each_device(local, mesh, specs, tokens)(filters, new, positions)


def cached_delta_rule(
    mesh: Mesh,
    kernels: Kernels,
    sizes: Recurrence,
    filters: jax.Array,
    new: Tokens,
    states: States,
    *per_row: jax.Array,
) -> tuple[jax.Array, States]:
    """The same for tokens that go on from a state. `per_row` is as for `delta_rule.prefill`."""
    rows, _, heads = tokens = _spec(mesh, new)
    pool = PartitionSpec(rows, heads)
    specs = PartitionSpec(None, heads), tokens, pool, *[PartitionSpec(rows)] * len(per_row)
    if new.channels.shape[1] == 1:
        local = partial(delta_rule.decode, kernels.recurrent_step, sizes)
    else:
        local = partial(delta_rule.prefill, sizes)
    results = on_each_device(local, mesh, specs, (tokens, pool))(filters, new, states, *per_row)
    # Or XLA would hold every layer's new states, and store them all at the end.
    return jax.lax.optimization_barrier(results)


def _spec(mesh: Mesh, new: Tokens) -> PartitionSpec:
    return sharding.named(mesh, new.channels.shape[:3], ("batch", None, "heads")).spec
