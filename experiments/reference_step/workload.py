"""The two timed steps, and what the libraries' scripts share. Standard library only.

Each script runs in its library's own environment as `python SCRIPT WORKLOAD MODEL_FOLDER STEPS`,
and prints one line of JSON for each step. It then waits for a line of input, so that the libraries
can take turns.
"""

import json
import sys
import time
from pathlib import Path
from typing import NamedTuple

GROUP_SIZE, LEARNING_RATE = 8, 1e-6
MARK = "reference-step "
TRL_MICRO_BATCH = "TRL_MICRO_BATCH"  # An environment variable, to try another size.


class Workload(NamedTuple):
    model: str
    prompts: int
    max_new_tokens: int
    is_chat: bool
    trl_micro_batch: int  # Responses, at the size that TRL is fastest with.

    def rows(self, steps: int) -> list[dict[str, str]]:
        lines = Path(__file__).with_name("problems.tsv").read_text().splitlines()
        cells = (lines[index % len(lines)].split("\t") for index in range(steps * self.prompts))
        return [{"prompt": prompt, "answer": answer} for prompt, answer in cells]


WORKLOADS = {
    "reference": Workload("HuggingFaceTB/SmolLM2-135M-Instruct", 4, 128, True, 2),
    "long": Workload("HuggingFaceTB/SmolLM2-135M", 2, 1024, False, 1),
}


def reward(text: str) -> float:
    """Lengths differ within a group, so every response has a gradient."""
    return len(text) / 100


def report(step_seconds: float, rollout_seconds: float, tokens: int) -> None:
    line = {"step_seconds": step_seconds, "rollout_seconds": rollout_seconds, "tokens": tokens}
    print(MARK + json.dumps(line), flush=True)
    sys.stdin.readline()


class Stopwatch:
    """Times a peer's step, from the start of its generation."""

    def start(self) -> None:
        self._started = time.perf_counter()

    def generated(self, tokens: int) -> None:
        self._rollout_seconds, self._tokens = time.perf_counter() - self._started, tokens

    def stop(self) -> None:
        report(time.perf_counter() - self._started, self._rollout_seconds, self._tokens)
