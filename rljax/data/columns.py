"""Which columns hold the prompt and the reference answer."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from rljax.errors import RljaxError

# In order of preference: messages before plain text, a short answer before a worked solution.
CONVERSATIONS = ("messages", "conversations")
PROMPTS = (*CONVERSATIONS, "prompt", "question", "problem", "query", "instruction", "input", "text")
WORKED = ("solution", "output")
ANSWERS = (
    *("final_answer", "short_answer", "answer", "ground_truth", "reward_model.ground_truth"),
    *("expected_answer", "correct_answer", "gold_answer", "reference_answer", "target", "gold"),
    *("reference", "label", *WORKED),
)


def key(name: Any) -> str:
    """Makes "Expected Answer" and "expected_answer" the same."""
    return re.sub(r"[\s_-]+", "_", str(name).strip().lower())


@dataclass(frozen=True)
class Columns:
    """A name that is given replaces the usual ones. A dot reaches into a nested column."""

    prompt: str = ""
    answer: str = ""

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
