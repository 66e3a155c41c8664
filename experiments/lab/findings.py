"""Tables of the arms' figures, and a verdict on each claim."""

from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

import numpy as np
from scipy import stats

from experiments import tables

Values = dict[str, dict[str, np.ndarray]]  # By measure and then by arm: a value for each seed.

UNTOLD = "can't be told"


class Claim(NamedTuple):
    """The measure of `arm`, less that of `baseline`, is above or below `threshold`.

    With no baseline, it is the measure itself.
    """

    text: str
    measure: str
    arm: str
    baseline: str | None = None
    side: Literal["above", "below"] = "above"
    threshold: float = 0.0


def interval(differences: np.ndarray) -> tuple[float, float]:
    """The mean, and half the width of its 95% Student's t interval."""
    count = len(differences)
    if count < 2:
        return float(differences.mean()), np.inf
    error = differences.std(ddof=1) / count**0.5
    return float(differences.mean()), float(stats.t.ppf(0.975, count - 1) * error)


def verdict(claim: Claim, differences: np.ndarray) -> str:
    """A claim is settled only when the whole interval lies on one side of its threshold."""
    mean, half_width = interval(differences)
    if not abs(mean - claim.threshold) > half_width:
        return UNTOLD
    return "holds" if (mean > claim.threshold) == (claim.side == "above") else "doesn't hold"


def arms_table(values: Values, digits: Mapping[str, int]) -> str:
    """Each cell is the mean over seeds ± their standard deviation."""

    def cell(measure: str, arm: str) -> str:
        own, places = values[measure][arm], digits.get(measure, 1)
        if np.isnan(own).any():
            return "–"
        spread = f" ± {own.std(ddof=1):.{places}f}" if len(own) > 1 else ""
        return f"{own.mean():.{places}f}{spread}"

    arms = next(iter(values.values()))
    return tables.markdown(
        ["arm", *values], ([arm, *(cell(m, arm) for m in values)] for arm in arms)
    )


def claims_table(
    claims: Sequence[Claim], values: Values, digits: Mapping[str, int], kind: str
) -> str:
    def row(claim: Claim) -> list[str]:
        own, places = values[claim.measure], digits.get(claim.measure, 1)
        # A seed's arms see the same prompts.
        differences = own[claim.arm] - (own[claim.baseline] if claim.baseline else 0)
        tested, sign = (
            (f"{claim.arm} − {claim.baseline}", "+") if claim.baseline else (claim.arm, "")
        )
        mean, half_width = interval(differences)
        return [
            claim.text,
            f"{claim.measure}: {tested} {claim.side} {claim.threshold:g}",
            f"{mean:{sign}.{places}f} ± {half_width:.{places}f}",
            verdict(claim, differences),
        ]

    return tables.markdown([kind, "test", "found", "verdict"], map(row, claims))
