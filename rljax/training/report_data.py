"""Reads runs' folders for the report, and groups the runs that differ only in their seed.

A run may still be going. Its history is read without the accuracies and pass@k that would mislead.
"""

import json
import os
import re
import statistics
from collections import defaultdict
from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple

from rljax import plugins
from rljax.checkpoints import migration
from rljax.checkpoints.files import read_lines
from rljax.checkpoints.run_folder import RunFolder, default_values
from rljax.config.conversion import flatten
from rljax.config.fields import Config
from rljax.training.logs import SAMPLED_GROUPS, metrics_file, read_history, samples_file
from rljax.training.metrics import WRONG_SCORES, Metrics

# This captures the prefix of a task or a held-out set, such as "math/", which may be empty.
_PASS_AT_K = re.compile(r"(.+/|)eval_pass_at_(?:k|\d+)")
# These capture the metric's stem, such as "math/eval_", or "" for the training accuracy.
_ACCURACY = re.compile(r"((?:.+/)?(?:eval_)?)accuracy")
_ACCURACY_OR_PASS_AT_K = re.compile(r"(.*)(?:accuracy(?:_low|_high)?|pass_at_(?:k|\d+))")

# After one of these changes, run.json records only that the choice of the best step began afresh.
_UNNAMED_CHANGE = "the held-out rows, their sampling or a reward's code"


class Change(NamedTuple):
    """Settings or code that were changed when a run was resumed from `step`."""

    step: int
    changed: tuple[str, ...]

    def describe(self) -> str:
        return f"{', '.join(self.changed)} after step {self.step}"


class RunRecord(NamedTuple):
    """All that the report knows about one run."""

    name: str  # The folder, as the user gave it.
    config: dict[str, Any]  # By dotted name.
    history: list[Metrics]
    samples: dict[int, list[Metrics]]  # Of the first, middle and last steps.
    is_float32: bool
    experiment: str = ""  # The same for runs that differ only in their seed.
    origin: Mapping[str, Any] = MappingProxyType({})  # The checkpoint that `init_from` named.
    changes: tuple[Change, ...] = ()
    code: str = ""  # The digests of the run's rewards and plug-ins, as text.
    python: str = ""  # The version. Digests can be compared only under the same Python.
    held_out: str = ""  # The same for runs whose evaluations can be compared.

    @property
    def last_step(self) -> int:
        return self.history[-1]["step"] if self.history else 0

    @property
    def custom_metrics(self) -> list[str]:
        """The names of the metrics that the user's code logged."""
        tasks = [task.get("name", "default") for task in self.config.get("tasks") or ()]
        names = dict.fromkeys(name for line in self.history for name in line)
        return [name for name in names if not plugins.is_built_in_metric(name, tasks)]

    def series(self, metric: str) -> dict[int, float]:
        """Returns the metric's value at each step where it is defined."""
        return {line["step"]: line[metric] for line in self.history if line.get(metric) is not None}

    def last_evaluation(self) -> Metrics:
        """Returns the last line of the history that has held-out metrics, or an empty one."""
        for line in reversed(self.history):
            if any(map(plugins.is_eval_metric, line)):
                return line
        return {}

    def final(self, metric: str) -> tuple[int, float] | None:
        """Returns the step and the value of the metric's last measurement.

        A held-out metric comes from the last evaluation alone: earlier ones may be of other rows.
        """
        if not plugins.is_eval_metric(metric):
            return max(self.series(metric).items(), default=None)
        line = self.last_evaluation()
        return None if line.get(metric) is None else (line["step"], line[metric])


class Spread(NamedTuple):
    """How one value varies over a sweep's seeds."""

    mean: float
    std: float | None  # None for a single seed.
    low: float
    high: float

    @classmethod
    def from_values(cls, values: Sequence[float]) -> "Spread":
        std = statistics.stdev(values) if len(values) > 1 else None
        return cls(mean=statistics.fmean(values), std=std, low=min(values), high=max(values))


class Sweep(NamedTuple):
    """Runs that differ only in their seed. The report shows them as one row and one curve."""

    runs: list[RunRecord]

    @property
    def name(self) -> str:
        """A glob of the runs' names, such as runs/grpo_* for runs/grpo_0 and runs/grpo_1."""
        names = [run.name for run in self.runs]
        prefix = os.path.commonprefix(names)
        suffix = os.path.commonprefix([name[len(prefix) :][::-1] for name in names])[::-1]
        return f"{prefix}*{suffix}" if len(set(names)) > 1 else prefix

    @property
    def last_step(self) -> int:
        """The last step that every seed has reached. A later mean would be over fewer seeds."""
        return min((run.last_step for run in self.runs if run.history), default=0)

    @property
    def steps_before(self) -> int:
        """How many steps were trained before the checkpoint that the runs started from."""
        return self.runs[0].origin.get("steps_before", 0)

    @property
    def changes(self) -> tuple[Change, ...]:
        """The changes made on resumes, which are the same in every seed."""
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
            step: Spread.from_values(values)
            for step, values in sorted(by_step.items())
            if step <= last_step and len(values) >= least_seeds
        }

    def final(self, metric: str) -> tuple[list[int], Spread] | None:
        """Returns the steps of the seeds' last values of the metric, and those values' spread."""
        finals = [final for run in self.runs if (final := run.final(metric))]
        if not finals or len(finals) < self._least_seeds(metric):
            return None
        steps = sorted({step for step, _ in finals})
        return steps, Spread.from_values([value for _, value in finals])

    def config_values(self, field: str) -> list[Any]:
        """Returns the distinct values of a config field among the runs. They may be unhashable."""
        values = [run.config.get(field) for run in self.runs]
        return [value for index, value in enumerate(values) if value not in values[:index]]

    def _least_seeds(self, metric: str) -> int:
        """Returns how many seeds must have the metric for their mean to be shown.

        A seed in which no response reaches full marks may have no accuracy, and the mean of the
        other seeds would then be too high.
        """
        if plugins.is_accuracy_or_pass_at_k(metric):
            return sum(bool(run.history) for run in self.runs)
        return 1


def read_run(name: str) -> RunRecord:
    """Reads the config, the metrics and a few sampled responses from the run folder `name`."""
    folder = RunFolder(name)
    run_json = folder.record()
    config = default_values() | flatten(folder.config()) | folder.fingerprints()
    history = _without_misleading_metrics(read_history(metrics_file(folder.path)), config)
    samples = _read_samples(folder, history)
    changes = _read_changes(run_json)
    # These two aren't config fields, but belong in the table of config differences.
    config["(changes on the way)"] = "; ".join(change.describe() for change in changes) or None
    config["(Python)"] = run_json["python"]
    code = json.dumps([run_json["plug_ins"], run_json["rewards"]], sort_keys=True)
    held_out = migration.held_out_fingerprint(run_json, config)
    # A schedule that decays ends with the last step, so `steps` is then a part of the method.
    decay_steps = None if config["optimizer.schedule"] == "constant" else config["steps"]
    return RunRecord(
        name=name,
        config=config,
        history=history,
        samples=samples,
        is_float32=migration.compute_dtype(run_json, config, history) == "float32",
        experiment=json.dumps([folder.experiment_id(), code, changes, held_out, decay_steps]),
        origin=run_json["origin"] or {},
        changes=changes,
        code=code,
        python=run_json["python"] or "",
        held_out=held_out,
    )


def group_into_sweeps(runs: Sequence[RunRecord]) -> list[Sweep]:
    """Groups the runs that differ only in their seed, in the order in which they first appear."""
    by_experiment = defaultdict(list)
    for run in runs:
        by_experiment[run.experiment].append(run)
    return [Sweep(seeds) for seeds in by_experiment.values()]


def config_differences(sweeps: Sequence[Sweep]) -> dict[str, list[list[Any]]]:
    """Returns each config field in which the sweeps differ, with each sweep's values of it."""
    differences = {}
    for field in dict.fromkeys(field for sweep in sweeps for field in sweep.runs[0].config):
        by_sweep = [sweep.config_values(field) for sweep in sweeps]
        if field != "workdir" and any(values != by_sweep[0] for values in by_sweep):
            differences[field] = by_sweep
    return differences


def metric_names(sweeps: Sequence[Sweep]) -> list[str]:
    """Returns the name of every metric that has a value in some run, in the order of logging."""
    lines = (line for sweep in sweeps for run in sweep.runs for line in run.history)
    names = (name for line in lines for name, value in line.items() if value is not None)
    return list(dict.fromkeys(names))


def _read_samples(folder: RunFolder, history: Sequence[Metrics]) -> dict[int, list[Metrics]]:
    """Returns the responses of the first few groups, at the first, middle and last steps."""
    steps = [line["step"] for line in history if line["step"]]
    if not steps:
        return {}
    by_step = {}
    for step in (steps[0], steps[len(steps) // 2], steps[-1]):
        samples = read_lines(samples_file(folder.home, step))
        groups = list(dict.fromkeys(sample["group"] for sample in samples))[:SAMPLED_GROUPS]
        by_step[step] = [sample for sample in samples if sample["group"] in groups]
    return by_step


def _read_changes(run_json: Mapping[str, Any]) -> tuple[Change, ...]:
    """Returns the changes that run.json records, in the order of their steps."""
    changes = [
        Change(change["step"], tuple(sorted(change["changed"])))
        for change in run_json["changes"] or ()
    ]
    best_since = run_json["best_since"]
    if best_since and best_since not in (change.step for change in changes):
        changes.append(Change(best_since, (_UNNAMED_CHANGE,)))
    return tuple(sorted(changes))


def _without_misleading_metrics(
    history: Sequence[Metrics], config: Mapping[str, Any]
) -> list[Metrics]:
    """Drops the accuracies of continuous rewards, and any pass@k that pools several sets."""
    continuous_stems = _continuous_stems(history, config)
    lines = [_drop_metrics(line, _ACCURACY_OR_PASS_AT_K, continuous_stems) for line in history]
    return [_drop_metrics(line, _PASS_AT_K, _pooled_prefixes(line)) for line in lines]


def _drop_metrics(line: Metrics, pattern: re.Pattern[str], prefixes: set[str]) -> Metrics:
    """Returns the line without the metrics in whose names `pattern` captures one of `prefixes`."""
    if not prefixes:
        return line
    kept = {}
    for name, value in line.items():
        match = pattern.fullmatch(name)
        if not match or match[1] not in prefixes:
            kept[name] = value
    return kept


def _pooled_prefixes(line: Metrics) -> set[str]:
    """Returns the prefixes whose pass@k is over several held-out sets that each have one too."""
    prefixes = {match[1] for name in line if (match := _PASS_AT_K.fullmatch(name))}

    def descendants(parent: str) -> list[str]:
        return [prefix for prefix in prefixes if prefix != parent and prefix.startswith(parent)]

    def prompt_count(prefix: str) -> int:
        return line.get(f"{prefix}eval_prompts", 0)

    pooled = set()
    for parent in prefixes:
        sets = [prefix for prefix in descendants(parent) if not descendants(prefix)]
        # The counts tell a task and its sets from two sets that are named "math" and "math/hard".
        if sets and (not parent or prompt_count(parent) == sum(map(prompt_count, sets))):
            pooled.add(parent)
    return pooled


def _continuous_stems(history: Sequence[Metrics], config: Mapping[str, Any]) -> set[str]:
    """Returns the stems of the accuracies whose main reward is continuous.

    Such a reward still logs an accuracy at the odd step where a response reaches full marks.
    """
    sections = [config, *(config.get("tasks") or ())]
    if any(section.get("full_marks") not in (None, Config.full_marks) for section in sections):
        return set()
    names = {name for line in history for name in line}
    stems = {match[1] for name in names if (match := _ACCURACY.fullmatch(name))}
    continuous = set()
    for stem in stems:
        if f"{stem}reward" not in names:  # Then this "accuracy" is a user's metric or reward.
            continue
        lines = [line for line in history if f"{stem}accuracy" in line]
        is_defined = [migration.has_accuracy(line, stem, config, WRONG_SCORES) for line in lines]
        if all(is_defined):
            continue
        # A right-or-wrong reward that also gives partial scores has no accuracy at a step where
        # nothing is right. It is known by having one at the last step, or at most steps.
        is_ever_right = any(line[f"{stem}accuracy"] for line in lines)
        is_usually_defined = is_defined[-1] or 2 * sum(is_defined) >= len(is_defined)
        if not (is_ever_right and is_usually_defined):
            continuous.add(stem)
    return continuous
