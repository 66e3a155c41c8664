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

# The [B, T] arrays that a loss may name. It may also name `step`, and the responses' other columns.
ARRAYS: dict[str, Any] = {
    "logprobs": np.float32,
    "old_logprobs": np.float32,
    "sampler_logprobs": np.float32,
    "ref_logprobs": np.float32,
    "entropy": np.float32,
    "advantages": np.float32,
    "mask": np.bool_,
    "positive": np.bool_,
    "token_ids": np.int32,
    "versions": np.int32,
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

Losses = tuple[jax.Array, dict[str, jax.Array]]  # Each token's loss and metrics, all [B, T].


class Surrogate:
    """A loss plug-in, such as PPO's clipped surrogate, with checks on what it returns.

    Making one traces the plug-in, so that a fault in it shows before any rollout.

    Args:
        width: the most tokens in a response.
        columns: the dtypes of the responses' columns beyond `ARRAYS`.
        skips_zero_advantages: the loss has no gradient where the advantage is 0.

    Attributes:
        names: the arguments that the plug-in names.
        columns: those of the given columns that it names.
        metrics: the names of the metrics that it returns.
    """

    def __init__(
        self, plugin: Plugin, width: int, columns: Mapping[str, Any], skips_zero_advantages: bool
    ) -> None:
        self.plugin = plugin
        self.label = plugin.label
        self.names = plugin.names
        self.columns = {name: columns[name] for name in sorted(self.names & columns.keys())}
        self.skips_zero_advantages = skips_zero_advantages
        if not self.names & {"logprobs", "entropy"}:
            raise RljaxError(f"{self.label} names neither logprobs nor entropy, so it can't train.")
        # B must differ from T, or a result with its axes mixed up would pass for [B, T].
        responses = _TRIAL_RESPONSES + 1 if width == _TRIAL_RESPONSES else _TRIAL_RESPONSES
        self._trial_shape = (responses, width)
        self._trial_arrays = {
            name: jax.ShapeDtypeStruct(self._trial_shape, dtype)
            for name, dtype in (ARRAYS | self.columns).items()
        }
        _, metrics = jax.eval_shape(self._call_on_batch, self._trial_arrays, 1)
        self.metrics = tuple(metrics)

    def __call__(self, arrays: dict[str, jax.Array], step: jax.Array) -> Losses:
        """Returns each token's loss and metrics, for [B, T] arrays.

        The plug-in sees one response at a time, so the result can't depend on the packing.
        """
        batches_of_one = {name: array[:, None] for name, array in arrays.items()}
        results = jax.vmap(lambda response: self._call_on_batch(response, step))(batches_of_one)
        return jax.tree.map(lambda result: result[:, 0], results)

    def check_responses_are_independent(self) -> None:
        """Raises if made-up responses get different results in one batch than one at a time."""

        def with_gradient(call: Callable, arrays: dict[str, jax.Array], step: jax.Array) -> tuple:
            def total(scores: dict[str, jax.Array]) -> tuple[jax.Array, Losses]:
                losses, metrics = call(arrays | scores, step)
                return losses.sum(where=arrays["mask"]), (losses, metrics)

            scores = {name: arrays[name] for name in ("logprobs", "entropy")}
            gradient, (losses, metrics) = jax.grad(total, has_aux=True)(scores)
            return [losses, *gradient.values()], metrics

        def both_ways(arrays: dict[str, jax.Array], step: jax.Array) -> tuple:
            together = with_gradient(self._call_on_batch, arrays, step)
            alone = with_gradient(self, arrays, step)
            return together, alone

        arrays = self._made_up_responses()
        traced, shapes = jax.make_jaxpr(both_ways, return_shape=True)(arrays, 1)
        # A loss may print or record what it is given, and these values would mislead its author.
        without_prints = [eqn for eqn in traced.jaxpr.eqns if eqn.outvars or not eqn.effects]
        program = traced.jaxpr.replace(eqns=without_prints)
        run = jax.jit(functools.partial(jax.core.eval_jaxpr, program, traced.consts))
        fault = _RANDOM_NUMBERS if "random_bits" in str(program) else _ACROSS_RESPONSES
        for step in _TRIAL_STEPS:
            results = run(*jax.tree.leaves(arrays), step)
            together, alone = jax.tree.unflatten(jax.tree.structure(shapes), results)
            losses_together, metrics_together = together
            losses_alone, metrics_alone = alone
            if not _agree(losses_together, losses_alone, arrays["mask"]):
                raise RljaxError(f"{self.label} {fault}")
            for name in self.metrics:
                if not _agree(metrics_together[name], metrics_alone[name], arrays["mask"]):
                    raise RljaxError(f"{self.label}, in its metric {name!r}, {fault}")

    def _made_up_responses(self) -> dict[str, Any]:
        """Returns responses that differ in their lengths and in every column."""
        rng = np.random.default_rng(0)
        count, width = self._trial_shape
        lengths = np.linspace(width, 1, count, endpoint=False).astype(int)
        mask = np.arange(width) < lengths[:, None]
        # The responses' sizes differ so much that any threshold on a mean falls between them.
        scale = np.geomspace(1e-3, 8, count)[:, None]
        arrays = {}
        for name, like in self._trial_arrays.items():
            values: np.ndarray = scale * rng.uniform(0.1, 1, self._trial_shape)
            if like.dtype == np.bool_:
                values = values > 1
            elif name.endswith("logprobs"):
                values = -values
            elif name == "advantages":
                values = np.resize([1.0, -1.0, 2.0], (count, 1))
            arrays[name] = (values * mask).astype(like.dtype)
        return arrays | {"mask": mask}

    def _call_on_batch(self, arrays: dict[str, jax.Array], step: jax.Array | int) -> Losses:
        """Calls the plug-in once, and checks the shapes and names of its results."""
        label = self.label
        shape = arrays["mask"].shape
        losses, metrics = split_metrics(label, self.plugin(**arrays, step=step))
        check_shape(label, "each token's loss", losses, "[B, T]", shape)
        plugins.check_metric_names(label, metrics.keys() - plugins.LOSS_METRICS)
        for name, values in metrics.items():
            check_shape(label, f"the metric {name!r}", values, "[B, T]", shape)
        return jax.tree.map(lambda result: jnp.asarray(result, jnp.float32), (losses, metrics))


def _agree(one: Any, other: Any, mask: np.ndarray) -> bool:
    close = np.isclose(one, other, rtol=1e-3, atol=1e-5, equal_nan=True)
    return bool(close.all(where=mask))
