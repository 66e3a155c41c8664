"""Runs tools that have no state in worker processes, which are killed at the time-out.

A worker can be killed even while its tool holds the GIL, but whatever a tool changes there is lost.
So `pickle_if_stateless` sends a tool only if its code reaches nothing but immutable values, other
such functions, and the libraries in `_LIBRARIES`. Each call sends those values as they are then.

The workers import this module, so it must stay free of JAX and other slow imports.
"""

import asyncio
import atexit
import builtins
import contextlib
import datetime
import decimal
import fractions
import functools
import inspect
import io
import logging
import os
import pathlib
import pickle
import re
import sys
import threading
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from types import BuiltinFunctionType, CellType, CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

import cloudpickle

from rljax import redaction
from rljax.errors import RljaxError
from rljax.importing import instructions_in
from rljax.rewards import contract
from rljax.rewards.workers import CallFailed, TimedOut, Worker, timeout_paused

IDLE_SECONDS = 120.0  # A worker that has had no call for this long is closed.
# While new workers start, quick calls finish on the others, so a burst of calls needs few workers.
_MAX_STARTING_WORKERS = min(os.cpu_count() or 1, 4)
_SECONDS_TO_CANCEL = 0.5  # For a coroutine's `finally` blocks, before its worker is killed.
_MAX_PICKLE_BYTES = 2**20

# Modules that only compute or use files, and hold no client or device that the trainer has set up.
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
_PROCESS_STATE_NAMES = {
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


class ToolResult(NamedTuple):
    text: str  # What goes back to the model.
    has_failed: bool = False
    has_timed_out: bool = False


def timeout_error(seconds: float) -> TimeoutError:
    """Returns the error that the model is shown for a call that timed out."""
    return TimeoutError(f"No answer in {seconds:g} s.")


def to_tool_result(value: Any = None, error: BaseException | None = None) -> ToolResult:
    """Turns what a tool returned or raised into the text for the model."""
    try:
        if error is not None:
            # A client's error may quote its URL or its key, and this text reaches the samples.
            value = {"error": redaction.redacted_text(f"{type(error).__name__}: {error}")}
        text = str(value)
    except Exception as str_error:  # As for an integer of more digits than Python will print.
        message = f"The result has no text: {type(str_error).__name__}"
        return ToolResult(str({"error": message}), has_failed=True)
    return ToolResult(
        text, has_failed=error is not None, has_timed_out=isinstance(error, TimeoutError)
    )


class _Request(NamedTuple):
    """A call, and the settings of the trainer's process that a tool could notice."""

    pickled_tool: bytes
    arguments: Mapping[str, Any]
    timeout: float
    folder: str
    recursion_limit: int
    max_int_digits: int


class _Reply(NamedTuple):
    result: ToolResult | None  # None if the tool couldn't be loaded.
    printed: str = ""
    logged: Sequence[dict[str, Any]] = ()


class ToolWorkerPool:
    """Worker processes, which are started as calls need them. Any worker can run any tool."""

    def __init__(self) -> None:
        self._idle: list[tuple[Worker, float]] = []  # Each with the time of its last call.
        self._busy: dict[Worker, object] = {}  # Each with the owner of its call.
        self._starting = 0
        self._changed = threading.Condition()

    def call(
        self, tool: Callable, arguments: Mapping[str, Any], timeout: float, owner: object
    ) -> ToolResult | None:
        """Calls a tool in a worker. The time-out leaves out the worker's start-up.

        Returns None, without running the tool, if it may have state or a worker can't load it.
        `owner` identifies the calls that `close` stops.
        """
        pickled = pickle_if_stateless(tool, arguments)
        if pickled is None:
            return None
        request = _Request(
            pickled_tool=pickled,
            arguments=arguments,
            timeout=timeout,
            folder=os.getcwd(),
            recursion_limit=sys.getrecursionlimit(),
            max_int_digits=sys.get_int_max_str_digits(),
        )
        grace = _SECONDS_TO_CANCEL if inspect.iscoroutinefunction(tool) else 0
        worker = self._acquire(pickled, owner)
        try:
            reply: _Reply = worker.call(request, timeout=timeout + grace)
        except CallFailed as failure:
            self._discard(worker)
            error = timeout_error(timeout) if isinstance(failure, TimedOut) else failure
            return to_tool_result(error=error)
        self._release(worker)
        for record in map(logging.makeLogRecord, reply.logged):
            logger = logging.getLogger(record.name)
            if logger.isEnabledFor(record.levelno):
                logger.handle(record)
        if reply.printed:
            print(reply.printed, end="")  # A notebook shows only what this process prints.
        return reply.result

    def close_idle(self, idle_seconds: float = 0.0) -> None:
        """Closes the workers that have had no call for that long."""
        with self._changed:
            cutoff = time.monotonic() - idle_seconds
            unused = [worker for worker, since in self._idle if since <= cutoff]
            self._idle = [(worker, since) for worker, since in self._idle if since > cutoff]
        for worker in unused:
            worker.close()

    def close(self, owner: object) -> None:
        """Closes the idle workers, and those that are busy with that owner's calls."""
        with self._changed:
            busy = [worker for worker, call_owner in self._busy.items() if call_owner is owner]
        for worker in busy:
            self._discard(worker)
        self.close_idle()

    def _acquire(self, pickled_tool: bytes, owner: object) -> Worker:
        """Returns an idle worker, or starts a new one, and marks it as busy."""
        with self._changed:
            self._changed.wait_for(lambda: self._idle or self._starting < _MAX_STARTING_WORKERS)
            if self._idle:
                worker, _ = self._idle.pop()
                self._busy[worker] = owner
                return worker
            self._starting += 1
            worker = Worker(functools.partial(_start_worker, pickled_tool))
            self._busy[worker] = owner
        try:
            worker.start()
        except (CallFailed, OSError) as failure:
            self._discard(worker)
            raise RljaxError(
                f"No worker could be started for a tool: {failure} Lower episodes.concurrency, or "
                "mark the tool with rljax.rewards.in_process to run it in the trainer's process."
            ) from None
        finally:
            with self._changed:
                self._starting -= 1
                self._changed.notify_all()
        return worker

    def _release(self, worker: Worker) -> None:
        with self._changed:
            if worker in self._busy:
                del self._busy[worker]
                self._idle.append((worker, time.monotonic()))
                self._changed.notify_all()

    def _discard(self, worker: Worker) -> None:
        with self._changed:
            self._busy.pop(worker, None)
        worker.close()


# The workers keep nothing between calls, so a process's runs and models share them.
pool = ToolWorkerPool()
atexit.register(pool.close_idle)


def _start_worker(pickled_tool: bytes) -> Callable[[_Request], _Reply]:
    """Imports a tool's libraries as a worker starts, and returns the worker's request handler."""
    with contextlib.suppress(Exception):  # The first call reports it.
        _unpickle_tool(pickled_tool)
    return _handle_request


def _handle_request(request: _Request) -> _Reply:
    """Makes one call inside a worker, and collects what the tool prints and logs."""
    os.chdir(request.folder)
    sys.setrecursionlimit(request.recursion_limit)
    sys.set_int_max_str_digits(request.max_int_digits)
    try:
        with timeout_paused():
            tool = _unpickle_tool(request.pickled_tool)
    except Exception:
        return _Reply(None)
    log = _LogCollector()
    logging.basicConfig(level=logging.NOTSET, format="%(message)s", handlers=[log], force=True)
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        try:
            value = tool(**request.arguments)
            if inspect.isawaitable(value):
                value = asyncio.run(_await_with_timeout(request.timeout, value))
            result = to_tool_result(value)
        except BaseException as error:
            result = to_tool_result(error=error)
    return _Reply(result, printed.getvalue(), log.records)


async def _await_with_timeout(seconds: float, awaitable: Any) -> Any:
    """Awaits a tool's coroutine, and cancels it after `seconds`."""
    with contextlib.suppress(asyncio.CancelledError):
        task = asyncio.current_task()
        assert task
        asyncio.get_running_loop().call_later(seconds, task.cancel)
        return await awaitable
    raise timeout_error(seconds)


class _LogCollector(logging.Handler):
    """Keeps the fields of a call's log records, as values that can be pickled."""

    def __init__(self) -> None:
        super().__init__()
        self.records: list[dict[str, Any]] = []

    def emit(self, record: logging.LogRecord) -> None:
        with contextlib.suppress(Exception):  # A malformed message doesn't fail the call.
            fields = vars(record) | {"msg": self.format(record)}
            fields |= dict.fromkeys(["args", "exc_info", "exc_text", "stack_info"])
            for name, value in fields.items():
                if not isinstance(value, int | float | None):
                    fields[name] = str(value)
            self.records.append(fields)


class _HasState(Exception):
    """The tool reaches something that a worker can't have a faithful copy of."""


def pickle_if_stateless(tool: Callable, arguments: Mapping[str, Any]) -> bytes | None:
    """Pickles the tool for a call with these arguments. Returns None if it may have state."""
    file = _BoundedFile()
    pickler = _StatelessPickler(file)
    try:
        pickler.dump(tool)
        texts = [*arguments.values(), *pickler.texts]
        globals_by_function = [
            (function, _globals_for_eval(function, texts))
            for function in pickler.functions_with_eval
        ]
        for _, eval_globals in globals_by_function:
            pickler.check_values(eval_globals.values())
        pickler.dump(globals_by_function)
    except Exception:
        return None
    return file.getvalue()


def _unpickle_tool(pickled: bytes) -> Callable:
    """Loads a tool from `pickle_if_stateless`, with the globals that its `eval` may need."""
    unpickler = pickle.Unpickler(io.BytesIO(pickled))
    tool = unpickler.load()
    for function, eval_globals in unpickler.load():
        function.__globals__.update(eval_globals)
    return tool


class _BoundedFile(io.BytesIO):
    """Stops the pickling of a tool that is too large to send with every call."""

    def write(self, data: Any) -> int:
        if self.tell() + len(data) > _MAX_PICKLE_BYTES:
            raise _HasState
        return super().write(data)


class _StatelessPickler(cloudpickle.Pickler):
    """A pickler that raises `_HasState` when it meets something mutable.

    Pickle doesn't call `reducer_override` for numbers, text, lists, tuples, sets or dictionaries,
    so `check_values` looks at those.
    """

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.texts: list[str] = []  # The strings that the tool reaches, and may pass to `eval`.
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
        """Raises `_HasState` if a function's code, closure, globals or defaults may hold state."""
        code = function.__code__
        facts = _inspect_code(code)
        if facts.has_state or contract.runs_in_process(function):
            raise _HasState
        cells = zip(code.co_freevars, function.__closure__ or (), strict=True)
        shared = {name: cell.cell_contents for name, cell in cells}
        for name in facts.global_names:
            if name in function.__globals__:
                shared[name] = function.__globals__[name]
            # IPython adds builtins, such as `display`. An undefined name is as harmless as `print`.
            elif not _never_changes(getattr(builtins, name, print)):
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
    """Returns the globals that a function's `eval` or `exec` may use, given these strings."""
    constants = [value for value in function.__code__.co_consts if value != function.__doc__]
    source = re.sub(r"\\[nt]", " ", repr([*texts, *constants]))  # `repr` escapes white space.
    words = set(re.findall(r"\w+", source))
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
    """Returns whether a function or a class is one that a worker can import from a library."""
    modules = [value.__module__]
    if isinstance(value, FunctionType):  # `functools.wraps` changes `__module__`.
        modules.append(value.__globals__.get("__name__"))
    return all(
        _is_library(name) or str(name).partition(".")[0] in _PICKLING_MODULES for name in modules
    )


def _never_changes(value: Any) -> bool:
    """Returns whether a value is immutable, or is library code that a worker has too."""
    if isinstance(value, ModuleType):
        return _is_library(value.__name__)
    if isinstance(value, BuiltinFunctionType) and not isinstance(value.__self__, ModuleType | None):
        return isinstance(value.__self__, (str, *_IMMUTABLE_TYPES))  # A method of that object.
    if isinstance(value, type | FunctionType | BuiltinFunctionType):
        return _is_library_code(value) and value.__name__ not in _PROCESS_STATE_NAMES
    is_regex = type(value).__name__ == "Pattern" and _is_library(type(value).__module__)
    return is_regex or isinstance(value, (logging.Logger, *_IMMUTABLE_TYPES))


class _CodeFacts(NamedTuple):
    has_state: bool  # It assigns to something that outlives the call, or uses the process's state.
    global_names: set[str]


@functools.lru_cache(maxsize=1024)
def _inspect_code(code: CodeType) -> _CodeFacts:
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
    """Returns whether a bytecode instruction writes outside the call, or uses process state."""
    if operation in ("STORE_GLOBAL", "DELETE_GLOBAL", "STORE_ATTR", "DELETE_ATTR"):
        return True
    if operation in ("STORE_DEREF", "DELETE_DEREF"):
        return name in code.co_freevars
    if operation == "IMPORT_NAME":
        return not _is_library(name)
    is_lookup = operation in ("LOAD_GLOBAL", "LOAD_ATTR", "LOAD_METHOD", "IMPORT_FROM")
    return is_lookup and name in _PROCESS_STATE_NAMES
