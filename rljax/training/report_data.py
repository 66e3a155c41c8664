"""What a report reads from a run's folder. The run may still be going."""

import json
import os
import re
import statistics
from collections import defaultdict
from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple

from rljax import plugins
from rljax.checkpoints.files import read_lines
from rljax.checkpoints.run_folder import RunFolder, default_values
from rljax.config.conversion import flatten
from rljax.config.fields import Config
from rljax.plugins import is_accuracy_or_pass_at_k
from rljax.training.logs import SAMPLED_GROUPS, metrics_file, read_history, samples_file
from rljax.training.metrics import WRONG_SCORES, Metrics

# Removes from a run's history the accuracies and pass@k that a report would be wrong to show.

# The group is the prefix of a task or a held-out set, such as "math/", or is empty.
_PASS_AT_K = re.compile(r"(.+/|)eval_pass_at_(?:k|\d+)")
# In these, the group is the metric's stem, such as "math/eval_", or "" for the training accuracy.
_ACCURACY = re.compile(r"((?:.+/)?(?:eval_)?)accuracy")
_ACCURACY_OR_PASS_AT_K = re.compile(r"(.*)(?:accuracy(?:_low|_high)?|pass_at_(?:k|\d+))")


def shown_metrics(history: Sequence[Metrics], config: Mapping[str, Any]) -> list[Metrics]:
    """Returns the history without continuous rewards' accuracies, and without pooled pass@k."""
    continuous = _continuous_stems(history, config)
    lines = [_without(line, _ACCURACY_OR_PASS_AT_K, continuous) for line in history]
    return [_without(line, _PASS_AT_K, _pooled_prefixes(line)) for line in lines]


def _without(line: Metrics, pattern: re.Pattern[str], starts: set[str]) -> Metrics:
    """Returns the line without the metrics that match `pattern` with one of `starts`."""
    if not starts:
        return line
    matches = {name: pattern.fullmatch(name) for name in line}
    return {
        name: line[name] for name, match in matches.items() if not match or match[1] not in starts
    }


def _pooled_prefixes(line: Metrics) -> set[str]:
    """Returns the prefixes under which the line has a pass@k of other prefixes' sets together."""
    prefixes = {match[1] for name in line if (match := _PASS_AT_K.fullmatch(name))}

    def below(parent: str) -> list[str]:
        return [prefix for prefix in prefixes if prefix != parent and prefix.startswith(parent)]

    def prompts(prefix: str) -> int:
        return line.get(f"{prefix}eval_prompts", 0)

    pooled = set()
    for parent in prefixes:
        sets = [prefix for prefix in below(parent) if not below(prefix)]
        # The counts tell a task and its sets from two sets that are named "math" and "math/hard".
        if sets and (not parent or prompts(parent) == sum(map(prompts, sets))):
            pooled.add(parent)
    return pooled


def _continuous_stems(history: Sequence[Metrics], config: Mapping[str, Any]) -> set[str]:
    """Returns the stems of the accuracies whose main reward is continuous.

    Such a reward still has an accuracy at the odd step where a response reaches full marks.
    """
    settings = [config, *(config.get("tasks") or ())]
    if any(section.get("full_marks") not in (None, Config.full_marks) for section in settings):
        return set()
    names = {name for line in history for name in line}
    stems = {match[1] for name in names if (match := _ACCURACY.fullmatch(name))}
    continuous = set()
    for stem in stems:
        if f"{stem}reward" not in names:  # It is a metric or a reward of the user's.
            continue
        lines = [line for line in history if f"{stem}accuracy" in line]
        defined = [_has_accuracy(line, stem, config) for line in lines]
        ever_right = any(line[f"{stem}accuracy"] for line in lines)
        has_partial_credit = ever_right and (defined[-1] or 2 * sum(defined) >= len(defined))
        if not all(defined) and not has_partial_credit:
            continuous.add(stem)
    return continuous


def _has_accuracy(line: Metrics, stem: str, config: Mapping[str, Any]) -> bool:
    """Earlier versions of rljax logged an accuracy of 0 for a continuous reward, and not null."""
    accuracy = line[f"{stem}accuracy"]
    if accuracy != 0:
        return accuracy is not None
    main_reward = f"{stem}reward"
    if not stem.endswith("eval_"):  # In training, `reward` is the weighted sum of all the rewards.
        rewards = [name for name in line if name.startswith(f"{stem}rewards/")]
        named = f"{stem}rewards/{config.get('main_reward')}"
        main_reward = named if named in rewards else next(iter(rewards), main_reward)
    return line.get(main_reward) in (None, *WRONG_SCORES)


# What a report reads from a run's folder. The run may still be going.

_LEAST_BFLOAT16_GAP = 1e-3
# A run starts its choice of the best step afresh after one of these, and says no more.
_UNNAMED_CHANGE = "the held-out rows, their sampling or a reward's code"


class Change(NamedTuple):
    """From the step after `step` on, the run had another method or setting."""

    step: int
    changed: tuple[str, ...]

    def describe(self) -> str:
        return f"{', '.join(self.changed)} after step {self.step}"


class Record(NamedTuple):
    name: str
    config: dict[str, Any]  # By dotted name.
    history: list[Metrics]
    samples: dict[int, list[Metrics]]  # Of the first, middle and last steps.
    is_float32: bool
    experiment: str = ""  # The same for runs that differ only in their seed.
    origin: Mapping[str, Any] = MappingProxyType({})  # Of a branch.
    changes: tuple[Change, ...] = ()
    code: str = ""  # The digests of its rewards and plug-ins, as text.
    python: str = ""  # Digests compare only under the same Python.
    held_out: str = ""  # The same for runs whose evaluations compare.

    @property
    def users_metrics(self) -> list[str]:
        tasks = [task.get("name", "default") for task in self.config.get("tasks") or ()]
        names = dict.fromkeys(name for line in self.history for name in line)
        return [name for name in names if not plugins.is_own(name, tasks)]

    def series(self, metric: str) -> dict[int, float]:
        """Returns the metric's value at each step where it is defined."""
        return {m["step"]: m[metric] for m in self.history if m.get(metric) is not None}

    def last_evaluation(self) -> Metrics:
        """Returns the last line that has held-out metrics, or an empty one."""
        evaluations = (
            line for line in reversed(self.history) if any(map(plugins.is_held_out, line))
        )
        return next(evaluations, {})

    def final(self, metric: str) -> tuple[int, float] | None:
        """Returns the step and the value of the metric's last measurement.

        A held-out metric comes from the last evaluation alone: earlier ones may be of other rows.
        """
        if not plugins.is_held_out(metric):
            return max(self.series(metric).items(), default=None)
        line = self.last_evaluation()
        return None if line.get(metric) is None else (line["step"], line[metric])


def read(name: str) -> Record:
    folder = RunFolder(name)
    run = folder.record()
    config = default_values() | flatten(folder.config()) | folder.fingerprints()
    history = shown_metrics(read_history(metrics_file(folder.path)), config)
    steps = [line["step"] for line in history if line["step"]]
    shown = [steps[0], steps[len(steps) // 2], steps[-1]] if steps else []
    samples = {step: _first_groups(read_lines(samples_file(folder.home, step))) for step in shown}
    changes = _changes(run)
    config["(changes on the way)"] = "; ".join(change.describe() for change in changes) or None
    config["(Python)"] = run.get("python")
    code = json.dumps([run.get("plug_ins"), run.get("rewards")], sort_keys=True)
    held_out = run.get("held_out") or _held_out_settings(config)
    # A schedule that decays ends with the last step, so `steps` is then a part of the method.
    decay_steps = None if config["optimizer.schedule"] == "constant" else config["steps"]
    return Record(
        name=name,
        config=config,
        history=history,
        samples=samples,
        is_float32=_compute_dtype(run, config, history) == "float32",
        experiment=json.dumps([folder.experiment(), code, changes, held_out, decay_steps]),
        origin=run.get("origin") or {},
        changes=changes,
        code=code,
        python=run.get("python", ""),
        held_out=held_out,
    )


def _changes(run: Mapping[str, Any]) -> tuple[Change, ...]:
    """Returns the changes that run.json records, in the order of their steps."""
    changes = [
        Change(change["step"], tuple(sorted(change["changed"])))
        for change in run.get("changes") or ()
    ]
    best_since = run.get("best_since", 0)
    if best_since and best_since not in (change.step for change in changes):
        changes.append(Change(best_since, (_UNNAMED_CHANGE,)))
    return tuple(sorted(changes))


def _held_out_settings(config: Mapping[str, Any]) -> str:
    """Stands in for the fingerprint of the held-out rows, which a folder of format 1 lacks."""
    names = [name for name in config if name.startswith(("eval.", "data.eval"))]
    return json.dumps({name: config[name] for name in sorted(names) if name != "eval.every"})


def _compute_dtype(
    run: Mapping[str, Any], config: Mapping[str, Any], history: list[Metrics]
) -> str:
    dtype = run.get("compute_dtype") or config["model.dtype"]
    if dtype != "auto":
        return dtype
    # An older run doesn't say what "auto" came to, but its first step shows it.
    first_gap = next((line["logprob_gap"] for line in history if line.get("logprob_gap")), 1)
    return "float32" if first_gap < _LEAST_BFLOAT16_GAP else "bfloat16"


def _first_groups(samples: list[Metrics]) -> list[Metrics]:
    shown = list(dict.fromkeys(sample["group"] for sample in samples))[:SAMPLED_GROUPS]
    return [sample for sample in samples if sample["group"] in shown]


# Runs that differ only in their seed, taken together.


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


def group_into_sweeps(records: Sequence[Record]) -> list[Sweep]:
    alike = defaultdict(list)
    for record in records:
        alike[record.experiment].append(record)
    return list(map(Sweep, alike.values()))


def differences(sweeps: Sequence[Sweep]) -> dict[str, list[list[Any]]]:
    """Each sweep's values of the fields in which any differ."""
    fields = dict.fromkeys(name for sweep in sweeps for name in sweep.runs[0].config)
    table = {name: [sweep.values(name) for sweep in sweeps] for name in fields if name != "workdir"}
    return {name: row for name, row in table.items() if any(value != row[0] for value in row)}
