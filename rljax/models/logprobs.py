"""Token log-probs and entropy, computed in tiles so that a batch's full logits never exist.

The vocabulary is cut finely and the tokens coarsely, since each pass over the vocabulary adds to
the whole head's gradient. The backward pass recomputes each tile from its tokens' log-sum-exp. Only
a CPU's short rows keep them instead.
"""

from functools import partial

import jax
import jax.numpy as jnp

from rljax import buckets
from rljax.devices import sharding
from rljax.models.decoder import Decoder
from rljax.models.kernels.products import MASKED, contract
from rljax.models.spec import ModelSpec

VOCAB_TILES = 16
TILE_TOKENS = 2048
_NO_MASS = -1e4  # A log-prob whose probability is exactly 0.

Pair = tuple[jax.Array, jax.Array]


def token_logprobs(
    decoder: Decoder,
    states: jax.Array,
    targets: jax.Array,
    temperature: float,
    *,
    with_entropy: bool = True,
) -> tuple[jax.Array, jax.Array]:
    """Log-probs of [B, T] targets and the entropy at each, from [B, T, width] final states.

    Without `with_entropy`, the entropy is left at 0.
    """
    spec, (rows, length) = decoder.spec, targets.shape
    chunk = next(n for n in range(min(length, TILE_TOKENS), 0, -1) if length % n == 0)
    shards = sharding.shard_count(spec.mesh, "vocab")
    shards = 1 if spec.arch.vocab_size % shards else shards
    head = decoder.head[...].astype(spec.dtype).reshape(shards, -1, spec.arch.width)

    def split(x: jax.Array) -> jax.Array:
        parts = x.reshape(rows, -1, chunk, *x.shape[2:]).swapaxes(0, 1)
        parts = parts.reshape(-1, rows * chunk, *x.shape[2:])
        return sharding.constrain(parts, spec.mesh, (None, "batch", None)[: x.ndim])

    def join(x: jax.Array) -> jax.Array:
        return x.reshape(-1, rows, chunk).swapaxes(0, 1).reshape(rows, length)

    scaled = (states / temperature).astype(spec.dtype)
    logprobs, entropy = _score(spec, with_entropy, head, split(scaled), split(targets))
    return join(logprobs), join(entropy)


def keeps_logits(spec: ModelSpec, tokens: int) -> bool:
    """They then take no more room than the head and its gradient."""
    return spec.hardware.is_cpu and tokens <= 2 * spec.arch.width


def _tile(
    spec: ModelSpec,
    head: jax.Array,
    states: jax.Array,
    index: jax.Array,
    kept: jax.Array | None = None,
) -> tuple[jax.Array, jax.Array, jax.Array, jax.Array]:
    """A tile's first row in each shard, its weights, its ids, and its [shards, size, N] logits."""
    shards, per_shard, _ = head.shape
    size = buckets.ceil_div(per_shard, VOCAB_TILES)
    first = jnp.minimum(index * size, per_shard - size)  # The last may overlap the one before.
    weights = jax.lax.dynamic_slice_in_dim(head, first, size, axis=1)
    places = first + jnp.arange(size)[:, None]
    ids = jnp.where(
        places < index * size, -1, jnp.arange(shards)[:, None, None] * per_shard + places
    )
    if kept is not None:
        return first, weights, ids, kept[index]
    known = (ids >= 0) & (ids < spec.vocab_limit)
    return first, weights, ids, jnp.where(known, contract("svd,nd->svn", weights, states), MASKED)


@partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _score(
    spec: ModelSpec, with_entropy: bool, head: jax.Array, states: jax.Array, targets: jax.Array
) -> Pair:
    """States are [chunks, N, width], and targets and results [chunks, N]."""
    return _score_forward(spec, with_entropy, head, states, targets)[0]


def _score_forward(
    spec: ModelSpec, with_entropy: bool, head: jax.Array, states: jax.Array, targets: jax.Array
) -> tuple[Pair, tuple]:
    keeps = keeps_logits(spec, targets.size)
    # It is gathered once, and by rows: gathering its columns would take a second, transposed copy.
    head = sharding.constrain(head, spec.mesh, ("vocab", "embed", None))
    head = sharding.constrain(head, spec.mesh, ("vocab", None, None))

    def summarize(chunk: Pair, index: jax.Array) -> tuple:
        *_, ids, logits = _tile(spec, head, chunk[0], index)
        peak = logits.max(axis=1)
        shifted = logits - peak[:, None]
        masses, ones = jnp.exp(shifted), jnp.ones(logits.shape[1])
        chosen = jnp.where(ids == chunk[1], logits, 0.0)
        # A CPU sums over a middle axis five times as fast by a product.
        sums = (contract("v,svn->sn", ones, x) for x in (masses, masses * shifted, chosen))
        return peak, *sums, logits if keeps else None

    def score(chunk: Pair) -> tuple:
        peaks, masses, moments, chosen, kept = jax.lax.map(
            partial(summarize, chunk), jnp.arange(VOCAB_TILES)
        )
        log_total = jax.nn.logsumexp(peaks, axis=(0, 1), b=masses)
        offsets = peaks - log_total
        entropy = -jnp.sum(jnp.exp(offsets) * (moments + masses * offsets), axis=(0, 1))
        entropy = entropy if with_entropy else jnp.zeros_like(log_total)
        return chosen.sum(axis=(0, 1)) - log_total, entropy, log_total, kept

    logprobs, entropy, log_total, kept = jax.lax.map(score, (states, targets))
    return (logprobs, entropy), (head, states, targets, log_total, entropy, kept)


def _score_backward(spec: ModelSpec, with_entropy: bool, saved: tuple, cotangents: Pair) -> tuple:
    head, *per_token = saved

    def shared_out(dhead: jax.Array) -> jax.Array:
        return sharding.constrain(dhead, spec.mesh, ("vocab", None, "embed"))

    def add_chunk(dhead: jax.Array, chunk: tuple) -> Pair:
        states, targets, log_total, entropy, kept, dlogprobs, dentropy = chunk

        def add_tile(index: jax.Array, totals: Pair) -> Pair:
            first, weights, ids, logits = _tile(spec, head, states, index, kept)
            logprobs = logits - log_total
            pull = dlogprobs
            if with_entropy:
                pull += dentropy * (jnp.maximum(logprobs, _NO_MASS) + entropy)
            dlogits = jnp.where(ids == targets, dlogprobs, 0.0) - jnp.exp(logprobs) * pull
            dweights = shared_out(contract("svn,nd->svd", dlogits, states))
            dweights += jax.lax.dynamic_slice_in_dim(totals[0], first, weights.shape[1], axis=1)
            dstates = totals[1] + contract("sdv,svn->dn", weights.mT, dlogits.astype(head.dtype))
            return jax.lax.dynamic_update_slice_in_dim(totals[0], dweights, first, axis=1), dstates

        zeros = jnp.zeros_like(states.T, jnp.float32)
        dhead, dstates = jax.lax.fori_loop(0, VOCAB_TILES, add_tile, (dhead, zeros))
        return shared_out(dhead), dstates.T.astype(states.dtype)

    zeros = shared_out(jnp.zeros_like(head, jnp.float32))
    dhead, dstates = jax.lax.scan(add_chunk, zeros, (*per_token, *cotangents))
    return dhead.astype(head.dtype), dstates, None


_score.defvjp(_score_forward, _score_backward)
