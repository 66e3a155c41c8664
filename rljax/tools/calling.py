"""Runs users' tools and environments concurrently, each call with a time-out.

`ToolExecutor` chooses where a call runs:

- a tool with no state runs in a worker process (workers.py), which is killed at the time-out;
- any other tool runs on a new thread, and an environment's methods on that environment's thread;
- a coroutine from either of those threads is awaited on the one `_ToolLoop`.

The code that makes the calls and times them runs on a separate event loop, `run_in_background`'s,
so that a user's coroutine which blocks can't hold up the time-outs.
"""

import asyncio
import contextlib
import contextvars
import functools
import inspect
import queue
import sys
import threading
import time
import types
import warnings
from collections.abc import Awaitable, Callable, Coroutine, Generator, Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

from rljax.config.fields import EpisodesConfig
from rljax.errors import describe_error
from rljax.tools import workers
from rljax.tools.workers import ToolResult

Result = TypeVar("Result")

# How long a call under way may go on when a run ends. Then `close` is called beside it.
_SECONDS_TO_FINISH = 2.0
_MIN_WAIT_SECONDS = 0.01  # Avoids spinning while a timer is paused just short of its time-out.

# The timer of the call that a task belongs to. A task that a tool starts inherits it.
_current_timer: contextvars.ContextVar["_CallTimer"] = contextvars.ContextVar("current_timer")


class Outcome(NamedTuple):
    """What a call returned, or what it raised."""

    value: Any = None
    error: BaseException | None = None


class ToolExecutor:
    """Runs up to `episodes.concurrency` calls at once, and keeps track of open environments.

    All the tasks of a run share one.
    """

    def __init__(self, config: EpisodesConfig) -> None:
        self.config = config
        self._semaphore = asyncio.Semaphore(config.concurrency)
        self._handles: set[EnvironmentHandle] = set()

    def new_handle(self, factory: Callable[[], Any]) -> "EnvironmentHandle":
        """Returns a handle for one episode's environment, which hasn't been created yet."""
        handle = EnvironmentHandle(factory, self.config.timeout, on_closed=self._handles.discard)
        self._handles.add(handle)
        return handle

    async def call_tool(self, tool: "Tool", arguments: Mapping[str, Any]) -> ToolResult:
        """Calls a tool in a worker process if it has no state, and otherwise on a thread."""
        if tool.uses_workers and (result := await self._call_in_worker(tool, arguments)):
            return result
        value, error = await self.call(functools.partial(tool.function, **arguments))
        return workers.to_tool_result(value, error)

    async def call(
        self, function: Callable[[], Any], handle: "EnvironmentHandle | None" = None
    ) -> Outcome:
        """Calls a function on the environment's thread, or on a new thread if `handle` is None.

        The time-out starts once the concurrency limit lets the call begin.
        """
        async with self._semaphore:
            if handle and not handle.is_open:
                raise asyncio.CancelledError
            thread = handle.thread if handle else _CallThread()
            timer = _CallTimer(self.config.timeout)
            future = asyncio.wrap_future(thread.submit(function, timer))
            try:
                while not future.done() and (seconds := timer.seconds_left()) > 0:
                    await asyncio.wait([future], timeout=max(seconds, _MIN_WAIT_SECONDS))
                if future.done():
                    return future.result()
                if handle and handle.is_open:  # The call may never return, so leave its thread.
                    handle.thread = _CallThread()
                    thread.shutdown()
                return Outcome(error=workers.timeout_error(self.config.timeout))
            finally:
                if future.cancel():
                    thread.cancel_coroutine()
                if not handle:
                    thread.shutdown()

    def close(self, handles: Iterable["EnvironmentHandle"]) -> None:
        """Closes these environments, and waits for those that aren't in the middle of a call."""
        open_handles = [handle for handle in handles if handle.is_open]
        idle_handles = [handle for handle in open_handles if not handle.thread.is_busy]
        for handle in open_handles:
            handle.close()
        wait([handle.close_future for handle in idle_handles], self.config.timeout)

    def close_all(self) -> None:
        """Stops the worker processes and closes every environment, even one whose call hangs."""
        workers.pool.close(owner=self)
        handles = self._handles.copy()
        self.close(handles)
        wait([handle.close_future for handle in handles], _SECONDS_TO_FINISH)
        with contextlib.suppress(RuntimeError):  # No thread can start once Python is exiting.
            for handle in handles:
                if handle.close_future.cancel():  # The `close` is still queued behind a call.
                    handle.close_on(_CallThread())
            futures = [handle.close_future for handle in handles]
            wait([future for future in futures if not future.cancelled()], self.config.timeout)

    async def _call_in_worker(
        self, tool: "Tool", arguments: Mapping[str, Any]
    ) -> ToolResult | None:
        """Calls a tool in a worker. Returns None if it didn't run, and must run in this process."""
        async with self._semaphore:
            try:
                return await asyncio.to_thread(
                    workers.pool.call, tool.function, arguments, self.config.timeout, owner=self
                )
            finally:
                asyncio.get_running_loop().call_later(
                    workers.IDLE_SECONDS + 1, workers.pool.close_idle, workers.IDLE_SECONDS
                )


class Tool:
    """A tool that is a function, as opposed to a method of an environment."""

    def __init__(self, function: Callable, *, is_built_in: bool) -> None:
        self.function = function
        self._is_built_in = is_built_in

    @functools.cached_property
    def uses_workers(self) -> bool:
        """Whether the tool runs in worker processes.

        This is decided once, at the first call, so that a tool with state never moves to a worker.
        """
        if self._is_built_in:  # A built-in tool limits its running time by itself.
            return False
        return workers.pickle_if_stateless(self.function, {}) is not None


class EnvironmentHandle:
    """Holds one episode's environment, and the thread on which its methods are called.

    All the calls use one thread, because an object such as a SQLite connection refuses any other.
    """

    def __init__(
        self,
        factory: Callable[[], Any],
        timeout: float,
        on_closed: Callable[["EnvironmentHandle"], None],
    ) -> None:
        self.environment: Any = None
        self.thread = _CallThread()
        self.is_open = True
        self.is_initialized = False  # True once `reset` or `__setstate__` has returned.
        self.close_future: Future[Outcome] = Future()
        self._factory = factory
        self._timeout = timeout
        self._on_closed = on_closed
        self._close_once = threading.Lock()  # It is acquired once, and never released.

    def create_environment(self) -> None:
        self.environment = self._factory()

    def close(self) -> None:
        """Queues the environment's `close`, behind any call that is under way."""
        if self.is_open:
            self.is_open = False
            self.thread.cancel_coroutine()
            self.close_on(self.thread)

    def close_on(self, thread: "_CallThread") -> None:
        """Queues the environment's `close` as the last call of this thread."""
        self.close_future = thread.submit(self._close_environment, _CallTimer(self._timeout))
        self.close_future.add_done_callback(lambda _: self._on_closed(self))
        if self.is_initialized:  # Otherwise `close` may well miss something that `reset` makes.
            self.close_future.add_done_callback(_warn_if_close_failed)
        thread.shutdown()

    def _close_environment(self) -> Any:
        if hasattr(self.environment, "close") and self._close_once.acquire(blocking=False):
            return self.environment.close()
        return None


def _warn_if_close_failed(close_future: Future[Outcome]) -> None:
    if not close_future.cancelled() and (error := close_future.result().error):
        warnings.warn(f"An environment's close raised {describe_error(error)}", stacklevel=1)


def run_in_background(coroutine: Coroutine[Any, Any, Result]) -> Future[Result]:
    """Starts one of rljax's coroutines on the episodes' event loop. Any thread may call this."""
    return asyncio.run_coroutine_threadsafe(coroutine, _episodes_loop())


@functools.cache
def _episodes_loop() -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()
    loop.set_default_executor(_ThreadPerJob())
    threading.Thread(target=loop.run_forever, name="rljax-episodes", daemon=True).start()
    return loop


class _CallThread:
    """A thread that makes calls in order. If a call returns an awaitable, it waits for that too."""

    def __init__(self) -> None:
        self.is_busy = False
        self._thread = _DaemonThread()
        self._coroutine_future: Future | None = None

    def submit(self, function: Callable[[], Any], timer: "_CallTimer") -> Future[Outcome]:
        return self._thread.submit(functools.partial(self._run, function, timer))

    def shutdown(self) -> None:
        """Ends the thread once it has made the calls that were submitted."""
        self._thread.shutdown()

    def cancel_coroutine(self) -> None:
        """Cancels the current call if it is a coroutine. A plain function can't be stopped."""
        if self._coroutine_future:
            self._coroutine_future.cancel()

    def _run(self, function: Callable[[], Any], timer: "_CallTimer") -> Outcome:
        self.is_busy = True
        try:
            value = function()
            if not inspect.isawaitable(value):
                return Outcome(value)
            self._coroutine_future = _tool_loop().submit(_await_outcome(value), timer)
            return self._coroutine_future.result()
        except BaseException as error:
            return Outcome(error=error)
        finally:
            self.is_busy = False


async def _await_outcome(awaitable: Awaitable) -> Outcome:
    try:
        return Outcome(await awaitable)
    except (Exception, SystemExit, KeyboardInterrupt) as error:  # The last two would end the loop.
        return Outcome(error=error)


@dataclass(eq=False)
class _CallTimer:
    """Times one call. It is paused while another call's coroutine holds the tool loop."""

    timeout: float
    start_time: float = field(default_factory=time.monotonic)
    seconds_paused: float = 0.0
    paused_at: float | None = None  # When another call's step began, while that step runs.

    def seconds_left(self) -> float:
        now = self.paused_at or time.monotonic()
        return self.timeout - (now - self.start_time - self.seconds_paused)


class _DaemonThread:
    """Runs functions in order on one thread.

    A ThreadPoolExecutor won't do, because Python can't exit while one of its jobs hangs.
    """

    def __init__(self) -> None:
        self._jobs: queue.SimpleQueue[tuple[Callable, Future] | None] = queue.SimpleQueue()
        threading.Thread(target=self._work, name="rljax-call", daemon=True).start()

    def submit(self, function: Callable[[], Any]) -> Future:
        future: Future = Future()
        self._jobs.put((function, future))
        return future

    def shutdown(self) -> None:
        """Ends the thread once it has run the functions that it was given."""
        self._jobs.put(None)

    def _work(self) -> None:
        for function, future in iter(self._jobs.get, None):
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(function())
                except BaseException as error:
                    future.set_exception(error)


class _ThreadPerJob(ThreadPoolExecutor):
    """An executor that starts a thread for each job, so that jobs which hang can't use it up.

    asyncio requires a loop's default executor to have this base class.
    """

    def submit(self, function: Callable, /, *args: Any, **kwargs: Any) -> Future:
        thread = _DaemonThread()
        future = thread.submit(functools.partial(function, *args, **kwargs))
        thread.shutdown()
        return future


class _ToolLoop(asyncio.SelectorEventLoop):
    """The event loop for users' coroutines, which survives a coroutine that blocks.

    All coroutines share one loop, because a client, a lock or a semaphore stays bound to the first
    loop that it meets. A coroutine that blocks would stop an ordinary loop for good. So this loop
    runs each step of a task, from one `await` to the next, on a second thread, and waits for it.
    Steps still run one at a time, but the loop can abandon a step that outlasts the time-out.

    The loop runs from its creation until Python exits.
    """

    def __init__(self) -> None:
        self._seconds_blocked = 0.0
        super().__init__()
        self._step_thread = _DaemonThread()
        self._timers: set[_CallTimer] = set()  # One for each call that is under way.
        self._is_in_a_step = False
        self._timers_lock = threading.Lock()
        self.set_debug(False)  # Debug mode's thread checks would refuse the step thread.
        self.set_default_executor(_ThreadPerJob())
        self.set_task_factory(self._new_task)
        threading.Thread(target=self._keep_running, name="rljax-tools", daemon=True).start()

    def submit(self, coroutine: Coroutine, timer: _CallTimer) -> Future:
        """Starts a call from any thread. Cancelling the future cancels the coroutine."""
        with self._timers_lock:
            self._timers.add(timer)
            if self._is_in_a_step:
                timer.paused_at = time.monotonic()
        context = contextvars.copy_context()
        context.run(_current_timer.set, timer)
        future = context.run(asyncio.run_coroutine_threadsafe, coroutine, self)
        future.add_done_callback(lambda _: self._remove_timer(timer))
        return future

    def time(self) -> float:
        """Returns a time that leaves out abandoned steps, so they don't time other calls out."""
        return super().time() - self._seconds_blocked

    def _remove_timer(self, timer: _CallTimer) -> None:
        with self._timers_lock:
            self._timers.discard(timer)

    def _keep_running(self) -> None:
        while True:
            # A task that a tool has started may raise these, and asyncio lets them end the loop.
            with contextlib.suppress(SystemExit, KeyboardInterrupt):
                self.run_forever()

    def _new_task(self, loop: asyncio.AbstractEventLoop, coroutine: Any, **options: Any) -> Any:
        async def run() -> Any:
            return await self._await_in_steps(coroutine)

        task = asyncio.Task(run(), loop=loop, **options)
        task.add_done_callback(lambda _: coroutine.close())  # It may never have started.
        return task

    @types.coroutine
    def _await_in_steps(self, coroutine: Coroutine) -> Generator[Any, Any, Any]:
        """Does what `await coroutine` does, with each step on the step thread."""
        timer = _current_timer.get(None) or _CallTimer(EpisodesConfig.timeout)
        context = contextvars.copy_context()
        resume: Callable[[], Any] = functools.partial(coroutine.send, None)
        while True:
            step = self._run_step(functools.partial(context.run, resume), timer)
            if not step.done():
                yield from _wait_despite_cancellation(step).__await__()
            try:
                awaited = step.result()
            except StopIteration as stop:
                return stop.value
            try:
                received = yield awaited
                resume = functools.partial(coroutine.send, received)
            except GeneratorExit:
                raise
            except BaseException as error:
                resume = functools.partial(coroutine.throw, error)

    def _run_step(self, resume: Callable[[], Any], timer: _CallTimer) -> Future:
        """Runs a step on the step thread, and waits for it until the time-out.

        A step that takes longer is abandoned with its thread, and the returned future isn't done.
        """
        task = asyncio.current_task(self)
        hooks = sys.get_asyncgen_hooks()

        def step() -> Any:
            # asyncio keeps these by thread, and the coroutine must find the loop's.
            asyncio._set_running_loop(self)
            sys.set_asyncgen_hooks(*hooks)
            if sys.version_info < (3, 14):  # From then on, each thread has its own current task.
                return resume()
            asyncio._enter_task(self, task)
            try:
                return resume()
            finally:
                asyncio._leave_task(self, task)

        with self._other_timers_paused(timer):
            future = self._step_thread.submit(step)
            if not wait([future], timer.timeout).done:
                self._seconds_blocked += timer.timeout
                self._step_thread.shutdown()
                self._step_thread = _DaemonThread()
        return future

    @contextlib.contextmanager
    def _other_timers_paused(self, running: _CallTimer) -> Iterator[None]:
        with self._timers_lock:
            self._is_in_a_step = True
            for timer in self._timers - {running}:
                timer.paused_at = time.monotonic()
        try:
            yield
        finally:
            with self._timers_lock:
                self._is_in_a_step = False
                for timer in self._timers:
                    if timer.paused_at:
                        timer.seconds_paused += time.monotonic() - timer.paused_at
                        timer.paused_at = None


async def _wait_despite_cancellation(step: Future) -> None:
    """Waits for an abandoned step. A cancellation takes effect at the next `await`."""
    task = asyncio.current_task()
    assert task
    has_returned = asyncio.Event()
    step.add_done_callback(lambda _: task.get_loop().call_soon_threadsafe(has_returned.set))
    while not has_returned.is_set():
        with contextlib.suppress(asyncio.CancelledError):
            await has_returned.wait()
    if task.cancelling():
        task.cancel()


_loop: _ToolLoop | None = None
_loop_lock = threading.Lock()


def _tool_loop() -> _ToolLoop:
    """Returns the process's one loop for users' coroutines."""
    global _loop
    with _loop_lock:
        if _loop is None:
            _loop = _ToolLoop()
        return _loop
