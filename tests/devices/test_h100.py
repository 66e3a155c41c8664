"""What XLA's GPU compiler makes of the programs, with no GPU. Nothing here is run."""

import dataclasses
import math
import re
from pathlib import Path

import pytest

from rljax import assembly, cli
from rljax.algorithms.loading import PluginLoader
from rljax.cli import accelerators, flags, plan, plan_compile
from rljax.config.validation import validate
from rljax.models.architecture import read_architecture
from rljax.models.layout import weight_table
from tests.devices import hlo_traffic, shapes

pytestmark = pytest.mark.slow

CONFIGS = Path(__file__).parents[2] / "configs"
FOR_H100S = {
    path.stem: int(found[1])
    for path in sorted(CONFIGS.glob("*.py"))
    if (found := re.search(r"(\d+) × H100", path.read_text()))
}
GIB = 2**30
MOVES_NOTHING = {"parameter", "get-tuple-element", "tuple", "bitcast", "while"}
COLLECTIVE = re.compile("all-|collective-|reduce-scatter|ragged-all")


class Case:
    def __init__(self, folder, count, *words, gpu="h100", layers=None, **sizes):
        values = flags.parse(list(words))
        shapes.describe(values.model.name, folder)
        self.config, arch = validate(values), read_architecture(folder)
        arch = dataclasses.replace(arch, layers=layers or arch.layers, **sizes)
        devices = accelerators.named(gpu)
        # With fewer layers the memory shrinks too, so that the weights are placed as at full size.
        share = weight_count(arch) / weight_count(read_architecture(folder)) if layers else 1
        devices = dataclasses.replace(devices, memory_bytes=int(devices.memory_bytes * share))
        self.spec = plan_compile.on_target(
            plan.abstract_spec(self.config, arch, devices, count), gpu
        )
        self.prompt = self.config.data.max_prompt_tokens or 512
        plugins = PluginLoader(self.config, print)
        self.learners = assembly.build_learners(self.spec, self.config, plugins, self.prompt)
        self.sampler = assembly.build_sampler(
            self.spec, self.config, self.prompt, learners=self.learners
        )
        self.capacity = self.sampler.capacity()

    def compiled(self, name):
        return plan_compile.compile_program(
            plan_compile.programs_of_run(self.sampler, self.learners)[name], "gpu"
        )


def weight_count(arch):
    return sum(math.prod(w.shape) for w in weight_table(arch).values())


def lite_ppo(model, prompts, new_tokens):
    sizes = f"--config.rollout.prompts={prompts}", f"--config.rollout.max_new_tokens={new_tokens}"
    return "--config=lite_ppo", f"--config.model.name={model}", *sizes


def launched(text):
    """Each operation that the GPU is given: its name, kind, and largest result's dimensions."""
    fused = set(re.findall(r"calls=(%[\w.-]+)", text))
    for computation in re.split(r"\n(?=(?:ENTRY )?%)", text):
        if computation.split()[0] not in fused:
            for name, types, kind in re.findall(r"%(\S+) = (.*?) ([\w-]+)\(", computation):
                arrays = [[*map(int, x.split(","))] for x in re.findall(r"\[([\d,]+)\]", types)]
                if arrays and kind not in MOVES_NOTHING:
                    yield name, kind, max(arrays, key=math.prod)


def loops_without_a_fixed_length(text):
    return [line for line in text.splitlines() if " while(" in line and "known_trip" not in line]


def test_decoding_on_one_gpu_copies_neither_the_cache_nor_the_weights(tmp_path):
    case = Case(tmp_path, 1, *lite_ppo("Qwen3-1.7B", 32, 4096))
    assert case.capacity.slots == 256 and case.capacity.cache_tokens >= 250_000
    decode = case.compiled("decode")
    assert len(re.findall(r'custom-call\(.*name = "paged_attention"', decode.text)) == 28
    assert not loops_without_a_fixed_length(decode.text)
    # The smallest matrix is 2048 × 2048. Activations have a row for each slot.
    large = [op for op in launched(decode.text) if math.prod(op[2]) >= 2048**2 and 256 not in op[2]]
    assert len(large) == 2 * 28 and all("scatter" in name for name, *_ in large)
    # So those scatters are in place: one layer's keys are 0.55 GiB.
    assert decode.temporaries < 0.25 * GIB

    # Attention writes a row for each query head, and not one for each row of its tile.
    assert len(re.findall(r"= \(bf16\[256,8,1,2,128\].* custom-call\(", decode.text)) == 28
    weights = 2 * weight_count(case.spec.arch)
    moved = hlo_traffic.of_decode_step(decode.text).total()
    assert moved > weights
    for context in (512, 1024, case.capacity.cache_tokens // 256):
        cache = 256 * context * 28 * 2 * 8 * 128 * 2
        ratio = (moved + cache) / (weights + cache)
        print(f"With {context} tokens a row, a step moves {ratio:.3f} times the necessary bytes.")
        assert ratio <= 1.2 or context < 1024


def test_top_k_needs_no_sort(tmp_path):
    words = *lite_ppo("Qwen3-1.7B", 32, 4096), "--config.rollout.top_k=20"
    decode = Case(tmp_path, 1, *words, layers=2).compiled("decode")
    assert not re.search(r" sort\(|Sort|TopK", decode.text)
    assert decode.temporaries < 2.1 * 4 * 256 * 151_936  # The logits, and their exponentials.


def test_a_recurrent_layer_updates_its_states_in_place(tmp_path):
    case = Case(tmp_path, 1, *lite_ppo("Qwen3.5-4B", 4, 512), "--config.lora.rank=8", layers=4)
    decode = case.compiled("decode")
    on_states = [op for op in launched(decode.text) if op[2][-2:] == [128, 128] and 32 in op[2]]
    assert [kind for _, kind, _ in on_states] == ["custom-call"] * 3
    assert decode.text.count('name = "delta_rule_step"') == 3


def test_experts_train_on_the_default_mesh_in_little_room_and_in_a_fixed_order(tmp_path):
    case = Case(tmp_path, 8, *lite_ppo("Qwen3-30B-A3B", 128, 8192))
    gradient = case.compiled("gradient")
    print(f"Temporaries: {gradient.temporaries / GIB:.2f} GiB")
    assert gradient.temporaries < 4 * GIB
    activations = assembly.memory_needs(case.sampler, case.learners).update["activations"]
    assert activations == pytest.approx(gradient.temporaries, rel=0.15)
    # A GPU adds a scatter's updates in any order, so the embedding's mustn't repeat an index.
    scatters = re.findall(r"\[151936,\d+\]\S* scatter\(.*", gradient.text)
    assert scatters and all("unique_indices=true" in scatter for scatter in scatters)


def test_decoding_on_the_default_mesh_sends_only_its_results(tmp_path):
    case = Case(tmp_path, 8, f"--config={CONFIGS}/lite_ppo_qwen3_4b.py", layers=4)
    assert case.capacity.slots == 1024 and case.spec.mesh.shape["fsdp"] == 8
    sent = [op[2] for op in launched(case.compiled("decode").text) if COLLECTIVE.match(op[1])]
    assert sent and max(map(math.prod, sent)) == 8 * case.capacity.most_rows * 16


def test_split_weights_stay_where_they_are_and_so_does_the_vocabulary(tmp_path, monkeypatch):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_MEM_FRACTION", "0.75")  # With more, they aren't split.
    words = f"--config={CONFIGS}/gfpo_phi4.py", "--config.rollout.top_p=0.9"
    case = Case(tmp_path, 32, *words, "--config.rollout.top_k=20", layers=4)
    rows = case.capacity.most_rows
    assert case.capacity.spec.mesh.shape["tensor"] == 2
    sent = [op[2] for op in launched(case.compiled("decode").text) if COLLECTIVE.match(op[1])]
    assert max(map(math.prod, sent)) == rows * case.spec.arch.width


def test_experts_need_little_room_and_no_loop_of_unknown_length(tmp_path):
    words = *lite_ppo("Qwen3-30B-A3B", 128, 8192), "--config.mesh.tensor=4"
    case = Case(tmp_path, 8, *words)
    # Decoding compiles each layer anew, so it has a sixth of them, and a sixth of the allowance.
    decode = Case(tmp_path, 8, *words, layers=8).compiled("decode")
    gradient = case.compiled("gradient")
    assert decode.temporaries < GIB / 6 and gradient.temporaries < 4 * GIB
    assert "grouped_product" in decode.text and "grouped_product_gradient" in gradient.text
    # The gradient's are over micro-batches, and over the turns in which the loss sees responses.
    assert [len(loops_without_a_fixed_length(x.text)) for x in (decode, gradient)] == [0, 2]
    sent = [op[2] for op in launched(decode.text) if COLLECTIVE.match(op[1])]
    assert max(map(math.prod, sent)) == 2 * case.capacity.most_rows * case.spec.arch.width
    activations = assembly.memory_needs(case.sampler, case.learners).update["activations"]
    assert activations == pytest.approx(gradient.temporaries, rel=0.15)


def test_the_configs_for_h100s_are_found():
    assert {"lite_ppo_qwen3_4b", "gfpo_phi4", "sorted_rl_llama_8b", "rdpo_mixture"} <= set(
        FOR_H100S
    )


@pytest.mark.parametrize("name", FOR_H100S)
def test_each_config_compiles_and_fits_as_estimated(tmp_path, capsys, name):
    config = f"--config={CONFIGS / name}.py"
    model = shapes.describe(flags.parse([config]).model.name, tmp_path)
    words = "--accelerator=h100", f"--count={FOR_H100S[name]}", "--compile", f"--hlo={tmp_path}/hlo"
    check_plan(tmp_path, capsys, config, f"--config.model.name={model}", *words)


@pytest.mark.parametrize("name", shapes.OTHER_FAMILIES)
def test_each_family_compiles_and_fits_as_estimated(tmp_path, capsys, name):
    words = "--accelerator=h100", "--count=4", "--compile", f"--hlo={tmp_path}/hlo"
    check_plan(tmp_path, capsys, *lite_ppo(shapes.describe(name, tmp_path), 64, 8192), *words)


def check_plan(tmp_path, capsys, *words):
    assert cli.main(["plan", *words]) == 0
    printed = capsys.readouterr().out
    print(printed)
    assert "It compiles, and fits" in printed
    peaks = re.findall(r" peak +([\d.]+) +([\d.]+)", printed)
    assert len(peaks) == 2
    assert all(float(guess) == pytest.approx(float(found), rel=0.15) for found, guess in peaks)
    kernels = {"prefill": "paged_attention", "decode": "paged_attention", "gradient": "flash_att"}
    assert all(kernel in (tmp_path / f"hlo/{x}.txt").read_text() for x, kernel in kernels.items())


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
    words = *lite_ppo("Qwen3-30B-A3B", 4, 512), f"--config.model.dtype={dtype}"
    rope = read_architecture(shapes.describe("SmolLM2-135M-Instruct", tmp_path)).rope
    case = Case(tmp_path, 1, *words, gpu=gpu, layers=2, head_dim=head_dim, rope=rope)
    for name, kernel in (("prefill", "paged"), ("decode", "paged"), ("gradient", "flash")):
        assert f"{kernel}_attention" in case.compiled(name).text
