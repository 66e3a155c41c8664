"""Scores groups of responses in worker processes while generation goes on."""

import contextlib
import functools
import math
import pickle
import queue
import threading
import traceback
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from typing import NamedTuple

import cloudpickle

from rljax.errors import RljaxError
from rljax.rewards import contract, judge_tally
from rljax.rewards.contract import ScoreList
from rljax.rewards.execution.worker import CallFailed, TimedOut, Worker
from rljax.rewards.judge_tally import JudgeTally

_TIME_OUTS_TO_STOP = 6
_TRY_IN_PROCESS = "Mark it with rljax.rewards.in_process to run it in the trainer's process."


class Scores(NamedTuple):
    values: list[float]  # NaN where a score is missing or its call failed.
    failures: int
    error: str | None = None  # Why the last failed response failed.
    judge: JudgeTally = JudgeTally()


class _Job(NamedTuple):
    name: str
    arguments: dict[str, list]
    size: int
    future: Future[Scores]


class RewardPool:
    """Runs reward functions. `timeout` is in seconds per call, and leaves out start-up."""

    def __init__(self, functions: Mapping[str, Callable], *, workers: int, timeout: float) -> None:
        self._functions = dict(functions)
        self._timeout = timeout
        self._closed = False
        self._timed_out: dict[str, list[_Job]] = {name: [] for name in functions}
        self._jobs: queue.SimpleQueue[_Job | None] = queue.SimpleQueue()
        self._pickles = {
            name: _pickle(name, function)
            for name, function in functions.items()
            if not contract.runs_in_process(function)
        }
        setup = functools.partial(_load, self._pickles)
        self._workers = [Worker(setup) for _ in range(workers if self._pickles else 0)]
        # Daemons, unlike an executor's threads, let Python exit while a call hangs.
        self._threads = [
            threading.Thread(target=self._feed, args=[worker], name="rljax-reward", daemon=True)
            for worker in self._workers
        ]
        for thread in self._threads:
            thread.start()

    def uses_workers(self, name: str) -> bool:
        return name in self._pickles

    def submit(self, name: str, arguments: Mapping[str, list]) -> Future[Scores]:
        """Scores one group. The future raises RljaxError if the function breaks the contract.

        An `in_process` function is called before this returns.
        """
        if self._closed:
            raise RuntimeError("The reward pool is closed.")
        function = self._functions[name]
        size = len(next(iter(arguments.values())))
        job = _Job(name, contract.wanted_arguments(function, arguments), size, Future())
        if self.uses_workers(name):
            self._jobs.put(job)
        else:
            _finish(job, functools.partial(_call_here, function))
        return job.future

    def close(self) -> None:
        """Kills the workers. Groups that wait are cancelled, and those in progress raise."""
        self._closed = True
        for worker in self._workers:
            worker.close()
            self._jobs.put(None)
        for thread in self._threads:
            thread.join()

    def _feed(self, worker: Worker) -> None:
        with contextlib.suppress(Exception):  # The first job tries again, and reports it.
            worker.start()
        while (job := self._jobs.get()) is not None:
            if self._closed:
                job.future.cancel()
            if job.future.set_running_or_notify_cancel():
                _finish(job, functools.partial(self._call_in, worker, job))

    def _call_in(
        self, worker: Worker, job: _Job, name: str, arguments: dict, size: int
    ) -> ScoreList:
        self._check_is_answering(name)
        try:
            worker.start()
        except CallFailed as failure:
            names = ", ".join(map(repr, self._pickles))
            cause = f"No worker could be started for reward {names}: {failure}"
            raise RljaxError(f"{cause} {_TRY_IN_PROCESS}") from None
        try:
            scores = worker.call(name, arguments, size, timeout=self._timeout)
        except CallFailed as failure:
            if self._closed:
                raise RuntimeError("The reward pool is closed.") from None
            if isinstance(failure, TimedOut) and size == 1:
                self._timed_out[name].append(job)
            raise
        self._timed_out[name].clear()
        return scores

    def _check_is_answering(self, name: str) -> None:
        """One prompt's responses may all hang. More than that, and a step would take hours."""
        jobs = list(self._timed_out[name])
        if len(jobs) >= _TIME_OUTS_TO_STOP and any(job is not jobs[0] for job in jobs):
            raise RljaxError(
                f"The reward {name!r} timed out after {self._timeout:g} s on {len(jobs)} responses "
                "in a row. Check what it waits for, or raise scoring.timeout."
            )


def _finish(job: _Job, call: Callable[[str, dict, int], ScoreList]) -> None:
    try:
        job.future.set_result(_score(job, call))
    except Exception as error:
        job.future.set_exception(error)


def _score(job: _Job, call: Callable[[str, dict, int], ScoreList]) -> Scores:
    if job.size > 1:
        with contextlib.suppress(CallFailed):
            scores = call(job.name, job.arguments, job.size)
            return Scores(list(scores), 0, judge=scores.judge)
    # One at a time, so that a bad response costs only its own score.
    values: list[float] = []
    errors = []
    tallies = []
    for index in range(job.size):
        single = {key: [column[index]] for key, column in job.arguments.items()}
        try:
            scores = call(job.name, single, 1)
            values += scores
            tallies.append(scores.judge)
        except CallFailed as failure:
            values.append(math.nan)
            errors.append(str(failure))
    error = errors[-1] if errors else None
    return Scores(
        values=values, failures=len(errors), error=error, judge=judge_tally.total(tallies)
    )


def _call_here(function: Callable, name: str, arguments: dict, size: int) -> ScoreList:
    try:
        return contract.call(name, function, arguments, size)
    except RljaxError:
        raise
    except Exception as error:
        raise CallFailed(traceback.format_exc()) from error


def _pickle(name: str, function: Callable) -> bytes:
    try:
        return cloudpickle.dumps(function)
    except Exception as error:
        cause = f"Reward {name!r} cannot be sent to a worker: {error}."
        raise RljaxError(f"{cause} {_TRY_IN_PROCESS}") from error


def _load(pickles: Mapping[str, bytes]) -> Callable[[str, dict, int], list[float]]:
    """Runs in a worker as it starts, so that the functions' imports are not timed."""
    functions = {}
    for name, pickled in pickles.items():
        try:
            functions[name] = pickle.loads(pickled)
        except Exception as error:
            cause = f"Reward {name!r} cannot be loaded in a worker: {error!r}."
            raise RljaxError(f"{cause} {_TRY_IN_PROCESS}") from error
    return lambda name, arguments, size: contract.call(name, functions[name], arguments, size)
