"""Times a training step in rljax, TRL and Tunix, each in a process of its own.

TRL and Tunix get virtual environments, which are built on first use. Run nothing else meanwhile.
`rljax@COMMIT` is rljax at another commit, and `trl@4` is TRL with micro-batches of four responses.
"""

import contextlib
import io
import itertools
import json
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path
from typing import NamedTuple

from experiments import tables
from experiments.reference_step import workload
from rljax.errors import RljaxError, unknown_name_error

_ROOT = Path(__file__).resolve().parents[2]
_PEERS = {  # The version of Python, and the packages to install.
    "trl": ("3.11", ["torch==2.13.0", "trl==1.20.0"]),
    "tunix": ("3.12", ["google-tunix==0.1.8", "jax==0.10.2"]),
}
_CPU_AND_OFFLINE = {
    "JAX_PLATFORMS": "cpu",
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "WANDB_MODE": "disabled",
    "TPU_SKIP_MDS_QUERY": "1",
    "NO_GCE_CHECK": "true",
    "TOKENIZERS_PARALLELISM": "false",
}


class StepTiming(NamedTuple):
    step_seconds: float
    rollout_seconds: float
    tokens: int

    @property
    def ms_per_token(self) -> float:
        return 1000 * self.step_seconds / self.tokens


def compare(workload_name: str, model: Path, libraries: list[str], rounds: int) -> None:
    """Prints each library's median time per token. In a round, each library takes one step."""
    if workload_name != "reference" and "tunix" in libraries:
        print("Tunix is timed on the reference step only.", flush=True)
        libraries = [library for library in libraries if library != "tunix"]
    timings: dict[str, list[StepTiming]] = {name: [] for name in libraries}
    with contextlib.ExitStack() as stack:
        processes = [
            LibraryProcess(name, workload_name, model, rounds + 1, stack) for name in timings
        ]
        for number, process in itertools.product(range(1, rounds + 1), processes):
            step = process.step()
            timings[process.name].append(step)
            print(f"round {number}, {process.name}: {_describe_step(step)}", flush=True)
        peaks = {process.name: process.stop() for process in processes}

    rows = []
    for name, steps in timings.items():
        # The ratio is taken within each round, since a machine's speed drifts.
        pairs = zip(steps, timings[libraries[0]], strict=True)
        ratio = statistics.median(step.ms_per_token / first.ms_per_token for step, first in pairs)
        whole = statistics.median(step.ms_per_token for step in steps)
        rollout = statistics.median(1000 * step.rollout_seconds / step.tokens for step in steps)
        rows.append([name, f"{whole:.1f}", f"{rollout:.1f}", f"{peaks[name]:.2f}", f"{ratio:.2f}"])
    header = ["medians", "ms per token", "of that, rollout", "peak GiB", f"time ÷ {libraries[0]}"]
    print(f"\n{tables.markdown(header, rows)}", flush=True)


class LibraryProcess:
    """A library's process, which takes one step at a time and sleeps in between."""

    def __init__(
        self, name: str, workload_name: str, model: Path, steps: int, stack: contextlib.ExitStack
    ) -> None:
        library = name.partition("@")[0]
        module = f"experiments.reference_step.with_{library}"
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        self.name = name
        # Without -P, the working directory would come before PYTHONPATH.
        self._process = subprocess.Popen(
            [_python_for(library), "-P", "-m", module, workload_name, str(model), str(steps)],
            env=_environment_variables(name, scratch) | {"TMPDIR": str(scratch)},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        stack.callback(self._process.kill)
        self._read_step()  # The first step is untimed.

    def step(self) -> StepTiming:
        """Lets the process take one step, and returns the step's timing."""
        print(file=self._process.stdin, flush=True)
        return self._read_step()

    def stop(self) -> float:
        """Ends the process, and returns its peak of resident memory in GiB."""
        os.kill(self._process.pid, signal.SIGKILL)
        _, _, usage = os.wait4(self._process.pid, 0)
        return usage.ru_maxrss / (2**30 if sys.platform == "darwin" else 2**20)

    def _read_step(self) -> StepTiming:
        lines = []
        for line in self._process.stdout or ():
            if line.startswith(workload.REPORT_PREFIX):
                return StepTiming(**json.loads(line.removeprefix(workload.REPORT_PREFIX)))
            lines.append(line)
        raise RljaxError(f"{self.name} failed:\n{''.join(lines[-20:])}")


def _python_for(library: str) -> str:
    """Returns the Python that has the library, after installing the library if that is needed."""
    if library == "rljax":
        return sys.executable
    if library not in _PEERS:
        raise unknown_name_error("library", library, ["rljax", *_PEERS])
    version, packages = _PEERS[library]
    environment = _ROOT / f".venv-{library}"
    python = str(environment / "bin" / "python")
    if not (environment / "ready").exists():
        print(f"Installing {' '.join(packages)} into {environment}", flush=True)
        try:
            base = subprocess.check_output([_ROOT / ".ci" / "find-python", version], text=True)
            subprocess.run([base.strip(), "-m", "venv", environment], check=True)
            subprocess.run([python, "-m", "pip", "install", "-q", *packages], check=True)
        except subprocess.CalledProcessError as error:
            raise RljaxError(
                f"Couldn't install {library}, which needs Python {version}. "
                "Fix the error above, or leave it out of --config.libraries."
            ) from error
        (environment / "ready").touch()
    return python


def _environment_variables(name: str, scratch: Path) -> dict[str, str]:
    """Returns the variables for a library's process. Another commit is unpacked into `scratch`."""
    library, _, variant = name.partition("@")
    environment = os.environ | _CPU_AND_OFFLINE | {"PYTHONPATH": str(_ROOT)}
    if variant and library == "rljax":
        archive = subprocess.run(
            ["git", "archive", "--format=zip", variant, "rljax"], cwd=_ROOT, capture_output=True
        )
        if archive.returncode:
            raise RljaxError(f"Can't read rljax at {variant}: {archive.stderr.decode()}")
        with zipfile.ZipFile(io.BytesIO(archive.stdout)) as files:
            files.extractall(scratch)
        environment["PYTHONPATH"] = os.pathsep.join([str(scratch), str(_ROOT)])
    elif library == "trl" and variant.isdecimal():
        environment[workload.TRL_MICRO_BATCH] = variant
    elif variant:
        raise RljaxError(f"{name} has no meaning. Write rljax@COMMIT, or trl@MICRO_BATCH.")
    return environment


def _describe_step(step: StepTiming) -> str:
    return (
        f"{step.ms_per_token:.1f} ms per token; {step.tokens} tokens in {step.step_seconds:.1f} s, "
        f"of which the rollout took {step.rollout_seconds:.1f}"
    )
