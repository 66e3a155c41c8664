"""What a report reads from a run's folder. The run may still be going."""

import json
from collections.abc import Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

from rljax import metric_names
from rljax.config.annotations import flatten
from rljax.runs.logs import metrics_file, read_history, samples_file
from rljax.runs.metrics import Metrics
from rljax.runs.report import shown_metrics
from rljax.runs.samples import SAMPLED_GROUPS
from rljax.storage.files import read_lines
from rljax.storage.run_folder import RunFolder, default_values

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
        return [name for name in names if not metric_names.is_own(name, tasks)]

    def series(self, metric: str) -> dict[int, float]:
        """Returns the metric's value at each step where it is defined."""
        return {m["step"]: m[metric] for m in self.history if m.get(metric) is not None}

    def last_evaluation(self) -> Metrics:
        """Returns the last line that has held-out metrics, or an empty one."""
        evaluations = (
            line for line in reversed(self.history) if any(map(metric_names.is_held_out, line))
        )
        return next(evaluations, {})

    def final(self, metric: str) -> tuple[int, float] | None:
        """Returns the step and the value of the metric's last measurement.

        A held-out metric comes from the last evaluation alone: earlier ones may be of other rows.
        """
        if not metric_names.is_held_out(metric):
            return max(self.series(metric).items(), default=None)
        line = self.last_evaluation()
        return None if line.get(metric) is None else (line["step"], line[metric])


def read(name: str) -> Record:
    folder = RunFolder(name)
    run = folder.record()
    config = default_values() | flatten(folder.config()) | folder.fingerprints()
    history = shown_metrics.of(read_history(metrics_file(folder.path)), config)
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
