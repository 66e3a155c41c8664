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
from rljax.rewards.contract import after_thinking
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


def test_tasks_are_drawn_by_weight_and_reported_apart(model, tmp_path):
    start, *steps = rljax.train(mixture(model, tmp_path, changes={"steps": 4}))
    samples = [s for file in (tmp_path / "samples").iterdir() for s in tiny.read_lines(file)]
    assert sorted(s["task"] for s in samples) == ["even"] * 8 + ["low"] * 24
    assert {tuple(s["rewards"]) for s in samples} == {
        ("low_ids", "length"),
        ("even_start", "low_ids"),
    }
    line = next(line for line in steps if "even/reward" in line)
    assert {"low/rewards/length", "even/rewards/low_ids", "low/accuracy"} <= set(line)
    assert all(0 < line[f"low/{name}"] <= 1 for name in DIAGNOSTICS)
    assert "low/eval_accuracy" in start and "even/eval_accuracy" not in start
    saved = json.loads((tmp_path / "config.json").read_text())["tasks"][0]
    assert saved["train"] == saved["eval"] == "<rows from Python>"


@pytest.mark.parametrize("recipe", ["rdpo", "gfpo_adaptive"])
def test_a_methods_state_resumes_exactly(model, tmp_path, recipe):
    changes = {"steps": 8, "selection.keep": 4}
    history = rljax.train(mixture(model, tmp_path / "whole", recipe, changes))
    for steps in (3, 6, 8):
        rljax.train(mixture(model, tmp_path / "pieces", recipe, changes | {"steps": steps}))

    def trained(name):
        lines = tiny.untimed_metrics(tmp_path / name)[1:]
        return [{k: v for k, v in line.items() if "eval_" not in k} for line in lines]

    assert trained("whole") == trained("pieces")
    np.testing.assert_equal(*(tiny.saved_params(tmp_path / name) for name in ("whole", "pieces")))
    state = Checkpoints(tmp_path / "pieces/checkpoints").load(8, {"params": None})[1]["run"]
    if recipe == "rdpo":
        saved = state["loop"]["advantage"]["estimator"]
        assert plugin_state.decode(saved, rljax.advantages.init_whitening(1)).calls == 8
    else:
        selected = [line["selected_fraction"] for line in history[1:]]
        assert selected[:5] == [1] * 5 and min(selected[5:]) < 1


def test_four_methods_compose_from_flags(model, tmp_path):
    (tmp_path / "mine.py").write_text(
        "def odd(completion_ids):\n    return [i[0] % 2 for i in completion_ids]\n"
        "def longest(completion_ids):\n    return [len(i) for i in completion_ids]\n"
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
    assert max(line["mastered_fraction"] * line["max_staleness"] for line in history) > 0
    group = tiny.read_lines(tmp_path / "run/samples/step_000007.jsonl")[:4]
    by_length = sorted(group, key=lambda sample: -sample["tokens"])
    assert [sample["advantage"] != 0 for sample in by_length] == [True, True, False, False]


def test_the_papers_mixture_trains(model, tmp_path, monkeypatch):
    rubric, length = {"rubrics": ["Is polite."]}, {"reference_length": 9}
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
    config.judge.model, config.judge.max_tokens = str(model), 2
    config.reward_model.name = str(tiny.write_reward_model(tmp_path / "rm"))
    config.tasks[1]["rewards"] = {
        "code": {"settings": {"unsafe_no_sandbox": True}},
        "length": "length",
    }
    chat = load_tasks(validate(config))[3]
    assert [(r.name, r.gate) for r in chat.rewards] == [
        ("rubrics", None),
        ("rm", "rubrics"),
        ("length", "the main reward"),
    ]
    config.keep_all_samples = True
    # A random judge gives no readable verdict, which would stop the run.
    ask = rljax.LocalJudge.__call__
    monkeypatch.setattr(
        rljax.LocalJudge, "__call__", lambda judge, chats: ["Yes" for _ in ask(judge, chats)]
    )
    logged = {k: v for line in rljax.train(config) for k, v in line.items()}
    assert logged["math/rewards/math"] is not None and logged["code/rewards/code"] == 0
    assert 0 < logged["chat/rewards/rm"] < 1
    # The judge isn't asked about a response with no answer.
    samples = [x for file in tmp_path.glob("run/samples/*") for x in tiny.read_lines(file)]
    found = {
        (bool(after_thinking(x["response"]).strip()), x["rewards"]["rubrics"])
        for x in samples
        if x["task"] == "chat"
    }
    assert found - {(False, 0)} == {(True, 1)}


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
        changes = {"judge.url": url, "judge.model": "any", "rewards": "generative_verifier"}
        changes["judge.api_key_env"] = "OPENAI_API_KEY"
        history = rljax.train(tiny.config(model, tmp_path, changes=changes), data=tiny.ROWS)
    assert history[0]["reward"] > 0.5 and headers[0]["Authorization"] == "Bearer sk-secret"
    assert (
        load_config(tmp_path).judge.api_key_env == ""
    )  # So an evaluation doesn't send it unasked.
    written = [file.read_bytes() for file in tmp_path.rglob("*") if file.is_file()]
    assert not any(
        b"sk-secret" in text for text in [*written, json.dumps(capsys.readouterr()).encode()]
    )
