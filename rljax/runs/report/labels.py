"""The labels that tell a report's sweeps apart."""

import hashlib
import re
from collections.abc import Iterator, Sequence

from rljax.config.fields import PLUG_INS
from rljax.errors import from_python
from rljax.runs.report.records import Record
from rljax.runs.report.sweeps import Sweep, differences

_PYTHON_OBJECT = re.compile(from_python("(.*)"), re.DOTALL)
_LONGEST_OBJECT = 80


def of(sweeps: Sequence[Sweep]) -> list[str]:
    """Returns a label for each sweep: its folders, and what their names can't be trusted to say."""
    fields = list(differences(sweeps))
    labels = []
    for sweep in sweeps:
        others = [run for other in sweeps if other is not sweep for run in other.runs]
        label = _folders(sweep, others)
        if notes := list(_notes(sweep.runs[0], others, fields)):
            label += f" ({'; '.join(notes)})"
        labels.append(label)
    return labels


def _folders(sweep: Sweep, others: Sequence[Record]) -> str:
    """Returns the sweep's pattern, or a list of its runs if the pattern would fit another run."""
    pattern = ".*".join(map(re.escape, sweep.name.split("*")))
    if sweep.name.strip("*") and not any(re.fullmatch(pattern, run.name) for run in others):
        return sweep.name
    return ", ".join(run.name for run in sweep.runs)


def _notes(run: Record, others: Sequence[Record], differing_fields: Sequence[str]) -> Iterator[str]:
    for field in differing_fields:
        if found := _PYTHON_OBJECT.fullmatch(str(run.config.get(field))):
            text = found[1]
            yield text if len(text) <= _LONGEST_OBJECT else f"{text[:_LONGEST_OBJECT]}…"
    # Where the configs name the same rewards and plug-ins, only the digests tell runs apart.
    namesakes = [
        other for other in others if other.code != run.code and _method(other) == _method(run)
    ]
    if any(other.python == run.python for other in namesakes):
        yield f"code {hashlib.sha256(run.code.encode()).hexdigest()[:6]}"
    if any(other.python != run.python for other in namesakes):
        yield f"under {run.python or 'an unknown Python'}"
    if run.changes:
        steps = dict.fromkeys(str(change.step) for change in run.changes)
        yield f"changed after step {' and '.join(steps)}"


def _method(run: Record) -> list[object]:
    """Returns the values of the fields that name a run's rewards and plug-ins."""
    return [run.config.get(field) for field in (*PLUG_INS.values(), "rewards")]
