"""ml-collections' command-line syntax, with a short message for each mistake."""

import ast
import contextlib
import itertools
import json
import runpy
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from rljax.config import conversion
from rljax.config.conversion import annotations_by_name, assign, checked
from rljax.config.fields import Location, Locations, Strings, Users
from rljax.config.recipes import recipe
from rljax.errors import RljaxError, unknown_name

_PREFIX, _STOP = "--config.", "--config.rollout.stop"
_WORDS = {"true": True, "false": False, "none": None}


def parse(
    arguments: Sequence[str],
    default: ConfigDict | None = None,
    adjust: Callable[[ConfigDict], ConfigDict] = lambda values: values,
) -> ConfigDict:
    """Reads `--config=RECIPE_OR_FILE`, adjusts that, and applies each `--config.FIELD=VALUE`."""
    flags: dict[str, str | None] = {}
    words = list(arguments)
    while words:
        flag, equals, text = words.pop(0).partition("=")
        if not equals and words and not words[0].startswith("--"):
            equals, text = "=", words.pop(0)
        if flag == _STOP and flags.get(flag) and text:  # Given again, it adds a string.
            text = repr([*_value(flags[flag], Strings), *_value(text, Strings)])
        flags[flag] = text if equals else None
    if "--config" in flags:
        values = adjust(_load(flags.pop("--config") or ""))
    else:
        values = recipe("quickstart") if default is None else default

    annotations = annotations_by_name()
    for flag, value in flags.items():
        if flag.startswith("--noconfig.") and value is None:
            flag, value = flag.replace("no", "", 1), "false"
        name = flag.removeprefix(_PREFIX)
        owner, _, key = name.rpartition(".")
        if flag.startswith(_PREFIX) and annotations.get(owner) in (Users, Locations) and key:
            _set_entry(
                values, owner, key, _value(value, Any if annotations[owner] == Users else str)
            )
            continue
        if not flag.startswith(_PREFIX) or name not in annotations:
            raise _unknown_flag(flag, list(annotations))
        if value is None and annotations[name] not in (bool, bool | None):
            raise RljaxError(f"{flag} needs a value: write {flag}=VALUE.")
        parsed = checked(name, _value(value, annotations[name]), annotations[name])
        if annotations[name] == Users:
            for key, entry in parsed.items():
                _set_entry(values, name, key, entry)
        if annotations[name] != Users or not parsed:
            assign(values, name, parsed)
    return values


def fields_in(arguments: Sequence[str]) -> list[str]:
    named = (word.partition("=")[0].replace("--no", "--", 1) for word in arguments)
    return [flag.removeprefix(_PREFIX) for flag in named if flag.startswith(_PREFIX)]


def apart(arguments: Sequence[str]) -> tuple[list[str], list[str]]:
    """The words that are neither a flag nor a flag's value, and the others."""
    loose, others = list[str](), list[str]()
    for before, word in itertools.pairwise(["", *arguments]):
        is_value = before.startswith("--") and "=" not in before
        (others if word.startswith("--") or is_value else loose).append(word)
    return loose, others


def _set_entry(values: ConfigDict, field: str, key: str, value: Any) -> None:
    earlier = values[field]
    entries = dict(earlier.items()) if isinstance(earlier, ConfigDict | dict) else {}
    try:
        if isinstance(earlier, ConfigDict) and key in earlier:
            earlier[key] = value  # It refuses a value of another type.
        assign(values, field, entries | {key: value})
    except (KeyError, TypeError, ValueError) as error:
        raise RljaxError(f"{_PREFIX}{field}.{key} can't be {value!r}: {error}") from error


def _value(text: str | None, annotation: Any) -> Any:
    if text is None or annotation in (str, Location):
        return True if text is None else text
    if annotation in (bool, bool | None) and text in ("0", "1"):
        return text == "1"
    parsed = _literal(text)
    if annotation == Strings:
        # A stop string may look like a number, or like a list of something else.
        is_list = isinstance(parsed, list | tuple) and all(isinstance(x, str) for x in parsed)
        return parsed if is_list else [text] * bool(text)
    return text if annotation == Locations and not isinstance(parsed, dict) else parsed


def _literal(text: str) -> Any:
    with contextlib.suppress(ValueError, SyntaxError, TypeError):
        return _WORDS[text.lower()] if text.lower() in _WORDS else ast.literal_eval(text)
    with contextlib.suppress(ValueError):
        return json.loads(text) if text.lstrip().startswith(("{", "[")) else text
    return text


def _unknown_flag(flag: str, names: list[str]) -> RljaxError:
    if inside := [name for name in names if (_PREFIX + name).startswith(f"{flag}.")]:
        return RljaxError(f"{flag} is a section. Set one of its fields: {', '.join(inside)}.")
    if alike := [_PREFIX + name for name in conversion.field_meant_by(flag, names)]:
        return RljaxError(f"Unknown flag {flag!r}. Did you mean {' or '.join(alike)}?")
    error = unknown_name("flag", flag, ["--config", *(_PREFIX + name for name in names)])
    if "Did you mean" in str(error):
        return error
    return RljaxError(f"Unknown flag {flag!r}. `rljax train --help` lists them all.")


def _load(source: str) -> ConfigDict:
    """A recipe, or the result of `get_config` in FILE.py or FILE.py:ARGUMENT."""
    path, _, argument = source.partition(":")
    if not path.endswith(".py"):
        return recipe(source)
    if not Path(path).is_file():
        raise RljaxError(f"There is no config file {path}. Check the path, or name a recipe.")
    try:
        get_config = runpy.run_path(path).get("get_config")
        values = get_config and (get_config(argument) if argument else get_config())
    except RljaxError:
        raise
    except Exception as error:
        raise RljaxError(f"{path} failed with {type(error).__name__}: {error}") from error
    if not isinstance(values, ConfigDict):
        raise RljaxError(f"{path} must define get_config(), returning rljax.recipe(...) changed.")
    return values
