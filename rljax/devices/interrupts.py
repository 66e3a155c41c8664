"""Ctrl-C and SIGTERM: stopping every host at the same point, where the run can be saved."""

import contextlib
import signal
import threading
from collections.abc import Collection, Iterator
from concurrent.futures import FIRST_EXCEPTION, Future, wait
from typing import Any

import jax

from rljax.devices import hosts

_POLL_SECONDS = 0.2


class Interrupted(BaseException):
    """Stops a run. It is no `Exception`, so that a reward function can't catch it by accident."""


class StopRequest:
    """Turns Ctrl-C and SIGTERM into a request to stop at the next point where a run can save."""

    def __init__(self) -> None:
        self._signal = 0  # The number of the signal that was received, or 0.
        self._raises = False  # Whether the handler raises at once.

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        """Handles the two signals inside the block. Only the main thread can, so others don't."""
        if threading.current_thread() is not threading.main_thread():
            yield
            return
        previous = {
            number: signal.signal(number, self._receive)
            for number in (signal.SIGINT, signal.SIGTERM)
        }
        try:
            yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler)

    def check(self) -> None:
        """Raises Interrupted on every host, if any host has received a signal."""
        if number := hosts.max_over_hosts(self._signal):
            self._signal = number
            raise Interrupted

    def wait_for(self, futures: Collection[Future]) -> None:
        """Waits until, on every host, the futures are done or one has raised. A signal stops it."""

        def is_waiting() -> bool:
            done, pending = wait(futures, _POLL_SECONDS, FIRST_EXCEPTION)
            return bool(pending) and not any(future.exception() for future in done)

        while hosts.is_true_on_any(is_waiting()):
            self.check()

    @contextlib.contextmanager
    def interruptible(self) -> Iterator[None]:
        """Makes a signal raise anywhere in the block, unless other hosts would be left waiting."""
        self._raises = jax.process_count() == 1
        try:
            if self._raises:
                self.check()
            yield
        finally:
            self._raises = False

    def exception(self) -> BaseException:
        """Returns the usual exception for the signal: KeyboardInterrupt, or an exit for SIGTERM."""
        return KeyboardInterrupt() if self._signal == signal.SIGINT else SystemExit(143)

    def _receive(self, number: int, frame: Any) -> None:
        if self._signal == number == signal.SIGINT:  # A second Ctrl-C doesn't wait.
            raise KeyboardInterrupt
        self._signal = number
        if self._raises:
            raise Interrupted
