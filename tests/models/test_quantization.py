"""Quantized weights and the int8 KV cache, against plain NumPy and a plain transformer."""

import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import rljax
from rljax import cli
from rljax.checkpoints.model_source import ModelSource
from rljax.cli import commands
from rljax.config.validation import validate
from rljax.devices import sharding
from rljax.models import quantization
from rljax.models.architecture import read_architecture
from rljax.models.kernels.dispatch import Kernels, QuantizedMatrix
from rljax.models.layout import Weight, weight_table
from rljax.models.weights import read_params, write_params
from tests import tiny
from tests.models.test_kernels import VERSIONS, dense_attention
from tests.plain import PlainModel

QLORA = {"lora.rank": 4, "model.quantize": "int4"}
quantize = jax.jit(quantization.quantize, static_argnums=1)


def plain_dequantize(codes, scales, offsets, bits):
    """Returns the matrices that the three arrays stand for, one group at a time."""
    codes, scales, offsets = (np.asarray(part, np.float32) for part in (codes, scales, offsets))
    groups = []
    for index, packed in enumerate(np.split(codes, scales.shape[-2], axis=-2)):
        group = np.concatenate([packed % 16, packed // 16], axis=-2) if bits == 4 else packed
        groups.append(group * scales[..., [index], :] + offsets[..., [index], :])
    return np.concatenate(groups, axis=-2)


def write_dequantized(model, folder, quantize):
    """Writes a float32 model that has the values of the quantized one."""
    arch = read_architecture(model)
    params = read_params(model, arch, sharding.make_mesh(1, 1), quantize=quantize)
    for name in weight_table(arch):
        if f"{name}_scales" in params:
            parts = [params[part] for part in quantization.part_names(name)]
            params[name] = plain_dequantize(*parts, bits=int(quantize[3:]))
    folder.mkdir()
    for file in model.glob("*.json"):
        (folder / file.name).write_bytes(file.read_bytes())
    write_params(folder, arch, params)
    return folder


def train(model, workdir, changes, recipe="lite_ppo", **options):
    config = tiny.config(model, workdir, recipe, changes)
    return rljax.train(config, data=tiny.ROWS, rewards=tiny.low_ids, **options)


@pytest.mark.parametrize(("bits", "group_size"), [(8, 128), (4, 32)])
def test_quantizing_is_at_least_as_exact_as_a_grid_from_the_least_weight_to_the_largest(
    bits, group_size
):
    matrix = np.random.default_rng(0).standard_t(5, (256, 48)).astype(np.float32) / 50
    matrix[:, 0] = 0
    matrix[:, 1] = 0.25
    codes, scales, offsets = quantize(matrix, bits)
    assert codes.nbytes == matrix.size * bits // 8 and scales.shape == (256 // group_size, 48)
    restored = plain_dequantize(codes, scales, offsets, bits)
    assert_allclose(restored[:, :2], matrix[:, :2], atol=0)

    groups = matrix[:, 2:].reshape(-1, group_size, 46)
    least = groups.min(1, keepdims=True)
    step = np.ptp(groups, axis=1, keepdims=True) / (2**bits - 1)
    plain_error = np.linalg.norm(np.round((groups - least) / step) * step + least - groups)
    assert np.linalg.norm(restored - matrix) < {8: 1.03, 4: 0.96}[bits] * plain_error


@pytest.mark.parametrize("version", ["portable", "gpu"])
@pytest.mark.parametrize(("bits", "tokens"), [(8, 3), (4, 70)])
def test_the_product_with_a_quantized_layer(version, bits, tokens):
    rng = np.random.default_rng(0)
    stacks = quantize(rng.normal(size=(3, 384, 96)).astype("f4"), bits)
    inputs = rng.normal(size=(tokens, 1, 384)).astype("f4")
    layout = Weight("", (3, 384, 96), (None, None, None), bits=bits)

    @jax.jit
    def project(matrix):
        mesh = sharding.unconstrained_mesh()
        return Kernels(quantized=version).project_quantized(mesh, inputs, matrix, layout)

    matrix = QuantizedMatrix(list(stacks), jnp.int32(2))
    assert ("quantized_product" in str(jax.make_jaxpr(project)(matrix))) == (version == "gpu")
    assert_allclose(project(matrix), inputs @ plain_dequantize(*stacks, bits)[2], atol=1e-4)


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("llama", {}),
        ("qwen2", {"model.quantize": "int8", "mesh.fsdp": 2, "mesh.tensor": 2}),
        ("qwen3", {"model.kernels": "gpu"}),
        ("qwen3_moe", {}),
    ],
)
def test_sampler_and_learner_both_run_the_quantized_values(tmp_path, family, changes):
    """A step with a quantized base must equal one with a float32 base that has those values."""
    changes = QLORA | changes
    model = tiny.write_model(tmp_path / "model", family)
    twin = write_dequantized(model, tmp_path / "twin", changes["model.quantize"])
    policy = rljax.Policy(tiny.config(model, tmp_path, changes=changes))
    groups = policy.sample(tiny.ROWS[:2])
    assert policy.learner.frozen_params["query"].dtype == np.uint8

    ids = [*groups[0].prompt.token_ids, *groups[0].responses[0].token_ids]
    sampled = groups[0].responses[0].logprobs
    if family != "qwen3_moe":
        known = policy.learner.spec.vocab_limit
        quantized, original = (
            PlainModel(folder).logprobs(ids, known=known)[-len(sampled) :]
            for folder in (twin, model)
        )
        assert np.abs(sampled - quantized).max() < 1e-4 < 1e-3 < np.abs(sampled - original).max()
    advantages = np.random.default_rng(0).normal(size=(2, 4))
    found = policy.update(groups, advantages)
    unquantized = rljax.Policy(tiny.config(twin, tmp_path, changes={"lora.rank": 4}))
    expected = unquantized.update(groups, advantages)
    assert max(found["logprob_gap"], expected["logprob_gap"]) < 1e-4
    assert found["grad_norm"] == pytest.approx(expected["grad_norm"], rel=1e-4)


@pytest.mark.heavy
def test_the_kernel_decodes_with_weights_split_over_devices(tmp_path):
    mesh = sharding.make_mesh(2, 1, 2)
    rng = np.random.default_rng(0)
    stacks = quantize(rng.normal(size=(2, 128, 64)).astype("f4"), 4)
    inputs = rng.normal(size=(4, 1, 128)).astype("f4")
    project = jax.jit(Kernels(quantized="gpu").project_quantized, static_argnums=(0, 3))
    for axes in ((None, "embed", "heads"), (None, "inputs", None)):
        layout = Weight("", (2, 128, 64), axes, bits=4)
        output = project(mesh, inputs, QuantizedMatrix(list(stacks), 1), layout)
        assert_allclose(output, inputs @ plain_dequantize(*stacks, 4)[1], atol=1e-4)


@pytest.mark.heavy
def test_a_quantized_run_resumes_is_evaluated_as_it_trained_and_exports_the_original_base(
    model, tmp_path, capsys
):
    changes = QLORA | {"rollout.cache_dtype": "int8", "eval.every": 2}
    history = train(model, tmp_path / "whole", changes | {"steps": 4}, eval_data=tiny.ROWS)
    for steps in (2, 4):
        train(model, tmp_path / "pieces", changes | {"steps": steps}, eval_data=tiny.ROWS)
    tiny.assert_same_run(tmp_path / "whole", tmp_path / "pieces")
    with pytest.raises(rljax.RljaxError, match=r"model\.quantize"):
        train(model, tmp_path / "whole", changes | {"model.quantize": "int8"}, eval_data=tiny.ROWS)

    evaluation = rljax.evaluate(tmp_path / "whole", data=tiny.ROWS, rewards=tiny.low_ids)
    assert evaluation.items() <= history[-1].items()
    config = tiny.config(model, tmp_path, changes={"rollout.cache_dtype": "int8"})
    assert evaluation == rljax.evaluate(
        tmp_path / "whole", config, data=tiny.ROWS, rewards=tiny.low_ids
    )
    assert cli.main(["generate", str(tmp_path / "whole"), "Hi"]) == 0

    rljax.export(tmp_path / "whole", tmp_path / "out")
    policy = rljax.Policy(tiny.config(model, tmp_path, changes=changes))
    policy.restore(tmp_path / "whole")
    change = 32 / 4 * policy.params["up_lora_a"] @ policy.params["up_lora_b"]
    assert_allclose(
        tiny.load(tmp_path / "out")[1]["up"], tiny.load(model)[1]["up"] + change, atol=1e-6
    )

    # As a teacher, the run's adapters aren't merged in and rounded away.
    student = rljax.Policy(
        tiny.config(model, tmp_path, changes=changes | {"teacher.name": str(tmp_path / "whole")})
    )
    (group,) = student.sample(tiny.ROWS[:1])
    student.assess([group])
    expected = policy.logprobs([group])[0][0]
    assert_allclose(group.responses[0].columns["teacher_logprobs"], expected, atol=1e-5)


@pytest.mark.heavy
def test_without_lora_only_the_teacher_is_quantized(model, tmp_path):
    changes = {"model.quantize": "int8", "teacher.name": str(model)}
    policy = rljax.Policy(tiny.config(model, tmp_path, changes=changes))
    (group,) = policy.sample(tiny.ROWS[:1])
    policy.assess([group])
    response = group.responses[0]
    ids = [*group.prompt.token_ids, *response.token_ids]
    twin = write_dequantized(model, tmp_path / "twin", "int8")
    for found, folder in ((response.logprobs, model), (response.columns["teacher_logprobs"], twin)):
        assert_allclose(found, PlainModel(folder).logprobs(ids)[-len(response) :], atol=1e-4)

    history = train(model, tmp_path / "run", changes | {"steps": 1}, eval_data=tiny.ROWS)
    evaluation = rljax.evaluate(tmp_path / "run", data=tiny.ROWS, rewards=tiny.low_ids)
    assert evaluation.items() <= history[-1].items()
    asked = commands._config_for_source(str(tmp_path / "run"), ["--config.model.quantize=int8"])
    source = ModelSource(tmp_path / "run", config=validate(asked))
    assert source.frozen_spec(source.spec(sharding.make_mesh(1, 1), print)).quantize == "int8"


@pytest.mark.heavy
def test_a_quantized_judge_and_reward_model(model, tmp_path):
    chat = [{"role": "user", "content": "Is it right?"}]
    twin = write_dequantized(model, tmp_path / "twin", "int4")
    judge = rljax.LocalJudge(model, quantize="int4")
    assert judge([chat]) == rljax.LocalJudge(twin)([chat]) != rljax.LocalJudge(model)([chat])

    folder = tiny.write_reward_model(tmp_path / "reward")
    (exact,) = rljax.RewardModel(folder)(["Hi"], ["Hello"])
    (quantized,) = rljax.RewardModel(folder, quantize="int8")(["Hi"], ["Hello"])
    assert 0 < abs(quantized - exact) < 1e-3


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model.quantize": "int8"}, "all the weights train.*lora.rank"),
        ({"model.quantize": "int8", "judge.model": "a", "judge.url": "b"}, "all the weights train"),
        ({"model.quantize": "nf4"}, "int8"),
        ({"rollout.cache_dtype": "fp8"}, "int8"),
        ({"rollout.cache_dtype": "int8", "rollout.engine": "a:b"}, "a KV cache of its own"),
        ({"model.dtype": "float16", "model.kernels": "tpu"}, "TPU has no float16"),
    ],
)
def test_an_option_that_cannot_apply_is_refused(model, tmp_path, changes, message):
    with pytest.raises(rljax.RljaxError, match=message):
        train(model, tmp_path / "run", changes)
    assert not (tmp_path / "run/metrics.jsonl").exists()


@pytest.mark.parametrize("version", VERSIONS)
@pytest.mark.parametrize("window", [0, pytest.param(100, marks=pytest.mark.heavy)])
def test_attention_over_an_int8_cache(version, window):
    """Prefills two pages and decodes a token, and compares with attention over rounded vectors."""
    rng = np.random.default_rng(0)
    queries, keys, values = (
        (rng.normal(size=(257, heads, 16)) * rng.uniform(0.1, 3, (257, heads, 1))).astype("f4")
        for heads in (4, 2, 2)
    )
    kernels = Kernels(paged=version, int8_cache=True)
    tables = np.array([[2, 0, 3]] * 2, np.int32)

    @jax.jit
    def prefill_and_decode(*heads):
        mesh = sharding.unconstrained_mesh()
        pages = kernels.as_pages(*jnp.zeros((2, 4, 2, 128, 16)))
        blocks = (array[:256].reshape(2, 128, -1, 16) for array in heads)
        starts = jnp.array([0, 128])
        prefilled, pages = kernels.attend_paged(mesh, *blocks, pages, tables, starts, window)
        last = (array[None, 256:] for array in heads)
        decoded, pages = kernels.attend_paged(
            mesh, *last, pages, tables[:1], starts[1:] * 2, window
        )
        return jnp.concatenate([*prefilled, *decoded]), pages

    def rounded(vectors):
        scales = np.abs(vectors).max(-1, keepdims=True) / 127
        return np.round(vectors / scales) * scales

    output, pages = prefill_and_decode(queries, keys, values)
    assert pages.keys.dtype == pages.values.dtype == np.int8
    visible = np.tri(257, dtype=bool) & ~np.tri(257, k=-(window or 257), dtype=bool)
    expected = dense_attention(queries, rounded(keys), rounded(values), visible)
    assert_allclose(output, expected, atol=2e-4)


@pytest.mark.heavy
def test_an_int8_cache_keeps_its_scales_when_pages_are_shared_grown_and_preempted(model, tmp_path):
    sizes = {"rollout.cache_dtype": "int8", "rollout.max_new_tokens": 100, "mesh.tensor": 2}
    prompts = ["a" * 250, "b" * 70]
    logprobs = []
    for changes in ({}, {"rollout.cache_tokens": 640}):
        policy = rljax.Policy(tiny.config(model, tmp_path, changes=sizes | changes))
        groups = policy.sample(prompts)
        logprobs.append([response.logprobs for group in groups for response in group.responses])
    exact = [values for group in policy.logprobs(groups) for values in group]
    assert 1e-4 < np.abs(np.concatenate(logprobs[0]) - np.concatenate(exact)).max() < 0.1
    assert_allclose(*map(np.concatenate, logprobs), atol=5e-3)


MEASURE_LOADING = """
import re, sys, jax
from pathlib import Path
from rljax.devices import sharding
from rljax.models.architecture import read_architecture
from rljax.models.weights import read_params

def resident_bytes(field):
    return 1024 * int(re.search(rf"{field}:\\s+(\\d+)", Path("/proc/self/status").read_text())[1])

folder = Path(sys.argv[1])
arch = read_architecture(folder)
def load():
    return jax.block_until_ready(
        read_params(folder, arch, sharding.make_mesh(1, 1), "float16", sys.argv[2] or None)
    )
load()  # The compiler's memory doesn't grow with the model, so it is left out.
before = resident_bytes("VmRSS")
Path("/proc/self/clear_refs").write_text("5")
params = load()
print(resident_bytes("VmHWM") - before - sharding.device_bytes(params))
"""


@pytest.mark.slow
@pytest.mark.parametrize(("quantize", "most_share"), [("", 0.7), ("int4", 0.15)])
def test_the_host_never_holds_the_whole_model(tmp_path, quantize, most_share):
    """Loads Qwen3-4B's layers at a fifth of their width, on a CPU, which is the device too."""
    sizes = {"hidden_size": 512, "intermediate_size": 1952, "num_hidden_layers": 36}
    model = tiny.write_model(tmp_path, "qwen3", dtype=jnp.bfloat16, head_dim=128, **sizes)
    command = [sys.executable, "-c", MEASURE_LOADING, str(model), quantize]
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MALLOC_MMAP_THRESHOLD_", "65536")  # So that freed arrays leave the process.
        # At this size, running takes longer than compiling.
        patch.setenv("XLA_FLAGS", "")
        patch.setenv("JAX_DISABLE_MOST_OPTIMIZATIONS", "0")
        beside_weights = int(subprocess.check_output(command))
    share = beside_weights / (model / "model.safetensors").stat().st_size
    print(f"Beside the loaded weights, the peak is {share:.1%} of the checkpoint's size.")
    assert share < most_share
