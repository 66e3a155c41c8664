"""What the report says of made-up run folders. No model is trained, and no chart is rendered."""

import html
import json
import re

import numpy as np
import pytest

from rljax.training import alarms, report, report_data
from tests import tiny

LINES = [{"step": step, "reward": step / 10} for step in range(1, 5)]
RUN_JSON = {
    "format_version": 2,
    "python": "cpython-311",
    "plug_ins": {},
    "rewards": {},
    "held_out": "same",
}
CHANGE = {"step": 2, "changed": ["the loss", "optimizer.learning_rate"]}


@pytest.fixture(autouse=True)
def charts_as_points(tmp_path, monkeypatch):
    """Makes each chart the JSON of its lines' points, and keeps the runs' names short."""

    def points(figure):
        lines = [np.transpose(line.get_data()).tolist() for line in figure.axes[0].lines]
        return json.dumps(lines).encode()

    monkeypatch.setattr(report, "_as_svg", points)
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def write_run(tmp_path):
    """Returns a function that writes a run's folder. Its seed is the length of its name."""

    def write(name, lines=LINES, config=None, **run_json):
        folder = tmp_path / name
        folder.mkdir()
        (folder / "run.json").write_text(json.dumps(RUN_JSON | run_json))
        (folder / "config.json").write_text(json.dumps({"seed": len(name)} | (config or {})))
        tiny.write_rows(folder / "metrics.jsonl", lines)
        return name

    return write


def sweeps_of(*runs):
    return report_data.group_into_sweeps([report_data.read_run(run) for run in runs])


def final_scores(*runs):
    headings, rows = report.score_table(sweeps_of(*runs))
    return dict(zip(headings, rows[0], strict=True))


def curves(*runs):
    """Returns each chart's lines by its title. A line is a list of [x, y] points."""
    return {title: json.loads(image) for title, image in report.draw_charts(sweeps_of(*runs))}


def page_of(*runs):
    return report.render([report_data.read_run(run) for run in runs])


def warnings_for(history, config=None):
    run = report_data.RunRecord(
        name="run", config=config or {}, history=history, samples={}, is_float32=True
    )
    return list(alarms.report_warnings(run))


def labels_in(text):
    return [html.unescape(label) for label in re.findall(r"<tr><td><span.*?&nbsp;(.*)", text)]


def evaluation(prefix="", *, accuracy, reward=None, pass_at_2=None, prompts=10):
    """Returns the metrics of an evaluation on one held-out set."""
    values = {
        "accuracy": accuracy,
        "reward": accuracy if reward is None else reward,
        "prompts": prompts,
        "pass_at_1": accuracy,
    }
    if pass_at_2:
        values |= {"pass_at_2": pass_at_2, "pass_at_k": pass_at_2}
    return {f"{prefix}eval_{name}": value for name, value in values.items()}


@pytest.mark.parametrize("task", ["", "sums/"])
def test_pass_at_k_is_shown_for_each_held_out_set_and_not_pooled(write_run, task):
    line = {"step": 0, "eval_k": 2}
    for pooled in ("", task):
        line |= evaluation(pooled, accuracy=0.4, pass_at_2=0.55, prompts=20)
    line |= evaluation(f"{task}easy/", accuracy=0.7, pass_at_2=0.9)
    line |= evaluation(f"{task}hard/", accuracy=0.1, pass_at_2=0.2)
    run = write_run("run", [line])
    assert {name: score for name, score in final_scores(run).items() if "pass@" in name} == {
        f"{task}easy, pass@2": "90.0%",
        f"{task}hard, pass@2": "20.0%",
    }
    assert {title: lines for title, lines in curves(run).items() if "pass@" in title} == {
        f"Held-out pass@2: {task}easy": [[[0, 0.9]]],
        f"Final held-out pass@k: {task}easy": [[[1, 0.7], [2, 0.9]]],
        f"Held-out pass@2: {task}hard": [[[0, 0.2]]],
        f"Final held-out pass@k: {task}hard": [[[1, 0.1], [2, 0.2]]],
    }


def test_pass_at_k_is_never_mixed_over_evaluations_that_differ(write_run):
    before = {"step": 0, "eval_k": 4} | evaluation(accuracy=0.1, pass_at_2=0.2)
    before |= {"eval_pass_at_4": 0.4, "eval_pass_at_k": 0.4}
    after = {"step": 1, "eval_k": 2} | evaluation(accuracy=0.5, pass_at_2=0.6)
    drawn = curves(write_run("run", [before, after]))
    assert drawn["Final held-out pass@k"] == [[[1, 0.5], [2, 0.6]]]
    assert drawn["Held-out pass@2"] == [[[0, 0.2], [1, 0.6]]]
    assert "Other held-out rows" in page_of("run", write_run("other", [after], held_out="other"))
    assert "Other held-out rows" not in page_of("run", write_run("same", [after]))


@pytest.mark.parametrize("accuracies", [[None] * 3, [0.0] * 3, [None, 0.1, None], [0, 0.1, 0]])
def test_a_continuous_reward_is_shown_without_an_accuracy(write_run, accuracies):
    """A history may have 0 in place of null, and the odd response may reach full marks."""
    lines = [
        {"step": step, "accuracy": accuracy, "reward": 0.3, "rewards/mine": 0.3}
        | evaluation(accuracy=accuracy, reward=0.37)
        for step, accuracy in enumerate(accuracies, 1)
    ]
    run = write_run("run", lines)
    assert final_scores(run) == {"held-out reward": "0.370", "training reward": "0.300"}
    assert set(curves(run)) == {"Held-out reward", "Reward", "Reward: mine"}


@pytest.mark.parametrize(("reward", "config"), [(0, {}), (-1, {}), (0.3, {"full_marks": 0.9})])
def test_a_true_accuracy_of_0_is_shown(write_run, reward, config):
    line = {"step": 1, "accuracy": 0, "reward": reward + 0.2, "rewards/mine": reward}
    run = write_run("run", [line | evaluation(accuracy=0, reward=reward)], config)
    assert final_scores(run)["held-out accuracy"] == "0.0%"
    assert "Training accuracy" in curves(run)


def test_a_sweep_has_no_accuracy_if_one_of_its_seeds_has_none(write_run):
    runs = [
        write_run(name, [{"step": 0} | evaluation("accuracy_set/", accuracy=accuracy, reward=0.5)])
        for name, accuracy in {"a": 0.2, "bb": None}.items()
    ]
    assert final_scores(*runs) == {"accuracy_set, reward": "0.500 ± 0.000"}


def truncated_history(lengths, **others):
    """Returns a history with these response lengths, in which half of the responses are cut off."""
    return [
        {"step": step, "response_length": length, "truncated_fraction": 0.5} | others
        for step, length in enumerate(lengths, 1)
    ]


@pytest.mark.parametrize(
    ("history", "expected"),
    [
        (truncated_history(range(10, 30)), "have grown from 12 to 27 tokens. Raise"),
        (
            truncated_history(range(29, 9, -1)),
            "shrunk from 27 to 12 tokens, so the model may be learning",
        ),
        (truncated_history([20] * 20), "are cut off. Raise"),
        (truncated_history([40] * 5 + [10] * 5 + list(range(11, 21))), "are cut off. Raise"),
        (
            truncated_history([20] * 20, repeat_ratio=0.9),
            "are cut off. Most of those cut off end in a loop",
        ),
    ],
)
def test_the_diagnosis_of_truncation_agrees_with_the_curve(history, expected):
    (text,) = warnings_for(history)
    assert expected in text
    assert ("stop early" in text) == ("shrunk" in expected)


def test_runs_share_a_warning_only_if_they_share_its_diagnosis(write_run):
    lengths = {"up": range(10, 30), "down": range(29, 9, -1), "higher": range(20, 40)}
    text = page_of(*(write_run(name, truncated_history(curve)) for name, curve in lengths.items()))
    assert re.search(r"have grown.*In up, and likewise in higher\.", text)
    assert re.search(r"stop early.*In down\.", text)


def test_flat_groups_give_no_warning_if_a_custom_estimator_learns_from_them():
    history = [{"step": 1, "flat_fraction": 1, "signal_fraction": 1, "accuracy": 1}]
    config = {"advantage.estimator": "mine.py:running_mean"}
    assert not warnings_for(history, config)


def test_missing_scores_are_warned_of():
    line = {"step": 1, "unscored_fraction": 0.5, "eval_prompts": 5, "eval_k": 2, "eval_missing": 3}
    (text,) = warnings_for([line])
    assert "50% of recent responses and 30% of the last evaluation's" in text


def scaled_config(factor):
    """Returns the saved config of a run whose estimator is an object passed in from Python."""
    return {"advantage": {"estimator": f"<Scaled(factor={factor}) from Python>"}}


def test_an_object_plug_ins_arguments_are_in_its_label(write_run):
    factors = {"s0": 1, "s1": "<b>", "s2": 1}
    runs = [write_run(name, config=scaled_config(factor)) for name, factor in factors.items()]
    text = page_of(*runs)
    assert labels_in(text) == ["s0, s2 (Scaled(factor=1))", "s1 (Scaled(factor=<b>))"]
    assert "<b>" not in text


@pytest.mark.parametrize(
    ("run_json", "note"),
    [
        ({"plug_ins": {"loss": "b"}}, r"code \w{6}"),
        ({"rewards": {"mine": "b"}}, r"code \w{6}"),
        ({"rewards": {"mine": "b"}, "python": "cpython-312"}, "under cpython-312"),
        ({"changes": [CHANGE]}, "changed after step 2"),
        ({"best_since": 3}, "changed after step 3"),
    ],
)
def test_runs_whose_digests_or_changes_differ_are_separate_sweeps(write_run, run_json, note):
    runs = [write_run("a0"), write_run("a1")]
    runs += [write_run("b0", **run_json), write_run("b1", **run_json)]
    plain, other = labels_in(page_of(*runs))
    assert plain.startswith("a*") and re.fullmatch(rf"b\* \({note}\)", other)
    assert plain.removeprefix("a") != other.removeprefix("b")


def test_a_change_of_method_is_marked(write_run):
    run = write_run("run", changes=[CHANGE])
    assert "changed on the way: optimizer.learning_rate, the loss after step 2" in page_of(run)
    _, vertical_line = curves(run)["Reward"]
    assert [step for step, _ in vertical_line] == [2, 2]
    reordered = write_run("same", changes=[CHANGE | {"changed": CHANGE["changed"][::-1]}])
    later = write_run("later", changes=[CHANGE | {"step": 3}])
    assert [len(sweep.runs) for sweep in sweeps_of(run, reordered, later)] == [2, 1]


@pytest.mark.parametrize(("schedule", "sweep_count"), [("constant", 1), ("cosine", 2)])
def test_steps_are_part_of_a_method_whose_learning_rate_decays(write_run, schedule, sweep_count):
    optimizer = {"optimizer": {"schedule": schedule}}
    runs = [write_run(f"run{steps}", config=optimizer | {"steps": steps}) for steps in (4, 400)]
    assert len(sweeps_of(*runs)) == sweep_count
