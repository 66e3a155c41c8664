"""The transformer that every model family shares.

Training, prefill and decoding run the same `Decoder`, and differ only in the `Context` that they
pass to it. After the decoder come its loop over the layers, and two custom gradients: one adds to
the running totals in place, and one makes the embedding's gradient deterministic on a GPU.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import Mesh, PartitionSpec

from rljax.devices import sharding
from rljax.models.architecture import LayerKind
from rljax.models.blocks import Block, Context, LayerInputs, LayerOutput, RmsNorm
from rljax.models.experts import recorded_routes
from rljax.models.kernels import delta_rule, dispatch, products
from rljax.models.kernels.dispatch import on_each_device
from rljax.models.kernels.portable import dequantize
from rljax.models.layout import PROJECTIONS, UNSTACKED, index_in_stack, is_joined, name_in_layer
from rljax.models.quantization import part_names
from rljax.models.spec import ModelSpec
from rljax.models.weights import Params

# What the backward pass keeps of a layer. The rest is cheaper to recompute than to store and fetch.
_SAVE_PRODUCTS = jax.checkpoint_policies.save_from_both_policies(
    jax.checkpoint_policies.dots_with_no_batch_dims_saveable,
    jax.checkpoint_policies.save_only_these_names(products.COSTLY),
)


class DecoderOutput(NamedTuple):
    """What the decoder has computed, which is also what passes from each layer to the next."""

    states: jax.Array  # [B, T, width]
    caches: tuple
    own_experts: Any  # [layers, B, T, k]: the routers' own choices, or None without router replay.


class Decoder(nnx.Module):
    """The embedding, the layers, the final norm and the head.

    Build it inside a jitted function, from weights that are passed in: that costs nothing per call.

    Args:
        spec: the model's architecture, mesh and kernels.
        params: the weights, with the layers' weights stacked along a first axis.
        layers: each layer's weights apart, as a rollout keeps them, in place of the stacks.
        layer_gradients: the gradient so far of some of the stacked weights. The gradient that
            autodiff returns for those weights then includes it.
    """

    def __init__(
        self,
        spec: ModelSpec,
        params: Params,
        layers: Sequence[Params] = (),
        layer_gradients: Params | None = None,
    ) -> None:
        self.spec = spec
        self.layers = nnx.data(tuple(layers))
        self.layer_gradients = nnx.data(layer_gradients or {})
        self.stacked = nnx.data({name: params[name] for name in params if name not in UNSTACKED})
        self.unstacked = nnx.data({name: params[name] for name in params if name in UNSTACKED})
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
        experts: jax.Array | None = None,
    ) -> DecoderOutput:
        """Runs [B, T] tokens through the layers and the final norm.

        Args:
            caches: none for training. Unrolled layers have one each, and a scan has one for each
                of `arch.caches`.
            remat: the backward pass recomputes each layer's matrix products too.
            experts: the tokens' column of that name, [B, T, layers × k], for router replay.
        """
        spec = self.spec
        arch = spec.arch
        generates = bool(caches)
        global_rotation = arch.rope.tables(positions)
        local_rotation = (arch.local_rope or arch.rope).tables(positions)
        hidden = self._constrain(self._embed("embedding", tokens) * arch.embedding_scale)
        embeddings = self._per_layer_embeddings(tokens, hidden) if arch.per_layer_width else None
        recorded = None if experts is None else recorded_routes(experts, arch.layers)

        def run_block(
            kind: LayerKind, index: Any, hidden: jax.Array, weights: Params, *cached: Any
        ) -> LayerOutput:
            rotation = local_rotation if kind.window else global_rotation
            inputs = LayerInputs(
                rotation=rotation if kind.rotates else None,
                embedding=None if embeddings is None else embeddings[index],
                recorded_experts=None if recorded is None else recorded[index],
            )
            return Block(spec, weights, kind, generates)(hidden, inputs, context, *cached)

        # Each layer writes its own choices over a copy of the recorded ones.
        state = DecoderOutput(hidden, tuple(caches), own_experts=recorded)
        if self.layers and spec.unrolls_layers:
            state = self._run_unrolled(run_block, state)
        else:
            state = self._run_scanned(run_block, state, remat)
        return state._replace(states=self.final_norm(state.states))

    def packed(
        self, tokens: jax.Array, positions: jax.Array, ends: jax.Array, **options: Any
    ) -> DecoderOutput:
        """Runs packed rows, where token i sees token j if j ≤ i < ends[j].

        The rows must hold whole sequences, unless `spec.shares_prompts`. The options are `remat`
        and `experts`.
        """
        context = _PackedContext(self.spec, jnp.broadcast_to(positions, tokens.shape), ends)
        return self(tokens, positions, context, **options)

    def unpacked(self, tokens: jax.Array) -> jax.Array:
        """Returns the final states of rows that each hold one sequence, padded at the end."""
        length = tokens.shape[1]
        return self.packed(tokens, jnp.arange(length)[None], jnp.full(tokens.shape, length)).states

    def logits(self, states: jax.Array) -> jax.Array:
        """Applies the head: [B, width] final states → [B, vocab] logits, in float32."""
        spec = self.spec
        head = self.head[...].astype(spec.dtype)
        logits = products.project_few_tokens(states, head, "float32", on_cpu=spec.hardware.is_cpu)
        if cap := spec.arch.logit_cap:
            logits = cap * jnp.tanh(logits / cap)
        # Needed or not, the mask stops XLA's CPU backend fusing the product with the softmax,
        # which takes three times as long.
        in_tokenizer = jnp.arange(spec.arch.vocab_size) < spec.vocab_limit
        return jnp.where(in_tokenizer, logits, products.MASKED)

    def _embed(self, name: str, tokens: jax.Array) -> jax.Array:
        table = self.unstacked[name]
        is_gpu = self.spec.hardware.platform == "gpu"
        rows = lookup(self.spec.mesh, table, tokens) if is_gpu else table[tokens]
        return rows.astype(jnp.float32)

    def _per_layer_embeddings(self, tokens: jax.Array, embedded: jax.Array) -> jax.Array:
        """Returns each layer's own embedding of the tokens: [layers, B, T, per_layer_width]."""
        spec = self.spec
        arch = spec.arch
        by_layer = (*tokens.shape, arch.layers, arch.per_layer_width)
        projection = self.unstacked["per_layer_projection"].astype(spec.dtype)
        projected = products.contract("bti,oi->bto", embedded, projection) * arch.width**-0.5
        normed = RmsNorm(spec, self.unstacked, "per_layer_input_norm")(projected.reshape(by_layer))
        looked_up = self._embed("per_layer_embedding", tokens) * arch.per_layer_width**0.5
        embeddings = jnp.moveaxis(normed + looked_up.reshape(by_layer), 2, 0) * 0.5**0.5
        embeddings = embeddings.astype(spec.activation_dtype)
        return sharding.constrain(embeddings, spec.mesh, (None, "batch", None, None))

    def _run_unrolled(self, run_block: Callable, state: DecoderOutput) -> DecoderOutput:
        """Runs `self.layers` in a Python loop. Each kind of layer is traced once."""
        arch = self.spec.arch
        jitted = {kind: jax.jit(partial(run_block, kind)) for kind in arch.kinds}
        for index, weights in enumerate(self.layers):
            kind = arch.kind(index)
            part = arch.layers_that_write(kind.cache)[-1] if kind.reuses_kv else index
            output = jitted[kind](index, self._layer_input(state), weights, state.caches[part], 0)
            state = self._after_layer(state, output, index, part)
        return state

    def _run_scanned(self, run_block: Callable, state: DecoderOutput, remat: bool) -> DecoderOutput:
        """Runs the layers in scans, so that each kind of layer is compiled about once."""
        arch = self.spec.arch
        kinds = [arch.kind(layer) for layer in range(arch.layers)]
        is_training = not state.caches
        is_decoding = not is_training and state.states.shape[1] == 1

        def run_layer(
            static_index: int, hidden: jax.Array, cache: Any, carried: Params, index: Any
        ) -> tuple[LayerOutput, Params]:
            # The weights are sliced inside the checkpoint, or the backward pass would keep a copy.
            weights, carried = self._slice_stacks(static_index, index, carried)
            weights = self._with_quantized_matrices(weights, index, is_decoding)
            weights = {name_in_layer(name): weight for name, weight in weights.items()}
            kind = kinds[static_index]
            if self.layers:
                alike = tuple(layer for layer, other in enumerate(kinds) if other == kind)
                layers = [self.layers[layer] for layer in alike]
                weights = _select(layers, index_in_stack(alike, index))
            writers = arch.layers_that_write(kind.cache)
            place = len(writers) - 1 if kind.reuses_kv else index_in_stack(writers, index)
            return run_block(kind, index, hidden, weights, cache, place), carried

        def step(carry: tuple, static_index: int, index: Any) -> tuple:
            state, carried = carry
            run: Callable = partial(run_layer, static_index)
            if is_training:
                policy = None if remat else _SAVE_PRODUCTS
                run = jax.checkpoint(run, prevent_cse=False, policy=policy)
            part = list(arch.caches).index(kinds[static_index].cache)
            output, carried = run(self._layer_input(state), state.caches[part], carried, index)
            return self._after_layer(state, output, index, part), carried

        # The stacks whose gradient is accumulated in place: see `_accumulate_into`.
        carried = {}
        if is_training:
            names = self.layer_gradients or ({} if self.spec.quantize else self.stacked)
            carried = {name: self.stacked[name] for name in names}
            state = state._replace(caches=self._training_caches(state.states.shape[:2]))
        state, carried = _scan_layers(step, (state, carried), kinds)
        if self.layer_gradients:
            state = state._replace(
                states=_start_gradient_from(self.layer_gradients, carried, state.states)
            )
        return state

    def _training_caches(self, tokens_shape: tuple[int, ...]) -> tuple:
        """Returns room for one layer's keys and values in each cache that later layers reuse."""
        arch = self.spec.arch
        reused = {kind.cache for kind in arch.kinds if kind.reuses_kv}
        caches = []
        for cache, sizes in arch.caches.items():
            zeros = jnp.zeros((*tokens_shape, sizes.kv_heads, sizes.head_dim), self.spec.dtype)
            caches.append((zeros, zeros) if cache in reused else None)
        return tuple(caches)

    def _slice_stacks(
        self, static_index: int, index: Any, carried: Params
    ) -> tuple[Params, Params]:
        """Returns the weights of layer `index`, and the `carried` stacks to pass to the next."""
        spec = self.spec
        weights = {}
        carried = dict(carried)
        for name, stack in self.stacked.items():
            layout = spec.weights[name]
            if static_index not in layout.layers:
                continue
            position = index_in_stack(layout.layers, index)
            if name in carried:
                weight = jax.lax.stop_gradient(stack)[position]
                carried[name], weight = _accumulate_into(carried[name], weight, position)
            else:
                weight = stack[position]
            if spec.mesh.shape["fsdp"] > 1:  # Otherwise XLA gathers the whole stack.
                weight = sharding.constrain(weight, spec.mesh, layout.axes[1:])
            weights[name] = weight
        return weights, carried

    def _with_quantized_matrices(self, layer: Params, index: Any, is_decoding: bool) -> Params:
        """Replaces the codes in a layer's weights by matrices that its blocks can multiply by.

        A GPU's kernel decodes from the stacks in place. Anything else dequantizes this one layer.
        """
        spec = self.spec
        has_kernel = spec.kernels.quantized != "portable" and spec.mesh.shape["fsdp"] == 1
        weights: dict[str, Any] = dict(layer)
        for name in layer:
            layout = spec.weights[name]
            if not layout.bits:
                continue
            codes, scales, offsets = (weights.pop(part) for part in part_names(name))
            if is_decoding and has_kernel and name_in_layer(name) in PROJECTIONS:
                stacks = [self.stacked[part] for part in part_names(name)]
                weights[name] = dispatch.QuantizedMatrix(
                    stacks, index_in_stack(layout.layers, index)
                )
            else:
                weights[name] = dequantize(codes, scales, offsets, layout.bits, spec.dtype)
        return weights

    def _layer_input(self, state: DecoderOutput) -> jax.Array:
        """Returns the stream in the activations' dtype, which is all that training keeps of it."""
        return self._constrain(state.states.astype(self.spec.activation_dtype))

    def _after_layer(
        self, state: DecoderOutput, output: LayerOutput, index: Any, part: int
    ) -> DecoderOutput:
        """Applies the output of layer `index`, which used the cache `state.caches[part]`."""
        own_experts = state.own_experts
        if own_experts is not None:
            own_experts = own_experts.at[index].set(output.own_experts)
        return DecoderOutput(
            states=self._constrain((state.states + output.update) * output.factor),
            caches=(*state.caches[:part], output.cache, *state.caches[part + 1 :]),
            own_experts=own_experts,
        )

    def _constrain(self, hidden: jax.Array) -> jax.Array:
        # The backward pass keeps the stream of every layer, so the tensor axis shards it too.
        return sharding.constrain(hidden, self.spec.mesh, ("batch", "tokens", None))


def constrain_params(spec: ModelSpec, params: Params) -> Params:
    """Constrains weights, or anything of their shape, to the weights' shardings."""
    return {
        name: sharding.constrain(array, spec.mesh, spec.weights[name].axes)
        for name, array in params.items()
    }


class _PackedContext(NamedTuple):
    """The `Context` of training, where every earlier token is in the same row.

    If later layers reuse keys and values, the cache holds the latest. Otherwise it is None.
    """

    spec: ModelSpec
    positions: jax.Array
    ends: jax.Array

    def attend(
        self, heads: tuple[jax.Array, ...], window: int, cache: Any, place: Any
    ) -> tuple[jax.Array, Any]:
        queries, *new = heads
        keys, values = new or cache
        attended = self.spec.kernels.attend_packed(
            self.spec.mesh, queries, keys, values, self.ends, self.positions, window
        )
        return attended, None if cache is None else (keys, values)

    def recur(
        self, filters: jax.Array, new: delta_rule.DeltaRuleInputs, *_: Any
    ) -> tuple[jax.Array, None]:
        sizes = self.spec.arch.recurrence
        assert sizes
        return dispatch.packed_delta_rule(self.spec.mesh, sizes, filters, new, self.positions), None


def _scan_layers(
    step: Callable, carry: Any, kinds: list[LayerKind], static_index: int = 0, index: Any = 0
) -> Any:
    """Calls `step(carry, static_index, index)` for each layer, with a scan wherever kinds repeat.

    Gemma 3, for example, is a scan over groups of six layers, with a scan over five inside it.

    `index` is the first layer's number, which is traced inside a scan. `static_index` is a Python
    int: the number of a layer of the same kind.
    """
    if not kinds:
        return carry
    period, repeats = _leading_pattern(kinds)
    if repeats == 1:
        carry = step(carry, static_index, index)
        return _scan_layers(step, carry, kinds[1:], static_index + 1, index + 1)

    def run_period(carry: Any, start: jax.Array) -> tuple[Any, None]:
        return _scan_layers(step, carry, kinds[:period], static_index, start), None

    done = period * repeats
    carry = jax.lax.scan(run_period, carry, index + jnp.arange(0, done, period))[0]
    return _scan_layers(step, carry, kinds[done:], static_index + done, index + done)


def _leading_pattern(kinds: list[LayerKind]) -> tuple[int, int]:
    """Returns the length and the count of the repeating pattern that covers most leading layers."""
    best_period, best_repeats = 1, 1
    for period in range(1, len(kinds) // 2 + 1):
        repeats = 1
        while kinds[repeats * period : (repeats + 1) * period] == kinds[:period]:
            repeats += 1
        if repeats > 1 and period * repeats > best_period * best_repeats:
            best_period, best_repeats = period, repeats
    return best_period, best_repeats


def _select(layers: Sequence[Params], index: jax.Array) -> dict[str, Any]:
    """Returns the weights of `layers[index]` for a traced `index`, and copies no large one."""
    selected: dict[str, Any] = {}
    for name in layers[0]:
        arrays = tuple(layer[name] for layer in layers)
        if is_joined(name):
            selected[name] = products.MatrixChoice(arrays, index)
        else:
            selected[name] = jnp.stack(arrays)[index]
    return selected


@jax.custom_vjp
def _accumulate_into(stack: Any, weight: Any, index: jax.Array) -> tuple[Any, Any]:
    """Returns `stack` and `weight` as they are, and adds `weight`'s gradient to `stack[index]`'s.

    Plain autodiff would build a new stack of gradients for every micro-batch, which is one more
    copy of the weights in memory. Here the stack passes through the scan as its carry, so its
    cotangent does too. `_start_gradient_from` sets that to the totals so far, and each layer adds
    to it in place.
    """
    return stack, weight


def _accumulate_backward(index: jax.Array, cotangents: tuple[Any, Any]) -> tuple:
    def add(total: jax.Array, gradient: jax.Array) -> jax.Array:
        # With the layers' axis kept, XLA fuses the three operations into one that works in place.
        layer_total = jax.lax.dynamic_slice_in_dim(total, index, 1)
        return jax.lax.dynamic_update_slice_in_dim(total, layer_total + gradient[None], index, 0)

    return jax.tree.map(add, *cotangents), None, None


_accumulate_into.defvjp(lambda stack, weight, index: ((stack, weight), index), _accumulate_backward)


@jax.custom_vjp
def _start_gradient_from(totals: Any, stacks: Any, hidden: jax.Array) -> jax.Array:
    """Returns `hidden`, and makes the gradient of `stacks` start from `totals` in place of zero."""
    return hidden


_start_gradient_from.defvjp(
    lambda totals, stacks, hidden: (hidden, totals), lambda totals, dhidden: (None, totals, dhidden)
)


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def lookup(mesh: Mesh, table: jax.Array, tokens: jax.Array) -> jax.Array:
    """Embeds [B, T] tokens by a [vocab, width] table, with a deterministic gradient on a GPU.

    The usual gradient is a scatter-add, and a GPU adds to a repeated token's row in no fixed order.
    Here each token's occurrences are summed first, so that no row is written twice.
    """
    return table[tokens]


def _lookup_backward(mesh: Mesh, saved: tuple[jax.Array, jax.Array], dy: jax.Array) -> tuple:
    table, tokens = saved
    table_spec = sharding.spec_of(mesh, table, ("vocab", "embed"))
    vocab_axes = sharding.mesh_axes(table_spec, 0)
    width_axes = sharding.mesh_axes(table_spec, 1)
    batch_axes = sharding.mesh_axes(sharding.spec_of(mesh, tokens, ("batch", None)), 0)
    # A device that has some of the table's columns needs those columns of its peers' tokens.
    replica_axes = tuple(name for name in batch_axes if name not in width_axes)

    def on_device(tokens: jax.Array, dy: jax.Array) -> jax.Array:
        rows = len(table) // jax.lax.axis_size(vocab_axes)
        first_row = rows * jax.lax.axis_index(vocab_axes) if vocab_axes else 0
        sums = _sum_by_index(tokens.ravel() - first_row, jax.lax.collapse(dy, 0, 2), rows)
        return jax.lax.psum(sums, replica_axes)

    batch = replica_axes or None
    in_specs = (PartitionSpec(batch), PartitionSpec(batch, None, table_spec[1]))
    return on_each_device(on_device, mesh, in_specs, table_spec)(tokens, dy), None


lookup.defvjp(lambda mesh, table, tokens: (table[tokens], (table, tokens)), _lookup_backward)


def _sum_by_index(indices: jax.Array, values: jax.Array, rows: int) -> jax.Array:
    """Sums [N, width] values by their [N] indices into [rows, width], in a fixed order.

    An index outside the rows adds nothing.
    """
    order = jnp.argsort(indices)
    indices = indices[order]
    positions = jnp.arange(len(indices))

    def add_earlier(level: jax.Array, sums: jax.Array) -> jax.Array:
        """Leaves at each position the sum of up to 2^(level + 1) values of its index."""
        earlier = positions - (1 << level)
        is_same = (earlier >= 0) & (indices[earlier] == indices)
        return sums + jnp.where(is_same[:, None], sums[earlier], 0)

    sums = jax.lax.fori_loop(0, (len(indices) - 1).bit_length(), add_earlier, values[order])
    # An index's last position has its whole sum. The others get distinct targets out of range.
    is_last = jnp.append(indices[1:] != indices[:-1], True)
    targets = jnp.where(is_last & (indices >= 0) & (indices < rows), indices, rows + positions)
    zeros = jnp.zeros((rows, values.shape[1]), values.dtype)
    return zeros.at[targets].set(sums, mode="drop", unique_indices=True)
