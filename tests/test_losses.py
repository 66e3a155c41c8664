"""The policy losses and their aggregations, against worked values and plain loops."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding, PartitionSpec
from numpy.testing import assert_allclose, assert_array_equal

from rljax import losses

TERMS = {
    "ppo": lambda new, old, a, mask: losses.ppo_clip(new, old, a),
    "dual": lambda new, old, a, mask: losses.ppo_clip(new, old, a, clip_high=0.28, dual_clip=3),
    "gspo": lambda new, old, a, mask: losses.gspo(new, old, a, mask, clip_low=0.1, clip_high=0.2),
    "cispo": lambda new, old, a, mask: losses.cispo(new, old, a, clip_low=0.5, clip_high=1.0),
    "k1": lambda new, old, a, mask: losses.kl(new, old, "k1"),
    "k2": lambda new, old, a, mask: losses.kl(new, old, "k2"),
    "k3": lambda new, old, a, mask: losses.kl(new, old),
}


def random_batch(seed):
    rng = np.random.default_rng(seed)
    new, old = -rng.exponential(1, (2, 4, 6)).astype(np.float32)
    mask = np.arange(6) < rng.integers(0, 7, (4, 1))
    return new, old, rng.normal(size=4).astype(np.float32), mask


def scalar_loss(name, mode="token"):
    def loss(new, old, advantages, mask):
        return losses.aggregate(TERMS[name](new, old, advantages, mask), mask, mode, max_length=8)

    return loss


def plain_loss(name, mode, new, old, advantages, mask):
    rows = []
    for b, a in enumerate(advantages):
        differences = (new[b] - old[b])[mask[b]]
        row = []
        for logprob, d in zip(new[b], differences, strict=False):
            ratio = math.exp(d)
            sequence_ratio = math.exp(differences.mean())
            clip_higher = -min(ratio * a, np.clip(ratio, 0.8, 1.28) * a)
            row.append(
                {
                    "ppo": -min(ratio * a, np.clip(ratio, 0.8, 1.2) * a),
                    "dual": min(clip_higher, -3 * a) if a < 0 else clip_higher,
                    "gspo": -min(sequence_ratio * a, np.clip(sequence_ratio, 0.9, 1.2) * a),
                    "cispo": -np.clip(ratio, 0.5, 2) * a * logprob,
                    "k1": d,
                    "k2": d * d / 2,
                    "k3": math.exp(-d) + d - 1,
                }[name]
            )
        if row:
            rows.append(row)
    if mode == "sequence":
        return np.mean([np.mean(row) for row in rows])
    return sum(map(sum, rows)) / (sum(map(len, rows)) if mode == "token" else len(rows) * 8)


@pytest.mark.parametrize("mode", losses.AGGREGATIONS)
@pytest.mark.parametrize("name", TERMS)
def test_matches_a_plain_loop(name, mode):
    loss = jax.jit(scalar_loss(name, mode))
    for batch in map(random_batch, range(20)):
        assert_allclose(loss(*batch), plain_loss(name, mode, *batch), rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("name", ["ppo", "dual", "gspo", "k3"])
def test_gradient_matches_finite_differences(name):
    gradient = jax.jit(jax.grad(scalar_loss(name, "sequence")))
    for new, *rest in map(random_batch, range(10)):
        direction = np.random.default_rng(0).normal(size=new.shape)
        up, down = (plain_loss(name, "sequence", new + h * direction, *rest) for h in (1e-4, -1e-4))
        slope = np.sum(gradient(new, *rest) * direction)
        assert_allclose(slope, (up - down) / 2e-4, rtol=5e-3, atol=2e-3)


def test_cispo_keeps_the_gradient_of_a_clipped_token():
    gradient = jax.grad(lambda new: losses.cispo(new, [[-9.0, -1.0]], [2.0]).sum())
    assert_allclose(gradient(jnp.array([[-1.0, -1.0]])), [[-10, -2]])


@pytest.mark.parametrize(
    ("mode", "expected"), [("token", 1.75), ("sequence", 2.5), ("constant", 7 / 16)]
)
def test_worked_aggregations(mode, expected):
    values = [[4, 9, 9], [1, 1, 1], [9, 9, 9]]
    mask = [[1, 0, 0], [1, 1, 1], [0, 0, 0]]
    assert losses.aggregate(values, mask, mode, max_length=8) == pytest.approx(expected)
    packed = {"segment_ids": [[0, 1, 2, 2, 2]], "max_length": 8}
    assert losses.aggregate([[9, 4, 1, 1, 1]], [[0, 1, 1, 1, 1]], mode, **packed) == pytest.approx(
        expected
    )


def test_weights_leave_the_denominator_alone():
    assert losses.aggregate([[2, 4]], [[1, 1]], weights=[[True, False]]) == 1
    assert losses.aggregate([[2, 4]], [[1, 1]], "sequence", weights=[[True, False]]) == 1
    assert losses.aggregate([[2, 4]], [[1, 1]], denominator=12) == 0.5


@pytest.mark.parametrize("name", TERMS)
def test_extreme_and_masked_values_stay_finite(name):
    new = jnp.array([[-150.0, -1, jnp.nan], [0, -1, -jnp.inf], [0, 0, 0], [jnp.nan] * 3])
    old = jnp.array([[0.0, -1, -1], [-150, -1, jnp.nan], [-150] * 3, [0] * 3])
    mask = jnp.array([[1, 1, 0], [1, 1, 0], [1, 1, 1], [0, 0, 0]])
    evaluate = jax.jit(jax.value_and_grad(scalar_loss(name)))
    for sign in (1, -1):
        advantages = sign * jnp.array([1, 1, 1, jnp.nan])
        loss, gradient = evaluate(new, old, advantages, mask)
        assert np.isfinite(loss) and np.isfinite(gradient).all()
        loss, gradient = evaluate(new, old, advantages, 0 * mask)
        assert loss == 0 and not gradient.any()


@pytest.mark.parametrize("name", TERMS)
def test_nan_on_a_real_token_is_not_hidden(name):
    assert np.isnan(scalar_loss(name)([[np.nan, -1]], [[-1, -1]], [1], [[1, 1]]))


def test_mastered_tokens_need_all_three_conditions():
    logprobs = np.log([[0.995, 0.9, 0.995]] * 3)
    entropy = [[0.0, 0.3, 9], [0.0, 0.5, 0], [0.0, 0.3, 0]]
    mastered = losses.mastered_tokens(logprobs, entropy, [True, True, False], [[1, 1, 0]] * 3)
    assert_array_equal(mastered, [[True, False, False], [False] * 3, [False] * 3])


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("name", ["dual", "gspo", "cispo", "k3"])
def test_sharded_and_vmapped(name, axis_type):
    batch = random_batch(1)
    evaluate = jax.value_and_grad(scalar_loss(name, "sequence"))
    loss, gradient = evaluate(*batch)
    assert_allclose(
        jax.vmap(evaluate)(*(np.stack([array, array]) for array in batch))[1][1], gradient, 1e-5
    )
    mesh = jax.make_mesh((4,), ("data",), axis_types=(axis_type,))
    with jax.set_mesh(mesh):
        sharded = jax.jit(evaluate)(
            *jax.device_put(batch, NamedSharding(mesh, PartitionSpec("data")))
        )
    assert_allclose(sharded[0], loss, 1e-5)
    assert_allclose(sharded[1], gradient, 1e-5)


def test_shapes_are_checked():
    with pytest.raises(ValueError, match="advantages"):
        losses.ppo_clip(np.zeros((2, 3)), np.zeros((2, 3)), np.zeros(3))
    with pytest.raises(ValueError, match="max_length"):
        losses.aggregate([[1]], [[1]], "constant")
