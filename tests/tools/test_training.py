"""Episodes on the real engine and learner. `parser` reads most random turns as calls."""

import itertools
import json
import os
import signal
import threading

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import safetensors.numpy
from numpy.testing import assert_allclose

import rljax
from rljax import RljaxError, cli
from rljax.rollout.device_state import PrefillQueue
from tests import tiny
from tests.plain import PlainModel
from tests.tools.scripted import PATIENCE, echo
from tests.worker_rewards import turns

TEMPLATE = "{% if tools %}{{ tools | length }} tools. {% endif %}" + tiny.TEMPLATE
SIZES = {"rollout.max_new_tokens": 96, "learner.micro_batch_tokens": 256}
HERE = __file__


def parser(text):
    """Reads three quarters of all texts as a call of `echo`, the same way every time."""
    if sum(text.encode()) % 4:
        return {"name": "echo", "arguments": {"text": "<i>" + "z" * (len(text) % 7)}}


def new_chatty_class():
    """Returns a new environment class, whose `made` lists the objects that were reset."""

    class Chatty:
        made = []  # noqa: RUF012

        def reset(self, prompt, **row):
            self.heard = 0
            self.closed = 0
            self.made.append(self)
            return "!" * (len(self.made) % 3)

        def respond(self, text):
            self.heard += 1
            return "More." if self.heard < 3 else None

        def get_reward(self):
            return self.heard / 3

        def close(self):
            self.closed += 1

    return Chatty


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tiny.write_model(tmp_path_factory.mktemp("model"))
    tiny.write_tokenizer(folder, template=TEMPLATE)
    return folder


@pytest.fixture
def config(model, tmp_path):
    def make(changes=None, recipe="lite_ppo", name="run"):
        return tiny.config(model, tmp_path / name, recipe, SIZES | (changes or {}))

    return make


def responses_of(groups):
    """Returns each response of these groups, in a pair with its prompt's ids."""
    return [(group.prompt.token_ids, response) for group in groups for response in group.responses]


def check_logprobs(model, groups):
    """Checks the sampler's log-probs of the model's own tokens against a plain forward pass."""
    plain = PlainModel(model)
    for prompt, response in responses_of(groups):
        expected = plain.logprobs([*prompt, *response.token_ids])[len(prompt) - 1 :]
        assert_allclose(response.logprobs[response.written], expected[response.written], atol=1e-4)


def test_logprobs_and_the_gradient_equal_a_plain_masked_implementations(model, config, tmp_path):
    options = {"tools": [echo], "parser": parser, "environment_factory": new_chatty_class()}
    policy = rljax.Policy(config(), optimizer=optax.sgd(1.0), **options)
    groups = policy.sample(tiny.ROWS[:2])
    plain = PlainModel(model)
    pairs = responses_of(groups)
    responses = [response for _, response in pairs]
    assert max(response.episode.turns for response in responses) >= 3
    assert not all(response.written[0] for response in responses)  # The openings differ.
    check_logprobs(model, groups)
    learner_logprobs = itertools.chain.from_iterable(policy.logprobs(groups))
    for response, logprobs in zip(responses, learner_logprobs, strict=True):
        assert_allclose(logprobs[response.written], response.logprobs[response.written], atol=1e-4)

    advantages = np.random.default_rng(0).normal(size=8) / 10

    def loss(tensors, ids, weights):
        logprobs = jax.nn.log_softmax(plain.logits(tensors, ids)[:, : tiny.KNOWN_TOKENS])
        return -(jnp.take_along_axis(logprobs[:-1], ids[1:, None], 1)[:, 0] * weights).sum()

    written_tokens = sum(response.written.sum() for response in responses)
    # The expected weights are after one step of SGD at a rate of 1.
    gradient_of = jax.jit(jax.grad(loss))
    expected = jax.tree.map(np.float64, plain.tensors)
    for (prompt, response), advantage in zip(pairs, advantages, strict=True):
        ids = np.zeros(256, int)
        weights = np.zeros(255)
        ids[: len(prompt) + len(response)] = [*prompt, *response.token_ids]
        weights[len(prompt) - 1 :][: len(response)] = response.written * advantage
        weights /= written_tokens
        expected = jax.tree.map(np.subtract, expected, gradient_of(plain.tensors, ids, weights))
    metrics = policy.update(groups, advantages)
    assert 0 < metrics["grad_norm"] < 1 and metrics["logprob_gap"] < 1e-4
    policy.export(tmp_path / "after")
    for name, value in safetensors.numpy.load_file(tmp_path / "after/model.safetensors").items():
        assert np.abs(value - plain.tensors[name]).max() > 1e-5
        assert_allclose(value, expected[name], atol=5e-7, rtol=0)


@pytest.mark.heavy
def test_a_result_is_prefilled_onto_the_cache_that_the_episode_has(model, config, monkeypatch):
    prefilled = []
    add = PrefillQueue.add

    def recording(queue, allocation, tokens, experts, cached=None):
        prefilled.append(len(tokens) - (cached or 0))
        add(queue, allocation, tokens, experts, cached=cached)

    monkeypatch.setattr(PrefillQueue, "add", recording)
    policy = rljax.Policy(config({"rollout.slots": 2}), tools=[echo], parser=parser)
    groups = policy.take([{"prompt": "x" * 150}, {"prompt": "y" * 150}])
    check_logprobs(model, groups)
    results = sum(response.episode.turns - 1 for _, response in responses_of(groups))
    short = [tokens for tokens in prefilled if tokens < 32]
    assert len(short) == results > 4
    assert len(prefilled) == results + 2  # Only the two prompts are long prefills.
    assert policy.update(groups, np.zeros(8))["reprefilled_tokens"] == 0


def first_four_groups(config):
    """Samples and updates, with advantages of zero, until groups 0 to 3 have been returned."""
    policy = rljax.Policy(config, tools=[echo], parser=parser)
    groups_by_number = {}
    while not {0, 1, 2, 3} <= groups_by_number.keys():
        groups = policy.take(tiny.ROWS)
        groups_by_number |= {group.number: group for group in groups}
        policy.update(groups, np.zeros(8))
    return [groups_by_number[number] for number in range(4)]


@pytest.fixture(scope="module")
def usual_groups(model, tmp_path_factory):
    return first_four_groups(tiny.config(model, tmp_path_factory.mktemp("run"), changes=SIZES))


@pytest.mark.heavy
@pytest.mark.parametrize(
    "changes",
    [
        {"rollout.cache_tokens": 192},
        {"rollout.schedule": "sorted", "rollout.keep_cache": True},
        pytest.param({"mesh.data": 2, "mesh.tensor": 2}, marks=pytest.mark.slow),
    ],
)
def test_the_episodes_are_the_same_with_a_full_cache_a_kept_one_or_a_mesh(
    model, config, usual_groups, changes
):
    other = first_four_groups(config(changes))
    check_logprobs(model, other)
    for (_, one), (_, two) in zip(responses_of(usual_groups), responses_of(other), strict=True):
        assert one.token_ids.tolist() == two.token_ids.tolist() and one.messages == two.messages


@pytest.mark.slow
@pytest.mark.parametrize(
    "recipe",
    ["sorted_rl_on_policy", "ulorl", "gfpo", "rdpo", "ppo"],
)
def test_methods_train_resume_and_close_every_environment(config, recipe):
    chatty_class = new_chatty_class()

    def is_open(environments):
        return [float(not environment.closed) for environment in environments]

    options = {"data": tiny.ROWS, "rewards": [turns, tiny.low_ids, is_open]}
    options |= {"tools": [echo], "parser": parser, "environment_factory": chatty_class}
    rljax.train(config({"steps": 2}, recipe), **options)
    lines = rljax.train(config({"steps": 4}, recipe), **options)
    assert all(line["turns"] > 1 and line["rewards/is_open"] == 1 for line in lines)
    assert any(line["updates"] for line in lines)
    gaps = [line["logprob_gap"] for line in lines if line["logprob_gap"] is not None]
    assert gaps and max(gaps) < 1e-4
    on_policy_updates = [line for line in lines if line["updates"] and not line["max_staleness"]]
    assert all(line["logprob_gap"] is not None for line in on_policy_updates)
    assert {environment.closed for environment in chatty_class.made} == {1}
    # Only the first step after the resume may have started episodes over.
    assert not any(line["restarted_episodes"] for line in (*lines[:2], lines[3]))


@pytest.mark.slow
def test_a_run_from_flags_is_evaluated_reported_and_chatted_with(model, tmp_path, capsys):
    run = tmp_path / "run"
    rows = tiny.write_rows(tmp_path / "rows.jsonl")
    changes = {"tools": f"{HERE}:echo", "episodes.parser": f"{HERE}:parser"}
    changes |= {"rewards": "tests.worker_rewards:turns", "data.train": rows, "data.eval": rows}
    assert cli.main(["train", "--config=lite_ppo", *tiny.flags(model, run, SIZES | changes)]) == 0
    line = tiny.read_lines(run / "metrics.jsonl")[-1]
    samples = tiny.read_lines(run / "samples/step_000002.jsonl")
    messages = [message for sample in samples for message in sample["messages"]]
    assert line["turns"] == sum(message["role"] == "assistant" for message in messages) / 8 > 1
    assert line["calls"] == sum("tool_calls" in message for message in messages) / 8
    assert line["response_length"] == line["useful_tokens"] / 8 and not line["failed_calls"]
    assert line["response_length"] == np.mean([sample["tokens"] for sample in samples])
    added = [span["text"] for sample in samples for span in sample["spans"] if not span["trained"]]
    # Each character is one token, and so is the end token.
    assert line["tool_tokens"] == sum(len(text.replace("</s>", "$")) for text in added) / 8
    assert line["tool_seconds"] > 0 and line["waiting_seconds"] >= 0

    capsys.readouterr()
    assert cli.main(["eval", str(run)]) == 0
    assert json.loads(capsys.readouterr().out)["eval_turns"] == line["eval_turns"] > 1
    assert cli.main(["report", str(run)]) == 0
    page = (run / "report.html").read_text()
    assert '<span class="untrained">tool: &lt;i&gt;' in page and "<i>" not in page
    assert "Turns and calls" in page
    texts = rljax.load_model(run).generate(["Hi"] * 4, 96)
    assert "tool: <i>" in "".join(texts)
    for seed in range(3):
        assert cli.main(["generate", str(run), "Hi", f"--config.seed={seed}"]) == 0
    assert "tool: <i>" in capsys.readouterr().out


@pytest.mark.heavy
def test_tasks_and_rows_choose_their_environment(config):
    environments = {"a": new_chatty_class(), "b": new_chatty_class()}
    mixed = [row | {"environment": name} for row, name in zip(tiny.ROWS, "ab" * 3, strict=True)]
    values = config({"steps": 3, "keep_all_samples": True, "data.shuffle": False})
    values.tasks = [
        {"name": "plain", "train": tiny.ROWS, "rewards": tiny.low_ids},
        {"name": "games", "train": mixed, "environment": environments, "rewards": turns},
    ]
    trainer = rljax.Trainer(values)
    for _ in trainer:
        plain, game = trainer.groups
        assert not any(response.episode for response in plain.responses)
        chatty_class = environments[game.row["environment"]]
        assert all(type(response.environment) is chatty_class for response in game.responses)
        assert list(game.rewards) == ["turns", "environment"]
    mixed[2]["environment"] = "c"
    with pytest.raises(RljaxError, match="must be one of a, b, but isn't in row 3"):
        rljax.Trainer(values)


@pytest.mark.slow
def test_the_built_in_game_needs_no_data_or_reward_and_survives_a_resume(config):
    changes = {"environment": "GuessTheNumber", "data.train": "environment", "eval.prompts": 2}
    rljax.train(config(changes, "sorted_rl"))
    lines = rljax.train(config(changes | {"steps": 3}, "sorted_rl"))
    assert lines[-1]["eval_turns"] > 1 and "rewards/math" not in lines[-1]
    assert lines[-1]["restarted_episodes"] == 0 and lines[-1]["rewards/environment"] >= 0


@pytest.mark.parametrize("cause", ["interrupt", "reset"])
def test_environments_are_closed_when_the_run_stops(config, cause):
    released = threading.Event()

    class Stopping(new_chatty_class()):
        def reset(self, **row):
            super().reset(**row)
            assert cause != "reset" or len(self.made) < 4

        def respond(self, text):
            if self is self.made[1] and cause == "interrupt":
                os.kill(os.getpid(), signal.SIGINT)
            released.wait(PATIENCE)

    with pytest.raises(KeyboardInterrupt if cause == "interrupt" else RljaxError):
        rljax.train(config(), data=tiny.ROWS, rewards=turns, environment_factory=Stopping)
    assert len(Stopping.made) > 3
    assert {environment.closed for environment in Stopping.made} == {1}
    released.set()


@pytest.mark.slow
def test_a_given_template_stays_with_the_run_and_its_export(config, tmp_path):
    file = tmp_path / "own.jinja"
    file.write_text("Own. " + TEMPLATE + "\n")
    values = config({"model.template_file": str(file), "steps": 1})
    rljax.train(values, data=tiny.ROWS, rewards=tiny.low_ids)
    file.unlink()
    values.steps = 2
    rljax.train(values, data=tiny.ROWS, rewards=tiny.low_ids)
    sample = tiny.read_lines(tmp_path / "run/samples/step_000002.jsonl")[0]
    assert sample["prompt_text"].endswith("</s>assistant:") and "Own. " in sample["prompt_text"]
    rljax.export(tmp_path / "run", tmp_path / "export")
    assert (tmp_path / "export/chat_template.jinja").read_text().startswith("Own. ")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model.chat_template": False}, "need a chat template"),
        ({"model.template_file": "missing.jinja"}, "Can't read model.template_file"),
        ({"data.train": "environment"}, "there is no environment"),
    ],
)
def test_bad_settings_are_refused_at_start_up(config, changes, message):
    with pytest.raises(RljaxError, match=message):
        rljax.Trainer(config(changes), tools=[echo], parser=parser)
