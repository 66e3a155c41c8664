"""Parses the text of a model's turn into content and tool calls. Nothing in it is evaluated.

`parse_turn` skips the thinking, and gives the rest to the `CallParser` of the model's format:

    parse_tagged_json               <tool_call>{"name": …}</tool_call>  Qwen2.5, Qwen3, SmolLM3
    parse_tagged_xml                <tool_call><function=…>…            Qwen3.5
    parse_bare_json                 {"name": …, "parameters": …}        Llama 3
    parser_from_response_template   the format in a tokenizer's `response_template`
    parser_from_function            a user's `episodes.parser`

An argument may quote any of a format's tags. transformers' parser ends a call at the first closing
tag, so the built-in formats are parsed here, by their structure.

The last section has each `TokenFormat`, which marks calls and thinking with special tokens:

    Gemma 4   <|tool_call>call:name{key:<|"|>text<|"|>,n:5}<tool_call|>
    Mistral   [TOOL_CALLS] [{"name": …, "arguments": …, "id": …}]
              [TOOL_CALLS]name[ARGS]{…}, with or without [CALL_ID]id after the name
"""

import itertools
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from rljax.models import hub
from rljax.tools.arguments import (
    JSON_DECODER,
    Schema,
    Unquoted,
    WrittenNumber,
    check_serializable,
    map_leaves,
    parse_float,
    resolve_spelling,
)

# Takes a turn's text and the tools' schemas, and returns the content and the raw calls. A raw call
# is JSON text, a mapping, or a ValueError that says why the call can't be parsed.
CallParser = Callable[[str, list], tuple[str, list]]
Span = tuple[int, int]

THINKING_TAG = re.compile(r"</?think>")

_OPENING_TAG = "<tool_call>"
_CLOSING_TAG = "</tool_call>"
_CALL_TAG = re.compile(r"</?tool_call>")
_SPACE = re.compile(r"\s*")
_BODY_START = re.compile(r"\s*(?:[{\[]|<function|\Z)")
# A stop string, or the end token, may come in place of the closing tag.
_END_OF_CALL = re.compile(r"\s*(?:</tool_call>|\Z)")

# Qwen3.5's XML.
_FUNCTION = re.compile(r"\s*<function=([^>\n]*)>")
_END_OF_FUNCTION = re.compile(r"\s*</function>" + _END_OF_CALL.pattern)
_PARAMETER = re.compile(r"\s*<parameter=([^>\n]*)>\n?")
_XML_TAG = re.compile(
    r"<function=(?=[^>\n]*>\s*(?:<parameter=|</function>))|</function>|<parameter=|</parameter>"
)

# Llama 3's bare JSON.
_BEFORE_BARE_JSON = re.compile(r"\s*(?:(<\|python_tag\|>)|;)?\s*(?=\{)")
_START_OF_BARE_CALL = re.compile(
    r'\{\s*(?:"type"\s*:\s*"function"|(?:"name"\s*:\s*"[^"]*"\s*,\s*)?'
    r'"(?:parameters|arguments)"\s*(?::\s*(?:\{|\Z)|\Z))'
)
_FIRST_NAME = re.compile(r'\{\s*"name"\s*:\s*"([^"]*)"')
_CALL_KEYS = {"id", "type", "name", "parameters", "arguments"}

# Response templates. A placeholder is a number, so it can replace a number or part of a string.
_PLACEHOLDER = re.compile(r"0\.918273\d{6}5")
_FLOAT = re.compile(r"(?<![\w.])-?(?:0|[1-9]\d*)(?:\.\d+(?:[eE][-+]?\d+)?|[eE][-+]?\d+)(?![\w.])")
_TAG_AT_THE_END = re.compile(r"</\w+>$")


class ToolCall(NamedTuple):
    name: str
    arguments: dict[str, Any]
    error: str = ""  # Why the call can't be made. It is empty for a well-formed call.
    id: str = ""  # It pairs the call with its result, in the formats that have ids.

    @property
    def message_entry(self) -> dict[str, Any]:
        """The call as an item of a chat message's `tool_calls`."""
        entry = {"type": "function", "function": {"name": self.name, "arguments": self.arguments}}
        return {**entry, "id": self.id} if self.id else entry

    def result_message(self, text: str) -> dict[str, Any]:
        """Returns the chat message that gives the model this call's result."""
        message = {"role": "tool", "name": self.name, "content": text}
        return {**message, "tool_call_id": self.id} if self.id else message


class Turn(NamedTuple):
    """One of the model's turns. `content` is its text, with the thinking but not the calls."""

    content: str
    calls: list[ToolCall]

    @property
    def message(self) -> dict[str, Any]:
        """The turn as a chat message in transformers' form, without the malformed calls."""
        calls = [call.message_entry for call in self.calls if not call.error]
        message: dict[str, Any] = {"role": "assistant", "content": self.content}
        if calls:
            message["tool_calls"] = calls
        return message


def parse_turn(
    text: str, schemas: list, parser: CallParser, *, starts_in_thinking: bool = False
) -> Turn:
    """Returns a turn's calls, and the rest of its text. A call inside thinking is only text.

    `starts_in_thinking` says that the chat template has written the opening `<think>`.
    """
    content = ""
    calls: list[ToolCall] = []
    if starts_in_thinking:
        content, text = _split_after_thinking(text)
    while (start := _start_of_thinking(text, schemas, parser)) is not None:
        # A user's parser may raise on the words that lead up to the thinking.
        before = _parse_segment(text[:start], schemas, parser, ignore_errors=True)
        thinking, text = _split_after_thinking(text[start:])
        content += before.content + thinking
        calls += before.calls
    last = _parse_segment(text, schemas, parser)
    return Turn(content + last.content, calls + last.calls)


def parse_tagged_json(text: str, schemas: list) -> tuple[str, list]:
    """Parses JSON between `<tool_call>` tags, as Qwen2.5, Qwen3 and SmolLM3 write it."""
    return _split_at_call_tags(text, _parse_json_call)


def parse_tagged_xml(text: str, schemas: list) -> tuple[str, list]:
    """Parses Qwen3.5's calls, which have tags for the name and for each unquoted argument."""
    return _split_at_call_tags(text, _parse_xml_call)


def parse_bare_json(text: str, schemas: list) -> tuple[str, list]:
    """Parses Llama 3's turn, which is a call only if it is JSON in the shape of a call."""
    tool_names = [schema["function"]["name"] for schema in schemas]
    calls = []
    position = 0
    while found := _BEFORE_BARE_JSON.match(text, position):
        try:
            call, end = JSON_DECODER.raw_decode(text, found.end())
            is_call = _is_shaped_like_a_call(call, tool_names)
        except (ValueError, RecursionError):
            call = text[found.end() :]
            end = len(text)
            is_call = _begins_like_a_call(call, tool_names)
        has_python_tag = bool(found[1])
        if not (is_call or has_python_tag):
            break
        calls.append(call)
        position = end
    return text[position:], calls


def parser_from_response_template(template: Mapping[str, Any]) -> CallParser:
    """Makes a parser from a tokenizer's `response_template`, which transformers interprets.

    transformers ends a call at the first closing tag, and reads 3.10 as 3.1. So whatever it would
    misread is swapped for a placeholder, and is put back in the result.
    """

    def parse(text: str, schemas: list) -> tuple[str, list]:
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
                return _PLACEHOLDER.sub(lambda found: originals.get(found[0], found[0]), leaf)
            if isinstance(leaf, float) and repr(leaf) in originals:
                original = originals[repr(leaf)]
                return parse_float(original) if _FLOAT.fullmatch(original) else original
            return leaf

        calls = map_leaves(restore, message.get("tool_calls") or [])
        if _leaves_strings_unquoted(field):
            calls = [_with_unquoted_strings(call) for call in calls]
        return restore(message.get("content") or ""), calls

    return parse


def parser_from_function(function: Callable[[str], Any]) -> CallParser:
    """Makes a parser from a user's function, which returns a call, a list of calls or None."""

    def parse(text: str, schemas: list) -> tuple[str, list]:
        calls = function(text) or []
        if isinstance(calls, Mapping | str):
            return text, [calls]
        return text, list(calls)

    return parse


def _split_after_thinking(text: str) -> tuple[str, str]:
    """Splits a text after `</think>`. Without that tag, the whole text is thinking."""
    rest = text.partition("</think>")[2].lstrip()
    return text[: len(text) - len(rest)], rest


def _start_of_thinking(text: str, schemas: list, parser: CallParser) -> int | None:
    """Finds the first `<think>` that is neither in an argument nor just mentioned in a sentence."""
    if "<think>" not in text:
        return None
    if text.lstrip().startswith("<think>"):
        return text.index("<think>")
    tags = _think_tags_outside_arguments(text, schemas, parser)
    for index, tag in enumerate(tags):
        is_closed = any(later[0] == "</think>" for later in tags[index + 1 :])
        if tag[0] == "<think>" and (is_closed or _starts_a_line(text, tag.start())):
            return tag.start()
    return None


def _starts_a_line(text: str, position: int) -> bool:
    """Returns whether only white space comes before `position` on its line."""
    return not text[text.rfind("\n", 0, position) + 1 : position].strip()


def _think_tags_outside_arguments(
    text: str, schemas: list, parser: CallParser
) -> list[re.Match[str]]:
    """Finds the think tags that aren't inside a call's arguments.

    It numbers the tags, parses the text, and sees which numbers reach a call. That works with any
    parser, including a user's.
    """

    def numbered(tag: re.Match[str]) -> str:
        return f"<think-tag-{tag.start()}>"

    calls = str(_parse_segment(THINKING_TAG.sub(numbered, text), schemas, parser).calls)
    return [tag for tag in THINKING_TAG.finditer(text) if numbered(tag) not in calls]


def _parse_segment(
    text: str, schemas: list, parser: CallParser, *, ignore_errors: bool = False
) -> Turn:
    """Parses a stretch of text outside the thinking. A parser's error becomes a failed call."""
    if ignore_errors and not text.strip():
        return Turn(text, [])
    try:
        content, calls = parser(text, schemas)
    except Exception as error:
        return Turn(text, [] if ignore_errors else [unreadable_call(error)])
    if not calls:
        return Turn(text, [])
    return Turn(content.strip(), [to_tool_call(call, schemas) for call in calls])


def unreadable_call(error: Exception) -> ToolCall:
    """Returns a failed call, whose error tells the model why its text couldn't be parsed."""
    return ToolCall("", {}, f"The call can't be read: {error}")


def to_tool_call(raw_call: Any, schemas: list) -> ToolCall:
    """Checks the shape of a parser's raw call, and gives its arguments plain JSON values."""
    if isinstance(raw_call, ValueError):
        return unreadable_call(raw_call)
    try:
        call = JSON_DECODER.decode(raw_call) if isinstance(raw_call, str) else raw_call
        if not isinstance(call, Mapping):
            call = {}
        if isinstance(call.get("function"), Mapping):
            call = call["function"]
        name = call.get("name")
        arguments = call.get("arguments", call.get("parameters")) or {}
        if isinstance(arguments, str):
            arguments = JSON_DECODER.decode(arguments)
        check_serializable([name, arguments])
    except (ValueError, TypeError, RecursionError) as error:
        return ToolCall("", {}, f"The call isn't valid JSON: {error}")
    if not isinstance(name, str) or not name:
        return ToolCall("", {}, "The call has no name.")
    if not isinstance(arguments, dict):
        return ToolCall(name, {}, "The arguments must be a JSON object.")
    properties = _argument_schemas(name, schemas)
    resolved = {
        key: resolve_spelling(value, properties.get(key, {})) for key, value in arguments.items()
    }
    return ToolCall(name, resolved)


def _argument_schemas(name: str, schemas: list) -> Mapping[str, Schema]:
    for schema in schemas:
        if schema["function"]["name"] == name:
            return schema["function"].get("parameters", {}).get("properties", {})
    return {}


def _is_shaped_like_a_call(value: dict[str, Any], tool_names: list[str]) -> bool:
    """Tells a call from an answer such as {"name": "BERT", "parameters": 110000000}."""
    if value.get("type") == "function" and "function" in value:
        return True
    has_function_type = value.get("type", "function") == "function"
    has_only_call_keys = has_function_type and value.keys() <= _CALL_KEYS
    if value.get("name") in tool_names:
        return has_only_call_keys or "parameters" in value or "arguments" in value
    arguments = value.get("arguments", value.get("parameters"))
    return has_only_call_keys and isinstance(arguments, dict)


def _begins_like_a_call(broken_json: str, tool_names: list[str]) -> bool:
    """Returns whether invalid JSON was meant as a call, so that the model should get an error."""
    named = _FIRST_NAME.match(broken_json)
    return bool(_START_OF_BARE_CALL.match(broken_json) or (named and named[1] in tool_names))


def _split_at_call_tags(
    text: str, parse_call: Callable[[str, int], tuple[Any, int]]
) -> tuple[str, list]:
    """Splits a text into content and raw calls.

    `parse_call` gets the position after an opening tag. It returns the call and the position after
    the closing tag, or raises a ValueError.
    """
    content = ""
    calls = []
    position = 0
    while (start := text.find(_OPENING_TAG, position)) >= 0:
        body = start + len(_OPENING_TAG)
        if _is_only_mentioned(text, start):
            content += text[position:body]
            position = body
            continue
        content += text[position:start]
        try:
            call, position = parse_call(text, body)
        except ValueError as error:
            call = error
            closing = text.find(_CLOSING_TAG, body)
            position = len(text) if closing < 0 else closing + len(_CLOSING_TAG)
        calls.append(call)
    return content + text[position:], calls


def _is_only_mentioned(text: str, start: int) -> bool:
    """Returns whether an opening tag is just a word in a sentence, with no call after it."""
    body = start + len(_OPENING_TAG)
    next_tag = _CALL_TAG.search(text, body)
    is_closed = next_tag is not None and next_tag[0] == _CLOSING_TAG
    return not (is_closed or _starts_a_line(text, start) or _BODY_START.match(text, body))


def _parse_json_call(text: str, position: int) -> tuple[Any, int]:
    """Returns the JSON call that starts at `position`, and the position after its closing tag."""
    space = _SPACE.match(text, position)
    assert space
    try:
        call, position = JSON_DECODER.raw_decode(text, space.end())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"it isn't valid JSON ({getattr(error, 'msg', error)})") from None
    if not (end := _END_OF_CALL.match(text, position)):
        raise ValueError(f"its JSON isn't followed by {_CLOSING_TAG}")
    return call, end.end()


def _parse_xml_call(text: str, position: int) -> tuple[Any, int]:
    """Returns the XML call that starts at `position`, and the position after its closing tag."""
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
    tags = list(_XML_TAG.finditer(text, start))
    first_possible = None  # The fallback, if the quoted tags don't balance.
    quoted_calls = 0  # The calls that the value has opened and not yet closed.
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
            # If the value is closed again, this tag was part of a quoted end of a call.
            is_closed_again = next_two == ["</function>", "</parameter>"]
            if not (quoted_calls or is_closed_again):
                return tag
    if not first_possible:
        raise ValueError("an argument isn't between <parameter=…> and </parameter>")
    return first_possible


def _misread_spans(text: str, field: Any) -> list[Span]:
    """Finds the tags that are inside arguments, and the numbers whose spelling would be lost."""
    if not (field.open_re and field.close_re):
        return []
    openings = [found.start() for found in field.open_re.finditer(text)]
    spans: list[Span] = []
    for start, end in itertools.pairwise([*openings, len(text)]):
        # Only the last closing tag before the next call really ends the call.
        closings = [found.span() for found in field.close_re.finditer(text, start, end)]
        spans += [(left, right) for left, right in closings[:-1] if text[left:right].strip()]
        spans += [found.span() for found in THINKING_TAG.finditer(text, start, end)]
        for number in _FLOAT.finditer(text, start, end):
            if isinstance(parse_float(number[0]), WrittenNumber):
                spans.append(number.span())
        # The tag that closes a value, such as GLM's </arg_value>, has another tag after it.
        if value_tag := _TAG_AT_THE_END.search(field.content_args.get("tag_pattern", "")):
            quoted = re.compile(rf"{value_tag[0]}(?=\s*(?:[^<\s]|{value_tag[0]}))")
            spans += [found.span() for found in quoted.finditer(text, start, end)]
    return spans


def _mask(text: str, spans: list[Span]) -> tuple[str, dict[str, str]]:
    """Returns the text with a placeholder for each span, and what each placeholder has replaced."""
    masked = ""
    originals: dict[str, str] = {}
    position = 0
    for start, end in sorted(spans):
        if start >= position:
            placeholder = f"0.918273{len(originals):06}5"
            originals[placeholder] = text[start:end]
            masked += text[position:start] + placeholder
            position = end
    return masked + text[position:], originals


def _leaves_strings_unquoted(field: Any) -> bool:
    """Returns whether a response template's format writes "5" and the number 5 alike."""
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


# The formats with special tokens. A turn is read once, from left to right, so a tag that an
# argument quotes is never taken for a real one. Where a malformed call ends is unknown, so nothing
# after it is read.

# Gemma 4.
_QUOTE = re.escape('<|"|>')
_CLOSING_QUOTE = rf"{_QUOTE}(?=\s*[,}}\]])"
_GEMMA_NAME = re.compile(r"call:\s*([^\s{<]+)\s*(?=\{)")
_GEMMA_END_OF_CALL = re.compile(r"<tool_call\|>|\Z")  # An end token may replace the closing tag.
_GEMMA_KEY = re.compile(rf"{_QUOTE}(.*?){_QUOTE}\s*:|([^:{{}}<]+):")
_GEMMA_NUMBER = re.compile(r"-?(?:0|[1-9][0-9]*)(?:\.[0-9]+)?(?:[eE][-+]?[0-9]+)?")
# Some revisions of the template write null as Python does.
_GEMMA_CONSTANTS = {"true": True, "false": False, "null": None, "None": None}
_GEMMA_TAG_IN_STRING = re.compile(
    rf"(?P<quoted_call><\|tool_call>call:[^<]*(?!{_CLOSING_QUOTE}){_QUOTE})"
    rf"|(?P<end_of_call><tool_call\|>)|{_CLOSING_QUOTE}"
)

# Mistral.
_MISTRAL_NAME = re.compile(r"([^\s\[{]+)\s*(?:\[CALL_ID\]([^\[]*))?\[ARGS\]\s*")
_MISTRAL_ID = re.compile(r"[A-Za-z0-9]{9}")


class _MarkedCalls(NamedTuple):
    """The calls that follow one call token, and the stretch of the turn that they take up."""

    start: int
    end: int
    calls: list[ToolCall]


@dataclass(frozen=True)
class TokenFormat:
    """A tool-call format in which a special token opens each call, or each list of calls.

    Attributes:
        call_start: matches the text after `call_token` if that text is meant as a call.
        thinking_header: what a template writes to open the thinking for the model.
        parse_calls: takes the text, the position after `call_token` and the tools' schemas. It
            returns the calls and the position after them, or raises a ValueError.
    """

    call_token: str
    call_start: re.Pattern[str]
    thinking_tokens: tuple[str, str]
    thinking_header: str
    parse_calls: Callable[[str, int, list], tuple[list[ToolCall], int]]

    def parse_turn(self, text: str, schemas: list, preceding_text: str = "") -> Turn:
        """Returns a turn's calls, and the rest of its text. A call inside thinking is only text.

        `preceding_text` comes just before the turn, and may have opened the thinking.
        """
        position = 0
        if preceding_text.rstrip().endswith(self.thinking_header):
            position = _position_after(self.thinking_tokens[1], text, 0)
        elif preceding_text.rstrip().endswith("<think>"):
            position = _position_after("</think>", text, 0)
        found = self._find_calls(text, position, schemas)
        if not found:
            return Turn(text, [])
        starts = [0, *(marked.end for marked in found)]
        ends = [*(marked.start for marked in found), len(text)]
        content = "".join(text[start:end] for start, end in zip(starts, ends, strict=True))
        return Turn(content.strip(), [call for marked in found for call in marked.calls])

    def _find_calls(self, text: str, position: int, schemas: list) -> list[_MarkedCalls]:
        """Finds the calls outside the thinking, which a prompt may also ask for in `<think>`."""
        opening, closing = self.thinking_tokens
        tokens = f"{re.escape(self.call_token)}|{re.escape(opening)}"
        tags = re.compile(rf"{tokens}|(?P<starts_a_line>^[ \t]*<think>)|</?think>", re.MULTILINE)
        found: list[_MarkedCalls] = []
        # A `<think>` in the middle of a line is only a word, unless it is closed later.
        count_before_think = None
        while tag := tags.search(text, position):
            position = tag.end()
            if tag[0] == opening:
                position = _position_after(closing, text, position)
            elif tag["starts_a_line"]:
                position = _position_after("</think>", text, position)
            elif tag[0] == "<think>" and count_before_think is None:
                count_before_think = len(found)
            elif tag[0] == "</think>" and count_before_think is not None:
                del found[count_before_think:]
                count_before_think = None
            elif tag[0] == self.call_token and not self._is_only_mentioned(text, tag):
                calls, position = self._parse_calls_or_error(text, position, schemas)
                found.append(_MarkedCalls(tag.start(), position, calls))
        return found

    def _is_only_mentioned(self, text: str, tag: re.Match[str]) -> bool:
        """Returns whether a call token is just a word in a sentence, with no call after it."""
        follows_a_word = text.endswith((" ", "`"), 0, tag.start())
        return follows_a_word and not self.call_start.match(text, tag.end())

    def _parse_calls_or_error(
        self, text: str, position: int, schemas: list
    ) -> tuple[list[ToolCall], int]:
        try:
            return self.parse_calls(text, _skip_space(text, position), schemas)
        except RecursionError:
            return [unreadable_call(ValueError("it is nested too deeply"))], len(text)
        except ValueError as error:
            return [unreadable_call(error)], len(text)


def _position_after(tag: str, text: str, position: int) -> int:
    """Returns the position after the next such tag, or the end of the text if there is none."""
    start = text.find(tag, position)
    return len(text) if start < 0 else start + len(tag)


def _skip_space(text: str, position: int) -> int:
    space = _SPACE.match(text, position)
    assert space
    return space.end()


def _parse_gemma_call(text: str, position: int, schemas: list) -> tuple[list[ToolCall], int]:
    if not (name := _GEMMA_NAME.match(text, position)):
        raise ValueError("it doesn't begin with call:name{")
    arguments, position = _parse_gemma_value(text, name.end())
    if not (end := _GEMMA_END_OF_CALL.match(text, _skip_space(text, position))):
        raise ValueError("its arguments aren't followed by <tool_call|>")
    return [to_tool_call({"name": name[1], "arguments": arguments}, schemas)], end.end()


def _parse_gemma_value(text: str, position: int) -> tuple[Any, int]:
    """Returns the value that starts at `position`, and the position after it."""
    position = _skip_space(text, position)
    if text.startswith('<|"|>', position):
        return _parse_gemma_string(text, position + len('<|"|>'))
    if text.startswith("{", position):
        pairs, position = _parse_gemma_items(text, position + 1, _parse_gemma_pair, "}")
        return dict(pairs), position
    if text.startswith("[", position):
        return _parse_gemma_items(text, position + 1, _parse_gemma_value, "]")
    if number := _GEMMA_NUMBER.match(text, position):
        return JSON_DECODER.decode(number[0]), number.end()
    for word, constant in _GEMMA_CONSTANTS.items():
        if text.startswith(word, position):
            return constant, position + len(word)
    raise ValueError("a value is missing, or is text that isn't between two <|\"|>")


def _parse_gemma_items(
    text: str, position: int, parse_item: Callable[[str, int], tuple[Any, int]], bracket: str
) -> tuple[list, int]:
    """Returns the comma-separated items before the closing `bracket`, and the position after it."""
    items = []
    position = _skip_space(text, position)
    while not text.startswith(bracket, position):
        item, position = parse_item(text, position)
        items.append(item)
        position = _skip_space(text, position)
        if text.startswith(",", position):
            position = _skip_space(text, position + 1)
        elif not text.startswith(bracket, position):
            raise ValueError(f"a value isn't followed by a comma or by {bracket}")
    return items, position + 1


def _parse_gemma_pair(text: str, position: int) -> tuple[tuple[str, Any], int]:
    if not (key := _GEMMA_KEY.match(text, position)):
        raise ValueError("an argument isn't written as name:value")
    name = key[2].rstrip() if key[2] else key[1]
    value, position = _parse_gemma_value(text, key.end())
    return (name, value), position


def _parse_gemma_string(text: str, start: int) -> tuple[str, int]:
    """Returns the string whose text begins at `start`, and the position after its closing quote.

    The format has no escapes. So a quote closes the string only if a comma or a closing bracket
    follows it, and if it isn't part of a call that the string quotes.
    """
    quoted_calls = 0  # The calls that the string has opened and not yet closed.
    for tag in _GEMMA_TAG_IN_STRING.finditer(text, start):
        if tag["quoted_call"]:
            quoted_calls += 1
        elif tag["end_of_call"]:
            quoted_calls = max(quoted_calls - 1, 0)
        elif not quoted_calls:
            return text[start : tag.start()], tag.end()
    raise ValueError("a string isn't closed by <|\"|> and then a comma or a bracket")


def _parse_mistral_calls(text: str, position: int, schemas: list) -> tuple[list[ToolCall], int]:
    if named := _MISTRAL_NAME.match(text, position):
        arguments, position = _parse_json(text, named.end())
        raw_calls = [{"name": named[1], "arguments": arguments, "id": (named[2] or "").strip()}]
    elif text.startswith(("[", "{"), position):
        value, position = _parse_json(text, position)
        raw_calls = value if isinstance(value, list) else [value]
    else:
        raise ValueError("it is neither name[ARGS]{…} nor a JSON list of calls")
    if not raw_calls:
        raise ValueError("the list of calls is empty")
    calls = [to_tool_call(call, schemas)._replace(id=_mistral_id(call)) for call in raw_calls]
    return calls, position


def _mistral_id(raw_call: Any) -> str:
    """Returns the id that the model gave a call, or "" if the template would refuse that id."""
    call_id = raw_call.get("id") if isinstance(raw_call, dict) else None
    return call_id if isinstance(call_id, str) and _MISTRAL_ID.fullmatch(call_id) else ""


def _parse_json(text: str, position: int) -> tuple[Any, int]:
    try:
        return JSON_DECODER.raw_decode(text, position)
    except ValueError as error:
        raise ValueError(f"it isn't valid JSON ({getattr(error, 'msg', error)})") from None


GEMMA_4 = TokenFormat(
    call_token="<|tool_call>",
    call_start=re.compile(r"\s*(?:call:|\{|\Z)"),
    thinking_tokens=("<|channel>", "<channel|>"),
    thinking_header="<|channel>thought",
    parse_calls=_parse_gemma_call,
)
MISTRAL = TokenFormat(
    call_token="[TOOL_CALLS]",
    call_start=re.compile(r"\s*(?:[\w.-]*[\[{]|\Z)"),
    thinking_tokens=("[THINK]", "[/THINK]"),
    thinking_header="[THINK]",
    parse_calls=_parse_mistral_calls,
)


def token_format_for(chat_template: str) -> TokenFormat | None:
    """Returns the format whose call token the chat template writes, if there is one."""
    return next((found for found in (GEMMA_4, MISTRAL) if found.call_token in chat_template), None)
