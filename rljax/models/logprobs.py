"""Token log-probs and entropy, computed in chunks so that the full logits never exist."""

import jax
import jax.numpy as jnp

from rljax import sharding
from rljax.models.decoder import Decoder


def entropy_of(logprobs: jax.Array) -> jax.Array:
    return -jnp.sum(jnp.exp(logprobs) * logprobs, axis=-1)


def token_logprobs(
    decoder: Decoder, states: jax.Array, targets: jax.Array, temperature: float
) -> tuple[jax.Array, jax.Array]:
    """Log-probs of [B, T] targets and the entropy at each, from [B, T, width] final states."""
    rows, length = targets.shape
    rows_per_device = max(rows // sharding.shard_count(decoder.spec.mesh, "batch"), 1)
    # Every chunk adds to the whole head's gradient, so long rows take larger chunks.
    tokens = min(max(rows_per_device * length // 16, 128), 1024)
    chunk = next(n for n in range(max(tokens // rows_per_device, 1), 0, -1) if length % n == 0)

    @jax.checkpoint
    def score(part: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        logprobs = jax.nn.log_softmax(decoder.logits(part[0] / temperature))
        is_target = part[1][..., None] == jnp.arange(logprobs.shape[-1])
        return jnp.sum(jnp.where(is_target, logprobs, 0.0), axis=-1), entropy_of(logprobs)

    def split(x: jax.Array) -> jax.Array:
        return x.reshape(rows, -1, chunk, *x.shape[2:]).swapaxes(0, 1)

    logprobs, entropy = jax.lax.map(score, (split(states), split(targets)))
    return logprobs.swapaxes(0, 1).reshape(rows, -1), entropy.swapaxes(0, 1).reshape(rows, -1)
