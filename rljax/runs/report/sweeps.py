"""Runs that differ only in their seed, taken together."""

import os
import statistics
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

from rljax.metric_names import is_accuracy_or_pass_at_k
from rljax.runs.report.records import Change, Record


class Spread(NamedTuple):
    mean: float
    std: float | None  # Over the seeds, if there are several.
    low: float
    high: float

    @classmethod
    def of(cls, values: Sequence[float]) -> "Spread":
        std = statistics.stdev(values) if values[1:] else None
        return cls(statistics.fmean(values), std, min(values), max(values))


class Sweep(NamedTuple):
    """The seeds of one method."""

    runs: list[Record]

    @property
    def name(self) -> str:
        """Such as runs/grpo_*, for runs/grpo_0 and runs/grpo_1."""
        names = [run.name for run in self.runs]
        start = os.path.commonprefix(names)
        end = os.path.commonprefix([name[len(start) :][::-1] for name in names])[::-1]
        return f"{start}*{end}" if len(set(names)) > 1 else start

    @property
    def last_step(self) -> int:
        """The last step that every seed has reached. Later ones would be the mean of other runs."""
        return min((run.history[-1]["step"] for run in self.runs if run.history), default=0)

    @property
    def steps_before(self) -> int:
        return self.runs[0].origin.get("steps_before", 0)

    @property
    def changes(self) -> tuple[Change, ...]:
        """The changes of method on the way, which are the same in every seed."""
        return self.runs[0].changes

    def series(self, metric: str) -> dict[int, Spread]:
        """Returns the metric's spread over the seeds, by step."""
        by_step = defaultdict(list)
        for run in self.runs:
            for step, value in run.series(metric).items():
                by_step[step].append(value)
        least_seeds = self._least_seeds(metric)
        last_step = self.last_step
        return {
            step: Spread.of(values)
            for step, values in sorted(by_step.items())
            if step <= last_step and len(values) >= least_seeds
        }

    def final(self, metric: str) -> tuple[list[int], Spread] | None:
        """Returns the steps of the seeds' last values of the metric, and those values' spread."""
        finals = [final for run in self.runs if (final := run.final(metric))]
        if not finals or len(finals) < self._least_seeds(metric):
            return None
        return sorted({step for step, _ in finals}), Spread.of([value for _, value in finals])

    def values(self, field: str) -> list[Any]:
        found = [run.config.get(field) for run in self.runs]
        return [value for index, value in enumerate(found) if value not in found[:index]]

    def _least_seeds(self, metric: str) -> int:
        """Returns how many seeds must have the metric for their mean to be shown.

        A seed in which no response reaches full marks may have no accuracy, and the mean of the
        other seeds would then be too high.
        """
        if is_accuracy_or_pass_at_k(metric):
            return sum(bool(run.history) for run in self.runs)
        return 1


def of(records: Sequence[Record]) -> list[Sweep]:
    alike = defaultdict(list)
    for record in records:
        alike[record.experiment].append(record)
    return list(map(Sweep, alike.values()))


def differences(sweeps: Sequence[Sweep]) -> dict[str, list[list[Any]]]:
    """Each sweep's values of the fields in which any differ."""
    fields = dict.fromkeys(name for sweep in sweeps for name in sweep.runs[0].config)
    table = {name: [sweep.values(name) for sweep in sweeps] for name in fields if name != "workdir"}
    return {name: row for name, row in table.items() if any(value != row[0] for value in row)}
