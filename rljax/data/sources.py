"""Turns whatever names or holds data into rows."""

import contextlib
import hashlib
import io
import json
import os
import re
import warnings
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from pathlib import Path
from typing import Any, NamedTuple

from rljax.config.conversion import build
from rljax.config.fields import DataConfig
from rljax.data import builtin_tasks, readers
from rljax.data.readers import Records, read_records
from rljax.data.row_maker import RowMaker
from rljax.data.rows import Columns, Fault, FaultKind, Row, key
from rljax.errors import RljaxError, listing, naming_row, unknown_name
from rljax.importing import import_extra

# What is wrong or odd about a whole set of rows, though each can be read.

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


# Rows from other packages: Hugging Face data sets, and reasoning-gym's generated tasks.

GYM = "reasoning-gym:"
_GYM_TRAINING_ROWS, _GYM_HELD_OUT_ROWS = 2000, 200
_HUB_NAME = re.compile(r"(?P<name>\w[\w.-]*/\w[\w.-]*)(?:/(?P<subset>[\w.-]+))?(?::(?P<split>.+))?")
FILE_ENDING = re.compile(r"\.(jsonl?|ndjson|[ct]sv|parquet|txt|gz)$", re.I)
_commits: ContextVar[dict[str, str]] = ContextVar("commits")  # Set by `pinned_to`.


def is_hub_name(source: str) -> bool:
    """OWNER/NAME[/SUBSET][:SPLIT], unless it looks like a mistyped path."""
    is_path = FILE_ENDING.search(source) or os.path.isdir(source.partition("/")[0])
    return bool(_HUB_NAME.fullmatch(source)) and not is_path


@contextlib.contextmanager
def pinned_to(commits: dict[str, str]) -> Iterator[None]:
    """Loads Hub data sets at these commits, by name, and adds the commit of each other one."""
    token = _commits.set(commits)
    try:
        yield
    finally:
        _commits.reset(token)


def from_hub(source: str, default_split: str) -> Iterable[Any]:
    datasets = import_extra(
        "datasets", f"There is no file {source!r}. As a data set on the Hub, it"
    )
    name, subset, split = _HUB_NAME.fullmatch(source).groups()  # type: ignore[union-attr]
    split = split or default_split
    commits = _commits.get({})
    pinned = commits.get(name)
    try:
        revision = {"revision": pinned} if pinned else {}
        dataset = datasets.load_dataset(name, subset, split=split, **revision)
        if pinned and _commit_of(dataset) not in (pinned, None):
            dataset = _from_cache(dataset, name, split, pinned)
    except Exception as error:
        if pinned:
            raise RljaxError(
                f"The run uses commit {pinned} of {name}, which can't be loaded: "
                f"{str(error)[:400]}\nCheck the network, or name a file with the same rows."
            ) from error
        raise RljaxError(
            f"{source!r} is no file, and can't be loaded from the Hub: {str(error)[:400]}\n"
            "Check the path, or write OWNER/NAME[/SUBSET][:SPLIT]."
        ) from error
    if commit := _commit_of(dataset):
        commits[name] = commit
    return dataset


def _commit_of(dataset: Any) -> str | None:
    """Returns the commit that was loaded. `datasets` names its cache's folder after it."""
    files = getattr(dataset, "cache_files", None)
    folder = Path(files[0]["filename"]).parent.name if files else ""
    return folder if re.fullmatch(r"[0-9a-f]{40}", folder) else None


def _from_cache(newest: Any, name: str, split: str, commit: str) -> Any:
    """Opens a cached commit. Without the Hub, `datasets` gives its newest for any revision."""
    from datasets.packaged_modules.cache.cache import Cache

    version_folder = Path(newest.cache_files[0]["filename"]).parent.parent
    builder = Cache(
        repo_id=name,
        dataset_name=newest.info.dataset_name,
        config_name=version_folder.parent.name,
        version=version_folder.name,
        hash=commit,
    )
    return builder.as_dataset(split=split)


def from_gym(task: str, held_out: bool) -> list[Any]:
    """The training rows leave out every held-out question."""
    gym = import_extra("reasoning-gym", f"The task {task!r}")
    if task not in (known := sorted(gym.factory.DATASETS.keys() - {"composite"})):
        raise unknown_name("reasoning-gym task", task, known)
    # A row's seed is the data set's plus its index.
    rows = list(gym.create_dataset(task, size=_GYM_HELD_OUT_ROWS, seed=0))
    if held_out:
        return rows
    questions = {row["question"] for row in rows}
    others = gym.create_dataset(task, size=_GYM_TRAINING_ROWS, seed=_GYM_HELD_OUT_ROWS)
    return [row for row in others if row["question"] not in questions]


# Turns whatever names or holds data into rows.

Source = str | os.PathLike[str] | Iterable[Mapping[str, Any]]

BUILT_IN: dict[str, Callable[[bool], list[Row]]] = {
    "arithmetic": builtin_tasks.arithmetic_rows,
    "knights": builtin_tasks.knights_rows,
}
HELD_OUT = ":eval"


class LoadedRows(NamedTuple):
    rows: list[Row]
    summary: str  # Says which columns were used.
    warnings: tuple[str, ...] = ()
    fingerprint: str = ""  # Of the records as they were given, if it was asked for.
    faults: tuple[Fault, ...] = ()

    def refusing(self, kinds: Collection[FaultKind]) -> "LoadedRows":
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
        source.removesuffix(HELD_OUT) in BUILT_IN or source.startswith(GYM)
    )


def read(
    source: Source, columns: Columns, default_split: str = "train", *, hashes: bool = False
) -> LoadedRows:
    name = os.fspath(source) if isinstance(source, str | os.PathLike) else "The data"
    maker, digest, rows = RowMaker(columns), hashlib.sha256(), []
    for place, record in _records(source, name, columns, default_split):
        with naming_row(place):
            row = maker.row(readers.removed(record), place)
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
    return LoadedRows(
        rows=rows,
        summary=f"{name}: {'; '.join(parts)}.",
        warnings=(*row_warnings, *warnings_of(rows, name)),
        fingerprint=digest.hexdigest()[:16],
        faults=(*faults, *faults_of(rows, name, columns)),
    )


def _as_bytes(record: Any) -> bytes:
    record = dict(record) if isinstance(record, Mapping) else record
    return json.dumps(
        record, default=lambda x: x.tolist() if hasattr(x, "tolist") else str(x), skipkeys=True
    ).encode()


def _is_path(item: Any) -> bool:
    return isinstance(item, os.PathLike) or (
        isinstance(item, str) and bool(FILE_ENDING.search(item))
    )


def _records(source: Any, name: str, columns: Columns, default_split: str) -> Records:
    if is_generated(source):
        task, held_out = name.removesuffix(HELD_OUT), name.endswith(HELD_OUT)
        source = (
            BUILT_IN[task](held_out)
            if task in BUILT_IN
            else from_gym(task.removeprefix(GYM), held_out)
        )
    elif isinstance(source, str | os.PathLike):
        if name and (paths := readers.find(name)):
            return (record for path in paths for record in read_records(path, columns))
        if not isinstance(source, str) or not is_hub_name(source):
            raise RljaxError(
                f"There is no data file {'in ' * os.path.isdir(name)}{name!r}. "
                f"Check the path, or name a built-in task: {', '.join(BUILT_IN)}."
            )
        source = from_hub(source, default_split)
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
    source = readers.from_dataset(source)
    return ((f"{name}, row {number}", record) for number, record in enumerate(source, 1))
