"""Draws tokens from logits, with temperature, top-k and top-p, and without sorting.

The logits may be split over devices along the vocabulary. `vocab_axes` then names those mesh axes.
"""

from dataclasses import dataclass

import jax
import jax.numpy as jnp

from rljax import buckets
from rljax.models.kernels.products import MASKED, pad_to

MeshAxes = tuple[str, ...]

_BLOCK = 256  # The vocabulary is searched in blocks of this many tokens.


@dataclass(frozen=True)
class SamplingParams:
    temperature: float = 1.0  # 0 is greedy.
    top_k: int = 0  # 0 is off.
    top_p: float = 1.0


def sample(
    logits: jax.Array, keys: jax.Array, settings: SamplingParams, vocab_axes: MeshAxes = ()
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Draws a token for each row of [B, V] logits, with its one of the [B] keys.

    Under `shard_map`, each device along `vocab_axes` has one span of the vocabulary. The devices
    exchange only sums, and draw the tokens that one device would.

    Returns:
        The tokens, their log-probs and the entropy, each [B]. The last two are after temperature,
        but before top-k and top-p. That is the distribution that the learner scores, so the
        importance ratio starts at 1.
    """
    shard_size = logits.shape[-1]
    vocab_size = shard_size * jax.lax.axis_size(vocab_axes)
    first_id = shard_size * jax.lax.axis_index(vocab_axes) if vocab_axes else 0
    scaled = logits / (settings.temperature or 1.0)
    shifted = scaled - jax.lax.pmax(scaled.max(-1, keepdims=True), vocab_axes)
    masses = jnp.exp(shifted)  # Probabilities up to a factor, of which the largest is 1.
    total = _row_sums(masses, vocab_axes)
    if settings.temperature == 0:
        # Only a device that has the maximum offers its token, and the lowest id wins a tie.
        best = jnp.where(shifted.max(-1) == 0, first_id + shifted.argmax(-1), vocab_size - 1)
        tokens = jax.lax.pmin(best, vocab_axes)
    else:
        kept = masses
        if 0 < settings.top_k < vocab_size:
            kept = jnp.where(kept >= _kth_largest(kept, settings.top_k, vocab_axes), kept, 0)
        if settings.top_p < 1:
            needed = settings.top_p * _row_sums(kept, vocab_axes)
            kept = jnp.where(kept >= _threshold(kept, needed, vocab_axes, weights=kept), kept, 0)
        tokens = _draw(keys, kept, first_id, vocab_axes)
    logprobs = _gather(shifted, tokens[:, None] - first_id, vocab_axes) - jnp.log(total)
    entropy = jnp.log(total) - _row_sums(masses * shifted, vocab_axes) / total
    return tokens.astype(jnp.int32), logprobs[:, 0], entropy[:, 0]


def _draw(
    keys: jax.Array, masses: jax.Array, first_id: jax.Array | int, vocab_axes: MeshAxes
) -> jax.Array:
    """Draws a block and then a token in it: the same distribution from far fewer random numbers."""

    @jax.vmap
    def choose(key: jax.Array, masses: jax.Array) -> jax.Array:
        return jax.random.categorical(key, jnp.maximum(jnp.log(masses), MASKED), mode="high")

    rows, shard_size = masses.shape
    aligned = pad_to(masses, buckets.round_up(shard_size, _BLOCK))
    if vocab_axes:  # A device's span may begin inside a block.
        aligned = jnp.roll(pad_to(aligned, aligned.shape[1] + _BLOCK), first_id % _BLOCK, axis=1)
    block_count = buckets.ceil_div(shard_size * jax.lax.axis_size(vocab_axes), _BLOCK)
    blocks = jnp.arange(block_count)[None]
    local_block_masses = aligned.reshape(rows, -1, _BLOCK).sum(-1)
    block_masses = _gather(local_block_masses, blocks - first_id // _BLOCK, vocab_axes)
    block_keys, token_keys = jax.vmap(jax.random.split, out_axes=1)(keys)
    block_starts = choose(block_keys, block_masses) * _BLOCK
    local_ids = block_starts[:, None] + jnp.arange(_BLOCK) - first_id
    return block_starts + choose(token_keys, _gather(masses, local_ids, vocab_axes))


def _kth_largest(masses: jax.Array, k: int, vocab_axes: MeshAxes) -> jax.Array:
    """Returns each row's k-th largest mass, from one pass over them all.

    The k-th largest of the blocks' maxima is a lower bound. Fewer than k blocks exceed that bound,
    and only those are searched.
    """
    blocks = pad_to(masses, buckets.round_up(masses.shape[1], _BLOCK))
    blocks = blocks.reshape(len(masses), -1, _BLOCK)
    maxima = blocks.max(-1)
    bound = _threshold(maxima, k, vocab_axes)
    exceeding_so_far = jnp.cumsum(maxima > bound, axis=1)
    ranks = jnp.arange(min(k, maxima.shape[1]))
    indices = jnp.sum(exceeding_so_far[:, None] <= ranks[:, None], axis=2)
    candidates = jnp.take_along_axis(blocks, indices[..., None], 1, mode="fill", fill_value=0)
    return jnp.maximum(bound, _threshold(jax.lax.collapse(candidates, 1), k, vocab_axes))


def _threshold(
    masses: jax.Array, needed: jax.Array | int, vocab_axes: MeshAxes, weights: jax.Array | int = 1
) -> jax.Array:
    """Returns the largest value such that the masses at or above it have `needed` weight in all.

    Floats from 0 to 1 are ordered like their 30 low bits, so it is found bit by bit, with no sort.
    """

    def try_bit(index: jax.Array, bits: jax.Array) -> jax.Array:
        raised = bits | (1 << (29 - index))
        weight = _row_sums(jnp.where(masses >= raised.view(jnp.float32), weights, 0), vocab_axes)
        return jnp.where(weight >= needed, raised, bits)

    bits = jax.lax.fori_loop(0, 30, try_bit, jnp.zeros((len(masses), 1), jnp.int32))
    return bits.view(jnp.float32)


def _row_sums(values: jax.Array, vocab_axes: MeshAxes) -> jax.Array:
    """Returns the [B, 1] sums over the whole vocabulary."""
    return jax.lax.psum(values.sum(-1, keepdims=True), vocab_axes)


def _gather(values: jax.Array, local_indices: jax.Array, vocab_axes: MeshAxes) -> jax.Array:
    """Returns each row's values at the indices, from whichever device has them in its range."""
    is_here = (local_indices >= 0) & (local_indices < values.shape[-1])
    found = jnp.take_along_axis(values, local_indices, axis=-1, mode="clip")
    return jax.lax.psum(jnp.where(is_here, found, 0), vocab_axes)
