"""A task's training rows and its held-out sets, from whatever names them."""

from collections.abc import Mapping
from typing import Any

from ml_collections import ConfigDict

from rljax.config.fields import Config
from rljax.data import replies, sources
from rljax.data.columns import Columns
from rljax.data.faults import FaultKind
from rljax.episodes.toolbox import Toolbox
from rljax.errors import RljaxError, check_not_from_python

_FROM_ENVIRONMENT = "environment"  # As a source of data: prompts that are empty until the reset.
_SEEDS = {"train": range(10_000), "test": range(10_000, 10_064)}


def read(
    config: Config,
    columns: Columns,
    toolbox: Toolbox | None,
    allows_faults: bool,
    source: Any,
    name: str,
    split: str,
) -> sources.Loaded:
    """Reads one split. With `allows_faults`, what a new run would refuse is only a warning."""
    check_not_from_python(source, name)
    if not _is_from_environment(source):
        loaded = sources.read(source, columns, split, hashes=split == "train")
    elif toolbox and toolbox.has_environment:
        seeded = [{"prompt": "", "seed": seed} for seed in _SEEDS[split]]
        loaded = sources.Loaded(seeded, f"{name}: the prompts are the environment's own.")
    else:
        raise RljaxError(f"{name} is {source!r}, but there is no environment. Set one.")
    if toolbox:
        toolbox.check_rows(loaded.rows, name)
    if config.data.supervised:  # A reply to imitate may be any text.
        faults = (fault for fault in loaded.faults if fault.kind != "answer among no options")
        loaded = loaded._replace(faults=tuple(faults))
    loaded = loaded.refusing([] if allows_faults else _refused_faults(toolbox))
    rows = loaded.rows[: config.eval.prompts or None] if split == "test" else loaded.rows
    if not config.data.supervised:
        return loaded._replace(rows=rows)
    rows, summary = replies.completed(rows, columns.answer, name)
    return loaded._replace(rows=rows, summary=f"{loaded.summary}\n{summary}")


def _refused_faults(toolbox: Toolbox | None) -> list[FaultKind]:
    kinds: list[FaultKind] = ["media", "doubtful reading", "answer among no options"]
    if not (toolbox and toolbox.has_environment):  # Its reset gets every column, and may show it.
        kinds.append("unseen column")
    return kinds


def _is_from_environment(source: Any) -> bool:
    return isinstance(source, str) and source.removesuffix(sources.HELD_OUT) == _FROM_ENVIRONMENT


def held_out_sources(train: Any, given: Any) -> dict[str, Any]:
    """By name. A single one has the name ""."""
    if isinstance(given, Mapping | ConfigDict):
        if not all(isinstance(name, str) and name for name in given):
            raise RljaxError("Each held-out set needs a name, which is text.")
        if {"prompt", "messages", "question"} & set(given):
            raise RljaxError(
                "Held-out data is a list of rows, or a mapping from names to such lists."
            )
        return dict(sorted(given.items()))  # As a ConfigDict would.
    if given is not None and not (isinstance(given, str) and not given):
        return {"": given}
    is_generated = sources.is_generated(train) or _is_from_environment(train)
    return {"": train.removesuffix(sources.HELD_OUT) + sources.HELD_OUT} if is_generated else {}
