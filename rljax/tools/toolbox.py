"""A task's tools and environments: from their entries in the config to what a row's model gets."""

import contextlib
import functools
import inspect
import threading
import time
import warnings
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from types import NoneType
from typing import Any

from ml_collections import ConfigDict

from rljax import tools as built_in
from rljax.config.fields import Config
from rljax.errors import RljaxError, check_not_from_python, described, listing, unknown_name
from rljax.importing import function_name, import_object
from rljax.models import hub
from rljax.models.tokenizer import Row
from rljax.rewards.sandbox import check_sandbox
from rljax.tools.arguments import typed
from rljax.tools.calling import Caller, Tool, begin

# Stops a run whose tools or environment keep failing, since it would train on the errors.

_FAILED_BATCHES_TO_STOP = 3
# A model that can't write a call yet may still learn to, so it gets longer.
_BATCHES_OF_BROKEN_CALLS_TO_STOP = 6
_FAILED_EPISODES_TO_STOP = 8
_TIME_OUTS_TO_STOP = 16


@dataclass
class _Streak:
    """The failures since the last batch in which a call worked."""

    has_worked: bool = False  # In this batch.
    has_failed: bool = False  # In this batch.
    batches: int = 0
    episodes: int = 0
    last_error: str = ""  # Of a call that was made.
    last_refusal: str = ""  # Of a call that couldn't be read, or that had wrong arguments.


class FailureWatch:
    """Follows the calls of one task.

    Errors are counted by batch, because quick failures come back before slow results. An episode
    counts once, so a model that repeats one bad call doesn't stop a run.
    """

    def __init__(self) -> None:
        self._streaks: dict[str, _Streak] = {}
        self._last_answered: dict[str, float] = {}
        self._rows_timed_out: dict[str, list[int]] = {}
        self._lock = threading.Lock()

    def note_success(self, callee: str) -> None:
        """`callee` is what was called, as an error would name it: "a tool" covers all tools."""
        with self._lock:
            self._streaks.setdefault(callee, _Streak()).has_worked = True

    def note_failed_episode(self, callee: str) -> None:
        """Counts an episode at its first failure."""
        with self._lock:
            self._streaks.setdefault(callee, _Streak()).episodes += 1

    def note_failure(self, callee: str, error: str, *, was_made: bool) -> None:
        """A call that can't be read, or that has wrong arguments, fails without being made."""
        with self._lock:
            streak = self._streaks.setdefault(callee, _Streak())
            streak.has_failed = True
            if was_made:
                streak.last_error = error
            else:
                streak.last_refusal = error

    def end_batch(self) -> None:
        """Raises if every call has failed for several batches."""
        with self._lock:
            for callee, streak in list(self._streaks.items()):
                if streak.has_worked:
                    del self._streaks[callee]
                elif streak.has_failed:
                    streak.has_failed = False
                    streak.batches += 1
                    if problem := _problem(callee, streak):
                        del self._streaks[callee]
                        raise RljaxError(problem)

    def note_answer(self, name: str) -> None:
        """Notes that a tool or a method has come back in time, with a result or an error."""
        self._last_answered[name] = time.monotonic()
        self._rows_timed_out.pop(name, None)

    def note_time_out(self, name: str, began: float, row: int, timeout: float) -> None:
        """Raises once one tool has stopped answering, because a batch could then take hours.

        The calls that hang are the last of a batch to come back, and one prompt's may all hang. So
        it counts only calls that began after the last answer, and needs several prompts.
        """
        if began < self._last_answered.get(name, began):
            return
        rows = self._rows_timed_out.setdefault(name, [])
        rows.append(row)
        if len(rows) >= _TIME_OUTS_TO_STOP and len(set(rows)) > 1:
            del self._rows_timed_out[name]
            raise RljaxError(
                f"{len(rows)} calls of {name!r} in a row timed out after {timeout:g} s. Check what "
                "it waits for, or raise episodes.timeout."
            )


def _problem(callee: str, streak: _Streak) -> str:
    if streak.episodes < _FAILED_EPISODES_TO_STOP:
        return ""
    cause = f"Every call of {callee} has failed, in {streak.batches} batches in a row."
    if streak.last_error and streak.batches >= _FAILED_BATCHES_TO_STOP:
        return f"{cause} The last error was: {streak.last_error[:600]}"
    if streak.batches >= _BATCHES_OF_BROKEN_CALLS_TO_STOP:
        return (
            f"{cause} None could be made: check episodes.parser and the chat template, or teach "
            f"the format with `sft` first. The last error was: {streak.last_refusal[:600]}"
        )
    return ""


# A task's tools and environments: from their entries in the config to what a row's model gets.

Schema = dict[str, Any]

_HOOKS = {"get_reward": ["self"], "respond": ["self", "text"], "close": ["self"]}
_NO_TOOLS = ("reset", *_HOOKS)
_BUILT_IN = {
    "tool": [name for name, _ in inspect.getmembers(built_in, inspect.isfunction)],
    "environment": [name for name, _ in inspect.getmembers(built_in, inspect.isclass)],
}


@dataclass(frozen=True)
class ToolSet:
    """What one episode has. A schema with no function is of one of the environment's methods."""

    functions: Mapping[str, Callable]
    schemas: Mapping[str, Schema]
    factory: Callable[[], Any] | None = None
    kind: type = NoneType  # The class of the factory's objects.

    @functools.cached_property
    def tools(self) -> dict[str, Tool]:
        return {
            name: Tool(function, is_built_in=function is getattr(built_in, name, None))
            for name, function in self.functions.items()
        }

    @property
    def can_save(self) -> bool:
        return hasattr(self.kind, "__setstate__")

    def arguments(self, name: str, given: Mapping[str, Any]) -> dict[str, Any]:
        """A call's, checked against its schema. A fault is a ValueError for the model to read."""
        if name not in self.schemas:
            raise ValueError(f"There is no tool {name!r}. Choose from: {', '.join(self.schemas)}.")
        stated = self.schemas[name]["function"]["parameters"]
        known, required = stated["properties"], stated.get("required", [])
        if given.keys() - known.keys() or set(required) - given.keys():
            raise ValueError(f"{name} takes the arguments {list(known)}, not {list(given)}.")
        return {key: typed(key, value, known[key]) for key, value in given.items()}


@dataclass(frozen=True)
class Toolbox:
    kits: Mapping[str | None, ToolSet]  # By a row's column `environment`, or one under None.
    caller: Caller
    parser: Callable[[str], Any] | None = None
    failures: FailureWatch = field(default_factory=FailureWatch)

    @classmethod
    def of(cls, config: Config, caller: Caller | None = None, **given: Any) -> "Toolbox | None":
        """`given` has `tools`, `environment_factory` or `parser`, in place of the config's."""
        stated = {
            "tools": config.tools,
            "environment_factory": config.environment,
            "parser": config.episodes.parser,
        }
        tools, factories, parser = (
            entry if given.get(name) is None else given[name] for name, entry in stated.items()
        )
        if isinstance(tools, str):
            tools = [entry.strip() for entry in tools.split(",") if entry.strip()]
        entries = tools if isinstance(tools, list | tuple) else [tools]
        functions = [_resolve("tool", entry) for entry in entries]
        if built_in.python in functions and not config.data.supervised:
            check_sandbox()
        caller = caller or Caller(config.episodes)
        if isinstance(factories, Mapping | ConfigDict) and factories:
            kits: dict = {key: _kit(functions, entry, caller) for key, entry in factories.items()}
        elif factories or functions:
            kits = {None: _kit(functions, factories or None, caller)}
        else:
            return None
        if parser and not config.tasks and not any(kit.schemas for kit in kits.values()):
            warnings.warn("The parser has no effect, since there is no tool to call.", stacklevel=2)
        return cls(kits, caller, _resolve("parser", parser) if parser else None)

    @property
    def has_environment(self) -> bool:
        return any(kit.factory for kit in self.kits.values())

    @property
    def has_reward(self) -> bool:
        return any(hasattr(kit.kind, "get_reward") for kit in self.kits.values())

    @property
    def code(self) -> tuple:
        own = ((*kit.functions.values(), kit.factory, kit.kind) for kit in self.kits.values())
        return (*own, self.parser)

    def kit_for(self, row: Row) -> ToolSet:
        return self.kits[None] if None in self.kits else self.kits[row["environment"]]

    def schemas_for(self, row: Row) -> list[Schema]:
        return list(self.kit_for(row).schemas.values())

    def check_rows(self, rows: Sequence[Row], source: str) -> None:
        names = list(self.kits)
        lost = [n for n, row in enumerate(rows, 1) if row.get("environment") not in names]
        if lost and None not in self.kits:
            raise RljaxError(
                f"The column 'environment' must be one of {', '.join(map(str, names))}, but isn't "
                f"in {listing(lost)} of {source}."
            )


def _resolve(kind: str, entry: Any) -> Callable:
    check_not_from_python(entry, kind)
    if isinstance(entry, str) and ":" not in entry and kind in _BUILT_IN:
        if entry not in _BUILT_IN[kind]:
            cause = unknown_name(kind, entry, _BUILT_IN[kind])
            raise RljaxError(f"{cause} For your own, write file.py:name or module:name.")
        return getattr(built_in, entry)
    found = import_object(entry) if isinstance(entry, str) else entry
    if not callable(found):
        wanted = "a class, or a function that makes one" if kind == "environment" else "a function"
        raise RljaxError(f"The {kind} {found!r:.80} must be {wanted}.")
    return found


def _kit(functions: Sequence[Callable], entry: Any, caller: Caller) -> ToolSet:
    factory = None if entry is None else _resolve("environment", entry)
    kind = _class_of(factory, caller) if factory else NoneType
    members = inspect.getmembers(kind, inspect.isfunction)
    methods = {name: x for name, x in members if name[0] != "_" and name not in _NO_TOOLS}
    if factory and not callable(getattr(kind, "reset", None)):
        raise RljaxError(f"The environment {kind.__name__} needs a method reset(self, **row).")
    for name, arguments in _HOOKS.items():
        _check_hook(kind, name, arguments)
    names = [*map(function_name, functions), *methods]
    if twice := [name for name, count in Counter(names).items() if count > 1]:
        raise RljaxError(f"Two tools have the name {twice[0]!r}. Rename one.")
    described_as: dict[str, Callable] = dict(
        zip(names, [*functions, *methods.values()], strict=True)
    )
    schemas = {
        name: _schema(name, x, kind.__name__ if name in methods else "")
        for name, x in described_as.items()
    }
    return ToolSet(dict(zip(names, functions, strict=False)), schemas, factory, kind)


def _check_hook(kind: type, name: str, arguments: list[str]) -> None:
    if inspect.isfunction(method := inspect.getattr_static(kind, name, None)):
        try:
            inspect.signature(method).bind(*arguments)
        except TypeError:
            raise RljaxError(
                f"{kind.__name__}.{name} is called as {name}({', '.join(arguments)}), and is no "
                "tool. Change its arguments, or rename it."
            ) from None


def _class_of(factory: Callable[[], Any], caller: Caller) -> type:
    if isinstance(kind := getattr(factory, "func", factory), type):
        return kind
    try:
        environment = factory()
    except Exception as error:
        raise RljaxError(f"The environment's factory raised {described(error)}") from error
    with contextlib.suppress(Exception):  # It may count on a reset.
        if inspect.iscoroutine(closing := environment.close()):
            begin(caller.call(lambda: closing)).result()
    return type(environment)


def _schema(name: str, function: Callable, owner: str) -> Schema:
    try:
        schema = hub.transformers().utils.get_json_schema(getattr(function, "func", function))
    except Exception as error:
        hidden = f" If it is no tool, begin its name in {owner} with an underscore." * bool(owner)
        raise RljaxError(
            f"The tool {name!r} can't be described to the model: {error}\nGive it type hints, and "
            f'a docstring with each argument under "Args:".{hidden}'
        ) from error
    schema["function"]["name"], stated = name, schema["function"]["parameters"]
    free = inspect.signature(function).parameters.keys() - getattr(function, "keywords", {}).keys()
    for bound in stated["properties"].keys() - free:  # By `functools.partial`.
        del stated["properties"][bound]
        stated["required"] = [x for x in stated.get("required", []) if x != bound]
    return schema
