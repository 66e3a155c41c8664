"""A mixture of experts' routing, and its products over the devices that hold the experts.

The (token, expert) pairs are sorted by expert into blocks of rows, for a grouped product. No token
is dropped, and every shape is fixed.

Shapes: B rows, T tokens, L layers, E experts, and k experts for each token.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jax.sharding import Mesh, PartitionSpec

from rljax import buckets
from rljax.devices import sharding
from rljax.models.kernels import products
from rljax.models.kernels.dispatch import Kernels, on_each_device
from rljax.models.kernels.portable import groups_of_blocks
from rljax.models.kernels.products import COSTLY

ExpertWeights = tuple[jax.Array, ...]  # Gate and up [E, width, mlp], and down [E, mlp, width].
MeshAxes = tuple[str, ...]

# The limits on the rows in one block of the grouped product.
_SMALLEST_BLOCK = 16
LARGEST_BLOCK = 128
_LARGEST_ACTIVATION = 64.0  # Of an expert, in float16.


def route_tokens(logits: jax.Array, top_k: int, normalize: bool) -> tuple[jax.Array, jax.Array]:
    """Picks each token's experts: [..., E] router logits → [..., k] probabilities and ids."""
    probs, chosen = jax.lax.top_k(jax.nn.softmax(logits), top_k)
    if normalize:
        probs = probs / probs.sum(-1, keepdims=True)
    return probs, chosen


def replay_routes(
    logits: jax.Array, router_choices: jax.Array, recorded: jax.Array, normalize: bool
) -> tuple[jax.Array, jax.Array]:
    """Like `route_tokens`, but keeps the `recorded` experts of each token that has any.

    The probabilities are still this router's, so it gets their gradient. This is router replay
    (R3, arXiv 2510.11370). The comment on `EXPERTS` in trajectories.py follows the record from the
    sampler to here.

    Args:
        router_choices: [..., k], the experts that the router would choose.
        recorded: [..., k], and −1 for a token whose experts aren't known.
    """
    chosen = jnp.where(recorded < 0, router_choices, recorded)
    chosen_logits = jnp.take_along_axis(logits, chosen, axis=-1)
    total = jax.nn.logsumexp(chosen_logits if normalize else logits, axis=-1, keepdims=True)
    return jnp.exp(chosen_logits - total), chosen


def recorded_routes(column: jax.Array, layers: int) -> jax.Array:
    """Turns the column `experts`, [B, T, L × k], into [L, B, T, k] ids, with −1 for the unknown."""
    ids = jnp.where(column.any(-1, keepdims=True), column.astype(jnp.int32), -1)
    return jnp.moveaxis(ids.reshape(*ids.shape[:2], layers, -1), 2, 0)


def used_routes(column: jax.Array, router_choices: jax.Array) -> jax.Array:
    """Returns the column `experts`, with the [L, B, T, k] `router_choices` where it had none."""
    as_column = jnp.moveaxis(router_choices, 0, 2).reshape(column.shape).astype(column.dtype)
    return jnp.where(column.any(-1, keepdims=True), column, as_column)


def route_mismatch(column: jax.Array, router_choices: jax.Array) -> jax.Array:
    """Returns, as [B, T], the share of a token's recorded experts that the router didn't choose."""
    recorded = recorded_routes(column, len(router_choices))
    is_shared = (recorded[..., None] == router_choices[..., None, :]).any(-1)
    return jnp.mean((recorded >= 0) & ~is_shared, axis=(0, 3))


def mix_experts(
    mesh: Mesh,
    kernels: Kernels,
    hidden: jax.Array,
    probs: jax.Array,
    chosen: jax.Array,
    weights: ExpertWeights,
    *,
    moves_tokens: bool = False,
    activation: Callable[[jax.Array], jax.Array] = jax.nn.silu,
) -> jax.Array:
    """Returns Σ prob · expert(hidden) over each token's chosen experts.

    `hidden` and the result are [B, T, width], and `probs` and `chosen` are [B, T, k].

    A device holds some of the experts. Across `mesh.fsdp` it gathers the other devices' experts.
    With `moves_tokens` it gathers their tokens instead, which is less traffic for a small batch.
    """
    total_experts = len(weights[0])
    token_spec = sharding.spec_of(mesh, hidden, ("batch", None, None))
    expert_spec = PartitionSpec(sharding.spec_of(mesh, weights[0], ("experts", None, None))[0])
    expert_axes = sharding.mesh_axes(expert_spec, 0)
    # Along a mesh axis that splits both tokens and experts, one of the two has to be gathered.
    shared_axes = tuple(name for name in expert_axes if name in sharding.mesh_axes(token_spec, 0))
    token_gather_axes = shared_axes if moves_tokens else ()
    weight_gather_axes = () if moves_tokens else shared_axes
    # Along these axes the devices run different experts, so their results are summed.
    parallel_axes = tuple(name for name in expert_axes if name not in weight_gather_axes)

    def on_device(
        hidden: jax.Array, probs: jax.Array, chosen: jax.Array, weights: ExpertWeights
    ) -> jax.Array:
        gate_weights, up_weights, down_weights = weights
        hidden, probs, chosen = jax.lax.all_gather(
            (hidden, probs, chosen), token_gather_axes, tiled=True
        )
        local_experts = len(gate_weights) * jax.lax.axis_size(weight_gather_axes)
        first_expert = local_experts * jax.lax.axis_index(parallel_axes) if parallel_axes else 0
        pairs_per_expert = chosen.size // total_experts
        block_size = min(
            buckets.round_up_by_doubling(_SMALLEST_BLOCK, pairs_per_expert), LARGEST_BLOCK
        )
        order = sort_pairs(chosen.ravel() - first_expert, local_experts, block_size)

        def to_rows(by_pair: jax.Array) -> jax.Array:
            return _permute(by_pair.reshape(chosen.size, -1), order.pairs, order.rows)

        def multiply(rows: jax.Array, matrices: jax.Array) -> jax.Array:
            return _grouped_product(
                kernels, weight_gather_axes, block_size, rows, matrices, order.blocks
            )

        @jax.checkpoint  # The backward pass sorts the tokens again, in place of keeping that copy.
        def multiply_tokens(hidden: jax.Array, matrices: jax.Array) -> jax.Array:
            return multiply(to_rows(jnp.repeat(hidden, chosen.shape[-1], axis=1)), matrices)

        gate = checkpoint_name(multiply_tokens(hidden, gate_weights), COSTLY)
        gate, hidden, up_weights = _barrier(weight_gather_axes, (gate, hidden, up_weights))
        up = checkpoint_name(multiply_tokens(hidden, up_weights), COSTLY)
        gate = gate.astype(products.activation_dtype(hidden.dtype))
        activated, factor = _shrunk(activation(gate) * up * to_rows(probs), hidden.dtype)
        activated, down_weights = _barrier(weight_gather_axes, (activated, down_weights))
        outputs = multiply(activated, down_weights) * factor
        outputs = _permute(outputs, order.rows, order.pairs).reshape(*chosen.shape, -1)
        mixed = jax.lax.psum_scatter(outputs.sum(2, jnp.float32), token_gather_axes, tiled=True)
        unsummed_axes = tuple(name for name in parallel_axes if name not in token_gather_axes)
        return jax.lax.psum(mixed, unsummed_axes)

    in_specs = (token_spec, token_spec, token_spec, expert_spec)
    return on_each_device(on_device, mesh, in_specs, token_spec)(hidden, probs, chosen, weights)


class ExpertOrder(NamedTuple):
    """The (token, expert) pairs, sorted by expert into blocks of rows.

    A pair's number is token × k + choice. An index that is out of range stands for none.
    """

    blocks: jax.Array  # [E]: how many blocks each expert fills.
    pairs: jax.Array  # [rows]: each row's pair.
    rows: jax.Array  # [pairs]: each pair's row.


def sort_pairs(chosen: jax.Array, experts: int, block_size: int) -> ExpertOrder:
    """Sorts pairs by their `chosen` expert, and pads each expert's rows to whole blocks.

    A pair whose expert is outside [0, experts) belongs to another device, and gets no row.
    """
    pair_count = len(chosen)
    chosen = jnp.where((chosen < 0) | (chosen >= experts), experts, chosen)
    counts = jnp.sum(chosen == jnp.arange(experts)[:, None], axis=1)
    blocks = -(-counts // block_size)
    max_blocks = pair_count // block_size + min(experts, pair_count)
    block_experts = groups_of_blocks(blocks, max_blocks)
    # A row's rank is its position among the pairs of its block's expert.
    block_ranks = jnp.arange(max_blocks) - (jnp.cumsum(blocks) - blocks)[block_experts]
    ranks = block_ranks[:, None] * block_size + jnp.arange(block_size)
    sorted_pairs = jnp.argsort(chosen)
    expert_starts = jnp.cumsum(counts) - counts
    pairs = sorted_pairs[expert_starts[block_experts, None] + ranks]
    pairs = jnp.where(ranks < counts[block_experts, None], pairs, pair_count).ravel()
    rows = jnp.full(pair_count, len(pairs)).at[pairs].set(jnp.arange(len(pairs)), mode="drop")
    return ExpertOrder(blocks, pairs, rows)


@jax.custom_vjp
def _permute(rows: jax.Array, sources: jax.Array, inverse: jax.Array) -> jax.Array:
    """Returns `rows[sources]`, with zeros where a source is out of range.

    The gradient is a gather by `inverse`, since a GPU's scatter adds in no fixed order.
    """
    return rows.at[sources].get(mode="fill", fill_value=0)


_permute.defvjp(
    lambda rows, sources, inverse: (_permute(rows, sources, inverse), (inverse, sources)),
    lambda indices, dy: (_permute(dy, *indices), None, None),
)


def _shrunk(rows: jax.Array, dtype: Any) -> tuple[jax.Array, jax.Array | float]:
    """Like `products.narrowed`, but leaves room for a product whose result is in float16 too."""
    if dtype != jnp.float16:
        return rows.astype(dtype), 1.0
    largest = jnp.abs(jax.lax.stop_gradient(rows)).max(-1, keepdims=True)
    factor = jnp.where(largest > _LARGEST_ACTIVATION, largest / _LARGEST_ACTIVATION, 1.0)
    return (rows / factor).astype(dtype), factor


def _barrier(gather_axes: MeshAxes, arrays: tuple) -> tuple:
    """Delays each array until all are ready, so that one gathered matrix is held at a time."""
    return jax.lax.optimization_barrier(arrays) if jax.lax.axis_size(gather_axes) > 1 else arrays


def _gather_and_multiply(
    kernels: Kernels, gather_axes: MeshAxes, block_size: int, *inputs: jax.Array
) -> jax.Array:
    """Gathers the experts' matrices, and multiplies each block of rows by its expert's matrix."""
    rows, matrices, blocks = inputs
    matrices = jax.lax.all_gather(matrices, gather_axes, tiled=True)
    return kernels.multiply_grouped(rows, matrices, blocks, block_size)


def _grouped_product_backward(
    kernels: Kernels, gather_axes: MeshAxes, block_size: int, inputs: tuple, dy: jax.Array
) -> tuple:
    """Scatters the matrices' gradient before gathering the matrices again, to hold one copy."""
    rows, matrices, blocks = inputs
    product = partial(_gather_and_multiply, kernels, gather_axes, block_size)
    (dmatrices,) = jax.vjp(lambda matrices: product(rows, matrices, blocks), matrices)[1](dy)
    dmatrices, matrices = _barrier(gather_axes, (dmatrices, matrices))
    (drows,) = jax.vjp(lambda rows: product(rows, matrices, blocks), rows)[1](dy)
    return drows, dmatrices, None


_grouped_product = jax.custom_vjp(_gather_and_multiply, nondiff_argnums=(0, 1, 2))
_grouped_product.defvjp(
    lambda *arguments: (_gather_and_multiply(*arguments), arguments[3:]), _grouped_product_backward
)
