"""Multiple choice: the options go into the prompt, lettered, and the answer becomes a letter."""

import itertools
import re
from collections.abc import Mapping
from string import ascii_uppercase as LETTERS
from typing import Any, NamedTuple

from rljax.data import values
from rljax.data.draft import Draft
from rljax.data.option_text import split_options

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
    given = values.structure(given)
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
