"""Grouped-query attention over packed rows, for training and prefill."""

import jax
import jax.numpy as jnp

MASKED = -1e30  # Finite, so that a query with nothing to see gives no NaN.
_CAUSAL_SPANS = 4
_QUERY_BLOCK = 256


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


def attend(queries: jax.Array, keys: jax.Array, values: jax.Array, visible: jax.Array) -> jax.Array:
    """Queries [B, T, H, D], keys and values [B, K, S, D], visible [B, T, S] → [B, T, H, D]."""
    batch, length, _, head_dim = queries.shape
    grouped = queries.reshape(batch, length, keys.shape[1], -1, head_dim)
    scores = contract("btkgd,bksd->bktgs", grouped, keys) * head_dim**-0.5
    weights = jax.nn.softmax(jnp.where(visible[:, None, :, None], scores, MASKED))
    return contract("bktgs,bksd->btkgd", weights, values).reshape(queries.shape)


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
        size = _QUERY_BLOCK if (stop - start) % _QUERY_BLOCK == 0 else stop - start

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

    spans = _CAUSAL_SPANS if length % (_CAUSAL_SPANS * 128) == 0 else 1
    edges = range(0, length, length // spans)
    return jnp.concatenate([span(edge, edge + length // spans) for edge in edges], axis=1)
