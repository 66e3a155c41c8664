"""Runs users' tools and environments in workers or on threads, with a limit and a time-out."""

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
from rljax.errors import described
from rljax.tools import workers as stateless
from rljax.tools.workers import IDLE_SECONDS, ToolResult, result_of, time_out, workers

# The event loop of users' coroutines, which survives one that blocks.
#
# All coroutines share one loop, because a client, a lock or a semaphore stays bound to the first
# loop that it meets. A coroutine that blocks would stop an ordinary loop for good. So this loop runs
# each step of a task, from one `await` to the next, on a second thread, and waits for it. Steps still
# run one at a time, but the loop can leave behind a step that outlasts the time-out.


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


# Runs users' tools and environments in workers or on threads, with a limit and a time-out.

Result = TypeVar("Result")

_SECONDS_TO_FINISH = 2.0  # For a call under way as a run ends. Then `close` runs beside it.
_SHORTEST_WAIT = 0.01  # In seconds. A clock may stand still just short of its time-out.


class Outcome(NamedTuple):
    value: Any = None
    error: BaseException | None = None


@functools.cache
def _episodes_loop() -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()
    loop.set_default_executor(ThreadPerJob())
    threading.Thread(target=loop.run_forever, name="rljax-episodes", daemon=True).start()
    return loop


def begin(work: Coroutine[Any, Any, Result]) -> Future[Result]:
    """Users' coroutines have another loop, so one that blocks can't hold up the time-outs."""
    return asyncio.run_coroutine_threadsafe(work, _episodes_loop())


async def _caught(awaitable: Awaitable) -> Outcome:
    try:
        return Outcome(await awaitable)
    except (Exception, SystemExit, KeyboardInterrupt) as error:  # The last two would end the loop.
        return Outcome(error=error)


class _Lane:
    """A thread that makes calls in order, and waits for those that are coroutines."""

    def __init__(self) -> None:
        self._thread = DaemonThread()
        self._awaited: Future | None = None
        self.is_busy = False

    def submit(self, function: Callable[[], Any], clock: CallClock) -> Future[Outcome]:
        return self._thread.submit(functools.partial(self._outcome, function, clock))

    def end(self) -> None:
        """After the calls that it has been given."""
        self._thread.end()

    def interrupt(self) -> None:
        """Only a coroutine can be. A plain function runs on."""
        if self._awaited:
            self._awaited.cancel()

    def _outcome(self, function: Callable[[], Any], clock: CallClock) -> Outcome:
        self.is_busy = True
        try:
            if not inspect.isawaitable(value := function()):
                return Outcome(value)
            self._awaited = tool_loop().submit(_caught(value), clock)
            return self._awaited.result()
        except BaseException as error:
            return Outcome(error=error)
        finally:
            self.is_busy = False


class Tool:
    """A tool that is a function, and not an environment's method."""

    def __init__(self, function: Callable, *, is_built_in: bool) -> None:
        """A built-in tool bounds its own time, so it needs no worker."""
        self.function = function
        self._is_built_in = is_built_in

    @functools.cached_property
    def uses_workers(self) -> bool:
        """It is decided once, at the first call, so that a tool with state never changes sides."""
        return not self._is_built_in and stateless.dumps(self.function, {}) is not None


class Actor:
    """One environment. It has a thread to itself, as a database connection may need."""

    def __init__(
        self, factory: Callable[[], Any], timeout: float, on_closed: Callable[["Actor"], None]
    ) -> None:
        self.environment: Any = None
        self._timeout = timeout
        self._on_closed = on_closed
        self.lane, self.closing, self._factory = _Lane(), Future[Outcome](), factory
        self.is_open, self._once = True, threading.Lock()
        self.has_begun = False  # Before that, `close` may well miss what a reset would make.

    def make(self) -> None:
        self.environment = self._factory()

    def close(self) -> None:
        """Queues the environment's `close`, behind any call that is under way."""
        if self.is_open:
            self.is_open = False
            self.lane.interrupt()
            self.close_on(self.lane)

    def close_on(self, lane: _Lane) -> None:
        self.closing = lane.submit(self._close, CallClock(self._timeout))
        self.closing.add_done_callback(lambda _: self._on_closed(self))
        if self.has_begun:
            self.closing.add_done_callback(_warn_if_failed)
        lane.end()

    def _close(self) -> Any:
        if hasattr(self.environment, "close") and self._once.acquire(blocking=False):
            return self.environment.close()
        return None


def _warn_if_failed(closing: Future[Outcome]) -> None:
    if not closing.cancelled() and (error := closing.result().error):
        warnings.warn(f"An environment's close raised {described(error)}", stacklevel=1)


class Caller:
    """A run has one, which knows the environments that are open."""

    def __init__(self, config: EpisodesConfig) -> None:
        self.config, self._places = config, asyncio.Semaphore(config.concurrency)
        self._actors: set[Actor] = set()

    def new_actor(self, factory: Callable[[], Any]) -> Actor:
        actor = Actor(factory, self.config.timeout, self._actors.discard)
        self._actors.add(actor)
        return actor

    async def call_tool(self, tool: Tool, arguments: Mapping[str, Any]) -> ToolResult:
        """Calls a tool in a worker if it has no state, and otherwise on a thread."""
        if tool.uses_workers and (result := await self._call_in_worker(tool, arguments)):
            return result
        return result_of(*await self.call(functools.partial(tool.function, **arguments)))

    async def call(self, function: Callable[[], Any], actor: Actor | None = None) -> Outcome:
        """Calls a function in this process. The time-out leaves out the wait for a place."""
        async with self._places:
            if actor and not actor.is_open:
                raise asyncio.CancelledError
            lane = actor.lane if actor else _Lane()
            clock = CallClock(self.config.timeout)
            future = asyncio.wrap_future(lane.submit(function, clock))
            try:
                while not future.done() and (seconds := clock.seconds_left()) > 0:
                    await asyncio.wait([future], timeout=max(seconds, _SHORTEST_WAIT))
                if future.done():
                    return future.result()
                if actor and actor.is_open:  # Its thread may never come back.
                    actor.lane = _Lane()
                    lane.end()
                return Outcome(error=time_out(self.config.timeout))
            finally:
                if future.cancel():
                    lane.interrupt()
                if not actor:
                    lane.end()

    def close(self, actors: Iterable[Actor]) -> None:
        """It waits for none that is still busy with a call."""
        own = [(actor, actor.lane.is_busy) for actor in actors if actor.is_open]
        for actor, _ in own:
            actor.close()
        wait([actor.closing for actor, is_busy in own if not is_busy], self.config.timeout)

    def close_all(self) -> None:
        workers.close(owner=self)
        self.close(actors := self._actors.copy())
        wait([actor.closing for actor in actors], _SECONDS_TO_FINISH)
        with contextlib.suppress(RuntimeError):  # No thread can start once Python is exiting.
            for actor in actors:
                if actor.closing.cancel():
                    actor.close_on(_Lane())
            wait([x.closing for x in actors if not x.closing.cancelled()], self.config.timeout)

    async def _call_in_worker(self, tool: Tool, arguments: Mapping[str, Any]) -> ToolResult | None:
        """Returns None if the tool hasn't run, and has to be called in this process."""
        async with self._places:
            try:
                return await asyncio.to_thread(
                    workers.call, tool.function, arguments, self.config.timeout, self
                )
            finally:
                asyncio.get_running_loop().call_later(
                    IDLE_SECONDS + 1, workers.close_idle, IDLE_SECONDS
                )
