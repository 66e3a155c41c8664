"""Converts conversations, tool calls and tool schemas to the form that chat templates read.

In that form a message has a "role" and text "content". An assistant's may also have text
"reasoning_content" and a list of "tool_calls". Data sets store them in many other forms, such as
ShareGPT's, lists of typed parts, and JSON text.
"""

import contextlib
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from rljax.data.rows import normalize_name, parse_nested
from rljax.errors import ConversationError

Message = dict[str, Any]

_CALL_ROLE = "tool_call"  # The role of an assistant's turn whose content is its calls.
_ROLE_ALIASES = {
    "system": ("developer",),
    "user": ("human", "prompter"),
    "assistant": ("gpt", "chatgpt", "model", "ai", "bot", "chatbot", "bard", "bing"),
    _CALL_ROLE: ("tool_calls", "tool_use", "function_call", "function_calls"),
    "tool": (
        *("observation", "ipython", "function", "function_response", "function_result"),
        *("tool_response", "tool_responses", "tool_result", "tool_results", "tool_output"),
    ),
}
_ROLES = {name: role for role, aliases in _ROLE_ALIASES.items() for name in (role, *aliases)}

_ROLE_KEY = re.compile(r"""(role|from)\\?["']\s*:""")
_CALL_KEYS = ("tool_calls", "tool_call", "function_call")
_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
_BODY_KEYS = ("content", "value", "refusal", "function_calls", *_CALL_KEYS, *_REASONING_KEYS)
_TEXT_TYPES = ("text", "input_text", "output_text", "refusal")
_MEDIA_TYPE = re.compile("(input_)?(image|audio|video)(_url)?")
_ARGUMENT_KEYS = ("arguments", "parameters", "args", "input")
_TAGGED_CALL = re.compile(r"\s*<tool_call>(.*?)</tool_call>\s*", re.DOTALL)

# The flags by which a data set says whether a turn is trained.
_TRAIN_FLAGS = (
    *("loss", "weight", "train", "training", "trainable", "learn"),
    *("loss_mask", "step_loss_mask", "loss_weight", "loss_scale"),
)
_SKIP_FLAGS = ("masked", "ignore")
_UNCLEAR_FLAGS = ("mask", "train_detail", "training_detail")
_FLAGS = (*_TRAIN_FLAGS, *_SKIP_FLAGS, *_UNCLEAR_FLAGS)
_FLAG_VALUES = {"true": True, "1": True, "1.0": True, "false": False, "0": False, "0.0": False}


@dataclass
class _Content:
    """A message's content, sorted by the kind of each part."""

    text: str = ""
    reasoning: str = ""
    calls: list[dict[str, Any]] = field(default_factory=list)
    results: list[Message] = field(default_factory=list)


def as_messages(value: Any) -> list[Message] | None:
    """Returns the messages in the usual form, or None if the value is no list of whole messages.

    Raises:
        ConversationError: if a message has a part that can't be read.
    """
    if not isinstance(value, list | tuple) or not value:
        return None
    messages: list[Message] = []
    for item in value:
        message = _with_usual_keys(_parse_messages(item))
        if message is None:
            return None
        if message["role"] == _CALL_ROLE:
            _add_call_turn(messages, message)
        else:
            messages += _read_message(message)
    return messages


def is_conversation(value: Any) -> bool:
    """Returns whether the value is a list, or the text of one, in which some item is a message."""
    value = _parse_messages(value)
    if not isinstance(value, list | tuple):
        return False
    return any(
        isinstance(item, Mapping)
        and ("role" in item or "from" in item)
        and any(name in item for name in _BODY_KEYS)
        for item in map(_parse_messages, value)
    )


def as_turns(prompt: str | Sequence[Mapping[str, Any]]) -> list[Any]:
    """Returns a prompt as a list of messages. Text becomes one user turn."""
    return [{"role": "user", "content": prompt}] if isinstance(prompt, str) else list(prompt)


def is_assistant_turn(turn: Mapping[str, Any]) -> bool:
    return turn["role"] == "assistant"


def is_trained(turn: Mapping[str, Any]) -> bool:
    """Returns whether the turn is the assistant's, and no flag such as `loss: false` masks it."""
    if not is_assistant_turn(turn):
        return False
    verdicts = []
    for name, value in _loss_flags(turn).items():
        is_set = _FLAG_VALUES.get(str(value).strip().lower())
        if is_set is None or name in _UNCLEAR_FLAGS:
            raise ConversationError(
                f"a turn has {name!r} set to {value!r:.40}, which doesn't say plainly whether the "
                "whole turn is trained. In its place, set 'loss' to true or false."
            )
        verdicts.append(is_set if name in _TRAIN_FLAGS else not is_set)
    return all(verdicts)


def read_schemas(given: Any) -> list[dict[str, Any]]:
    """Returns the schemas in a `tools` cell, or [] if it holds something else, such as names."""
    tools = _parse_json(given)
    if isinstance(tools, Mapping) and ("name" in tools or "function" in tools):
        tools = [tools]
    if isinstance(tools, str) and re.match(r"\s*\[?\s*\{", tools):
        raise ConversationError(
            f"the tools {tools!r:.80} aren't valid JSON. Give a list of schemas."
        )
    if not isinstance(tools, list | tuple):
        return []
    schemas = [_parse_json(tool) for tool in tools]
    if not all(isinstance(schema, Mapping) for schema in schemas):
        return []
    return [_with_parsed_parameters(schema) for schema in schemas]


def function_fields(call_or_schema: Mapping[str, Any]) -> Mapping[str, Any]:
    """Returns the mapping that has the function's name, whether or not it is nested."""
    function = _parse_json(call_or_schema.get("function"))
    return function if isinstance(function, Mapping) else call_or_schema


def _parse_messages(value: Any) -> Any:
    """Parses text that spells a message or a list of them, and returns any other value as it is."""
    if isinstance(value, str) and value.lstrip()[:1] in ("[", "{") and _ROLE_KEY.search(value):
        return parse_nested(value)
    return value


def _loss_flags(turn: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in turn.items() if name in _FLAGS}


def _with_usual_keys(given: Any) -> Message | None:
    """Renames ShareGPT's keys and the role. Returns None if there is no role or no body."""
    if not isinstance(given, Mapping):
        return None
    # A table gives every message the keys of all the others, as None.
    message = {name: value for name, value in given.items() if value is not None}
    if "role" not in message and "from" in message:
        message["role"] = message.pop("from")
    role = message.get("role")
    if not isinstance(role, str) or not any(name in message for name in _BODY_KEYS):
        return None
    message["role"] = _ROLES.get(role) or _ROLES.get(normalize_name(role), role)
    for name in ("value", "refusal"):
        if name in message and message.get("content", "") == "":
            message["content"] = message.pop(name)
    return message


def _add_call_turn(messages: list[Message], message: Message) -> None:
    """Reads a turn whose content is calls. It joins an assistant's turn that is just before it."""
    calls = message.pop("content", None)
    thinking = ""
    if isinstance(calls, str) and calls.lstrip().startswith("<think>"):
        thought, tag, calls = calls.partition("</think>")
        thinking = thought + tag
    parsed = parse_nested(calls)
    if "name" in message and isinstance(parsed, Mapping) and not _is_call(parsed):
        # The message names the function, and its content is only the arguments.
        calls = {"name": message.pop("name"), "arguments": parsed}
    turn = _read_message(message | {"role": "assistant", "content": thinking})[-1]
    turn["tool_calls"] = turn.get("tool_calls") or _read_calls(calls)
    if not turn["tool_calls"]:
        raise ConversationError("a turn that should hold a tool call has none. Remove the turn.")

    previous = messages[-1] if messages else None
    has_only_calls = not turn["content"] and "reasoning_content" not in turn
    if (
        previous
        and is_assistant_turn(previous)
        and has_only_calls
        and _loss_flags(previous) == _loss_flags(turn)
    ):
        previous["tool_calls"] = [*previous.get("tool_calls", []), *turn["tool_calls"]]
    else:
        messages.append(turn)


def _read_message(message: Message) -> list[Message]:
    """Returns the message, after any results of tools that were parts of its content."""
    given = message.get("content", "")
    if isinstance(given, str) and message.keys() == {"role", "content"}:
        return [message]
    if message["role"] == "tool":
        return [message | {"content": _result_text(given)}]
    if message.get("tool_responses"):
        raise ConversationError(
            "a turn holds its 'tool_responses'. Give each result a message with the role 'tool'."
        )
    content = _read_content(given)
    for name in _CALL_KEYS:
        calls = _read_calls(message.pop(name, None))
        if calls != content.calls:  # Some data sets have the calls in both places.
            content.calls += calls
    for name in _REASONING_KEYS:
        value = message.pop(name, "")
        reasoning = "" if isinstance(value, bool) else _text_of(value)
        if reasoning not in content.reasoning:
            content.reasoning += reasoning

    message["content"] = content.text
    if content.reasoning:
        message["reasoning_content"] = content.reasoning
    if content.calls:
        message["tool_calls"] = content.calls
    if (content.calls or content.reasoning) and not is_assistant_turn(message):
        raise ConversationError(
            f"a turn with the role {message['role']!r} has tool calls or thinking. "
            "Give it the role 'assistant'."
        )
    if content.results and is_assistant_turn(message):
        raise ConversationError(
            "an assistant's turn holds a tool's result. Give it a message with the role 'tool'."
        )
    if content.results and not content.text.strip():
        return content.results
    return [*content.results, message]


def _read_content(given: Any) -> _Content:
    """Reads text, a number, one typed part or a list of parts."""
    if isinstance(given, str | int | float):
        return _Content(text=str(given))
    content = _Content()
    parts = given if isinstance(given, list | tuple) else [given]
    for part in parts:
        if isinstance(part, str):
            content.text += part
        elif isinstance(part, Mapping):
            _add_part(content, {name: value for name, value in part.items() if value is not None})
        else:
            raise _unreadable_error(given)
    return content


def _add_part(content: _Content, part: dict[str, Any]) -> None:
    """Adds one typed part, such as {"type": "text", "text": ...}, to a message's content."""
    kind = str(part.get("type", ""))
    body = next((part[name] for name in (kind, "text", "value", "content") if name in part), None)
    if not is_trained({**part, "role": "assistant"}):
        raise ConversationError(
            "a flag masks one part of a turn. Set 'loss' to true or false for the whole turn."
        )
    if kind in ("thinking", "reasoning") and body is not None:
        content.reasoning += _text_of(body)
    elif kind in ("tool_use", "tool_call", "function_call", "function"):
        content.calls += _read_calls(part if "name" in part or "function" in part else body)
    elif kind == "tool_result":
        result = {"role": "tool", "content": _result_text("" if body is None else body)}
        if "tool_use_id" in part:
            result["tool_call_id"] = part["tool_use_id"]
        content.results.append(result)
    elif _is_text_part(part) and isinstance(body, str):
        content.text += body
    else:
        raise _unreadable_error(part)


def _is_text_part(part: Any) -> bool:
    if not isinstance(part, Mapping):
        return False
    filled = {name for name, value in part.items() if value is not None}
    return part.get("type") in _TEXT_TYPES or filled == {"text"}


def _text_of(given: Any) -> str:
    """Returns the text of content that may hold only text and thinking."""
    content = _read_content(given)
    if content.calls or content.results:
        raise _unreadable_error(given)
    return content.reasoning + content.text


def _result_text(result: Any) -> str:
    """Returns a tool's result as text. An object, a list or a number becomes JSON."""
    if isinstance(result, str):
        return result
    if isinstance(result, list | tuple) and result:
        if all(map(_is_text_part, result)):
            return _text_of(result)
        for part in result:
            if isinstance(part, Mapping) and _MEDIA_TYPE.fullmatch(str(part.get("type"))):
                raise _unreadable_error(part)
    try:
        return json.dumps(result, ensure_ascii=False)
    except (TypeError, ValueError):
        raise _unreadable_error(result) from None


def _unreadable_error(content: Any) -> ConversationError:
    return ConversationError(
        f"a message holds {content!r:.80}, which is not text, thinking, a tool call or a result. "
        "Write it as text, or remove the row."
    )


def _read_calls(given: Any) -> list[dict[str, Any]]:
    """Returns each call as {"type": "function", "function": {"name": ..., "arguments": {...}}}.

    `given` is one call or a list of them. The list, a call and its arguments may each be JSON text.
    """
    if isinstance(given, str) and _TAGGED_CALL.match(given) and not _TAGGED_CALL.sub("", given):
        given = _TAGGED_CALL.findall(given)
    calls = _parse_json(given)
    if calls is None:
        return []
    if not isinstance(calls, list | tuple):
        calls = [calls]
    return [_read_call(call) for call in calls]


def _read_call(given: Any) -> dict[str, Any]:
    call = _parse_json(given)
    function = function_fields(call) if isinstance(call, Mapping) else {}
    name = function.get("name")
    # Without a known key for the arguments, any other key might hold them.
    filled = {entry for entry, value in function.items() if value is not None}
    is_clear = _is_call(function) or filled <= {"name", "type", "id", "call_id", "index"}
    if not isinstance(name, str) or not name.strip() or not is_clear:
        raise ConversationError(
            f"the tool call {given!r:.80} can't be read. "
            'Write it as {"name": "…", "arguments": {…}}.'
        )
    candidates = (function.get(entry) for entry in _ARGUMENT_KEYS)
    raw_arguments = next((value for value in candidates if value is not None), None)
    arguments = _parse_json(raw_arguments)
    if arguments is None:
        arguments = {}
    if not isinstance(arguments, Mapping):
        raise ConversationError(
            f"the call to {name!r} has the arguments {raw_arguments!r:.80}. "
            "Give an object, or the JSON text of one."
        )
    other_keys = {
        entry: value
        for entry, value in call.items()
        if value is not None and entry not in ("name", "function", *_ARGUMENT_KEYS)
    }
    return other_keys | {"type": "function", "function": {"name": name, "arguments": arguments}}


def _is_call(value: Mapping[str, Any]) -> bool:
    """Returns whether the mapping has a function's name and its arguments."""
    function = function_fields(value)
    return "name" in function and any(name in function for name in _ARGUMENT_KEYS)


def _with_parsed_parameters(schema: Mapping[str, Any]) -> dict[str, Any]:
    """Parses a schema's parameters, which a table often holds as text since they vary by tool."""
    function = dict(function_fields(schema))
    if isinstance(function.get("parameters"), str):
        function["parameters"] = parse_nested(function["parameters"])
    if "function" in schema and "function" not in function:
        return {**schema, "function": function}
    return function


def _parse_json(value: Any) -> Any:
    """Returns what a JSON text spells, even if it was encoded twice. Blank text is None."""
    if isinstance(value, str) and value.lstrip().startswith('"'):
        with contextlib.suppress(ValueError):
            value = json.loads(value)
    if isinstance(value, str) and value.strip() in ("", "null"):
        return None
    return parse_nested(value)
