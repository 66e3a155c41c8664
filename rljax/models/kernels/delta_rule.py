"""The gated delta rule, after a short convolution over tokens (arXiv 2412.06464).

Each value head has a [key, value] memory S, and for each token

    S ← e^g·S;   S ← S + k·β(v − Sᵀk)ᵀ;   o = Sᵀq

Decoding does just that. Elsewhere a chunk's tokens are solved for together, and only S passes
from one chunk to the next. Everything here is for one device, and in float32.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from rljax import buckets
from rljax.models.families import Recurrence
from rljax.models.kernels.products import contract, pad_to

CHUNK_TOKENS = 64
_FORGET = -1e4  # A log-decay that leaves exactly nothing.
_NORM_EPS = 1e-6


class Tokens(NamedTuple):
    """There are K key heads, each with G value heads."""

    channels: Any  # [B, T, K, C]: queries, keys and values, before the convolution.
    log_decay: Any  # [B, T, K, G]: g.
    strength: Any  # [B, T, K, G]: β.


class States(NamedTuple):
    """All that a sequence remembers. A pool has N cells of it."""

    memory: Any  # [N, K, G, key_dim, value_dim]
    recent: Any  # [N, K, taps − 1, C]: the last tokens' channels.


class _Chunk(NamedTuple):
    """Each is [K, G, tokens, ...]. What the tokens write is `written` − `reads`·S."""

    written: jax.Array
    reads: jax.Array
    queries: jax.Array  # Faded since the chunk's start.
    scores: jax.Array  # Of each query, for what the chunk's tokens write.
    keys: jax.Array  # Faded to the chunk's end.
    fading: jax.Array  # [K, G], over the whole chunk.


def packed(sizes: Recurrence, filters: jax.Array, new: Tokens, positions: jax.Array) -> jax.Array:
    """Rows of whole sequences → [B, T, K, G, value_dim]. Position 0 begins one anew.

    `filters` is [taps, K, C], and its last tap is for the token itself.
    """
    rows, length = positions.shape
    history = jnp.pad(new.channels, [(0, 0), (sizes.taps - 1, 0), (0, 0), (0, 0)])
    convolved = _convolve(filters, history, positions)
    log_decay = jnp.where(positions[..., None, None] == 0, _FORGET, new.log_decay)

    def in_chunks(x: jax.Array) -> jax.Array:
        x = pad_to(x, buckets.round_up(length, CHUNK_TOKENS), axis=1)
        return x.reshape(-1, CHUNK_TOKENS, *x.shape[2:])

    chunks = _chunks(sizes, Tokens(*map(in_chunks, (convolved, log_decay, new.strength))))
    empty = jnp.zeros((*log_decay.shape[2:], sizes.key_dim, sizes.value_dim), jnp.float32)
    mixed = jax.lax.scan(_advance, empty, chunks)[1]
    return jnp.moveaxis(mixed, 3, 1).reshape(rows, -1, *empty.shape[:2], sizes.value_dim)[
        :, :length
    ]


def prefill(
    sizes: Recurrence,
    filters: jax.Array,
    new: Tokens,
    states: States,
    cells: jax.Array,
    positions: jax.Array,
    is_new: jax.Array,
) -> tuple[jax.Array, States]:
    """Takes blocks of tokens into their cells, in order, so that one sequence may have several.

    `is_new` [B, T] marks one stretch of each block. The other tokens change nothing.
    """

    def remember(recent: jax.Array, block: tuple) -> tuple[jax.Array, jax.Array]:
        cell, channels, is_new = block
        first, kept = jnp.argmax(is_new), sizes.taps - 1
        history = jnp.pad(channels, [(kept, 0), (0, 0), (0, 0)])
        history = jax.lax.dynamic_update_slice_in_dim(
            history, recent[cell].swapaxes(0, 1), first, 0
        )
        last = jax.lax.dynamic_slice_in_dim(history, first + is_new.sum(), kept)
        return jax.lax.dynamic_update_index_in_dim(recent, last.swapaxes(0, 1), cell, 0), history

    def advance(memory: jax.Array, block: tuple) -> tuple[jax.Array, jax.Array]:
        cell, chunk = block
        own, mixed = _advance(memory[cell], chunk)
        return jax.lax.dynamic_update_index_in_dim(memory, own, cell, 0), mixed

    recent, history = jax.lax.scan(remember, states.recent, (cells, new.channels, is_new))
    log_decay = jnp.where(positions[..., None, None] == 0, _FORGET, new.log_decay)
    gates = (jnp.where(is_new[..., None, None], x, 0) for x in (log_decay, new.strength))
    chunks = _chunks(sizes, Tokens(_convolve(filters, history, positions), *gates))
    memory, mixed = jax.lax.scan(advance, states.memory, (cells, chunks))
    return jnp.moveaxis(mixed, 3, 1), States(memory, recent)


def decode(
    step: Callable[..., tuple[jax.Array, jax.Array]],
    sizes: Recurrence,
    filters: jax.Array,
    new: Tokens,
    states: States,
    cells: jax.Array,
    positions: jax.Array,
    is_new: jax.Array,
) -> tuple[jax.Array, States]:
    """The same for one token in each row, and no two rows of one cell.

    `step` updates the memory, as `recurrent_portable.step` does.
    """
    history = jnp.concatenate([states.recent[cells].swapaxes(1, 2), new.channels], axis=1)
    queries, keys, values = (x[:, 0] for x in _split(sizes, _convolve(filters, history, positions)))
    fading = jnp.where(positions[..., None] == 0, 0, jnp.exp(new.log_decay[:, 0]))
    cells = jnp.where(is_new[:, 0], cells, len(states.memory))
    mixed, memory = step(states.memory, cells, queries, keys, values, fading, new.strength[:, 0])
    recent = states.recent.at[cells].set(history[:, 1:].swapaxes(1, 2), mode="drop")
    return mixed[:, None], States(memory, recent)


def _convolve(filters: jax.Array, history: jax.Array, positions: jax.Array) -> jax.Array:
    """`history` has taps − 1 tokens before the [B, T] others. None reaches past position 0."""
    taps, length = len(filters), positions.shape[1]
    terms = (
        jnp.where(positions[..., None, None] >= taps - 1 - n, history[:, n : n + length], 0) * x
        for n, x in enumerate(filters)
    )
    # XLA's Triton emitter fails if it fuses the joining of the filters with the keys' norm.
    return jax.lax.optimization_barrier(jax.nn.silu(sum(terms)))


def _split(sizes: Recurrence, channels: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Queries and keys [..., K, key_dim] of fixed length, and values [..., K, G, value_dim]."""
    *pair, values = jnp.split(channels, [sizes.key_dim, 2 * sizes.key_dim], axis=-1)
    queries, keys = (x * jax.lax.rsqrt(jnp.sum(x * x, -1, keepdims=True) + _NORM_EPS) for x in pair)
    return queries * sizes.key_dim**-0.5, keys, values.reshape(*keys.shape[:-1], sizes.group, -1)


def _chunks(sizes: Recurrence, convolved: Tokens) -> _Chunk:
    """All that each of the B chunks can work out before it knows its S."""
    queries, keys, values, log_decay, strength = (
        jnp.moveaxis(x, 1, axis)
        for x, axis in zip(
            (*_split(sizes, convolved.channels), *convolved[1:]), (2, 2, 3, 3, 3), strict=True
        )
    )
    order, strength = jnp.arange(keys.shape[2]), strength[..., None]
    # Each pair's own sum. A difference of running sums would round, and so leak across a start.
    between = jnp.cumsum(jnp.where(order[:, None] > order, log_decay[..., None], 0), axis=3)
    between = jnp.where(order[:, None] >= order, jnp.exp(between), 0)
    since_start = jnp.exp(jnp.cumsum(log_decay, axis=3))[..., None]
    overlaps, scores = (
        contract("bktd,bksd->bkts", x, keys)[:, :, None] * between for x in (keys, queries)
    )
    queries, keys = queries[:, :, None], keys[:, :, None]
    targets = strength * jnp.concatenate([values, since_start * keys], axis=-1)
    solved = _product(_unit_lower_inverse(jnp.tril(strength * overlaps, -1)), targets)
    written, reads = jnp.split(solved, [sizes.value_dim], axis=-1)
    to_end = between[..., -1, :, None]
    return _Chunk(
        written, reads, since_start * queries, scores, to_end * keys, since_start[..., -1, 0]
    )


_product = partial(contract, "...ij,...jk->...ik")


@jax.custom_jvp
def _unit_lower_inverse(below: jax.Array) -> jax.Array:
    """(I + below)⁻¹, by joining the inverses of diagonal blocks in pairs.

    It is all products, which suits an accelerator. On a CPU, `triangular_solve` can deadlock.
    """
    order = np.arange(below.shape[-1])
    apart = order[:, None] ^ order  # Its highest bit is the size of the blocks that an entry joins.
    inverse = jnp.eye(len(order)) - jnp.where(apart == 1, below, 0)
    for bit in range(1, (len(order) - 1).bit_length()):
        joining = jnp.where(apart >> bit == 1, below, 0)
        inverse -= _product(_product(inverse, joining), inverse)
    return inverse


_unit_lower_inverse.defjvps(
    lambda change, inverse, _: -_product(_product(inverse, change), inverse)
)


def _advance(memory: jax.Array, chunk: _Chunk) -> tuple[jax.Array, jax.Array]:
    written = chunk.written - contract("kgtd,kgdv->kgtv", chunk.reads, memory)
    mixed = contract("kgtd,kgdv->kgtv", chunk.queries, memory)
    mixed += contract("kgts,kgsv->kgtv", chunk.scores, written)
    added = contract("kgtd,kgtv->kgdv", chunk.keys, written)
    return chunk.fading[..., None, None] * memory + added, mixed
