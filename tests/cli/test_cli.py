import json
from pathlib import Path

import pytest

import rljax
from rljax import cli
from rljax.cli import flags
from rljax.config import validation
from rljax.config.conversion import annotations_by_name
from rljax.config.recipes import RECIPES
from rljax.config.validation import validate
from tests import tiny

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--config=gpro", "Did you mean 'grpo'"),
        ("--config.num_generations=8", "Did you mean --config.rollout.group_size"),
        ("--config.optimizer.lr=1", "Did you mean --config.optimizer.learning_rate"),
        ("--config.loss=mine.py:f", "is a section. Set one of its fields: loss.surrogate, "),
        ("--beta=0.1", "Did you mean --config.loss.kl_weight"),
        ("--config.rollout.stop=['']", "strings that aren't empty"),
        ("--config=lite_po", "Did you mean 'lite_ppo'"),
        ("--config=nowhere.py", "no config file nowhere.py"),
        ("--config.rollout.group_sise=4", "--config.rollout.group_size"),
        ("--steps=4", "Did you mean --config.steps"),
        ("--config.steps=many", "steps must be a whole number"),
        ("--config.steps", "needs a value"),
        ("--config.rollout.top_p=1.5", "at most 1"),
        ("--config.optimizer.learning_rate=1e999", "finite"),
        ("--config.loss.aggregation=tokens", "Did you mean 'token'"),
        ("--config.rollout.group_size=1", "reinforce_pp"),
        ("--config.rollout.temperature=0", "eval.temperature"),
        ("--config.rollout.max_new_tokens=4096", "context of 4096"),
        ("--config.eval.max_new_tokens=5000", "context of 4096"),
        ("--config.rollout.cache_tokens=10", "one sequence of full length"),
        ("--config.data.max_prompt_tokens=3", "Every prompt"),
        ("--config.mesh.fsdp=8", "4 device"),
        ("--config.mesh.tensor=4", "one of [1, 2]"),
        ("--config.data.train=nowhere.jsonl", "no data file"),
        ("--config.seed={[1]}", "whole number"),
        ("--config.hosts.count=2", "hosts.coordinator"),
        ("--config.rewards=maths", "Did you mean 'math'"),
        ("--config.model.name=./no/such/model", "no model folder"),
        ("--config.tasks=[{'trian':'arithmetic'}]", "tasks[0].train"),
    ],
)
def test_bad_input_is_explained_before_the_weights_load(arguments, message, tmp_path, capsys):
    model = tiny.write_model(tmp_path / "model")
    (model / "model.safetensors").unlink()
    assert cli.main(["train", *tiny.flags(model, tmp_path / "run"), arguments]) == 1
    error = capsys.readouterr().err
    assert message in error and len(error) < 400
    assert not (tmp_path / "run").exists()


def test_flag_forms():
    line = (
        "--config.steps 7 --config.loss.dual_clip=3 --config dapo --config.workdir=1e3 "
        "--noconfig.rollout.dynamic_sampling --config.learner.remat --config.loss.clip_high=None"
    )
    values = flags.parse(line.split())
    parsed = validate(values)
    assert (parsed.steps, parsed.workdir, parsed.advantage.overlong_share) == (7, "1e3", 0.2)
    assert (parsed.loss.dual_clip, parsed.loss.clip_high) == (3.0, None)
    assert parsed.learner.remat and not parsed.rollout.dynamic_sampling


def test_recipes_are_locked_and_separate():
    rljax.recipe("grpo").steps = 3
    assert rljax.recipe("grpo").steps == 100
    with pytest.raises(AttributeError, match="steps"):
        rljax.recipe("grpo").step = 3


@pytest.mark.parametrize("source", [*RECIPES, *map(str, ROOT.glob("configs/*.py"))])
def test_shipped_configs_are_valid(source):
    assert validate(flags.parse([f"--config={source}"])).workdir.startswith("runs/")


def test_every_field_and_recipe_is_documented():
    manual = (ROOT / "docs/config.md").read_text() + (ROOT / "docs/methods.md").read_text()
    assert not [
        name
        for name in (*annotations_by_name(), *RECIPES)
        if f"`{name}`" not in manual.replace(".NAME`", "`")
    ]


def test_train_evaluate_and_export(model, tmp_path, capsys):
    run, rows = tmp_path / "run", tiny.write_rows(tmp_path / "rows.jsonl")
    (tmp_path / "mine.py").write_text(
        "def odd(completion_ids):\n    return [i[0] % 2 for i in completion_ids]"
    )
    changes = {"data.train": rows, "data.eval": rows, "rewards": f"{tmp_path}/mine.py:odd,math"}
    assert cli.main(["train", *tiny.flags(model, run, changes | {"eval.samples": 4})]) == 0
    printed = capsys.readouterr().out
    assert "Compiling" in printed and "step 2/2  reward" in printed and "\x1b" not in printed
    first, *_, last = tiny.read_lines(run / "metrics.jsonl")
    assert first["step"] == 0 and "reward" not in first

    def evaluated(*arguments):
        assert cli.main(["eval", *map(str, arguments)]) == 0
        return json.loads(capsys.readouterr().out)

    assert evaluated(run).items() <= last.items()
    assert cli.main(["export", str(run), str(tmp_path / "out")]) == 0
    capsys.readouterr()
    same_settings = tiny.flags(model, run, changes | {"eval.samples": 4})
    assert evaluated(tmp_path / "out", *same_settings).items() <= last.items()
    assert evaluated(model, *same_settings).items() <= first.items()

    assert cli.main(["export", str(run), str(model)]) == 1
    assert "isn't empty" in capsys.readouterr().err
    assert cli.main(["export", str(run), "foo://bucket/model"]) == 1
    assert len({file.stat().st_mode for file in (tmp_path / "out").iterdir()}) == 1


def test_data_show(tmp_path, capsys):
    rows = tiny.write_rows(tmp_path / "rows.jsonl", [{"question": "Q", "answer": "x\n#### 3"}])
    assert cli.main(["data", "show", str(rows)]) == 0
    assert json.loads(capsys.readouterr().out) == {
        "prompt": "Q",
        "answer": "3",
        "question": "Q",
        "original_answer": "x\n#### 3",
    }


def test_a_field_set_in_python_has_the_same_hints():
    config = rljax.recipe("grpo")
    with pytest.raises(AttributeError, match=r"Did you mean rollout\.group_size"):
        config.num_generations = 8
    with pytest.raises(KeyError, match=r"Did you mean optimizer\.learning_rate"):
        config.optimizer["lr"] = 1.0


@pytest.mark.parametrize(
    ("flag", "expected"),
    [
        ("rollout.stop=</answer>", ("</answer>",)),
        ("rollout.stop=42", ("42",)),
        ("rollout.stop=[1]", ("[1]",)),
        ("rollout.stop=['a, b', '\\n']", ("a, b", "\n")),
        ("rollout.stop=", ()),
        ('model.template_kwargs={"think": false}', {"think": False}),
        ("model.template_kwargs={'think': False}", {"think": False}),
        ("model.template_kwargs.think=false", {"think": False}),
        ("data.eval.aime=2024", {"aime": "2024"}),
        ("data.eval={'a': 'a.csv'}", {"a": "a.csv"}),
        ("data.eval={a,b}.csv", "{a,b}.csv"),
    ],
)
def test_flags_for_lists_and_mappings(flag, expected):
    section, name = flag.partition("=")[0].split(".")[:2]
    assert getattr(getattr(validate(flags.parse([f"--config.{flag}"])), section), name) == expected


def test_stop_strings_add_up_and_likely_slips_are_warned_of():
    config = validate(flags.parse(["--config.rollout.stop=[a, b]", "--config.rollout.stop", "\\n"]))
    assert config.rollout.stop == ("[a, b]", "\\n")


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--config.rollout.stop=[a, b]", "quote each"),
        ("--config.rollout.stop=\\nQuestion:", "no line break"),
        ("--config.data.template={prompt}\\nAnswer:", "no line break"),
    ],
)
def test_text_that_a_shell_has_changed_is_refused(tmp_path, capsys, flag, message):
    assert cli.main(["train", f"--config.workdir={tmp_path}", flag]) == 1
    assert message in capsys.readouterr().err
    validation.check_quoting(validate(flags.parse(["--config.data.template={prompt} $a \\neq b$"])))


def test_a_location_may_be_a_path(tmp_path):
    values = rljax.recipe("lite_ppo")
    values.workdir = values.model.name = values.data.train = tmp_path
    checked = validate(values)
    assert checked.workdir == checked.model.name == checked.data.train == str(tmp_path)
    assert flags.parse(["--config.workdir=2024"]).workdir == "2024"
    values.workdir = 3
    with pytest.raises(rljax.RljaxError, match="workdir must be text"):
        validate(values)
