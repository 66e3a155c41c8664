"""`rljax data clean` and `rljax data profile`."""

import json

import pytest

from rljax import cli, data
from rljax.data import cleaning
from tests import tiny


def clean(question, answer, **options):
    """Returns the cleaned question and answer, or the reason for dropping them."""
    kept, dropped = cleaning.clean(
        [{"prompt": question, "answer": answer}], max_answer_chars=20, **options
    )
    return (kept[0]["prompt"], kept[0]["answer"]) if kept else dropped[0]["dropped_reason"]


def fake_judge(reply):
    """Returns a judge that answers with `reply(text of the last turn)`."""
    return lambda conversations: [reply(chat[-1]["content"]) for chat in conversations]


@pytest.mark.parametrize(
    ("question", "answer", "expected"),
    [
        ("What is 2 + 3?", 5, ("What is 2 + 3?", 5)),
        ("What is 0 × 3?", 0, ("What is 0 × 3?", 0)),
        ("Find x.", "We add up the two sides, so \\boxed{7}.", ("Find x.", "7")),
        ("Find x.", "It depends on a great many things", "reference too long"),
        ("How long?", "So the answer is 3 hours 20 minutes.", ("How long?", "3 hours 20 minutes")),
        ("Find x.", "\\boxed{2} and \\boxed{3}", "reference too long"),
        ("Which number is prime? A. 4 B. 5 C. 6", "B", "multiple choice"),
        ("2 + 3? $\\textbf{(A)}\\ 4\\qquad\\textbf{(B)}\\ 5$", "B", "multiple choice"),
        ("2 + 3?\nA. 3\nB. 4\nC. 5\nBox it.", "C", "multiple choice"),
        ("Find x.", None, "no reference"),
        ("How many are red? How many are blue?", "3", "several sub-questions"),
        ("Let x = 2. (a) Find 2x. (b) Find 3x.", "4, 6", "several sub-questions"),
        ("Let n be odd. Prove that n² is odd.", "QED", "proof"),
        ("True or false: 7 is prime.", "True", "true or false"),
        ("What is 2 + 3? (A) 4 (B) 5 (C) 6 (D) 7", "B", ("What is 2 + 3?", "5")),
        ("What is 2 + 3?\nA. 4\nB. 5\nC. 6", "5", ("What is 2 + 3?", "5")),
        ("Which of the following is prime? (A) 4 (B) 5 (C) 6", "B", "multiple choice"),
        ("What is 2 + 3? (A) 1 (B) 2 (C) none of the above", "C", "multiple choice"),
    ],
)
def test_rules_clean_a_question_or_drop_it(question, answer, expected):
    assert clean(question, answer) == expected


def test_ordinary_questions_are_kept(public_data):
    for name, min_share in (("gsm8k_train.jsonl", 0.99), ("math500_first_half.jsonl", 0.94)):
        rows = data.load(public_data / name)
        assert len(cleaning.clean(rows, max_answer_chars=50)[0]) >= min_share * len(rows)


def test_the_judge_catches_what_rules_miss():
    judge = fake_judge(
        lambda text: "yes" if "separate results" in text and " and " in text else "no"
    )
    assert clean("Find the sum and the product.", "5, 6", judge=judge) == "several sub-questions"
    assert clean("Find the sum.", "5", judge=judge) == ("Find the sum.", "5")


@pytest.mark.parametrize(
    ("reply", "expected"), [("12 cm.", ("Q", "12 cm")), ("13 cm", "reference too long")]
)
def test_the_judge_may_shorten_a_reference_but_not_invent_one(reply, expected):
    judge = fake_judge(lambda _: reply)
    assert clean("Q", "All in all the rod has 12 cm of length", judge=judge) == expected


@pytest.mark.parametrize(
    ("votes", "dropped"),
    [
        (["7", "So \\boxed{7.0}"], True),
        (["7", "8"], False),
        (["5", "5"], False),
        (["Hm", "Hm"], False),
        ([None, "7"], False),
    ],
)
def test_a_reference_is_outvoted_only_by_agreement(votes, dropped):
    voters = [fake_judge(lambda _, vote=vote: vote) for vote in votes]
    expected = "models agree against the reference" if dropped else ("Q", "5")
    assert clean("Q", "5", voters=voters) == expected


@pytest.fixture
def reward_flags(tmp_path):
    """Returns flags for a reward under which a row's first `solved` tries are right."""
    (tmp_path / "mine.py").write_text(
        "import pathlib\n"
        "def right(solved, completion_ids):\n"
        "    lengths = pathlib.Path(__file__).with_name(f'lengths{solved[0]}')\n"
        "    lengths.write_text(str([len(ids) for ids in completion_ids]))\n"
        "    return [index < solved[0] for index in range(len(solved))]\n"
    )
    return [f"--config.rewards={tmp_path}/mine.py:right", "--config.rollout.max_new_tokens=24"]


def test_profile_adds_pass_rates_and_reference_lengths(model, tmp_path, reward_flags):
    rows = [{"prompt": "a", "solved": count} for count in (0, 2, 8)]
    source = tiny.write_rows(tmp_path / "in.jsonl", rows)
    output = tmp_path / "out.jsonl"
    assert cli.main(["data", "profile", str(model), str(source), str(output), *reward_flags]) == 0
    profiled = data.load(output)
    lengths = json.loads((tmp_path / "lengths2").read_text())
    assert [row["pass_rate"] for row in profiled] == [0, 0.25, 1]
    assert [row["reference_length"] for row in profiled[:2]] == [None, sum(lengths[:2]) / 2]


def test_profile_reads_a_decimal_comma_once(model, tmp_path):
    (tmp_path / "mine.py").write_text(
        "def same(answer):\n    return [x == '1.250' for x in answer]"
    )
    source = tiny.write_rows(tmp_path / "in.jsonl", [{"prompt": "a", "answer": "1,250"}])
    arguments = [str(model), str(source), str(tmp_path / "out"), "--config.data.decimal_comma"]
    arguments += [f"--config.rewards={tmp_path}/mine.py:same", "--config.rollout.max_new_tokens=24"]
    assert cli.main(["data", "profile", *arguments]) == 0
    assert data.load(tmp_path / "out")[0]["pass_rate"] == 1


def test_clean_accounts_for_every_row_and_overwrites_nothing(model, tmp_path, reward_flags, capsys):
    questions = {"Prove it.": 0, "Easy?": 8, "Fair?": 7, "Mistaken?": 0}
    rows = [{"prompt": text, "answer": "5", "solved": count} for text, count in questions.items()]
    source = tiny.write_rows(tmp_path / "in.jsonl", rows)
    output = tmp_path / "out.jsonl"
    with tiny.judge_server(lambda request: "7" if "Mistaken" in request else "5") as (url, _):
        models = [f"--solver={model}", f"--voter=one@{url}", f"--voter=two@{url}"]
        assert cli.main(["data", "clean", str(source), str(output), *models, *reward_flags]) == 0
    assert data.load(output) == rows[2:3]
    assert data.load(source) == rows
    dropped = data.load(tmp_path / "out.dropped.jsonl")
    assert {row["dropped_row"]: row["dropped_reason"] for row in dropped} == {
        1: "proof",
        2: "solved every time",
        4: "models agree against the reference",
    }
    assert cli.main(["data", "clean", str(source), str(source)]) == 1
    assert "never overwritten" in capsys.readouterr().err
