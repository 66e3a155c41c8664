"""A process that answers calls, and is killed and replaced when one takes too long."""

import contextlib
import os
import pickle
import signal
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection, Pipe
from typing import Any

import cloudpickle

from rljax.errors import RljaxError

START_UP_SECONDS = 600.0

# A new interpreter: forking is unsafe once JAX runs, and multiprocessing's spawn would run the
# user's script again.
_MAIN = (
    "import sys; descriptor, sys.path[:], sys.argv[1:] = int(sys.argv[1]), sys.argv[2:], []; "
    "from rljax.rewards.execution.worker import serve; serve(descriptor)"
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
