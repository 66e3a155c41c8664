"""Every part of a question reaches the model, or the run is refused."""

import itertools
import warnings
from pathlib import Path

import pytest

from rljax import RljaxError, cli, data
from rljax.config.fields import Config, DataConfig
from rljax.data import cleaning
from rljax.data.row_maker import for_saving
from rljax.data.rows import Columns
from rljax.tasks.loading import load_tasks
from rljax.tasks.prompts import as_rows
from tests import tiny

LAYOUTS = Path(__file__).with_name("layouts")
HINTED = [{"question": "Q", "hint": "Add.", "answer": "1"}]


def first_prompt(rows, **fields):
    """Returns the first prompt of a run with these fields of `config.data`."""
    (task,) = load_tasks(Config(data=DataConfig(**fields)), data=rows)
    assert not task.warnings
    return task.prompt_format.prompt(task.train[0])


def test_a_context_goes_before_the_question():
    assert first_prompt(LAYOUTS / "context-column.jsonl") == (
        "The depot holds 14 crates, and 5 are sent away.\n\nHow many crates are left?"
    )


@pytest.mark.parametrize(
    ("cells", "prompt"),
    [
        ({"Article": "P"}, "P\n\nQ"),
        ({"story": "P"}, "P\n\nQ"),
        ({"contexts": ["P", "R"]}, "P\n\nR\n\nQ"),
        ({"table": "T", "paragraph": "P"}, "P\n\nT\n\nQ"),
        ({"context": "P", "options": "A) x B) y"}, "P\n\nQ\n\nA. x\nB. y"),
        ({"context": None, "num_options": "4", "context_id": "7"}, "Q"),
        ({"question": "P  is so. Q", "context": "P is so."}, "P  is so. Q"),
    ],
)
def test_other_passages(cells, prompt):
    rows = [{"question": "Q", "answer": "A"} | cells]
    assert first_prompt(rows) == first_prompt(data.load(rows)) == prompt


def test_a_passage_that_the_template_places_is_shown_once():
    rows = [{"question": "Q", "context": "P", "answer": "1"}]
    for source in (rows, data.load(rows)):
        assert first_prompt(source, template="{prompt} See: {context}") == "Q See: P"
    assert first_prompt(rows, ignore_columns=("context",)) == "Q"
    assert data.load(rows, ignore_columns="Context")[0]["prompt"] == "Q"


def test_options_in_one_string():
    (row,) = data.load(LAYOUTS / "options-in-one-string.jsonl")
    assert row["prompt"] == "Which number is prime?\n\nA. 21\nB. 23\nC. 25\nD. 27"
    texts = ["1.5 m", "Vitamin D", "both, or none"]
    forms = ["%s) ", "(%s) ", "(%s)", "%s. ", "%s: ", "[%s] ", "%s ) ", r"\textbf{(%s)}\ ", "%s - "]
    strings = [(separator.join(texts), "B") for separator in ("\n", " | ", "; ")]
    for form, labels, separator in itertools.product(
        forms, ("ABC", "abc", "123"), (" ", "\n", " , ", "; ")
    ):
        options = (form % label + text for label, text in zip(labels, texts, strict=True))
        strings.append((separator.join(options), labels[1]))
    for string, label in strings:
        for answer in (label, texts[1]):
            (row,) = data.load([{"question": "Q", "options": string, "answer": answer}])
            assert row["prompt"] == "Q\n\nA. 1.5 m\nB. Vitamin D\nC. both, or none", string
            assert row["answer"] == "B", string


@pytest.mark.parametrize(
    ("options", "shown"),
    [
        ("A. Vitamin B. B. Iron", "A. Vitamin B. B. Iron"),
        ("A) x B) y C) both A) and B)", "A) x B) y C) both A) and B)"),
        ("red, green, blue", "A. red\nB. green\nC. blue"),
        ([{"label": "A", "text": "x"}, {"label": "B", "text": "y"}], "A. x\nB. y"),
        (["x", "y", None], "A. x\nB. y"),
    ],
)
def test_awkward_options(options, shown):
    rows = [{"question": "Q", "choices": options, "answer": "B"}]
    assert first_prompt(rows) == first_prompt(data.load(rows)) == f"Q\n\n{shown}"


@pytest.mark.parametrize(
    ("column", "value"),
    [
        ("hint", "Add."),
        ("hypothesis", "It rains."),
        ("text", "A passage."),
        ("question_context", "A passage."),
        ("context", {"title": ["T"], "sentences": [["S"]]}),
        ("options", "slowly, and then quickly, never"),
        ("choices", [str(number) for number in range(30)]),
    ],
)
def test_a_column_that_cannot_be_placed_is_refused(column, value):
    rows = [{"question": "Q", column: value, "answer": "B"}]
    fix = f"row 1: the model won't see the column '{column}'.*data.template.*data.ignore_columns"
    with pytest.raises(RljaxError, match=fix):
        first_prompt(rows)
    with pytest.raises(RljaxError, match=fix):
        as_rows(rows, Columns())
    assert first_prompt(rows, ignore_columns=(f"other, {column}",)) == "Q"
    assert first_prompt(rows, template=f"{{prompt}} {{{column}}}") == f"Q {value}"


def test_a_template_that_leaves_out_the_joined_prompt_is_refused():
    rows = [{"question": "Q", "choices": ["x", "y"], "answer": "B"}]
    with pytest.raises(RljaxError, match="won't see the column 'choices'"):
        first_prompt(rows, template="Say: {question}")


def test_data_show_says_that_a_run_would_stop(tmp_path, capsys):
    command = ["data", "show", str(tiny.write_rows(tmp_path / "rows.jsonl", HINTED))]
    assert cli.main(command) == 0
    assert "A run would stop" in capsys.readouterr().err
    assert cli.main([*command, "--config.data.ignore_columns=hint"]) == 0
    assert "Warning" not in capsys.readouterr().err


def test_only_a_run_that_began_on_faulty_rows_resumes_on_them():
    (task,) = load_tasks(Config(), data=HINTED, eval_data=HINTED, resumes=True)
    assert "won't see the column 'hint'" in task.warnings[0]
    with_images = LAYOUTS / "images-column.jsonl"
    with pytest.raises(RljaxError, match="'images' is filled"):
        load_tasks(Config(), data=tiny.ROWS, eval_data=with_images, resumes=True)
    assert first_prompt(with_images, ignore_columns=("images",))


def test_a_cleaned_question_loads_without_its_options():
    rows = data.load([{"question": "What is 2 + 3? (A) 4 (B) 5 (C) 6", "answer": "B"}])
    kept, _ = cleaning.clean(rows, max_answer_chars=20)
    assert first_prompt(list(map(for_saving, kept))) == "What is 2 + 3?"


def multiple_choice_rows(options, *answers):
    return [{"question": "Q", "choices": options, "answer": answer} for answer in answers]


def rows_with_answers(*answers):
    return [{"question": "Q", "answer": answer} for answer in answers]


@pytest.mark.parametrize(
    ("rows", "setting", "answer"),
    [
        (multiple_choice_rows(["2", "7", "1"], 2), {"option_numbers": "text"}, "A"),
        (multiple_choice_rows(["2", "7", "1"], 2), {"option_numbers": "index"}, "C"),
        (multiple_choice_rows(["C", "Ca", "Co"], "C"), {"option_numbers": "text"}, "A"),
        (multiple_choice_rows(["C", "Ca", "Co"], "C"), {"option_numbers": "letter"}, "C"),
        (rows_with_answers("2,5 cm", "4"), {"decimal_comma": True}, "2.5 cm"),
        (rows_with_answers("3,14159"), {"decimal_comma": False}, "3,14159"),
    ],
)
def test_an_answer_with_two_readings_is_refused_until_a_setting_decides(rows, setting, answer):
    (field,) = setting
    for read in (first_prompt, data.load):
        with pytest.raises(RljaxError, match=rf"row 1 has .*Set data\.{field}"):
            read(rows)
    assert data.load(rows, **setting)[0]["answer"] == answer


@pytest.mark.parametrize(
    ("rows", "answer"),
    [
        (multiple_choice_rows(["C", "Ca", "Co"], "C", "Co"), "A"),
        (multiple_choice_rows(["C", "Ca", "Co"], "C", "B"), "C"),
        (multiple_choice_rows(["$x$", "$y^2$"], "y^2"), "B"),
        (rows_with_answers("2,5", "0.5"), "2,5"),
        (rows_with_answers("2,5", "1,-2"), "2,5"),
    ],
)
def test_the_other_rows_may_decide(rows, answer):
    with warnings.catch_warnings(action="ignore"):
        assert data.load(data.load(rows))[0]["answer"] == answer


def test_an_answer_that_no_option_matches_is_refused():
    with pytest.raises(RljaxError, match=r"row 2 has the answer 'z'.*no choice could be right"):
        first_prompt(multiple_choice_rows(["x", "y"], "x", "z"))
    assert first_prompt(
        multiple_choice_rows(["x", "y"], "B) y", "A, B", ["A", "B"], "So the answer is B.")
    )
    assert first_prompt(multiple_choice_rows(["x", "y"], "Neither, because z."), supervised=True)


def test_a_row_of_totals_is_refused():
    with pytest.raises(RljaxError, match="'Total', looks like a spreadsheet's totals"):
        first_prompt([*rows_with_answers("1", "2"), {"question": "Total", "answer": "3"}])
    assert (
        first_prompt([*rows_with_answers("1", "2"), {"question": "average", "answer": "moyenne"}])
        == "Q"
    )


def test_every_reward_is_evaluated_if_some_held_out_set_has_its_column():
    def by_answer(answer):
        return [None if value is None else 1 for value in answer]

    def by_tests(tests):
        return [None if value is None else 1 for value in tests]

    sets = {"code": [{"prompt": "Q", "tests": "assert f()"}], "math": rows_with_answers("1")}
    rows = [*sets["code"], *sets["math"]]
    (task,) = load_tasks(Config(), data=rows, eval_data=sets, rewards=[by_answer, by_tests])
    assert not task.skipped_in_eval


@pytest.mark.parametrize("form", ["answer%d", "option%d", "option_%d", "ending%d", "mc_answer%d"])
@pytest.mark.parametrize("first", [0, 1])
def test_numbered_options_are_all_shown(form, first):
    options = {form % number: text for number, text in enumerate("wxyz", first)}
    (row,) = data.load([{"question": "Q", "label": 0} | options])
    assert (row["prompt"], row["answer"]) == ("Q\n\nA. w\nB. x\nC. y\nD. z", "A")


def test_no_part_of_a_question_vanishes():
    row = {"question": "Q", "answer": "B"}
    for name in ("premises", "narrative", "schema", "dialogue"):
        assert first_prompt([row | {name: "Ann has 3"}]) == "Ann has 3\n\nQ"
    assert first_prompt([row | {"sol1": "x", "sol2": "y"}]) == "Q\n\nA. x\nB. y"
    unplaced = [{name: ["x", "y"]} for name in ("facts", "evidence", "candidates", "picks")]
    for cells in [*unplaced, {"picks": "['x', 'y']"}, {"alt1": "x", "alt2": "y"}]:
        first_column = next(iter(cells))
        with pytest.raises(RljaxError, match=f"won't see the column '{first_column}'"):
            first_prompt([row | cells])
    assert first_prompt([row | {"tags": ["x", "y"]}]) == "Q"
    assert first_prompt([row | {"question": "A) 1 B) 2", "steps": ["x", "y"]}])


@pytest.mark.parametrize("column", ["text", "context", "hint"])
@pytest.mark.parametrize("supervised", [False, True])
def test_a_column_may_repeat_the_prompt_and_the_answer(column, supervised):
    text = "### Instruction:\nAdd.\n\n### Input:\n1, 2\n\n### Response:\n3"
    rows = [{"instruction": "Add.", "input": "1, 2", "output": "3", column: text}]
    assert (
        first_prompt(rows, supervised=supervised) == first_prompt(data.load(rows)) == "Add.\n\n1, 2"
    )


@pytest.mark.parametrize("label", ["worksheet_03.pdf", "algebra", "Number theory", ["a.txt"]])
def test_a_label_is_no_passage(label):
    with pytest.warns(UserWarning, match="won't see the column 'document'.*label or a file name"):
        (row,) = data.load([{"question": "Q", "document": label, "answer": "1"}])
    assert row["prompt"] == "Q"


def test_a_short_passage_is_placed():
    for texts in (["x=3"], ["It rains."], ["下雨了"], ["Paris", "It is in Rome."]):
        rows = [{"question": "Q", "context": text, "answer": "1"} for text in texts]
        assert first_prompt(rows) == first_prompt(data.load(rows)) == f"{texts[0]}\n\nQ"


def test_math_notation_makes_a_comma_a_list():
    for other in (r"\frac{1}{2}", "(1,2)", "x^2"):
        with pytest.warns(UserWarning, match="such as 1,2 were read as lists"):
            assert data.load(rows_with_answers("1,2", other))[0]["answer"] == "1,2"
    with pytest.raises(RljaxError, match="has the answer '1,2'"):
        data.load(rows_with_answers("1,2", r"3,5\text{ cm}"))


def test_a_letter_answer_may_follow_a_prompt_that_was_joined_to_a_passage():
    (row,) = data.load([{"prompt": "Which grade?", "context": "Ann got a B.", "answer": "B"}])
    assert row["prompt"] == "Ann got a B.\n\nWhich grade?"
    assert row["original_prompt"] == "Which grade?"


def test_a_column_may_repeat_the_prompt_and_a_worked_answer():
    row = {"question": "Add 1 and 2.", "answer": "It is 3.\n#### 3"}
    row["hint"] = f"Question: {row['question']} Answer: {row['answer']}"
    assert first_prompt([row]) == "Add 1 and 2."
