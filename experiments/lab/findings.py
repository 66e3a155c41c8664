"""What a study reports: a table of its arms, a verdict on each claim, and a figure of curves."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
from matplotlib.figure import Figure
from scipy import stats

from experiments import tables
from experiments.lab.measures import Curve, series
from experiments.lab.runs import Histories

SeedValues = dict[str, dict[str, np.ndarray]]  # values[measure][arm] has a number for each seed.

INCONCLUSIVE = "inconclusive"
_MAX_CURVE_POINTS = 20


class Claim(NamedTuple):
    """A hypothesis: the measure of `arm`, minus that of `baseline`, is above or below `threshold`.

    With no baseline, the measure of `arm` itself is compared with the threshold.
    """

    text: str
    measure: str
    arm: str
    baseline: str | None = None
    side: Literal["above", "below"] = "above"
    threshold: float = 0.0


def arms_table(values: SeedValues, digits: Mapping[str, int]) -> str:
    """Returns a Markdown table of each arm's mean ± standard deviation over seeds."""
    arms = next(iter(values.values()))
    rows = []
    for arm in arms:
        figures = [_mean_and_std(values[name][arm], digits.get(name, 1)) for name in values]
        rows.append([arm, *figures])
    return tables.markdown(["arm", *values], rows)


def claims_table(
    claims: Sequence[Claim], values: SeedValues, digits: Mapping[str, int], heading: str
) -> str:
    """Returns a Markdown table of each claim's test, confidence interval and verdict."""
    rows = []
    for claim in claims:
        by_arm = values[claim.measure]
        if claim.baseline:
            # The test is paired, since the arms of one seed see the same prompts.
            samples = by_arm[claim.arm] - by_arm[claim.baseline]
            tested = f"{claim.arm} − {claim.baseline}"
            sign = "+"
        else:
            samples = by_arm[claim.arm]
            tested = claim.arm
            sign = ""
        mean, half_width = confidence_interval(samples)
        places = digits.get(claim.measure, 1)
        test = f"{claim.measure}: {tested} {claim.side} {claim.threshold:g}"
        found = f"{mean:{sign}.{places}f} ± {half_width:.{places}f}"
        rows.append([claim.text, test, found, verdict(claim, samples)])
    return tables.markdown([heading, "test", "found", "verdict"], rows)


def verdict(claim: Claim, samples: np.ndarray) -> str:
    """Says whether a claim holds. It is inconclusive if the interval contains the threshold."""
    mean, half_width = confidence_interval(samples)
    is_settled = abs(mean - claim.threshold) > half_width  # It is false for NaN.
    if not is_settled:
        return INCONCLUSIVE
    side = "above" if mean > claim.threshold else "below"
    return "holds" if side == claim.side else "doesn't hold"


def confidence_interval(samples: np.ndarray) -> tuple[float, float]:
    """Returns the mean of the samples, and half the width of its 95% Student's t interval."""
    count = len(samples)
    if count < 2:
        return float(samples.mean()), np.inf
    standard_error = samples.std(ddof=1) / count**0.5
    return float(samples.mean()), float(stats.t.ppf(0.975, count - 1) * standard_error)


def draw_curves(histories: Histories, curves: Sequence[Curve], path: Path) -> None:
    """Saves a panel for each curve: each arm's mean, in a band from its lowest to highest seed."""
    figure = Figure(figsize=(10.8, 3.6), layout="constrained")
    panels = figure.subplots(1, len(curves), squeeze=False)[0]
    for axes, curve in zip(panels, curves, strict=True):
        for arm, runs in histories.items():
            points = np.array([(curve.x_values(run), series(run, curve.metric)) for run in runs])
            xs, ys = _average_in_bins(points)
            axes.plot(xs.mean(axis=0), ys.mean(axis=0), label=arm)
            axes.fill_between(xs.mean(axis=0), ys.min(axis=0), ys.max(axis=0), alpha=0.15)
        axes.set_title(curve.title, loc="left", fontsize=11)
        axes.set_xlabel(curve.x_label)
        axes.locator_params("x", nbins=4)
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.2)
    handles, labels = axes.get_legend_handles_labels()
    figure.legend(handles, labels, loc="outside lower center", ncols=4, frameon=False)
    figure.savefig(path, dpi=90)


def _mean_and_std(samples: np.ndarray, places: int) -> str:
    if np.isnan(samples).any():
        return "–"
    spread = f" ± {samples.std(ddof=1):.{places}f}" if len(samples) > 1 else ""
    return f"{samples.mean():.{places}f}{spread}"


def _average_in_bins(points: np.ndarray) -> np.ndarray:
    """Averages the steps that all seeds have in bins: [seeds, 2, steps] → [2, seeds, bins]."""
    is_known = ~np.isnan(points).any(axis=(0, 1))
    known = points[:, :, is_known].swapaxes(0, 1)
    if known.shape[-1] <= _MAX_CURVE_POINTS:
        return known
    bins = np.array_split(known, _MAX_CURVE_POINTS, axis=-1)
    return np.stack([part.mean(axis=-1) for part in bins], axis=-1)
