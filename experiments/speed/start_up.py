"""The time from launch to the quickstart's first finished step, with no evaluation."""

import os
import subprocess
import sys
import tempfile
import time

from rljax import RljaxError

_FINISHED = "first step finished"
_FIRST_STEP = f"""
import sys, rljax
config = rljax.recipe("quickstart")
config.model.name, config.workdir, config.steps = sys.argv[1], sys.argv[2], 1
for _ in rljax.Trainer(config, data=rljax.data.load("arithmetic")):
    print("{_FINISHED}", flush=True)
"""


def report(model: str) -> None:
    inherited = dict(os.environ)
    inherited.pop("JAX_COMPILATION_CACHE_DIR", None)
    with tempfile.TemporaryDirectory() as scratch:
        for cache in ("cold", "warm"):
            command = [sys.executable, "-c", _FIRST_STEP, model, os.path.join(scratch, cache)]
            seconds = _seconds_to_first_step(command, inherited | {"XDG_CACHE_HOME": scratch})
            print(f"Launch to first step, with a {cache} compilation cache: {seconds:.0f} s")
    print(flush=True)


def _seconds_to_first_step(command: list[str], environment: dict[str, str]) -> float:
    started = time.perf_counter()
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) as child:
        ends = [time.perf_counter() for line in child.stdout or () if _FINISHED in line]
    if child.returncode:
        raise RljaxError("The quickstart failed, with the error above.")
    return ends[0] - started
