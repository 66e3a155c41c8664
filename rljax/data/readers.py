"""Files to records, each with its place in the file. The content decides the format."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rljax.data import limits, padding, tables, text
from rljax.data.columns import Columns, key
from rljax.errors import RljaxError

Records = Iterator[tuple[str, Any]]

_BETWEEN_VALUES = re.compile(r"(?:\s++|(?:#|//)[^\n]*+)*+")
_OPENS_AS_JSON = re.compile(_BETWEEN_VALUES.pattern + r'(\{|\[\s*[\[\]{"])')


def read_records(path: Path, columns: Columns) -> Records:
    name = str(path)
    try:
        content = text.decompress(path.read_bytes(), name)
    except OSError as error:
        raise RljaxError(f"Can't read {name}: {error.strerror}.") from error
    if content.startswith(b"PAR1"):
        return _parquet(content, name)
    decoded = text.decode(content, name)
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
        for number, record in enumerate(padding.from_arrow(records, file.schema_arrow), 1):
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
