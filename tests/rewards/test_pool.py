"""RewardPool: worker processes, their failures and their time-outs."""

import asyncio
import math
import os
import subprocess
import sys
import threading
import time

import pytest

from rljax.errors import RljaxError
from rljax.rewards import in_process, math_answer
from rljax.rewards.workers import RewardPool, Scores


@pytest.fixture
def pool_of():
    pools = []

    def make(function, workers=1, timeout=30):
        pools.append(RewardPool({"mine": function}, workers=workers, timeout=timeout))
        return pools[-1]

    yield make
    for pool in pools:
        pool.close()


def submit(pool, *completions):
    return pool.submit("mine", {"completions": list(completions)})


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def all_ended(process_ids):
    command = ["ps", "-o", "stat=", "-p", ",".join(process_ids)]
    states = subprocess.run(command, capture_output=True, text=True).stdout.split()
    return all(state.startswith("Z") for state in states)


def unreliable(log):
    """Returns a reward that raises, dies or hangs when a completion says so.

    A call that hangs first logs the process ids of its worker and of a child.
    """

    def function(completions):
        if "raise" in completions:
            raise ValueError("unreadable")
        if "die" in completions:
            os._exit(3)
        if "hang" in completions:
            child = subprocess.Popen(["sleep", "600"])
            with log.open("a") as file:
                file.write(f"{os.getpid()} {child.pid}\n")
            time.sleep(600)
        return [len(completions)] * len(completions)

    return function


def test_a_call_takes_the_whole_group_in_another_process(pool_of):
    async def function(completions):
        print("noise")
        await asyncio.sleep(0)
        return [len(completions), os.getpid(), "jax" in sys.modules, None]

    scores = submit(pool_of(function), *"abcd").result()
    size, process_id, has_jax, missing = scores.values
    assert (size, has_jax, scores.failures, scores.error) == (4, False, 0, None)
    assert process_id != os.getpid() and math.isnan(missing)


def test_workers_use_the_cpu_and_are_out_of_the_terminals_reach(pool_of, monkeypatch):
    monkeypatch.setenv("JAX_PLATFORMS", "tpu")
    pool = pool_of(lambda: [os.environ["JAX_PLATFORMS"] == "cpu", os.getpgrp() == os.getpid()])
    assert submit(pool, "a", "b").result().values == [1, 1]


@pytest.mark.parametrize(
    ("bad", "message"), [("raise", "ValueError: unreadable"), ("die", "exit status 3")]
)
def test_a_failure_costs_only_its_own_response(pool_of, tmp_path, bad, message):
    scores = submit(pool_of(unreliable(tmp_path / "log")), bad, "fine").result()
    assert math.isnan(scores.values[0]) and scores.values[1] == 1
    assert scores.failures == 1 and message in scores.error


def test_a_hung_call_is_killed_with_its_children(pool_of, tmp_path):
    pool = pool_of(unreliable(tmp_path / "log"), timeout=1)
    scores = submit(pool, "fine", "raise", "hang", "fine").result()
    assert scores.values == pytest.approx([1, math.nan, math.nan, 1], nan_ok=True)
    assert scores.failures == 2 and "Timed out after 1 s" in scores.error
    wait_until(lambda: all_ended((tmp_path / "log").read_text().split()))


def test_a_function_that_keeps_timing_out_is_not_waited_for(pool_of, tmp_path):
    pool = pool_of(unreliable(tmp_path / "log"), workers=2, timeout=0.2)
    futures = [submit(pool, *["hang"] * 8) for _ in range(20)]
    with pytest.raises(RljaxError, match=r"'mine' timed out after 0.2 s.*scoring\.timeout"):
        futures[-1].result()
    # A group hangs once as a whole, and then once for each response: 180 calls for all 20 groups.
    # At worst the pool stops after one group's 9 calls, and 2 more in each of the two workers.
    hung_calls = len((tmp_path / "log").read_text().splitlines())
    assert hung_calls <= 9 + 2 * 2


def test_close_ends_hung_calls_and_waiting_ones(pool_of, tmp_path):
    log = tmp_path / "log"
    log.touch()
    pool = pool_of(unreliable(log), workers=2, timeout=600)
    *running, waiting = [submit(pool, "hang") for _ in range(3)]
    wait_until(lambda: len(log.read_text().split()) == 4)
    pool.close()
    assert waiting.cancelled() and all(future.exception(0) for future in running)
    wait_until(lambda: all_ended(log.read_text().split()))


def test_the_wrong_number_of_scores_raises_instead_of_scoring_nan(pool_of):
    with pytest.raises(RljaxError, match=r"'mine'.*4 responses"):
        submit(pool_of(lambda: [1.0]), *"abcd").result()


def unpickled_by(*reduce_value):
    """Returns a reward whose unpickling calls a function, given with its arguments."""

    class Reward:
        def __call__(self): ...

        def __reduce__(self):
            return reduce_value

    return Reward()


def test_loading_is_not_timed(pool_of):
    def load_slowly():
        time.sleep(1.5)
        return lambda: [1]

    slow = unpickled_by(load_slowly, ())
    assert submit(pool_of(slow, timeout=1), "a").result() == Scores([1], 0)


def test_a_function_that_cannot_be_sent_to_a_worker_suggests_in_process(pool_of):
    lock = threading.Lock()
    with pytest.raises(RljaxError, match=r"'mine'.*in_process"):
        pool_of(lambda: [lock.locked()])
    with pytest.raises(RljaxError, match=r"'mine'.*in_process"):
        submit(pool_of(unpickled_by(int, ("not a number",))), "a").result()


def test_in_process_functions_run_in_order_on_the_callers_thread(pool_of):
    calls = []

    @in_process
    def function(completions):
        calls.append((completions, threading.current_thread()))
        return [1 / number for number in completions]

    pool = pool_of(function)
    assert submit(pool, 1, 2).result(0) == Scores([1, 0.5], 0)
    scores = submit(pool, 0, 4).result(0)
    assert scores.failures == 1 and "ZeroDivisionError" in scores.error
    here = threading.current_thread()
    assert calls == [([1, 2], here), ([0, 4], here), ([0], here), ([4], here)]


def test_the_math_grader_works_in_a_worker_and_its_start_is_not_timed(pool_of):
    pool = pool_of(lambda completions: math_answer(completions, [r"\sqrt{4}"]), timeout=0.5)
    assert submit(pool, r"\boxed{2}").result() == Scores([1], 0)


SCRIPT = """
import os
from rljax.rewards.workers import RewardPool

def spin():
    print(os.getpid())
    sum(range(10**15))  # Never releases the GIL.

RewardPool({"spin": spin}, workers=1, timeout=600).submit("spin", {"completions": [""]}).result()
"""


def test_workers_die_with_a_script_that_has_no_main_guard(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, tmp_path / "script.py"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=environment) as trainer:
        worker = str(int(trainer.stdout.readline()))
        alive = not all_ended([worker])
        trainer.kill()
    assert alive
    wait_until(lambda: all_ended([worker]))
