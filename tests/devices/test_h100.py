"""What XLA's GPU compiler makes of the programs, with no GPU. Nothing here is run."""

import dataclasses
import math
import re
from pathlib import Path
from typing import NamedTuple

import pytest

from rljax import assembly, cli
from rljax.algorithms.loading import PluginLoader
from rljax.cli import flags, plan, plan_compile
from rljax.config.validation import validate
from rljax.devices import hardware
from rljax.models.architecture import read_architecture
from rljax.models.layout import weight_table
from tests.devices import hlo_traffic, shapes

pytestmark = pytest.mark.slow

CONFIGS = Path(__file__).parents[2] / "configs"
# The number of H100s that each config's docstring says it is sized for.
H100_COUNTS = {
    path.stem: int(found[1])
    for path in sorted(CONFIGS.glob("*.py"))
    if (found := re.search(r"(\d+) × H100", path.read_text()))
}
GIB = 2**30
LAUNCHES_NOTHING = {"parameter", "get-tuple-element", "tuple", "bitcast", "while"}
COLLECTIVE = re.compile("all-|collective-|reduce-scatter|ragged-all")


class PlannedRun:
    """The sampler and learners of the run that some flags describe, on `count` absent GPUs.

    Args:
        layers: fewer than the model has, to compile faster.
        sizes: other fields of the architecture to replace.
    """

    def __init__(self, folder, count, *config_flags, gpu="h100", layers=None, **sizes):
        values = flags.parse(list(config_flags))
        shapes.write_config(values.model.name, folder)
        config = validate(values)
        full_arch = read_architecture(folder)
        arch = dataclasses.replace(full_arch, layers=layers or full_arch.layers, **sizes)
        devices = hardware.of_accelerator(gpu)
        if layers:  # The memory shrinks too, so that the weights are placed as at full size.
            share = weight_count(arch) / weight_count(full_arch)
            devices = dataclasses.replace(devices, memory_bytes=int(devices.memory_bytes * share))
        self.spec = plan_compile.spec_on_target_mesh(
            plan.abstract_spec(config, arch, devices, count), gpu
        )
        prompt_tokens = config.data.max_prompt_tokens or 512
        plugins = PluginLoader(config, print)
        self.learners = assembly.build_learners(self.spec, config, plugins, prompt_tokens)
        self.sampler = assembly.build_sampler(
            self.spec, config, prompt_tokens, learners=self.learners
        )
        self.capacity = self.sampler.capacity()

    def compile(self, name):
        program = plan_compile.programs_of_run(self.sampler, self.learners)[name]
        return plan_compile.compile_program(program, "gpu")

    def estimated_activation_bytes(self):
        return assembly.memory_needs(self.sampler, self.learners).update["activations"]


class Launch(NamedTuple):
    """An operation that the GPU is given."""

    name: str
    kind: str
    shape: list[int]  # Of its largest result.


def weight_count(arch):
    return sum(math.prod(weight.shape) for weight in weight_table(arch).values())


def lite_ppo_flags(model, prompts, new_tokens):
    sizes = f"--config.rollout.prompts={prompts}", f"--config.rollout.max_new_tokens={new_tokens}"
    return "--config=lite_ppo", f"--config.model.name={model}", *sizes


def launches(text):
    """Yields a program's operations, without those inside fusions."""
    fused = set(re.findall(r"calls=(%[\w.-]+)", text))
    for computation in re.split(r"\n(?=(?:ENTRY )?%)", text):
        if computation.split()[0] in fused:
            continue
        for name, types, kind in re.findall(r"%(\S+) = (.*?) ([\w-]+)\(", computation):
            results = [
                [int(size) for size in shape.split(",")]
                for shape in re.findall(r"\[([\d,]+)\]", types)
            ]
            if results and kind not in LAUNCHES_NOTHING:
                yield Launch(name, kind, max(results, key=math.prod))


def largest_collective(text):
    """Returns the number of elements in the largest array that goes between devices."""
    return max(math.prod(op.shape) for op in launches(text) if COLLECTIVE.match(op.kind))


def loops_without_a_fixed_length(text):
    return [line for line in text.splitlines() if " while(" in line and "known_trip" not in line]


def test_decoding_on_one_gpu_copies_neither_the_cache_nor_the_weights(tmp_path):
    run = PlannedRun(tmp_path, 1, *lite_ppo_flags("Qwen3-1.7B", 32, 4096))
    assert run.capacity.slots == 256 and run.capacity.cache_tokens >= 250_000
    decode = run.compile("decode")
    assert len(re.findall(r'custom-call\(.*name = "paged_attention"', decode.text)) == 28
    assert not loops_without_a_fixed_length(decode.text)
    # The smallest matrix is 2048 × 2048. Activations have a row for each slot.
    large = [
        op for op in launches(decode.text) if math.prod(op.shape) >= 2048**2 and 256 not in op.shape
    ]
    assert len(large) == 2 * 28 and all("scatter" in op.name for op in large)
    # So those scatters are in place: one layer's keys are 0.55 GiB.
    assert decode.temporaries < 0.25 * GIB

    # Attention writes a row for each query head, and not one for each row of its tile.
    assert len(re.findall(r"= \(bf16\[256,8,1,2,128\].* custom-call\(", decode.text)) == 28
    weights = 2 * weight_count(run.spec.arch)
    moved = hlo_traffic.decode_step_traffic(decode.text).total()
    assert moved > weights
    for context in (512, 1024, run.capacity.cache_tokens // 256):
        # Rows × tokens × layers × (keys, values) × heads × head size × bytes.
        cache = 256 * context * 28 * 2 * 8 * 128 * 2
        ratio = (moved + cache) / (weights + cache)
        print(f"With {context} tokens a row, a step moves {ratio:.3f} times the necessary bytes.")
        assert ratio <= 1.2 or context < 1024


def test_top_k_needs_no_sort(tmp_path):
    config_flags = *lite_ppo_flags("Qwen3-1.7B", 32, 4096), "--config.rollout.top_k=20"
    decode = PlannedRun(tmp_path, 1, *config_flags, layers=2).compile("decode")
    assert not re.search(r" sort\(|Sort|TopK", decode.text)
    assert decode.temporaries < 2.1 * 4 * 256 * 151_936  # The logits, and their exponentials.


def test_a_recurrent_layer_updates_its_states_in_place(tmp_path):
    run = PlannedRun(
        tmp_path, 1, *lite_ppo_flags("Qwen3.5-4B", 4, 512), "--config.lora.rank=8", layers=4
    )
    decode = run.compile("decode")
    on_states = [
        op for op in launches(decode.text) if op.shape[-2:] == [128, 128] and 32 in op.shape
    ]
    assert [op.kind for op in on_states] == ["custom-call"] * 3
    assert decode.text.count('name = "delta_rule_step"') == 3


def test_experts_train_on_the_default_mesh_in_little_room_and_in_a_fixed_order(tmp_path):
    run = PlannedRun(tmp_path, 8, *lite_ppo_flags("Qwen3-30B-A3B", 128, 8192))
    gradient = run.compile("gradient")
    print(f"Temporaries: {gradient.temporaries / GIB:.2f} GiB")
    assert gradient.temporaries < 4 * GIB
    assert run.estimated_activation_bytes() == pytest.approx(gradient.temporaries, rel=0.15)
    # A GPU adds a scatter's updates in any order, so the embedding's mustn't repeat an index.
    scatters = re.findall(r"\[151936,\d+\]\S* scatter\(.*", gradient.text)
    assert scatters and all("unique_indices=true" in scatter for scatter in scatters)


def test_decoding_on_the_default_mesh_sends_only_its_results(tmp_path):
    run = PlannedRun(tmp_path, 8, f"--config={CONFIGS}/lite_ppo_qwen3_4b.py", layers=4)
    assert run.capacity.slots == 1024 and run.spec.mesh.shape["fsdp"] == 8
    assert largest_collective(run.compile("decode").text) == 8 * run.capacity.most_rows * 16


def test_split_weights_stay_where_they_are_and_so_does_the_vocabulary(tmp_path, monkeypatch):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_MEM_FRACTION", "0.75")  # With more, they aren't split.
    config_flags = f"--config={CONFIGS}/gfpo_phi4.py", "--config.rollout.top_p=0.9"
    run = PlannedRun(tmp_path, 32, *config_flags, "--config.rollout.top_k=20", layers=4)
    rows = run.capacity.most_rows
    assert run.capacity.spec.mesh.shape["tensor"] == 2
    assert largest_collective(run.compile("decode").text) == rows * run.spec.arch.width


def test_experts_need_little_room_and_no_loop_of_unknown_length(tmp_path):
    config_flags = *lite_ppo_flags("Qwen3-30B-A3B", 128, 8192), "--config.mesh.tensor=4"
    run = PlannedRun(tmp_path, 8, *config_flags)
    # Decoding compiles each layer anew, so it has a sixth of them, and a sixth of the allowance.
    decode = PlannedRun(tmp_path, 8, *config_flags, layers=8).compile("decode")
    gradient = run.compile("gradient")
    assert decode.temporaries < GIB / 6 and gradient.temporaries < 4 * GIB
    assert "grouped_product" in decode.text and "grouped_product_gradient" in gradient.text
    assert not loops_without_a_fixed_length(decode.text)
    # One is over micro-batches, and one over the chunks of responses that the loss is given.
    assert len(loops_without_a_fixed_length(gradient.text)) == 2
    assert largest_collective(decode.text) == 2 * run.capacity.most_rows * run.spec.arch.width
    assert run.estimated_activation_bytes() == pytest.approx(gradient.temporaries, rel=0.15)


def test_the_configs_for_h100s_are_found():
    expected = {"lite_ppo_qwen3_4b", "gfpo_phi4", "sorted_rl_llama_8b", "rdpo_mixture"}
    assert expected <= H100_COUNTS.keys()


@pytest.mark.parametrize("name", H100_COUNTS)
def test_each_config_compiles_and_fits_as_estimated(tmp_path, capsys, name):
    config = f"--config={CONFIGS / name}.py"
    model = shapes.write_config(flags.parse([config]).model.name, tmp_path)
    config_flags = config, f"--config.model.name={model}"
    assert_compiles_and_fits(tmp_path, capsys, H100_COUNTS[name], config_flags)


@pytest.mark.parametrize("name", shapes.OTHER_FAMILIES)
def test_each_family_compiles_and_fits_as_estimated(tmp_path, capsys, name):
    config_flags = lite_ppo_flags(shapes.write_config(name, tmp_path), 64, 8192)
    assert_compiles_and_fits(tmp_path, capsys, 4, config_flags)


@pytest.mark.parametrize("name", shapes.LARGE_MIXTURES)
def test_each_mixture_of_experts_compiles(tmp_path, name):
    """Decoding compiles each layer anew, so the model has only one repeat of its pattern."""
    layers = {"gemma-4-26B-A4B-it": 6, "Qwen3.5-35B-A3B": 4}[name]
    run = PlannedRun(tmp_path, 16, *lite_ppo_flags(name, 64, 8192), layers=layers)
    assert "paged_attention" in run.compile("decode").text
    assert "grouped_product_gradient" in run.compile("gradient").text


def assert_compiles_and_fits(tmp_path, capsys, count, config_flags):
    options = "--accelerator=h100", f"--count={count}", "--compile", f"--hlo={tmp_path}/hlo"
    assert cli.main(["plan", *config_flags, *options]) == 0
    printed = capsys.readouterr().out
    print(printed)
    assert "It compiles, and fits" in printed
    peaks = re.findall(r" peak +([\d.]+) +([\d.]+)", printed)
    assert len(peaks) == 2
    for compiled, estimate in peaks:
        assert float(estimate) == pytest.approx(float(compiled), rel=0.15)
    kernels = {"prefill": "paged_attention", "decode": "paged_attention", "gradient": "flash_att"}
    for program, kernel in kernels.items():
        assert kernel in (tmp_path / f"hlo/{program}.txt").read_text()


@pytest.mark.parametrize(
    ("gpu", "head_dim", "dtype"),
    [
        ("a100-40", 64, "float32"),
        ("a100-80", 96, "bfloat16"),
        ("h200", 128, "float32"),
        ("l4", 128, "bfloat16"),
    ],
)
def test_the_kernels_compile_for_other_gpus_and_head_sizes(tmp_path, gpu, head_dim, dtype):
    config_flags = *lite_ppo_flags("Qwen3-30B-A3B", 4, 512), f"--config.model.dtype={dtype}"
    rope = read_architecture(shapes.write_config("SmolLM2-135M-Instruct", tmp_path)).rope
    run = PlannedRun(tmp_path, 1, *config_flags, gpu=gpu, layers=2, head_dim=head_dim, rope=rope)
    for name, kernel in (("prefill", "paged"), ("decode", "paged"), ("gradient", "flash")):
        assert f"{kernel}_attention" in run.compile(name).text
