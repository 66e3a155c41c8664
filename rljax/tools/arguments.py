"""Converts a tool call's arguments to the types that the tool's schema asks for.

Models often put a number in quotation marks, or leave them off a string. So a value may have
several readings, and the tool gets the first that its schema allows. No reading loses a character
while a string is allowed: `3.10` for `str | int` is "3.10".
"""

import contextlib
import json
from collections.abc import Callable, Mapping
from typing import Any

Schema = Mapping[str, Any]

_MAX_DEPTH = 32
_PYTHON_CONSTANTS = {"True": True, "False": False, "None": None}
_JSON_TYPES: dict[str, tuple[type, ...]] = {
    "integer": (int,),
    "number": (int, float),
    "boolean": (bool,),
    "string": (str,),
    "array": (list,),
    "object": (dict,),
    "null": (type(None),),
}


class Unquoted(str):
    """An argument from a format, such as Qwen3.5's, that writes "5" and the number 5 alike."""


class WrittenNumber(float):
    """A JSON number that keeps its spelling, since Python would print 3.10 as 3.1."""

    text: str


def parse_float(text: str) -> float:
    """Reads a JSON number that has a point or an exponent, and keeps an unusual spelling."""
    if repr(float(text)) == text:
        return float(text)
    number = WrittenNumber(text)
    number.text = text
    return number


JSON_DECODER = json.JSONDecoder(parse_float=parse_float)


def coerce(name: str, value: Any, schema: Schema) -> Any:
    """Converts the argument `name` to a type that its schema allows.

    Raises a ValueError, whose message is for the model, if no reading of the value fits.
    """
    options = schema.get("anyOf", [schema])
    if not all(_names_json_types(option) for option in options):
        return _plain_values(value)
    expected = " or ".join(map(_description, options))
    error = ValueError(f"The argument {name} must be {expected}.")
    for reading in _readings(value):
        if reading is None and schema.get("nullable"):
            return None
        results = []
        for option in options:
            if _allows(option, reading):
                try:
                    results.append(_coerce_items(name, reading, option))
                except ValueError as item_error:
                    error = item_error
        if results:
            # For `list[int] | list[str]`, ["1"] stays as it is.
            return next((result for result in results if result == reading), results[0])
    raise error


def resolve_spelling(value: Any, schema: Schema) -> Any:
    """Returns a parsed argument as plain JSON values, using its spelling where that matters.

    A value that doesn't fit the schema is returned too. `coerce` refuses it when the call is made.
    """
    if _keeps_a_spelling(value):
        with contextlib.suppress(ValueError):
            return coerce("", value, schema)
    return _plain_values(value)


def check_serializable(value: Any) -> None:
    """Raises unless the value can be copied, saved as JSON and sent to the rewards."""
    if _is_deeper(value, _MAX_DEPTH):
        raise ValueError("it is nested too deeply")
    json.dumps(value, allow_nan=False, ensure_ascii=False).encode()


def map_leaves(function: Callable[[Any], Any], value: Any) -> Any:
    """Applies the function to everything in nested lists and dictionaries, keys included."""
    if isinstance(value, list):
        return [map_leaves(function, item) for item in value]
    if isinstance(value, dict):
        return {function(key): map_leaves(function, item) for key, item in value.items()}
    return function(value)


def _readings(value: Any) -> list[Any]:
    """Lists what the model may have meant by a value, with the likeliest first."""
    if isinstance(value, str):
        return _readings_of_text(value)
    if isinstance(value, bool) or not isinstance(value, int | float):
        return [value]
    spelling = value.text if isinstance(value, WrittenNumber) else str(value)
    readings = [_plain_values(value), spelling]
    if value % 1 == 0:
        readings.append(int(value))
    return readings


def _readings_of_text(value: str) -> list[Any]:
    """Lists a string's readings: the text itself, and what it decodes to as JSON."""
    text = str(value)
    try:
        decoded = _decode(text.strip())
    except (ValueError, RecursionError):
        return [text]
    readings = [text, *_readings(decoded)]
    if isinstance(value, Unquoted) and not isinstance(decoded, str):
        is_usual_spelling = text in (json.dumps(decoded), str(decoded))
        if is_usual_spelling or isinstance(decoded, list | dict):
            readings.insert(0, decoded)
    return readings


def _decode(text: str) -> Any:
    """Reads JSON, or True, False and None, which chat templates write as Python does."""
    if text in _PYTHON_CONSTANTS:
        return _PYTHON_CONSTANTS[text]
    decoded = JSON_DECODER.decode(text)
    check_serializable(decoded)
    return decoded


def _coerce_items(name: str, value: Any, schema: Schema) -> Any:
    """Converts the items of a list or a dictionary. Any other value is returned as it is."""
    item_name = f"{name}'s item"
    if isinstance(value, dict):
        item_schema = schema.get("additionalProperties", {})
        return {key: coerce(item_name, item, item_schema) for key, item in value.items()}
    if isinstance(value, list):
        # A tuple's schema has `prefixItems`, with one schema for each position.
        item_schemas = schema.get("prefixItems", [schema.get("items", {})] * len(value))
        if len(item_schemas) != len(value):
            raise ValueError(f"The argument {name} must have {len(item_schemas)} items.")
        pairs = zip(value, item_schemas, strict=True)
        return [coerce(item_name, item, item_schema) for item, item_schema in pairs]
    return value


def _type_names(schema: Schema) -> list[str]:
    types = schema.get("type", [])
    return [types] if isinstance(types, str) else types


def _names_json_types(schema: Schema) -> bool:
    """Returns whether the schema names only JSON types. The schema of `Any` names none."""
    names = _type_names(schema)
    return bool(names) and all(name in _JSON_TYPES for name in names)


def _allows(schema: Schema, value: Any) -> bool:
    has_type = any(type(value) in _JSON_TYPES[name] for name in _type_names(schema))
    return has_type and value in schema.get("enum", [value])


def _description(schema: Schema) -> str:
    if "enum" in schema:
        return f"one of {schema['enum']}"
    return f"of type {' or '.join(_type_names(schema))}"


def _plain_values(value: Any) -> Any:
    """Replaces each `WrittenNumber` with a float, and each `Unquoted` with a str."""

    def without_spelling(leaf: Any) -> Any:
        if isinstance(leaf, WrittenNumber):
            return float(leaf)
        return str(leaf) if isinstance(leaf, Unquoted) else leaf

    return map_leaves(without_spelling, value)


def _items(value: Any) -> list[Any]:
    if isinstance(value, dict):
        return list(value.values())
    return value if isinstance(value, list) else []


def _keeps_a_spelling(value: Any) -> bool:
    return isinstance(value, Unquoted | WrittenNumber) or any(map(_keeps_a_spelling, _items(value)))


def _is_deeper(value: Any, levels: int) -> bool:
    return levels < 0 or any(_is_deeper(item, levels - 1) for item in _items(value))
