"""The reference step, and what the three libraries' scripts share. Standard library only.

Each script runs in its library's own environment as `python SCRIPT MODEL_FOLDER STEPS`, and prints
one line of JSON for each step.
"""

import json
import random
import time

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS, GROUP_SIZE, MAX_NEW_TOKENS, LEARNING_RATE = 4, 8, 128, 1e-6
MARK = "reference-step "

_STORIES = (
    "A shelf holds {a} jars, and {b} more are put on it. How many jars are on the shelf now?",
    "A bus carries {a} people, and {b} of them get off. How many people are still on the bus?",
    "A garden has {b} rows with {c} plants in each row. How many plants does the garden have?",
    "A baker has {a} rolls and bakes {b} trays of {c} rolls each. How many rolls are there now?",
    "A pond has {a} ducks. Then {b} fly away and {c} arrive. How many ducks are in the pond?",
)


def prompts(steps: int) -> list[str]:
    draw = random.Random(0).randint
    return [
        _STORIES[index % len(_STORIES)].format(a=draw(12, 30), b=draw(2, 9), c=draw(2, 9))
        for index in range(steps * PROMPTS)
    ]


def reward(text: str) -> float:
    """Lengths differ within a group, so every response has a gradient."""
    return len(text) / 100


def report(step_seconds: float, rollout_seconds: float, tokens: int) -> None:
    line = {"step_seconds": step_seconds, "rollout_seconds": rollout_seconds, "tokens": tokens}
    print(MARK + json.dumps(line), flush=True)


class Stopwatch:
    """Times a peer's step, from the start of its generation."""

    def start(self) -> None:
        self._started = time.perf_counter()

    def generated(self, tokens: int) -> None:
        self._rollout_seconds, self._tokens = time.perf_counter() - self._started, tokens

    def stop(self) -> None:
        report(time.perf_counter() - self._started, self._rollout_seconds, self._tokens)
