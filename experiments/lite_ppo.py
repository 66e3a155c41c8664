"""Lite PPO against GRPO, DAPO and each of its parts alone: python -m experiments.lite_ppo"""

import zlib
from collections.abc import Sequence

import numpy as np

from experiments.lab import measures, runs
from experiments.lab.findings import Claim
from experiments.lab.measures import ACCURACY, Curve, Measure
from experiments.lab.runs import Arm
from experiments.lab.study import FLAGS, Study

_TINY, _SPREAD, _CLIPPED = "groups with a tiny std, %", "longest ÷ shortest", "clipped, %"
_ALIKE, _ENTROPY, _BASELINE = "uniform groups, %", "entropy", "neither part"
_GROUP_STD, _SEQUENCE = {"advantage.estimator": "grpo"}, {"loss.aggregation": "sequence"}
_SIZES = (*[3] * 7, 12)
_TASTE_WEIGHT, _TINY_STD = 0.05, 0.05


def taste(completions: Sequence[str]) -> list[float]:
    """An arbitrary liking for each text, below 1. Correctness alone has a std of 0 or over 0.35."""
    return [zlib.crc32(text.encode()) / 2**32 for text in completions]


def observe(groups: runs.Groups) -> dict[str, float]:
    stds = [np.std(g.rewards["math"] + _TASTE_WEIGHT * g.rewards["taste"], ddof=1) for g in groups]
    lengths = [len(response) for group in groups for response in group.responses]
    return {
        "one_verdict": float(np.mean([np.ptp(group.rewards["math"]) == 0 for group in groups])),
        "tiny_std": float(np.mean([1e-6 < std < _TINY_STD for std in stds])),
        "length_spread": max(lengths) / min(lengths),
    }


_CLIPS = [measures.overall(f"clip_{side}_fraction") for side in ("low", "high")]

STUDY = Study(
    name="lite_ppo",
    flags=FLAGS | {"steps": 40},
    tasks=lambda: runs.lab_tasks(_SIZES, taste=runs.reward(taste, _TASTE_WEIGHT)),
    shared={
        "optimizer.minibatches": 4,
        "optimizer.epochs": 3,
        "rollout.temperature": 0.7,
        "eval.temperature": 1.0,
    },
    observe=observe,
    condition_measures={
        _ALIKE: measures.overall("one_verdict", 100),
        _TINY: measures.overall("tiny_std", 100),
        _SPREAD: measures.overall("length_spread"),
    },
    condition=[
        Claim("Most groups are all right or all wrong", _ALIKE, _BASELINE, threshold=50),
        Claim("Many have a std below 0.05, but not 0", _TINY, _BASELINE, threshold=33),
        Claim("A step's lengths vary widely", _SPREAD, _BASELINE, threshold=4),
        Claim("Over 1% of tokens clip", _CLIPPED, _BASELINE, threshold=1),
    ],
    arms={
        "GRPO": Arm("grpo"),
        "DAPO": Arm("dapo"),
        _BASELINE: Arm("lite_ppo", _GROUP_STD | _SEQUENCE),
        "batch std alone": Arm("lite_ppo", _SEQUENCE),
        "token loss alone": Arm("lite_ppo", _GROUP_STD),
        "Lite PPO": Arm("lite_ppo"),
        "with clip-higher": Arm("lite_ppo", {"loss.clip_high": 0.28}),
    },
    measures={
        **measures.HELD_OUT,
        _ENTROPY: measures.late("entropy", digits=3),
        _CLIPPED: Measure(lambda run: sum(side.of(run) for side in _CLIPS), 100, 2),
    },
    curves=[measures.ACCURACY_CURVE, measures.LENGTH_CURVE, Curve("Entropy", "entropy")],
    claims=[
        Claim("Lite PPO beats GRPO", ACCURACY, "Lite PPO", "GRPO"),
        Claim("Lite PPO beats DAPO", ACCURACY, "Lite PPO", "DAPO"),
        Claim("The batch's std helps", ACCURACY, "batch std alone", _BASELINE),
        Claim("The token loss helps", ACCURACY, "token loss alone", _BASELINE),
        Claim("Clip-higher holds entropy up", _ENTROPY, "with clip-higher", "Lite PPO"),
        Claim("Clip-higher raises accuracy", ACCURACY, "with clip-higher", "Lite PPO"),
    ],
)

if __name__ == "__main__":
    STUDY.run()
