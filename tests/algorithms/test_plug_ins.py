"""A user's advantage, loss, optimizer and curriculum, through a run."""

import collections
import functools
import json
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

import rljax
from rljax import cli, plugin_state
from rljax.rewards import in_process
from tests import tiny

TWO_UPDATES = {"optimizer.epochs": 2, "steps": 3}


@pytest.fixture
def train(model, tmp_path):
    def run(name, changes=None, recipe="lite_ppo", **options):
        options = {"data": tiny.ROWS, "rewards": tiny.low_ids} | options
        rljax.train(tiny.config(model, tmp_path / name, recipe, changes), **options)
        return tiny.untimed_metrics(tmp_path / name)

    return run


def assert_same_metrics(found, expected):
    for ours, theirs in zip(found, expected, strict=True):
        # The gap is nothing but rounding, so it is held to a bound, and not to the other's.
        assert max(ours.pop("logprob_gap"), theirs.pop("logprob_gap")) < 1e-5
        tiny.assert_close_metrics(ours, theirs, rel=1e-3, abs=1e-6)


def users_gspo(logprobs, old_logprobs, advantages, mask):
    ratio = jnp.exp(((logprobs - old_logprobs) * mask).sum(-1) / mask.sum(-1))[:, None]
    loss = -jnp.minimum(ratio * advantages, jnp.clip(ratio, 1 - 3e-4, 1 + 4e-4) * advantages)
    low, high = (ratio < 1 - 3e-4) & (advantages < 0), (ratio > 1 + 4e-4) & (advantages > 0)
    return loss, {"clip_low_fraction": low, "clip_high_fraction": high}


def users_ppo(logprobs, old_logprobs, advantages):
    ratio = jnp.exp(logprobs - old_logprobs)
    loss = -jnp.minimum(ratio * advantages, jnp.clip(ratio, 0.8, 1.2) * advantages)
    low, high = (ratio < 0.8) & (advantages < 0), (ratio > 1.2) & (advantages > 0)
    return loss, {"clip_low_fraction": low, "clip_high_fraction": high}


def centred(rewards):
    return rewards - rewards.mean(-1, keepdims=True)


def standardised(rewards):
    return centred(rewards) / (np.std(np.asarray(rewards), -1, ddof=1, keepdims=True) + 1e-6)


@pytest.mark.parametrize(
    ("recipe", "loss", "advantage", "aggregation"),
    [("gspo", users_gspo, standardised, "sequence"), ("dr_grpo", users_ppo, centred, "constant")],
)
def test_a_papers_formulas_give_the_recipes_metrics(train, recipe, loss, advantage, aggregation):
    changes = TWO_UPDATES | {"loss.aggregation": aggregation}
    found, expected = (
        train("own", changes, loss=loss, advantage=advantage),
        train("ours", TWO_UPDATES, recipe),
    )
    assert any(line["clip_high_fraction"] for line in expected)
    # A user's loss is also given the responses whose advantage is 0.
    assert all(
        a.pop("trained_tokens") >= b.pop("trained_tokens")
        for a, b in zip(found, expected, strict=True)
    )
    assert_same_metrics(found, expected)


def test_a_loss_sees_whole_responses_and_logs_masked_means(train):
    def loss(logprobs, ref_logprobs, sampler_logprobs, entropy, token_ids, mask, step, extra):
        assert mask.shape[-1] == 24
        return extra["scale"] * logprobs, {
            "firsts": jnp.broadcast_to(jnp.arange(24) == 0, mask.shape),
            "low": (token_ids < 100) / mask.sum(-1, keepdims=True),
            "moved": jnp.abs(logprobs - ref_logprobs),
            "off": jnp.abs(logprobs - sampler_logprobs),
            "own_entropy": entropy,
            "own_step": jnp.full(mask.shape, step),
        }

    flat = in_process(lambda completion_ids: [0] * 4)
    history = train(
        "run",
        {"extra.scale": 2.0},
        loss=loss,
        rewards={"flat": flat, "low": {"function": tiny.low_ids, "weight": 0}},
    )
    for line in history:
        assert line["trained_tokens"] == line["generated_tokens"] and line["updates"] == 1
        assert line["firsts"] == pytest.approx(1 / line["response_length"])
        assert line["low"] * line["response_length"] == pytest.approx(line["rewards/low"])
        assert line["own_entropy"] == pytest.approx(line["entropy"], abs=1e-4)
        assert line["own_step"] == line["step"] and line["off"] < 1e-4
    assert history[0]["moved"] < 1e-5 and history[1]["moved"] > 1e-2


def test_a_loss_may_skip_zero_advantages_and_what_it_doesnt_name(train, monkeypatch):
    def reinforce(logprobs, advantages):
        return -advantages * logprobs

    reinforce.skips_zero_advantages = True
    monkeypatch.setattr("rljax.learner.learner.score_stack", None)
    monkeypatch.setattr("rljax.policy_storage.PolicyStorage._read_frozen_params", None)
    ends = in_process(lambda completion_ids: [0, 1, 1, 2])
    changes = TWO_UPDATES | {"steps": 1, "loss.importance_cap": None}
    (line,) = train("run", changes, loss=reinforce, rewards=ends)
    assert 0 < line["trained_tokens"] < line["generated_tokens"] and line["logprob_gap"] < 1e-4


def test_runs_in_one_process_never_share_a_compiled_loss(train):
    scale = {"value": 1.0}

    def loss(logprobs, advantages, extra):
        return -advantages * logprobs * scale["value"] * extra["more"]

    norms = []
    for name, scale["value"], more in (("a", 1.0, 1), ("b", 2.0, 1), ("c", 2.0, 3)):
        norms.append(train(name, {"steps": 1, "extra.more": more}, loss=loss)[0]["grad_norm"])
    assert_allclose(np.array(norms) / norms[0], [1, 2, 6], rtol=1e-4)


def test_an_optimizer_gets_the_schedule_and_its_state_is_saved(train, model, tmp_path):
    def momentum(learning_rate, extra):
        return optax.sgd(learning_rate, momentum=extra["momentum"])

    changes = {"extra.momentum": 0.5, "optimizer.max_grad_norm": 0.01}
    train("pieces", changes | {"steps": 1}, optimizer=momentum)
    moved = jax.tree.map(np.subtract, tiny.saved_params(tmp_path / "pieces"), tiny.load(model)[1])
    assert optax.tree.norm(moved) == pytest.approx(0.01 * 1e-2 / 2, rel=1e-2)
    for name in ("pieces", "whole"):
        train(name, changes | {"steps": 3}, optimizer=momentum)
    tiny.assert_same_run(tmp_path / "whole", tmp_path / "pieces")


def test_a_ready_made_optimizer_may_have_no_state(train, capsys):
    train("run", {"steps": 1}, optimizer=optax.sgd(0.1))
    assert train("run", optimizer=optax.sgd(0.1))[-1]["learning_rate"] is None
    assert "a rate of its own, in place of optimizer.learning_rate" in capsys.readouterr().out


def test_the_config_names_plug_ins_and_a_resume_needs_the_same(train, tmp_path):
    train("run", {"extra.tau": 1}, advantage=centred)
    saved = json.loads((tmp_path / "run/config.json").read_text())
    assert (saved["advantage"]["estimator"], saved["extra"]) == (
        "<centred from Python>",
        {"tau": 1},
    )
    for changes, options, message in (
        ({"extra.tau": 1}, {}, "centred from Python>' → 'lite_ppo'"),
        ({"extra.tau": 2}, {"advantage": centred}, "extra.tau: 1 → 2"),
        ({"extra.tau": 1, "extra.new": 0}, {"advantage": centred}, "extra.new: None → 0"),
    ):
        with pytest.raises(rljax.RljaxError, match=message):
            train("run", changes, **options)
    assert rljax.evaluate(tmp_path / "run", data=tiny.ROWS, rewards=tiny.low_ids)["eval_k"] == 1


def test_an_advantage_gets_what_it_names_and_logs(train, tmp_path):
    def advantage(rewards, reward_vectors, lengths, truncated, step, groups):
        assert reward_vectors.shape == (2, 4, 1) and truncated.dtype == bool
        assert lengths.tolist() == [list(map(len, group.responses)) for group in groups]
        return np.full(rewards.shape, step), {"missing_here": np.isnan(rewards).sum()}

    some = in_process(lambda prompts: [None, 0, 1, 2])
    assert [line["missing_here"] for line in train("run", advantage=advantage, rewards=some)] == [
        2,
        2,
    ]
    samples = tiny.read_lines(tmp_path / "run/samples/step_000002.jsonl")
    assert [sample["advantage"] for sample in samples] == [0, 2, 2, 2] * 2


def test_a_curriculum_picks_among_the_rows_that_fit_and_sees_them_scored(train, tmp_path):
    seen = []

    class Last:
        def __init__(self, rows):
            self.rows, self.state = rows, {}

        def pick(self):
            return len(self.rows) - 1

        def observe(self, index, group, rewards):
            assert self.rows[index] is group.row
            seen.append((group.row["prompt"], rewards.shape))

    rows = [{"prompt": "b" * 40}, {"prompt": "a"}, {"prompt": "c"}, {"prompt": "d" * 40}]
    train("run", {"data.max_prompt_tokens": 30}, data=rows, curriculum=Last)
    assert seen == [("c", (4,))] * 4
    with pytest.raises(rljax.RljaxError, match="Give its class"):
        train("other", {"data.max_prompt_tokens": 30}, data=rows, curriculum=Last(rows))


ACROSS = "statistic across responses.*last axis.*advantage function"


def no_value(x):
    return x - jax.lax.stop_gradient(x)


def noise(seed, like):
    return jax.random.uniform(jax.random.key(seed), like.shape)


def test_a_loss_may_draw_random_numbers_for_each_response(model, tmp_path):
    def dropping(logprobs, token_ids):
        return logprobs * jax.vmap(lambda ids: noise(ids.sum(), ids))(token_ids)

    assert rljax.Policy(tiny.config(model, tmp_path), loss=dropping).step == 0


def printing_batch_mean(logprobs):
    jax.debug.callback(lambda _: pytest.fail("It was called on made-up values."), logprobs)
    return logprobs - logprobs.mean()


class NoPick:
    pass


class PicksTooFar:
    def pick(self):
        return 6


class Unsaveable:
    def init(self):
        return {"random": np.random.default_rng()}

    def update(self, rewards, state):
        return rewards, state


class Forgetful(Unsaveable):
    def update(self, rewards, state):
        return rewards


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (
            {"loss": lambda logprob: logprob},
            r"loss '<lambda>'.*Did you mean 'logprobs'.*ref_logprobs",
        ),
        (
            {"loss": lambda logprobs: logprobs.sum(-1)},
            r"shape \[B, T\]. For \[3, 24\] it returned shape \[3\]",
        ),
        ({"loss": lambda logprobs: None}, "returned a NoneType"),
        (
            {"loss": lambda logprobs: (logprobs, {"x": logprobs.mean()})},
            r"metric 'x', of shape \[B, T\]",
        ),
        ({"loss": lambda logprobs: (logprobs, {"reward": logprobs})}, "a metric of rljax's"),
        (
            {"loss": lambda logprobs, extra: logprobs * extra["tau"]},
            r"line \d+.*config.extra.tau isn't set",
        ),
        ({"loss": lambda logprobs, clip_low: logprobs}, "Set loss.clip_low"),
        ({"loss": lambda advantages: advantages}, "can't train"),
        ({"loss": lambda logprobs, advantages: advantages.std() * logprobs}, ACROSS),
        ({"loss": lambda logprobs, mask: logprobs / mask.sum(-1).max()}, ACROSS),
        ({"loss": lambda logprobs, versions: logprobs * (versions == versions.max())}, ACROSS),
        ({"loss": lambda logprobs, entropy: logprobs * (entropy > jnp.median(entropy))}, ACROSS),
        ({"loss": lambda logprobs, step: logprobs - (step > 50) * logprobs.mean()}, ACROSS),
        ({"loss": lambda logprobs: (logprobs, {"x": logprobs - logprobs.min()})}, "metric 'x', t"),
        ({"loss": printing_batch_mean}, ACROSS),
        ({"loss": lambda logprobs, entropy: logprobs * (entropy.mean() < 0.2)}, ACROSS),
        ({"loss": lambda logprobs, entropy: no_value(logprobs) * entropy.mean()}, ACROSS),
        ({"loss": lambda logprobs: logprobs * noise(0, logprobs)}, "random numbers by place"),
        ({"loss": "nowhere.py:mine"}, "no Python file"),
        ({"loss": "gsp"}, "Did you mean 'gspo'"),
        ({"advantage": lambda reward: reward}, "Did you mean 'rewards'"),
        (
            {"advantage": lambda rewards: np.ravel(rewards)},
            r"\[P, G\]. For \[2, 4\] it returned shape \[8\]",
        ),
        ({"advantage": lambda rewards: rewards / 0}, "NaN or infinity"),
        ({"advantage": Unsaveable}, "'Unsaveable' has a Generator in its state"),
        ({"advantage": Forgetful()}, r"must return \(advantages, state\)"),
        ({"advantage": 3}, "must be a function"),
        ({"optimizer": lambda lr: optax.sgd(lr)}, "Unknown argument 'lr'.*learning_rate"),
        ({"optimizer": lambda: 0.1}, "must return an optax transformation"),
        ({"optimizer": optax.lbfgs()}, "can't take a step from gradients"),
        ({"curriculum": NoPick}, "needs a method `pick`"),
        ({"curriculum": PicksTooFar()}, "from 0 to 5, not 6"),
    ],
)
def test_a_bad_plug_in_stops_the_run_before_the_weights_load(tmp_path, options, message):
    model = tiny.write_model(tmp_path / "model")
    (model / "model.safetensors").unlink()
    with pytest.raises(rljax.RljaxError, match=message):
        rljax.Trainer(tiny.config(model, tmp_path / "run"), data=tiny.ROWS, **options)


def test_no_setting_is_ignored_in_silence(model, tmp_path, capsys):
    (tmp_path / "mine.py").write_text(
        "def loss(logprobs, advantages, extra):\n"
        "    return -advantages * logprobs * extra.get('tau', 1)\n"
    )
    changes = {"loss.surrogate": f"{tmp_path}/mine.py:loss", "loss.clip_high": 0.3, "extra.tua": 2}
    assert cli.main(["train", *tiny.flags(model, tmp_path / "run", changes | {"steps": 1})]) == 0
    printed = capsys.readouterr().out
    assert "loss.clip_high has no effect" in printed and "has read config.extra.tua" in printed


def test_a_resume_notices_a_plug_in_that_has_changed(train, capsys):
    train("run", {"steps": 1}, optimizer=optax.sgd(0.1))
    train("run", {"steps": 2}, optimizer=optax.sgd(0.1))
    assert "changed" not in capsys.readouterr().out
    train("run", {"steps": 3}, optimizer=optax.sgd(0.2))
    assert "arguments of the optimizer changed" in capsys.readouterr().out
    with pytest.raises(rljax.RljaxError, match="another optimizer's state"):
        train("run", {"steps": 4}, optimizer=optax.lion(0.2))


@pytest.mark.parametrize("name", ["update", "observed"])
def test_a_curriculums_misnamed_method_is_refused(model, tmp_path, capsys, name):
    misnamed = type("Misnamed", (), {"pick": lambda self: 0, name: lambda self: None})
    with pytest.raises(rljax.RljaxError, match=f"`{name}`, which is never called"):
        rljax.Trainer(tiny.config(model, tmp_path), data=tiny.ROWS, curriculum=misnamed)
    # Whoever holds the object may call the method.
    rljax.Trainer(tiny.config(model, tmp_path), data=tiny.ROWS, curriculum=misnamed())
    assert f"`{name}`, which is never called" in " ".join(capsys.readouterr().out.split())


def test_a_curriculum_may_have_another_name_for_its_state(train, tmp_path, capsys):
    class Counting:
        def __init__(self, rows):
            self.counts, self.calls = np.zeros(len(rows)), 0
            self.state = {"counts": self.counts}

        def pick(self, numbr=None):
            self.calls += 1
            self.counts[index := self.counts.argmin()] += 1
            return index

    for name, steps in (("whole", 2), ("pieces", 1), ("pieces", 2)):
        train(name, {"steps": steps}, curriculum=Counting)
    tiny.assert_same_run(tmp_path / "whole", tmp_path / "pieces")
    assert "Did you mean 'number'" in capsys.readouterr().out


def test_attributes_outside_the_state_resume_and_never_see_made_up_rewards(train, tmp_path):
    first_baselines = []

    class Turns:
        def __init__(self):
            self.picks, self.solved = 0, []

        def pick(self):
            self.picks += 1
            return (self.picks + len(self.solved)) % 6

        def observe(self, index):
            self.solved.append(index)

    class Running:
        def __init__(self):
            self.baseline = None

        def __call__(self, rewards, step):
            if step == 1:
                first_baselines.append(self.baseline)
            advantages = rewards - (0 if self.baseline is None else self.baseline)
            self.baseline = rewards.mean()
            return advantages

    for name, steps in (("whole", 2), ("pieces", 1), ("pieces", 2)):
        train(name, {"steps": steps}, curriculum=Turns, advantage=Running())
    tiny.assert_same_run(tmp_path / "whole", tmp_path / "pieces")
    assert first_baselines == [None] * 5


def test_our_pure_functions_are_plug_ins(train):
    loss = functools.partial(rljax.losses.ppo_clip, clip_high=0.05)
    found = train("own", TWO_UPDATES, loss=loss, advantage="rljax.advantages:lite_ppo")
    expected = train("ours", TWO_UPDATES | {"loss.clip_high": 0.05})
    assert_allclose(*([line["loss"] for line in run] for run in (found, expected)), rtol=1e-4)


class Moments(NamedTuple):
    mean: object
    count: object


def test_a_state_comes_back_from_json_as_it_was():
    first = {"moments": Moments(0, 0), "counts": collections.defaultdict(int)}
    state = {
        "moments": Moments(jnp.float32(1 / 3), np.int64(2**40)),
        "counts": collections.defaultdict(int, {3: 1, ("a", 1): 2}),
        "others": [collections.Counter("aab"), collections.deque([1], 3), {4}, jax.random.key(1)],
        "more": [
            np.arange(6.0).reshape(2, 3) / 7,
            (None, "text", float("inf")),
            jnp.ones(2, "bfloat16"),
        ],
    }
    back = plugin_state.decode(
        json.loads(json.dumps(plugin_state.encode(state, first, "It"))), first
    )
    assert repr(back) == repr(state) and back["more"][0].tobytes() == state["more"][0].tobytes()
