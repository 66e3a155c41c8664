"""Maps the reward names in a config to functions, and checks settings and data rows for them."""

import inspect
import numbers
import re
from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Any

from rljax.errors import RljaxError, unknown_name_error
from rljax.importing import import_function
from rljax.rewards import code_tests, contract, instructions, judges, puzzles, shaping
from rljax.rewards.math_reward import math_answer, reference_texts

RowCheck = Callable[[Mapping[str, Any]], object]

BUILT_IN: dict[str, Callable] = {
    "math": math_answer,
    "code": code_tests.python_tests,
    "ifeval": instructions.ifeval,
    "rubrics": judges.rubrics,
    "generative_verifier": judges.generative_verifier,
    "knights": puzzles.knights_and_knaves,
    "reasoning_gym": puzzles.reasoning_gym,
    "length": shaping.length_reward,
    "cosine_length": shaping.cosine_length,
    "repetition": shaping.repetition,
    "think_format": shaping.think_format,
}
_SHAPING = ("length", "cosine_length", "repetition", "think_format")
# The values that a setting accepts, by the type of its default.
_SETTING_TYPES: dict[type, type] = {
    bool: bool,
    int: numbers.Integral,
    float: numbers.Real,
    str: str,
}
_MAX_REFERENCE_WORDS = 20


def resolve_reward(
    entry: str, factories: Mapping[str, Callable[[], Callable]] = MappingProxyType({})
) -> tuple[str, Callable]:
    """Returns a reward's name and function, given a built-in name or `file_or_module:function`.

    `factories` holds further built-in rewards, such as a reward model, which are built only if
    the entry names them.
    """
    source, colon, name = (part.strip() for part in entry.rpartition(":"))
    if not colon and name in (*BUILT_IN, *factories):
        return name, BUILT_IN.get(name) or factories[name]()
    if not source or not name:
        cause = unknown_name_error("reward", entry, [*BUILT_IN, *factories])
        raise RljaxError(f"{cause} For your own, write file.py:function or module:function.")
    return name, import_function(entry)


def built_in_name(function: Callable) -> str:
    """Returns the config name of a built-in reward, even a wrapped one, or "" for any other."""
    layers = list(contract.wrapper_chain(function))
    for name, built_in in BUILT_IN.items():
        if any(layer is built_in for layer in layers):
            return name
    return ""


def is_shaping(function: Callable) -> bool:
    """Returns whether a function is a built-in shaping reward, which gives no accuracy."""
    return built_in_name(function) in _SHAPING


def check_settings(name: str, function: Callable) -> None:
    """Raises RljaxError if a setting bound to a built-in reward has a wrong type or value."""
    built_in = BUILT_IN.get(built_in_name(function))
    if built_in is None:
        return
    parameters = inspect.signature(built_in).parameters
    settings = {}
    for setting, value in contract.bound_keywords(function).items():
        if setting not in parameters:
            continue
        default = parameters[setting].default
        if not _has_type_of(value, default):
            raise RljaxError(
                f"The setting {setting} of the reward {name!r} must be like its default, "
                f"{default!r}, and not {value!r}."
            )
        if parameters[setting].kind is inspect.Parameter.KEYWORD_ONLY:
            settings[setting] = value
    if settings:
        # A built-in reward checks its settings' values as it scores, so it scores no responses.
        empty_columns: dict[str, list] = {
            column: []
            for column, parameter in parameters.items()
            if parameter.kind is not inspect.Parameter.KEYWORD_ONLY
        }
        built_in(**empty_columns, **settings)


def row_check(function: Callable) -> RowCheck | None:
    """Returns a check that raises RljaxError for a data row that a built-in reward can't use.

    Returns None for a reward that has no such check.
    """
    name = built_in_name(function)
    if name != "code":
        return _ROW_CHECKS.get(name)
    settings = contract.bound_keywords(function)
    settings.pop("tests", None)
    code_tests.python_tests([], [], **settings)  # A broken sandbox is not the fault of a row.
    # A blank response runs nothing but the tests' imports.
    return lambda row: code_tests.python_tests([""], [row.get("tests", "")], **settings)


def _has_type_of(value: Any, default: Any) -> bool:
    """Returns whether a value suits a setting with this default. A bool is no number here."""
    accepted = _SETTING_TYPES.get(type(default))
    if accepted is None:
        return True
    return isinstance(value, accepted) and isinstance(value, bool) == isinstance(default, bool)


def _check_not_empty(row: Mapping[str, Any]) -> None:
    if not reference_texts(row.get("answer")):
        raise RljaxError("The reference answer is empty. Fill it in, or remove the row.")


def _check_reference(row: Mapping[str, Any]) -> None:
    """Raises RljaxError if a row's math reference is empty, or is prose and not an answer."""
    _check_not_empty(row)
    reference = max(reference_texts(row.get("answer")), key=len)
    if len(re.findall(r"\b[A-Za-z]{2,} ", reference)) > _MAX_REFERENCE_WORDS:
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
    "length": lambda row: shaping.length_reward([[]], [row.get("reference_length")]),
}
