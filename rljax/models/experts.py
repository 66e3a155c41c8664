"""A sparse mixture of experts, whose cost follows the experts that tokens choose.

The (token, expert) pairs are sorted by expert and cut into blocks, and a loop visits only those
that exist. No token is dropped. `jax.lax.ragged_dot` isn't used because it is dense on a CPU.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from rljax import buckets, sharding
from rljax.models.attention import contract

Weights = tuple[jax.Array, ...]  # Gate and up are [E, width, mlp], and down is [E, mlp, width].
_LARGEST_BLOCK = 512


class Blocks(NamedTuple):
    experts: jax.Array  # [blocks]
    pairs: jax.Array  # [blocks, size]: token × k + choice, and out of range for padding.
    used: jax.Array


def route(logits: jax.Array, active: int, normalize: bool) -> tuple[jax.Array, jax.Array]:
    """[..., E] logits → each token's [..., k] shares, and the experts that get them."""
    shares, chosen = jax.lax.top_k(jax.nn.softmax(logits), active)
    return shares / shares.sum(-1, keepdims=True) if normalize else shares, chosen


def mix(
    mesh: Mesh, x: jax.Array, shares: jax.Array, chosen: jax.Array, weights: Weights
) -> jax.Array:
    """Σ share · expert(x), for [B, T, width] inputs. Each device runs the experts that it holds."""
    rows = sharding.named(mesh, x.shape, ("batch", None, None)).spec
    held = sharding.named(mesh, weights[0].shape, ("experts", None, None)).spec
    per_expert = chosen.size // sharding.shard_count(mesh, "batch") // len(weights[0])
    size = min(buckets.doubled_to(8, per_expert // 2), _LARGEST_BLOCK)

    def local(x: jax.Array, shares: jax.Array, chosen: jax.Array, weights: Weights) -> jax.Array:
        count = len(weights[0])
        first = count * jax.lax.axis_index(held[0]) if held[0] else 0
        blocks = into_blocks(chosen.ravel() - first, count, size)
        mixed = _visit(x.reshape(-1, x.shape[-1]), shares.ravel(), weights, blocks).reshape(x.shape)
        return jax.lax.psum(mixed, held[0]) if held[0] else mixed

    specs: dict = {"in_specs": (rows, rows, rows, held), "out_specs": rows}
    return jax.shard_map(local, mesh=mesh, check_vma=False, **specs)(x, shares, chosen, weights)


def into_blocks(chosen: jax.Array, count: int, size: int) -> Blocks:
    """Pairs whose expert is outside [0, count) belong to another device, and get no block."""
    chosen = jnp.where(chosen < 0, count, chosen)
    sizes = jnp.sum(chosen == jnp.arange(count)[:, None], axis=1)
    spans = -(-sizes // size)
    index = jnp.arange(len(chosen) // size + min(count, len(chosen)))
    experts = jnp.minimum(jnp.sum(jnp.cumsum(spans) <= index[:, None], axis=1), count - 1)
    ranks = (index - (jnp.cumsum(spans) - spans)[experts])[:, None] * size + jnp.arange(size)
    pairs = jnp.argsort(chosen)[(jnp.cumsum(sizes) - sizes)[experts, None] + ranks]
    return Blocks(experts, jnp.where(ranks < sizes[experts, None], pairs, len(chosen)), spans.sum())


def _expert(x: jax.Array, shares: jax.Array, weights: Weights) -> jax.Array:
    gate, up, down = weights
    hidden = jax.nn.silu(contract("ti,io->to", x, gate)) * contract("ti,io->to", x, up)
    return contract("ti,io->to", hidden, down) * shares[:, None]


def _block(
    x: jax.Array, shares: jax.Array, weights: Weights, blocks: Blocks, index: jax.Array
) -> tuple[jax.Array, tuple]:
    """A block's tokens, and the arguments of `_expert`."""
    pairs, expert = blocks.pairs[index], blocks.experts[index]
    tokens = pairs // (len(shares) // len(x))
    return tokens, (
        x[tokens],
        shares.at[pairs].get(mode="fill", fill_value=0),
        tuple(w[expert] for w in weights),
    )


@jax.custom_vjp
def _visit(x: jax.Array, shares: jax.Array, weights: Weights, blocks: Blocks) -> jax.Array:
    def add(index: jax.Array, total: jax.Array) -> jax.Array:
        tokens, arguments = _block(x, shares, weights, blocks, index)
        return total.at[tokens].add(_expert(*arguments), mode="drop")

    return jax.lax.fori_loop(0, blocks.used, add, jnp.zeros(x.shape, jnp.float32))


def _visit_backward(inputs: tuple, dy: jax.Array) -> tuple:
    """Autodiff can't reverse a loop of unknown length, so each block is recomputed by itself."""
    *primals, blocks = inputs

    def add(index: jax.Array, totals: tuple) -> tuple:
        tokens, arguments = _block(*inputs, index)  # type: ignore[call-arg]
        grads = jax.vjp(_expert, *arguments)[1](dy[tokens])
        places = tokens, blocks.pairs[index], (blocks.experts[index],) * 3
        return jax.tree.map(lambda t, at, g: t.at[at].add(g, mode="drop"), totals, places, grads)

    zeros = jax.tree.map(partial(jnp.zeros_like, dtype=jnp.float32), tuple(primals))
    totals = jax.lax.fori_loop(0, blocks.used, add, zeros)
    return *jax.tree.map(lambda t, x: t.astype(x.dtype), totals, tuple(primals)), None


_visit.defvjp(lambda *inputs: (_visit(*inputs), inputs), _visit_backward)
