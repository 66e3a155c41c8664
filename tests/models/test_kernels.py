"""Every version of each operation against a plain reference. A CPU interprets the kernels."""

import contextlib
import dataclasses
import re
import sys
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
from rljax.learner.targets import TrainingTargets
from rljax.models.kernels import checks, gpu, portable, tiles
from rljax.models.kernels.dispatch import Kernels
from rljax.rollout.capacity import Capacity
from rljax.rollout.engine import Engine
from rljax.rollout.sampling import SamplingParams
from rljax.rollout.scheduler import Scheduler
from rljax.trajectories import Prompt
from tests import tiny

VERSIONS = ["portable", "gpu", "tpu"]


def dense_attention(queries, keys, values, visible):
    """Attends from queries [T, H, D] to keys and values [S, K, D], where `visible` is [T, S]."""
    group = queries.shape[1] // keys.shape[1]
    keys = jnp.repeat(keys, group, axis=1)
    values = jnp.repeat(values, group, axis=1)
    scores = jnp.einsum("thd,shd->hts", queries, keys) / np.sqrt(keys.shape[-1])
    return jnp.einsum("hts,shd->thd", jax.nn.softmax(jnp.where(visible, scores, -np.inf)), values)


def packed_row(groups, length):
    """Returns a packed row's ends, its positions and its dense mask, [length, length].

    Each group is the length of a prompt, followed by the lengths of the responses that share it.
    """
    ends = np.arange(length) + 1
    positions = np.zeros(length, "i4")
    visible = np.eye(length, dtype=bool)
    filled = 0
    for prompt_length, *response_lengths in groups:
        prompt = slice(filled, filled + prompt_length)
        filled = prompt.stop
        positions[prompt] = np.arange(prompt_length)
        for response_length in response_lengths:
            response = slice(filled, filled + response_length)
            filled = response.stop
            ends[response] = filled
            positions[response] = prompt_length + np.arange(response_length)
            visible[response, response] = True
        ends[prompt] = filled
        visible[prompt.start : filled, prompt] = True
    return ends.astype("i4"), positions, np.tril(visible)


@pytest.mark.quick_cases(3)
@pytest.mark.parametrize("version", VERSIONS)
@pytest.mark.parametrize(
    ("head_dim", "window"), [(96, 0), (16, 50), pytest.param(128, 0, marks=pytest.mark.slow)]
)
def test_packed_attention_and_its_gradient(version, head_dim, window):
    groups = [(150, 500, 1, 60), (0, 30), (40, 190)]
    if version == "tpu":  # Splash attention can't share a prompt.
        groups = [(0, sum(group)) for group in groups]
    ends, positions, visible = packed_row(groups, 1000)
    if window:
        visible &= positions[:, None] - positions < window
    rng = np.random.default_rng(0)
    mesh = sharding.make_mesh(1, 1)
    *inputs, cotangent = (
        rng.normal(size=(1000, heads, head_dim)).astype("f4") for heads in (6, 2, 2, 6)
    )

    def packed_attention(*inputs):
        one_row = (array[None] for array in (*inputs, ends, positions))
        return Kernels(packed=version).attend_packed(mesh, *one_row, window)[0]

    def output_and_gradients(function):
        output, backward = jax.vjp(jax.jit(function), *inputs)
        return output, *backward(cotangent)

    actual = output_and_gradients(packed_attention)
    expected = output_and_gradients(partial(dense_attention, visible=visible))
    jax.tree.map(partial(assert_allclose, atol=1e-4), actual, expected)


@pytest.mark.heavy
@pytest.mark.parametrize(
    "kernels",
    [
        Kernels(short_sequences=True),
        Kernels(packed="gpu", generation="hopper"),
        Kernels(packed="gpu", generation="ampere"),
    ],
)
def test_packed_attention_is_the_same_with_every_row_of_the_table_of_tiles(kernels):
    assert kernels.tiles_of("packed") != Kernels(packed=kernels.packed).tiles_of("packed")
    arch = synthetic.architecture(width=32, mlp=32, heads=2, kv_heads=1, head_dim=16)
    assert checks.find_fault("packed", kernels, arch, "float32") == ""


def test_a_gpus_tiles_follow_its_compute_capability():
    generations = {"8.0": "ampere", "8.6": "ada", "8.9": "ada", "9.0": "hopper", "12.0": "ada"}
    for capability, generation in generations.items():
        kernels = Kernels(
            packed="gpu", generation=hardware.gpu_for_capability(capability).generation
        )
        assert kernels.tiles_of("packed") is tiles.BY_GENERATION[generation]


@pytest.mark.parametrize("operation", ["packed", "grouped"])
def test_a_tpu_trains_float32_at_the_samplers_precision(operation):
    kernels = Kernels(packed="tpu", grouped="tpu", on_cpu=False)
    zeros = jnp.zeros((1, 512), int)

    def loss(heads):
        if operation == "grouped":
            inputs = heads[0, :, 0]
            matrices = heads[:, :128, 0]
            return kernels.multiply_grouped(inputs, matrices, zeros[0, :1], 128).sum()
        return kernels.attend_packed(
            sharding.unconstrained_mesh(), heads, heads, heads, zeros, zeros
        ).sum()

    def are_products_exact(function, dtype):
        """Returns the set of answers, over all the matrix products in the function."""
        text = str(jax.make_jaxpr(function)(jnp.ones((1, 512, 1, 128), dtype)))
        products = re.findall(r"dot_general\[.*?preferred_element_type", text, re.S)
        return {"HIGHEST" in product for product in products}

    assert are_products_exact(loss, "float32") == {True}
    assert are_products_exact(jax.grad(loss), "float32") == {True}
    assert are_products_exact(jax.grad(loss), "bfloat16") == {False}


@pytest.mark.slow
@pytest.mark.parametrize("version", ["gpu", "tpu"])
def test_the_error_of_decoding_does_not_grow_with_the_context(version):
    """Eight query heads share a key-value head, as in Qwen3-30B-A3B."""
    tokens = 2**16
    rng = np.random.default_rng(0)
    kernels = Kernels(paged=version)
    cache = jnp.asarray(rng.normal(size=(2, 64, 1, 128, 64)), "bfloat16")
    queries = jnp.asarray(rng.normal(size=(1, 1, 8, 64)), "bfloat16")
    tables = rng.integers(64, size=(1, tokens // 128), dtype="i4")
    keys, values = cache[:, tables[0, -1], None, :, -1:]  # The cache holds these already.
    attend = jax.jit(partial(kernels.attend_paged, sharding.make_mesh(1, 1)))
    pages = kernels.as_pages(*cache)
    output, _ = attend(queries, keys, values, pages, tables, np.int32([tokens - 1]))
    context = np.float32(cache)[:, tables[0]].reshape(2, tokens, 1, 64)
    expected = dense_attention(np.float32(queries[0]), *context, visible=True)
    assert np.linalg.norm(np.float32(output[0]) - expected) < 0.003 * np.linalg.norm(expected)


@pytest.mark.parametrize("seed", range(5))
def test_exactly_the_blocks_that_see_each_other_are_visited(seed):
    rng = np.random.default_rng(seed)
    ends, _, visible = packed_row([rng.integers(1, 70, parts) for parts in (4, 2, 3)], 640)
    needed = visible.reshape(-1, 16, 80, 8).any(axis=(1, 3))  # [query blocks, key blocks]
    for row, *fields in zip(needed, *portable.key_blocks_to_visit(ends, 16, 8), strict=True):
        to_visit = portable.KeyBlocks(*fields)
        assert to_visit.block(np.arange(to_visit.visits)).tolist() == np.flatnonzero(row).tolist()
    stops = portable.query_block_stops(ends, 16, 8)
    assert stops.tolist() == [np.flatnonzero(column)[-1] + 1 for column in needed.T]


@pytest.mark.parametrize("window", [1, 7, 40, 700])
def test_a_window_counts_positions_and_ends_each_key_at_its_last_query(window):
    ends, positions, visible = packed_row([(30, 50, 1, 9), (0, 20, 20), (3, 90), (60, 5, 5)], 300)
    visible &= positions[:, None] - positions < window
    mask = portable.PackedMask.build(jnp.asarray(ends), jnp.asarray(positions), window)
    whole_row = portable.TokenBlock(slice(None), jnp.arange(300))
    assert (mask.visible(whole_row, whole_row) == visible).all()
    assert mask.ends.tolist() == [np.flatnonzero(column)[-1] + 1 for column in visible.T]


@pytest.mark.quick_cases(3)
@pytest.mark.parametrize(
    ("version", "dtype"),
    [("portable", "float32"), ("gpu", "float32"), ("tpu", "float32"), ("tpu", "bfloat16")],
)
@pytest.mark.parametrize("window", [0, 100])
@pytest.mark.parametrize(("tokens", "starts"), [(1, [300, -1, 128]), (128, [256, -128, 140])])
def test_paged_attention_stores_and_reads_through_tables(version, dtype, window, tokens, starts):
    """Rows 0 and 2 share their first page, and row 1 is idle."""
    rng = np.random.default_rng(0)
    kernels = Kernels(paged=version)
    tables = np.array([[4, 0, 2], [1, 1, 1], [4, 3, 0]], "i4")
    cache = jnp.asarray(rng.normal(size=(2, 5, 3, 128, 96)), dtype)  # The keys, then the values.
    queries, keys, values = (
        jnp.asarray(rng.normal(size=(3, tokens, heads, 96)), dtype) for heads in (9, 3, 3)
    )
    attend = jax.jit(partial(kernels.attend_paged, sharding.make_mesh(1, 1), window=window))
    pages = kernels.as_pages(*cache)
    output, pages = attend(queries, keys, values, pages, tables, np.int32(starts))

    expected_cache = np.array(cache, "f4")
    for row in (0, 2):
        start = starts[row]
        already_cached = start % tokens  # A prefill can start inside its page.
        new = np.array([keys, values], "f4")[:, row].swapaxes(1, 2)[:, :, already_cached:]
        page, offset = divmod(start, 128)
        expected_cache[:, tables[row, page], :, offset : offset + new.shape[2]] = new

        context = expected_cache[:, tables[row]].swapaxes(2, 3).reshape(2, -1, 3, 96)
        distances = start - already_cached + np.arange(tokens)[:, None] - np.arange(384)
        visible = (distances >= 0) & (distances < (window or 384))
        expected = dense_attention(np.float32(queries[row]), *context, visible)
        tolerance = 1e-5 if dtype == "float32" else 1e-2
        assert_allclose(np.float32(output[row]), expected, atol=tolerance)
    expected_pages = kernels.as_pages(*expected_cache.astype(cache.dtype))
    jax.tree.map(np.testing.assert_array_equal, pages, expected_pages)


@pytest.mark.parametrize("version", VERSIONS)
def test_pages_before_the_window_are_never_read(version):
    kernels = Kernels(paged=version)
    ones = jnp.ones((1, 1, 1, 16))
    cache = jnp.ones((2, 4, 1, 128, 16)).at[:, :2].set(np.nan)
    tables = jnp.arange(4)[None]
    attend = jax.jit(partial(kernels.attend_paged, sharding.make_mesh(1, 1), window=145))
    output, _ = attend(ones, ones, ones, kernels.as_pages(*cache), tables, jnp.array([400]))
    assert_allclose(output, 1, atol=1e-5)


def sample_and_differentiate(folder, kernels, mesh, new_tokens):
    """Returns the columns of a batch sampled in segments, and its gradient, with these kernels."""
    spec, params = tiny.load(folder, mesh, kernels=kernels)
    rollout = RolloutConfig(2, 2, new_tokens, schedule="segment", segments=2, max_staleness=1)
    steps = new_tokens // 2  # A segment. The interpreter would spend as long on any idle steps.
    max_length = 140 + new_tokens
    capacity = Capacity(spec, SamplingParams(), (), slots=4, max_length=max_length, steps=steps)
    engine = Engine(capacity, (0,))
    engine.load(params)
    prompts = (Prompt(0, 0, list(range(10, 10 + size))) for size in (126, 3))
    groups = Scheduler(rollout, engine, lambda *_: next(prompts)).next_batch(2)
    learner = tiny.learner(spec, Config(rollout=rollout, learner=LearnerConfig(256)), params, 140)
    advantages = np.array([[1, -0.5], [0.3, 2]])
    every_response = np.ones(advantages.shape, bool)
    targets = TrainingTargets(advantages, every_response, every_response)
    is_real_model = spec.arch.width > 100
    with tiny.optimized() if is_real_model else contextlib.nullcontext():
        grads, stats = learner.gradient(tiny.minibatch(learner, groups, targets))
    assert stats.logprob_gap < 1e-4
    columns = (response.columns for group in groups for response in group.responses)
    return jax.tree.map(lambda *parts: np.concatenate(parts), *columns), grads


def assert_same_step(actual, expected):
    columns, grads = actual
    expected_columns, expected_grads = expected
    assert columns["token_ids"].tolist() == expected_columns["token_ids"].tolist()
    assert_allclose(columns["logprobs"], expected_columns["logprobs"], atol=1e-4)
    for name, grad in expected_grads.items():
        assert np.abs(np.subtract(grads[name], grad)).max() <= 1e-4 * np.abs(grad).max(), name


@pytest.mark.slow
@pytest.mark.parametrize(("family", "mesh"), [("qwen3", (1, 1, 1)), ("qwen3_moe", (1, 2, 2))])
def test_a_step_with_heads_of_128_agrees_with_the_portable_one(tmp_path, family, mesh):
    folder = tiny.write_model(tmp_path, family, head_dim=128)
    expected = sample_and_differentiate(folder, "portable", (1, 1, 1), 20)
    for kernels in ("gpu", "tpu"):
        assert_same_step(sample_and_differentiate(folder, kernels, mesh, 20), expected)


@pytest.mark.slow
def test_a_step_on_smollm2_agrees_with_the_portable_one():
    folder = rljax.models.hub.locate("HuggingFaceTB/SmolLM2-135M-Instruct", weights=True)
    expected = sample_and_differentiate(folder, "portable", (1, 1, 1), 4)
    for kernels in ("gpu", "tpu"):
        assert_same_step(sample_and_differentiate(folder, kernels, (1, 1, 1), 4), expected)


@pytest.mark.slow
@pytest.mark.parametrize("kernels", ["gpu", "tpu"])
def test_a_run_may_resume_under_other_kernels(model, tmp_path, kernels):
    def train(name, changes):
        config = tiny.config(model, tmp_path / name, changes=changes)
        return rljax.train(config, data=tiny.ROWS, rewards=tiny.low_ids)[-1]

    train("changed", {"steps": 1})
    resumed = train("changed", {"model.kernels": kernels})
    expected = train("same", {})
    assert resumed["reward"] == expected["reward"]
    assert resumed["logprob_gap"] < 1e-4
    assert resumed["grad_norm"] == pytest.approx(expected["grad_norm"], rel=1e-4)


def unsupported_kernel(*inputs, **options):
    raise NotImplementedError("no such instruction")


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize(
    ("broken", "cause"),
    [
        (unsupported_kernel, "no such instruction"),
        (lambda *inputs, **options: inputs[0], "off by"),
        (lambda *inputs, **options: inputs[0] * np.nan, "off by nan"),
    ],
)
def test_a_kernel_that_fails_is_replaced_only_under_auto(
    model, tmp_path, monkeypatch, capsys, request, broken, cause
):
    checks.find_fault.cache_clear()
    request.addfinalizer(checks.find_fault.cache_clear)
    devices = dataclasses.replace(hardware.detect(), kernels="gpu")
    monkeypatch.setattr(hardware, "detect", lambda: devices)
    monkeypatch.setattr(gpu, "attend_paged", broken)
    trainer = rljax.Trainer(tiny.config(model, tmp_path))
    printed = " ".join(capsys.readouterr().out.split())
    assert "paged attention failed" in printed
    assert cause in printed
    assert "flash" not in printed
    expected = Kernels(packed="gpu", paged="portable", grouped="gpu")
    assert trainer.policy.sampler.spec.kernels == expected
    with pytest.raises(rljax.RljaxError, match=f"(?s){cause}.*model.kernels"):
        rljax.Trainer(tiny.config(model, tmp_path, changes={"model.kernels": "gpu"}))


def test_a_tpu_kernel_that_jax_has_moved_fails_alone(tmp_path, monkeypatch):
    monkeypatch.delitem(sys.modules, "rljax.models.kernels.tpu", raising=False)
    monkeypatch.delattr("jax.experimental.pallas.ops.tpu.megablox", raising=False)
    monkeypatch.setitem(sys.modules, "jax.experimental.pallas.ops.tpu.megablox", None)
    kernels = Kernels(packed="tpu", paged="tpu", grouped="tpu")
    spec, _ = tiny.load(tiny.write_model(tmp_path, "qwen3_moe"))
    assert "megablox" in checks.find_fault.__wrapped__("grouped", kernels, spec.arch, "float32")
    assert kernels.as_pages(jnp.ones((1, 8)), jnp.ones((1, 8))).keys.shape == (1, 128)


@pytest.mark.parametrize(
    ("operation", "name"), [("packed", "attend_packed"), ("grouped", "multiply_grouped")]
)
def test_the_check_finds_a_wrong_gradient(tmp_path, monkeypatch, operation, name):
    kernels = Kernels(packed="gpu", paged="gpu", grouped="gpu")
    portable = getattr(Kernels()._module(operation), name)

    def without_a_gradient(first, second, *others, **options):
        return portable(first, jax.lax.stop_gradient(second), *others, **options)

    monkeypatch.setattr(kernels._module(operation), name, without_a_gradient)
    spec, _ = tiny.load(tiny.write_model(tmp_path, "qwen3_moe"))
    uncached_check = checks.find_fault.__wrapped__
    assert uncached_check(operation, kernels, spec.arch, "float32").endswith("off by 100%")
