import gzip
import json

import pytest

from rljax import RljaxError, data
from rljax.rewards import python_tests
from tests import tiny

MESSAGES = [{"role": "user", "content": "Q"}]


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
    assert row["prompt"] == "Q" and data.load([row]) == [row]
    assert python_tests(responses, [row["tests"]] * 2, unsafe_no_sandbox=True) == [1, 0]


def test_answers_stay_as_typed(tmp_path):
    answers = [0, 12.0, "1/2", "007", "NA", "1,250"]
    rows = data.load(
        tiny.write_rows(tmp_path / "a", [{"prompt": "Q", "answer": a} for a in answers])
    )
    assert repr([row["answer"] for row in rows]) == repr(answers)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_encodings_and_line_ends(tmp_path, encoding, pack):
    (tmp_path / "a").write_bytes(
        pack('{"prompt": "é\u2028"}\r\n\r\n{"prompt": "b"}'.encode(encoding))
    )
    assert data.load(tmp_path / "a") == [{"prompt": "é\u2028"}, {"prompt": "b"}]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"prompt": "a"}\n{"prompt": ', "line 2"),
        ('{"prompt": "a"}\n{"title": "a", "label": 1}', "line 2 has no prompt.*title, label"),
        ('{"prompt": " "}', "must be text"),
        ("\n", "no rows"),
    ],
)
def test_bad_files(tmp_path, text, message):
    (tmp_path / "a.jsonl").write_text(text)
    with pytest.raises(RljaxError, match=message):
        data.load(tmp_path / "a.jsonl")


def test_arithmetic_holds_out_whole_sums():
    def sums(source):
        rows = data.load(source)
        terms = [
            sorted(int(w) for w in r["prompt"].replace("?", "").split() if w.isdigit())
            for r in rows
        ]
        assert [str(sum(pair)) for pair in terms] == [row["answer"] for row in rows]
        return set(map(tuple, terms))

    assert len(sums("arithmetic:eval")) == 64
    assert not sums("arithmetic") & sums("arithmetic:eval")


def test_raw_gsm8k(public_data):
    rows = data.load(public_data / "gsm8k_train.jsonl")
    assert len(rows) == 2000 and rows[0]["answer"] == "72"
    assert all(row["answer"].lstrip("-").isdigit() for row in rows)
