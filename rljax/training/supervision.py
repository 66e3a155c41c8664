"""Supervised fine-tuning: the same learner, on given responses in place of a rollout."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from rljax import buckets
from rljax.checkpoints.model_source import ModelSource
from rljax.config.fields import Config
from rljax.policy import Policy
from rljax.tasks import demonstrations
from rljax.tasks.order import PromptStream
from rljax.tasks.prompts import EncodedPrompts, check_has_embedding
from rljax.tasks.task import Task
from rljax.training import metrics as eval_metrics
from rljax.training.course import Outcome
from rljax.training.metrics import mean
from rljax.training.stopwatch import Stopwatch

_OF_ROLLOUTS = ("logprob_gap", "useful_tokens", "staleness", "max_staleness")
_ROWS_AT_ONCE = 256
_WIDTH_UNIT = 64


def encode(
    model: ModelSource, tasks: Sequence[Task], split: str, warn: Callable[[str], None]
) -> EncodedPrompts:
    config, context = model.settings, model.arch.context
    limits = demonstrations.Limits(
        config.data.max_prompt_tokens or context, config.rollout.max_new_tokens, context
    )
    encoded = demonstrations.encode_split(model.tokenizer, tasks, split, limits, warn)
    for prompt in encoded.prompts:
        reply = encoded.replies[prompt.task, prompt.row]
        largest_id = max(max(prompt.token_ids), int(reply.token_ids.max()))
        check_has_embedding(largest_id, model.arch, f"data.{split}")
    return encoded


def fitted(config: Config, encoded: EncodedPrompts) -> Config:
    """The lengths are known, so no row need have room for a longer response."""
    longest = buckets.round_up(max(len(x.token_ids) for x in encoded.replies.values()), _WIDTH_UNIT)
    limit = min(longest, config.rollout.max_new_tokens)
    return replace(config, rollout=replace(config.rollout, max_new_tokens=limit))


@dataclass
class Supervision:
    policy: Policy
    prompts: PromptStream
    training: EncodedPrompts
    held_out: EncodedPrompts
    tasks: Sequence[Task]
    rows: int  # In a step.
    on_phase: Callable[[str], None]

    def warm_up(self) -> None:
        self.policy.warm_up(samples=False)

    def step(self) -> Outcome:
        step, watch = self.policy.step + 1, Stopwatch(self.on_phase)
        numbers = range((step - 1) * self.rows, step * self.rows)
        groups = [
            demonstrations.group_of(self.training, self.prompts.draw(n, step), n) for n in numbers
        ]
        with watch.phase("update"):
            learned = self.policy.update(groups, np.ones((self.rows, 1)))
        metrics = {name: value for name, value in learned.items() if name not in _OF_ROLLOUTS}
        metrics["response_length"] = mean(group.responses[0].length for group in groups)
        return Outcome(metrics | watch.metrics(), groups=groups)

    def evaluate(self) -> Outcome:
        groups = [
            demonstrations.group_of(self.held_out, prompt) for prompt in self.held_out.prompts
        ]
        logprobs = []
        for start in range(0, len(groups), _ROWS_AT_ONCE):
            self.on_phase(f"evaluating: {start:,} rows")
            logprobs += [
                own for (own,) in self.policy.logprobs(groups[start : start + _ROWS_AT_ONCE])
            ]
        return Outcome(eval_metrics.sft_evaluation_metrics(groups, logprobs, self.tasks))

    def state(self) -> dict[str, Any]:
        return {"prompts": self.prompts.state()}

    def restore(self, state: dict[str, Any]) -> None:
        self.prompts.restore(state["prompts"])
