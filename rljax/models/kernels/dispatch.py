"""Picks the version of each operation, and runs it on each device's shard of the rows and heads.

In the shapes, B is rows, T is tokens, H is query heads, K is key-value heads and D is a head's
size.
"""

import importlib
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, PartitionSpec

from rljax import buckets
from rljax.devices import sharding
from rljax.models.architecture import Recurrence
from rljax.models.kernels import delta_rule, tiles
from rljax.models.kernels.delta_rule import DeltaRuleInputs, RecurrentStates
from rljax.models.kernels.products import pad_to
from rljax.models.layout import Weight

PAGE_AXES = ("batch", "heads", None, None)
_HEAD_AXES = ("batch", None, "heads", None)


class Pages(NamedTuple):
    """One layer's KV cache. Each replica of the model numbers its pages from 0."""

    keys: Any  # [pages, K, ...], laid out by `Kernels.as_pages`.
    values: Any  # [pages, K, page_tokens, padded D]
    # In an int8 cache, what each token's integers are multiplied by: [pages, K, 1, page_tokens].
    key_scales: Any = None
    value_scales: Any = None


class QuantizedMatrix(NamedTuple):
    """Stands for one layer of a quantized weight. Indexing its stacks would copy that layer."""

    stacks: list[jax.Array]  # The codes, the scales and the offsets.
    layer: jax.Array


@dataclass(frozen=True)
class Kernels:
    """Which version of each operation a model runs, with a method to run each.

    A version is "portable", "gpu" or "tpu". A CPU runs the last two in Pallas's interpreter.
    """

    packed: str = "portable"
    paged: str = "portable"
    grouped: str = "portable"
    recurrent: str = "portable"  # It has no version for a TPU.
    quantized: str = "portable"  # Nor has the product with a quantized matrix.
    int8_cache: bool = False  # As rollout.cache_dtype says.
    on_cpu: bool = True
    generation: str = ""  # The GPU's generation, as a key of `tiles.BY_GENERATION`.
    short_sequences: bool = False  # No sequence is longer than `tiles.SHORT_SEQUENCE_TOKENS`.
    tiles_override: tiles.Tiles | None = (
        None  # Replaces the table's tiles, so that it can be timed.
    )

    @property
    def shares_prompts(self) -> bool:
        """Whether the responses in a packed row can attend to one copy of their prompt."""
        return self.packed != "tpu"

    def tiles_of(self, operation: str) -> tiles.Tiles:
        """Returns the tile sizes for the version of `operation` that is in use."""
        version = getattr(self, operation)
        from_table = tiles.choose(version, self.generation, self.on_cpu, self.short_sequences)
        return self.tiles_override or from_table

    def as_pages(self, keys: jax.Array, values: jax.Array) -> Pages:
        """Pads and transposes [..., tokens, D] keys and values as the paged kernel reads them."""
        version = self._module("paged")
        keys = pad_to(keys, version.cached_head_dim(keys.shape[-1]))
        values = pad_to(values, version.cached_head_dim(values.shape[-1]))
        key_scales = value_scales = None
        if self.int8_cache:
            keys, key_scales = _to_int8(keys)
            values, value_scales = _to_int8(values)
        return Pages(keys.mT if version.TRANSPOSED_KEYS else keys, values, key_scales, value_scales)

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
        """Returns the attention output, [B, T, H, D], for packed rows. Memory is linear in T.

        Queries are [B, T, H, D], keys and values are [B, T, K, D], and `ends` and `positions` are
        [B, T]. Query i sees key j if j ≤ i < ends[b, j]. With a window, their positions must also
        be less than `window` apart.
        """
        head_spec = sharding.spec_of(mesh, keys, _HEAD_AXES)
        row_spec = sharding.spec_of(mesh, ends, ("batch", None))
        in_specs = (row_spec, row_spec, head_spec, head_spec, head_spec)
        attend = on_each_device(
            partial(self._attend_packed_shard, window), mesh, in_specs, head_spec
        )
        return attend(ends, positions, queries, keys, values)

    def attend_paged(
        self,
        mesh: Mesh,
        queries: jax.Array,
        keys: jax.Array | None,
        values: jax.Array | None,
        pages: Pages,
        tables: jax.Array,
        starts: jax.Array,
        window: int = 0,
    ) -> tuple[jax.Array, Pages]:
        """Writes each row's T new tokens to the KV cache, and attends causally to the cache.

        Returns the attention output, [B, T, H, D], and the updated pages.

        Queries are [B, T, H, D], and keys and values are [B, T, K, D]. T is 1, or a whole page.
        `tables` [B, P] lists each row's pages, and `starts` [B] has the position of each row's
        first new token. If T is a page and that position is inside it, the page's earlier tokens
        keep their cached keys and values. A row that starts at −T is idle: it writes nothing, and
        its output means nothing. Without keys and values, nothing is written.
        """
        page_spec = sharding.spec_of(mesh, pages.keys, PAGE_AXES)
        head_spec = PartitionSpec(
            sharding.spec_of(mesh, queries, _HEAD_AXES)[0], None, page_spec[1]
        )
        row_spec = sharding.spec_of(mesh, starts, ("batch",))
        in_specs = (head_spec, head_spec, head_spec, page_spec, row_spec, row_spec)
        attend = on_each_device(
            partial(self._attend_paged_shard, window), mesh, in_specs, (head_spec, page_spec)
        )
        return attend(queries, keys, values, pages, tables, starts)

    def multiply_grouped(
        self, inputs: jax.Array, matrices: jax.Array, group_blocks: jax.Array, block_rows: int
    ) -> jax.Array:
        """Multiplies each group of rows by its expert's matrix, on one device.

        `inputs` is [M, in], `matrices` is [E, in, out], and the result is [M, out]. Matrix e takes
        the next `group_blocks[e]` × `block_rows` rows. Rows past the last group mean nothing.
        """
        return self._module("grouped").multiply_grouped(
            inputs, matrices, group_blocks, block_rows=block_rows, **self._options("grouped")
        )

    def project_quantized(
        self, mesh: Mesh, inputs: jax.Array, matrix: QuantizedMatrix, layout: Weight
    ) -> jax.Array:
        """Multiplies `inputs` [B, T, in] by a quantized matrix, giving [B, T, out] in float32.

        The mesh must have no FSDP, since nothing is gathered.
        """
        _, scales, _ = matrix.stacks
        stack_spec = sharding.spec_of(mesh, scales, layout.axes)
        _, in_axes, out_axes = stack_spec
        rows = "data" if len(inputs) % mesh.shape["data"] == 0 else None
        multiply = partial(
            self._module("quantized").multiply_quantized,
            bits=layout.bits,
            **self._options("quantized"),
        )

        def on_device(inputs: jax.Array, stacks: list[jax.Array], layer: jax.Array) -> jax.Array:
            output = multiply(jax.lax.collapse(inputs, 0, 2), *stacks, layer)
            output = jax.lax.psum(output, sharding.mesh_axes(stack_spec, 1))
            return output.reshape(*inputs.shape[:2], -1)

        in_specs = (PartitionSpec(rows, None, in_axes), stack_spec, PartitionSpec())
        out_spec = PartitionSpec(rows, None, out_axes)
        return on_each_device(on_device, mesh, in_specs, out_spec)(inputs, *matrix)

    def recurrent_step(self, *arrays: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Runs the delta rule for one token, on one device. See `portable.recurrent_step`."""
        return self._module("recurrent").recurrent_step(*arrays, **self._options("recurrent"))

    def _attend_packed_shard(
        self,
        window: int,
        ends: jax.Array,
        positions: jax.Array,
        queries: jax.Array,
        keys: jax.Array,
        values: jax.Array,
    ) -> jax.Array:
        """Joins one device's rows into a single row, padded to whole blocks, and attends."""
        version = self._module("packed")
        options = self._options("packed")
        tokens = ends.size
        length = buckets.round_up(tokens, version.packed_block_tokens(tokens, **options))
        ends = (ends + jnp.arange(0, tokens, ends.shape[1])[:, None]).ravel()
        row_positions, *row_inputs = (
            pad_to(jax.lax.collapse(array, 0, 2), length, axis=0)
            for array in (positions, queries, keys, values)
        )
        # Each padding token sees only itself.
        ends = jnp.concatenate([ends, jnp.arange(tokens, length) + 1])
        output = version.attend_packed(*row_inputs, ends, row_positions, window=window, **options)
        return output[:tokens].reshape(queries.shape)

    def _attend_paged_shard(
        self,
        window: int,
        queries: jax.Array,
        keys: jax.Array | None,
        values: jax.Array | None,
        pages: Pages,
        tables: jax.Array,
        starts: jax.Array,
    ) -> tuple[jax.Array, Pages]:
        rows, tokens, _, head_dim = queries.shape
        _, kv_heads, page_tokens, cached_head_dim = pages.values.shape
        if keys is not None and values is not None:
            new = keys.swapaxes(1, 2), values.swapaxes(1, 2)
            pages = self._write_cache(pages, *new, tables, starts)
        starts -= starts % tokens  # In a prefill, the queries begin where their page does.
        if window:
            tables, starts = _skip_pages_before_window(window, page_tokens, tables, starts)
        by_head = pad_to(queries, cached_head_dim).swapaxes(1, 2)
        output = self._module("paged").attend_paged(
            by_head.reshape(rows, kv_heads, -1, *by_head.shape[2:]),
            pages.keys,
            pages.values,
            tables,
            starts,
            cache_scales=(pages.key_scales, pages.value_scales) if self.int8_cache else (),
            scale=head_dim**-0.5,
            window=window,
            **self._options("paged"),
        )
        output = output[..., :head_dim].reshape(rows, -1, tokens, head_dim).swapaxes(1, 2)
        return output.astype(queries.dtype), pages

    def _write_cache(
        self, pages: Pages, keys: jax.Array, values: jax.Array, tables: jax.Array, starts: jax.Array
    ) -> Pages:
        """Returns the pages with each row's new keys and values, [B, K, T, D], written to them."""
        page_count, kv_heads, page_tokens, _ = pages.values.shape
        is_decode = keys.shape[2] == 1
        page = jnp.take_along_axis(tables, jnp.maximum(starts, 0)[:, None] // page_tokens, axis=1)
        # An idle row gets a page past the last one, so that its writes are dropped.
        page = jnp.where(starts[:, None] < 0, page_count, page)
        # Pages and heads are made one axis, or XLA would transpose the cache for its scatter.
        page_and_head = page * kv_heads + jnp.arange(kv_heads)
        new_pages = self.as_pages(keys, values)
        offset = starts[:, None] % page_tokens

        def write(cache: jax.Array, new: jax.Array, is_transposed: bool) -> jax.Array:
            flat = jax.lax.collapse(cache, 0, 2)
            index: Any = page_and_head
            if is_decode:
                index = (index, slice(None), offset) if is_transposed else (index, offset)
                new = new.reshape(*page_and_head.shape, -1)
            else:
                is_new = (jnp.arange(page_tokens) >= offset)[:, None, None]
                # Fused with the scatter, this read would make XLA copy the whole cache.
                old = jax.lax.optimization_barrier(flat[page_and_head])
                new = jnp.where(is_new if is_transposed else is_new.mT, new, old)
            return flat.at[index].set(new, mode="drop").reshape(cache.shape)

        has_tokens_last = Pages(
            keys=self._module("paged").TRANSPOSED_KEYS,
            values=False,
            key_scales=True,
            value_scales=True,
        )
        arrays = zip(pages, new_pages, has_tokens_last, strict=True)
        return Pages(*(write(old, new, last) for old, new, last in arrays if old is not None))

    def _options(self, operation: str) -> dict[str, Any]:
        """Returns the keyword arguments that every version of every operation takes."""
        return {"tiles": self.tiles_of(operation), "on_cpu": self.on_cpu}

    def _module(self, operation: str) -> Any:
        """Imports the operation's version. Done late, a failed import is only a failed kernel."""
        version = getattr(self, operation)
        return importlib.import_module(f"rljax.models.kernels.{version}")


def packed_delta_rule(
    mesh: Mesh, sizes: Recurrence, filters: jax.Array, inputs: DeltaRuleInputs, positions: jax.Array
) -> jax.Array:
    """Runs `delta_rule.packed` on each device's shard of the rows and heads."""
    token_spec = _token_spec(mesh, inputs)
    rows, _, heads = token_spec
    in_specs = (PartitionSpec(None, heads), token_spec, PartitionSpec(rows))
    run = on_each_device(partial(delta_rule.packed, sizes), mesh, in_specs, token_spec)
    return run(filters, inputs, positions)


def cached_delta_rule(
    mesh: Mesh,
    kernels: Kernels,
    sizes: Recurrence,
    filters: jax.Array,
    inputs: DeltaRuleInputs,
    states: RecurrentStates,
    slots: jax.Array,
    positions: jax.Array,
    is_new: jax.Array,
) -> tuple[jax.Array, RecurrentStates]:
    """Runs `delta_rule.prefill` on each device's shard, or `decode` if each row has one token."""
    if inputs.channels.shape[1] == 1:
        function = partial(delta_rule.decode, kernels.recurrent_step, sizes)
    else:
        function = partial(delta_rule.prefill, sizes)
    token_spec = _token_spec(mesh, inputs)
    rows, _, heads = token_spec
    state_spec = PartitionSpec(rows, heads)
    row_spec = PartitionSpec(rows)
    in_specs = (PartitionSpec(None, heads), token_spec, state_spec, row_spec, row_spec, row_spec)
    run = on_each_device(function, mesh, in_specs, (token_spec, state_spec))
    results = run(filters, inputs, states, slots, positions, is_new)
    # Without the barrier, XLA would hold every layer's new states, and store them all at the end.
    return jax.lax.optimization_barrier(results)


def on_each_device(function: Any, mesh: Mesh, in_specs: Any, out_specs: Any) -> Any:
    """Returns `function` under `shard_map`, or as it is if the model isn't placed on a mesh."""
    if mesh == sharding.unconstrained_mesh():
        return function
    return jax.shard_map(
        function, mesh=mesh, in_specs=in_specs, out_specs=out_specs, check_vma=False
    )


def _to_int8(vectors: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns [..., tokens, D] vectors as int8, and each token's scale as [..., 1, tokens]."""
    vectors = vectors.astype(jnp.float32)
    scales = jnp.abs(vectors).max(-1, keepdims=True) / 127
    integers = jnp.round(vectors / jnp.where(scales > 0, scales, 1.0))
    return integers.astype(jnp.int8), scales.mT


def _skip_pages_before_window(
    window: int, page_tokens: int, tables: jax.Array, starts: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Returns the page tables and starts as if each row began at the first page in its window."""
    skipped = jnp.maximum(starts - window + 1, 0) // page_tokens
    width = min(buckets.ceil_div(window - 1, page_tokens) + 1, tables.shape[1])
    kept = jnp.take_along_axis(tables, skipped[:, None] + jnp.arange(width), axis=1, mode="clip")
    return kept, starts - skipped * page_tokens


def _token_spec(mesh: Mesh, inputs: DeltaRuleInputs) -> PartitionSpec:
    return sharding.named_sharding(mesh, inputs.channels.shape[:3], ("batch", None, "heads")).spec
