"""File helpers: atomic writes, JSON Lines, retries, and folders that may be in a cloud bucket."""

import json
import math
import os
import tempfile
import textwrap
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

import jax
from etils import epath

from rljax.errors import RljaxError, advice_for

Result = TypeVar("Result")

WAITS_IN_SECONDS = (0.5, 2.0, 5.0)  # Before each retry.
_LONGEST_CAUSE = 1000  # Characters. TensorStore gives the reason last, after several paths.
_PACKAGES_BY_SCHEME = {"gs": "gcsfs google-cloud-storage"}


class StorageError(RljaxError):
    """A read or write kept failing. That doesn't show that the files are damaged."""


def replace_file(path: Path, text: str) -> None:
    """Writes a file atomically: whenever the process dies, it has the old text or the new."""
    draft = path.with_name(f".rljax-{path.name}")
    with draft.open("w", encoding="utf-8") as file:
        file.write(text)
        file.flush()
        os.fsync(file.fileno())
    draft.replace(path)


def check_is_new(path: Path) -> None:
    """Raises an error if `path` exists, or if no file can be made there."""
    if os.path.lexists(path):
        raise RljaxError(f"{path} exists, and is never overwritten. Name a new file.")
    if not path.parent.is_dir() or not os.access(path.parent, os.W_OK):
        raise RljaxError(f"Can't write in {path.parent}. Name a file in a folder that exists.")


def write_lines(path: Path, records: Sequence[dict[str, Any]]) -> None:
    """Writes a JSON Lines file atomically."""
    replace_file(path, as_json_lines(records))


def read_lines(path: Any) -> list[dict[str, Any]]:
    """Returns the records of a JSON Lines file, or none if there is no such file.

    A last line with no line break is skipped: it is still being written, or was cut off by a kill.
    """
    text = path.read_text(encoding="utf-8", errors="replace") if path.exists() else ""
    try:
        return [json.loads(line) for line in text.split("\n")[:-1] if line.strip()]
    except json.JSONDecodeError as error:
        raise RljaxError(f"{path} has a damaged line, {error.doc[:60]!r}. Remove it.") from error


def as_json_lines(records: Sequence[dict[str, Any]]) -> str:
    """Returns the records as the text of a JSON Lines file."""
    return "".join(json.dumps(strict_json(record), default=str) + "\n" for record in records)


def strict_json(value: Any) -> Any:
    """Replaces NaN and infinities with None, also in nested dicts. JSON has no such numbers."""
    if isinstance(value, dict):
        return {key: strict_json(item) for key, item in value.items()}
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return value


def retrying(action: Callable[[], Result], what: str, *, once: bool = False) -> Result:
    """Returns the result of a read or write, repeating it after an error such as a bucket's 503.

    Args:
        what: the action in words, such as "read FILE", for the error that follows the last attempt.
        once: make a single attempt.

    Raises:
        StorageError: the last attempt failed.
    """
    waits = [] if once else list(WAITS_IN_SECONDS)
    while True:
        try:
            return action()
        except Exception as error:
            if isinstance(error, RljaxError) or _is_out_of_memory(error):
                raise
            if not waits:
                text = f"{type(error).__name__}: {error}".partition(" [source locations")[0]
                cause = textwrap.shorten(text, _LONGEST_CAUSE)
                advice = advice_for(error, "If the cause may pass, run the same command again.")
                raise StorageError(f"Can't {what} ({cause}).\n{advice}") from error
        time.sleep(waits.pop(0))


def _is_out_of_memory(error: Exception) -> bool:
    """Tells a lack of memory from a bucket's rate limit, which also says RESOURCE_EXHAUSTED."""
    text = str(error)
    is_about_memory = isinstance(error, jax.errors.JaxRuntimeError) or "memory" in text.lower()
    return "RESOURCE_EXHAUSTED" in text and is_about_memory


def is_remote(name: str | os.PathLike[str]) -> bool:
    """Whether `name` is an address such as gs://BUCKET/PATH, and not a local path."""
    return "://" in os.fspath(name)


def locate(name: str | os.PathLike[str]) -> Any:
    """Returns a `Path` for a local name, or an `epath.Path` for a bucket that can be reached."""
    if not is_remote(name):
        return Path(os.path.expanduser(name))
    scheme = os.fspath(name).partition("://")[0]
    if scheme not in _PACKAGES_BY_SCHEME:
        raise RljaxError(f"Checkpoints can't be kept in {name}. Use a folder, or gs://BUCKET/PATH.")

    def connect() -> Any:
        try:
            path = epath.Path(name)
            path.exists()
        except ImportError as error:
            raise RljaxError(
                f"Can't reach {name} ({error}). Run: pip install {_PACKAGES_BY_SCHEME[scheme]}"
            ) from error
        return path

    try:
        return retrying(connect, f"reach {name}")
    except StorageError as error:
        raise StorageError(f"{error} Check your credentials too.") from error


class Mirror:
    """A temporary local copy of a folder, at `path`. A bucket has no appends, renames or locks."""

    def __init__(self, original: Any) -> None:
        self._original = original
        self._temporary = tempfile.TemporaryDirectory(prefix="rljax-")
        self._synced: dict[Path, tuple[int, int]] = {}  # Each file's stamp when it was last copied.
        self.path = Path(self._temporary.name)

    def pull(self, skip: Collection[str]) -> None:
        """Copies the original's files here, apart from the top-level names in `skip`."""
        retrying(lambda: self._pull(skip), f"read {self._original}")

    def push(self) -> None:
        """Copies the files that have changed back to the original, the top-level ones first."""
        retrying(self._push, f"write in {self._original}")

    def _pull(self, skip: Collection[str]) -> None:
        for name in _walk(self._original, skip):
            _copy_file(self._original / name, self.path / name)
            self._synced[name] = self._stamp(name)

    def _push(self) -> None:
        for name in sorted(_walk(self.path), key=lambda name: len(name.parts)):
            stamp = self._stamp(name)
            if stamp != self._synced.get(name):
                _copy_file(self.path / name, self._original / name)
                self._synced[name] = stamp

    def _stamp(self, name: Path) -> tuple[int, int]:
        """Returns the modification time and the size of a local file."""
        status = (self.path / name).stat()
        return status.st_mtime_ns, status.st_size


def list_folder(folder: Any) -> list[Any]:
    """Returns the paths in a folder on a disk or in a bucket, or none if it doesn't exist."""
    try:
        paths = list(folder.iterdir())
    except NotADirectoryError:
        return []
    except Exception:  # Each kind of storage has another error for a folder that isn't there.
        if folder.exists():
            raise
        return []
    # A cloud console marks a bucket's folder with an object, which is listed as the folder itself.
    return [path for path in paths if path != folder and not path.name.endswith("_$folder$")]


def _walk(folder: Any, skip: Collection[str] = ()) -> Iterator[Path]:
    """Yields the relative path of each file under `folder`, apart from hidden ones."""
    for path in list_folder(folder):
        if path.name in skip or path.name.startswith("."):
            continue
        if path.is_dir():
            yield from (path.name / name for name in _walk(path))
        else:
            yield Path(path.name)


def _copy_file(source: Any, destination: Any) -> None:
    destination.parent.mkdir(parents=True, exist_ok=True)
    destination.write_bytes(source.read_bytes())
