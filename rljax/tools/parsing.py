"""Reads a turn's text as thinking, words and tool calls. Nothing in it is evaluated."""

import itertools
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from rljax.models import hub
from rljax.tools.arguments import (
    JSON,
    Schema,
    Unquoted,
    WrittenNumber,
    check_plain,
    map_leaves,
    read_float,
    resolve_spelling,
)

# Reads a turn's text as thinking, words and tool calls. Nothing in it is evaluated.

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


# The tool-call formats of Qwen, SmolLM3 and Llama 3, and a user's own. Each is a `Format`.
#
# An argument may hold any of a format's own tags, so a call is read by its structure, and not up to
# the first closing tag.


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


# The tool-call format that a tokenizer describes in its `response_template`.
#
# transformers reads that format. It ends a call at the first closing tag, and reads 3.10 as 3.1. So
# whatever it would misread is swapped for a stand-in, and is put back in the result.

Span = tuple[int, int]

# A stand-in is a number, so that it can replace a number as well as a part of a string.
_STAND_IN = re.compile(r"0\.918273\d{6}5")
_FLOAT = re.compile(r"(?<![\w.])-?(?:0|[1-9]\d*)(?:\.\d+(?:[eE][-+]?\d+)?|[eE][-+]?\d+)(?![\w.])")
_TAG_AT_THE_END = re.compile(r"</\w+>$")


def by_template(template: Mapping[str, Any]) -> Format:
    """Makes a format of one of transformers' response templates."""

    def read(text: str, schemas: list) -> tuple[str, list]:
        library = hub.transformers().utils.chat_parsing
        loaded = library.response_templates.load_response_template(template)
        field = loaded.fields["tool_calls"]
        masked, originals = _mask(text, _misread_spans(text, field))
        try:
            message = library.parse_response(masked, loaded, prefix="")
        except ValueError:  # The model may simply have closed a call twice.
            message = library.parse_response(text, loaded, prefix="")

        def restore(leaf: Any) -> Any:
            if isinstance(leaf, str):
                return _STAND_IN.sub(lambda found: originals.get(found[0], found[0]), leaf)
            if isinstance(leaf, float) and repr(leaf) in originals:
                original = originals[repr(leaf)]
                return read_float(original) if _FLOAT.fullmatch(original) else original
            return leaf

        calls = map_leaves(restore, message.get("tool_calls") or [])
        if _leaves_strings_unquoted(field):
            calls = [_with_unquoted_strings(call) for call in calls]
        return restore(message.get("content") or ""), calls

    return read


def _misread_spans(text: str, field: Any) -> list[Span]:
    """Finds the tags that are inside arguments, and the numbers whose spelling would be lost."""
    if not (field.open_re and field.close_re):
        return []
    openings = [found.start() for found in field.open_re.finditer(text)]
    spans: list[Span] = []
    for start, end in itertools.pairwise([*openings, len(text)]):
        # Only the last closing tag before the next call is the call's own.
        closings = [found.span() for found in field.close_re.finditer(text, start, end)]
        spans += [(left, right) for left, right in closings[:-1] if text[left:right].strip()]
        spans += [found.span() for found in THINK_TAG.finditer(text, start, end)]
        for number in _FLOAT.finditer(text, start, end):
            if isinstance(read_float(number[0]), WrittenNumber):
                spans.append(number.span())
        # The tag that closes a value, such as GLM's </arg_value>, has another tag after it.
        if value_tag := _TAG_AT_THE_END.search(field.content_args.get("tag_pattern", "")):
            quoted = re.compile(rf"{value_tag[0]}(?=\s*(?:[^<\s]|{value_tag[0]}))")
            spans += [found.span() for found in quoted.finditer(text, start, end)]
    return spans


def _mask(text: str, spans: list[Span]) -> tuple[str, dict[str, str]]:
    """Returns the text with a stand-in for each span, and what each stand-in has replaced."""
    masked = ""
    originals: dict[str, str] = {}
    position = 0
    for start, end in sorted(spans):
        if start >= position:
            stand_in = f"0.918273{len(originals):06}5"
            originals[stand_in] = text[start:end]
            masked += text[position:start] + stand_in
            position = end
    return masked + text[position:], originals


def _leaves_strings_unquoted(field: Any) -> bool:
    value_parser = field.content_args.get("value_parser") or {}
    has_quotes = "string_delims" in value_parser.get("args", {})
    states_types = "value_parser_by" in field.content_args
    return field.content in ("xml-inline", "kv-lines") and not (has_quotes or states_types)


def _with_unquoted_strings(call: dict[str, Any]) -> dict[str, Any]:
    function = call.get("function", call)
    arguments = {
        key: Unquoted(value) if isinstance(value, str) else value
        for key, value in (function.get("arguments") or {}).items()
    }
    return {"name": function.get("name"), "arguments": arguments}
