"""CSV and TSV, as spreadsheets save them. Cells stay as typed, and an empty one is None."""

import csv
import io
import re
from collections.abc import Iterator, Sequence
from typing import Any

from rljax.data import rows as limits
from rljax.data.rows import Columns, Draft, Fault, Row, key
from rljax.errors import RljaxError

# CSV and TSV, as spreadsheets save them. Cells stay as typed, and an empty one is None.

_DELIMITERS = "\t,;|"  # With one column the first is taken, which leaves commas in the text alone.
_ESCAPED_CELL = re.compile(r'(?:^|\t)"[^"\t]*+(?:""[^"\t]*+)++"(?:\t|$)', re.MULTILINE)
_HEADER_LINES = 50
_TITLE_LINES = 2
_DECIMAL_COMMA = re.compile(r"\s*[-+]?(\d+,(?!\d{3}\b)|0,|\d{1,3}([. \u00a0]\d{3})+,)\d+[^\d,]*")


class InDecimalCommaColumn(str):
    """A cell of a table with semicolons, in a column where some number is written as 2,5."""


def read(text: str, name: str, columns: Columns) -> Iterator[tuple[str, Any]]:
    csv.field_size_limit(max(csv.field_size_limit(), limits.ROW_CHARACTERS))
    head = [line[: 2**16] for line in text[: 2**22].split("\n")[:_HEADER_LINES]]
    skipped, delimiter = _find_header(head, name, columns)
    body = text.split("\n", skipped)[-1]
    padded = all(
        cell[:1] in ("", " ")
        for line in head[skipped:][:2]
        for cell in _cells(line, delimiter)[1:2]
    )
    options: dict[str, Any] = {
        "delimiter": delimiter,
        "skipinitialspace": padded and delimiter != "\t",
    }
    try:
        (_, header), *rows = _rows(body, name, skipped, options)
    except RljaxError:
        # Much TSV has no quoting, and then a cell may begin with a quotation mark.
        is_quoted = '"' in head[skipped] or _ESCAPED_CELL.search(body)
        if delimiter != "\t" or "\t" not in head[skipped] or is_quoted:
            raise
        (_, header), *rows = _rows(body, name, skipped, options | {"quoting": csv.QUOTE_NONE})

    names = [cell.strip() for cell in header]
    while not names[-1]:
        names.pop()
    names = [cell or f"column_{number}" for number, cell in enumerate(names, 1)]
    if twice := [cell for cell in names if names.count(cell) > 1]:
        raise RljaxError(
            f"{name}, line {skipped + 1} has the column {twice[0]!r} twice. Rename one."
        )
    for index in (i for i, n in enumerate(names) if delimiter == ";" and key(n) in columns.answers):
        own = [cells for _, cells in rows if index < len(cells)]
        for cells in own if any(_DECIMAL_COMMA.fullmatch(cells[index]) for cells in own) else ():
            cells[index] = InDecimalCommaColumn(cells[index])
    for line, cells in rows:
        if cells == header or not "".join(cells).strip():
            continue
        if len(cells) < len(names) or "".join(cells[len(names) :]).strip():
            raise RljaxError(
                f"{name}, line {line} has {len(cells)} cell(s), but the header has {len(names)}. "
                f"Give every row all its cells, and put quotes around any that holds {delimiter!r}."
            )
        yield (
            f"{name}, line {line}",
            {n: cell or None for n, cell in zip(names, cells, strict=False)},
        )


def _rows(
    body: str, name: str, skipped: int, options: dict[str, Any]
) -> list[tuple[int, list[str]]]:
    """Each row, with the line on which it starts."""
    reader, rows, line = csv.reader(io.StringIO(body), strict=True, **options), [], skipped + 1
    try:
        for cells in reader:
            rows.append((line, cells))
            line = skipped + reader.line_num + 1
    except csv.Error as error:
        if "field limit" in str(error):
            raise limits.too_large(f"{name}, line {line}") from error
        raise RljaxError(
            f"{name}, line {line} has a quotation mark out of place ({error}). "
            'Put the whole cell in quotes, and write each " inside it as "".'
        ) from error
    return rows


def _cells(line: str, delimiter: str) -> list[str]:
    return next(csv.reader([line], delimiter=delimiter), [])


def _find_header(head: list[str], name: str, columns: Columns) -> tuple[int, str]:
    """The line and delimiter of the first that names a prompt column, unless that is a title."""
    lines = [(index, line) for index, line in enumerate(head) if line.strip(" " + _DELIMITERS)]
    found: list[tuple[int, int, int, str]] = []
    after_first = 0
    for index, line in lines:
        after_first += bool(found)
        if after_first > _TITLE_LINES or (found and line.count('"') % 2):
            break
        for delimiter in _DELIMITERS:
            cells = [key(cell.strip().strip('"')) for cell in _cells(line, delimiter)]
            if set(cells) & set(columns.prompts):
                known = len(set(cells) & {*columns.prompts, *columns.answers})
                found.append((known, len(cells), index, delimiter))
    if not found:
        rows = [_cells(line, delimiter) for _, line in lines[:5] for delimiter in _DELIMITERS]
        widest = max(rows, key=lambda cells: min(len(cells), 2), default=[])
        raise columns.no_prompt(name, [cell[:40] for cell in widest])
    return max(found, key=lambda x: (x[0], x[1] > 1, -x[2], x[1]))[2:]


# Answers such as 2,5: decimals in a European spreadsheet, and lists in a math data set.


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
