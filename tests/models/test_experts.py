import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

from rljax import sharding
from rljax.models import experts


def dense(x, shares, chosen, weights):
    gate, up, down = weights
    hidden = jax.nn.silu(jnp.einsum("bti,eio->bteo", x, gate)) * jnp.einsum("bti,eio->bteo", x, up)
    every = jnp.einsum("bteo,eoi->btei", hidden, down)
    return jnp.einsum("btk,btke,btei->bti", shares, jax.nn.one_hot(chosen, len(gate)), every)


@pytest.mark.parametrize(("mesh", "skew"), [((1, 1, 1), 0), ((1, 1, 1), 9), ((1, 2, 2), 1)])
def test_values_and_gradients_match_a_dense_mixture(mesh, skew):
    rng = np.random.default_rng(0)
    x, cotangent = rng.normal(size=(2, 2, 37, 4)).astype("f4")
    weights = tuple(rng.normal(size=(6, *shape)).astype("f4") for shape in ((4, 5), (4, 5), (5, 4)))
    shares, chosen = experts.route(
        rng.normal(size=(2, 37, 6)) + skew * np.arange(6), 2, normalize=False
    )
    results = []
    for mix in (lambda *a: experts.mix(sharding.make_mesh(*mesh), *a), dense):
        output, backward = jax.vjp(
            jax.jit(lambda x, s, w, mix=mix: mix(x, s, chosen, w)), x, shares, weights
        )
        results.append((output, backward(cotangent)))
    jax.tree.map(lambda a, b: assert_allclose(a, b, atol=1e-4, rtol=1e-4), *results)


@pytest.mark.parametrize("count", [8, 128])
def test_the_work_follows_the_chosen_experts(count):
    chosen = np.random.default_rng(0).integers(0, 8, 1000)
    blocks = experts.into_blocks(jnp.array(chosen), count, 16)
    assert blocks.used == sum(-(-n // 16) for n in np.bincount(chosen))
    pairs = np.asarray(blocks.pairs[: blocks.used])
    assert sorted(pairs[pairs < 1000]) == list(range(1000))
