"""What is wrong or odd about a whole set of rows, though each can be read."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from rljax.data.columns import Columns, key
from rljax.data.draft import Row
from rljax.data.faults import Fault
from rljax.errors import listing

_TOTALS = re.compile(
    r"\s*(?:(?:grand |sub)?totals?|sum|summe|gesamt|average|mean)\W*", re.IGNORECASE
)
_MEDIA_COLUMN = re.compile(r"(image|video|audio)(s|_?\d+)?")
_MEDIA_FILE = re.compile(r"\.(png|jpe?g|gif|webp|bmp|tiff?|mp[34]|wav|flac)$|^data:", re.IGNORECASE)


def warnings_of(rows: Sequence[Row], source: str) -> Iterator[str]:
    distinct = len({hash(x if isinstance(x := row["prompt"], str) else repr(x)) for row in rows})
    if len(rows) >= 2 * distinct and len(rows) >= 10:
        yield (
            f"{source} has {distinct:,} different prompts in {len(rows):,} rows, so an epoch "
            f"repeats each about {len(rows) / distinct:.0f} times."
        )


def faults_of(rows: Sequence[Row], source: str, columns: Columns) -> Iterator[Fault]:
    if len(rows) > 1 and _is_totals(rows[-1]):
        message = (
            f"{source}: the last row, {rows[-1]['prompt']!r}, looks like a spreadsheet's totals. "
            "Remove it, or if it is a question, move it up."
        )
        yield Fault("doubtful reading", message)
    names = {name for row_names in set(map(tuple, rows)) for name in row_names}
    for name in sorted(name for name in names if _MEDIA_COLUMN.fullmatch(key(name))):
        numbers = [number for number, row in enumerate(rows, 1) if _is_media(name, row.get(name))]
        if numbers and key(name) not in columns.ignored:
            message = (
                f"The column {name!r} is filled in {listing(numbers)} of {source}, but the models "
                "read only text. Remove those rows, or if the questions don't need that column, "
                "name it in data.ignore_columns."
            )
            yield Fault("media", message)


def _is_totals(row: Row) -> bool:
    """A word such as "average" is a question if its answer is a word too."""
    is_labelled = isinstance(row["prompt"], str) and _TOTALS.fullmatch(row["prompt"]) is not None
    return is_labelled and not re.search(r"[^\W\d]{2}", str(row.get("answer") or ""))


def _is_media(name: str, value: Any) -> bool:
    if isinstance(value, str):  # An "image" may be a container's.
        return bool(_MEDIA_FILE.search(value)) or (
            key(name).endswith("s") and value.strip() not in ("", "[]")
        )
    return bool(value) if isinstance(value, Sequence | Mapping) else value is not None
