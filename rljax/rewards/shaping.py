"""Shaping rewards: for a response's length, against repetition, and for the format of thinking."""

import math
import re
from array import array
from collections.abc import Sequence
from typing import Any

import numpy as np

from rljax.errors import RljaxError
from rljax.rewards.math_reward import math_answer
from rljax.rewards.response_text import PromptTexts, opens_thinking, text_of

_HASH_BASE = 0x9E3779B97F4A7C15
_TAG = re.compile(r"(</?(?:think|answer)>)")
_TAGGED_LAYOUT = ["<think>", "text", "</think>", "<answer>", "text", "</answer>"]
_PLAIN_LAYOUT = ["<think>", "text", "</think>", "text"]


def length_reward(
    completion_ids: Sequence[Sequence[int]], reference_length: Sequence[float | None]
) -> list[float | None]:
    """Rewards a response for staying within its prompt's reference length.

    For L tokens the score is 1 up to the reference length R, then max(0, 1 − ((L − R) / R)²).
    R is the starting model's mean length over its correct responses to the prompt; without one
    the reward is missing. After RDPO (arXiv 2605.13641); the exact quadratic is our choice.
    """
    scores: list[float | None] = []
    for ids, given in zip(completion_ids, reference_length, strict=True):
        reference = _reference_tokens(given)
        if reference is None:
            scores.append(None)
        else:
            excess = max(0.0, len(ids) - reference) / reference
            scores.append(max(0.0, 1 - excess**2))
    return scores


def cosine_length(
    completions: Sequence[Any],
    completion_ids: Sequence[Sequence[int]],
    answer: Sequence[Any],
    max_new_tokens: Sequence[int],
    prompt_texts: PromptTexts = None,
) -> list[float | None]:
    """Scores a response's correctness, scaled by its length.

    For L tokens the score is ±(0.75 + 0.25·cos(π·L / max_new_tokens)).
    Towards the limit a correct answer falls from 1 to 0.5, and a wrong one rises from −1 to −0.5.
    `math_answer` decides which it is. After GFPO (arXiv 2508.09726); the end points are our choice.
    """
    verdicts = math_answer(completions, answer, prompt_texts)
    scores: list[float | None] = []
    for correct, ids, limit in zip(verdicts, completion_ids, max_new_tokens, strict=True):
        magnitude = 0.75 + 0.25 * math.cos(math.pi * min(1.0, len(ids) / limit))
        if correct is None:
            scores.append(None)
        else:
            scores.append(magnitude if correct else -magnitude)
    return scores


def repetition(completion_ids: Sequence[Sequence[int]], *, n: int = 5) -> list[float]:
    """Penalises a response for the share of its token n-grams that repeat an earlier one.

    The score, in [−1, 0], is distinct n-grams / all n-grams − 1, or 0 below n tokens.
    After GFPO (arXiv 2508.09726), which penalises repeated 5-grams.
    """
    if n < 1:
        raise RljaxError(f"The repetition penalty needs n of at least 1. Got {n}.")
    return [_distinct_share(ids, n) - 1 if len(ids) >= n else 0.0 for ids in completion_ids]


def think_format(
    completions: Sequence[Any],
    prompt_texts: PromptTexts = None,
    *,
    require_answer_tags: bool = False,
) -> list[float]:
    """Scores 1 for `<think>reasoning</think>` followed by an answer, and 0 for anything else.

    Neither part may be blank, and no tag may repeat. The answer is plain text or
    `<answer>text</answer>`; `require_answer_tags` accepts only the second. Where the rendered
    prompt in `prompt_texts` ends in `<think>`, that is the response's opening tag.
    """
    layouts = [_TAGGED_LAYOUT] if require_answer_tags else [_TAGGED_LAYOUT, _PLAIN_LAYOUT]
    prompts = [None] * len(completions) if prompt_texts is None else prompt_texts
    scores = []
    for completion, prompt in zip(completions, prompts, strict=True):
        opening = "<think>" if opens_thinking(prompt) else ""
        pieces = _TAG.split(opening + text_of(completion))
        layout = [piece if _TAG.fullmatch(piece) else "text" for piece in pieces if piece.strip()]
        scores.append(float(layout in layouts))
    return scores


def _reference_tokens(value: Any) -> float | None:
    """Returns a row's reference length as a number, or None if the row has none."""
    # A CSV file holds numbers as text, and tables write a gap as "" or NaN.
    try:
        tokens = math.nan if value is None or value == "" else float(value)
    except (TypeError, ValueError):
        tokens = 0.0  # Refused below.
    if tokens <= 0:
        raise RljaxError(f"reference_length must be a positive number of tokens. Got {value!r}.")
    return None if math.isnan(tokens) else tokens


def _distinct_share(ids: Sequence[int], n: int) -> float:
    """Returns distinct n-grams / all n-grams, comparing them by a 64-bit hash."""
    # `array` converts a list faster than NumPy does.
    tokens = np.asarray(array("q", ids) if isinstance(ids, list) else ids).astype(np.uint64)
    hashes = np.zeros(len(tokens) - n + 1, np.uint64)
    for offset in range(n):
        hashes += tokens[offset : offset + len(hashes)]
        hashes *= _HASH_BASE
    hashes.sort()
    return (1 + int(np.count_nonzero(hashes[1:] != hashes[:-1]))) / len(hashes)
