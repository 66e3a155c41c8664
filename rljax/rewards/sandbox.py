"""Runs a solution and its tests under bubblewrap."""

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
    """The conditions that a solution runs under. `python_tests` describes them."""

    timeout: float
    memory_mb: int
    max_processes: int
    output_mb: int
    python_path: tuple[str, ...] = ()
    isolated: bool = True

    def passes(self, code: str, tests: str, *, with_pytest: bool = False) -> bool | None:
        """Whether the tests ran to their end. None if time ran out before Python had started."""
        token, kind = secrets.token_hex(16), "pytest" if with_pytest else "script"
        _, report = self._start({"kind": kind, "code": code, "tests": tests, "token": token})
        return None if report is None else token in report

    def output(self, code: str, given: str, function: str | None) -> tuple[bool | None, str]:
        """Whether the program succeeded on that stdin, and what it printed.

        With a function, `given` is its arguments and what is printed its result, both in JSON.
        """
        with tempfile.TemporaryFile() as stdin, tempfile.TemporaryFile() as stdout:
            stdin.write(given.encode(errors="replace"))
            stdin.seek(0)
            job = {"kind": "call" if function else "program", "code": code, "function": function}
            status, report = self._start(job, (stdin.fileno(), stdout.fileno()))
            stdout.seek(0)
            return None if report is None else status == 0, stdout.read().decode(errors="replace")

    def _start(
        self, job: dict[str, Any], streams: tuple[int, ...] = ()
    ) -> tuple[int | None, str | None]:
        user = _throwaway_user() if self.isolated else None
        # Without the sandbox, packages are found where they are.
        own = ["/packages"] if self.isolated else sorted({str(path.parent) for path in _packages()})
        job |= {"user": user, "limits": self._limits(), "streams": streams}
        job["python_path"] = [*self.python_path, *own]
        source = Path(__file__).with_name("sandbox_main.py").read_text(encoding="utf-8")
        command = [_PYTHON, "-S", "-P", "-B", "-c", source]
        if self.isolated:
            command = [*self._bubblewrap(switches_user=user is not None), *command]
        status, output = _run(command, json.dumps(job), self.timeout, streams)
        if "ready\n" in output or status is None:
            return status, output if "ready\n" in output else None
        remedy = _REMEDY if self.isolated else ""
        raise RljaxError(f"The sandbox could not start: {output.strip()}\n{remedy}")

    def _limits(self) -> dict[str, int]:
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

    def _bubblewrap(self, switches_user: bool) -> list[str]:
        program = shutil.which("bwrap")
        if program is None:
            raise RljaxError(f"The sandbox needs bubblewrap, and found no bwrap. {_REMEDY}")
        options = _options_of(program)
        command = [program, "--die-with-parent", "--cap-drop", "ALL"]
        command += [f"--unshare-{name}" for name in ("net", "pid", "ipc", "uts", "cgroup-try")]
        if switches_user:  # Both capabilities are lost in the switch.
            command += ["--cap-add", "CAP_SETUID", "--cap-add", "CAP_SETGID"]
        else:
            command += ["--unshare-user", *({"--disable-userns"} & options)]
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
        for package in _packages():
            command += ["--ro-bind", str(package), f"/packages/{package.name}"]
        return [*command, "--remount-ro", "/dev", "--remount-ro", "/", "--chdir", "/tmp", "--"]


def check_sandbox() -> None:
    """Raises RljaxError unless bubblewrap can run Python on this machine."""
    _probe(shutil.which("bwrap"))


@functools.cache
def _probe(program: str | None) -> None:
    if not Sandbox(timeout=30, memory_mb=512, max_processes=1, output_mb=1).passes("", "import re"):
        raise RljaxError(f"Python does not work under {program}. {_REMEDY}")


@functools.cache
def _packages() -> list[Path]:
    """Their own files and shared libraries, and nothing else of the trainer's environment."""
    origins = (spec.origin for spec in map(importlib.util.find_spec, _PACKAGES) if spec)
    paths = [Path(origin.removesuffix("/__init__.py")) for origin in origins if origin]
    return [x for path in paths for x in (path, path.with_suffix(".libs")) if x.exists()]


@functools.cache
def _options_of(program: str) -> frozenset[str]:
    usage = subprocess.run([program, "--help"], capture_output=True, text=True, env={})
    return frozenset(usage.stdout.split())


def _throwaway_user() -> int | None:
    """A user id for one run by root, whom the kernel exempts from the limit on processes.

    The limit counts by user, so runs must not share an id. Anyone else, and the root of a rootless
    container, is counted inside a new user namespace and needs none.
    """
    if sys.platform != "linux" or os.getuid() != 0:
        return None
    id_map = Path("/proc/self/uid_map")
    if id_map.exists() and id_map.read_text().split() != ["0", "0", str(2**32 - 1)]:
        return None
    return 2**30 + secrets.randbelow(2**29)


def _run(
    command: list[str], job: str, timeout: float, streams: tuple[int, ...]
) -> tuple[int | None, str]:
    """The exit status, which is None if time ran out, and the start of the output."""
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
