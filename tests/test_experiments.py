import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow


def run(name, *flags):
    command = [sys.executable, "-m", f"experiments.{name}", *(f"--config.{flag}" for flag in flags)]
    return subprocess.check_output(command, cwd=Path(__file__).parent.parent, text=True)


def test_the_scheduling_study(tmp_path):
    printed = run("scheduling", f"workdir={tmp_path}", "updates=2", "engine_updates=1", "width=16")
    assert printed.count("| sorted, overlapping |") == 2 and "Simulation" in printed
    assert (tmp_path / "occupancy.png").read_bytes().startswith(b"\x89PNG")


def test_the_benchmarks_small_parts():
    printed = run("benchmark", "libraries=", "rows=100")
    assert "| parquet | 100 |" in printed and "RDPO" in printed
