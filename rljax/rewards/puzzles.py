"""Rewards for puzzles: Knights and Knaves, and the tasks of reasoning-gym."""

import ast
import inspect
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from rljax.errors import RljaxError
from rljax.importing import import_extra
from rljax.rewards.math_extraction import last_box
from rljax.rewards.response_text import PromptTexts, texts_after_thinking

# "Ann is a knave" or "Ann: knave", but not "Ann is a knight or a knave".
_STATED_ROLE = re.compile(r"\b(\w+)(?: is an?|:) ((?i:knight|knave))\b(?! or\b|/)")
_ANSWER_TAGS = re.compile(r"<answer>((?:(?!<answer>).)*?)</answer>", re.DOTALL)
# Arithmetic on numbers, one-letter variables and the usual mathematical functions.
_FORMULA = re.compile(
    r"(?>(?:[\d\s+*/^()-]|\.(?=\d)"
    r"|(?<![A-Za-z])(?:[A-Za-z]|a?(?:sin|cos|tan)|exp|log|ln|sqrt|pi)(?![A-Za-z]))*)"
)


def knights_and_knaves(
    completions: Sequence[Any],
    answer: Sequence[Mapping[str, str]],
    prompt_texts: PromptTexts = None,
) -> list[float]:
    """Scores 1 if the last role that a response gives each person is the right one, else 0.

    An answer maps names to "knight" or "knave". Thinking isn't read.
    """
    scores = []
    for text, roles in zip(texts_after_thinking(completions, prompt_texts), answer, strict=True):
        check_roles(roles)
        statements = _STATED_ROLE.findall(text.replace("*", ""))
        last_roles = {name: role.lower() for name, role in statements}
        scores.append(float(all(last_roles.get(name) == role for name, role in roles.items())))
    return scores


def check_roles(answer: Any) -> None:
    """Raises RljaxError unless a row's answer maps names to "knight" or "knave"."""
    if (
        not isinstance(answer, Mapping)
        or not answer
        or not all(role in ("knight", "knave") for role in answer.values())
    ):
        raise RljaxError(f'The answer must map names to "knight" or "knave". Got {answer!r:.100}.')


def reasoning_gym(
    completions: Sequence[Any],
    question: Sequence[str],
    metadata: Sequence[Mapping[str, Any]],
    answer: Sequence[Any],
    prompt_texts: PromptTexts = None,
) -> list[float]:
    """Scores each response's answer from 0 to 1, with the scorer of the row's reasoning-gym task.

    That answer is in the last `<answer>` tags, or else the last box, or else is all that follows
    any reasoning. Some tasks evaluate it as Python, so one that could call a function, other
    than a formula's, scores 0. It needs the extra `reasoning-gym`.
    """
    gym = import_extra("reasoning-gym", "This reward")
    texts = texts_after_thinking(completions, prompt_texts)
    scores = []
    for text, row_question, reference, row_metadata in zip(
        texts, question, answer, metadata, strict=True
    ):
        tagged = _ANSWER_TAGS.findall(text)
        final = tagged[-1] if tagged else last_box(text) or text
        entry = {"question": row_question, "answer": reference, "metadata": row_metadata}
        scorer = gym.get_score_answer_fn(row_metadata["source_dataset"])
        calls_nothing = "(" not in final or _FORMULA.fullmatch(final) or _is_literal(final)
        is_safe = calls_nothing or not _evaluates_answers(scorer)
        scores.append(float(scorer(final.strip(), entry)) if is_safe and text else 0.0)
    return scores


def _evaluates_answers(scorer: Callable) -> bool:
    """Returns whether a task's scorer runs an answer as Python, judging by its source."""
    return bool(re.search(r"\b(eval|exec|parse_expr|sympify)\(", inspect.getsource(scorer)))


def _is_literal(text: str) -> bool:
    """Returns whether a text is a list or a tuple of Python literals."""
    try:
        return isinstance(ast.literal_eval(text.strip()), list | tuple)
    except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
        return False
