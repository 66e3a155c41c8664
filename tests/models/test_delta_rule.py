"""The chunked and cached forms, against the rule taken one token at a time."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from rljax.models.families import Recurrence
from rljax.models.kernels import delta_rule
from rljax.models.kernels.delta_rule import States, Tokens
from rljax.models.kernels.dispatch import Kernels

SIZES = Recurrence(key_heads=2, value_heads=6, key_dim=8, value_dim=4, taps=4)
FILTERS = np.random.default_rng(1).normal(size=(4, 2, SIZES.channels)).astype("f4")
packed = jax.jit(partial(delta_rule.packed, SIZES, FILTERS))


def draw(length, seed=0):
    """Some heads forget almost nothing, and some almost all."""
    rng = np.random.default_rng(seed)
    log_decay = -rng.random((length, 2, 3)) * [0.01, 1, 200]
    columns = rng.normal(size=(length, 2, SIZES.channels)), log_decay, rng.random((length, 2, 3))
    return Tokens(*map(np.float32, columns))


def one_by_one(sequence):
    channels, log_decay, strength = map(np.float64, sequence)
    results = np.zeros((len(channels), 2, 3, 4))
    for key_head, member in np.ndindex(2, 3):
        memory = np.zeros((8, 4))
        for t in range(len(channels)):
            x = sum(
                FILTERS[3 - n, key_head] * channels[t - n, key_head] for n in range(min(t + 1, 4))
            )
            x = x / (1 + np.exp(-x))
            query, key = (y / np.sqrt(y @ y + 1e-6) for y in (x[:8], x[8:16]))
            memory *= np.exp(log_decay[t, key_head, member])
            surprise = x[16:].reshape(3, 4)[member] - key @ memory
            memory += strength[t, key_head, member] * np.outer(key, surprise)
            results[t, key_head, member] = query @ memory / np.sqrt(8)
    return results


def in_a_row(sequences):
    positions = np.concatenate([np.arange(len(x.channels)) for x in sequences])
    return jax.tree.map(lambda *parts: np.concatenate(parts)[None], *sequences), positions[None]


def test_packed_sequences_are_as_if_alone():
    sequences = [draw(length, length) for length in (150, 1, 2, 39, 70)]
    found = packed(*in_a_row(sequences))[0]
    assert_allclose(found, np.concatenate(list(map(one_by_one, sequences))), atol=1e-5)
    assert_array_equal(packed(*in_a_row([draw(150, 7), *sequences[1:]]))[0, 150:], found[150:])


def test_no_gradient_passes_between_packed_sequences():
    row, positions = in_a_row([draw(70), draw(30)])
    for grad in jax.grad(lambda row: packed(row, positions)[0, 70:].sum())(row):
        assert not grad[0, :70].any() and grad[0, 70:].any() and np.isfinite(grad).all()


@pytest.mark.parametrize("cuts", [(37, 38, 39, 60), (1, 2, 16, 17, 60), (32, 34, 60)])
@pytest.mark.parametrize("version", ["portable", "gpu"])
def test_prefill_and_decoding_go_on_from_each_other(cuts, version):
    decode = partial(delta_rule.decode, Kernels(recurrent=version).recurrent_step)
    sequence, found = draw(64), []
    dirty = States(jnp.ones((3, 2, 3, 8, 4)), jnp.ones((3, 2, 3, SIZES.channels)))
    states = dirty
    for start, stop in zip((0, *cuts), cuts, strict=False):
        size, step = (1, decode) if stop == start + 1 else (16, delta_rule.prefill)
        # The last row is idle.
        positions = np.array([*range(start - start % size, stop, size), -size])[:, None]
        positions = positions + np.arange(size)
        is_new, cells = (start <= positions) & (positions < stop), (positions[:, 0] >= 0) * 1
        new = Tokens(*(x[positions] for x in sequence))
        mixed, states = jax.jit(step, static_argnums=0)(
            SIZES, FILTERS, new, states, cells, positions, is_new
        )
        found.append(mixed[is_new])
    assert_allclose(np.concatenate(found), one_by_one(sequence)[:60], atol=1e-5)
    jax.tree.map(lambda x, y: assert_array_equal(x[::2], y[::2]), states, dirty)


def test_memory_is_linear_and_the_loop_is_over_chunks():
    def traced(length):
        row, positions = in_a_row([draw(length)])
        return jax.jit(jax.grad(lambda row: packed(row, positions).sum())).trace(row)

    short, long = (traced(n).lower().compile().memory_analysis() for n in (1024, 4096))
    assert long.temp_size_in_bytes < 4.2 * short.temp_size_in_bytes
    assert "length=16\n" in (text := str(traced(1024).jaxpr)) and "length=1024" not in text
