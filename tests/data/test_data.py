"""Loading rows from Python objects, built-in tasks, the Hub and reasoning-gym."""

import json
import re
import sys

import numpy as np
import pytest

from rljax import RljaxError, Trainer, data
from rljax.data.row_maker import for_saving
from rljax.rewards import python_tests, reasoning_gym
from tests import tiny

MESSAGES = [{"role": "user", "content": "Q"}]
REPLY = {"role": "assistant", "content": "So \\boxed{1250}."}


@pytest.mark.parametrize(
    ("record", "prompt"),
    [
        ({"question": "Q", "answer": "So 1,000 + 250 = <<1000+250=1250>>1,250\n#### 1,250"}, "Q"),
        ({"problem": "Q", "solution": "It is \\boxed{1250}.", "answer": "1250"}, "Q"),
        ({"prompt": MESSAGES, "reward_model": {"ground_truth": "1250"}}, MESSAGES),
        ({"prompt": json.dumps(MESSAGES), "Ground_Truth": "1250"}, MESSAGES),
        ({"messages": MESSAGES, "question": "other", "expected_answer": "1250"}, MESSAGES),
    ],
)
def test_common_layouts(record, prompt):
    (row,) = data.load([record | {"level": 3}])
    assert (row["prompt"], row["answer"], row["level"]) == (prompt, "1250", 3)


@pytest.mark.parametrize(
    "record",
    [
        {"prompt": "Q", "test": "def check(f):\n    assert f() == 2", "entry_point": "two"},
        {"text": "Q", "test_setup_code": "n = 2", "test_list": ["assert two() == n"]},
        {
            "prompt": "Q",
            "test_imports": ["import math"],
            "test_list": ["assert two() == math.sqrt(4)"],
        },
    ],
)
def test_code_layouts_give_tests_that_run(record):
    (row,) = data.load([record])
    responses = [f"```python\ndef two(): return {n}\n```" for n in (2, 3)]
    # MBPP's questions don't name the function, so one of their tests is added to the prompt.
    assert ("two()" in row["prompt"]) == ("test_list" in record)
    assert data.load([row]) == [row]
    assert python_tests(responses, [row["tests"]] * 2, unsafe_no_sandbox=True) == [1, 0]


def test_answers_stay_as_typed(tmp_path):
    answers = [0, 12.0, "1/2", "007", "NA", "1,250"]
    records = [{"prompt": "Q", "answer": answer} for answer in answers]
    rows = data.load(tiny.write_rows(tmp_path / "a", records))
    # Unlike ==, repr tells 12.0 from 12.
    assert repr([row["answer"] for row in rows]) == repr(answers)


@pytest.mark.parametrize(
    ("record", "prompt"),
    [
        ({"problem": "Q", "solution": "It is \\boxed{1250}."}, "Q"),
        ({"Question": "Q", " Expected Answer": "1250", "Solution": "Long."}, "Q"),
        ({"query": "Q", "answer": "Long.", "final_answer": "1250"}, "Q"),
        ({"instruction": "Q", "input": "R", "output": "1250"}, "Q\n\nR"),
        ({"prompt": str(MESSAGES), "reward_model": "{'ground_truth': '1250'}"}, MESSAGES),
        ({"prompt": np.array(MESSAGES), "query": float("nan"), "target": "1250"}, MESSAGES),
        ({"messages": [*MESSAGES, REPLY]}, MESSAGES),
        ({"prompt": [*MESSAGES, REPLY], "answer": "1250"}, [*MESSAGES, REPLY]),
        (
            {"conversations": [{"from": "human", "value": "Q"}, {"from": "gpt", "value": "1250"}]},
            MESSAGES,
        ),
        (
            {
                "messages": [
                    {"role": "user", "content": [{"type": "text", "text": "Q"}], "name": None}
                ],
                "label": "1250",
            },
            MESSAGES,
        ),
    ],
)
def test_more_layouts_survive_being_saved(record, prompt):
    (row,) = data.load([record])
    (reloaded,) = data.load([for_saving(row)])
    assert (row["prompt"], row["answer"]) == (prompt, "1250")
    assert (reloaded["prompt"], reloaded["answer"]) == (prompt, "1250")


def test_a_blank_answer_is_missing_and_paths_are_not_prompts(tmp_path):
    (tmp_path / "a.csv").write_text("question,answer,label\nQ,,geometry\n")
    assert [row["answer"] for row in data.load([str(tmp_path / "a.csv")] * 2)] == [None, None]
    with (tmp_path / "a.csv").open() as file, pytest.raises(RljaxError, match="must be a path"):
        data.load(file)


def test_named_columns_displace_the_usual_ones_and_lose_nothing():
    record = {"prompt": "A", "Riddle": "B", "answer": "C", "info": {"key": [1, {"x": 2}]}}
    (row,) = data.load([record], prompt_column="riddle", answer_column="info.key")
    assert (row["prompt"], row["answer"], row["Riddle"]) == ("B", [1, {"x": 2}], "B")
    assert (row["original_prompt"], row["original_answer"]) == ("A", "C")
    message = r"no answers under 'anser'.* are prompt, Riddle, answer, info\. "
    with pytest.raises(RljaxError, match=message):
        data.load([record], answer_column="anser")


def test_a_run_says_which_columns_it_uses(model, tmp_path, capsys):
    (tmp_path / "a.csv").write_text("Riddle;solution;Key\nQ;long;1\n")
    changes = {
        "data.train": str(tmp_path / "a.csv"),
        "data.prompt_column": "riddle",
        "data.answer_column": "Key",
    }
    Trainer(tiny.config(model, tmp_path / "run", changes=changes))
    assert (
        "a.csv: 1 row with the prompt from 'Riddle' and the answer from 'Key'."
        in capsys.readouterr().out
    )


@pytest.mark.parametrize(
    ("source", "extra"), [("owner/name", "datasets"), ("reasoning-gym:chain_sum", "reasoning-gym")]
)
def test_a_missing_extra_names_its_install_command(monkeypatch, source, extra):
    monkeypatch.setitem(sys.modules, extra.replace("-", "_"), None)
    with pytest.raises(RljaxError, match=rf"pip install .*\[{extra}\]"):
        data.load(source)


@pytest.mark.slow
def test_datasets_objects_and_hub_names(monkeypatch):
    import datasets

    table = datasets.Dataset.from_list(tiny.ROWS)
    assert data.load(table) == data.load(table.to_pandas()) == tiny.ROWS
    with pytest.raises(RljaxError, match="pick one"):
        data.load(datasets.DatasetDict(train=table))

    asked = []

    def load_dataset(name, subset, split):
        asked.append((name, subset, split))
        return table

    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    assert data.load("openai/gsm8k/main:test[:9]") == data.load("owner/name") == tiny.ROWS
    assert asked == [("openai/gsm8k", "main", "test[:9]"), ("owner/name", None, "train")]


@pytest.mark.slow
def test_reasoning_gym_tasks_and_their_reward(tmp_path):
    def score(row, response):
        scores = reasoning_gym(
            [response], [row["question"]], [row["metadata"]], [row.get("answer")]
        )
        return scores[0]

    train = data.load("reasoning-gym:chain_sum")
    held_out = data.load("reasoning-gym:chain_sum:eval")
    assert len(held_out) == 200
    assert not {row["prompt"] for row in train} & {row["prompt"] for row in held_out}
    assert score(train[0], f"So <answer>{train[0]['answer']}</answer>") == 1
    assert score(train[0], "x") < 1

    puzzle = data.load("reasoning-gym:puzzle24:eval")[0]
    assert score(puzzle, puzzle["answer"]) == 1
    # This task's scorer evaluates the response, which must not be able to write a file.
    assert score(puzzle, f"open('{tmp_path}/written', 'w')") == 0
    assert not list(tmp_path.iterdir())


def test_arithmetic_holds_out_whole_sums():
    def sums(source):
        rows = data.load(source)
        terms = [sorted(map(int, re.findall(r"\d+", row["prompt"]))) for row in rows]
        assert [str(sum(pair)) for pair in terms] == [row["answer"] for row in rows]
        return set(map(tuple, terms))

    assert len(sums("arithmetic:eval")) == 64
    assert not sums("arithmetic") & sums("arithmetic:eval")


def test_raw_gsm8k(public_data):
    rows = data.load(public_data / "gsm8k_train.jsonl")
    assert len(rows) == 2000 and rows[0]["answer"] == "72"
    assert all(row["answer"].lstrip("-").isdigit() for row in rows)
