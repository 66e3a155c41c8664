"""Calls tools that have no state in worker processes, which are killed at the time-out.

The workers import this module, so it must stay free of JAX and other slow imports.
"""

import asyncio
import atexit
import contextlib
import functools
import inspect
import io
import logging
import os
import sys
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from rljax import redaction
from rljax.episodes import stateless
from rljax.errors import RljaxError
from rljax.rewards.execution.worker import CallFailed, TimedOut, Worker, owners_clock_stopped

IDLE_SECONDS = 120.0  # A worker that has had no call for this long is closed.
# While these start, quick calls finish on the others, so a burst of calls needs few workers.
_MOST_STARTING = min(os.cpu_count() or 1, 4)
_SECONDS_TO_CANCEL = 0.5  # For a coroutine's `finally` blocks, before its worker is killed.


class ToolResult(NamedTuple):
    text: str  # What goes back to the model.
    has_failed: bool = False
    has_timed_out: bool = False


def time_out(seconds: float) -> TimeoutError:
    return TimeoutError(f"No answer in {seconds:g} s.")


def result_of(value: Any = None, error: BaseException | None = None) -> ToolResult:
    """Turns what a tool returned or raised into the text for the model."""
    try:
        if error is not None:
            # A client's error may quote its URL or its key, and this text reaches the samples.
            value = {"error": redaction.redacted_text(f"{type(error).__name__}: {error}")}
        text = str(value)
    except Exception as fault:  # As for an integer of more digits than Python will print.
        return ToolResult(str({"error": f"The result has no text: {type(fault).__name__}"}), True)
    return ToolResult(text, error is not None, isinstance(error, TimeoutError))


class _Request(NamedTuple):
    """A call, and the settings of the trainer's process that a tool could notice."""

    pickled_tool: bytes
    arguments: Mapping[str, Any]
    timeout: float
    folder: str
    recursion_limit: int
    most_digits: int


class _Reply(NamedTuple):
    result: ToolResult | None  # None if the tool couldn't be loaded.
    printed: str = ""
    logged: Sequence[dict[str, Any]] = ()


class _LogCollector(logging.Handler):
    """Keeps the fields of a call's log records, as values that can be pickled."""

    def __init__(self) -> None:
        super().__init__()
        self.records: list[dict[str, Any]] = []

    def emit(self, record: logging.LogRecord) -> None:
        with contextlib.suppress(Exception):  # A malformed message doesn't fail the call.
            fields = vars(record) | {"msg": self.format(record)}
            fields |= dict.fromkeys(["args", "exc_info", "exc_text", "stack_info"])
            for name, value in fields.items():
                if not isinstance(value, int | float | None):
                    fields[name] = str(value)
            self.records.append(fields)


class ToolWorkers:
    """A pool that grows with the calls under way. Any of its workers can take any tool."""

    def __init__(self) -> None:
        self._idle: list[tuple[Worker, float]] = []  # Each with the time of its last call.
        self._busy: dict[Worker, object] = {}  # Each with the owner of its call.
        self._starting = 0
        self._changed = threading.Condition()

    def call(
        self, tool: Callable, arguments: Mapping[str, Any], timeout: float, owner: object
    ) -> ToolResult | None:
        """Makes a call, or returns None without running the tool. Start-up isn't timed."""
        pickled = stateless.dumps(tool, arguments)
        if pickled is None:
            return None
        request = _Request(
            pickled_tool=pickled,
            arguments=arguments,
            timeout=timeout,
            folder=os.getcwd(),
            recursion_limit=sys.getrecursionlimit(),
            most_digits=sys.get_int_max_str_digits(),
        )
        grace = _SECONDS_TO_CANCEL if inspect.iscoroutinefunction(tool) else 0
        worker = self._acquire(pickled, owner)
        try:
            reply: _Reply = worker.call(request, timeout=timeout + grace)
        except CallFailed as failure:
            self._discard(worker)
            return result_of(error=time_out(timeout) if isinstance(failure, TimedOut) else failure)
        self._release(worker)
        for record in map(logging.makeLogRecord, reply.logged):
            logger = logging.getLogger(record.name)
            if logger.isEnabledFor(record.levelno):
                logger.handle(record)
        if reply.printed:
            print(reply.printed, end="")  # A notebook shows only what this process prints.
        return reply.result

    def close_idle(self, idle_seconds: float = 0.0) -> None:
        """Closes the workers that have had no call for that long."""
        with self._changed:
            latest = time.monotonic() - idle_seconds
            unused = [worker for worker, since in self._idle if since <= latest]
            self._idle = [(worker, since) for worker, since in self._idle if since > latest]
        for worker in unused:
            worker.close()

    def close(self, owner: object) -> None:
        """Closes the idle workers, and those that are busy with that owner's calls."""
        with self._changed:
            busy = [worker for worker, user in self._busy.items() if user is owner]
        for worker in busy:
            self._discard(worker)
        self.close_idle()

    def _acquire(self, pickled_tool: bytes, owner: object) -> Worker:
        with self._changed:
            self._changed.wait_for(lambda: self._idle or self._starting < _MOST_STARTING)
            if self._idle:
                worker, _ = self._idle.pop()
                self._busy[worker] = owner
                return worker
            self._starting += 1
            worker = Worker(functools.partial(_set_up, pickled_tool))
            self._busy[worker] = owner
        try:
            worker.start()
        except (CallFailed, OSError) as failure:
            self._discard(worker)
            raise RljaxError(
                f"No worker could be started for a tool: {failure} Lower episodes.concurrency, or "
                "mark the tool with rljax.rewards.in_process to run it in the trainer's process."
            ) from None
        finally:
            with self._changed:
                self._starting -= 1
                self._changed.notify_all()
        return worker

    def _release(self, worker: Worker) -> None:
        with self._changed:
            if worker in self._busy:
                del self._busy[worker]
                self._idle.append((worker, time.monotonic()))
                self._changed.notify_all()

    def _discard(self, worker: Worker) -> None:
        with self._changed:
            self._busy.pop(worker, None)
        worker.close()


# The workers keep nothing between calls, so a process's runs and models share them.
workers = ToolWorkers()
atexit.register(workers.close_idle)


def _set_up(pickled_tool: bytes) -> Callable[[_Request], _Reply]:
    """Runs in a worker as it starts, and imports the libraries of the tool that it is for."""
    with contextlib.suppress(Exception):  # The first call reports it.
        stateless.loads(pickled_tool)
    return _answer


def _answer(request: _Request) -> _Reply:
    """Runs in a worker, for each call."""
    os.chdir(request.folder)
    sys.setrecursionlimit(request.recursion_limit)
    sys.set_int_max_str_digits(request.most_digits)
    try:
        with owners_clock_stopped():
            tool = stateless.loads(request.pickled_tool)
    except Exception:
        return _Reply(None)
    log = _LogCollector()
    logging.basicConfig(level=logging.NOTSET, format="%(message)s", handlers=[log], force=True)
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        try:
            value = tool(**request.arguments)
            if inspect.isawaitable(value):
                value = asyncio.run(_within(request.timeout, value))
            result = result_of(value)
        except BaseException as error:
            result = result_of(error=error)
    return _Reply(result, printed.getvalue(), log.records)


async def _within(seconds: float, awaitable: Any) -> Any:
    with contextlib.suppress(asyncio.CancelledError):
        task = asyncio.current_task()
        assert task
        asyncio.get_running_loop().call_later(seconds, task.cancel)
        return await awaitable
    raise time_out(seconds)
