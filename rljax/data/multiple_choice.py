"""Multiple choice: the options go into the prompt, lettered, and the answer becomes a letter."""

import functools
import itertools
import re
from collections.abc import Callable, Mapping, Sequence
from string import ascii_lowercase, ascii_uppercase
from string import ascii_uppercase as LETTERS
from typing import Any, NamedTuple

from rljax.data import rows
from rljax.data.rows import Draft, Fault, Row
from rljax.errors import RljaxError
from rljax.rewards import math_text
from rljax.rewards.math_extraction import marked_answer

# Splits options that a data set gives as one string, such as "A) 21 B) 23 C) 25".

_FIRST_LABEL = re.compile(
    r"(?P<before>\\text(?:bf)?\{ ?\(|[(\[（【]?) ?(?P<label>[Aa1])"
    r"(?P<after>\) ?\}| ?[)\]）】:：、]|\.(?!\d)|(?<=A)\.| [-–] )"
)
_SEQUENCES = {"A": ascii_uppercase, "a": ascii_lowercase, "1": [str(n) for n in range(1, 27)]}
_PADDING = re.compile(r"^(?:\s|\\ )+|(?:[\s,;|]|\\q?quad|\\ )+$")
_SEPARATORS = ("\n", "\t", "|", ";")


class SplitOptions(NamedTuple):
    labels: list[str]  # Empty if the string has none.
    texts: list[str]  # Empty if it can't be told where each option ends.


def split_options(text: str, answer: str) -> SplitOptions:
    """Splits at the options' labels, or else at a separator. The answer may confirm a comma."""
    text = text.strip()
    labelled = _split_at_labels(text)
    if labelled.labels:
        return labelled
    for separator in _SEPARATORS:
        if separator in text:
            return SplitOptions([], _split_at(separator, text))
    # A comma may also be inside an option, as in "1,000" or "slowly, then quickly".
    parts = _split_at(", " if ", " in text else ",", text)
    are_alike = len({len(part.split()) for part in parts}) == 1
    return SplitOptions([], parts if are_alike or answer in parts else [])


def _split_at(separator: str, text: str) -> list[str]:
    return [part.strip() for part in text.split(separator) if part.strip()]


def _split_at_labels(text: str) -> SplitOptions:
    first = _FIRST_LABEL.match(text)
    if first is None:
        return SplitOptions([], [])
    labels = [first["label"]]
    marks = [first]
    is_certain = True
    for label in _SEQUENCES[first["label"]][1:]:
        found = _find_label(label, first, text, marks[-1].end())
        if not found:
            break
        # In "A. Vitamin B. B. Iron", the label B could be at either of two places.
        is_certain = is_certain and len(found) == 1
        labels.append(label)
        marks.append(found[0])
    if len(labels) < 2:
        return SplitOptions([], [])
    ends = [mark.start() for mark in marks[1:]] + [len(text)]
    texts = [
        _PADDING.sub("", text[mark.end() : end]) for mark, end in zip(marks, ends, strict=True)
    ]
    return SplitOptions(labels, texts if is_certain and all(texts) else [])


def _find_label(label: str, first: re.Match[str], text: str, start: int) -> list[re.Match[str]]:
    """Finds a label that is written like the first one. One that starts a line is preferred."""
    mark = f"{re.escape(first['before'])}{' ?' if first['before'] else ''}{label}"
    mark += re.escape(first["after"])
    if label.isdigit() and first["after"] == ".":
        mark += r"(?!\d)"
    at_line_start = list(re.compile(rf"^[ \t]*{mark}", re.MULTILINE).finditer(text, start))
    boundary = "" if first["before"] else r"(?<![A-Za-z0-9(])"
    return at_line_start or list(re.compile(boundary + mark).finditer(text, start))


# Multiple choice: the options go into the prompt, lettered, and the answer becomes a letter.


LISTS = ("choices", "options", "answer_choices", "answer_options", "endings")
_STEMS = ("option", "choice", "answer", "op", "ending", "sol", "mc_answer")
_ONE_EACH = ("{}", *(stem + suffix for stem in _STEMS for suffix in ("_{}", "{}")))
_NUMBERS = [str(number) for number in range(len(LETTERS) + 1)]
# A record with options has one of these.
COLUMNS = (*LISTS, *(form.format(first) for form in _ONE_EACH for first in "a1"))


class _Options(NamedTuple):
    columns: list[str]
    labels: list[str]  # The data set's own, if it has any.
    texts: list[Any]


def join(draft: Draft) -> None:
    """Puts a row's options after its question, and notes them for `option_answers`."""
    options = _find(draft)
    is_readable = all(isinstance(text, str | int | float) for text in options.texts)
    if not 2 <= len(options.texts) <= len(LETTERS) or not is_readable:
        _join_as_written(draft, options)
        return
    texts = _without_letters([str(text).strip() for text in options.texts])
    lines = "\n".join(f"{letter}. {text}" for letter, text in zip(LETTERS, texts, strict=False))
    # The answer of a row that has been read before is a letter already.
    was_read = draft.prompt_column == "prompt" and f"\n\n{lines}" in draft.question
    if _are_in_question(texts, draft.question):
        draft.ask(draft.question, *options.columns)
    else:
        draft.ask(f"{draft.question}\n\n{lines}", *options.columns)

    answer = str(draft.answer).strip()
    if was_read and answer in list(LETTERS[: len(texts)]):
        return
    is_text = draft.settings.option_numbers == "text" and answer in texts
    if answer in options.labels and not is_text:
        draft.answer = LETTERS[options.labels.index(answer)]
    elif draft.answer is not None:
        draft.options = texts


def _join_as_written(draft: Draft, options: _Options) -> None:
    """Joins a string of labelled options that can't be split, if the answer is a label in it."""
    if not options.labels or options.texts:
        return
    (column,) = options.columns
    labels = [label.upper() for label in options.labels]
    if draft.answer is None or str(draft.answer).strip("() .").upper() in labels:
        draft.append(str(draft.cells[column]).strip(), column)


def _without_letters(texts: list[str]) -> list[str]:
    """Removes the letters that the texts start with, if each has its own."""
    pairs = zip(LETTERS, texts, strict=False)
    if all(re.match(rf"\(?{letter} ?[).:]", text, re.IGNORECASE) for letter, text in pairs):
        return [re.sub(r"^\(?\w ?[).:]\s*", "", text) for text in texts]
    return texts


def _are_in_question(texts: list[str], question: str) -> bool:
    return all(
        text in question and re.search(rf"\b{letter}\W{{1,6}}{re.escape(text)}", question, re.I)
        for letter, text in zip(LETTERS, texts, strict=False)
    )


def _find(draft: Draft) -> _Options:
    column, given = draft.get(*LISTS)
    given = rows.structure(given)
    if isinstance(given, list | tuple) and len(given) == 1 and isinstance(given[0], str):
        given = given[0]
    if isinstance(given, str):
        split = split_options(given, str(draft.answer).strip())
        return _Options([column], split.labels, split.texts)
    if isinstance(given, Mapping) and isinstance(given.get("text"), list):  # ARC's.
        return _Options([column], list(map(str, given.get("label") or ())), given["text"])
    if isinstance(given, Mapping) and all(len(str(label)) == 1 for label in given):
        filled = {str(label): text for label, text in given.items() if text is not None}
        return _Options([column], list(filled), list(filled.values()))
    if isinstance(given, list | tuple):
        return _from_list(column, list(given))
    return _from_a_column_each(draft)


def _from_list(column: str, items: list[Any]) -> _Options:
    while items and items[-1] is None:  # A table pads the rows that have fewer options.
        items.pop()
    if all(isinstance(item, Mapping) and {"label", "text"} <= item.keys() for item in items):
        labels = [str(item["label"]) for item in items]
        return _Options([column], labels, [item["text"] for item in items])
    return _Options([column], [], items)


def _from_a_column_each(draft: Draft) -> _Options:
    for form, labels in itertools.product(_ONE_EACH, (LETTERS[:10], _NUMBERS)):
        if not any(form.format(label.lower()) in draft.names for label in labels[:2]):
            continue
        found = {label: draft.get(form.format(label.lower())) for label in labels}
        filled = {label: cell for label, cell in found.items() if cell[0]}
        columns = [column for column, _ in filled.values()]
        # Columns called a and b are more often a sum's terms.
        are_options = len(filled) > 2 and "A" in columns if form == "{}" else len(filled) > 1
        if are_options:
            texts = [text for _, text in filled.values()]
            return _Options(columns, list(filled) if labels[0] == "A" else [], texts)
    return _Options([], [], [])


# Turns the answers to multiple-choice questions into letters.
#
# An answer may be a letter, an option's text or an index, and one row often can't tell which. So the
# whole file decides, and a file that leaves it open is a fault.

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
