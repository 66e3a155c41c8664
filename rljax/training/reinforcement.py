"""Training by rewards: the loop, with its scorers, alarms and samples."""

import contextlib
import functools
from typing import Any

from rljax.devices.hosts import StopRequest
from rljax.policy import Policy
from rljax.tasks.scoring import Scorer, open_pool
from rljax.training import evaluation, metrics
from rljax.training.alarms import Alarms
from rljax.training.course import Outcome
from rljax.training.logs import SAMPLED_GROUPS, sample_records
from rljax.training.loop import Loop
from rljax.training.preparation import Prepared
from rljax.training.progress import Display


class Reinforcement:
    def __init__(
        self,
        prepared: Prepared,
        policy: Policy,
        display: Display,
        stop: StopRequest,
        stack: contextlib.ExitStack,
    ) -> None:
        config, tasks, tokenizer = (
            prepared.setup.config,
            prepared.tasks,
            prepared.setup.model.tokenizer,
        )
        self._prepared, self._policy, self._alarms = prepared, policy, Alarms(tasks, display.warn)
        pool = stack.enter_context(open_pool(tasks, config.scoring))
        self._scorer = functools.partial(Scorer, tasks, tokenizer, pool, stop=stop)
        self._samples = functools.partial(sample_records, tasks=tasks, tokenizer=tokenizer)
        self._kept = None if config.keep_all_samples else SAMPLED_GROUPS
        scorer = self._scorer(config.rollout.max_new_tokens)
        self._loop = Loop(
            policy, prepared.prompts, scorer, prepared.assigner, config.rollout, display.phase
        )

    def warm_up(self) -> None:
        self._policy.warm_up()

    def step(self) -> Outcome:
        self._alarms.raise_if_nothing_is_scored()  # Between steps, where the run can be saved.
        line, batch, dropped = self._loop.step()
        scored = [each.scored for each in (*batch, *dropped)]
        self._alarms.check_scores(scored)
        shown = scored[: min(self._kept, len(batch))] if self._kept else scored
        return Outcome(line, self._samples(shown), [each.group for each in batch])

    def evaluate(self) -> Outcome:
        prepared, sampling = self._prepared, evaluation.sampling_of(self._prepared.setup.config)
        scorer = self._scorer(sampling["max_new_tokens"], evaluation=True)
        groups = self._policy.sample(
            prepared.held_out, seed=evaluation.SEED, on_finished=scorer.submit, **sampling
        )
        if sampling["temperature"]:  # Greedy responses are no sample of a KL.
            self._policy.assess(groups, values=False)
        sampled = scorer.collect(groups)
        return Outcome(
            metrics.evaluation_metrics(sampled, prepared.tasks),
            self._samples(sampled, held_out=True),
        )

    def state(self) -> dict[str, Any]:
        return self._loop.state()

    def restore(self, state: dict[str, Any]) -> None:
        self._loop.restore(state)
