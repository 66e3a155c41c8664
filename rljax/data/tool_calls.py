"""Tool calls and schemas, from the forms that data sets store to the one that templates read."""

import contextlib
import json
import re
from collections.abc import Mapping
from typing import Any

from rljax.data import values
from rljax.errors import ConversationError

_ARGUMENT_KEYS = ("arguments", "parameters", "args", "input")
_TAGGED_CALL = re.compile(r"\s*<tool_call>(.*?)</tool_call>\s*", re.DOTALL)


def read_calls(given: Any) -> list[dict[str, Any]]:
    """Returns each call as {"type": "function", "function": {"name": ..., "arguments": {...}}}.

    `given` is one call or a list of them. The list, a call and its arguments may each be JSON text.
    """
    if isinstance(given, str) and _TAGGED_CALL.match(given) and not _TAGGED_CALL.sub("", given):
        given = _TAGGED_CALL.findall(given)
    calls = _decoded(given)
    if calls is None:
        return []
    if not isinstance(calls, list | tuple):
        calls = [calls]
    return [_read_call(call) for call in calls]


def read_schemas(given: Any) -> list[dict[str, Any]]:
    """Returns the schemas in a `tools` cell, or [] if it holds something else, such as names."""
    tools = _decoded(given)
    if isinstance(tools, Mapping) and ("name" in tools or "function" in tools):
        tools = [tools]
    if isinstance(tools, str) and re.match(r"\s*\[?\s*\{", tools):
        raise ConversationError(
            f"the tools {tools!r:.80} aren't valid JSON. Give a list of schemas."
        )
    if not isinstance(tools, list | tuple):
        return []
    schemas = [_decoded(tool) for tool in tools]
    if not all(isinstance(schema, Mapping) for schema in schemas):
        return []
    return [_with_decoded_parameters(schema) for schema in schemas]


def function_of(call_or_schema: Mapping[str, Any]) -> Mapping[str, Any]:
    """Returns the mapping that has the function's name, whether or not it is nested."""
    function = _decoded(call_or_schema.get("function"))
    return function if isinstance(function, Mapping) else call_or_schema


def is_call(value: Mapping[str, Any]) -> bool:
    """Says whether the mapping has a function's name and its arguments."""
    function = function_of(value)
    return "name" in function and any(key in function for key in _ARGUMENT_KEYS)


def _read_call(given: Any) -> dict[str, Any]:
    call = _decoded(given)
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
    arguments = _decoded(stated)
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
        function["parameters"] = values.structure(function["parameters"])
    if "function" in schema and "function" not in function:
        return {**schema, "function": function}
    return function


def _decoded(value: Any) -> Any:
    """Returns what a JSON text spells, even if it was encoded twice. Blank text is None."""
    if isinstance(value, str) and value.lstrip().startswith('"'):
        with contextlib.suppress(ValueError):
            value = json.loads(value)
    if isinstance(value, str) and value.strip() in ("", "null"):
        return None
    return values.structure(value)
