"""Lite PPO against GRPO, DAPO and each of its parts alone: python -m experiments.lite_ppo"""

from experiments.lab import measures
from experiments.lab.findings import Claim
from experiments.lab.measures import ACCURACY, Curve
from experiments.lab.runs import Arm
from experiments.lab.study import Study

_GROUP_STD, _SEQUENCE = {"advantage.estimator": "grpo"}, {"loss.aggregation": "sequence"}
_RECIPES = {
    "GRPO": Arm("grpo"),
    "DAPO": Arm("dapo"),
    "neither part": Arm("lite_ppo", _GROUP_STD | _SEQUENCE),
    "batch std alone": Arm("lite_ppo", _SEQUENCE),
    "token loss alone": Arm("lite_ppo", _GROUP_STD),
    "Lite PPO": Arm("lite_ppo"),
}

STUDY = Study(
    name="lite_ppo",
    # With one update per step the ratio is 1, and DAPO's higher clip would do nothing.
    arms={
        name: Arm(arm.recipe, {**arm.changes, "optimizer.minibatches": 2})
        for name, arm in _RECIPES.items()
    },
    measures={
        **measures.HELD_OUT,
        "long problems, %": measures.late("long/eval_accuracy", 100),
        "entropy": measures.late("entropy", digits=2),
        "thousand tokens sampled": measures.total("generated_tokens", digits=0),
    },
    curves=[measures.ACCURACY_CURVE, measures.LENGTH_CURVE, Curve("Entropy", "entropy")],
    claims=[
        Claim("Lite PPO beats GRPO", ACCURACY, "Lite PPO", "GRPO"),
        Claim("Lite PPO beats DAPO", ACCURACY, "Lite PPO", "DAPO"),
        Claim("The batch's std helps", ACCURACY, "batch std alone", "neither part"),
        Claim("The token loss helps", ACCURACY, "token loss alone", "neither part"),
    ],
)

if __name__ == "__main__":
    STUDY.run()
