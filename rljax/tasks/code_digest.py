"""A hash of what a user's function does, whatever its comments and its place in a file."""

import hashlib
import inspect
import re
import sysconfig
from collections.abc import Iterator
from pathlib import Path
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any

from rljax import redaction
from rljax.rewards import contract

_NOT_THE_USERS = (sysconfig.get_path("stdlib"), str(Path(__file__).parent.parent) + "/", "<frozen")
_CONSTANTS = (str, bytes, int, float, re.Pattern)


def of(function: Any) -> str:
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
