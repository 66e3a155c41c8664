"""GFPO against GRPO on real weights and word problems: python -m experiments.gfpo_smollm"""

import dataclasses
import random
from typing import Any

from ml_collections import ConfigDict

from experiments import gfpo, word_problems
from experiments.lab import runs

_TRAINING_ROWS, _HELD_OUT_ROWS = 512, 64


def tasks() -> list[dict[str, Any]]:
    rows = word_problems.distinct(_HELD_OUT_ROWS + _TRAINING_ROWS, random.Random(0))
    return [
        {"train": rows[_HELD_OUT_ROWS:], "eval": rows[:_HELD_OUT_ROWS], "rewards": gfpo.REWARDS}
    ]


def settings(flags: ConfigDict) -> runs.Settings:
    return {
        "model.name": flags.model,
        "rollout.prompts": flags.prompts,
        "rollout.max_new_tokens": flags.max_new_tokens,
        "rollout.slots": 32,  # Both arms then share their compiled programs.
        "optimizer.warmup_steps": 0,
        "eval.every": 0,
        "eval.samples": 2,
        "checkpoint.every": 4,
        "checkpoint.keep": 1,
        **runs.ONE_DEVICE,
    }


STUDY = dataclasses.replace(
    gfpo.STUDY,
    name="gfpo_smollm",
    arms={arm: gfpo.STUDY.arms[arm] for arm in ("GRPO", "8/16")},
    measures=gfpo.MEASURES,
    claims=gfpo.claims_for("8/16"),
    tasks=tasks,
    settings=settings,
)
FLAGS = {
    "workdir": "runs/lab",
    "model": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "seeds": 3,
    "first_seed": 0,
    "steps": 8,
    "prompts": 2,
    "max_new_tokens": 96,
    "learning_rate": 1e-5,
    "eval_prompts": 0,
    "processes": 2,
}

if __name__ == "__main__":
    STUDY.run(FLAGS)
