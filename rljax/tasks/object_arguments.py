"""Describes what a user's plug-in or reward was made with, such as `factor=-1`."""

import argparse
import dataclasses
import enum
import functools
import hashlib
import inspect
from collections.abc import Mapping
from types import FunctionType, SimpleNamespace
from typing import Any

import numpy as np
from ml_collections import ConfigDict

from rljax import redaction
from rljax.importing import function_name, instructions_in
from rljax.rewards import contract
from rljax.tasks import code_digest

_LONGEST_VALUE = 60  # Characters. A longer value, such as a list of rows, is given by its hash.
_DEEPEST = 4
_MOST_ITEMS = 1000  # Of a list, which may be all the rows.
_NAMESPACES = (argparse.Namespace, SimpleNamespace, ConfigDict)
_MUTATING_METHODS = {"append", "appendleft", "extend", "insert", "add", "update", "setdefault"}


def describe(part: Any, depth: int = 0) -> str:
    """Returns the arguments of an object, a bound method, a partial or a closure, without secrets.

    An object's arguments are its attributes, apart from those that its own code changes.
    """
    values: dict[str, Any] = {}
    for layer in contract.layers(part):
        values = _arguments_of(layer) | values
    texts = {name: _text(name, value, depth) for name, value in values.items()}
    kept = sorted(name for name, text in texts.items() if text != repr(redaction.REDACTED))
    return ", ".join(f"{name}={texts[name]}" for name in kept)


def _arguments_of(layer: Any) -> dict[str, Any]:
    if isinstance(layer, functools.partial):
        return ({"args": layer.args} if layer.args else {}) | layer.keywords
    if inspect.ismethod(layer):
        return _arguments_of(layer.__self__)
    if isinstance(layer, FunctionType):
        is_users = code_digest.is_users(layer.__code__.co_filename)
        return _as_used(code_digest.captured(layer), [layer]) if is_users else {}
    package = type(layer).__module__.partition(".")[0]
    if isinstance(layer, type) or package in ("rljax", "jax", "jaxlib", "builtins"):
        return {}
    return _attributes(layer)


def _attributes(instance: Any) -> dict[str, Any]:
    slots = getattr(instance, "_fields", None) or getattr(instance, "__slots__", ())
    values = {name: getattr(instance, name, None) for name in slots}
    values |= getattr(instance, "__dict__", {})
    values = {name: value for name, value in values.items() if _may_be_argument(name, value)}
    methods = [
        method
        for owner in type(instance).__mro__
        for name, method in vars(owner).items()
        if isinstance(method, FunctionType) and name not in ("__init__", "__post_init__")
    ]
    constructor = getattr(type(instance).__init__, "__code__", None)
    parameters = constructor.co_varnames if constructor else ()
    given = {name: value for name, value in values.items() if name.lstrip("_") in parameters}
    return given | _as_used(values, methods)


def _may_be_argument(name: str, value: Any) -> bool:
    """A library's functions, such as the two of an optax transformation, say nothing by name."""
    if isinstance(value, FunctionType):
        return code_digest.is_users(value.__code__.co_filename)
    return name != "state" and not name.startswith(("__", "_rljax"))


def _as_used(values: dict[str, Any], functions: list[FunctionType]) -> dict[str, Any]:
    """Returns the values that these functions only read, with the global settings that they read.

    If they change any container, every container may be state, and is left out.
    """
    assigned: set[str] = set()
    read: set[str] = set()
    changes_containers = False
    for function in functions:
        for instruction in instructions_in(function.__code__):
            if instruction.opname in ("STORE_ATTR", "STORE_DEREF"):
                assigned.add(instruction.argval)
            elif instruction.opname in ("LOAD_METHOD", "LOAD_ATTR"):
                read.add(instruction.argval)
            elif instruction.opname == "STORE_SUBSCR":
                changes_containers = True
    if read & _MUTATING_METHODS:
        changes_containers = True
    constant_types = (str, int, float, tuple, frozenset, type(None), np.generic)
    used = {}
    for name, value in (_global_settings(functions) | values).items():
        if name in assigned:
            continue
        if fields := _fields_of(value):
            # A script's flags also have its seed and its folder, which are no part of a method.
            used[name] = {key: fields[key] for key in sorted(fields.keys() & read - assigned)}
            if not fields.keys() & read:
                used[name] = value
        elif not changes_containers or isinstance(value, constant_types):
            used[name] = value
    return used


def _global_settings(functions: list[FunctionType]) -> dict[str, Any]:
    return {
        name: function.__globals__[name]
        for function in functions
        if code_digest.is_users(function.__code__.co_filename)
        for name in function.__code__.co_names
        if _fields_of(function.__globals__.get(name))
    }


def _fields_of(value: Any) -> dict[str, Any]:
    """Returns the fields of a record of settings, or nothing for any other value."""
    if dataclasses.is_dataclass(value) and not callable(value):
        return {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    if isinstance(value, _NAMESPACES):
        return dict(value.items() if isinstance(value, ConfigDict) else vars(value))
    return {}


def _text(name: str, value: Any, depth: int) -> str:
    text = _full_text(name, value, depth)
    if len(text) <= _LONGEST_VALUE:
        return text
    return f"#{hashlib.sha256(text.encode(errors='replace')).hexdigest()[:8]}"


def _full_text(name: str, value: Any, depth: int) -> str:
    """Returns a text that is the same in every process, so it has no address in it."""
    if value is None or isinstance(value, str | int | float):
        return repr(redaction.redacted(value, name))
    if isinstance(value, enum.Enum):
        return value.name
    if hasattr(value, "__array__") and hasattr(value, "dtype"):
        return _array_text(value)
    if depth == _DEEPEST or inspect.ismodule(value) or isinstance(value, type):
        return function_name(value)
    if isinstance(value, _NAMESPACES):
        value = _fields_of(value)
    if isinstance(value, Mapping):
        pairs = (f"{key}: {_full_text(str(key), x, depth + 1)}" for key, x in value.items())
        return f"{{{', '.join(pairs)}}}"
    if isinstance(value, list | tuple | set | frozenset):
        items = list(value) if isinstance(value, set | frozenset) else value[:_MOST_ITEMS]
        texts = [_full_text(name, item, depth + 1) for item in items]
        return f"[{', '.join(texts if isinstance(value, list | tuple) else sorted(texts))}]"
    if callable(value) or dataclasses.is_dataclass(value) or _is_of_users_class(value):
        arguments = describe(value, depth + 1) if _may_be_opened(value) else ""
        return f"{function_name(value)}({arguments})" if arguments else function_name(value)
    return type(value).__name__


def _array_text(value: Any) -> str:
    try:
        array = np.asarray(value)
    except (TypeError, RuntimeError):  # A random key, or a tensor that needs its gradient.
        return type(value).__name__
    if array.size <= 8 or array.dtype == object:
        return repr(array.tolist())
    return f"#{hashlib.sha256(array.tobytes()).hexdigest()[:8]}"


def _may_be_opened(value: Any) -> bool:
    """A library's callable object, such as a tokenizer, is known by its name alone."""
    is_function = inspect.isroutine(value) or isinstance(value, functools.partial)
    return is_function or dataclasses.is_dataclass(value) or _is_of_users_class(value)


def _is_of_users_class(value: Any) -> bool:
    methods = (x for x in vars(type(value)).values() if isinstance(x, FunctionType))
    return any(code_digest.is_users(method.__code__.co_filename) for method in methods)
