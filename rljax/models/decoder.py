"""The transformer. Training, prefill and decoding differ only in the context they pass in."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import Mesh, PartitionSpec

from rljax.devices import sharding
from rljax.models.blocks import Block, Context, RmsNorm
from rljax.models.families import Kind
from rljax.models.kernels import delta_rule, dispatch, products
from rljax.models.kernels.dispatch import on_each_device
from rljax.models.layout import UNSTACKED, is_joined, place_among
from rljax.models.spec import ModelSpec
from rljax.models.weights import Params

# Adds each layer's gradient into running totals as the backward pass reaches it.
#
# Autodiff would build a whole new stack of gradients for every micro-batch, which is one more copy of
# the weights in memory. Here the stacked weights pass through the scan as its carry, so their
# cotangent does too: `start_from` makes it the totals so far, and `take` adds one layer to it.


@jax.custom_vjp
def take(stacked: Any, layer: Any, index: jax.Array) -> tuple[Any, Any]:
    """The identity. `layer` is `stacked[index]`, and its gradient goes to that place."""
    return stacked, layer


def _take_backward(index: jax.Array, cotangents: tuple[Any, Any]) -> tuple:
    def add(total: jax.Array, new: jax.Array) -> jax.Array:
        # With the layers' axis kept, XLA fuses the three operations into one that works in place.
        layer_total = jax.lax.dynamic_slice_in_dim(total, index, 1)
        return jax.lax.dynamic_update_slice_in_dim(total, layer_total + new[None], index, 0)

    return jax.tree.map(add, *cotangents), None, None


take.defvjp(lambda stacked, layer, index: ((stacked, layer), index), _take_backward)


@jax.custom_vjp
def start_from(totals: Any, stacked: Any, x: jax.Array) -> jax.Array:
    """Returns `x`. The gradient of `stacked` starts from `totals`, and not from zero."""
    return x


start_from.defvjp(lambda totals, stacked, x: (x, totals), lambda totals, dx: (None, totals, dx))


# An embedding lookup whose gradient is the same, bit for bit, at every run on a GPU.
#
# The usual gradient is a scatter-add, and a GPU adds to a repeated token's row in no fixed order.
# Here each token's occurrences are summed first, so that no row is written twice.


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def lookup(mesh: Mesh, table: jax.Array, tokens: jax.Array) -> jax.Array:
    """[V, width] and [B, T] → [B, T, width]."""
    return table[tokens]


def _backward(mesh: Mesh, saved: tuple[jax.Array, jax.Array], dy: jax.Array) -> tuple:
    table, tokens = saved
    table_spec = sharding.spec_of(mesh, table, ("vocab", "embed"))
    vocab_axes = sharding.mesh_axes(table_spec, 0)
    width_axes = sharding.mesh_axes(table_spec, 1)
    batch_axes = sharding.mesh_axes(sharding.spec_of(mesh, tokens, ("batch", None)), 0)
    # A device that has some of the table's columns needs those columns of its peers' tokens.
    replica_axes = tuple(name for name in batch_axes if name not in width_axes)

    def local(tokens: jax.Array, dy: jax.Array) -> jax.Array:
        rows = len(table) // jax.lax.axis_size(vocab_axes)
        first = rows * jax.lax.axis_index(vocab_axes) if vocab_axes else 0
        sums = _sum_by_index(tokens.ravel() - first, jax.lax.collapse(dy, 0, 2), rows)
        return jax.lax.psum(sums, replica_axes)

    batch = replica_axes or None
    in_specs = PartitionSpec(batch), PartitionSpec(batch, None, table_spec[1])
    return on_each_device(local, mesh, in_specs, table_spec)(tokens, dy), None


lookup.defvjp(lambda mesh, table, tokens: (table[tokens], (table, tokens)), _backward)


def _sum_by_index(indices: jax.Array, values: jax.Array, rows: int) -> jax.Array:
    """[N] and [N, width] → [rows, width]. An index outside the rows adds nothing."""
    order = jnp.argsort(indices)
    indices = indices[order]
    places = jnp.arange(len(indices))

    def add_earlier(level: jax.Array, sums: jax.Array) -> jax.Array:
        """Afterwards each place has the sum of up to 2^(level + 1) values of its index."""
        earlier = places - (1 << level)
        is_same = (earlier >= 0) & (indices[earlier] == indices)
        return sums + jnp.where(is_same[:, None], sums[earlier], 0)

    sums = jax.lax.fori_loop(0, (len(indices) - 1).bit_length(), add_earlier, values[order])
    is_last = jnp.append(indices[1:] != indices[:-1], True)
    targets = jnp.where(is_last & (indices >= 0) & (indices < rows), indices, rows + places)
    zeros = jnp.zeros((rows, values.shape[1]), values.dtype)
    return zeros.at[targets].set(sums, mode="drop", unique_indices=True)


# The transformer. Training, prefill and decoding differ only in the context they pass in.

# What the backward pass keeps of a layer. The rest is cheaper to redo than to store and fetch.
_KEPT = jax.checkpoint_policies.save_from_both_policies(
    jax.checkpoint_policies.dots_with_no_batch_dims_saveable,
    jax.checkpoint_policies.save_only_these_names(products.COSTLY),
)


class _Packed(NamedTuple):
    """The context of tokens whose earlier ones are all in their row."""

    spec: ModelSpec
    positions: jax.Array
    ends: jax.Array

    def attend(self, heads: tuple[jax.Array, ...], window: int, *_: Any) -> tuple[jax.Array, None]:
        spec, (queries, keys, values) = self.spec, heads
        mixed = spec.kernels.attend_packed(
            spec.mesh, queries, keys, values, self.ends, self.positions, window
        )
        return mixed, None

    def recur(self, filters: jax.Array, new: delta_rule.Tokens, *_: Any) -> tuple[jax.Array, None]:
        sizes = self.spec.arch.recurrence
        assert sizes
        return dispatch.packed_delta_rule(self.spec.mesh, sizes, filters, new, self.positions), None


class Decoder(nnx.Module):
    """Build it inside a jitted function, from weights passed in: that costs nothing per call."""

    def __init__(
        self,
        spec: ModelSpec,
        params: Params,
        layers: Sequence[Params] = (),
        totals: Params | None = None,
    ) -> None:
        """`layers` has each layer's own weights, as a rollout keeps them, in place of stacks.

        With `totals`, for some of the stacked weights, their gradient comes out added to those.
        """
        self.spec = spec
        self.layers = nnx.data(tuple(layers))
        self.totals = nnx.data(totals or {})
        self.stacked = nnx.data({name: x for name, x in params.items() if name not in UNSTACKED})
        self.embedding = nnx.Param(params["embedding"])
        self.final_norm = RmsNorm(spec, params, "final_norm")
        self.head = self.embedding if spec.arch.tied_head else nnx.Param(params["head"])

    def __call__(
        self,
        tokens: jax.Array,
        positions: jax.Array,
        context: Context,
        caches: Sequence[Any] = (),
        *,
        remat: bool = False,
    ) -> tuple[jax.Array, tuple]:
        """[B, T] tokens and positions → the [B, T, width] final states, and the new caches.

        Unrolled layers have a cache each. In a scan the attention layers share the first, and the
        recurrent ones the second.
        """
        spec, arch, table = self.spec, self.spec.arch, self.spec.weights
        rotations = arch.rope.tables(positions), (arch.local_rope or arch.rope).tables(positions)

        def constrain(x: jax.Array) -> jax.Array:
            # The backward pass keeps this for every layer, so the tensor axis shares it too.
            return sharding.constrain(x, spec.mesh, ("batch", "tokens", None))

        def run(kind: Kind, x: jax.Array, layer: Params, *cached: Any) -> tuple[jax.Array, Any]:
            rotation = rotations[bool(kind.window)] if kind.rotates else None
            return Block(spec, layer, kind, rotation, bool(caches))(x, context, *cached)

        def run_stacked(like: int, x: jax.Array, cache: Any, summed: Params, index: Any) -> tuple:
            """It takes the layer from its stacks itself, or the backward pass would keep a copy."""
            kind, layer, summed = arch.kind(like), {}, dict(summed)
            for name in (name for name in self.stacked if like in table[name].layers):
                place = place_among(table[name].layers, index)
                if name in summed:
                    own = jax.lax.stop_gradient(self.stacked[name])[place]
                    summed[name], layer[name] = take(summed[name], own, place)
                else:
                    layer[name] = self.stacked[name][place]
                if spec.mesh.shape["fsdp"] > 1:  # Or the whole stack is gathered.
                    layer[name] = sharding.constrain(layer[name], spec.mesh, table[name].axes[1:])
            alike = arch.layers_that(recur=kind.recurrent)
            place = place_among(alike, index)
            if self.layers:
                layer = _select([self.layers[number] for number in alike], place)
            return *run(kind, x, layer, cache, place), summed

        def apply(run: Callable, x: jax.Array, *others: Any) -> tuple:
            # A layer reads the stream in the compute dtype, so that is all that is kept of it.
            added, *results = run(constrain(x.astype(spec.dtype)), *others)
            return constrain(x + added), *results

        def step(carry: tuple, like: int, index: Any) -> tuple:
            (x, own, summed), part = carry, arch.kind(like).recurrent
            own, layer = list(own), partial(run_stacked, like)
            saving = jax.checkpoint(layer, prevent_cse=False, policy=None if remat else _KEPT)
            x, own[part], summed = apply(layer if caches else saving, x, own[part], summed, index)
            return x, own, summed

        x = constrain(self._embed(tokens).astype(jnp.float32) * arch.embedding_scale)
        new = list(caches) or [None, None]
        if self.layers and spec.unrolls:
            traced_once = {kind: jax.jit(partial(apply, partial(run, kind))) for kind in arch.kinds}
            for index, layer in enumerate(self.layers):
                x, new[index] = traced_once[arch.kind(index)](x, layer, new[index], 0)
        else:
            names = () if caches else self.totals or self.stacked
            carry = x, new, {name: self.stacked[name] for name in names}
            x, new, summed = _loop(step, carry, list(map(arch.kind, range(arch.layers))))
            x = start_from(self.totals, summed, x) if self.totals else x
        return self.final_norm(x), tuple(new)

    def packed(
        self, tokens: jax.Array, positions: jax.Array, ends: jax.Array, *, remat: bool = False
    ) -> jax.Array:
        """The final states of packed rows, in which token i sees token j if j ≤ i < ends[j].

        The rows must hold whole sequences, unless `spec.shares_prompts`.
        """
        context = _Packed(self.spec, jnp.broadcast_to(positions, tokens.shape), ends)
        return self(tokens, positions, context, remat=remat)[0]

    def unpacked(self, tokens: jax.Array) -> jax.Array:
        """The final states of rows that each hold one sequence, padded at the end."""
        length = tokens.shape[1]
        return self.packed(tokens, jnp.arange(length)[None], jnp.full(tokens.shape, length))

    def logits(self, states: jax.Array) -> jax.Array:
        """[B, width] → [B, vocab], in float32."""
        spec = self.spec
        head = self.head[...].astype(spec.dtype)
        logits = products.project_few(states, head, "float32", on_cpu=spec.hardware.is_cpu)
        # Needed or not, the mask stops XLA's CPU backend fusing the product with the softmax,
        # which takes three times as long.
        known = jnp.arange(spec.arch.vocab_size) < spec.vocab_limit
        return jnp.where(known, logits, products.MASKED)

    def _embed(self, tokens: jax.Array) -> jax.Array:
        if self.spec.hardware.platform == "gpu":
            return lookup(self.spec.mesh, self.embedding[...], tokens)
        return self.embedding[...][tokens]


def _select(layers: Sequence[Params], place: jax.Array) -> dict[str, Any]:
    """Returns the weights of `layers[place]` for a traced `place`, and copies no large one."""
    selected: dict[str, Any] = {}
    for name in layers[0]:
        arrays = tuple(layer[name] for layer in layers)
        selected[name] = (
            products.OneOf(arrays, place) if is_joined(name) else jnp.stack(arrays)[place]
        )
    return selected


def _loop(step: Callable, carry: Any, kinds: list[Kind], like: int = 0, first: Any = 0) -> Any:
    """Runs layers of those kinds, with a scan for whatever repeats, so that little is compiled.

    `first` is the first one's number, and `like` that of a layer of its kind, which isn't traced.
    """
    if len(kinds) <= 1:
        return step(carry, like, first) if kinds else carry
    period = next(n for n in range(1, len(kinds) + 1) if kinds[n:] == kinds[: len(kinds) - n])
    if (repeats := len(kinds) // period) == 1:
        period, repeats = 1, next(n for n, kind in enumerate(kinds) if kind != kinds[0])

    def once(carry: Any, start: jax.Array) -> tuple[Any, None]:
        return _loop(step, carry, kinds[:period], like, start), None

    done = period * repeats
    carry = jax.lax.scan(once, carry, first + jnp.arange(0, done, period))[0]
    return _loop(step, carry, kinds[done:], like + done, first + done)


def constrain_params(spec: ModelSpec, params: Params) -> Params:
    """Pins weights, or anything of their shape, to the weights' shardings."""
    table = spec.weights
    return {name: sharding.constrain(x, spec.mesh, table[name].axes) for name, x in params.items()}
