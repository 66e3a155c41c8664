"""Imports users' code, named as `file.py:name` or `module:name`, and optional dependencies."""

import contextlib
import dis
import hashlib
import importlib
import sys
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from rljax.errors import RljaxError, unknown_name_error


def import_function(entry: str) -> Callable:
    """Imports the function that an entry names, in a form that can be sent to a worker process."""
    source, name = _split_entry(entry)
    if isinstance(source, Path):
        return _FileFunction(source, name)
    return _function_in(_import_module(source), name, source)


def import_object(entry: str) -> Any:
    """Imports the function, class or other object that an entry names, for use in this process."""
    source, name = _split_entry(entry)
    module = _import_file(source) if isinstance(source, Path) else _import_module(source)
    if not hasattr(module, name):
        raise _no_such_function(module, name, str(source))
    return getattr(module, name)


def import_extra(extra: str, needed_by: str) -> Any:
    """Imports the package of an optional extra, or raises an error with its install command."""
    try:
        return importlib.import_module(extra.replace("-", "_"))
    except ImportError as error:
        raise RljaxError(
            f"{needed_by} needs an extra ({error}). "
            f'In the rljax folder, run: pip install ".[{extra}]"'
        ) from error


def function_name(function: Any) -> str:
    """Returns the name of a function, of a partial's function, or of a callable object's class."""
    function = getattr(function, "func", function)
    return getattr(function, "__name__", type(function).__name__)


def instructions_in(code: CodeType) -> Iterator[dis.Instruction]:
    """Yields the instructions of the code, and of the functions and comprehensions inside it."""
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from instructions_in(constant)


class _FileFunction:
    """A function that is pickled as its path and name, so that a worker imports the file itself.

    The file's globals, such as a client or a lock, then need not be picklable.
    """

    def __init__(self, path: Path, name: str) -> None:
        self._path = path
        self._name = name
        self.__wrapped__ = _function_in(_import_file(path), name, str(path))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.__wrapped__(*args, **kwargs)

    def __reduce__(self) -> tuple:
        return _FileFunction, (self._path, self._name)


def _split_entry(entry: str) -> tuple[Path | str, str]:
    """Splits an entry into a file's path or a module's name, and the name after the colon."""
    source, _, name = (part.strip() for part in entry.rpartition(":"))
    if not source or not name:
        raise RljaxError(f"Write {entry!r} as file.py:function or module:function.")
    if source.endswith(".py") or "/" in source:
        return Path(source).expanduser().resolve(), name
    return source, name


def _import_module(name: str) -> ModuleType:
    _allow_imports_from(Path.cwd())
    with _import_errors_explained(name):
        return importlib.import_module(name)


def _import_file(path: Path) -> ModuleType:
    if not path.is_file() or path.suffix != ".py":
        raise RljaxError(f"There is no Python file {path}. Check the path.")
    source = path.read_bytes()
    # The hash keeps a file called math.py apart from the library, and from its earlier versions.
    name = f"{path.stem}_{hashlib.sha256(bytes(path) + source).hexdigest()[:8]}"
    if name not in sys.modules:
        _allow_imports_from(path.parent)
        module = ModuleType(name)
        module.__file__ = str(path)
        sys.modules[name] = module
        try:
            with _import_errors_explained(str(path)):
                exec(compile(source, path, "exec"), vars(module))
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


def _allow_imports_from(folder: Path) -> None:
    # Last on the path, so that a user's file never hides a library from the trainer.
    if str(folder) not in sys.path:
        sys.path.append(str(folder))
    importlib.invalidate_caches()


@contextlib.contextmanager
def _import_errors_explained(source: str) -> Iterator[None]:
    """Turns whatever an import raises into an RljaxError that names the top-level line."""
    try:
        yield
    except (Exception, SystemExit) as error:
        frames = traceback.extract_tb(error.__traceback__)
        frame = next((frame for frame in frames if frame.name == "<module>"), None)
        place = f" ({frame.filename}, line {frame.lineno})" if frame else ""
        cause = f"{type(error).__name__}: {error}{place}"
        raise RljaxError(f"Importing {source} raised {cause}") from error


def _function_in(module: ModuleType, name: str, source: str) -> Callable:
    function = getattr(module, name, None)
    if not callable(function):
        raise _no_such_function(module, name, source)
    return function


def _no_such_function(module: ModuleType, name: str, source: str) -> RljaxError:
    known = [key for key, value in vars(module).items() if callable(value) and key[0] != "_"]
    hint = unknown_name_error("function", name, known) if known else f"No function {name!r}."
    return RljaxError(f"In {source}: {hint}")
