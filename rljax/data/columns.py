"""Which columns hold the prompt and the reference answer, and how they are read."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from rljax.config.fields import DataConfig
from rljax.errors import RljaxError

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
