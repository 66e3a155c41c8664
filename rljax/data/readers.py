"""Finds data files and reads their records. The content decides the format, not the extension.

Each record comes with its place, such as "train.csv, line 7", for messages. The last two sections
remove the nulls that Arrow adds to nested records, and read CSV and TSV.
"""

import csv
import glob
import gzip
import io
import json
import os
import re
import sys
import zlib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import chardet

from rljax.data.messages import function_fields, is_conversation
from rljax.data.rows import (
    MAX_ROW_CHARACTERS,
    Columns,
    check_limits_before_parsing,
    normalize_name,
    too_deep_error,
    too_large_error,
)
from rljax.errors import RljaxError

Records = Iterator[tuple[str, Any]]  # Pairs of a place and a record.

# The files in a folder that hold no rows, and the names of held-out splits.
_NOT_DATA = re.compile(
    r"[._~]|.*\.dropped\.jsonl$|"
    r"(readme|licen[cs]e)\b|(dataset_infos?|state)\.json$|.*\.(md|py|ya?ml|ipynb)$",
    re.I,
)
_HELD_OUT = re.compile(r"(?<![a-z])(test(ing)?|val(id(ation)?)?|dev|eval)(?![a-z])")

_LARGEST_EXPANSION = 250  # Text compresses about fivefold.
# The first bytes of formats that can't be read.
_NOT_TEXT = {
    b"PK\x03\x04": "a zip archive or an Excel workbook",
    b"\xd0\xcf\x11\xe0": "an Excel workbook",
    b"\x28\xb5\x2f\xfd": "compressed with zstd",
    b"BZh91AY": "compressed with bzip2",
    b"\xfd7zXZ": "compressed with xz",
    **{b"\x80" + bytes([version]): "a pickle, which is never loaded" for version in range(2, 6)},
}
# Of these only Windows-1252 is read. The others let chardet say that a file is something else.
_CODE_PAGES = ("cp1252", "cp1250", "cp1251", "gb18030", "cp932")

# White space and comment lines.
_BETWEEN_VALUES = re.compile(r"(?>(?:\s++|(?:#|//)[^\n]*+)*)")
_OPENS_AS_JSON = re.compile(_BETWEEN_VALUES.pattern + r'(\{|\[\s*[\[\]{"])')

_TEMPLATE_COLUMNS = ("tools", "functions", "template_kwargs", "chat_template_kwargs")
_ALL_FIELDS = "all"
# Where a value has padding: by field for a struct, `_ALL_FIELDS` if unknown, or None for nowhere.
_Layout = dict[str, Any] | str | None

# The tab is first, so that a table of one column keeps the commas in its text.
_DELIMITERS = "\t,;|"
_HEADER_LINES = 50  # The header is looked for in this many lines.
_TITLE_LINES = 2  # A title such as "Problem" looks like a header, so this many more are tried.
# A quoted TSV cell that has doubled quotation marks inside.
_ESCAPED_CELL = re.compile(r'(?:^|\t)"[^"\t]*+(?>(?:""[^"\t]*+)+)"(?:\t|$)', re.MULTILINE)

# A number such as 2,5 or 1.250,75, as a European spreadsheet writes it.
_DECIMAL_COMMA = re.compile(r"\s*[-+]?(\d+,(?!\d{3}\b)|0,|\d{1,3}([. \u00a0]\d{3})+,)\d+[^\d,]*")


def read_records(path: Path, columns: Columns) -> Records:
    """Returns the records of a JSON Lines, JSON, CSV, TSV or Parquet file, gzipped or not."""
    name = str(path)
    try:
        content = _decompress(path.read_bytes(), name)
    except OSError as error:
        raise RljaxError(f"Can't read {name}: {error.strerror}.") from error
    if content.startswith(b"PAR1"):
        return _read_parquet(content, name)
    text = _decode(content, name)
    if text.startswith("```"):
        raise RljaxError(f"{name} begins with a Markdown fence. Delete the lines with ```.")
    if _OPENS_AS_JSON.match(text) or not text.strip():
        return _read_json(text, name, columns)
    return _read_table(text, name, columns)


def find_files(source: str) -> list[Path]:
    """Returns the files that a path, a folder or a glob names, with part 2 before part 10."""
    path = Path(os.path.expanduser(source))
    if os.path.isdir(path):
        inside = (file.relative_to(path) for file in path.rglob("*") if file.is_file())
        names = [name for name in inside if not any(map(_NOT_DATA.match, name.parts))]
        held_out = [name for name in names if _HELD_OUT.search(str(name).lower())]
        if 0 < len(held_out) < len(names):
            raise RljaxError(
                f"{source} holds several splits, which would be mixed. "
                "Name one split's file or folder, or a glob of its files."
            )
        found = [path / name for name in names]
    elif os.path.exists(path):
        return [path]
    else:
        found = list(map(Path, glob.glob(str(path), recursive=True)))
    return sorted(filter(Path.is_file, found), key=_natural_order)


def _natural_order(path: Path) -> list[str | int]:
    parts = re.split(r"(\d+)", str(path))  # Text and numbers alternate.
    return [int(part) if index % 2 else part for index, part in enumerate(parts)]


def _decompress(content: bytes, name: str) -> bytes:
    """Unpacks gzip, up to a limit on its growth. Other content is returned as it is."""
    if not content.startswith(b"\x1f\x8b"):
        return content
    max_size = max(_LARGEST_EXPANSION * len(content), 2**28)
    parts = []
    try:
        with gzip.open(io.BytesIO(content)) as file:
            while part := file.read(2**24):
                if file.tell() > max_size:
                    raise RljaxError(
                        f"{name} grows over {_LARGEST_EXPANSION} times when unpacked. "
                        "Unpack it yourself."
                    )
                parts.append(part)
    except (OSError, EOFError, zlib.error) as error:
        raise RljaxError(f"{name} is a damaged gzip file ({error}). Copy it again.") from error
    return b"".join(parts)


def _decode(content: bytes, name: str) -> str:
    """Returns a file's text, with every line ending as a plain newline."""
    for start, kind in _NOT_TEXT.items():
        if content.startswith(start):
            raise RljaxError(f"{name} is {kind}. Save the rows as JSON Lines, CSV or Parquet.")
    # chardet alone mistakes the byte order of some UTF-16, and gives up on control characters.
    unicode = json.detect_encoding(content)
    detected = chardet.detect(
        content,
        max_bytes=sys.maxsize,  # The first byte that isn't ASCII may come late.
        include_encodings=(unicode, *_CODE_PAGES),
    )
    encoding = detected["encoding"] or unicode
    try:
        text = content.decode(encoding)
    except UnicodeDecodeError as error:
        raise RljaxError(
            f"{name} looks like {encoding}, but byte {error.start:,} isn't valid in that encoding. "
            "Save it as UTF-8."
        ) from error
    if not text.isascii() and not encoding.lower().startswith("utf"):
        _check_is_plainly_windows_1252(content, text, name)
    if "\0" in text[:4096]:
        raise RljaxError(f"{name} isn't text. Save the rows as JSON Lines, CSV or Parquet.")
    # A mark also opens each of several files that were joined into one.
    return text.lstrip("\ufeff").replace("\r\n", "\n").replace("\r", "\n").replace("\n\ufeff", "\n")


def _check_is_plainly_windows_1252(content: bytes, text: str, name: str) -> None:
    """Refuses a file that mixes encodings or has another code page, since a guess may be wrong."""
    has_utf8_characters = not content.decode("utf-8", "ignore").isascii()
    if has_utf8_characters or text != content.decode("cp1252", "replace"):
        line = content.decode("utf-8", "replace").partition("\ufffd")[0].count("\n") + 1
        raise RljaxError(
            f"{name}, line {line} has bytes that aren't UTF-8, and the file isn't plainly "
            "Windows-1252 either. Save it as UTF-8."
        )


def _read_parquet(content: bytes, name: str) -> Records:
    import pyarrow
    import pyarrow.parquet

    try:
        file = pyarrow.parquet.ParquetFile(pyarrow.BufferReader(content))
        records = (record for batch in file.iter_batches(4096) for record in batch.to_pylist())
        yield from numbered(_as_arrow_records(records, file.schema_arrow), name)
    except (pyarrow.ArrowException, OSError, ValueError) as error:
        raise RljaxError(f"{name} is a damaged Parquet file ({error}). Copy it again.") from error


def _read_json(text: str, name: str, columns: Columns) -> Records:
    """Reads one JSON value after another, which covers both JSON Lines and a single document."""
    check_limits_before_parsing(text, name, columns.prompts)
    decoder = json.JSONDecoder(object_pairs_hook=_dict_without_repeats)
    start = _next_value_start(text, 0)
    line = 1 + text.count("\n", 0, start)
    is_first = True
    while start < len(text):
        place = f"{name}, line {line}"
        try:
            value, end = decoder.raw_decode(text, start)
        except RecursionError:
            raise too_deep_error(place) from None
        except ValueError as error:
            error_line = getattr(error, "lineno", line)
            where = f", seen on line {error_line}" if error_line != line else ""
            raise RljaxError(
                f"{place} isn't valid JSON ({getattr(error, 'msg', error)}{where}). A row is an "
                'object, such as {"prompt": "What is 2 + 3?", "answer": "5"}.'
            ) from error

        is_whole_file = is_first and not text[end : end + 4096].strip()
        records = _records_in_document(value, place, columns) if is_whole_file else None
        if records is None:
            yield place, value
        else:
            yield from numbered(records, name)

        next_start = _next_value_start(text, end)
        line += text.count("\n", start, next_start)
        start = next_start
        is_first = False


def _next_value_start(text: str, position: int) -> int:
    gap = _BETWEEN_VALUES.match(text, position)
    assert gap is not None  # The pattern also matches an empty gap.
    return gap.end()


def _dict_without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Builds a JSON object, and refuses a repeated name, of which `json` would keep the last."""
    result = dict(pairs)
    if len(result) < len(pairs):
        names = [name for name, _ in pairs]
        repeated = next(name for name in result if names.count(name) > 1)
        raise ValueError(f"it has {repeated!r} twice")
    return result


def _records_in_document(document: Any, place: str, columns: Columns) -> list[Any] | None:
    """Returns the records of an array, a wrapper such as {"data": [...]} or a mapping of columns.

    Returns None if the document is itself one record.
    """
    if isinstance(document, list):
        return document
    prompt_columns = [
        value for name, value in document.items() if normalize_name(name) in columns.prompts
    ]
    if not prompt_columns:
        wrapped = {
            name: value
            for name, value in document.items()
            if isinstance(value, list) and value and isinstance(value[0], dict)
        }
        if len(wrapped) > 1:
            raise RljaxError(
                f"{place} has rows under {' and '.join(wrapped)}. Give each its own file."
            )
        return next(iter(wrapped.values()), None)

    prompts = prompt_columns[0]
    # pandas writes each column as a mapping from row index to value.
    are_mappings = all(isinstance(column, dict) for column in document.values())
    if are_mappings and all(map(str.isdigit, prompts)):
        return [{name: column.get(index) for name, column in document.items()} for index in prompts]
    # Columns may also be lists of one length. A list of mappings is one prompt's messages.
    lengths = {len(column) if isinstance(column, list) else 0 for column in document.values()}
    if len(lengths) == 1 and lengths != {0} and not isinstance(prompts[0], dict):
        rows = zip(*document.values(), strict=True)
        return [dict(zip(document, row, strict=True)) for row in rows]
    return None


def numbered(records: Iterable[Any], name: str) -> Records:
    """Gives each record its place, by row number, for sources that have no lines."""
    return ((f"{name}, row {number}", record) for number, record in enumerate(records, 1))


# Parquet files and `datasets` give every object in a column the keys of all the others, as null.
# A chat template would write that padding out. In JSON a null is the author's, and it stays.


class _ArrowRecord(dict[str, Any]):
    """A record as Arrow gave it. It keeps its nulls, since the data's fingerprint includes them."""

    layout: dict[str, _Layout]


def with_arrow_layout(records: Iterable[Any]) -> Iterable[Any]:
    """Notes where the records of a `datasets.Dataset` have padding, and leaves others alone."""
    schema = getattr(getattr(records, "features", None), "arrow_schema", None)
    return records if schema is None else _as_arrow_records(records, schema)


def without_padding(record: Any) -> Any:
    """Returns the record without padding in the columns that a chat template is given."""
    if not isinstance(record, Mapping):
        return record
    cleaned = {}
    for name, cell in record.items():
        if isinstance(cell, str | int | float | None):
            continue
        is_array = hasattr(cell, "tolist")  # pandas gives Arrow's lists as arrays.
        if isinstance(record, _ArrowRecord):
            layout = record.layout.get(name)
        elif is_array or _has_padded_schema(record.get("tools")):
            layout = _ALL_FIELDS
        else:
            continue
        if normalize_name(name) in _TEMPLATE_COLUMNS or is_conversation(
            cell.tolist() if is_array else cell
        ):
            cleaned[name] = _without_nulls(cell, layout)
    return {**record, **cleaned} if cleaned else record


def _as_arrow_records(records: Iterable[Any], schema: Any) -> Iterator[Any]:
    """Notes on each record which of its objects are structs of the `pyarrow.Schema`."""
    layout = {column.name: _layout(column.type) for column in schema}
    for record in records:
        arrow_record = _ArrowRecord(record)
        arrow_record.layout = layout
        yield arrow_record


def _layout(arrow_type: Any) -> _Layout:
    import pyarrow

    if pyarrow.types.is_struct(arrow_type):
        return {field.name: _layout(field.type) for field in arrow_type}
    if isinstance(arrow_type, pyarrow.ListType | pyarrow.LargeListType | pyarrow.FixedSizeListType):
        return _layout(arrow_type.value_type)  # All the items have one layout.
    return None


def _has_padded_schema(tools: Any) -> bool:
    """Returns whether a tool has a null parameter, a sign that it was copied out of Arrow."""
    if not isinstance(tools, list):
        return False
    for tool in tools:
        parameters = function_fields(tool).get("parameters") if isinstance(tool, Mapping) else None
        properties = parameters.get("properties") if isinstance(parameters, Mapping) else None
        if isinstance(properties, Mapping) and None in properties.values():
            return True
    return False


def _without_nulls(value: Any, layout: _Layout) -> Any:
    if hasattr(value, "tolist"):
        value = value.tolist()
    if layout is None:
        return value
    if isinstance(value, list):
        return [_without_nulls(item, layout) for item in value]
    if not isinstance(value, Mapping):
        return value
    return {
        name: _without_nulls(item, layout.get(name) if isinstance(layout, dict) else layout)
        for name, item in value.items()
        if item is not None
    }


# CSV and TSV, as spreadsheets save them. Cells stay as typed, and an empty one is None.
# `csv.Sniffer` can't find the delimiter, since prompts are full of commas and a title may stand
# above the header. The header is found by its names.


class InDecimalCommaColumn(str):
    """A cell of a table with semicolons, in a column where some number is written as 2,5."""


class _Header(NamedTuple):
    """A line that may be the header, if it is split at this delimiter."""

    line_index: int
    delimiter: str
    known_names: int  # How many of its cells name a prompt's or an answer's column.
    width: int


def _read_table(text: str, name: str, columns: Columns) -> Iterator[tuple[str, Any]]:
    """Yields the place and the record of each line below the header. `name` is the file's."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    first_lines = [line[: 2**16] for line in text[: 2**22].split("\n")[:_HEADER_LINES]]
    header = _find_header(first_lines, name, columns)
    (_, header_cells), *rows = _parse_table(text, name, header, first_lines)
    names = _column_names(header_cells, f"{name}, line {header.line_index + 1}")
    if header.delimiter == ";":
        for index, column in enumerate(names):
            if normalize_name(column) in columns.answers:
                _mark_decimal_commas([cells for _, cells in rows], index)

    for line, cells in rows:
        # The header is repeated where several files were joined into one.
        if cells == header_cells or not "".join(cells).strip():
            continue
        place = f"{name}, line {line}"
        if len(cells) < len(names) or "".join(cells[len(names) :]).strip():
            raise RljaxError(
                f"{place} has {len(cells)} cell(s), but the header has {len(names)}. Give every "
                f"row all its cells, and put quotes around any that holds {header.delimiter!r}."
            )
        yield place, {column: cell or None for column, cell in zip(names, cells, strict=False)}


def _find_header(first_lines: list[str], name: str, columns: Columns) -> _Header:
    """Returns the first line that names a prompt column, unless that line is only a title."""
    lines = [
        (index, line) for index, line in enumerate(first_lines) if line.strip(" " + _DELIMITERS)
    ]
    candidates: list[_Header] = []
    lines_after_first = 0
    for index, line in lines:
        if candidates:
            lines_after_first += 1
            opens_multiline_cell = line.count('"') % 2 == 1
            if lines_after_first > _TITLE_LINES or opens_multiline_cell:
                break
        for delimiter in _DELIMITERS:
            cells = [
                normalize_name(cell.strip().strip('"')) for cell in _split_line(line, delimiter)
            ]
            if set(cells) & set(columns.prompts):
                known = set(cells) & {*columns.prompts, *columns.answers}
                header = _Header(
                    line_index=index, delimiter=delimiter, known_names=len(known), width=len(cells)
                )
                candidates.append(header)
    if not candidates:
        # The message lists the first line that has several cells, as the likeliest header.
        rows = [_split_line(line, delimiter) for _, line in lines[:5] for delimiter in _DELIMITERS]
        likeliest = max(rows, key=lambda cells: min(len(cells), 2), default=[])
        raise columns.no_prompt_error(name, [cell[:40] for cell in likeliest])

    def rank(header: _Header) -> tuple[int, ...]:
        return header.known_names, header.width > 1, -header.line_index, header.width

    return max(candidates, key=rank)


def _parse_table(
    text: str, name: str, header: _Header, first_lines: list[str]
) -> list[tuple[int, list[str]]]:
    """Returns the line number and the cells of the header and of every row below it."""
    start = header.line_index
    body = text.split("\n", start)[-1]
    is_tsv = header.delimiter == "\t"
    # A file that was typed as "a, b" has a space at the start of its second column.
    is_padded = all(
        cell[:1] in ("", " ")
        for line in first_lines[start : start + 2]
        for cell in _split_line(line, header.delimiter)[1:2]
    )
    options = {"delimiter": header.delimiter, "skipinitialspace": is_padded and not is_tsv}
    try:
        return _parse_rows(body, name, start + 1, options)
    except RljaxError:
        # Much TSV has no quoting, and then a cell may begin with a quotation mark.
        is_quoted = '"' in first_lines[start] or _ESCAPED_CELL.search(body)
        if not is_tsv or "\t" not in first_lines[start] or is_quoted:
            raise
        return _parse_rows(body, name, start + 1, options | {"quoting": csv.QUOTE_NONE})


def _parse_rows(
    body: str, name: str, first_line: int, options: dict[str, Any]
) -> list[tuple[int, list[str]]]:
    """Runs `csv.reader`, and returns each row with the number of the line on which it starts."""
    reader = csv.reader(io.StringIO(body), strict=True, **options)
    rows = []
    line = first_line
    try:
        for cells in reader:
            rows.append((line, cells))
            line = first_line + reader.line_num
    except csv.Error as error:
        if "field limit" in str(error):
            raise too_large_error(f"{name}, line {line}") from error
        raise RljaxError(
            f"{name}, line {line} has a quotation mark out of place ({error}). "
            'Put the whole cell in quotes, and write each " inside it as "".'
        ) from error
    return rows


def _split_line(line: str, delimiter: str) -> list[str]:
    return next(csv.reader([line], delimiter=delimiter), [])


def _column_names(header_cells: list[str], place: str) -> list[str]:
    """Returns the header's names. Blank ones are dropped at the end, and numbered elsewhere."""
    names = [cell.strip() for cell in header_cells]
    while not names[-1]:
        names.pop()
    names = [name or f"column_{number}" for number, name in enumerate(names, 1)]
    for name in names:
        if names.count(name) > 1:
            raise RljaxError(f"{place} has the column {name!r} twice. Rename one.")
    return names


def _mark_decimal_commas(rows: list[list[str]], column: int) -> None:
    """Marks all the cells of a column, if any of them is a number with a decimal comma."""
    rows = [cells for cells in rows if column < len(cells)]
    if any(_DECIMAL_COMMA.fullmatch(cells[column]) for cells in rows):
        for cells in rows:
            cells[column] = InDecimalCommaColumn(cells[column])
