"""Measures, which reduce a run's metrics to one number, and curves, which plot a metric."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from experiments.lab.runs import History

# The names of the two measures that most studies have.
ACCURACY = "accuracy, %"
LENGTH = "length"


class Measure(NamedTuple):
    """A column of a study's table."""

    compute: Callable[[History], float]
    scale: float = 1.0  # The table shows the value times this, which is 100 for a percentage.
    digits: int = 1


class Curve(NamedTuple):
    """A panel of a study's figure."""

    title: str
    metric: str
    x_label: str = "step"
    x_values: Callable[[History], np.ndarray] = lambda run: series(run, "step")


def series(history: History, metric: str) -> np.ndarray:
    """Returns the metric at each step, with NaN at the steps that didn't log it."""
    return np.array([line.get(metric) for line in history], float)


def late_mean(metric: str, scale: float = 1.0, digits: int = 1) -> Measure:
    """Averages a metric over the last third of the steps, which is steadier than its last value."""
    return Measure(lambda run: _nanmean(series(run, metric)[2 * len(run) // 3 :]), scale, digits)


def mean(metric: str, scale: float = 1.0, digits: int = 1) -> Measure:
    """Averages a metric over all the steps but step 0."""
    return Measure(lambda run: _nanmean(series(run, metric)[1:]), scale, digits)


def median(metric: str, digits: int = 1) -> Measure:
    """Takes the median of a metric over the steps."""
    return Measure(lambda run: float(np.nanmedian(series(run, metric))), digits=digits)


def at_start(metric: str, scale: float = 1.0, digits: int = 1) -> Measure:
    """Reads a metric at step 0, before any training."""
    return Measure(lambda run: float(series(run, metric)[0]), scale, digits)


def total(metric: str, scale: float = 1e-3, digits: int = 1) -> Measure:
    """Sums a metric over the steps. By default the table shows it in thousands."""
    return Measure(lambda run: float(np.nansum(series(run, metric))), scale, digits)


def ratio(part: str, whole: str, scale: float = 1.0, digits: int = 1) -> Measure:
    """Divides the sum of one metric by the sum of another. It is NaN if the second sum is 0."""
    numerator = total(part).compute
    denominator = total(whole).compute
    return Measure(lambda run: numerator(run) / (denominator(run) or np.nan), scale, digits)


def _nanmean(values: np.ndarray) -> float:
    """Averages as `np.nanmean` does, without its warning when every value is NaN."""
    known = values[~np.isnan(values)]
    return float(known.mean()) if known.size else np.nan


HELD_OUT = {ACCURACY: late_mean("eval_accuracy", 100), LENGTH: late_mean("eval_response_length")}
ACCURACY_CURVE = Curve("Held-out accuracy", "eval_accuracy")
LENGTH_CURVE = Curve("Held-out length, tokens", "eval_response_length")
