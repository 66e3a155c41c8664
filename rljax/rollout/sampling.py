"""Drawing tokens from logits, which may be split over devices along the vocabulary."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp

from rljax import buckets
from rljax.models.kernels.products import MASKED, pad_to

_BLOCK = 256

MeshAxes = tuple[str, ...]


@dataclass(frozen=True)
class SamplingParams:
    temperature: float = 1.0  # 0 is greedy.
    top_k: int = 0  # 0 is off.
    top_p: float = 1.0


def sample(
    logits: jax.Array, keys: jax.Array, settings: SamplingParams, across: MeshAxes = ()
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """[B, V] logits and [B] keys → tokens, their log-probs and the entropy, each [B].

    The log-probs and entropy are after temperature, but before top-k and top-p. That is the
    distribution that the learner scores, so the importance ratio starts at 1.

    Under `shard_map`, each device `across` those axes has its own span of the vocabulary. They
    exchange only sums, and draw the tokens that one device would.
    """
    size, shards = logits.shape[-1], jax.lax.axis_size(across)
    first = size * jax.lax.axis_index(across) if across else 0
    scaled = logits / (settings.temperature or 1.0)
    shifted = scaled - jax.lax.pmax(scaled.max(-1, keepdims=True), across)
    masses = jnp.exp(shifted)
    total = _total(masses, across)
    if settings.temperature == 0:
        best = jnp.where(shifted.max(-1) == 0, first + shifted.argmax(-1), size * shards - 1)
        tokens = jax.lax.pmin(best, across)
    else:
        kept = masses
        if 0 < settings.top_k < size * shards:
            kept = jnp.where(kept >= _kth_largest(kept, settings.top_k, across), kept, 0)
        if settings.top_p < 1:
            needed = settings.top_p * _total(kept, across)
            kept = jnp.where(kept >= _threshold(kept, needed, across, weights=kept), kept, 0)
        tokens = _draw(keys, kept, first, across)
    logprobs = _pick(shifted, tokens[:, None] - first, across) - jnp.log(total)
    entropy = jnp.log(total) - _total(masses * shifted, across) / total
    return tokens.astype(jnp.int32), logprobs[:, 0], entropy[:, 0]


def _total(x: jax.Array, across: MeshAxes) -> jax.Array:
    return jax.lax.psum(x.sum(-1, keepdims=True), across)


def _pick(x: jax.Array, places: jax.Array, across: MeshAxes) -> jax.Array:
    """Each row's values at those places, from whichever device has them."""
    is_here = (places >= 0) & (places < x.shape[-1])
    found = jnp.take_along_axis(x, places, axis=-1, mode="clip")
    return jax.lax.psum(jnp.where(is_here, found, 0), across)


def _draw(
    keys: jax.Array, weights: jax.Array, first: jax.Array | int, across: MeshAxes
) -> jax.Array:
    """Draws a block and then a token in it: the same distribution from far fewer random numbers."""

    @jax.vmap
    def choose(key: jax.Array, weights: jax.Array) -> jax.Array:
        return jax.random.categorical(key, jnp.maximum(jnp.log(weights), MASKED), mode="high")

    rows, size = weights.shape
    aligned = pad_to(weights, buckets.round_up(size, _BLOCK))
    if across:  # A device's span may begin inside a block.
        aligned = jnp.roll(pad_to(aligned, aligned.shape[1] + _BLOCK), first % _BLOCK, axis=1)
    blocks = jnp.arange(buckets.ceil_div(size * jax.lax.axis_size(across), _BLOCK))[None]
    sums = _pick(aligned.reshape(rows, -1, _BLOCK).sum(-1), blocks - first // _BLOCK, across)
    block_keys, token_keys = jax.vmap(jax.random.split, out_axes=1)(keys)
    starts = choose(block_keys, sums) * _BLOCK
    places = starts[:, None] + jnp.arange(_BLOCK) - first
    return starts + choose(token_keys, _pick(weights, places, across))


def _kth_largest(masses: jax.Array, k: int, across: MeshAxes) -> jax.Array:
    """Returns each row's k-th largest mass, from one pass over them all.

    It is no less than the k-th largest of the blocks' maxima, and fewer than k blocks exceed that.
    """
    blocks = pad_to(masses, buckets.round_up(masses.shape[1], _BLOCK))
    blocks = blocks.reshape(len(masses), -1, _BLOCK)
    maxima = blocks.max(-1)
    floor = _threshold(maxima, k, across)
    exceeding_so_far = jnp.cumsum(maxima > floor, axis=1)
    ranks = jnp.arange(min(k, maxima.shape[1]))
    indices = jnp.sum(exceeding_so_far[:, None] <= ranks[:, None], axis=2)
    candidates = jnp.take_along_axis(blocks, indices[..., None], 1, mode="fill", fill_value=0)
    return jnp.maximum(floor, _threshold(jax.lax.collapse(candidates, 1), k, across))


def _threshold(
    masses: jax.Array, needed: jax.Array | int, across: MeshAxes, weights: jax.Array | int = 1
) -> jax.Array:
    """Returns the largest value such that the masses at or above it have `needed` weight in all.

    Floats from 0 to 1 are ordered like their 30 low bits, so it is found bit by bit, with no sort.
    """

    def try_bit(index: jax.Array, bits: jax.Array) -> jax.Array:
        raised = bits | (1 << (29 - index))
        weight = _total(jnp.where(masses >= raised.view(jnp.float32), weights, 0), across)
        return jnp.where(weight >= needed, raised, bits)

    bits = jax.lax.fori_loop(0, 30, try_bit, jnp.zeros((len(masses), 1), jnp.int32))
    return bits.view(jnp.float32)
