"""Runs that mix several tasks, rewards or methods."""

import json
from pathlib import Path

import numpy as np
import pytest
from ml_collections import ConfigDict

import rljax
from rljax import cli, plugin_state
from rljax.checkpoints.saved_config import load_config
from rljax.checkpoints.store import Checkpoints
from rljax.cli import flags
from rljax.config.validation import validate
from rljax.rewards import in_process
from rljax.rewards.response_text import after_thinking
from rljax.tasks.loading import load_tasks
from tests import tiny

DIAGNOSTICS = ("eta_proj", "eta_corr", "eta_eff", "domination", "participation")


@in_process
def even_start(completion_ids):
    return [ids[0] % 2 == 0 for ids in completion_ids]


TASKS = [
    {
        "name": "low",
        "train": [row | {"reference_length": 8} for row in tiny.ROWS],
        "eval": tiny.ROWS,
        "weight": 3,
        "rewards": [tiny.low_ids, "length*0.5"],
    },
    {
        "name": "even",
        "train": [{"prompt": "b"}],
        "rewards": {
            "even_start": even_start,
            "low_ids": {"function": tiny.low_ids, "gate": "even_start"},
        },
    },
]


def mixture(model, workdir, recipe="rdpo", changes=None):
    config = tiny.config(model, workdir, recipe, changes)
    config.tasks = TASKS
    return config


def all_samples(workdir):
    return [sample for file in workdir.glob("samples/*") for sample in tiny.read_lines(file)]


def test_tasks_are_drawn_by_weight_and_reported_apart(model, tmp_path):
    evaluation, *steps = rljax.train(mixture(model, tmp_path, changes={"steps": 4}))
    samples = all_samples(tmp_path)
    assert sorted(sample["task"] for sample in samples) == ["even"] * 8 + ["low"] * 24
    reward_names = {tuple(sample["rewards"]) for sample in samples}
    assert reward_names == {("low_ids", "length"), ("even_start", "low_ids")}

    line = next(line for line in steps if "even/reward" in line)
    assert {"low/rewards/length", "even/rewards/low_ids", "low/accuracy"} <= set(line)
    assert all(0 < line[f"low/{name}"] <= 1 for name in DIAGNOSTICS)
    assert "low/eval_accuracy" in evaluation
    assert "even/eval_accuracy" not in evaluation
    saved_task = json.loads((tmp_path / "config.json").read_text())["tasks"][0]
    assert saved_task["train"] == saved_task["eval"] == "<rows from Python>"


def training_metrics(workdir):
    """Leaves out the evaluations, since a run has one more wherever it was stopped."""
    return [
        {name: value for name, value in line.items() if "eval_" not in name}
        for line in tiny.untimed_metrics(workdir)[1:]
    ]


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("recipe", ["rdpo", "gfpo_adaptive"])
def test_a_methods_state_resumes_exactly(model, tmp_path, recipe):
    whole = tmp_path / "whole"
    resumed = tmp_path / "resumed"
    changes = {"steps": 8, "selection.keep": 4}
    history = rljax.train(mixture(model, whole, recipe, changes))
    for steps in (3, 6, 8):
        rljax.train(mixture(model, resumed, recipe, changes | {"steps": steps}))
    assert training_metrics(whole) == training_metrics(resumed)
    np.testing.assert_equal(tiny.saved_params(whole), tiny.saved_params(resumed))

    # The state did matter: each method's warm-up ends within the run.
    _, state = Checkpoints(resumed / "checkpoints").load(8, {"params": None})
    if recipe == "rdpo":
        saved = state["run"]["loop"]["advantage"]["estimator"]
        assert plugin_state.decode(saved, rljax.advantages.init_whitening(1)).calls == 8
    else:
        selected = [line["selected_fraction"] for line in history[1:]]
        assert selected[:5] == [1] * 5
        assert min(selected[5:]) < 1


@pytest.mark.heavy
def test_four_methods_compose_from_flags(model, tmp_path):
    """GFPO's selection, RDPO's advantages, the sorted schedule and UloRL's mastered tokens."""
    (tmp_path / "mine.py").write_text(
        "def odd(completion_ids):\n    return [ids[0] % 2 for ids in completion_ids]\n"
        "def longest(completion_ids):\n    return [len(ids) for ids in completion_ids]\n"
    )
    changes = {
        "steps": 7,
        "data.train": tiny.write_rows(tmp_path / "rows.jsonl"),
        "rewards": f"{tmp_path}/mine.py:odd,cosine_length*0.5",
        "selection.metric": f"{tmp_path}/mine.py:longest",
        "selection.keep": 2,
        "advantage.estimator": "rdpo",
        "rollout.schedule": "sorted",
        "loss.mask_mastered": True,
        "loss.mastered_threshold": 0.01,
        "loss.target_entropy": 9,
    }
    assert cli.main(["train", "--config=gfpo", *tiny.flags(model, tmp_path / "run", changes)]) == 0
    history = tiny.read_lines(tmp_path / "run/metrics.jsonl")
    assert all(line["selected_fraction"] == 0.5 for line in history)
    assert all(line["trained_tokens"] < line["useful_tokens"] for line in history)
    assert any(line["mastered_fraction"] > 0 and line["max_staleness"] > 0 for line in history)
    group = tiny.read_lines(tmp_path / "run/samples/step_000007.jsonl")[:4]
    longest_first = sorted(group, key=lambda sample: -sample["tokens"])
    assert [sample["advantage"] != 0 for sample in longest_first] == [True, True, False, False]


@pytest.mark.heavy
def test_the_rdpo_papers_mixture_trains(model, tmp_path, monkeypatch):
    rubric = {"rubrics": ["Is polite."]}
    length = {"reference_length": 9}
    rows = {
        "math": {"answer": "3"} | length,
        "code": {"test_list": ["assert f() == 1"]} | length,
        "ifeval": {"instruction_id_list": ["punctuation:no_comma"], "kwargs": [{}]} | rubric,
        "chat": rubric | length,
    }
    for name, row in rows.items():
        tiny.write_rows(tmp_path / f"{name}.jsonl", [{"prompt": name, **row}])
    file = Path(__file__).parents[2] / "configs/rdpo_mixture.py"
    config = flags.parse(
        [f"--config={file}:small,{tmp_path}", *tiny.flags(model, tmp_path / "run")]
    )
    config.keep_all_samples = True
    config.judge.model = str(model)
    config.judge.max_tokens = 2
    config.reward_model.name = str(tiny.write_reward_model(tmp_path / "rm"))
    config.tasks[1]["rewards"] = {
        "code": {"settings": {"unsafe_no_sandbox": True}},
        "length": "length",
    }
    chat_task = load_tasks(validate(config))[3]
    assert [(reward.name, reward.gate) for reward in chat_task.rewards] == [
        ("rubrics", None),
        ("rm", "rubrics"),
        ("length", "the main reward"),
    ]

    # A random judge gives no readable verdict, which would stop the run.
    ask = rljax.LocalJudge.__call__
    monkeypatch.setattr(
        rljax.LocalJudge, "__call__", lambda judge, chats: ["Yes" for _ in ask(judge, chats)]
    )
    logged = {name: value for line in rljax.train(config) for name, value in line.items()}
    assert logged["math/rewards/math"] is not None
    assert logged["code/rewards/code"] == 0
    assert 0 < logged["chat/rewards/rm"] < 1

    # The judge isn't asked about a response with no answer.
    outcomes = set()
    for sample in all_samples(tmp_path / "run"):
        if sample["task"] == "chat":
            has_answer = bool(after_thinking(sample["response"]).strip())
            outcomes.add((has_answer, sample["rewards"]["rubrics"]))
    assert outcomes - {(False, 0)} == {(True, 1)}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"rewards": "math,math"}, "its own name"),
        ({"rewards": "math*0"}, "weight 0"),
        ({"rewards": "builtins:max"}, "no signature"),
        ({"rewards": "rubrics"}, "judge.model"),
        ({"rewards": "math,rm"}, "reward_model.name"),
        ({"rewards": "math,length"}, "reference_length"),
        ({"rewards": "knights"}, "rows 1, 2"),
        ({"selection.metric": "short"}, "shortest"),
        ({"selection.metric": "shortest", "selection.keep": 9}, "rollout.group_size"),
        ({"tasks": [{"train": "arithmetic"}], "data.train": "knights"}, "would be ignored"),
        (
            {"tasks": [ConfigDict({"train": "arithmetic", "rewards": {"math": {}, "length": {}}})]},
            "sorts its keys",
        ),
        ({"tasks": [{"train": [{"prompt": "a", "answer": "and so on " * 9}]}]}, "prose"),
        ({"tasks": [{"train": "arithmetic"}] * 2}, "same name"),
        ({"tasks": [{"train": "arithmetic", "rewards": {"math": {"gate": "x"}}}]}, "Unknown gate"),
        (
            {"tasks": [{"train": "arithmetic", "rewards": {"math": {"settings": {"x": 1}}}}]},
            "settings",
        ),
        ({"judge.api_key_env": "sk-secret"}, "must not be in the config"),
    ],
)
def test_mistakes_are_explained(changes, message):
    config = rljax.recipe("lite_ppo")
    config.update_from_flattened_dict(changes)
    with pytest.raises(rljax.RljaxError, match=message) as error:
        load_tasks(validate(config))
    assert "secret" not in str(error.value)


def test_an_api_key_reaches_no_file(model, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-secret")
    with tiny.judge_server(lambda request: "Yes") as (url, headers):
        changes = {
            "rewards": "generative_verifier",
            "judge.url": url,
            "judge.model": "any",
            "judge.api_key_env": "OPENAI_API_KEY",
        }
        history = rljax.train(tiny.config(model, tmp_path, changes=changes), data=tiny.ROWS)
    assert history[0]["reward"] > 0.5
    assert headers[0]["Authorization"] == "Bearer sk-secret"
    # The variable's name isn't read back either, so an evaluation doesn't send the key unasked.
    assert load_config(tmp_path).judge.api_key_env == ""
    for file in tmp_path.rglob("*"):
        if file.is_file():
            assert b"sk-secret" not in file.read_bytes(), file
    printed = capsys.readouterr()
    assert "sk-secret" not in printed.out + printed.err
