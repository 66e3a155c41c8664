"""The Learner: it owns the trained weights, the optimizer's state and the step count.

One step goes `update` → `prepare` (packing, and the loss's denominator) → `gradient` → `apply`.
A minibatch is packed into micro-batches, and a "stack" of them runs in one compiled call.
The learner knows nothing of sampling: `Policy` passes its weights to the sampler.
"""

import math
import sys
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import numpy as np

from rljax import buckets
from rljax.config.fields import Config, OptimizerConfig
from rljax.devices import hosts, process, sharding
from rljax.errors import RljaxError
from rljax.learner import optimizer, packing
from rljax.learner.objective import (
    AnyObjective,
    Context,
    Objective,
    Stats,
    Surrogate,
    Totals,
    abstract_totals,
    accumulate_gradient,
    score_stack,
)
from rljax.learner.optimizer import LossScale, Optimizer, scaled_gradient
from rljax.learner.packing import Batch, Example, RowShapes, Stack
from rljax.learner.targets import TrainingTargets, examples_by_group
from rljax.models.architecture import Architecture
from rljax.models.spec import ModelSpec
from rljax.models.weights import Params
from rljax.trajectories import Group, Response

_SKIPPED_UPDATES_TO_STOP = 3


class Minibatch(NamedTuple):
    """The packed responses of one optimizer update."""

    objective: AnyObjective
    stacks: list[Stack]
    context: Context
    old_logprobs: list[jax.Array] | None  # For each stack, if they take a pass of their own.


class Learner:
    """Turns responses and their advantages into new weights.

    Making one allocates nothing, so it also works on an abstract mesh, to plan a run. `load` gives
    it weights.

    Args:
        objective: the model and its loss. Each batch adapts its sizes and its temperature.
        config: its sections `optimizer` and `learner` apply, with `steps` for a decay.
        longest_prompt: the tokens that rows have room for, beside `rollout.max_new_tokens`.

    Attributes:
        params: the weights that train. An update donates these arrays.
        frozen_params: the starting model's weights. In any run with a KL term, they are the
            reference model (TRL's `ref_model`). With LoRA, they are also the base model under the
            adapters. It is None while nothing needs them.
        keeps_reference: the reference model is loaded although the loss may not need it.
        micro_batch_tokens: the length of a packed row, unless a response needs more.
            Unless the config sets it, `assembly.build_learners` raises it to suit the memory.
        loss_scale: what the next gradient's loss is multiplied by, or None unless in float16.
        step: the number of steps that have ended.
        is_mid_step: an update has changed the weights, and `end_step` hasn't been called.
    """

    role = "policy"
    trains = True

    def __init__(
        self, objective: AnyObjective, optimizer: Optimizer, config: Config, longest_prompt: int
    ) -> None:
        self.spec = objective.spec
        self.objective = objective
        self.optimizer = optimizer
        self.config = config
        self.set_longest_prompt(longest_prompt)
        least_tokens = self.spec.hardware.micro_batch_choices[0]
        self.micro_batch_tokens = config.learner.micro_batch_tokens or least_tokens

        self.params: Params = {}
        self.optimizer_state: dict[str, jax.Array] = {}
        self.frozen_params: Params | None = None
        self.keeps_reference = False
        self.loss_scale = self._first_loss_scale()
        self.step = 0
        self.is_mid_step = False
        self._skipped_in_a_row = 0

    @staticmethod
    def for_policy(
        spec: ModelSpec,
        config: Config,
        surrogate: Surrogate,
        optimizer: Optimizer,
        longest_prompt: int,
    ) -> "Learner":
        """Returns the learner of a policy, whose loss is `surrogate` with `config.loss`."""
        objective = Objective(
            spec=spec,
            loss=replace(config.loss, importance_cap=config.applied_importance_cap),
            surrogate=surrogate,
            temperature=config.rollout.temperature,
            width=config.rollout.max_new_tokens,
        )
        return Learner(objective, optimizer, config, longest_prompt)

    @property
    def all_params(self) -> Params:
        """The whole model: the trained weights, over any frozen ones."""
        return (self.frozen_params or {}) | self.params

    @property
    def has_frozen_params(self) -> bool:
        return bool(self.spec.lora.rank) or self.objective.needs_reference or self.keeps_reference

    @property
    def optimizer_config(self) -> OptimizerConfig:
        return self.config.optimizer

    @property
    def idle_steps(self) -> int:
        """The steps before the first update. The learning rate's warm-up waits for them."""
        return self.config.critic_only_steps

    def load(
        self,
        params: Params,
        frozen_params: Params | None = None,
        optimizer_state: dict[str, jax.Array] | None = None,
        step: int = 0,
    ) -> None:
        """Takes weights to train. Without `optimizer_state`, the optimizer starts afresh."""
        if optimizer_state is None:
            rate = self.optimizer_config.learning_rate
            optimizer_state = optimizer.init(self.spec, self.optimizer, params, rate)
        self.params = params
        self.frozen_params = frozen_params
        self.optimizer_state = optimizer_state
        self.loss_scale = self._first_loss_scale()
        self.step = step
        self.is_mid_step = False
        self._skipped_in_a_row = 0

    def unload(self) -> None:
        """Frees the weights and the optimizer's state."""
        self.params = {}
        self.frozen_params = None
        self.optimizer_state = {}

    def set_longest_prompt(self, longest_prompt: int) -> None:
        """Sizes all later batches for prompts of exactly this length, whatever came before."""
        self.longest_prompt = longest_prompt
        self._longest_sequence = longest_prompt + self.config.rollout.max_new_tokens

    def grow_longest_prompt(self, prompt_tokens: int) -> None:
        """Sizes all later batches for prompts of this length, so that they share their programs."""
        self.longest_prompt = buckets.prompt_bucket(self.longest_prompt, prompt_tokens)
        sequence_tokens = prompt_tokens + self.config.rollout.max_new_tokens
        self._longest_sequence = max(self._longest_sequence, sequence_tokens)

    def update(
        self,
        groups: Sequence[Group],
        targets: TrainingTargets,
        objective: AnyObjective | None = None,
    ) -> dict[str, Any]:
        """Takes one step's `minibatches` × `epochs` updates, and returns their metrics.

        Call `end_step` afterwards, once everything else that belongs to the step has succeeded.

        Args:
            objective: replaces the learner's own for this step.
        """
        config = self.optimizer_config
        step = self.step + 1
        objective = self.objective_for(groups, objective)
        row_shapes = self.row_shapes_for(groups)
        examples = examples_by_group(groups, targets)
        if step <= self.idle_steps:
            examples = [[] for _ in groups]

        minibatches = []
        for indices in np.array_split(np.arange(len(groups)), config.minibatches):
            members = [example for index in indices for example in examples[index]]
            minibatch = self.prepare(objective, members, row_shapes)
            if minibatch.stacks:  # With nothing to learn from, momentum alone moves no weight.
                minibatches.append(minibatch)

        rate = optimizer.learning_rate(config, step, self.config.steps, self.idle_steps)
        total = Stats.filled(objective.metrics, 0.0)
        norms: list[float] = []
        gaps: list[float] = []
        skipped = 0
        for minibatch in minibatches * config.epochs:
            gradients, stats = self.gradient(minibatch)
            stats, norm, was_applied = self.apply(gradients, stats, rate)
            del gradients  # Or they would stay in memory while the next ones are computed.
            # The gap needs log-probs from before the first update, as `old_logprobs` always are.
            is_first_update = not norms
            if stats.on_policy_tokens and (is_first_update or minibatch.old_logprobs):
                gaps.append(stats.logprob_gap)
            total = total.merge(stats)
            norms.append(norm)
            if not was_applied:
                skipped += 1
        jax.block_until_ready(self.params)

        counted_tokens = sum(example.response.length for group in examples for example in group)
        trained_tokens = sum(_token_count(minibatch) for minibatch in minibatches)
        return {
            "loss": float(total.loss) / max(len(norms), 1),
            "grad_norm": sum(norms) / max(len(norms), 1),
            "learning_rate": rate if self.optimizer.reads_rate else math.nan,
            "updates": len(norms) - skipped,
            "skipped_updates": skipped,
            **({"loss_scale": self.loss_scale.scale} if self.loss_scale else {}),
            "trained_tokens": trained_tokens,
            "logprob_gap": float(np.max(gaps)) if gaps else math.nan,
            **_token_means(total, counted_tokens * config.epochs, trained_tokens * config.epochs),
        }

    def end_step(self) -> None:
        self.step += 1
        self.is_mid_step = False

    def prepare(
        self, objective: AnyObjective, examples: Sequence[Example], row_shapes: RowShapes
    ) -> Minibatch:
        """Computes the loss's denominator for one update, and packs its responses.

        The denominator is over the whole minibatch, on all devices. A response that can't have a
        gradient counts in it too, but isn't packed.
        """
        denominator = {
            "token": sum(example.response.length for example in examples),
            "sequence": len(examples),
            "constant": len(examples) * self.config.rollout.max_new_tokens,
        }[objective.aggregation]
        if not objective.needs_zero_advantages:
            examples = [example for example in examples if np.any(example.columns["advantages"])]
        stacks = packing.pack(examples, row_shapes, objective.columns, self.spec.expert_column(0))
        return self._minibatch(objective, stacks, float(denominator))

    def gradient(self, minibatch: Minibatch) -> Totals:
        """Returns the gradient and the statistics, summed over all the micro-batches."""

        def gradient_at(scale: float | None) -> Totals:
            scaled = minibatch._replace(context=minibatch.context._replace(loss_scale=scale))
            totals = sharding.zeros(abstract_totals(minibatch.objective))
            for index in range(len(minibatch.stacks)):
                totals = accumulate_gradient(*self._gradient_arguments(scaled, index, totals))
            return totals

        if not self.loss_scale:
            return gradient_at(None)
        totals, self.loss_scale = scaled_gradient(gradient_at, self.loss_scale)
        return totals

    def apply(self, gradients: Params, stats: Stats, rate: float) -> tuple[Stats, float, bool]:
        """Runs the optimizer. Returns the stats, the gradient's norm and whether it was applied."""
        was_mid_step = self.is_mid_step
        self.is_mid_step = True  # If this is interrupted, the weights have been donated.
        self.params, self.optimizer_state, norm, was_applied = optimizer.apply(
            self.spec,
            self.optimizer,
            self.params,
            self.optimizer_state,
            gradients,
            stats.loss,
            rate,
        )
        self.is_mid_step = was_mid_step or bool(was_applied)
        self._skipped_in_a_row = 0 if was_applied else self._skipped_in_a_row + 1
        if self._skipped_in_a_row >= _SKIPPED_UPDATES_TO_STOP:
            raise RljaxError(
                f"{self._skipped_in_a_row} updates in a row had a non-finite loss or gradient, and "
                "were skipped. Check the loss and the rewards' scale, lower the learning rate, "
                "or start a new run with model.dtype at float32."
            )
        return jax.device_get(stats), float(norm), bool(was_applied)

    def score(
        self, groups: Sequence[Group], params: Params | None = None
    ) -> dict[Response, dict[str, np.ndarray]]:
        """Returns each response's per-token `logprobs` and `entropy`, or a critic's `values`.

        Args:
            params: the weights to score with, if not the present ones.
        """
        examples = [Example(group, response) for group in groups for response in group.responses]
        return self._score_examples(groups, examples, params)

    def fill_in_missing_scores(self, groups: Sequence[Group]) -> None:
        """Replaces each NaN in the responses' log-probs and entropy by the learner's own value."""
        unscored = [
            Example(group, response)
            for group in groups
            for response in group.responses
            if np.isnan(response.logprobs + response.entropy).any()
        ]
        for response, scores in self._score_examples(groups, unscored).items():
            for name, values in scores.items():
                given = response.columns[name]
                response.columns[name] = np.where(np.isnan(given), values, given)

    def warm_up(self) -> None:
        """Compiles the optimizer, and the gradient for every length of row."""
        objective = self.objective_for([])
        shapes = self.row_shapes_for([])
        empty_experts = self.spec.expert_column(0)
        stacks = [
            packing.write_stack([], length, shapes.rows_per_batch, objective.columns, empty_experts)
            for length in (*shapes.short_rows, *shapes.lengths)
        ]
        process.compile_in_parallel(self._lowered_programs(self._minibatch(objective, stacks, 1.0)))

    def objective_for(
        self, groups: Sequence[Group], objective: AnyObjective | None = None
    ) -> AnyObjective:
        """Adapts the objective to these groups' lengths, and to how they were sampled."""
        longest_prompt, width = self._padded_lengths(groups)
        spec = replace(self.spec, arch=self._architecture_for(groups))
        spec = spec.for_packing(longest_prompt + width)
        objective = replace(objective or self.objective, spec=spec, width=width)
        return objective.at_temperature_of(groups)

    def row_shapes_for(self, groups: Sequence[Group]) -> RowShapes:
        """Returns the shapes of the rows that these groups are packed into."""
        longest_prompt, width = self._padded_lengths(groups)
        devices = self.spec.hardware
        longest_example = longest_prompt + width - 1
        lengths = packing.row_lengths(self.micro_batch_tokens, longest_example, devices.row_unit)
        return RowShapes(
            lengths=lengths,
            rows_per_batch=sharding.shard_count(self.spec.mesh, "batch"),
            short_rows=[
                length
                for length in devices.short_rows
                if length < lengths[-1] and length not in lengths
            ],
            shares_prompts=self.spec.shares_prompts,
            # A long row costs no more per token, unless it brings recomputation or Splash's mask.
            one_length=self.spec.shares_prompts and not devices.remat_from_tokens,
        )

    def remats(self, row_length: int) -> bool:
        """Returns whether rows of this length recompute their activations in the backward pass."""
        if self.config.learner.remat is None:
            return row_length >= self.spec.hardware.remat_from_tokens
        return self.config.learner.remat

    def scores_before_updating(self, objective: AnyObjective) -> bool:
        """Returns whether π_old needs a pass of its own. A step's only update gets it for free."""
        config = self.optimizer_config
        return objective.needs_old_logprobs and config.minibatches * config.epochs > 1

    def context(self, objective: AnyObjective, denominator: float) -> Context:
        return Context(
            denominator=denominator,
            step=self.step + 1,
            reference=self.frozen_params if objective.needs_reference else None,
            frozen=self.frozen_params if self.frozen_params and self.spec.lora.rank else {},
            loss_scale=self.loss_scale.scale if self.loss_scale else None,
        )

    def _first_loss_scale(self) -> LossScale | None:
        return LossScale() if self.trains and self.spec.dtype == "float16" else None

    def _padded_lengths(self, groups: Sequence[Group]) -> tuple[int, int]:
        """Returns the prompt and response tokens to leave room for, rounded up to buckets."""
        prompt_tokens, response_tokens = longest_lengths(groups)
        return (
            buckets.prompt_bucket(self.longest_prompt, prompt_tokens),
            buckets.round_up_by_doubling(self.config.rollout.max_new_tokens, response_tokens),
        )

    def _sequence_tokens(self, groups: Sequence[Group]) -> int:
        prompt_tokens, response_tokens = longest_lengths(groups)
        response_tokens = max(response_tokens, self.config.rollout.max_new_tokens)
        return max(self._longest_sequence, prompt_tokens + response_tokens)

    def _architecture_for(self, groups: Sequence[Group]) -> Architecture:
        """Under LongRoPE, takes the factors that sampled the groups, whatever their lengths are."""
        sampled_long = {group.long_rope for group in groups} - {None}
        if len(sampled_long) > 1:
            raise RljaxError(
                "Some of these groups were sampled with LongRoPE's short factors, and some with "
                "its long ones. Sample them in one call, or set data.max_prompt_tokens and "
                "rollout.max_new_tokens to the largest lengths, so that the long ones always apply."
            )
        if not sampled_long:
            return self.spec.arch.for_length(self._sequence_tokens(groups))
        return self.spec.arch.for_length(sys.maxsize if sampled_long.pop() else 0)

    def _minibatch(
        self, objective: AnyObjective, stacks: list[Stack], denominator: float
    ) -> Minibatch:
        old_logprobs = None
        if self.scores_before_updating(objective):
            old_logprobs = [self._score_stack(objective, stack)["logprobs"] for stack in stacks]
        return Minibatch(objective, stacks, self.context(objective, denominator), old_logprobs)

    def _gradient_arguments(self, minibatch: Minibatch, index: int, totals: Totals) -> tuple:
        """Returns the arguments of `accumulate_gradient` for one of the minibatch's stacks."""
        stack = minibatch.stacks[index]
        objective = replace(minibatch.objective, remat=self.remats(stack.row_length))
        old_logprobs = minibatch.old_logprobs[index] if minibatch.old_logprobs else None
        batch = self._to_devices(stack.batch)
        return objective, totals, self.params, minibatch.context, batch, old_logprobs, stack.depth

    def _lowered_programs(self, minibatch: Minibatch) -> Iterator[jax.stages.Lowered]:
        """Yields the gradient's program for each stack, and then the optimizer's."""
        totals = abstract_totals(minibatch.objective)
        for index in range(len(minibatch.stacks)):
            yield accumulate_gradient.lower(*self._gradient_arguments(minibatch, index, totals))
        gradients, stats = totals
        yield optimizer.apply.lower(
            self.spec, self.optimizer, self.params, self.optimizer_state, gradients, stats.loss, 0.0
        )

    def _score_examples(
        self, groups: Sequence[Group], examples: Sequence[Example], params: Params | None = None
    ) -> dict[Response, dict[str, np.ndarray]]:
        objective = self.objective_for(groups)
        scores = {}
        # Other weights, such as the reference model's, choose their own experts.
        empty_experts = None if params else self.spec.expert_column(0)
        stacks = packing.pack(examples, self.row_shapes_for(groups), empty_experts=empty_experts)
        for stack in stacks:
            arrays = hosts.fetch(self._score_stack(objective, stack, params))
            for example, place in stack.places:
                scores[example.response] = {name: array[place] for name, array in arrays.items()}
        return scores

    def _score_stack(
        self, objective: AnyObjective, stack: Stack, params: Params | None = None
    ) -> dict[str, jax.Array]:
        objective = replace(objective, remat=self.remats(stack.row_length))
        batch = self._to_devices(stack.batch._replace(columns={}))
        return score_stack(objective, params or self.all_params, batch, stack.depth)

    def _to_devices(self, batch: Batch) -> Batch:
        def put(array: np.ndarray) -> jax.Array:
            return sharding.put(array, self.spec.mesh, (None, "batch", None, None)[: array.ndim])

        return jax.tree.map(put, batch)


def longest_lengths(groups: Sequence[Group]) -> tuple[int, int]:
    """Returns the tokens of the longest prompt, and of the longest response."""
    prompt_tokens = [len(group.prompt.token_ids) for group in groups]
    response_tokens = [len(response) for group in groups for response in group.responses]
    return max(prompt_tokens, default=0), max(response_tokens, default=0)


def _token_count(minibatch: Minibatch) -> int:
    examples = [example for stack in minibatch.stacks for example, _ in stack.places]
    return sum(example.response.length for example in examples)


def _token_means(stats: Stats, counted_tokens: int, trained_tokens: int) -> dict[str, float]:
    """Returns each metric's mean. A counted response that wasn't packed adds zeros to it."""
    means = {name: float(total) / max(counted_tokens, 1) for name, total in stats.sums.items()}
    if "importance_capped_fraction" in means:  # Only packed responses have importance weights.
        means["importance_capped_fraction"] *= counted_tokens / max(trained_tokens, 1)
    if "replayed_tokens" in means:
        replayed = means.pop("replayed_tokens")
        means["router_mismatch"] = means["router_mismatch"] / replayed if replayed else math.nan
    return means
