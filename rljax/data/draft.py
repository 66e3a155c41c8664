"""A row in the making, which the rules of its layout change in turn."""

from dataclasses import dataclass, field
from typing import Any

from rljax.data import values
from rljax.data.columns import Columns

Row = dict[str, Any]


@dataclass(slots=True)
class Draft:
    cells: Row
    names: dict[str, str]  # Each column's name, under its plain spelling.
    settings: Columns
    prompt_column: str
    prompt: Any
    answer_column: str
    answer: Any
    added: Row = field(default_factory=dict)
    joined: list[str] = field(default_factory=list)  # The columns that have reached the prompt.
    options: list[str] = field(default_factory=list)  # Set if the answer is yet to be lettered.
    metadata: dict[str, str] = field(default_factory=dict)  # Labels where a passage might be.
    comma_reading: str = ""  # "decimal" or "list", for an answer such as 2,5.
    comma_answer: str = ""  # That answer as it was written.

    def get(self, *spellings: str) -> tuple[str, Any]:
        """The first of these columns that has something, other than the prompt's own."""
        names = (self.names[each] for each in spellings if each in self.names)
        filled = [name for name in names if name != self.prompt_column and self.cells[name] != []]
        return values.first(self.cells, filled)

    @property
    def template(self) -> str:
        """The row's own template if it has one, and otherwise the run's."""
        own = self.cells.get("template")
        return own if isinstance(own, str) and "{prompt}" in own else self.settings.template

    def is_in_template(self, column: str) -> bool:
        return f"{{{column}}}" in self.template

    @property
    def question(self) -> str:
        return self.prompt if isinstance(self.prompt, str) else self._last_turn["content"]

    def ask(self, question: str, *columns: str) -> None:
        """Replaces the question with one that has those columns in it."""
        self.joined += columns
        if isinstance(self.prompt, str):
            self.prompt = question
        else:
            last = self._last_turn
            self.prompt = [
                turn | {"content": question} if turn is last else turn for turn in self.prompt
            ]

    def append(self, text: str, column: str) -> None:
        """A row that has been read before has it already."""
        self.ask(self.question if text in self.question else f"{self.question}\n\n{text}", column)

    @property
    def _last_turn(self) -> Row:
        return next((turn for turn in self.prompt[::-1] if turn["role"] == "user"), self.prompt[-1])
