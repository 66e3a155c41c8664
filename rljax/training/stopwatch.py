"""Times the phases of a step, and tells the display which one is under way."""

import contextlib
import time
from collections.abc import Callable, Iterator

_SHOWN = {"rollout": "sampling", "reward": "scoring", "update": "updating"}


class Stopwatch:
    def __init__(self, show: Callable[[str], None]) -> None:
        self._show, self._seconds = show, dict.fromkeys(_SHOWN, 0.0)

    @contextlib.contextmanager
    def phase(self, name: str) -> Iterator[None]:
        self._show(_SHOWN[name])
        started = time.perf_counter()
        yield
        self._seconds[name] += time.perf_counter() - started

    def metrics(self) -> dict[str, float]:
        seconds = {"step": sum(self._seconds.values()), **self._seconds}
        return {f"{name}_seconds": value for name, value in seconds.items()}
