"""The embedding lookup whose gradient is deterministic on a GPU."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

from rljax.devices import sharding
from rljax.models import decoder


@pytest.mark.parametrize("sizes", [(1, 1, 1), (2, 2, 1), (1, 2, 2), None])
def test_the_gradient_sums_each_tokens_occurrences(sizes):
    mesh = sharding.make_mesh(*sizes) if sizes else sharding.unconstrained_mesh()
    rng = np.random.default_rng(0)
    table = rng.normal(size=(10, 6)).astype("f4")
    tokens = rng.choice([0, 4, 5, 9], (4, 33), p=[0.7, 0.1, 0.1, 0.1])
    dy = rng.normal(size=(4, 33, 6)).astype("f4")

    @jax.jit
    def value_and_gradient(table, tokens):
        rows, backward = jax.vjp(lambda table: decoder.lookup(mesh, table, tokens), table)
        return rows, *backward(dy)

    expected = np.zeros_like(table)
    for token, row in zip(tokens.ravel(), dy.reshape(-1, 6), strict=True):
        expected[token] += row
    rows, dtable = value_and_gradient(table, tokens)
    assert_allclose(rows, table[tokens])
    assert_allclose(dtable, expected, atol=1e-5)
