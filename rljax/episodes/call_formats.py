"""The tool-call formats of Qwen, SmolLM3 and Llama 3, and a user's own. Each is a `Format`.

An argument may hold any of a format's own tags, so a call is read by its structure, and not up to
the first closing tag.
"""

import re
from collections.abc import Callable, Mapping
from typing import Any

from rljax.episodes.arguments import JSON, Unquoted
from rljax.episodes.parsing import Format, starts_a_line

_OPENING, _CLOSING = "<tool_call>", "</tool_call>"
_CALL_TAG = re.compile(r"</?tool_call>")
_SPACE = re.compile(r"\s*")
_BODY_START = re.compile(r"\s*(?:[{\[]|<function|\Z)")
# A stop string, or the end token, may come in place of the closing tag.
_END_OF_CALL = re.compile(r"\s*(?:</tool_call>|\Z)")

_FUNCTION = re.compile(r"\s*<function=([^>\n]*)>")
_END_OF_FUNCTION = re.compile(r"\s*</function>" + _END_OF_CALL.pattern)
_PARAMETER = re.compile(r"\s*<parameter=([^>\n]*)>\n?")
_MARKUP_TAG = re.compile(
    r"<function=(?=[^>\n]*>\s*(?:<parameter=|</function>))|</function>|<parameter=|</parameter>"
)

_BEFORE_BARE_JSON = re.compile(r"\s*(?:(<\|python_tag\|>)|;)?\s*(?=\{)")
_START_OF_BARE_CALL = re.compile(
    r'\{\s*(?:"type"\s*:\s*"function"|(?:"name"\s*:\s*"[^"]*"\s*,\s*)?'
    r'"(?:parameters|arguments)"\s*(?::\s*(?:\{|\Z)|\Z))'
)
_FIRST_NAME = re.compile(r'\{\s*"name"\s*:\s*"([^"]*)"')
_KEYS_OF_A_CALL = {"id", "type", "name", "parameters", "arguments"}


def by_function(parser: Callable[[str], Any]) -> Format:
    """Makes a format of the function in `episodes.parser`."""

    def read(text: str, schemas: list) -> tuple[str, list]:
        calls = parser(text) or []
        return text, [calls] if isinstance(calls, Mapping | str) else list(calls)

    return read


def tagged(text: str, schemas: list) -> tuple[str, list]:
    """Reads JSON between `<tool_call>` tags, as Qwen2.5, Qwen3 and SmolLM3 write it."""
    return _between_call_tags(text, _read_json)


def marked_up(text: str, schemas: list) -> tuple[str, list]:
    """Reads Qwen3.5's calls, which have tags for the name and for each unquoted argument."""
    return _between_call_tags(text, _read_markup)


def bare(text: str, schemas: list) -> tuple[str, list]:
    """Reads Llama 3's turn, which is a call only if it is JSON in the shape of one."""
    tool_names = [schema["function"]["name"] for schema in schemas]
    calls = []
    position = 0
    while found := _BEFORE_BARE_JSON.match(text, position):
        try:
            call, end = JSON.raw_decode(text, found.end())
            is_call = _is_shaped_like_a_call(call, tool_names)
        except (ValueError, RecursionError):
            call, end = text[found.end() :], len(text)
            is_call = _begins_like_a_call(call, tool_names)
        has_python_tag = bool(found[1])
        if not (is_call or has_python_tag):
            break
        calls.append(call)
        position = end
    return text[position:], calls


def _is_shaped_like_a_call(value: dict[str, Any], tool_names: list[str]) -> bool:
    """Tells a call from an answer such as {"name": "BERT", "parameters": 110000000}."""
    if value.get("type") == "function" and "function" in value:
        return True
    has_only_a_calls_keys = value.keys() <= _KEYS_OF_A_CALL
    has_only_a_calls_keys &= value.get("type", "function") == "function"
    if value.get("name") in tool_names:
        return has_only_a_calls_keys or "parameters" in value or "arguments" in value
    arguments = value.get("arguments", value.get("parameters"))
    return has_only_a_calls_keys and isinstance(arguments, dict)


def _begins_like_a_call(broken_json: str, tool_names: list[str]) -> bool:
    named = _FIRST_NAME.match(broken_json)
    return bool(_START_OF_BARE_CALL.match(broken_json) or (named and named[1] in tool_names))


def _between_call_tags(
    text: str, read_call: Callable[[str, int], tuple[Any, int]]
) -> tuple[str, list]:
    """Splits a text into words and calls.

    `read_call` gets the position after an opening tag. It returns the call and the position after
    the closing tag, or raises a ValueError.
    """
    words = ""
    calls = []
    position = 0
    while (start := text.find(_OPENING, position)) >= 0:
        body = start + len(_OPENING)
        if _is_only_mentioned(text, start):
            words += text[position:body]
            position = body
            continue
        words += text[position:start]
        try:
            call, position = read_call(text, body)
        except ValueError as error:
            call = error
            closing = text.find(_CLOSING, body)
            position = len(text) if closing < 0 else closing + len(_CLOSING)
        calls.append(call)
    return words + text[position:], calls


def _is_only_mentioned(text: str, start: int) -> bool:
    """Whether an opening tag is a word in a sentence, with no call and no closing tag after it."""
    body = start + len(_OPENING)
    next_tag = _CALL_TAG.search(text, body)
    is_closed = next_tag is not None and next_tag[0] == _CLOSING
    return not (is_closed or starts_a_line(text, start) or _BODY_START.match(text, body))


def _read_json(text: str, position: int) -> tuple[Any, int]:
    space = _SPACE.match(text, position)
    assert space
    try:
        call, position = JSON.raw_decode(text, space.end())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"it isn't valid JSON ({getattr(error, 'msg', error)})") from None
    if not (end := _END_OF_CALL.match(text, position)):
        raise ValueError(f"its JSON isn't followed by {_CLOSING}")
    return call, end.end()


def _read_markup(text: str, position: int) -> tuple[Any, int]:
    if not (function := _FUNCTION.match(text, position)):
        raise ValueError("it isn't between <function=…> and </function>")
    arguments = {}
    position = function.end()
    while parameter := _PARAMETER.match(text, position):
        closing = _closing_tag_of_value(text, parameter.end())
        value = text[parameter.end() : closing.start()].removesuffix("\n")
        arguments[parameter[1]] = Unquoted(value)
        position = closing.end()
    if not (end := _END_OF_FUNCTION.match(text, position)):
        raise ValueError("its arguments aren't followed by </function> and </tool_call>")
    return {"name": function[1], "arguments": arguments}, end.end()


def _closing_tag_of_value(text: str, start: int) -> re.Match[str]:
    """Finds the `</parameter>` of a value, which may quote such tags, or even a whole call."""
    tags = list(_MARKUP_TAG.finditer(text, start))
    first_possible = None
    quoted_calls = 0
    for index, tag in enumerate(tags):
        if tag[0] == "<function=":
            quoted_calls += 1
        elif tag[0] == "</function>":
            quoted_calls = max(quoted_calls - 1, 0)
        elif tag[0] == "</parameter>":
            ends_the_call = _END_OF_FUNCTION.match(text, tag.end())
            if not (ends_the_call or _PARAMETER.match(text, tag.end())):
                continue
            first_possible = first_possible or tag
            next_two = [later[0] for later in tags[index + 1 : index + 3]]
            is_closed_again = next_two == ["</function>", "</parameter>"]
            if not (quoted_calls or is_closed_again):
                return tag
    if not first_possible:
        raise ValueError("an argument isn't between <parameter=…> and </parameter>")
    return first_possible
