"""Bounds on a row, far above what data sets hold. Past them, later steps would hang or overflow."""

from collections.abc import Mapping
from typing import Any

from rljax.errors import RljaxError

ROW_CHARACTERS = 2**25
NESTING = 100


def check(record: Any, place: str) -> None:
    level, size = [record], 0
    for _ in range(NESTING + 1):
        inner: list[Any] = []
        for value in level:
            if isinstance(value, str | bytes):
                size += len(value)
            elif isinstance(value, list | tuple | dict):
                size += len(value)
                inner += value.values() if isinstance(value, Mapping) else value
            if size > ROW_CHARACTERS:
                raise too_large(place)
        if not (level := inner):
            return
    raise too_deep(place)


def too_large(place: str) -> RljaxError:
    return RljaxError(
        f"{place} is over the limit of {ROW_CHARACTERS:,} characters. Remove or split it."
    )


def too_deep(place: str) -> RljaxError:
    return RljaxError(f"{place} is nested more than {NESTING} levels deep. Remove or flatten it.")
