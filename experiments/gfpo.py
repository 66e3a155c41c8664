"""GFPO's filters against GRPO: python -m experiments.gfpo"""

import numpy as np

from experiments.lab import measures, runs, task
from experiments.lab.findings import Claim, SeedValues
from experiments.lab.measures import ACCURACY, LENGTH, Measure
from experiments.lab.runs import Arm, Histories
from experiments.lab.study import Study
from rljax import diagnostics

# The same recipe with no filter, so that aggregation, reward and KL are the same too.
GRPO = Arm("gfpo", {"selection.metric": "", "rollout.group_size": 8})
_GROWTH = "growth, %"
_RIGHT_GUESSES = "right guesses, %"
_start_length = measures.at_start("eval_response_length").compute
_end_length = measures.HELD_OUT[LENGTH].compute
MEASURES = {
    **measures.HELD_OUT,
    _GROWTH: Measure(lambda run: _end_length(run) / _start_length(run) - 1, 100, digits=0),
    "thousand tokens sampled": measures.total("generated_tokens", digits=0),
}
_TOLERATED_LOSS = 3.0  # In points of accuracy.


def keep_shortest(keep: int, group_size: int) -> Arm:
    """Returns the arm that trains on the `keep` shortest responses of each group."""
    return Arm("gfpo", {"selection.keep": keep, "rollout.group_size": group_size})


def count_guesses(groups: runs.Groups) -> dict[str, float]:
    """Counts the responses that skip some of the prompt's terms, and those that are still right."""
    guess_rewards = [
        reward
        for group in groups
        for response, reward in zip(group.responses, group.rewards["math"], strict=True)
        if response.text.count("+") < len(task.terms(group.row["prompt"]))
    ]
    return {"guesses": len(guess_rewards), "right_guesses": float(sum(guess_rewards))}


def excess_length_reduction(histories: Histories) -> SeedValues:
    """Returns the share of GRPO's growth in length that each arm avoids, in percent.

    It is NaN for a seed on which GRPO's responses didn't grow.
    """
    start = np.array([_start_length(run) for run in histories["GRPO"]])
    grpo_end = np.array([_end_length(run) for run in histories["GRPO"]])
    grpo_end = np.where(grpo_end > start, grpo_end, np.nan)
    by_arm = {}
    for arm, arm_runs in histories.items():
        end = np.array([_end_length(run) for run in arm_runs])
        by_arm[arm] = 100 * np.asarray(diagnostics.excess_length_reduction(grpo_end, end, start))
    return {"excess length reduction, %": by_arm}


def claims_for(arm: str) -> list[Claim]:
    """Returns the paper's two claims for a filter: shorter responses, at the same accuracy."""
    return [
        Claim(f"{arm} is shorter", LENGTH, arm, baseline="GRPO", side="below"),
        Claim(
            f"{arm} keeps the accuracy", ACCURACY, arm, baseline="GRPO", threshold=-_TOLERATED_LOSS
        ),
    ]


STUDY = Study(
    name="gfpo",
    extra_metrics=count_guesses,
    condition_measures={_RIGHT_GUESSES: measures.ratio("right_guesses", "guesses", 100)},
    condition=[
        Claim("Responses grow, and stay long", _GROWTH, "GRPO", threshold=20),
        Claim("A guess is rarely right", _RIGHT_GUESSES, "GRPO", side="below", threshold=5),
    ],
    arms={
        "GRPO": GRPO,
        "6/8": keep_shortest(6, 8),
        "8/16": keep_shortest(8, 16),
        "4/24": keep_shortest(4, 24),
        "token efficiency": Arm("gfpo_token_efficiency"),
        "adaptive": Arm("gfpo_adaptive"),
        "GRPO of 16": Arm("gfpo", {**GRPO.changes, "rollout.group_size": 16}),
    },
    measures=MEASURES,
    measures_across_arms=excess_length_reduction,
    curves=[measures.ACCURACY_CURVE, measures.LENGTH_CURVE],
    claims=[
        *claims_for("8/16"),
        *claims_for("4/24"),
        *claims_for("token efficiency"),
        *claims_for("adaptive"),
        Claim("6/8 saves under a token", LENGTH, "6/8", baseline="GRPO", threshold=-1.0),
        Claim("Keeping a smaller share cuts more", LENGTH, "4/24", baseline="8/16", side="below"),
        Claim("Adaptive k cuts more than 8/16", LENGTH, "adaptive", baseline="8/16", side="below"),
        Claim(
            "Token efficiency cuts more than 8/16",
            LENGTH,
            "token efficiency",
            baseline="8/16",
            side="below",
        ),
        Claim(
            "At equal sampling, it is shorter", LENGTH, "8/16", baseline="GRPO of 16", side="below"
        ),
        Claim("At equal sampling, it is more accurate", ACCURACY, "8/16", baseline="GRPO of 16"),
    ],
)

if __name__ == "__main__":
    STUDY.run()
