"""A hash of what a user's function does, whatever its comments and its place in a file."""

import argparse
import dataclasses
import enum
import functools
import hashlib
import inspect
import re
import sysconfig
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import CellType, CodeType, FunctionType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
from ml_collections import ConfigDict

from rljax import redaction
from rljax.importing import function_name, instructions_in
from rljax.rewards import contract

# A hash of what a user's function does, whatever its comments and its place in a file.

_NOT_THE_USERS = (sysconfig.get_path("stdlib"), str(Path(__file__).parent.parent) + "/", "<frozen")
_CONSTANTS = (str, bytes, int, float, re.Pattern)


def digest(function: Any) -> str:
    """It covers the constants and the user's other functions that it refers to."""
    return hashlib.sha256(repr(list(_parts(function, set()))).encode()).hexdigest()[:16]


def _parts(value: Any, seen: set[int]) -> Iterator[Any]:
    if isinstance(value, _CONSTANTS):
        yield value
    elif isinstance(value, frozenset):
        yield sorted(map(repr, value))
    elif isinstance(value, tuple):
        yield [list(_parts(each, seen)) for each in value]
    elif isinstance(value, CodeType):
        yield value.co_code, value.co_names, list(_parts(value.co_consts, seen))
    elif id(value) not in seen:
        seen.add(id(value))
        for each in _referred_to(value):
            yield from _parts(each, seen)


def _referred_to(value: Any) -> list[Any]:
    if isinstance(value, ModuleType):
        file = getattr(value, "__file__", None)
        return [x for x in vars(value).values() if callable(x)] if file and is_users(file) else []
    if inspect.ismethod(value):
        return [value.__func__]
    if not callable(value):
        return []
    bound = [_without_secret(name, x) for name, x in contract.bound(value).items()]
    inner = [*list(contract.layers(value))[1:], *bound]
    if not isinstance(value, FunctionType):
        own = vars(value if isinstance(value, type) else type(value)).values()
        return [*inner, *(x for x in own if isinstance(x, FunctionType))]
    if not is_users(value.__code__.co_filename):  # An optax transformation's settings are these.
        return [*inner, *captured(value).values()]
    known = value.__globals__ | captured(value)
    names = [name for name in _names(value.__code__) if name in known and name != "__file__"]
    defaults = value.__defaults__, *(value.__kwdefaults__ or {}).values()
    return [*inner, value.__code__, *defaults, *(_frozen(name, known[name]) for name in names)]


def captured(function: FunctionType) -> dict[str, Any]:
    """Returns the variables that a closure has from the function around it."""
    contents = map(_content, function.__closure__ or ())
    return dict(zip(function.__code__.co_freevars, contents, strict=True))


def _frozen(name: str, value: Any) -> Any:
    """Under a name in capitals a container is a constant. Under another it may be state."""
    if not (name.isupper() and isinstance(value, dict | list | set)):
        return _without_secret(name, value)
    if isinstance(value, set):
        return frozenset(value)
    items = value.items() if isinstance(value, dict) else enumerate(value)
    return tuple((key, _frozen(name, item)) for key, item in items)


def _without_secret(name: str, value: Any) -> Any:
    """Another key makes no other method."""
    return redaction.redacted(value, name) if isinstance(value, str) else value


def _content(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # It is assigned later.
        return None


def _names(code: CodeType) -> Iterator[str]:
    yield from (*code.co_names, *code.co_freevars)
    for inner in code.co_consts:
        yield from _names(inner) if isinstance(inner, CodeType) else ()


def is_users(file: str) -> bool:
    return not file.startswith(_NOT_THE_USERS) and not re.search("(site|dist)-packages", file)


# Describes what a user's plug-in or reward was made with, such as `factor=-1`.


_LONGEST_VALUE = 60  # Characters. A longer value, such as a list of rows, is given by its hash.
_DEEPEST = 4
_MOST_ITEMS = 1000  # Of a list, which may be all the rows.
_NAMESPACES = (argparse.Namespace, SimpleNamespace, ConfigDict)
_MUTATING_METHODS = {"append", "appendleft", "extend", "insert", "add", "update", "setdefault"}


def describe_arguments(part: Any, depth: int = 0) -> str:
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
        is_user_code = is_users(layer.__code__.co_filename)
        return _as_used(captured(layer), [layer]) if is_user_code else {}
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
        return is_users(value.__code__.co_filename)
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
        if is_users(function.__code__.co_filename)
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
        arguments = describe_arguments(value, depth + 1) if _may_be_opened(value) else ""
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
    return any(is_users(method.__code__.co_filename) for method in methods)
