"""Renders a conversation for supervised training, and finds the text of the trained turns.

A turn starts where sampling would begin, and ends with the token at which sampling would stop.
Both are found by comparing the whole text with that of the conversation up to the turn.
"""

import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from rljax.data.messages import as_turns, is_trained
from rljax.data.rows import Row
from rljax.errors import ConversationError, RljaxError
from rljax.models.tokenizer import Prompt, Tokenizer, Turns
from rljax.tasks import rendering
from rljax.tasks.rendering import OTHER_TEMPLATE, MarkedConversation, Place, Rendering

# A turn that the prompt began has this key, with the number of characters that the prompt gave.
PREFILL_LENGTH = "prefill_length"

_CACHE_SIZE = 10_000
# A dummy turn, with which to see how the template opens and closes the assistant's.
_QUESTION = {"role": "user", "content": "?"}
_UNFINISHED_TAG = re.compile(r"[<\[][^<>\[\]\s]*\Z")
_OPENED_TWICE = re.compile(r"</?think>\s*<think>\s*\Z")


class Span(NamedTuple):
    """The characters of one trained turn in a rendered text."""

    start: int
    end: int


class TrainedText(NamedTuple):
    """A rendered conversation, with a span for each trained turn."""

    text: str  # It ends with the last span.
    spans: list[Span]


@dataclass
class _Conversation:
    """A row's conversation, with what the template made of it."""

    marked: MarkedConversation
    arguments: Mapping[str, Any]
    text: str
    places: list[Place]  # The first of each part, in the text's order.
    settings: tuple[str, ...]  # All that may change how the template opens and closes a turn.


class SpanFinder:
    """Finds the trained text in the rows of one task."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._checker = rendering.PromptChecker(tokenizer)
        end_tokens = [tokenizer.decode_verbatim([token]) for token in tokenizer.end_tokens]
        self._end_token = re.compile(_any_of(text for text in end_tokens if text.strip()))
        self._special_token = re.compile(rf"\s*(?:{_any_of(tokenizer.special_tokens)})")
        # How much of the gap between two turns belongs to each. Most rows have the same gaps.
        self._gap_lengths: dict[tuple[Any, ...], int] = {}

    def trained_text(self, row: Row) -> TrainedText:
        """Renders a row's conversation, and finds the spans of its trained turns.

        Raises:
            ConversationError: the text would lack a part, or a span would hold another turn.
        """
        prompt = self._tokenizer.prompt_format.prompt(row)
        arguments = self._tokenizer.prompt_format.arguments(row)
        if isinstance(row["prompt"], str) and not self._tokenizer.uses_chat_template(prompt):
            self._checker.check_tools(prompt, arguments)
            return self._after_plain_text(prompt, row["completion"])

        turns = [*as_turns(prompt), *row["completion"]]
        trained = [index for index, turn in enumerate(turns) if index > 0 and is_trained(turn)]
        if not trained:
            raise _nothing_to_train_error()
        turns = turns[: trained[-1] + 1]
        if not self._tokenizer.reads_reasoning:
            for index in trained:
                turns[index] = _with_thinking_in_content(turns[index])
        self._checker.check_tools(turns, arguments)
        marked = MarkedConversation(turns, trained)
        rendered = self._checked_rendering(marked, arguments)

        system_texts = [turn["content"] for turn in turns if turn["role"] == "system"]
        conversation = _Conversation(
            marked=marked,
            arguments=arguments,
            text=rendered.text,
            places=list(rendered.first_places().values()),
            settings=(rendering.settings_key(arguments), *system_texts),
        )
        if len(self._gap_lengths) > _CACHE_SIZE:
            self._gap_lengths.clear()
        spans = {index: self._span(conversation, index) for index in trained}
        _check_spans_hold_no_other_turn(marked, rendered, spans)
        return TrainedText(rendered.text[: spans[trained[-1]].end], list(spans.values()))

    def _after_plain_text(self, prompt: Prompt, completion: Turns) -> TrainedText:
        """Appends a completion directly to a prompt that has no chat template around it."""
        if not any(map(is_trained, completion)):
            raise _nothing_to_train_error()
        text = self._tokenizer.apply_chat_template(prompt, {}, False)
        spans = []
        for turn in completion:
            if turn.get("tool_calls"):
                raise ConversationError(
                    "the completion has a tool call, but no chat template is put around the prompt "
                    f"to write it. {OTHER_TEMPLATE} and give the prompt as messages, or write the "
                    "call into the completion's text."
                )
            content = _with_thinking_in_content(turn)["content"]
            if turn.get("reasoning_content"):
                content = _without_repeated_tag(text, content)
            start = len(text)
            text += content
            if is_trained(turn):
                spans.append(Span(start, len(text)))
        return TrainedText(text[: spans[-1].end], spans)

    def _checked_rendering(
        self, marked: MarkedConversation, arguments: Mapping[str, Any]
    ) -> Rendering:
        """Renders the conversation with all its parts, apart from earlier turns' thinking."""
        text = self._tokenizer.chat_text(marked.original, arguments, add_generation_prompt=False)
        rendered = self._render(marked.turns, arguments, add_generation_prompt=False)
        rendering.check_parts(marked, rendered, text)
        rendered = _aligned(rendered, text)

        last_thinking = [
            number
            for number, part in enumerate(marked.parts)
            if part.turn == len(marked.turns) - 1 and part.kind == rendering.THINKING
        ]
        if not all(rendering.is_written(marked, number, rendered) for number in last_thinking):
            rendered = self._with_last_content_whole(marked, arguments, rendered)
            rendering.check_parts(marked, rendered, rendered.text)
        for number in last_thinking:
            if not rendering.is_written(marked, number, rendered):
                raise rendering.dropped_part_error(marked, marked.parts[number], text)
        if last_thinking:
            start = rendered.first_places()[last_thinking[0]].start
            if _OPENED_TWICE.search(rendered.text, max(start - 100, 0), start):
                raise ConversationError(
                    "the last turn has thinking, but the chat template has already written a "
                    f"thinking tag there: {rendered.text[:start][-100:]!r}. Turn the template's "
                    "thinking on, or remove the thinking from the row."
                )
        return rendered

    def _with_last_content_whole(
        self, marked: MarkedConversation, arguments: Mapping[str, Any], rendered: Rendering
    ) -> Rendering:
        """Returns the rendering with the last turn's content as written, thinking included.

        R1's template strips the thinking even of the last turn, where it is there to be learnt.
        """
        answer_ends = [
            place.end
            for place in rendered.places
            if marked.parts[place.part].turn == len(marked.turns) - 1
            and marked.parts[place.part].kind == rendering.TEXT
        ]
        if not answer_ends:
            return rendered

        def as_sampled(turns: Turns) -> str:
            prompt_text = self._tokenizer.chat_text(
                turns[:-1], arguments, add_generation_prompt=True
            )
            return prompt_text + _without_repeated_tag(prompt_text, turns[-1]["content"]).rstrip()

        head = _aligned(
            rendering.locate_parts(as_sampled(marked.turns)), as_sampled(marked.original)
        )
        # The turn's calls and its closing stay as the template wrote them.
        cut = answer_ends[-1]
        shift = len(head.text) - cut
        later_places = [
            Place(place.part, place.start + shift, place.end + shift)
            for place in rendered.places
            if place.end > cut
        ]
        return Rendering(head.text + rendered.text[cut:], head.places + later_places)

    def _span(self, conversation: _Conversation, index: int) -> Span:
        """Returns the span of the turn with that index.

        The template writes a gap of text on each side of the turn's parts. The span has the end of
        the first gap that follows the header, and the start of the second up to the end token.
        """
        places = conversation.places
        parts = conversation.marked.parts
        in_turn = [order for order, place in enumerate(places) if parts[place.part].turn == index]
        if not in_turn:
            raise _unclear_turn_error(conversation.text)
        first = places[in_turn[0]]
        last = places[in_turn[-1]]
        previous = places[in_turn[0] - 1] if in_turn[0] else None
        following = places[in_turn[-1] + 1] if in_turn[-1] + 1 < len(places) else None
        gap_start = previous.end if previous else 0
        gap_end = following.start if following else len(conversation.text)
        turns = conversation.marked.original

        before = conversation.text[gap_start : first.start]
        opens_with_call = parts[first.part].kind not in (rendering.TEXT, rendering.THINKING)
        key: tuple[Any, ...] = (before, turns[index - 1]["role"], opens_with_call)
        key += conversation.settings
        if key not in self._gap_lengths:
            length = self._header_length(conversation, index, previous, before)
            if length is None and opens_with_call:
                raise _unclear_turn_error(conversation.text)
            self._gap_lengths[key] = len(before) if length is None else length
        start = gap_start + self._gap_lengths[key]
        if PREFILL_LENGTH in turns[index]:
            start = max(start, _end_of_prefill(conversation, index))

        after = conversation.text[last.end : gap_end]
        key = (after, index == len(turns) - 1, "tool_calls" in turns[index], *conversation.settings)
        if key not in self._gap_lengths:
            self._gap_lengths[key] = self._closing_length(conversation, index, last, after)
        return Span(start, last.end + self._gap_lengths[key])

    def _header_length(
        self, conversation: _Conversation, index: int, previous: Place | None, gap: str
    ) -> int | None:
        """Returns how much of the gap before a turn's first part the model would be given."""
        earlier = conversation.marked.turns[:index]
        arguments = conversation.arguments
        prompt_text = self._text_after(previous, earlier, arguments, add_generation_prompt=True)
        if prompt_text is not None:
            shared = _shared_length(gap, prompt_text)
            if shared == len(prompt_text):
                return shared
            # The generation prompt may open the thinking, which this turn may not have.
            closed_text = self._text_after(
                previous, earlier, arguments, add_generation_prompt=False
            )
            if closed_text is not None and shared >= _shared_length(closed_text, prompt_text):
                return shared

        # The template closes the previous turn in another way when it is last, or refuses that.
        prompt_text = self._tokenizer.chat_text([_QUESTION], arguments, add_generation_prompt=True)
        closed_text = self._tokenizer.chat_text([_QUESTION], arguments, add_generation_prompt=False)
        header = prompt_text[_shared_length(closed_text, prompt_text) :]
        role_header = rendering.THINKING_TAG.split(header)[0].rstrip()
        if not role_header or role_header not in gap:
            return None
        start = gap.rindex(role_header)
        return start + _shared_length(gap[start:], header)

    def _closing_length(
        self, conversation: _Conversation, index: int, last: Place, gap: str
    ) -> int:
        """Returns how much of the gap after a turn's last part the model would write."""
        turns = conversation.marked.turns
        arguments = conversation.arguments
        is_last = index == len(turns) - 1
        ending: str | None = gap
        if not is_last:
            ending = self._text_after(
                last, turns[: index + 1], arguments, add_generation_prompt=False
            )
        if ending is None:  # Qwen3.5's template refuses turns with no question among them.
            ending = self._text_after(
                last, [_QUESTION, turns[index]], arguments, add_generation_prompt=False
            )
        if ending is None:
            raise _unclear_turn_error(conversation.text)
        shared = _shared_length(gap, ending)
        end_token = self._end_token.search(gap)
        if end_token and not gap[shared : end_token.start()].strip():
            return end_token.end()

        # The template closes a turn with something at which sampling doesn't stop.
        plain = MarkedConversation([_QUESTION, {"role": "assistant", "content": "!"}])
        rendered = self._render(plain.turns, arguments, add_generation_prompt=False)
        closing = rendered.text[rendered.places[-1].end :] if rendered.places else ""
        length = min(len(ending.removesuffix(closing)), shared)
        if not is_last and ending.endswith(closing) and self._special_token.match(closing):
            special_token = self._special_token.match(gap, length)
            return special_token.end() if special_token else length
        return length

    def _text_after(
        self,
        place: Place | None,
        turns: Turns,
        arguments: Mapping[str, Any],
        *,
        add_generation_prompt: bool,
    ) -> str | None:
        """Returns the text after a part when only these turns are rendered, or None on failure."""
        try:
            rendered = self._render(turns, arguments, add_generation_prompt=add_generation_prompt)
        except RljaxError:
            return None
        if place is None:
            return rendered.text
        found = rendered.first_places().get(place.part)
        return rendered.text[found.end :] if found else None

    def _render(
        self, turns: Turns, arguments: Mapping[str, Any], *, add_generation_prompt: bool
    ) -> Rendering:
        return rendering.locate_parts(
            self._tokenizer.chat_text(turns, arguments, add_generation_prompt=add_generation_prompt)
        )


def _any_of(texts: Iterable[str]) -> str:
    """Returns a pattern that matches any of the texts, and nothing if there are none."""
    return "|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)"


def _shared_length(text: str, beginning: str) -> int:
    """Returns the length of the common prefix, without the start of a tag in which they differ."""
    shared = os.path.commonprefix([text, beginning])
    return len(shared if shared == beginning else _UNFINISHED_TAG.sub("", shared))


def _with_thinking_in_content(turn: Mapping[str, Any]) -> Mapping[str, Any]:
    """Writes `reasoning_content` between tags, for a template that has no place for it."""
    thinking = turn.get("reasoning_content", "").strip()
    if not thinking:
        return turn
    thinking = thinking.removeprefix("<think>").removesuffix("</think>").strip()
    opening = f"<think>\n{thinking}\n</think>\n\n"
    changed = {name: value for name, value in turn.items() if name != "reasoning_content"}
    changed["content"] = opening + turn["content"]
    if turn.get(PREFILL_LENGTH):
        changed[PREFILL_LENGTH] += len(opening)
    return changed


def _without_repeated_tag(prompt_text: str, content: str) -> str:
    """Returns the content without its <think>, if the generation prompt has written that."""
    if prompt_text.rstrip().endswith("<think>"):
        return content.lstrip().removeprefix("<think>").lstrip("\n")
    return content


def _aligned(rendered: Rendering, text: str) -> Rendering:
    """Moves the places to the unmarked `text`, which differs if a template tests for some words."""
    if rendered.text == text:
        return rendered
    same_start = len(os.path.commonprefix([rendered.text, text]))
    same_end = len(os.path.commonprefix([rendered.text[::-1], text[::-1]]))
    shift = len(text) - len(rendered.text)
    places = []
    for place in rendered.places:
        if place.end <= same_start:
            places.append(place)
        elif place.start >= len(rendered.text) - same_end:
            places.append(Place(place.part, place.start + shift, place.end + shift))
        else:
            raise _unclear_turn_error(text)
    return Rendering(text, places)


def _end_of_prefill(conversation: _Conversation, index: int) -> int:
    """Returns where the completion takes over a turn that the prompt began."""
    turn = conversation.marked.original[index]
    length = turn[PREFILL_LENGTH]
    end = 0
    for place in conversation.places:
        part = conversation.marked.parts[place.part]
        if part.turn != index or part.offset is None:
            continue
        if part.offset <= length <= part.offset + len(part.text):
            return place.start + length - part.offset
        if part.offset > length:  # The completion opens with white space or a tag.
            opening = turn["content"][length : part.offset]
            is_kept = conversation.text.endswith(opening, 0, place.start)
            return place.start - len(opening) if is_kept else place.start
        end = place.end
    return end


def _check_spans_hold_no_other_turn(
    marked: MarkedConversation, rendered: Rendering, spans: Mapping[int, Span]
) -> None:
    """Raises if the template wrote a part of one turn inside the span of another."""
    for place in rendered.places:
        part = marked.parts[place.part]
        for index, span in spans.items():
            if index != part.turn and place.start < span.end and span.start < place.end:
                raise ConversationError(
                    f"the chat template writes {part.text!r:.60}, from a turn with the role "
                    f"{marked.original[part.turn]['role']!r}, inside another turn of the "
                    f"assistant's, where it would be trained. {OTHER_TEMPLATE}."
                )


def _nothing_to_train_error() -> ConversationError:
    return ConversationError(
        "there is no turn of the assistant's to train, or a flag masks every one. Remove the row."
    )


def _unclear_turn_error(text: str) -> ConversationError:
    return ConversationError(
        "rljax can't tell which of the text that the chat template writes is the assistant's. "
        f"{OTHER_TEMPLATE}. The rendered text ends with {text[-300:]!r}."
    )
