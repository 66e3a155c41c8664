"""Rows from other packages: Hugging Face data sets, and reasoning-gym's generated tasks."""

import os
import re
from collections.abc import Iterable
from typing import Any

from rljax.errors import RljaxError, unknown_name
from rljax.importing import import_extra

GYM = "reasoning-gym:"
_GYM_TRAINING_ROWS, _GYM_HELD_OUT_ROWS = 2000, 200
_HUB_NAME = re.compile(r"(?P<name>\w[\w.-]*/\w[\w.-]*)(?:/(?P<subset>[\w.-]+))?(?::(?P<split>.+))?")
FILE_ENDING = re.compile(r"\.(jsonl?|ndjson|[ct]sv|parquet|txt|gz)$", re.I)


def is_hub_name(source: str) -> bool:
    """OWNER/NAME[/SUBSET][:SPLIT], unless it looks like a mistyped path."""
    is_path = FILE_ENDING.search(source) or os.path.isdir(source.partition("/")[0])
    return bool(_HUB_NAME.fullmatch(source)) and not is_path


def from_hub(source: str, default_split: str) -> Iterable[Any]:
    datasets = import_extra(
        "datasets", f"There is no file {source!r}. As a data set on the Hub, it"
    )
    name, subset, split = _HUB_NAME.fullmatch(source).groups()  # type: ignore[union-attr]
    try:
        return datasets.load_dataset(name, subset, split=split or default_split)
    except Exception as error:
        raise RljaxError(
            f"{source!r} is no file, and can't be loaded from the Hub: {str(error)[:400]}\n"
            "Check the path, or write OWNER/NAME[/SUBSET][:SPLIT]."
        ) from error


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
