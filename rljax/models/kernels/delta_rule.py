"""The gated delta rule, after a short convolution over tokens (Gated DeltaNet, arXiv 2412.06464).

Each value head has a [key_dim, value_dim] memory S, and for each token

    S ← e^g·S;   δ = β(v − Sᵀk);   S ← S + k·δᵀ;   o = Sᵀq

`decode` does just that. `packed` (for training) and `prefill` solve for all the tokens of a chunk
together, so that only S passes from one chunk to the next.

There are K key heads, each with G value heads, and C channels for each key head. Everything here
runs on one device, in float32.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from rljax import buckets
from rljax.models.architecture import Recurrence
from rljax.models.kernels.products import contract, pad_to

CHUNK_TOKENS = 64
_RESET_LOG_DECAY = -1e4  # Its exponential is exactly 0, so it clears the memory.
_NORM_EPS = 1e-6

_matmul = partial(contract, "...ij,...jk->...ik")


class DeltaRuleInputs(NamedTuple):
    """The delta rule's inputs, for T tokens in each of B rows."""

    channels: Any  # [B, T, K, C]: the queries, keys and values, before the convolution.
    log_decay: Any  # [B, T, K, G]: g.
    strength: Any  # [B, T, K, G]: β.


class RecurrentStates(NamedTuple):
    """A layer's N state slots. One slot holds all that a sequence remembers."""

    memory: Any  # [N, K, G, key_dim, value_dim]: S.
    recent: Any  # [N, K, taps − 1, C]: the convolution's state, which is the last tokens' channels.


class _Chunk(NamedTuple):
    """The terms of a chunk that don't depend on the memory S at its start.

    Each but the last is [K, G, tokens, ...]. The tokens' δ is `base_deltas` − `read_keys`·S.
    """

    base_deltas: jax.Array  # U in the paper.
    read_keys: jax.Array  # W in the paper.
    queries: jax.Array  # Decayed from the chunk's start.
    scores: jax.Array  # The weight of each token's δ in each query's output.
    keys: jax.Array  # Decayed to the chunk's end.
    decay: jax.Array  # [K, G], over the whole chunk.


def packed(
    sizes: Recurrence, filters: jax.Array, inputs: DeltaRuleInputs, positions: jax.Array
) -> jax.Array:
    """Returns the outputs, [B, T, K, G, value_dim], for packed rows of whole sequences.

    A new sequence starts wherever `positions` [B, T] is 0. `filters` [taps, K, C] are the
    convolution's weights, of which the last tap is for the current token.
    """
    rows, length = positions.shape
    history = jnp.pad(inputs.channels, [(0, 0), (sizes.taps - 1, 0), (0, 0), (0, 0)])
    convolved = _convolve(filters, history, positions)
    log_decay = _reset_at_starts(inputs.log_decay, positions)

    def in_chunks(array: jax.Array) -> jax.Array:
        padded = pad_to(array, buckets.round_up(length, CHUNK_TOKENS), axis=1)
        return padded.reshape(-1, CHUNK_TOKENS, *padded.shape[2:])

    chunked = DeltaRuleInputs(
        in_chunks(convolved), in_chunks(log_decay), in_chunks(inputs.strength)
    )
    chunks = _prepare_chunks(sizes, chunked)
    heads = log_decay.shape[2:]
    empty_memory = jnp.zeros((*heads, sizes.key_dim, sizes.value_dim), jnp.float32)
    _, outputs = jax.lax.scan(_apply_chunk, empty_memory, chunks)
    outputs = jnp.moveaxis(outputs, 3, 1).reshape(rows, -1, *heads, sizes.value_dim)
    return outputs[:, :length]


def prefill(
    sizes: Recurrence,
    filters: jax.Array,
    inputs: DeltaRuleInputs,
    states: RecurrentStates,
    slots: jax.Array,
    positions: jax.Array,
    is_new: jax.Array,
) -> tuple[jax.Array, RecurrentStates]:
    """Continues the states in `slots` [B] by a block of tokens each. Returns outputs and states.

    The rows are taken in order, so one sequence may have several. `is_new` [B, T] marks one
    unbroken stretch of each row, and the other tokens change nothing.
    """
    kept = sizes.taps - 1

    def advance_convolution(recent: jax.Array, row: tuple) -> tuple[jax.Array, jax.Array]:
        """Puts the slot's last tokens before the row's new ones, and stores the new last tokens."""
        slot, channels, is_new = row
        first_new = jnp.argmax(is_new)
        history = jnp.pad(channels, [(kept, 0), (0, 0), (0, 0)])
        history = jax.lax.dynamic_update_slice_in_dim(
            history, recent[slot].swapaxes(0, 1), first_new, 0
        )
        last = jax.lax.dynamic_slice_in_dim(history, first_new + is_new.sum(), kept)
        return jax.lax.dynamic_update_index_in_dim(recent, last.swapaxes(0, 1), slot, 0), history

    def advance_memory(memory: jax.Array, row: tuple) -> tuple[jax.Array, jax.Array]:
        slot, chunk = row
        slot_memory, outputs = _apply_chunk(memory[slot], chunk)
        return jax.lax.dynamic_update_index_in_dim(memory, slot_memory, slot, 0), outputs

    recent, history = jax.lax.scan(
        advance_convolution, states.recent, (slots, inputs.channels, is_new)
    )
    log_decay = _reset_at_starts(inputs.log_decay, positions)
    convolved = DeltaRuleInputs(
        channels=_convolve(filters, history, positions),
        log_decay=jnp.where(is_new[..., None, None], log_decay, 0),
        strength=jnp.where(is_new[..., None, None], inputs.strength, 0),
    )
    chunks = _prepare_chunks(sizes, convolved)
    memory, outputs = jax.lax.scan(advance_memory, states.memory, (slots, chunks))
    return jnp.moveaxis(outputs, 3, 1), RecurrentStates(memory, recent)


def decode(
    step: Callable[..., tuple[jax.Array, jax.Array]],
    sizes: Recurrence,
    filters: jax.Array,
    inputs: DeltaRuleInputs,
    states: RecurrentStates,
    slots: jax.Array,
    positions: jax.Array,
    is_new: jax.Array,
) -> tuple[jax.Array, RecurrentStates]:
    """Continues the states in `slots` [B] by one token each. Returns the outputs and the states.

    No two rows may have the same slot. `step` is a version of `portable.recurrent_step`.
    """
    history = jnp.concatenate([states.recent[slots].swapaxes(1, 2), inputs.channels], axis=1)
    convolved = _convolve(filters, history, positions)
    queries, keys, values = (array[:, 0] for array in _split_channels(sizes, convolved))
    decay = jnp.where(positions[..., None] == 0, 0, jnp.exp(inputs.log_decay[:, 0]))
    # An idle row gets a slot past the last one, so that its writes are dropped.
    slots = jnp.where(is_new[:, 0], slots, len(states.memory))
    strength = inputs.strength[:, 0]
    outputs, memory = step(states.memory, slots, queries, keys, values, decay, strength)
    recent = states.recent.at[slots].set(history[:, 1:].swapaxes(1, 2), mode="drop")
    return outputs[:, None], RecurrentStates(memory, recent)


def _reset_at_starts(log_decay: jax.Array, positions: jax.Array) -> jax.Array:
    return jnp.where(positions[..., None, None] == 0, _RESET_LOG_DECAY, log_decay)


def _convolve(filters: jax.Array, history: jax.Array, positions: jax.Array) -> jax.Array:
    """Returns the SiLU of a causal convolution, which reads nothing before a sequence's start.

    `history` has taps − 1 earlier tokens before the T tokens that `positions` describes.
    """
    taps = len(filters)
    length = positions.shape[1]

    def term(tap: int, weights: jax.Array) -> jax.Array:
        is_in_sequence = positions[..., None, None] >= taps - 1 - tap
        return jnp.where(is_in_sequence, history[:, tap : tap + length], 0) * weights

    total = sum(term(tap, weights) for tap, weights in enumerate(filters))
    # XLA's Triton emitter fails if it fuses the concatenation of the filters with the keys' norm.
    return jax.lax.optimization_barrier(jax.nn.silu(total))


def _split_channels(
    sizes: Recurrence, channels: jax.Array
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Returns normalized queries and keys, [..., K, key_dim], and values [..., K, G, value_dim]."""
    queries, keys, values = jnp.split(channels, [sizes.key_dim, 2 * sizes.key_dim], axis=-1)
    queries = _l2_normalize(queries)
    keys = _l2_normalize(keys)
    return queries * sizes.key_dim**-0.5, keys, values.reshape(*keys.shape[:-1], sizes.group, -1)


def _l2_normalize(vectors: jax.Array) -> jax.Array:
    return vectors * jax.lax.rsqrt(jnp.sum(vectors * vectors, -1, keepdims=True) + _NORM_EPS)


def _prepare_chunks(sizes: Recurrence, convolved: DeltaRuleInputs) -> _Chunk:
    """Computes what doesn't depend on the memory, for all chunks at once. Each row is a chunk."""
    queries, keys, values = _split_channels(sizes, convolved.channels)
    # The tokens' axis goes after the heads' axes.
    queries = jnp.moveaxis(queries, 1, 2)
    keys = jnp.moveaxis(keys, 1, 2)
    values = jnp.moveaxis(values, 1, 3)
    log_decay = jnp.moveaxis(convolved.log_decay, 1, 3)
    strength = jnp.moveaxis(convolved.strength, 1, 3)
    tokens = jnp.arange(keys.shape[2])
    strength = strength[..., None]

    # The decay from token s to token t is summed for each pair. A difference of running sums
    # would round, and so let one sequence leak into the next.
    log_decay_terms = jnp.where(tokens[:, None] > tokens, log_decay[..., None], 0)
    pair_log_decay = jnp.cumsum(log_decay_terms, axis=3)
    pair_decay = jnp.where(tokens[:, None] >= tokens, jnp.exp(pair_log_decay), 0)
    decay_from_start = jnp.exp(jnp.cumsum(log_decay, axis=3))[..., None]
    key_overlaps = contract("bktd,bksd->bkts", keys, keys)[:, :, None] * pair_decay
    scores = contract("bktd,bksd->bkts", queries, keys)[:, :, None] * pair_decay

    # Each token's δ depends on the earlier tokens' δ, which makes a triangular system.
    queries = queries[:, :, None]
    keys = keys[:, :, None]
    targets = strength * jnp.concatenate([values, decay_from_start * keys], axis=-1)
    solved = _matmul(_unit_lower_inverse(jnp.tril(strength * key_overlaps, -1)), targets)
    base_deltas, read_keys = jnp.split(solved, [sizes.value_dim], axis=-1)
    decay_to_end = pair_decay[..., -1, :, None]
    return _Chunk(
        base_deltas=base_deltas,
        read_keys=read_keys,
        queries=decay_from_start * queries,
        scores=scores,
        keys=decay_to_end * keys,
        decay=decay_from_start[..., -1, 0],
    )


def _apply_chunk(memory: jax.Array, chunk: _Chunk) -> tuple[jax.Array, jax.Array]:
    """Returns the memory after one chunk, and the chunk's outputs, [K, G, tokens, value_dim]."""
    deltas = chunk.base_deltas - contract("kgtd,kgdv->kgtv", chunk.read_keys, memory)
    outputs = contract("kgtd,kgdv->kgtv", chunk.queries, memory)
    outputs += contract("kgts,kgsv->kgtv", chunk.scores, deltas)
    update = contract("kgtd,kgtv->kgdv", chunk.keys, deltas)
    return chunk.decay[..., None, None] * memory + update, outputs


@jax.custom_jvp
def _unit_lower_inverse(lower: jax.Array) -> jax.Array:
    """Returns (I + lower)⁻¹ for a strictly lower triangular matrix.

    It joins the inverses of diagonal blocks in pairs. That takes only matrix products, which suits
    an accelerator, and on a CPU `triangular_solve` can deadlock.
    """
    indices = np.arange(lower.shape[-1])
    # The highest bit of row XOR column is the size of the two blocks that an entry joins.
    row_xor_column = indices[:, None] ^ indices
    inverse = jnp.eye(len(indices)) - jnp.where(row_xor_column == 1, lower, 0)
    for bit in range(1, (len(indices) - 1).bit_length()):
        joining = jnp.where(row_xor_column >> bit == 1, lower, 0)
        inverse -= _matmul(_matmul(inverse, joining), inverse)
    return inverse


_unit_lower_inverse.defjvps(
    lambda tangent, inverse, _: -_matmul(_matmul(inverse, tangent), inverse)
)
