"""UloRL's entropy control, and its choice of π_old: python -m experiments.ulorl"""

from experiments.lab import measures, runs
from experiments.lab.findings import Claim
from experiments.lab.measures import ACCURACY, Curve, Measure
from experiments.lab.runs import Arm
from experiments.lab.study import FLAGS, Study
from rljax import recipe

_ENTROPY = "entropy"
_FROM_TARGET = "distance from σ"
_SEGMENTS_SPANNED = "length, in segments"
_LATE_ENTROPY = measures.late_mean("entropy", digits=3)

_UNMASKED = {"loss.mask_mastered": False}
_TARGET_ENTROPY = recipe("ulorl").loss.target_entropy
_ABOVE_ANY_ENTROPY = 100.0  # With this target, mastered tokens are always masked.
_PROBLEM_SIZES = range(8, 13)
_MAX_NEW_TOKENS = 40
_SEGMENTS = 8

STUDY = Study(
    name="ulorl",
    flags=FLAGS | {"learning_rate": 1e-3},
    tasks=lambda: runs.make_tasks(_PROBLEM_SIZES),
    changes={"rollout.max_new_tokens": _MAX_NEW_TOKENS, "rollout.segments": _SEGMENTS},
    condition_measures={
        _SEGMENTS_SPANNED: measures.mean("response_length", _SEGMENTS / _MAX_NEW_TOKENS)
    },
    condition=[
        Claim("Entropy falls below half of σ", _ENTROPY, "POIS", side="below", threshold=0.1),
        Claim("Responses span many segments", _SEGMENTS_SPANNED, "POIS", threshold=4),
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
        _FROM_TARGET: Measure(
            lambda run: abs(_LATE_ENTROPY.compute(run) - _TARGET_ENTROPY), digits=3
        ),
        "tokens masked, %": measures.late_mean("mastered_fraction", 100),
        "staleness": measures.mean("staleness", digits=2),
    },
    curves=[Curve("Entropy", "entropy"), measures.ACCURACY_CURVE],
    claims=[
        Claim("Constant masking raises entropy", _ENTROPY, "constant mask", baseline="POIS"),
        Claim("DMMPT holds entropy nearer σ", _FROM_TARGET, "DMMPT", baseline="POIS", side="below"),
        Claim("DMMPT raises accuracy", ACCURACY, "DMMPT", baseline="POIS"),
        Claim("POIS beats SAIS", ACCURACY, "POIS", baseline="SAIS"),
        Claim(
            "POIS is as good as on-policy", ACCURACY, "POIS", baseline="on-policy", threshold=-3.0
        ),
        Claim(
            "A lower threshold raises entropy (ours)", _ENTROPY, "DMMPT at 0.8", baseline="DMMPT"
        ),
    ],
)

if __name__ == "__main__":
    STUDY.run()
