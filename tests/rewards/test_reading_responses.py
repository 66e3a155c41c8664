"""What counts as a response's answer. The expected scores are model-labelled."""

import json
from pathlib import Path

import pytest

import rljax
from rljax import rewards
from rljax.rewards import math_answer, response_text
from tests import tiny

SCORES_FILE = Path(__file__).with_name("scores.jsonl")
SCORES = [json.loads(line) for line in SCORES_FILE.read_text().splitlines()]
# The end of a prompt whose chat template opens the thinking.
OPENED = "<|im_start|>assistant\n<think>\n"


def always_yes(conversations):
    return ["yes"] * len(conversations)


# A right answer for each reward, and the rest of its arguments.
REWARDS = {
    "math": (r"\boxed{68}", rewards.math_answer, {"answer": [68]}),
    "knights": ("Ann is a knave.", rewards.knights_and_knaves, {"answer": [{"Ann": "knave"}]}),
    "ifeval": (
        "No commas",
        rewards.ifeval,
        {"instruction_id_list": [["punctuation:no_comma"]], "kwargs": [None]},
    ),
    "code": (
        "```python\nx = 1\n```",
        rewards.python_tests,
        {"tests": ["assert x == 1"], "unsafe_no_sandbox": True},
    ),
    "rubrics": (
        "Fine.",
        rewards.rubrics,
        {"prompts": ["Q"], "rubrics": [["Is kind."]], "judge": always_yes},
    ),
    "verifier": (
        "It is so.",
        rewards.generative_verifier,
        {"prompts": ["Q"], "answer": [68], "judge": always_yes},
    ),
    "cosine": (
        "68",
        rewards.cosine_length,
        {"completion_ids": [[]], "answer": [68], "max_new_tokens": [9]},
    ),
}


@pytest.mark.parametrize("name", REWARDS)
@pytest.mark.parametrize(
    ("form", "prompt", "counts"),
    [
        ("{}", None, True),
        ("<think>a, b</think>\n{}", None, True),
        ("a, b</think>{}", OPENED, True),
        ("{}", "Reason in <think> tags.<|im_end|>\n<|im_start|>assistant\n", True),
        ("{}", OPENED + "\n</think>\n\n", True),
        ("<think>\n{}", None, False),
        ("Well. <think>\n{}", None, False),
        ("<think>\n{}\n</think>", None, False),
        ("<think>a</think><think>\n{}", None, False),
        ("{}", OPENED, False),
        ("{}", OPENED.rstrip() + "Okay, so", False),
        ("{}", OPENED + "Okay, so", False),
    ],
)
def test_only_what_follows_the_thinking_counts(name, form, prompt, counts):
    right, function, arguments = REWARDS[name]
    (score,) = function(completions=[form.format(right)], prompt_texts=[prompt], **arguments)
    assert (score == 1) == counts and score is not None


def test_a_reward_model_reads_no_thinking(tmp_path):
    model = rljax.RewardModel(tiny.write_reward_model(tmp_path))
    plain, thought, unfinished = model(["Q"] * 3, ["A", "x</think>A", "A"], [None, OPENED, OPENED])
    assert plain == thought > unfinished == 0


@pytest.mark.slow
def test_reasoning_gym_reads_no_thinking():
    row = rljax.data.load("reasoning-gym:chain_sum:eval")[0]
    columns = ([row[name]] * 2 for name in ("question", "metadata", "answer"))
    assert rewards.reasoning_gym([row["answer"]] * 2, *columns, [None, OPENED]) == [1, 0]


@pytest.mark.parametrize("row", SCORES, ids=lambda row: row["completion"][:40])
def test_known_scores(row):
    if "tests" in row:
        found = rewards.python_tests([row["completion"]], [row["tests"]], unsafe_no_sandbox=True)
    else:
        found = math_answer([row["completion"]], [row["answer"]])
    assert found == [row["expected"]]


@pytest.mark.parametrize(
    ("completion", "right", "wrong"),
    [
        ("The answer is 5 sqrt(2).", r"\sqrt{50}", 5),
        ("So the side is 5 sqrt(2) meters long.", r"5\sqrt2", 2),
        ("It comes to 3ab in all.", "3ab", 3),
        ("#### 6 xy", "6xy", 6),
        ("There are 7! ways.", 5040, 7),
        ("Answer: 2 pi", r"2\pi", 2),
        ("Answer: 3 ln(2)", r"\ln 8", 3),
        ("The answer is 4 x^2 for any input.", "4x^2", 4),
        ("The answer is negative 5.", -5, 5),
        ("It is 12cm long.", 12, 1),
        ("The answer is 5 m.", 5, 50),
        ("The answer is 44. I hope this answer is useful in your 3 tasks.", 44, 3),
        ("The answer is 4. But this answer is wrong, as it is 6.", 6, 4),
        ("The answer is B. I hope that my answer is helpful.", "B", "helpful"),
        (r"So $x = \boxed{4}$ or $x = \boxed{-6}$.", r"\boxed{-6} and \boxed{4}", -6),
        (r"\boxed{1}, \boxed{250}", "250, 1", 1250),
        (r"\boxed{1} \text{ or } \boxed{2}, or \boxed{3}", "1, 2, 3", "2, 3"),
        (r"\boxed{A} or \boxed{C}", "A, C", "C"),
        (r"\boxed{3}, so twice that is \boxed{6}", 6, "3, 6"),
        (r"\boxed{\text{(B) neon}}", "B", "C"),
        ("Answer: option C", "C", "A"),
        ("The answer is (C) 27.", "(C) 27", "(D) 27"),
        ("The answer is (C) 27.", 27, 28),
        ("The answer is 27.", r"\textbf{(C)}\ 27", r"\textbf{(C)}\ 28"),
        (r"\boxed{\textbf{(C) }12\text{ cm}}", 12, "D"),
        (r"\boxed{9.8\ \mathrm{m/s^2}}", 9.8, 98),
        (r"\boxed{-4^{\circ}\text{F}}", -4, 4),
        (r"\boxed{3\,\mathrm{kg}\cdot\mathrm{m}^{2}}", 3, 9),
        (r"\boxed{15元}", 15, 5),
        (r"\boxed{2.5 \cdot 10^{-3}}", "2.5e-3", "2.5e3"),
        (r"\boxed{4}", ["four", "4"], ["5", "6"]),
        (r"\boxed{ba}", "ab", "ac"),
    ],
)
def test_the_whole_answer_is_read(completion, right, wrong):
    assert math_answer([completion] * 2, [right, wrong]) == [1, 0]


@pytest.mark.parametrize(
    ("completion", "answer"),
    [
        ("The answer is A) iron or B) neon.", "A"),
        ("The answer is (A) (B)", "A"),
        ("The answer is A and C.", "A"),
        ("The answer is 5 squared.", 5),
        ("The answer is 3 over 4.", 3),
        ("The answer is the square root of 5.", 5),
        (r"\boxed{15\text{万}}", 15),
        (r"\boxed{5\mathbf{v}}", 5),
        (r"\boxed{6 xyz}", 6),
    ],
)
def test_a_part_of_the_answer_is_not_the_answer(completion, answer):
    assert math_answer([completion], [answer]) == [0]


def test_a_long_response_is_read_from_its_end():
    working = "Then 3 + 4 = 7, and the answer to that is $x$.\n" * 3000
    endings = ["So it is 68.", "Answer: 68\n" + "Done now. " * 9000, r"\boxed{68}" + working]
    assert math_answer([working + ending for ending in endings], [68] * 3) == [1, 1, 1]


@pytest.mark.parametrize(
    ("response", "tests"),
    [
        (
            "```python\nprint(input())\n```\n```\n$ python a.py < a.txt  # stdin\n```",
            [{"input": "1", "output": "1"}],
        ),
        (
            "```python\ndef test_dup(x): return x\n```",
            "from solution import test_dup\ndef test_a(): assert test_dup(1)",
        ),
    ],
)
def test_what_only_looks_like_a_solution_or_a_test_is_not_run(response, tests):
    assert rewards.python_tests([response], [tests], timeout=60) == [1]


@pytest.mark.parametrize(
    "tests", ["def test_a(): assert 0\ndef test_a(): assert 1", "async def test_a(): assert 1"]
)
def test_tests_that_pytest_would_pass_over_are_refused(tests):
    with pytest.raises(rljax.RljaxError, match="wouldn't run it"):
        rewards.python_tests(["a"], [tests])


@pytest.mark.parametrize(
    ("opening", "closing"), [("<|channel>thought\n", "<channel|>"), ("[THINK]", "[/THINK]")]
)
def test_gemmas_and_mistrals_thinking_is_no_answer(opening, closing):
    assert response_text.after_thinking(f"{opening}It is 5.{closing}It is 6.") == "It is 6."
    assert response_text.after_thinking(f"{opening}It is 5.") == ""
    assert response_text.after_thinking("It is 5.", f"model\n{opening}") == ""
    assert response_text.after_thinking("It is 5.", f"model\n{opening}{closing}") == "It is 5."


def test_the_text_of_messages_is_the_last_ones_content():
    messages = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]
    assert response_text.text_of("b") == response_text.text_of(messages) == "b"
