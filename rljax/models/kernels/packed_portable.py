"""Flash attention over a packed row, in plain JAX. It skips blocks that don't see each other."""

from functools import partial

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from rljax import buckets
from rljax.models.kernels import flash_attention
from rljax.models.kernels.flash_attention import BITS_PER_NAT, OnlineSoftmax, PackedMask, TokenBlock
from rljax.models.kernels.products import COSTLY, MASKED, contract, contract_then_transpose
from rljax.models.kernels.tiles import Tiles


def block_tokens(length: int, *, tiles: Tiles, on_cpu: bool) -> int:
    """Returns a block size, of at most the tile's, that divides the row with little padding."""
    blocks = buckets.ceil_div(length, tiles.packed.block)
    return buckets.round_up(buckets.ceil_div(length, blocks), 16)


def attend(
    queries: jax.Array,
    keys: jax.Array,
    values: jax.Array,
    ends: jax.Array,
    positions: jax.Array,
    *,
    window: int,
    tiles: Tiles,
    on_cpu: bool,
) -> jax.Array:
    """Returns the attention output, [T, H, D], for one packed row.

    Queries are [T, H, D], keys and values are [T, K, D], and `ends` and `positions` are [T].
    T is a multiple of `block_tokens`. `flash_attention` describes the mask.
    """
    block_size = block_tokens(len(ends), tiles=tiles, on_cpu=on_cpu)
    _, kv_heads, head_dim = keys.shape

    def in_blocks(array: jax.Array) -> jax.Array:
        """Returns [blocks, K, rows, D]. The rows run through each query head of a key head."""
        by_head = array.reshape(-1, block_size, *array.shape[1:]).swapaxes(1, 2)
        return by_head.reshape(len(by_head), kv_heads, -1, head_dim)

    mask = PackedMask.build(ends, positions, window)
    mask = jax.tree.map(lambda array: array.reshape(-1, block_size), mask)
    output = _attend(in_blocks(queries), in_blocks(keys), in_blocks(values), mask)
    by_head = output.reshape(len(output), -1, block_size, head_dim)
    return by_head.swapaxes(1, 2).reshape(queries.shape)


@jax.custom_vjp
def _attend(queries: jax.Array, keys: jax.Array, values: jax.Array, mask: PackedMask) -> jax.Array:
    output, _ = _forward(queries, keys, values, mask)
    return output


def _forward(
    queries: jax.Array, keys: jax.Array, values: jax.Array, mask: PackedMask
) -> tuple[jax.Array, tuple]:
    """Returns the output, and the residuals that the backward pass needs."""
    block_count, block_size = mask.ends.shape
    scale_to_bits = keys.shape[-1] ** -0.5 * BITS_PER_NAT

    def attend_query_block(inputs: tuple) -> tuple[jax.Array, jax.Array]:
        query_block, block_queries, to_visit = inputs

        def add_key_block(visit: jax.Array, softmax: OnlineSoftmax) -> OnlineSoftmax:
            key_block = to_visit.block(visit)
            return softmax.add(
                contract("kmd,ksd->kms", block_queries, keys[key_block]) * scale_to_bits,
                _visible(mask, block_queries.shape[1], query_block, key_block),
                partial(contract, "kms,ksd->kmd", right=values[key_block]),
            )

        empty = OnlineSoftmax.empty(block_queries.shape)
        output, log_sum = jax.lax.fori_loop(0, to_visit.visits, add_key_block, empty).result()
        return output.astype(block_queries.dtype), log_sum

    query_blocks = jnp.arange(block_count)
    key_blocks = flash_attention.key_blocks(mask.ends.ravel(), block_size, block_size)
    results = jax.lax.map(attend_query_block, (query_blocks, queries, key_blocks))
    output, log_sum = checkpoint_name(results, COSTLY)
    return output, (queries, keys, values, mask, output, log_sum)


def _backward(residuals: tuple, doutput: jax.Array) -> tuple:
    """Returns the inputs' gradients. The softmax's weights are recomputed from `log_sum`."""
    queries, keys, values, mask, output, log_sum = residuals
    block_count, block_size = mask.ends.shape
    scale = keys.shape[-1] ** -0.5
    # Σ weights · dweights for each query, which FlashAttention-2 calls D.
    mean_dweights = jnp.sum(doutput.astype(jnp.float32) * output, -1)

    def differentiate_key_block(dqueries: jax.Array, inputs: tuple) -> tuple[jax.Array, tuple]:
        key_block, block_keys, block_values, stop = inputs
        transposed_keys = block_keys.mT

        def add_query_block(query_block: jax.Array, gradients: tuple) -> tuple:
            dqueries, dkeys, dvalues = gradients
            block_queries = queries[query_block]
            block_doutput = doutput[query_block]
            scores = contract("ksd,kmd->ksm", block_keys, block_queries) * (scale * BITS_PER_NAT)
            visible = _visible(mask, block_queries.shape[1], query_block, key_block).T
            weights = jnp.exp2(jnp.where(visible, scores, MASKED) - log_sum[query_block][:, None])
            dweights = contract("ksd,kmd->ksm", block_values, block_doutput)
            dscores = weights * (dweights - mean_dweights[query_block][:, None]) * scale
            dscores = dscores.astype(block_queries.dtype)
            block_dqueries = dqueries[query_block]
            block_dqueries += contract_then_transpose("kds,ksm->kdm", transposed_keys, dscores)
            return (
                jax.lax.dynamic_update_index_in_dim(dqueries, block_dqueries, query_block, 0),
                dkeys + contract("ksm,kmd->ksd", dscores, block_queries),
                dvalues + contract("ksm,kmd->ksd", weights, block_doutput),
            )

        zeros = jnp.zeros(block_keys.shape, jnp.float32)
        dqueries, dkeys, dvalues = jax.lax.fori_loop(
            key_block, stop, add_query_block, (dqueries, zeros, zeros)
        )
        return dqueries, (dkeys.astype(keys.dtype), dvalues.astype(keys.dtype))

    stops = flash_attention.query_block_stops(mask.ends.ravel(), block_size, block_size)
    dqueries, (dkeys, dvalues) = jax.lax.scan(
        differentiate_key_block,
        jnp.zeros(queries.shape, jnp.float32),
        (jnp.arange(block_count), keys, values, stops),
    )
    return dqueries.astype(queries.dtype), dkeys, dvalues, None


_attend.defvjp(_forward, _backward)


def _visible(
    mask: PackedMask, rows: int, query_block: jax.Array, key_block: jax.Array
) -> jax.Array:
    """Returns the mask between two blocks, as [rows, keys]. It repeats for each query head."""
    block_size = mask.ends.shape[1]
    offsets = jnp.arange(rows) % block_size
    queries = TokenBlock((query_block, offsets), query_block * block_size + offsets)
    keys = TokenBlock(key_block, key_block * block_size + jnp.arange(block_size))
    return mask.visible(queries, keys)
