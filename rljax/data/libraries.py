"""Rows from other packages: Hugging Face data sets, and reasoning-gym's generated tasks."""

import contextlib
import os
import re
from collections.abc import Iterable, Iterator
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from rljax.errors import RljaxError, unknown_name
from rljax.importing import import_extra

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
