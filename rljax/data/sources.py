"""Turns whatever names or holds data into rows."""

import hashlib
import io
import json
import os
import warnings
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from rljax.config.annotations import build
from rljax.config.fields import DataConfig
from rljax.data import arithmetic, files, knights, libraries, notices, padding
from rljax.data.columns import Columns
from rljax.data.draft import Row
from rljax.data.faults import Fault, FaultKind
from rljax.data.readers import Records, read_records
from rljax.data.row_maker import RowMaker
from rljax.errors import RljaxError, naming_row

Source = str | os.PathLike[str] | Iterable[Mapping[str, Any]]

BUILT_IN: dict[str, Callable[[bool], list[Row]]] = {
    "arithmetic": arithmetic.rows,
    "knights": knights.rows,
}
HELD_OUT = ":eval"


class Loaded(NamedTuple):
    rows: list[Row]
    summary: str  # Says which columns were used.
    warnings: tuple[str, ...] = ()
    fingerprint: str = ""  # Of the records as they were given, if it was asked for.
    faults: tuple[Fault, ...] = ()

    def refusing(self, kinds: Collection[FaultKind]) -> "Loaded":
        """Raises for the faults of those kinds, and otherwise adds the others to the warnings."""
        if refused := [fault.message for fault in self.faults if fault.kind in kinds]:
            raise RljaxError("\n".join(refused))
        return self._replace(warnings=(*self.warnings, *(fault.message for fault in self.faults)))


def load(
    source: Source,
    *,
    prompt_column: str = "",
    answer_column: str = "",
    join_columns: bool = True,
    option_numbers: str = "auto",
    decimal_comma: bool | None = None,
    ignore_columns: str | Sequence[str] = (),
) -> list[Row]:
    """Rows with "prompt", "answer" if there is one, and every other column.

    Args:
        source: a JSON Lines, JSON, CSV, TSV or Parquet file; a folder or glob of them; an iterable
            of mappings, such as a `datasets.Dataset`; "OWNER/NAME[/SUBSET][:SPLIT]" on the Hub; or
            "arithmetic", "knights" or "reasoning-gym:TASK", with ":eval" for the held-out rows.
        prompt_column, answer_column: in place of the usual names, which docs/data.md lists.
        join_columns, option_numbers, decimal_comma, ignore_columns: as those fields of `data`.
    """
    given = {
        "join_columns": join_columns,
        "option_numbers": option_numbers,
        "decimal_comma": decimal_comma,
        "ignore_columns": ignore_columns,
    }
    loaded = read(source, Columns.of(build(DataConfig, given), prompt_column, answer_column))
    # The other faults depend on the run, such as on its template. A run reads the rows again.
    for warning in loaded.refusing(["doubtful reading"]).warnings:
        warnings.warn(warning, stacklevel=2)
    return loaded.rows


def is_generated(source: Any) -> bool:
    return isinstance(source, str) and (
        source.removesuffix(HELD_OUT) in BUILT_IN or source.startswith(libraries.GYM)
    )


def read(
    source: Source, columns: Columns, default_split: str = "train", *, hashes: bool = False
) -> Loaded:
    name = os.fspath(source) if isinstance(source, str | os.PathLike) else "The data"
    maker, digest, rows = RowMaker(columns), hashlib.sha256(), []
    for place, record in _records(source, name, columns, default_split):
        with naming_row(place):
            row = maker.row(padding.removed(record), place)
        if row:
            rows.append(row)
            digest.update(_as_bytes(record) if hashes else b"")
    if not rows:
        raise RljaxError(f"{name} has no rows. Give at least one prompt.")
    if columns.answer and not any(answer for _, answer in maker.used):
        raise RljaxError(
            f"{name} has no answers under {columns.answer!r}. Its columns are {', '.join(rows[0])}."
        )
    parts = (
        f"{count:,} row{'s' * (count > 1)} with the prompt from {' + '.join(map(repr, prompt))} "
        "and " + (f"the answer from {answer!r}" if answer else "no answer")
        for (prompt, answer), count in maker.used.most_common()
    )
    faults, row_warnings = maker.finish(rows)
    return Loaded(
        rows=rows,
        summary=f"{name}: {'; '.join(parts)}.",
        warnings=(*row_warnings, *notices.warnings_of(rows, name)),
        fingerprint=digest.hexdigest()[:16],
        faults=(*faults, *notices.faults_of(rows, name, columns)),
    )


def _as_bytes(record: Any) -> bytes:
    record = dict(record) if isinstance(record, Mapping) else record
    return json.dumps(
        record, default=lambda x: x.tolist() if hasattr(x, "tolist") else str(x), skipkeys=True
    ).encode()


def _is_path(item: Any) -> bool:
    return isinstance(item, os.PathLike) or (
        isinstance(item, str) and bool(libraries.FILE_ENDING.search(item))
    )


def _records(source: Any, name: str, columns: Columns, default_split: str) -> Records:
    if is_generated(source):
        task, held_out = name.removesuffix(HELD_OUT), name.endswith(HELD_OUT)
        source = (
            BUILT_IN[task](held_out)
            if task in BUILT_IN
            else libraries.from_gym(task.removeprefix(libraries.GYM), held_out)
        )
    elif isinstance(source, str | os.PathLike):
        if name and (paths := files.find(name)):
            return (record for path in paths for record in read_records(path, columns))
        if not isinstance(source, str) or not libraries.is_hub_name(source):
            raise RljaxError(
                f"There is no data file {'in ' * os.path.isdir(name)}{name!r}. "
                f"Check the path, or name a built-in task: {', '.join(BUILT_IN)}."
            )
        source = libraries.from_hub(source, default_split)
    elif isinstance(source, list | tuple) and source and all(map(_is_path, source)):
        return (
            r for path in source for r in _records(path, os.fspath(path), columns, default_split)
        )
    elif hasattr(source, "itertuples"):  # A DataFrame would give its columns' names.
        source = source.to_dict("records")
    elif isinstance(source, Mapping | io.IOBase) or not isinstance(source, Iterable):
        raise RljaxError(
            f"Data must be a path or a list of rows, not a {type(source).__name__}. "
            'From a set of splits, pick one: data["train"].'
        )
    source = padding.from_dataset(source)
    return ((f"{name}, row {number}", record) for number, record in enumerate(source, 1))
