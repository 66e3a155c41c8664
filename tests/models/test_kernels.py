"""Every version of each operation against plain NumPy. A CPU interprets the accelerators'."""

import dataclasses
import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import rljax
from rljax.cli.check import synthetic
from rljax.config.fields import Config, LearnerConfig, RolloutConfig
from rljax.devices import hardware, sharding
from rljax.learner.learner import TrainingTargets
from rljax.models.kernels import checks, flash_attention, paged_gpu, tiles
from rljax.models.kernels.dispatch import Kernels
from rljax.rollout.capacity import Capacity
from rljax.rollout.engine import Engine
from rljax.rollout.sampling import SamplingParams
from rljax.rollout.scheduler import Scheduler
from rljax.trajectories import Prompt
from tests import tiny

VERSIONS = ["portable", "gpu", "tpu"]


def dense_attention(queries, keys, values, visible):
    """[T, H, D] over [S, K, D], where `visible` is [T, S]."""
    keys, values = (jnp.repeat(x, queries.shape[1] // x.shape[1], 1) for x in (keys, values))
    scores = jnp.einsum("thd,shd->hts", queries, keys) / np.sqrt(keys.shape[-1])
    return jnp.einsum("hts,shd->thd", jax.nn.softmax(jnp.where(visible, scores, -np.inf)), values)


def packed_row(groups, length):
    """Ends, positions and who sees whom, for groups of a prompt's length and its responses'."""
    ends, visible, place = np.arange(length) + 1, np.eye(length, dtype=bool), 0
    positions = np.zeros(length, "i4")
    for prompt, *responses in groups:
        shared = slice(place, place := place + prompt)
        positions[shared] = np.arange(prompt)
        for size in responses:
            own = slice(place, place := place + size)
            ends[own], visible[own, own], positions[own] = place, True, prompt + np.arange(size)
        ends[shared], visible[shared.start : place, shared] = place, True
    return ends.astype("i4"), positions, np.tril(visible)


@pytest.mark.parametrize("version", VERSIONS)
@pytest.mark.parametrize(
    ("head_dim", "window"), [(96, 0), (16, 50), pytest.param(128, 0, marks=pytest.mark.slow)]
)
def test_packed_attention_and_its_gradient(version, head_dim, window):
    groups = [(150, 500, 1, 60), (0, 30), (40, 190)]
    groups = [(0, sum(group)) for group in groups] if version == "tpu" else groups
    ends, positions, visible = packed_row(groups, 1000)
    visible &= positions[:, None] - positions < (window or 1000)
    rng, mesh = np.random.default_rng(0), sharding.make_mesh(1, 1)
    *inputs, cotangent = (rng.normal(size=(1000, h, head_dim)).astype("f4") for h in (6, 2, 2, 6))

    def ours(*inputs):
        row = (x[None] for x in (*inputs, ends, positions))
        return Kernels(version).attend_packed(mesh, *row, window)[0]

    results = []
    for function in (ours, partial(dense_attention, visible=visible)):
        output, backward = jax.vjp(jax.jit(function), *inputs)
        results.append((output, *backward(cotangent)))
    jax.tree.map(partial(assert_allclose, atol=1e-4), *results)


@pytest.mark.parametrize(
    "kernels",
    [
        Kernels(short_sequences=True),
        Kernels("gpu", generation="hopper"),
        Kernels("gpu", generation="ampere"),
    ],
)
def test_packed_attention_is_the_same_with_every_row_of_the_table_of_tiles(kernels):
    assert kernels.tiles_of("packed") != Kernels(kernels.packed).tiles_of("packed")
    arch = synthetic.architecture(width=32, mlp=32, heads=2, kv_heads=1, head_dim=16)
    assert checks.fault("packed", kernels, arch, "float32") == ""


def test_a_gpus_tiles_follow_its_compute_capability():
    generations = {"8.0": "ampere", "8.6": "ada", "8.9": "ada", "9.0": "hopper", "12.0": "ada"}
    for capability, generation in generations.items():
        kernels = Kernels("gpu", generation=hardware.gpu_with(capability).generation)
        assert kernels.tiles_of("packed") is tiles.BY_GENERATION[generation]


@pytest.mark.parametrize("operation", ["packed", "grouped"])
def test_a_tpu_trains_float32_at_the_samplers_precision(operation):
    kernels = Kernels("tpu", "tpu", "tpu", on_cpu=False)
    row = jnp.zeros((1, 512), int)

    def loss(x):
        if operation == "grouped":
            return kernels.multiply_grouped(x[0, :, 0], x[:, :128, 0], row[0, :1], 128).sum()
        return kernels.attend_packed(sharding.unplaced(), x, x, x, row, row).sum()

    def precisions(function, dtype):
        text = str(jax.make_jaxpr(function)(jnp.ones((1, 512, 1, 128), dtype)))
        products = re.findall(r"dot_general\[.*?preferred_element_type", text, re.S)
        return {"HIGHEST" in product for product in products}

    assert precisions(loss, "float32") == precisions(jax.grad(loss), "float32") == {True}
    assert precisions(jax.grad(loss), "bfloat16") == {False}


@pytest.mark.slow
@pytest.mark.parametrize("version", ["gpu", "tpu"])
def test_the_error_of_decoding_does_not_grow_with_the_context(version):
    """Eight query heads share a key-value head, as in Qwen3-30B-A3B."""
    tokens, rng, kernels = 2**16, np.random.default_rng(0), Kernels(paged=version)
    pool = jnp.asarray(rng.normal(size=(2, 64, 1, 128, 64)), "bfloat16")
    queries = jnp.asarray(rng.normal(size=(1, 1, 8, 64)), "bfloat16")
    tables = rng.integers(64, size=(1, tokens // 128), dtype="i4")
    new = pool[:, tables[0, -1], None, :, -1:]  # What the last place holds already.
    attend = jax.jit(partial(kernels.attend_paged, sharding.make_mesh(1, 1)))
    found = attend(queries, *new, kernels.as_pages(*pool), tables, np.int32([tokens - 1]))[0][0]
    cached = np.float32(pool)[:, tables[0]].reshape(2, tokens, 1, 64)
    expected = dense_attention(np.float32(queries[0]), *cached, True)
    assert np.linalg.norm(np.float32(found) - expected) < 0.003 * np.linalg.norm(expected)


@pytest.mark.parametrize("seed", range(5))
def test_exactly_the_blocks_that_see_each_other_are_visited(seed):
    rng = np.random.default_rng(seed)
    ends, _, visible = packed_row([rng.integers(1, 70, n) for n in (4, 2, 3)], 640)
    needed = visible.reshape(-1, 16, 80, 8).any(axis=(1, 3))
    for row, *fields in zip(needed, *flash_attention.key_blocks(ends, 16, 8), strict=True):
        seen = flash_attention.KeyBlocks(*fields)
        assert seen.block(np.arange(seen.visits)).tolist() == np.flatnonzero(row).tolist()
    stops = flash_attention.query_block_stops(ends, 16, 8)
    assert stops.tolist() == [np.flatnonzero(column)[-1] + 1 for column in needed.T]


@pytest.mark.parametrize("window", [1, 7, 40, 700])
def test_a_window_counts_positions_and_ends_each_key_at_its_last_reader(window):
    ends, positions, visible = packed_row([(30, 50, 1, 9), (0, 20, 20), (3, 90), (60, 5, 5)], 300)
    visible &= positions[:, None] - positions < window
    mask = flash_attention.Mask.of(jnp.asarray(ends), jnp.asarray(positions), window)
    row = flash_attention.Span(slice(None), jnp.arange(300))
    assert (mask.visible(row, row) == visible).all()
    assert mask.ends.tolist() == [np.flatnonzero(column)[-1] + 1 for column in visible.T]


@pytest.mark.parametrize(
    ("version", "dtype"), [*((v, "float32") for v in VERSIONS), ("tpu", "bfloat16")]
)
@pytest.mark.parametrize("window", [0, 100])
@pytest.mark.parametrize(("tokens", "starts"), [(1, [300, -1, 128]), (128, [256, -128, 140])])
def test_paged_attention_stores_and_reads_through_tables(version, dtype, window, tokens, starts):
    rng, kernels = np.random.default_rng(0), Kernels(paged=version)
    tables = np.array([[4, 0, 2], [1, 1, 1], [4, 3, 0]], "i4")
    pool = jnp.asarray(rng.normal(size=(2, 5, 3, 128, 96)), dtype)
    queries, *new = (jnp.asarray(rng.normal(size=(3, tokens, h, 96)), dtype) for h in (9, 3, 3))
    attend = jax.jit(partial(kernels.attend_paged, sharding.make_mesh(1, 1), window=window))
    mixed, pages = attend(queries, *new, kernels.as_pages(*pool), tables, np.int32(starts))

    expected = np.array(pool, "f4")
    for row in (0, 2):
        start, written = starts[row], np.array(new, "f4")[:, row].swapaxes(1, 2)
        old, page = start % tokens, expected[:, tables[row, start // 128]]
        page[:, :, start % 128 :][:, :, :tokens] = written[:, :, old:]
        own = expected[:, tables[row]].swapaxes(2, 3).reshape(2, -1, 3, 96)
        behind = start - old + np.arange(tokens)[:, None] - np.arange(384)
        visible = (behind >= 0) & (behind < (window or 384))
        dense = dense_attention(np.float32(queries[row]), *own, visible)
        assert_allclose(np.float32(mixed[row]), dense, atol=1e-5 if dtype == "float32" else 1e-2)
    jax.tree.map(
        np.testing.assert_array_equal, pages, kernels.as_pages(*expected.astype(pool.dtype))
    )


@pytest.mark.parametrize("version", VERSIONS)
def test_pages_before_the_window_are_never_read(version):
    kernels, ones = Kernels(paged=version), jnp.ones((1, 1, 1, 16))
    pool = jnp.ones((2, 4, 1, 128, 16)).at[:, :2].set(np.nan)
    arguments = ones, ones, ones, kernels.as_pages(*pool), jnp.arange(4)[None], jnp.array([400])
    attend = jax.jit(partial(kernels.attend_paged, sharding.make_mesh(1, 1), window=145))
    assert_allclose(attend(*arguments)[0], 1, atol=1e-5)


def step(folder, kernels, mesh, new_tokens):
    """Samples under one version, with pauses, and takes the gradient under it too."""
    spec, params = tiny.load(folder, mesh, kernels=kernels)
    rollout = RolloutConfig(2, 2, new_tokens, schedule="segment", segments=2, max_staleness=1)
    engine = Capacity(spec, SamplingParams(), (), slots=4, max_length=140 + new_tokens)
    sampler = Engine(engine, (0,))
    sampler.load(params)
    prompts = (Prompt(0, 0, list(range(10, 10 + size))) for size in (126, 3))
    groups = Scheduler(rollout, sampler, lambda *_: next(prompts)).take(2)
    learner = tiny.learner(spec, Config(rollout=rollout, learner=LearnerConfig(256)), params, 140)
    advantages = np.array([[1, -0.5], [0.3, 2]])
    credit = TrainingTargets(advantages, *[advantages < 9] * 2)
    grads, stats = learner.gradient(*tiny.prepared(learner, groups, credit))
    assert stats.logprob_gap < 1e-4
    columns = (r.columns for group in groups for r in group.responses)
    return jax.tree.map(lambda *parts: np.concatenate(parts), *columns), grads


def assert_same_step(found, expected):
    assert found[0]["token_ids"].tolist() == expected[0]["token_ids"].tolist()
    assert_allclose(found[0]["logprobs"], expected[0]["logprobs"], atol=1e-4)
    for name, grad in expected[1].items():
        assert_allclose(found[1][name], grad, atol=1e-4 * np.abs(grad).max(), err_msg=name)


@pytest.mark.slow
@pytest.mark.parametrize(("family", "mesh"), [("qwen3", (1, 1, 1)), ("qwen3_moe", (1, 2, 2))])
def test_a_step_with_heads_of_128_agrees_with_the_portable_one(tmp_path, family, mesh):
    folder = tiny.write_model(tmp_path, family, head_dim=128)
    expected = step(folder, "portable", (1, 1, 1), 20)
    for kernels in ("gpu", "tpu"):
        assert_same_step(step(folder, kernels, mesh, 20), expected)


@pytest.mark.slow
def test_a_step_on_smollm2_agrees_with_the_portable_one():
    folder = rljax.models.hub.locate("HuggingFaceTB/SmolLM2-135M-Instruct", weights=True)
    expected = step(folder, "portable", (1, 1, 1), 4)
    for kernels in ("gpu", "tpu"):
        assert_same_step(step(folder, kernels, (1, 1, 1), 4), expected)


@pytest.mark.slow
@pytest.mark.parametrize("kernels", ["gpu", "tpu"])
def test_a_run_may_resume_under_other_kernels(model, tmp_path, kernels):
    def train(name, changes):
        config = tiny.config(model, tmp_path / name, changes=changes)
        return rljax.train(config, data=tiny.ROWS, rewards=tiny.low_ids)[-1]

    train("changed", {"steps": 1})
    found, expected = train("changed", {"model.kernels": kernels}), train("same", {})
    assert found["reward"] == expected["reward"] and found["logprob_gap"] < 1e-4
    assert found["grad_norm"] == pytest.approx(expected["grad_norm"], rel=1e-4)


def raises(*inputs, **options):
    raise NotImplementedError("no such instruction")


@pytest.mark.parametrize(
    ("broken", "cause"),
    [
        (raises, "no such instruction"),
        (lambda *inputs, **options: inputs[0], "off by"),
        (lambda *inputs, **options: inputs[0] * np.nan, "off by nan"),
    ],
)
def test_a_kernel_that_fails_is_replaced_only_under_auto(
    model, tmp_path, monkeypatch, capsys, request, broken, cause
):
    checks.fault.cache_clear()
    request.addfinalizer(checks.fault.cache_clear)
    devices = dataclasses.replace(hardware.detect(), kernels="gpu")
    monkeypatch.setattr(hardware, "detect", lambda: devices)
    monkeypatch.setattr(paged_gpu, "attend", broken)
    trainer = rljax.Trainer(tiny.config(model, tmp_path))
    printed = " ".join(capsys.readouterr().out.split())
    assert "paged attention failed" in printed and cause in printed and "flash" not in printed
    assert trainer.policy.generation.job.spec.kernels == Kernels("gpu", "portable", "gpu")
    with pytest.raises(rljax.RljaxError, match=f"(?s){cause}.*model.kernels"):
        rljax.Trainer(tiny.config(model, tmp_path, changes={"model.kernels": "gpu"}))


@pytest.mark.parametrize("operation", ["packed", "grouped"])
def test_the_check_finds_a_wrong_gradient(tmp_path, monkeypatch, operation):
    kernels, name = (
        Kernels("gpu", "gpu", "gpu"),
        {"packed": "attend", "grouped": "multiply"}[operation],
    )
    right = getattr(Kernels()._module(operation), name)

    def wrong(first, second, *others, **options):
        return right(first, jax.lax.stop_gradient(second), *others, **options)

    monkeypatch.setattr(kernels._module(operation), name, wrong)
    arch = tiny.load(tiny.write_model(tmp_path, "qwen3_moe"))[0].arch
    assert checks.fault.__wrapped__(operation, kernels, arch, "float32").endswith("off by 100%")
