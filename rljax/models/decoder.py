"""The transformer. Training, prefill and decoding differ only in the attention they pass in."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import Mesh

from rljax import sharding
from rljax.models import attention, rope
from rljax.models.architecture import Architecture, weight_table
from rljax.models.attention import contract
from rljax.models.weights import Params

# (queries [B, T, H, D], keys and values [B, T, K, D], cache, layer) -> ([B, T, H, D], cache)
Attend = Callable[[jax.Array, jax.Array, jax.Array, Any, jax.Array], tuple[jax.Array, Any]]


@dataclass(frozen=True)
class ModelSpec:
    """All that a compiled program needs to know of a model, apart from its weights."""

    arch: Architecture
    mesh: Mesh
    dtype: str  # Of matrix products and the cache. The residual stream is always float32.
    vocab_limit: int  # Ids from here on have no probability: the tokenizer doesn't know them.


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


_project.defvjp(lambda x, kernel: (_project(x, kernel), (x, kernel)), _project_backward)


class Linear(nnx.Module):
    def __init__(self, params: Params, name: str, dtype: str) -> None:
        self.dtype = dtype
        self.kernel = nnx.Param(params[name])
        self.bias = nnx.Param(params[f"{name}_bias"]) if f"{name}_bias" in params else None

    def __call__(self, x: jax.Array) -> jax.Array:
        y = _project(x.astype(self.dtype), self.kernel[...].astype(self.dtype))
        return (y if self.bias is None else y + self.bias[...]).astype(self.dtype)


class RmsNorm(nnx.Module):
    def __init__(self, scale: jax.Array, eps: float) -> None:
        self.eps = eps
        self.scale = nnx.Param(scale)

    def __call__(self, x: jax.Array) -> jax.Array:
        wide = x.astype(jnp.float32)
        normed = wide * jax.lax.rsqrt(jnp.mean(wide * wide, -1, keepdims=True) + self.eps)
        return (normed * self.scale[...]).astype(x.dtype)


@partial(jax.checkpoint, prevent_cse=False)  # Cheaper to redo than to keep its wide temporaries.
def _gated(gate: jax.Array, up: jax.Array) -> jax.Array:
    return jax.nn.silu(gate) * up


class Block(nnx.Module):
    """One layer, or all of them with their weights stacked for a scan."""

    def __init__(self, spec: ModelSpec, params: Params) -> None:
        eps, qk_norm = spec.arch.norm_eps, spec.arch.qk_norm
        self.head_dim = spec.arch.head_dim
        self.attention_norm = RmsNorm(params["attention_norm"], eps)
        self.mlp_norm = RmsNorm(params["mlp_norm"], eps)
        self.query_norm = RmsNorm(params["query_norm"], eps) if qk_norm else None
        self.key_norm = RmsNorm(params["key_norm"], eps) if qk_norm else None
        self.query, self.key, self.value, self.output, self.gate, self.up, self.down = (
            Linear(params, name, spec.dtype)
            for name in ("query", "key", "value", "output", "gate", "up", "down")
        )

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
        normed = self.mlp_norm(x)
        return x + self.down(_gated(self.gate(normed), self.up(normed))), cache


class Decoder(nnx.Module):
    """Build it inside a jitted function, from weights passed in: that costs nothing per call."""

    def __init__(self, spec: ModelSpec, params: Params) -> None:
        self.spec = spec
        self.embedding = nnx.Param(params["embedding"])
        self.blocks = Block(spec, params)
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
        tables = self.spec.arch.rope.tables(positions)

        def apply(carry: tuple[jax.Array, Any], layer: tuple[Block, jax.Array]) -> tuple[Any, None]:
            (x, cache), (block, index) = carry, layer
            x = sharding.constrain(x, self.spec.mesh, ("batch", None, None))
            return block(x, tables, attend, cache, index), None

        x = self.embedding[...][tokens].astype(jnp.float32)
        (x, cache), _ = jax.lax.scan(
            jax.checkpoint(apply, prevent_cse=False) if remat else apply,
            (x, cache),
            (self.blocks, jnp.arange(self.spec.arch.layers)),
        )
        return self.final_norm(x), cache

    def packed(
        self,
        tokens: jax.Array,
        positions: jax.Array,
        group_ids: jax.Array,
        response_ids: jax.Array,
        *,
        remat: bool = False,
    ) -> jax.Array:
        """The final states of packed rows, as `attention.attend_packed` describes them."""

        def attend(q: jax.Array, k: jax.Array, v: jax.Array, *_: Any) -> tuple[jax.Array, None]:
            return attention.attend_packed(q, k, v, group_ids, response_ids), None

        return self(tokens, positions, attend, remat=remat)[0]

    def unpacked(self, tokens: jax.Array) -> jax.Array:
        """The final states of rows that each hold one sequence, padded at the end."""
        same = jnp.zeros_like(tokens)
        return self.packed(tokens, jnp.arange(tokens.shape[1])[None], same, same)

    def logits(self, states: jax.Array) -> jax.Array:
        """[..., width] → [..., vocab], in float32."""
        logits = contract("...d,vd->...v", states, self.head[...].astype(self.spec.dtype))
        # Needed or not, the mask stops XLA's CPU backend fusing the product with the softmax,
        # which takes three times as long.
        known = jnp.arange(self.spec.arch.vocab_size) < self.spec.vocab_limit
        return jnp.where(known, logits, attention.MASKED)


def constrain_params(spec: ModelSpec, params: Params) -> Params:
    """Pins weights, or anything of their shape, to the weights' shardings."""
    table = weight_table(spec.arch)
    return {name: sharding.constrain(x, spec.mesh, table[name].axes) for name, x in params.items()}
