"""The two timed workloads, and what the programs `with_LIBRARY.py` share.

Each program runs in its library's environment, so this file imports only the standard library.
A program takes the arguments WORKLOAD MODEL_FOLDER STEPS. After each step it prints a line of JSON
and waits for a line of input, so that only one library runs at a time.
"""

import json
import sys
import time
from pathlib import Path
from typing import NamedTuple

GROUP_SIZE = 8
LEARNING_RATE = 1e-6
REPORT_PREFIX = "reference-step "  # It tells a step's report from what the library prints.
TRL_MICRO_BATCH = "TRL_MICRO_BATCH"  # An environment variable, to try another size.


class Workload(NamedTuple):
    """The model and the sizes of a timed step."""

    model: str
    prompts: int
    max_new_tokens: int
    is_chat: bool
    trl_micro_batch: int  # In responses. docs/performance.md says which sizes were compared.

    def rows(self, steps: int) -> list[dict[str, str]]:
        """Returns the prompts for this many steps, repeating the file as often as needed."""
        lines = Path(__file__).with_name("problems.tsv").read_text().splitlines()
        fields = (lines[index % len(lines)].split("\t") for index in range(steps * self.prompts))
        return [{"prompt": prompt, "answer": answer} for prompt, answer in fields]


WORKLOADS = {
    "reference": Workload(
        model="HuggingFaceTB/SmolLM2-135M-Instruct",
        prompts=4,
        max_new_tokens=128,
        is_chat=True,
        trl_micro_batch=2,
    ),
    "long": Workload(
        model="HuggingFaceTB/SmolLM2-135M",
        prompts=2,
        max_new_tokens=1024,
        is_chat=False,
        trl_micro_batch=1,
    ),
}


def reward(text: str) -> float:
    """Rewards length, which differs within a group, so that every response has a gradient."""
    return len(text) / 100


def report(step_seconds: float, rollout_seconds: float, tokens: int) -> None:
    """Prints a step's figures, and waits until the next step is asked for."""
    line = {"step_seconds": step_seconds, "rollout_seconds": rollout_seconds, "tokens": tokens}
    print(REPORT_PREFIX + json.dumps(line), flush=True)
    sys.stdin.readline()


class Stopwatch:
    """Times a step of TRL or Tunix, from the start of its generation."""

    def start(self) -> None:
        self._started = time.perf_counter()

    def end_rollout(self, tokens: int) -> None:
        self._rollout_seconds = time.perf_counter() - self._started
        self._tokens = tokens

    def stop(self) -> None:
        report(time.perf_counter() - self._started, self._rollout_seconds, self._tokens)
