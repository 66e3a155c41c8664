"""GAE and the clipped value loss, against worked values and plain formulas."""

import jax
import numpy as np
import pytest

from rljax.advantages import gae
from rljax.losses import aggregate, value_clip


def random_batch(seed):
    """Returns three [4, 9] arrays of normal values, and a mask."""
    rng = np.random.default_rng(seed)
    return *rng.normal(size=(3, 4, 9)).astype(np.float32), rng.random((4, 9)) < 0.6


def test_worked_values():
    advantages, returns = gae([[0, 0, 0, 1]], [[0.4, 9, 0.2, 0.6]], [[1, 0, 1, 1]], lam=0.5)
    np.testing.assert_allclose(advantages, [[0.1, 0, 0.6, 0.4]], atol=1e-6)
    np.testing.assert_allclose(returns, [[0.5, 0, 0.8, 1]], atol=1e-6)
    assert value_clip([[1]], [[0]], [[2]]) == 1.125


@pytest.mark.parametrize("seed", range(5))
def test_gae_is_the_discounted_sum_of_errors_over_the_written_tokens(seed):
    rewards, values, _, mask = random_batch(seed)
    lams = np.linspace(0, 1, 4)
    expected = np.zeros(mask.shape)
    for row, written in enumerate(mask):
        errors = (
            rewards[row, written]
            + 0.9 * np.append(values[row, written][1:], 0)
            - values[row, written]
        )
        weights = (0.9 * lams[row]) ** np.arange(len(errors))
        expected[row, written] = [
            errors[t:] @ weights[: len(errors) - t] for t in range(len(errors))
        ]
    nan_padded = [np.where(mask, array, np.nan) for array in (rewards, values)]
    advantages, returns = jax.jit(gae)(*nan_padded, mask, gamma=0.9, lam=lams)
    np.testing.assert_allclose(advantages, expected, atol=1e-5)
    np.testing.assert_allclose(returns, expected + values * mask, atol=1e-5)


def test_gae_under_vmap_grad_and_a_mesh():
    rewards, values, _, mask = random_batch(0)
    expected = gae(rewards, values, mask)[0]
    by_row = jax.vmap(gae)(rewards[:, None], values[:, None], mask[:, None])[0]
    np.testing.assert_allclose(by_row[:, 0], expected, atol=1e-6)
    # With γ = λ = 1, A is the reward to come less the token's value.
    gradient = jax.grad(lambda values: gae(rewards, values, mask)[0].sum())(
        np.where(mask, values, np.nan)
    )
    np.testing.assert_allclose(gradient, -1.0 * mask, atol=1e-6)
    with jax.set_mesh(jax.make_mesh((4,), ("rows",))):
        sharded = jax.device_put((rewards, values, mask), jax.P("rows"))
        np.testing.assert_allclose(jax.jit(gae)(*sharded)[0], expected, atol=1e-6)


@pytest.mark.parametrize("seed", range(5))
def test_the_value_loss_pulls_to_the_return_unless_the_clip_holds(seed):
    values, old, returns, mask = random_batch(seed)
    clipped = np.clip(values, old - 0.5, old + 0.5)
    expected = np.maximum((values - returns) ** 2, (clipped - returns) ** 2) / 2
    np.testing.assert_allclose(
        jax.vmap(value_clip)(values[None], old[None], returns[None])[0], expected, atol=1e-6
    )
    nan_padded = [np.where(mask, array, np.nan) for array in (values, old, returns)]

    def loss(values, old_values, returns):
        return aggregate(value_clip(values, old_values, returns), mask)

    gradient, *others = jax.jit(jax.grad(loss, (0, 1, 2)))(*nan_padded)
    is_unclipped = mask & (abs(values - returns) >= abs(clipped - returns))
    np.testing.assert_allclose(gradient, is_unclipped * (values - returns) / mask.sum(), atol=1e-6)
    assert not np.any(others)


def test_shapes_that_would_broadcast_are_refused():
    row = np.ones((1, 3))
    column = np.ones((3, 1))
    for wrong in (
        lambda: gae(row, column, row),
        lambda: value_clip(row, row, column),
        lambda: gae(row, row, row, lam=[1, 1, 1]),
    ):
        with pytest.raises(ValueError, match="shape"):
            wrong()
