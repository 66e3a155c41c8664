"""Text files that are whole or absent, and JSON Lines."""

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

# Text files that are whole or absent, and JSON Lines.


def replace_file(path: Path, text: str) -> None:
    """A reader finds the old text or the new, whenever the process dies."""
    draft = path.with_name(f".rljax-{path.name}")
    with draft.open("w", encoding="utf-8") as file:
        file.write(text)
        file.flush()
        os.fsync(file.fileno())
    draft.replace(path)


def check_is_new(path: Path) -> None:
    if os.path.lexists(path):
        raise RljaxError(f"{path} exists, and is never overwritten. Name a new file.")
    if not path.parent.is_dir() or not os.access(path.parent, os.W_OK):
        raise RljaxError(f"Can't write in {path.parent}. Name a file in a folder that exists.")


def write_lines(path: Path, records: Sequence[dict[str, Any]]) -> None:
    replace_file(path, as_lines(records))


def read_lines(path: Any) -> list[dict[str, Any]]:
    """A last line with no end is still being written, or was cut off by a kill."""
    text = path.read_text(encoding="utf-8", errors="replace") if path.exists() else ""
    try:
        return [json.loads(line) for line in text.split("\n")[:-1] if line.strip()]
    except json.JSONDecodeError as error:
        raise RljaxError(f"{path} has a damaged line, {error.doc[:60]!r}. Remove it.") from error


def strict_json(value: Any) -> Any:
    """JSON has no NaN, so it becomes null."""
    if isinstance(value, dict):
        return {key: strict_json(item) for key, item in value.items()}
    return None if isinstance(value, float) and not math.isfinite(value) else value


def as_lines(records: Sequence[dict[str, Any]]) -> str:
    return "".join(json.dumps(strict_json(record), default=str) + "\n" for record in records)


# Repeats a read or write that failed for a reason that might pass, such as a bucket's 503.

Result = TypeVar("Result")

WAITS_IN_SECONDS = (0.5, 2.0, 5.0)
_LONGEST_CAUSE = 1000  # TensorStore gives the reason last, after several paths.


class StorageError(RljaxError):
    """A read or write kept failing. That proves nothing about the files."""


def retrying(action: Callable[[], Result], what: str, *, once: bool = False) -> Result:
    """Returns the result of `action`, which is repeated while it fails.

    Args:
        what: the action in words, such as "read FILE", for the error that follows the last attempt.
        once: make a single attempt.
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
    """A bucket that limits the rate of requests also says RESOURCE_EXHAUSTED."""
    text = str(error)
    is_about_memory = isinstance(error, jax.errors.JaxRuntimeError) or "memory" in text.lower()
    return "RESOURCE_EXHAUSTED" in text and is_about_memory


# Folders that may be in a bucket, and local copies of them.


_INSTALL = {"gs": "gcsfs google-cloud-storage"}


def is_remote(name: str | os.PathLike[str]) -> bool:
    return "://" in os.fspath(name)


def locate(name: str | os.PathLike[str]) -> Any:
    """A local Path, or one with the same methods for a bucket."""
    if not is_remote(name):
        return Path(os.path.expanduser(name))
    scheme = os.fspath(name).partition("://")[0]
    if scheme not in _INSTALL:
        raise RljaxError(f"Checkpoints can't be kept in {name}. Use a folder, or gs://BUCKET/PATH.")

    def reach() -> Any:
        try:
            path = epath.Path(name)
            path.exists()
        except ImportError as error:
            raise RljaxError(
                f"Can't reach {name} ({error}). Run: pip install {_INSTALL[scheme]}"
            ) from error
        return path

    try:
        return retrying(reach, f"reach {name}")
    except StorageError as error:
        raise StorageError(f"{error} Check your credentials too.") from error


class Mirror:
    """A temporary local copy of a folder. A bucket has no appends, renames or locks."""

    def __init__(self, home: Any) -> None:
        self._home, self._scratch = home, tempfile.TemporaryDirectory(prefix="rljax-")
        self._sent: dict[Path, tuple[int, int]] = {}
        self.path = Path(self._scratch.name)

    def pull(self, skip: Collection[str]) -> None:
        retrying(lambda: self._pull(skip), f"read {self._home}")

    def push(self) -> None:
        """Sends the files that have changed, those at the top first."""
        retrying(self._push, f"write in {self._home}")

    def _pull(self, skip: Collection[str]) -> None:
        for name in _files(self._home, skip):
            (self.path / name).parent.mkdir(parents=True, exist_ok=True)
            (self.path / name).write_bytes((self._home / name).read_bytes())
            self._sent[name] = self._stamp(name)

    def _push(self) -> None:
        for name in sorted(_files(self.path, ()), key=lambda name: len(name.parts)):
            if self._sent.get(name) != (stamp := self._stamp(name)):
                (self._home / name).parent.mkdir(parents=True, exist_ok=True)
                (self._home / name).write_bytes((self.path / name).read_bytes())
                self._sent[name] = stamp

    def _stamp(self, name: Path) -> tuple[int, int]:
        status = (self.path / name).stat()
        return status.st_mtime_ns, status.st_size


def entries(folder: Any) -> list[Any]:
    """A console marks a bucket's folder with an object, which is listed as the folder itself."""
    try:
        listed = list(folder.iterdir())
    except NotADirectoryError:
        return []
    except Exception:  # Each kind of storage has another error for a folder that isn't there.
        if folder.exists():
            raise
        return []
    return [x for x in listed if x != folder and not x.name.endswith("_$folder$")]


def _files(folder: Any, skip: Collection[str]) -> Iterator[Path]:
    for entry in entries(folder):
        if entry.name not in skip and not entry.name.startswith("."):
            inside = _files(entry, ()) if entry.is_dir() else [Path()]
            yield from (entry.name / name for name in inside)
