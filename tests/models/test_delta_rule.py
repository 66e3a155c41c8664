"""The gated delta rule's chunked and cached forms, against the rule taken a token at a time."""

import itertools
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from rljax.models.architecture import Recurrence
from rljax.models.kernels import delta_rule
from rljax.models.kernels.delta_rule import DeltaRuleInputs, RecurrentStates
from rljax.models.kernels.dispatch import Kernels

SIZES = Recurrence(key_heads=2, value_heads=6, key_dim=8, value_dim=4, taps=4)
FILTERS = np.random.default_rng(1).normal(size=(4, 2, SIZES.channels)).astype("f4")

# The tests share these, so that each shape is compiled once.
packed = jax.jit(partial(delta_rule.packed, SIZES, FILTERS))
prefill = jax.jit(partial(delta_rule.prefill, SIZES))
decode_by_version = {
    version: jax.jit(partial(delta_rule.decode, Kernels(recurrent=version).recurrent_step, SIZES))
    for version in ("portable", "gpu")
}


def random_sequence(length, seed=0):
    """Returns one sequence's inputs. Some heads forget almost nothing, and some almost all."""
    rng = np.random.default_rng(seed)
    log_decay = -rng.random((length, 2, 3)) * [0.01, 1, 200]
    channels = rng.normal(size=(length, 2, SIZES.channels))
    strength = rng.random((length, 2, 3))
    return DeltaRuleInputs(np.float32(channels), np.float32(log_decay), np.float32(strength))


def reference_outputs(sequence):
    """Applies the rule as the paper writes it, to one head and one token at a time."""
    channels, log_decay, strength = map(np.float64, sequence)
    outputs = np.zeros((len(channels), 2, 3, 4))
    for key_head, value_head in np.ndindex(2, 3):
        memory = np.zeros((8, 4))
        for token in range(len(channels)):
            convolved = sum(
                FILTERS[3 - back, key_head] * channels[token - back, key_head]
                for back in range(min(token + 1, 4))
            )
            activated = convolved / (1 + np.exp(-convolved))
            query = normalize(activated[:8])
            key = normalize(activated[8:16])
            value = activated[16:].reshape(3, 4)[value_head]
            memory *= np.exp(log_decay[token, key_head, value_head])
            memory += strength[token, key_head, value_head] * np.outer(key, value - key @ memory)
            outputs[token, key_head, value_head] = query @ memory / np.sqrt(8)
    return outputs


def normalize(vector):
    return vector / np.sqrt(vector @ vector + 1e-6)


def pack(sequences):
    """Returns the inputs and the positions of one row that holds all the sequences."""
    positions = np.concatenate([np.arange(len(sequence.channels)) for sequence in sequences])
    row = jax.tree.map(lambda *parts: np.concatenate(parts)[None], *sequences)
    return row, positions[None]


def test_packed_sequences_are_as_if_alone():
    sequences = [random_sequence(length, seed=length) for length in (150, 1, 2, 39, 70)]
    outputs = packed(*pack(sequences))[0]
    expected = np.concatenate([reference_outputs(sequence) for sequence in sequences])
    assert_allclose(outputs, expected, atol=1e-5)

    # Another first sequence changes no bit of the others' outputs.
    other_outputs = packed(*pack([random_sequence(150, seed=7), *sequences[1:]]))[0]
    assert_array_equal(other_outputs[150:], outputs[150:])


def test_no_gradient_passes_between_packed_sequences():
    row, positions = pack([random_sequence(70), random_sequence(30)])
    for grad in jax.grad(lambda row: packed(row, positions)[0, 70:].sum())(row):
        assert not grad[0, :70].any()
        assert grad[0, 70:].any()
        assert np.isfinite(grad).all()


@pytest.mark.parametrize("stops", [(37, 38, 39, 60), (1, 2, 16, 17, 60), (32, 34, 60)])
@pytest.mark.parametrize("version", ["portable", "gpu"])
def test_prefill_and_decoding_go_on_from_each_other(stops, version):
    """The sequence is fed to slot 1 in pieces. A piece of one token is decoded."""
    sequence = random_sequence(64)
    # The slots aren't empty at first, as if earlier sequences had used them.
    initial = RecurrentStates(jnp.ones((3, 2, 3, 8, 4)), jnp.ones((3, 2, 3, SIZES.channels)))
    states = initial
    outputs = []
    for start, stop in itertools.pairwise((0, *stops)):
        is_decode = stop == start + 1
        block_tokens = 1 if is_decode else 16
        step = decode_by_version[version] if is_decode else prefill
        # The last row is idle, and points at slot 0.
        row_starts = [*range(start - start % block_tokens, stop, block_tokens), -block_tokens]
        positions = np.array(row_starts)[:, None] + np.arange(block_tokens)
        is_new = (start <= positions) & (positions < stop)
        slots = np.where(positions[:, 0] >= 0, 1, 0)
        inputs = DeltaRuleInputs(*(array[positions] for array in sequence))
        output, states = step(FILTERS, inputs, states, slots, positions, is_new)
        outputs.append(output[is_new])
    assert_allclose(np.concatenate(outputs), reference_outputs(sequence)[:60], atol=1e-5)
    for after, before in zip(states, initial, strict=True):
        assert_array_equal(after[::2], before[::2])  # Slots 0 and 2 are untouched.


def test_memory_is_linear_and_the_loop_is_over_chunks():
    def trace_gradient(length):
        row, positions = pack([random_sequence(length)])
        return jax.jit(jax.grad(lambda row: packed(row, positions).sum())).trace(row)

    def temporary_bytes(traced):
        return traced.lower().compile().memory_analysis().temp_size_in_bytes

    short = trace_gradient(1024)
    long = trace_gradient(4096)
    assert temporary_bytes(long) < 4.2 * temporary_bytes(short)
    jaxpr = str(short.jaxpr)
    assert "length=16\n" in jaxpr
    assert "length=1024" not in jaxpr
