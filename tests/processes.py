"""Runs Python programs in processes that start at once, for tests that kill or signal them.

    finished = processes.run("-m", "rljax", "train", *flags, env={"KILL_AT": "3"})
    assert finished.returncode == -signal.SIGKILL, finished.output

Each process is forked from a server that has imported rljax and its libraries, but has never used
a device. It can't import torch. Use `subprocess` to test how Python starts or exits:
here, `atexit` functions don't run, and a variable that a library reads on import has no effect.
"""

import contextlib
import gc
import multiprocessing
import multiprocessing.forkserver
import os
import runpy
import signal
import sys
import tempfile
import types
from pathlib import Path
from unittest import mock

ROOT = Path(__file__).parents[1]
FAST_STARTUP = ROOT / "tests/fast_startup"

_PRELOADED = [
    "rljax.cli",
    "rljax.training.trainer",
    "transformers.models.auto.tokenization_auto",
    "transformers.models.llama.configuration_llama",
    __name__,
]
# The server outlives the test that starts it, so it mustn't get that test's variables.
_SERVER_ENVIRONMENT = os.environ | {
    "PYTHONPATH": f"{FAST_STARTUP}{os.pathsep}{ROOT}",
    "TRANSFORMERS_NO_ADVISORY_WARNINGS": "1",
}


def run(*arguments, cwd=None, env=None, timeout=600):
    """Runs a `Process` to its end, and returns it."""
    with Process(*arguments, cwd=cwd, env=env) as process:
        process.wait(timeout)
    return process


class Process:
    """Starts the equivalent of `python *arguments`. The end of a `with` block kills it.

    Args:
        arguments: "-m" and a module, "-c" and code, or a script's path. Its arguments follow.
        cwd: the working folder, if it isn't this process's.
        env: variables to add to this process's.
    """

    def __init__(self, *arguments, cwd=None, env=None):
        _start_server()
        self._log = tempfile.NamedTemporaryFile(prefix="rljax-output-")  # noqa: SIM115
        self._process = multiprocessing.get_context("forkserver").Process(
            target=_run_in_child,
            kwargs={
                "arguments": [str(argument) for argument in arguments],
                "cwd": cwd or os.getcwd(),
                "environment": os.environ | (env or {}),
                "log": self._log.name,
            },
        )
        self._process.start()
        self.pid = self._process.pid

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.send_signal(signal.SIGKILL)
        self.wait()
        print(self.output)  # pytest shows it if the test fails.

    @property
    def returncode(self):
        """The exit status, or minus the signal that killed the process, or None while it runs."""
        return self._process.exitcode

    @property
    def output(self):
        """What the process has written to stdout and stderr so far."""
        return Path(self._log.name).read_text(errors="replace")

    def send_signal(self, signal_number):
        """Sends a signal, unless the process has ended."""
        if self.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, signal_number)

    def wait(self, timeout=600):
        """Waits for the process to end, and returns `returncode`."""
        self._process.join(timeout)
        if self.returncode is None:
            raise TimeoutError(f"The process is still running after {timeout} s.")
        return self.returncode


def call_with_stack_room(function, *arguments):
    """Calls the function with room for half a MiB of Python frames, which speeds up tracing.

    CPython maps 16 KiB for frames at a time, and unmaps it as soon as it is empty. JAX's deep calls
    cross such an edge thousands of times a second. A large frame makes CPython map twice its size.
    """
    return function(*arguments)


call_with_stack_room.__code__ = call_with_stack_room.__code__.replace(co_stacksize=2**16)


def _start_server():
    """Starts the fork server, unless it is running."""
    multiprocessing.set_forkserver_preload(_PRELOADED)
    with mock.patch.dict(os.environ, _SERVER_ENVIRONMENT, clear=True):
        multiprocessing.forkserver.ensure_running()


def _run_in_child(arguments, cwd, environment, log):
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(environment)
    with open(log, "ab") as file:
        os.dup2(file.fileno(), sys.stdout.fileno())
        os.dup2(file.fileno(), sys.stderr.fileno())
    sys.stdout.reconfigure(line_buffering=True)  # A kill would lose what is in the buffer.
    # The server's JAX read this variable when it was imported.
    sys.modules["jax"].config.update("jax_num_cpu_devices", int(environment["JAX_NUM_CPU_DEVICES"]))
    gc.freeze()  # Searching the server's objects for cycles would copy all their memory.
    call_with_stack_room(_run_as_python, arguments)


def _run_as_python(arguments):
    match arguments:
        case ["-m", module, *rest]:
            sys.argv = [module, *rest]
            sys.path.insert(0, os.getcwd())
            runpy.run_module(module, run_name="__main__", alter_sys=True)
        case ["-c", code, *rest]:
            sys.argv = ["-c", *rest]
            sys.path.insert(0, os.getcwd())
            main = sys.modules["__main__"] = types.ModuleType("__main__")
            exec(code, vars(main))
        case [script, *_]:
            sys.argv = arguments
            sys.path.insert(0, str(Path(script).resolve().parent))
            runpy.run_path(script, run_name="__main__")
