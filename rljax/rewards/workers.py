"""Scores groups of responses in worker processes while generation goes on."""

import contextlib
import functools
import math
import os
import pickle
import queue
import signal
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from multiprocessing.connection import Connection, Pipe
from typing import Any, NamedTuple

import cloudpickle

from rljax.errors import RljaxError
from rljax.rewards import contract
from rljax.rewards.contract import JudgeTally, ScoreList

# A process that answers calls, and is killed and replaced when one takes too long.

START_UP_SECONDS = 600.0

# A new interpreter: forking is unsafe once JAX runs, and multiprocessing's spawn would run the
# user's script again.
_MAIN = (
    "import sys; descriptor, sys.path[:], sys.argv[1:] = int(sys.argv[1]), sys.argv[2:], []; "
    "from rljax.rewards.workers import serve; serve(descriptor)"
)
# The guard's input closes when the owner dies, however it dies. A thread in the worker could not
# do this job, because a loop in C code may never release the GIL.
_GUARD = 'read line; kill -s KILL -- "-$0"'

_owner: Connection | None = None  # Set inside a worker.
_clock_stops = 0  # Several of a worker's threads may wait at once.
_clock_lock = threading.Lock()


class CallFailed(Exception):
    """The call raised, ran out of time or lost its process. The message says which."""


class TimedOut(CallFailed):
    pass


class Worker:
    """Runs `setup()` in a process of its own, and passes calls to the function that it returns.

    One thread at a time may call it, and any thread may close it.
    """

    def __init__(self, setup: Callable[[], Callable]) -> None:
        self._setup = setup
        self._connection: Connection | None = None
        self._processes: list[subprocess.Popen] = []
        self._closed = False
        self._lock = threading.Lock()

    def start(self) -> None:
        """Starts the process unless it is running. Raises CallFailed if it cannot."""
        if self._connection is None:
            self._spawn()
            with owners_clock_stopped():
                self._exchange(self._setup, START_UP_SECONDS, keep_after_error=False)

    def call(self, *args: Any, timeout: float) -> Any:
        """The result, or CallFailed. An RljaxError raised in the process is raised here too."""
        self.start()
        return self._exchange(args, timeout, keep_after_error=True)

    def close(self) -> None:
        """Kills the process and its children for good. A call in progress fails."""
        self._closed = True
        self._kill()

    def _spawn(self) -> None:
        with self._lock:
            if self._closed:
                raise CallFailed("The worker is closed.")
            ours, theirs = Pipe()
            with theirs:
                process = subprocess.Popen(
                    [sys.executable, "-u", "-c", _MAIN, str(theirs.fileno()), *map(str, sys.path)],
                    stdin=subprocess.DEVNULL,
                    pass_fds=[theirs.fileno()],
                    env={**os.environ, "JAX_PLATFORMS": "cpu"},
                    start_new_session=True,  # Out of reach of Ctrl-C, and killable as a group.
                )
            guard = subprocess.Popen(
                ["/bin/sh", "-c", _GUARD, str(process.pid)],
                stdin=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                start_new_session=True,
            )
            self._connection, self._processes = ours, [process, guard]

    def _kill(self) -> int | None:
        """Returns the exit status, if there was a process."""
        with self._lock:
            processes, self._processes = self._processes, []
            for process in processes:
                with contextlib.suppress(ProcessLookupError, PermissionError):  # Already dead.
                    os.killpg(process.pid, signal.SIGKILL)
            for process in processes:
                process.communicate()
            return processes[0].returncode if processes else None

    def _discard(self) -> int | None:
        self._connection = None
        return self._kill()

    def _exchange(self, request: Any, timeout: float, *, keep_after_error: bool) -> Any:
        assert self._connection is not None
        try:
            self._connection.send_bytes(cloudpickle.dumps(request))
            kind, value = _receive(self._connection, timeout)
        except TimeoutError:
            self._discard()
            raise TimedOut(f"Timed out after {timeout:g} s.") from None
        except (EOFError, OSError):
            raise CallFailed(f"The worker died (exit status {self._discard()}).") from None
        except BaseException:
            self._discard()  # Or the next call would get this one's reply.
            raise
        if kind == "result":
            return value
        if not keep_after_error:
            self._discard()
        raise RljaxError(value) if kind == "fault" else CallFailed(value)


def _receive(connection: Connection, timeout: float) -> tuple[str, Any]:
    remaining, stopped = timeout, False
    while True:
        began = time.monotonic()
        # `poll` takes no more than about 24 days.
        if not connection.poll(START_UP_SECONDS if stopped else min(remaining, 1e6)):
            raise TimeoutError
        if not stopped:
            remaining -= time.monotonic() - began
        kind, value = connection.recv()
        if kind != "clock stopped":
            return kind, value
        stopped = value


@contextlib.contextmanager
def owners_clock_stopped() -> Iterator[None]:
    """Leaves the block out of the call's time-out, as for the start-up of the math grader."""
    _count_clock_stop(1)
    try:
        yield
    finally:
        _count_clock_stop(-1)


def _count_clock_stop(change: int) -> None:
    global _clock_stops
    with _clock_lock:
        _clock_stops += change
        if _owner is not None:
            _owner.send(("clock stopped", _clock_stops > 0))


def serve(descriptor: int) -> None:
    """The worker's main function. The first request is `setup`, and the others are calls."""
    global _owner
    os.set_inheritable(descriptor, False)
    _owner = connection = Connection(descriptor)
    handler = None
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            request = connection.recv_bytes()
            reply: tuple[str, Any] = ("result", None)
            try:
                if handler is None:
                    handler = pickle.loads(request)()
                else:
                    reply = ("result", handler(*pickle.loads(request)))
            except RljaxError as error:
                reply = ("fault", str(error))
            except BaseException:
                reply = ("exception", traceback.format_exc())
            connection.send(reply)


# Scores groups of responses in worker processes while generation goes on.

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
    return Scores(values=values, failures=len(errors), error=error, judge=contract.total(tallies))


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
