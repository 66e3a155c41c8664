"""Asynchronous rollouts equal a serial loop with the same lag, whatever the timing."""

import json
import os
import random
import re
import runpy
import signal
import threading
import time

import jax
import numpy as np
import pytest

import rljax
from rljax import cli
from rljax.checkpoints.store import Checkpoints
from rljax.learner.learner import Learner
from rljax.rollout.engine import Engine
from rljax.rollout.scheduler import Scheduler
from rljax.training import alarms
from rljax.training.report_data import RunRecord
from tests import processes, tiny, worker_rewards
from tests.devices import shapes

ASYNCHRONOUS = {"rollout.asynchronous": True, "data.shuffle": False, "steps": 4}
TWO_AND_TWO = {"rollout.devices": 2, "mesh.fsdp": 2}
ONE_AND_ONE = {"rollout.devices": 1}
# A run leaves room for exactly its longest prompt. Other padding would round otherwise.
SIZED_AS_A_RUN = {"data.max_prompt_tokens": 28}
SCHEDULES = ["sync", "segment", "sorted"]


@rljax.rewards.in_process
def sometimes_flat(completion_ids):
    return [float(ids[0] % 6 == 0) for ids in completion_ids]


def train(model, workdir, changes, recipe="lite_ppo", rewards=tiny.low_ids, **options):
    config = tiny.config(model, workdir, recipe, ASYNCHRONOUS | changes)
    return rljax.train(config, data=tiny.ROWS, rewards=rewards, **options)


def serial_loop(model, changes, steps):
    """Returns the weights after a loop on one thread, with one policy to sample and one to learn.

    Neither is asynchronous. The first is given the second's weights, a step late.
    """
    changes = {name: value for name, value in changes.items() if name != "rollout.devices"}
    changes |= SIZED_AS_A_RUN
    sampling, learning = (rljax.Policy(tiny.config(model, "unused", changes=changes)) for _ in "ab")
    groups = sampling.take(tiny.ROWS)
    for step in range(1, steps + 1):
        sampling.learner.params = jax.tree.map(jax.numpy.copy, learning.params)
        sampling.learner.end_step()
        next_groups = sampling.take(tiny.ROWS)
        ids = [[response.token_ids for response in group.responses] for group in groups]
        rewards = np.array(list(map(worker_rewards.low_ids, ids)), np.float32)
        learning.update(groups, jax.jit(rljax.advantages.lite_ppo)(rewards))
        assert learning.step == step
        groups = next_groups
    return jax.device_get(learning.params)


def add_random_delays(monkeypatch, owner, method, most_seconds):
    original = getattr(owner, method)

    def delayed(*arguments):
        time.sleep(random.random() * most_seconds)
        return original(*arguments)

    monkeypatch.setattr(owner, method, delayed)


@pytest.mark.parametrize(
    ("schedule", "devices"),
    [
        pytest.param("sync", {}, marks=pytest.mark.heavy),
        ("sorted", ONE_AND_ONE),
        *(pytest.param(name, TWO_AND_TWO, marks=pytest.mark.slow) for name in SCHEDULES),
    ],
)
def test_a_run_equals_a_serial_loop_with_delays_on_either_side(
    model, tmp_path, monkeypatch, schedule, devices
):
    changes = {"rollout.schedule": schedule, "rollout.max_staleness": 20, **devices}
    expected = serial_loop(model, changes, steps=4)
    sides = {"sampler": (Engine, "dispatch", 0.05), "learner": (Learner, "gradient", 0.3)}
    for side, reward in zip(sides, (worker_rewards.low_ids, tiny.low_ids), strict=True):
        with monkeypatch.context() as patch:
            add_random_delays(patch, *sides[side])
            history = train(model, tmp_path / side, changes, rewards={"low": reward})
        np.testing.assert_equal(tiny.saved_params(tmp_path / side), expected)
    tiny.assert_same_run(tmp_path / "sampler", tmp_path / "learner")
    assert history[0]["logprob_gap"] < 1e-4
    assert history[1]["logprob_gap"] is None  # No token is from the weights that train.
    if schedule == "sync":
        assert [line["max_staleness"] for line in history] == [0, 1, 1, 1]


def test_the_two_sides_really_run_at_once_on_their_own_devices(model, tmp_path, monkeypatch):
    """Step 2's gradient and step 3's decoding each wait until the other has begun."""
    barrier = threading.Barrier(2, timeout=120)
    devices = {}
    gradient = Learner.gradient
    dispatch = Engine.dispatch

    def meeting_gradient(learner, minibatch):
        devices["learner"] = learner.params["up"].devices()
        if learner.step == 0:
            barrier.wait()
        return gradient(learner, minibatch)

    def meeting_dispatch(engine, max_steps):
        if threading.current_thread().name == "rljax-sampler" and "sampler" not in devices:
            devices["sampler"] = jax.tree.leaves(engine.device.weights)[0].devices()
            barrier.wait()
        return dispatch(engine, max_steps)

    monkeypatch.setattr(Learner, "gradient", meeting_gradient)
    monkeypatch.setattr(Engine, "dispatch", meeting_dispatch)
    (metrics,) = train(model, tmp_path, ONE_AND_ONE | {"steps": 1})
    assert devices == {"learner": {jax.devices()[0]}, "sampler": {jax.devices()[-1]}}
    assert metrics["learner_wait_seconds"] > 0
    assert metrics["sampler_wait_seconds"] >= 0


def test_on_shared_devices_the_next_batch_is_scored_during_the_update(model, tmp_path, monkeypatch):
    """The second batch's reward returns only once the first update has begun."""
    updating = tmp_path / "updating"
    calls = tmp_path / "calls"
    gradient = Learner.gradient

    def waiting_reward(completion_ids):
        with calls.open("a") as file:
            file.write(".")
        while len(calls.read_text()) > 2 and not updating.exists():
            time.sleep(0.01)
        return [len(ids) for ids in completion_ids]

    def announcing_gradient(learner, minibatch):
        deadline = time.monotonic() + 60
        while len(calls.read_text()) <= 2:
            assert time.monotonic() < deadline
            time.sleep(0.01)
        updating.touch()
        return gradient(learner, minibatch)

    monkeypatch.setattr(Learner, "gradient", announcing_gradient)
    history = train(model, tmp_path / "run", {"steps": 2}, rewards=waiting_reward)
    assert [line["reward_failures"] for line in history] == [0, 0]


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("devices", [{}, ONE_AND_ONE], ids=["shared", "split"])
def test_dynamic_samplings_later_rounds_lag_too_and_resume_exactly(model, tmp_path, devices):
    changes = {"rollout.dynamic_sampling": True, **devices}
    history = train(model, tmp_path / "whole", changes, rewards=sometimes_flat)
    assert all(line["staleness"] == 1 for line in history[1:])
    assert history[2]["dropped_groups"] or history[3]["dropped_groups"]
    for steps in (2, 3, 4):
        train(model, tmp_path / "resumed", changes | {"steps": steps}, rewards=sometimes_flat)
    tiny.assert_same_run(tmp_path / "whole", tmp_path / "resumed")


def test_a_checkpoint_holds_the_batch_that_has_been_sampled_ahead(model, tmp_path, monkeypatch):
    train(model, tmp_path, {"steps": 2})
    _, state = Checkpoints(tmp_path / "checkpoints").load(2, {})
    assert state["in_flight"]["chosen"] == [4, 5]
    assert "sampler_params" not in state

    policy = rljax.Policy(tiny.config(model, "unused", changes=ASYNCHRONOUS))
    policy.restore(tmp_path)
    monkeypatch.setattr(Engine, "dispatch", None)
    groups = policy.take(tiny.ROWS)
    assert {int(response.versions[0]) for group in groups for response in group.responses} == {1}


def fail_once(monkeypatch, owner, method, should_fail, fail):
    original = getattr(owner, method)
    failures = []

    def failing(instance, *arguments):
        if not failures and should_fail(instance):
            failures.append(None)
            fail()
        return original(instance, *arguments)

    monkeypatch.setattr(owner, method, failing)


def raise_error():
    raise rljax.RljaxError("It broke.")


def send_sigterm():
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(0.2)  # Only the main thread can handle it.


@pytest.mark.parametrize(
    ("devices", "side", "fail", "saved_step"),
    [
        (ONE_AND_ONE, "sampler", raise_error, 3),
        (ONE_AND_ONE, "sampler", send_sigterm, 3),
        (ONE_AND_ONE, "learner", raise_error, 2),
        ({}, "sampler", raise_error, 2),
    ],
)
def test_a_fault_on_either_side_stops_both_and_loses_no_finished_step(
    model, tmp_path, monkeypatch, devices, side, fail, saved_step
):
    """The fault comes while step 3 trains, and while step 4's batch is being sampled."""
    changes = {"rollout.schedule": "sorted", "rollout.cohort_batches": 1, "steps": 5, **devices}
    train(model, tmp_path / "whole", changes)
    with monkeypatch.context() as patch:
        if side == "sampler":
            fail_once(patch, Scheduler, "dispatch", lambda scheduler: scheduler.version == 3, fail)
        else:
            fail_once(patch, Learner, "gradient", lambda learner: learner.step == 2, fail)
        with pytest.raises(rljax.RljaxError if fail is raise_error else SystemExit):
            train(model, tmp_path / "stopped", changes)
    for thread in threading.enumerate():
        if thread.name == "rljax-sampler":
            thread.join(5)
            assert not thread.is_alive()
    checkpoints = Checkpoints(tmp_path / "stopped/checkpoints")
    assert checkpoints.steps() == [saved_step]
    assert ("sampler_params" in checkpoints.load(saved_step, {})[1]) == (saved_step == 3)
    train(model, tmp_path / "stopped", changes)
    tiny.assert_same_run(tmp_path / "whole", tmp_path / "stopped")


# It kills itself at a random moment within 0.4 s of its first step's end.
KILLED_RUN = """
import json, os, random, signal, sys, threading
import rljax
from tests import tiny
from tests.training import test_asynchronous as tests
model, workdir, changes, seed = json.loads(sys.argv[1])
config = tiny.config(model, workdir, changes=tests.ASYNCHRONOUS | changes)
for metrics in rljax.Trainer(config, data=tiny.ROWS, rewards=tiny.low_ids):
    delay = random.Random(seed).random() * 0.4
    threading.Timer(delay, os.kill, [os.getpid(), signal.SIGKILL]).start()
"""


@pytest.mark.slow
@pytest.mark.parametrize("schedule", SCHEDULES)
def test_kills_at_random_moments_change_nothing(model, tmp_path, schedule):
    kills = int(os.environ.get("RLJAX_TEST_KILLS", 2))
    changes = TWO_AND_TWO | {"rollout.schedule": schedule, "checkpoint.every": 1}
    changes["steps"] = 6 * kills
    train(model, tmp_path / "whole", changes)
    for seed in range(kills):
        arguments = json.dumps([str(model), str(tmp_path / "killed"), changes, f"{schedule}{seed}"])
        killed = processes.run("-c", KILLED_RUN, arguments, cwd=processes.ROOT)
        assert killed.returncode == -signal.SIGKILL
    train(model, tmp_path / "killed", changes)
    tiny.assert_same_run(tmp_path / "whole", tmp_path / "killed")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("recipe", "changes"),
    [
        ("ppo", {"lora.rank": 2, "advantage.kl_penalty": 0.1, "rollout.dynamic_sampling": True}),
        ("ulorl", {"data.curriculum": "examples/sometimes_solved.py:SometimesSolved"}),
        ("sorted_rl_on_policy", {"rollout.max_staleness": 1, "model.dtype": "bfloat16"}),
    ],
)
def test_split_devices_give_what_shared_ones_do_with_evaluations_and_a_resume(
    model, tmp_path, monkeypatch, recipe, changes
):
    monkeypatch.chdir(processes.ROOT)
    changes = changes | {"eval.every": 2}
    train(model, tmp_path / "shared", changes, recipe, eval_data=["7 + 8"])
    for steps in (2, 4):
        split = changes | ONE_AND_ONE | {"steps": steps}
        train(model, tmp_path / "split", split, recipe, eval_data=["7 + 8"])
    tiny.assert_same_run(tmp_path / "shared", tmp_path / "split")


def test_the_example_loop_trains_as_a_run_does_across_a_resume(model, tmp_path):
    def reward(completions, answer):
        return [len(text) % 3 for text in completions]

    loop = runpy.run_path(f"{processes.ROOT}/examples/overlapped_loop.py")["train"]
    for steps in (2, 4):
        changes = ONE_AND_ONE | SIZED_AS_A_RUN | {"steps": steps}
        loop(tiny.config(model, tmp_path / "loop", changes=changes), tiny.ROWS, reward)
    in_process = rljax.rewards.in_process(reward)
    train(model, tmp_path / "run", {"advantage.estimator": "grpo"}, rewards=in_process)
    np.testing.assert_equal(*(tiny.saved_params(tmp_path / name) for name in ("loop", "run")))


def test_a_policy_says_how_to_use_the_setting(model):
    policy = rljax.Policy(tiny.config(model, "unused", changes=ASYNCHRONOUS))
    with pytest.warns(UserWarning, match="For rollout.asynchronous to apply, use `take`"):
        policy.update(policy.sample(["a"]), [[1, 0, 0, -1]])
    policy.take(tiny.ROWS)
    policy.sample_ahead()
    with pytest.raises(rljax.RljaxError, match="Call `update` before `take`"):
        policy.take(tiny.ROWS)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"rollout.max_staleness": 0}, "makes every token one step old. Set it to 1"),
        ({"rollout.devices": 99}, "leaves none of the .* to train"),
        ({"rollout.devices": 2, "mesh.fsdp": 4}, "doesn't divide the"),
        ({"rollout.engine": "json:loads"}, "needs the learner's own weights and devices"),
    ],
)
def test_what_cannot_overlap_is_refused(model, tmp_path, changes, message):
    with pytest.raises(rljax.RljaxError, match=message):
        train(model, tmp_path, changes)


def test_the_plan_sizes_both_sides_and_suggests_a_split(tmp_path, capsys):
    folder = shapes.write_config("Qwen/Qwen3-4B-Base", tmp_path)
    tiny.write_tokenizer(folder)

    def plan(**fields):
        flags = [f"--config.rollout.{name}={value}" for name, value in fields.items()]
        flags += [f"--config.model.name={folder}", "--config.rollout.asynchronous"]
        assert (
            cli.main(["plan", "--config=lite_ppo", "--accelerator=h100", "--count=8", *flags]) == 0
        )
        return capsys.readouterr().out

    def suggested(text):
        return int(text.partition("the best split is --config.rollout.devices=")[2].split()[0])

    long = plan(devices=4, prompts=16, max_new_tokens=8192)
    rows = {line.split()[0]: line.split()[1:] for line in long.splitlines() if line}
    weights = 4.02e9 / 2**30
    # Each sampling device has a quarter of the copy that was sent, and a whole one to decode with.
    expected = [2 * weights / 4 + 2 * weights, 4 * weights / 4]
    assert list(map(float, rows["weights"])) == pytest.approx(expected, rel=0.01)
    assert list(map(float, rows["optimizer"])) == pytest.approx([0, 8 * weights / 4], rel=0.01)
    assert "It fits" in long
    assert "several hosts" not in long  # One host holds eight GPUs.
    assert suggested(long) > suggested(plan(prompts=512, max_new_tokens=128))


def test_the_flags_of_a_suggested_split_are_ones_that_a_run_takes(tmp_path, capsys):
    model = shapes.write_config("Qwen/Qwen3-4B-Base", tmp_path)
    command = ["plan", "--config=lite_ppo", f"--config.model.name={model}"]
    command += ["--accelerator=h100", "--count=16", "--config.rollout.max_new_tokens=2048"]
    command += ["--config.hosts.count=4", "--config.hosts.coordinator=127.0.0.1:1"]
    assert cli.main([*command, "--config.rollout.devices=6"]) == 1
    assert "Make it a multiple of 4" in capsys.readouterr().err

    command += ["--config.rollout.devices=2", "--config.mesh.fsdp=14", "--config.hosts.count=2"]
    assert cli.main(command) == 0
    flags = re.search("the best split is (.*)", capsys.readouterr().out)[1].split()
    assert flags[0] != "--config.rollout.devices=2" and "--config.rollout.asynchronous" in flags
    assert cli.main([*command, *flags]) == 0
    printed = capsys.readouterr().out
    assert "on 16 × h100" in printed and "It fits" in printed


@pytest.mark.parametrize("devices", ["--accelerator=v5p --count=8", "--accelerator=h100 --count=9"])
def test_the_plan_warns_that_a_split_may_span_hosts(model, capsys, devices):
    command = ["plan", "--config=lite_ppo", f"--config.model.name={model}", *devices.split()]
    command += ["--config.rollout.asynchronous", "--config.rollout.max_new_tokens=16"]
    assert cli.main(command) == 0
    assert "If the devices are on several hosts" in capsys.readouterr().out


def test_the_plan_suggests_no_split_for_supervised_training(model, capsys):
    command = ["plan", "--config=sft", f"--config.model.name={model}", "--count=4"]
    command.append("--config.rollout.max_new_tokens=64")
    assert cli.main([*command, "--config.rollout.asynchronous"]) == 0
    assert "split" not in capsys.readouterr().out


@pytest.mark.parametrize(
    ("waits", "advice"),
    [
        ((6, 0, 0), "Give the sampler more devices"),
        ((0, 6, 0), "Give the learner more devices"),
        ((0, 6, 5), "raise scoring.workers"),
        ((1, 0, 0), None),
    ],
)
def test_the_report_says_which_side_needs_more_devices(waits, advice):
    names = ("learner_wait_seconds", "sampler_wait_seconds", "reward_seconds")
    line = {"step_seconds": 10, **dict(zip(names, waits, strict=True))}
    history = [line | {"step": step} for step in range(1, 5)]
    run = RunRecord("run", ASYNCHRONOUS | ONE_AND_ONE, history, samples={}, is_float32=True)
    assert [advice in warning for warning in alarms.report_warnings(run)] == (
        [True] if advice else []
    )


@pytest.mark.heavy
def test_a_loop_on_shared_devices_can_be_run_again_after_ctrl_c(model, monkeypatch):
    def loop(policy):
        while policy.step < 3:
            groups = policy.take(tiny.ROWS)
            policy.update(groups, [[1, 0, 0, -1]] * 2)
        return policy.params

    def interrupt():
        raise KeyboardInterrupt

    config = tiny.config(model, "unused", changes=ASYNCHRONOUS)
    expected = loop(rljax.Policy(config))
    policy = rljax.Policy(config)
    fail_once(
        monkeypatch, Scheduler, "dispatch", lambda scheduler: scheduler.version == 2, interrupt
    )
    with pytest.raises(KeyboardInterrupt):
        loop(policy)
    assert policy.step == 1
    jax.tree.map(np.testing.assert_array_equal, loop(policy), expected)
