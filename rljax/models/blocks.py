"""One layer of the decoder, and the parts that a family chooses for it."""

import math
from functools import partial
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.ad_checkpoint import checkpoint_name
from jax.sharding import Mesh, PartitionSpec

from rljax import buckets
from rljax.devices import sharding
from rljax.models import rope
from rljax.models.families import Kind
from rljax.models.kernels import delta_rule, products
from rljax.models.kernels.dispatch import Kernels, on_each_device
from rljax.models.kernels.grouped_portable import owners
from rljax.models.kernels.products import COSTLY
from rljax.models.layout import DELTA_CHANNELS, DELTA_INPUTS, joined_name
from rljax.models.spec import ModelSpec
from rljax.models.weights import Params

# A sparse mixture of experts, whose cost follows the experts that tokens choose.
#
# The (token, expert) pairs are sorted by expert into blocks of rows, for a grouped product. No token
# is dropped, and every shape is fixed.

Weights = tuple[jax.Array, ...]  # Gate and up are [E, width, mlp], and down is [E, mlp, width].
MeshAxes = tuple[str, ...]
_SMALLEST_BLOCK, LARGEST_BLOCK = 16, 128


class Order(NamedTuple):
    """Pair p is token × k + choice. An index that is out of range stands for none."""

    blocks: jax.Array  # [E]: how many each expert fills.
    pairs: jax.Array  # [rows]: each row's pair.
    rows: jax.Array  # [pairs]: each pair's row.


def route_tokens(logits: jax.Array, active: int, normalize: bool) -> tuple[jax.Array, jax.Array]:
    """[..., E] logits → each token's [..., k] shares, and the experts that get them."""
    shares, chosen = jax.lax.top_k(jax.nn.softmax(logits), active)
    return shares / shares.sum(-1, keepdims=True) if normalize else shares, chosen


def mix_experts(
    mesh: Mesh,
    kernels: Kernels,
    x: jax.Array,
    shares: jax.Array,
    chosen: jax.Array,
    weights: Weights,
    *,
    moves_tokens: bool = False,
) -> jax.Array:
    """Σ share · expert(x), for [B, T, width] inputs.

    A device holds some of the experts. Across `mesh.fsdp` it fetches the others' weights, or with
    `moves_tokens` their tokens, which is less when there are few.
    """
    rows = sharding.spec_of(mesh, x, ("batch", None, None))
    held = PartitionSpec(sharding.spec_of(mesh, weights[0], ("experts", None, None))[0])
    holders, experts = sharding.mesh_axes(held, 0), len(weights[0])
    across = tuple(name for name in holders if name in sharding.mesh_axes(rows, 0))
    fetched, moved = ((), across) if moves_tokens else (across, ())
    working = tuple(name for name in holders if name not in fetched)

    def local(x: jax.Array, shares: jax.Array, chosen: jax.Array, weights: Weights) -> jax.Array:
        x, shares, chosen = jax.lax.all_gather((x, shares, chosen), moved, tiled=True)
        count = len(weights[0]) * jax.lax.axis_size(fetched)
        first = count * jax.lax.axis_index(working) if working else 0
        size = min(
            buckets.round_up_by_doubling(_SMALLEST_BLOCK, chosen.size // experts), LARGEST_BLOCK
        )
        order = sort_pairs(chosen.ravel() - first, count, size)

        def to_rows(by_pair: jax.Array) -> jax.Array:
            return _move(by_pair.reshape(chosen.size, -1), order.pairs, order.rows)

        def multiply(x: jax.Array, matrices: jax.Array) -> jax.Array:
            return _fetch_and_multiply(kernels, fetched, size, x, matrices, order.blocks)

        @jax.checkpoint  # The backward pass sorts the tokens again, in place of keeping that copy.
        def multiply_tokens(x: jax.Array, matrices: jax.Array) -> jax.Array:
            return multiply(to_rows(jnp.repeat(x, chosen.shape[-1], axis=1)), matrices)

        all_ready = partial(_all_ready, fetched)
        gate = checkpoint_name(multiply_tokens(x, weights[0]), COSTLY)
        gate, *second = all_ready((gate, x, weights[1]))
        up = checkpoint_name(multiply_tokens(*second), COSTLY)
        hidden = (jax.nn.silu(gate) * up * to_rows(shares)).astype(x.dtype)
        outputs = multiply(*all_ready((hidden, weights[2])))
        outputs = _move(outputs, order.rows, order.pairs).reshape(*chosen.shape, -1)
        mixed = jax.lax.psum_scatter(outputs.sum(2, jnp.float32), moved, tiled=True)
        return jax.lax.psum(mixed, tuple(name for name in working if name not in moved))

    return on_each_device(local, mesh, (rows, rows, rows, held), rows)(x, shares, chosen, weights)


def _all_ready(fetched: MeshAxes, arrays: tuple) -> tuple:
    """Delays each array until all are ready, so that one fetched matrix is held at a time."""
    return jax.lax.optimization_barrier(arrays) if jax.lax.axis_size(fetched) > 1 else arrays


def _product(kernels: Kernels, fetched: MeshAxes, size: int, *inputs: jax.Array) -> jax.Array:
    """A grouped product whose matrices are first gathered across the `fetched` axes."""
    x, matrices, blocks = inputs
    matrices = jax.lax.all_gather(matrices, fetched, tiled=True)
    return kernels.multiply_grouped(x, matrices, blocks, size)


def _product_backward(
    kernels: Kernels, fetched: MeshAxes, size: int, inputs: tuple, dy: jax.Array
) -> tuple:
    """Sends the matrices' gradient off before it fetches the matrices again."""
    x, matrices, blocks = inputs
    product = partial(_product, kernels, fetched, size)
    (dmatrices,) = jax.vjp(lambda matrices: product(x, matrices, blocks), matrices)[1](dy)
    dmatrices, matrices = _all_ready(fetched, (dmatrices, matrices))
    (dx,) = jax.vjp(lambda x: product(x, matrices, blocks), x)[1](dy)
    return dx, dmatrices, None


_fetch_and_multiply = jax.custom_vjp(_product, nondiff_argnums=(0, 1, 2))
_fetch_and_multiply.defvjp(lambda *inputs: (_product(*inputs), inputs[3:]), _product_backward)


def sort_pairs(chosen: jax.Array, count: int, size: int) -> Order:
    """Pairs whose expert is outside [0, count) belong to another device, and get no row."""
    chosen = jnp.where((chosen < 0) | (chosen >= count), count, chosen)
    sizes = jnp.sum(chosen == jnp.arange(count)[:, None], axis=1)
    blocks, most = -(-sizes // size), len(chosen) // size + min(count, len(chosen))
    groups = owners(blocks, most)
    ranks = (jnp.arange(most) - (jnp.cumsum(blocks) - blocks)[groups])[:, None] * size
    ranks += jnp.arange(size)
    pairs = jnp.argsort(chosen)[(jnp.cumsum(sizes) - sizes)[groups, None] + ranks]
    pairs = jnp.where(ranks < sizes[groups, None], pairs, len(chosen)).ravel()
    rows = jnp.full(len(chosen), len(pairs)).at[pairs].set(jnp.arange(len(pairs)), mode="drop")
    return Order(blocks, pairs, rows)


@jax.custom_vjp
def _move(x: jax.Array, sources: jax.Array, targets: jax.Array) -> jax.Array:
    """Reorders rows. Its gradient is a gather too, since a GPU's scatter adds in no fixed order."""
    return x.at[sources].get(mode="fill", fill_value=0)


_move.defvjp(
    lambda x, sources, targets: (_move(x, sources, targets), (targets, sources)),
    lambda indices, dy: (_move(dy, *indices), None, None),
)


# One layer of the decoder, and the parts that a family chooses for it.

_ACTIVATIONS: dict[str, Any] = {"silu": jax.nn.silu, "gelu": partial(jax.nn.gelu, approximate=True)}


class Context(Protocol):
    """How tokens reach the earlier ones: all that training, prefill and decoding differ in.

    Each method also returns the new cache, in which the layer's own part is at `place`.
    """

    def attend(
        self, heads: tuple[jax.Array, ...], window: int, cache: Any, place: Any
    ) -> tuple[jax.Array, Any]:
        """Queries [B, T, H, D], and keys and values [B, T, K, D] → [B, T, H, D]."""

    def recur(
        self, filters: jax.Array, new: delta_rule.Tokens, cache: Any, place: Any
    ) -> tuple[jax.Array, Any]: ...


class Linear(nnx.Module):
    """Projections of one input. Each has a bias or an adapter if the weights include one."""

    def __init__(self, spec: ModelSpec, params: Params, *names: str) -> None:
        self.spec, self.names, self.params = spec, names, nnx.data(params)

    def __call__(self, x: jax.Array) -> list[jax.Array]:
        spec, params = self.spec, self.params

        # A result is rounded once: by its product, unless a bias or an adapter is added first.
        has_addend = any(f"{n}_{end}" in params for n in self.names for end in ("bias", "lora_a"))
        dtype = "float32" if has_addend else spec.dtype

        def project(x: jax.Array, name: str) -> jax.Array:
            return products.project(x.astype(spec.dtype), params[name].astype(spec.dtype), dtype)

        def pin(x: jax.Array, axis: str | None) -> jax.Array:
            # Left to itself, XLA would gather tokens or weights that are meant to stay apart.
            is_split = axis not in (None, "embed")
            return sharding.constrain(x, spec.mesh, ("batch", None, "heads" if is_split else None))

        def finish(y: jax.Array, name: str) -> jax.Array:
            y = pin(y, spec.weights[name].axes[-1])
            if f"{name}_lora_a" in params:
                y += project(project(adapted, f"{name}_lora_a") * spec.lora.scale, f"{name}_lora_b")
            if f"{name}_bias" in params:
                y += params[f"{name}_bias"]
            return y.astype(spec.dtype)

        x = pin(x.astype(spec.dtype), spec.weights[self.names[0]].axes[-2])
        is_joined = joined_name(self.names) in params
        # XLA would join an adapter to that matrix too, by copying both.
        adapted = jax.lax.optimization_barrier(x) if is_joined and spec.lora.rank else x
        outputs = self._joined(x, dtype) if is_joined else [project(x, name) for name in self.names]
        return list(map(finish, outputs, self.names))

    def _joined(self, x: jax.Array, dtype: str) -> list[jax.Array]:
        """One product for them all, on weights that are laid out for a rollout."""
        spec, matrix = self.spec, self.params[joined_name(self.names)]
        y = products.project_few(x, matrix, dtype, on_cpu=spec.hardware.is_cpu)
        if len(self.names) == 1:
            return [y]
        widths = [spec.weights[name].shape[-1] for name in self.names]
        shards = math.gcd(spec.mesh.shape["tensor"], *widths)
        edges = np.cumsum(widths[:-1]) // shards
        parts = jnp.split(y.reshape(*x.shape[:2], shards, -1), edges, axis=-1)
        return [part.reshape(*x.shape[:2], -1) for part in parts]


class RmsNorm(nnx.Module):
    """The identity, if the weights have none of that name."""

    def __init__(self, spec: ModelSpec, params: Params, name: str) -> None:
        self.arch, self.weight = spec.arch, nnx.data(params.get(name))

    def __call__(self, x: jax.Array) -> jax.Array:
        if self.weight is None:
            return x
        return products.rms_norm(x, self.weight + self.arch.norm_offset, self.arch.norm_eps)


class Mlp(nnx.Module):
    def __init__(self, spec: ModelSpec, params: Params) -> None:
        self.widen, self.narrow = Linear(spec, params, "gate", "up"), Linear(spec, params, "down")
        self.activation = spec.arch.activation

    def __call__(self, x: jax.Array) -> jax.Array:
        gate, up = self.widen(x)
        return self.narrow(_ACTIVATIONS[self.activation](gate) * up)[0]


class SparseMlp(nnx.Module):
    def __init__(self, spec: ModelSpec, params: Params, generates: bool) -> None:
        self.spec, self.generates = spec, generates
        self.router, self.gate, self.up, self.down = (
            nnx.Param(params[name])
            for name in ("router", "expert_gate", "expert_up", "expert_down")
        )

    def __call__(self, x: jax.Array) -> jax.Array:
        spec, settings = self.spec, self.spec.arch.experts
        assert settings is not None
        x, router, *weights = (
            w[...].astype(spec.dtype) for w in (x, self.router, self.gate, self.up, self.down)
        )
        logits = products.contract("bti,ie->bte", x, router)
        routed = route_tokens(logits, settings.active, settings.normalized)
        return mix_experts(
            spec.mesh, spec.kernels, x, *routed, tuple(weights), moves_tokens=self.generates
        )


class Attention(nnx.Module):
    def __init__(self, spec: ModelSpec, params: Params, kind: Kind, rotation: Any) -> None:
        self.arch, self.window, self.rotation = spec.arch, kind.window, nnx.data(rotation)
        self.heads = Linear(spec, params, "query", "key", "value")
        self.query_norm = RmsNorm(spec, params, "query_norm")
        self.key_norm = RmsNorm(spec, params, "key_norm")
        self.output = Linear(spec, params, "output")

    def __call__(self, x: jax.Array, context: Context, *cached: Any) -> tuple[jax.Array, Any]:
        arch, heads = self.arch, (self.arch.heads, self.arch.kv_heads, self.arch.kv_heads)
        queries, keys, values = (
            y.reshape(*x.shape[:2], count, -1)
            for y, count in zip(self.heads(x), heads, strict=True)
        )
        queries, gates = jnp.split(queries, [arch.head_dim], axis=-1)
        queries, keys = self.query_norm(queries) * arch.query_scale, self.key_norm(keys)
        if self.rotation:
            queries, keys = rope.rotate(queries, self.rotation), rope.rotate(keys, self.rotation)
        mixed, cache = context.attend((queries, keys, values), self.window, *cached)
        mixed = mixed * jax.nn.sigmoid(gates) if arch.gated_attention else mixed
        return self.output(mixed.reshape(*x.shape[:2], -1))[0], cache


class DeltaNet(nnx.Module):
    def __init__(self, spec: ModelSpec, params: Params) -> None:
        self.arch, self.params = spec.arch, nnx.data(params)
        self.inputs = Linear(spec, params, *DELTA_INPUTS)
        self.output = Linear(spec, params, "delta_output")

    def __call__(self, x: jax.Array, context: Context, *cached: Any) -> tuple[jax.Array, Any]:
        params, sizes = self.params, self.arch.recurrence
        assert sizes

        def by_head(*parts: jax.Array) -> jax.Array:
            return jnp.concatenate(
                [y.reshape(*y.shape[:-1], sizes.key_heads, -1) for y in parts], -1
            )

        *channels, gates, step, strength = self.inputs(x)
        log_decay = -jnp.exp(params["delta_log_rate"]) * jax.nn.softplus(step.astype(jnp.float32))
        strength = jax.nn.sigmoid(strength.astype(jnp.float32))
        new = delta_rule.Tokens(by_head(*channels), by_head(log_decay), by_head(strength))
        filters = by_head(*(params[f"{name}_filter"][:, 0] for name in DELTA_CHANNELS))
        mixed, cache = context.recur(filters, new, *cached)
        normed = products.rms_norm(mixed, params["delta_norm"], self.arch.norm_eps)
        return self.output(normed.reshape(gates.shape) * jax.nn.silu(gates))[0], cache


class Block(nnx.Module):
    def __init__(
        self, spec: ModelSpec, params: Params, kind: Kind, rotation: Any, generates: bool
    ) -> None:
        self.attention_norm, self.attended_norm, self.mlp_norm, self.mlp_result_norm = (
            RmsNorm(spec, params, f"{name}_norm")
            for name in ("attention", "attended", "mlp", "mlp_result")
        )
        self.mixer = (
            DeltaNet(spec, params) if kind.recurrent else Attention(spec, params, kind, rotation)
        )
        self.mlp = SparseMlp(spec, params, generates) if spec.arch.experts else Mlp(spec, params)

    def __call__(self, x: jax.Array, context: Context, *cached: Any) -> tuple[jax.Array, Any]:
        """What the layer adds to the residual stream, in float32, and the new cache."""
        attended, cache = self.mixer(self.attention_norm(x), context, *cached)
        attended = self.attended_norm(attended.astype(jnp.float32))
        return attended + self.mlp_result_norm(self.mlp(self.mlp_norm(x + attended))), cache
