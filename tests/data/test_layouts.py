"""Files shaped like published data sets. Those in layouts/ were written for this project."""

import json
import warnings
from pathlib import Path

import pytest

import rljax
from rljax import RljaxError, cli, data, rewards
from rljax.data import readers
from rljax.data.row_maker import for_saving
from rljax.rewards import sandbox
from tests import tiny

LAYOUTS = Path(__file__).with_name("layouts")
pytestmark = pytest.mark.filterwarnings("ignore:.*(option_numbers|decimal_comma)")


def load(name, **options):
    return data.load(LAYOUTS / name, **options)


def user(text):
    return {"role": "user", "content": text}


@pytest.mark.parametrize("file", sorted(LAYOUTS.iterdir()), ids=lambda file: file.name)
def test_reading_a_row_again_changes_nothing(file):
    rows = data.load(file)
    for again in (data.load(rows), data.load(list(map(for_saving, rows)))):
        for name in ("prompt", "answer", "tests"):
            assert [row.get(name) for row in again] == [row.get(name) for row in rows]


def test_what_belongs_to_the_question_reaches_the_prompt():
    first, second = load("options-index.jsonl")
    assert first["prompt"].endswith("gas?\n\nA. oxygen\nB. nitrogen\nC. neon\nD. chlorine")
    assert (first["answer"], second["answer"], first["original_answer"]) == ("C", "D", 2)
    assert load("body-question.jsonl")[0]["prompt"].endswith("of them.\n\nHow many jars are left?")
    system = {"role": "system", "content": "Reply in French."}
    assert load("system-column.jsonl")[0]["prompt"] == [system, user("What is 2 + 2?")]
    (row,) = data.load(
        [{"instruction": "c", "history": [["a", "b"]], "system": "Reply in French."}]
    )
    assert row["prompt"] == [system, user("a"), {"role": "assistant", "content": "b"}, user("c")]
    with pytest.warns(UserWarning, match="won't see the column 'choices'"):
        assert load("options-index.jsonl", join_columns=False)[0]["prompt"].endswith("gas?")


@pytest.mark.parametrize(
    "columns",
    [
        {"options": ["(A) x", "(B) y", "(C) z"], "label": "B"},
        {"choices": "['x' 'y' 'z']", "answer": "1"},
        {"choices": {"text": ["x", "y", "z"], "label": ["1", "2", "3"]}, "answerKey": "2"},
        {"options": {"A": "x", "B": "y", "C": "z", "D": None}, "answer": "y"},
        {"A": "x", "B": "y", "C": "z", "answer": "(b)"},
        {"Option A": "x", "Option B": "y", "Option C": "z", "answer": 1.0},
    ],
)
def test_the_forms_of_options(columns):
    (row,) = data.load([{"question": "Q"} | columns])
    assert (row["prompt"], row["answer"]) == ("Q\n\nA. x\nB. y\nC. z", "B")


def test_the_whole_file_decides_what_an_options_number_means():
    def answers(*numbers, **options):
        rows = [{"question": "Q", "choices": ["2", "7", "1"], "answer": n} for n in numbers]
        return "".join(row["answer"] for row in data.load(rows, **options))

    assert answers(0, 2) == "AC"  # Only an index from 0 can be 0.
    assert answers(3, 2) == "CB"  # Only an index from 1 can be 3.
    assert answers(7, 2) == "BA"  # Only an option's text can be 7.
    with pytest.warns(UserWarning, match="counting from 0.*data.option_numbers to 'index_from_1'"):
        load("options-index.jsonl")
    assert answers(2, option_numbers="text") == "A"
    with pytest.raises(RljaxError, match=r"data\.option_numbers"):
        answers(0, 3)


def test_answers_in_other_places():
    rows = load("list-answer.jsonl")
    assert rewards.math_answer(["4", r"\boxed{n^2}"], [row["answer"] for row in rows]) == [1, 1]
    for is_multiple_answer, scores in ((True, [0, 1]), (False, [1, 0])):
        (row,) = data.load(
            [
                {
                    "question": "Q",
                    "final_answer": ["4", "6"],
                    "is_multiple_answer": is_multiple_answer,
                }
            ]
        )
        assert rewards.math_answer([r"\boxed{6}", r"\boxed{6, 4}"], [row["answer"]] * 2) == scores
    pairs = [(row["prompt"], row["answer"]) for row in load("pair-of-turns.json")]
    assert pairs == [([user("What is 6 times 7?")], "42"), ([user("What is 9 minus 4?")], "5")]
    assert load("null-answer-beside-label.jsonl")[0]["answer"] == "B"
    (row,) = load("ifeval-in-ground-truth.jsonl")
    scores = rewards.ifeval(["a b", "a, b"], [row["instruction_id_list"]] * 2, [row["kwargs"]] * 2)
    assert scores == [1, 0]

    (row,) = data.load([{"question": "Q", "answer": "So 9.\n#### 9"}])
    assert (row["answer"], row["original_answer"]) == ("9", "So 9.\n#### 9")


def test_decimal_commas():
    with pytest.warns(UserWarning, match="data.decimal_comma"):
        answers = [row["answer"] for row in load("decimal-comma.csv")]
    assert answers == ["2.5", "1234.5"]
    assert type(answers[0]) is str
    assert load("decimal-comma.csv", decimal_comma=False)[0]["answer"] == "2,5"
    (row,) = data.load([{"prompt": "Q", "answer": "1,250"}], decimal_comma=True)
    assert row["answer"] == "1.250"


LIVE_CODE_BENCH = {
    "question_content": "Double it.",
    "starter_code": "class Solution:\n    def twice(self, n: int) -> int:",
    "public_test_cases": json.dumps([{"input": "0", "output": "0", "testtype": "functional"}]),
    "private_test_cases": json.dumps([{"input": "2", "output": "4", "testtype": "functional"}]),
    "metadata": '{"func_name": "twice"}',
}


@pytest.mark.parametrize(
    ("source", "right", "wrong"),
    [
        ("tests-need-numpy.jsonl", "def halve(x): return x / 2", "def halve(x): return x // 2"),
        ("plus-tests-ignored.jsonl", "smallest = min", "def smallest(xs): return xs[0]"),
        ("stdin-tests.jsonl", "print(2 * int(input()))", "print(input())"),
        ("pytest-style.jsonl", "def triple(n): return 3 * n", "def triple(n): return n"),
        ({"prompt": "Q", "test_cases": ["assert f() == 1"]}, "f = lambda: 1", "f = lambda: 2"),
        (
            LIVE_CODE_BENCH,
            "class Solution:\n def twice(self, n): return 2 * n",
            "def twice(n): return n",
        ),
    ],
)
def test_code_layouts(source, right, wrong):
    try:
        sandbox.check_sandbox()
    except RljaxError as error:
        pytest.skip(str(error))
    (row,) = load(source) if isinstance(source, str) else data.load([source])
    responses = [f"```python\n{code}\n```" for code in (right, wrong)]
    assert rewards.python_tests(responses, [row["tests"]] * 2, timeout=60) == [1, 0]
    if source is LIVE_CODE_BENCH:
        assert "def twice" in row["prompt"]


def test_comments_totals_repeats_and_unused_columns(tmp_path):
    (tmp_path / "a").write_text(
        '# Made in May.\n// v2\n{"prompt": "a"}\n# More.\n{"prompt": "b"}\n'
    )
    with warnings.catch_warnings(action="error"):
        assert data.load(tmp_path / "a") == [{"prompt": "a"}, {"prompt": "b"}]
    (tmp_path / "b").write_text("question,answer\na,1\nb,2\nTotal,3\n")
    with pytest.raises(RljaxError, match="'Total', looks like a spreadsheet's totals"):
        data.load(tmp_path / "b")
    for source, message in (
        ([{"prompt": [user("a")]}] * 100, "1 different prompts in 100 rows"),
        ([{"question": "a", "Hint": "b"}], "won't see the column 'Hint'.*data.prompt_column"),
    ):
        with pytest.warns(UserWarning, match=message):
            data.load(source)


def test_a_huge_line_of_tiny_values_is_refused_unparsed(tmp_path, monkeypatch):
    (tmp_path / "a").write_text('{"prompt": "a"}\n{"prompt": "b", "x": [' + "[]," * 2000 + "[]]}")
    (tmp_path / "b").write_text(json.dumps([{"prompt": "a", "x": [1] * 9}] * 200))
    monkeypatch.setattr("rljax.data.rows.MAX_ROW_CHARACTERS", 1000)
    with warnings.catch_warnings(action="ignore"):
        assert len(data.load(tmp_path / "b")) == 200
    monkeypatch.setattr(
        readers, "_dict_without_repeats", lambda pairs: pytest.fail("It was parsed.")
    )
    with pytest.raises(RljaxError, match="line 2 is over the limit"):
        data.load(tmp_path / "a")


def start_up_output(model, tmp_path, capsys, name, changes=None):
    """Returns what a run prints as it starts on a file in layouts/."""
    config = tiny.config(model, tmp_path / "run", changes=changes)
    rljax.Trainer(config, data=LAYOUTS / name, rewards=tiny.low_ids)
    return capsys.readouterr().out


def test_a_run_shows_its_first_prompt_and_a_template_inside_a_template(model, tmp_path, capsys):
    content = "<s>user: Make 10 from 2 and 5.</s>assistant: <think>"
    wrapped = start_up_output(model, tmp_path, capsys, "already-templated.jsonl")
    assert f"\n<s>user: {content}</s>assistant:\n" in wrapped
    assert "set model.chat_template" in wrapped
    plain = start_up_output(
        model, tmp_path, capsys, "already-templated.jsonl", {"model.chat_template": False}
    )
    assert f"tokens:\n{content}\n" in plain
    assert "model.chat_template" not in plain


def test_the_template_is_given_the_tools(model, tmp_path, capsys):
    with pytest.raises(RljaxError, match="won't see the column 'tools'"):
        start_up_output(model, tmp_path, capsys, "tools-column.jsonl")
    start_up_output(
        model, tmp_path, capsys, "tools-column.jsonl", {"data.system_prompt": 'Use "forecast".'}
    )
    model_with_tools = tiny.write_model(tmp_path / "model")
    tiny.write_tokenizer(
        model_with_tools, template="{{ tools[0].function.name if tools }}!" + tiny.TEMPLATE
    )
    printed = start_up_output(model_with_tools, tmp_path, capsys, "tools-column.jsonl")
    assert "forecast!" in printed
    assert "'tools'" not in printed


def test_rows_with_images_are_refused(model, tmp_path, capsys):
    with pytest.raises(RljaxError, match="'images' is filled in row 1"):
        start_up_output(model, tmp_path, capsys, "images-column.jsonl")
    assert cli.main(["data", "show", str(LAYOUTS / "images-column.jsonl")]) == 0
    assert "read only text" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("cells", "ending", "answer"),
    [
        ({"choices": ["3", "9", "7"], "answer": [1]}, "C. 7", "B"),
        ({"choices": ["Rome", "Paris"], "answer": "paris"}, "B. Paris", "B"),
        ({"option1": "x", "option2": "y", "answer": "2"}, "A. x\nB. y", "B"),
        ({"answerA": "x", "answerB": "y", "answer": "A"}, "A. x\nB. y", "A"),
        ({"A": "w", "B": "x", "C": None, "D": "z", "answer": "D"}, "B. x\nC. z", "C"),
    ],
)
def test_other_forms_of_options(cells, ending, answer):
    (row,) = data.load([{"question": "Q"} | cells])
    assert row["prompt"].endswith(ending)
    assert row["answer"] == answer


def test_tests_as_a_list_in_text():
    (row,) = data.load([{"input": "Q", "unit_tests": json.dumps(["assert f(1)", "assert f(2)"])}])
    assert row["tests"] == "assert f(1)\nassert f(2)"
