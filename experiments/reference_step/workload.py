"""The reference step, and what the three libraries' scripts share. Standard library only.

Each script runs in its library's own environment as `python SCRIPT MODEL_FOLDER STEPS`, and prints
one line of JSON for each step.
"""

import json
import time
from pathlib import Path

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS, GROUP_SIZE, MAX_NEW_TOKENS, LEARNING_RATE = 4, 8, 128, 1e-6
MARK = "reference-step "


def rows(steps: int) -> list[dict[str, str]]:
    lines = Path(__file__).with_name("problems.tsv").read_text().splitlines()
    cells = (lines[index % len(lines)].split("\t") for index in range(steps * PROMPTS))
    return [{"prompt": prompt, "answer": answer} for prompt, answer in cells]


def prompts(steps: int) -> list[str]:
    return [row["prompt"] for row in rows(steps)]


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
