"""The engine's two compiled programs: prefill and decode. Each works on the pool in place."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec

from rljax.devices import sharding
from rljax.models.decoder import Decoder
from rljax.models.kernels import dispatch
from rljax.models.kernels.delta_rule import DeltaRuleInputs, RecurrentStates
from rljax.models.kernels.dispatch import Pages, on_each_device
from rljax.rollout.kv_cache import Pool, constrained, layers_per_part
from rljax.rollout.placement import Placement, RolloutWeights
from rljax.rollout.sampling import SamplingParams, sample

DISPATCH_STEPS = 16  # The most tokens per row in one call. No more than a page holds.
ON_DEVICE = -1  # In place of a token that the host hasn't read.


class Blocks(NamedTuple):
    """Pages' worth of tokens to prefill, from any sequences. Each replica has an equal share."""

    tokens: Any  # [B, page_tokens]
    starts: Any  # [B]: the first position that the cache lacks, or −page_tokens for padding.
    stops: Any  # [B]: the sequence's length, or the same as the start for padding.
    tables: Any  # [B, P]: the sequence's pages.
    cells: Any  # [B]: its cell.


class Rows(NamedTuple):
    """The sequences to decode. Each replica has an equal share."""

    slots: Any  # [B], and out of range for padding.
    tokens: Any  # [B]: the newest token, which is not in the cache yet, or ON_DEVICE.
    positions: Any  # [B]: its position.
    budgets: Any  # [B]: the most tokens to draw in this call.
    keys: Any  # [B, 2]: the response's random key.
    tables: Any  # [B, P]: its pages.
    cells: Any  # [B]: its cell.


class Drawn(NamedTuple):
    counts: Any  # [B]. The others are [B, steps].
    tokens: Any
    logprobs: Any
    entropy: Any


class Decoding(NamedTuple):
    sampling: SamplingParams
    end_tokens: tuple[int, ...]
    steps: int


def rows_to_go_on(live: Any) -> Any:
    """A CPU's dispatch returns once an eighth of its rows have ended, to have them refilled."""
    return live * 7 // 8 + 1


@partial(jax.jit, static_argnums=0, donate_argnums=2)
def prefill(placement: Placement, weights: RolloutWeights, pool: Pool, blocks: Blocks) -> Pool:
    """A layer stores every block before it attends, so one sequence's may share a batch."""
    return _forward(placement, weights, pool, blocks)[1]


@partial(jax.jit, static_argnums=(0, 1), donate_argnums=3)
def decode(
    placement: Placement,
    decoding: Decoding,
    weights: RolloutWeights,
    pool: Pool,
    newest: jax.Array,
    rows: Rows,
) -> tuple[Pool, jax.Array, Drawn]:
    """`newest` has each slot's last drawn token, so a call needn't wait for the one before."""
    spec, count = placement.spec, len(rows.slots)

    def has_ended(tokens: jax.Array) -> jax.Array:
        return jnp.isin(tokens, jnp.array(decoding.end_tokens, jnp.int32))

    def step(carry: tuple) -> tuple:
        index, pool, tokens, live, drawn = carry
        positions = rows.positions + index
        starts = jnp.where(live, positions, -1)
        blocks = Blocks(tokens[:, None], starts, starts + live, rows.tables, rows.cells)
        states, pool = _forward(placement, weights, pool, blocks)
        logits = Decoder(spec, *weights).logits(states[:, 0])
        new = _sample(placement, decoding.sampling, logits, rows.keys, positions)
        columns = (x.at[:, index].set(y) for x, y in zip(drawn[1:], new, strict=True))
        goes_on = live & ~has_ended(new[0]) & (index + 1 < rows.budgets)
        tokens = jnp.where(live, new[0], tokens)
        return index + 1, pool, tokens, goes_on, Drawn(drawn.counts + live, *columns)

    is_continued = rows.tokens == ON_DEVICE
    tokens = jnp.where(is_continued, newest[rows.slots], rows.tokens)
    live = (rows.budgets > 0) & ~(is_continued & has_ended(tokens))
    columns = (jnp.zeros((count, decoding.steps), t) for t in ("int32", "float32", "float32"))
    carry: Any = jnp.int32(0), pool, tokens, live, Drawn(jnp.zeros(count, jnp.int32), *columns)
    if spec.hardware.dispatches_ahead:  # A GPU's host would wait at each test of a condition.
        carry = jax.lax.fori_loop(0, decoding.steps, lambda _, carry: step(carry), carry)
    else:
        least = rows_to_go_on(live.sum())
        carry = jax.lax.while_loop(lambda carry: carry[3].sum() >= least, step, carry)
    _, pool, tokens, _, drawn = carry
    # Every host reads these, to make the same decisions.
    results = newest.at[rows.slots].set(tokens, mode="drop"), drawn
    return pool, *jax.lax.with_sharding_constraint(results, sharding.replicated(spec.mesh))


class _Cached(NamedTuple):
    """The context of tokens whose earlier ones are in the pool."""

    placement: Placement
    blocks: Blocks
    positions: jax.Array

    def attend(
        self, heads: tuple[jax.Array, ...], window: int, cache: Pages, place: Any
    ) -> tuple[jax.Array, Pages]:
        spec, blocks, (queries, keys, values) = self.placement.spec, self.blocks, heads
        tables = blocks.tables * layers_per_part(self.placement, recur=False) + place
        return spec.kernels.attend_paged(
            spec.mesh, queries, keys, values, cache, tables, blocks.starts, window
        )

    def recur(
        self, filters: jax.Array, new: DeltaRuleInputs, cache: RecurrentStates, place: Any
    ) -> tuple[jax.Array, RecurrentStates]:
        spec, blocks, positions = self.placement.spec, self.blocks, self.positions
        cells = blocks.cells * layers_per_part(self.placement, recur=True) + place
        is_new = (blocks.starts[:, None] <= positions) & (positions < blocks.stops[:, None])
        sizes = spec.arch.recurrence
        assert sizes
        return dispatch.cached_delta_rule(
            spec.mesh, spec.kernels, sizes, filters, new, cache, cells, positions, is_new
        )


def _forward(
    placement: Placement, weights: RolloutWeights, pool: Pool, blocks: Blocks
) -> tuple[jax.Array, Pool]:
    spec, size = placement.spec, blocks.tokens.shape[1]
    positions = (blocks.starts - blocks.starts % size)[:, None] + jnp.arange(size)
    context = _Cached(placement, blocks, positions)
    states, pool = Decoder(spec, *weights)(blocks.tokens, positions, context, pool)
    return states, constrained(spec.mesh, pool)


def _sample(
    placement: Placement, sampling: SamplingParams, logits: jax.Array, *per_row: jax.Array
) -> tuple[jax.Array, ...]:
    mesh = placement.spec.mesh
    split = sharding.spec_of(mesh, logits, ("batch", "vocab"))
    across = tuple(name for name in sharding.mesh_axes(split, 1) if mesh.shape[name] > 1)

    def local(logits: jax.Array, keys: jax.Array, positions: jax.Array) -> tuple[jax.Array, ...]:
        keys = jax.random.wrap_key_data(keys, impl="threefry2x32")
        return sample(logits, jax.vmap(jax.random.fold_in)(keys, positions), sampling, across)

    rows = PartitionSpec(split[0])
    return on_each_device(local, mesh, (split, rows, rows), rows)(logits, *per_row)
