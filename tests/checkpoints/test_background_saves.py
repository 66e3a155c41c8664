"""A save in the background writes the arrays as they were, and puts no checkpoint at risk."""

import logging
import os
import signal
import subprocess
import sys
import threading
from concurrent import futures

import jax
import numpy as np
import pytest

import rljax
from rljax.checkpoints import run_folder
from rljax.checkpoints.run_folder import RunFolder
from rljax.checkpoints.store import Checkpoints, PolicyCheckpoint
from rljax.config.fields import CheckpointConfig
from rljax.devices import sharding
from rljax.rollout.scheduler import SchedulerState

WEIGHTS = np.arange(64 * 64, dtype=np.float32).reshape(64, 64)
KEEP_ONE = CheckpointConfig(keep=1)


def policy_at(step, weights=WEIGHTS):
    return PolicyCheckpoint(
        params={"weights": weights}, optimizer={}, in_flight=SchedulerState(step, 0, []), state={}
    )


def saved_weights(checkpoints, step):
    trees, _ = checkpoints.load(step, {"params": None})
    return trees["params"]["weights"]


@pytest.fixture
def disk_is_ready(monkeypatch):
    """An event. While it is clear, Orbax can't make its folder, so it can't write any array."""
    event = threading.Event()
    event.set()
    mkdir = os.mkdir

    def slow_mkdir(path, *arguments, **options):
        if "orbax-checkpoint-tmp" in str(path):
            assert event.wait(60)
        mkdir(path, *arguments, **options)

    monkeypatch.setattr(os, "mkdir", slow_mkdir)
    yield event
    event.set()


def fill_the_disk(monkeypatch):
    """Makes the last part of a save fail: the renaming of Orbax's temporary folder."""
    rename = os.rename

    def failing_rename(path, *arguments, **options):
        if "orbax-checkpoint-tmp" in str(path):
            raise OSError(28, "No space left on device")
        rename(path, *arguments, **options)

    monkeypatch.setattr(os, "rename", failing_rename)


@pytest.mark.parametrize(("data", "fsdp"), [(1, 1), (1, 4), (2, 2)])
def test_a_donating_update_during_the_write_leaves_the_checkpoint_right(
    tmp_path, disk_is_ready, data, fsdp
):
    update = jax.jit(lambda weights: weights + 1, donate_argnums=0)
    # The first update gives an array whose buffer is XLA's, and so can be reused.
    weights = update(sharding.put(WEIGHTS - 1, sharding.make_mesh(data, fsdp), ("embed", None)))
    checkpoints = Checkpoints(tmp_path)
    disk_is_ready.clear()
    checkpoints.save_policy(policy_at(1, weights), background=True)
    for _ in range(3):
        weights = update(weights).block_until_ready()
    assert not os.listdir(tmp_path)
    disk_is_ready.set()
    checkpoints.wait()
    trees, _ = checkpoints.load(1, {"params": {"weights": weights}})
    np.testing.assert_array_equal(trees["params"]["weights"], WEIGHTS)
    np.testing.assert_array_equal(weights, WEIGHTS + 3)


def test_numpy_arrays_and_the_state_may_change_during_the_write(tmp_path, disk_is_ready):
    weights = WEIGHTS.copy()
    state = {"drawn": [1]}
    checkpoints = Checkpoints(tmp_path)
    disk_is_ready.clear()
    checkpoints.save(1, {"params": {"weights": weights}}, state, background=True)
    weights[:] = 0
    state["drawn"].append(2)
    disk_is_ready.set()
    np.testing.assert_array_equal(saved_weights(checkpoints, 1), WEIGHTS)
    assert checkpoints.load(1, {})[1] == {"drawn": [1]}


def test_readers_the_next_save_and_pruning_wait_for_the_write(tmp_path, disk_is_ready):
    folder = RunFolder(tmp_path)
    run_folder.record_kept_steps(folder, 1, KEEP_ONE)
    folder.checkpoints.save_policy(policy_at(1))
    disk_is_ready.clear()
    folder.checkpoints.save_policy(policy_at(2), background=True)
    with futures.ThreadPoolExecutor() as pool:
        # A reader that opens the folder for itself, as an export does.
        reading = pool.submit(saved_weights, RunFolder(tmp_path).checkpoints, 2)
        pruning = pool.submit(run_folder.prune_checkpoints, folder, KEEP_ONE)
        assert not futures.wait([reading, pruning], timeout=0.2).done
        assert os.listdir(tmp_path / "checkpoints") == ["step_000001"]
        disk_is_ready.set()
    np.testing.assert_array_equal(reading.result(), WEIGHTS)
    pruning.result()
    assert os.listdir(tmp_path / "checkpoints") == ["step_000002"]

    for step in (3, 4):
        folder.checkpoints.save_policy(policy_at(step), background=True)
    assert (tmp_path / "checkpoints/step_000003").exists()
    assert folder.checkpoints.steps() == [2, 3, 4]


@pytest.mark.parametrize(
    "next_call",
    [
        lambda folder: folder.checkpoints.wait(),
        lambda folder: folder.checkpoints.save_policy(policy_at(3)),
        lambda folder: run_folder.record_kept_steps(folder, 3, KEEP_ONE),
        lambda folder: run_folder.prune_checkpoints(folder, KEEP_ONE),
    ],
    ids=["wait", "save_policy", "record_kept_steps", "prune_checkpoints"],
)
def test_a_failed_write_is_raised_once_and_costs_no_checkpoint(tmp_path, monkeypatch, next_call):
    folder = RunFolder(tmp_path)
    for step in (0, 1):
        run_folder.record_kept_steps(folder, step, KEEP_ONE, best=0)
        folder.checkpoints.save_policy(policy_at(step))
    fill_the_disk(monkeypatch)
    run_folder.record_kept_steps(folder, 2, KEEP_ONE, best=2)  # Pruning would now remove step 0.
    folder.checkpoints.save_policy(policy_at(2), background=True)
    assert folder.checkpoints.steps() == [0, 1]
    message = r"(?s)Saving step 2 .*No space.*Step 1 is still whole.*free disk space"
    with pytest.raises(rljax.RljaxError, match=message):
        next_call(folder)
    folder.checkpoints.wait()
    assert folder.checkpoints.steps() == [0, 1]


def test_logs_are_hidden_only_while_orbax_is_at_work(tmp_path, disk_is_ready, caplog):
    other = Checkpoints(tmp_path / "other")
    other.save_policy(policy_at(1))
    checkpoints = Checkpoints(tmp_path / "run")
    disk_is_ready.clear()
    checkpoints.save_policy(policy_at(1), background=True)
    other.load(1, {})
    logging.getLogger("absl").error("during the write")
    disk_is_ready.set()
    checkpoints.steps()
    logging.getLogger("absl").error("after the write")
    assert caplog.messages == ["after the write"]


# It saves step 1, and ends in the given way while the write of step 2 is being held up.
PROGRAM = """
import os, signal, sys, threading, time
from pathlib import Path
import numpy as np
from rljax.checkpoints.store import Checkpoints

checkpoints = Checkpoints(Path(sys.argv[1]))
checkpoints.save(1, {"params": {"weights": np.ones(4)}}, {})
rename = os.rename
is_held_up = threading.Event()

def slow_rename(*paths):
    is_held_up.set()
    time.sleep(1)
    rename(*paths)

os.rename = slow_rename
checkpoints.save(2, {"params": {"weights": np.ones(4)}}, {}, background=True)
if sys.argv[2] == "kill":
    is_held_up.wait()
    os.kill(os.getpid(), signal.SIGKILL)
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ending", "status", "steps"), [("exit", 0, [1, 2]), ("kill", -signal.SIGKILL, [1])]
)
def test_a_program_that_ends_during_the_write(tmp_path, ending, status, steps):
    program = subprocess.run([sys.executable, "-c", PROGRAM, tmp_path, ending], timeout=300)
    assert program.returncode == status
    checkpoints = Checkpoints(tmp_path)
    checkpoints.remove_leftovers()
    assert sorted(os.listdir(tmp_path)) == [f"step_{step:06d}" for step in steps]
    for step in steps:
        np.testing.assert_array_equal(saved_weights(checkpoints, step), np.ones(4))
