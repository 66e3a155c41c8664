"""Finds a chat template's tool-call format, and the tokens that it puts between two turns.

Rendering a real episode again could change the tokens that the model sampled, or strip its
thinking. So the template is only ever given short probe conversations, in which a nonsense word
stands for the model's text.
"""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from rljax.data.messages import as_turns
from rljax.data.rows import Row
from rljax.errors import RljaxError
from rljax.models.tokenizer import BUILT_IN_TEMPLATE, Tokenizer
from rljax.rewards.response_text import opens_thinking
from rljax.tools import parsing
from rljax.tools.parsing import CallParser, TokenFormat, ToolCall, Turn, token_format_for

Message = Mapping[str, Any]

# The probe word is the first of these that the tokenizer can spell.
_PROBE_WORDS = ("Xyzzy", "plugh", "PLUGH", "etaoin", "90817")
_PROBE_ID = "probe0000"  # Mistral's templates insist on nine letters or digits.
_SHOWN_CHARACTERS = 600
_REMEDY = (
    f"Set model.template_file to {BUILT_IN_TEMPLATE!r} for a "
    "template that does, or to a file of your own."
)


class ToolCallFormat:
    """Parses the model's turns, and tokenizes the replies to them, as its chat template would.

    A reply is a message that follows the model's turn: a tool's result or an environment's message.
    The constructor raises if the template can't show an episode to the model.

    Args:
        tokenizer: has the task's prompt format, and so its tools' schemas.
        row: an example of the rows that this format is for.
        user_parser: the function in `episodes.parser`. Without one, the format is detected.
    """

    def __init__(
        self, tokenizer: Tokenizer, row: Row, user_parser: Callable[[str], Any] | None
    ) -> None:
        if not tokenizer.uses_chat_template("…"):
            raise RljaxError(
                "Tools and environments need a chat template that marks the turns, and none is in "
                f"use. {_REMEDY}"
            )
        self._tokenizer = tokenizer
        has_tools = bool(self._schemas(row))
        if has_tools:
            self._check_shows_tools(row)

        spellable = (word for word in _PROBE_WORDS if word in _round_trip(tokenizer, word))
        self._probe_word = next(spellable, _PROBE_WORDS[0])
        self._token_format = token_format_for(str(tokenizer.chat_template))
        # The templates of Gemma 4 and Mistral pair each result with its call by an id.
        self._has_call_ids = self._token_format is not None
        probe_id = _PROBE_ID if self._has_call_ids else ""
        self._probe_call = ToolCall("probe", {"word": self._probe_word}, id=probe_id)
        self._check_shows_replies(row, has_tools)

        self._parser: CallParser | TokenFormat | None = None
        if user_parser:
            self._parser = parsing.parser_from_function(user_parser)
        elif has_tools:
            self._parser = self._detect_parser(row)

    def parse_turn(
        self, row: Row, preceding_ids: Sequence[int], turn_ids: Sequence[int], *, earlier_calls: int
    ) -> Turn:
        """Parses a turn's tokens into content and tool calls.

        `preceding_ids` are the last tokens before the turn, which may have opened the thinking.
        `earlier_calls` counts the episode's calls so far, so that each new call gets a new id.
        """
        text = self._tokenizer.decode(turn_ids)
        schemas = self._schemas(row)
        if not (schemas and self._parser):
            return Turn(text, [])
        preceding_text = self._tokenizer.decode_verbatim(preceding_ids)
        turn = _parse_with(self._parser, text, schemas, preceding_text)
        if not self._has_call_ids:
            return turn
        calls = [
            call._replace(id=call.id or f"call{number % 100_000:05}")
            for number, call in enumerate(turn.calls, earlier_calls)
        ]
        return Turn(turn.content, calls)

    def tokens_between_turns(
        self, row: Row, replies: Sequence[Message], *, last_token: int | None
    ) -> list[int]:
        """Returns the tokens to append after the model's turn: the replies, then the next header.

        They start with the token that closes the turn, unless `last_token`, the last that the model
        sampled, has closed it.
        """
        tokenizer = self._tokenizer
        arguments = tokenizer.prompt_format.arguments(row)
        conversation = self._probe_conversation(row, replies[0])

        # Find the token that closes the model's turn.
        ids_without_replies = tokenizer.encode_sanitized(conversation, arguments)
        suffix = tokenizer.decode_verbatim(ids_without_replies).rpartition(self._probe_word)[2]
        suffix_ids = tokenizer.encode_plain(suffix)
        candidates = [token for token in suffix_ids if token in tokenizer.end_tokens]
        if not candidates:
            candidates = [token for token in suffix_ids if self._is_special(token)]
        if not candidates:
            raise RljaxError(
                f"It ends the model's turn with {_quoted(suffix)}, in which the tokenizer finds no "
                "end token and no other special token."
            )
        closing_token = candidates[0]

        # A template may write a turn differently once others follow, so positions can move. The
        # number of closing tokens before the turn's end stays the same.
        all_closings = ids_without_replies.count(closing_token)
        earlier_closings = all_closings - suffix_ids.count(closing_token)
        if closing_token == tokenizer.tool_response:
            # Gemma 4's template would put the turn's text after the results, and end the turn.
            conversation[-1] = {**conversation[-1], "content": ""}
        ids_with_replies = tokenizer.encode_sanitized([*conversation, *replies], arguments)
        closings = [index for index, token in enumerate(ids_with_replies) if token == closing_token]
        if earlier_closings >= len(closings):
            raise RljaxError("It doesn't end the model's turn once another message follows.")
        start = closings[earlier_closings]
        if self._stands_for(last_token, closing_token):
            start += 1
        return ids_with_replies[start:]

    def _stands_for(self, last_token: int | None, closing_token: int) -> bool:
        """Returns whether the model's last token does the job of the template's closing token."""
        # Gemma 4's token opens a result, so it and the other end tokens can't replace each other.
        if self._tokenizer.tool_response in (last_token, closing_token):
            return last_token == closing_token
        return last_token in self._tokenizer.end_tokens

    def _schemas(self, row: Row) -> list[dict[str, Any]]:
        schemas_for = self._tokenizer.prompt_format.tools
        return schemas_for(row) if schemas_for else []

    def _check_shows_tools(self, row: Row) -> None:
        """Raises if the template renders the same prompt with the tools as without them."""
        tokenizer = self._tokenizer
        without_tools = tokenizer.with_prompt_format(replace(tokenizer.prompt_format, tools=None))
        rendered = tokenizer.render(row)
        if rendered == without_tools.render({**row, "tools": None}):
            raise RljaxError(
                f"The model's chat template doesn't show it any tools. {_REMEDY}\n"
                f"With the tools and without them, it renders {_quoted(rendered)}"
            )

    def _check_shows_replies(self, row: Row, has_tools: bool) -> None:
        """Raises unless a tool's result, or an environment's reply, would reach the model."""
        tokenizer = self._tokenizer
        word = self._probe_word
        if has_tools:
            reply = self._probe_call.result_message(word)
        else:
            reply = {"role": "user", "content": word}
        cannot_write = f"The model's chat template can't write an episode. {_REMEDY}"
        conversation = [*self._probe_conversation(row, reply), reply]
        try:
            rendered = self._render(row, conversation)
        except RljaxError as error:
            raise RljaxError(f"{cannot_write}\n{error}") from error
        evidence = (
            f"A conversation in which the model's turn and the reply both say {word!r} is "
            f"rendered as {_quoted(rendered)}"
        )
        decoded = _round_trip(tokenizer, word)
        if word not in decoded:
            raise RljaxError(
                f"The tokenizer can't spell plain text: {word!r} comes back from it as "
                f"{decoded!r}. Use a tokenizer that has every letter.\n{evidence}"
            )
        try:
            reply_ids = self.tokens_between_turns(row, [reply], last_token=None)
        except RljaxError as error:
            raise RljaxError(f"{cannot_write}\n{error}\n{evidence}") from error
        if word not in tokenizer.decode_verbatim(reply_ids):
            lost = "tools' results" if has_tools else "the environment's replies"
            raise RljaxError(
                f"The model's chat template doesn't show {lost}. {_REMEDY}\n{evidence}"
            )

    def _detect_parser(self, row: Row) -> CallParser | TokenFormat:
        """Returns the first parser that recovers the probe call from the template's rendering."""
        prompt = self._probe_prompt(row)
        with_text = self._render(row, [*prompt, Turn(self._probe_word, []).message])
        with_call = self._render(row, [*prompt, Turn("", [self._probe_call]).message])
        prefix, _, suffix = with_text.rpartition(self._probe_word)
        call_start = len(os.path.commonprefix([prefix, with_call]))
        call_text = with_call[call_start:].removesuffix(suffix)

        parsers: list[CallParser | TokenFormat] = [
            parsing.parse_tagged_json,
            parsing.parse_tagged_xml,
            parsing.parse_bare_json,
        ]
        if self._token_format:
            parsers.append(self._token_format)
        if self._tokenizer.response_template:
            parsers.append(parsing.parser_from_response_template(self._tokenizer.response_template))
        schemas = self._schemas(row)
        for parser in parsers:
            calls = _parse_with(parser, call_text, schemas).calls
            # A template may leave the id out.
            if [call._replace(id=self._probe_call.id) for call in calls] == [self._probe_call]:
                return parser
        # SmolLM3's template describes the format in its system prompt, but renders no calls.
        if self._probe_word not in call_text and "<tool_call>" in prefix:
            return parsing.parse_tagged_json
        raise RljaxError(
            f"The chat template writes a call as {call_text!r:.200}, which rljax can't read. "
            "Set episodes.parser to a function of your own that can."
        )

    def _probe_conversation(self, row: Row, reply: Message) -> list[Message]:
        """Makes a probe conversation that ends with a model's turn which `reply` can follow."""
        calls = [self._probe_call] if reply["role"] == "tool" else []
        return [*self._probe_prompt(row), Turn(self._probe_word, calls).message]

    def _probe_prompt(self, row: Row) -> list[Message]:
        """Makes a one-line prompt, which keeps the row's system message if it has one.

        A system message can change how the model's turns open, as SmolLM3's /no_think does.
        """
        question = {"role": "user", "content": "?"}
        first_message = as_turns(self._tokenizer.prompt_format.prompt(row))[0]
        if first_message["role"] == "system":
            return [first_message, question]
        return [question]

    def _render(self, row: Row, conversation: list[Message]) -> str:
        arguments = self._tokenizer.prompt_format.arguments(row)
        return self._tokenizer.apply_chat_template(conversation, arguments, finished=True)

    def _is_special(self, token: int) -> bool:
        return self._tokenizer.decode_verbatim([token]) in self._tokenizer.special_tokens


def _parse_with(
    parser: CallParser | TokenFormat, text: str, schemas: list, preceding_text: str = ""
) -> Turn:
    """Parses a turn with either kind of parser. `preceding_text` may have opened the thinking."""
    if isinstance(parser, TokenFormat):
        return parser.parse_turn(text, schemas, preceding_text)
    in_thinking = opens_thinking(preceding_text)
    return parsing.parse_turn(text, schemas, parser, starts_in_thinking=in_thinking)


def _round_trip(tokenizer: Tokenizer, text: str) -> str:
    """Returns a text after encoding and decoding it, or "" if it can't be encoded."""
    try:
        return tokenizer.decode_verbatim(tokenizer.encode_plain(text))
    except Exception:  # A vocabulary with no token for unknown text may raise.
        return ""


def _quoted(rendered: str) -> str:
    """Quotes the end of a rendered text, which is where the turns are."""
    if len(rendered) > _SHOWN_CHARACTERS:
        rendered = "…" + rendered[-_SHOWN_CHARACTERS:]
    return repr(rendered)
