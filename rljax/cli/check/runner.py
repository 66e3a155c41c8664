"""Runs each check in a process of its own, and reports on them all.

This process never starts JAX, which would keep the others from the device.
"""

import contextlib
import importlib.metadata
import json
import math
import os
import platform
import shlex
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path
from typing import Any, NamedTuple

from rljax.checkpoints.files import replace_file
from rljax.cli.check.results import anonymous
from rljax.devices import process
from rljax.errors import RljaxError, printable, unknown_name_error

# Starts a check's process, and tells how it ended.

HUNG_SECONDS = 900
_EXITING_SECONDS = 5
_LINES_BEFORE_STACK = 6
_STACK_LINES = 8


def run_in_subprocess(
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
                [
                    sys.executable,
                    "-P",
                    "-m",
                    "rljax.cli.check.worker",
                    function,
                    argument,
                    result_file,
                ],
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


# The table that `rljax check` prints, and the file that it writes.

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


# Runs each check in a process of its own, and reports on them all.
#
# This process never starts JAX, which would keep the others from the device.

_ACCELERATOR_SECONDS = 300
_CPU_DEVICES = 4  # For the check of all devices together.
_MOST_AT_ONCE = 8
_BYTES_PER_CHECK = 2 * 2**30  # Of the host's memory, and of the device's.
_NO_DEVICE = "Unable to initialize backend"  # As JAX words it.

Host = dict[str, Any]  # What `worker.describe_devices` finds.


class Check(NamedTuple):
    name: str
    function: str  # In this package, as module:name.
    argument: str = ""


DEVICES = Check("devices", "worker:describe_devices")
ALL_DEVICES = Check("all devices", "runs:check_all_devices")
RESUME = Check("kill and resume", "runs:check_resume")
# The slowest come first, since several run at once.
CORRECTNESS = [
    RESUME,
    ALL_DEVICES,
    Check("flash attention", "kernels:check_kernel", "packed"),
    Check("paged attention", "kernels:check_kernel", "paged"),
    Check("experts", "kernels:check_kernel", "grouped"),
    Check("delta rule", "kernels:check_kernel", "recurrent"),
    *(
        Check(name, "runs:check_run", name)
        for name in ("dense model", "LoRA", "mixture of experts", "recurrent model")
    ),
    *(Check(f"{name} schedule", "runs:check_schedule", name) for name in ("segment", "sorted")),
]
# The most telling come first, since the time may run out.
SPEED = [
    Check("decode speed", "speed:measure_decode"),
    Check("training speed", "speed:measure_training"),
    Check("peak memory", "speed:measure_memory"),
    Check("schedule speed", "speed:measure_schedules"),
    Check("tile sizes", "tile_timing:measure_tiles"),
]


def run(output: Path | None = None, only: Sequence[str] = (), seconds: float | None = None) -> bool:
    """Prints a table of the checks, and returns whether they all passed.

    Args:
        output: a file for the results, as JSON.
        only: the names of the checks to run. By default, all.
        seconds: from the start, after which no more speed is measured. By default five minutes,
            or no limit on a CPU. The checks of correctness always run to their end.
    """
    started = time.monotonic()
    known = [check.name for check in (DEVICES, *CORRECTNESS, *SPEED)]
    if unknown := [name for name in only if name not in known]:
        raise unknown_name_error("check", unknown[0], known)
    if seconds is not None and not seconds > 0:
        raise RljaxError(f"--seconds must be above 0, not {seconds:g}.")
    names = [name for name in known if name in (only or known) or name == DEVICES.name]
    report = Report(names, output and output.expanduser())

    result = run_in_subprocess(DEVICES.function, "", {})
    host = result.pop("figures", {})
    report.devices = host.get("devices", [])
    report.add(DEVICES.name, result)
    if host:
        for check, result in _run_together(_applicable(CORRECTNESS, names, host, report), host):
            report.add(check.name, result)
        if seconds is None:
            seconds = math.inf if host["platform"] == "cpu" else _ACCELERATOR_SECONDS
        _measure(_applicable(SPEED, names, host, report), host, started + seconds, report)

    failed = ", ".join(report.failed)
    print(f"\nFailed: {failed}." if failed else "\nEvery check that ran has passed.")
    if output:
        print(printable(f"Wrote {output}, which holds no path or user name."))
    return not failed


def _applicable(
    checks: Sequence[Check], names: Sequence[str], host: Host, report: Report
) -> list[Check]:
    """Returns the named checks that apply to this host, and reports the others as skipped."""
    applicable = []
    for check in (check for check in checks if check.name in names):
        if check == ALL_DEVICES and len(host["devices"]) == 1 and host["platform"] != "cpu":
            report.skip(check.name, "There is only one device.")
        elif check.function.startswith("kernels:") and check.argument not in host["kernels"]:
            report.skip(
                check.name, "This device has no such kernel, and uses the portable version."
            )
        elif check.function.startswith("tile_timing:") and not host["kernels"]:
            report.skip(check.name, "This device has no kernels, and uses the portable versions.")
        else:
            applicable.append(check)
    return applicable


def _run_together(checks: Sequence[Check], host: Host) -> Iterator[tuple[Check, dict[str, Any]]]:
    """Yields each check with its result. Their time goes into compiling, so they share a device."""
    host_bytes = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    fitting = min(host_bytes, host["memory_bytes"]) // _BYTES_PER_CHECK
    at_once = max(min(process.usable_cores(), fitting, _MOST_AT_ONCE), 1)
    if host["platform"] == "tpu":  # A TPU serves one process at a time.
        at_once = 1

    def run_shared(check: Check) -> dict[str, Any]:
        variables = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
        if check == ALL_DEVICES and host["platform"] == "cpu":
            variables["JAX_NUM_CPU_DEVICES"] = str(_CPU_DEVICES)
        with tempfile.TemporaryDirectory() as cache:
            if check == RESUME and host["platform"] == "gpu":
                # It must resume with the programs that it began with. Another check may store the
                # same ones meanwhile, tuned differently.
                variables["JAX_COMPILATION_CACHE_DIR"] = cache
                variables["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
            return _run_on(host, check, variables, HUNG_SECONDS)

    pool = ThreadPoolExecutor(at_once)
    without_device = []
    try:
        running = {pool.submit(run_shared, check): check for check in checks}
        for future in as_completed(running):
            if at_once > 1 and _NO_DEVICE in future.result()["detail"]:
                without_device.append(running[future])  # A cluster may allow one process per GPU.
            else:
                yield running[future], future.result()
    finally:
        pool.shutdown(cancel_futures=True)
    yield from ((check, run_shared(check)) for check in without_device)


def _measure(checks: Sequence[Check], host: Host, deadline: float, report: Report) -> None:
    """Runs the checks one at a time until the deadline, and says how to get the rest."""
    unmeasured = []
    for check in checks:
        seconds_left = deadline - time.monotonic()
        reason = "The time was up before it began."
        if seconds_left > 0:
            result = _run_on(host, check, {}, min(seconds_left, HUNG_SECONDS))
            if not (result.get("timed_out") and seconds_left < HUNG_SECONDS):
                report.add(check.name, result)
                continue
            reason = f"The time was up. {result['detail']}"
        report.skip(check.name, reason)
        unmeasured.append(f"--only={shlex.quote(check.name)}")
    if unmeasured:
        print(f"\nFor the missing figures, run: rljax check --seconds=3600 {' '.join(unmeasured)}")


def _run_on(host: Host, check: Check, variables: dict[str, str], timeout: float) -> dict[str, Any]:
    """JAX falls back to the CPU if it can't have the device, and such a result mustn't pass."""
    result = run_in_subprocess(check.function, check.argument, variables, timeout)
    if result["ok"] and result["platform"] != host["platform"]:
        detail = f"{_NO_DEVICE} {host['platform']!r}, so it ran on the {result['platform']}."
        return {"ok": False, "detail": detail, "seconds": result["seconds"]}
    return result
