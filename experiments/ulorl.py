"""UloRL's entropy control, and its choice of π_old: python -m experiments.ulorl"""

from experiments.lab import measures, runs
from experiments.lab.findings import Claim
from experiments.lab.measures import ACCURACY, Curve, Measure
from experiments.lab.runs import Arm
from experiments.lab.study import FLAGS, Study
from rljax import recipe

_ENTROPY, _MISS, _SPANNED = "entropy", "distance from σ", "length, in segments"
_UNMASKED = {"loss.mask_mastered": False}
_ABOVE_ANY_ENTROPY = 100.0
_LATE_ENTROPY = measures.late("entropy", digits=3)
_TARGET = recipe("ulorl").loss.target_entropy
_SIZES, _LIMIT, _SEGMENTS = range(8, 13), 40, 8

STUDY = Study(
    name="ulorl",
    flags=FLAGS | {"learning_rate": 1e-3},
    tasks=lambda: runs.lab_tasks(_SIZES),
    shared={"rollout.max_new_tokens": _LIMIT, "rollout.segments": _SEGMENTS},
    condition_measures={_SPANNED: measures.overall("response_length", _SEGMENTS / _LIMIT)},
    condition=[
        Claim("Entropy falls below half of σ", _ENTROPY, "POIS", side="below", threshold=0.1),
        Claim("Responses span many segments", _SPANNED, "POIS", threshold=4),
    ],
    arms={
        "POIS": Arm("ulorl", _UNMASKED),
        "constant mask": Arm("ulorl", {"loss.target_entropy": _ABOVE_ANY_ENTROPY}),
        "DMMPT": Arm("ulorl"),
        "SAIS": Arm("ulorl", {**_UNMASKED, "loss.old_logprobs": "sampler"}),
        "on-policy": Arm("ulorl", {**_UNMASKED, "rollout.schedule": "sync"}),
        "DMMPT at 0.8": Arm("ulorl", {"loss.mastered_threshold": 0.8}),
    },
    measures={
        ACCURACY: measures.HELD_OUT[ACCURACY],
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
        Claim("A lower threshold raises entropy (ours)", _ENTROPY, "DMMPT at 0.8", "DMMPT"),
    ],
)

if __name__ == "__main__":
    STUDY.run()
