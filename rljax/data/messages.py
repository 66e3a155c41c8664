"""Conversations, from the forms that data sets store to the one that chat templates read.

In that form a message has a "role" and text "content". An assistant's may also have text
"reasoning_content" and a list of "tool_calls".
"""

import contextlib
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from rljax.data import rows
from rljax.data.rows import key
from rljax.errors import ConversationError

# Tool calls and schemas, from the forms that data sets store to the one that templates read.

_ARGUMENT_KEYS = ("arguments", "parameters", "args", "input")
_TAGGED_CALL = re.compile(r"\s*<tool_call>(.*?)</tool_call>\s*", re.DOTALL)


def read_calls(given: Any) -> list[dict[str, Any]]:
    """Returns each call as {"type": "function", "function": {"name": ..., "arguments": {...}}}.

    `given` is one call or a list of them. The list, a call and its arguments may each be JSON text.
    """
    if isinstance(given, str) and _TAGGED_CALL.match(given) and not _TAGGED_CALL.sub("", given):
        given = _TAGGED_CALL.findall(given)
    calls = _decoded_json(given)
    if calls is None:
        return []
    if not isinstance(calls, list | tuple):
        calls = [calls]
    return [_read_call(call) for call in calls]


def read_schemas(given: Any) -> list[dict[str, Any]]:
    """Returns the schemas in a `tools` cell, or [] if it holds something else, such as names."""
    tools = _decoded_json(given)
    if isinstance(tools, Mapping) and ("name" in tools or "function" in tools):
        tools = [tools]
    if isinstance(tools, str) and re.match(r"\s*\[?\s*\{", tools):
        raise ConversationError(
            f"the tools {tools!r:.80} aren't valid JSON. Give a list of schemas."
        )
    if not isinstance(tools, list | tuple):
        return []
    schemas = [_decoded_json(tool) for tool in tools]
    if not all(isinstance(schema, Mapping) for schema in schemas):
        return []
    return [_with_decoded_parameters(schema) for schema in schemas]


def function_of(call_or_schema: Mapping[str, Any]) -> Mapping[str, Any]:
    """Returns the mapping that has the function's name, whether or not it is nested."""
    function = _decoded_json(call_or_schema.get("function"))
    return function if isinstance(function, Mapping) else call_or_schema


def is_call(value: Mapping[str, Any]) -> bool:
    """Says whether the mapping has a function's name and its arguments."""
    function = function_of(value)
    return "name" in function and any(key in function for key in _ARGUMENT_KEYS)


def _read_call(given: Any) -> dict[str, Any]:
    call = _decoded_json(given)
    function = function_of(call) if isinstance(call, Mapping) else {}
    name = function.get("name")
    # Without a known key for the arguments, any other key might hold them.
    filled = {key for key, value in function.items() if value is not None}
    is_clear = is_call(function) or filled <= {"name", "type", "id", "call_id", "index"}
    if not isinstance(name, str) or not name.strip() or not is_clear:
        raise ConversationError(
            f"the tool call {given!r:.80} can't be read. "
            'Write it as {"name": "…", "arguments": {…}}.'
        )
    stated = next((function[key] for key in _ARGUMENT_KEYS if function.get(key) is not None), None)
    arguments = _decoded_json(stated)
    if arguments is None:
        arguments = {}
    if not isinstance(arguments, Mapping):
        raise ConversationError(
            f"the call to {name!r} has the arguments {stated!r:.80}. "
            "Give an object, or the JSON text of one."
        )
    other_keys = {
        key: value
        for key, value in call.items()
        if value is not None and key not in ("name", "function", *_ARGUMENT_KEYS)
    }
    return other_keys | {"type": "function", "function": {"name": name, "arguments": arguments}}


def _with_decoded_parameters(schema: Mapping[str, Any]) -> dict[str, Any]:
    """A table often holds a schema's parameters as text, since they differ from tool to tool."""
    function = dict(function_of(schema))
    if isinstance(function.get("parameters"), str):
        function["parameters"] = rows.structure(function["parameters"])
    if "function" in schema and "function" not in function:
        return {**schema, "function": function}
    return function


def _decoded_json(value: Any) -> Any:
    """Returns what a JSON text spells, even if it was encoded twice. Blank text is None."""
    if isinstance(value, str) and value.lstrip().startswith('"'):
        with contextlib.suppress(ValueError):
            value = json.loads(value)
    if isinstance(value, str) and value.strip() in ("", "null"):
        return None
    return rows.structure(value)


# Conversations, from the forms that data sets store to the one that chat templates read.
#
# In that form a message has a "role" and text "content". An assistant's may also have text
# "reasoning_content" and a list of "tool_calls".

Message = dict[str, Any]

_CALL = "tool_call"  # The role of an assistant's turn whose content is its calls.
_SPELLINGS = {
    "system": ("developer",),
    "user": ("human", "prompter"),
    "assistant": ("gpt", "chatgpt", "model", "ai", "bot", "chatbot", "bard", "bing"),
    _CALL: ("tool_calls", "tool_use", "function_call", "function_calls"),
    "tool": (
        *("observation", "ipython", "function", "function_response", "function_result"),
        *("tool_response", "tool_responses", "tool_result", "tool_results", "tool_output"),
    ),
}
_ROLES = {name: role for role, others in _SPELLINGS.items() for name in (role, *others)}

_ROLE_KEY = re.compile(r"""(role|from)\\?["']\s*:""")
_CALL_KEYS = ("tool_calls", "tool_call", "function_call")
_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
_BODY_KEYS = ("content", "value", "refusal", "function_calls", *_CALL_KEYS, *_REASONING_KEYS)
_TEXT_TYPES = ("text", "input_text", "output_text", "refusal")
_MEDIA_TYPE = re.compile("(input_)?(image|audio|video)(_url)?")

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


def is_conversation(value: Any) -> bool:
    """Says whether the value is a list, or the text of one, in which some item is a message."""
    value = _decoded(value)
    if not isinstance(value, list | tuple):
        return False
    return any(
        isinstance(item, Mapping)
        and ("role" in item or "from" in item)
        and any(name in item for name in _BODY_KEYS)
        for item in map(_decoded, value)
    )


def as_messages(value: Any) -> list[Message] | None:
    """Returns the messages in the usual form, or None if the value is no list of whole messages.

    Raises:
        ConversationError: if a message has a part that can't be read.
    """
    if not isinstance(value, list | tuple) or not value:
        return None
    messages: list[Message] = []
    for item in value:
        message = _with_usual_keys(_decoded(item))
        if message is None:
            return None
        if message["role"] == _CALL:
            _add_call_turn(messages, message)
        else:
            messages += _read_message(message)
    return messages


def as_turns(prompt: str | Sequence[Mapping[str, Any]]) -> list[Any]:
    return [{"role": "user", "content": prompt}] if isinstance(prompt, str) else list(prompt)


def is_assistants(turn: Mapping[str, Any]) -> bool:
    return turn["role"] == "assistant"


def is_trained(turn: Mapping[str, Any]) -> bool:
    """Says whether the turn is the assistant's, with no flag such as `loss: false` to mask it."""
    if not is_assistants(turn):
        return False
    verdicts = []
    for name, value in _flags(turn).items():
        is_set = _FLAG_VALUES.get(str(value).strip().lower())
        if is_set is None or name in _UNCLEAR_FLAGS:
            raise ConversationError(
                f"a turn has {name!r} set to {value!r:.40}, which doesn't say plainly whether the "
                "whole turn is trained. In its place, set 'loss' to true or false."
            )
        verdicts.append(is_set if name in _TRAIN_FLAGS else not is_set)
    return all(verdicts)


def _decoded(value: Any) -> Any:
    """Returns the messages or the message that a text spells. Other text isn't worth parsing."""
    if isinstance(value, str) and value.lstrip()[:1] in ("[", "{") and _ROLE_KEY.search(value):
        return rows.structure(value)
    return value


def _flags(turn: Mapping[str, Any]) -> dict[str, Any]:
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
    message["role"] = _ROLES.get(role) or _ROLES.get(key(role), role)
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
    stated = rows.structure(calls)
    if "name" in message and isinstance(stated, Mapping) and not is_call(stated):
        calls = {"name": message.pop("name"), "arguments": stated}
    turn = _read_message(message | {"role": "assistant", "content": thinking})[-1]
    turn["tool_calls"] = turn.get("tool_calls") or read_calls(calls)
    if not turn["tool_calls"]:
        raise ConversationError("a turn that should hold a tool call has none. Remove the turn.")

    previous = messages[-1] if messages else None
    has_only_calls = not turn["content"] and "reasoning_content" not in turn
    if previous and is_assistants(previous) and has_only_calls and _flags(previous) == _flags(turn):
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
        calls = read_calls(message.pop(name, None))
        if calls != content.calls:
            content.calls += calls
    for name in _REASONING_KEYS:
        stated = message.pop(name, "")
        reasoning = "" if isinstance(stated, bool) else _text_of(stated)
        if reasoning not in content.reasoning:
            content.reasoning += reasoning

    message["content"] = content.text
    if content.reasoning:
        message["reasoning_content"] = content.reasoning
    if content.calls:
        message["tool_calls"] = content.calls
    if (content.calls or content.reasoning) and not is_assistants(message):
        raise ConversationError(
            f"a turn with the role {message['role']!r} has tool calls or thinking. "
            "Give it the role 'assistant'."
        )
    if content.results and is_assistants(message):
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
    for part in given if isinstance(given, list | tuple) else [given]:
        if isinstance(part, str):
            content.text += part
        elif isinstance(part, Mapping):
            _add_part(content, {name: value for name, value in part.items() if value is not None})
        else:
            raise _unreadable(given)
    return content


def _add_part(content: _Content, part: dict[str, Any]) -> None:
    kind = str(part.get("type", ""))
    body = next((part[name] for name in (kind, "text", "value", "content") if name in part), None)
    if not is_trained({**part, "role": "assistant"}):
        raise ConversationError(
            "a flag masks one part of a turn. Set 'loss' to true or false for the whole turn."
        )
    if kind in ("thinking", "reasoning") and body is not None:
        content.reasoning += _text_of(body)
    elif kind in ("tool_use", "tool_call", "function_call", "function"):
        content.calls += read_calls(part if "name" in part or "function" in part else body)
    elif kind == "tool_result":
        result = {"role": "tool", "content": _result_text("" if body is None else body)}
        if "tool_use_id" in part:
            result["tool_call_id"] = part["tool_use_id"]
        content.results.append(result)
    elif _is_text_part(part) and isinstance(body, str):
        content.text += body
    else:
        raise _unreadable(part)


def _is_text_part(part: Any) -> bool:
    if not isinstance(part, Mapping):
        return False
    filled = {name for name, value in part.items() if value is not None}
    return part.get("type") in _TEXT_TYPES or filled == {"text"}


def _text_of(given: Any) -> str:
    content = _read_content(given)
    if content.calls or content.results:
        raise _unreadable(given)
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
                raise _unreadable(part)
    try:
        return json.dumps(result, ensure_ascii=False)
    except (TypeError, ValueError):
        raise _unreadable(result) from None


def _unreadable(content: Any) -> ConversationError:
    return ConversationError(
        f"a message holds {content!r:.80}, which is not text, thinking, a tool call or a result. "
        "Write it as text, or remove the row."
    )
