"""One step of training: rollout, rewards, advantages, update. It knows no method by name."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from rljax.algorithms.training_batch import AdvantageComputer, RewardedGroup
from rljax.config.fields import RolloutConfig
from rljax.policy import Policy
from rljax.tasks.order import PromptStream
from rljax.tasks.scoring import Scorer
from rljax.training import metrics
from rljax.training.metrics import Metrics
from rljax.training.stopwatch import Stopwatch


class Step(NamedTuple):
    metrics: Metrics
    batch: list[RewardedGroup]
    dropped: list[RewardedGroup]


@dataclass
class Loop:
    policy: Policy
    prompts: PromptStream
    scorer: Scorer
    assigner: AdvantageComputer
    rollout: RolloutConfig
    on_phase: Callable[[str], None]

    def step(self) -> Step:
        policy, rollout, watch = self.policy, self.rollout, Stopwatch(self.on_phase)
        step, batch, dropped = policy.step + 1, list[RewardedGroup](), list[RewardedGroup]()

        # Dynamic sampling draws again for the groups that had no signal, but keeps its last round.
        rounds_left = rollout.dynamic_rounds if rollout.dynamic_sampling else 1
        while missing := rollout.prompts - len(batch):
            rounds_left -= 1
            with watch.phase("rollout"):
                groups = policy.take(self.prompts, missing, on_finished=self.scorer.submit)
            with watch.phase("reward"):
                for each in self.assigner.weigh(self.scorer.collect(groups), step):
                    self.prompts.observe(each.group, each.total, each.correct, step)
                    (batch if each.has_signal or not rounds_left else dropped).append(each)

        with watch.phase("update"):
            groups = [each.group for each in batch]
            policy.assess(groups)
            credit, estimate = self.assigner.assign(batch, step)
            learned = policy.update(groups, **credit._asdict())

        line = metrics.step_metrics(
            learned, batch, dropped, credit.counted, estimate, self.scorer.tasks
        )
        return Step(line | watch.metrics(), batch, dropped)

    def state(self) -> dict[str, Any]:
        """All that the policy doesn't hold. Call it between steps."""
        return {"prompts": self.prompts.state(), "advantage": self.assigner.state()}

    def restore(self, state: dict[str, Any]) -> None:
        self.prompts.restore(state["prompts"])
        self.assigner.restore(state["advantage"])
