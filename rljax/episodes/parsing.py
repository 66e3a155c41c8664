"""Reads a turn's text as thinking, words and tool calls. Nothing in it is evaluated."""

import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from rljax.episodes.arguments import JSON, Schema, check_plain, resolve_spelling

# From a turn's text and the tools' schemas to its words and its calls. A call is JSON text, a
# mapping, or a ValueError that says why it can't be read.
Format = Callable[[str, list], tuple[str, list]]

THINK_TAG = re.compile(r"</?think>")


class Call(NamedTuple):
    name: str
    arguments: dict[str, Any]
    fault: str = ""  # Why it can't be made.


class Turn(NamedTuple):
    content: str
    calls: list[Call]

    @property
    def message(self) -> dict[str, Any]:
        calls = [
            {"type": "function", "function": {"name": call.name, "arguments": call.arguments}}
            for call in self.calls
            if not call.fault
        ]
        return {"role": "assistant", "content": self.content} | (
            {"tool_calls": calls} if calls else {}
        )


def read_turn(text: str, schemas: list, form: Format, *, starts_in_thinking: bool = False) -> Turn:
    """Returns a turn's calls, and the rest of its text. A call inside thinking is only text.

    `starts_in_thinking` says that the chat template has written the opening `<think>`.
    """
    content = ""
    calls: list[Call] = []
    if starts_in_thinking:
        content, text = _split_after_thinking(text)
    while (start := _start_of_thinking(text, schemas, form)) is not None:
        # A user's parser may raise on the words that lead up to the thinking.
        before = _read(text[:start], schemas, form, ignore_errors=True)
        thinking, text = _split_after_thinking(text[start:])
        content += before.content + thinking
        calls += before.calls
    last = _read(text, schemas, form)
    return Turn(content + last.content, calls + last.calls)


def starts_a_line(text: str, position: int) -> bool:
    """Whether only white space comes before that position on its line."""
    return not text[text.rfind("\n", 0, position) + 1 : position].strip()


def _split_after_thinking(text: str) -> tuple[str, str]:
    rest = text.partition("</think>")[2].lstrip()
    return text[: len(text) - len(rest)], rest


def _start_of_thinking(text: str, schemas: list, form: Format) -> int | None:
    """Finds the first `<think>` that is neither in an argument nor just mentioned in a sentence."""
    if "<think>" not in text:
        return None
    if text.lstrip().startswith("<think>"):
        return text.index("<think>")
    tags = _think_tags_outside_arguments(text, schemas, form)
    for index, tag in enumerate(tags):
        is_closed = any(later[0] == "</think>" for later in tags[index + 1 :])
        if tag[0] == "<think>" and (is_closed or starts_a_line(text, tag.start())):
            return tag.start()
    return None


def _think_tags_outside_arguments(text: str, schemas: list, form: Format) -> list[re.Match[str]]:
    """Numbers the tags and sees which numbers reach a call. That works in any format."""

    def numbered(tag: re.Match[str]) -> str:
        return f"<think-tag-{tag.start()}>"

    calls = str(_read(THINK_TAG.sub(numbered, text), schemas, form).calls)
    return [tag for tag in THINK_TAG.finditer(text) if numbered(tag) not in calls]


def _read(text: str, schemas: list, form: Format, *, ignore_errors: bool = False) -> Turn:
    if ignore_errors and not text.strip():
        return Turn(text, [])
    try:
        content, calls = form(text, schemas)
    except Exception as error:
        return Turn(text, [] if ignore_errors else [_unreadable(error)])
    return Turn(content.strip() if calls else text, [_call(call, schemas) for call in calls])


def _unreadable(error: Exception) -> Call:
    return Call("", {}, f"The call can't be read: {error}")


def _call(given: Any, schemas: list) -> Call:
    if isinstance(given, ValueError):
        return _unreadable(given)
    try:
        call = JSON.decode(given) if isinstance(given, str) else given
        call = call if isinstance(call, Mapping) else {}
        call = call["function"] if isinstance(call.get("function"), Mapping) else call
        name = call.get("name")
        arguments = call.get("arguments", call.get("parameters")) or {}
        arguments = JSON.decode(arguments) if isinstance(arguments, str) else arguments
        check_plain([name, arguments])
    except (ValueError, TypeError, RecursionError) as error:
        return Call("", {}, f"The call isn't valid JSON: {error}")
    if not isinstance(name, str) or not name:
        return Call("", {}, "The call has no name.")
    if not isinstance(arguments, dict):
        return Call(name, {}, "The arguments must be a JSON object.")
    known = _argument_schemas(name, schemas)
    return Call(
        name, {key: resolve_spelling(value, known.get(key, {})) for key, value in arguments.items()}
    )


def _argument_schemas(name: str, schemas: list) -> Mapping[str, Schema]:
    for schema in schemas:
        if schema["function"]["name"] == name:
            return schema["function"].get("parameters", {}).get("properties", {})
    return {}
