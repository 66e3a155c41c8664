"""They run on four devices, and again on eight in a process of their own."""

import dataclasses
import os
import re
import subprocess
import sys

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

from rljax.config.fields import Config, LearnerConfig, RolloutConfig
from rljax.devices import hardware, sharding
from rljax.learner.targets import TrainingTargets
from rljax.rollout import forward_passes, placement
from rljax.rollout.capacity import Capacity
from rljax.rollout.engine import Engine
from rljax.rollout.sampling import SamplingParams
from rljax.rollout.scheduler import Scheduler
from rljax.trajectories import Prompt
from tests import tiny

# The training mesh, and the one that rollouts take when memory is as short as that needs.
MESHES = {
    4: [
        ("llama", (1, 4, 1), (4, 1, 1)),
        ("llama", (1, 1, 4), (2, 1, 2)),
        ("qwen2", (1, 4, 1), (1, 1, 4)),
        ("qwen3_moe", (1, 2, 2), (1, 1, 4)),
    ],
    8: [
        ("llama", (1, 8, 1), (1, 1, 8)),
        ("llama", (1, 1, 8), (8, 1, 1)),
        ("llama", (2, 2, 2), (2, 1, 4)),
        ("qwen3_moe", (1, 2, 4), (4, 1, 2)),
    ],
}[jax.device_count()]
HEADS = {"num_attention_heads": 8, "num_key_value_heads": 8, "head_dim": 6}
CONFIG = Config(
    rollout=RolloutConfig(prompts=3, group_size=3, max_new_tokens=12), learner=LearnerConfig(32)
)


def step(folder, mesh, rollout_mesh=(1, 1, 1)):
    spec, params = tiny.load(folder, mesh)
    wanted = dataclasses.replace(spec, mesh=sharding.reshape_mesh(spec.mesh, rollout_mesh))
    free = 2 * placement.Placement(wanted, unstacked=True).copied_bytes + 1
    held = hardware.USABLE_SHARE * spec.hardware.memory_bytes - free
    engine = Capacity(
        spec, SamplingParams(), tiny.END_TOKENS, slots=7, max_length=20, held_bytes=held
    )
    assert engine.spec.mesh.axis_sizes == rollout_mesh
    sampler = Engine(engine, (0,))
    sampler.load(params)
    prompts = (Prompt(0, 0, list(range(10, 10 + size))) for size in (1, 4, 8))
    groups = Scheduler(CONFIG.rollout, sampler, lambda *_: next(prompts)).next_batch(3)
    advantages = np.linspace(-1, 2, 9).reshape(3, 3)
    learner = tiny.learner(spec, CONFIG, params, 8)
    grads, stats = learner.gradient(
        tiny.minibatch(learner, groups, TrainingTargets(advantages, *[advantages < 9] * 2))
    )
    return (
        [list(r.token_ids) for g in groups for r in g.responses],
        stats.loss,
        grads,
        learner,
        sampler,
    )


@pytest.mark.parametrize(("family", "mesh", "rollout_mesh"), MESHES)
def test_a_mesh_gives_the_one_device_step_from_shares_of_its_state(
    tmp_path, monkeypatch, family, mesh, rollout_mesh
):
    folder = tiny.write_model(tmp_path, family, **HEADS)
    tokens, loss, grads, *_ = step(folder, (1, 1, 1))
    decode, compiled = forward_passes.decode, []

    def spy(*arguments):
        compiled[:] = compiled or [decode.lower(*arguments).compile()]
        return compiled[0](*arguments[2:])

    monkeypatch.setattr(forward_passes, "decode", spy)
    sharded_tokens, sharded_loss, sharded_grads, learner, sampler = step(folder, mesh, rollout_mesh)
    assert sharded_tokens == tokens
    assert_allclose(sharded_loss, loss, rtol=1e-5)
    jax.tree.map(lambda x, y: assert_allclose(x, y, atol=1e-5), sharded_grads, grads)

    def share(x):
        return x.size / max(shard.data.size for shard in x.addressable_shards)

    state = learner.optimizer_state
    moments = ({name: state[f"1-0-{moment}-{name}"] for name in grads} for moment in ("mu", "nu"))
    for tree in (learner.params, *moments, sharded_grads):
        matrices = [x for name, x in tree.items() if x.ndim > 2 and name != "router"] + [
            tree["embedding"]
        ]
        assert set(map(share, matrices)) == {mesh[1] * mesh[2]}
    assert set(map(share, jax.tree.leaves(sampler.device.pool))) == {jax.device_count()}

    # Only the cache ends in [head_dim, page_tokens], or the reverse.
    lines = compiled[0].as_text().splitlines()
    sent = [line for line in lines if re.search(r" (all-\w+|collective-permute)(-\w+)?\(", line)]
    page = re.compile(r"\[[\d,]*,(6,64|64,6)\]")
    assert sent and any(map(page.search, lines)) and not any(map(page.search, sent))


@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_weights_that_the_heads_cannot_split_enough_are_split_further(tmp_path, family):
    folder = tiny.write_model(tmp_path, family)
    tokens, *_, sampler = step(folder, (1, 4, 1), (1, 2, 2))
    assert tokens == step(folder, (1, 1, 1))[0]
    shared, layers = sampler.device.weights
    largest = layers[0]["expert_up"] if layers else shared["up"]
    assert largest.addressable_shards[0].data.size == largest.size // 4


@pytest.mark.slow
def test_the_same_on_eight_devices():
    command = [sys.executable, "-m", "pytest", "-q", "-m", "not slow", __file__]
    result = subprocess.run(
        command, env=os.environ | {"RLJAX_TEST_DEVICES": "8"}, capture_output=True, text=True
    )
    assert "6 passed" in result.stdout and result.returncode == 0, result.stdout[-3000:]
