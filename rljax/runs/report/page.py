"""Puts the report together, and writes it."""

import base64
import json
import re
from collections.abc import Sequence
from typing import Any

import jinja2

from rljax.errors import RljaxError
from rljax.runs.report import charts, health, labels, records, scores, sweeps
from rljax.storage import locations

_BEHIND = (
    "A seed is behind: its sweep's curves end where it does, and the scores are each seed's last. "
    "Resume it, or leave it out."
)
_OTHER_HELD_OUT = (
    "Other held-out rows: these runs differ in their held-out rows or in how those are sampled, "
    "so held-out scores compare only on a set that they share, sampled alike."
)
_OTHER_PYTHON = (
    "Another Python: the digests of rewards and plug-ins don't compare across versions of Python, "
    "so runs that may have the same code are kept apart."
)


def write(runs: Sequence[str], output: str | None = None) -> str:
    """Returns the page's path, which is report.html in the first run's folder by default."""
    found = [records.read(run) for run in dict.fromkeys(runs)]
    path = locations.locate(output) if output else locations.locate(runs[0]) / "report.html"
    if path.suffix != ".html":
        raise RljaxError(f"{output} doesn't end in .html. Name the page itself.")
    try:
        # A JSON file can hold half of a surrogate pair, and UTF-8 can't.
        path.write_bytes(_render(found).encode(errors="backslashreplace"))
    except OSError as error:
        raise RljaxError(f"Can't write {path} ({error}). Name another with --output.") from error
    return str(path)


def _render(found: Sequence[records.Record]) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("rljax.runs.report", "."), autoescape=True
    )
    environment.filters |= {"text": _text, "number": _number}
    grouped = sweeps.of(found)
    return environment.get_template("page.html").render(
        runs=found,
        sweeps=grouped,
        names=labels.of(grouped),
        colour=charts.colour,
        scores=scores.table(grouped),
        warnings=[*_comparison_warnings(grouped), *_health_warnings(grouped)],
        differences=sweeps.differences(grouped),
        charts=[(title, base64.b64encode(image).decode()) for title, image in charts.of(grouped)],
    )


def _comparison_warnings(grouped: Sequence[sweeps.Sweep]) -> list[tuple[str, list[str]]]:
    """Returns the warnings that curves or scores don't compare, each with its runs."""
    warnings = []
    for sweep in grouped:
        if sweep.changes:
            changes = "; ".join(change.describe() for change in sweep.changes)
            text = f"The method changed on the way: {changes}. A vertical line marks each change."
            warnings.append((text, [run.name for run in sweep.runs]))
    evaluated = [run for sweep in grouped for run in sweep.runs if run.last_evaluation()]
    if len({run.held_out for run in evaluated}) > 1:
        warnings.append((_OTHER_HELD_OUT, [run.name for run in evaluated]))
    runs = [run for sweep in grouped for run in sweep.runs if run.python]
    if len({run.python for run in runs}) > 1 and len({run.code for run in runs}) > 1:
        warnings.append((_OTHER_PYTHON, [run.name for run in runs]))
    return warnings


def _health_warnings(grouped: Sequence[sweeps.Sweep]) -> list[tuple[str, list[str]]]:
    """Returns each diagnosis once, with the first run's figures, and all the runs that have it."""
    kinds: dict[str, tuple[str, list[str]]] = {}
    for sweep in grouped:
        ends = [run.history[-1]["step"] if run.history else 0 for run in sweep.runs]
        for run, end in zip(sweep.runs, ends, strict=True):
            texts = [*health.warnings(run), *[_BEHIND] * (end < max(ends))]
            for text in texts:
                diagnosis = re.sub(r"\d[\d.e+-]*", "", text)
                kinds.setdefault(diagnosis, (text, []))[1].append(run.name)
    return list(kinds.values())


def _text(value: Any) -> str:
    if (
        isinstance(value, list)
        and value
        and all(isinstance(x, dict) and "role" in x for x in value)
    ):
        return "\n".join(f"{message['role']}: {message['content']}" for message in value)
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _number(value: float | None) -> str:
    return "missing" if value is None else f"{value:.3g}"
