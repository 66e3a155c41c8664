"""The `rljax` command: its flags, its error messages, and a run from training to export."""

import json
from pathlib import Path

import pytest

from rljax import cli
from rljax.cli import flags
from rljax.config import validation
from rljax.config.recipes import RECIPES
from rljax.config.validation import validate
from tests import tiny

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def model_without_weights(tmp_path_factory):
    folder = tiny.write_model(tmp_path_factory.mktemp("model_without_weights"))
    (folder / "model.safetensors").unlink()
    return folder


@pytest.mark.parametrize(
    ("flag", "message"),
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
        ("--config.tensor_parallel_size=2", "Did you mean --config.mesh.tensor?"),
        ("--config.rollout.gpu_memory_utilization=0.5", "mean --config.rollout.cache_tokens?"),
        ("--config.bf16=True", "Did you mean --config.model.dtype?"),
        ("--config.use_vllm=True", "lists them all"),
        ("--config.eval.temprature=1", "Did you mean --config.eval.temperature?"),
        ("--conifg=grpo", "Did you mean --config?"),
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
def test_bad_input_is_explained_before_the_weights_load(
    flag, message, model_without_weights, tmp_path, capsys
):
    assert cli.main(["train", *tiny.flags(model_without_weights, tmp_path / "run"), flag]) == 1
    error = capsys.readouterr().err
    assert message in error
    assert len(error) < 400
    assert not (tmp_path / "run").exists()


def test_flags_take_every_form_in_any_order():
    line = (
        "--config.steps 7 --config.loss.dual_clip=3 --config dapo --config.workdir=1e3 "
        "--noconfig.rollout.dynamic_sampling --config.learner.remat --config.loss.clip_high=None"
    )
    config = validate(flags.parse(line.split()))
    assert config.steps == 7
    assert config.workdir == "1e3"
    assert config.advantage.overlong_share == 0.2  # From the recipe.
    assert config.loss.dual_clip == 3.0
    assert config.loss.clip_high is None
    assert config.learner.remat
    assert not config.rollout.dynamic_sampling


@pytest.mark.parametrize("source", [*RECIPES, *sorted(map(str, ROOT.glob("configs/*.py")))])
def test_shipped_configs_are_valid(source):
    assert validate(flags.parse([f"--config={source}"])).workdir.startswith("runs/")


def test_train_evaluate_and_export(model, tmp_path, capsys):
    run = tmp_path / "run"
    rows = tiny.write_rows(tmp_path / "rows.jsonl")
    (tmp_path / "mine.py").write_text(
        "def odd(completion_ids):\n    return [ids[0] % 2 for ids in completion_ids]"
    )
    changes = {
        "data.train": rows,
        "data.eval": rows,
        "rewards": f"{tmp_path}/mine.py:odd,math",
        "eval.samples": 4,
    }
    run_flags = tiny.flags(model, run, changes)
    assert cli.main(["train", *run_flags]) == 0
    printed = capsys.readouterr().out
    assert "Compiling" in printed
    assert "step 2/2  reward" in printed
    assert "\x1b" not in printed  # Only a terminal gets escape codes.
    first, *_, last = tiny.read_lines(run / "metrics.jsonl")
    assert first["step"] == 0
    assert "reward" not in first

    def evaluate(*arguments):
        assert cli.main(["eval", *map(str, arguments)]) == 0
        return json.loads(capsys.readouterr().out)

    # `rljax eval` repeats the run's last evaluation, also from the export, and its first.
    assert evaluate(run).items() <= last.items()
    assert cli.main(["export", str(run), str(tmp_path / "out")]) == 0
    capsys.readouterr()
    assert evaluate(tmp_path / "out", *run_flags).items() <= last.items()
    assert evaluate(model, *run_flags).items() <= first.items()

    assert cli.main(["export", str(run), str(model)]) == 1
    assert "isn't empty" in capsys.readouterr().err
    assert cli.main(["export", str(run), "foo://bucket/model"]) == 1
    file_modes = {file.stat().st_mode for file in (tmp_path / "out").iterdir()}
    assert len(file_modes) == 1


def test_data_show_prints_the_rows_as_they_were_understood(tmp_path, capsys):
    rows = tiny.write_rows(tmp_path / "rows.jsonl", [{"question": "Q", "answer": "x\n#### 3"}])
    assert cli.main(["data", "show", str(rows)]) == 0
    assert json.loads(capsys.readouterr().out) == {
        "prompt": "Q",
        "answer": "3",
        "question": "Q",
        "original_answer": "x\n#### 3",
    }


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
    config = validate(flags.parse([f"--config.{flag}"]))
    assert getattr(getattr(config, section), name) == expected


def test_repeated_stop_flags_add_up():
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


def test_latex_is_not_taken_for_an_escaped_line_break():
    validation.check_quoting(validate(flags.parse(["--config.data.template={prompt} $a \\neq b$"])))


def test_a_location_that_looks_like_a_number_stays_text():
    assert flags.parse(["--config.workdir=2024"]).workdir == "2024"
