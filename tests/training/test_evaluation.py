"""Evaluation: pass@k, the accuracy's interval, and held-out sets in a run."""

import itertools

import numpy as np
import pytest

import rljax
from rljax.rewards import in_process
from rljax.training import metrics, progress
from tests import tiny


@in_process
def first_few(right):
    """Marks as correct as many of a group's responses as its row's `right` says."""
    return [index < right[0] for index in range(len(right))]


def rows(*counts):
    return [{"prompt": "a", "right": count} for count in counts]


@pytest.mark.parametrize("k", [1, 2, 4])
def test_pass_at_k_is_the_mean_over_every_choice_of_k(k):
    correct = np.random.default_rng(0).random((9, 6)) < 0.3
    expected = np.mean(
        [any(chosen) for row in correct for chosen in itertools.combinations(row, k)]
    )
    assert metrics.pass_at_k(correct.sum(axis=1), 6, k) == pytest.approx(expected)


def test_the_interval_is_wilsons_for_one_sample_and_no_narrower_for_copies_of_it():
    correct = np.arange(20)[:, None] < 5
    for copies in (1, 8):
        interval = metrics.wilson_interval(np.tile(correct, copies))
        assert interval == pytest.approx((0.1119, 0.4687), abs=1e-4)


def test_the_interval_covers_the_truth_95_times_in_100():
    rng = np.random.default_rng(0)
    # Each prompt has a chance of its own of being solved, and the chances' mean is 0.25.
    trials = (rng.random((100, 8)) < rng.beta(0.5, 1.5, (100, 1)) for _ in range(2000))
    covered = [low < 0.25 < high for low, high in map(metrics.wilson_interval, trials)]
    assert np.mean(covered) == pytest.approx(0.95, abs=0.015)


def test_each_held_out_set_has_its_score_and_every_response_is_kept(model, tmp_path, capsys):
    changes = {
        "steps": 1,
        "eval.samples": 4,
        "eval.prompts": 2,
        "keep_all_samples": True,
        "rollout.prompts": 3,  # More groups than are logged without keep_all_samples.
        "rollout.slots": 8,  # As in other tests, whose compiled programs it then shares.
    }
    config = tiny.config(model, tmp_path, changes=changes)
    sets = {"easy": rows(4, 2, 0), "hard": rows(1)}
    _, line = rljax.train(config, data=rows(2), eval_data=sets, rewards=first_few)
    assert line["easy/eval_accuracy"] == 0.75
    assert line["hard/eval_accuracy"] == 0.25
    assert line["eval_accuracy"] == 7 / 12
    assert [line[f"hard/eval_pass_at_{k}"] for k in (1, 2, 4)] == [0.25, 0.5, 1]
    assert "rewards/first_few" in line
    assert "hard accuracy 25.0%" in capsys.readouterr().out

    logged = tiny.read_lines(tmp_path / "evaluations/step_000001.jsonl")
    places = [(sample["set"], sample["row"]) for sample in logged[::4]]
    assert places == [("easy", 1), ("easy", 2), ("hard", 1)]
    assert len(tiny.read_lines(tmp_path / "samples/step_000001.jsonl")) == 12

    # Evaluating the saved run gives the same again.
    output = tmp_path / "out.jsonl"
    again = rljax.evaluate(tmp_path, output=output, data=sets, rewards=first_few)
    assert again.items() <= line.items()
    written = tiny.read_lines(output)
    assert [sample["correct"] for sample in written] == [sample["correct"] for sample in logged]
    with pytest.raises(rljax.RljaxError, match="never overwritten"):
        rljax.evaluate(tmp_path, output=output, data=sets, rewards=first_few)


def test_a_task_may_only_be_evaluated_and_may_join_on_a_resume(model, tmp_path):
    config = tiny.config(model, tmp_path, changes={"steps": 1})
    config.tasks = [{"name": "sums", "train": tiny.ROWS, "rewards": tiny.low_ids}]
    rljax.train(config)

    config.steps = 2
    config.tasks = [{"name": "other", "eval": rows(1, 0), "rewards": first_few}, *config.tasks]
    _, line = rljax.train(config)
    assert line["other/eval_accuracy"] == 0.5
    assert "other/reward" not in line
    assert line["sums/reward"] > 0


def test_the_time_left_leaves_out_the_first_evaluation(capsys, monkeypatch):
    display = progress.Display()
    clock = iter([0, 100, 130])
    monkeypatch.setattr(progress.time, "monotonic", lambda: next(clock, 130))
    display.start_step(0, 11)  # The first evaluation takes 100 seconds.
    display.start_step(0, 11)  # The first step takes 30, and ten more are to come.
    display.print_metrics({"step": 1, "loss": 1, "grad_norm": 1, "step_seconds": 1}, 11)
    assert capsys.readouterr().out.endswith("0:05:00 left\n")
