"""Repeats a read or write that failed for a reason that might pass, such as a bucket's 503."""

import textwrap
import time
from collections.abc import Callable
from typing import TypeVar

import jax

from rljax.errors import RljaxError, advice_for

Result = TypeVar("Result")

WAITS_IN_SECONDS = (0.5, 2.0, 5.0)
_LONGEST_CAUSE = 1000  # TensorStore gives the reason last, after several paths.


class StorageError(RljaxError):
    """A read or write kept failing. That proves nothing about the files."""


def retrying(action: Callable[[], Result], what: str, *, once: bool = False) -> Result:
    """Returns the result of `action`, which is repeated while it fails.

    Args:
        what: the action in words, such as "read FILE", for the error that follows the last attempt.
        once: make a single attempt.
    """
    waits = [] if once else list(WAITS_IN_SECONDS)
    while True:
        try:
            return action()
        except Exception as error:
            if isinstance(error, RljaxError) or _is_out_of_memory(error):
                raise
            if not waits:
                text = f"{type(error).__name__}: {error}".partition(" [source locations")[0]
                cause = textwrap.shorten(text, _LONGEST_CAUSE)
                advice = advice_for(error, "If the cause may pass, run the same command again.")
                raise StorageError(f"Can't {what} ({cause}).\n{advice}") from error
        time.sleep(waits.pop(0))


def _is_out_of_memory(error: Exception) -> bool:
    """A bucket that limits the rate of requests also says RESOURCE_EXHAUSTED."""
    text = str(error)
    is_about_memory = isinstance(error, jax.errors.JaxRuntimeError) or "memory" in text.lower()
    return "RESOURCE_EXHAUSTED" in text and is_about_memory
