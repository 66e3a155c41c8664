"""The papers' settings: lowered for their accelerators, planned, and run at a small size."""

import dataclasses
import importlib.metadata
import math
import re
from pathlib import Path
from types import SimpleNamespace

import jax
import pytest

import rljax
from rljax import assembly, cli
from rljax.algorithms.loading import PluginLoader
from rljax.cli import flags, plan, plan_compile
from rljax.config.validation import validate
from rljax.devices import hardware
from rljax.learner import learner
from rljax.models.architecture import read_architecture
from rljax.models.layout import weight_table
from tests import tiny
from tests.devices import shapes

CONFIGS = Path(__file__).parents[2] / "configs"
# For each config: its accelerator, their number, and its model's published billions of weights.
FULL_SIZE = {
    "lite_ppo_qwen3_4b": ("h100", 8, 4.0),
    "gfpo_phi4": ("h100", 32, 14.7),
    "ulorl_qwen3_30b": ("v5p", 128, 30.5),
    "sorted_rl_llama_8b": ("h100", 8, 8.0),
    "sorted_ppo_qwen_32b": ("h100", 64, 32.8),
    "rdpo_mixture": ("h100", 8, 8.2),
    "gsm8k_lora": ("t4", 1, 1.5),
}


def full_size_config(name, folder):
    """Returns a config of configs/, whose model is a config.json in the folder."""
    values = flags.parse([f"--config={CONFIGS / name}.py"])
    values.model.name = str(shapes.write_config(values.model.name, folder))
    return validate(values)


def sampler_and_learners(spec, config, prompt_tokens):
    learners = assembly.build_learners(spec, config, PluginLoader(config, print), prompt_tokens)
    return assembly.build_sampler(spec, config, prompt_tokens, learners=learners), learners


def plan_text(*arguments, **options):
    return "\n".join(plan.plan(*arguments, **options))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "tpu"),
    [
        *((name, "v5p") for name in FULL_SIZE),
        *((name, tpu) for name in ("gsm8k_lora", "ulorl_qwen3_30b") for tpu in ("v5e", "v6e")),
    ],
)
def test_the_programs_lower_for_tpus_with_their_kernels(tmp_path, name, tpu):
    config = full_size_config(name, tmp_path)
    _, count, billions = FULL_SIZE[name]
    arch = read_architecture(tmp_path, config.model.yarn_factor)
    weights = sum(math.prod(weight.shape) for weight in weight_table(arch).values())
    assert round(weights / 1e9, 1) == billions
    assert "Lowered, not compiled" in plan_text(config, tpu, count, compiles=True, hlo=tmp_path)
    for program, kernel in (
        ("prefill", "paged_attention_by_page"),
        ("decode", "paged_flash_attention"),
        ("gradient", "splash_mha_dkv"),
    ):
        text = (tmp_path / f"{program}.txt").read_text()
        assert f"num_partitions = {count} " in text and f'kernel_name = "{kernel}' in text
        assert ("@gmm" in text) == bool(arch.experts)


@pytest.mark.slow
@pytest.mark.parametrize("name", shapes.OTHER_FAMILIES + shapes.LARGE_MIXTURES)
def test_each_family_lowers_for_a_tpu(tmp_path, capsys, name):
    model = f"--config.model.name={shapes.write_config(name, tmp_path)}"
    options = "--config.rollout.max_new_tokens=8192", "--accelerator=v5p-8", f"--hlo={tmp_path}"
    assert cli.main(["plan", "--config=lite_ppo", model, *options, "--compile"]) == 0
    assert "Lowered, not compiled" in capsys.readouterr().out
    for program, kernel in (("decode", "paged_"), ("gradient", "splash_mha_dkv")):
        assert f'kernel_name = "{kernel}' in (tmp_path / f"{program}.txt").read_text()


@pytest.mark.parametrize("name", FULL_SIZE)
def test_each_config_is_planned_to_fit_its_hardware(tmp_path, name):
    accelerator, count, _ = FULL_SIZE[name]
    assert "It fits" in plan_text(full_size_config(name, tmp_path), accelerator, count)


def test_the_plan_knows_slices_memory_fractions_and_the_caches_size(tmp_path, monkeypatch):
    config = full_size_config("lite_ppo_qwen3_4b", tmp_path)
    assert plan_text(config, "v5e-8", None) == plan_text(config, "v5e", 8)
    assert plan_text(config, "v5p-16", None) == plan_text(config, "v5p", 8)
    with pytest.raises(rljax.RljaxError, match="v5e-8 has 8 devices"):
        plan_text(config, "v5e-8", 4)

    def responses_held():
        pattern = r"([\d,]+) tokens, which hold ([\d,]+) responses of full length"
        found = re.search(pattern, plan_text(config, "h100", 8)).groups()
        tokens, responses = (int(number.replace(",", "")) for number in found)
        assert responses == 8 * (tokens // 8 // (1024 + 8192))
        return responses

    for variable in ("XLA_PYTHON_CLIENT_MEM_FRACTION", "XLA_CLIENT_MEM_FRACTION"):
        monkeypatch.delenv(variable, raising=False)
    assert "71.2 GiB" in plan_text(config, "h100", 8)  # 90% of its 79.1.
    monkeypatch.setenv("XLA_PYTHON_CLIENT_MEM_FRACTION", "0.75")
    at_default_share = responses_held()
    monkeypatch.setenv("XLA_PYTHON_CLIENT_MEM_FRACTION", ".95")
    assert "75.1 GiB" in plan_text(config, "h100", 8) and responses_held() > 1.3 * at_default_share
    monkeypatch.setenv("XLA_PYTHON_CLIENT_MEM_FRACTION", "95%")
    with pytest.raises(rljax.RljaxError, match="XLA_PYTHON_CLIENT_MEM_FRACTION must be"):
        plan_text(config, "h100", 8)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--accelerator=v5e --config.model.dtype=float16", "no float16"),
        ("--config.model.quantize=int4", "all the weights train"),
        ("--accelerator=h100 --hlo=out", "Add --compile"),
        ("--count=64 --compile", "name them with --accelerator"),
        ("--accelerator=v5e --config.model.kernels=gpu", "devices are TPUs"),
        ("--accelerator=t4 --config.model.kernels=gpu", "too old"),
        ("--accelerator=v5e --compile --hlo=/dev/null/out", "Can't write in"),
    ],
)
def test_a_plan_that_cannot_be_made_says_why(model, capsys, options, message):
    assert cli.main(["plan", f"--config.model.name={model}", *options.split()]) == 1
    assert re.search(message, capsys.readouterr().err)


@pytest.mark.parametrize(
    ("installed", "is_enough"),
    [
        ({"jax-cuda12-plugin", "nvidia-cuda-nvcc-cu12"}, True),
        ({"jax-cuda13-plugin", "nvidia-cuda-nvcc"}, True),
        ({"jax-cuda12-plugin"}, False),
    ],
)
def test_compiling_for_a_gpu_takes_either_version_of_cuda(monkeypatch, installed, is_enough):
    def version(package):
        if package not in installed:
            raise importlib.metadata.PackageNotFoundError(package)
        return "1.0"

    monkeypatch.setattr(importlib.metadata, "version", version)
    topology = SimpleNamespace(devices=jax.devices()[:1])
    monkeypatch.setattr(plan_compile.topologies, "get_topology_desc", lambda *_, **__: topology)
    if is_enough:
        assert plan_compile.mesh_for("h100", (1, 1, 1)).size == 1
    else:
        with pytest.raises(rljax.RljaxError, match="needs XLA's GPU compiler"):
            plan_compile.mesh_for("h100", (1, 1, 1))


@pytest.mark.parametrize(
    ("capability", "dtype", "kernels"),
    [("7.5", "float16", "portable"), ("8.0", "bfloat16", "gpu"), ("12.0", "bfloat16", "gpu")],
)
def test_only_a_gpu_with_bfloat16_uses_it(monkeypatch, capability, dtype, kernels):
    device = SimpleNamespace(
        platform="gpu", compute_capability=capability, memory_stats=lambda: {"bytes_limit": 2**34}
    )
    monkeypatch.setattr(jax, "local_devices", lambda: [device])
    assert (hardware.detect().compute_dtype, hardware.detect().kernels) == (dtype, kernels)


def test_a_gpu_that_reports_no_memory_is_not_given_the_hosts(monkeypatch):
    device = SimpleNamespace(platform="gpu", memory_stats=lambda: None)
    monkeypatch.setattr(jax, "local_devices", lambda: [device])
    with pytest.warns(UserWarning, match="rollout.cache_tokens"):
        assert hardware.detect().memory_bytes == 0.75 * 15 * 2**30


def test_weights_are_gathered_only_if_they_must_be_and_then_with_a_warning(tmp_path):
    config = full_size_config("gfpo_phi4", tmp_path)
    roomier = plan_text(config, "a100-40", 32)
    tighter = plan_text(config, "a100-40", 12)
    assert "split over 2 devices" in roomier and "slow" not in roomier
    assert "Decoding will be slow" in tighter


def test_a_kept_cache_is_counted_beside_an_evaluations_and_only_where_it_is_kept(tmp_path):
    config = full_size_config("lite_ppo_qwen3_4b", tmp_path)

    def planned(**changes):
        rollout = dataclasses.replace(config.rollout, keep_cache=True, **changes)
        return plan_text(dataclasses.replace(config, rollout=rollout), "h100", 8)

    warning = "rollout.keep_cache has no effect without responses that outlast a step.\n"
    for never_kept in (planned(), planned(schedule="sorted", max_staleness=0)):
        assert warning in never_kept
        assert never_kept.replace(warning, "") == plan_text(config, "h100", 8)
    assert "It fits" in planned(schedule="sorted")
    assert "doesn't fit" in planned(schedule="sorted", cache_tokens=2_000_000)


def test_a_t4_is_planned_in_float16_and_warned_off_bfloat16(tmp_path):
    config = full_size_config("gsm8k_lora", tmp_path)
    assert "t4, in float16" in plan_text(config, "t4", 1)
    in_bfloat16 = dataclasses.replace(
        config, model=dataclasses.replace(config.model, dtype="bfloat16")
    )
    assert "no bfloat16 arithmetic" in plan_text(in_bfloat16, "t4", 1)
    assert "no bfloat16 arithmetic" not in plan_text(in_bfloat16, "l4", 1)


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted(set(FULL_SIZE) - {"rdpo_mixture"}))  # See test_mixtures.
def test_the_small_variants_run(model, tmp_path, name):
    command = [
        "train",
        f"--config={CONFIGS / name}.py:small",
        f"--config.model.name={model}",
        f"--config.workdir={tmp_path}",
        "--config.eval.prompts=2",
        "--config.mesh.fsdp=1",
        "--config.mesh.data=1",
    ]
    assert cli.main(command) == 0
    assert [line["step"] for line in tiny.read_lines(tmp_path / "metrics.jsonl")] == [0, 1, 2, 3]


def test_a_plan_that_does_not_fit_gives_flags_that_do(tmp_path, capsys):
    command = [
        "plan",
        f"--config.model.name={shapes.write_config('Qwen3-4B-Base', tmp_path)}",
        "--accelerator=l4",
    ]
    assert cli.main(command) == 0
    report = capsys.readouterr().out
    assert re.search(r"optimizer +29\.97 +29\.97", report)  # 4.022 billion × 8 bytes.
    assert "doesn't fit" in report and "The largest part is the optimizer" in report
    suggestions = re.findall("It would fit with (.*)", report)
    assert len(suggestions) == 2
    for suggestion in suggestions:
        assert cli.main([*command, *suggestion.split()]) == 0
        assert "It fits" in capsys.readouterr().out
    assert cli.main([*command, "--accelerator=h101"]) == 1
    assert "h100" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "gpu", "change"),
    [
        ("Qwen3-4B-Base", "t4", "lora.rank=16"),
        ("Qwen3-32B", "h100", "lora.rank=16 --config.model.quantize=int8"),
        ("Qwen3-8B", "t4", "lora.rank=16 --config.model.quantize=int4"),
    ],
)
def test_the_plan_names_the_smallest_change_that_fits(tmp_path, capsys, name, gpu, change):
    model = f"--config.model.name={shapes.write_config(name, tmp_path)}"
    command = ["plan", model, "--config.rollout.max_new_tokens=2048", f"--accelerator={gpu}"]
    assert cli.main(command) == 0
    assert f"It would fit with --config.{change}\n" in capsys.readouterr().out


def test_the_plan_for_a_critic_that_does_not_fit_and_a_model_that_cannot_load(tmp_path, capsys):
    model = f"--config.model.name={shapes.write_config('Qwen3-8B', tmp_path)}"
    assert cli.main(["plan", "--config=ppo", model, "--accelerator=t4"]) == 0
    assert "It would fit with --count=" in capsys.readouterr().out

    (tmp_path / "adapter").mkdir()
    (tmp_path / "adapter/adapter_config.json").write_text("{}")
    settings = "lora.rank=16", "model.quantize=int4", f"model.adapter={tmp_path}/adapter"
    config_flags = [f"--config.{setting}" for setting in settings]
    assert cli.main(["plan", model, "--accelerator=t4", *config_flags]) == 0
    assert "won't load" in capsys.readouterr().out


def test_the_plan_counts_quantized_weights_and_an_int8_cache(tmp_path, capsys):
    model = f"--config.model.name={shapes.write_config('Qwen3-8B', tmp_path)}"
    settings = "lora.rank=1", "model.quantize=int4", "rollout.cache_dtype=int8", "rollout.slots=64"
    more = "rollout.max_new_tokens=2048", "rollout.cache_tokens=65536"
    config_flags = [f"--config.{setting}" for setting in (*settings, *more)]
    assert cli.main(["plan", model, "--accelerator=t4", *config_flags]) == 0
    report = capsys.readouterr().out
    assert "in float16, with int4 weights, with an int8 KV cache" in report
    # 6.946 billion weights at 5 bits, the embedding and the head at 16, and 11 MB of adapters.
    assert re.search(r"weights +6\.37 +6\.37", report)
    # Tokens × layers × (keys, values) × heads × (128 bytes and a float32 scale).
    assert re.search(rf"cache +{65536 * 36 * 2 * 8 * 132 / 2**30:.2f} ", report)


def test_running_out_of_memory_names_the_same_settings(model, tmp_path, monkeypatch):
    def allocate_too_much(*_):
        jax.numpy.ones(2**46).block_until_ready()

    monkeypatch.setattr(learner.Learner, "update", allocate_too_much)
    message = r"(?s)out of memory.*micro_batch_tokens.*rljax plan"
    with pytest.raises(rljax.RljaxError, match=message):
        rljax.train(tiny.config(model, tmp_path), data=tiny.ROWS, rewards=tiny.low_ids)


def compiled_bytes(sampler, learners, name):
    """Returns what XLA says a program needs, with whatever else the device holds beside it."""
    program = plan_compile.programs_of_run(sampler, learners)[name]
    return plan_compile.compile_program(program, "cpu").total


def on_cpu_mesh(folder, changes, prompt_tokens):
    """Returns a run's sampler and learners on the CPUs, in float32, since they widen bfloat16."""
    values = rljax.recipe("lite_ppo")
    values.update_from_flattened_dict({"mesh.data": 1, "mesh.fsdp": 1} | changes)
    config = validate(values)
    spec = plan.abstract_spec(config, read_architecture(folder), hardware.detect(), 4)
    return sampler_and_learners(plan_compile.spec_on_target_mesh(spec, None), config, prompt_tokens)


ESTIMATED = [
    ("SmolLM2-135M-Instruct", {}),
    ("SmolLM2-135M-Instruct", {"rollout.max_new_tokens": 4000, "mesh.data": 4}),
    ("Qwen2.5-1.5B-Instruct", {"lora.rank": 16, "rollout.max_new_tokens": 1900}),
    ("Qwen3-4B-Base", {"mesh.fsdp": 4, "rollout.max_new_tokens": 20000, "loss.kl_weight": 0.1}),
    ("Llama-3.1-8B-Instruct", {"mesh.tensor": 4, "rollout.max_new_tokens": 30000}),
    ("Phi-4-reasoning", {"mesh.fsdp": 2, "mesh.tensor": 2, "rollout.max_new_tokens": 32000}),
    ("Qwen3-30B-A3B", {"mesh.fsdp": 2, "mesh.tensor": 2, "rollout.max_new_tokens": 39000}),
]


@pytest.mark.slow
@pytest.mark.parametrize(("name", "changes"), ESTIMATED)
def test_the_plan_is_within_a_fifth_of_xlas_analysis(tmp_path, name, changes):
    changes = changes | {"rollout.cache_tokens": 2**17}
    sampler, learners = on_cpu_mesh(shapes.write_config(name, tmp_path), changes, prompt_tokens=100)
    needs = assembly.memory_needs(sampler, learners)
    for phase, program in (("update", "gradient"), ("rollout", "decode")):
        parts = getattr(needs, phase)
        # Neither program is given the optimizer's state.
        compiled = compiled_bytes(sampler, learners, program) - parts["optimizer"]
        estimate = sum(parts.values()) - parts["optimizer"]
        if phase == "rollout":  # These are a prefill's, and decoding needs no room for them.
            estimate -= parts["activations"]
        print(name, phase, round(estimate / compiled, 2))
        assert estimate == pytest.approx(compiled, rel=0.2)


@pytest.mark.slow
def test_training_memory_is_linear_in_length(model):
    sizes = {}
    for length in (2**13, 2**15, 2**17):
        changes = {"rollout.max_new_tokens": length - 1}
        sampler, learners = on_cpu_mesh(model, changes, prompt_tokens=1)
        sizes[length] = compiled_bytes(sampler, learners, "gradient")
        estimate = sum(assembly.memory_needs(sampler, learners).update.values())
        assert estimate == pytest.approx(sizes[length], rel=0.2)
    print(sizes)
    assert sizes[2**17] < 4.2 * sizes[2**15] and sizes[2**15] < 4.2 * sizes[2**13]
