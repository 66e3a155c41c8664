"""The transformer. Training, prefill and decoding differ only in the attention they pass in."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.ad_checkpoint import checkpoint_name
from jax.sharding import Mesh

from rljax import sharding
from rljax.config import LoraConfig
from rljax.hardware import Hardware, detect
from rljax.models import accumulation, attention, experts, kernels, lora, rope
from rljax.models.architecture import Architecture
from rljax.models.attention import contract
from rljax.models.layout import PROJECTIONS, UNSTACKED, Weight, weight_table
from rljax.models.weights import Params

# (queries [B, T, H, D], keys and values [B, T, K, D], cache, layer) -> ([B, T, H, D], cache)
Attend = Callable[[jax.Array, jax.Array, jax.Array, Any, jax.Array], tuple[jax.Array, Any]]

# What the backward pass keeps of a layer. The rest is cheaper to redo than to store and fetch.
_GATED = "gated"
_KEPT = jax.checkpoint_policies.save_from_both_policies(
    jax.checkpoint_policies.dots_with_no_batch_dims_saveable,
    jax.checkpoint_policies.save_only_these_names(attention.RESULTS, _GATED),
)


@dataclass(frozen=True)
class ModelSpec:
    """All that a compiled program needs to know of a model, apart from its weights."""

    arch: Architecture
    mesh: Mesh
    dtype: str  # Of matrix products and the cache. The residual stream is always float32.
    vocab_limit: int  # Ids from here on have no probability: the tokenizer doesn't know them.
    lora: LoraConfig = field(default_factory=LoraConfig)
    hardware: Hardware = field(default_factory=detect)

    @property
    def adapters(self) -> dict[str, Weight]:
        return lora.adapter_table(self.arch, self.lora.rank) if self.lora.rank else {}

    @property
    def unrolls_decode(self) -> bool:
        """It takes a second copy of the weights, which LoRA is meant to save."""
        return self.hardware.unrolled_decode and not self.lora.rank

    @property
    def trained(self) -> dict[str, Weight]:
        return self.adapters or weight_table(self.arch)


@jax.custom_vjp
def _project(x: jax.Array, kernel: jax.Array) -> jax.Array:
    return contract("bti,io->bto", x, kernel)


def _project_backward(inputs: tuple[jax.Array, jax.Array], dy: jax.Array) -> tuple[jax.Array, ...]:
    """The usual gradients. A CPU transposes a product's first operand, so that is the narrower."""
    x, kernel = inputs
    dy = dy.astype(x.dtype)
    if x.shape[-1] < dy.shape[-1]:
        dkernel = contract("it,to->io", x.reshape(-1, x.shape[-1]).T, dy.reshape(-1, dy.shape[-1]))
    else:
        dkernel = contract("bto,bti->io", dy, x)
    return contract("bto,io->bti", dy, kernel).astype(x.dtype), dkernel.astype(kernel.dtype)


_project.defvjp(lambda x, kernel: (_project.fun(x, kernel), (x, kernel)), _project_backward)


def _project_few(x: jax.Array, transposed: jax.Array) -> jax.Array:
    """For a few tokens, a CPU is twice as fast with the [out, in] weight as the first operand."""
    tokens = x.reshape(-1, x.shape[-1]).astype(transposed.dtype)
    return attention.contract_then_transpose("oi,ti->ot", transposed, tokens).reshape(
        *x.shape[:-1], -1
    )


class Linear(nnx.Module):
    """It applies an adapter if the weights include one. Without, it is the base model's."""

    def __init__(self, params: Params, name: str, spec: ModelSpec) -> None:
        self.dtype, self.lora_scale = spec.dtype, spec.lora.scale
        self.is_transposed = name not in params
        self.kernel = nnx.Param(params[f"{name}_transposed" if self.is_transposed else name])
        self.bias, self.lora_a, self.lora_b = (
            nnx.Param(params[f"{name}_{part}"]) if f"{name}_{part}" in params else None
            for part in ("bias", "lora_a", "lora_b")
        )

    def __call__(self, x: jax.Array) -> jax.Array:
        def project(x: jax.Array, kernel: nnx.Param) -> jax.Array:
            return _project(x.astype(self.dtype), kernel[...].astype(self.dtype))

        y = _project_few(x, self.kernel[...]) if self.is_transposed else project(x, self.kernel)
        if self.lora_a is not None and self.lora_b is not None:
            y += project(project(x, self.lora_a) * self.lora_scale, self.lora_b)
        return (y if self.bias is None else y + self.bias[...]).astype(self.dtype)


@jax.custom_vjp
def _scale(x: jax.Array, scale: jax.Array) -> jax.Array:
    return x * scale


def _scale_backward(inputs: tuple[jax.Array, jax.Array], dy: jax.Array) -> tuple[jax.Array, ...]:
    """The usual gradients. A CPU sums over leading axes several times as fast by a product."""
    x, scale = inputs
    return dy * scale, contract("...,...d->d", jnp.ones(x.shape[:-1]), x * dy)


_scale.defvjp(lambda x, scale: (x * scale, (x, scale)), _scale_backward)


class RmsNorm(nnx.Module):
    def __init__(self, scale: jax.Array, eps: float) -> None:
        self.eps = eps
        self.scale = nnx.Param(scale)

    def __call__(self, x: jax.Array) -> jax.Array:
        wide = x.astype(jnp.float32)
        normed = wide * jax.lax.rsqrt(jnp.mean(wide * wide, -1, keepdims=True) + self.eps)
        return _scale(normed, self.scale[...]).astype(x.dtype)


class Mlp(nnx.Module):
    def __init__(self, spec: ModelSpec, params: Params) -> None:
        self.gate, self.up, self.down = (Linear(params, n, spec) for n in ("gate", "up", "down"))

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.down(checkpoint_name(jax.nn.silu(self.gate(x)) * self.up(x), _GATED))


class SparseMlp(nnx.Module):
    def __init__(self, spec: ModelSpec, params: Params) -> None:
        self.spec = spec
        self.router, self.gate, self.up, self.down = (
            nnx.Param(params[name])
            for name in ("router", "expert_gate", "expert_up", "expert_down")
        )

    def __call__(self, x: jax.Array) -> jax.Array:
        spec, settings = self.spec, self.spec.arch.experts
        assert settings is not None
        router, *weights = (
            w[...].astype(spec.dtype) for w in (self.router, self.gate, self.up, self.down)
        )
        logits = contract("bti,ie->bte", x, router)
        shares, chosen = experts.route(logits, settings.active, settings.normalized)
        return experts.mix(spec.mesh, x, shares, chosen, tuple(weights))


class Block(nnx.Module):
    def __init__(self, spec: ModelSpec, params: Params) -> None:
        eps, qk_norm = spec.arch.norm_eps, spec.arch.qk_norm
        self.head_dim = spec.arch.head_dim
        self.attention_norm = RmsNorm(params["attention_norm"], eps)
        self.mlp_norm = RmsNorm(params["mlp_norm"], eps)
        self.query_norm = RmsNorm(params["query_norm"], eps) if qk_norm else None
        self.key_norm = RmsNorm(params["key_norm"], eps) if qk_norm else None
        self.query, self.key, self.value, self.output = (
            Linear(params, name, spec) for name in ("query", "key", "value", "output")
        )
        self.mlp = (SparseMlp if spec.arch.experts else Mlp)(spec, params)

    def __call__(
        self, x: jax.Array, tables: Any, attend: Attend, cache: Any, layer: jax.Array
    ) -> tuple[jax.Array, Any]:
        normed = self.attention_norm(x)
        queries, keys, values = (
            project(normed).reshape(*x.shape[:2], -1, self.head_dim)
            for project in (self.query, self.key, self.value)
        )
        if self.query_norm is not None and self.key_norm is not None:
            queries, keys = self.query_norm(queries), self.key_norm(keys)
        queries, keys = rope.rotate(queries, tables), rope.rotate(keys, tables)
        mixed, cache = attend(queries, keys, values, cache, layer)
        x = x + self.output(mixed.reshape(*x.shape[:2], -1))
        return x + self.mlp(self.mlp_norm(x)), cache


class Decoder(nnx.Module):
    """Build it inside a jitted function, from weights passed in: that costs nothing per call."""

    def __init__(
        self,
        spec: ModelSpec,
        params: Params,
        layers: Sequence[Params] = (),
        totals: Params | None = None,
    ) -> None:
        """With `layers`, from `unstack`, it runs them one by one in place of a scan.

        Each then has its own cache, of one layer.

        With `totals`, for some of the stacked weights, their gradient comes out added to those.
        """
        self.spec, self.layers, self.totals = spec, nnx.data(tuple(layers)), nnx.data(totals or {})
        self.stacked = nnx.data({name: x for name, x in params.items() if name not in UNSTACKED})
        self.embedding = nnx.Param(params["embedding"])
        self.final_norm = RmsNorm(params["final_norm"], spec.arch.norm_eps)
        self.head = self.embedding if spec.arch.tied_head else nnx.Param(params["head"])

    def __call__(
        self,
        tokens: jax.Array,
        positions: jax.Array,
        attend: Attend,
        cache: Any = None,
        *,
        remat: bool = False,
    ) -> tuple[jax.Array, Any]:
        """[B, T] tokens and positions → the [B, T, width] final states, and the new cache."""
        spec, tables = self.spec, self.spec.arch.rope.tables(positions)
        table = weight_table(spec.arch) | spec.adapters

        def constrain(x: jax.Array) -> jax.Array:
            # The backward pass keeps this for every layer, so the tensor axis shares it too.
            return sharding.constrain(x, spec.mesh, ("batch", "tokens", None))

        def apply(x: jax.Array, cache: Any, layer: Params, index: Any) -> tuple[jax.Array, Any]:
            if not self.layers and spec.mesh.shape["fsdp"] > 1:  # Or the whole stack is gathered.
                layer = {
                    n: sharding.constrain(w, spec.mesh, table[n].axes[1:]) for n, w in layer.items()
                }
            x, cache = Block(spec, layer)(x, tables, attend, cache, index)
            return constrain(x), cache

        def step(carry: tuple, inputs: tuple[Params, jax.Array]) -> tuple[tuple, None]:
            (x, cache, summed), (layer, index) = carry, inputs
            summed, own = accumulation.take(summed, {name: layer[name] for name in summed}, index)
            function = jax.checkpoint(apply, prevent_cse=False, policy=None if remat else _KEPT)
            return (*function(x, cache, layer | own, index), summed), None

        x = constrain(self.embedding[...][tokens].astype(jnp.float32))
        if self.layers:
            traced_once, caches = jax.jit(partial(apply, index=0)), list(cache)
            for index, layer in enumerate(self.layers):
                x, caches[index] = traced_once(x, caches[index], layer)
            cache = tuple(caches)
        else:
            summed = {name: self.stacked[name] for name in self.totals}
            inputs = self.stacked | jax.lax.stop_gradient(summed), jnp.arange(spec.arch.layers)
            (x, cache, summed), _ = jax.lax.scan(step, (x, cache, summed), inputs)
            x = accumulation.start_from(self.totals, summed, x)
        return self.final_norm(x), cache

    def packed(
        self,
        tokens: jax.Array,
        positions: jax.Array,
        group_ids: jax.Array,
        response_ids: jax.Array,
        *,
        remat: bool = False,
        kernel: str = "",
    ) -> jax.Array:
        """The final states of packed rows, as `attention.attend_packed` describes them.

        With a fused `kernel`, each group in a row must have one response.
        """

        def attend(q: jax.Array, k: jax.Array, v: jax.Array, *_: Any) -> tuple[jax.Array, None]:
            if kernel:
                return kernels.attend(kernel, self.spec.mesh, q, k, v, group_ids), None
            return attention.attend_packed(q, k, v, group_ids, response_ids), None

        return self(tokens, positions, attend, remat=remat)[0]

    def unpacked(self, tokens: jax.Array) -> jax.Array:
        """The final states of rows that each hold one sequence, padded at the end."""
        same = jnp.zeros_like(tokens)
        return self.packed(tokens, jnp.arange(tokens.shape[1])[None], same, same)

    def logits(self, states: jax.Array) -> jax.Array:
        """[..., width] → [..., vocab], in float32."""
        head = self.head[...].astype(self.spec.dtype)
        logits = (
            _project_few(states, head) if self.layers else contract("...d,vd->...v", states, head)
        )
        # Needed or not, the mask stops XLA's CPU backend fusing the product with the softmax,
        # which takes three times as long.
        known = jnp.arange(self.spec.arch.vocab_size) < self.spec.vocab_limit
        return jnp.where(known, logits, attention.MASKED)


@partial(jax.jit, static_argnums=0)
def unstack(spec: ModelSpec, params: Params, index: int) -> Params:
    """One layer's weights, with its matrices laid out for a few tokens at a time."""
    layer = {}
    for name, weight in weight_table(spec.arch).items():
        if name in PROJECTIONS:
            layer[f"{name}_transposed"] = sharding.constrain(
                params[name][index].T, spec.mesh, weight.axes[:0:-1]
            )
        elif weight.stacked:
            layer[name] = sharding.constrain(params[name][index], spec.mesh, weight.axes[1:])
    return layer


def constrain_params(spec: ModelSpec, params: Params) -> Params:
    """Pins weights, or anything of their shape, to the weights' shardings."""
    table = weight_table(spec.arch) | spec.adapters
    return {name: sharding.constrain(x, spec.mesh, table[name].axes) for name, x in params.items()}
