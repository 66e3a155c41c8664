"""Sequences far longer than one block of attention."""

from functools import partial

import jax
import pytest

import rljax
from rljax.devices import sharding
from rljax.models.kernels.dispatch import Kernels
from tests import tiny


def test_attention_is_blockwise_at_any_length():
    length = 16_000
    heads = jax.ShapeDtypeStruct((1, length, 1, 8), "float32")
    indices = jax.ShapeDtypeStruct((1, length), "int32")
    attend = partial(Kernels().attend_packed, sharding.make_mesh(1, 1))
    compiled = jax.jit(attend).lower(heads, heads, heads, indices, indices).compile()
    all_scores_bytes = length**2 * 4
    assert compiled.memory_analysis().temp_size_in_bytes < all_scores_bytes / 8


@pytest.mark.slow
def test_a_32k_response_is_generated_in_segments_and_trained(tmp_path):
    sizes = {"num_hidden_layers": 1, "num_attention_heads": 1, "num_key_value_heads": 1}
    # The only end token is one that is never drawn.
    model = tiny.write_model(tmp_path / "model", end_tokens=[271], **sizes)
    tiny.write_tokenizer(model, eos=None)
    changes = {
        "steps": 1,
        "model.yarn_factor": 9.0,
        "rollout.prompts": 1,
        "rollout.group_size": 2,
        "rollout.max_new_tokens": 2**15,
        "rollout.schedule": "segment",
        "rollout.segments": 8,
    }
    config = tiny.config(model, tmp_path / "run", changes=changes)
    with tiny.optimized():
        (metrics,) = rljax.train(config, data=tiny.ROWS, rewards=tiny.low_ids)
    assert metrics["response_length"] == 2**15
    assert metrics["trained_tokens"] == 2**16
    assert metrics["updates"] == 1
    assert metrics["logprob_gap"] < 1e-3 and metrics["grad_norm"] > 0
