"""Turns the answers to multiple-choice questions into letters.

An answer may be a letter, an option's text or an index, and one row often can't tell which. So the
whole file decides, and a file that leaves it open is a fault.
"""

import functools
import re
from collections.abc import Callable, Sequence
from string import ascii_uppercase as LETTERS
from typing import Any, NamedTuple

from rljax.data.draft import Row
from rljax.data.faults import Fault
from rljax.errors import RljaxError
from rljax.rewards import math_text
from rljax.rewards.math_extraction import marked_answer

_MEANINGS = {
    "index": "an index from 0",
    "text": "an option's text",
    "index_from_1": "an index from 1",
    "letter": "an option's letter",
}


class Question(NamedTuple):
    place: str
    row: Row
    options: list[str]
    answer_column: str

    @property
    def answer(self) -> str:
        given = self.row["answer"]
        is_wrapped = isinstance(given, list) and len(given) == 1
        return str(given[0] if is_wrapped else given).strip()


def letter_answers(questions: Sequence[Question], stated: str) -> tuple[list[Fault], list[str]]:
    """Changes each row's answer to its letter, and returns the faults and the warnings.

    `stated` is data.option_numbers.
    """
    numbered = [question for question in questions if _is_number(question.answer)]
    others = [question for question in questions if not _is_number(question.answer)]
    faults, warnings = _letter_numbers(numbered, stated) if numbered else ([], [])
    return faults + _letter_others(others, stated), warnings


def _is_number(answer: str) -> bool:
    return re.fullmatch(r"\d{1,100}(\.0)?", answer) is not None


def _by_index(question: Question, first: int = 0) -> int | None:
    index = int(question.answer.removesuffix(".0")) - first
    return index if index in range(len(question.options)) else None


def _by_letter(question: Question) -> int | None:
    letters = list(LETTERS[: len(question.options)])
    letter = question.answer.strip("()[]. ").upper()
    return letters.index(letter) if letter in letters else None


def _by_text(question: Question) -> int | None:
    """Returns the option that is the answer as written, or else the only one that is like it."""
    if question.answer in question.options:
        return question.options.index(question.answer)
    spellings: list[Callable[[str], str]] = [
        lambda text: text.casefold().removesuffix(".0"),
        lambda text: math_text.tidy(text).casefold(),
    ]
    for spelling in spellings:
        options = list(map(spelling, question.options))
        if options.count(spelling(question.answer)) == 1:
            return options.index(spelling(question.answer))
    return None


def _letter_numbers(questions: Sequence[Question], stated: str) -> tuple[list[Fault], list[str]]:
    readers: dict[str, Callable[[Question], int | None]] = {
        "index": _by_index,
        "text": _by_text,
        "index_from_1": functools.partial(_by_index, first=1),
    }
    if stated in readers:
        readers = {stated: readers[stated]}
    readings = {name: _read_while_possible(read, questions) for name, read in readers.items()}
    fitting = {name: found for name, found in readings.items() if len(found) == len(questions)}
    if not fitting:
        question = questions[max(map(len, readings.values()))]
        raise RljaxError(
            f"{_described(question)}. All the numbers must be options' texts, or all their "
            f"indices, as data.option_numbers ({stated}) says."
        )
    chosen, indices = next(iter(fitting.items()))
    rivals = [name for name in fitting if fitting[name] != indices]
    description = _described(questions[0])
    for question, index in zip(questions, indices, strict=True):
        question.row.setdefault("original_answer", question.row["answer"])
        question.row["answer"] = LETTERS[index]
    if not rivals:
        return [], []
    if "text" in (chosen, *rivals):
        return [_doubt(description, [chosen, *rivals])], []
    # Indices usually start at 0, as in MMLU, and only a tiny file fits both ways of counting.
    return [], [
        f"{description}. Such numbers were read as counting from 0. If they count from 1, set "
        "data.option_numbers to 'index_from_1'."
    ]


def _read_while_possible(
    read: Callable[[Question], int | None], questions: Sequence[Question]
) -> list[int]:
    """Returns each answer's index among its options, up to the first answer that has none."""
    indices = []
    for question in questions:
        if (index := read(question)) is None:
            break
        indices.append(index)
    return indices


def _letter_others(questions: Sequence[Question], stated: str) -> list[Fault]:
    """An answer such as "C" among "C", "Ca" and "Co" is read as the file's other answers are."""
    faults: list[Fault] = []
    readings_used: set[str] = set()
    ambiguous: list[Question] = []
    for question in questions:
        as_letter = _by_letter(question)
        is_verbatim = question.answer in question.options
        as_text = _by_text(question) if as_letter is None or is_verbatim else None
        if as_letter is not None and as_text is not None and as_letter != as_text:
            ambiguous.append(question)
        elif as_letter is not None or as_text is not None:
            if as_letter != as_text:
                readings_used.add("letter" if as_text is None else "text")
            _set_letter(question, as_text if as_letter is None else as_letter)
        elif not faults and not _names_options(question):
            message = (
                f"{_described(question)}, so no choice could be right. Correct or remove such "
                "rows. If that column holds no options, name it in data.ignore_columns."
            )
            faults.append(Fault("answer among no options", message))

    if stated != "auto":
        readings_used = {"text" if stated == "text" else "letter"}
    if ambiguous and len(readings_used) != 1:
        faults.append(_doubt(_described(ambiguous[0]), ["letter", "text"]))
    read = _by_text if readings_used == {"text"} else _by_letter
    for question in ambiguous:
        _set_letter(question, read(question))
    return faults


def _names_options(question: Question) -> bool:
    """Returns whether an answer that stays as it is names options, as "B) 23" and "A, C" do."""
    letters = LETTERS[: len(question.options)]
    given: Any = question.row["answer"]
    if isinstance(given, list):
        allowed = {*letters, *question.options, *map(str, range(len(letters) + 1))}
        return all(str(item).strip() in allowed for item in given)
    final = math_text.tidy(marked_answer(question.answer) or question.answer)
    letter, _ = math_text.split_option(final, any_case=True)
    if re.fullmatch(rf"(?:[{letters}](?:[ ,;]|and)*)+", letter or final):
        return True
    return final in map(math_text.tidy, question.options)


def _set_letter(question: Question, index: int | None) -> None:
    assert index is not None
    row = question.row
    if question.answer_column == "answer" and row["answer"] != LETTERS[index]:
        row.setdefault("original_answer", row["answer"])
    row["answer"] = LETTERS[index]


def _described(question: Question) -> str:
    return (
        f"{question.place} has the answer {question.answer!r:.80} for the options "
        f"{question.options!r:.200}"
    )


def _doubt(description: str, readings: Sequence[str]) -> Fault:
    meanings = " or ".join(_MEANINGS[name] for name in readings)
    settings = " or ".join(map(repr, readings))
    message = (
        f"{description}. That may be {meanings}, and the other rows don't tell which. "
        f"Set data.option_numbers to {settings}."
    )
    return Fault("doubtful reading", message)
