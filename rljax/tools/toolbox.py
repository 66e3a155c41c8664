"""Loads a task's tools and environments from the config, and builds their JSON schemas.

`FailureMonitor`, at the end, stops a run whose tool calls keep failing.
"""

import contextlib
import functools
import inspect
import threading
import time
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from types import NoneType
from typing import Any

from ml_collections import ConfigDict

from rljax import tools as built_in
from rljax.config.fields import Config
from rljax.errors import (
    RljaxError,
    check_not_python_placeholder,
    describe_error,
    format_row_numbers,
    unknown_name_error,
)
from rljax.importing import function_name, import_object
from rljax.models import hub
from rljax.models.tokenizer import Row
from rljax.rewards.sandbox import check_sandbox
from rljax.tools.arguments import coerce
from rljax.tools.calling import Tool, ToolExecutor, run_in_background

Schema = dict[str, Any]

# The optional methods of an environment that rljax calls, each with its arguments.
_HOOKS = {"get_reward": ["self"], "respond": ["self", "text"], "close": ["self"]}
_RESERVED_METHODS = ("reset", *_HOOKS)  # Every other public method is a tool.
_BUILT_IN_NAMES = {
    "tool": [name for name, _ in inspect.getmembers(built_in, inspect.isfunction)],
    "environment": [name for name, _ in inspect.getmembers(built_in, inspect.isclass)],
}

_FAILED_BATCHES_TO_STOP = 3
# A model that can't write a call yet may still learn to, so it gets longer.
_BATCHES_OF_MALFORMED_CALLS_TO_STOP = 6
_FAILED_EPISODES_TO_STOP = 8
_TIME_OUTS_TO_STOP = 16


@dataclass(frozen=True)
class ToolSet:
    """The tools and the environment that one episode has.

    Attributes:
        functions: the tools that are functions, by name.
        schemas: every tool's schema, by name. The environment's methods are among them.
        factory: makes an environment. It is None if the episode has no environment.
        environment_class: the class of the factory's objects.
    """

    functions: Mapping[str, Callable]
    schemas: Mapping[str, Schema]
    factory: Callable[[], Any] | None = None
    environment_class: type = NoneType

    @functools.cached_property
    def tools(self) -> dict[str, Tool]:
        return {
            name: Tool(function, is_built_in=function is getattr(built_in, name, None))
            for name, function in self.functions.items()
        }

    def environment_has(self, method: str) -> bool:
        return hasattr(self.environment_class, method)

    def checked_arguments(self, name: str, arguments: Mapping[str, Any]) -> dict[str, Any]:
        """Returns a call's arguments with the types that the tool's schema asks for.

        Raises a ValueError, whose message is for the model, if the call doesn't fit the schema.
        """
        if name not in self.schemas:
            raise ValueError(f"There is no tool {name!r}. Choose from: {', '.join(self.schemas)}.")
        parameters = self.schemas[name]["function"]["parameters"]
        properties = parameters["properties"]
        unknown = arguments.keys() - properties.keys()
        missing = set(parameters.get("required", [])) - arguments.keys()
        if unknown or missing:
            raise ValueError(
                f"{name} takes the arguments {list(properties)}, not {list(arguments)}."
            )
        return {key: coerce(key, value, properties[key]) for key, value in arguments.items()}


@dataclass(frozen=True)
class Toolbox:
    """All of one task's tools and environments, with the executor that calls them.

    Attributes:
        tool_sets: a tool set for each value of the rows' column `environment`. If all the rows
            share one tool set, its key is None.
        parser: the user's parser of tool calls, if there is one.
    """

    tool_sets: Mapping[str | None, ToolSet]
    executor: ToolExecutor
    parser: Callable[[str], Any] | None
    failure_monitor: "FailureMonitor"

    @classmethod
    def from_config(
        cls,
        config: Config,
        executor: ToolExecutor | None = None,
        *,
        tools: Any = None,
        environment_factory: Any = None,
        parser: Any = None,
    ) -> "Toolbox | None":
        """Loads the config's tools and environments, or returns None if there are none.

        A keyword argument that isn't None is used in place of the config's field.
        """
        if tools is None:
            tools = config.tools
        if environment_factory is None:
            environment_factory = config.environment
        if parser is None:
            parser = config.episodes.parser

        functions = _load_tools(tools)
        if built_in.python in functions and not config.data.supervised:
            check_sandbox()
        executor = executor or ToolExecutor(config.episodes)
        if isinstance(environment_factory, Mapping | ConfigDict) and environment_factory:
            environments = dict(environment_factory.items())
        elif environment_factory or functions:
            environments = {None: environment_factory or None}
        else:
            return None
        tool_sets = {
            name: _load_tool_set(functions, entry, executor) for name, entry in environments.items()
        }
        has_tools = any(tool_set.schemas for tool_set in tool_sets.values())
        if parser and not config.tasks and not has_tools:
            warnings.warn("The parser has no effect, since there is no tool to call.", stacklevel=2)
        return cls(
            tool_sets=tool_sets,
            executor=executor,
            parser=_load_callable("parser", parser) if parser else None,
            failure_monitor=FailureMonitor(),
        )

    @property
    def has_environment(self) -> bool:
        return any(tool_set.factory for tool_set in self.tool_sets.values())

    @property
    def has_reward(self) -> bool:
        """Whether any of the environments has a `get_reward`."""
        return any(tool_set.environment_has("get_reward") for tool_set in self.tool_sets.values())

    @property
    def code(self) -> tuple:
        """The functions and classes that a run hashes, to notice on a resume that they changed."""
        code_by_tool_set = [
            (*tool_set.functions.values(), tool_set.factory, tool_set.environment_class)
            for tool_set in self.tool_sets.values()
        ]
        return (*code_by_tool_set, self.parser)

    @property
    def rows_choose_environment(self) -> bool:
        """Whether each row names its environment, in the column `environment`."""
        return None not in self.tool_sets

    def tool_set_for(self, row: Row) -> ToolSet:
        return self.tool_sets[row["environment"] if self.rows_choose_environment else None]

    def schemas_for(self, row: Row) -> list[Schema]:
        """Returns the schemas of a row's tools, as the chat template takes them."""
        return list(self.tool_set_for(row).schemas.values())

    def check_rows(self, rows: Sequence[Row], source: str) -> None:
        """Raises if a row has to name its environment, and names none of the known ones."""
        if not self.rows_choose_environment:
            return
        names = list(self.tool_sets)
        bad_rows = [
            number for number, row in enumerate(rows, 1) if row.get("environment") not in names
        ]
        if bad_rows:
            raise RljaxError(
                f"The column 'environment' must be one of {', '.join(map(str, names))}, but isn't "
                f"in {format_row_numbers(bad_rows)} of {source}."
            )


def _load_tools(tools: Any) -> list[Callable]:
    """Loads tools that are given as a comma-separated string, a list or a single function."""
    if isinstance(tools, str):
        entries = [entry.strip() for entry in tools.split(",") if entry.strip()]
    elif isinstance(tools, list | tuple):
        entries = list(tools)
    else:
        entries = [tools]
    return [_load_callable("tool", entry) for entry in entries]


def _load_callable(kind: str, entry: Any) -> Callable:
    """Loads a "tool", "environment" or "parser" from a built-in name, `file.py:name` or itself."""
    check_not_python_placeholder(entry, kind)
    if isinstance(entry, str) and ":" not in entry and kind in _BUILT_IN_NAMES:
        if entry not in _BUILT_IN_NAMES[kind]:
            cause = unknown_name_error(kind, entry, _BUILT_IN_NAMES[kind])
            raise RljaxError(f"{cause} For your own, write file.py:name or module:name.")
        return getattr(built_in, entry)
    loaded = import_object(entry) if isinstance(entry, str) else entry
    if not callable(loaded):
        wanted = "a class, or a function that makes one" if kind == "environment" else "a function"
        raise RljaxError(f"The {kind} {loaded!r:.80} must be {wanted}.")
    return loaded


def _load_tool_set(
    functions: Sequence[Callable], environment: Any, executor: ToolExecutor
) -> ToolSet:
    """Makes the tool set of these functions and of an environment's entry, which may be None."""
    factory = None
    environment_class: type = NoneType
    if environment is not None:
        factory = _load_callable("environment", environment)
        environment_class = _environment_class(factory, executor)
        _check_environment_class(environment_class)
    methods = {
        name: method
        for name, method in inspect.getmembers(environment_class, inspect.isfunction)
        if not name.startswith("_") and name not in _RESERVED_METHODS
    }
    name_counts = Counter([*map(function_name, functions), *methods])
    if duplicates := [name for name, count in name_counts.items() if count > 1]:
        raise RljaxError(f"Two tools have the name {duplicates[0]!r}. Rename one.")

    functions_by_name = {function_name(function): function for function in functions}
    schemas = {name: _tool_schema(name, function) for name, function in functions_by_name.items()}
    for name, method in methods.items():
        schemas[name] = _tool_schema(name, method, environment_class.__name__)
    return ToolSet(
        functions=functions_by_name,
        schemas=schemas,
        factory=factory,
        environment_class=environment_class,
    )


def _environment_class(factory: Callable[[], Any], executor: ToolExecutor) -> type:
    """Returns the class of a factory's objects. If necessary, it makes one and closes it."""
    unwrapped = getattr(factory, "func", factory)
    if isinstance(unwrapped, type):
        return unwrapped
    try:
        environment = factory()
    except Exception as error:
        raise RljaxError(f"The environment's factory raised {describe_error(error)}") from error
    with contextlib.suppress(Exception):  # `close` may be missing, or rely on an earlier `reset`.
        returned = environment.close()
        if inspect.iscoroutine(returned):
            run_in_background(executor.call(lambda: returned)).result()
    return type(environment)


def _check_environment_class(environment_class: type) -> None:
    """Raises unless the class has a `reset`, and its hooks take the arguments that they get."""
    class_name = environment_class.__name__
    if not callable(getattr(environment_class, "reset", None)):
        raise RljaxError(f"The environment {class_name} needs a method reset(self, **row).")
    for name, arguments in _HOOKS.items():
        method = inspect.getattr_static(environment_class, name, None)
        if not inspect.isfunction(method):
            continue
        try:
            inspect.signature(method).bind(*arguments)
        except TypeError:
            raise RljaxError(
                f"{class_name}.{name} is called as {name}({', '.join(arguments)}), and is no "
                "tool. Change its arguments, or rename it."
            ) from None


def _tool_schema(name: str, function: Callable, class_name: str = "") -> Schema:
    """Builds a tool's JSON schema with transformers. `class_name` is given for a method."""
    try:
        schema = hub.transformers().utils.get_json_schema(getattr(function, "func", function))
    except Exception as error:
        message = (
            f"The tool {name!r} can't be described to the model: {error}\nGive it type hints, and "
            'a docstring with each argument under "Args:".'
        )
        if class_name:
            message += f" If it is no tool, begin its name in {class_name} with an underscore."
        raise RljaxError(message) from error
    schema["function"]["name"] = name

    # The model isn't shown the arguments that `functools.partial` has bound.
    parameters = schema["function"]["parameters"]
    bound_keywords = getattr(function, "keywords", {})
    unbound = inspect.signature(function).parameters.keys() - bound_keywords.keys()
    for bound in parameters["properties"].keys() - unbound:
        del parameters["properties"][bound]
        parameters["required"] = [key for key in parameters.get("required", []) if key != bound]
    return schema


class FailureMonitor:
    """Stops a run when one task's calls keep failing, since it would only train on the errors.

    Errors are counted by batch, because quick failures come back before slow results. An episode
    counts once, so a model that repeats one bad call doesn't stop a run.

    A `callee` is what was called, in the words of the error message: "a tool" covers all tools.
    """

    def __init__(self) -> None:
        self._streaks: defaultdict[str, _FailureStreak] = defaultdict(_FailureStreak)
        self._last_return_time: dict[str, float] = {}
        self._rows_timed_out: dict[str, list[int]] = {}
        self._lock = threading.Lock()

    def record_success(self, callee: str) -> None:
        """Records a call that worked, which ends the callee's streak when the batch ends."""
        with self._lock:
            self._streaks[callee].has_succeeded = True

    def record_failed_episode(self, callee: str) -> None:
        """Counts an episode at its first failure."""
        with self._lock:
            self._streaks[callee].episodes += 1

    def record_failure(self, callee: str, error: str, *, was_made: bool) -> None:
        """Records a failed call. One that is malformed fails without being made."""
        with self._lock:
            streak = self._streaks[callee]
            streak.has_failed = True
            if was_made:
                streak.last_error = error
            else:
                streak.last_malformed_call = error

    def end_batch(self) -> None:
        """Raises if every call has failed for several batches."""
        with self._lock:
            for callee, streak in list(self._streaks.items()):
                if streak.has_succeeded:
                    del self._streaks[callee]
                elif streak.has_failed:
                    streak.has_failed = False
                    streak.batches += 1
                    if reason := _reason_to_stop(callee, streak):
                        del self._streaks[callee]
                        raise RljaxError(reason)

    def record_return(self, name: str) -> None:
        """Records that a tool or a method has returned in time, with a result or an error."""
        self._last_return_time[name] = time.monotonic()
        self._rows_timed_out.pop(name, None)

    def record_time_out(self, name: str, start_time: float, row_id: int, timeout: float) -> None:
        """Records a time-out, and raises if the tool seems to be down: a batch could take hours.

        The calls that hang are the last of a batch to come back, and one prompt's may all hang. So
        only calls that started after the last return count, and they must be from several prompts.
        """
        if start_time < self._last_return_time.get(name, start_time):
            return
        rows = self._rows_timed_out.setdefault(name, [])
        rows.append(row_id)
        if len(rows) >= _TIME_OUTS_TO_STOP and len(set(rows)) > 1:
            del self._rows_timed_out[name]
            raise RljaxError(
                f"{len(rows)} calls of {name!r} in a row timed out after {timeout:g} s. Check what "
                "it waits for, or raise episodes.timeout."
            )


@dataclass
class _FailureStreak:
    """The failures since the last batch in which a call worked."""

    has_succeeded: bool = False  # In this batch.
    has_failed: bool = False  # In this batch.
    batches: int = 0
    episodes: int = 0
    last_error: str = ""  # The error of the last call that was made.
    last_malformed_call: str = ""  # The error of the last call that couldn't be made.


def _reason_to_stop(callee: str, streak: _FailureStreak) -> str:
    """Returns the message with which to stop the run, or "" if the streak is still too short."""
    if streak.episodes < _FAILED_EPISODES_TO_STOP:
        return ""
    cause = f"Every call of {callee} has failed, in {streak.batches} batches in a row."
    if streak.last_error and streak.batches >= _FAILED_BATCHES_TO_STOP:
        return f"{cause} The last error was: {streak.last_error[:600]}"
    if streak.batches >= _BATCHES_OF_MALFORMED_CALLS_TO_STOP:
        return (
            f"{cause} None could be made: check episodes.parser and the chat template, or teach "
            f"the format with `sft` first. The last error was: {streak.last_malformed_call[:600]}"
        )
    return ""
