"""Lite PPO against GRPO, DAPO and each of its parts alone: python -m experiments.lite_ppo"""

import zlib
from collections.abc import Sequence

import numpy as np

from experiments.lab import measures, runs
from experiments.lab.findings import Claim
from experiments.lab.measures import ACCURACY, Curve, Measure
from experiments.lab.runs import Arm
from experiments.lab.study import FLAGS, Study

_UNIFORM_GROUPS = "uniform groups, %"
_TINY_STD_GROUPS = "groups with a tiny std, %"
_LENGTH_SPREAD = "longest ÷ shortest"
_CLIPPED = "clipped, %"
_ENTROPY = "entropy"

_BASELINE = "neither part"
# Each of these turns off one of Lite PPO's two parts.
_GROUP_STD = {"advantage.estimator": "grpo"}
_SEQUENCE_LOSS = {"loss.aggregation": "sequence"}

_PROBLEM_SIZES = [3] * 7 + [12]  # Seven problems in eight are very easy.
_TASTE_WEIGHT = 0.05
_TINY_STD = 0.05


def taste(completions: Sequence[str]) -> list[float]:
    """Gives each text an arbitrary reward from 0 to 1, so that some groups have a tiny std.

    With correctness alone, a group's std is either 0 or over 0.35.
    """
    return [zlib.crc32(text.encode()) / 2**32 for text in completions]


def condition_metrics(groups: runs.Groups) -> dict[str, float]:
    """Returns the shares of groups that are uniform or have a tiny std, and the lengths' spread."""
    totals = [group.rewards["math"] + _TASTE_WEIGHT * group.rewards["taste"] for group in groups]
    stds = [np.std(rewards, ddof=1) for rewards in totals]
    lengths = [len(response) for group in groups for response in group.responses]
    return {
        "one_verdict": float(np.mean([np.ptp(group.rewards["math"]) == 0 for group in groups])),
        "tiny_std": float(np.mean([1e-6 < std < _TINY_STD for std in stds])),
        "length_spread": max(lengths) / min(lengths),
    }


def clipped_fraction(run: runs.History) -> float:
    """Returns the mean share of tokens that were clipped on either side."""
    return sum(measures.mean(f"clip_{side}_fraction").compute(run) for side in ("low", "high"))


STUDY = Study(
    name="lite_ppo",
    flags=FLAGS | {"steps": 40},
    tasks=lambda: runs.make_tasks(_PROBLEM_SIZES, taste=runs.reward_entry(taste, _TASTE_WEIGHT)),
    changes={
        "optimizer.minibatches": 4,
        "optimizer.epochs": 3,
        "rollout.temperature": 0.7,
        "eval.temperature": 1.0,
    },
    extra_metrics=condition_metrics,
    condition_measures={
        _UNIFORM_GROUPS: measures.mean("one_verdict", 100),
        _TINY_STD_GROUPS: measures.mean("tiny_std", 100),
        _LENGTH_SPREAD: measures.mean("length_spread"),
    },
    condition=[
        Claim("Most groups are all right or all wrong", _UNIFORM_GROUPS, _BASELINE, threshold=50),
        Claim("Many have a std below 0.05, but not 0", _TINY_STD_GROUPS, _BASELINE, threshold=33),
        Claim("A step's lengths vary widely", _LENGTH_SPREAD, _BASELINE, threshold=4),
        Claim("Over 1% of tokens clip", _CLIPPED, _BASELINE, threshold=1),
    ],
    arms={
        "GRPO": Arm("grpo"),
        "DAPO": Arm("dapo"),
        _BASELINE: Arm("lite_ppo", _GROUP_STD | _SEQUENCE_LOSS),
        "batch std alone": Arm("lite_ppo", _SEQUENCE_LOSS),
        "token loss alone": Arm("lite_ppo", _GROUP_STD),
        "Lite PPO": Arm("lite_ppo"),
        "with clip-higher": Arm("lite_ppo", {"loss.clip_high": 0.28}),
    },
    measures={
        **measures.HELD_OUT,
        _ENTROPY: measures.late_mean("entropy", digits=3),
        _CLIPPED: Measure(clipped_fraction, scale=100, digits=2),
    },
    curves=[measures.ACCURACY_CURVE, measures.LENGTH_CURVE, Curve("Entropy", "entropy")],
    claims=[
        Claim("Lite PPO beats GRPO", ACCURACY, "Lite PPO", baseline="GRPO"),
        Claim("Lite PPO beats DAPO", ACCURACY, "Lite PPO", baseline="DAPO"),
        Claim("The batch's std helps", ACCURACY, "batch std alone", baseline=_BASELINE),
        Claim("The token loss helps", ACCURACY, "token loss alone", baseline=_BASELINE),
        Claim("Clip-higher holds entropy up", _ENTROPY, "with clip-higher", baseline="Lite PPO"),
        Claim("Clip-higher raises accuracy", ACCURACY, "with clip-higher", baseline="Lite PPO"),
    ],
)

if __name__ == "__main__":
    STUDY.run()
