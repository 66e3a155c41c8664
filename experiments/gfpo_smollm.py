"""GFPO against GRPO on real weights and word problems: python -m experiments.gfpo_smollm

The problems take one step and have small numbers, so that a 135M model can learn them. RL starts
from a short `sft` on wordy answers, and has the `gfpo` recipe's rewards.
"""

import random
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

import rljax
from experiments import gfpo
from experiments.lab import measures, runs
from experiments.lab.findings import Claim
from experiments.lab.study import Study
from experiments.lab.task import pick

# The problems are split three ways.
_HELD_OUT = slice(0, 64)
_SFT = slice(64, 576)
_RL = slice(576, 1088)

_RIGHT = "right at the start, %"
_CUT_OFF = "cut off at the start, %"

_THINGS = ("apples", "books", "coins", "pens", "shells", "stamps")
_TEMPLATES = {
    "+": "A box holds {0} {2}, and {1} more are added. How many {2} are in it now?",
    "-": "A shop has {0} {2} and sells {1}. How many {2} are left?",
    "*": "There are {0} bags with {1} {2} in each. How many {2} are there?",
    "/": "{0} {2} are shared equally among {1} children. How many does each get?",
}
_FILLER_BEFORE = (
    "Let me read the question carefully.",
    "First I need to choose the right operation.",
    "I will work through this step by step.",
    "There are two numbers to keep in mind.",
)
_FILLER_AFTER = (
    "Let me look over that once more.",
    "That seems like a sensible amount.",
    "Nothing else in the question changes it.",
)


def word_problems(count: int = _RL.stop) -> list[dict[str, str]]:
    """Returns distinct problems, each with its prompt, its answer and the sum that gives it."""
    generator = random.Random(0)
    rows: dict[str, dict[str, str]] = {}
    while len(rows) < count:
        sign = pick(generator, list(_TEMPLATES))
        a = pick(generator, range(2, 13))
        b = pick(generator, range(2, 10))
        whole = a + b if sign in "+-" else a * b
        # Subtraction and division start from the whole, so that the answer is a natural number.
        first, answer = (a, whole) if sign in "+*" else (whole, a)
        prompt = _TEMPLATES[sign].format(first, b, pick(generator, _THINGS))
        rows[prompt] = {"prompt": prompt, "answer": str(answer), "sum": f"{first} {sign} {b}"}
    return list(rows.values())


def wordy_demonstration(row: dict[str, str], generator: random.Random) -> dict[str, str]:
    """Returns an `sft` row that has the sum and its answer among useless sentences."""
    before = [sentence for sentence in _FILLER_BEFORE if generator.random() < 0.5]
    after = [sentence for sentence in _FILLER_AFTER if generator.random() < 0.5]
    working = f"So {row['sum']} = {row['answer']}."
    answer = f"The answer is {row['answer']}."
    return {"prompt": row["prompt"], "completion": " ".join([*before, working, *after, answer])}


def make_tasks() -> list[dict[str, Any]]:
    rows = word_problems()
    return [{"train": rows[_RL], "eval": rows[_HELD_OUT], "rewards": rljax.recipe("gfpo").rewards}]


def warm_start(flags: ConfigDict) -> Path:
    """Fine-tunes the model on wordy answers, and returns the folder that it is exported to."""
    config = rljax.recipe("sft")
    config.workdir = f"{flags.workdir}/gfpo_smollm/sft_{flags.sft_steps}_steps"
    config.model.name = flags.model
    config.steps = flags.sft_steps
    config.rollout.prompts = 8
    config.optimizer.update(learning_rate=1e-4, warmup_steps=0, schedule="linear")
    config.checkpoint.update(every=4, keep=1)
    config.update_from_flattened_dict(runs.ONE_DEVICE)
    generator = random.Random(0)
    rljax.train(config, data=[wordy_demonstration(row, generator) for row in word_problems()[_SFT]])
    model = Path(f"{config.workdir}_model")
    if not model.exists():
        rljax.export(config.workdir, model)
    return model


def base_settings(flags: ConfigDict) -> runs.Settings:
    """Returns the settings that both arms share, after training the warm start."""
    return {
        "model.name": str(warm_start(flags)),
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


STUDY = Study(
    name="gfpo_smollm",
    flags={
        "workdir": "runs/lab",
        "model": "HuggingFaceTB/SmolLM2-135M-Instruct",
        "seeds": 3,
        "first_seed": 0,
        "condition_seeds": 3,
        "sft_steps": 16,
        "steps": 8,
        "prompts": 2,
        "max_new_tokens": 96,
        "learning_rate": 1e-5,
        "eval_prompts": 0,
        "processes": 2,
    },
    base_settings=base_settings,
    tasks=make_tasks,
    condition_changes={"steps": 0},
    condition_measures={
        _CUT_OFF: measures.at_start("eval_truncated_fraction", 100),
        _RIGHT: measures.at_start("eval_accuracy", 100),
    },
    condition=[
        Claim("The start usually finishes", _CUT_OFF, "GRPO", side="below", threshold=10),
        Claim("It is often right", _RIGHT, "GRPO", threshold=40),
    ],
    arms={arm: gfpo.STUDY.arms[arm] for arm in ("GRPO", "8/16")},
    measures=gfpo.MEASURES | {"cut off, %": measures.late_mean("eval_truncated_fraction", 100)},
    curves=gfpo.STUDY.curves,
    claims=gfpo.claims_for("8/16"),
)

if __name__ == "__main__":
    STUDY.run()
