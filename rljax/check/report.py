"""The table that `rljax check` prints, and the file that it writes."""

import contextlib
import importlib.metadata
import json
import os
import platform
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rljax.check.results import anonymous
from rljax.errors import RljaxError, printable
from rljax.storage.files import replace_file

_PACKAGES = (
    *("rljax", "jax", "jaxlib", "jax-cuda12-plugin", "jax-cuda13-plugin", "libtpu"),
    *("flax", "orbax-checkpoint", "transformers"),
)


class Report:
    """It rewrites its file after every check, so that a job which is killed loses no result."""

    def __init__(self, names: Sequence[str], output: Path | None) -> None:
        """`names` lists the checks that are to run, in order."""
        self._names = names
        self._output = output
        self._results: dict[str, dict[str, Any]] = {}
        self._skipped: dict[str, str] = {}  # The reason for each.
        self._figures = dict.fromkeys(("decode_bandwidth_share", "training_arithmetic_share"))
        self.devices: list[str] = []
        if output:
            _check_may_replace(output)
        self._write()  # A path that can't be written should fail before the wait.
        _print_row("check", "result", "seconds", "detail")

    @property
    def failed(self) -> list[str]:
        return [check["name"] for check in self._checks() if not check["ok"]]

    def add(self, name: str, result: dict[str, Any]) -> None:
        detail = anonymous(result["detail"])
        seconds = round(result["seconds"], 1)
        self._results[name] = {
            "name": name,
            "ok": result["ok"],
            "seconds": seconds,
            "detail": detail,
        }
        self._figures |= result.get("figures", {})
        self._write()
        _print_row(name, "ok" if result["ok"] else "FAILED", str(seconds), detail)

    def skip(self, name: str, reason: str) -> None:
        self._skipped[name] = anonymous(reason)
        self._write()
        _print_row(name, "skipped", "", self._skipped[name])

    def _checks(self) -> list[dict[str, Any]]:
        return [self._results[name] for name in self._names if name in self._results]

    def _write(self) -> None:
        if not self._output:
            return
        unfinished = [name for name in self._names if name not in self._results | self._skipped]
        content = {
            "ok": not unfinished and not self.failed,
            "versions": _versions(),
            "devices": self.devices,
            "checks": self._checks(),
            "skipped": self._skipped,
            "unfinished": unfinished,
            "figures": self._figures,
        }
        try:
            self._output.parent.mkdir(parents=True, exist_ok=True)
            replace_file(self._output, json.dumps(content, indent=2) + "\n")
        except OSError as error:
            raise RljaxError(
                f"Can't write {self._output} ({error}). Name another for --output."
            ) from error


def _versions() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for package in _PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[package] = importlib.metadata.version(package)
    return versions


def _check_may_replace(output: Path) -> None:
    if not os.path.lexists(output):
        return
    with contextlib.suppress(OSError, ValueError, TypeError):
        if output.is_file() and {"ok", "checks", "figures"} <= set(json.loads(output.read_bytes())):
            return
    raise RljaxError(f"{output} exists, and isn't from `rljax check`. Name a new file.")


def _print_row(name: str, result: str, seconds: str, detail: str) -> None:
    start = f"{name:20}{result:8}{seconds:>8}  "
    print(printable(start + detail.replace("\n", "\n" + " " * len(start))).rstrip(), flush=True)
