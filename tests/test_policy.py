"""`rljax.Policy` in a user's loop and in a trainer's, and the Sampler and Learner behind it."""

import gc
import weakref
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

import rljax
from rljax import assembly, cli
from rljax.algorithms.loading import PluginLoader
from rljax.config.validation import validate
from rljax.learner.targets import checked_targets
from rljax.models.tokenizer import Tokenizer
from rljax.models.weights import write_params
from rljax.trajectories import Prompt
from tests import tiny
from tests.plain import PlainModel

PROMPTS = [row["prompt"] for row in tiny.ROWS[:2]]
ADVANTAGES = np.array([[1, -1, 0.5, 0], [2, 0, -1, -1]])


@pytest.fixture
def make_policy(model):
    def make(changes=None, recipe="lite_ppo"):
        return rljax.Policy(tiny.config(model, "unused", recipe, changes))

    return make


def responses_of(groups):
    return [response for group in groups for response in group.responses]


def ids_of(groups):
    return [response.token_ids.tolist() for response in responses_of(groups)]


def copy_params(policy):
    """Copies the weights to the host, since the next update donates their arrays."""
    return jax.tree.map(np.array, policy.params)


def plain_logprobs(plain, group, response, temperature=1.0):
    ids = [*group.prompt.token_ids, *response.token_ids]
    return plain.logprobs(ids, temperature=temperature)[-len(response) :]


def test_a_sampler_and_a_learner_train_without_a_policy(model, tmp_path):
    """The sorted schedule keeps responses in flight, so the second batch has both versions."""
    config = validate(tiny.config(model, "unused", "sorted_rl"))
    spec, params = tiny.load(model)
    ids = Tokenizer(model).encode([row["prompt"] for row in tiny.ROWS])
    prompts = SimpleNamespace(
        longest=max(map(len, ids)), draw=lambda number, step: Prompt(0, 0, ids[number % len(ids)])
    )
    learners = assembly.build_learners(spec, config, PluginLoader(config, print), prompts.longest)
    sampler = assembly.build_sampler(
        spec, config, prompts.longest, learners=learners, end_tokens=tiny.END_TOKENS
    )
    learner = learners.policy
    learner.load(params)

    sampler.update_params(learner.params, version=0)
    first = sampler.next_batch(prompts, 2)
    sampler.release_memory()  # The update donates the arrays that the sampler was given.
    targets = checked_targets(first, ADVANTAGES, counted=None, positive=None, returns=None)
    learner.update(first, targets)
    learner.end_step()
    sampler.update_params(learner.params, version=learner.step)
    second = sampler.next_batch(prompts, 2)

    assert sampler.version == 1
    assert {version for response in responses_of(first) for version in response.versions} == {0}
    assert {version for response in responses_of(second) for version in response.versions} == {0, 1}
    write_params(tiny.write_model(tmp_path), spec.arch, learner.params)
    for group in [*first, *second]:
        for response in group.responses:
            before = plain_logprobs(PlainModel(model), group, response)
            after = plain_logprobs(PlainModel(tmp_path), group, response)
            assert np.abs(after - before).max() > 1e-2
            expected = np.where(response.versions == 1, after, before)
            assert_allclose(response.logprobs, expected, atol=1e-4)


@pytest.mark.heavy
def test_the_first_update_equals_a_runs(make_policy, model, tmp_path):
    # The two engines differ in size, and the importance correction would pass their rounding on.
    uncorrected = {"loss.importance_cap": None}
    config = tiny.config(model, tmp_path, "grpo", uncorrected | {"steps": 1, "data.shuffle": False})
    (line,) = rljax.train(config, data=tiny.ROWS, rewards=tiny.low_ids)

    policy = make_policy(uncorrected, recipe="grpo")
    groups = policy.sample(tiny.ROWS[:2])
    rewards = [tiny.low_ids(ids_of([group])) for group in groups]
    metrics = policy.update(groups, rljax.advantages.grpo(rewards))
    assert metrics == pytest.approx({name: line[name] for name in metrics}, abs=1e-6)
    jax.tree.map(
        lambda found, expected: assert_allclose(found, expected, atol=1e-6),
        copy_params(policy),
        tiny.saved_params(tmp_path),
    )


def test_sampling_takes_any_form_of_prompt_and_settings_for_one_call(make_policy, model):
    policy = make_policy()
    prompts = ["a", [{"role": "user", "content": "a"}], {"question": "b" * 70, "level": 3}]
    groups = policy.sample(prompts, temperature=0.5, group_size=2, max_new_tokens=30)
    assert groups[0].prompt.token_ids == groups[1].prompt.token_ids
    assert groups[2].row["level"] == 3
    plain = PlainModel(model)
    for group in groups:
        for response in group.responses:
            expected = plain_logprobs(plain, group, response, temperature=0.5)
            assert_allclose(response.logprobs, expected, atol=1e-4)
            assert isinstance(response.text, str)
            assert response.written.all()
    # The learner scores them at the temperature that sampled them, and not at the config's.
    assert policy.update(groups, np.ones((3, 2)))["logprob_gap"] < 1e-4


def test_sampling_repeats_only_for_the_same_seed(make_policy):
    policy = make_policy()
    samples = [ids_of(policy.sample(PROMPTS, seed=seed)) for seed in (None, None, 0, 0, 1)]
    assert samples[2] == samples[3]
    assert len(set(map(str, samples))) == 4
    with pytest.raises(rljax.RljaxError, match="seed"):
        policy.sample(PROMPTS, seed="")


@pytest.mark.heavy
def test_advantages_for_each_token_equal_a_loss_that_reads_a_users_column(make_policy):
    def first_update(advantages_of, loss=None):
        policy = make_policy()
        groups = policy.sample(PROMPTS)
        for response in responses_of(groups):
            response.columns["fade"] = 0.5 ** np.arange(len(response))
        return policy.update(groups, advantages_of(groups), loss=loss)

    def faded_by_response(groups):
        pairs = zip(ADVANTAGES.ravel(), responses_of(groups), strict=True)
        return [advantage * response.columns["fade"] for advantage, response in pairs]

    def faded_by_group(groups):
        faded = faded_by_response(groups)
        return [faded[:4], faded[4:]]

    def fading_loss(logprobs, old_logprobs, advantages, fade):
        return rljax.losses.ppo_clip(logprobs, old_logprobs, advantages * fade)

    nested = first_update(faded_by_group)
    flat = first_update(faded_by_response)
    by_column = first_update(lambda groups: ADVANTAGES, fading_loss)
    unfaded = first_update(lambda groups: ADVANTAGES)
    assert nested == flat
    assert nested["grad_norm"] == pytest.approx(by_column["grad_norm"], rel=1e-5)
    assert unfaded["grad_norm"] > 1.2 * nested["grad_norm"]


def test_tokens_that_the_model_didnt_write_are_not_trained(make_policy):
    policy = make_policy()
    groups = policy.sample(PROMPTS)
    for response in responses_of(groups):
        response.written[1::2] = False
    written_logprobs = np.concatenate([response.logprobs[::2] for response in responses_of(groups)])
    metrics = policy.update(groups, np.ones((2, 4)), loss=lambda logprobs: -logprobs)
    assert metrics["trained_tokens"] == len(written_logprobs)
    assert metrics["loss"] == pytest.approx(-written_logprobs.mean(), abs=1e-4)


def test_many_short_responses_in_one_packed_row_are_all_trained(make_policy):
    """The row holds more responses than the loss unpacks from it at once."""
    policy = make_policy()
    groups = policy.sample(["a"], group_size=100, max_new_tokens=1)
    advantages = np.arange(100.0)[None]
    assert policy.update(groups, advantages)["loss"] == pytest.approx(-advantages.mean())


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("changes", [{}, {"lora.rank": 4, "lora.alpha": 8.0}], ids=["full", "lora"])
def test_it_saves_restores_and_exports(make_policy, tmp_path, changes):
    def step(policy):
        return policy.update(policy.sample(PROMPTS), ADVANTAGES)

    folder = tmp_path / "saved"
    policy = make_policy(changes, "grpo")
    step(policy)
    policy.save(folder)
    policy.sample(PROMPTS)  # It moves the random stream, so the next save must replace the first.
    policy.save(folder, state={"seen": np.arange(2)})

    policy.export(tmp_path / "out")
    exported = rljax.load_model(tmp_path / "out")
    saved = rljax.load_model(folder)
    np.testing.assert_equal(jax.device_get(exported.params), jax.device_get(saved.params))

    restored = make_policy(changes, "grpo")
    with pytest.raises(rljax.RljaxError, match="holds step 1, which this policy doesn't continue"):
        restored.save(folder)
    assert restored.restore(folder)["seen"].tolist() == [0, 1]
    assert restored.step == 1
    metrics = step(restored)
    assert metrics == step(policy)
    assert metrics["kl"] > 0  # The reference is still the starting model.
    np.testing.assert_equal(copy_params(restored), copy_params(policy))

    with pytest.raises(rljax.RljaxError, match="was saved with lora"):
        make_policy({"lora.rank": 2}).restore(folder)


def test_a_failed_restore_keeps_the_weights_or_blocks_the_policy(
    make_policy, tmp_path, monkeypatch
):
    policy = make_policy()
    policy.save(tmp_path, state=optax.EmptyState())
    policy.update(policy.sample(PROMPTS), ADVANTAGES)
    trained = copy_params(policy)

    # This failure comes before any weight is replaced.
    with pytest.raises(rljax.RljaxError, match="like"):
        policy.restore(tmp_path)
    np.testing.assert_equal(copy_params(policy), trained)

    # This one comes after, so the policy refuses to work until a restore succeeds.
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(policy.storage, "_frozen_params_if_needed", lambda *_: 1 / 0)
        policy.restore(tmp_path, like=optax.EmptyState())
    with pytest.raises(rljax.RljaxError, match="failed half way"):
        policy.sample(PROMPTS)
    policy.restore(tmp_path, like=optax.EmptyState())
    assert policy.sample(PROMPTS)
    assert policy.step == 0


def test_a_restore_forgets_the_room_that_earlier_prompts_needed(make_policy, tmp_path):
    policy = make_policy()
    policy.save(tmp_path)
    fresh = policy.learner.longest_prompt, policy.sampler.reserved
    policy.take(PROMPTS)
    assert policy.learner.longest_prompt > fresh[0]
    policy.restore(tmp_path)
    assert (policy.learner.longest_prompt, policy.sampler.reserved) == fresh


@pytest.fixture(scope="module")
def untrained(model):
    """A policy at step 0 and its groups, shared by calls that must leave both as they are."""
    policy = rljax.Policy(tiny.config(model, "unused"))
    return policy, policy.sample(PROMPTS)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda policy, _: policy.sample("one"), r"write \[prompt\]"),
        (lambda policy, _: policy.sample([{"role": "user", "content": "a"}]), "one conversation"),
        (lambda policy, _: policy.sample([]), "empty"),
        (lambda policy, _: policy.sample(["a", ""]), "Prompt 2 is empty"),
        (lambda policy, _: policy.sample(["a" * 5000]), "more in row 1"),
        (lambda policy, _: policy.sample(["a"], temprature=1), "Did you mean 'temperature'"),
        (lambda policy, _: policy.sample(["a"], top_p=2), "at most 1"),
        (
            lambda policy, groups: policy.update(groups, ADVANTAGES.T),
            r"here \[2, 4\], not \[4, 2\]",
        ),
        (lambda policy, groups: policy.update(groups, np.ones((2, 4, 99))), "exactly as long"),
        (lambda policy, groups: policy.update(groups, ADVANTAGES * np.nan), "NaN"),
        (
            lambda policy, groups: policy.update(
                groups, ADVANTAGES, loss=lambda logprobs, fade: logprobs
            ),
            "'fade'",
        ),
        (
            lambda policy, _: policy.update(policy.sample(PROMPTS, temperature=0), ADVANTAGES),
            "above 0",
        ),
        (lambda policy, _: policy.restore("nowhere"), "isn't a run's folder"),
    ],
)
def test_bad_input_is_explained_and_changes_nothing(untrained, call, message):
    policy, groups = untrained
    with pytest.raises(rljax.RljaxError, match=message):
        call(policy, groups)
    assert policy.step == 0


def test_it_warns_of_settings_that_have_no_effect(model):
    config = tiny.config(model, "unused", "sorted_rl")
    policy = rljax.Policy(config)
    groups = policy.sample(PROMPTS)
    with pytest.warns(UserWarning, match="use `take`"):
        policy.update(groups, ADVANTAGES)

    config.optimizer.learning_rate = 1.0
    config.data.template = "{prompt}!"
    with pytest.warns(UserWarning, match=r"data\.template, optimizer\.learning_rate changed"):
        policy.sample(PROMPTS)


def test_responses_in_flight_are_never_given_another_row(make_policy):
    policy = make_policy(recipe="sorted_rl")
    policy.update(policy.take(tiny.ROWS), ADVANTAGES)
    with pytest.raises(rljax.RljaxError, match="other rows"):
        policy.take(tiny.ROWS[::-1], 8)


@pytest.mark.heavy
@pytest.mark.parametrize("keep_cache", [False, True])
def test_a_trainers_user_can_sample_and_log_without_changing_the_run(model, tmp_path, keep_cache):
    def make_trainer(workdir):
        changes = {"steps": 4, "rollout.keep_cache": keep_cache}
        config = tiny.config(model, workdir, "sorted_rl", changes)
        return rljax.Trainer(config, data=tiny.ROWS, rewards=tiny.low_ids)

    untouched = tmp_path / "untouched"
    watched = tmp_path / "watched"
    list(make_trainer(untouched))
    trainer = make_trainer(watched)
    for metrics in trainer:
        assert trainer.policy.step == metrics["step"]
        assert trainer.policy.sample(["x" * 99])  # Longer than the run's engine has room for.
        rewards = [group.rewards["low_ids"] for group in trainer.groups]
        advantages = [group.advantages for group in trainer.groups]
        assert_allclose(advantages, rljax.advantages.lite_ppo(rewards), atol=1e-6)
        trainer.log(mine=jnp.mean(np.array(rewards)))
        with pytest.raises(rljax.RljaxError, match="would change the run"):
            trainer.policy.update(trainer.groups, ADVANTAGES)

    lines = tiny.untimed_metrics(watched)
    assert [line.pop("mine") for line in lines] == pytest.approx([line["reward"] for line in lines])
    assert lines == tiny.untimed_metrics(untouched)
    np.testing.assert_equal(copy_params(trainer.policy), tiny.saved_params(untouched))

    # The user's metric reaches every log.
    assert "mine" in trainer.history[-1]
    assert b"mine" in next((watched / "tensorboard").iterdir()).read_bytes()
    assert cli.main(["report", str(watched)]) == 0
    assert "<figcaption>mine</figcaption>" in (watched / "report.html").read_text()


def test_a_trainer_refuses_what_it_would_ignore(model, tmp_path):
    config = tiny.config(model, tmp_path, changes={"steps": 3})
    trainer = rljax.Trainer(config, data=tiny.ROWS, rewards=tiny.low_ids)
    with pytest.raises(rljax.RljaxError, match="call it in"):
        trainer.log(mine=1)
    with pytest.raises(rljax.RljaxError, match=r"optimizer\.learning_rate changed while"):
        for _ in trainer:
            with pytest.raises(rljax.RljaxError, match="Rename it"):
                trainer.log(reward=1)
            for not_a_number in ([1], "1"):
                with pytest.raises(rljax.RljaxError, match="one number"):
                    trainer.log(mine=not_a_number)
            config.optimizer.learning_rate = 0.5
    assert [line["step"] for line in trainer] == [2, 3]  # Step 1 was saved.


def test_a_finished_run_frees_its_weights_without_the_garbage_collector(model, tmp_path):
    trainer = rljax.Trainer(tiny.config(model, tmp_path), data=tiny.ROWS, rewards=tiny.low_ids)
    gc.disable()
    try:
        learners = [weakref.ref(trainer.policy.learner) for _ in trainer]
        assert learners[-1]() is None
    finally:
        gc.enable()


@pytest.mark.heavy
def test_no_large_program_compiles_after_a_warm_up(make_policy):
    """A run on an accelerator warms up before its first step."""
    compiled = set()

    def record_compilation(event, duration, fun_name="", **details):
        if event.endswith("backend_compile_duration"):
            compiled.add(fun_name)

    # No other test compiles programs with these values.
    unique = {"rollout.temperature": 0.83, "optimizer.max_grad_norm": 0.83}
    policy = make_policy(unique | {"data.max_prompt_tokens": 64})
    large_programs = {"jit(decode)", "jit(accumulate_gradient)", "jit(apply)"}
    jax.monitoring.register_event_duration_secs_listener(record_compilation)
    try:
        policy.warm_up()
        assert large_programs <= compiled
        compiled.clear()
        metrics = policy.update(policy.take(tiny.ROWS), np.arange(8.0).reshape(2, 4))
    finally:
        jax.monitoring.unregister_event_duration_listener(record_compilation)
    assert metrics["updates"] == 1
    assert not large_programs & compiled
