"""Identifies a user's reward function or plug-in, so that an edit to it can be noticed.

`digest` hashes what the code does, whatever its comments and its place in a file.
`describe_arguments` gives the settings that it was made with, such as `factor=-1`.

Both are stored in a run's folder and compared on a resume, so any change to their results makes
every existing run look edited.
"""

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

# Where the standard library and rljax itself are.
_LIBRARY_PATHS = (sysconfig.get_path("stdlib"), str(Path(__file__).parent.parent) + "/", "<frozen")
_HASHED_TYPES = (str, bytes, int, float, re.Pattern)
_IMMUTABLE_TYPES = (str, int, float, tuple, frozenset, type(None), np.generic)
_NAMESPACE_TYPES = (argparse.Namespace, SimpleNamespace, ConfigDict)
_MUTATING_METHODS = {"append", "appendleft", "extend", "insert", "add", "update", "setdefault"}
_LONGEST_VALUE = 60  # Characters. A longer value, such as a list of rows, is given by its hash.
_MOST_DEPTH = 4  # Of nested values.
_MOST_ITEMS = 1000  # Of a list, which may hold all the rows.


def digest(function: Any) -> str:
    """Hashes a function's bytecode, and the constants and user's functions that it refers to."""
    parts = list(_hashed_parts(function, set()))
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


def _hashed_parts(value: Any, seen_ids: set[int]) -> Iterator[Any]:
    """Yields the constants and bytecode in `value`, and in all that it refers to."""
    if isinstance(value, _HASHED_TYPES):
        yield value
    elif isinstance(value, frozenset):
        yield sorted(map(repr, value))
    elif isinstance(value, tuple):
        yield [list(_hashed_parts(item, seen_ids)) for item in value]
    elif isinstance(value, CodeType):
        yield value.co_code, value.co_names, list(_hashed_parts(value.co_consts, seen_ids))
    elif id(value) not in seen_ids:
        seen_ids.add(id(value))
        for reference in _references(value):
            yield from _hashed_parts(reference, seen_ids)


def _references(value: Any) -> list[Any]:
    """Returns the values on which the behaviour of a module or a callable depends."""
    if isinstance(value, ModuleType):
        file = getattr(value, "__file__", None)
        if not (file and _is_user_file(file)):
            return []
        return [member for member in vars(value).values() if callable(member)]
    if inspect.ismethod(value):
        return [value.__func__]
    if not callable(value):
        return []
    bound = [_redact(name, argument) for name, argument in contract.bound_keywords(value).items()]
    _, *wrapped = contract.wrapper_chain(value)
    if not isinstance(value, FunctionType):
        methods = _methods(value if isinstance(value, type) else type(value))
        return [*wrapped, *bound, *methods]
    if not _is_user_function(value):
        # A library's closure, such as an optax transformation, holds its settings.
        return [*wrapped, *bound, *_closure_variables(value).values()]
    in_scope = value.__globals__ | _closure_variables(value)
    variables = [
        _freeze_if_constant(name, in_scope[name])
        for name in _names_used(value.__code__)
        if name in in_scope and name != "__file__"
    ]
    defaults = [value.__defaults__, *(value.__kwdefaults__ or {}).values()]
    return [*wrapped, *bound, value.__code__, *defaults, *variables]


def _names_used(code: CodeType) -> Iterator[str]:
    """Yields the names of the globals, attributes and free variables in code and its inner code."""
    yield from code.co_names
    yield from code.co_freevars
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_used(constant)


def _freeze_if_constant(name: str, value: Any) -> Any:
    """Makes a container immutable, so that it is hashed, if its name is in capitals.

    A container with any other name may be state that the function changes, and isn't hashed.
    """
    if not (name.isupper() and isinstance(value, dict | list | set)):
        return _redact(name, value)
    if isinstance(value, set):
        return frozenset(value)
    items = value.items() if isinstance(value, dict) else enumerate(value)
    return tuple((key, _freeze_if_constant(name, item)) for key, item in items)


def _redact(name: str, value: Any) -> Any:
    """Hides a secret, so that a new API key doesn't count as an edit."""
    return redaction.redacted(value, name) if isinstance(value, str) else value


def describe_arguments(part: Any, depth: int = 0) -> str:
    """Returns the arguments of an object, a bound method, a partial or a closure, without secrets.

    An object's arguments are its attributes, apart from those that its methods change.
    """
    values: dict[str, Any] = {}
    for layer in contract.wrapper_chain(part):
        values = _layer_arguments(layer) | values
    texts = {name: _short_text(name, value, depth) for name, value in values.items()}
    kept = sorted(name for name, text in texts.items() if text != repr(redaction.REDACTED))
    return ", ".join(f"{name}={texts[name]}" for name in kept)


def _layer_arguments(layer: Any) -> dict[str, Any]:
    """Returns the arguments that one callable holds, leaving out those of any that it wraps."""
    if isinstance(layer, functools.partial):
        positional = {"args": layer.args} if layer.args else {}
        return positional | layer.keywords
    if inspect.ismethod(layer):
        return _layer_arguments(layer.__self__)
    if isinstance(layer, FunctionType):
        if not _is_user_function(layer):
            return {}
        return _read_only_values(_closure_variables(layer), [layer])
    package = type(layer).__module__.partition(".")[0]
    if isinstance(layer, type) or package in ("rljax", "jax", "jaxlib", "builtins"):
        return {}
    return _instance_arguments(layer)


def _instance_arguments(instance: Any) -> dict[str, Any]:
    """Returns the attributes that are named like the constructor's parameters, or are only read."""
    slots = getattr(instance, "_fields", None) or getattr(instance, "__slots__", ())
    values = {name: getattr(instance, name, None) for name in slots}
    values |= getattr(instance, "__dict__", {})
    values = {name: value for name, value in values.items() if _may_be_argument(name, value)}
    methods = [
        method
        for base in type(instance).__mro__
        for name, method in vars(base).items()
        if isinstance(method, FunctionType) and name not in ("__init__", "__post_init__")
    ]
    constructor = getattr(type(instance).__init__, "__code__", None)
    parameters = constructor.co_varnames if constructor else ()
    given = {name: value for name, value in values.items() if name.lstrip("_") in parameters}
    return given | _read_only_values(values, methods)


def _may_be_argument(name: str, value: Any) -> bool:
    """Returns False for an attribute that holds state, internals or a library's function."""
    if isinstance(value, FunctionType):
        # The names of a library's functions, such as optax's `init` and `update`, say nothing.
        return _is_user_function(value)
    return name != "state" and not name.startswith(("__", "_rljax"))


def _read_only_values(values: dict[str, Any], functions: list[FunctionType]) -> dict[str, Any]:
    """Returns the values that these functions only read, with the global settings that they read.

    If the functions change any container, every container may be state, and is left out.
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

    kept = {}
    for name, value in (_global_settings(functions) | values).items():
        if name in assigned:
            continue
        fields = _settings_fields(value)
        if fields_read := fields.keys() & read:
            # A program's flags also hold its seed and its folder, which are no part of a method.
            kept[name] = {field: fields[field] for field in sorted(fields_read - assigned)}
        elif fields or not changes_containers or isinstance(value, _IMMUTABLE_TYPES):
            kept[name] = value
    return kept


def _global_settings(functions: list[FunctionType]) -> dict[str, Any]:
    """Returns the globals that the user's functions name and that are records of settings."""
    return {
        name: function.__globals__[name]
        for function in functions
        if _is_user_function(function)
        for name in function.__code__.co_names
        if _settings_fields(function.__globals__.get(name))
    }


def _settings_fields(value: Any) -> dict[str, Any]:
    """Returns the fields of a dataclass or a namespace, or nothing for any other value."""
    if dataclasses.is_dataclass(value) and not callable(value):
        return {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    if isinstance(value, _NAMESPACE_TYPES):
        return dict(value.items() if isinstance(value, ConfigDict) else vars(value))
    return {}


def _short_text(name: str, value: Any, depth: int) -> str:
    """Returns a value as text, or a hash of that text if it is long."""
    text = _full_text(name, value, depth)
    if len(text) <= _LONGEST_VALUE:
        return text
    return _short_hash(text.encode(errors="replace"))


def _full_text(name: str, value: Any, depth: int) -> str:
    """Returns a value as text that is the same in every process, so with no address in it."""
    if value is None or isinstance(value, str | int | float):
        return repr(redaction.redacted(value, name))
    if isinstance(value, enum.Enum):
        return value.name
    if hasattr(value, "__array__") and hasattr(value, "dtype"):
        return _array_text(value)
    if depth == _MOST_DEPTH or inspect.ismodule(value) or isinstance(value, type):
        return function_name(value)
    if isinstance(value, _NAMESPACE_TYPES):
        value = _settings_fields(value)
    if isinstance(value, Mapping):
        pairs = (f"{key}: {_full_text(str(key), item, depth + 1)}" for key, item in value.items())
        return "{" + ", ".join(pairs) + "}"
    if isinstance(value, list | tuple):
        texts = [_full_text(name, item, depth + 1) for item in value[:_MOST_ITEMS]]
        return f"[{', '.join(texts)}]"
    if isinstance(value, set | frozenset):
        texts = sorted(_full_text(name, item, depth + 1) for item in value)
        return f"[{', '.join(texts)}]"
    is_function = inspect.isroutine(value) or isinstance(value, functools.partial)
    if is_function or dataclasses.is_dataclass(value) or _has_user_class(value):
        arguments = describe_arguments(value, depth + 1)
        return f"{function_name(value)}({arguments})" if arguments else function_name(value)
    if callable(value):  # A library's callable object, such as a tokenizer, is only named.
        return function_name(value)
    return type(value).__name__


def _array_text(value: Any) -> str:
    try:
        array = np.asarray(value)
    except (TypeError, RuntimeError):  # A random key, or a tensor that needs its gradient.
        return type(value).__name__
    if array.size <= 8 or array.dtype == object:
        return repr(array.tolist())
    return _short_hash(array.tobytes())


def _short_hash(content: bytes) -> str:
    return f"#{hashlib.sha256(content).hexdigest()[:8]}"


def _closure_variables(function: FunctionType) -> dict[str, Any]:
    """Returns the variables that a closure has from the function around it."""
    contents = map(_cell_contents, function.__closure__ or ())
    return dict(zip(function.__code__.co_freevars, contents, strict=True))


def _cell_contents(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # The variable hasn't been assigned yet.
        return None


def _methods(cls: type) -> list[FunctionType]:
    """Returns the functions that a class defines itself."""
    return [member for member in vars(cls).values() if isinstance(member, FunctionType)]


def _has_user_class(value: Any) -> bool:
    return any(_is_user_function(method) for method in _methods(type(value)))


def _is_user_function(function: FunctionType) -> bool:
    return _is_user_file(function.__code__.co_filename)


def _is_user_file(file: str) -> bool:
    """Returns whether a file is outside the standard library, rljax and installed packages."""
    return not file.startswith(_LIBRARY_PATHS) and not re.search("(site|dist)-packages", file)
