"""Two real processes on loopback, with two virtual devices each."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import time

import jax
import numpy as np
import pytest

from rljax import cli
from tests import tiny

pytestmark = pytest.mark.slow

REWARD = """
import os, signal, rljax.rewards
calls = []

@rljax.rewards.in_process
def score(completion_ids, answer):
    calls.append(None)
    print("scored a group", flush=True)
    if len(calls) == int(os.environ.get("SIGNAL_AT", 0)):
        os.kill(os.getpid(), int(os.environ["SIGNAL"]))
    if os.environ.get("FLAT"):
        return [0] * len(answer)
    return [sum(ids) % 5 * (int(answer[0]) % 2) for ids in completion_ids]
"""


@pytest.fixture
def flags(model, tmp_path):
    (tmp_path / "mine.py").write_text(REWARD)
    shared = {
        "rewards": f"{tmp_path}/mine.py:score",
        "data.train": tiny.write_rows(tmp_path / "rows.jsonl"),
        "data.eval": tmp_path / "rows.jsonl",
        "rollout.dynamic_sampling": True,
        "rollout.max_new_tokens": 10,
        "checkpoint.every": 2,
        "optimizer.learning_rate": 1e-3,
    }
    return lambda name, changes: [
        "train",
        "--config=sorted_rl",
        *tiny.flags(model, tmp_path / name, shared | changes),
    ]


@pytest.fixture
def on_two_hosts(flags, tmp_path):
    def run(name, changes, second_environment=(), second_flags=()):
        """Each host's exit status, its output, and the seconds between the two exits."""
        with socket.create_server(("127.0.0.1", 0)) as probe:
            address = f"127.0.0.1:{probe.getsockname()[1]}"
        changes = changes | {"hosts.coordinator": address, "hosts.count": 2, "hosts.timeout": 20}
        logs, processes, ended = [tmp_path / f"host{index}.log" for index in range(2)], [], {}
        with contextlib.ExitStack() as stack:
            for index, log in enumerate(logs):
                own = changes | {"hosts.index": index, "mesh.fsdp": 2, "mesh.tensor": 2}
                command = [sys.executable, "-m", "rljax", *flags(name, own), *second_flags * index]
                environment = os.environ | {"JAX_NUM_CPU_DEVICES": "2"}
                environment |= dict(second_environment) if index else {}
                output = stack.enter_context(log.open("w"))
                processes.append(
                    subprocess.Popen(command, env=environment, stdout=output, stderr=output)
                )
                stack.callback(processes[-1].kill)
            deadline = time.monotonic() + 600
            while len(ended) < 2 and time.monotonic() < deadline:
                time.sleep(0.1)
                ended = {
                    p: ended.get(p, time.monotonic()) for p in processes if p.poll() is not None
                }
            return (
                [p.returncode for p in processes],
                [log.read_text() for log in logs],
                np.ptp([*ended.values(), *[deadline] * (2 - len(ended))]),
            )

    return run


def assert_close_runs(one, other):
    for line, expected in zip(*map(tiny.untimed_metrics, (one, other)), strict=True):
        tiny.assert_close_metrics(line, expected, rel=1e-3, abs=1e-4)
    jax.tree.map(
        lambda x, y: np.testing.assert_allclose(x, y, atol=2e-4),
        *map(tiny.saved_params, (one, other)),
    )


def test_two_hosts_match_one_through_a_kill_a_stop_and_a_move(flags, on_two_hosts, tmp_path):
    assert cli.main(flags("one", {"steps": 8})) == 0
    history = tiny.read_lines(tmp_path / "one/metrics.jsonl")[1:]
    assert any(m["dropped_groups"] for m in history) and any(m["max_staleness"] for m in history)

    killing = {"SIGNAL_AT": "9", "SIGNAL": str(signal.SIGKILL.value)}
    statuses, logs, delay = on_two_hosts("two", {"steps": 8}, killing)
    assert statuses[0] not in (0, None) and statuses[1] == -signal.SIGKILL, logs
    assert delay < 90 and all("scored a group" in log for log in logs)
    (saved,) = os.listdir(tmp_path / "two/checkpoints")
    assert saved == "step_000002"

    statuses, logs, _ = on_two_hosts(
        "two", {"steps": 8}, {"SIGNAL_AT": "5", "SIGNAL": str(signal.SIGTERM.value)}
    )
    assert statuses == [143, 143] and all(
        "from step 2" in log and "Stopped" in log for log in logs
    ), logs
    assert 2 < int(max(os.listdir(tmp_path / "two/checkpoints"))[5:]) < 8

    assert cli.main(flags("two", {"steps": 8})) == 0
    assert_close_runs(tmp_path / "two", tmp_path / "one")


def test_both_finish_when_all_of_one_hosts_groups_are_dropped(on_two_hosts, tmp_path):
    statuses, logs, _ = on_two_hosts("run", {"data.eval": ""}, {"FLAT": "1"})
    assert statuses == [0, 0], logs
    first, second = (
        [line[:-8] for line in log.splitlines() if "grad norm" in line] for log in logs
    )
    assert len(first) == 2 and [line[:70] for line in first] == [line[:70] for line in second]
    history = tiny.read_lines(tmp_path / "run/metrics.jsonl")
    assert [m["updates"] for m in history] == [1, 1] and sum(
        m["dropped_groups"] for m in history
    ) >= 3
    assert len(os.listdir(tmp_path / "run/tensorboard")) == 1


def test_hosts_with_different_configs_are_refused(on_two_hosts):
    statuses, logs, _ = on_two_hosts("run", {}, second_flags=("--config.seed=1",))
    assert statuses == [1, 1] and all("The hosts differ in seed" in log for log in logs), logs
