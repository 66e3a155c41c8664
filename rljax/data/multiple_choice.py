"""Multiple choice: the options go into the prompt, lettered, and the answer becomes a letter.

`join_options` does the first, one row at a time. `letter_answers` does the second, once all rows
are read: an answer may be a letter, an option's text or an index, and one row often can't tell
which. So the whole file decides, and a file that leaves it open has a fault.
"""

import functools
import itertools
import re
from collections.abc import Callable, Mapping, Sequence
from string import ascii_lowercase, ascii_uppercase
from typing import Any, NamedTuple

from rljax.data.rows import Draft, Fault, Row, parse_nested
from rljax.errors import RljaxError
from rljax.rewards import math_text
from rljax.rewards.math_extraction import marked_answer

_LETTERS = ascii_uppercase
_NUMBERS = [str(number) for number in range(len(_LETTERS) + 1)]

# Options are all in one column, or have a column each, such as "A", "option_a" or "ending0".
_LIST_COLUMNS = ("choices", "options", "answer_choices", "answer_options", "endings")
_STEMS = ("option", "choice", "answer", "op", "ending", "sol", "mc_answer")
_OPTION_COLUMN_FORMS = ("{}", *(stem + suffix for stem in _STEMS for suffix in ("_{}", "{}")))
# A record with options has one of these.
COLUMNS = (*_LIST_COLUMNS, *(form.format(first) for form in _OPTION_COLUMN_FORMS for first in "a1"))

# For options in one string, such as "A) 21 B) 23 C) 25" or "red | blue".
_FIRST_LABEL = re.compile(
    r"(?P<before>\\text(?:bf)?\{ ?\(|[(\[（【]?) ?(?P<label>[Aa1])"
    r"(?P<after>\) ?\}| ?[)\]）】:：、]|\.(?!\d)|(?<=A)\.| [-–] )"
)
_LABEL_SEQUENCES = {"A": ascii_uppercase, "a": ascii_lowercase, "1": [str(n) for n in range(1, 27)]}
_PADDING = re.compile(r"^(?:\s|\\ )+|(?:[\s,;|]|\\q?quad|\\ )+$")
_SEPARATORS = ("\n", "\t", "|", ";")

# The values of data.option_numbers, as messages describe them.
_MEANINGS = {
    "index": "an index from 0",
    "text": "an option's text",
    "index_from_1": "an index from 1",
    "letter": "an option's letter",
}


class _Options(NamedTuple):
    columns: list[str]
    labels: list[str]  # Empty if the data set gives the options no labels.
    texts: list[Any]  # Empty if it can't be told where each option ends.


class Question(NamedTuple):
    """A row whose answer is yet to become a letter."""

    place: str
    row: Row
    options: list[str]
    answer_column: str

    @property
    def answer(self) -> str:
        given = self.row["answer"]
        is_wrapped = isinstance(given, list) and len(given) == 1
        return str(given[0] if is_wrapped else given).strip()


def join_options(draft: Draft) -> None:
    """Puts a row's options after its question, and keeps them for `letter_answers`."""
    options = _find_options(draft)
    is_readable = all(isinstance(text, str | int | float) for text in options.texts)
    if not 2 <= len(options.texts) <= len(_LETTERS) or not is_readable:
        _join_as_written(draft, options)
        return
    texts = _without_letters([str(text).strip() for text in options.texts])
    lines = "\n".join(f"{letter}. {text}" for letter, text in zip(_LETTERS, texts, strict=False))
    # The answer of a row that has been read before is a letter already.
    was_read = draft.prompt_column == "prompt" and f"\n\n{lines}" in draft.question
    if _are_in_question(texts, draft.question):
        draft.set_question(draft.question, *options.columns)
    else:
        draft.set_question(f"{draft.question}\n\n{lines}", *options.columns)

    answer = str(draft.answer).strip()
    if was_read and answer in list(_LETTERS[: len(texts)]):
        return
    is_text = draft.settings.option_numbers == "text" and answer in texts
    if answer in options.labels and not is_text:
        draft.answer = _LETTERS[options.labels.index(answer)]
    elif draft.answer is not None:
        draft.options = texts


def letter_answers(
    questions: Sequence[Question], option_numbers: str
) -> tuple[list[Fault], list[str]]:
    """Changes each row's answer to its letter, and returns the faults and the warnings.

    `option_numbers` is the setting data.option_numbers.
    """
    numbered = [question for question in questions if _is_number(question.answer)]
    others = [question for question in questions if not _is_number(question.answer)]
    faults, warnings = _letter_numeric_answers(numbered, option_numbers)
    return faults + _letter_text_answers(others, option_numbers), warnings


# Finding a row's options.


def _find_options(draft: Draft) -> _Options:
    column, given = draft.find_cell(*_LIST_COLUMNS)
    given = parse_nested(given)
    if isinstance(given, list | tuple) and len(given) == 1 and isinstance(given[0], str):
        given = given[0]
    if isinstance(given, str):
        labels, texts = _split_options(given, str(draft.answer).strip())
        return _Options([column], labels, texts)
    if isinstance(given, Mapping) and isinstance(given.get("text"), list):  # ARC's layout.
        return _Options([column], list(map(str, given.get("label") or ())), given["text"])
    if isinstance(given, Mapping) and all(len(str(label)) == 1 for label in given):
        filled = {str(label): text for label, text in given.items() if text is not None}
        return _Options([column], list(filled), list(filled.values()))
    if isinstance(given, list | tuple):
        return _from_list(column, list(given))
    return _from_separate_columns(draft)


def _from_list(column: str, items: list[Any]) -> _Options:
    while items and items[-1] is None:  # A table pads the rows that have fewer options.
        items.pop()
    if all(isinstance(item, Mapping) and {"label", "text"} <= item.keys() for item in items):
        labels = [str(item["label"]) for item in items]
        return _Options([column], labels, [item["text"] for item in items])
    return _Options([column], [], items)


def _from_separate_columns(draft: Draft) -> _Options:
    for form, labels in itertools.product(_OPTION_COLUMN_FORMS, (_LETTERS[:10], _NUMBERS)):
        if not any(form.format(label.lower()) in draft.names for label in labels[:2]):
            continue
        options = _Options([], [], [])
        for label in labels:
            column, text = draft.find_cell(form.format(label.lower()))
            if column:
                options.columns.append(column)
                options.labels.append(label)
                options.texts.append(text)
        if form == "{}":  # Columns called a and b are more often a sum's terms.
            are_options = len(options.columns) > 2 and "A" in options.columns
        else:
            are_options = len(options.columns) > 1
        if are_options:
            # Whether a numeric answer counts from 0 or from 1 is left to `letter_answers`.
            return options._replace(labels=[]) if labels is _NUMBERS else options
    return _Options([], [], [])


def _split_options(text: str, answer: str) -> tuple[list[str], list[str]]:
    """Splits one string of options into labels and texts, either of which may be empty."""
    text = text.strip()
    labels, texts = _split_at_labels(text)
    if labels:
        return labels, texts
    for separator in _SEPARATORS:
        if separator in text:
            return [], _split_at(separator, text)
    # A comma may also be inside an option, as in "1,000" or "slowly, then quickly".
    parts = _split_at(", " if ", " in text else ",", text)
    have_equal_word_counts = len({len(part.split()) for part in parts}) == 1
    if have_equal_word_counts or answer in parts:
        return [], parts
    return [], []


def _split_at(separator: str, text: str) -> list[str]:
    return [part.strip() for part in text.split(separator) if part.strip()]


def _split_at_labels(text: str) -> tuple[list[str], list[str]]:
    first = _FIRST_LABEL.match(text)
    if first is None:
        return [], []
    labels = [first["label"]]
    marks = [first]
    is_certain = True
    for label in _LABEL_SEQUENCES[first["label"]][1:]:
        found = _find_label(label, first, text, marks[-1].end())
        if not found:
            break
        # In "A. Vitamin B. B. Iron", the label B could be at either of two places.
        is_certain = is_certain and len(found) == 1
        labels.append(label)
        marks.append(found[0])
    if len(labels) < 2:
        return [], []
    ends = [mark.start() for mark in marks[1:]] + [len(text)]
    texts = [
        _PADDING.sub("", text[mark.end() : end]) for mark, end in zip(marks, ends, strict=True)
    ]
    if is_certain and all(texts):
        return labels, texts
    return labels, []


def _find_label(label: str, first: re.Match[str], text: str, start: int) -> list[re.Match[str]]:
    """Finds a label that is written like the first one. One that starts a line is preferred."""
    opening = re.escape(first["before"]) + " ?" if first["before"] else ""
    mark = opening + label + re.escape(first["after"])
    if label.isdigit() and first["after"] == ".":
        mark += r"(?!\d)"
    at_line_start = list(re.compile(rf"^[ \t]*{mark}", re.MULTILINE).finditer(text, start))
    boundary = "" if first["before"] else r"(?<![A-Za-z0-9(])"
    return at_line_start or list(re.compile(boundary + mark).finditer(text, start))


def _join_as_written(draft: Draft, options: _Options) -> None:
    """Joins a string of labelled options that can't be split, if the answer is a label in it."""
    if not options.labels or options.texts:
        return
    (column,) = options.columns
    labels = [label.upper() for label in options.labels]
    if draft.answer is None or str(draft.answer).strip("() .").upper() in labels:
        draft.append_to_question(str(draft.cells[column]).strip(), column)


def _without_letters(texts: list[str]) -> list[str]:
    """Removes the prefixes "A)", "B)" and so on, if every option starts with its letter."""
    pairs = zip(_LETTERS, texts, strict=False)
    if all(re.match(rf"\(?{letter} ?[).:]", text, re.IGNORECASE) for letter, text in pairs):
        return [re.sub(r"^\(?\w ?[).:]\s*", "", text) for text in texts]
    return texts


def _are_in_question(texts: list[str], question: str) -> bool:
    return all(
        text in question and re.search(rf"\b{letter}\W{{1,6}}{re.escape(text)}", question, re.I)
        for letter, text in zip(_LETTERS, texts, strict=False)
    )


# Reading the answers.


def _letter_numeric_answers(
    questions: Sequence[Question], option_numbers: str
) -> tuple[list[Fault], list[str]]:
    """Changes numeric answers to letters, by the first reading that fits all of them."""
    if not questions:
        return [], []
    readers: dict[str, Callable[[Question], int | None]] = {
        "index": _option_by_index,
        "text": _option_by_text,
        "index_from_1": functools.partial(_option_by_index, first=1),
    }
    if option_numbers in readers:
        readers = {option_numbers: readers[option_numbers]}
    readings = {name: _read_while_possible(read, questions) for name, read in readers.items()}
    fitting = {name: found for name, found in readings.items() if len(found) == len(questions)}
    if not fitting:
        # Name the row at which the reading that got furthest failed.
        question = questions[max(map(len, readings.values()))]
        raise RljaxError(
            f"{_describe(question)}. All the numbers must be options' texts, or all their "
            f"indices, as data.option_numbers ({option_numbers}) says."
        )
    chosen, indices = next(iter(fitting.items()))
    conflicting = [name for name in fitting if fitting[name] != indices]
    description = _describe(questions[0])
    for question, index in zip(questions, indices, strict=True):
        question.row.setdefault("original_answer", question.row["answer"])
        question.row["answer"] = _LETTERS[index]
    if not conflicting:
        return [], []
    if "text" in (chosen, *conflicting):
        return [_ambiguity_fault(description, [chosen, *conflicting])], []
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


def _letter_text_answers(questions: Sequence[Question], option_numbers: str) -> list[Fault]:
    """Changes the answers that aren't numbers to letters.

    An answer such as "C" among "C", "Ca" and "Co" is read as the file's other answers are.
    """
    faults: list[Fault] = []
    readings_used: set[str] = set()
    ambiguous: list[Question] = []
    for question in questions:
        as_letter = _option_by_letter(question)
        is_verbatim = question.answer in question.options
        as_text = _option_by_text(question) if as_letter is None or is_verbatim else None
        if as_letter is not None and as_text is not None and as_letter != as_text:
            ambiguous.append(question)
        elif as_letter is not None or as_text is not None:
            if as_letter != as_text:
                readings_used.add("letter" if as_text is None else "text")
            _set_letter(question, as_text if as_letter is None else as_letter)
        elif not faults and not _names_options(question):
            message = (
                f"{_describe(question)}, so no choice could be right. Correct or remove such "
                "rows. If that column holds no options, name it in data.ignore_columns."
            )
            faults.append(Fault("answer among no options", message))

    if option_numbers != "auto":
        readings_used = {"text" if option_numbers == "text" else "letter"}
    if ambiguous and len(readings_used) != 1:
        faults.append(_ambiguity_fault(_describe(ambiguous[0]), ["letter", "text"]))
    read = _option_by_text if readings_used == {"text"} else _option_by_letter
    for question in ambiguous:
        _set_letter(question, read(question))
    return faults


def _is_number(answer: str) -> bool:
    return re.fullmatch(r"\d{1,100}(\.0)?", answer) is not None


def _option_by_index(question: Question, first: int = 0) -> int | None:
    index = int(question.answer.removesuffix(".0")) - first
    return index if index in range(len(question.options)) else None


def _option_by_letter(question: Question) -> int | None:
    letters = list(_LETTERS[: len(question.options)])
    letter = question.answer.strip("()[]. ").upper()
    return letters.index(letter) if letter in letters else None


def _option_by_text(question: Question) -> int | None:
    """Returns the index of the option that is the answer, or of the only one that is like it."""
    if question.answer in question.options:
        return question.options.index(question.answer)
    normalizers: list[Callable[[str], str]] = [
        lambda text: text.casefold().removesuffix(".0"),
        lambda text: math_text.normalize_answer(text).casefold(),
    ]
    for normalize in normalizers:
        options = list(map(normalize, question.options))
        if options.count(normalize(question.answer)) == 1:
            return options.index(normalize(question.answer))
    return None


def _names_options(question: Question) -> bool:
    """Returns whether an answer that stays as it is names options, as "B) 23" and "A, C" do."""
    letters = _LETTERS[: len(question.options)]
    given: Any = question.row["answer"]
    if isinstance(given, list):
        allowed = {*letters, *question.options, *map(str, range(len(letters) + 1))}
        return all(str(item).strip() in allowed for item in given)
    final = math_text.normalize_answer(marked_answer(question.answer) or question.answer)
    letter, _ = math_text.split_option(final, any_case=True)
    if re.fullmatch(rf"(?:[{letters}](?:[ ,;]|and)*)+", letter or final):
        return True
    return final in map(math_text.normalize_answer, question.options)


def _set_letter(question: Question, index: int | None) -> None:
    assert index is not None
    row = question.row
    if question.answer_column == "answer" and row["answer"] != _LETTERS[index]:
        row.setdefault("original_answer", row["answer"])
    row["answer"] = _LETTERS[index]


def _describe(question: Question) -> str:
    return (
        f"{question.place} has the answer {question.answer!r:.80} for the options "
        f"{question.options!r:.200}"
    )


def _ambiguity_fault(description: str, readings: Sequence[str]) -> Fault:
    meanings = " or ".join(_MEANINGS[name] for name in readings)
    settings = " or ".join(map(repr, readings))
    message = (
        f"{description}. That may be {meanings}, and the other rows don't tell which. "
        f"Set data.option_numbers to {settings}."
    )
    return Fault("doubtful reading", message)
