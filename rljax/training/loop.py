"""The RL loop and the SFT loop. Each takes one step at a time.

`RLLoop` samples, scores, computes advantages and updates. `SFTLoop` gives the same learner
responses from the data in place of sampled ones.
"""

import contextlib
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from rljax.algorithms.loading import PluginLoader
from rljax.algorithms.training_batch import AdvantageComputer, RewardCombiner, RewardedGroup
from rljax.checkpoints.model_source import ModelSource
from rljax.devices import hosts
from rljax.devices.interrupts import StopRequest
from rljax.policy import Policy
from rljax.tasks import demonstrations
from rljax.tasks.order import PromptStream
from rljax.tasks.prompts import EncodedPrompts, encode_split
from rljax.tasks.scoring import Scorer, open_pool
from rljax.tasks.task import Task
from rljax.training import evaluation
from rljax.training.alarms import Alarms
from rljax.training.logs import SAMPLED_GROUPS, sample_records
from rljax.training.metrics import (
    Metrics,
    evaluation_metrics,
    pooled_mean,
    sft_evaluation_metrics,
    step_metrics,
)
from rljax.training.progress import Display
from rljax.trajectories import Group

_PHASE_LABELS = {"rollout": "sampling", "reward": "scoring", "update": "updating"}
_METRICS_LEFT_OUT_OF_SFT = ("logprob_gap", "useful_tokens", "staleness", "max_staleness")
_SFT_ROWS_EVALUATED_AT_ONCE = 256


class StepResult(NamedTuple):
    """What a step or an evaluation gives the trainer to log."""

    metrics: Metrics
    samples: Sequence[Metrics] = ()  # Responses, for a person to read.
    groups: Sequence[Group] = ()


class RLLoop:
    """Trains a policy on rewards. It holds the state that the policy doesn't.

    Attributes:
        training: the training prompts, encoded.
        held_out: the evaluation prompts, encoded.
    """

    def __init__(
        self, model: ModelSource, tasks: list[Task], plugins: PluginLoader, display: Display
    ) -> None:
        config = model.settings
        self.config = config
        self._tasks = tasks
        self._tokenizer = model.tokenizer
        self._display = display
        limits = config.data.max_prompt_tokens, config.rollout.max_new_tokens
        self.training = encode_split(
            model.tokenizer, model.arch, tasks, "train", *limits, display.warn
        )
        self.held_out = evaluation.encode_held_out(model, tasks, display.warn)

        trained_tasks = [task for task in tasks if task.train]
        combiner = RewardCombiner(trained_tasks, config.advantage, config.rollout.max_new_tokens)
        self._advantages = AdvantageComputer(
            combiner,
            config.selection,
            plugins.estimator(len(combiner.dimensions)),
            config.rollout.dynamic_sampling,
            config.teacher.weight if config.teacher.name else 0.0,
        )
        self._prompts = prompt_stream(self.training, tasks, plugins)

    @contextlib.contextmanager
    def running(self, stop: StopRequest) -> Iterator[None]:
        """Keeps the reward workers alive. `step` and `evaluate` work only inside this."""
        with open_pool(self._tasks, self.config.scoring) as pool:
            self._pool = pool
            self._stop = stop
            self._alarms = Alarms(self._tasks, self._display.warn)
            self._scorer = self._new_scorer(self.config.rollout.max_new_tokens)
            yield

    def step(self, policy: Policy) -> StepResult:
        """Takes one training step."""
        self._alarms.raise_if_nothing_is_scored()  # Between steps, where the run can be saved.
        step = policy.step + 1
        timer = PhaseTimer(self._display.phase)
        batch, dropped = self._collect_batch(policy, step, timer)
        with timer.phase("rollout"):
            policy.sample_ahead()

        with timer.phase("update"):
            groups = [rewarded.group for rewarded in batch]
            policy.assess(groups, reference=self._advantages.reads_reference)
            targets, estimate = self._advantages.compute_advantages(batch, step)
            update_metrics = policy.update(groups, **targets._asdict())
        if waited := update_metrics.get("learner_wait_seconds"):
            timer.count_as_rollout(waited)

        metrics = step_metrics(
            update_metrics, batch, dropped, targets.counted, estimate, self._scorer.tasks
        )
        scored = [rewarded.scored for rewarded in (*batch, *dropped)]
        self._alarms.check_scores(scored)
        if not self.config.keep_all_samples:
            scored = scored[: min(SAMPLED_GROUPS, len(batch))]
        samples = sample_records(scored, self._tasks, self._tokenizer)
        return StepResult(metrics | timer.metrics(), samples, groups)

    def _collect_batch(
        self, policy: Policy, step: int, timer: "PhaseTimer"
    ) -> tuple[list[RewardedGroup], list[RewardedGroup]]:
        """Samples and scores until the batch is full. Returns it, and the groups that were dropped.

        Dynamic sampling drops the groups whose rewards are all equal, except in its last round.
        """
        rollout = self.config.rollout
        rounds_left = rollout.dynamic_rounds if rollout.dynamic_sampling else 1
        batch: list[RewardedGroup] = []
        dropped: list[RewardedGroup] = []
        while missing := rollout.prompts - len(batch):
            rounds_left -= 1
            with timer.phase("rollout"):
                # Each group is scored as soon as it ends, while the others still decode.
                groups = policy.take(self._prompts, missing, on_finished=self._scorer.submit)
                if self._may_sample_while_scoring(policy):
                    policy.sample_ahead()
            with timer.phase("reward"), hosts.messages_over(policy.learner.spec.mesh):
                scored_groups = self._scorer.collect(groups)
                for rewarded in self._advantages.compute_rewards(scored_groups, step):
                    self._prompts.observe(rewarded.group, rewarded.total, rewarded.correct, step)
                    if rewarded.has_signal or not rounds_left:
                        batch.append(rewarded)
                    else:
                        dropped.append(rewarded)
        return batch, dropped

    def _may_sample_while_scoring(self, policy: Policy) -> bool:
        """Says whether the next batch can be begun before this one's scores are known.

        That only saves time: the same tokens are sampled either way.
        """
        needs_scores = self.config.rollout.dynamic_sampling or self._prompts.observes
        # A reward in this process may be a local judge, which uses the sampler's devices too.
        may_clash = self._pool.has_in_process_rewards and not policy.sampler.shares_devices
        return not needs_scores and not may_clash

    def evaluate(self, policy: Policy) -> StepResult:
        """Samples and scores the held-out prompts."""
        sampling = evaluation.sampling_settings(self.config)
        scorer = self._new_scorer(sampling["max_new_tokens"], is_evaluation=True)
        groups = policy.sample(
            self.held_out, seed=evaluation.SEED, on_finished=scorer.submit, **sampling
        )
        if sampling["temperature"]:  # Greedy responses can't estimate a KL from the teacher.
            policy.assess(groups, values=False)
        scored = scorer.collect(groups)
        samples = sample_records(scored, self._tasks, self._tokenizer, held_out=True)
        return StepResult(evaluation_metrics(scored, self._tasks), samples)

    def check_fits(self, policy: Policy) -> None:
        """Refuses the run now if an evaluation wouldn't fit the models or the KV cache."""
        new_tokens = evaluation.sampling_settings(self.config)["max_new_tokens"]
        policy.check_fits(self.held_out.longest, new_tokens)
        policy.sampler.capacity(self.held_out.longest, new_tokens)

    def state(self) -> dict[str, Any]:
        """Returns the loop's part of a checkpoint, as JSON. Call it between steps."""
        return {"prompts": self._prompts.state(), "advantage": self._advantages.state()}

    def restore(self, state: dict[str, Any]) -> None:
        self._prompts.restore(state["prompts"])
        self._advantages.restore(state["advantage"])

    def _new_scorer(self, max_new_tokens: int, *, is_evaluation: bool = False) -> Scorer:
        return Scorer(
            self._tasks,
            self._tokenizer,
            self._pool,
            max_new_tokens,
            evaluation=is_evaluation,
            stop=self._stop,
            max_steps=self.config.steps,
            epochs_per_step=self.config.rollout.prompts / len(self.training.prompts),
        )


class SFTLoop:
    """Trains a policy to imitate conversations. It has the interface of `RLLoop`.

    Attributes:
        config: the run's, with `rollout.max_new_tokens` lowered to the longest training response.
    """

    def __init__(
        self, model: ModelSource, tasks: list[Task], plugins: PluginLoader, display: Display
    ) -> None:
        self._tasks = tasks
        self._display = display
        self.training = evaluation.encode_demonstrations(model, tasks, "train", display.warn)
        self.held_out = evaluation.encode_demonstrations(model, tasks, "eval", display.warn)
        self.config = evaluation.sized_for_demonstrations(model.settings, self.training)
        self._prompts = prompt_stream(self.training, tasks, plugins)

    def running(self, stop: StopRequest) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def step(self, policy: Policy) -> StepResult:
        """Takes one cross-entropy step on the assistant's tokens, which all have advantage 1."""
        step = policy.step + 1
        batch_size = self.config.rollout.prompts
        groups = [
            demonstrations.make_group(self.training, self._prompts.draw(number, step), number)
            for number in range((step - 1) * batch_size, step * batch_size)
        ]
        timer = PhaseTimer(self._display.phase)
        with timer.phase("update"):
            metrics = policy.update(groups, advantages=np.ones((batch_size, 1)))
        metrics = {
            name: value for name, value in metrics.items() if name not in _METRICS_LEFT_OUT_OF_SFT
        }
        metrics["response_length"] = pooled_mean(group.responses[0].length for group in groups)
        return StepResult(metrics | timer.metrics(), groups=groups)

    def evaluate(self, policy: Policy) -> StepResult:
        """Measures the loss on the held-out conversations."""
        groups = [
            demonstrations.make_group(self.held_out, prompt) for prompt in self.held_out.prompts
        ]
        logprobs = []
        for first in range(0, len(groups), _SFT_ROWS_EVALUATED_AT_ONCE):
            self._display.phase(f"evaluating: {first:,} rows")
            by_group = policy.logprobs(groups[first : first + _SFT_ROWS_EVALUATED_AT_ONCE])
            logprobs += [responses[0] for responses in by_group]
        return StepResult(sft_evaluation_metrics(groups, logprobs, self._tasks))

    def check_fits(self, policy: Policy) -> None:
        """Has nothing to check, since an evaluation doesn't sample."""

    def state(self) -> dict[str, Any]:
        return {"prompts": self._prompts.state()}

    def restore(self, state: dict[str, Any]) -> None:
        self._prompts.restore(state["prompts"])


class PhaseTimer:
    """Times the phases of a step, and shows which one is under way."""

    def __init__(self, show: Callable[[str], None]) -> None:
        self._show = show
        self._seconds = dict.fromkeys(_PHASE_LABELS, 0.0)

    @contextlib.contextmanager
    def phase(self, name: str) -> Iterator[None]:
        self._show(_PHASE_LABELS[name])
        started = time.perf_counter()
        yield
        self._seconds[name] += time.perf_counter() - started

    def count_as_rollout(self, waited: float) -> None:
        """Moves the time that `update` spent waiting for the sampler into the rollout's time.

        Args:
            waited: the seconds that the whole step waited for the sampler.
        """
        during_update = max(waited - self._seconds["rollout"], 0.0)
        self._seconds["rollout"] += during_update
        self._seconds["update"] -= during_update

    def metrics(self) -> dict[str, float]:
        seconds = {"step": sum(self._seconds.values()), **self._seconds}
        return {f"{name}_seconds": value for name, value in seconds.items()}


def prompt_stream(
    training: EncodedPrompts, tasks: Sequence[Task], plugins: PluginLoader
) -> PromptStream:
    """Returns the order of the training prompts: tasks by weight, and rows by the curriculum."""
    weights = [task.weight for task in tasks if task.train]
    prompts_by_task = [
        [prompt for prompt in training.prompts if prompt.task == index]
        for index in range(len(weights))
    ]
    rows_by_task = [[training.row_of(prompt) for prompt in prompts] for prompts in prompts_by_task]
    curricula = plugins.curricula(rows_by_task, sum(len(rows) for rows in training.rows))
    return PromptStream(prompts_by_task, training, weights, curricula)
