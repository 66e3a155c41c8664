"""Lists the checks, runs each in a separate worker process, and reports their results.

The main process never starts JAX, since it would then hold the device that the checks need. A
worker runs this module, as `python -m rljax.cli.check.runner MODULE:FUNCTION ARGUMENT FILE`, and
writes its result into the file as JSON.
"""

import contextlib
import dataclasses
import faulthandler
import importlib
import importlib.metadata
import io
import json
import logging
import math
import os
import platform
import shlex
import signal
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path
from typing import Any, NamedTuple

import jax

from rljax.checkpoints.files import replace_file
from rljax.cli.check import CheckFailed, Finding, anonymize
from rljax.devices import hardware, process
from rljax.errors import RljaxError, printable, unknown_name_error

_HUNG_SECONDS = 900  # A check that takes longer has failed.
_EXIT_SECONDS = 5  # Between SIGTERM and SIGKILL.
_DEFAULT_ACCELERATOR_SECONDS = 300  # For --seconds.
_VIRTUAL_CPU_DEVICES = 4  # For the check of all devices together.
_MAX_CONCURRENT_CHECKS = 8
_BYTES_PER_CHECK = 2 * 2**30  # Of the host's memory, and of the device's.
_NO_DEVICE_MESSAGE = "Unable to initialize backend"  # As JAX words it.
# How much of a dead process's output is reported.
_LINES_BEFORE_STACK = 6
_STACK_LINES = 8
_REPORTED_PACKAGES = (
    *("rljax", "jax", "jaxlib", "jax-cuda12-plugin", "jax-cuda13-plugin", "libtpu"),
    *("flax", "orbax-checkpoint", "transformers"),
)

Host = dict[str, Any]  # The figures of `describe_devices`.
# Every result has `ok`, `detail` and `seconds`. One that passed has `platform` and `figures` too,
# and one whose process was stopped has `timed_out`.
Result = dict[str, Any]

_SHOWN_FRAMES = 4
_ACCELERATOR_FILES = ("/dev/nvidiactl", "/dev/accel0")
_OPERATIONS_WITH_KERNELS = {
    "gpu": ["packed", "paged", "grouped", "recurrent", "quantized"],
    "tpu": ["packed", "paged", "grouped"],
    "portable": [],
}


class Check(NamedTuple):
    """A row of the table, and the function that gives its result."""

    name: str
    function: str  # In this package, as module:name.
    argument: str = ""


DEVICES = Check("devices", "runner:describe_devices")
_ALL_DEVICES = Check("all devices", "correctness:check_all_devices")
_RESUME = Check("kill and resume", "correctness:check_resume")
_KERNELS = [
    Check("flash attention", "correctness:check_kernel", "packed"),
    Check("paged attention", "correctness:check_kernel", "paged"),
    Check("experts", "correctness:check_kernel", "grouped"),
    Check("delta rule", "correctness:check_kernel", "recurrent"),
    Check("quantized weights", "correctness:check_kernel", "quantized"),
]
_TILES = Check("tile sizes", "speed:measure_tiles")
# The slowest come first, since several run at once.
CORRECTNESS = [
    _RESUME,
    _ALL_DEVICES,
    *_KERNELS,
    Check("dense model", "correctness:check_training", "dense"),
    Check("LoRA", "correctness:check_training", "lora"),
    Check("quantized LoRA", "correctness:check_training", "quantized"),
    Check("mixture of experts", "correctness:check_training", "experts"),
    Check("recurrent model", "correctness:check_training", "recurrent"),
    Check("segment schedule", "correctness:check_schedule", "segment"),
    Check("sorted schedule", "correctness:check_schedule", "sorted"),
]
# The most useful come first, since the time may run out.
SPEED = [
    Check("decode speed", "speed:measure_decode"),
    Check("training speed", "speed:measure_training"),
    Check("peak memory", "speed:measure_memory"),
    Check("schedule speed", "speed:measure_schedules"),
    _TILES,
]


def run(output: Path | None = None, only: Sequence[str] = (), seconds: float | None = None) -> bool:
    """Runs the checks, prints a table of them, and returns whether they all passed.

    Args:
        output: a file for the results, as JSON.
        only: the names of the checks to run. By default, all.
        seconds: the time from the start after which no more speed is measured. By default five
            minutes, or no limit on a CPU. The checks of correctness always run to their end.
    """
    started = time.monotonic()
    known = [check.name for check in (DEVICES, *CORRECTNESS, *SPEED)]
    if unknown := [name for name in only if name not in known]:
        raise unknown_name_error("check", unknown[0], known)
    if seconds is not None and not seconds > 0:
        raise RljaxError(f"--seconds must be above 0, not {seconds:g}.")
    wanted = {DEVICES.name, *(only or known)}
    names = [name for name in known if name in wanted]
    report = Report(names, output and output.expanduser())

    result = run_in_subprocess(DEVICES.function, "", {})
    host = result.pop("figures", {})
    report.devices = host.get("devices", [])
    report.add(DEVICES.name, result)
    if host:
        checks = _applicable_checks(CORRECTNESS, names, host, report)
        for check, result in _run_concurrently(checks, host):
            report.add(check.name, result)
        if seconds is None:
            seconds = math.inf if host["platform"] == "cpu" else _DEFAULT_ACCELERATOR_SECONDS
        checks = _applicable_checks(SPEED, names, host, report)
        _run_until_deadline(checks, host, started + seconds, report)

    failed = ", ".join(report.failed)
    print(f"\nFailed: {failed}." if failed else "\nEvery check that ran has passed.")
    if output:
        print(printable(f"Wrote {output}, which holds no path or user name."))
    return not failed


def _applicable_checks(
    checks: Sequence[Check], names: Sequence[str], host: Host, report: "Report"
) -> list[Check]:
    """Returns the named checks that apply to this host, and reports the others as skipped."""
    applicable = []
    for check in checks:
        if check.name not in names:
            continue
        if reason := _reason_to_skip(check, host):
            report.skip(check.name, reason)
        else:
            applicable.append(check)
    return applicable


def _reason_to_skip(check: Check, host: Host) -> str | None:
    if check == _ALL_DEVICES and len(host["devices"]) == 1 and host["platform"] != "cpu":
        return "There is only one device."
    if check in _KERNELS and check.argument not in host["kernels"]:
        return "This device has no such kernel, and uses the portable version."
    if check == _TILES and not host["kernels"]:
        return "This device has no kernels, and uses the portable versions."
    return None


def _run_concurrently(checks: Sequence[Check], host: Host) -> Iterator[tuple[Check, Result]]:
    """Yields each check with its result. They mostly compile, so several can share a device."""
    concurrency = _concurrency(host)
    pool = ThreadPoolExecutor(concurrency)
    refused = []
    try:
        running = {pool.submit(_run_on_shared_device, check, host): check for check in checks}
        for future in as_completed(running):
            result = future.result()
            if concurrency > 1 and _NO_DEVICE_MESSAGE in result["detail"]:
                refused.append(running[future])
            else:
                yield running[future], result
    finally:
        pool.shutdown(cancel_futures=True)
    # A cluster may allow only one process per GPU, so these get a second try, one at a time.
    for check in refused:
        yield check, _run_on_shared_device(check, host)


def _concurrency(host: Host) -> int:
    """Returns how many checks the host's cores and memory allow at once."""
    if host["platform"] == "tpu":  # A TPU serves one process at a time.
        return 1
    host_bytes = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    fit_in_memory = min(host_bytes, host["memory_bytes"]) // _BYTES_PER_CHECK
    return max(min(process.usable_cores(), fit_in_memory, _MAX_CONCURRENT_CHECKS), 1)


def _run_on_shared_device(check: Check, host: Host) -> Result:
    """Runs a check in a process that takes only as much of the device's memory as it uses."""
    variables = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    if check == _ALL_DEVICES and host["platform"] == "cpu":
        variables["JAX_NUM_CPU_DEVICES"] = str(_VIRTUAL_CPU_DEVICES)
    with tempfile.TemporaryDirectory() as private_cache:
        if check == _RESUME and host["platform"] == "gpu":
            # The run must resume with the programs that it began with. Another check may put the
            # same programs into the usual cache meanwhile, autotuned differently.
            variables["JAX_COMPILATION_CACHE_DIR"] = private_cache
            variables["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
        return _run_on_device(check, host, variables, _HUNG_SECONDS)


def _run_until_deadline(
    checks: Sequence[Check], host: Host, deadline: float, report: "Report"
) -> None:
    """Runs the checks one at a time until the deadline, and prints the command for the rest."""
    unmeasured = []
    for check in checks:
        seconds_left = deadline - time.monotonic()
        if seconds_left <= 0:
            report.skip(check.name, "The time was up before it began.")
            unmeasured.append(check.name)
            continue
        result = _run_on_device(check, host, {}, min(seconds_left, _HUNG_SECONDS))
        # A check that the deadline cuts short is skipped, but one that hangs has failed.
        if result.get("timed_out") and seconds_left < _HUNG_SECONDS:
            report.skip(check.name, f"The time was up. {result['detail']}")
            unmeasured.append(check.name)
        else:
            report.add(check.name, result)
    if unmeasured:
        flags = " ".join(f"--only={shlex.quote(name)}" for name in unmeasured)
        print(f"\nFor the missing figures, run: rljax check --seconds=3600 {flags}")


def _run_on_device(check: Check, host: Host, variables: dict[str, str], timeout: float) -> Result:
    """Runs a check, and fails it if JAX couldn't have the device and fell back to the CPU."""
    result = run_in_subprocess(check.function, check.argument, variables, timeout)
    if result["ok"] and result["platform"] != host["platform"]:
        detail = (
            f"{_NO_DEVICE_MESSAGE} {host['platform']!r}, so it ran on the {result['platform']}."
        )
        return {"ok": False, "detail": detail, "seconds": result["seconds"]}
    return result


def run_in_subprocess(
    function: str, argument: str, variables: dict[str, str], timeout: float = _HUNG_SECONDS
) -> Result:
    """Runs a check in a worker process, and returns a result however that process ends.

    Args:
        function: the check, as `module:name` in this package.
        argument: the function's argument, or "" if it takes none.
        variables: more environment variables for the worker.
        timeout: the seconds after which the worker is stopped.
    """
    started = time.monotonic()
    # With this process's path, the worker imports the same rljax, wherever that came from.
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)} | variables
    command = [sys.executable, "-P", "-m", "rljax.cli.check.runner", function, argument]
    result: Result
    with tempfile.TemporaryDirectory(prefix="rljax-check-") as scratch:
        log_file = Path(scratch, "log.txt")
        result_file = Path(scratch, "result.json")
        with log_file.open("w") as log:
            worker = subprocess.Popen(
                [*command, result_file],
                env=environment | {"TMPDIR": scratch},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
        try:
            status = worker.wait(timeout)
        except subprocess.TimeoutExpired:
            status = None
        finally:
            _stop_worker(worker)
        if result_file.exists():
            result = json.loads(result_file.read_text())
        elif status is None:
            detail = f"It was stopped after {timeout:.0f} s.\n{_summarize_log(log_file)}"
            result = {"ok": False, "detail": detail, "timed_out": True}
        else:
            cause = signal.strsignal(-status) if status < 0 else f"exit status {status}"
            detail = f"Its process died ({cause}).\n{_summarize_log(log_file)}"
            result = {"ok": False, "detail": detail}
        result["detail"] = result["detail"].replace(scratch, "/scratch").strip()
    return result | {"seconds": time.monotonic() - started}


def _stop_worker(worker: subprocess.Popen) -> None:
    """Ends the worker if it still runs. SIGTERM comes first, since it prints its stack on that."""
    worker.terminate()
    try:
        worker.wait(_EXIT_SECONDS)
    except subprocess.TimeoutExpired:
        worker.kill()
        worker.wait()


def _summarize_log(log_file: Path) -> str:
    """Returns what a library printed before it crashed, and the innermost Python frames."""
    lines = [line[:200] for line in log_file.read_text(errors="replace").splitlines() if line]
    headers = [index for index, line in enumerate(lines) if "(most recent call first)" in line]
    if not headers:
        return "\n".join(lines[-_LINES_BEFORE_STACK - _STACK_LINES :])
    # Each thread has a stack. The last is the main thread's, unless another one crashed.
    crashed = [index for index in headers if lines[index].startswith("Current thread")]
    header = crashed[0] if crashed else headers[-1]
    stack = lines[header + 1 :][:_STACK_LINES]
    frames = [line for line in stack if line.startswith("  File")]
    before_stacks = lines[: headers[0]][-_LINES_BEFORE_STACK:]
    return "\n".join([*before_stacks, *frames])


class Report:
    """The table that `rljax check` prints, and the JSON file that it writes.

    The file is rewritten after every check, so that a job which is killed loses no result.

    Args:
        names: the checks that are to run, in the file's order.
    """

    def __init__(self, names: Sequence[str], output: Path | None) -> None:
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
        """The names of the checks that have failed."""
        return [check["name"] for check in self._finished_checks() if not check["ok"]]

    def add(self, name: str, result: Result) -> None:
        """Records a check that ran."""
        detail = anonymize(result["detail"])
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
        """Records a check that doesn't apply, or that there was no time for."""
        self._skipped[name] = anonymize(reason)
        self._write()
        _print_row(name, "skipped", "", self._skipped[name])

    def _finished_checks(self) -> list[dict[str, Any]]:
        return [self._results[name] for name in self._names if name in self._results]

    def _write(self) -> None:
        if not self._output:
            return
        unfinished = [name for name in self._names if name not in self._results | self._skipped]
        content = {
            "ok": not unfinished and not self.failed,
            "versions": _versions(),
            "devices": self.devices,
            "checks": self._finished_checks(),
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
    for package in _REPORTED_PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[package] = importlib.metadata.version(package)
    return versions


def _check_may_replace(output: Path) -> None:
    """Raises if the path is taken by anything but an earlier result of `rljax check`."""
    if not os.path.lexists(output):
        return
    with contextlib.suppress(OSError, ValueError, TypeError):
        if output.is_file() and {"ok", "checks", "figures"} <= set(json.loads(output.read_bytes())):
            return
    raise RljaxError(f"{output} exists, and isn't from `rljax check`. Name a new file.")


def _print_row(name: str, result: str, seconds: str, detail: str) -> None:
    start = f"{name:20}{result:8}{seconds:>8}  "
    aligned_detail = detail.replace("\n", "\n" + " " * len(start))
    print(printable(start + aligned_detail).rstrip(), flush=True)


# The rest of this file runs in a worker, which does start JAX.


def _worker_main() -> None:
    function, argument, result_file = sys.argv[1:]
    # On a crash or a time-out, the runner reports the stack that these print.
    faulthandler.enable()
    faulthandler.register(signal.SIGTERM, chain=True)
    Path(result_file).write_text(json.dumps(run_check(function, argument)))


def run_check(function: str, argument: str) -> dict[str, Any]:
    """Calls a check, named as `module:name`, and returns its result even if it raises."""
    module, _, name = function.partition(":")
    try:
        process.set_up_jax()
        check = getattr(importlib.import_module(f"rljax.cli.check.{module}"), name)
        finding = check(argument) if argument else check()
    except (CheckFailed, RljaxError) as failure:
        return {"ok": False, "detail": str(failure)}
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)[-_SHOWN_FRAMES:]
        places = ", ".join(f"{Path(frame.filename).name}:{frame.lineno}" for frame in frames)
        return {"ok": False, "detail": f"{type(error).__name__} at {places}: {error}"}
    return {"ok": True, "platform": jax.default_backend(), **dataclasses.asdict(finding)}


def describe_devices() -> Finding:
    """Checks that JAX starts on one host. The figures tell the runner which other checks apply."""
    _start_jax()
    devices = hardware.detect()
    kinds = [device.device_kind for device in jax.local_devices()]
    if jax.process_count() > 1:
        raise CheckFailed(
            f"These devices belong to {jax.process_count()} hosts, but `rljax check` checks one."
        )
    host = {
        "platform": devices.platform,
        "devices": kinds,
        "memory_bytes": devices.memory_bytes,
        "kernels": _OPERATIONS_WITH_KERNELS["gpu" if devices.is_cpu else devices.kernels],
    }
    detail = f"{len(kinds)} × {kinds[0]}, in {devices.compute_dtype}"
    if devices.is_cpu:
        detail += ". JAX sees no GPU or TPU, so the models are tiny and the kernels interpreted."
    else:
        detail += f", with {devices.memory_bytes / 2**30:.1f} GiB each for JAX"
    return Finding(detail, host)


def _start_jax() -> None:
    """Starts JAX, and raises if it falls back from the host's accelerator, which JAX only logs."""
    log = io.StringIO()
    logging.getLogger("jax").addHandler(logging.StreamHandler(log))
    platforms = os.environ.get("JAX_PLATFORMS")
    try:
        is_cpu = jax.default_backend() == "cpu"
    except AssertionError:
        raise CheckFailed(f"JAX finds no device for JAX_PLATFORMS={platforms}.") from None
    if is_cpu and not platforms and any(map(os.path.exists, _ACCELERATOR_FILES)):
        raise CheckFailed(
            "This host has a GPU or a TPU, but JAX runs on the CPU. Install rljax with its cuda or "
            f"tpu extra, or set JAX_PLATFORMS=cpu to check the CPU.\n{log.getvalue()[-1200:]}"
        )


if __name__ == "__main__":
    _worker_main()
