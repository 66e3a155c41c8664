"""The math reward, `math_answer`: whether a response's final answer equals the reference.

`math_extraction` finds the final answer, `math_units` splits off its unit, and `math_text`
compares it as a number or as words. What that can't decide goes to `math_symbolic`, which runs
math-verify in a separate process (the grader), so that a comparison that hangs can be killed.
"""

import functools
import math
import numbers
import os
import re
import threading
from collections.abc import Callable, Sequence
from typing import Any

from rljax.errors import RljaxError
from rljax.rewards import math_text, math_units
from rljax.rewards.math_extraction import AnswerKind, find_answer, marked_answer
from rljax.rewards.math_units import Quantity
from rljax.rewards.response_text import PromptTexts, after_thinking, texts_after_thinking
from rljax.rewards.workers import CallFailed, Worker

COMPARISON_SECONDS = 3.0
_SPREADSHEET_ERRORS = ("#DIV/0!", "#N/A", "#NAME?", "#NULL!", "#NUM!", "#REF!", "#VALUE!")


def math_answer(
    completions: Sequence[Any], answer: Sequence[Any], prompt_texts: PromptTexts = None
) -> list[float | None]:
    """Scores 1 where a completion's final answer equals its reference, and 0 where it does not.

    Completions are strings or message lists. Only what follows their thinking is read, and
    `prompt_texts` tell whether the prompt opened that. A reference is a string, a number or a list
    of alternatives, and one that is None or empty gives None. Safe to call from any thread.

    Examples:
        >>> math_answer(["23 + 45 = 68", r"\\boxed{\\frac38}", "Six."], [68, "0.375", None])
        [1.0, 1.0, None]
    """
    if isinstance(completions, str) or isinstance(answer, str) or len(completions) != len(answer):
        raise RljaxError("math_answer takes a list of completions and a list of as many answers.")
    prompts = [None] * len(answer) if prompt_texts is None else prompt_texts
    texts = texts_after_thinking(completions, prompt_texts)
    scores: list[float | None] = []
    for text, row_answer, prompt in zip(texts, answer, prompts, strict=True):
        accepted = reference_texts(row_answer)
        if accepted:
            scores.append(float(any(_is_correct(text, correct, prompt) for correct in accepted)))
        else:
            scores.append(None)
    return scores


def alternatives(reference: Any) -> list[Any]:
    """Returns a row's reference as a list: its items if it has several, or else itself."""
    reference = reference.tolist() if hasattr(reference, "tolist") else reference
    return list(reference) if isinstance(reference, list | tuple) else [reference]


def reference_texts(reference: Any) -> list[str]:
    """Returns the normalized answers that count as right for a row, leaving out empty ones."""
    texts = map(_reference_text, alternatives(reference))
    return [text for text in texts if text]


def _reference_text(reference: Any) -> str:
    """Returns one reference's final answer, normalized, or "" if it has none."""
    if reference is None:
        return ""
    if isinstance(reference, float):  # Fifteen digits drop the noise in 0.1 + 0.2.
        return "" if math.isnan(reference) else f"{reference:.15g}"
    if not isinstance(reference, str | numbers.Number):
        raise RljaxError(
            f"A math answer must be a string, a number or a list of them, not {reference!r:.80}. "
            "Set `rewards` to one that suits this data."
        )
    text = after_thinking(str(reference))
    if text.strip() in _SPREADSHEET_ERRORS:  # The formula gave no answer, so the cell is empty.
        return ""
    if "####" in text and "\\boxed" not in text:
        return math_text.normalize_answer(text.rpartition("####")[2])
    return math_text.normalize_answer(marked_answer(text) or text)


def _is_correct(completion: str, reference: str, prompt: str | None = None) -> bool:
    """Returns whether a completion's final answer equals one normalized reference."""
    if letters := _multiple_option_letters(reference, prompt):
        chosen = math_text.option_letters(
            math_text.normalize_answer(find_answer(completion, "words").text)
        )
        if chosen:
            return sorted(chosen) == letters
    letter, option_text = math_text.split_option(reference)
    found = find_answer(completion, "option" if letter else _answer_kind(reference))
    given = math_text.normalize_answer(found.text)
    given_letter, given_text = math_text.split_option(given, any_case=bool(letter))
    if letter and given_letter:
        return letter == given_letter
    if letter and option_text:  # Such as "(D) 27", for which either part will do.
        return _is_correct(completion, math_text.normalize_answer(option_text))
    if given_letter and given_text:
        given = math_text.normalize_answer(given_text)
    return _equal_quantities(given, found.following, letter or reference)


def _multiple_option_letters(reference: str, prompt: str | None) -> list[str]:
    """Returns the sorted letters of a reference such as "AB", unless it is a segment or product."""
    letters = math_text.option_letters(reference)
    if len(letters) < 2:
        return []
    in_order = sorted(set(letters))
    if prompt:
        return in_order if math_text.lists_options(prompt) and len(in_order) == len(letters) else []
    return in_order if list(letters) == in_order and "(" not in reference else []


def _answer_kind(reference: str) -> AnswerKind:
    """Returns whether a reference is words or a value, which decides how answers are found."""
    value = math_units.split_unit(reference, is_reference=True).value
    return "words" if math_text.is_words(value) else "value"


def _equal_quantities(given: str, following: str, reference: str) -> bool:
    """Compares two normalized answers, either of which may have a unit.

    `following` is the rest of the given answer's sentence, which may hold its unit.
    """
    expected_time = math_units.time_of_day(reference)
    if expected_time and (actual_time := math_units.time_of_day(given, following)):
        return actual_time == expected_time
    actual = math_units.split_unit(given)
    expected = math_units.split_unit(reference, is_reference=True)
    if expected.unit_text and not _units_agree(actual, following, expected):
        return False
    if actual.unit_text and expected.unit_text:
        return _equal_values(actual.value, expected.value)
    if actual.may_be_variable or expected.may_be_variable:
        return _equal_values(given, reference)
    if _equal_values(actual.value, expected.value):
        return True
    # The letters may be variables after all, as in "2 N" beside "N + N".
    other = expected.value if actual.unit_text else actual.value
    letters = set(re.findall("[a-zA-Z]", actual.unit_text or expected.unit_text))
    has_those_letters = bool(letters) and letters <= set(re.sub(r"\\[a-zA-Z]+", "", other))
    return has_those_letters and _equal_values(given, reference)


def _units_agree(actual: Quantity, following: str, expected: Quantity) -> bool:
    """Returns False only if both answers have a known unit or a direction, and the two differ."""
    if math_units.directions_differ(f"{actual.unit_text} {following}", expected.unit_text):
        return False
    text = actual.unit_text
    if not text or following.startswith(("/", " per ")):
        text += following
    actual_unit = math_units.unit_at_start(text)
    expected_unit = math_units.unit_at_start(expected.unit_text)
    if actual_unit is None or expected_unit is None:
        return True
    return math_units.units_agree(actual_unit, expected_unit)


def _equal_values(given: str, reference: str) -> bool:
    """Compares two normalized answers as text or numbers if possible, and else symbolically."""
    if math_text.is_words(reference) and math_text.is_product(given, reference):
        return True
    verdict = math_text.compare_without_algebra(given, reference)
    return _equal_symbolically(given, reference) if verdict is None else verdict


@functools.lru_cache(maxsize=4096)  # The responses of a group often agree.
def _equal_symbolically(given: str, reference: str) -> bool:
    """Asks the grader process. A comparison that fails or times out counts as unequal."""
    grader, lock = _grader(os.getpid())
    with lock:
        try:
            grader.start()
        except CallFailed as failure:
            raise RljaxError(f"The math grader could not start: {failure}") from None
        try:
            return grader.call(given, reference, timeout=COMPARISON_SECONDS)
        except CallFailed:
            return False


@functools.cache
def _grader(process_id: int) -> tuple[Worker, threading.Lock]:
    """Returns this process's grader and its lock. A forked child gets another, by its id."""
    return Worker(_load_grader), threading.Lock()


def _load_grader() -> Callable[[str, str], bool]:
    """Sets up the grader's process, and returns its comparison function."""
    from rljax.rewards import math_symbolic

    math_symbolic.prepare_process()
    return math_symbolic.equal_symbolically
