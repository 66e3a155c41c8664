"""A row in the making, which the rules of its layout change in turn."""

import ast
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from rljax.config.fields import DataConfig
from rljax.errors import RljaxError

# Which columns hold the prompt and the reference answer, and how they are read.

# In order of preference: messages before plain text, a short answer before a worked solution.
CONVERSATIONS = ("messages", "conversations")
PROMPTS = (
    *(*CONVERSATIONS, "prompt", "question", "problem", "query", "instruction", "input", "text"),
    "question_content",
)
WORKED = ("solution", "output")
ANSWERS = (
    *("final_answer", "short_answer", "answer", "ground_truth", "reward_model.ground_truth"),
    *("expected_answer", "correct_answer", "gold_answer", "reference_answer", "target", "gold"),
    *("answerkey", "answer_key", "reference", "label", *WORKED),
)


def key(name: Any) -> str:
    """Makes "Expected Answer" and "expected_answer" the same."""
    return re.sub(r"[\s_-]+", "_", str(name).strip().lower())


@dataclass(frozen=True)
class Columns:
    """A name that is given replaces the usual ones. A dot reaches into a nested column."""

    prompt: str = ""
    answer: str = ""
    join_columns: bool = True  # This and the next two are the fields of `data`.
    option_numbers: str = "auto"
    decimal_comma: bool | None = None
    template: str = ""  # The model sees the columns that it names.
    ignored: frozenset[str] = frozenset()  # Those of data.ignore_columns, in plain spelling.

    @classmethod
    def of(
        cls, data: DataConfig, prompt: str = "", answer: str = "", template: str | None = None
    ) -> "Columns":
        """The names, which may be a task's, come before the config's."""
        ignored = (name for entry in data.ignore_columns for name in entry.split(","))
        return cls(
            prompt=prompt or data.prompt_column,
            answer=answer or data.answer_column,
            join_columns=data.join_columns,
            option_numbers=data.option_numbers,
            decimal_comma=data.decimal_comma,
            template=data.template if template is None else template,
            ignored=frozenset(map(key, ignored)),
        )

    @property
    def prompts(self) -> tuple[str, ...]:
        return (key(self.prompt),) if self.prompt else PROMPTS

    @property
    def answers(self) -> tuple[str, ...]:
        return (key(self.answer),) if self.answer else ANSWERS

    def no_prompt(self, place: str, present: Iterable[Any]) -> RljaxError:
        return RljaxError(
            f"{place} has no prompt. Its columns are {', '.join(map(str, present)) or 'none'}. "
            f"Fill in one called {' or '.join(self.prompts[2:5] or self.prompts)}, "
            "or name another with data.prompt_column."
        )


# A record's cells: finding one, and reading the lists and mappings that tables hold as text.


_ITEM_END = re.compile(r"""(?:'(?:[^'\\]|\\.)*+'?|"(?:[^"\\]|\\.)*+"?|\})(?P<gap>\s++(?=['"{]))?""")


def plain(value: Any) -> Any:
    """NumPy's values become Python's, and NaN, which pandas writes for a gap, None."""
    if type(value) is not str:
        value = value.tolist() if hasattr(value, "tolist") else value
    return None if isinstance(value, float) and value != value else value


def first(cells: Mapping[str, Any], names: Sequence[str]) -> tuple[str, Any]:
    """The first of these columns that isn't blank. A dot reaches into a nested one."""
    for name in names:
        value = cells.get(name)
        if name not in cells:
            value = cells
            for part in name.split("."):
                inner = structure(value)
                inner = inner if isinstance(inner, Mapping) else {}
                value = next((x for n, x in inner.items() if key(n) == part), None)
        if value is not None and (not isinstance(value, str) or value.strip()):
            return name, value
    return "", None


def structure(value: Any) -> Any:
    """The list or mapping that a text spells, in JSON or as pandas writes it, or else the text."""
    if isinstance(value, str) and value.lstrip()[:1] in ("[", "{"):
        for parse in (json.loads, _python_literal):
            try:
                return parse(value.strip())
            except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
                continue
    return value


def _python_literal(text: str) -> Any:
    """NumPy prints an array with no commas, and Python would join ['a' 'b'] into one string."""
    return ast.literal_eval(_ITEM_END.sub(lambda m: m[0] + "," * bool(m["gap"]), text))


# A row in the making, which the rules of its layout change in turn.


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
        return first(self.cells, filled)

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


# Bounds on a row, far above what data sets hold. Past them, later steps would hang or overflow.

ROW_CHARACTERS = 2**25
NESTING = 100


def check(record: Any, place: str) -> None:
    level, size = [record], 0
    for _ in range(NESTING + 1):
        inner: list[Any] = []
        for value in level:
            if isinstance(value, str | bytes):
                size += len(value)
            elif isinstance(value, list | tuple | dict):
                size += len(value)
                inner += value.values() if isinstance(value, Mapping) else value
            if size > ROW_CHARACTERS:
                raise too_large(place)
        if not (level := inner):
            return
    raise too_deep(place)


def check_unparsed(document: str, name: str, prompt_columns: Sequence[str]) -> None:
    """Refuses JSON with a row's worth of tiny values and no prompt, which would take gigabytes."""
    names = "|".join(
        re.escape(column.partition(".")[0]).replace("_", ".") for column in prompt_columns
    )
    prompt = re.compile(rf'"\s*(?:{names}|value)\s*"\s*:', re.IGNORECASE)
    for start in range(0, len(document) - ROW_CHARACTERS, ROW_CHARACTERS // 4):
        span = start, start + ROW_CHARACTERS
        if not prompt.search(document, *span) and document.count(",", *span) > ROW_CHARACTERS // 16:
            line = document.count("\n", 0, start) + 1
            raise too_large(f"{name}, line {line}")


def too_large(place: str) -> RljaxError:
    return RljaxError(
        f"{place} is over the limit of {ROW_CHARACTERS:,} characters. Remove or split it."
    )


def too_deep(place: str) -> RljaxError:
    return RljaxError(f"{place} is nested more than {NESTING} levels deep. Remove or flatten it.")


# What would make a run go wrong, though every row can be read.
#
# The reader only reports these, since it doesn't know what the rows are for. A run refuses them, and
# `rljax data show` prints them above the rows.

FaultKind = Literal[
    "media",  # The question needs an image, a video or a sound.
    "unseen column",  # A part of the question wouldn't reach the model.
    "doubtful reading",  # The file can be read in two ways, and nothing in it says which.
    "answer among no options",
]


class Fault(NamedTuple):
    kind: FaultKind
    message: str  # It names the cause and the fix.
