"""The built-in rewards' names in a config, and what each needs of a row."""

import inspect
import numbers
import re
from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Any

from rljax.errors import RljaxError, unknown_name
from rljax.importing import import_function
from rljax.rewards import code_tests, contract, instructions, judges, length_and_repetition, puzzles
from rljax.rewards.contract import think_format
from rljax.rewards.math_reward import math_answer, references

_MOST_WORDS = 20

RowCheck = Callable[[Mapping[str, Any]], object]

BUILT_IN: dict[str, Callable] = {
    "math": math_answer,
    "code": code_tests.python_tests,
    "ifeval": instructions.ifeval,
    "rubrics": judges.rubrics,
    "generative_verifier": judges.generative_verifier,
    "knights": puzzles.knights_and_knaves,
    "reasoning_gym": puzzles.reasoning_gym,
    "length": length_and_repetition.length_reward,
    "cosine_length": length_and_repetition.cosine_length,
    "repetition": length_and_repetition.repetition,
    "think_format": think_format,
}


def resolve(
    entry: str, makers: Mapping[str, Callable[[], Callable]] = MappingProxyType({})
) -> tuple[str, Callable]:
    """The name and function for a built-in name, `file.py:function` or `module:function`.

    `makers` has further built-in rewards, which are made only if they are named.
    """
    source, colon, name = (part.strip() for part in entry.rpartition(":"))
    if not colon and name in (*BUILT_IN, *makers):
        return name, BUILT_IN.get(name) or makers[name]()
    if not source or not name:
        cause = unknown_name("reward", entry, [*BUILT_IN, *makers])
        raise RljaxError(f"{cause} For your own, write file.py:function or module:function.")
    return name, import_function(entry)


def built_in_name(function: Callable) -> str:
    """Its name in a config if it is one of ours, however it has been bound or marked, or ""."""
    inside = list(contract.layers(function))
    return next((name for name, ours in BUILT_IN.items() if any(x is ours for x in inside)), "")


def is_shaping(function: Callable) -> bool:
    """It can't say whether a response is right."""
    return built_in_name(function) in ("length", "cosine_length", "repetition", "think_format")


def check_settings(name: str, function: Callable) -> None:
    """A built-in reward checks its settings as it scores, so it is given no responses to score."""
    if not built_in_name(function):
        return
    parameters = inspect.signature(BUILT_IN[built_in_name(function)]).parameters
    for setting, value in contract.bound(function).items():
        kind = type(parameters[setting].default) if setting in parameters else None
        if kind in (bool, int, float, str):
            accepted = numbers.Real if kind is float else numbers.Integral if kind is int else kind
            if not isinstance(value, accepted) or isinstance(value, bool) != (kind is bool):
                raise RljaxError(
                    f"The setting {setting} of the reward {name!r} must be like its default, "
                    f"{parameters[setting].default!r}, and not {value!r}."
                )
    settings = {
        n: x
        for n, x in contract.bound(function).items()
        if n in parameters and parameters[n].kind is inspect.Parameter.KEYWORD_ONLY
    }
    if settings:
        empty: dict[str, list] = {
            n: [] for n, x in parameters.items() if x.kind is not x.KEYWORD_ONLY
        }
        BUILT_IN[built_in_name(function)](**empty, **settings)


def row_check(function: Callable) -> RowCheck | None:
    """For a built-in reward, a function that raises RljaxError on a row that it can't use."""
    if built_in_name(function) == "code":  # A blank response runs nothing but the tests' imports.
        settings = {n: x for n, x in contract.bound(function).items() if n != "tests"}
        code_tests.python_tests([], [], **settings)
        return lambda row: code_tests.python_tests([""], [row.get("tests", "")], **settings)
    return _ROW_CHECKS.get(built_in_name(function))


def _check_not_empty(row: Mapping[str, Any]) -> None:
    if not references(row.get("answer")):
        raise RljaxError("The reference answer is empty. Fill it in, or remove the row.")


def _check_reference(row: Mapping[str, Any]) -> None:
    _check_not_empty(row)
    reference = max(references(row.get("answer")), key=len)
    if len(re.findall(r"\b[A-Za-z]{2,} ", reference)) > _MOST_WORDS:
        raise RljaxError(
            "The reference is prose with no final answer marked. `rljax data clean` cuts it down."
        )


_ROW_CHECKS: dict[str, RowCheck] = {
    "math": _check_reference,
    "cosine_length": _check_reference,
    "generative_verifier": _check_not_empty,
    "ifeval": lambda row: instructions.check_instructions(
        row.get("instruction_id_list"), row.get("kwargs")
    ),
    "rubrics": lambda row: judges.check_rubric(row.get("rubrics")),
    "knights": lambda row: puzzles.check_roles(row.get("answer")),
    "length": lambda row: length_and_repetition.length_reward([[]], [row.get("reference_length")]),
}
