"""Turns an entry of the `rewards` config field into a function."""

from collections.abc import Callable

from rljax.errors import RljaxError, unknown_name
from rljax.importing import import_function
from rljax.rewards.knights import knights_and_knaves
from rljax.rewards.math_reward import math_answer

BUILT_IN: dict[str, Callable] = {"math": math_answer, "knights": knights_and_knaves}


def resolve(entry: str) -> tuple[str, Callable]:
    """The name and function for a built-in name, `file.py:function` or `module:function`."""
    source, colon, name = (part.strip() for part in entry.rpartition(":"))
    if not colon and name in BUILT_IN:
        return name, BUILT_IN[name]
    if not source or not name:
        cause = unknown_name("reward", entry, BUILT_IN)
        raise RljaxError(f"{cause} For your own, write file.py:function or module:function.")
    return name, import_function(entry)
