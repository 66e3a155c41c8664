"""Sends finished groups to the reward functions, and collects their scores.

It also stops a run or an evaluation whose reward keeps failing, or whose judge stops answering.
"""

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
from rljax.devices.interrupts import StopRequest
from rljax.errors import RljaxError
from rljax.models.tokenizer import Tokenizer
from rljax.rewards import contract
from rljax.rewards.contract import STATE_KEY, JudgeTally, TrainerState
from rljax.rewards.workers import RewardPool, Scores
from rljax.tasks.task import Task
from rljax.tools.episodes import with_opening
from rljax.trajectories import Group

# A reward that has worked before stops the run if it fails on this many whole batches in a row.
_FAILED_BATCHES_TO_STOP = 3
# One prompt may be too long for a judge that works, and a few of its replies may be unreadable.
_GROUPS_TO_STOP = 2
_QUESTIONS_TO_STOP = 4
# An evaluation has no next batch that would show whether the judge is down.
_SHARE_OF_AN_EVALUATION_TO_STOP = 0.1
# A judge that gave verdicts earlier in the same batch needs more evidence against it.
_LAST_GROUPS_TO_STOP = 8


class ScoredGroup(NamedTuple):
    """A group of G responses, with the raw scores from its task's reward functions."""

    group: Group
    texts: list[str]  # The decoded responses.
    scores: np.ndarray  # [G, the task's rewards], with NaN for a missing score.
    failures: int  # How many scores are missing because a function failed.
    metric: np.ndarray = np.empty(0)  # [G]: the user's `selection.metric`, if there is one.
    main: int = 0  # The index of the reward that is this group's main one.
    logged: Sequence[tuple[str, str, float]] = ()  # By `log_metric`: reward, name and value.
    extras: Sequence[dict[str, Any]] = ()  # By `log_extra`, for each response.

    @property
    def main_scores(self) -> np.ndarray:
        """The [G] scores of the main reward, which are NaN if the task has no rewards."""
        return self.scores[:, self.main] if self.scores.size else np.full(len(self.texts), np.nan)


class _Submission(NamedTuple):
    """A group whose scoring has begun."""

    texts: list[str]
    arguments: dict[str, list]  # For the functions that run in this process, if there are any.
    futures: dict[str, Future[Scores] | None]  # None for a function that runs in this process.


@dataclass
class Scorer:
    """Scores groups in the background: `submit` each as it finishes, and then `collect` a batch.

    With several hosts, each scores its share of the groups, and all get every score.

    Attributes:
        evaluation: whether the groups' prompts are held-out rows.
        stop: a request to stop, which ends a wait for scores.
        max_steps: the run's number of steps, for a reward's `trainer_state`.
        epochs_per_step: the share of the training prompts that a step takes, for the same.
    """

    tasks: Sequence[Task]
    tokenizer: Tokenizer
    pool: RewardPool
    max_new_tokens: int
    evaluation: bool = False
    stop: StopRequest = field(default_factory=StopRequest)
    max_steps: int = 0
    epochs_per_step: float = 0.0

    def __post_init__(self) -> None:
        self._pending: dict[int, Future[_Submission]] = {}  # By the group's number.
        self._detokenizer = ThreadPoolExecutor(1, "detokenizer")
        self._task_tokenizers = [
            self.tokenizer.with_prompt_format(task.prompt_format) for task in self.tasks
        ]
        self._has_worked: set[str] = set()
        self._failed_batches: Counter[str] = Counter()
        self._outages = OutageDetector(evaluation=self.evaluation)

    def submit(self, group: Group) -> None:
        """Starts scoring a finished group, and returns at once so that decoding can go on."""
        self._pending[group.number] = self._detokenizer.submit(self._send, group.snapshot())

    def collect(self, groups: Sequence[Group]) -> list[ScoredGroup]:
        """Waits for the scores of submitted groups, and closes the groups' environments.

        Raises:
            RljaxError: a reward function keeps failing, or its judge is down.
        """
        submissions = [self._pending.pop(group.number).result() for group in groups]
        self.stop.wait_for(_worker_futures(submissions))
        with self.stop.interruptible():
            results_by_host = hosts.run_on_all(lambda: self._local_results(submissions))

        scored_groups = []
        worked = set()
        errors = {}
        judge_tallies = defaultdict(list)
        for index, (group, submission) in enumerate(zip(groups, submissions, strict=True)):
            task = self.tasks[group.prompt.task]
            if task.toolbox:
                handles = (
                    response.environment_handle
                    for response in group.responses
                    if response.environment_handle
                )
                task.toolbox.executor.close(handles)
            results = {
                key: _as_scores(result)
                for host_results in results_by_host
                for key, result in host_results[index].items()
            }
            for key, result in results.items():
                judge_tallies[key].append(result.judge)

            size = len(submission.texts)
            keys = self._column_keys(task)
            not_called = Scores([np.nan] * size, 0)
            columns = [results[key] if key else not_called for key in keys]
            scored = _scored_group(task, group, submission.texts, columns)
            scored_groups.append(scored)

            # An evaluation can go on without any reward but the main one.
            needed_keys = keys[scored.main : scored.main + 1] if self.evaluation else keys
            for key in filter(None, needed_keys):
                if results[key].failures < size:
                    worked.add(key)
                else:
                    errors[key] = results[key].error

        self._check_failures(worked, errors)
        for key in sorted(judge_tallies):
            self._outages.check(key, judge_tallies[key])
        return scored_groups

    def _send(self, group: Group) -> _Submission:
        """Decodes a group, and sends it to the workers if this host scores it."""
        task = self.tasks[group.prompt.task]
        texts = [self.tokenizer.decode(response.token_ids.tolist()) for response in group.responses]
        arguments = self._reward_arguments(task, group, texts)
        futures: dict[str, Future[Scores] | None] = {}
        if hosts.owns(group.number):
            for key in filter(None, self._column_keys(task)):
                uses_workers = self.pool.uses_workers(key)
                futures[key] = self.pool.submit(key, arguments) if uses_workers else None
        return _Submission(texts, arguments if None in futures.values() else {}, futures)

    def _reward_arguments(self, task: Task, group: Group, texts: list[str]) -> dict[str, list]:
        """Returns all that a reward function may name. As in TRL, each has an item per response."""
        responses = group.responses
        rows = task.eval if self.evaluation else task.train
        row = rows[group.prompt.row]

        # An environment's `reset` may have added other text to the prompt of each response.
        openings = [response.episode.opening if response.episode else "" for response in responses]
        full_rows = {opening: with_opening(row, opening) for opening in set(openings)}
        tokenizer = self._task_tokenizers[group.prompt.task]
        rendered = {opening: tokenizer.render(full_row) for opening, full_row in full_rows.items()}

        completions: list
        if task.toolbox:
            completions = [copy.deepcopy(response.messages) for response in responses]
        elif isinstance(row["prompt"], str):
            completions = list(texts)
        else:
            completions = [[{"role": "assistant", "content": text}] for text in texts]

        arguments = {
            **{column: [row.get(column)] * len(responses) for column in task.columns},
            "prompts": [full_rows[opening]["prompt"] for opening in openings],
            "prompt_texts": [rendered[opening] for opening in openings],
            "completions": completions,
            "completion_ids": [
                response.token_ids[response.written].tolist() for response in responses
            ],
            "max_new_tokens": [self.max_new_tokens] * len(responses),
            STATE_KEY: [self._trainer_state(group)] * len(responses),
        }
        if task.has_environment:
            arguments["environments"] = [response.environment for response in responses]
            arguments["episodes"] = [response.episode for response in responses]
        return arguments

    def _trainer_state(self, group: Group) -> TrainerState:
        step = max(int(response.versions.max(initial=0)) for response in group.responses)
        return TrainerState(
            global_step=step,
            max_steps=self.max_steps,
            epoch=step * self.epochs_per_step,
            is_world_process_zero=hosts.is_first(),
        )

    def _column_keys(self, task: Task) -> list[str | None]:
        """Returns the pool's key for each column of scores, or None for a skipped reward."""
        keys = _functions_by_key(task, self.tasks)
        if not self.evaluation:
            return list(keys)
        # The selection metric comes after the rewards, so `zip` leaves it out of an evaluation.
        pairs = zip(keys, task.rewards, strict=False)
        return [None if reward.name in task.skipped_in_eval else key for key, reward in pairs]

    def _local_results(self, submissions: Sequence[_Submission]) -> list[dict[str, Scores]]:
        """Returns each group's scores by key, which are empty for the groups of other hosts.

        An `in_process` function is called here, while nothing else uses the devices.
        """
        for future in _worker_futures(submissions):
            if future.done():
                future.result()  # An error is raised without waiting for the groups before it.
        return [
            {
                key: (future or self.pool.submit(key, submission.arguments)).result()
                for key, future in submission.futures.items()
            }
            for submission in submissions
        ]

    def _check_failures(self, worked: set[str], errors: dict[str, str | None]) -> None:
        """Raises if a reward failed on a whole batch, and has never worked or keeps failing.

        Args:
            worked: the keys of the functions that scored some response of this batch.
            errors: the error of each function that failed on a whole group of this batch.
        """
        self._has_worked |= worked
        for key in worked:
            self._failed_batches[key] = 0
        for key in sorted(errors.keys() - worked):
            self._failed_batches[key] += 1
            if key not in self._has_worked or self._failed_batches[key] >= _FAILED_BATCHES_TO_STOP:
                raise RljaxError(f"The reward {key!r} fails on every response:\n{errors[key]}")


@contextlib.contextmanager
def open_pool(tasks: Sequence[Task], config: ScoringConfig) -> Iterator[RewardPool]:
    """Yields a pool that runs the tasks' rewards. On exit it closes all open environments too."""
    functions: dict[str, Callable[..., Any]] = {}
    for task in tasks:
        functions |= _functions_by_key(task, tasks)
    with contextlib.ExitStack() as stack:
        for caller in {task.toolbox.executor for task in tasks if task.toolbox}:
            stack.callback(caller.close_all)
        pool = RewardPool(functions, workers=config.workers, timeout=config.timeout)
        yield stack.enter_context(contextlib.closing(pool))


class OutageDetector:
    """Notices that a reward's judge has stopped giving verdicts, within a batch or over several."""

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
        outage = contract.sum_tallies(groups)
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


def _functions_by_key(task: Task, tasks: Sequence[Task]) -> dict[str, Callable[..., Any]]:
    """Returns a task's rewards and then its selection metric, by their keys in the pool."""
    prefix = task.metric_prefix(tasks)
    functions = {prefix + reward.name: reward.function for reward in task.rewards}
    if task.metric:
        functions["selection.metric"] = task.metric
    return functions


def _worker_futures(submissions: Sequence[_Submission]) -> list[Future[Scores]]:
    return [
        future for submission in submissions for future in submission.futures.values() if future
    ]


def _as_scores(fields: Sequence[Any]) -> Scores:
    """Rebuilds scores that may have come from another host, as JSON lists."""
    scores = Scores(*fields)
    return scores._replace(judge=JudgeTally(*scores.judge))


def _scored_group(
    task: Task, group: Group, texts: list[str], columns: Sequence[Scores]
) -> ScoredGroup:
    """Builds a ScoredGroup from the results of each function, and sets `group.rewards`."""
    table = np.array([column.values for column in columns], np.float32).reshape(-1, len(texts)).T
    scores, metric = np.hsplit(table, [len(task.rewards)])
    names = [reward.name for reward in task.rewards]
    group.rewards = dict(zip(names, scores.T.copy(), strict=True))

    main = task.main
    for index in task.main_candidates:
        # A reward that failed, or whose judge did, still applies: no other may take its place.
        has_failed = columns[index].failures or columns[index].judge.unanswered
        if has_failed or not np.isnan(scores[:, index]).all():
            main = index
            break

    logged = []
    extras: list[dict[str, Any]] = [{} for _ in texts]
    for reward, column in zip([*names, "selection.metric"], columns, strict=False):
        logged += [(reward, name, value) for name, value in column.metrics]
        for response_extras, added in zip(extras, column.extras, strict=False):
            response_extras.update(added)
    return ScoredGroup(
        group=group,
        texts=texts,
        scores=scores,
        failures=sum(column.failures for column in columns),
        metric=metric.ravel(),
        main=main,
        logged=logged,
        extras=extras,
    )
