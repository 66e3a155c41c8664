"""GFPO's filters against GRPO: python -m experiments.gfpo"""

import functools

import numpy as np

from experiments.lab import measures, runs
from experiments.lab.findings import Claim, Values
from experiments.lab.measures import ACCURACY, LENGTH
from experiments.lab.runs import Arm
from experiments.lab.study import Study
from rljax import diagnostics, rewards

# The recipe's rewards. They take microseconds here, less than a trip to a worker.
REWARDS = {
    name: {"function": rewards.in_process(function), "weight": weight}
    for name, function, weight in (
        ("math", rewards.math_answer, 0.0),
        ("cosine_length", rewards.cosine_length, 8 / 13),
        ("repetition", rewards.repetition, 1 / 13),
    )
}
# The same recipe with no filter, so that aggregation, reward and KL are the same too.
GRPO = Arm("gfpo", {"selection.metric": "", "rollout.group_size": 8})
START_LENGTH, RUN_LENGTH = "length at the start", "length over the run"
MEASURES = {
    **measures.HELD_OUT,
    START_LENGTH: measures.at_start("eval_response_length"),
    RUN_LENGTH: measures.overall("eval_response_length"),
    "thousand tokens sampled": measures.total("generated_tokens", digits=0),
}
_POINTS_THAT_MATTER = 3.0


def shortest(keep: int, of: int) -> Arm:
    return Arm("gfpo", {"selection.keep": keep, "rollout.group_size": of})


def excess_length_reduction(values: Values) -> Values:
    """It is undefined for a seed on which GRPO's responses didn't grow.

    It covers the whole run: in the lab GRPO's growth is over by the end, leaving no denominator.
    """
    grown, start = values[RUN_LENGTH]["GRPO"], values[START_LENGTH]["GRPO"]
    grown = np.where(grown > start, grown, np.nan)
    return {
        "excess length reduction, %": {
            arm: 100 * np.asarray(diagnostics.excess_length_reduction(grown, lengths, start))
            for arm, lengths in values[RUN_LENGTH].items()
        }
    }


def claims_for(arm: str) -> list[Claim]:
    return [
        Claim(f"{arm} is shorter", LENGTH, arm, "GRPO", "below"),
        Claim(f"{arm} keeps the accuracy", ACCURACY, arm, "GRPO", "above", -_POINTS_THAT_MATTER),
    ]


STUDY = Study(
    name="gfpo",
    arms={
        "GRPO": GRPO,
        "6/8": shortest(6, 8),
        "8/16": shortest(8, 16),
        "4/24": shortest(4, 24),
        "token efficiency": Arm("gfpo_token_efficiency"),
        "adaptive": Arm("gfpo_adaptive"),
    },
    measures=MEASURES | {"long problems, %": measures.late("long/eval_accuracy", 100)},
    across_arms=excess_length_reduction,
    tasks=functools.partial(runs.by_difficulty, REWARDS),
    curves=[measures.ACCURACY_CURVE, measures.LENGTH_CURVE],
    claims=[
        *(c for arm in ("8/16", "4/24", "token efficiency", "adaptive") for c in claims_for(arm)),
        Claim("6/8 saves under a token", LENGTH, "6/8", "GRPO", "above", -1.0),
        Claim("Keeping a smaller share cuts more", LENGTH, "4/24", "8/16", "below"),
        Claim("Adaptive k cuts more than 8/16", LENGTH, "adaptive", "8/16", "below"),
        Claim("Token efficiency cuts more than 8/16", LENGTH, "token efficiency", "8/16", "below"),
    ],
)

if __name__ == "__main__":
    STUDY.run()
