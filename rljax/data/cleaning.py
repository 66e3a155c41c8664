"""UloRL's data cleaning. Rules go first, so that the models see only what is left."""

import contextlib
import re
from collections.abc import Callable, Iterator, Sequence
from functools import partial

from rljax.data.messages import as_turns
from rljax.data.multiple_choice import COLUMNS as OPTION_COLUMNS
from rljax.data.rows import PROMPTS, Row, key
from rljax.errors import RljaxError
from rljax.rewards import contract
from rljax.rewards.contract import after_thinking, text_of
from rljax.rewards.judges import Conversation, Judge, ask_yes_no, yes_no_question
from rljax.rewards.math_extraction import final_answer, last_box
from rljax.rewards.math_reward import math_answer

# UloRL's cleaning of one row: is it a single question with a short answer, or can it be one?

_PART_LABELS = (("a", "b"), ("i", "ii"), ("1", "2"))
_TASK_VERB = (
    r"find|compute|calculate|determine|show|prove|evaluate|solve|simplify|what|how|which|is"
)
_OPTION = re.compile(r"(?:(?<=\s)|^)(?:\\text(?:bf)?\{\s*)?(?:\(([A-F])\)|([A-F])[.):])(?:\s*\})?")
_OPTION_PADDING = re.compile(r"^(?:\s|\\ )+|(?:[\s,;]|\\q?quad|\\ )+$")
_NEEDS_OPTIONS = re.compile(
    r"\b(which|of the following|of these|below|options?|choices?|the above)\b", re.I
)
_PROOF = re.compile(
    r"(?:^|[.?!,:]\s+)(prove|show that|demonstrate that|give a proof)\b", re.I | re.M
)


_ANY_OPTIONS = re.compile(r"\(A\).*\(B\)", re.I | re.S)
_STATED = re.compile(r"(?:answer is|answer:|^A:)[ \t]*(.+?)\.?\s*\Z", re.I | re.M)


class Unusable(Exception):
    """The message is the reason for dropping the row."""


def cleaned(row: Row) -> Row:
    """The row as a short-answer question, with its reference cut down as far as rules can."""
    question, answer = text_of(row["prompt"]), row.get("answer")
    if _PROOF.search(question):
        raise Unusable("proof")
    if answer is None or not str(answer).strip():
        raise Unusable("no reference")
    if isinstance(answer, str):
        answer = _shortened(answer)
    word = re.sub(r"\\text\w*|[\s{}().*$]", "", str(answer))
    if word.lower() in ("true", "false", "yes", "no"):
        raise Unusable("true or false")
    stem, options = _split_options(question)
    if options:
        answer = options.get(word, answer if str(answer) in options.values() else None)
        if answer is None or _NEEDS_OPTIONS.search(f"{stem} {answer}"):
            raise Unusable("multiple choice")
    elif (
        row.get("choices")
        or row.get("options")
        or (word in list("ABCDEabcde") and _ANY_OPTIONS.search(question))
    ):
        raise Unusable("multiple choice")
    if _has_several_parts(stem):
        raise Unusable("several sub-questions")
    if not options:
        return row | {"answer": answer}
    prompt = (
        stem
        if isinstance(row["prompt"], str)
        else [*row["prompt"][:-1], row["prompt"][-1] | {"content": stem}]
    )
    # When the row is read again, its options would be put back, or be missed in its prompt.
    kept = {
        f"original_{name}" if _has_options(name, value) else name: value
        for name, value in row.items()
    }
    return kept | {"prompt": prompt, "answer": answer}


def _has_options(column: str, value: object) -> bool:
    """Returns whether a column holds options, alone or at the end of the question as it came."""
    if key(column) in OPTION_COLUMNS:
        return True
    is_question = key(column) in PROMPTS and column != "prompt" and isinstance(value, str)
    return is_question and _OPTION.search(str(value)) is not None


def _shortened(reference: str) -> str:
    """The only box, or all that follows "the answer is". Anything less sure is left whole."""
    boxes = {last_box("\\boxed" + part) for part in reference.split("\\boxed")[1:]}
    if boxes:
        return (len(boxes) == 1 and boxes.pop()) or reference.strip()
    return stated[1] if (stated := _STATED.search(reference)) else reference.strip()


def _split_options(question: str) -> tuple[str, dict[str, str]]:
    """The question without its closing list of three or more options, and those by letter."""
    marks = list(_OPTION.finditer(question))
    letters = "".join(mark[1] or mark[2] for mark in marks)
    run = re.search(r"ABC(D(EF?)?)?$", letters)
    if not run:
        return question, {}
    marks = marks[run.start() :]
    ends = [mark.start() for mark in marks[1:]] + [len(question)]
    texts = [
        _OPTION_PADDING.sub("", question[m.end() : end]) for m, end in zip(marks, ends, strict=True)
    ]
    if "\n" in texts[-1]:  # Text that follows the options can't be told from the last one.
        raise Unusable("multiple choice")
    if not all(texts) or "?" in texts[-1]:  # Points or people with such names, not options.
        return question, {}
    return question[: marks[0].start()].strip(), dict(zip(run[0], texts, strict=True))


def _has_several_parts(question: str) -> bool:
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


# UloRL's data cleaning. Rules go first, so that the models see only what is left.

_QUESTIONS_FOR_THE_JUDGE = {
    "several sub-questions": "Does the question ask for two or more separate results?",
    "proof": "Does the question ask for a proof?",
}


def clean(
    rows: Sequence[Row],
    *,
    max_answer_chars: int,
    judge: Judge | None = None,
    pass_rates: Callable[[list[Row]], list[float | None]] | None = None,
    voters: Sequence[Judge] = (),
) -> tuple[list[Row], list[Row]]:
    """The kept rows, and the dropped ones as they came, with their row number and reason."""
    kept: dict[int, Row] = {}
    reasons: dict[int, str] = {}
    for index, row in enumerate(rows):
        try:
            kept[index] = cleaned(row)
        except Unusable as fault:
            reasons[index] = str(fault)

    def drop(reason: str, test: Callable[[list[Row]], Sequence[bool | None]]) -> None:
        for index, fails in zip(list(kept), test(list(kept.values())) if kept else (), strict=True):
            if fails:
                reasons[index] = reason
                del kept[index]

    def too_long(row: Row) -> bool:
        return len(str(row["answer"])) > max_answer_chars

    if judge is not None:
        for reason, query in _QUESTIONS_FOR_THE_JUDGE.items():
            drop(reason, partial(_ask_about_questions, judge, query))
        _shorten_references([row for row in kept.values() if too_long(row)], judge)
    drop("reference too long", lambda left: list(map(too_long, left)))
    if pass_rates is not None:
        drop("solved every time", lambda left: [rate == 1 for rate in pass_rates(left)])
    if voters:
        drop("models agree against the reference", lambda left: _outvoted(left, voters))
    dropped = [
        rows[i] | {"dropped_row": i + 1, "dropped_reason": reasons[i]} for i in sorted(reasons)
    ]
    return list(kept.values()), dropped


@contextlib.contextmanager
def _expecting_answers() -> Iterator[None]:
    """Raises if a model answers none of several questions, or its rows would pass unchecked."""
    with contract.collecting() as tallies:
        yield
    tally = contract.total(tallies)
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


def _shorten_references(rows: list[Row], judge: Judge) -> None:
    request = "Question: {}\n\nSolution: {}\n\nCopy the solution's final answer, and nothing else."
    asked = [as_turns(request.format(text_of(row["prompt"]), row["answer"])) for row in rows]
    for row, reply in zip(rows, _ask(judge, asked) if asked else (), strict=True):
        short = after_thinking(reply or "").strip().rstrip(".")
        if short and short in str(row["answer"]):  # So the judge can't invent a reference.
            row["answer"] = short


def _outvoted(rows: list[Row], voters: Sequence[Judge]) -> list[bool]:
    conversations = [as_turns(row["prompt"]) for row in rows]
    replies = [
        [after_thinking(reply or "") for reply in _ask(voter, conversations)] for voter in voters
    ]
    verdicts = []
    for row, votes in zip(rows, zip(*replies, strict=True), strict=True):
        agreed = all(math_answer(votes, [final_answer(votes[0])] * len(votes)))
        verdicts.append(agreed and not any(math_answer(votes, [row["answer"]] * len(votes))))
    return verdicts
