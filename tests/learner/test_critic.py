import jax
import numpy as np
import pytest
import safetensors.numpy
from numpy.testing import assert_allclose

import rljax
from rljax import cli
from rljax.algorithms import builtin
from rljax.assembly import memory_needs
from rljax.cli import plan
from rljax.config.validation import validate
from rljax.models import hub
from rljax.models.architecture import read_architecture
from rljax.models.weights import write_params
from rljax.rewards import in_process
from tests import tiny
from tests.plain import PlainModel

SGD = {"optimizer.name": "optax:sgd", "optimizer.warmup_steps": 0, "optimizer.max_grad_norm": 1e9}


@pytest.fixture(scope="module")
def scorer(tmp_path_factory):
    return tiny.write_reward_model(tmp_path_factory.mktemp("scorer"))


def trainer(model, workdir, changes=None, **given):
    given = {"data": tiny.ROWS, "rewards": tiny.low_ids} | given
    return rljax.Trainer(tiny.config(model, workdir, "ppo", changes), **given)


def critic_of(policy):
    policy.storage.load()
    return policy.learners.critic


def torch_update(model, scorer, groups, *, rate, temperature, gamma, lam, clip, epochs):
    """Takes a textbook PPO step on padded rows. Returns both models' weights, and metrics."""
    import torch

    policy = hub.transformers().AutoModelForCausalLM.from_pretrained(model)
    critic = hub.transformers().AutoModelForSequenceClassification.from_pretrained(
        scorer, num_labels=1
    )
    rows = [
        (list(group.prompt.token_ids), response.token_ids.tolist(), float(reward))
        for group in groups
        for response, reward in zip(group.responses, group.rewards["low_ids"], strict=True)
    ]
    width = max(len(prompt) + len(response) for prompt, response, _ in rows)
    ids = torch.zeros((len(rows), width), dtype=torch.long)
    mask = torch.zeros((len(rows), width - 1), dtype=torch.bool)
    for row, (prompt, response, _) in enumerate(rows):
        length = len(prompt) + len(response)
        ids[row, :length] = torch.tensor(prompt + response)
        mask[row, len(prompt) - 1 : length - 1] = True

    def forward():
        logits = policy(ids).logits[:, :-1, : tiny.KNOWN_TOKENS] / temperature
        logprobs = logits.log_softmax(-1).gather(-1, ids[:, 1:, None])[..., 0]
        return logprobs, critic.score(critic.model(ids).last_hidden_state)[:, :-1, 0]

    with torch.no_grad():
        old_logprobs, old_values = forward()
    advantages = torch.zeros_like(old_values)
    for row, (*_, reward) in enumerate(rows):
        next_value = 0.0
        advantage = 0.0
        for position in reversed(mask[row].nonzero()[:, 0].tolist()):
            advantage = (
                reward + gamma * next_value - old_values[row, position] + gamma * lam * advantage
            )
            advantages[row, position] = advantage
            next_value = old_values[row, position]
            reward = 0.0  # Only the last token has the reward.
    returns = advantages + old_values
    advantages = (advantages - advantages[mask].mean()) / (advantages[mask].std() + 1e-6)
    optimizer = torch.optim.SGD(
        [{"params": policy.parameters()}, {"params": critic.parameters(), "lr": rate / 2}], rate
    )
    value_losses = []
    for _ in range(epochs):
        logprobs, values = forward()
        ratio = (logprobs - old_logprobs).exp()
        loss = -torch.minimum(ratio * advantages, ratio.clamp(0.8, 1.2) * advantages)[mask].mean()
        clipped_values = old_values + (values - old_values).clamp(-clip, clip)
        errors = torch.maximum((values - returns) ** 2, (clipped_values - returns) ** 2)
        value_losses.append(errors[mask].mean() / 2)
        optimizer.zero_grad()
        (loss + value_losses[-1]).backward()
        optimizer.step()
    assert ((values - old_values).abs()[mask] > clip).any()
    metrics = {
        "value_loss": torch.stack(value_losses).mean().item(),
        "explained_variance": 1 - ((returns - old_values)[mask].var() / returns[mask].var()).item(),
    }
    return policy.state_dict(), critic.state_dict(), metrics


@pytest.mark.slow
@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"learner.micro_batch_tokens": 64, "learner.remat": True},
        {"mesh.fsdp": 2, "mesh.tensor": 2},
    ],
    ids=["shared prompts", "short rows", "a mesh of four"],
)
def test_a_step_equals_a_plain_one_in_torch(model, scorer, tmp_path, changes):
    changes = SGD | changes | {"steps": 1, "critic.name": str(scorer), "optimizer.epochs": 2}
    changes |= {"optimizer.learning_rate": 0.1, "critic.learning_rate": 0.05, "critic.clip": 0.1}
    changes |= {"rollout.temperature": 0.7, "critic.gamma": 0.95, "critic.lam": 0.8}
    run = trainer(model, tmp_path / "run", changes)
    (line,) = run
    expected_policy, expected_critic, metrics = torch_update(
        model,
        scorer,
        run.groups,
        rate=0.1,
        temperature=0.7,
        gamma=0.95,
        lam=0.8,
        clip=0.1,
        epochs=2,
    )
    assert line["clip_high_fraction"] > 0
    assert {name: line[name] for name in metrics} == pytest.approx(metrics, abs=1e-4)
    arch = read_architecture(model)
    for trained_arch, params, expected, start in (
        (arch, run.policy.params, expected_policy, model),
        (arch.with_scalar_head(), critic_of(run.policy).params, expected_critic, scorer),
    ):
        write_params(tmp_path, trained_arch, params)
        before = safetensors.numpy.load_file(start / "model.safetensors")
        after = safetensors.numpy.load_file(tmp_path / "model.safetensors")
        assert after.keys() == before.keys()
        for name, tensor in after.items():
            assert np.abs(tensor - before[name]).max() > 2e-4
            assert_allclose(tensor, expected[name].numpy(), atol=5e-6, err_msg=name)


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("rank", [0, 2])
def test_a_value_is_read_before_its_token_at_any_temperature(model, scorer, tmp_path, rank):
    changes = {"critic.name": str(scorer), "lora.rank": rank}
    policy = rljax.Policy(tiny.config(model, tmp_path, "ppo", changes))
    plain = PlainModel(scorer)
    plain.tensors["lm_head.weight"] = plain.tensors["score.weight"]
    (group,) = policy.sample(["1 + 2"], temperature=0.5)
    policy.assess([group])
    prompt = list(group.prompt.token_ids)
    for response in group.responses:
        values = plain.logits(plain.tensors, np.array([*prompt, *response.token_ids]))
        assert_allclose(response.columns["values"], values[len(prompt) - 1 : -1, 0], atol=1e-4)
    assert np.ptp([response.columns["values"][0] for response in group.responses]) < 1e-5


def test_the_reward_is_on_the_last_written_token_and_others_are_skipped():
    values = np.array([[[0.4, np.nan, 0.2, 0.6, np.nan, np.nan]]])
    mask = np.array([[[1, 0, 1, 1, 0, 0]]], bool)
    advantages, columns = builtin.gae(np.ones((1, 1)), values, mask, 1.0, 0.5)
    raw = np.array([0.1, 0.6, 0.4])
    assert_allclose(advantages[mask], (raw - raw.mean()) / raw.std(ddof=1), atol=1e-4)
    assert_allclose(columns["returns"], [[[0.5, 0, 0.8, 1, 0, 0]]], atol=1e-6)
    assert not advantages[~mask].any()


def test_the_policys_lambda_follows_the_length_and_the_critics_does_not():
    mask = np.arange(4) < np.array([[[4], [1]]])
    values = np.array([[[0.5, 0.1, 0.3, 0.6], [0.2, 0, 0, 0]]])
    # λ = 1 − 1 / (0.5 · 4) = 0.5, and the second's would be negative.
    advantages, columns = builtin.gae(np.array([[1.0, 0.0]]), values, mask, 1.0, 1.0, 0.5)
    raw = np.array([-0.175, 0.45, 0.5, 0.4, -0.2])
    assert_allclose(advantages[mask], (raw - raw.mean()) / raw.std(ddof=1), atol=1e-4)
    assert_allclose(columns["returns"], [[[1, 1, 1, 1], [0, 0, 0, 0]]], atol=1e-6)


def test_only_the_critic_learns_in_its_warm_up_and_only_the_policy_is_exported(model, tmp_path):
    changes = {"steps": 4, "critic.warmup_steps": 2, "critic.learning_rate": 1e-2}
    start = jax.device_get(tiny.load(model)[1])
    run = trainer(model, tmp_path / "run", changes)
    moved = []
    for _ in run:
        both = run.policy.params, critic_of(run.policy).params
        moved.append([bool(np.any(params["up"] != start["up"])) for params in both])
    assert moved == [[False, True]] * 2 + [[True, True]] * 2
    assert [line["learning_rate"] for line in run.history] == [0, 0, 5e-3, 1e-2]
    rljax.export(tmp_path / "run", tmp_path / "out")
    exported = safetensors.numpy.load_file(tmp_path / "out/model.safetensors")
    published = safetensors.numpy.load_file(model / "model.safetensors")
    assert exported.keys() == published.keys()
    assert_allclose(tiny.load(tmp_path / "out")[1]["up"], run.policy.params["up"])


@pytest.mark.heavy
def test_under_lora_the_critic_is_a_second_adapter_on_the_one_base(model, tmp_path):
    run = trainer(model, tmp_path, {"lora.rank": 2, "critic.learning_rate": 1e-2})
    for _ in run:
        learner = run.policy.learner
        critic = critic_of(run.policy)
        assert critic.frozen_params is learner.frozen_params
        assert critic.params.keys() == {*learner.params, "head"}
        assert np.any(critic.params["up_lora_b"])
        assert np.any(learner.params["up_lora_b"])
        assert np.any(critic.params["up_lora_b"] != learner.params["up_lora_b"])


@pytest.mark.heavy
def test_a_model_of_another_size_and_family_learns_the_returns(model, tmp_path):
    other = tiny.write_model(tmp_path / "other", "qwen3", hidden_size=16, tie_word_embeddings=False)
    changes = {"steps": 25, "critic.name": str(other), "critic.learning_rate": 1e-2}
    by_prompt = in_process(lambda prompts: [float(len(text) > 6) for text in prompts])
    changes |= {"optimizer.learning_rate": 0.0, "checkpoint.every": 0}
    *_, last = trainer(model, tmp_path / "run", changes, rewards=by_prompt)
    assert last["value_loss"] < 0.01


def test_a_response_with_no_return_does_not_train_the_critic(model, tmp_path):
    def update(returns):
        count = len(returns)
        policy = rljax.Policy(tiny.config(model, tmp_path / str(count), "ppo", SGD))
        (group,) = policy.sample(["1 + 2"])
        policy.assess([group])
        group.responses = group.responses[:count]
        return policy.update([group], [[1.0] * count], counted=[[True] * count], returns=[returns])

    two = update([1.0, 0.0])
    three = update([1.0, 0.0, np.nan])
    for name in ("value_loss", "explained_variance", "critic_grad_norm"):
        assert three[name] == pytest.approx(two[name], rel=1e-4)


def test_a_users_estimator_gets_the_values_and_gives_the_returns(model, tmp_path):
    def estimator(rewards, values, mask):
        return (rewards[..., None] - values) / mask, {"returns": 2 * rewards}

    run = trainer(model, tmp_path, {"steps": 1}, advantage=estimator)
    for _ in run:
        for group in run.groups:
            for response, reward, mean in zip(
                group.responses, group.rewards["low_ids"], group.advantages, strict=True
            ):
                assert mean == pytest.approx(reward - response.columns["values"].mean(), abs=1e-5)
                assert_allclose(response.columns["returns"], 2 * reward)


@pytest.mark.parametrize(
    ("recipe", "changes", "message"),
    [
        ("ppo", {"critic.enabled": False}, "reads 'values'.*Set critic.enabled"),
        ("ppo", {"critic.lam": 1.5}, "critic.lam.*from 0 to 1"),
        ("ppo", {"critic.name": "/no/such"}, "The critic can't be used.*/no/such"),
        ("sft", {"critic.enabled": True}, "Supervised"),
    ],
)
def test_bad_settings_are_refused(model, tmp_path, recipe, changes, message):
    with pytest.raises(rljax.RljaxError, match=message):
        rljax.Trainer(tiny.config(model, tmp_path, recipe, changes), data=tiny.ROWS)


def test_settings_with_no_effect_are_named(model, tmp_path, capsys):
    trainer(model, tmp_path, {"advantage.estimator": "grpo", "critic.lam": 0.9})
    changes = {"critic.learning_rate": 1e-3, "teacher.weight": 0.5}
    rljax.Trainer(tiny.config(model, tmp_path, "grpo", changes), data=tiny.ROWS)
    printed = capsys.readouterr().out
    assert "no use of the critic" in printed
    assert "critic.lam has no effect" in printed
    assert "critic.learning_rate has no effect" in printed
    assert "teacher.weight has no effect" in printed


def test_a_policy_is_told_what_its_critic_needs(model, tmp_path):
    with_critic = rljax.Policy(tiny.config(model, tmp_path, "ppo"))
    without_critic = rljax.Policy(tiny.config(model, tmp_path, "rloo"))
    groups = with_critic.sample(["1 + 2"])
    ones = np.ones((1, 4))
    with pytest.raises(rljax.RljaxError, match=r"policy\.assess"):
        with_critic.update(groups, ones, returns=ones)
    with pytest.raises(rljax.RljaxError, match="there is none"):
        without_critic.update(groups, ones, returns=ones)
    without_critic.save(tmp_path / "saved")
    with pytest.raises(rljax.RljaxError, match=r"critic\.enabled = False"):
        with_critic.restore(tmp_path / "saved")


@pytest.mark.heavy
def test_the_plan_counts_what_a_run_holds(model, tmp_path):
    teacher = tiny.write_model(tmp_path / "teacher", num_hidden_layers=3)
    for changes in ({}, {"lora.rank": 2}, {"lora.rank": 2, "critic.name": str(teacher)}):
        config = tiny.config(model, tmp_path, "ppo", changes | {"teacher.name": str(teacher)})
        policy = rljax.Policy(config)
        policy.storage.load()
        learners = policy.learners.all
        needs = memory_needs(policy.sampler, policy.learners).update
        for part, trees in (
            ("weights", [(learner.params, learner.frozen_params) for learner in learners]),
            ("optimizer", [learner.optimizer_state for learner in learners]),
        ):
            # An array that two learners share counts once.
            sizes = {id(array): array.nbytes for array in jax.tree.leaves(trees)}
            assert needs[part] == pytest.approx(sum(sizes.values()), rel=0.002)
    planned = "\n".join(plan.plan(validate(config), None, 1, compiles=True))
    assert all(name in planned for name in ("critic gradient", "teacher scores", "and fits"))


def test_the_report_charts_the_critic_and_the_teacher(model, tmp_path):
    list(trainer(model, tmp_path / "run", {"teacher.name": str(model)}))
    assert cli.main(["report", str(tmp_path / "run"), f"--output={tmp_path}/report.html"]) == 0
    page = (tmp_path / "report.html").read_text()
    assert all(title in page for title in ("Value loss", "Explained variance", "KL to the teacher"))


def test_equal_rewards_are_no_signal_whatever_the_critic_makes_of_them(model, tmp_path, capsys):
    config = tiny.config(model, tmp_path, "ppo", {"steps": 3})
    nothing = rljax.rewards.in_process(lambda completions: [0] * len(completions))
    lines = rljax.train(config, data=tiny.ROWS, rewards=nothing)
    assert all(line["grad_norm"] > 0 for line in lines)
    assert all(line["signal_fraction"] == 0 for line in lines)
    assert "No learning signal for 3 steps: all responses are wrong" in capsys.readouterr().out


def test_a_restore_that_fails_at_the_critic_frees_the_policys_weights(model, tmp_path, monkeypatch):
    # A resume goes on to try an older checkpoint, which must find room on the devices.
    policy = rljax.Policy(tiny.config(model, tmp_path, "ppo"))
    policy.save(tmp_path / "saved")
    monkeypatch.setattr(policy.storage, "_restore_auxiliary", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        policy.restore(tmp_path / "saved")
    for learner in policy.learners.all:
        assert not learner.params
        assert not learner.optimizer_state
