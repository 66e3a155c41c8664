"""Starts a check's process, and tells how it ended."""

import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

HUNG_SECONDS = 900
_EXITING_SECONDS = 5
_LINES_BEFORE_STACK = 6
_STACK_LINES = 8


def run(
    function: str, argument: str, variables: dict[str, str], timeout: float = HUNG_SECONDS
) -> dict[str, Any]:
    """Returns `ok`, `detail` and `seconds` however the process ends, with what else it reports."""
    started = time.monotonic()
    # With this process's path, it imports the same rljax wherever that came from.
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)} | variables
    result: dict[str, Any]
    with tempfile.TemporaryDirectory(prefix="rljax-check-") as scratch:
        log_file = Path(scratch, "log.txt")
        result_file = Path(scratch, "result.json")
        with log_file.open("w") as log:
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", "rljax.check.worker", function, argument, result_file],
                env=environment | {"TMPDIR": scratch},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
        try:
            status = process.wait(timeout)
        except subprocess.TimeoutExpired:
            status = None
        finally:
            _stop(process)
        if result_file.exists():
            result = json.loads(result_file.read_text())
        elif status is None:
            detail = f"It was stopped after {timeout:.0f} s.\n{_last_words(log_file)}"
            result = {"ok": False, "detail": detail, "timed_out": True}
        else:
            cause = signal.strsignal(-status) if status < 0 else f"exit status {status}"
            result = {
                "ok": False,
                "detail": f"Its process died ({cause}).\n{_last_words(log_file)}",
            }
        result["detail"] = result["detail"].replace(scratch, "/scratch").strip()
    return result | {"seconds": time.monotonic() - started}


def _stop(process: subprocess.Popen) -> None:
    """SIGTERM comes first, since the worker then prints where it is."""
    process.terminate()
    try:
        process.wait(_EXITING_SECONDS)
    except subprocess.TimeoutExpired:
        process.kill()
        process.wait()


def _last_words(log_file: Path) -> str:
    """Returns what a library printed before it crashed, and the innermost Python frames."""
    lines = [line[:200] for line in log_file.read_text(errors="replace").splitlines() if line]
    headers = [index for index, line in enumerate(lines) if "(most recent call first)" in line]
    if not headers:
        return "\n".join(lines[-_LINES_BEFORE_STACK - _STACK_LINES :])
    # Each thread has a stack. The last is the main thread's, unless another one crashed.
    header = next((i for i in headers if lines[i].startswith("Current thread")), headers[-1])
    frames = [line for line in lines[header + 1 :][:_STACK_LINES] if line.startswith("  File")]
    return "\n".join([*lines[: headers[0]][-_LINES_BEFORE_STACK:], *frames])
