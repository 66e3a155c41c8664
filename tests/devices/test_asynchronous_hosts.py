"""Asynchronous rollouts and episodes on two hosts, each of which trains and samples on a device."""

import contextlib
import json
import os
import signal
import socket
from functools import partial

import jax
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import rljax
from rljax.config.fields import HostsConfig
from rljax.devices import hosts, sharding
from rljax.rollout.scheduler import Scheduler
from tests import processes, tiny, worker_rewards
from tests.tools import test_training as episodes
from tests.tools.scripted import echo
from tests.training.test_asynchronous import ASYNCHRONOUS, TWO_AND_TWO

pytestmark = pytest.mark.slow

ON_A_HOST = """
import json, sys
from tests.devices import test_asynchronous_hosts as tests
getattr(tests, sys.argv[1])(*json.loads(sys.argv[2]))
"""


class Counter:
    """An environment whose opening differs between rows, and that a checkpoint can hold."""

    def reset(self, answer):
        self.heard = 0
        print("reset an environment")
        return "!" * (int(answer) % 3)

    def respond(self, text):
        self.heard += 1
        return "More." if self.heard < 2 else None

    def __getstate__(self):
        return {"heard": self.heard}

    def __setstate__(self, state):
        self.heard = state["heard"]


def heard(environments, completion_ids):
    """Reads the environments, which exist only on the host that ran their group."""
    pairs = zip(environments, completion_ids, strict=True)
    return [environment.heard + len(ids) / 10 for environment, ids in pairs]


def train(kind, model, workdir, changes=None):
    changes = ASYNCHRONOUS | TWO_AND_TWO | (changes or {})
    if kind == "plain":
        config = tiny.config(model, workdir, "sorted_rl", changes)
        return rljax.train(config, data=tiny.ROWS, rewards=worker_rewards.low_ids)
    config = tiny.config(model, workdir, changes=changes | episodes.SIZES)
    return rljax.train(
        config,
        data=tiny.ROWS,
        rewards=rljax.rewards.in_process(heard),
        tools=[rljax.rewards.in_process(echo)],
        environment_factory=Counter,
        parser=episodes.parser,
    )


def train_on_a_host(kind, model, workdir, flags):
    """Trains until the second host gets SIGTERM, in sampling the third batch. Then it resumes."""
    dispatch = Scheduler.dispatch

    def signalling_dispatch(scheduler, max_steps):
        if scheduler.version >= 2 and jax.process_index() == 1:
            Scheduler.dispatch = dispatch
            os.kill(os.getpid(), signal.SIGTERM)
        dispatch(scheduler, max_steps)

    Scheduler.dispatch = signalling_dispatch
    with pytest.raises(SystemExit):
        train(kind, model, workdir, flags)
    train(kind, model, workdir, flags)
    jax.distributed.shutdown()


def alternate_messages_and_sampler_programs(flags):
    """Follows each message or fetch, which all devices carry, with a collective of the samplers."""
    hosts.connect(HostsConfig(**{name.removeprefix("hosts."): flags[name] for name in flags}))
    mesh = Mesh(sharding.split_devices(2)[1], ("hosts",))
    numbers = np.arange(512)
    split = jax.device_put(numbers, NamedSharding(mesh, PartitionSpec("hosts")))
    gather = jax.jit(lambda array: array, out_shardings=sharding.replicated(mesh))
    everywhere = NamedSharding(Mesh(jax.devices(), ("devices",)), PartitionSpec("devices"))
    scores = jax.device_put(-numbers, everywhere)
    for _ in range(500):
        assert hosts.is_true_on_any(jax.process_index() == 1)
        np.testing.assert_array_equal(gather(split), numbers)
        np.testing.assert_array_equal(hosts.fetch(scores), -numbers)
        np.testing.assert_array_equal(gather(split), numbers)
    jax.distributed.shutdown()


def run_on_two_hosts(function, *arguments):
    """Calls a function of this file with the arguments and each host's flags. Returns the logs."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    with contextlib.ExitStack() as stack:
        running = []
        for index in range(2):
            flags = {"hosts.coordinator": address, "hosts.count": 2, "hosts.index": index}
            command = "-c", ON_A_HOST, function.__name__, json.dumps([*arguments, flags])
            environment = {"JAX_NUM_CPU_DEVICES": "2"}
            process = processes.Process(*command, cwd=processes.ROOT, env=environment)
            running.append(stack.enter_context(process))
        statuses = [process.wait(300) for process in running]
        outputs = [process.output for process in running]
    assert statuses == [0, 0], "\n".join(outputs)
    return outputs


def train_on_two_hosts(kind, model, workdir):
    """Returns each host's output."""
    outputs = run_on_two_hosts(train_on_a_host, kind, str(model), str(workdir))
    assert all("Stopped after step" in output for output in outputs)
    return outputs


def test_a_program_of_the_sampler_never_overtakes_a_message():
    run_on_two_hosts(alternate_messages_and_sampler_programs)


def test_two_hosts_equal_one_bit_for_bit_across_a_stop(model, tmp_path):
    train("plain", model, tmp_path / "one")
    train_on_two_hosts("plain", model, tmp_path / "two")
    tiny.assert_same_run(tmp_path / "one", tmp_path / "two")


def test_two_hosts_share_the_episodes_and_match_one(tmp_path):
    model = tiny.write_model(tmp_path / "model")
    tiny.write_tokenizer(model, template=episodes.TEMPLATE)
    history = train("episodes", model, tmp_path / "one")
    assert all(line["calls"] > 0 for line in history)
    assert any(line["turns"] > 1 for line in history)
    outputs = train_on_two_hosts("episodes", model, tmp_path / "two")
    assert all(output.count("reset an environment") > 16 for output in outputs)

    # The order in which tools answer decides which rows decode together, and so the rounding.
    timing = {"decode_steps", "bubble_ratio", "reprefilled_tokens"}
    histories = (tiny.untimed_metrics(tmp_path / name) for name in ("two", "one"))
    for lines in zip(*histories, strict=True):
        found, expected = ({name: line[name] for name in line.keys() - timing} for line in lines)
        tiny.assert_close_metrics(found, expected, rel=1e-3, abs=1e-4)
    weights = (tiny.saved_params(tmp_path / name) for name in ("two", "one"))
    jax.tree.map(partial(np.testing.assert_allclose, atol=2e-4), *weights)
