"""How a chat template writes calls, and what it puts between two turns of the model's.

It is learnt from short stand-in conversations, so the model's own turns are never rendered.
"""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from rljax.data.messages import as_turns
from rljax.data.rows import Row
from rljax.errors import RljaxError
from rljax.models.tokenizer import BUILT_IN, Tokenizer
from rljax.rewards.contract import opens_thinking
from rljax.tools import parsing
from rljax.tools.parsing import Call, Turn, by_template

Message = Mapping[str, Any]

# The first that the tokenizer can spell stands in for what the model or a tool wrote.
_PROBE_WORDS = ("Xyzzy", "plugh", "PLUGH", "etaoin", "90817")
_SHOWN_CHARACTERS = 600
_REMEDY = (
    f"Set model.template_file to {BUILT_IN!r} for a template that does, or to a file of your own."
)


def check_shows_tools(tokenizer: Tokenizer, row: Row) -> None:
    without = tokenizer.worded(replace(tokenizer.wording, tools=None))
    has_tools = tokenizer.wording.tools and tokenizer.wording.tools(row)
    if has_tools and tokenizer.render(row) == without.render({**row, "tools": None}):
        raise RljaxError(
            f"The model's chat template doesn't show it any tools. {_REMEDY}\n"
            f"With the tools and without them, it renders {_quoted(tokenizer.render(row))}"
        )


class ToolCallFormat:
    def __init__(self, tokenizer: Tokenizer, row: Row, parser: Callable[[str], Any] | None) -> None:
        """It refuses a template with which an episode of that row wouldn't work."""
        if not tokenizer.wraps("…"):
            raise RljaxError(
                "Tools and environments need a chat template that marks the turns, and none is in "
                f"use. {_REMEDY}"
            )
        check_shows_tools(tokenizer, row)
        self._tokenizer = tokenizer
        self._form = parsing.by_function(parser) if parser else None
        spelt = (word for word in _PROBE_WORDS if word in _after_tokenizing(tokenizer, word))
        self._word = next(spelt, _PROBE_WORDS[0])
        self._call = Call("probe", {"word": self._word})
        has_tools = bool(tokenizer.wording.tools and tokenizer.wording.tools(row))
        self._check_shows_answers(row, has_tools)
        if has_tools and not self._form:
            self._form = self._find_form(row)

    def read(self, row: Row, before: Sequence[int], ids: Sequence[int]) -> Turn:
        """A turn, of which `before` are the tokens just ahead. A call in its thinking isn't one."""
        tokenizer = self._tokenizer
        text = tokenizer.decode(ids)
        schemas = tokenizer.wording.tools(row) if tokenizer.wording.tools else []
        if not (schemas and self._form):
            return Turn(text, [])
        starts_in_thinking = opens_thinking(tokenizer.as_seen(before))
        return parsing.read_turn(text, schemas, self._form, starts_in_thinking=starts_in_thinking)

    def between(self, row: Row, answers: Sequence[Message], *, is_closed: bool) -> list[int]:
        """The tokens from the end of a turn to the start of the next, with these messages.

        `is_closed` says that the model sampled an end token, so none is added.
        """
        tokenizer = self._tokenizer
        arguments = tokenizer.wording.arguments(row)
        turns = self._turns_before(row, answers[0])
        # A template may write a turn differently once others follow, but it closes as many.
        alone = tokenizer.sanitized(turns, arguments)
        rest = tokenizer.as_seen(alone).rpartition(self._word)[2]
        after = tokenizer.plain_ids(rest)
        ends = [token for token in after if token in tokenizer.end_tokens]
        closing = next(iter(ends or filter(self._is_special, after)), None)
        if closing is None:
            raise RljaxError(
                f"It ends the model's turn with {_quoted(rest)}, in which the tokenizer finds no "
                "end token and no other special token."
            )
        ids = tokenizer.sanitized([*turns, *answers], arguments)
        places = [place for place, token in enumerate(ids) if token == closing]
        earlier_closings = alone.count(closing) - after.count(closing)
        if earlier_closings >= len(places):
            raise RljaxError("It doesn't end the model's turn once another message follows.")
        return ids[places[earlier_closings] + is_closed :]

    def _check_shows_answers(self, row: Row, has_tools: bool) -> None:
        """Raises unless a tool's result, or an environment's reply, would reach the model."""
        tokenizer = self._tokenizer
        answer = {"role": "tool", "name": self._call.name} if has_tools else {"role": "user"}
        answer["content"] = self._word
        conversation = [*self._turns_before(row, answer), answer]
        cannot_write = f"The model's chat template can't write an episode. {_REMEDY}"
        try:
            rendered = tokenizer.templated(conversation, tokenizer.wording.arguments(row), True)
        except RljaxError as error:
            raise RljaxError(f"{cannot_write}\n{error}") from error
        evidence = (
            f"A conversation in which the model and its answer both say {self._word!r} is "
            f"rendered as {_quoted(rendered)}"
        )
        if self._word not in (decoded := _after_tokenizing(tokenizer, self._word)):
            raise RljaxError(
                f"The tokenizer can't spell plain text: {self._word!r} comes back from it as "
                f"{decoded!r}. Use a tokenizer that has every letter.\n{evidence}"
            )
        try:
            shown = self.between(row, [answer], is_closed=True)
        except RljaxError as error:
            raise RljaxError(f"{cannot_write}\n{error}\n{evidence}") from error
        if self._word not in tokenizer.as_seen(shown):
            lost = "tools' results" if has_tools else "the environment's replies"
            raise RljaxError(
                f"The model's chat template doesn't show {lost}. {_REMEDY}\n{evidence}"
            )

    def _turns_before(self, row: Row, answer: Message) -> list[Message]:
        """Makes a stand-in conversation that ends with a turn which this message can answer."""
        calls = [self._call] if answer["role"] == "tool" else []
        return [*self._asked(row), Turn(self._word, calls).message]

    def _asked(self, row: Row) -> list[Message]:
        """A system turn can change how the next turn opens, as SmolLM3's /no_think does."""
        first = as_turns(self._tokenizer.wording.prompt(row))[0]
        return [first] * (first["role"] == "system") + [{"role": "user", "content": "?"}]

    def _is_special(self, token: int) -> bool:
        return self._tokenizer.as_seen([token]) in self._tokenizer.special_tokens

    def _find_form(self, row: Row) -> parsing.Format:
        """The first that reads a call as the template writes it."""
        tokenizer, arguments = self._tokenizer, self._tokenizer.wording.arguments(row)
        asked, texts = self._asked(row), []
        for turn in (Turn(self._word, []), Turn("", [self._call])):
            texts.append(tokenizer.templated([*asked, turn.message], arguments, True))
        start, _, end = texts[0].rpartition(self._word)
        shared = len(os.path.commonprefix([start, texts[1]]))
        written = texts[1][shared:].removesuffix(end)
        forms: list[parsing.Format] = [
            parsing.tagged,
            parsing.marked_up,
            parsing.bare,
        ]
        if tokenizer.response_template:
            forms.append(by_template(tokenizer.response_template))
        for form in forms:
            if parsing.read_turn(written, arguments["tools"], form).calls == [self._call]:
                return form
        if self._word not in written and "<tool_call>" in start:  # SmolLM3's only describes them.
            return parsing.tagged
        raise RljaxError(
            f"The chat template writes a call as {written!r:.200}, which rljax can't read. "
            "Set episodes.parser to a function of your own that can."
        )


def _after_tokenizing(tokenizer: Tokenizer, text: str) -> str:
    try:
        return tokenizer.as_seen(tokenizer.plain_ids(text))
    except Exception:  # A vocabulary with no token for unknown text may raise.
        return ""


def _quoted(rendered: str) -> str:
    """Quotes the end of a rendered text, which is where the turns are."""
    if len(rendered) > _SHOWN_CHARACTERS:
        rendered = "…" + rendered[-_SHOWN_CHARACTERS:]
    return repr(rendered)
