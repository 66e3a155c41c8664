"""Stops a run whose tools or environment keep failing, since it would train on the errors."""

import threading
import time
from dataclasses import dataclass

from rljax.errors import RljaxError

_FAILED_BATCHES_TO_STOP = 3
# A model that can't write a call yet may still learn to, so it gets longer.
_BATCHES_OF_BROKEN_CALLS_TO_STOP = 6
_FAILED_EPISODES_TO_STOP = 8
_TIME_OUTS_TO_STOP = 16


@dataclass
class _Streak:
    """The failures since the last batch in which a call worked."""

    has_worked: bool = False  # In this batch.
    has_failed: bool = False  # In this batch.
    batches: int = 0
    episodes: int = 0
    last_error: str = ""  # Of a call that was made.
    last_refusal: str = ""  # Of a call that couldn't be read, or that had wrong arguments.


class FailureWatch:
    """Follows the calls of one task.

    Errors are counted by batch, because quick failures come back before slow results. An episode
    counts once, so a model that repeats one bad call doesn't stop a run.
    """

    def __init__(self) -> None:
        self._streaks: dict[str, _Streak] = {}
        self._last_answered: dict[str, float] = {}
        self._rows_timed_out: dict[str, list[int]] = {}
        self._lock = threading.Lock()

    def note_success(self, callee: str) -> None:
        """`callee` is what was called, as an error would name it: "a tool" covers all tools."""
        with self._lock:
            self._streaks.setdefault(callee, _Streak()).has_worked = True

    def note_failed_episode(self, callee: str) -> None:
        """Counts an episode at its first failure."""
        with self._lock:
            self._streaks.setdefault(callee, _Streak()).episodes += 1

    def note_failure(self, callee: str, error: str, *, was_made: bool) -> None:
        """A call that can't be read, or that has wrong arguments, fails without being made."""
        with self._lock:
            streak = self._streaks.setdefault(callee, _Streak())
            streak.has_failed = True
            if was_made:
                streak.last_error = error
            else:
                streak.last_refusal = error

    def end_batch(self) -> None:
        """Raises if every call has failed for several batches."""
        with self._lock:
            for callee, streak in list(self._streaks.items()):
                if streak.has_worked:
                    del self._streaks[callee]
                elif streak.has_failed:
                    streak.has_failed = False
                    streak.batches += 1
                    if problem := _problem(callee, streak):
                        del self._streaks[callee]
                        raise RljaxError(problem)

    def note_answer(self, name: str) -> None:
        """Notes that a tool or a method has come back in time, with a result or an error."""
        self._last_answered[name] = time.monotonic()
        self._rows_timed_out.pop(name, None)

    def note_time_out(self, name: str, began: float, row: int, timeout: float) -> None:
        """Raises once one tool has stopped answering, because a batch could then take hours.

        The calls that hang are the last of a batch to come back, and one prompt's may all hang. So
        it counts only calls that began after the last answer, and needs several prompts.
        """
        if began < self._last_answered.get(name, began):
            return
        rows = self._rows_timed_out.setdefault(name, [])
        rows.append(row)
        if len(rows) >= _TIME_OUTS_TO_STOP and len(set(rows)) > 1:
            del self._rows_timed_out[name]
            raise RljaxError(
                f"{len(rows)} calls of {name!r} in a row timed out after {timeout:g} s. Check what "
                "it waits for, or raise episodes.timeout."
            )


def _problem(callee: str, streak: _Streak) -> str:
    if streak.episodes < _FAILED_EPISODES_TO_STOP:
        return ""
    cause = f"Every call of {callee} has failed, in {streak.batches} batches in a row."
    if streak.last_error and streak.batches >= _FAILED_BATCHES_TO_STOP:
        return f"{cause} The last error was: {streak.last_error[:600]}"
    if streak.batches >= _BATCHES_OF_BROKEN_CALLS_TO_STOP:
        return (
            f"{cause} None could be made: check episodes.parser and the chat template, or teach "
            f"the format with `sft` first. The last error was: {streak.last_refusal[:600]}"
        )
    return ""
