"""Folders that may be in a bucket, and local copies of them."""

import os
import tempfile
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from etils import epath

from rljax.errors import RljaxError
from rljax.storage.retries import StorageError, retrying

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
