"""GFPO's filters against GRPO: python -m experiments.gfpo"""

import numpy as np

from experiments.lab import measures, runs, task
from experiments.lab.findings import Claim, Values
from experiments.lab.measures import ACCURACY, LENGTH, Measure
from experiments.lab.runs import Arm
from experiments.lab.study import Histories, Study
from rljax import diagnostics

# The same recipe with no filter, so that aggregation, reward and KL are the same too.
GRPO = Arm("gfpo", {"selection.metric": "", "rollout.group_size": 8})
GROWTH, _LUCK = "growth, %", "right guesses, %"
_START, _END = measures.at_start("eval_response_length"), measures.HELD_OUT[LENGTH]
MEASURES = {
    **measures.HELD_OUT,
    GROWTH: Measure(lambda run: _END.of(run) / _START.of(run) - 1, 100, digits=0),
    "thousand tokens sampled": measures.total("generated_tokens", digits=0),
}
_POINTS_THAT_MATTER = 3.0


def shortest(keep: int, of: int) -> Arm:
    return Arm("gfpo", {"selection.keep": keep, "rollout.group_size": of})


def observe(groups: runs.Groups) -> dict[str, float]:
    """A guess is a response that works through fewer terms than there are."""
    verdicts = [
        verdict
        for group in groups
        for response, verdict in zip(group.responses, group.rewards["math"], strict=True)
        if response.text.count("+") < len(task.terms(group.row["prompt"]))
    ]
    return {"guesses": len(verdicts), "right_guesses": float(sum(verdicts))}


def excess_length_reduction(histories: Histories) -> Values:
    """It is undefined for a seed on which GRPO's responses didn't grow."""
    lengths = {arm: np.array(list(map(_END.of, own))) for arm, own in histories.items()}
    start = np.array(list(map(_START.of, histories["GRPO"])))
    grown = np.where(lengths["GRPO"] > start, lengths["GRPO"], np.nan)
    return {
        "excess length reduction, %": {
            arm: 100 * np.asarray(diagnostics.excess_length_reduction(grown, own, start))
            for arm, own in lengths.items()
        }
    }


def claims_for(arm: str) -> list[Claim]:
    return [
        Claim(f"{arm} is shorter", LENGTH, arm, "GRPO", "below"),
        Claim(f"{arm} keeps the accuracy", ACCURACY, arm, "GRPO", "above", -_POINTS_THAT_MATTER),
    ]


STUDY = Study(
    name="gfpo",
    observe=observe,
    condition_measures={_LUCK: measures.ratio("right_guesses", "guesses", 100)},
    condition=[
        Claim("Responses grow, and stay long", GROWTH, "GRPO", threshold=20),
        Claim("A guess is rarely right", _LUCK, "GRPO", side="below", threshold=5),
    ],
    arms={
        "GRPO": GRPO,
        "6/8": shortest(6, 8),
        "8/16": shortest(8, 16),
        "4/24": shortest(4, 24),
        "token efficiency": Arm("gfpo_token_efficiency"),
        "adaptive": Arm("gfpo_adaptive"),
        "GRPO of 16": Arm("gfpo", {**GRPO.changes, "rollout.group_size": 16}),
    },
    measures=MEASURES,
    across_arms=excess_length_reduction,
    curves=[measures.ACCURACY_CURVE, measures.LENGTH_CURVE],
    claims=[
        *(c for arm in ("8/16", "4/24", "token efficiency", "adaptive") for c in claims_for(arm)),
        Claim("6/8 saves under a token", LENGTH, "6/8", "GRPO", "above", -1.0),
        Claim("Keeping a smaller share cuts more", LENGTH, "4/24", "8/16", "below"),
        Claim("Adaptive k cuts more than 8/16", LENGTH, "adaptive", "8/16", "below"),
        Claim("Token efficiency cuts more than 8/16", LENGTH, "token efficiency", "8/16", "below"),
        Claim("At equal sampling, it is shorter", LENGTH, "8/16", "GRPO of 16", "below"),
        Claim("At equal sampling, it is more accurate", ACCURACY, "8/16", "GRPO of 16"),
    ],
)

if __name__ == "__main__":
    STUDY.run()
