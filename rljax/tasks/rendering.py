"""Checks that a chat template writes every part of every message, and finds where it does.

A conversation is rendered a second time, with a numbered mark before and after each part. A part
whose marks are missing was dropped, whatever else in the text looks like it.

`PromptChecker` does this for the prompts of RL. `assistant_spans.py` builds on it for SFT.
"""

import json
import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

from rljax.data.messages import as_turns, function_fields, is_assistant_turn
from rljax.data.rows import Row
from rljax.errors import ConversationError
from rljax.models.tokenizer import BUILT_IN_TEMPLATE, Prompt, Tokenizer, Turns
from rljax.tools.parsing import THINKING_TAG

# The kinds of part, as messages name them.
TEXT = "text"
THINKING = "thinking"
CALL_NAME = "tool call"
ARGUMENT = "argument"
# The fix that most errors here suggest.
OTHER_TEMPLATE = f"Set model.template_file to {BUILT_IN_TEMPLATE!r} or to a template of your own"

# Digits pass unchanged through whatever a template does to text, such as escaping it.
_MARK = "90417356281"
_NUMBERED_MARK = re.compile(_MARK + r"([0-9]{7})")
# Templates look for these in a message, and move or remove them, so they stay outside the marks.
_CONTROL_TEXT = re.compile(r"(</?think>|</?tool_response>|/no_?think|/think|/system_override)")
# With no <think> before it, the tag closes thinking if it begins a line or is joined to a sentence.
_CLOSING_ALONE = re.compile(
    r"\A\s*</think>\n|\n[ \t]*</think>|(?<=[\w.!?$*)\]}。！？])</think>(?![.,;:)\]'])"
)
# Keys of a message that only some templates read, and whose text the model needs all the same.
_OTHER_KEYS = ("function_calls", "functions", "tools", "tool_plan", "refusal")


class Part(NamedTuple):
    """A stretch of text in a message."""

    turn: int  # The index of its message.
    kind: str
    text: str
    offset: int | None  # In the message's content, if that is where the part is from.


class Place(NamedTuple):
    """Where a part is in a rendered text."""

    part: int  # An index into `MarkedConversation.parts`.
    start: int
    end: int


class Rendering(NamedTuple):
    """A conversation as the chat template wrote it, with the places of its parts."""

    text: str  # Without the marks.
    places: list[Place]  # In the text's order. A template may write a part twice.

    def first_places(self) -> dict[int, Place]:
        """Returns the first place of each part that was written, in the text's order."""
        first: dict[int, Place] = {}
        for place in self.places:
            first.setdefault(place.part, place)
        return first


class PromptChecker:
    """Renders the prompts of one task, and refuses any that the model wouldn't see in full."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        # The shapes for which the template has been seen to write every turn's text.
        self._checked_shapes: set[tuple[str, ...]] = set()
        self._shows_tools: dict[tuple[str, ...], bool] = {}

    def render(self, row: Row) -> str:
        """Returns the text that the model continues."""
        prompt = self._tokenizer.prompt_format.prompt(row)
        arguments = self._tokenizer.prompt_format.arguments(row)
        text = self._tokenizer.apply_chat_template(prompt, arguments, False)
        self.check_tools(prompt, arguments)
        if isinstance(prompt, str) and not self._tokenizer.uses_chat_template(prompt):
            return text
        turns = as_turns(prompt)
        shape = _shape(turns, arguments)
        # Most prompts are plain text in roles that have been checked, and need no second rendering.
        if shape in self._checked_shapes and all(_is_plainly_in(turn, text) for turn in turns):
            return text
        conversation = MarkedConversation(turns)
        marked_text = self._tokenizer.apply_chat_template(conversation.turns, arguments, False)
        check_parts(conversation, locate_parts(marked_text), text)
        turns_with_text = {part.turn for part in conversation.parts if part.kind == TEXT}
        if len(turns_with_text) == len(turns):
            self._checked_shapes.add(shape)
        return text

    def check_tools(self, prompt: Prompt, arguments: Mapping[str, Any]) -> None:
        """Refuses a row whose tools neither the template nor the prompt's own text describes."""
        if not arguments.get("tools") or self._template_shows_tools(prompt, arguments):
            return
        text = " ".join(turn["content"] for turn in as_turns(prompt) if not is_assistant_turn(turn))
        for tool in arguments["tools"]:
            name = function_fields(tool).get("name")
            if f'"{name}"' not in text and f"'{name}'" not in text:
                unseen = (
                    "its tools" if self._tokenizer.prompt_format.tools else "the column 'tools'"
                )
                raise ConversationError(
                    f"the model won't see {unseen}, since the chat template doesn't show it any "
                    f"tools and the prompt doesn't describe {name!r}. {OTHER_TEMPLATE}, or remove "
                    "the tools."
                )

    def _template_shows_tools(self, prompt: Prompt, arguments: Mapping[str, Any]) -> bool:
        """Says whether the chat template writes another text with the tools than without them."""
        if not self._tokenizer.uses_chat_template(prompt):
            return False
        turns = as_turns(prompt)
        shape = _shape(turns[:1], arguments)
        if shape not in self._shows_tools:
            without_tools = {name: value for name, value in arguments.items() if name != "tools"}
            text = self._tokenizer.apply_chat_template(turns, arguments, True)
            self._shows_tools[shape] = text != self._tokenizer.apply_chat_template(
                turns, without_tools, True
            )
        return self._shows_tools[shape]


class MarkedConversation:
    """A copy of a conversation with marks around its parts.

    Attributes:
        original: the messages as they were given.
        turns: the messages with the marks.
        parts: the marked parts, in the order of their marks' numbers.
    """

    def __init__(self, turns: Turns, trained: Collection[int] = ()) -> None:
        """A turn in `trained` gets a mark even if it is empty, so that it can be found."""
        self.original = turns
        self.parts: list[Part] = []
        self.turns = [
            self._marked_turn(turn, index, index in trained) for index, turn in enumerate(turns)
        ]

    def _marked_turn(self, turn: Mapping[str, Any], index: int, is_trained: bool) -> dict[str, Any]:
        """Returns a copy of a message, with marks in its thinking, its text and its calls."""
        marked = dict(turn)
        content = turn["content"]
        if turn.get("reasoning_content"):
            marked["reasoning_content"] = self._marked(turn["reasoning_content"], index, THINKING)
        thinking = content[: _thinking_length(content)] if is_assistant_turn(turn) else ""
        answer = content.removeprefix(thinking)
        marked["content"] = self._marked_text(thinking, index, THINKING, 0)
        part_count = len(self.parts)
        # A tag that the answer quotes stays inside the marks, so that a change to it is seen.
        quotes_tag = is_assistant_turn(turn) and bool(THINKING_TAG.search(answer.lstrip(), 1))
        marked["content"] += self._marked_text(
            answer, index, TEXT, len(thinking), as_one_part=quotes_tag
        )
        if is_trained and len(self.parts) == part_count and not turn.get("tool_calls"):
            marked["content"] += self._add(
                Part(turn=index, kind=TEXT, text="", offset=len(content))
            )
        if turn.get("tool_calls"):
            marked["tool_calls"] = [self._marked_call(call, index) for call in turn["tool_calls"]]
        for name in _OTHER_KEYS:
            if turn.get(name):
                marked[name] = self._marked(turn[name], index, f"{name!r} value")
        return marked

    def _marked_call(self, call: Mapping[str, Any], index: int) -> dict[str, Any]:
        function = call["function"]
        name = self._add(Part(turn=index, kind=CALL_NAME, text=function["name"], offset=None))
        arguments = self._marked(function["arguments"], index, ARGUMENT)
        return {**call, "function": {"name": name, "arguments": arguments}}

    def _marked(self, value: Any, index: int, kind: str) -> Any:
        """Marks every text in a value of any depth."""
        if isinstance(value, str):
            return self._marked_text(value, index, kind, None)
        if isinstance(value, Mapping):
            return {name: self._marked(item, index, kind) for name, item in value.items()}
        if isinstance(value, list | tuple):
            return [self._marked(item, index, kind) for item in value]
        return value

    def _marked_text(
        self, text: str, index: int, kind: str, offset: int | None, *, as_one_part: bool = False
    ) -> str:
        """Marks a text's parts. White space stays outside the marks, for a template to trim."""
        marked = []
        position = 0
        for piece in [text] if as_one_part else _CONTROL_TEXT.split(text):
            core = piece.strip()
            if core and not _CONTROL_TEXT.fullmatch(piece):
                before, _, after = piece.partition(core)
                core_offset = None if offset is None else offset + position + len(before)
                part = Part(turn=index, kind=kind, text=core, offset=core_offset)
                marked += [before, self._add(part), after]
            else:
                marked.append(piece)
            position += len(piece)
        return "".join(marked)

    def _add(self, part: Part) -> str:
        """Records a part, and returns its text between two marks. The first has an even number."""
        number = 2 * len(self.parts)
        self.parts.append(part)
        return f"{_MARK}{number:07d}{part.text}{_MARK}{number + 1:07d}"


def _thinking_length(content: str) -> int:
    """Returns where the thinking in an assistant's content ends, or 0 if there is none."""
    is_opened = content.lstrip().startswith("<think>")
    tags = list(re.finditer("</think>" if is_opened else _CLOSING_ALONE, content))
    for tag in tags:
        before = content[: content.index("</think>", tag.start())]
        line = before.rpartition("\n")[2]
        is_quoted = line.count('"') % 2 or line.count("`") % 2 or line.endswith("'")
        is_example = not is_opened and ("<think>" in before or before.count("```") % 2)
        if not is_quoted and not is_example:
            return len(before + "</think>")
    return tags[0].end() if is_opened and tags else 0


def locate_parts(marked_text: str) -> Rendering:
    """Takes the marks out of a rendered text, and notes where each pair was."""
    pieces = _NUMBERED_MARK.split(marked_text)
    position = len(pieces[0])
    starts: dict[int, int] = {}
    places = []
    for number, following in zip(pieces[1::2], pieces[2::2], strict=True):
        part, is_end = divmod(int(number), 2)
        if not is_end:
            starts[part] = position
        elif part in starts:
            places.append(Place(part, starts.pop(part), position))
        position += len(following)
    return Rendering("".join(pieces[::2]), places)


def check_parts(conversation: MarkedConversation, rendering: Rendering, text: str) -> None:
    """Refuses a rendering that lacks a part. Thinking may be missing, as templates strip it.

    `text` is the conversation as the template writes it without marks.
    """
    first_places = rendering.first_places()
    is_same_text = text == rendering.text
    for number, part in enumerate(conversation.parts):
        if part.kind == THINKING:
            continue
        place = first_places.get(number)
        written = rendering.text[place.start : place.end] if place else None
        if written is None or not _is_whole(part.text, written):
            raise dropped_part_error(conversation, part, text)
        if not is_same_text and written not in text:
            raise dropped_part_error(conversation, part, text)
    for index, turn in enumerate(conversation.original):
        if turn.get("tool_calls"):
            _check_arguments(conversation, index, rendering)


def is_written(conversation: MarkedConversation, number: int, rendering: Rendering) -> bool:
    """Says whether the part with that number is in the rendering, and whole."""
    return any(
        _is_whole(conversation.parts[number].text, rendering.text[place.start : place.end])
        for place in rendering.places
        if place.part == number
    )


def dropped_part_error(
    conversation: MarkedConversation, part: Part, text: str
) -> ConversationError:
    """Returns the error for a part that the template left out of `text`."""
    turn = conversation.original[part.turn]
    if part.kind == TEXT and THINKING_TAG.search(part.text):
        return ConversationError(
            f"the chat template takes a tag in the assistant's text {part.text!r:.60} for the edge "
            f"of its thinking, and cuts the text there. {OTHER_TEMPLATE}, or remove the row. If "
            "that is thinking, begin the turn with <think>."
        )
    if part.kind == THINKING:
        fix = f"{OTHER_TEMPLATE}, turn thinking on in model.template_kwargs, or remove the thinking"
    elif part.kind == TEXT and turn.get("tool_calls"):
        fix = f"{OTHER_TEMPLATE}, or remove the text from turns that call a tool"
    elif part.kind == TEXT and turn["role"] != "tool":
        fix = f"{OTHER_TEMPLATE}, or give the turn a role and a place that the template has"
    else:
        fix = f"{OTHER_TEMPLATE}, or write this into a turn's content as the model should see it"
    return ConversationError(
        f"the chat template drops the {part.kind} {part.text!r:.60} from a turn with the role "
        f"{turn['role']!r}. {fix}. The rendered text ends with {text[-300:]!r}."
    )


def _is_whole(text: str, written: str) -> bool:
    """Says whether `written` has every letter and digit of `text`. Escapes and spacing may vary."""
    if written == text or written == json.dumps(text)[1:-1]:
        return True
    if THINKING_TAG.search(text):  # New spacing around a quoted tag makes it a real one.
        return False
    remaining = iter(written.lower())
    return all(character in remaining for character in text.lower() if character.isalnum())


def _check_arguments(conversation: MarkedConversation, index: int, rendering: Rendering) -> None:
    """Refuses calls that lack what can't be marked: keys, numbers, booleans and nulls."""
    # The text to search lies between the parts of other turns that come before and after the calls.
    start = 0
    end = len(rendering.text)
    is_past_a_call = False
    for place in rendering.places:
        part = conversation.parts[place.part]
        if part.turn == index:
            is_past_a_call = is_past_a_call or part.kind == CALL_NAME
        elif is_past_a_call:
            end = place.start
            break
        else:
            start = place.end
    nearby = rendering.text[start:end].lower()
    for call in conversation.original[index]["tool_calls"]:
        for value in _unmarked_values(call["function"]["arguments"]):
            spellings = [str(value)]
            for is_ascii in (False, True):
                spellings.append(json.dumps(value, ensure_ascii=is_ascii, default=str).strip('"'))
            if not any(spelling.lower() in nearby for spelling in spellings):
                part = Part(turn=index, kind=ARGUMENT, text=str(value), offset=None)
                raise dropped_part_error(conversation, part, rendering.text)


def _unmarked_values(value: Any) -> Iterator[Any]:
    """Yields the keys, and the values that aren't text, from arguments of any depth."""
    if isinstance(value, Mapping):
        for name, item in value.items():
            yield name
            yield from _unmarked_values(item)
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _unmarked_values(item)
    elif not isinstance(value, str):
        yield value


def _shape(turns: Turns, arguments: Mapping[str, Any]) -> tuple[str, ...]:
    """Returns the roles and the settings, which decide what a template does with plain text."""
    return (settings_key(arguments), *(turn["role"] for turn in turns))


def settings_key(arguments: Mapping[str, Any]) -> str:
    """Returns the template's arguments as text. Of the tools it says only whether there are any."""
    return repr({**arguments, "tools": bool(arguments.get("tools"))})


def _is_plainly_in(turn: Mapping[str, Any], text: str) -> bool:
    """Says whether a message has nothing but its content, and `text` has that unchanged."""
    return turn.keys() == {"role", "content"} and turn["content"].strip() in text
