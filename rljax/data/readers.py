"""Files to records, each with its place in the file. The content decides the format."""

import glob
import gzip
import io
import json
import math
import os
import re
import zlib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import charset_normalizer

from rljax.data import rows as limits
from rljax.data import tables
from rljax.data.messages import function_of, is_conversation
from rljax.data.rows import Columns, key
from rljax.errors import RljaxError

# A file's bytes as text, however it was compressed and encoded.

_LARGEST_EXPANSION = 250  # Text compresses about fivefold.
_NOT_TEXT = {
    b"PK\x03\x04": "a zip archive or an Excel workbook",
    b"\xd0\xcf\x11\xe0": "an Excel workbook",
    b"\x28\xb5\x2f\xfd": "compressed with zstd",
    b"BZh91AY": "compressed with bzip2",
    b"\xfd7zXZ": "compressed with xz",
    **{b"\x80" + bytes([version]): "a pickle, which is never loaded" for version in range(2, 6)},
}
# Windows-1252 takes almost any bytes. UTF-8, a word of high bytes or a zero tells against it.
_NOT_WINDOWS_1252 = re.compile(
    rb"[\xc2-\xdf][\x80-\xbf]|[\xe0-\xf4][\x80-\xbf]{2}|[\xc0-\xff]{4}|\0"
)
# Judged by its looks, UTF-8 that is dense with mathematical signs would pass for Windows-1252.
_FIRST_THAT_FITS: dict[str, Any] = {
    "steps": 1,
    "chunk_size": 1,
    "threshold": math.inf,
    "preemptive_behaviour": False,
}


def decompress(content: bytes, name: str) -> bytes:
    if not content.startswith(b"\x1f\x8b"):
        return content
    most = max(_LARGEST_EXPANSION * len(content), 2**28)
    try:
        with gzip.open(io.BytesIO(content)) as file:
            parts = []
            while (part := file.read(2**24)) and file.tell() <= most:
                parts.append(part)
    except (OSError, EOFError, zlib.error) as error:
        raise RljaxError(f"{name} is a damaged gzip file ({error}). Copy it again.") from error
    if part:
        raise RljaxError(
            f"{name} grows over {_LARGEST_EXPANSION} times when unpacked. Unpack it yourself."
        )
    return b"".join(parts)


def decode(content: bytes, name: str) -> str:
    """UTF-8, UTF-16, UTF-32 or Windows-1252, with every line ending as a plain newline."""
    kind = next((kind for start, kind in _NOT_TEXT.items() if content.startswith(start)), "")
    if kind:
        raise RljaxError(f"{name} is {kind}. Save the rows as JSON Lines, CSV or Parquet.")
    encodings = [json.detect_encoding(content).removesuffix("-sig"), "cp1252"]
    reading = charset_normalizer.from_bytes(
        content, cp_isolation=encodings, **_FIRST_THAT_FITS
    ).best()
    is_doubtful = reading and reading.encoding == "cp1252" and _NOT_WINDOWS_1252.search(content)
    if reading is None or is_doubtful:
        line = content.decode(encodings[0], "replace").partition("\ufffd")[0].count("\n") + 1
        raise RljaxError(
            f"{name}, line {line} has bytes that aren't {encodings[0].upper()}, and the file "
            "isn't plainly Windows-1252 either. Save it as UTF-8."
        )
    text = str(reading)
    if "\0" in text[:4096]:
        raise RljaxError(f"{name} isn't text. Save the rows as JSON Lines, CSV or Parquet.")
    # A mark also opens each of several files that were joined into one.
    return text.lstrip("\ufeff").replace("\r\n", "\n").replace("\r", "\n").replace("\n\ufeff", "\n")


# Removes the nulls with which Arrow pads conversations and tool schemas.
#
# Parquet files and `datasets` give every object in a column the keys of all the others, as null.
# A chat template would write those keys out. In JSON a null is the author's, and it stays.

_TEMPLATE_COLUMNS = ("tools", "functions", "template_kwargs", "chat_template_kwargs")
_ALL_FIELDS = "all"

# Where a value has padding: by field for a struct, `_ALL_FIELDS` if unknown, or None for nowhere.
Layout = dict[str, Any] | str | None


class _ArrowRecord(dict[str, Any]):
    """A record as Arrow gave it. A run's fingerprint of its data is of these, with their nulls."""

    layout: dict[str, Layout]


def from_arrow(records: Iterable[Any], schema: Any) -> Iterator[Any]:
    """Notes on each record which of its objects are structs of the `pyarrow.Schema`."""
    layout = {column.name: _layout(column.type) for column in schema}
    for record in records:
        noted = _ArrowRecord(record)
        noted.layout = layout
        yield noted


def from_dataset(records: Iterable[Any]) -> Iterable[Any]:
    """Does the same for a data set of the `datasets` library, and leaves other records alone."""
    schema = getattr(getattr(records, "features", None), "arrow_schema", None)
    return records if schema is None else from_arrow(records, schema)


def removed(record: Any) -> Any:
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
        if key(name) in _TEMPLATE_COLUMNS or is_conversation(cell.tolist() if is_array else cell):
            cleaned[name] = _without_nulls(cell, layout)
    return {**record, **cleaned} if cleaned else record


def _layout(arrow_type: Any) -> Layout:
    import pyarrow

    if pyarrow.types.is_struct(arrow_type):
        return {field.name: _layout(field.type) for field in arrow_type}
    if isinstance(arrow_type, pyarrow.ListType | pyarrow.LargeListType | pyarrow.FixedSizeListType):
        return _layout(arrow_type.value_type)  # All the items have one layout.
    return None


def _has_padded_schema(tools: Any) -> bool:
    """No author describes a parameter as null, so such a record was copied out of Arrow."""
    for tool in tools if isinstance(tools, list) else ():
        parameters = function_of(tool).get("parameters") if isinstance(tool, Mapping) else None
        properties = parameters.get("properties") if isinstance(parameters, Mapping) else None
        if isinstance(properties, Mapping) and None in properties.values():
            return True
    return False


def _without_nulls(value: Any, layout: Layout) -> Any:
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


# Files to records, each with its place in the file. The content decides the format.

Records = Iterator[tuple[str, Any]]

_BETWEEN_VALUES = re.compile(r"(?:\s++|(?:#|//)[^\n]*+)*+")
_OPENS_AS_JSON = re.compile(_BETWEEN_VALUES.pattern + r'(\{|\[\s*[\[\]{"])')


def read_records(path: Path, columns: Columns) -> Records:
    name = str(path)
    try:
        content = decompress(path.read_bytes(), name)
    except OSError as error:
        raise RljaxError(f"Can't read {name}: {error.strerror}.") from error
    if content.startswith(b"PAR1"):
        return _parquet(content, name)
    decoded = decode(content, name)
    if decoded.startswith("```"):
        raise RljaxError(f"{name} begins with a Markdown fence. Delete the lines with ```.")
    if _OPENS_AS_JSON.match(decoded) or not decoded.strip():
        return _json(decoded, name, columns)
    return tables.read(decoded, name, columns)


def _parquet(content: bytes, name: str) -> Records:
    import pyarrow
    import pyarrow.parquet

    try:
        file = pyarrow.parquet.ParquetFile(pyarrow.BufferReader(content))
        records = (record for batch in file.iter_batches(4096) for record in batch.to_pylist())
        for number, record in enumerate(from_arrow(records, file.schema_arrow), 1):
            yield f"{name}, row {number}", record
    except (pyarrow.ArrowException, OSError, ValueError) as error:
        raise RljaxError(f"{name} is a damaged Parquet file ({error}). Copy it again.") from error


def _json(document: str, name: str, columns: Columns) -> Records:
    """One value after another, which covers JSON Lines and a single document of any layout."""
    limits.check_unparsed(document, name, columns.prompts)
    decode = json.JSONDecoder(object_pairs_hook=_object).raw_decode
    end, counted, line = 0, 0, 1
    while (start := _BETWEEN_VALUES.match(document, end).end()) < len(document):  # type: ignore[union-attr]
        line, counted, is_first = line + document.count("\n", counted, start), start, not end
        place = f"{name}, line {line}"
        try:
            value, end = decode(document, start)
        except RecursionError:
            raise limits.too_deep(place) from None
        except ValueError as error:
            found = getattr(error, "lineno", line)
            where = f", seen on line {found}" if found != line else ""
            raise RljaxError(
                f"{place} isn't valid JSON ({getattr(error, 'msg', error)}{where}). A row is an "
                'object, such as {"prompt": "What is 2 + 3?", "answer": "5"}.'
            ) from error
        if (
            is_first
            and not document[end : end + 4096].strip()
            and (rows := _rows_of(value, place, columns)) is not None
        ):
            yield from ((f"{name}, row {number}", row) for number, row in enumerate(rows, 1))
        else:
            yield place, value


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    made = dict(pairs)
    if len(made) < len(pairs):
        names = [name for name, _ in pairs]
        raise ValueError(f"it has {next(n for n in made if names.count(n) > 1)!r} twice")
    return made


def _rows_of(document: Any, place: str, columns: Columns) -> list[Any] | None:
    """The rows of an array, of a wrapper such as {"data": [...]}, or of a mapping of columns."""
    if isinstance(document, list):
        return document
    prompts = [x for name, x in document.items() if key(name) in columns.prompts]
    if not prompts:
        lists = {
            n: x
            for n, x in document.items()
            if isinstance(x, list) and x and isinstance(x[0], dict)
        }
        if len(lists) > 1:
            raise RljaxError(
                f"{place} has rows under {' and '.join(lists)}. Give each its own file."
            )
        return next(iter(lists.values()), None)
    if all(isinstance(x, dict) for x in document.values()) and all(map(str.isdigit, prompts[0])):
        return [{n: x.get(index) for n, x in document.items()} for index in prompts[0]]
    lengths = {len(x) if isinstance(x, list) else 0 for x in document.values()}
    if len(lengths) == 1 and lengths != {0} and not isinstance(prompts[0][0], dict):
        return [
            dict(zip(document, row, strict=True)) for row in zip(*document.values(), strict=True)
        ]
    return None


# The files that a path, a folder or a glob names.

_NOT_DATA = re.compile(
    r"[._~]|.*\.dropped\.jsonl$|"
    r"(readme|licen[cs]e)\b|(dataset_infos?|state)\.json$|.*\.(md|py|ya?ml|ipynb)$",
    re.I,
)
_HELD_OUT = re.compile(r"(?<![a-z])(test(ing)?|val(id(ation)?)?|dev|eval)(?![a-z])")


def find(source: str) -> list[Path]:
    """In natural order, so part 2 comes before part 10. Empty if nothing has that name."""
    path = Path(os.path.expanduser(source))
    if os.path.isdir(path):
        inside = (file.relative_to(path) for file in path.rglob("*") if file.is_file())
        names = [name for name in inside if not any(map(_NOT_DATA.match, name.parts))]
        if len({bool(_HELD_OUT.search(str(name).lower())) for name in names}) > 1:
            raise RljaxError(
                f"{source} holds several splits, which would be mixed. "
                "Name one split's file or folder, or a glob of its files."
            )
        found = [path / name for name in names]
    elif os.path.exists(path):
        return [path]
    else:
        found = list(map(Path, glob.glob(str(path), recursive=True)))
    return sorted(filter(Path.is_file, found), key=_natural)


def _natural(path: Path) -> list[str | int]:
    return [
        int(part) if index % 2 else part for index, part in enumerate(re.split(r"(\d+)", str(path)))
    ]
