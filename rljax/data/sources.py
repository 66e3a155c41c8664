"""Turns whatever names or holds data into rows."""

import os
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from rljax.data import arithmetic, knights
from rljax.data.layouts import Row, to_row
from rljax.data.readers import read_records
from rljax.errors import RljaxError

Source = str | os.PathLike[str] | Iterable[Mapping[str, Any]]

BUILT_IN: dict[str, Callable[[bool], list[Row]]] = {
    "arithmetic": arithmetic.rows,
    "knights": knights.rows,
}
HELD_OUT = ":eval"


def load(source: Source) -> list[Row]:
    """Rows with "prompt", "answer" if there is one, and every other column.

    `source` is a JSON Lines file, an iterable of mappings, or a built-in task's name, to which
    ":eval" can be added for its held-out rows.
    """
    if isinstance(source, str) and source.removesuffix(HELD_OUT) in BUILT_IN:
        return BUILT_IN[source.removesuffix(HELD_OUT)](source.endswith(HELD_OUT))
    if isinstance(source, str | os.PathLike):
        path = Path(source).expanduser()
        if not path.is_file():
            raise RljaxError(
                f"There is no data file {str(source)!r}. "
                f"Check the path, or name a built-in task: {', '.join(BUILT_IN)}."
            )
        name, records = str(source), read_records(path)
    elif isinstance(source, Iterable) and not isinstance(source, Mapping):
        name, records = "The data", ((f"Row {n}", row) for n, row in enumerate(source, 1))
    else:
        raise RljaxError(f"Data must be a path or a list of rows, not a {type(source).__name__}.")
    rows = [to_row(record, place) for place, record in records]
    if not rows:
        raise RljaxError(f"{name} has no rows. Give at least one prompt.")
    return rows
