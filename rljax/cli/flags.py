"""Reads a config from the flags `--config=RECIPE_OR_FILE` and `--config.FIELD=VALUE`.

The syntax is that of ml-collections' `config_flags`, but the parser is ours. `config_flags` loads
a file or one fixed config into absl's global flags, and a misspelt flag gives it a traceback. We
start from a recipe, a file or a saved run, and give hints. argparse needs every flag declared,
which `--config.extra.NAME` can't be, and takes a value that starts with a dash for a flag.
"""

import ast
import contextlib
import difflib
import itertools
import json
import runpy
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from rljax.config.conversion import (
    annotations_by_name,
    base_type,
    check_value,
    set_field,
    suggest_fields,
)
from rljax.config.fields import JsonMapping, Location, Locations, Strings
from rljax.config.recipes import recipe
from rljax.errors import RljaxError

_PREFIX = "--config."
_STOP_FLAG = "--config.rollout.stop"
_LEAST_SIMILARITY = 0.7  # At difflib's usual 0.6, unrelated short words match.
_KEYWORDS = {"true": True, "false": False, "none": None}


def parse(
    arguments: Sequence[str],
    default: ConfigDict | None = None,
    adjust: Callable[[ConfigDict], ConfigDict] = lambda values: values,
) -> ConfigDict:
    """Returns the config that `--config` names, with each `--config.FIELD=VALUE` applied.

    Args:
        arguments: the command line's words, without the command and its own options.
        default: the config to change if there is no `--config`. None is the recipe `quickstart`.
        adjust: applied to the config that `--config` names, before the other flags are.
    """
    flags = _group_flags(arguments)
    if "--config" in flags:
        values = adjust(_load_config(flags.pop("--config") or ""))
    elif default is not None:
        values = default
    else:
        values = recipe("quickstart")
    for flag, text in flags.items():
        _apply_flag(values, flag, text)
    return values


def field_names(arguments: Sequence[str]) -> list[str]:
    """Returns the dotted names of the fields that the flags in `arguments` set."""
    flags = [word.partition("=")[0].replace("--no", "--", 1) for word in arguments]
    return [flag.removeprefix(_PREFIX) for flag in flags if flag.startswith(_PREFIX)]


def split_positionals(arguments: Sequence[str]) -> tuple[list[str], list[str]]:
    """Splits a command line into its positional arguments, and its flags with their values."""
    positionals: list[str] = []
    flags_and_values: list[str] = []
    for previous, word in itertools.pairwise(["", *arguments]):
        is_flag_value = previous.startswith("--") and "=" not in previous
        if word.startswith("--") or is_flag_value:
            flags_and_values.append(word)
        else:
            positionals.append(word)
    return positionals, flags_and_values


def _group_flags(arguments: Sequence[str]) -> dict[str, str | None]:
    """Returns each flag's text, from `--flag=TEXT` or `--flag TEXT`, or None for a bare flag.

    A repeated flag keeps its last value, except that stop strings add up.
    """
    flags: dict[str, str | None] = {}
    words = list(arguments)
    while words:
        flag, equals_sign, after_equals = words.pop(0).partition("=")
        if equals_sign:
            text = after_equals
        elif words and not words[0].startswith("--"):
            text = words.pop(0)
        else:
            text = None
        earlier_text = flags.get(flag)
        if flag == _STOP_FLAG and earlier_text and text:
            text = repr([*_parse_strings(earlier_text), *_parse_strings(text)])
        flags[flag] = text
    return flags


def _load_config(source: str) -> ConfigDict:
    """Returns a recipe, or the result of `get_config` in FILE.py or FILE.py:ARGUMENT."""
    path, _, argument = source.partition(":")
    if not path.endswith(".py"):
        return recipe(source)
    if not Path(path).is_file():
        raise RljaxError(f"There is no config file {path}. Check the path, or name a recipe.")
    values = None
    try:
        get_config = runpy.run_path(path).get("get_config")
        if get_config:
            values = get_config(argument) if argument else get_config()
    except RljaxError:
        raise
    except Exception as error:
        raise RljaxError(f"{path} failed with {type(error).__name__}: {error}") from error
    if not isinstance(values, ConfigDict):
        raise RljaxError(f"{path} must define get_config(), returning rljax.recipe(...) changed.")
    return values


def _apply_flag(values: ConfigDict, flag: str, text: str | None) -> None:
    """Sets the field, or the entry of a field's mapping, that one flag names."""
    if flag.startswith("--noconfig.") and text is None:
        flag = _PREFIX + flag.removeprefix("--noconfig.")
        text = "false"
    if not flag.startswith(_PREFIX):
        raise _unknown_flag_error(flag)
    annotations = annotations_by_name()
    name = flag.removeprefix(_PREFIX)

    # One entry of a mapping, as in --config.extra.NAME or --config.data.eval.NAME.
    parent, _, key = name.rpartition(".")
    if key and annotations.get(parent) in (JsonMapping, Locations):
        entry_type = Any if annotations[parent] == JsonMapping else str
        _set_entry(values, parent, key, _parse_value(text, entry_type))
        return

    if name not in annotations:
        raise _unknown_flag_error(flag)
    annotation = annotations[name]
    if text is None and base_type(annotation) is not bool:
        raise RljaxError(f"{flag} needs a value: write {flag}=VALUE.")
    value = check_value(name, _parse_value(text, annotation), annotation)
    if (
        annotation == JsonMapping and value
    ):  # Entries add to the config's. An empty mapping clears them.
        for key, entry in value.items():
            _set_entry(values, name, key, entry)
    else:
        set_field(values, name, value)


def _set_entry(values: ConfigDict, field: str, key: str, value: Any) -> None:
    """Sets one entry of a field that holds a mapping, and keeps the other entries."""
    current = values[field]
    entries = dict(current.items()) if isinstance(current, ConfigDict | dict) else {}
    try:
        if isinstance(current, ConfigDict) and key in current:
            current[key] = value  # This makes ConfigDict refuse a value of another type.
        set_field(values, field, entries | {key: value})
    except (KeyError, TypeError, ValueError) as error:
        raise RljaxError(f"{_PREFIX}{field}.{key} can't be {value!r}: {error}") from error


def _parse_value(text: str | None, annotation: Any) -> Any:
    """Converts a flag's text to a value for a field of this type. A bare flag means true."""
    if text is None:
        return True
    if annotation in (str, Location):
        return text
    if annotation == Strings:
        return _parse_strings(text)
    if base_type(annotation) is bool and text in ("0", "1"):
        return text == "1"
    value = _parse_literal(text)
    if annotation == Locations and not isinstance(value, dict):
        return text  # A path such as 2024 stays text.
    return value


def _parse_strings(text: str) -> Sequence[str]:
    """Reads a list of quoted strings. Any other text, such as `42` or `[1]`, is one string."""
    if not text:
        return []
    value = _parse_literal(text)
    if isinstance(value, list | tuple) and all(isinstance(item, str) for item in value):
        return value
    return [text]


def _parse_literal(text: str) -> Any:
    """Reads a Python literal, or a JSON list or object. Returns other text unchanged."""
    if text.lower() in _KEYWORDS:
        return _KEYWORDS[text.lower()]
    with contextlib.suppress(ValueError, SyntaxError, TypeError):
        return ast.literal_eval(text)
    if text.lstrip().startswith(("{", "[")):
        with contextlib.suppress(ValueError):
            return json.loads(text)
    return text


def _unknown_flag_error(flag: str) -> RljaxError:
    """Returns the error for an unknown flag, with the best hint that there is."""
    names = list(annotations_by_name())
    section_fields = [name for name in names if (_PREFIX + name).startswith(f"{flag}.")]
    if section_fields:
        listed = ", ".join(section_fields)
        return RljaxError(f"{flag} is a section. Set one of its fields: {listed}.")
    suggestions = [_PREFIX + name for name in suggest_fields(flag)] or _similar_flags(flag)
    if suggestions:
        return RljaxError(f"Unknown flag {flag!r}. Did you mean {' or '.join(suggestions)}?")
    return RljaxError(f"Unknown flag {flag!r}. `rljax train --help` lists them all.")


def _similar_flags(flag: str) -> list[str]:
    """Returns the flags that this one may be a misspelling of.

    Only the last parts are compared, since the rest would make any two flags look alike.
    """
    flags_by_ending = defaultdict(list, config=["--config"])
    for name in annotations_by_name():
        flags_by_ending[name.rpartition(".")[2]].append(_PREFIX + name)
    section, _, ending = flag.lstrip("-").rpartition(".")
    nearest = difflib.get_close_matches(ending, flags_by_ending, n=1, cutoff=_LEAST_SIMILARITY)
    if not nearest:
        return []
    similar = flags_by_ending[nearest[0]]
    in_same_section = f"--{section}.{nearest[0]}"
    return [in_same_section] if in_same_section in similar else similar
