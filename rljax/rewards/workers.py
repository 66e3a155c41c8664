"""Runs reward functions in worker processes, with time-outs, while generation goes on.

`RewardPool` queues groups of responses for its workers. A `Worker` is one child process that
answers calls, and is killed and replaced when a call takes too long. Tools and the math grader
use workers too. `concurrent.futures` can't do this job: it can't kill one call that hangs.

If a group's call raises or times out, its responses are tried one at a time, and each that fails
again scores NaN. If that is its main reward, the response is left out of the loss and of its
group's baseline. In the weighted sum, any other NaN counts as the group's mean of that reward.
See `RewardCombiner` in algorithms/training_batch.py.

A reward that keeps timing out in several groups stops the run. One that is marked `in_process` has
no worker, and so no time-out.
"""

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
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from multiprocessing.connection import Connection, Pipe
from typing import Any, NamedTuple

import cloudpickle

from rljax.errors import RljaxError
from rljax.rewards import contract
from rljax.rewards.contract import JudgeTally, ScoreList

START_UP_SECONDS = 600.0
_TIME_OUTS_TO_STOP = 6
_TRY_IN_PROCESS = "Mark it with rljax.rewards.in_process to run it in the trainer's process."

# Each worker is a new interpreter: forking is unsafe once JAX runs, and multiprocessing's spawn
# would run the user's script again.
_WORKER_PROGRAM = (
    "import sys; descriptor, sys.path[:], sys.argv[1:] = int(sys.argv[1]), sys.argv[2:], []; "
    "from rljax.rewards.workers import worker_main; worker_main(descriptor)"
)
# A shell that kills the worker when its own input closes, which happens however the parent dies.
# A thread in the worker could not do this, because a loop in C code may never release the GIL.
_GUARD_PROGRAM = 'read line; kill -s KILL -- "-$0"'

_parent: Connection | None = None  # Inside a worker, the pipe to its parent process.
_timeout_pauses = 0  # A count, since several of a worker's threads may wait at once.
_pauses_lock = threading.Lock()


class CallFailed(Exception):
    """The call raised, ran out of time or lost its process. The message says which."""


class TimedOut(CallFailed):
    """The call ran out of time, and its worker was killed."""


class Scores(NamedTuple):
    """One reward's scores for one group of responses."""

    values: list[float]  # NaN where a score is missing or its call failed.
    failures: int  # Responses whose call raised, timed out or lost its worker.
    error: str | None = None  # Why the last failed response failed.
    judge: JudgeTally = JudgeTally()
    metrics: Sequence[tuple[str, float]] = ()  # From `log_metric`.
    extras: Sequence[dict[str, Any]] = ()  # From `log_extra`: for each response, or else empty.


class _RewardCall(NamedTuple):
    """One group that waits to be scored by the reward `name`."""

    name: str
    arguments: dict[str, list]
    size: int
    future: Future[Scores]


class RewardPool:
    """Scores groups with named reward functions, in `workers` processes.

    `timeout` is in seconds per call, and leaves out a worker's start-up.
    """

    def __init__(self, functions: Mapping[str, Callable], *, workers: int, timeout: float) -> None:
        self._functions = dict(functions)
        self._timeout = timeout
        self._closed = False
        # For each reward, the call for each response that timed out since its last success.
        self._timed_out: dict[str, list[_RewardCall]] = {name: [] for name in functions}
        self._calls: queue.SimpleQueue[_RewardCall | None] = queue.SimpleQueue()
        self._pickles = {
            name: _pickle_reward(name, function)
            for name, function in functions.items()
            if not contract.runs_in_process(function)
        }
        setup = functools.partial(_load_rewards, self._pickles)
        self._workers = [Worker(setup) for _ in range(workers)] if self._pickles else []
        # Daemons, unlike an executor's threads, let Python exit while a call hangs.
        self._threads = [
            threading.Thread(
                target=self._run_calls, args=[worker], name="rljax-reward", daemon=True
            )
            for worker in self._workers
        ]
        for thread in self._threads:
            thread.start()

    @property
    def has_in_process_rewards(self) -> bool:
        return len(self._pickles) < len(self._functions)

    def uses_workers(self, name: str) -> bool:
        """Returns False for a reward that is marked with `in_process`."""
        return name in self._pickles

    def submit(self, name: str, arguments: Mapping[str, list]) -> Future[Scores]:
        """Scores one group. The future raises RljaxError if the function breaks the contract.

        An `in_process` function is called before this returns.
        """
        if self._closed:
            raise RuntimeError("The reward pool is closed.")
        function = self._functions[name]
        size = len(next(iter(arguments.values())))
        wanted = contract.wanted_arguments(function, arguments)
        reward_call = _RewardCall(name=name, arguments=wanted, size=size, future=Future())
        if self.uses_workers(name):
            self._calls.put(reward_call)
        else:
            _run_call(reward_call, functools.partial(_call_in_process, function))
        return reward_call.future

    def close(self) -> None:
        """Kills the workers. Groups that wait are cancelled, and those in progress raise."""
        self._closed = True
        for worker in self._workers:
            worker.close()
            self._calls.put(None)
        for thread in self._threads:
            thread.join()

    def _run_calls(self, worker: "Worker") -> None:
        """Passes queued reward calls to one worker until the pool closes. It runs in a thread."""
        with contextlib.suppress(Exception):  # The first call tries again, and reports it.
            worker.start()
        while (reward_call := self._calls.get()) is not None:
            if self._closed:
                reward_call.future.cancel()
            if reward_call.future.set_running_or_notify_cancel():
                _run_call(reward_call, functools.partial(self._call_in_worker, worker, reward_call))

    def _call_in_worker(
        self, worker: "Worker", reward_call: _RewardCall, name: str, arguments: dict, size: int
    ) -> ScoreList:
        self._raise_if_timing_out(name)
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
                self._timed_out[name].append(reward_call)
            raise
        self._timed_out[name].clear()
        return scores

    def _raise_if_timing_out(self, name: str) -> None:
        """Raises RljaxError if a reward keeps timing out on the responses of several groups."""
        # One prompt's responses may all hang. More than that, and a step would take hours.
        calls = list(self._timed_out[name])
        spans_groups = any(reward_call is not calls[0] for reward_call in calls)
        if len(calls) >= _TIME_OUTS_TO_STOP and spans_groups:
            raise RljaxError(
                f"The reward {name!r} timed out after {self._timeout:g} s on {len(calls)} "
                "responses in a row. Check what it waits for, or raise scoring.timeout."
            )


def _run_call(reward_call: _RewardCall, call: Callable[[str, dict, int], ScoreList]) -> None:
    """Scores the call's group, and gives its future the scores or the exception."""
    try:
        reward_call.future.set_result(_score_group(reward_call, call))
    except Exception as error:
        reward_call.future.set_exception(error)


def _score_group(reward_call: _RewardCall, call: Callable[[str, dict, int], ScoreList]) -> Scores:
    """Scores a group in one call, or one response at a time if that call fails."""
    if reward_call.size > 1:
        with contextlib.suppress(CallFailed):
            return _joined([call(reward_call.name, reward_call.arguments, reward_call.size)])
    # One at a time, so that a bad response costs only its own score.
    results: list[ScoreList | CallFailed] = []
    for index in range(reward_call.size):
        single = {key: [column[index]] for key, column in reward_call.arguments.items()}
        try:
            results.append(call(reward_call.name, single, 1))
        except CallFailed as failure:
            results.append(failure)
    return _joined(results)


def _joined(results: Sequence[ScoreList | CallFailed]) -> Scores:
    """Returns a group's scores from those of its calls. A call that failed had one response."""
    values: list[float] = []
    errors = []
    tallies = []
    metrics = []
    extras: list[dict[str, Any]] = []
    for result in results:
        if isinstance(result, CallFailed):
            values.append(math.nan)
            extras.append({})
            errors.append(str(result))
        else:
            values += result
            extras += result.log.extras
            metrics += result.log.metrics
            tallies.append(result.judge)
    return Scores(
        values=values,
        failures=len(errors),
        error=errors[-1] if errors else None,
        judge=contract.sum_tallies(tallies),
        metrics=tuple(metrics),
        extras=extras if any(extras) else (),
    )


def _call_in_process(function: Callable, name: str, arguments: dict, size: int) -> ScoreList:
    try:
        return contract.call_reward(name, function, arguments, size)
    except RljaxError:
        raise
    except Exception as error:
        raise CallFailed(traceback.format_exc()) from error


def _pickle_reward(name: str, function: Callable) -> bytes:
    try:
        return cloudpickle.dumps(function)
    except Exception as error:
        cause = f"Reward {name!r} cannot be sent to a worker: {error}."
        raise RljaxError(f"{cause} {_TRY_IN_PROCESS}") from error


def _load_rewards(pickles: Mapping[str, bytes]) -> Callable[[str, dict, int], list[float]]:
    """Unpickles the rewards as a worker starts, so that their imports are not timed.

    Returns the function that answers the worker's calls.
    """
    functions = {}
    for name, pickled in pickles.items():
        try:
            functions[name] = pickle.loads(pickled)
        except Exception as error:
            cause = f"Reward {name!r} cannot be loaded in a worker: {error!r}."
            raise RljaxError(f"{cause} {_TRY_IN_PROCESS}") from error
    return lambda name, arguments, size: contract.call_reward(
        name, functions[name], arguments, size
    )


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
            with timeout_paused():
                self._exchange(self._setup, START_UP_SECONDS, keep_after_error=False)

    def call(self, *args: Any, timeout: float) -> Any:
        """Calls the worker's function, and returns its result or raises CallFailed.

        An RljaxError in the worker is raised here as an RljaxError.
        """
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
            parent_end, child_end = Pipe()
            with child_end:
                process = subprocess.Popen(
                    [
                        sys.executable,
                        "-u",
                        "-c",
                        _WORKER_PROGRAM,
                        str(child_end.fileno()),
                        *map(str, sys.path),
                    ],
                    stdin=subprocess.DEVNULL,
                    pass_fds=[child_end.fileno()],
                    env={**os.environ, "JAX_PLATFORMS": "cpu"},
                    start_new_session=True,  # Out of reach of Ctrl-C, and killable as a group.
                )
            guard = subprocess.Popen(
                ["/bin/sh", "-c", _GUARD_PROGRAM, str(process.pid)],
                stdin=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                start_new_session=True,
            )
            self._connection = parent_end
            self._processes = [process, guard]

    def _kill(self) -> int | None:
        """Kills the process, its children and its guard. Returns its exit status, if it had one."""
        with self._lock:
            processes = self._processes
            self._processes = []
            for process in processes:
                with contextlib.suppress(ProcessLookupError, PermissionError):  # Already dead.
                    os.killpg(process.pid, signal.SIGKILL)
            for process in processes:
                process.communicate()
            return processes[0].returncode if processes else None

    def _discard(self) -> int | None:
        """Kills the process so that the next call starts another, and returns its exit status."""
        self._connection = None
        return self._kill()

    def _exchange(self, request: Any, timeout: float, *, keep_after_error: bool) -> Any:
        """Sends one request to the process, and returns the result in its reply."""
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
        if kind == "rljax_error":
            raise RljaxError(value)
        raise CallFailed(value)


def _receive(connection: Connection, timeout: float) -> tuple[str, Any]:
    """Returns a worker's reply as (kind, value). The time-out stands still while it is paused."""
    remaining = timeout
    is_paused = False
    while True:
        poll_start = time.monotonic()
        # `poll` takes no more than about 24 days.
        if not connection.poll(START_UP_SECONDS if is_paused else min(remaining, 1e6)):
            raise TimeoutError
        if not is_paused:
            remaining -= time.monotonic() - poll_start
        kind, value = connection.recv()
        if kind != "paused":
            return kind, value
        is_paused = value


@contextlib.contextmanager
def timeout_paused() -> Iterator[None]:
    """Leaves the block out of the current call's time-out. Outside a worker it does nothing.

    It is for waits that aren't the function's fault, such as the start-up of the math grader.
    """
    _count_pause(1)
    try:
        yield
    finally:
        _count_pause(-1)


def _count_pause(change: int) -> None:
    global _timeout_pauses
    with _pauses_lock:
        _timeout_pauses += change
        if _parent is not None:
            _parent.send(("paused", _timeout_pauses > 0))


def worker_main(descriptor: int) -> None:
    """Answers the parent's requests. The first is a `Worker`'s `setup`, and the rest are calls."""
    global _parent
    os.set_inheritable(descriptor, False)
    connection = Connection(descriptor)
    _parent = connection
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
                reply = ("rljax_error", str(error))
            except BaseException:
                reply = ("exception", traceback.format_exc())
            connection.send(reply)
