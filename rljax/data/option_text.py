"""Splits options that a data set gives as one string, such as "A) 21 B) 23 C) 25"."""

import re
from string import ascii_lowercase, ascii_uppercase
from typing import NamedTuple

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
