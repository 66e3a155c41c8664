"""UloRL's entropy control, and its choice of π_old: python -m experiments.ulorl"""

from experiments.lab import measures
from experiments.lab.findings import Claim
from experiments.lab.measures import ACCURACY, Curve, Measure
from experiments.lab.runs import Arm
from experiments.lab.study import Study
from rljax import recipe

_ENTROPY, _MISS = "entropy", "distance from σ"
_SEGMENTS = {"rollout.segments": 8}  # As in the paper. Most responses then span two or more.
_UNMASKED = {**_SEGMENTS, "loss.mask_mastered": False}
_ABOVE_ANY_ENTROPY = 100.0
_LATE_ENTROPY = measures.late("entropy", digits=3)
_TARGET = recipe("ulorl").loss.target_entropy

STUDY = Study(
    name="ulorl",
    arms={
        "POIS": Arm("ulorl", _UNMASKED),
        "constant mask": Arm("ulorl", {**_SEGMENTS, "loss.target_entropy": _ABOVE_ANY_ENTROPY}),
        "DMMPT": Arm("ulorl", _SEGMENTS),
        "SAIS": Arm("ulorl", {**_UNMASKED, "loss.old_logprobs": "sampler"}),
        "on-policy": Arm("ulorl", {**_UNMASKED, "rollout.schedule": "sync"}),
    },
    measures={
        **measures.HELD_OUT,
        _ENTROPY: _LATE_ENTROPY,
        _MISS: Measure(lambda run: abs(_LATE_ENTROPY.of(run) - _TARGET), digits=3),
        "tokens masked, %": measures.late("mastered_fraction", 100),
        "staleness": measures.overall("staleness", digits=2),
    },
    curves=[Curve("Entropy", "entropy"), measures.ACCURACY_CURVE],
    claims=[
        Claim("Constant masking raises entropy", _ENTROPY, "constant mask", "POIS"),
        Claim("DMMPT holds entropy nearer σ", _MISS, "DMMPT", "POIS", "below"),
        Claim("DMMPT raises accuracy", ACCURACY, "DMMPT", "POIS"),
        Claim("POIS beats SAIS", ACCURACY, "POIS", "SAIS"),
        Claim("POIS is as good as on-policy", ACCURACY, "POIS", "on-policy", "above", -3.0),
    ],
)

if __name__ == "__main__":
    STUDY.run()
