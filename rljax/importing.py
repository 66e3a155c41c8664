"""Imports an extra, or a user's function named as `file.py:function` or `module:function`."""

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

from rljax.errors import RljaxError, unknown_name


def import_function(entry: str) -> Callable:
    source, name = _split(entry)
    if isinstance(source, Path):
        return _FileFunction(source, name)
    return _function_in(_import_module(source), name, source)


def import_object(entry: str) -> Any:
    """A function, a class or anything else, to be used in this process."""
    source, name = _split(entry)
    module = _import_file(source) if isinstance(source, Path) else _import_module(source)
    return (
        getattr(module, name) if hasattr(module, name) else _function_in(module, name, str(source))
    )


def function_name(function: Any) -> str:
    function = getattr(function, "func", function)
    return getattr(function, "__name__", type(function).__name__)


def instructions_in(code: CodeType) -> Iterator[dis.Instruction]:
    """Yields the instructions of the code, and of the functions and comprehensions inside it."""
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from instructions_in(constant)


def import_extra(extra: str, needed_by: str) -> Any:
    try:
        return importlib.import_module(extra.replace("-", "_"))
    except ImportError as error:
        raise RljaxError(
            f"{needed_by} needs an extra ({error}). "
            f'In the rljax folder, run: pip install ".[{extra}]"'
        ) from error


class _FileFunction:
    """A function that is pickled as its address, so that a worker runs the file for itself.

    The file's globals, such as a client or a lock, then need not be picklable.
    """

    def __init__(self, path: Path, name: str) -> None:
        self._address = (path, name)
        self.__wrapped__ = _function_in(_import_file(path), name, str(path))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.__wrapped__(*args, **kwargs)

    def __reduce__(self) -> tuple:
        return _FileFunction, self._address


def _split(entry: str) -> tuple[Path | str, str]:
    source, _, name = (part.strip() for part in entry.rpartition(":"))
    if not source or not name:
        raise RljaxError(f"Write {entry!r} as file.py:function or module:function.")
    is_file = source.endswith(".py") or "/" in source
    return Path(source).expanduser().resolve() if is_file else source, name


def _import_module(name: str) -> ModuleType:
    _allow_imports_from(Path.cwd())
    with _import_errors_explained(name):
        return importlib.import_module(name)


def _import_file(path: Path) -> ModuleType:
    if not path.is_file() or path.suffix != ".py":
        raise RljaxError(f"There is no Python file {path}. Check the path.")
    # A name of its own, because the file may be called math.py, or be edited between runs.
    source = path.read_bytes()
    name = f"{path.stem}_{hashlib.sha256(bytes(path) + source).hexdigest()[:8]}"
    if name not in sys.modules:
        _allow_imports_from(path.parent)
        module = sys.modules[name] = ModuleType(name)
        module.__file__ = str(path)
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
    try:
        yield
    except (Exception, SystemExit) as error:
        frames = traceback.extract_tb(error.__traceback__)
        places = [f" ({f.filename}, line {f.lineno})" for f in frames if f.name == "<module>"]
        cause = f"{type(error).__name__}: {error}{places[0] if places else ''}"
        raise RljaxError(f"Importing {source} raised {cause}") from error


def _function_in(module: ModuleType, name: str, source: str) -> Callable:
    function = getattr(module, name, None)
    if callable(function):
        return function
    known = [key for key, value in vars(module).items() if callable(value) and key[0] != "_"]
    hint = unknown_name("function", name, known) if known else f"No function {name!r}."
    raise RljaxError(f"In {source}: {hint}")
