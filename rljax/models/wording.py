"""How a row is put to the model: a system prompt, a text template and chat-template arguments."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from rljax.data.columns import PROMPTS, key
from rljax.data.messages import as_turns
from rljax.data.tool_calls import read_schemas
from rljax.errors import RljaxError

Turns = Sequence[Mapping[str, Any]]
Prompt = str | Turns
Row = Mapping[str, Any]

# The braces of a LaTeX command are text, as in \boxed{answer}, unless they hold the prompt.
_PLACE = re.compile(r"\\[a-zA-Z]{2,}(?:\{(?!prompt\})[^{}]*\})+|\{([^{}]+)\}")
ROW_ARGUMENTS = ("chat_template_kwargs", "template_kwargs")


@dataclass(frozen=True)
class Wording:
    """A row's own system turn, template and arguments come before these."""

    system_prompt: str = ""
    template: str = ""
    template_kwargs: Mapping[str, Any] = field(default_factory=dict)
    tools: Callable[[Row], list[dict[str, Any]]] | None = None  # In place of a row's own.

    def prompt(self, row: Row) -> Prompt:
        """The template is put around the last turn of the user's."""
        prompt, own = row["prompt"], row.get("template")
        template = own if isinstance(own, str) and "{prompt}" in own else self.template
        if isinstance(prompt, str) and not self.system_prompt:
            return filled(template, row, prompt)
        turns = as_turns(prompt)
        for index in [i for i, turn in enumerate(turns) if turn["role"] == "user"][-1:]:
            turns[index] = {
                **turns[index],
                "content": filled(template, row, turns[index]["content"]),
            }
        if self.system_prompt and turns[0]["role"] != "system":
            turns.insert(0, {"role": "system", "content": self.system_prompt})
        return turns

    def for_bare_prompts(self) -> "Wording":
        """A template may name the column that the prompts came from, such as {question}."""
        named = {place[1] for place in _PLACE.finditer(self.template) if key(place[1]) in PROMPTS}
        if len(named) != 1:
            return self
        return replace(self, template=self.template.replace(f"{{{min(named)}}}", "{prompt}"))

    def arguments(self, row: Row) -> dict[str, Any]:
        """What the chat template is given, besides the messages."""
        arguments = dict(self.template_kwargs)
        for column in ROW_ARGUMENTS:
            given = row.get(column)
            if isinstance(given, Mapping):
                arguments |= {name: value for name, value in given.items() if value is not None}
        tools = self.tools(row) if self.tools else []
        if tools := tools or read_schemas(row.get("tools")):
            arguments["tools"] = tools
        return arguments


def filled(template: str, row: Row, prompt: str) -> str:
    """In one pass, so that braces in a row's own text stay as they are."""
    values, used = {**row, "prompt": prompt}, []

    def fill(place: re.Match[str]) -> str:
        if (name := place[1]) in values:
            used.append(name)
            return "" if values[name] is None else str(values[name])
        if name and name.isidentifier():
            raise RljaxError(
                f"data.template names {{{name}}}, but the row {prompt[:40]!r} has only the columns "
                f"{', '.join(map(str, values))}. Name one of those, or write {{ {name} }} for text."
            )
        return place[0]

    text = _PLACE.sub(fill, template or "{prompt}")
    if not used:
        raise RljaxError("data.template would make every prompt the same. Put {prompt} into it.")
    return text
