"""Times the reference step in rljax, TRL and Tunix, in turn: python -m experiments.benchmark

Each peer gets its own environment, built on first use. Run nothing else meanwhile.
"""

import json
import os
import statistics
import subprocess
import sys
import timeit
from functools import partial
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
from ml_collections import ConfigDict

from experiments import arguments, data_loading
from experiments.reference_step import workload
from rljax import advantages
from rljax.errors import RljaxError, unknown_name
from rljax.models import hub

_ROOT = Path(__file__).resolve().parent.parent
_PEERS = {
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


class Measurement(NamedTuple):
    """Over the steps after the first."""

    ms_per_token: float
    step_seconds: float
    rollout_seconds: float
    tokens_per_step: float
    peak_gib: float


def interpreter(library: str) -> str:
    if library == "rljax":
        return sys.executable
    if library not in _PEERS:
        raise unknown_name("library", library, ["rljax", *_PEERS])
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


def measure(library: str, python: str, model: Path, steps: int) -> Measurement:
    command = [python, "-m", f"experiments.reference_step.with_{library}", str(model), str(steps)]
    child = subprocess.Popen(
        command,
        cwd=_ROOT,
        env=os.environ | _CPU_AND_OFFLINE,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    assert child.stdout is not None
    lines = child.stdout.readlines()
    _, status, usage = os.wait4(child.pid, 0)
    marked = [line.removeprefix(workload.MARK) for line in lines if line.startswith(workload.MARK)]
    if status or len(marked) != steps:
        raise RljaxError(f"{library} failed:\n{''.join(lines[-20:])}")
    timed = [json.loads(line) for line in marked[1:]]
    seconds, rollout, tokens = (
        statistics.mean(step[name] for step in timed)
        for name in ("step_seconds", "rollout_seconds", "tokens")
    )
    peak = usage.ru_maxrss / (2**30 if sys.platform == "darwin" else 2**20)
    return Measurement(1000 * seconds / tokens, seconds, rollout, tokens, peak)


def rdpo_milliseconds() -> float:
    """The median time of the compiled function, on four tasks that each lack some rewards."""
    rng = np.random.default_rng(0)
    lacks = (rng.random((4, 1, 6)) < 0.4)[rng.integers(0, 4, 512)]
    rewards = np.where(lacks, np.nan, rng.random((512, 16, 6), np.float32))
    rdpo, state = jax.jit(partial(advantages.rdpo, warmup=0)), advantages.init_whitening(6)
    seconds = timeit.repeat(
        lambda: jax.block_until_ready(rdpo(state, rewards)), number=1, repeat=21
    )
    return 1000 * statistics.median(seconds[1:])


def main(config: ConfigDict) -> None:
    if config.steps < 2 or config.rounds < 1:
        raise RljaxError(
            "steps must be at least 2, as the first isn't timed, and rounds at least 1."
        )
    jax.config.update("jax_platforms", "cpu")
    if config.rows and sys.platform == "linux":
        data_loading.report(config.rows)
    print(f"RDPO on 512 × 16 × 6 rewards: {rdpo_milliseconds():.1f} ms", flush=True)
    if config.libraries:
        compare(config)


def compare(config: ConfigDict) -> None:
    pythons = {library: interpreter(library) for library in config.libraries.split(",")}
    model = hub.locate(workload.MODEL, weights=True)
    results: dict[str, list[Measurement]] = {library: [] for library in pythons}
    for number in range(1, config.rounds + 1):
        for library, python in pythons.items():
            results[library].append(measure(library, python, model, config.steps))
            figures = ", ".join(f"{k} {v:.1f}" for k, v in results[library][-1]._asdict().items())
            print(f"round {number}, {library}: {figures}", flush=True)

    first = next(iter(results))
    print(f"\n| medians | ms per token | step, s | rollout, s | tokens | peak GiB | ÷ {first} |")
    print("| --- " * 7 + "|")
    for library, runs in results.items():
        medians = [f"{statistics.median(column):.1f}" for column in zip(*runs, strict=True)]
        pairs = zip(runs, results[first], strict=True)
        ratio = statistics.median(run.ms_per_token / base.ms_per_token for run, base in pairs)
        print(f"| {library} | {' | '.join(medians)} | {ratio:.2f} |")


if __name__ == "__main__":
    arguments.run(main, libraries="rljax,trl,tunix", rounds=3, steps=3, rows=1_000_000)
