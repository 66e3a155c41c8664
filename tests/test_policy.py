import gc
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

import rljax
from rljax import cli
from tests import tiny
from tests.plain import PlainModel

PROMPTS = [row["prompt"] for row in tiny.ROWS[:2]]
ADVANTAGES = np.array([[1, -1, 0.5, 0], [2, 0, -1, -1]])


@pytest.fixture
def make(model):
    return lambda changes=None, recipe="lite_ppo", **options: rljax.Policy(
        tiny.config(model, "unused", recipe, changes), **options
    )


def ids_of(groups):
    return [response.token_ids.tolist() for group in groups for response in group.responses]


def copied(policy):
    return jax.tree.map(np.array, policy.params)


def test_the_first_update_equals_a_runs(make, model, tmp_path):
    # The two engines have other sizes, and the correction would pass their rounding on to Adam.
    uncorrected = {"loss.importance_cap": None}
    config = tiny.config(model, tmp_path, "grpo", uncorrected | {"steps": 1, "data.shuffle": False})
    (line,) = rljax.train(config, data=tiny.ROWS, rewards=tiny.low_ids)
    policy = make(uncorrected, recipe="grpo")
    groups = policy.sample(tiny.ROWS[:2])
    rewards = [tiny.low_ids(ids_of([group])) for group in groups]
    metrics = policy.update(groups, rljax.advantages.grpo(rewards))
    assert metrics == pytest.approx({name: line[name] for name in metrics}, abs=1e-6)
    jax.tree.map(
        lambda x, y: assert_allclose(x, y, atol=1e-6), copied(policy), tiny.saved_params(tmp_path)
    )


def test_sampling_takes_any_prompt_and_its_own_settings(make, model):
    policy, chat = make(), [{"role": "user", "content": "a"}]
    options = {"temperature": 0.5, "group_size": 2, "max_new_tokens": 30}
    groups = policy.sample(["a", chat, {"question": "b" * 70, "level": 3}], **options)
    assert groups[0].prompt.token_ids == groups[1].prompt.token_ids and groups[2].row["level"] == 3
    for group in groups:
        for response in group.responses:
            ids = [*group.prompt.token_ids, *response.token_ids]
            expected = PlainModel(model).logprobs(ids, temperature=0.5)[-len(response) :]
            assert_allclose(response.logprobs, expected, atol=1e-4)
            assert isinstance(response.text, str) and response.written.all()
    assert policy.update(groups, np.ones((3, 2)))["logprob_gap"] < 1e-4
    again = [ids_of(policy.sample(PROMPTS, seed=seed)) for seed in (None, None, 0, 0, 1)]
    assert again[2] == again[3] and len(set(map(str, again))) == 4


def test_advantages_for_each_token_and_columns_of_ones_own(make):
    def run(advantages_of, loss=None):
        groups = (policy := make()).sample(PROMPTS)
        for response in (r for group in groups for r in group.responses):
            response.columns["fade"] = 0.5 ** np.arange(len(response))
        return policy.update(groups, advantages_of(groups), loss=loss)

    def faded(groups):
        return [
            [a * r.columns["fade"] for a, r in zip(own, g.responses, strict=True)]
            for own, g in zip(ADVANTAGES, groups, strict=True)
        ]

    def loss(logprobs, old_logprobs, advantages, fade):
        return rljax.losses.ppo_clip(logprobs, old_logprobs, advantages * fade)

    nested, flat = run(faded), run(lambda groups: [x for own in faded(groups) for x in own])
    by_column, plain = run(lambda groups: ADVANTAGES, loss), run(lambda groups: ADVANTAGES)
    assert nested == flat and nested["grad_norm"] == pytest.approx(by_column["grad_norm"], rel=1e-5)
    assert plain["grad_norm"] > 1.2 * nested["grad_norm"]


def test_tokens_that_the_model_didnt_write_are_not_trained(make, model):
    groups = (policy := make()).sample(PROMPTS)
    written = []
    for response in (r for group in groups for r in group.responses):
        response.written[1::2] = False
        written.append(response.logprobs[::2])
    metrics = policy.update(groups, np.ones((2, 4)), loss=lambda logprobs: -logprobs)
    assert metrics["trained_tokens"] == sum(map(len, written))
    assert metrics["loss"] == pytest.approx(-np.concatenate(written).mean(), abs=1e-4)


def test_many_short_responses_in_a_row_are_all_seen(make):
    """More than are taken out of a row at once."""
    policy = make()
    groups = policy.sample(["a"], group_size=100, max_new_tokens=1)
    advantages = np.arange(100.0)[None]
    assert policy.update(groups, advantages)["loss"] == pytest.approx(-advantages.mean())


@pytest.mark.parametrize("changes", [{}, {"lora.rank": 4, "lora.alpha": 8.0}])
def test_it_saves_restores_and_exports(make, tmp_path, changes):
    def step(policy):
        return policy.update(policy.sample(PROMPTS), ADVANTAGES)

    policy, other = make(changes, "grpo"), make(changes, "grpo")
    step(policy), policy.save(tmp_path / "saved"), policy.sample(PROMPTS)
    policy.save(tmp_path / "saved", state={"seen": np.arange(2)})
    policy.export(tmp_path / "out")
    exported, saved = (rljax.load_model(tmp_path / name) for name in ("out", "saved"))
    np.testing.assert_equal(jax.device_get(exported.params), jax.device_get(saved.params))
    with pytest.raises(rljax.RljaxError, match="holds step 1, which this policy doesn't continue"):
        other.save(tmp_path / "saved")
    assert other.restore(tmp_path / "saved")["seen"].tolist() == [0, 1] and other.step == 1
    assert step(other) == (metrics := step(policy)) and metrics["kl"] > 0
    np.testing.assert_equal(copied(other), copied(policy))
    with pytest.raises(rljax.RljaxError, match="was saved with lora"):
        make({"lora.rank": 2}).restore(tmp_path / "saved")


def test_a_restore_that_fails_never_leaves_other_weights_in_silence(make, tmp_path, monkeypatch):
    (policy := make()).save(tmp_path, state=optax.EmptyState())
    policy.update(policy.sample(PROMPTS), ADVANTAGES)
    trained = copied(policy)
    with pytest.raises(rljax.RljaxError, match="like"):
        policy.restore(tmp_path)
    np.testing.assert_equal(copied(policy), trained)

    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(policy.storage, "_frozen_params_if_needed", lambda *_: 1 / 0)
        policy.restore(tmp_path, like=optax.EmptyState())
    with pytest.raises(rljax.RljaxError, match="failed half way"):
        policy.sample(PROMPTS)
    policy.restore(tmp_path, like=optax.EmptyState())
    assert policy.sample(PROMPTS) and policy.step == 0


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda p, g: p.sample("one"), r"write \[prompt\]"),
        (lambda p, g: p.sample([{"role": "user", "content": "a"}]), "one conversation"),
        (lambda p, g: p.sample([]), "empty"),
        (lambda p, g: p.sample(["a", ""]), "Prompt 2 is empty"),
        (lambda p, g: p.sample(["a" * 5000]), "more in row 1"),
        (lambda p, g: p.sample(["a"], temprature=1), "Did you mean 'temperature'"),
        (lambda p, g: p.sample(["a"], top_p=2), "at most 1"),
        (lambda p, g: p.update(g, ADVANTAGES.T), r"here \[2, 4\], not \[4, 2\]"),
        (lambda p, g: p.update(g, np.ones((2, 4, 99))), "exactly as long"),
        (lambda p, g: p.update(g, ADVANTAGES * np.nan), "NaN"),
        (lambda p, g: p.update(g, ADVANTAGES, loss=lambda logprobs, fade: logprobs), "'fade'"),
        (lambda p, g: p.update(p.sample(PROMPTS, temperature=0), ADVANTAGES), "above 0"),
        (lambda p, g: p.restore("nowhere"), "isn't a run's folder"),
    ],
)
def test_bad_input_is_explained_and_changes_nothing(make, call, message):
    groups = (policy := make()).sample(PROMPTS)
    with pytest.raises(rljax.RljaxError, match=message):
        call(policy, groups)
    assert policy.step == 0


def test_it_warns_of_settings_that_have_no_effect(model):
    policy = rljax.Policy(config := tiny.config(model, "unused", "sorted_rl"))
    groups = policy.sample(PROMPTS)
    with pytest.warns(UserWarning, match="use `take`"):
        policy.update(groups, ADVANTAGES)
    config.optimizer.learning_rate, config.data.template = 1.0, "{prompt}!"
    with pytest.warns(UserWarning, match=r"data\.template, optimizer\.learning_rate changed"):
        policy.sample(PROMPTS)


def test_responses_in_flight_are_never_given_another_row(make):
    policy = make(recipe="sorted_rl")
    policy.update(policy.take(tiny.ROWS), ADVANTAGES)
    with pytest.raises(rljax.RljaxError, match="other rows"):
        policy.take(tiny.ROWS[::-1], 8)


@pytest.mark.parametrize("keep_cache", [False, True])
def test_a_trainers_user_can_look_and_log_without_changing_the_run(model, tmp_path, keep_cache):
    def trainer(name):
        changes = {"steps": 4, "rollout.keep_cache": keep_cache}
        config = tiny.config(model, tmp_path / name, "sorted_rl", changes)
        return rljax.Trainer(config, data=tiny.ROWS, rewards=tiny.low_ids)

    list(trainer("plain"))
    for metrics in (watched := trainer("watched")):
        assert watched.policy.step == metrics["step"] and watched.policy.sample(["x" * 99])
        rewards = [group.rewards["low_ids"] for group in watched.groups]
        assert_allclose(
            [g.advantages for g in watched.groups], rljax.advantages.lite_ppo(rewards), atol=1e-6
        )
        watched.log(mine=jnp.mean(np.array(rewards)))
        with pytest.raises(rljax.RljaxError, match="would change the run"):
            watched.policy.update(watched.groups, ADVANTAGES)
    lines = tiny.untimed_metrics(tmp_path / "watched")
    assert [line.pop("mine") for line in lines] == pytest.approx([line["reward"] for line in lines])
    assert lines == tiny.untimed_metrics(tmp_path / "plain") and "mine" in watched.history[-1]
    assert b"mine" in next((tmp_path / "watched/tensorboard").iterdir()).read_bytes()
    assert cli.main(["report", str(tmp_path / "watched")]) == 0
    assert "<figcaption>mine</figcaption>" in (tmp_path / "watched/report.html").read_text()
    np.testing.assert_equal(copied(watched.policy), tiny.saved_params(tmp_path / "plain"))


def test_a_trainer_refuses_what_it_would_ignore(model, tmp_path):
    config = tiny.config(model, tmp_path, changes={"steps": 3})
    trainer = rljax.Trainer(config, data=tiny.ROWS, rewards=tiny.low_ids)
    with pytest.raises(rljax.RljaxError, match="call it in"):
        trainer.log(mine=1)
    with pytest.raises(rljax.RljaxError, match=r"optimizer\.learning_rate changed while"):
        for _ in trainer:
            for bad, message in (
                ({"reward": 1}, "Rename it"),
                ({"x": [1]}, "one number"),
                ({"x": "1"}, "one number"),
            ):
                with pytest.raises(rljax.RljaxError, match=message):
                    trainer.log(**bad)
            config.optimizer.learning_rate = 0.5
    assert [line["step"] for line in trainer] == [2, 3]


def test_a_finished_run_frees_its_weights_at_once(model, tmp_path):
    trainer = rljax.Trainer(tiny.config(model, tmp_path), data=tiny.ROWS, rewards=tiny.low_ids)
    gc.disable()
    try:
        held = [weakref.ref(trainer.policy.learner) for _ in trainer]
        assert held[-1]() is None
    finally:
        gc.enable()


def test_no_large_program_compiles_after_a_warm_up(model, tmp_path):
    """An accelerator's run warms up before its first step."""
    compiled = []

    def record(event, duration, fun_name="", **details):
        compiled.extend([fun_name] if event.endswith("backend_compile_duration") else [])

    # No other test compiles programs with these values.
    changes = {"rollout.temperature": 0.83, "optimizer.max_grad_norm": 0.83}
    changes["data.max_prompt_tokens"] = 64
    policy = rljax.Policy(tiny.config(model, tmp_path, changes=changes))
    large = {"jit(decode)", "jit(accumulate_gradient)", "jit(apply)"}
    jax.monitoring.register_event_duration_secs_listener(record)
    try:
        policy.warm_up()
        assert large <= set(compiled)
        compiled.clear()
        metrics = policy.update(policy.take(tiny.ROWS), np.arange(8.0).reshape(2, 4))
    finally:
        jax.monitoring.unregister_event_duration_listener(record)
    assert metrics["updates"] == 1 and not large & set(compiled)
