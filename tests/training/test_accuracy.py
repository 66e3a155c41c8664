"""Accuracy is a share of all the responses, and only a reward that gives verdicts has one."""

import math

import numpy as np
import pytest

import rljax
from rljax import rewards
from rljax.algorithms.training_batch import RewardCombiner
from rljax.checkpoints.store import Checkpoints
from rljax.config.fields import AdvantageConfig
from rljax.tasks.scoring import ScoredGroup
from rljax.tasks.task import Reward, Task
from rljax.training import alarms, metrics
from rljax.training.progress import Display
from rljax.trajectories import Group, Prompt
from tests import tiny

NAN = math.nan


def make_task(name="default", function=len, **fields):
    return Task(name, tiny.ROWS, tiny.ROWS, (Reward("main", function),), **fields)


def scored_group(scores, task_index=0, row=0):
    responses = [tiny.response([5]) for _ in scores]
    group = Group(0, Prompt(task_index, row, [1]), responses)
    return ScoredGroup(group, [""] * len(scores), np.array(scores, np.float32)[:, None], 0)


def compute_metrics(groups, tasks):
    """Returns the metrics of the groups, both as a training step and as an evaluation."""
    combine_rewards = RewardCombiner(tasks, AdvantageConfig(), 24)
    rewarded = [combine_rewards(group) for group in groups]
    return metrics._reward_metrics(rewarded, tasks) | metrics.evaluation_metrics(groups, tasks)


def test_an_unscored_response_counts_as_wrong():
    line = compute_metrics(
        [scored_group([1, NAN, NAN, NAN]), scored_group([1, 1, 0, NAN], row=1)], [make_task()]
    )
    assert line["accuracy"] == line["eval_accuracy"] == line["eval_pass_at_1"] == 3 / 8
    assert line["unscored_fraction"] == 0.5
    assert line["eval_missing"] == 4


@pytest.mark.parametrize(
    ("scores", "fields", "expected"),
    [
        # These rewards say which responses are right.
        ([0, 0, 0, 0], {}, 0),
        ([-1, -1, -1, NAN], {}, 0),
        ([0, 0.25, 0.5, 1], {}, 0.25),
        ([0, 0.1, 1, 1.1], {}, 0.5),
        ([0.2, 0.4, 0.6, 0.8], {"full_marks": 0.9}, 0),
        # These are continuous: they never reach full marks, or they run on past it.
        ([0, 0.2, 0.4, 0.9], {}, NAN),
        ([0.5] * 4, {}, NAN),
        ([-12, -7, -1, 0], {}, NAN),
        ([-2.5, 0.3, 1.7, 2.2, 4], {}, NAN),
        # Shaping rewards have no accuracy, except for the format when it is the only reward.
        ([1, 1, 0.9, 0], {"function": rewards.length_reward}, NAN),
        ([0, 0, 0, 0], {"function": rewards.repetition}, NAN),
        ([1, 0, 0, 0], {"function": rewards.think_format}, 0.25),
    ],
)
def test_a_continuous_reward_has_no_accuracy(scores, fields, expected):
    line = compute_metrics([scored_group(scores)], [make_task(**fields)])
    accuracies = [line[name] for name in ("accuracy", "eval_accuracy", "eval_pass_at_1")]
    assert accuracies == pytest.approx([expected] * 3, nan_ok=True)
    assert line["eval_reward"] == pytest.approx(np.nanmean(scores))


def test_a_mixture_has_an_accuracy_only_if_each_of_its_tasks_has():
    line = compute_metrics(
        [scored_group([1, 0]), scored_group([0.3, 0.6], task_index=1)],
        [make_task("sums"), make_task("chat")],
    )
    assert line["sums/accuracy"] == line["sums/eval_accuracy"] == 0.5
    undefined = ("accuracy", "eval_accuracy", "chat/accuracy", "chat/eval_accuracy")
    assert np.isnan([line[name] for name in undefined]).all()


def test_a_hard_set_has_an_accuracy_of_0_where_an_easy_one_reaches_full_marks():
    sets = {"easy": range(1), "hard": range(1, 2)}
    line = compute_metrics(
        [scored_group([1, 0.5]), scored_group([0, 0.5], row=1)], [make_task(eval_sets=sets)]
    )
    assert line["easy/eval_accuracy"] == 0.5
    assert line["hard/eval_accuracy"] == 0


def test_the_terminal_counts_unscored_responses(capsys):
    line = compute_metrics([scored_group([1, 0, NAN, NAN])], [make_task()])
    Display().print_metrics(line | {"step": 1, "grad_norm": 1, "step_seconds": 1}, 1)
    printed = capsys.readouterr().out
    assert "unscored 50%" in printed and "2 responses unscored" in printed


@pytest.mark.parametrize(
    ("update", "expected"),
    [
        ({"updates": 1, "skipped_updates": 0, "grad_norm": 0.001}, "grad norm  0.00"),
        ({"updates": 0, "skipped_updates": 0, "grad_norm": 0}, "no update"),
        ({"updates": 0, "skipped_updates": 1, "grad_norm": None}, "grad norm   nan"),
    ],
)
def test_the_terminal_says_when_a_step_made_no_update(capsys, update, expected):
    Display().print_metrics({"step": 1, "reward": 0, "step_seconds": 2} | update, 1)
    assert f"reward 0.000  {expected}  2.0 s" in capsys.readouterr().out


def test_a_run_with_a_continuous_reward_prints_it_and_keeps_the_best_step(model, tmp_path, capsys):
    # One score for each of the four evaluations, of which step 2's is the best.
    held_out_scores = iter(np.repeat([0.1, 0.2, 0.9, 0.3], len(tiny.ROWS)))

    @rewards.in_process
    def continuous(held_out):
        return [next(held_out_scores)] if held_out[0] else [0.1, 0.2, 0.3, 0.4]

    changes = {"steps": 3, "eval.every": 1, "checkpoint.keep": 1}
    history = rljax.train(
        tiny.config(model, tmp_path, changes=changes),
        data=[row | {"held_out": False} for row in tiny.ROWS],
        eval_data=[row | {"held_out": True} for row in tiny.ROWS],
        rewards=continuous,
    )
    assert [line["eval_accuracy"] for line in history] == [None] * 4
    assert history[-1]["accuracy"] is None
    printed = capsys.readouterr().out
    assert "held-out reward 0.900" in printed and "0.0%" not in printed
    assert Checkpoints(tmp_path / "checkpoints").steps() == [2, 3]


STALLED = {"reward": 0, "accuracy": 0, "truncated_fraction": 0, "flat_fraction": 1}


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        ({"reward": 0.5, "accuracy": None}, "each group's rewards are equal"),
        ({"reward": None, "accuracy": None}, "missing for every response"),
        ({"reward": 1, "accuracy": 0.25, "unscored_fraction": 0.75}, "missing for half"),
        ({"unscored_fraction": 0.25}, "all responses with a score are wrong"),
        ({"reward": None, "accuracy": None, "teacher_kl": 0}, "agrees with its teacher"),
        ({"accuracy": 0.5, "flat_fraction": 0}, "the rewards differ"),
    ],
)
def test_the_reason_for_a_stall_fits_the_metrics(line, reason):
    assert reason in alarms.stall_reason(STALLED | line)


def test_a_stalls_reason_is_given_only_for_the_steps_that_have_it():
    history = [STALLED | {"signal_fraction": 0, "accuracy": accuracy} for accuracy in (0, 0, 1)]
    (warning,) = alarms.history_warnings(history)
    assert "3 steps: in the last of them, all responses are right" in warning
