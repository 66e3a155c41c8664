"""Flash attention over a packed row, in plain JAX. It skips blocks that don't see each other."""

from functools import partial

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from rljax import buckets
from rljax.models.kernels import flash_attention
from rljax.models.kernels.flash_attention import BITS_PER_NAT, Mask, Running, Span
from rljax.models.kernels.products import COSTLY, MASKED, contract, contract_then_transpose
from rljax.models.kernels.tiles import Tiles


def block_tokens(length: int, *, tiles: Tiles, on_cpu: bool) -> int:
    """Returns a size of at most the tile's that divides the row with little left over."""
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
    """Queries [T, H, D], keys and values [T, K, D], and ends and positions [T] → [T, H, D]."""
    size, (_, kv_heads, head_dim) = block_tokens(len(ends), tiles=tiles, on_cpu=on_cpu), keys.shape

    def in_blocks(x: jax.Array) -> jax.Array:
        """[blocks, K, rows, D], where the rows cover each of a key head's queries in turn."""
        by_head = x.reshape(-1, size, *x.shape[1:]).swapaxes(1, 2)
        return by_head.reshape(len(by_head), kv_heads, -1, head_dim)

    mask = jax.tree.map(lambda x: x.reshape(-1, size), Mask.of(ends, positions, window))
    mixed = _attend(in_blocks(queries), in_blocks(keys), in_blocks(values), mask)
    return mixed.reshape(len(mixed), -1, size, head_dim).swapaxes(1, 2).reshape(queries.shape)


def _visible(mask: Mask, rows: int, query_block: jax.Array, key_block: jax.Array) -> jax.Array:
    size = mask.ends.shape[1]
    within = jnp.arange(rows) % size
    queries = Span((query_block, within), query_block * size + within)
    return mask.visible(queries, Span(key_block, key_block * size + jnp.arange(size)))


@jax.custom_vjp
def _attend(queries: jax.Array, keys: jax.Array, values: jax.Array, mask: Mask) -> jax.Array:
    return _forward(queries, keys, values, mask)[0]


def _forward(
    queries: jax.Array, keys: jax.Array, values: jax.Array, mask: Mask
) -> tuple[jax.Array, tuple]:
    ends = mask.ends
    size, to_bits = ends.shape[1], keys.shape[-1] ** -0.5 * BITS_PER_NAT

    def query_block(inputs: tuple) -> tuple[jax.Array, jax.Array]:
        index, rows, seen = inputs

        def visit(number: jax.Array, running: Running) -> Running:
            block = seen.block(number)
            return running.add(
                contract("kmd,ksd->kms", rows, keys[block]) * to_bits,
                _visible(mask, rows.shape[1], index, block),
                partial(contract, "kms,ksd->kmd", right=values[block]),
            )

        mixed, log_total = jax.lax.fori_loop(
            0, seen.visits, visit, Running.empty(rows.shape)
        ).result()
        return mixed.astype(rows.dtype), log_total

    blocks = jnp.arange(len(ends)), queries, flash_attention.key_blocks(ends.ravel(), size, size)
    mixed, log_total = checkpoint_name(jax.lax.map(query_block, blocks), COSTLY)
    return mixed, (queries, keys, values, mask, mixed, log_total)


def _backward(saved: tuple, dmixed: jax.Array) -> tuple:
    """The weights are recomputed from their log-sum-exp."""
    queries, keys, values, mask, mixed, log_total = saved
    ends = mask.ends
    size, scale = ends.shape[1], keys.shape[-1] ** -0.5
    expected = jnp.sum(dmixed.astype(jnp.float32) * mixed, -1)

    def key_block(dqueries: jax.Array, inputs: tuple) -> tuple[jax.Array, tuple]:
        index, own_keys, own_values, stop = inputs
        transposed = own_keys.mT

        def visit(block: jax.Array, totals: tuple) -> tuple:
            rows, drows = queries[block], dmixed[block]
            scores = contract("ksd,kmd->ksm", own_keys, rows) * (scale * BITS_PER_NAT)
            visible = _visible(mask, rows.shape[1], block, index).T
            weights = jnp.exp2(jnp.where(visible, scores, MASKED) - log_total[block][:, None])
            dweights = contract("ksd,kmd->ksm", own_values, drows)
            dscores = (weights * (dweights - expected[block][:, None]) * scale).astype(rows.dtype)
            own = totals[0][block] + contract_then_transpose("kds,ksm->kdm", transposed, dscores)
            return (
                jax.lax.dynamic_update_index_in_dim(totals[0], own, block, 0),
                totals[1] + contract("ksm,kmd->ksd", dscores, rows),
                totals[2] + contract("ksm,kmd->ksd", weights, drows),
            )

        zeros = jnp.zeros(own_keys.shape, jnp.float32)
        dqueries, *own = jax.lax.fori_loop(index, stop, visit, (dqueries, zeros, zeros))
        return dqueries, tuple(x.astype(keys.dtype) for x in own)

    stops = flash_attention.query_block_stops(ends.ravel(), size, size)
    dqueries, (dkeys, dvalues) = jax.lax.scan(
        key_block,
        jnp.zeros(queries.shape, jnp.float32),
        (jnp.arange(len(ends)), keys, values, stops),
    )
    return dqueries.astype(queries.dtype), dkeys, dvalues, None


_attend.defvjp(_forward, _backward)
