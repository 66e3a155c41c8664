"""The reward for Knights and Knaves puzzles."""

import ast
import inspect
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from rljax.errors import RljaxError
from rljax.importing import import_extra
from rljax.rewards.contract import PromptTexts, answers
from rljax.rewards.math_extraction import last_box

# The reward for Knights and Knaves puzzles.


def knights_and_knaves(
    completions: Sequence[Any],
    answer: Sequence[Mapping[str, str]],
    prompt_texts: PromptTexts = None,
) -> list[float]:
    """1 if the last role that a response gives each person is the right one, else 0.

    An answer maps names to "knight" or "knave". Thinking isn't read.
    """
    scores = []
    for said, roles in zip(answers(completions, prompt_texts), answer, strict=True):
        check_roles(roles)
        text = said.replace("*", "")
        stated = re.findall(r"\b(\w+)(?: is an?|:) ((?i:knight|knave))\b(?! or\b|/)", text)
        last = {name: role.lower() for name, role in stated}
        scores.append(float(all(last.get(name) == role for name, role in roles.items())))
    return scores


def check_roles(answer: Any) -> None:
    if (
        not isinstance(answer, Mapping)
        or not answer
        or not all(role in ("knight", "knave") for role in answer.values())
    ):
        raise RljaxError(f'The answer must map names to "knight" or "knave". Got {answer!r:.100}.')


# The reward for reasoning-gym's tasks.

_FORMULA = re.compile(
    r"(?:[\d\s+*/^()-]|\.(?=\d)|(?<![A-Za-z])(?:[A-Za-z]|a?(?:sin|cos|tan)|exp|log|ln|sqrt|pi)(?![A-Za-z]))*+"
)


def reasoning_gym(
    completions: Sequence[Any],
    question: Sequence[str],
    metadata: Sequence[Mapping[str, Any]],
    answer: Sequence[Any],
    prompt_texts: PromptTexts = None,
) -> list[float]:
    """The score, from 0 to 1, that the row's own task gives the response's answer.

    That answer is in the last `<answer>` tags, or else the last box, or else is all that follows
    any reasoning. Some tasks evaluate it as Python, so one that could call a function, other
    than a formula's, scores 0. It needs the extra `reasoning-gym`.
    """
    gym, scores = import_extra("reasoning-gym", "This reward"), []
    texts = answers(completions, prompt_texts)
    for text, *row in zip(texts, question, answer, metadata, strict=True):
        tagged = re.findall(r"<answer>((?:(?!<answer>).)*?)</answer>", text, re.DOTALL)
        final = tagged[-1] if tagged else last_box(text) or text
        entry: dict[str, Any] = dict(zip(("question", "answer", "metadata"), row, strict=True))
        score = gym.get_score_answer_fn(entry["metadata"]["source_dataset"])
        calls_nothing = "(" not in final or _FORMULA.fullmatch(final) or _is_literal(final)
        is_safe = calls_nothing or not _runs_answers(score)
        scores.append(float(score(final.strip(), entry)) if is_safe and text else 0.0)
    return scores


def _runs_answers(score: Callable) -> bool:
    return bool(re.search(r"\b(eval|exec|parse_expr|sympify)\(", inspect.getsource(score)))


def _is_literal(text: str) -> bool:
    try:
        return isinstance(ast.literal_eval(text.strip()), list | tuple)
    except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
        return False
