"""RDPO against summed GRPO, GDPO and each of its parts alone: python -m experiments.rdpo"""

import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from experiments.lab import measures, runs, task
from experiments.lab.findings import Claim
from experiments.lab.measures import ACCURACY, LENGTH, Curve
from experiments.lab.runs import Arm
from experiments.lab.study import Study

_ETA = "η_eff"
_DOMINATION = "domination"
_PARTICIPATION = "participation"
_SCALES = "largest ÷ smallest std"
_OUTLIERS = "outliers, %"
_CORRELATION = "correlation"

_BASELINE = "summed GRPO"
_OUTLIER_IQRS = 3  # An outlier is this many interquartile ranges outside the quartiles.


def preference(prompts: Sequence[str], completions: Sequence[str]) -> list[float]:
    """Stands in for a reward model: it gives up to 10 for correct steps, plus Cauchy noise."""
    rewards = []
    for prompt, text in zip(prompts, completions, strict=True):
        correct_share = min(task.count_correct_steps(text) / len(task.terms(prompt)), 1)
        noise = np.random.default_rng(zlib.crc32(text.encode())).standard_cauchy()
        rewards.append(10 * correct_share + 0.5 * noise)
    return rewards


def brevity(completion_ids: Sequence[Sequence[int]], reference_length: Sequence[int]) -> list[int]:
    """Gives −1 for each token beyond those that the shortest worked answer needs."""
    pairs = zip(completion_ids, reference_length, strict=True)
    return [min(needed - len(ids), 0) for ids, needed in pairs]


def freshness(completions: Sequence[str]) -> list[float]:
    """Returns the share of each response's words that aren't repeats."""
    return [len(set(text.split())) / max(len(text.split()), 1) for text in completions]


def make_tasks() -> list[dict[str, Any]]:
    return runs.make_tasks(
        preference=runs.reward_entry(preference),
        brevity=runs.reward_entry(brevity),
        freshness=runs.reward_entry(freshness),
    )


def condition_metrics(groups: runs.Groups) -> dict[str, float]:
    """Returns the ratio of the rewards' scales, the share of outliers, and one correlation."""
    rewards = {}
    centred = {}
    for name in ("math", "preference", "brevity", "freshness"):
        rewards[name] = np.array([group.rewards[name] for group in groups])
        centred[name] = (rewards[name] - rewards[name].mean(axis=1, keepdims=True)).ravel()
    stds = [values.std() for values in centred.values() if values.any()]

    noisy = rewards["preference"]
    low, high = np.percentile(noisy, [25, 75])
    margin = _OUTLIER_IQRS * (high - low)
    with np.errstate(invalid="ignore"):
        correlation = np.corrcoef(centred["brevity"], centred["freshness"])[0, 1]
    return {
        "scale_ratio": max(stds, default=np.nan) / min(stds, default=np.nan),
        "outliers": float(np.mean((noisy < low - margin) | (noisy > high + margin))),
        "correlation": correlation,
    }


def _arm(estimator: str, recenter: bool = False) -> Arm:
    return Arm("rdpo", {"advantage.estimator": estimator, "advantage.recenter": recenter})


STUDY = Study(
    name="rdpo",
    tasks=make_tasks,
    extra_metrics=condition_metrics,
    condition_measures={
        _SCALES: measures.median("scale_ratio", digits=0),
        _OUTLIERS: measures.mean("outliers", 100),
        _CORRELATION: measures.mean("correlation", digits=2),
    },
    condition=[
        Claim("The rewards differ in scale", _SCALES, _BASELINE, threshold=10),
        Claim("One has outliers", _OUTLIERS, _BASELINE, threshold=1),
        Claim("Two are strongly correlated", _CORRELATION, _BASELINE, threshold=0.7),
    ],
    arms={
        _BASELINE: _arm("grpo"),
        "GDPO": _arm("gdpo"),
        "MAQ alone": _arm("maq"),
        "whitening alone": _arm("whitened_gdpo"),
        "RDPO": _arm("rdpo"),
        "RDPO re-centred": _arm("rdpo", recenter=True),
    },
    measures={
        **measures.HELD_OUT,
        _ETA: measures.mean("eta_eff", digits=3),
        _DOMINATION: measures.mean("domination", digits=3),
        _PARTICIPATION: measures.mean("participation", digits=3),
    },
    curves=[measures.ACCURACY_CURVE, measures.LENGTH_CURVE, Curve(_ETA, "eta_eff")],
    claims=[
        *(
            Claim(f"RDPO beats {other}", ACCURACY, "RDPO", baseline=other)
            for other in (_BASELINE, "GDPO", "MAQ alone", "whitening alone")
        ),
        Claim(
            "It gives up under a token of brevity",
            LENGTH,
            "RDPO",
            baseline="GDPO",
            side="below",
            threshold=1.0,
        ),
        Claim("RDPO uses the rewards more fully", _ETA, "RDPO", baseline="GDPO"),
        Claim("MAQ lowers domination", _DOMINATION, "MAQ alone", baseline="GDPO", side="below"),
        Claim("MAQ raises participation", _PARTICIPATION, "MAQ alone", baseline="GDPO"),
        Claim("Re-centring helps (ours)", ACCURACY, "RDPO re-centred", baseline="RDPO"),
    ],
)

if __name__ == "__main__":
    STUDY.run()
