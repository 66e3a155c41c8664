"""The learner's programs. Each works through a stack of micro-batches in one dispatch."""

from functools import partial

import jax
import jax.numpy as jnp

from rljax.devices import sharding
from rljax.learner.objective import Arrays, Context, Stats
from rljax.learner.packing import Batch
from rljax.learner.settings import AnyObjective
from rljax.models.decoder import constrain_params
from rljax.models.layout import UNSTACKED
from rljax.models.spec import ModelSpec
from rljax.models.weights import Params, abstract_params


def abstract_totals(objective: AnyObjective) -> tuple[Params, Stats]:
    spec = objective.spec
    stats = Stats.filled(objective.metrics, sharding.abstract(spec.mesh, (), "float32"))
    return abstract_params(spec.trained, spec.mesh), stats  # type: ignore[return-value]


@partial(jax.jit, static_argnums=0, donate_argnums=1)
def accumulate(
    objective: AnyObjective,
    totals: tuple[Params, Stats],
    params: Params,
    context: Context,
    stacked: Batch,
    starts: jax.Array | None,
    depth: int,
) -> tuple[Params, Stats]:
    """The micro-batches' working memory is allocated once."""
    spec = objective.spec

    def add(index: jax.Array, totals: tuple[Params, Stats]) -> tuple[Params, Stats]:
        batch, start = _micro_batch(spec, stacked, index), None if starts is None else starts[index]
        by_layer = {name: x for name, x in totals[0].items() if name not in UNSTACKED}
        grads, stats = objective.gradient(params, context, batch, start, by_layer)
        grads |= {name: grads[name] + totals[0][name] for name in UNSTACKED if name in grads}
        return constrain_params(spec, grads), totals[1].merge(stats)

    grads, stats = jax.lax.fori_loop(0, depth, add, totals)
    stats = jax.tree.map(lambda x: sharding.constrain(x, spec.mesh, ()), stats)
    return constrain_params(spec, grads), stats


@partial(jax.jit, static_argnums=0)
def score_all(objective: AnyObjective, params: Params, stacked: Batch, depth: int) -> Arrays:
    def fill(index: jax.Array, results: Arrays) -> Arrays:
        scores = objective.score(params, _micro_batch(objective.spec, stacked, index))
        return jax.tree.map(lambda all_, one: all_.at[index].set(one), results, scores)

    zeros = jnp.zeros_like(stacked.tokens, jnp.float32)
    return jax.lax.fori_loop(0, depth, fill, dict.fromkeys(objective.scores, zeros))


def _micro_batch(spec: ModelSpec, stacked: Batch, index: jax.Array) -> Batch:
    return jax.tree.map(lambda x: sharding.constrain(x[index], spec.mesh, ("batch", None)), stacked)
