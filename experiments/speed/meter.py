"""Times the device programs of whatever runs inside it, and counts the work that they had to do."""

import contextlib
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import jax

from rljax.cli.check.speed import Costs, Machine, Work
from rljax.learner import optimizer
from rljax.learner.learner import Learner
from rljax.rollout import forward_passes, kv_cache
from rljax.rollout.engine import PrefillQueue
from rljax.rollout.placement import Placement

PHASES = ("prefill", "decode", "training", "optimizer", "copies")
_COMPILING = "/jax/core/compile/"


class Meter:
    """Its clock stands still while JAX compiles. What no phase covers is the host's time.

    It waits for each program, so the host's work doesn't overlap the device's as it does in a run.
    """

    def __init__(self, costs: Costs) -> None:
        self._costs, self._compile_seconds = costs, 0.0
        self._spans: list[tuple[float, float]] = []
        self._to_prefill: list[tuple[int, int]] = []
        self.reset()

    def reset(self) -> None:
        self.seconds = dict.fromkeys(PHASES, 0.0)
        self.work: dict[str, list[Work]] = defaultdict(list)
        self._started = self._now()

    @property
    def elapsed(self) -> float:
        return self._now() - self._started

    def total(self, *phases: str) -> Work:
        parts = [work for phase in phases or PHASES for work in self.work[phase]]
        return Work(sum(work.flops for work in parts), sum(work.bytes for work in parts))

    def least_seconds(self, phase: str, machine: Machine) -> float:
        return sum(map(machine.least_seconds, self.work[phase]))

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        timed = [
            (forward_passes, "prefill", "prefill", self._prefill_work),
            (forward_passes, "decode", "decode", self._decode_work),
            (Learner, "gradient", "training", self._training_work),
            (optimizer, "apply", "optimizer", lambda *_: self._costs.adam()),
            (Placement, "lay_out", "copies", None),
            *((kv_cache, name, "copies", None) for name in ("copy", "grown")),
        ]
        with contextlib.ExitStack() as stack:
            for owner, name, phase, work_of in timed:
                wrapped = self._timed(getattr(owner, name), phase, work_of)
                stack.enter_context(mock.patch.object(owner, name, wrapped))
            stack.enter_context(
                mock.patch.object(PrefillQueue, "add", self._noting(PrefillQueue.add))
            )
            jax.monitoring.register_event_time_span_listener(self._on_span)
            stack.callback(jax.monitoring.unregister_event_time_span_listener, self._on_span)
            yield

    def _now(self) -> float:
        return time.perf_counter() - self._compile_seconds

    def _on_span(self, event: str, start_time: float, end_time: float, **_: Any) -> None:
        if not event.startswith(_COMPILING):
            return
        # Traces nest, and the inner ones end first.
        while self._spans and self._spans[-1][0] >= start_time:
            inner_start, inner_end = self._spans.pop()
            self._compile_seconds -= inner_end - inner_start
        self._spans.append((start_time, end_time))
        self._compile_seconds += end_time - start_time

    def _timed(self, function: Callable, phase: str, work_of: Callable | None) -> Callable:
        def call(*args: Any, **kwargs: Any) -> Any:
            started = self._now()
            result = jax.block_until_ready(function(*args, **kwargs))
            self.seconds[phase] += self._now() - started
            if work_of:
                self.work[phase].append(work_of(result, args, kwargs))
            return result

        return call

    def _noting(self, add: Callable) -> Callable:
        """The program sees whole pages, so the tokens are counted as they are queued."""

        def call(queue: Any, holding: Any, tokens: Any, *, cached: int | None = None) -> None:
            self._to_prefill.append((cached or 0, len(tokens) - (cached or 0)))
            add(queue, holding, tokens, cached=cached)

        return call

    def _prefill_work(self, *_: Any) -> Work:
        spans, self._to_prefill = self._to_prefill, []
        return self._costs.prefill(spans)

    def _decode_work(self, result: tuple, args: tuple, kwargs: dict) -> Work:
        positions, counts = args[-1].positions.tolist(), result[-1].counts.tolist()
        return self._costs.decode(list(zip(positions, counts, strict=True)))

    def _training_work(self, result: Any, args: tuple, kwargs: dict) -> Work:
        examples = (example for stack in args[1].stacks for example, _ in stack.places)
        return self._costs.training([(example.group, example.response) for example in examples])
