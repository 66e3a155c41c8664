"""What the sorted schedules save, and what they cost: python -m experiments.sorted_rl"""

from experiments.lab import measures
from experiments.lab.findings import Claim
from experiments.lab.measures import ACCURACY, LENGTH, Curve
from experiments.lab.runs import Arm
from experiments.lab.study import Study

_LONG, _STEPS, _BUBBLE = "long problems, %", "thousand decode steps", "bubble, %"

STUDY = Study(
    name="sorted_rl",
    arms={
        "sync": Arm("sorted_rl", {"rollout.schedule": "sync"}),
        "on-policy": Arm("sorted_rl_on_policy"),
        "partial": Arm("sorted_rl", {"rollout.overlap_cohorts": False}),
        "overlapping": Arm("sorted_rl", {"rollout.overlap_cohorts": True}),
    },
    measures={
        **measures.HELD_OUT,
        _LONG: measures.late("long/eval_accuracy", 100),
        "trained length": measures.overall("response_length"),
        "thousand tokens sampled": measures.total("generated_tokens", digits=0),
        _STEPS: measures.total("decode_steps", digits=2),
        _BUBBLE: measures.overall("bubble_ratio", 100),
    },
    curves=[
        Curve("Held-out accuracy", "eval_accuracy", against)
        for against in ("step", "generated_tokens", "decode_steps")
    ],
    claims=[
        Claim("On-policy sorting cuts the bubble", _BUBBLE, "on-policy", "sync", "below"),
        Claim("Partial mode cuts the bubble", _BUBBLE, "partial", "sync", "below"),
        Claim("On-policy sorting learns more per update", ACCURACY, "on-policy", "sync"),
        Claim("Partial mode learns more per update", ACCURACY, "partial", "sync"),
        Claim("Overlapping saves decode steps (ours)", _STEPS, "overlapping", "partial", "below"),
        Claim("It keeps the accuracy (ours)", ACCURACY, "overlapping", "sync", "above", -3.0),
        Claim("It does so on long problems (ours)", _LONG, "overlapping", "sync", "above", -3.0),
        Claim("It doesn't shorten responses (ours)", LENGTH, "overlapping", "sync", "above", -1.0),
    ],
)

if __name__ == "__main__":
    STUDY.run()
