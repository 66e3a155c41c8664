"""Which reward accuracy reads, what gates what, and the warnings about both."""

import functools

import numpy as np
import pytest

import rljax
from rljax import rewards
from rljax.config.validation import validate
from rljax.rewards import in_process
from rljax.tasks.loading import load_tasks
from rljax.tasks.task import MAIN
from rljax.training import code_digest
from tests import tiny


@pytest.fixture
def train(model, tmp_path):
    """Returns a function that trains one step with these rewards, and returns the metrics."""

    def run(functions, changes=None, **options):
        config = tiny.config(model, tmp_path, changes={"steps": 1} | (changes or {}))
        return rljax.train(config, **{"data": tiny.ROWS, "rewards": functions} | options)

    return run


def fixed_scores(*scores):
    """Returns a reward that gives these scores to the responses of every group."""
    return in_process(lambda prompts: list(scores[: len(prompts)]))


def test_accuracy_reads_the_main_reward_and_evaluation_logs_them_all(train, capsys):
    both = {"format": fixed_scores(1, 1, 1, 1), "correct": fixed_scores(0, 2, 1, 0)}
    changes = {"main_reward": "correct", "full_marks": 2.0, "eval.samples": 4}
    *_, line = train(both, changes, eval_data=tiny.ROWS)
    assert (line["accuracy"], line["eval_accuracy"]) == (0.25, 0.25)
    assert (line["eval_rewards/format"], line["eval_rewards/correct"]) == (1, 0.75)
    printed = capsys.readouterr().out
    assert "Accuracy reads the reward 'correct'" in printed
    assert "above full marks" not in printed
    with pytest.raises(rljax.RljaxError, match="Did you mean 'correct'"):
        train(both, {"main_reward": "corect"})


def test_a_score_above_full_marks_and_a_reward_that_is_mostly_missing_are_warned_of(train, capsys):
    train(
        {"mine": fixed_scores(1.5, 0, 0, 1), "judged": fixed_scores(None, None, None, 1)},
        {"steps": 2},
    )
    printed = capsys.readouterr().out
    assert printed.count("'mine' gave 1.5, above full marks") == 1
    assert printed.count("'judged' is missing for 75%") == 1


def test_the_next_reward_is_the_main_one_where_a_users_function_does_not_apply(
    train, tmp_path, capsys
):
    def only(wanted):
        return in_process(lambda kind: [0, 1, 0, 0] if kind[0] == wanted else [None] * 4)

    rows = [{"prompt": kind, "kind": kind} for kind in ("sum", "program")]
    functions = {
        "sums": only("sum"),
        "repeats": in_process(rewards.repetition),
        "code": only("program"),
    }
    (line,) = train(functions, data=rows)
    samples = tiny.read_lines(tmp_path / "samples/step_000001.jsonl")
    assert [sample["advantage"] > 0.5 for sample in samples] == [False, True, False, False] * 2
    assert line["accuracy"] == 0.25
    assert "is missing" not in capsys.readouterr().out
    assert samples[0]["prompt_text"] == f"<s>user: {samples[0]['prompt']}</s>assistant:"


def test_an_earlier_reward_never_takes_the_main_ones_place(train, capsys):
    both = {"format": fixed_scores(1, 1, 1, 1), "correct": fixed_scores(*[None] * 4)}
    *_, line = train(both, {"main_reward": "correct"}, eval_data=tiny.ROWS)
    assert (line["accuracy"], line["eval_accuracy"]) == (None, 0)
    assert "'correct' is missing for 100%" in capsys.readouterr().out


def test_a_rewards_digest_has_its_constants_but_not_its_state():
    def digest(words, seen):
        names = {"WORDS": {"all": words}, "seen": seen}
        return code_digest.digest(eval(compile("lambda: (WORDS, seen)", "/mine.py", "eval"), names))

    assert digest(["a"], []) == digest(["a"], [1])
    assert digest(["a"], []) != digest(["b"], [])


def test_a_shaping_reward_never_takes_the_main_ones_place(train):
    (line,) = train({"mine": fixed_scores(*[None] * 4), "repeats": in_process(rewards.repetition)})
    assert line["accuracy"] is None
    assert line["trained_tokens"] == 0


def test_default_gates_go_by_the_function_and_not_by_its_name(tmp_path):
    def length(completions): ...

    def gates(functions):
        rows = [row | {"reference_length": 9, "rubrics": ["x"]} for row in tiny.ROWS]
        (task,) = load_tasks(validate(rljax.recipe("lite_ppo")), data=rows, rewards=functions)
        return [reward.gate for reward in task.rewards]

    assert gates("math,length") == [None, MAIN]
    assert gates([rewards.math_answer, rewards.length_reward]) == [None, MAIN]
    # A user's function doesn't get the gate of the built-in reward whose name it has.
    assert gates([rewards.math_answer, length]) == [None, None]
    judged = functools.partial(rewards.rubrics, judge=print)
    model = rljax.RewardModel(tiny.write_reward_model(tmp_path))
    assert gates({"criteria": judged, "taste": model}) == [None, "criteria"]


def test_the_main_reward_gates_length(train):
    rows = [row | {"reference_length": 99} for row in tiny.ROWS]
    (line,) = train(
        {"right": fixed_scores(1, 0, 0, 0), "brief": in_process(rewards.length_reward)}, data=rows
    )
    assert (line["rewards/brief"], line["reward"]) == (1, 0.5)


@pytest.mark.parametrize(
    ("function", "settings", "message"),
    [
        ("repetition", {"n": "5"}, "n of the reward 'x' must be like its default, 5"),
        ("repetition", {"n": 0}, "at least 1"),
        ("repetition", {"m": 1}, "unexpected keyword"),
        ("repetition", [1], "must be a mapping"),
        ("ifeval", {"mode": "most"}, "ifeval mode"),
        ("code", {"timeout": -1}, "must be positive"),
        (np.ones, {"completions": 1}, "no setting"),
    ],
)
def test_a_rewards_settings_are_checked_at_the_start(train, function, settings, message):
    with pytest.raises(rljax.RljaxError, match=message):
        train({"x": {"function": function, "settings": settings}})


def test_an_evaluation_leaves_out_a_reward_that_cannot_read_its_rows(model, tmp_path, capsys):
    functions = [tiny.low_ids, rewards.length_reward]
    metrics = rljax.evaluate(model, tiny.config(model, tmp_path), data=tiny.ROWS, rewards=functions)
    assert metrics["eval_rewards/length_reward"] is None
    assert metrics["eval_reward"] > 0
    assert "Evaluations leave out a reward" in capsys.readouterr().err
