"""Grouped-query attention over packed rows, for training and prefill."""

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

MASKED = -1e30  # Finite, so that a query with nothing to see gives no NaN.
_CAUSAL_SPANS = 4
QUERY_BLOCK = 256
RESULTS = "attention"  # What a checkpoint policy calls the values that are costly to recompute.


def contract(subscripts: str, left: jax.Array, right: jax.Array) -> jax.Array:
    """An einsum that gives float32. Accelerators would round float32 inputs unless told not to."""
    precision = "highest" if right.dtype == jnp.float32 else None
    return jnp.einsum(
        subscripts,
        left.astype(right.dtype),
        right,
        precision=precision,
        preferred_element_type=jnp.float32,
    )


def contract_then_transpose(subscripts: str, left: jax.Array, right: jax.Array) -> jax.Array:
    """A CPU is much faster when a product's first operand needs no transposition or repacking."""
    # The maximum changes no value. It stops XLA swapping the operands to save the transposition.
    return jnp.maximum(contract(subscripts, left, right), MASKED).mT


@jax.custom_vjp
def attend(queries: jax.Array, keys: jax.Array, values: jax.Array, visible: jax.Array) -> jax.Array:
    """Queries [B, T, H, D], keys and values [B, K, S, D], visible [B, T, S] → [B, T, H, D].

    As in flash attention, the backward pass recomputes the weights from their log-sum-exp.
    """
    return _attend_forward(queries, keys, values, visible)[0]


def _attend_forward(
    queries: jax.Array, keys: jax.Array, values: jax.Array, visible: jax.Array
) -> tuple[jax.Array, tuple]:
    rows = _by_key_head(queries, keys)
    scores = contract("bkmd,bksd->bkms", rows, keys) * keys.shape[-1] ** -0.5
    scores = jnp.where(_for_each_row(visible, rows), scores, MASKED)
    peak = scores.max(-1, keepdims=True)
    weights = jnp.exp(scores - peak)
    total = weights.sum(-1, keepdims=True)
    mixed = contract("bkms,bksd->bkmd", weights, values) / total
    mixed, log_total = checkpoint_name((mixed, (peak + jnp.log(total)).mT), RESULTS)
    saved = rows, keys, values, visible, mixed, log_total
    return _by_token(mixed, queries.shape), saved


def _attend_backward(saved: tuple, dy: jax.Array) -> tuple:
    rows, keys, values, visible, mixed, log_total = saved
    dmixed, scale = _by_key_head(dy, keys), keys.shape[-1] ** -0.5
    scores = contract("bksd,bkmd->bksm", keys, rows) * scale
    weights = jnp.where(_for_each_row(visible, rows).mT, jnp.exp(scores - log_total), 0.0)
    dweights = contract("bksd,bkmd->bksm", values, dmixed.astype(values.dtype))
    dscores = weights * (dweights - jnp.sum(dmixed * mixed, -1)[:, :, None]) * scale
    drows = contract_then_transpose("bkds,bksm->bkdm", keys.mT, dscores.astype(keys.dtype))
    dkeys = contract("bksm,bkmd->bksd", dscores, rows)
    dvalues = contract("bksm,bkmd->bksd", weights, dmixed.astype(values.dtype))
    return (
        _by_token(drows, dy.shape).astype(rows.dtype),
        dkeys.astype(keys.dtype),
        dvalues.astype(values.dtype),
        None,
    )


attend.defvjp(_attend_forward, _attend_backward)


def _by_key_head(x: jax.Array, keys: jax.Array) -> jax.Array:
    """[B, T, H, D] → [B, K, M, D], where M covers the T tokens of each of a key head's queries."""
    return x.swapaxes(1, 2).reshape(*keys.shape[:2], -1, x.shape[-1])


def _by_token(x: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    batch, length, heads, head_dim = shape
    return x.reshape(batch, heads, length, head_dim).swapaxes(1, 2)


def _for_each_row(visible: jax.Array, rows: jax.Array) -> jax.Array:
    return jnp.tile(visible[:, None], (1, 1, rows.shape[2] // visible.shape[1], 1))


def attend_packed(
    queries: jax.Array,
    keys: jax.Array,
    values: jax.Array,
    group_ids: jax.Array,
    response_ids: jax.Array,
) -> jax.Array:
    """Causal attention in which a token sees its group's prompt and its own response.

    Queries are [B, T, H, D], keys and values [B, T, K, D], and the ids [B, T]. A prompt's
    response id is 0. Memory is linear in T.
    """
    length = queries.shape[1]
    keys, values = keys.swapaxes(1, 2), values.swapaxes(1, 2)

    def span(start: int, stop: int) -> jax.Array:
        """Queries in [start, stop), which need no key beyond `stop`."""
        size = next(n for n in range(QUERY_BLOCK, 0, -1) if (stop - start) % n == 0)

        def block(first: jax.Array | int) -> jax.Array:
            block_queries, group, response = (
                jax.lax.dynamic_slice_in_dim(x, first, size, axis=1)
                for x in (queries, group_ids[..., None], response_ids[..., None])
            )
            key_response = response_ids[:, None, :stop]
            visible = (
                (group == group_ids[:, None, :stop])
                & ((key_response == 0) | (key_response == response))
                & (jnp.arange(stop) <= first + jnp.arange(size)[:, None])
            )
            return attend(block_queries, keys[:, :, :stop], values[:, :, :stop], visible)

        if size == stop - start:
            return block(start)
        blocks = jax.lax.map(jax.checkpoint(block), jnp.arange(start, stop, size))
        return blocks.swapaxes(0, 1).reshape(len(queries), stop - start, *queries.shape[2:])

    spans = next((n for n in range(_CAUSAL_SPANS, 1, -1) if length % (n * 128) == 0), 1)
    edges = range(0, length, length // spans)
    return jnp.concatenate([span(edge, edge + length // spans) for edge in edges], axis=1)
