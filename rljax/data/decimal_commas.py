"""Answers such as 2,5: decimals in a European spreadsheet, and lists in a math data set."""

import re
from collections.abc import Sequence

from rljax.data.draft import Draft, Row
from rljax.data.faults import Fault
from rljax.data.tables import InDecimalCommaColumn

_NUMBER_WITH_UNIT = re.compile(
    r"\s*(?P<number>[-+]?(\d{1,3}([. \u00a0\u202f]\d{3})+|\d+)(,\d+)?)(?P<unit>[^\d,]*)"
)
_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")
_DECIMAL_POINT = re.compile(r"(?<![\d.])(?:0?\.\d|\d+\.(?!\d{3}(?!\d))\d)")
_LIST = re.compile(r"\d, ?-\d|\d, \d|\d,\d{1,2},\d")
# A pair such as (1,2), or a formula with no decimal comma in it, marks a math data set.
_MATH = re.compile(
    r"[(\[]-?\d+,\d+[)\]]|\\\{|^(?!.*\d\{?,\}?\d).*(?:\\(?!text|mathrm)[a-z]|[xyn]\^)"
)


def read_answer(draft: Draft) -> None:
    """Writes the answer with a decimal point, if the setting or a file's semicolons call for it."""
    text = draft.answer
    if not isinstance(text, str):
        return
    stated = draft.settings.decimal_comma
    is_decimal = isinstance(text, InDecimalCommaColumn) if stated is None else stated
    found = _NUMBER_WITH_UNIT.fullmatch(text)
    draft.answer = str(text)
    if not found:
        return
    number = found["number"]
    if stated is None and "," in number and (is_decimal or not _THOUSANDS.fullmatch(number)):
        draft.comma_reading = "decimal" if is_decimal else "list"
        draft.comma_answer = str(text)
    if is_decimal:
        draft.answer = re.sub(r"[.\s]", "", number).replace(",", ".") + found["unit"].rstrip()


def is_settled(reading: str, rows: Sequence[Row]) -> bool:
    """Returns whether the other answers agree with reading 2,5 as a "decimal" or a "list"."""
    answers = (str(row.get("answer")) for row in rows)
    if reading == "decimal":
        return not any(map(_LIST.search, answers))
    return any(sign.search(answer) for answer in answers for sign in (_DECIMAL_POINT, _LIST, _MATH))


def warning(place: str, answer: str, reading: str) -> str:
    other_setting = "false" if reading == "decimal" else "true"
    return (
        f"{place}: answers such as {answer} were read as {reading}s, as the rest of the file "
        f"suggests. For the other reading, set data.decimal_comma to {other_setting}."
    )


def doubt(place: str, answer: str) -> Fault:
    message = (
        f"{place} has the answer {answer!r}, which may be a decimal or a list, and the other rows "
        "don't tell which. Set data.decimal_comma to true for decimals, or to false for lists."
    )
    return Fault("doubtful reading", message)
