"""Training in float16: its range, and the loss scale."""

import json

import jax.numpy as jnp
import numpy as np
import optax
import pytest
import safetensors.numpy

import rljax
from rljax.learner import optimizer
from rljax.learner.objective import Stats
from rljax.learner.optimizer import LossScale, scaled_gradient
from rljax.models.architecture import read_architecture
from rljax.models.layout import weight_table
from rljax.models.weights import write_params
from tests import tiny

FLOAT16 = {"model.dtype": "float16"}


def write_overflowing_gemma(folder):
    """Writes a Gemma 3 whose MLPs and residual stream pass 65,504, as the published ones do."""
    tiny.write_model(folder, "gemma3_text", query_pre_attn_scalar=8, sliding_window=16)
    arch = read_architecture(folder)
    rng = np.random.default_rng(0)
    params = {name: rng.normal(0, 0.2, w.shape) for name, w in weight_table(arch).items()}
    params["mlp_norm"] += 500  # The MLP's activations are then about 500².
    params["mlp_result_norm"] += 2e5
    params["attended_norm"] += 1e5
    write_params(folder, arch, params)
    return folder


def write_overflowing_experts(folder):
    tiny.write_model(folder, "qwen3_moe")
    tensors = safetensors.numpy.load_file(folder / "model.safetensors")
    for name in tensors:
        if "gate_proj" in name or "up_proj" in name:
            tensors[name] *= 500
    safetensors.numpy.save_file(tensors, folder / "model.safetensors")
    return folder


def gradient_of(model, groups, changes):
    """Returns one update's gradient, which plain SGD at a rate of 1 subtracts from the weights."""
    changes = changes | {"optimizer.max_grad_norm": 1e9}
    policy = rljax.Policy(tiny.config(model, "unused", changes=changes), optimizer=optax.sgd(1.0))
    groups = groups or policy.sample(tiny.ROWS[:2])
    before = {name: np.array(weight) for name, weight in policy.params.items()}
    metrics = policy.update(groups, np.random.default_rng(0).normal(size=(2, 4)))
    gradient = {name: before[name] - weight for name, weight in policy.params.items()}
    return groups, gradient, metrics


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize(
    ("write_model", "changes", "tolerance"),
    [
        (write_overflowing_gemma, {}, 0.03),
        (write_overflowing_gemma, {"lora.rank": 4, "model.quantize": "int8"}, 0.03),
        (write_overflowing_experts, {}, 0.03),
        # Rounding this model's weights to float16 alone moves its float32 gradient by 2%.
        (tiny.write_hybrid, {}, 0.07),
    ],
)
def test_float16_gives_float32s_gradient_even_past_its_range(
    tmp_path, write_model, changes, tolerance
):
    model = write_model(tmp_path)
    groups, found, metrics = gradient_of(model, None, changes | FLOAT16)
    _, expected, exact_metrics = gradient_of(model, groups, changes)
    assert metrics["updates"] == 1 and "loss_scale" not in exact_metrics
    assert (
        1e-5 < exact_metrics["logprob_gap"] < 0.05
    )  # From float16's sampler to float32's learner.
    for name, gradient in expected.items():
        if not name.endswith("_norm"):  # Beside a weight of 2e5, float32 can't show its change.
            error = np.linalg.norm(found[name] - gradient)
            assert error <= tolerance * np.linalg.norm(gradient), name


def gradient_that_overflows_above(limit, scales_tried, loss=1.0):
    def gradient_at(scale):
        scales_tried.append(scale)
        return {"w": jnp.array([3.0 * scale if scale <= limit else jnp.inf])}, Stats(loss, {})

    return gradient_at


def test_an_overflow_lowers_the_scale_and_loses_no_update():
    tried = []
    (gradients, _), state = scaled_gradient(
        gradient_that_overflows_above(5000, tried), LossScale(2.0**16, 7)
    )
    assert tried == [2**16, 2**14, 2**12]
    assert gradients["w"] == 3 and state == LossScale(2**12, 0)


def test_the_scale_doubles_after_fifty_updates_with_no_overflow():
    state = LossScale()
    tried = []
    for _ in range(51):
        _, state = scaled_gradient(gradient_that_overflows_above(np.inf, tried), state)
    assert tried == [2**16] * 50 + [2**17]


@pytest.mark.parametrize(("loss", "attempts"), [(1.0, 13), (np.nan, 1)])
def test_a_gradient_that_no_scale_makes_finite_leaves_the_scale_alone(loss, attempts):
    tried = []
    before = LossScale(2.0**16, 7)
    (gradients, _), state = scaled_gradient(gradient_that_overflows_above(0, tried, loss), before)
    assert len(tried) == attempts and state == before and np.isinf(gradients["w"])


@pytest.mark.heavy
def test_a_run_with_a_critic_resumes_with_both_scales(model, tmp_path, monkeypatch):
    monkeypatch.setattr(optimizer, "_GROWTH_INTERVAL", 3)

    def train(name, steps):
        config = tiny.config(model, tmp_path / name, "ppo", FLOAT16 | {"steps": steps})
        return rljax.train(config, data=tiny.ROWS, rewards=tiny.low_ids)

    history = train("whole", 7)
    for steps in (2, 4, 7):
        train("pieces", steps)
    tiny.assert_same_run(tmp_path / "whole", tmp_path / "pieces")
    assert len({line["loss_scale"] for line in history}) > 1
    assert all(line["skipped_updates"] == 0 < line["critic_grad_norm"] for line in history)
    assert json.loads((tmp_path / "whole/run.json").read_text())["compute_dtype"] == "float16"
