"""Kills and long runs. RLJAX_TEST_KILLS and RLJAX_TEST_STEPS make them longer."""

import gc
import os
import random
import signal
import subprocess
import sys
import time
from pathlib import Path

import jax
import pytest

import rljax
from rljax import cli
from tests import tiny

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")]

RECIPES = ["grpo", "ulorl", "sorted_rl"]
KILLS = int(os.environ.get("RLJAX_TEST_KILLS", 3))
STEPS = int(os.environ.get("RLJAX_TEST_STEPS", 300))


def lines_in(path):
    return path.read_bytes().count(b"\n") if path.exists() else 0


@pytest.mark.parametrize("recipe", RECIPES)
def test_kills_at_random_moments_change_nothing(model, tmp_path, recipe):
    kills, rng = len(range(RECIPES.index(recipe), KILLS, 3)), random.Random(recipe)
    (tmp_path / "mine.py").write_text(
        "def odd(completion_ids): return [sum(i) % 2 for i in completion_ids]"
    )
    rows = tiny.write_rows(tmp_path / "rows.jsonl")
    changes = {"steps": 8 * kills + 6, "checkpoint.every": 2, "eval.every": 3, "data.train": rows}
    changes |= {"data.eval": rows, "rewards": f"{tmp_path}/mine.py:odd"}

    def command(name):
        return [
            sys.executable,
            "-m",
            "rljax",
            "train",
            f"--config={recipe}",
            *tiny.flags(model, tmp_path / name, changes),
        ]

    metrics, in_a_save = tmp_path / "killed/metrics.jsonl", 0
    for _ in range(kills):
        goal = lines_in(metrics) + rng.randint(1, 3)
        with subprocess.Popen(command("killed")) as process:
            while lines_in(metrics) < goal and process.poll() is None:
                time.sleep(0.005)
            time.sleep(rng.uniform(0, 0.15))
            process.kill()
        assert process.returncode == -signal.SIGKILL
        in_a_save += any(tmp_path.glob("killed/checkpoints/*tmp*"))
    print(f"{recipe}: {kills} kills, {in_a_save} of them during a save")
    subprocess.run(command("killed"), check=True)
    assert cli.main(command("whole")[3:]) == 0
    tiny.assert_same_run(tmp_path / "whole", tmp_path / "killed")


def children():
    return {
        pid
        for file in Path("/proc/self/task").glob("*/children")
        for pid in file.read_text().split()
    }


def resident_megabytes():
    gc.collect()
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 2**20


def test_a_long_run_is_steady(model, tmp_path):
    compiled, memory, before = [], {}, children()

    def record(event, duration, **details):
        compiled.extend([details] if event.endswith("backend_compile_duration") else [])

    def odd(completion_ids):
        return [sum(ids) % 2 for ids in completion_ids]

    changes = {
        "steps": STEPS,
        "checkpoint.every": 20,
        "eval.every": 20,
        "optimizer.learning_rate": 1e-5,
    }
    config = tiny.config(model, tmp_path, "sorted_rl", changes)
    jax.monitoring.register_event_duration_secs_listener(record)
    try:
        for line in rljax.Trainer(config, data=tiny.ROWS, eval_data=tiny.ROWS, rewards=odd):
            if line["step"] == 1:
                compiled.clear()
            if line["step"] % (STEPS // 4) == 0:
                memory[line["step"]] = resident_megabytes()
                assert children() - before
    finally:
        jax.monitoring.unregister_event_duration_listener(record)
    print("resident MiB by step:", memory)
    assert compiled == [] and children() <= before
    assert memory[STEPS] - memory[STEPS // 4] < 25
