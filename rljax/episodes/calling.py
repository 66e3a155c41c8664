"""Runs users' tools and environments in workers or on threads, with a limit and a time-out."""

import asyncio
import contextlib
import functools
import inspect
import threading
import warnings
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Mapping
from concurrent.futures import Future, wait
from typing import Any, NamedTuple, TypeVar

from rljax.config.fields import EpisodesConfig
from rljax.episodes import stateless
from rljax.episodes.event_loop import CallClock, DaemonThread, ThreadPerJob, tool_loop
from rljax.episodes.tool_workers import IDLE_SECONDS, ToolResult, result_of, time_out, workers
from rljax.errors import described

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
