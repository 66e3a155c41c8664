"""Loads rows from any source: files, Python objects, the Hub, or a generated task.

`load` is the public function. A run calls `read_source`, which also returns warnings and faults.
Records come from `readers.py`, and `row_maker.py` turns each one into a row.
"""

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

from rljax.config.conversion import build_dataclass
from rljax.config.fields import DataConfig
from rljax.data import builtin_tasks, readers
from rljax.data.readers import Records
from rljax.data.row_maker import RowMaker
from rljax.data.rows import Columns, Fault, FaultKind, Row, normalize_name
from rljax.errors import RljaxError, errors_name_row, format_row_numbers, unknown_name_error
from rljax.importing import import_extra

Source = str | os.PathLike[str] | Iterable[Mapping[str, Any]]

HELD_OUT_SUFFIX = ":eval"  # After a generated task's name, this asks for its held-out rows.
_BUILT_IN_TASKS: dict[str, Callable[[bool], list[Row]]] = {
    "arithmetic": builtin_tasks.arithmetic_rows,
    "knights": builtin_tasks.knights_rows,
}
_GYM_PREFIX = "reasoning-gym:"
_GYM_TRAINING_ROWS = 2000
_GYM_HELD_OUT_ROWS = 200

_HUB_NAME = re.compile(r"(?P<name>\w[\w.-]*/\w[\w.-]*)(?:/(?P<subset>[\w.-]+))?(?::(?P<split>.+))?")
_FILE_ENDING = re.compile(r"\.(jsonl?|ndjson|[ct]sv|parquet|txt|gz)$", re.I)
_commits: ContextVar[dict[str, str]] = ContextVar("commits")  # Set by `pinned_to`.

_TOTALS = re.compile(
    r"\s*(?:(?:grand |sub)?totals?|sum|summe|gesamt|average|mean)\W*", re.IGNORECASE
)
_MEDIA_COLUMN = re.compile(r"(image|video|audio)(s|_?\d+)?")
_MEDIA_FILE = re.compile(r"\.(png|jpe?g|gif|webp|bmp|tiff?|mp[34]|wav|flac)$|^data:", re.IGNORECASE)


class LoadedRows(NamedTuple):
    """A source's rows, and what the reader has to say about them."""

    rows: list[Row]
    summary: str  # Says which columns were used.
    warnings: tuple[str, ...] = ()
    fingerprint: str = ""  # A hash of the records as they were given, if it was asked for.
    faults: tuple[Fault, ...] = ()

    def raise_for_faults(self, kinds: Collection[FaultKind]) -> "LoadedRows":
        """Raises if a fault is of one of these kinds. Otherwise the faults become warnings."""
        refused = [fault.message for fault in self.faults if fault.kind in kinds]
        if refused:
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
    """Returns a source's rows, each with "prompt", "answer" if any, and its other columns.

    Args:
        source: a JSON Lines, JSON, CSV, TSV or Parquet file; a folder or glob of them; an iterable
            of mappings, such as a `datasets.Dataset`; `OWNER/NAME[/SUBSET][:SPLIT]` on the Hub; or
            "arithmetic", "knights" or "reasoning-gym:TASK", with ":eval" for the held-out rows.
        prompt_column: the column of the prompt, in place of the usual ones in docs/data.md.
        answer_column: the column of the reference answer, likewise.
        join_columns: as `config.data.join_columns`.
        option_numbers: as `config.data.option_numbers`.
        decimal_comma: as `config.data.decimal_comma`.
        ignore_columns: as `config.data.ignore_columns`.

    Raises:
        RljaxError: if the source can't be read, or can be read in two ways.
    """
    given = {
        "join_columns": join_columns,
        "option_numbers": option_numbers,
        "decimal_comma": decimal_comma,
        "ignore_columns": ignore_columns,
    }
    columns = Columns.from_config(build_dataclass(DataConfig, given), prompt_column, answer_column)
    loaded = read_source(source, columns)
    # The other faults depend on the run, such as on its template. A run reads the rows again.
    for warning in loaded.raise_for_faults(["doubtful reading"]).warnings:
        warnings.warn(warning, stacklevel=2)
    return loaded.rows


def read_source(
    source: Source, columns: Columns, default_split: str = "train", *, hashes: bool = False
) -> LoadedRows:
    """Returns a source's rows, with their warnings and faults. The caller decides what to refuse.

    Args:
        source: as for `load`.
        columns: how to read the columns.
        default_split: the split of a Hub data set whose name gives none.
        hashes: whether to compute the fingerprint, by which a resume notices changed data.
    """
    name = os.fspath(source) if isinstance(source, str | os.PathLike) else "The data"
    maker = RowMaker(columns)
    digest = hashlib.sha256()
    rows = []
    for place, record in _records(source, name, columns, default_split):
        with errors_name_row(place):
            row = maker.make_row(readers.without_padding(record), place)
        if row is None:
            continue
        rows.append(row)
        if hashes:
            digest.update(_as_bytes(record))
    if not rows:
        raise RljaxError(f"{name} has no rows. Give at least one prompt.")
    if columns.answer and not any(answer_column for _, answer_column in maker.columns_used):
        raise RljaxError(
            f"{name} has no answers under {columns.answer!r}. Its columns are "
            f"{', '.join(maker.source_columns)}. Name one of them as the answer's column."
        )
    faults, row_warnings = maker.finish(rows)
    return LoadedRows(
        rows=rows,
        summary=_summarize(name, maker),
        warnings=(*row_warnings, *_repetition_warnings(rows, name)),
        fingerprint=digest.hexdigest()[:16],
        faults=(*faults, *_totals_faults(rows, name), *_media_faults(rows, name, columns)),
    )


def is_generated(source: Any) -> bool:
    """Returns whether a source names a built-in or a reasoning-gym task."""
    return isinstance(source, str) and (
        source.removesuffix(HELD_OUT_SUFFIX) in _BUILT_IN_TASKS or source.startswith(_GYM_PREFIX)
    )


@contextlib.contextmanager
def pinned_to(commits: dict[str, str]) -> Iterator[None]:
    """Loads Hub data sets at the commits that `commits` gives for their names.

    Any other data set that is loaded meanwhile has its commit added to `commits`.
    """
    token = _commits.set(commits)
    try:
        yield
    finally:
        _commits.reset(token)


def _records(source: Any, name: str, columns: Columns, default_split: str) -> Records:
    """Returns the records of any kind of source, each with its place."""
    if is_generated(source):
        task = name.removesuffix(HELD_OUT_SUFFIX)
        held_out = name.endswith(HELD_OUT_SUFFIX)
        if task in _BUILT_IN_TASKS:
            source = _BUILT_IN_TASKS[task](held_out)
        else:
            source = _generate_with_gym(task.removeprefix(_GYM_PREFIX), held_out)
    elif isinstance(source, str | os.PathLike):
        paths = readers.find_files(name) if name else []
        if paths:
            return (record for path in paths for record in readers.read_records(path, columns))
        if not isinstance(source, str) or not _is_hub_name(source):
            where = f"in {name!r}" if os.path.isdir(name) else repr(name)
            raise RljaxError(
                f"There is no data file {where}. "
                f"Check the path, or name a built-in task: {', '.join(_BUILT_IN_TASKS)}."
            )
        source = _load_from_hub(source, default_split)
    elif isinstance(source, list | tuple) and source and all(map(_is_path, source)):
        return (
            record
            for path in source
            for record in _records(path, os.fspath(path), columns, default_split)
        )
    elif hasattr(source, "itertuples"):  # Iterating over a DataFrame would give its columns' names.
        source = source.to_dict("records")
    elif isinstance(source, Mapping | io.IOBase) or not isinstance(source, Iterable):
        raise RljaxError(
            f"Data must be a path or a list of rows, not a {type(source).__name__}. "
            'From a set of splits, pick one: data["train"].'
        )
    return readers.numbered(readers.with_arrow_layout(source), name)


def _is_path(item: Any) -> bool:
    return isinstance(item, os.PathLike) or (
        isinstance(item, str) and bool(_FILE_ENDING.search(item))
    )


def _as_bytes(record: Any) -> bytes:
    """Serializes a record for the fingerprint. Runs store that, so this must not change."""

    def to_json(value: Any) -> Any:
        return value.tolist() if hasattr(value, "tolist") else str(value)

    if isinstance(record, Mapping):
        record = dict(record)
    return json.dumps(record, default=to_json, skipkeys=True).encode()


def _summarize(name: str, maker: RowMaker) -> str:
    """Returns a sentence that says which columns the prompts and the answers came from."""
    parts = []
    for (prompt_columns, answer_column), count in maker.columns_used.most_common():
        rows = "1 row" if count == 1 else f"{count:,} rows"
        prompt = " + ".join(map(repr, prompt_columns))
        answer = f"the answer from {answer_column!r}" if answer_column else "no answer"
        parts.append(f"{rows} with the prompt from {prompt} and {answer}")
    return f"{name}: {'; '.join(parts)}."


# Rows from other packages: Hugging Face data sets, and reasoning-gym's generated tasks.


def _is_hub_name(source: str) -> bool:
    """Returns whether a source is OWNER/NAME[/SUBSET][:SPLIT], and not a mistyped path."""
    is_path = _FILE_ENDING.search(source) or os.path.isdir(source.partition("/")[0])
    return bool(_HUB_NAME.fullmatch(source)) and not is_path


def _load_from_hub(source: str, default_split: str) -> Iterable[Any]:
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
            dataset = _load_cached_commit(dataset, name, split, pinned)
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


def _load_cached_commit(newest: Any, name: str, split: str, commit: str) -> Any:
    """Opens a cached commit, since offline `datasets` gives its newest for any revision."""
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


def _generate_with_gym(task: str, held_out: bool) -> list[Any]:
    """Generates a task's training or held-out rows. No held-out question is among the former."""
    gym = import_extra("reasoning-gym", f"The task {task!r}")
    known = sorted(gym.factory.DATASETS.keys() - {"composite"})
    if task not in known:
        raise unknown_name_error("reasoning-gym task", task, known)
    # A row's seed is the data set's seed plus its index, so training starts after these seeds.
    rows = list(gym.create_dataset(task, size=_GYM_HELD_OUT_ROWS, seed=0))
    if held_out:
        return rows
    questions = {row["question"] for row in rows}
    others = gym.create_dataset(task, size=_GYM_TRAINING_ROWS, seed=_GYM_HELD_OUT_ROWS)
    return [row for row in others if row["question"] not in questions]


# Checks on a whole set of rows.


def _repetition_warnings(rows: Sequence[Row], source: str) -> Iterator[str]:
    prompts = (row["prompt"] for row in rows)
    distinct = len(
        {hash(prompt if isinstance(prompt, str) else repr(prompt)) for prompt in prompts}
    )
    if len(rows) >= 2 * distinct and len(rows) >= 10:
        yield (
            f"{source} has {distinct:,} different prompts in {len(rows):,} rows, so an epoch "
            f"repeats each about {len(rows) / distinct:.0f} times."
        )


def _totals_faults(rows: Sequence[Row], source: str) -> Iterator[Fault]:
    """Yields a fault if the last row looks like a spreadsheet's totals."""
    prompt = rows[-1]["prompt"]
    if len(rows) < 2 or not isinstance(prompt, str) or not _TOTALS.fullmatch(prompt):
        return
    # A word such as "average" is a question if its answer is a word too.
    if not re.search(r"[^\W\d]{2}", str(rows[-1].get("answer") or "")):
        message = (
            f"{source}: the last row, {prompt!r}, looks like a spreadsheet's totals. "
            "Remove it, or if it is a question, move it up."
        )
        yield Fault("doubtful reading", message)


def _media_faults(rows: Sequence[Row], source: str, columns: Columns) -> Iterator[Fault]:
    """Yields a fault for each column that holds images, videos or audio."""
    names = {name for row_names in set(map(tuple, rows)) for name in row_names}
    for name in sorted(name for name in names if _MEDIA_COLUMN.fullmatch(normalize_name(name))):
        numbers = [number for number, row in enumerate(rows, 1) if _is_media(name, row.get(name))]
        if numbers and normalize_name(name) not in columns.ignored:
            message = (
                f"{source}: the column {name!r} is filled in {format_row_numbers(numbers)}, but "
                "the models read only text. Remove those rows, or if the questions don't need "
                "that column, name it in data.ignore_columns."
            )
            yield Fault("media", message)


def _is_media(column: str, value: Any) -> bool:
    if isinstance(value, str):
        # Text under "image" may name a container, so it counts only if it names a media file.
        is_filled_list = normalize_name(column).endswith("s") and value.strip() not in ("", "[]")
        return is_filled_list or _MEDIA_FILE.search(value) is not None
    if isinstance(value, Sequence | Mapping):
        return bool(value)
    return value is not None
