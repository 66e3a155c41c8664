"""The SFT loop: the same learner as RL's, on given responses in place of sampled ones."""

import contextlib
from typing import Any

import numpy as np

from rljax.algorithms.loading import PluginLoader
from rljax.checkpoints.model_source import ModelSource
from rljax.devices.hosts import StopRequest
from rljax.policy import Policy
from rljax.tasks import demonstrations
from rljax.tasks.task import Task
from rljax.training import evaluation
from rljax.training.loop import PhaseTimer, StepResult, prompt_stream
from rljax.training.metrics import pooled_mean, sft_evaluation_metrics
from rljax.training.progress import Display

_ROLLOUT_METRICS = ("logprob_gap", "useful_tokens", "staleness", "max_staleness")
_EVALUATED_AT_ONCE = 256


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
        step = policy.step + 1
        batch_size = self.config.rollout.prompts
        groups = [
            demonstrations.make_group(self.training, self._prompts.draw(number, step), number)
            for number in range((step - 1) * batch_size, step * batch_size)
        ]
        timer = PhaseTimer(self._display.phase)
        with timer.phase("update"):
            metrics = policy.update(groups, advantages=np.ones((batch_size, 1)))
        metrics = {name: value for name, value in metrics.items() if name not in _ROLLOUT_METRICS}
        metrics["response_length"] = pooled_mean(group.responses[0].length for group in groups)
        return StepResult(metrics | timer.metrics(), groups=groups)

    def evaluate(self, policy: Policy) -> StepResult:
        """Measures the loss on the held-out conversations."""
        groups = [
            demonstrations.make_group(self.held_out, prompt) for prompt in self.held_out.prompts
        ]
        logprobs = []
        for first in range(0, len(groups), _EVALUATED_AT_ONCE):
            self._display.phase(f"evaluating: {first:,} rows")
            by_group = policy.logprobs(groups[first : first + _EVALUATED_AT_ONCE])
            logprobs += [responses[0] for responses in by_group]
        return StepResult(sft_evaluation_metrics(groups, logprobs, self._tasks))

    def check_fits(self, policy: Policy) -> None:
        """Has nothing to check, since an evaluation doesn't sample."""

    def state(self) -> dict[str, Any]:
        return {"prompts": self._prompts.state()}

    def restore(self, state: dict[str, Any]) -> None:
        self._prompts.restore(state["prompts"])
