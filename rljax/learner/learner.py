"""Turns a step's responses and advantages into new weights."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np

from rljax.devices import hosts, process, sharding
from rljax.errors import RljaxError
from rljax.learner import gradient, optimizer, packing
from rljax.learner.objective import Context, Stats
from rljax.learner.packing import Batch, Example, Stack
from rljax.learner.settings import AnyObjective, Settings
from rljax.models.spec import ModelSpec
from rljax.models.weights import Params
from rljax.trajectories import Group, Response

_BAD_UPDATES_TO_STOP = 3


class TrainingTargets(NamedTuple):
    """Each is indexed by group and response. An advantage is a number, or one for each token."""

    advantages: Any
    counted: Any  # The response is in the loss, and in its denominator.
    positive: Any
    returns: Any = None  # What a critic is to predict. A response with NaN is left out.


@dataclass
class Weights:
    """What an update changes, and the model's `start`, which KL and LoRA need."""

    params: Params  # Those that train.
    optimizer: optimizer.State
    start: Params | None = None
    bad_updates: int = 0  # In a row.
    is_mid_step: bool = False  # A step has changed them, and hasn't ended.

    @classmethod
    def fresh(
        cls, spec: ModelSpec, settings: Settings, params: Params, start: Params | None = None
    ) -> "Weights":
        rate = settings.updates.learning_rate
        return cls(params, optimizer.init(spec, settings.optimizer, params, rate), start)

    @property
    def whole(self) -> Params:
        return (self.start or {}) | self.params


class Learner:
    def __init__(
        self,
        spec: ModelSpec,
        settings: Settings,
        weights: Weights,
        longest_prompt: int,
        longest_response: int = 0,
    ) -> None:
        self._spec, self._settings, self.weights = spec, settings, weights
        self._width = max(longest_response, settings.max_new_tokens)
        self._packed_spec = spec.for_packing(longest_prompt + self._width)
        self.row_shapes = settings.row_shapes(spec, longest_prompt + self._width)

    def objective(self, row_length: int = 0) -> AnyObjective:
        return self._settings.objective(self._packed_spec, self._width, row_length)

    def context(self, denominator: float, step: int) -> Context:
        start = self.weights.start
        reference = start if self._settings.needs_reference else None
        return Context(
            denominator, step, reference, start if start and self._spec.lora.rank else {}
        )

    def warm_up(self) -> None:
        """Compiles the optimizer, and the gradient for every length of row."""
        shapes = self.row_shapes
        stacks = [
            packing.write_stack([], length, shapes.rows_per_batch, self.objective().columns)
            for length in (*shapes.short_rows, *shapes.lengths)
        ]
        process.compile_together(self._lowered(stacks, self.context(1.0, 1), self._starts(stacks)))

    def update(self, groups: Sequence[Group], credit: TrainingTargets, step: int) -> dict[str, Any]:
        """All the updates of one step, which counts from 1. Returns their metrics."""
        settings, examples = self._settings.updates, list(examples_of(groups, credit))
        if step <= (idle := self._settings.idle_steps):
            examples = [[] for _ in groups]
        minibatches = [
            self.prepare([example for i in indices for example in examples[i]], step)
            for indices in np.array_split(np.arange(len(groups)), settings.minibatches)
        ]
        # With nothing to learn from there is no update, so momentum alone moves no weight.
        work = [
            (stacks, context, self._starts(stacks)) for stacks, context in minibatches if stacks
        ]
        rate = optimizer.learning_rate(settings, step, self._settings.steps, idle)
        total, norms, skipped = Stats.filled(self.objective().metrics, 0.0), list[float](), 0
        for stacks, context, starts in work * settings.epochs:
            stats, norm, applied = self.apply(*self.gradient(stacks, context, starts), rate)
            # Without the log-probs from before the step, only its first update can see the gap.
            total = total.merge(stats._replace(logprob_gap=0.0) if norms and not starts else stats)
            norms.append(norm)
            skipped += not applied
        jax.block_until_ready(self.weights.params)

        counted = sum(x.response.length for own in examples for x in own) * settings.epochs
        trained = (example for stacks, *_ in work for s in stacks for example, _ in s.places)
        trained_tokens = sum(example.response.length for example in trained)
        means = {name: float(value) / max(counted, 1) for name, value in total.sums.items()}
        if "importance_capped_fraction" in means:  # A response that was skipped has no weights.
            weighted_tokens = max(trained_tokens * settings.epochs, 1)
            means["importance_capped_fraction"] *= counted / weighted_tokens
        return {
            "loss": float(total.loss) / max(len(norms), 1),
            "grad_norm": sum(norms) / max(len(norms), 1),
            "learning_rate": rate if self._settings.optimizer.reads_rate else math.nan,
            "updates": len(norms) - skipped,
            "skipped_updates": skipped,
            "trained_tokens": trained_tokens,
            "logprob_gap": float(total.logprob_gap),
            **means,
        }

    def prepare(self, examples: Sequence[Example], step: int) -> tuple[list[Stack], Context]:
        """Packs the responses that can have a gradient. The others still enter the denominator."""
        settings = self._settings
        denominator = {
            "token": sum(example.response.length for example in examples),
            "sequence": len(examples),
            "constant": len(examples) * settings.max_new_tokens,
        }[settings.aggregation]
        if not settings.needs_zero_advantages:
            examples = [example for example in examples if np.any(example.columns["advantages"])]
        stacks = packing.pack(examples, self.row_shapes, self.objective().columns)
        return stacks, self.context(float(denominator), step)

    def gradient(
        self, stacks: Sequence[Stack], context: Context, starts: Sequence[jax.Array] | None = None
    ) -> tuple[Params, Stats]:
        totals = sharding.zeros(gradient.abstract_totals(self.objective()))
        for index, stack in enumerate(stacks):
            start = starts[index] if starts else None
            totals = gradient.accumulate(*self._gradient_arguments(totals, stack, context, start))
        return totals

    def apply(self, grads: Params, stats: Stats, rate: float) -> tuple[Stats, float, bool]:
        own, chosen = self.weights, self._settings.optimizer
        was_mid_step, own.is_mid_step = own.is_mid_step, True
        own.params, own.optimizer, norm, applied = optimizer.apply(
            self._spec, chosen, own.params, own.optimizer, grads, stats.loss, rate
        )
        own.is_mid_step = was_mid_step or bool(applied)
        own.bad_updates = 0 if applied else own.bad_updates + 1
        if own.bad_updates >= _BAD_UPDATES_TO_STOP:
            raise RljaxError(
                f"{own.bad_updates} updates in a row had a non-finite loss or gradient, and were "
                "skipped. Check the loss and the rewards' scale, lower the learning rate, "
                "or set model.dtype to float32."
            )
        return jax.device_get(stats), float(norm), bool(applied)

    def missing_scores(self, groups: Sequence[Group]) -> Iterator[tuple[Response, dict[str, Any]]]:
        """Each response whose engine gave no log-probs or entropy, and those columns filled in."""
        unscored = [
            Example(group, response)
            for group in groups
            for response in group.responses
            if np.isnan(response.logprobs + response.entropy).any()
        ]
        for response, scores in self.scores(unscored):
            old = response.columns
            yield response, {n: np.where(np.isnan(old[n]), x, old[n]) for n, x in scores.items()}

    def scores(self, examples: Sequence[Example]) -> Iterator[tuple[Response, dict[str, Any]]]:
        """Each response with its log-probs and entropy, or a critic's values, in any order."""
        for stack in packing.pack(examples, self.row_shapes):
            scores = hosts.fetch(self._score(stack))
            for example, place in stack.places:
                yield example.response, {name: x[place] for name, x in scores.items()}

    def _gradient_arguments(
        self, totals: tuple[Params, Stats], stack: Stack, context: Context, start: jax.Array | None
    ) -> tuple:
        objective = self.objective(stack.row_length)
        batch = self._on_devices(stack.batch)
        return objective, totals, self.weights.params, context, batch, start, stack.depth

    def _lowered(
        self, stacks: Sequence[Stack], context: Context, starts: Sequence[jax.Array] | None
    ) -> Iterator[jax.stages.Lowered]:
        """Yields the gradient's program for each stack, and then the optimizer's."""
        totals = gradient.abstract_totals(self.objective())
        for index, stack in enumerate(stacks):
            start = starts[index] if starts else None
            yield gradient.accumulate.lower(
                *self._gradient_arguments(totals, stack, context, start)
            )
        grads, stats = totals
        state = self.weights.params, self.weights.optimizer
        yield optimizer.apply.lower(
            self._spec, self._settings.optimizer, *state, grads, stats.loss, 0.0
        )

    def _on_devices(self, batch: Batch) -> Batch:
        return jax.tree.map(
            lambda x: sharding.put(x, self._spec.mesh, (None, "batch", None)), batch
        )

    def _starts(self, stacks: Sequence[Stack]) -> list[jax.Array] | None:
        """The log-probs before a step's first update."""
        return [self._score(s)["logprobs"] for s in stacks] if self._settings.scores_first else None

    def _score(self, stack: Stack) -> dict[str, jax.Array]:
        objective, batch = self.objective(stack.row_length), stack.batch._replace(columns={})
        return gradient.score_all(
            objective, self.weights.whole, self._on_devices(batch), stack.depth
        )


def examples_of(groups: Sequence[Group], credit: TrainingTargets) -> Iterator[list[Example]]:
    """Each group's counted responses, with their columns under the names that a loss knows."""
    for group, *own in zip(groups, *credit[:3], strict=True):
        yield [
            Example(
                group,
                response,
                response.columns
                | {"mask": response.written, "sampler_logprobs": response.logprobs}
                | {"advantages": advantages, "positive": positive},
            )
            for response, advantages, counted, positive in zip(group.responses, *own, strict=True)
            if counted and response.written.any()
        ]
