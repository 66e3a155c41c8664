"""One layer of the decoder (`Block`), and the modules that it is made of.

A block mixes tokens by attention or by Gated DeltaNet, and then applies a dense MLP or a mixture of
experts (MoE), whose routing and products are in experts.py.

Shapes: B rows, T tokens, H query heads, K key-value heads, D the head size, and k experts for each
token.
"""

import math
from functools import partial
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from rljax.devices import sharding
from rljax.models import experts, rope
from rljax.models.architecture import LayerKind
from rljax.models.kernels import delta_rule, products
from rljax.models.kernels.dispatch import QuantizedMatrix
from rljax.models.layout import DELTA_CHANNELS, DELTA_INPUTS, joined_name
from rljax.models.spec import ModelSpec
from rljax.models.weights import Params

_ACTIVATIONS: dict[str, Any] = {"silu": jax.nn.silu, "gelu": partial(jax.nn.gelu, approximate=True)}


class Context(Protocol):
    """Gives tokens access to earlier ones. Training, prefill and decoding differ only in this.

    Each method takes the cache and the layer's index in it (`place`), and also returns the updated
    cache. Training has no cache, unless some layers reuse keys and values.
    """

    def attend(
        self, heads: tuple[jax.Array, ...], window: int, cache: Any, place: Any
    ) -> tuple[jax.Array, Any]:
        """Runs attention: queries [B, T, H, D], keys and values [B, T, K, D] → [B, T, H, D].

        A layer that reuses an earlier layer's keys and values gives only the queries.
        """

    def recur(
        self, filters: jax.Array, new: delta_rule.DeltaRuleInputs, cache: Any, place: Any
    ) -> tuple[jax.Array, Any]:
        """Runs Gated DeltaNet's convolution and recurrence over the `new` tokens."""


class LayerInputs(NamedTuple):
    """What a layer reads beside the residual stream. Each is None if the layer doesn't use it."""

    rotation: Any  # RoPE's cosines and sines.
    embedding: Any  # [B, T, per_layer_width]: the layer's own embedding of the tokens.
    recorded_experts: Any  # [B, T, k], as `experts.replay_routes` takes them.


class LayerOutput(NamedTuple):
    """A layer's results. The residual stream becomes (stream + update) × factor."""

    update: jax.Array  # In float32.
    factor: jax.Array | float
    cache: Any
    own_experts: Any  # [B, T, k]: those that the router preferred, or None if there is no router.


class Block(nnx.Module):
    """One decoder layer: attention or Gated DeltaNet, and then an MLP, each with its norms.

    `generates` is true in a rollout.
    """

    def __init__(self, spec: ModelSpec, params: Params, kind: LayerKind, generates: bool) -> None:
        spec = spec.of_kind(kind)
        self.attention_norm = RmsNorm(spec, params, "attention_norm")
        self.attended_norm = RmsNorm(spec, params, "attended_norm")
        self.mlp_norm = RmsNorm(spec, params, "mlp_norm")
        self.mlp_result_norm = RmsNorm(spec, params, "mlp_result_norm")
        self.mixer = DeltaNet(spec, params) if kind.recurrent else Attention(spec, params, kind)
        self.mlp = SparseMlp(spec, params, generates) if spec.arch.experts else Mlp(spec, params)
        self.own_embedding = PerLayerEmbedding(spec, params)
        self.scalar = nnx.data(params.get("layer_scalar"))

    def __call__(
        self, hidden: jax.Array, inputs: LayerInputs, context: Context, *cached: Any
    ) -> LayerOutput:
        """`cached` is the cache and the layer's index in it, which are passed on to `context`."""
        normed = self.attention_norm(hidden)
        attended, cache = self.mixer(normed, inputs.rotation, context, *cached)
        attended = self.attended_norm(attended.astype(jnp.float32))
        own_experts = None
        if isinstance(self.mlp, SparseMlp):
            mlp_result, own_experts = self.mlp(hidden + attended, inputs.recorded_experts)
        else:
            mlp_result = self.mlp(self.mlp_norm(hidden + attended))
        update = attended + self.mlp_result_norm(mlp_result)
        if inputs.embedding is not None:
            update += self.own_embedding(hidden + update, inputs.embedding)
        factor = 1.0 if self.scalar is None else jax.lax.stop_gradient(self.scalar)
        return LayerOutput(update=update, factor=factor, cache=cache, own_experts=own_experts)


class Attention(nnx.Module):
    """Grouped-query attention, with the norms, window and output gate that a family may have."""

    def __init__(self, spec: ModelSpec, params: Params, kind: LayerKind) -> None:
        self.arch = spec.arch
        self.dtype = spec.dtype
        self.window = kind.window
        names = ["query", "key"] if kind.values_from_keys else ["query", "key", "value"]
        self.qkv = Linear(spec, params, *(["query"] if kind.reuses_kv else names))
        self.query_norm = RmsNorm(spec, params, "query_norm")
        self.key_norm = RmsNorm(spec, params, "key_norm")
        self.output = Linear(spec, params, "output")

    def __call__(
        self, hidden: jax.Array, rotation: Any, context: Context, *cached: Any
    ) -> tuple[jax.Array, Any]:
        arch = self.arch
        rows, length = hidden.shape[:2]

        def rotated(heads: jax.Array) -> jax.Array:
            return rope.rotate(heads, rotation) if rotation else heads

        queries, *others = self.qkv(hidden)
        queries = queries.reshape(rows, length, arch.heads, -1)
        queries, gates = jnp.split(queries, [arch.head_dim], axis=-1)  # Without a gate, it's empty.
        # Every version of attention divides by √head_dim, so a model without that undoes it.
        scale = arch.query_scale * (1 if arch.scales_scores else math.sqrt(arch.head_dim))
        heads = [rotated(self.query_norm(queries) * scale)]
        if others:
            keys = others[0].reshape(rows, length, arch.kv_heads, -1)
            values = others[-1].reshape(keys.shape)
            if arch.value_norm:
                values = products.rms_norm(values, jnp.ones(arch.head_dim), arch.norm_eps)
            heads += [rotated(self.key_norm(keys)), values]
        narrow_heads = tuple(array.astype(self.dtype) for array in heads)
        attended, cache = context.attend(narrow_heads, self.window, *cached)
        if arch.gated_attention:
            attended = attended * jax.nn.sigmoid(gates)
        return self.output(attended.reshape(rows, length, -1))[0], cache


class DeltaNet(nnx.Module):
    """Gated DeltaNet (arXiv 2412.06464), the recurrent layer that takes the place of attention."""

    def __init__(self, spec: ModelSpec, params: Params) -> None:
        self.arch = spec.arch
        self.dtype = spec.dtype
        self.params = nnx.data(params)
        self.inputs = Linear(spec, params, *DELTA_INPUTS)
        self.output = Linear(spec, params, "delta_output")

    def __call__(
        self, hidden: jax.Array, rotation: Any, context: Context, *cached: Any
    ) -> tuple[jax.Array, Any]:
        params = self.params
        sizes = self.arch.recurrence
        assert sizes

        def by_head(*parts: jax.Array) -> jax.Array:
            """Splits each part's last axis among the key heads, and joins the parts per head."""
            split = [part.reshape(*part.shape[:-1], sizes.key_heads, -1) for part in parts]
            return jnp.concatenate(split, -1)

        *channels, gates, step, strength = self.inputs(hidden)
        log_decay = -jnp.exp(params["delta_log_rate"]) * jax.nn.softplus(step.astype(jnp.float32))
        strength = jax.nn.sigmoid(strength.astype(jnp.float32))
        tokens = delta_rule.DeltaRuleInputs(
            by_head(*channels).astype(self.dtype), by_head(log_decay), by_head(strength)
        )
        filters = by_head(*(params[f"{name}_filter"][:, 0] for name in DELTA_CHANNELS))
        mixed, cache = context.recur(filters, tokens, *cached)
        normed = products.rms_norm(mixed, params["delta_norm"], self.arch.norm_eps)
        return self.output(normed.reshape(gates.shape) * jax.nn.silu(gates))[0], cache


class Mlp(nnx.Module):
    """The gated MLP: down(activation(gate(h)) · up(h))."""

    def __init__(self, spec: ModelSpec, params: Params) -> None:
        self.gate_up = Linear(spec, params, "gate", "up")
        self.down = Linear(spec, params, "down")
        self.activation = spec.arch.activation

    def __call__(self, hidden: jax.Array) -> jax.Array:
        gate, up = self.gate_up(hidden)
        return self.down(_ACTIVATIONS[self.activation](gate) * up)[0]


class PerLayerEmbedding(nnx.Module):
    """Gemma 4's last part of a layer, in which the stream gates the layer's own embedding."""

    def __init__(self, spec: ModelSpec, params: Params) -> None:
        self.gate = Linear(spec, params, "per_layer_gate")
        self.output = Linear(spec, params, "per_layer_output")
        self.result_norm = RmsNorm(spec, params, "per_layer_result_norm")
        self.activation = spec.arch.activation

    def __call__(self, hidden: jax.Array, embedding: jax.Array) -> jax.Array:
        gated = _ACTIVATIONS[self.activation](self.gate(hidden)[0]) * embedding
        return self.result_norm(self.output(gated)[0])


class RmsNorm(nnx.Module):
    """RMSNorm with the weight `params[name]`, or the identity if the model has no such weight."""

    def __init__(self, spec: ModelSpec, params: Params, name: str) -> None:
        self.arch = spec.arch
        self.weight = nnx.data(params.get(name))

    def __call__(self, hidden: jax.Array) -> jax.Array:
        if self.weight is None:
            return hidden
        return products.rms_norm(hidden, self.weight + self.arch.norm_offset, self.arch.norm_eps)


class Linear(nnx.Module):
    """One or more projections of the same input, each with its bias and LoRA adapter, if any."""

    def __init__(self, spec: ModelSpec, params: Params, *names: str) -> None:
        self.spec = spec
        self.names = names
        self.params = nnx.data(params)

    def __call__(self, inputs: jax.Array) -> list[jax.Array]:
        """Projects [B, T, in] inputs, and returns a [B, T, out] array for each name."""
        spec = self.spec
        params = self.params

        # A result is rounded once: by its product, unless a bias or an adapter is added first.
        has_addend = any(
            f"{name}_bias" in params or f"{name}_lora_a" in params for name in self.names
        )
        dtype = "float32" if has_addend else spec.activation_dtype

        def project(array: jax.Array, name: str) -> jax.Array:
            array = array.astype(spec.activation_dtype)
            if isinstance(params[name], QuantizedMatrix):
                return self._project_quantized(array, name).astype(dtype)
            return products.project(array, params[name].astype(spec.dtype), dtype)

        def constrain(array: jax.Array, weight_axis: str | None) -> jax.Array:
            # Left to itself, XLA would gather tokens or weights that are meant to stay apart.
            last_axis = None if weight_axis in (None, "embed") else "heads"
            return sharding.constrain(array, spec.mesh, ("batch", None, last_axis))

        inputs = inputs.astype(spec.activation_dtype)
        inputs = constrain(inputs, spec.weights[self.names[0]].axes[-2])
        adapter_inputs = inputs
        if joined_name(self.names) in params:
            if spec.lora.rank:
                # XLA would join an adapter to the joined matrix too, by copying both.
                adapter_inputs = jax.lax.optimization_barrier(inputs)
            projected = self._project_joined(inputs, dtype)
        else:
            projected = [project(inputs, name) for name in self.names]

        outputs = []
        for name, output in zip(self.names, projected, strict=True):
            output = constrain(output, spec.weights[name].axes[-1])
            if f"{name}_lora_a" in params:
                low_rank = project(adapter_inputs, f"{name}_lora_a") * spec.lora.scale
                output += project(low_rank, f"{name}_lora_b")
            if f"{name}_bias" in params:
                output += params[f"{name}_bias"]
            outputs.append(output.astype(spec.activation_dtype))
        return outputs

    def _project_quantized(self, inputs: jax.Array, name: str) -> jax.Array:
        spec = self.spec
        inputs, factor = products.narrowed(inputs, spec.dtype)
        matrix: Any = self.params[name]
        output = spec.kernels.project_quantized(spec.mesh, inputs, matrix, spec.weights[name])
        return output * factor

    def _project_joined(self, inputs: jax.Array, dtype: str) -> list[jax.Array]:
        """Computes all the projections in one product, with the joined matrix of a rollout."""
        spec = self.spec
        matrix = self.params[joined_name(self.names)]
        inputs, factor = products.narrowed(inputs, spec.dtype)
        joined = products.project_few_tokens(inputs, matrix, dtype, on_cpu=spec.hardware.is_cpu)
        joined *= factor
        if len(self.names) == 1:
            return [joined]
        # Each shard of the matrix holds its slice of every projection, one after another.
        widths = [spec.weights[name].shape[-1] for name in self.names]
        shards = math.gcd(spec.mesh.shape["tensor"], *widths)
        edges = np.cumsum(widths[:-1]) // shards
        parts = jnp.split(joined.reshape(*inputs.shape[:2], shards, -1), edges, axis=-1)
        return [part.reshape(*inputs.shape[:2], -1) for part in parts]


class SparseMlp(nnx.Module):
    """A mixture of experts, in which a token runs the experts that the router chose for it.

    If the model has a shared expert, every token runs that too.
    """

    def __init__(self, spec: ModelSpec, params: Params, generates: bool) -> None:
        self.spec = spec
        self.generates = generates
        self.params = nnx.data(params)
        self.shared = Mlp(spec, params)

    def __call__(self, hidden: jax.Array, recorded: Any) -> tuple[jax.Array, jax.Array]:
        """Takes the stream before its norm. Returns the result, and the router's own choices."""
        spec = self.spec
        params = self.params
        normed = self._norm("mlp_norm", hidden)
        router_inputs = normed
        expert_inputs = normed
        if "router_norm" in params:
            router_inputs = self._norm("router_norm", hidden) * spec.arch.width**-0.5
            expert_inputs = self._norm("expert_norm", hidden)

        probs, chosen, router_choices = self._route(router_inputs, recorded)
        weights = (params[f"expert_{name}"].astype(spec.dtype) for name in ("gate", "up", "down"))
        result = experts.mix_experts(
            spec.mesh,
            spec.kernels,
            expert_inputs.astype(spec.dtype),
            probs,
            chosen,
            tuple(weights),
            moves_tokens=self.generates,
            activation=_ACTIVATIONS[spec.arch.activation],
        )
        result = self._norm("expert_result_norm", result)
        if spec.arch.dense_width:
            shared = self._norm("shared_result_norm", self.shared(normed))
            if "shared_gate" in params:
                shared *= jax.nn.sigmoid(self._logits(normed, "shared_gate"))
            result += shared
        return result, router_choices

    def _route(self, inputs: jax.Array, recorded: Any) -> tuple[jax.Array, jax.Array, jax.Array]:
        """Returns the weights of the experts to run, their ids, and the router's own choices."""
        sizes = self.spec.arch.experts
        assert sizes
        logits = self._logits(inputs, "router")
        probs, router_choices = experts.route_tokens(logits, sizes.active, sizes.normalized)
        chosen = router_choices
        if recorded is not None:
            probs, chosen = experts.replay_routes(
                logits, router_choices, recorded, sizes.normalized
            )
        if "expert_factor" in self.params:
            # A product, since the gradient of indexing would be added in no fixed order on a GPU.
            is_chosen = jax.nn.one_hot(chosen, sizes.total)
            probs *= products.contract("btke,e->btk", is_chosen, self.params["expert_factor"])
        return probs, chosen, router_choices

    def _logits(self, inputs: jax.Array, name: str) -> jax.Array:
        return products.contract("bti,ie->bte", inputs, self.params[name].astype(self.spec.dtype))

    def _norm(self, name: str, hidden: jax.Array) -> jax.Array:
        return RmsNorm(self.spec, self.params, name)(hidden)
