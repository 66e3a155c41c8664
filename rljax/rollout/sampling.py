"""Drawing tokens from logits."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp

from rljax.models.attention import MASKED

_BLOCK = 256


@dataclass(frozen=True)
class Sampling:
    temperature: float = 1.0  # 0 is greedy.
    top_k: int = 0  # 0 is off.
    top_p: float = 1.0


def sample(
    logits: jax.Array, keys: jax.Array, settings: Sampling
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """[B, V] logits and [B] keys → tokens, their log-probs and the entropy, each [B].

    The log-probs and entropy are after temperature, but before top-k and top-p. That is the
    distribution that the learner scores, so the importance ratio starts at 1.
    """
    logprobs = jax.nn.log_softmax(logits / (settings.temperature or 1.0))
    if settings.temperature == 0:
        tokens = jnp.argmax(logprobs, axis=-1)
    else:
        probs = jnp.exp(logprobs)
        if 0 < settings.top_k < probs.shape[-1]:
            probs = jnp.where(probs >= jax.lax.top_k(probs, settings.top_k)[0][:, -1:], probs, 0)
        if settings.top_p < 1:
            probs = jnp.where(probs >= _nucleus_floor(probs, settings.top_p), probs, 0)
        tokens = jax.vmap(_draw)(keys, probs)
    chosen = jnp.take_along_axis(logprobs, tokens[:, None], axis=-1)[:, 0]
    return tokens.astype(jnp.int32), chosen, -jnp.sum(jnp.exp(logprobs) * logprobs, axis=-1)


def _draw(key: jax.Array, weights: jax.Array) -> jax.Array:
    """Draws a block and then a token in it: the same distribution from far fewer random numbers."""
    blocks = jnp.pad(weights, (0, -len(weights) % _BLOCK)).reshape(-1, _BLOCK)

    def choose(key: jax.Array, weights: jax.Array) -> jax.Array:
        return jax.random.categorical(key, jnp.maximum(jnp.log(weights), MASKED), mode="high")

    block_key, token_key = jax.random.split(key)
    block = choose(block_key, blocks.sum(axis=1))
    return block * _BLOCK + choose(token_key, blocks[block])


def _nucleus_floor(probs: jax.Array, top_p: float) -> jax.Array:
    """The largest value such that the probabilities at or above it hold `top_p` of the mass.

    Positive floats are ordered like their bits, so it is found bit by bit, with no sort.
    """
    needed = top_p * probs.sum(axis=-1, keepdims=True)

    def try_bit(index: jax.Array, bits: jax.Array) -> jax.Array:
        raised = bits | (1 << (29 - index))
        mass = jnp.sum(jnp.where(probs >= raised.view(jnp.float32), probs, 0), -1, keepdims=True)
        return jnp.where(mass >= needed, raised, bits)

    return jax.lax.fori_loop(0, 30, try_bit, jnp.zeros(needed.shape, jnp.int32)).view(jnp.float32)
