"""Per-token arrays that an advantage passes to the loss, and the KL in the reward."""

import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import rljax
from rljax import cli
from rljax.algorithms import builtin
from tests import tiny
from tests.devices import shapes
from tests.plain import PlainModel


def marking_forks(rewards, entropy, mask):
    is_fork = entropy > np.quantile(entropy[mask], 0.8)
    return rewards - rewards.mean(1, keepdims=True), {"is_fork": is_fork}


def marking_forks_in_groups(rewards, groups):
    entropy = np.zeros((*rewards.shape, 30))
    for row, group in zip(entropy, groups, strict=True):
        for values, response in zip(row, group.responses, strict=True):
            values[: len(response)] = response.entropy
    return marking_forks(rewards, entropy, entropy > 0)


def forks_only(logprobs, advantages, is_fork):
    return -advantages * is_fork * logprobs, {"forks": is_fork}


def trainer(model, workdir, changes=None, recipe="lite_ppo", **plug_ins):
    config = tiny.config(model, workdir, recipe, changes)
    return rljax.Trainer(config, data=tiny.ROWS, rewards=tiny.low_ids, **plug_ins)


@pytest.mark.parametrize("advantage", [marking_forks, marking_forks_in_groups])
def test_the_loss_gets_the_advantages_column(model, tmp_path, advantage):
    run = trainer(model, tmp_path, {"steps": 1}, advantage=advantage, loss=forks_only)
    (metrics,) = run
    responses = [response for group in run.groups for response in group.responses]
    entropy = np.concatenate([response.entropy for response in responses])
    is_fork = np.concatenate([response.columns["is_fork"] for response in responses])
    assert is_fork.tolist() == (entropy > np.quantile(entropy, 0.8)).tolist()
    assert metrics["forks"] == pytest.approx(is_fork.mean())


def test_a_column_keeps_its_kind_of_dtype(model, tmp_path):
    def inverting(logprobs, is_fork):
        return jnp.where(~is_fork, logprobs, 0.0)

    trainer(model, tmp_path, advantage=marking_forks, loss=inverting)


@pytest.mark.parametrize(
    ("outputs", "message"),
    [
        (lambda mask: {"fork": mask}, "Unknown argument 'is_fork'"),
        (lambda mask: {"positive": mask}, "returns 'positive', which a loss has already"),
        (lambda mask: {"is_fork": mask[..., :3]}, r"must return 'is_fork', of shape \[P, G, T\]"),
        (lambda mask: {"is_fork": mask * np.nan}, "gave NaN or infinity in 'is_fork'"),
    ],
)
def test_a_bad_column_is_refused(model, tmp_path, outputs, message):
    def advantage(rewards, mask):
        return rewards, outputs(mask)

    with pytest.raises(rljax.RljaxError, match=message):
        list(trainer(model, tmp_path, advantage=advantage, loss=forks_only))


def test_a_column_that_an_untried_advantage_omits_stops_its_first_step(model, tmp_path):
    run = trainer(model, tmp_path, advantage=lambda rewards, groups: rewards, loss=forks_only)
    with pytest.raises(rljax.RljaxError, match="Every response needs the column 'is_fork'"):
        list(run)


def test_a_column_that_the_loss_ignores_is_warned_of(model, tmp_path, capsys):
    trainer(model, tmp_path, advantage=marking_forks)
    assert "'is_fork', but the loss doesn't name it" in " ".join(capsys.readouterr().out.split())


def test_the_kl_penalty_equals_a_plain_loop():
    rng = np.random.default_rng(0)
    mask = np.array([[[1, 1, 0, 1, 0], [1, 1, 1, 0, 0]]], bool)  # The first has a tool's token.
    values, sampler, reference = rng.normal(size=(3, 1, 2, 5)).astype(np.float32)
    rewards = np.array([[1.0, -0.5]], np.float32)
    found, outputs = builtin.gae_with_kl_penalty(
        rewards, values, mask, sampler, reference, kl_penalty=0.3, gamma=0.9, lam=0.8
    )

    expected = np.zeros(mask.shape)
    for row in range(2):
        tokens = np.flatnonzero(mask[0, row])
        next_value = advantage = 0.0
        for token in reversed(tokens):
            index = (0, row, token)
            reward = -0.3 * (sampler[index] - reference[index])
            if token == tokens[-1]:
                reward += rewards[0, row]
            advantage = reward + 0.9 * next_value - values[index] + 0.9 * 0.8 * advantage
            next_value = values[index]
            expected[index] = advantage
    expected = expected[mask]
    assert_allclose(outputs["returns"][mask], expected + values[mask], atol=1e-5)
    assert_allclose(found[mask], (expected - expected.mean()) / expected.std(ddof=1), atol=1e-4)
    assert outputs["reward_kl"] == pytest.approx((sampler - reference)[mask].mean(), abs=1e-6)


@pytest.mark.parametrize("lora_rank", [0, pytest.param(2, marks=pytest.mark.slow)])
def test_ppo_puts_the_kl_to_the_starting_model_into_the_reward(model, tmp_path, lora_rank):
    changes = {"advantage.kl_penalty": 0.5, "lora.rank": lora_rank}
    list(trainer(model, tmp_path, changes, "ppo"))
    resumed = trainer(model, tmp_path, changes | {"steps": 3}, "ppo")
    (metrics,) = resumed

    plain = PlainModel(model)
    log_ratios = []
    for group in resumed.groups:
        for response, reward in zip(group.responses, group.rewards["low_ids"], strict=True):
            reference = plain.logprobs([*group.prompt.token_ids, *response.token_ids])
            log_ratio = response.logprobs - reference[-len(response) :]
            first_return = response.columns["returns"][0]
            assert first_return == pytest.approx(reward - 0.5 * log_ratio.sum(), abs=1e-3)
            log_ratios += list(log_ratio)
    assert np.abs(log_ratios).max() > 0.01
    assert metrics["reward_kl"] == pytest.approx(np.mean(log_ratios), abs=1e-4)


def test_only_the_penalty_makes_the_plan_count_a_reference_model(tmp_path, capsys):
    folder = shapes.write_config("Qwen/Qwen3-1.7B", tmp_path)
    tiny.write_tokenizer(folder)
    weights = []
    for penalty in (0, 0.1):
        flags = [f"--config.model.name={folder}", f"--config.advantage.kl_penalty={penalty}"]
        assert cli.main(["plan", "--config=ppo", "--accelerator=h100", *flags]) == 0
        lines = capsys.readouterr().out.splitlines()
        weights += [float(line.split()[-1]) for line in lines if line.startswith("weights")]
    assert weights[1] - weights[0] == pytest.approx(2 * 1.72e9 / 2**30, rel=0.02)


def test_the_penalty_is_warned_of_under_another_estimator(model, tmp_path, capsys):
    trainer(model, tmp_path, {"advantage.kl_penalty": 0.1})
    assert "advantage.kl_penalty has no effect" in " ".join(capsys.readouterr().out.split())
