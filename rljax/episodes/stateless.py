"""Pickles a tool for a worker process, but only if a copy of the tool does what the tool would.

A worker can be killed at the time-out, even while the tool holds the GIL. But what a tool changes
there is lost. So a tool is sent only if its code reaches nothing but plain data that it leaves as
it is, other such functions, and the libraries below. Each call sends that data as it is then.
"""

import builtins
import datetime
import decimal
import dis
import fractions
import functools
import io
import pathlib
import pickle
import re
from collections.abc import Callable, Iterator, Mapping
from types import BuiltinFunctionType, CellType, CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

import cloudpickle

from rljax.rewards import contract

MOST_BYTES = 2**20

# These compute or use files. They have no client, logger or device that the trainer has set up.
_LIBRARIES = {
    *("ast", "asyncio", "base64", "binascii", "bisect", "calendar", "cmath", "collections"),
    *("contextlib", "copy", "csv", "ctypes", "datetime", "decimal", "difflib", "fnmatch"),
    *("fractions", "functools", "genericpath", "glob", "gzip", "hashlib", "heapq", "html", "io"),
    *("itertools", "json", "math", "numbers", "numpy", "operator", "os", "pathlib", "posix"),
    *("posixpath", "pprint", "re", "regex", "scipy", "shlex", "statistics", "string", "struct"),
    *("sympy", "textwrap", "time", "traceback", "typing", "unicodedata", "xml", "zlib"),
}
_PICKLING_MODULES = {"builtins", "cloudpickle", "copyreg"}
# With one of these names, code may use the process's own state, or go on after it has returned.
_PROCESS_NAMES = {
    *("globals", "vars", "setattr", "delattr", "__import__", "__dict__", "__globals__"),
    *("input", "breakpoint", "hash", "random", "environ", "getenv", "putenv", "chdir"),
    *("create_task", "ensure_future", "get_event_loop", "get_running_loop"),
}
_IMMUTABLE_TYPES = (
    *(re.Pattern, re.RegexFlag, complex, range, slice, type(...)),
    *(decimal.Decimal, fractions.Fraction),
    *(datetime.date, datetime.time, datetime.timedelta, datetime.timezone, pathlib.PurePath),
)
_MUTATING_METHODS = {
    *("append", "extend", "insert", "pop", "popitem", "remove", "clear", "sort", "reverse"),
    *("add", "discard", "update", "setdefault"),
}


class _HasState(Exception):
    """The tool reaches something that a worker can't have a faithful copy of."""


class LoadedTool(NamedTuple):
    function: Callable
    data: list[Any]  # The globals, defaults and other values that outlive a call.

    def data_as_text(self) -> str:
        """Shows whether a call has changed the data. What `eval` adds to a dict is no change."""
        return repr([x | {"__builtins__": None} if isinstance(x, dict) else x for x in self.data])


def dumps(tool: Callable, arguments: Mapping[str, Any]) -> bytes | None:
    """Pickles the tool for a call with these arguments. Returns None if it may have state."""
    file = _BoundedFile()
    pickler = _Pickler(file)
    try:
        pickler.dump(tool)
        pickler.dump([(x, _globals_for_eval(x, arguments)) for x in pickler.functions_with_eval])
        pickler.dump(list(pickler.data))
    except Exception:
        return None
    return file.getvalue()


def loads(pickled: bytes) -> LoadedTool:
    unpickler = pickle.Unpickler(io.BytesIO(pickled))
    tool = unpickler.load()
    for function, more_globals in unpickler.load():
        function.__globals__.update(more_globals)
    return LoadedTool(tool, unpickler.load())


class _BoundedFile(io.BytesIO):
    def write(self, data: Any) -> int:
        if self.tell() + len(data) > MOST_BYTES:
            raise _HasState
        return super().write(data)


class _Pickler(cloudpickle.Pickler):
    """Pickle asks it about each object but numbers, text, lists, tuples, sets and dictionaries."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.data: list[Any] = []
        self.functions_with_eval: list[FunctionType] = []

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, FunctionType) and not _is_library_code(value):
            self._check_function(value)
            # A worker would import the original by name, and miss what has been assigned since.
            return super().reducer_override(_copy_of(value))
        if type(value) is functools.partial and not contract.runs_in_process(value):
            self._note_data([*value.args, *value.keywords.values()])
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
        mutated = facts.mutated_names & shared.keys()
        if not all(isinstance(shared[name], ModuleType) for name in mutated):  # As in `np.append`.
            raise _HasState
        defaults = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
        self._note_data([*shared.values(), *defaults, *vars(function).values()])
        if facts.global_names & {"eval", "exec"}:
            self.functions_with_eval.append(function)

    def _note_data(self, values: list[Any]) -> None:
        for value in values:
            if isinstance(value, list | dict | set) and not value:  # It is there to be filled.
                raise _HasState
        self.data += values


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


def _globals_for_eval(function: FunctionType, arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the globals that text which the function evaluates may name."""
    constants = [x for x in function.__code__.co_consts if x != function.__doc__]
    texts = re.sub(r"\\[nt]", " ", repr([*arguments.values(), *constants]))
    words = set(re.findall(r"\w+", texts))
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
    return is_regex or isinstance(value, _IMMUTABLE_TYPES)


class _CodeFacts(NamedTuple):
    has_state: bool  # It assigns to something that outlives the call, or uses the process's state.
    global_names: set[str]
    mutated_names: set[str]  # As in `name[key] = value` and `name[key].append(value)`.


@functools.lru_cache(maxsize=1024)
def _facts_of(code: CodeType) -> _CodeFacts:
    has_state = False
    global_names: set[str] = set()
    mutated_names: set[str] = set()
    names_by_position: dict[Any, str] = {}
    for instruction in _instructions(code):
        operation = instruction.opname
        name = instruction.argval if isinstance(instruction.argval, str) else ""
        # An expression such as `name[key].append` begins where `name` does.
        place = instruction.positions
        position = (place.lineno, place.col_offset) if place else None
        has_state = has_state or _uses_state(operation, name, code)
        if operation in ("LOAD_GLOBAL", "LOAD_NAME"):
            global_names.add(name)
        if operation in ("LOAD_GLOBAL", "LOAD_DEREF"):
            names_by_position[position] = name
        elif _mutates(operation, name) and position in names_by_position:
            mutated_names.add(names_by_position[position])
    return _CodeFacts(has_state, global_names, mutated_names)


def _uses_state(operation: str, name: str, code: CodeType) -> bool:
    if operation in ("STORE_GLOBAL", "DELETE_GLOBAL", "STORE_ATTR", "DELETE_ATTR"):
        return True
    if operation in ("STORE_DEREF", "DELETE_DEREF"):
        return name in code.co_freevars
    if operation == "IMPORT_NAME":
        return not _is_library(name)
    is_lookup = operation in ("LOAD_GLOBAL", "LOAD_ATTR", "LOAD_METHOD", "IMPORT_FROM")
    return is_lookup and name in _PROCESS_NAMES


def _mutates(operation: str, name: str) -> bool:
    if operation in ("LOAD_ATTR", "LOAD_METHOD"):
        return name in _MUTATING_METHODS
    return operation in ("STORE_SUBSCR", "STORE_SLICE", "DELETE_SUBSCR")


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    """Yields the instructions of the code, and of the functions and comprehensions inside it."""
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant)
