"""Training with LoRA: what trains, what stays frozen, and resuming and exporting."""

import shutil

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import rljax
from rljax.checkpoints.store import Checkpoints
from rljax.cli import plan
from rljax.config.validation import validate
from rljax.models.weights import write_params
from tests import tiny

LORA = {"lora.rank": 4, "lora.alpha": 8.0}


def train(model, workdir, changes=None, recipe="grpo", **options):
    config = tiny.config(model, workdir, recipe, LORA | (changes or {}))
    return rljax.train(config, data=tiny.ROWS, rewards=tiny.low_ids, **options)


def planned(model, workdir, changes):
    config = validate(tiny.config(model, workdir, "grpo", LORA | changes))
    return "".join(plan.plan(config, "h100", 1))


def test_a_plan_warns_of_alpha_without_a_rank(model, tmp_path):
    assert "lora.alpha has no effect" in planned(model, tmp_path, {"lora.rank": 0})
    assert "lora.alpha" not in planned(model, tmp_path, {})


def test_only_the_adapters_train_and_the_base_is_the_reference(model, tmp_path):
    config = tiny.config(model, tmp_path, "grpo", LORA | {"steps": 60})
    trainer = rljax.Trainer(config, data=tiny.ROWS, rewards=tiny.low_ids)
    for _ in trainer:
        learner = trainer.policy.learner
    history = trainer.history
    rewards = [line["reward"] for line in history]
    assert np.mean(rewards[-5:]) > np.mean(rewards[:5]) + 0.15
    # Policy and reference are different programs, so they agree to rounding: k3 ≈ (5e-7)² / 2.
    assert history[0]["kl"] < 1e-11 and history[-1]["kl"] > 0.01
    assert max(line["logprob_gap"] for line in history) < 1e-4
    context = learner.context(learner.objective, denominator=1)
    _, base = tiny.load(model)
    trained_names = [*learner.params, *learner.optimizer_state]
    assert all("_lora_" in name or "count" in name for name in trained_names)
    assert all(context.reference[name] is learner.all_params[name] for name in base)
    jax.tree.map(np.testing.assert_array_equal, context.reference, base)


@pytest.mark.heavy
@pytest.mark.parametrize("family", ["llama", "phi3"])
def test_an_adapter_goes_on_training_on_its_own_base(tmp_path, family):
    model = tiny.write_model(tmp_path / "model", family)
    train(model, tmp_path / "first")
    rljax.export(tmp_path / "first", tmp_path / "adapter", adapter=True)
    changes = {"lora.init_from": str(tmp_path / "adapter"), "lora.alpha": 3.0}
    policy = rljax.Policy(tiny.config(model, tmp_path, changes=LORA | changes))
    (group,) = policy.sample(tiny.ROWS[:1])
    response = group.responses[0]
    ids = np.array([*group.prompt.token_ids, *response.token_ids])
    before, after = (
        rljax.load_model(folder).logprobs(ids) for folder in (model, tmp_path / "first")
    )
    assert np.abs(after - before).max() > 0.01
    first = rljax.Policy(tiny.config(model, tmp_path, changes=LORA))
    first.restore(tmp_path / "first")
    assert_allclose(response.logprobs, first.logprobs([group])[0][0], atol=1e-5)
    np.testing.assert_array_equal(policy.learner.frozen_params["up"], tiny.load(model)[1]["up"])

    # The KL is from the adapter, which a resume no longer needs.
    history = train(model, tmp_path / "whole", changes | {"steps": 3})
    assert history[0]["kl"] < 1e-11 < history[-1]["kl"]
    train(model, tmp_path / "pieces", changes | {"steps": 1})
    with pytest.raises(rljax.RljaxError, match=r"has the rank 4\. Set lora\.rank"):
        train(model, tmp_path / "narrow", changes | {"lora.rank": 2})
    assert "It fits" in planned(model, tmp_path, changes)
    with pytest.raises(rljax.RljaxError, match=r"has the rank 4\. Set lora\.rank"):
        planned(model, tmp_path, changes | {"lora.rank": 2})
    with pytest.raises(rljax.RljaxError, match="is a whole model"):
        planned(model, tmp_path, {"lora.init_from": str(model)})
    shutil.rmtree(tmp_path / "adapter")
    with pytest.raises(rljax.RljaxError, match="/adapter"):
        planned(model, tmp_path, changes)
    train(model, tmp_path / "pieces", changes | {"steps": 3})
    tiny.assert_same_run(tmp_path / "whole", tmp_path / "pieces")


def test_it_resumes_exactly_and_exports_merged(model, tmp_path):
    options = {"eval_data": tiny.ROWS}
    history = train(model, tmp_path / "whole", {"steps": 4, "eval.every": 2}, **options)
    for steps in (2, 4):
        train(model, tmp_path / "pieces", {"steps": steps, "eval.every": 2}, **options)
    tiny.assert_same_run(tmp_path / "whole", tmp_path / "pieces")

    rljax.export(tmp_path / "whole", tmp_path / "out")
    trees, _ = Checkpoints(tmp_path / "whole/checkpoints").load(4, {"params": None})
    adapters = trees["params"]
    scale = LORA["lora.alpha"] / LORA["lora.rank"]
    change = scale * np.asarray(adapters["up_lora_a"]) @ np.asarray(adapters["up_lora_b"])
    assert np.abs(change).max() > 1e-2
    _, base = tiny.load(model)
    _, exported = tiny.load(tmp_path / "out")
    assert_allclose(exported["up"], base["up"] + change, atol=1e-6)
    config = tiny.config(model, tmp_path)
    merged = rljax.evaluate(tmp_path / "out", config, data=tiny.ROWS, rewards=tiny.low_ids)
    assert merged.items() <= history[-1].items()


@pytest.mark.slow
def test_the_base_stays_in_the_compute_dtype_on_a_mesh(model, tmp_path):
    history = train(model, tmp_path, {"model.dtype": "bfloat16", "mesh.fsdp": 2, "mesh.tensor": 2})
    assert history[1]["updates"] == 1 and history[1]["kl"] > 0 and history[1]["logprob_gap"] < 0.2


@pytest.mark.heavy
@pytest.mark.parametrize("changes", [{}, {"lora.rank": 0, "loss.kl_weight": 0.0}])
def test_a_starting_model_that_has_changed_is_refused(model, tmp_path, changes):
    copy = shutil.copytree(model, tmp_path / "model")
    train(copy, tmp_path / "run", changes)
    spec, params = tiny.load(copy)
    write_params(copy, spec.arch, params | {"up": params["up"] * 1.01})
    with pytest.raises(rljax.RljaxError, match="have changed since the run started"):
        train(copy, tmp_path / "run", changes | {"steps": 3})
