import dataclasses

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from rljax import RljaxError
from rljax.algorithms.loading import PluginLoader
from rljax.assembly import build_learners
from rljax.config.fields import Config, LearnerConfig, LossConfig, OptimizerConfig, RolloutConfig
from rljax.learner import objective, optimizer, packing
from rljax.learner.learner import Learner
from rljax.learner.targets import TrainingTargets, examples_by_group
from rljax.models.layout import weight_table
from rljax.models.weights import abstract_params
from tests import tiny
from tests.plain import PlainModel

TEMPERATURE = 0.5
LIMIT = 40
PADDED = 64
TARGETS = TrainingTargets(
    advantages=np.array([[1, -0.5, 0], [0.3, 2, -1], [-1, 0.7, 0.2]], np.float32),
    counted=np.array([[1, 1, 1], [1, 0, 1], [1, 1, 1]], bool),
    positive=np.array([[1, 0, 0], [0, 1, 0], [0, 1, 1]], bool),
)


@pytest.fixture(scope="module")
def groups(model):
    """The pad token is EOS, and is inside the prompts. The sampler's log-probs are a little off."""
    rng = np.random.default_rng(0)
    plain = PlainModel(model)
    made = []
    for size in (1, 9, 20):
        prompt = [*rng.integers(3, 200, size), tiny.EOS, 7][-size:]
        responses = []
        for length in rng.integers(0, LIMIT, 3):
            tokens = [*rng.integers(3, 200, length), tiny.EOS]
            exact = plain.logprobs(prompt + tokens, temperature=TEMPERATURE)[size - 1 :]
            responses.append(tiny.response(tokens, exact + rng.normal(0, 0.4, len(tokens))))
        made.append(tiny.group(prompt, responses))
    return made


def make_learner(model, loss=None, *, row=128, mesh=(1, 1, 1), remat=None, **optimizer_settings):
    config = Config(
        rollout=RolloutConfig(temperature=TEMPERATURE, max_new_tokens=LIMIT),
        loss=LossConfig(**loss or {}),
        learner=LearnerConfig(row, remat),
        optimizer=OptimizerConfig(
            **{"learning_rate": 1e-2, "warmup_steps": 0} | optimizer_settings
        ),
    )
    spec, params = tiny.load(model, mesh)
    reference = jax.tree.map(lambda weight: weight * 0.9, params) if config.loss.kl_weight else None
    return tiny.learner(spec, config, params, 128 - LIMIT, reference)


def padded_loss(plain, groups, targets, settings):
    """Returns a function from a checkpoint's tensors to the loss and its gradient.

    It has one padded row per response and full logits, and shares no code with the learner.
    """
    config = LossConfig(**settings)
    pairs = [(group.prompt.token_ids, response) for group in groups for response in group.responses]
    ids = np.full((len(pairs), PADDED + 1), tiny.EOS)
    mask = np.zeros((len(pairs), PADDED))
    sampled = np.zeros((len(pairs), PADDED))
    for row, (prompt, response) in enumerate(pairs):
        length = len(prompt) + len(response)
        ids[row, :length] = [*prompt, *response.token_ids]
        mask[row, len(prompt) - 1 : length - 1] = 1
        sampled[row, len(prompt) - 1 : length - 1] = response.logprobs
    counted = targets.counted.ravel()
    ids = ids[counted]
    mask = mask[counted]
    sampled = sampled[counted]
    advantages = targets.advantages.reshape(-1, 1)[counted]
    positive = targets.positive.reshape(-1, 1)[counted]

    def score(tensors):
        logits = jax.vmap(plain.logits, (None, 0))(tensors, ids[:, :-1])[..., : tiny.KNOWN_TOKENS]
        distributions = jax.nn.log_softmax(logits / TEMPERATURE)
        logprobs = jnp.take_along_axis(distributions, ids[:, 1:, None], -1)[..., 0]
        entropy = -(jnp.exp(distributions) * distributions).sum(-1)
        return logprobs, entropy

    def row_mean(values):
        return (values * mask).sum(1, keepdims=True) / mask.sum(1, keepdims=True)

    def loss(tensors):
        new, entropy = score(tensors)
        old = sampled if config.old_logprobs == "sampler" else score(plain.tensors)[0]
        ratio = jnp.exp(row_mean(new - old) if config.surrogate == "gspo" else (new - old) * mask)
        clipped = jnp.clip(ratio, 1 - (config.clip_low or 0.2), 1 + (config.clip_high or 0.2))
        losses = -jnp.minimum(ratio * advantages, clipped * advantages)
        if config.surrogate == "cispo":
            losses = -jax.lax.stop_gradient(clipped) * advantages * new
        if config.dual_clip:
            bounded = jnp.minimum(losses, -config.dual_clip * advantages)
            losses = jnp.where(advantages < 0, bounded, losses)
        if config.importance_cap and config.old_logprobs == "learner":
            losses *= jnp.minimum(jnp.exp((old - sampled) * mask), config.importance_cap)
        if config.mask_mastered:
            confident = jnp.exp(new) >= config.mastered_threshold
            is_mastered = positive & confident & (row_mean(entropy) < config.target_entropy)
            losses = jnp.where(is_mastered, 0, losses)
        if config.kl_weight:
            reference, _ = score({name: tensor * 0.9 for name, tensor in plain.tensors.items()})
            losses += config.kl_weight * (jnp.exp(reference - new) + (new - reference) - 1)
        losses -= config.entropy_weight * entropy
        if config.aggregation == "sequence":
            return row_mean(losses).mean()
        denominator = mask.sum() if config.aggregation == "token" else len(ids) * LIMIT
        return (losses * mask).sum() / denominator

    return jax.jit(jax.value_and_grad(loss))


def assert_same_tensors(model, ours, theirs, atol):
    for name, weight in weight_table(tiny.load(model)[0].arch).items():
        expected = [theirs[weight.checkpoint_name.format(layer)].T for layer in range(2)]
        expected = np.stack(expected) if weight.stacked else expected[0].T
        assert_allclose(ours[name], expected, atol=atol, rtol=1e-3, err_msg=name)


FROM_SAMPLER = {"old_logprobs": "sampler"}


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize(
    ("loss", "layout"),
    [
        ({}, {}),
        ({}, {"row": 16, "remat": True}),
        ({}, {"row": 512}),
        ({}, {"mesh": (1, 4, 1), "row": 64}),
        ({"aggregation": "sequence", "kl_weight": 0.5}, {"mesh": (2, 1, 2), "row": 64}),
        ({"aggregation": "sequence", "entropy_weight": 0.1, "importance_cap": 1.2}, {}),
        (
            {"aggregation": "constant", "clip_high": 0.28, "dual_clip": 1.3} | FROM_SAMPLER,
            {"row": 64},
        ),
        (
            {"aggregation": "sequence", "surrogate": "gspo", "clip_low": 0.01, "clip_high": 0.01}
            | FROM_SAMPLER,
            {},
        ),
        ({"surrogate": "cispo", "clip_low": 0.3, "clip_high": 0.3} | FROM_SAMPLER, {}),
        ({"mask_mastered": True, "mastered_threshold": 5e-4, "target_entropy": 9.0}, {}),
    ],
)
def test_packed_gradient_equals_the_padded_one(model, groups, loss, layout):
    plain = PlainModel(model)
    learner = make_learner(model, loss, **layout)
    expected_loss, expected = padded_loss(plain, groups, TARGETS, loss)(plain.tensors)
    grads, stats = learner.gradient(tiny.minibatch(learner, groups, TARGETS))
    assert_allclose(stats.loss, expected_loss, rtol=1e-4, atol=1e-6)
    assert_same_tensors(model, grads, expected, atol=1e-5)
    assert ("importance_capped_fraction" in stats.sums) == ("old_logprobs" not in loss)
    assert (stats.sums.get("mastered_fraction", 0) > 0) == loss.get("mask_mastered", False)
    clipped = stats.sums["clip_low_fraction"] + stats.sums["clip_high_fraction"]
    assert (clipped > 0) == ("old_logprobs" in loss)


@pytest.mark.heavy
def test_several_updates_equal_optax_on_the_padded_loss(model, groups):
    settings = {"minibatches": 2, "epochs": 2, "weight_decay": 0.1, "warmup_steps": 4}
    plain = PlainModel(model)
    learner = make_learner(model, **settings)
    metrics = learner.update(groups, TARGETS)
    adamw = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(1e-2 / 4, weight_decay=0.1))
    tensors = plain.tensors
    state = adamw.init(tensors)
    losses = []
    for minibatch in (slice(0, 2), slice(2, 3)):
        targets = TrainingTargets(*(array[minibatch] for array in TARGETS[:3]))
        losses.append(padded_loss(plain, groups[minibatch], targets, {}))
    for loss in losses * 2:
        _, grads = loss(tensors)
        updates, state = jax.jit(adamw.update)(grads, state, tensors)
        tensors = optax.apply_updates(tensors, updates)
    assert_same_tensors(model, learner.params, tensors, atol=1e-4)
    assert metrics["updates"] == 4
    assert metrics["clip_high_fraction"] > 0


def test_zero_advantages_and_old_logprobs_cost_no_work(model, groups, monkeypatch):
    monkeypatch.setattr(Learner, "_score_stack", None)  # A separate scoring pass would fail.
    learner = make_learner(model)
    lengths = np.array([list(map(len, group.responses)) for group in groups])
    metrics = learner.update(groups, TARGETS)
    assert metrics["trained_tokens"] == lengths[TARGETS.counted & (TARGETS.advantages != 0)].sum()
    before = jax.tree.map(np.array, learner.params)
    metrics = learner.update(groups, TARGETS._replace(advantages=np.zeros((3, 3))))
    assert metrics["updates"] == 0
    assert np.isnan(metrics["logprob_gap"])  # A gap of 0 would claim that the sampler agrees.
    jax.tree.map(assert_array_equal, learner.params, before)


@pytest.mark.parametrize(
    ("versions", "advantages", "settings", "is_compared"),
    [
        ([1, 0], [1, 1], {}, True),
        ([0, 0], [1, 1], {}, False),  # Both responses are stale.
        ([-1, -1], [1, 1], {}, False),  # No sampler drew them.
        ([1, 0], [0, 1], {}, False),  # Only the stale one is trained.
        ([0, 1], [1, 1], {"minibatches": 2}, False),  # The weights have moved before the new one.
    ],
)
def test_the_gap_is_missing_unless_some_token_was_compared(
    model, groups, versions, advantages, settings, is_compared
):
    prompt = groups[0].prompt.token_ids
    tokens = groups[0].responses[0].token_ids
    exact = PlainModel(model).logprobs([*prompt, *tokens], temperature=TEMPERATURE)
    sampled = exact[len(prompt) - 1 :] + 0.25
    batch = [tiny.group(prompt, [tiny.response(tokens, sampled, version)]) for version in versions]
    advantages = np.array(advantages, np.float32)[:, None]
    learner = make_learner(model, FROM_SAMPLER, **settings)
    learner.step = 1
    metrics = learner.update(batch, TrainingTargets(advantages, advantages >= 0, advantages > 0))
    assert metrics["trained_tokens"] > 0
    assert_allclose(metrics["logprob_gap"], 0.25 if is_compared else np.nan, atol=1e-4)


@pytest.mark.heavy
def test_many_rows_are_all_trained(model):
    many = [tiny.group([5, 6], [tiny.response([7] * LIMIT)] * 3)] * 36
    learner = make_learner(model, {"importance_cap": None})
    ones = np.ones((36, 3))
    minibatch = tiny.minibatch(learner, many, TrainingTargets(ones, ones > 0, ones > 0))
    assert len(minibatch.stacks) == 3
    assert_allclose(learner.gradient(minibatch)[1].loss, -1, rtol=1e-5)


def test_a_bad_gradient_changes_nothing_and_several_stop_the_run(model, groups):
    learner = make_learner(model)
    bad = TARGETS._replace(advantages=np.full((3, 3), np.inf))
    learner.update(groups, TARGETS)
    before = jax.tree.map(np.array, (learner.params, learner.optimizer_state))
    assert [learner.update(groups, bad)["skipped_updates"] for _ in range(2)] == [1, 1]
    jax.tree.map(assert_array_equal, (learner.params, learner.optimizer_state), before)
    with pytest.raises(RljaxError, match="3 updates in a row"):
        learner.update(groups, bad)


def test_small_updates_survive_a_bfloat16_run(tmp_path):
    spec, params = tiny.load(tiny.write_model(tmp_path, dtype=ml_dtypes.bfloat16), dtype="bfloat16")
    params = jax.tree.map(jnp.ones_like, params)
    grads = jax.tree.map(jnp.ones_like, params)
    learner = tiny.learner(spec, Config(), params, 1)
    for _ in range(1000):
        learner.apply(grads, objective.Stats(0.0, {}), 1e-6)
    assert_allclose(learner.params["up"], 0.999, atol=2e-5)


@pytest.mark.heavy
def test_the_full_logits_never_exist(model):
    spec = tiny.load(model)[0]
    spec = dataclasses.replace(spec, arch=dataclasses.replace(spec.arch, vocab_size=151_936))
    group = tiny.group([5], [tiny.response([7] * 512) for _ in range(4)])
    config = Config(
        rollout=RolloutConfig(max_new_tokens=512),
        loss=LossConfig(entropy_weight=0.01),
        learner=LearnerConfig(remat=True),
    )
    learner = build_learners(spec, config, PluginLoader(config, print), 1).policy
    (examples,) = examples_by_group([group], TrainingTargets(*np.ones((3, 1, 4))))
    remat_objective = dataclasses.replace(learner.objective_for([group]), remat=True)
    for length, rows in ((512, 4), (2048, 1)):
        minibatch = learner.prepare(remat_objective, examples, packing.RowShapes([length], rows))
        (stack,) = minibatch.stacks
        params = abstract_params(spec.trained, spec.mesh)
        micro_batch = jax.tree.map(lambda array: array[0], stack.batch)
        gradient = jax.jit(objective.Objective.gradient, static_argnums=0)
        compiled = gradient.lower(
            remat_objective, params, minibatch.context, micro_batch, None
        ).compile()
        assert compiled.memory_analysis().temp_size_in_bytes < 2048 * 151_936 * 4 / 3


@pytest.mark.parametrize(("size", "expected_norm"), [(0.0, 0.0), (0.5, 0.5), (20.0, 2.0)])
def test_a_gradient_is_clipped_only_above_the_limit(size, expected_norm):
    config = Config(optimizer=OptimizerConfig(max_grad_norm=2.0))
    sgd = PluginLoader(config, print, optimizer=optax.sgd(1.0)).optimizer.transformation(1.0)
    grads = {"first": np.float32([0.6 * size]), "second": np.float32([0.8 * size])}
    updates, _ = sgd.update(grads, sgd.init(grads), grads)
    assert_allclose(updates["first"], -0.6 * expected_norm, rtol=1e-6)
    assert_allclose(updates["second"], -0.8 * expected_norm, rtol=1e-6)


def test_the_optimizer_needs_room_for_about_one_copy_of_the_weights(model):
    learner = make_learner(model)
    params = learner.params
    arguments = learner.spec, learner.optimizer, params, learner.optimizer_state, params, 0.0, 0.0
    temporaries = optimizer.apply.lower(*arguments).compile().memory_analysis().temp_size_in_bytes
    assert temporaries < 1.3 * sum(array.nbytes for array in params.values())
