"""The engine's two compiled programs: prefill and decode."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from rljax import sharding
from rljax.models import attention
from rljax.models.decoder import Decoder, ModelSpec
from rljax.models.weights import Params
from rljax.rollout import cache
from rljax.rollout.cache import KeysValues, Pool
from rljax.rollout.sampling import Sampling, sample

PREFIX_AXES = (None, None, "heads", None, None)
DISPATCH_STEPS = 16  # The most tokens per row in one call. No more than a page holds.

Dense = tuple[jax.Array, jax.Array]  # Keys and values, each [layers, kv_heads, tokens, head_dim].


class Weights(NamedTuple):
    stacked: Params
    layers: tuple[Params, ...] = ()  # The same again, where decoding is unrolled.


class Rows(NamedTuple):
    """The sequences being decoded."""

    tokens: Any  # [B]: the newest token, which is not in the cache yet.
    positions: Any  # [B]: its position.
    remaining: Any  # [B]: tokens still allowed. 0 for a row that has ended, and for padding.
    keys: Any  # [B, 2]: the response's random key.
    pages: Any  # [B, 2]: the page that holds `positions`, and the one after.


class Drawn(NamedTuple):
    """Each is [B, DISPATCH_STEPS]."""

    tokens: Any
    logprobs: Any
    entropy: Any


def rows_to_go_on(live: int) -> int:
    """A dispatch returns once an eighth of its rows have ended, to have their slots refilled."""
    return live * 7 // 8 + 1


def prefill_chunk(capacity: int, page_tokens: int) -> int:
    return max(2 * page_tokens, min(capacity // 4, 256))


@partial(jax.jit, static_argnums=0)
def prefill(
    spec: ModelSpec, params: Params, prefix: KeysValues, tokens: jax.Array, first: int, stop: int
) -> KeysValues:
    """Fills in chunks `first` to `stop` of one sequence, whose tokens are padded to capacity."""
    decoder = Decoder(spec, params)
    layers, pages, kv_heads, page_tokens, head_dim = prefix.values.shape
    capacity = pages * page_tokens
    chunk = prefill_chunk(capacity, page_tokens)

    def fill(index: jax.Array, dense: Dense) -> Dense:
        positions = index * chunk + jnp.arange(chunk)
        visible = jnp.arange(capacity) <= positions[None, :, None]

        def attend(
            q: jax.Array, k: jax.Array, v: jax.Array, dense: Dense, layer: jax.Array
        ) -> tuple[jax.Array, Dense]:
            keys, values = (
                jax.lax.dynamic_update_slice(x, new.swapaxes(1, 2), (layer, 0, index * chunk, 0))
                for x, new in zip(dense, (k, v), strict=True)
            )
            mixed = attention.attend(q, keys[layer, None], values[layer, None], visible)
            return mixed, (keys, values)

        return decoder(tokens[positions][None], positions[None], attend, dense)[1]

    def unpaged(x: jax.Array) -> jax.Array:
        return x.swapaxes(1, 2).reshape(layers, kv_heads, capacity, head_dim)

    def paged(x: jax.Array) -> jax.Array:
        return x.reshape(layers, kv_heads, pages, page_tokens, head_dim).swapaxes(1, 2)

    dense = (unpaged(prefix.keys.mT), unpaged(prefix.values))
    keys, values = jax.lax.fori_loop(first, stop, fill, dense)
    return cache.constrain(spec, KeysValues(paged(keys).mT, paged(values)), PREFIX_AXES)


@partial(jax.jit, static_argnums=0)
def doubled(spec: ModelSpec, prefix: KeysValues) -> KeysValues:
    longer = jax.tree.map(lambda x: jnp.concatenate([x, jnp.zeros_like(x)], axis=1), prefix)
    return cache.constrain(spec, longer, PREFIX_AXES)


@partial(jax.jit, static_argnums=(0, 1, 2), donate_argnums=4)
def decode(
    spec: ModelSpec,
    sampling: Sampling,
    end_tokens: tuple[int, ...],
    weights: Weights,
    pool: Pool,
    layout: tuple[jax.Array, jax.Array],
    rows: Rows,
    max_steps: int,
    min_live: int,
) -> tuple[Pool, Rows, Drawn]:
    """Decodes up to `max_steps` tokens per row, but stops once fewer than `min_live` rows run."""
    decoder = Decoder(spec, *weights)
    _, pool_size, _, page_tokens, _ = pool[0].values.shape
    first_page = rows.positions // page_tokens
    keys = jax.random.wrap_key_data(rows.keys, impl="threefry2x32")
    Carry = tuple[jax.Array, Pool, Rows, Drawn]

    def step(carry: Carry) -> Carry:
        index, pool, rows, drawn = carry
        live = rows.remaining > 0
        page = jnp.where(
            rows.positions // page_tokens == first_page, rows.pages[:, 0], rows.pages[:, 1]
        )
        page, offset = jnp.where(live, page, pool_size), rows.positions % page_tokens

        def attend(
            q: jax.Array, k: jax.Array, v: jax.Array, part: KeysValues, layer: Any
        ) -> tuple[jax.Array, KeysValues]:
            written = KeysValues(
                part.keys.at[layer, page, :, :, offset].set(k[:, 0], mode="drop"),
                part.values.at[layer, page, :, offset].set(v[:, 0], mode="drop"),
            )
            written = cache.constrain(spec, written)
            mixed = cache.attend_pages(q[:, 0], written, layer, *layout, rows.positions)
            return mixed[:, None], written

        inputs = rows.tokens[:, None], rows.positions[:, None], attend
        states, written = decoder(*inputs, pool if weights.layers else pool[0])
        pool = written if weights.layers else (written,)
        step_keys = jax.vmap(jax.random.fold_in)(keys, rows.positions)
        new = Drawn(*sample(decoder.logits(states[:, 0]), step_keys, sampling))
        ended = jnp.isin(new.tokens, jnp.array(end_tokens, jnp.int32))
        rows = rows._replace(
            tokens=jnp.where(live, new.tokens, rows.tokens),
            positions=rows.positions + live,
            remaining=jnp.where(live & ~ended, rows.remaining - 1, 0),
        )
        return index + 1, pool, rows, jax.tree.map(lambda x, y: x.at[:, index].set(y), drawn, new)

    def goes_on(carry: Carry) -> jax.Array:
        return (carry[0] < max_steps) & (jnp.sum(carry[2].remaining > 0) >= min_live)

    shape = (len(rows.tokens), DISPATCH_STEPS)
    drawn = Drawn(jnp.zeros(shape, jnp.int32), *(jnp.zeros(shape, jnp.float32) for _ in range(2)))
    _, pool, rows, drawn = jax.lax.while_loop(goes_on, step, (jnp.int32(0), pool, rows, drawn))
    # Every host reads these, to make the same decisions.
    rows, drawn = jax.lax.with_sharding_constraint((rows, drawn), sharding.replicated(spec.mesh))
    return cache.constrain(spec, pool), rows, drawn
