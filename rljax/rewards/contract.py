"""How a reward function is called, and what it may return."""

import asyncio
import contextlib
import contextvars
import functools
import inspect
import math
import re
import reprlib
import threading
from collections.abc import Awaitable, Callable, Collection, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from typing import Any, NamedTuple, TypeVar

from rljax.errors import RljaxError

# Counts the questions that judges answer and fail to answer, so that an outage is noticed.
#
# A reward's scores can't show that: `generative_verifier` scores some responses without its judge,
# and a missing score may only mean that a row has no rubric.


class JudgeTally(NamedTuple):
    answered: int = 0
    unanswered: int = 0
    cause: str = ""  # Why the last unanswered question got no answer.


_recorded: ContextVar[list[JudgeTally] | None] = ContextVar("judge_tallies", default=None)


@contextlib.contextmanager
def collecting() -> Iterator[list[JudgeTally]]:
    """Yields a list that receives every tally recorded in the block. An outer block gets none."""
    tallies: list[JudgeTally] = []
    token = _recorded.set(tallies)
    try:
        yield tallies
    finally:
        _recorded.reset(token)


def record(tally: JudgeTally) -> None:
    """Adds the tally to the innermost `collecting` block, if there is one."""
    tallies = _recorded.get()
    if tallies is not None:
        tallies.append(tally)


def total(tallies: Iterable[JudgeTally]) -> JudgeTally:
    """Returns the sums of the counts, with the last cause."""
    result = JudgeTally()
    for tally in tallies:
        result = JudgeTally(
            answered=result.answered + tally.answered,
            unanswered=result.unanswered + tally.unanswered,
            cause=tally.cause or result.cause,
        )
    return result


# How a reward function is called, and what it may return.


Function = TypeVar("Function", bound=Callable[..., Any])

_IN_PROCESS = "_rljax_in_process"
_this_thread = threading.local()
_spare_thread = ThreadPoolExecutor(1, thread_name_prefix="rljax-async-reward")


class ScoreList(list[float]):
    """The scores from one call of a reward function, and how its judge fared during that call."""

    judge = JudgeTally()


def in_process(function: Function) -> Function:
    """Marks a reward function to run in the trainer's process, in order and with no time-out.

    Use it for one that keeps state, uses the accelerator or cannot be pickled.
    """
    marked: Any = function
    # Wrapping leaves the original unmarked, and bound methods take no attributes.
    if inspect.isroutine(function) or not hasattr(function, "__dict__"):
        marked = functools.wraps(function)(lambda *args, **kwargs: function(*args, **kwargs))
    set_attribute: Any = setattr if isinstance(marked, type) else object.__setattr__  # If frozen.
    set_attribute(marked, _IN_PROCESS, True)
    return marked


def runs_in_process(function: Callable) -> bool:
    """Whether the function is marked, or is bound to something that is, such as a local judge."""
    return any(
        hasattr(layer, _IN_PROCESS) or hasattr(type(layer).__call__, _IN_PROCESS)
        for layer in (*layers(function), *bound(function).values())
    )


def text_of(prompt_or_completion: str | Sequence[Mapping[str, Any]]) -> str:
    """The string itself, or the content of the last message."""
    if isinstance(prompt_or_completion, str):
        return prompt_or_completion
    content = prompt_or_completion[-1].get("content") if prompt_or_completion else None
    if isinstance(content, list):
        return "".join(part.get("text", "") for part in content)
    return content or ""


def check_arguments(name: str, function: Callable, available: Collection[str]) -> None:
    """Raises if the function requires an argument that it would not be given."""
    if not callable(function):
        raise RljaxError(f"Reward {name!r} must be a function, not {reprlib.repr(function)}.")
    for parameter in inspect.signature(function).parameters.values():
        variadic = parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
        if variadic or parameter.default is not parameter.empty:
            continue
        if parameter.kind is parameter.POSITIONAL_ONLY:
            raise RljaxError(f"Reward {name!r} must accept {parameter.name!r} by keyword.")
        if parameter.name not in available:
            raise RljaxError(
                f"Reward {name!r} requires the argument {parameter.name!r}, but the data has no "
                f"such column. Available: {', '.join(sorted(available))}."
            )


def wanted_arguments(function: Callable, arguments: Mapping[str, list]) -> dict[str, list]:
    """Copies of the arguments that the function names, or of all if it has `**kwargs`."""
    parameters = inspect.signature(function).parameters
    takes_all = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    # A data column must not override a setting that `functools.partial` has bound.
    settings = bound(function)
    return {
        key: list(column)
        for key, column in arguments.items()
        if (takes_all or key in parameters) and key not in settings
    }


def call(name: str, function: Callable, arguments: Mapping[str, list], count: int) -> ScoreList:
    """Scores `count` responses, with NaN for missing. A broken contract is an RljaxError."""
    with collecting() as tallies:
        result = function(**{key: list(column) for key, column in arguments.items()})
        if inspect.isawaitable(result):
            result = _wait_for(result)
    scores = _plain(result)
    if not isinstance(scores, list | tuple) or len(scores) != count:
        raise RljaxError(
            f"Reward {name!r} must return a list with one score for each of its {count} "
            f"responses, but returned {reprlib.repr(scores)}."
        )
    checked = ScoreList(as_score(name, score) for score in scores)
    checked.judge = total(tallies)
    return checked


def _plain(value: Any) -> Any:
    """Arrays and their scalars, from any library, as Python values."""
    return value.tolist() if hasattr(value, "tolist") else value


def as_score(name: str, score: Any) -> float:
    if (score := _plain(score)) is None:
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


def layers(function: Any) -> Iterator[Any]:
    """The function, then whatever it wraps."""
    while function is not None:
        yield function
        is_partial = isinstance(function, functools.partial)
        function = function.func if is_partial else getattr(function, "__wrapped__", None)


def bound(function: Callable) -> dict[str, Any]:
    partials = [layer for layer in layers(function) if isinstance(layer, functools.partial)]
    return {key: value for partial in partials for key, value in partial.keywords.items()}


def _wait_for(awaitable: Awaitable) -> Any:
    if _loop_is_running():  # As in a notebook. Loops do not nest.
        return _spare_thread.submit(contextvars.copy_context().run, _wait_for, awaitable).result()
    # The loop is kept, because clients and semaphores stay bound to the first one they meet.
    if not hasattr(_this_thread, "loop"):
        _this_thread.loop = asyncio.new_event_loop()
    return _this_thread.loop.run_until_complete(awaitable)


def _loop_is_running() -> bool:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return False
    return True


# Responses that reason between think tags before they answer.


PromptTexts = Sequence[str | None] | None

_TAG = re.compile(r"(</?(?:think|answer)>)")
_TAGGED = ["<think>", "text", "</think>", "<answer>", "text", "</answer>"]
_PLAIN = ["<think>", "text", "</think>", "text"]


def opens_thinking(prompt_text: str | None) -> bool:
    """Whether the prompt, as the model saw it, ends inside its reasoning."""
    before, opened, rest = (prompt_text or "").rpartition("<think>")
    # A tag that is only mentioned in the question has the end of that turn after it.
    stands_apart = rest.startswith("\n") or before.endswith(("\n", ">", ":", ": "))
    is_begun = stands_apart and "<" not in rest and "assistant" not in rest.lower()
    return bool(opened) and (is_begun or not rest.strip())


def after_thinking(text: str, prompt_text: str | None = None) -> str:
    """What follows the reasoning: all of a text that has none, and nothing if it never ends."""
    _, closed, answer = text.rpartition("</think>")
    if "<think>" in answer or (not closed and opens_thinking(prompt_text)):
        return ""
    return answer.lstrip() if closed else text


def answers(completions: Sequence[Any], prompt_texts: PromptTexts) -> list[str]:
    """The part of each response that a reward may read."""
    prompts = [None] * len(completions) if prompt_texts is None else prompt_texts
    return [after_thinking(text_of(c), p) for c, p in zip(completions, prompts, strict=True)]


def think_format(
    completions: Sequence[Any],
    prompt_texts: PromptTexts = None,
    *,
    require_answer_tags: bool = False,
) -> list[float]:
    """1 for `<think>reasoning</think>` followed by an answer, and 0 for anything else.

    Neither part may be blank, and no tag may repeat. The answer is plain text or
    `<answer>text</answer>`; `require_answer_tags` accepts only the second. Where the rendered
    prompt in `prompt_texts` ends in `<think>`, that is the response's opening tag.
    """
    layouts = [_TAGGED] if require_answer_tags else [_TAGGED, _PLAIN]
    prompts = [None] * len(completions) if prompt_texts is None else prompt_texts
    scores = []
    for completion, prompt in zip(completions, prompts, strict=True):
        opening = "<think>" if opens_thinking(prompt) else ""
        pieces = _TAG.split(opening + text_of(completion))
        layout = [piece if _TAG.fullmatch(piece) else "text" for piece in pieces if piece.strip()]
        scores.append(float(layout in layouts))
    return scores
