"""Tasks: data with its rewards, read and checked before any weights load."""

import functools
import hashlib
import inspect
import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from ml_collections import ConfigDict

from rljax import config as settings
from rljax.config import Config, Positive
from rljax.data import sources
from rljax.data.layouts import Row
from rljax.errors import RljaxError, unknown_name
from rljax.rewards import contract, registry

RUN_ARGUMENTS = ("prompts", "completions", "completion_ids", "prompt_texts", "max_new_tokens")


@dataclass(frozen=True)
class _RewardFields:
    function: Any = None
    weight: float = 1.0
    gate: str = ""
    settings: Any = None


@dataclass(frozen=True)
class _TaskFields:
    name: str = "default"
    train: Any = None
    eval: Any = None
    weight: Positive = 1.0
    rewards: Any = "math"
    full_marks: float = 1.0


@dataclass(frozen=True)
class Reward:
    name: str
    function: Callable[..., Any]
    weight: float = 1.0
    gate: str = ""  # Another reward's name.


@dataclass(frozen=True)
class Task:
    name: str
    train: list[Row]
    eval: list[Row]
    rewards: tuple[Reward, ...]  # The first is the main one.
    weight: float = 1.0
    full_marks: float = 1.0

    @functools.cached_property
    def columns(self) -> list[str]:
        names = dict.fromkeys(name for row in (*self.train, *self.eval) for name in row)
        return [name for name in names if isinstance(name, str) and name != "prompt"]

    def fingerprint(self) -> str:
        digest = hashlib.sha256()
        for row in self.train:
            digest.update(json.dumps(row, default=str).encode())
        return digest.hexdigest()[:16]


def load_tasks(
    config: Config,
    *,
    data: Any = None,
    eval_data: Any = None,
    rewards: Any = None,
    training: bool = True,
) -> list[Task]:
    """The keyword arguments stand in for `data.train`, `data.eval` and `rewards`."""
    defaults = Config()
    given = {"train": data, "eval": eval_data, "rewards": rewards}
    given = {name: value for name, value in given.items() if value is not None}
    if not config.tasks:
        shorthand = {
            "train": config.data.train,
            "eval": config.data.eval,
            "rewards": config.rewards,
        }
        return [_load_task({**shorthand, **given}, "", training)]
    shorthand_used = (config.data.train, config.data.eval, config.rewards) != (
        defaults.data.train,
        defaults.data.eval,
        defaults.rewards,
    )
    if given or shorthand_used:
        raise RljaxError(
            "The config has `tasks`, so data.train, data.eval and rewards would be ignored. "
            "Put them into a task, or empty `tasks`."
        )
    tasks = [_load_task(task, f"tasks[{i}].", training) for i, task in enumerate(config.tasks)]
    if len({task.name for task in tasks}) < len(tasks):
        raise RljaxError("Two tasks have the same name. Give each its own `name`.")
    return tasks


def _load_task(values: Any, prefix: str, training: bool) -> Task:
    fields = settings.build(_TaskFields, values, prefix)
    held_out = None if isinstance(fields.eval, str) and not fields.eval else fields.eval
    if held_out is None and isinstance(fields.train, str) and fields.train in sources.BUILT_IN:
        held_out = fields.train + sources.HELD_OUT
    if training and fields.train is None:
        raise RljaxError(f"The task {fields.name!r} has no data. Set its `train`.")
    task = Task(
        name=fields.name,
        train=sources.load(fields.train) if training else [],
        eval=[] if held_out is None else sources.load(held_out),
        rewards=_load_rewards(fields.rewards, f"{prefix}rewards."),
        weight=fields.weight,
        full_marks=fields.full_marks,
    )
    for reward in task.rewards if task.train or task.eval else ():
        contract.check_arguments(reward.name, reward.function, [*RUN_ARGUMENTS, *task.columns])
        _check_references(reward, task.train, f"{prefix or 'data.'}train")
    _check_references(task.rewards[0], task.eval, f"{prefix or 'data.'}eval")
    return task


def _load_rewards(entries: Any, prefix: str) -> tuple[Reward, ...]:
    """From "a,b", a function, a list of such entries, or a mapping from names to entries."""
    if isinstance(entries, str):
        entries = [entry.strip() for entry in entries.split(",") if entry.strip()]
    if isinstance(entries, Mapping | ConfigDict):
        named = list(entries.items())
    else:
        named = [
            ("", entry) for entry in (entries if isinstance(entries, list | tuple) else [entries])
        ]
    rewards = tuple(_load_reward(name, entry, prefix) for name, entry in named)
    names = [reward.name for reward in rewards]
    if not names or len(set(names)) < len(names):
        raise RljaxError(f"A task needs at least one reward, each with its own name, not {names}.")
    for reward in rewards:
        if reward.gate and reward.gate not in names:
            raise unknown_name("gate", reward.gate, names)
    return rewards


def _load_reward(name: str, entry: Any, prefix: str) -> Reward:
    values = entry if isinstance(entry, Mapping | ConfigDict) else {"function": entry}
    fields = settings.build(_RewardFields, values, f"{prefix}{name}.")
    function = name if fields.function is None else fields.function
    if isinstance(function, str):
        own_name, function = registry.resolve(function)
    elif callable(function):
        own_name = function_name(function)
    else:
        raise RljaxError(f"The reward {name!r} must be a function or a name, not {function!r}.")
    if fields.settings:
        try:
            inspect.signature(function).bind_partial(**fields.settings)
        except TypeError as error:
            raise RljaxError(f"Check the settings of the reward {name!r}: it {error}.") from error
        function = functools.partial(function, **fields.settings)
    return Reward(name or own_name, function, fields.weight, fields.gate)


def function_name(function: Any) -> str:
    function = getattr(function, "func", function)
    return getattr(function, "__name__", type(function).__name__)


def _check_references(reward: Reward, rows: list[Row], source: str) -> None:
    if "answer" not in inspect.signature(reward.function).parameters:
        return
    blank = [n for n, row in enumerate(rows, 1) if not str(row.get("answer", "")).strip()]
    blank += [n for n, row in enumerate(rows, 1) if row.get("answer", "") is None]
    if blank and reward.function in registry.BUILT_IN.values():
        raise RljaxError(
            f"{source} has no reference answer in {listing(sorted(blank))}, and the reward "
            f"{reward.name!r} needs one. Fill in the answer, or remove the row."
        )


def listing(numbers: list[int]) -> str:
    more = f" and {len(numbers) - 10} more" if len(numbers) > 10 else ""
    return f"row{'s' * (len(numbers) > 1)} {', '.join(map(str, numbers[:10]))}{more}"
