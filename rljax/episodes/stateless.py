"""Pickles a tool for a worker process, but only if a copy of the tool does what the tool would.

A worker can be killed at the time-out, even while the tool holds the GIL. But what a tool changes
there is lost. So a tool is sent only if its code reaches nothing but immutable values, other such
functions, and the libraries below. Each call sends those values as they are then.
"""

import builtins
import datetime
import decimal
import fractions
import functools
import io
import logging
import pathlib
import pickle
import re
from collections.abc import Callable, Iterable, Mapping
from types import BuiltinFunctionType, CellType, CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

import cloudpickle

from rljax.importing import instructions_in
from rljax.rewards import contract

MOST_BYTES = 2**20

# These compute or use files. They have no client or device that the trainer has set up.
_LIBRARIES = {
    *("ast", "asyncio", "base64", "binascii", "bisect", "calendar", "cmath", "collections"),
    *("contextlib", "copy", "csv", "ctypes", "datetime", "decimal", "difflib", "fnmatch"),
    *("fractions", "functools", "genericpath", "glob", "gzip", "hashlib", "heapq", "html", "io"),
    *("itertools", "json", "math", "numbers", "numpy", "operator", "os", "pathlib", "posix"),
    *("posixpath", "pprint", "re", "regex", "scipy", "shlex", "statistics", "string", "struct"),
    *("sympy", "textwrap", "time", "traceback", "typing", "unicodedata", "xml", "zlib"),
    "logging",  # A worker hands its records to the trainer's loggers.
}
_PICKLING_MODULES = {"builtins", "cloudpickle", "copyreg"}
# With one of these names, code may use the process's own state, or go on after it has returned.
_PROCESS_NAMES = {
    *("globals", "vars", "setattr", "delattr", "__import__", "__dict__", "__globals__"),
    *("input", "breakpoint", "hash", "random", "environ", "getenv", "putenv", "chdir"),
    *("create_task", "ensure_future", "get_event_loop", "get_running_loop"),
    *("__setattr__", "__kwdefaults__", "basicConfig", "dictConfig", "fileConfig", "setLevel"),
    *("handlers", "addHandler", "removeHandler", "addFilter", "removeFilter", "disable"),
}
_IMMUTABLE_TYPES = (
    *(re.Pattern, re.RegexFlag, complex, range, type(...)),
    *(decimal.Decimal, fractions.Fraction),
    *(datetime.date, datetime.time, datetime.timedelta, datetime.timezone, pathlib.PurePath),
)


class _HasState(Exception):
    """The tool reaches something that a worker can't have a faithful copy of."""


def dumps(tool: Callable, arguments: Mapping[str, Any]) -> bytes | None:
    """Pickles the tool for a call with these arguments. Returns None if it may have state."""
    file = _BoundedFile()
    pickler = _Pickler(file)
    try:
        pickler.dump(tool)
        texts = [*arguments.values(), *pickler.texts]
        more_globals = [(x, _globals_for_eval(x, texts)) for x in pickler.functions_with_eval]
        for _, named in more_globals:
            pickler.check_values(named.values())
        pickler.dump(more_globals)
    except Exception:
        return None
    return file.getvalue()


def loads(pickled: bytes) -> Callable:
    unpickler = pickle.Unpickler(io.BytesIO(pickled))
    tool = unpickler.load()
    for function, more_globals in unpickler.load():
        function.__globals__.update(more_globals)
    return tool


class _BoundedFile(io.BytesIO):
    def write(self, data: Any) -> int:
        if self.tell() + len(data) > MOST_BYTES:
            raise _HasState
        return super().write(data)


class _Pickler(cloudpickle.Pickler):
    """Pickle asks it about each object but numbers, text, lists, tuples, sets and dictionaries."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.texts: list[str] = []
        self.functions_with_eval: list[FunctionType] = []

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, FunctionType) and not _is_library_code(value):
            self._check_function(value)
            # A worker would import the original by name, and miss what has been assigned since.
            return super().reducer_override(_copy_of(value))
        if type(value) is functools.partial and not contract.runs_in_process(value):
            self.check_values([*value.args, *value.keywords.values()])
        elif not (isinstance(value, CodeType | CellType) or _never_changes(value)):
            raise _HasState
        return super().reducer_override(value)

    def _check_function(self, function: FunctionType) -> None:
        code = function.__code__
        facts = _facts_of(code)
        if facts.has_state or contract.runs_in_process(function):
            raise _HasState
        cells = zip(code.co_freevars, function.__closure__ or (), strict=True)
        shared = {name: cell.cell_contents for name, cell in cells}
        for name in facts.global_names:
            if name in function.__globals__:
                shared[name] = function.__globals__[name]
            elif not _never_changes(getattr(builtins, name, print)):  # Such as IPython's `display`.
                raise _HasState
        defaults = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
        self.check_values([*shared.values(), *defaults, *vars(function).values()])
        if facts.global_names & {"eval", "exec"}:
            self.functions_with_eval.append(function)

    def check_values(self, values: Iterable[Any]) -> None:
        """Refuses the mutable containers among values that outlive a call."""
        for value in values:
            if isinstance(value, list | dict | set | bytearray):
                raise _HasState
            if isinstance(value, tuple | frozenset):
                self.check_values(value)
            elif isinstance(value, str):
                self.texts.append(value)


def _copy_of(function: FunctionType) -> FunctionType:
    """Copies a function without its annotations, which may name the user's classes."""
    copy = FunctionType(
        function.__code__,
        function.__globals__,
        function.__name__,
        function.__defaults__,
        function.__closure__,
    )
    copy.__kwdefaults__ = function.__kwdefaults__
    vars(copy).update(vars(function))
    return copy


def _globals_for_eval(function: FunctionType, texts: list[Any]) -> dict[str, Any]:
    """Returns the globals that text which the function evaluates may name."""
    constants = [x for x in function.__code__.co_consts if x != function.__doc__]
    words = set(re.findall(r"\w+", re.sub(r"\\[nt]", " ", repr([*texts, *constants]))))
    if words & {"global", "globals"}:  # The text may assign to one.
        raise _HasState
    return {
        name: value
        for name, value in function.__globals__.copy().items()
        if name != "__builtins__"
        and (name in words or (isinstance(value, ModuleType) and _never_changes(value)))
    }


def _is_library(module_name: str | None) -> bool:
    parts = (module_name or "").split(".")
    # The C half of a standard module has an underscore before its name.
    return parts[0].removeprefix("_") in _LIBRARIES and "random" not in parts


def _is_library_code(value: Any) -> bool:
    """Whether a function or a class is one that a worker can import from a library."""
    modules = [value.__module__]
    if isinstance(value, FunctionType):  # `functools.wraps` changes `__module__`.
        modules.append(value.__globals__.get("__name__"))
    return all(
        _is_library(name) or str(name).partition(".")[0] in _PICKLING_MODULES for name in modules
    )


def _never_changes(value: Any) -> bool:
    if isinstance(value, ModuleType):
        return _is_library(value.__name__)
    if isinstance(value, BuiltinFunctionType) and not isinstance(value.__self__, ModuleType | None):
        return isinstance(value.__self__, (str, *_IMMUTABLE_TYPES))  # A method of that object.
    if isinstance(value, type | FunctionType | BuiltinFunctionType):
        return _is_library_code(value) and value.__name__ not in _PROCESS_NAMES
    is_regex = type(value).__name__ == "Pattern" and _is_library(type(value).__module__)
    return is_regex or isinstance(value, (logging.Logger, *_IMMUTABLE_TYPES))


class _CodeFacts(NamedTuple):
    has_state: bool  # It assigns to something that outlives the call, or uses the process's state.
    global_names: set[str]


@functools.lru_cache(maxsize=1024)
def _facts_of(code: CodeType) -> _CodeFacts:
    has_state = False
    global_names: set[str] = set()
    for instruction in instructions_in(code):
        operation = instruction.opname
        name = instruction.argval if isinstance(instruction.argval, str) else ""
        has_state = has_state or _uses_state(operation, name, code)
        if operation in ("LOAD_GLOBAL", "LOAD_NAME"):
            global_names.add(name)
    return _CodeFacts(has_state, global_names)


def _uses_state(operation: str, name: str, code: CodeType) -> bool:
    if operation in ("STORE_GLOBAL", "DELETE_GLOBAL", "STORE_ATTR", "DELETE_ATTR"):
        return True
    if operation in ("STORE_DEREF", "DELETE_DEREF"):
        return name in code.co_freevars
    if operation == "IMPORT_NAME":
        return not _is_library(name)
    is_lookup = operation in ("LOAD_GLOBAL", "LOAD_ATTR", "LOAD_METHOD", "IMPORT_FROM")
    return is_lookup and name in _PROCESS_NAMES
