"""Puts the report together, and writes it."""

import base64
import hashlib
import json
import re
from collections.abc import Iterator, Sequence
from statistics import fmean
from typing import Any

import jinja2

from rljax.checkpoints import files
from rljax.config.fields import ESTIMATORS, PLUG_INS
from rljax.errors import RljaxError, from_python
from rljax.plugins import is_accuracy_or_pass_at_k
from rljax.training import report_charts, report_data
from rljax.training.alarms import MANY_CUT_OFF, RECENT_STEPS, running_to_the_limit, stall_reason
from rljax.training.report_charts import metric_names
from rljax.training.report_data import Record, Sweep, differences

# The report's table of final scores.

_COLUMNS = {
    r"eval_accuracy": "held-out accuracy",
    r"(.+)/eval_accuracy": r"\1",
    r"eval_pass_at_(?!1$)(\d+)": r"pass@\1",
    r"(.+)/eval_pass_at_(?!1$)(\d+)": r"\1, pass@\2",
    r"eval_reward": "held-out reward",
    r"(.+)/eval_reward": r"\1, reward",
    r"eval_loss": "held-out loss",
    r"(.+)/eval_loss": r"\1, loss",
    r"eval_teacher_kl": "held-out KL to the teacher",
    r"eval_response_length": "held-out length",
    r"reward": "training reward",
}


def score_table(sweeps: Sequence[Sweep]) -> tuple[list[str], list[list[str]]]:
    """Returns the headings, and a row for each sweep."""
    names = metric_names(sweeps)
    columns = {
        name: found.expand(heading)
        for pattern, heading in _COLUMNS.items()
        for name in names
        if (found := re.fullmatch(pattern, name)) and any(sweep.final(name) for sweep in sweeps)
    }
    return list(columns.values()), [[_cell(sweep, name) for name in columns] for sweep in sweeps]


def _cell(sweep: Sweep, metric: str) -> str:
    final = sweep.final(metric)
    if not final:
        return "–"
    steps, spread = final
    numbers = [spread.mean] if spread.std is None else [spread.mean, spread.std]
    if is_accuracy_or_pass_at_k(metric):
        text = " ± ".join(f"{100 * number:.1f}" for number in numbers) + "%"
    else:
        digits = 1 if metric.endswith("length") else 3
        text = " ± ".join(f"{number:.{digits}f}" for number in numbers)
    ends = [sweep.runs[0].series(f"{metric}_{end}").get(steps[0]) for end in ("low", "high")]
    if spread.std is None and None not in ends:
        text += f" ({ends[0]:.1%} to {ends[1]:.1%})"
    if steps != [sweep.last_step]:
        text += ", at step " + " and ".join(str(sweep.steps_before + step) for step in steps)
    return text


# The labels that tell a report's sweeps apart.

_PYTHON_OBJECT = re.compile(from_python("(.*)"), re.DOTALL)
_LONGEST_OBJECT = 80


def sweep_labels(sweeps: Sequence[Sweep]) -> list[str]:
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


# Plain warnings about a run that looks healthy and isn't.

_ENTROPY_KEPT = 0.2
_FLAT_SHARE = 0.75
_MANY_UNSCORED = 0.1
_MOSTLY_LOOPS = 0.5
_LEAST_TREND = 0.1  # A smaller change, as a share of the first value, may be noise.
_FLOAT32_GAP = 0.01
_BFLOAT16_GAP = 0.5


def warnings_about(record: Record) -> Iterator[str]:
    for check in (_entropy_collapse, _flat_groups, _truncation, _unscored, _sampler_mismatch):
        if text := check(record):
            yield text


def _entropy_collapse(record: Record) -> str:
    start = fmean(_values(record, "entropy")[:RECENT_STEPS])
    entropy = _recent(record, "entropy")
    if entropy >= _ENTROPY_KEPT * start:
        return ""
    return (
        f"Entropy collapse: it fell from {start:.2f} to {entropy:.2f}, so the model explores "
        f"little. Lower optimizer.learning_rate{_or_set(record, 'loss.mask_mastered')}."
    )


def _flat_groups(record: Record) -> str:
    config = record.config
    estimator = config.get("advantage.estimator")
    is_users = estimator not in (None, *ESTIMATORS)
    flat_groups_can_teach = (
        estimator in ("reinforce_pp", "gae")
        or config.get("rollout.group_size") == 1
        or config.get("teacher.name")
        or (is_users and not config.get("rollout.dynamic_sampling"))
    )
    share = _recent(record, "flat_fraction")
    counted = "groups"
    if flat_groups_can_teach and record.series("signal_fraction"):
        share = 1 - _recent(record, "signal_fraction")
        counted = "responses"
    if share <= _FLAT_SHARE:
        return ""
    last = record.history[-1]
    advice = f"Raise rollout.group_size{_or_set(record, 'rollout.dynamic_sampling')}."
    if last.get("signal_fraction", 1 - last.get("flat_fraction", 0)) == 0:
        advice = f"In the last step, {stall_reason(last)}"
    return f"Flat groups: {share:.0%} of recent {counted} have no signal. {advice}"


def _truncation(record: Record) -> str:
    if paid := running_to_the_limit(record.history):
        return paid
    share = _recent(record, "truncated_fraction")
    if share <= MANY_CUT_OFF:
        return ""
    diagnosis = "."
    if trend := _trend(record, "response_length"):
        start, now = trend
        cut_off = _trend(record, "truncated_fraction")
        if now > start:
            diagnosis = f", and they have grown from {start:.0f} to {now:.0f} tokens."
        elif not cut_off or cut_off[1] < cut_off[0]:
            diagnosis = (
                f", and they have shrunk from {start:.0f} to {now:.0f} tokens, so the model may "
                "be learning to stop early."
            )
    advice = "Raise rollout.max_new_tokens."
    if _recent(record, "repeat_ratio") > _MOSTLY_LOOPS:
        advice = "Most of those cut off end in a loop, so add the reward repetition."
    return f"Truncation: {share:.0%} of recent responses are cut off{diagnosis} {advice}"


def _unscored(record: Record) -> str:
    shares = {"recent responses": _recent(record, "unscored_fraction")}
    evaluation = record.last_evaluation()
    if responses := evaluation.get("eval_prompts", 0) * evaluation.get("eval_k", 1):
        shares["the last evaluation's responses"] = evaluation.get("eval_missing", 0) / responses
    many = [f"{share:.0%} of {which}" for which, share in shares.items() if share > _MANY_UNSCORED]
    if not many:
        return ""
    return (
        f"Missing scores: {' and '.join(many)} have no main reward. Accuracy counts them as "
        "wrong, and the mean reward leaves them out. Check that function, and any judge it asks."
    )


def _sampler_mismatch(record: Record) -> str:
    gap = _recent(record, "logprob_gap")
    which = "a recent step"
    if record.config.get("rollout.keep_cache") and record.config.get("rollout.schedule") != "sync":
        gap = _values(record, "logprob_gap")[0]  # Later steps attend to the keys of older weights.
        which = "the first step"
    if gap <= (_FLOAT32_GAP if record.is_float32 else _BFLOAT16_GAP):
        return ""
    advice = "Check the engine" if record.is_float32 else "Set model.dtype to float32"
    return (
        f"Sampler mismatch: {which}'s largest gap in log-prob is about {gap:.2g}. "
        f"{advice}{_or_set(record, 'loss.importance_cap')}."
    )


def _trend(record: Record, metric: str) -> tuple[float, float] | None:
    """Returns the metric's first and recent means, if it has clearly moved and hasn't turned."""
    values = _values(record, metric)
    window = min(RECENT_STEPS, len(values) // 2)
    if window < 2:
        return None
    start = fmean(values[:window])
    before = fmean(values[-2 * window : -window])
    now = fmean(values[-window:])
    noise = _LEAST_TREND * start
    lately = (now - before, values[-1] - values[-window])
    if now > start + noise and min(lately) >= -noise:
        return start, now
    if now < start - noise and max(lately) <= _LEAST_TREND * now:
        return start, now
    return None


def _values(record: Record, metric: str) -> list[float]:
    return list(record.series(metric).values()) or [0.0]


def _recent(record: Record, metric: str) -> float:
    return fmean(_values(record, metric)[-RECENT_STEPS:])


def _or_set(record: Record, field: str) -> str:
    return "" if record.config.get(field) else f", or set {field}"


# Puts the report together, and writes it.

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
    found = [report_data.read(run) for run in dict.fromkeys(runs)]
    path = files.locate(output) if output else files.locate(runs[0]) / "report.html"
    if path.suffix != ".html":
        raise RljaxError(f"{output} doesn't end in .html. Name the page itself.")
    try:
        # A JSON file can hold half of a surrogate pair, and UTF-8 can't.
        path.write_bytes(_render(found).encode(errors="backslashreplace"))
    except OSError as error:
        raise RljaxError(f"Can't write {path} ({error}). Name another with --output.") from error
    return str(path)


def _render(found: Sequence[report_data.Record]) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("rljax.training", "."), autoescape=True
    )
    environment.filters |= {"text": _text, "number": _number}
    grouped = report_data.group_into_sweeps(found)
    return environment.get_template("report.html").render(
        runs=found,
        sweeps=grouped,
        names=sweep_labels(grouped),
        colour=report_charts.colour,
        scores=score_table(grouped),
        warnings=[*_comparison_warnings(grouped), *_health_warnings(grouped)],
        differences=report_data.differences(grouped),
        charts=[
            (title, base64.b64encode(image).decode()) for title, image in report_charts.of(grouped)
        ],
    )


def _comparison_warnings(grouped: Sequence[report_data.Sweep]) -> list[tuple[str, list[str]]]:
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


def _health_warnings(grouped: Sequence[report_data.Sweep]) -> list[tuple[str, list[str]]]:
    """Returns each diagnosis once, with the first run's figures, and all the runs that have it."""
    kinds: dict[str, tuple[str, list[str]]] = {}
    for sweep in grouped:
        ends = [run.history[-1]["step"] if run.history else 0 for run in sweep.runs]
        for run, end in zip(sweep.runs, ends, strict=True):
            texts = [*warnings_about(run), *[_BEHIND] * (end < max(ends))]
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
