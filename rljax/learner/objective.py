"""What a learner minimises, and the compiled programs that compute it.

`Surrogate` is the contract of a loss plug-in: what it may name, and what it returns.
`Objective` is the policy's loss on one packed micro-batch, and `ValueObjective` is a critic's.
`accumulate_gradient` and `score_stack` run either over a stack of micro-batches in one dispatch.

Every micro-batch divides by the same denominator, that of its whole minibatch, which
`Learner.prepare` computes. So the gradient doesn't depend on how the responses were packed.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from rljax import losses, plugins
from rljax.config.fields import LossConfig
from rljax.devices import sharding
from rljax.errors import RljaxError
from rljax.learner import packing
from rljax.learner.packing import Batch
from rljax.models.decoder import Decoder, constrain_params
from rljax.models.experts import route_mismatch
from rljax.models.layout import UNSTACKED
from rljax.models.logprobs import token_logprobs
from rljax.models.spec import ModelSpec
from rljax.models.weights import Params, abstract_params
from rljax.plugins import Plugin, check_shape, split_metrics
from rljax.trajectories import Group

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

Arrays = dict[str, jax.Array]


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
                per_token, metrics = call(arrays | scores, step)
                return per_token.sum(where=arrays["mask"]), (per_token, metrics)

            scores = {name: arrays[name] for name in ("logprobs", "entropy")}
            gradient, (per_token, metrics) = jax.grad(total, has_aux=True)(scores)
            return [per_token, *gradient.values()], metrics

        def both_ways(arrays: dict[str, jax.Array], step: jax.Array) -> tuple:
            together = with_gradient(self._call_on_batch, arrays, step)
            alone = with_gradient(self, arrays, step)
            return together, alone

        arrays = self._made_up_responses()
        traced, shapes = jax.make_jaxpr(both_ways, return_shape=True)(arrays, 1)
        # A loss may print or record what it is given, and these values would mislead its author.
        without_prints = [eqn for eqn in traced.jaxpr.eqns if eqn.outvars or not eqn.effects]
        program = traced.jaxpr.replace(eqns=without_prints)
        run = jax.jit(partial(jax.core.eval_jaxpr, program, traced.consts))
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
        per_token, metrics = split_metrics(label, self.plugin(**arrays, step=step))
        check_shape(label, "each token's loss", per_token, "[B, T]", shape)
        plugins.check_metric_names(label, metrics.keys() - plugins.LOSS_METRICS)
        for name, values in metrics.items():
            check_shape(label, f"the metric {name!r}", values, "[B, T]", shape)
        return jax.tree.map(lambda result: jnp.asarray(result, jnp.float32), (per_token, metrics))


def _agree(one: Any, other: Any, mask: np.ndarray) -> bool:
    close = np.isclose(one, other, rtol=1e-3, atol=1e-5, equal_nan=True)
    return bool(close.all(where=mask))


class Context(NamedTuple):
    """What all the micro-batches of an update share."""

    denominator: Any
    step: Any  # It counts from 1.
    reference: Params | None  # The reference model, if the loss needs it.
    frozen: Params  # The base model, under LoRA.
    loss_scale: Any = None  # Under float16, the gradient is of the loss times this.

    def scaled(self, values: Any) -> Any:
        """Multiplies a loss, or its gradient, by the loss scale if there is one."""
        if self.loss_scale is None:
            return values
        return jax.tree.map(lambda value: value * self.loss_scale, values)


class Stats(NamedTuple):
    """What is summed over the micro-batches, beside the gradient."""

    loss: Any
    sums: dict[str, Any]  # Of each metric, over the tokens that the model wrote.
    on_policy_tokens: Any = 0.0  # How many tokens the step's own weights sampled.
    logprob_gap: Any = 0.0  # Their largest difference from the sampler's log-probs.

    @classmethod
    def filled(cls, metrics: Sequence[str], value: Any) -> "Stats":
        sums = dict.fromkeys(metrics, value)
        return cls(loss=value, sums=sums, on_policy_tokens=value, logprob_gap=value)

    def merge(self, other: "Stats") -> "Stats":
        total = jax.tree.map(lambda first, second: first + second, self, other)
        return total._replace(logprob_gap=jnp.maximum(self.logprob_gap, other.logprob_gap))


@dataclass(frozen=True)
class Objective:
    """The policy's loss: the surrogate, and the terms that the config adds to it."""

    spec: ModelSpec
    loss: LossConfig
    surrogate: Surrogate
    temperature: float
    width: int  # The T of the [B, T] arrays that the surrogate sees.
    remat: bool = False
    score_names = ("logprobs", "entropy")

    @property
    def columns(self) -> dict[str, Any]:
        """The dtypes of the per-token columns that a batch must carry."""
        names = ("mask", "sampler_logprobs", "versions", "advantages", "positive")
        return {name: ARRAYS[name] for name in names} | self.surrogate.columns

    @property
    def metrics(self) -> list[str]:
        replay = ["router_mismatch", "replayed_tokens"] if self.spec.replays_router else []
        return [*self._loss_metrics, *replay]

    @property
    def _loss_metrics(self) -> list[str]:
        added = {
            "kl": self.loss.kl_weight,
            "mastered_fraction": self.loss.mask_mastered,
            "importance_capped_fraction": self.loss.importance_cap,
        }
        return [*self.surrogate.metrics, *(name for name, is_on in added.items() if is_on)]

    @property
    def aggregation(self) -> str:
        return self.loss.aggregation

    @property
    def needs_reference(self) -> bool:
        return bool(self.loss.kl_weight) or "ref_logprobs" in self.surrogate.names

    @property
    def needs_zero_advantages(self) -> bool:
        """Whether a response whose advantage is 0 can still have a gradient."""
        has_other_terms = bool(self.loss.kl_weight or self.loss.entropy_weight)
        return has_other_terms or not self.surrogate.skips_zero_advantages

    @property
    def needs_old_logprobs(self) -> bool:
        """Whether the loss reads the learner's log-probs from before the step."""
        is_read = "old_logprobs" in self.surrogate.names or self.loss.importance_cap is not None
        return is_read and self.loss.old_logprobs == "learner"

    def at_temperature_of(self, groups: Sequence[Group]) -> "Objective":
        """Returns the objective that scores the groups at the temperature that sampled them."""
        temperatures = {
            self.temperature if group.temperature is None else group.temperature for group in groups
        }
        for group in groups:  # A response may have been moved in from another group.
            known = (response.temperature for response in group.responses)
            temperatures.update(temperature for temperature in known if temperature is not None)
        if len(temperatures) > 1 or 0 in temperatures:
            raise RljaxError(
                f"These groups were sampled at the temperatures {sorted(temperatures)}. "
                "An update needs one, above 0."
            )
        return replace(self, temperature=temperatures.pop()) if temperatures else self

    def score(
        self,
        params: Params,
        batch: Batch,
        layer_gradients: Params | None = None,
        *,
        with_entropy: bool = True,
    ) -> Arrays:
        """Returns the log-probs of the batch's targets and the entropy, each [rows, T]."""
        return self._score_and_route(params, batch, layer_gradients, with_entropy)[0]

    def _score_and_route(
        self, params: Params, batch: Batch, layer_gradients: Params | None, with_entropy: bool
    ) -> tuple[Arrays, dict[str, jax.Array]]:
        """Returns what `score` does, and the sums for the metrics of router replay."""
        decoder = Decoder(self.spec, params, layer_gradients=layer_gradients)
        states, _, own_experts = decoder.packed(
            batch.tokens, batch.positions, batch.ends, remat=self.remat, experts=batch.experts
        )
        logprobs, entropy = token_logprobs(
            decoder, states, batch.targets, self.temperature, with_entropy=with_entropy
        )
        sums = {}
        if batch.experts is not None:
            in_response = batch.response_ids > 0  # A prompt's count would depend on the packing.
            mismatch = route_mismatch(batch.experts, own_experts)
            sums["router_mismatch"] = jnp.sum(mismatch, where=in_response)
            is_replayed = batch.experts.any(-1) & in_response
            sums["replayed_tokens"] = jnp.sum(is_replayed, dtype=jnp.float32)
        return {"logprobs": logprobs, "entropy": entropy}, sums

    def gradient(
        self,
        params: Params,
        context: Context,
        batch: Batch,
        old_logprobs: jax.Array | None,
        layer_gradients: Params | None = None,
    ) -> tuple[Params, Stats]:
        """Returns one micro-batch's gradient, by one forward and one backward pass.

        Args:
            old_logprobs: from before the step's first update, or None if `params` still give them.
            layer_gradients: the layers' gradients so far, which `Decoder` adds these to in place.
        """
        config = self.loss
        constants = batch.columns | {"token_ids": batch.targets}
        if context.reference is not None:
            own_routing = batch._replace(experts=None)
            reference = self.score(context.reference, own_routing, with_entropy=False)
            constants["ref_logprobs"] = reference["logprobs"]
        with_entropy = bool(
            config.entropy_weight or config.mask_mastered or "entropy" in self.surrogate.names
        )

        def forward(trained: Params) -> tuple[Arrays, dict[str, jax.Array]]:
            return self._score_and_route(
                context.frozen | trained, batch, layer_gradients, with_entropy
            )

        scores, backward, router_sums = jax.vjp(forward, params, has_aux=True)
        if old_logprobs is None:
            old_logprobs = scores["logprobs"]
        # No sampler drew the tokens of a demonstration or of a prefix in text. Their ratio is 1.
        is_sampled = constants["versions"] >= 0
        sampler_logprobs = jnp.where(is_sampled, constants["sampler_logprobs"], old_logprobs)
        constants["sampler_logprobs"] = sampler_logprobs
        uses_sampler = config.old_logprobs == "sampler"
        constants["old_logprobs"] = sampler_logprobs if uses_sampler else old_logprobs

        # The loss sees a few responses at a time. JAX can't differentiate a loop whose length is
        # known only as it runs, so each chunk takes its own gradient with respect to the scores.
        def add_chunk(chunk: jax.Array, sums: tuple[Arrays, Stats]) -> tuple[Arrays, Stats]:
            def loss(scores: Arrays) -> tuple[jax.Array, Stats]:
                arrays = packing.unpack_responses(batch, constants | scores, chunk, self.width)
                return self._loss(context, arrays)

            return jax.tree.map(jnp.add, sums, jax.grad(loss, has_aux=True)(scores))

        no_stats = Stats.filled(self._loss_metrics, jnp.float32(0))
        zeros = jax.tree.map(jnp.zeros_like, scores), no_stats
        chunk_count = packing.count_response_chunks(batch, self.width)
        score_gradients, stats = jax.lax.fori_loop(0, chunk_count, add_chunk, zeros)
        is_on_policy = constants["mask"] & (constants["versions"] == context.step - 1)
        gap = jnp.max(jnp.abs(old_logprobs - sampler_logprobs), where=is_on_policy, initial=0.0)
        (gradients,) = backward(context.scaled(score_gradients))
        return gradients, Stats(
            loss=stats.loss,
            sums=stats.sums | router_sums,
            on_policy_tokens=jnp.sum(is_on_policy, dtype=jnp.float32),
            logprob_gap=gap,
        )

    def _loss(self, context: Context, arrays: Arrays) -> tuple[jax.Array, Stats]:
        """Returns some responses' share of the loss. Each array is [B, T], a response to a row."""
        config = self.loss
        logprobs = arrays["logprobs"]
        entropy = arrays["entropy"]
        mask = arrays["mask"]

        def aggregate(values: jax.Array, weights: jax.Array | None = None) -> jax.Array:
            return losses.aggregate(
                values, mask, config.aggregation, weights=weights, denominator=context.denominator
            )

        per_token, metrics = self.surrogate(arrays, context.step)
        weights = jnp.ones_like(logprobs)
        if config.importance_cap is not None:
            # Truncated importance sampling (TIS): the weight is min(π_old / π_sampler, cap).
            ratio = jnp.exp(arrays["old_logprobs"] - arrays["sampler_logprobs"])
            weights = jnp.minimum(ratio, config.importance_cap)
            metrics["importance_capped_fraction"] = ratio >= config.importance_cap
        if config.mask_mastered:
            is_mastered = losses.mastered_tokens(
                logprobs,
                entropy,
                arrays["positive"],
                mask,
                threshold=config.mastered_threshold,
                target_entropy=config.target_entropy,
            )
            weights = weights * ~is_mastered
            metrics["mastered_fraction"] = is_mastered
        loss = aggregate(per_token, weights)
        if config.kl_weight:  # The KL penalty. `gradient` has run the reference model.
            metrics["kl"] = losses.kl(logprobs, arrays["ref_logprobs"], config.kl_estimator)
            loss += config.kl_weight * aggregate(metrics["kl"])
        if config.entropy_weight:
            loss -= config.entropy_weight * aggregate(entropy)
        sums = {
            name: jnp.sum(values, where=mask, dtype=jnp.float32) for name, values in metrics.items()
        }
        return loss, Stats(loss, sums)


@dataclass(frozen=True)
class ValueObjective:
    """A critic's loss: the clipped squared error of its values. It has `Objective`'s interface."""

    spec: ModelSpec
    clip: float | None
    width: int
    remat: bool = False
    score_names = ("values",)
    aggregation = "token"
    needs_reference = False
    needs_zero_advantages = True
    needs_old_logprobs = False

    @property
    def columns(self) -> dict[str, Any]:
        return {"mask": np.bool_, "values": np.float32, "returns": np.float32}

    @property
    def metrics(self) -> list[str]:
        return []

    def at_temperature_of(self, groups: Sequence[Group]) -> "ValueObjective":
        return self

    def score(self, params: Params, batch: Batch, layer_gradients: Params | None = None) -> Arrays:
        """Returns each target's value, [rows, T]. It is read before that token has been seen."""
        decoder = Decoder(self.spec, params, layer_gradients=layer_gradients)
        states = decoder.packed(batch.tokens, batch.positions, batch.ends, remat=self.remat).states
        return {"values": jnp.sum(states * params["head"][0], axis=-1, dtype=jnp.float32)}

    def gradient(
        self,
        params: Params,
        context: Context,
        batch: Batch,
        old_logprobs: object,
        layer_gradients: Params,
    ) -> tuple[Params, Stats]:
        columns = batch.columns
        clip = jnp.inf if self.clip is None else self.clip

        def loss(trained: Params) -> jax.Array:
            values = self.score(context.frozen | trained, batch, layer_gradients)["values"]
            per_token = losses.value_clip(values, columns["values"], columns["returns"], clip=clip)
            return losses.aggregate(
                per_token, columns["mask"], self.aggregation, denominator=context.denominator
            )

        value, backward = jax.vjp(loss, params)
        (gradients,) = backward(context.scaled(jnp.ones_like(value)))
        return gradients, Stats(value, sums={})


AnyObjective = Objective | ValueObjective
Totals = tuple[Params, Stats]  # The gradient and the statistics of the micro-batches so far.


def abstract_totals(objective: AnyObjective) -> Totals:
    spec = objective.spec
    stats = Stats.filled(objective.metrics, sharding.abstract_array(spec.mesh, (), "float32"))
    return abstract_params(spec.trained, spec.mesh), stats  # type: ignore[return-value]


@partial(jax.jit, static_argnums=0, donate_argnums=1)
def accumulate_gradient(
    objective: AnyObjective,
    totals: Totals,
    params: Params,
    context: Context,
    stack: Batch,
    old_logprobs: jax.Array | None,
    depth: int,
) -> Totals:
    """Adds the first `depth` micro-batches of a stack to `totals`.

    Looping inside one program allocates the micro-batches' working memory only once.
    """
    spec = objective.spec

    def add_micro_batch(index: jax.Array, totals: Totals) -> Totals:
        total_gradients, total_stats = totals
        batch = _micro_batch(spec, stack, index)
        old = None if old_logprobs is None else old_logprobs[index]
        layer_gradients = {
            name: total for name, total in total_gradients.items() if name not in UNSTACKED
        }
        gradients, stats = objective.gradient(params, context, batch, old, layer_gradients)
        for name in UNSTACKED:  # The layers' gradients have their totals added already.
            if name in gradients:
                gradients[name] += total_gradients[name]
        return constrain_params(spec, gradients), total_stats.merge(stats)

    gradients, stats = jax.lax.fori_loop(0, depth, add_micro_batch, totals)
    stats = jax.tree.map(lambda value: sharding.constrain(value, spec.mesh, ()), stats)
    return constrain_params(spec, gradients), stats


@partial(jax.jit, static_argnums=0)
def score_stack(objective: AnyObjective, params: Params, stack: Batch, depth: int) -> Arrays:
    """Returns the scores of the first `depth` micro-batches, each [STACK_DEPTH, rows, T]."""

    def fill(index: jax.Array, results: Arrays) -> Arrays:
        scores = objective.score(params, _micro_batch(objective.spec, stack, index))
        return jax.tree.map(lambda result, score: result.at[index].set(score), results, scores)

    zeros = jnp.zeros_like(stack.tokens, jnp.float32)
    return jax.lax.fori_loop(0, depth, fill, dict.fromkeys(objective.score_names, zeros))


def _micro_batch(spec: ModelSpec, stack: Batch, index: jax.Array) -> Batch:
    def slice_of(array: jax.Array) -> jax.Array:
        return sharding.constrain(array[index], spec.mesh, ("batch", None, None)[: array.ndim - 1])

    return jax.tree.map(slice_of, stack)
