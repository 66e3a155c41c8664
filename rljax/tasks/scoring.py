"""Hands finished groups to the reward functions, and collects their scores."""

import contextlib
import copy
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from rljax.config.fields import ScoringConfig
from rljax.devices import hosts
from rljax.devices.hosts import StopRequest
from rljax.errors import RljaxError
from rljax.models.tokenizer import Tokenizer
from rljax.rewards import contract
from rljax.rewards.contract import JudgeTally
from rljax.rewards.workers import RewardPool, Scores
from rljax.tasks.task import Task
from rljax.tools.episodes import with_opening
from rljax.trajectories import Group

# Stops a run or an evaluation whose judge has stopped giving verdicts.

# One prompt may be too long for a judge that works, and a few of its replies may be unreadable.
_GROUPS_TO_STOP = 2
_QUESTIONS_TO_STOP = 4
# An evaluation has no next batch that would show whether the judge is down.
_SHARE_OF_AN_EVALUATION_TO_STOP = 0.1
# A judge that gave verdicts earlier in the same batch needs more evidence against it.
_LAST_GROUPS_TO_STOP = 8


class OutageDetector:
    """Follows each reward's judge from one batch of groups to the next."""

    def __init__(self, *, evaluation: bool) -> None:
        self._evaluation = evaluation
        # By reward, the tally of each group that went unanswered since the judge's last verdict.
        self._unanswered: defaultdict[str, list[JudgeTally]] = defaultdict(list)

    def check(self, reward: str, tallies: Sequence[JudgeTally]) -> None:
        """Raises RljaxError if the reward's judge is down. `tallies` has one for each group."""
        groups = self._unanswered[reward]
        for tally in tallies:
            if tally.answered:
                groups.clear()
            elif tally.unanswered:
                groups.append(tally)
        outage = contract.total(groups)
        if any(tally.answered for tally in tallies):
            is_down = len(groups) >= _LAST_GROUPS_TO_STOP
        elif not any(tally.unanswered for tally in tallies):
            is_down = False  # The judge wasn't asked.
        elif self._evaluation and len(groups) >= _SHARE_OF_AN_EVALUATION_TO_STOP * len(tallies):
            is_down = True
        else:
            is_down = len(groups) >= _GROUPS_TO_STOP and outage.unanswered >= _QUESTIONS_TO_STOP
        if is_down:
            raise RljaxError(
                f"The judge of the reward {reward!r} answered none of its last "
                f"{outage.unanswered} questions. {outage.cause}"
            )


# Hands finished groups to the reward functions, and collects their scores.

_FAILED_BATCHES_TO_STOP = 3


class ScoredGroup(NamedTuple):
    group: Group
    texts: list[str]
    scores: np.ndarray  # [G, the task's rewards], with NaN for a missing one.
    failures: int
    metric: np.ndarray = np.empty(0)  # [G]: the user's own, for selection, if there is one.
    main: int = 0  # The reward that is this group's main one.

    @property
    def main_scores(self) -> np.ndarray:
        return self.scores[:, self.main] if self.scores.size else np.full(len(self.texts), np.nan)


@contextlib.contextmanager
def open_pool(tasks: Sequence[Task], config: ScoringConfig) -> Iterator[RewardPool]:
    """As it closes, so does every environment that is still open."""
    functions = {key: f for task in tasks for key, f in _functions(task, tasks).items()}
    with contextlib.ExitStack() as stack:
        for caller in {task.toolbox.caller for task in tasks if task.toolbox}:
            stack.callback(caller.close_all)
        pool = RewardPool(functions, workers=config.workers, timeout=config.timeout)
        yield stack.enter_context(contextlib.closing(pool))


def _functions(task: Task, tasks: Sequence[Task]) -> dict[str, Callable[..., Any]]:
    """The task's rewards and then its selection metric, under their names in the pool."""
    prefix = task.prefix(tasks)
    functions = {prefix + reward.name: reward.function for reward in task.rewards}
    return functions | ({"selection.metric": task.metric} if task.metric else {})


class _Submitted(NamedTuple):
    texts: list[str]
    arguments: dict[str, list]
    futures: dict[str, Future[Scores] | None]  # None for a function that runs in this process.


@dataclass
class Scorer:
    """For evaluation it reads the held-out rows. `stop` can end a wait for scores."""

    tasks: Sequence[Task]
    tokenizer: Tokenizer
    pool: RewardPool
    max_new_tokens: int
    evaluation: bool = False
    stop: StopRequest = field(default_factory=StopRequest)

    def __post_init__(self) -> None:
        self._pending: dict[int, Future[_Submitted]] = {}
        self._detokenizer = ThreadPoolExecutor(1, "detokenizer")
        self._worded = [self.tokenizer.worded(task.wording) for task in self.tasks]
        self._has_worked: set[str] = set()
        self._failed_batches: Counter[str] = Counter()
        self._outages = OutageDetector(evaluation=self.evaluation)

    def submit(self, group: Group) -> None:
        """Returns at once, so that decoding goes on."""
        self._pending[group.number] = self._detokenizer.submit(self._send, group.snapshot())

    def _send(self, group: Group) -> _Submitted:
        task, size = self.tasks[group.prompt.task], len(group.responses)
        row = (task.eval if self.evaluation else task.train)[group.prompt.row]
        responses, worded = group.responses, self._worded[group.prompt.task]
        texts = [self.tokenizer.decode(response.token_ids.tolist()) for response in responses]
        openings = [response.episode.opening if response.episode else "" for response in responses]
        asked = {text: with_opening(row, text) for text in set(openings)}
        rendered = {text: worded.render(own) for text, own in asked.items()}
        completions: list = [[{"role": "assistant", "content": text}] for text in texts]
        if task.toolbox:
            completions = [copy.deepcopy(response.messages) for response in responses]
        elif isinstance(row["prompt"], str):
            completions = list(texts)
        arguments = {
            **{column: [row.get(column)] * size for column in task.columns},
            "prompts": [asked[text]["prompt"] for text in openings],
            "prompt_texts": [rendered[text] for text in openings],
            "completions": completions,
            "completion_ids": [x.token_ids[x.written].tolist() for x in responses],
            "max_new_tokens": [self.max_new_tokens] * size,
        }
        if task.has_environment:
            arguments["environments"] = [response.environment for response in responses]
            arguments["episodes"] = [response.episode for response in responses]
        own = [key for key in self._keys(task) if key] if hosts.owns(group.number) else []
        futures = {
            key: self.pool.submit(key, arguments) if self.pool.uses_workers(key) else None
            for key in own
        }
        return _Submitted(texts, arguments if None in futures.values() else {}, futures)

    def _keys(self, task: Task) -> list[str]:
        """The pool's name for each column of scores, or "" for one that isn't called."""
        keys = list(_functions(task, self.tasks))
        if not self.evaluation:
            return keys
        pairs = zip(keys, task.rewards, strict=False)
        return [key * (reward.name not in task.unevaluated) for key, reward in pairs]

    def _results(self, pending: Sequence[_Submitted]) -> list[dict[str, Scores]]:
        """An `in_process` function is called here, while nothing else uses the devices."""
        for future in _futures_of(pending):
            if future.done():
                future.result()  # An error doesn't wait for the groups that come before it.
        return [
            {
                key: (future or self.pool.submit(key, submitted.arguments)).result()
                for key, future in submitted.futures.items()
            }
            for submitted in pending
        ]

    def collect(self, groups: Sequence[Group]) -> list[ScoredGroup]:
        """Waits for the scores. A function that keeps failing ends the run, as does its judge."""
        scored, errors, worked = [], {}, set()
        judge_tallies = defaultdict(list)
        pending = [self._pending.pop(group.number).result() for group in groups]
        self.stop.wait_for(_futures_of(pending))
        with self.stop.at_once():
            by_host = hosts.together(lambda: self._results(pending))
        for group, (texts, *_), *found in zip(groups, pending, *by_host, strict=True):
            task, absent = self.tasks[group.prompt.task], Scores([np.nan] * len(texts), 0)
            if task.toolbox:
                task.toolbox.caller.close(x.actor for x in group.responses if x.actor)
            results = {key: _as_scores(result) for own in found for key, result in own.items()}
            for key, result in results.items():
                judge_tallies[key].append(result.judge)
            keys = self._keys(task)
            scored.append(_scored(task, group, texts, [results.get(key, absent) for key in keys]))
            # An evaluation can go on without any reward but the main one.
            for key in set(keys[scored[-1].main :][:1]) - {""} if self.evaluation else keys:
                if results[key].failures < len(texts):
                    worked.add(key)
                else:
                    errors[key] = results[key].error
        self._has_worked |= worked
        for key in worked:
            self._failed_batches[key] = 0
        for key in sorted(errors.keys() - worked):
            self._failed_batches[key] += 1
            if key not in self._has_worked or self._failed_batches[key] >= _FAILED_BATCHES_TO_STOP:
                raise RljaxError(f"The reward {key!r} fails on every response:\n{errors[key]}")
        for key in sorted(judge_tallies):
            self._outages.check(key, judge_tallies[key])
        return scored


def _futures_of(pending: Sequence[_Submitted]) -> list[Future[Scores]]:
    return [future for submitted in pending for future in submitted.futures.values() if future]


def _as_scores(fields: Sequence[Any]) -> Scores:
    """Rebuilds scores that may have come from another host, as JSON lists."""
    scores = Scores(*fields)
    return scores._replace(judge=JudgeTally(*scores.judge))


def _scored(task: Task, group: Group, texts: list[str], results: Sequence[Scores]) -> ScoredGroup:
    columns = np.array([result.values for result in results], np.float32).reshape(-1, len(texts)).T
    scores, metric = np.hsplit(columns, [len(task.rewards)])
    group.rewards = {
        reward.name: x for reward, x in zip(task.rewards, scores.T.copy(), strict=True)
    }
    # A reward that failed, or whose judge did, still applies: no other may take its place.
    applying = (
        i
        for i in task.main_candidates
        if results[i].failures or results[i].judge.unanswered or not np.isnan(scores[:, i]).all()
    )
    failures = sum(result.failures for result in results)
    return ScoredGroup(group, texts, scores, failures, metric.ravel(), next(applying, task.main))
