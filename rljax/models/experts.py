"""A sparse mixture of experts, whose cost follows the experts that tokens choose.

The (token, expert) pairs are sorted by expert into blocks of rows, for a grouped product. No token
is dropped, and every shape is fixed.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jax.sharding import Mesh, PartitionSpec

from rljax import ladders
from rljax.devices import sharding
from rljax.models.ops.grouped_portable import owners
from rljax.models.ops.kernels import Kernels, on_each_device
from rljax.models.ops.products import COSTLY

Weights = tuple[jax.Array, ...]  # Gate and up are [E, width, mlp], and down is [E, mlp, width].
MeshAxes = tuple[str, ...]
_SMALLEST_BLOCK, LARGEST_BLOCK = 16, 128


class Order(NamedTuple):
    """Pair p is token × k + choice. An index that is out of range stands for none."""

    blocks: jax.Array  # [E]: how many each expert fills.
    pairs: jax.Array  # [rows]: each row's pair.
    rows: jax.Array  # [pairs]: each pair's row.


def route(logits: jax.Array, active: int, normalize: bool) -> tuple[jax.Array, jax.Array]:
    """[..., E] logits → each token's [..., k] shares, and the experts that get them."""
    shares, chosen = jax.lax.top_k(jax.nn.softmax(logits), active)
    return shares / shares.sum(-1, keepdims=True) if normalize else shares, chosen


def mix(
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
        size = min(ladders.doubled_to(_SMALLEST_BLOCK, chosen.size // experts), LARGEST_BLOCK)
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
