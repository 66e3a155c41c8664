"""The event loop of users' coroutines, which survives one that blocks.

All coroutines share one loop, because a client, a lock or a semaphore stays bound to the first
loop that it meets. A coroutine that blocks would stop an ordinary loop for good. So this loop runs
each step of a task, from one `await` to the next, on a second thread, and waits for it. Steps still
run one at a time, but the loop can leave behind a step that outlasts the time-out.
"""

import asyncio
import contextlib
import contextvars
import functools
import queue
import sys
import threading
import time
import types
from collections.abc import Callable, Coroutine, Generator, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field
from typing import Any

from rljax.config.fields import EpisodesConfig


@dataclass(eq=False)
class CallClock:
    """Times one call. It stands still while another call's coroutine holds the loop."""

    timeout: float
    began: float = field(default_factory=time.monotonic)
    seconds_held_up: float = 0.0
    waiting_since: float | None = None  # When another call's step began, while that step runs.

    def seconds_left(self) -> float:
        now = self.waiting_since or time.monotonic()
        return self.timeout - (now - self.began - self.seconds_held_up)


class DaemonThread:
    """Runs functions in order. Python can exit while one hangs, which an executor wouldn't let."""

    def __init__(self) -> None:
        self._jobs: queue.SimpleQueue[tuple[Callable, Future] | None] = queue.SimpleQueue()
        threading.Thread(target=self._work, name="rljax-call", daemon=True).start()

    def submit(self, function: Callable[[], Any]) -> Future:
        future: Future = Future()
        self._jobs.put((function, future))
        return future

    def end(self) -> None:
        """Ends the thread once it has run the functions that it was given."""
        self._jobs.put(None)

    def _work(self) -> None:
        for function, future in iter(self._jobs.get, None):
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(function())
                except BaseException as error:
                    future.set_exception(error)


class ThreadPerJob(ThreadPoolExecutor):
    """An executor that jobs which hang can't use up. asyncio asks for this base class."""

    def submit(self, function: Callable, /, *args: Any, **kwargs: Any) -> Future:
        thread = DaemonThread()
        future = thread.submit(functools.partial(function, *args, **kwargs))
        thread.end()
        return future


# A task inherits it from the call that started the task.
_clock_of_task: contextvars.ContextVar[CallClock] = contextvars.ContextVar("clock_of_task")


class ToolLoop(asyncio.SelectorEventLoop):
    """It runs from the moment that it is made until Python exits."""

    def __init__(self) -> None:
        self._seconds_blocked = 0.0
        super().__init__()
        self._step_thread = DaemonThread()
        self._clocks: set[CallClock] = set()  # Of the calls that are under way.
        self._is_in_a_step = False
        self._clocks_lock = threading.Lock()
        self.set_debug(False)  # Its checks refuse the steps' thread.
        self.set_default_executor(ThreadPerJob())
        self.set_task_factory(self._new_task)
        threading.Thread(target=self._keep_running, name="rljax-tools", daemon=True).start()

    def submit(self, coroutine: Coroutine, clock: CallClock) -> Future:
        """Starts a call from any thread. Cancelling the future cancels the coroutine."""
        with self._clocks_lock:
            self._clocks.add(clock)
            if self._is_in_a_step:
                clock.waiting_since = time.monotonic()
        context = contextvars.copy_context()
        context.run(_clock_of_task.set, clock)
        future = context.run(asyncio.run_coroutine_threadsafe, coroutine, self)
        future.add_done_callback(lambda _: self._forget(clock))
        return future

    def time(self) -> float:
        """Leaves out the steps that were left behind, so that they fire no other call's timers."""
        return super().time() - self._seconds_blocked

    def _forget(self, clock: CallClock) -> None:
        with self._clocks_lock:
            self._clocks.discard(clock)

    def _keep_running(self) -> None:
        while True:
            with contextlib.suppress(
                SystemExit, KeyboardInterrupt
            ):  # From a task that a tool made.
                self.run_forever()

    def _new_task(self, loop: asyncio.AbstractEventLoop, coroutine: Any, **options: Any) -> Any:
        async def run() -> Any:
            return await self._steps_of(coroutine)

        task = asyncio.Task(run(), loop=loop, **options)
        task.add_done_callback(lambda _: coroutine.close())  # It may never have begun.
        return task

    @types.coroutine
    def _steps_of(self, coroutine: Coroutine) -> Generator[Any, Any, Any]:
        """Does what `await coroutine` does, with each step on the steps' thread."""
        clock = _clock_of_task.get(None) or CallClock(EpisodesConfig.timeout)
        context = contextvars.copy_context()
        resume: Callable[[], Any] = functools.partial(coroutine.send, None)
        while True:
            step = self._run_step(functools.partial(context.run, resume), clock)
            if not step.done():
                yield from _wait_despite_cancellation(step).__await__()
            try:
                awaited = step.result()
            except StopIteration as end:
                return end.value
            try:
                resume = functools.partial(coroutine.send, (yield awaited))
            except GeneratorExit:
                raise
            except BaseException as error:
                resume = functools.partial(coroutine.throw, error)

    def _run_step(self, resume: Callable[[], Any], clock: CallClock) -> Future:
        """Waits for a step until the time-out. After that, later steps get a new thread."""
        task = asyncio.current_task(self)
        hooks = sys.get_asyncgen_hooks()

        def step() -> Any:
            asyncio._set_running_loop(self)
            sys.set_asyncgen_hooks(*hooks)
            if sys.version_info < (3, 14):  # From then on, each thread has its own current task.
                return resume()
            asyncio._enter_task(self, task)
            try:
                return resume()
            finally:
                asyncio._leave_task(self, task)

        with self._other_clocks_stopped(clock):
            future = self._step_thread.submit(step)
            if not wait([future], clock.timeout).done:
                self._seconds_blocked += clock.timeout
                self._step_thread.end()
                self._step_thread = DaemonThread()
        return future

    @contextlib.contextmanager
    def _other_clocks_stopped(self, running: CallClock) -> Iterator[None]:
        with self._clocks_lock:
            self._is_in_a_step = True
            for clock in self._clocks - {running}:
                clock.waiting_since = time.monotonic()
        try:
            yield
        finally:
            with self._clocks_lock:
                self._is_in_a_step = False
                for clock in self._clocks:
                    if clock.waiting_since:
                        clock.seconds_held_up += time.monotonic() - clock.waiting_since
                        clock.waiting_since = None


async def _wait_despite_cancellation(step: Future) -> None:
    """Waits for a step that was left behind. A cancellation takes effect at the next `await`."""
    task = asyncio.current_task()
    assert task
    has_returned = asyncio.Event()
    step.add_done_callback(lambda _: task.get_loop().call_soon_threadsafe(has_returned.set))
    while not has_returned.is_set():
        with contextlib.suppress(asyncio.CancelledError):
            await has_returned.wait()
    if task.cancelling():
        task.cancel()


_loop: ToolLoop | None = None
_loop_lock = threading.Lock()


def tool_loop() -> ToolLoop:
    """Returns the process's one loop for users' coroutines."""
    global _loop
    with _loop_lock:
        if _loop is None:
            _loop = ToolLoop()
        return _loop
