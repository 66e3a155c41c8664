import dataclasses
from functools import partial

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import rljax
from rljax import hardware
from rljax.config import Config, LearnerConfig
from rljax.models import attention, kernels
from rljax.models.kernels import KERNELS, Kernel
from rljax.training import packing
from rljax.training.credit import Credit
from rljax.training.learner import Learner
from tests import tiny

INTERPRETED = Kernel(partial(kernels.splash, interpret=True), packs=True)
# What cuDNN computes, through the same function of JAX's.
UNPACKED = Kernel(
    lambda q, k, v, _: jax.nn.dot_product_attention(q, k, v, is_causal=True), packs=False
)


@pytest.fixture(autouse=True)
def forget_checks():
    kernels.fault.cache_clear()


def test_splash_matches_the_portable_path_forward_and_backward():
    rng = np.random.default_rng(0)
    *inputs, cotangent = (rng.normal(size=(2, 1024, h, 128)).astype("f4") for h in (4, 2, 2, 4))
    ids = np.array([np.repeat([1, 2, 3, 0], [100, 600, 300, 24]), np.repeat([1], 1024)], "i4")
    results = []
    for function in (
        partial(INTERPRETED.attend, ids=ids),
        partial(attention.attend_packed, group_ids=ids, response_ids=ids),
    ):
        output, backward = jax.vjp(jax.jit(function), *inputs)
        results.append((output, *backward(cotangent)))
    jax.tree.map(partial(assert_allclose, atol=1e-4), *results)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "kernel"), [("splash", INTERPRETED), ("cudnn", UNPACKED)])
def test_a_fused_kernel_gives_the_same_gradient_on_a_mesh(tmp_path, monkeypatch, name, kernel):
    monkeypatch.setitem(KERNELS, name, kernel)
    spec, params = tiny.load(
        tiny.write_model(tmp_path, head_dim=128, num_hidden_layers=1), (1, 2, 2)
    )
    rng, ones = np.random.default_rng(0), np.ones((2, 3), bool)
    groups = [
        tiny.group(rng.integers(3, 200, 9), [tiny.response(rng.integers(3, 200, n)) for n in sizes])
        for sizes in ((600, 300, 20), (520, 30, 10))
    ]
    credit, grads = Credit(rng.normal(size=(2, 3)), ones, ones), []
    for chosen in ("", name):
        devices = dataclasses.replace(spec.hardware, attention_kernel=chosen)
        learner = Learner(
            dataclasses.replace(spec, hardware=devices),
            Config(learner=LearnerConfig(256)),
            1024,
            params,
        )
        grads.append(learner.gradient(*learner.prepare(groups, credit, 1))[0])
    jax.tree.map(partial(assert_allclose, atol=2e-5), *grads)


@pytest.mark.parametrize(
    ("kernel", "warning"),
    [
        (KERNELS["splash"], "Error"),
        (Kernel(UNPACKED.attend, packs=True), "off by"),
        (UNPACKED, None),
    ],
)
def test_a_kernel_is_checked_at_start_up(model, tmp_path, monkeypatch, capsys, kernel, warning):
    devices = dataclasses.replace(hardware.detect(), attention_kernel="splash")
    monkeypatch.setattr(hardware, "detect", lambda: devices)
    monkeypatch.setitem(KERNELS, "splash", kernel)
    trainer = rljax.Trainer(tiny.config(model, tmp_path, changes={"rollout.max_new_tokens": 600}))
    printed = capsys.readouterr().out
    assert trainer._setup.spec.hardware.attention_kernel == ("" if warning else "splash")
    assert (
        "portable attention" in printed and warning in printed
        if warning
        else "Warning" not in printed
    )


def test_attention_is_blockwise_at_any_length():
    x, ids = jax.ShapeDtypeStruct((1, 16_000, 1, 8), "f4"), jax.ShapeDtypeStruct((1, 16_000), "i4")
    compiled = jax.jit(attention.attend_packed).lower(x, x, x, ids, ids).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 16_000**2 * 4 / 8


def test_the_longest_row_is_not_doubled_for_a_prompt():
    assert packing.row_lengths(2048, 131072 + 500)[-3:] == [65536, 131072, 132096]
    assert packing.row_lengths(512, 300) == [512]


@pytest.mark.slow
def test_a_32k_response_is_generated_in_segments_and_trained(tmp_path):
    sizes = {"num_hidden_layers": 1, "num_attention_heads": 1, "num_key_value_heads": 1}
    # The only end token is one that is never drawn.
    model = tiny.write_model(tmp_path / "model", end_tokens=[271], **sizes)
    tiny.write_tokenizer(model, eos=None)
    changes = {"steps": 1, "rollout.prompts": 1, "rollout.group_size": 2, "model.yarn_factor": 9.0}
    changes |= {
        "rollout.max_new_tokens": 2**15,
        "rollout.schedule": "segment",
        "rollout.segments": 8,
    }
    (line,) = rljax.train(
        tiny.config(model, tmp_path / "run", changes=changes), data=tiny.ROWS, rewards=tiny.low_ids
    )
    assert (line["response_length"], line["trained_tokens"], line["updates"]) == (2**15, 2**16, 1)
    assert line["logprob_gap"] < 1e-3 and line["grad_norm"] > 0
