"""The contract between the trainer and a reward function, which follows TRL's convention.

`call_reward` gives a function one group of responses, as keyword arguments that hold one entry
per response. It returns the checked scores, with a tally of the questions that the function's
judge answered. The rest of the file picks that call's arguments, and the process that makes it.
"""

import asyncio
import contextlib
import contextvars
import functools
import inspect
import json
import math
import reprlib
import threading
from collections.abc import Awaitable, Callable, Collection, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from dataclasses import dataclass
from types import CodeType
from typing import Any, NamedTuple, TypeVar

from rljax.errors import RljaxError

Function = TypeVar("Function", bound=Callable[..., Any])

_IN_PROCESS = "_rljax_in_process"  # The attribute that `in_process` sets.
_thread_state = threading.local()
_async_reward_thread = ThreadPoolExecutor(1, thread_name_prefix="rljax-async-reward")
_tallies: ContextVar["list[JudgeTally] | None"] = ContextVar("judge_tallies", default=None)

_TRL_EXTRAS = ("trainer_state", "log_metric", "log_extra")  # TRL's arguments that aren't lists.
# `Scorer` sends the TrainerState as a column under this key, which can't be a parameter's name.
STATE_KEY = "(trainer state)"


@dataclass(frozen=True)
class TrainerState:
    """The fields of transformers' `TrainerState` that tell a reward how far the run is.

    Attributes:
        global_step: the steps that had been taken by the weights that finished the group. It
            depends on the group alone, so it is the same when a resume scores the group again.
        epoch: `global_step`, in passes over the training prompts.
    """

    global_step: int = 0
    max_steps: int = 0
    epoch: float = 0.0
    is_world_process_zero: bool = True
    is_local_process_zero: bool = True  # A host has only one process.


class RewardLog:
    """Collects what a reward logs in one call, on `count` responses.

    Attributes:
        metrics: each value that was logged, with its name.
        extras: for each response, its logged values by name, as JSON.
    """

    def __init__(self, reward: str, count: int) -> None:
        self._reward = reward
        self.metrics: list[tuple[str, float]] = []
        self.extras: list[dict[str, Any]] = [{} for _ in range(count)]

    def log_metric(self, name: str, value: Any) -> None:
        """Logs a number, whose mean over a step's calls joins the step's metrics."""
        self._check_name("log_metric", name)
        try:
            self.metrics.append((name, float(value)))
        except (TypeError, ValueError):
            raise RljaxError(
                f"Reward {self._reward!r} must give log_metric one number for {name!r}, "
                f"not {reprlib.repr(value)}."
            ) from None

    def log_extra(self, column: str, values: Any) -> None:
        """Logs a value for each response, which is written beside it in the run's samples."""
        self._check_name("log_extra", column)
        is_list = isinstance(values, Iterable) and not isinstance(values, str)
        items = list(values) if is_list else []
        if len(items) != len(self.extras):
            raise RljaxError(
                f"Reward {self._reward!r} must give log_extra a value of {column!r} for each of "
                f"its {len(self.extras)} responses, not {reprlib.repr(values)}."
            )
        for extras, item in zip(self.extras, items, strict=True):
            extras[column] = json.loads(json.dumps(item, default=_as_json, skipkeys=True))

    def _check_name(self, function: str, name: Any) -> None:
        if not isinstance(name, str) or not name:
            raise RljaxError(f"Reward {self._reward!r} must give {function} a name, not {name!r}.")


class JudgeTally(NamedTuple):
    """How many questions a judge answered and failed to answer, so that an outage is noticed.

    A reward's scores can't show that: `generative_verifier` scores some responses without its
    judge, and a missing score may only mean that a row has no rubric.
    """

    answered: int = 0
    unanswered: int = 0
    cause: str = ""  # Why the last unanswered question got no answer.


class ScoreList(list[float]):
    """The scores from one call of a reward function, with its judge's tally and its log."""

    judge = JudgeTally()
    log: RewardLog


def call_reward(
    name: str, function: Callable, arguments: Mapping[str, list], count: int
) -> ScoreList:
    """Calls a reward function on `count` responses, and returns their scores, with NaN for missing.

    As in TRL, the function may name `trainer_state`, `log_metric` and `log_extra`. Through
    `**kwargs` it gets one of those only if its own code spells the name.

    Raises RljaxError if the function doesn't return one valid score for each response.
    """
    columns = {key: list(column) for key, column in arguments.items()}
    log = RewardLog(name, count)
    offered = {
        "trainer_state": columns.pop(STATE_KEY, [TrainerState()])[0],
        "log_metric": log.log_metric,
        "log_extra": log.log_extra,
    }
    wanted = _wanted_extras(list(wrapper_chain(function)))
    keywords = {key: offered[key] for key in wanted - bound_keywords(function).keys()}
    with collect_judge_tallies() as tallies:
        result = function(**keywords | columns)  # A data column overrides an extra of its name.
        if inspect.isawaitable(result):
            result = _wait_for(result)
    scores = _to_python(result)
    if not isinstance(scores, list | tuple) or len(scores) != count:
        raise RljaxError(
            f"Reward {name!r} must return a list with one score for each of its {count} "
            f"responses, but returned {reprlib.repr(scores)}."
        )
    checked = ScoreList(as_score(name, score) for score in scores)
    checked.judge = sum_tallies(tallies)
    checked.log = log
    return checked


def as_score(name: str, score: Any) -> float:
    """Returns a reward's score as a float, with NaN for None. Raises RljaxError if invalid."""
    score = _to_python(score)
    if score is None:
        return math.nan
    try:
        if not math.isinf(score):
            return float(score)
    except (TypeError, OverflowError):
        pass
    raise RljaxError(
        f"Reward {name!r} returned the score {reprlib.repr(score)}. "
        "A score is a finite number, a bool, or None for missing."
    )


def check_arguments(name: str, function: Callable, available: Collection[str]) -> None:
    """Raises RljaxError if the function requires an argument that it would not be given."""
    if not callable(function):
        raise RljaxError(f"Reward {name!r} must be a function, not {reprlib.repr(function)}.")
    for parameter in inspect.signature(function).parameters.values():
        variadic = parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
        if variadic or parameter.default is not parameter.empty:
            continue
        if parameter.kind is parameter.POSITIONAL_ONLY:
            raise RljaxError(f"Reward {name!r} must accept {parameter.name!r} by keyword.")
        if parameter.name not in (*available, *_TRL_EXTRAS):
            message = (
                f"Reward {name!r} requires the argument {parameter.name!r}, but the data has no "
                f"such column. Available: {', '.join(sorted(available))}."
            )
            if parameter.name == "answer":
                message += " If the answers have another name, set data.answer_column to it."
            raise RljaxError(message)


def wanted_arguments(function: Callable, arguments: Mapping[str, list]) -> dict[str, list]:
    """Returns copies of the arguments that the function names, or of all for `**kwargs`."""
    parameters = inspect.signature(function).parameters
    takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    # A data column must not override a setting that `functools.partial` has bound.
    settings = bound_keywords(function)
    return {
        key: list(column)
        for key, column in arguments.items()
        if (takes_all or key in parameters or key == STATE_KEY) and key not in settings
    }


def in_process(function: Function) -> Function:
    """Marks a reward function to run in the trainer's process, in order and with no time-out.

    Use it for one that keeps state, uses the accelerator or cannot be pickled.
    """
    marked: Any = function
    # Wrapping leaves the original unmarked, and bound methods take no attributes.
    if inspect.isroutine(function) or not hasattr(function, "__dict__"):
        marked = functools.wraps(function)(lambda *args, **kwargs: function(*args, **kwargs))
    if isinstance(marked, type):
        setattr(marked, _IN_PROCESS, True)
    else:
        object.__setattr__(marked, _IN_PROCESS, True)  # A frozen dataclass refuses `setattr`.
    return marked


def runs_in_process(function: Callable) -> bool:
    """Returns whether a function, or a setting bound to it, is marked with `in_process`.

    A local judge is such a setting.
    """
    return any(
        hasattr(layer, _IN_PROCESS) or hasattr(type(layer).__call__, _IN_PROCESS)
        for layer in (*wrapper_chain(function), *bound_keywords(function).values())
    )


def wrapper_chain(function: Any) -> Iterator[Any]:
    """Yields the function, and then each function that it wraps as a partial or a decorator."""
    while function is not None:
        yield function
        is_partial = isinstance(function, functools.partial)
        function = function.func if is_partial else getattr(function, "__wrapped__", None)


def bound_keywords(function: Callable) -> dict[str, Any]:
    """Returns the keyword arguments that `functools.partial` has bound to a function."""
    partials = [layer for layer in wrapper_chain(function) if isinstance(layer, functools.partial)]
    return {key: value for partial in partials for key, value in partial.keywords.items()}


@contextlib.contextmanager
def collect_judge_tallies() -> Iterator[list[JudgeTally]]:
    """Yields a list that receives every judge tally recorded in the block.

    An enclosing block doesn't receive them.
    """
    tallies: list[JudgeTally] = []
    token = _tallies.set(tallies)
    try:
        yield tallies
    finally:
        _tallies.reset(token)


def record_tally(tally: JudgeTally) -> None:
    """Adds a judge's tally to the innermost block that collects tallies, if there is one."""
    tallies = _tallies.get()
    if tallies is not None:
        tallies.append(tally)


def sum_tallies(tallies: Iterable[JudgeTally]) -> JudgeTally:
    """Returns one tally with the sums of the counts, and the last cause."""
    result = JudgeTally()
    for tally in tallies:
        result = JudgeTally(
            answered=result.answered + tally.answered,
            unanswered=result.unanswered + tally.unanswered,
            cause=tally.cause or result.cause,
        )
    return result


def _to_python(value: Any) -> Any:
    """Converts an array or an array's scalar, from any library, to Python values."""
    return value.tolist() if hasattr(value, "tolist") else value


def _wait_for(awaitable: Awaitable) -> Any:
    """Runs an async reward to its end, and returns its result."""
    if _loop_is_running():  # As in a notebook. Loops do not nest.
        context = contextvars.copy_context()  # It holds the list of tallies.
        return _async_reward_thread.submit(context.run, _wait_for, awaitable).result()
    # The loop is kept, because clients and semaphores stay bound to the first one they meet.
    if not hasattr(_thread_state, "loop"):
        _thread_state.loop = asyncio.new_event_loop()
    return _thread_state.loop.run_until_complete(awaitable)


def _loop_is_running() -> bool:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return False
    return True


def _wanted_extras(layers: Sequence[Callable]) -> set[str]:
    """Returns the `_TRL_EXTRAS` that a reward asks for. `layers` are it and all that it wraps.

    A function with `**kwargs` asks for one by spelling its name, as in `kwargs["log_metric"]`.
    Other functions may rely on every keyword argument being a list.
    """
    parameters = inspect.signature(layers[0]).parameters
    wanted = set(parameters)
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        for layer in layers:
            function = layer if inspect.isroutine(layer) else type(layer).__call__
            wanted.update(_strings_in(getattr(function, "__code__", None)))
    return wanted.intersection(_TRL_EXTRAS)


def _strings_in(code: CodeType | None) -> Iterator[str]:
    for constant in code.co_consts if code else ():
        if isinstance(constant, str):
            yield constant
        elif isinstance(constant, CodeType):  # Of an inner function, or a comprehension.
            yield from _strings_in(constant)


def _as_json(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)
