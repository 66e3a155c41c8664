"""The papers' settings: lowered for their accelerators, planned, and run at a small size."""

import dataclasses
import math
import re
from pathlib import Path

import jax
import pytest
from jax._src.cudnn import fused_attention_stablehlo

import rljax
from rljax import cli, flags, hardware, planning, sharding
from rljax.config import validate
from rljax.models.architecture import read_architecture
from rljax.models.layout import weight_table
from rljax.training import learner, memory
from tests import tiny
from tests.scaling import shapes

CONFIGS = Path(__file__).parents[2] / "configs"
# The hardware that each is sized for, and its model's published billions of weights.
FULL_SIZE = {
    "lite_ppo_qwen3_4b": ("h100", 8, 4.0),
    "gfpo_phi4": ("h100", 32, 14.7),
    "ulorl_qwen3_30b": ("v5p", 128, 30.5),
    "sorted_rl_llama_8b": ("h100", 8, 8.0),
    "rdpo_mixture": ("h100", 8, 8.2),
    "gsm8k_lora": ("t4", 1, 1.5),
}


def described(name, folder):
    values = flags.parse([f"--config={CONFIGS / name}.py"])
    values.model.name = str(shapes.describe(values.model.name, folder))
    return validate(values)


@pytest.mark.slow
@pytest.mark.parametrize("name", FULL_SIZE)
def test_the_programs_lower(tmp_path, name):
    config, (_, count, billions) = described(name, tmp_path), FULL_SIZE[name]
    arch = read_architecture(tmp_path, config.model.yarn_factor)
    assert round(sum(math.prod(w.shape) for w in weight_table(arch).values()) / 1e9, 1) == billions
    longest = config.data.max_prompt_tokens + config.rollout.max_new_tokens
    # JAX lowers cuDNN only on a mesh of real devices, so that has the next test.
    gpu = dataclasses.replace(hardware.named("h100"), attention_kernel="")
    for platform, devices in (("tpu", hardware.named("v5p")), ("cuda", gpu)):
        spec = planning.abstract_spec(config, arch, devices, count)
        lengths = learner.row_lengths(spec, config, longest)
        traced = [shapes.optimizer_step(spec, config), *shapes.engine_steps(spec, config, longest)]
        traced.append(shapes.gradient_step(spec, config, lengths[-1]))
        texts = [step.lower(lowering_platforms=(platform,)).as_text() for step in traced]
        assert all(f"num_partitions = {count} " in text for text in texts)
        assert ("tpu_custom_call" in texts[-1]) == (platform == "tpu" and len(lengths) > 1)


@pytest.mark.slow
def test_cudnn_attention_lowers(tmp_path, monkeypatch):
    # JAX asks the installed cuDNN for its version while it traces.
    monkeypatch.setattr(fused_attention_stablehlo, "check_cudnn_version", lambda: 91000)
    config = described("gfpo_phi4", tmp_path)
    spec = planning.abstract_spec(config, read_architecture(tmp_path), hardware.named("h100"), 4)
    spec = dataclasses.replace(spec, mesh=sharding.make_mesh(*spec.mesh.axis_sizes))
    text = shapes.gradient_step(spec, config, 32768).lower(lowering_platforms=("cuda",)).as_text()
    assert "cudnn$fmhaSoftmax" in text and "cudnn$fmhaSoftmaxBackward" in text


@pytest.mark.parametrize("name", FULL_SIZE)
def test_each_is_planned_to_fit_its_hardware(tmp_path, name):
    assert "It fits" in planning.plan(described(name, tmp_path), *FULL_SIZE[name][:2])


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted(set(FULL_SIZE) - {"rdpo_mixture"}))  # See test_mixtures.
def test_the_small_variants_run(model, tmp_path, name):
    changes = [
        f"--config.model.name={model}",
        f"--config.workdir={tmp_path}",
        "--config.eval.prompts=2",
    ]
    assert (
        cli.main(
            [
                "train",
                f"--config={CONFIGS / name}.py:small",
                *changes,
                "--config.mesh.fsdp=1",
                "--config.mesh.data=1",
            ]
        )
        == 0
    )
    assert [line["step"] for line in tiny.read_lines(tmp_path / "metrics.jsonl")] == [0, 1, 2, 3]


def test_a_plan_that_does_not_fit_gives_flags_that_do(tmp_path, capsys):
    command = [
        "plan",
        f"--config.model.name={shapes.describe('Qwen3-4B-Base', tmp_path)}",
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


def test_running_out_of_memory_names_the_same_settings(model, tmp_path, monkeypatch):
    monkeypatch.setattr(
        learner.Learner, "update", lambda *_: jax.numpy.ones(2**46).block_until_ready()
    )
    with pytest.raises(
        rljax.RljaxError, match=r"(?s)out of memory.*micro_batch_tokens.*rljax plan"
    ):
        rljax.train(tiny.config(model, tmp_path), data=tiny.ROWS, rewards=tiny.low_ids)


def compiled_bytes(traced):
    found = traced.lower().compile().memory_analysis()
    return found.argument_size_in_bytes + found.temp_size_in_bytes


def spec_here(folder, changes):
    """In float32, since a CPU widens bfloat16. Decoding is a scan, as on an accelerator."""
    values = rljax.recipe("lite_ppo")
    values.update_from_flattened_dict({"mesh.data": 1, "mesh.fsdp": 1} | changes)
    config, devices = (
        validate(values),
        dataclasses.replace(hardware.detect(), unrolled_decode=False),
    )
    spec = planning.abstract_spec(config, read_architecture(folder), devices, 4)
    return dataclasses.replace(spec, mesh=sharding.make_mesh(*spec.mesh.axis_sizes)), config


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
    spec, config = spec_here(
        shapes.describe(name, tmp_path), changes | {"rollout.cache_tokens": 2**17}
    )
    needs, longest = memory.estimate(spec, config, 100), 100 + config.rollout.max_new_tokens
    row = learner.row_lengths(spec, config, longest)[-1]
    compiled = {
        "update": compiled_bytes(shapes.gradient_step(spec, config, row)),
        "rollout": compiled_bytes(shapes.engine_steps(spec, config, longest)[1]),
    }
    for phase, parts in needs._asdict().items():
        # Neither program holds the optimizer. Decoding holds no KL reference, and no prefill.
        held = sum(parts.values()) - parts["optimizer"]
        if phase == "rollout":
            held -= parts["activations"] + needs.update["gradients"] * bool(config.loss.kl_weight)
        print(name, phase, round(held / compiled[phase], 2))
        assert held == pytest.approx(compiled[phase], rel=0.2)


@pytest.mark.slow
def test_training_memory_is_linear_in_length(model):
    sizes = {}
    for row in (2**13, 2**15, 2**17):
        spec, config = spec_here(model, {"rollout.max_new_tokens": row - 1})
        sizes[row] = compiled_bytes(shapes.gradient_step(spec, config, row))
        assert sum(memory.estimate(spec, config, 1).update.values()) == pytest.approx(
            sizes[row], rel=0.2
        )
    print(sizes)
    assert sizes[2**17] < 4.2 * sizes[2**15] and sizes[2**15] < 4.2 * sizes[2**13]
