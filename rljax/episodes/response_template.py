"""The tool-call format that a tokenizer describes in its `response_template`.

transformers reads that format. It ends a call at the first closing tag, and reads 3.10 as 3.1. So
whatever it would misread is swapped for a stand-in, and is put back in the result.
"""

import itertools
import re
from collections.abc import Mapping
from typing import Any

from rljax.episodes.arguments import Unquoted, WrittenNumber, map_leaves, read_float
from rljax.episodes.parsing import THINK_TAG, Format
from rljax.models import hub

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
