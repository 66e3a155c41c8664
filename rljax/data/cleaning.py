"""UloRL's data cleaning, which keeps single questions that have a short, checkable answer.

Rules run first, so that the judge, the solver and the voters see only the rows that are left.
"""

import contextlib
import re
from collections.abc import Callable, Iterator, Sequence
from functools import partial

from rljax.data import multiple_choice
from rljax.data.messages import as_turns
from rljax.data.rows import PROMPTS, Row, normalize_name
from rljax.errors import RljaxError
from rljax.rewards import contract
from rljax.rewards.judges import Conversation, Judge, ask_yes_no, yes_no_question
from rljax.rewards.math_extraction import final_answer, last_box
from rljax.rewards.math_reward import math_answer
from rljax.rewards.response_text import after_thinking, text_of

# Each reason for dropping a row, with the question that the judge answers about it.
_QUESTIONS_FOR_THE_JUDGE = {
    "several sub-questions": "Does the question ask for two or more separate results?",
    "proof": "Does the question ask for a proof?",
}

# The labels of a question's first two parts, and the words with which a part begins.
_PART_LABELS = (("a", "b"), ("i", "ii"), ("1", "2"))
_TASK_VERB = (
    r"find|compute|calculate|determine|show|prove|evaluate|solve|simplify|what|how|which|is"
)
# An option's label, such as "(A)", "B." or "\textbf{(C)}".
_OPTION_LABEL = re.compile(
    r"(?:(?<=\s)|^)(?:\\text(?:bf)?\{\s*)?(?:\(([A-F])\)|([A-F])[.):])(?:\s*\})?"
)
_OPTION_PADDING = re.compile(r"^(?:\s|\\ )+|(?:[\s,;]|\\q?quad|\\ )+$")
_NEEDS_OPTIONS = re.compile(
    r"\b(which|of the following|of these|below|options?|choices?|the above)\b", re.I
)
_ANY_OPTIONS = re.compile(r"\(A\).*\(B\)", re.I | re.S)
_PROOF = re.compile(
    r"(?:^|[.?!,:]\s+)(prove|show that|demonstrate that|give a proof)\b", re.I | re.M
)
_STATED_ANSWER = re.compile(r"(?:answer is|answer:|^A:)[ \t]*(.+?)\.?\s*\Z", re.I | re.M)


class _Unusable(Exception):
    """Raised by a rule to drop a row. The message is the row's `dropped_reason`."""


def clean(
    rows: Sequence[Row],
    *,
    max_answer_chars: int,
    judge: Judge | None = None,
    pass_rates: Callable[[list[Row]], list[float | None]] | None = None,
    voters: Sequence[Judge] = (),
) -> tuple[list[Row], list[Row]]:
    """Returns the rows that are kept, cleaned, and those that are dropped, as they came.

    A dropped row also has `dropped_row`, its number from 1, and `dropped_reason`.

    Args:
        rows: loaded rows.
        max_answer_chars: the length of the longest reference answer to keep.
        judge: a model that looks for proofs and sub-questions, and shortens long references.
        pass_rates: returns a solver's pass rate on each row. Rows with a rate of 1 are dropped.
        voters: models that answer each question. A row is dropped if they all agree on an answer
            that isn't its reference.
    """
    kept: dict[int, Row] = {}
    reasons: dict[int, str] = {}
    for index, row in enumerate(rows):
        try:
            kept[index] = _apply_rules(row)
        except _Unusable as error:
            reasons[index] = str(error)

    def drop(reason: str, should_drop: Callable[[list[Row]], Sequence[bool | None]]) -> None:
        if not kept:
            return
        verdicts = should_drop(list(kept.values()))
        for index, verdict in zip(list(kept), verdicts, strict=True):
            if verdict:
                reasons[index] = reason
                del kept[index]

    def is_too_long(row: Row) -> bool:
        return len(str(row["answer"])) > max_answer_chars

    if judge is not None:
        for reason, query in _QUESTIONS_FOR_THE_JUDGE.items():
            drop(reason, partial(_ask_about_questions, judge, query))
        _shorten_with_judge([row for row in kept.values() if is_too_long(row)], judge)
    drop("reference too long", lambda remaining: list(map(is_too_long, remaining)))
    if pass_rates is not None:
        drop("solved every time", lambda remaining: [rate == 1 for rate in pass_rates(remaining)])
    if voters:
        drop("models agree against the reference", partial(_are_outvoted, voters))
    dropped = [
        rows[index] | {"dropped_row": index + 1, "dropped_reason": reasons[index]}
        for index in sorted(reasons)
    ]
    return list(kept.values()), dropped


def _apply_rules(row: Row) -> Row:
    """Returns the row as one question with a short answer, or raises `_Unusable`."""
    question = text_of(row["prompt"])
    answer = row.get("answer")
    if _PROOF.search(question):
        raise _Unusable("proof")
    if answer is None or not str(answer).strip():
        raise _Unusable("no reference")
    if isinstance(answer, str):
        answer = _shorten_reference(answer)
    bare_answer = re.sub(r"\\text\w*|[\s{}().*$]", "", str(answer))
    if bare_answer.lower() in ("true", "false", "yes", "no"):
        raise _Unusable("true or false")

    stem, options = _split_off_options(question)
    if options:
        if bare_answer in options:
            answer = options[bare_answer]
        elif str(answer) not in options.values():
            raise _Unusable("multiple choice")
        if _NEEDS_OPTIONS.search(f"{stem} {answer}"):
            raise _Unusable("multiple choice")
    else:
        has_option_column = row.get("choices") or row.get("options")
        is_letter = bare_answer in list("ABCDEabcde")
        if has_option_column or (is_letter and _ANY_OPTIONS.search(question)):
            raise _Unusable("multiple choice")
    if _has_several_parts(stem):
        raise _Unusable("several sub-questions")

    if options:
        row = _without_options(row, stem)
    return row | {"answer": answer}


def _without_options(row: Row, stem: str) -> Row:
    """Returns a multiple-choice row that asks only `stem`, the question before its options."""
    prompt: str | list[Row] = stem
    if not isinstance(row["prompt"], str):
        *earlier_turns, last_turn = row["prompt"]
        prompt = [*earlier_turns, last_turn | {"content": stem}]
    # Under their old names, the next load would put the options back, or miss them in the prompt.
    renamed = {
        f"original_{name}" if _has_options(name, value) else name: value
        for name, value in row.items()
    }
    return renamed | {"prompt": prompt}


def _has_options(column: str, value: object) -> bool:
    """Returns whether a column holds options, alone or at the end of the question as it came."""
    if normalize_name(column) in multiple_choice.COLUMNS:
        return True
    is_question = (
        normalize_name(column) in PROMPTS and column != "prompt" and isinstance(value, str)
    )
    return is_question and _OPTION_LABEL.search(str(value)) is not None


def _shorten_reference(reference: str) -> str:
    """Returns a reference's only box, or what follows "the answer is", or else all of it."""
    boxes = {last_box("\\boxed" + part) for part in reference.split("\\boxed")[1:]}
    if len(boxes) == 1:
        return boxes.pop() or reference.strip()
    if not boxes and (stated := _STATED_ANSWER.search(reference)):
        return stated[1]
    return reference.strip()


def _split_off_options(question: str) -> tuple[str, dict[str, str]]:
    """Splits a question from its closing list of three or more options, returned by letter."""
    labels = list(_OPTION_LABEL.finditer(question))
    letters = "".join(label[1] or label[2] for label in labels)
    closing_letters = re.search(r"ABC(D(EF?)?)?$", letters)
    if not closing_letters:
        return question, {}
    labels = labels[closing_letters.start() :]
    ends = [label.start() for label in labels[1:]] + [len(question)]
    texts = [
        _OPTION_PADDING.sub("", question[label.end() : end])
        for label, end in zip(labels, ends, strict=True)
    ]
    if "\n" in texts[-1]:  # Text that follows the options can't be told from the last one.
        raise _Unusable("multiple choice")
    if not all(texts) or "?" in texts[-1]:  # The letters name points or people, not options.
        return question, {}
    stem = question[: labels[0].start()].strip()
    return stem, dict(zip(closing_letters[0], texts, strict=True))


def _has_several_parts(question: str) -> bool:
    """Returns whether a question has several question marks, or labelled parts that set tasks."""
    prose = re.sub(r'\$[^$]*\$|"[^"]*"', " ", question)
    if len(re.findall(r"\w\s*\?(?:\s|$)", prose)) > 1:
        return True
    return any(
        all(
            re.search(rf"(?:^|\s)\(?{label}[.)]\s+(?:{_TASK_VERB})\b", prose, re.I)
            for label in labels
        )
        for labels in _PART_LABELS
    )


@contextlib.contextmanager
def _expecting_answers() -> Iterator[None]:
    """Raises if a model answers none of several questions, since the rows would pass unchecked."""
    with contract.collect_judge_tallies() as tallies:
        yield
    tally = contract.sum_tallies(tallies)
    if not tally.answered and tally.unanswered > 1:
        raise RljaxError(f"A judge answered none of {tally.unanswered} questions. {tally.cause}")


@_expecting_answers()
def _ask(judge: Judge, conversations: list[Conversation]) -> list[str | None]:
    return judge(conversations)


@_expecting_answers()
def _ask_about_questions(judge: Judge, query: str, rows: list[Row]) -> list[bool | None]:
    return ask_yes_no(
        judge, [yes_no_question(query, question=text_of(row["prompt"])) for row in rows]
    )


def _shorten_with_judge(rows: list[Row], judge: Judge) -> None:
    """Replaces each row's reference with the final answer that the judge copies out of it."""
    if not rows:
        return
    request = "Question: {}\n\nSolution: {}\n\nCopy the solution's final answer, and nothing else."
    requests = [as_turns(request.format(text_of(row["prompt"]), row["answer"])) for row in rows]
    for row, reply in zip(rows, _ask(judge, requests), strict=True):
        short = after_thinking(reply or "").strip().rstrip(".")
        if short and short in str(row["answer"]):  # The judge mustn't invent a reference.
            row["answer"] = short


def _are_outvoted(voters: Sequence[Judge], rows: list[Row]) -> list[bool]:
    """Returns, for each row, whether all the voters give one answer and it isn't the reference."""
    conversations = [as_turns(row["prompt"]) for row in rows]
    replies = [
        [after_thinking(reply or "") for reply in _ask(voter, conversations)] for voter in voters
    ]
    verdicts = []
    for row, votes in zip(rows, zip(*replies, strict=True), strict=True):
        agreed = all(math_answer(votes, [final_answer(votes[0])] * len(votes)))
        verdicts.append(agreed and not any(math_answer(votes, [row["answer"]] * len(votes))))
    return verdicts
