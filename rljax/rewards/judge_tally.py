"""Counts the questions that judges answer and fail to answer, so that an outage is noticed.

A reward's scores can't show that: `generative_verifier` scores some responses without its judge,
and a missing score may only mean that a row has no rubric.
"""

import contextlib
from collections.abc import Iterable, Iterator
from contextvars import ContextVar
from typing import NamedTuple


class JudgeTally(NamedTuple):
    answered: int = 0
    unanswered: int = 0
    cause: str = ""  # Why the last unanswered question got no answer.


_recorded: ContextVar[list[JudgeTally] | None] = ContextVar("judge_tallies", default=None)


@contextlib.contextmanager
def collecting() -> Iterator[list[JudgeTally]]:
    """Yields a list that receives every tally recorded in the block. An outer block gets none."""
    tallies: list[JudgeTally] = []
    token = _recorded.set(tallies)
    try:
        yield tallies
    finally:
        _recorded.reset(token)


def record(tally: JudgeTally) -> None:
    """Adds the tally to the innermost `collecting` block, if there is one."""
    tallies = _recorded.get()
    if tallies is not None:
        tallies.append(tally)


def total(tallies: Iterable[JudgeTally]) -> JudgeTally:
    """Returns the sums of the counts, with the last cause."""
    result = JudgeTally()
    for tally in tallies:
        result = JudgeTally(
            answered=result.answered + tally.answered,
            unanswered=result.unanswered + tally.unanswered,
            cause=tally.cause or result.cause,
        )
    return result
