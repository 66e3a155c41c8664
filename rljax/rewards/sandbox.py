"""Runs a model's Python code under bubblewrap, with limits on time, memory and processes.

Each run starts a new Python on the program in `sandbox_main.py`, and sends it a job as JSON.
"""

import contextlib
import dataclasses
import functools
import importlib.util
import json
import math
import os
import secrets
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from rljax.errors import RljaxError

_MIB = 2**20
# Not all of /usr, where container images keep the user's project (/usr/src/app).
_SYSTEM_PATHS = ("/bin", "/lib", "/lib64", "/usr/bin", "/usr/lib", "/usr/lib64", "/etc/ld.so.cache")
_PYTHON_LIBRARIES = sorted({str(Path(sys.base_prefix, name)) for name in ("lib", sys.platlibdir)})
_PYTHON = os.path.realpath(getattr(sys, "_base_executable", sys.executable))
_ENVIRONMENT = {
    "PATH": "/usr/bin:/bin",
    "LD_LIBRARY_PATH": os.pathsep.join(_PYTHON_LIBRARIES),
    "PYTHONHOME": sys.base_prefix,
    "PYTHONHASHSEED": "0",
    "PYTHONUTF8": "1",
    # Arenas and thread pools would use up the limits on address space and processes.
    "MALLOC_ARENA_MAX": "1",
    "OMP_NUM_THREADS": "1",
    "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
}
# Published tests take NumPy and pytest for granted. The others are what pytest imports.
_PACKAGES = ("numpy", "pytest", "_pytest", "py", "pluggy", "iniconfig", "packaging", "pygments")
_REMEDY = (
    "Install bubblewrap (Debian and Ubuntu: apt-get install bubblewrap) on a Linux machine that "
    "lets it create namespaces."
)


@dataclasses.dataclass(frozen=True)
class Sandbox:
    """The limits that code runs under. `python_tests` describes the fields."""

    timeout: float
    memory_mb: int
    max_processes: int
    output_mb: int
    python_path: tuple[str, ...] = ()
    isolated: bool = True  # False runs without bubblewrap.

    def passes(self, code: str, tests: str, *, with_pytest: bool = False) -> bool | None:
        """Runs the code and then its tests, and returns whether the tests ran to their end.

        Returns None if time ran out before Python had started.
        """
        token = secrets.token_hex(16)
        kind = "pytest" if with_pytest else "script"
        _, report = self._run_job({"kind": kind, "code": code, "tests": tests, "token": token})
        return None if report is None else token in report

    def run_program(
        self, code: str, input_text: str, function: str | None
    ) -> tuple[bool | None, str]:
        """Runs a program with `input_text` on stdin. Returns its success and its stdout.

        With `function`, that function is called: the input is its arguments and the output is its
        result, both in JSON. Success is None if time ran out before Python had started.
        """
        with tempfile.TemporaryFile() as stdin, tempfile.TemporaryFile() as stdout:
            stdin.write(input_text.encode(errors="replace"))
            stdin.seek(0)
            job = {"kind": "call" if function else "program", "code": code, "function": function}
            status, report = self._run_job(job, (stdin.fileno(), stdout.fileno()))
            stdout.seek(0)
            succeeded = None if report is None else status == 0
            return succeeded, stdout.read().decode(errors="replace")

    def _run_job(
        self, job: dict[str, Any], streams: tuple[int, ...] = ()
    ) -> tuple[int | None, str | None]:
        """Runs `sandbox_main.py` on a job, and returns its exit status and what it reported.

        The status is None if time ran out, and so is the report if Python hadn't started by then.
        """
        user = _throwaway_user() if self.isolated else None
        if self.isolated:
            package_folders = ["/packages"]
        else:
            package_folders = sorted({str(path.parent) for path in _package_paths()})
        job |= {"user": user, "limits": self._limits(), "streams": streams}
        job["python_path"] = [*self.python_path, *package_folders]
        source = Path(__file__).with_name("sandbox_main.py").read_text(encoding="utf-8")
        command = [_PYTHON, "-S", "-P", "-B", "-c", source]
        if self.isolated:
            command = [*self._bubblewrap_command(switches_user=user is not None), *command]
        status, output = _run_process(command, json.dumps(job), self.timeout, streams)
        if "ready\n" in output:
            return status, output
        if status is None:
            return None, None
        remedy = _REMEDY if self.isolated else ""
        raise RljaxError(f"The sandbox could not start: {output.strip()}\n{remedy}")

    def _limits(self) -> dict[str, int]:
        """Returns the process's resource limits, by their names in the `resource` module."""
        limits = {
            # Ends an endless loop even if the process that watches the clock has been killed.
            "RLIMIT_CPU": math.ceil(self.timeout) + 1,
            "RLIMIT_FSIZE": int(self.output_mb * _MIB),
            "RLIMIT_NOFILE": 64,
            "RLIMIT_CORE": 0,
        }
        if sys.platform == "linux":
            limits["RLIMIT_AS"] = int(self.memory_mb * _MIB)
        if self.isolated:  # Outside, all of the user's other processes would count.
            limits["RLIMIT_NPROC"] = self.max_processes
        return limits

    def _bubblewrap_command(self, switches_user: bool) -> list[str]:
        """Returns the start of a command line that runs what follows it under bubblewrap."""
        program = shutil.which("bwrap")
        if program is None:
            raise RljaxError(f"The sandbox needs bubblewrap, and found no bwrap. {_REMEDY}")
        options = _supported_options(program)
        command = [program, "--die-with-parent", "--cap-drop", "ALL"]
        command += [f"--unshare-{name}" for name in ("net", "pid", "ipc", "uts", "cgroup-try")]
        if switches_user:  # Both capabilities are lost in the switch.
            command += ["--cap-add", "CAP_SETUID", "--cap-add", "CAP_SETGID"]
        else:
            command.append("--unshare-user")
            if "--disable-userns" in options:
                command.append("--disable-userns")
        command += ["--dev", "/dev"]
        for folder in ("/tmp", "/dev/shm"):
            if "--size" in options:
                size = str(int(self.output_mb * _MIB))
                command += ["--perms", "1777", "--size", size, "--tmpfs", folder]
            else:  # An older bubblewrap cannot bound a folder, so it stays read-only.
                command += ["--dir", folder]
        for path in (*_SYSTEM_PATHS, *_PYTHON_LIBRARIES, _PYTHON, *self.python_path):
            if os.path.exists(path):
                # Left to itself, bubblewrap may close the parent folders to other users.
                command += ["--dir", os.path.dirname(path), "--ro-bind", path, path]
        command += ["--dir", "/packages"]
        for package in _package_paths():
            command += ["--ro-bind", str(package), f"/packages/{package.name}"]
        return [*command, "--remount-ro", "/dev", "--remount-ro", "/", "--chdir", "/tmp", "--"]


def check_sandbox() -> None:
    """Raises RljaxError unless bubblewrap can run Python on this machine."""
    _probe(shutil.which("bwrap"))


@functools.cache
def _probe(program: str | None) -> None:
    """Runs an empty solution, once for each path at which bubblewrap is found."""
    if not Sandbox(timeout=30, memory_mb=512, max_processes=1, output_mb=1).passes("", "import re"):
        raise RljaxError(f"Python does not work under {program}. {_REMEDY}")


@functools.cache
def _package_paths() -> list[Path]:
    """Returns the files and shared libraries of `_PACKAGES`, to be mounted in the sandbox."""
    origins = (spec.origin for spec in map(importlib.util.find_spec, _PACKAGES) if spec)
    paths = [Path(origin.removesuffix("/__init__.py")) for origin in origins if origin]
    existing: list[Path] = []
    for path in paths:
        existing += filter(Path.exists, [path, path.with_suffix(".libs")])
    return existing


@functools.cache
def _supported_options(program: str) -> frozenset[str]:
    """Returns the words of bubblewrap's help, which include the options of its version."""
    usage = subprocess.run([program, "--help"], capture_output=True, text=True, env={})
    return frozenset(usage.stdout.split())


def _throwaway_user() -> int | None:
    """Returns a new user id for one run if we are root, whom no limit on processes binds.

    The limit counts by user, so runs must not share an id. Anyone else, and the root of a rootless
    container, is counted inside a new user namespace and needs none.
    """
    if sys.platform != "linux" or os.getuid() != 0:
        return None
    id_map = Path("/proc/self/uid_map")
    if id_map.exists() and id_map.read_text().split() != ["0", "0", str(2**32 - 1)]:
        return None
    return 2**30 + secrets.randbelow(2**29)


def _run_process(
    command: list[str], job: str, timeout: float, streams: tuple[int, ...]
) -> tuple[int | None, str]:
    """Runs a command with the job on its stdin, and then kills whatever it left running.

    Returns the exit status, which is None if time ran out, and the start of the output.
    """
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile() as stdin:
        stdin.write(job.encode())
        stdin.seek(0)
        with subprocess.Popen(
            command,
            stdin=stdin,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            pass_fds=streams,
            cwd=folder,
            env=_ENVIRONMENT,
            start_new_session=True,
        ) as process:
            try:
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(timeout)
                status = process.returncode
            finally:
                # The group holds the sandbox's first process, whose death ends all the others.
                with contextlib.suppress(ProcessLookupError, PermissionError):
                    os.killpg(process.pid, signal.SIGKILL)
            # Never wait for the end of the pipe: without a sandbox a stray child may hold it.
            assert process.stdout is not None
            os.set_blocking(process.stdout.fileno(), False)
            output = process.stdout.read(4096) or b""
    return status, output.decode(errors="replace")
