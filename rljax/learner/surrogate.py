"""The contract of a loss plug-in: what it may name, what it returns, and how it is called."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from rljax import plugins
from rljax.errors import RljaxError
from rljax.plugins import Plugin, check_shape, split_metrics

# Each is [B, T]. A loss may also name `step`, and any other column of the responses.
ARRAYS: dict[str, Any] = {
    **dict.fromkeys(("logprobs", "old_logprobs", "sampler_logprobs", "ref_logprobs"), np.float32),
    **dict.fromkeys(("entropy", "advantages"), np.float32),
    **dict.fromkeys(("mask", "positive"), np.bool_),
    **dict.fromkeys(("token_ids", "versions"), np.int32),
}
_TRIAL_RESPONSES = 3
_TRIAL_STEPS = (1, 100_000)  # A term may begin only after a warm-up.
_ACROSS_RESPONSES = (
    "takes a statistic across responses, but a loss is given each response alone. For a "
    "response's own, reduce along the last axis: x.sum(-1, keepdims=True). For the whole batch's, "
    "take it in an advantage function, which may name `mask`, `entropy` and `sampler_logprobs` and "
    "return [P, G, T]. loss.aggregation does the division by the batch's tokens."
)
_RANDOM_NUMBERS = (
    "draws random numbers by place, but a loss is given each response alone, so all would get the "
    "same. Give each its own key: jax.vmap(lambda ids: jax.random.uniform("
    "jax.random.fold_in(key, ids.sum()), ids.shape))(token_ids). It must also take no statistic "
    "across responses."
)

Losses = tuple[jax.Array, dict[str, jax.Array]]


class Surrogate:
    """Making one traces the plug-in, so that a fault in it shows before any rollout.

    Attributes:
        columns: the dtypes of the responses' further columns that it names.
        skips_zero_advantages: it has no gradient where the advantage is 0.
    """

    def __init__(
        self, plugin: Plugin, width: int, columns: Mapping[str, Any], skips_zero_advantages: bool
    ) -> None:
        self.plugin, self.label, self.names = plugin, plugin.label, plugin.names
        self.columns = {name: columns[name] for name in sorted(self.names & columns.keys())}
        self.skips_zero_advantages = skips_zero_advantages
        if not self.names & {"logprobs", "entropy"}:
            raise RljaxError(f"{self.label} names neither logprobs nor entropy, so it can't train.")
        self._shape = (_TRIAL_RESPONSES + (width == _TRIAL_RESPONSES), width)
        dtypes = ARRAYS | self.columns
        self._shapes = {name: jax.ShapeDtypeStruct(self._shape, dtypes[name]) for name in dtypes}
        _, metrics = jax.eval_shape(self._checked, self._shapes, 1)
        self.metrics = tuple(metrics)

    def __call__(self, arrays: dict[str, jax.Array], step: jax.Array) -> Losses:
        """One response at a time, so the result can't depend on which were packed together."""
        results = jax.vmap(lambda row: self._checked(row, step))(
            {name: x[:, None] for name, x in arrays.items()}
        )
        return jax.tree.map(lambda x: x[:, 0], results)

    def check_responses_are_independent(self) -> None:
        """Refuses a loss that gives made-up responses other results together than alone."""

        def with_gradient(call: Callable, arrays: dict[str, jax.Array], step: jax.Array) -> tuple:
            def total(scores: dict[str, jax.Array]) -> tuple[jax.Array, Losses]:
                losses, metrics = call(arrays | scores, step)
                return losses.sum(where=arrays["mask"]), (losses, metrics)

            scores = {name: arrays[name] for name in ("logprobs", "entropy")}
            gradient, (losses, metrics) = jax.grad(total, has_aux=True)(scores)
            return [losses, *gradient.values()], metrics

        def both_ways(arrays: dict[str, jax.Array], step: jax.Array) -> tuple:
            return with_gradient(self._checked, arrays, step), with_gradient(self, arrays, step)

        arrays = self._made_up_responses()
        traced, shapes = jax.make_jaxpr(both_ways, return_shape=True)(arrays, 1)
        # A loss may print or record what it is given, and these values would mislead its author.
        silent = [eqn for eqn in traced.jaxpr.eqns if eqn.outvars or not eqn.effects]
        program = traced.jaxpr.replace(eqns=silent)
        run = jax.jit(functools.partial(jax.core.eval_jaxpr, program, traced.consts))
        fault = _RANDOM_NUMBERS if "random_bits" in str(program) else _ACROSS_RESPONSES
        for step in _TRIAL_STEPS:
            results = run(*jax.tree.leaves(arrays), step)
            together, alone = jax.tree.unflatten(jax.tree.structure(shapes), results)
            if not _agree(together[0], alone[0], arrays["mask"]):
                raise RljaxError(f"{self.label} {fault}")
            for name in self.metrics:
                if not _agree(together[1][name], alone[1][name], arrays["mask"]):
                    raise RljaxError(f"{self.label}, in its metric {name!r}, {fault}")

    def _made_up_responses(self) -> dict[str, Any]:
        """Returns responses that differ in their lengths and in every column."""
        rng = np.random.default_rng(0)
        count, width = self._shape
        lengths = np.linspace(width, 1, count, endpoint=False).astype(int)
        mask = np.arange(width) < lengths[:, None]
        # The responses' sizes differ so much that any threshold on a mean falls between them.
        scale = np.geomspace(1e-3, 8, count)[:, None]
        arrays = {}
        for name, shape in self._shapes.items():
            values: np.ndarray = scale * rng.uniform(0.1, 1, self._shape)
            if shape.dtype == np.bool_:
                values = values > 1
            elif name.endswith("logprobs"):
                values = -values
            elif name == "advantages":
                values = np.resize([1.0, -1.0, 2.0], (count, 1))
            arrays[name] = (values * mask).astype(shape.dtype)
        return arrays | {"mask": mask}

    def _checked(self, arrays: dict[str, jax.Array], step: jax.Array | int) -> Losses:
        label, shape = self.label, arrays["mask"].shape
        losses, metrics = split_metrics(label, self.plugin(**arrays, step=step))
        check_shape(label, "each token's loss", losses, "[B, T]", shape)
        plugins.check_metric_names(label, metrics.keys() - plugins.LOSS_METRICS)
        for name, values in metrics.items():
            check_shape(label, f"the metric {name!r}", values, "[B, T]", shape)
        return jax.tree.map(lambda x: jnp.asarray(x, jnp.float32), (losses, metrics))


def _agree(one: Any, other: Any, mask: np.ndarray) -> bool:
    close = np.isclose(one, other, rtol=1e-3, atol=1e-5, equal_nan=True)
    return bool(close.all(where=mask))
