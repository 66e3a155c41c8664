"""The estimators for one reward, against worked values and plain loops."""

import statistics

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding, PartitionSpec
from numpy.testing import assert_allclose, assert_array_equal

from rljax import advantages

GROUP_CENTRED = [advantages.grpo, advantages.lite_ppo, advantages.dr_grpo, advantages.rloo]


def present(values):
    return [float(value) for value in np.ravel(values) if not np.isnan(value)]


def std_with_eps(values):
    return (statistics.stdev(values) if len(values) > 1 else 0) + 1e-6


def plain_advantages(name, rewards, lengths):
    tokens = present(np.repeat(rewards.ravel(), lengths.ravel()))
    result = np.zeros(rewards.shape)
    for (p, g), reward in np.ndenumerate(rewards):
        if np.isnan(reward):
            continue
        centred = reward - statistics.mean(present(rewards[p]))
        others = present(np.delete(rewards[p], g))
        result[p, g] = {
            "grpo": centred / std_with_eps(present(rewards[p])),
            "lite_ppo": centred / std_with_eps(present(rewards)),
            "dr_grpo": centred,
            "rloo": reward - statistics.mean(others) if others else 0,
            "reinforce_pp": (reward - statistics.mean(tokens)) / std_with_eps(tokens),
        }[name]
    return result


@pytest.mark.parametrize("name", ["grpo", "lite_ppo", "dr_grpo", "rloo", "reinforce_pp"])
def test_matches_a_plain_loop(name):
    for seed in range(30):
        rng = np.random.default_rng(seed)
        shape = [(4, 6), (3, 1), (1, 5)][seed % 3]
        rewards = rng.integers(0, 2, shape) if seed % 2 else rng.normal(3, 10, shape)
        rewards = np.where(rng.random(shape) < 0.2, np.nan, rewards).astype(np.float32)
        lengths = rng.integers(1, 9, shape)
        arguments = (rewards, lengths) if name == "reinforce_pp" else (rewards,)
        expected = plain_advantages(name, rewards.astype(float), lengths)
        assert_allclose(getattr(advantages, name)(*arguments), expected, atol=2e-5)


def test_lite_ppo_worked_value():
    expected = [[1.4031, -0.4677, -0.4677, -0.4677], [0.4677, 0.4677, 0.4677, -1.4031]]
    assert_allclose(advantages.lite_ppo([[1, 0, 0, 0], [1, 1, 1, 0]]), expected, atol=1e-4)


def test_batch_centring():
    result = advantages.normalize([[1, 2], [3, 6]], center="batch", scale="none")
    assert_allclose(result, [[-2, -1], [0, 3]])


@pytest.mark.parametrize("function", GROUP_CENTRED)
@pytest.mark.parametrize("size", [1, 3, 7, 8])
def test_equal_rewards_give_exactly_zero(function, size):
    rewards = np.array([[0.7], [1e6 / 3], [-0.1]]).repeat(size, axis=1)
    assert_array_equal(jax.jit(function)(rewards), 0)


def test_statistics_are_float32():
    assert_allclose(advantages.grpo([[256, 256, 256, 257]]), [[-0.5, -0.5, -0.5, 1.5]], atol=1e-5)
    result = advantages.grpo(jnp.array([[256, 256, 256, 258]], jnp.bfloat16))
    assert result.dtype == jnp.float32
    assert_allclose(result, [[-0.5, -0.5, -0.5, 1.5]], atol=1e-5)


def test_a_missing_reward_is_not_zero():
    assert_allclose(advantages.grpo([[-1, -3, None]]), [[0.7071, -0.7071, 0]], atol=1e-4)


@pytest.mark.parametrize("function", GROUP_CENTRED)
def test_vmap_and_grad(function):
    rewards = jnp.array([[1, 1, 1], [0, 2, jnp.nan], [jnp.nan] * 3])
    stacked = jax.vmap(function)(jnp.stack([rewards, -rewards]))
    assert_allclose(stacked, [function(rewards), -function(rewards)], atol=1e-6)
    assert np.isfinite(jax.grad(lambda r: jnp.sum(function(r) * jnp.arange(3)))(rewards)).all()


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("function", [*GROUP_CENTRED, lambda r: advantages.reinforce_pp(r, r * r)])
def test_statistics_cover_all_shards(function, axis_type):
    rewards = np.random.default_rng(0).normal(size=(4, 3)).astype(np.float32)
    expected = function(rewards)
    mesh = jax.make_mesh((4,), ("data",), axis_types=(axis_type,))
    with jax.set_mesh(mesh):
        sharded = jax.device_put(rewards, NamedSharding(mesh, PartitionSpec("data")))
        assert_allclose(jax.jit(function)(sharded), expected, atol=1e-5)


def test_bad_arguments():
    with pytest.raises(ValueError, match=r"\[P, G\]"):
        advantages.grpo([1, 0])
    with pytest.raises(ValueError, match="scale"):
        advantages.normalize([[1, 0]], scale="std")
