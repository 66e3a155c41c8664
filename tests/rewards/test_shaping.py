"""The shaping rewards: length, repetition and the format of thinking."""

import math

import pytest

from rljax.errors import RljaxError
from rljax.rewards.shaping import cosine_length, length_reward, repetition, think_format


def tokens(*lengths):
    return [[7] * length for length in lengths]


def test_length_reward_is_flat_then_quadratic():
    assert length_reward(tokens(0, 100, 150, 200, 300), [100] * 5) == [1, 1, 0.75, 0, 0]


def test_length_reward_reads_gaps_and_text():
    assert length_reward(tokens(3, 3, 3, 3), [None, math.nan, "", "2"]) == [None, None, None, 0.75]


@pytest.mark.parametrize("reference", [0, -5, "long"])
def test_length_reward_rejects_a_bad_reference(reference):
    with pytest.raises(RljaxError, match="reference_length"):
        length_reward(tokens(3), [reference])


@pytest.mark.parametrize(("text", "sign"), [(r"\boxed{3}", 1), (r"\boxed{4}", -1)])
def test_cosine_length(text, sign):
    scores = cosine_length([text] * 5, tokens(0, 30, 45, 90, 120), ["3"] * 5, [90] * 5)
    assert scores == pytest.approx([sign * size for size in (1, 0.875, 0.75, 0.5, 0.5)])


def test_cosine_length_is_missing_without_a_reference():
    assert cosine_length([r"\boxed{3}"], tokens(5), [None], [90]) == [None]


def test_repetition_is_minus_the_share_of_repeated_ngrams():
    responses = [[], [1, 1, 1, 1], list(range(20)), [1, 2, 3, 4, 5] * 2, [7] * 104]
    assert repetition(responses) == pytest.approx([0, 0, 0, -1 / 6, -0.99])
    assert repetition([[1, 1, 2, 1]], n=1) == [-0.5]
    with pytest.raises(RljaxError, match="at least 1"):
        repetition(responses, n=0)


@pytest.mark.parametrize(
    ("text", "score"),
    [
        ("<think>a</think>4", 1),
        ("\n<think>\na\n</think>\n<answer>4</answer>\n", 1),
        ("4", 0),
        ("a</think>4", 0),
        ("<think>a", 0),
        ("<think> </think>4", 0),
        ("<think>a</think>\n", 0),
        ("So <think>a</think>4", 0),
        ("<think>a</think>4<think>b</think>5", 0),
        ("<think>a</think><answer>4", 0),
        ("<think>a</think><answer>4</answer> or 5", 0),
    ],
)
def test_think_format(text, score):
    assert think_format([text, [{"role": "assistant", "content": text}]]) == [score, score]


def test_think_format_allows_for_a_template_that_opens_the_tag():
    opened = "assistant\n<think>\n"
    mentioned = "Use <think> tags.\nassistant\n"
    responses = ["a</think>4", "<think>a</think>4"] * 2
    assert think_format(responses, [opened, opened, mentioned, mentioned]) == [1, 0, 0, 1]


def test_think_format_can_require_answer_tags():
    responses = ["<think>a</think>4", "<think>a</think><answer>4</answer>"]
    assert think_format(responses, require_answer_tags=True) == [0, 1]
