"""`rljax report`: one HTML page that shows and compares runs.

This file fills the template report.html with a table of final scores and with charts. `report_data`
reads the runs' folders, and `alarms` diagnoses each run. A sweep is a set of runs that differ only
in their seed. In the charts, each sweep has a colour and each metric a line style.
"""

import base64
import hashlib
import io
import json
import re
from collections.abc import Iterator, Sequence
from typing import Any, Literal, NamedTuple

import jinja2
from matplotlib import colormaps, colors, ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from rljax.checkpoints import files
from rljax.config.fields import PLUG_IN_FIELDS
from rljax.errors import RljaxError, python_placeholder
from rljax.plugins import is_accuracy_or_pass_at_k
from rljax.training import alarms, report_data
from rljax.training.report_data import RunRecord, Spread, Sweep, metric_names

# The columns of the table of final scores, in order: a pattern of metric names, and its heading.
_SCORE_COLUMNS = {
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

# How a saved config shows an object that was passed in from Python, such as a plug-in.
_PYTHON_OBJECT = re.compile(python_placeholder("(.*)"), re.DOTALL)
_LONGEST_OBJECT_IN_LABEL = 80

_SEED_IS_BEHIND = (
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

Chart = tuple[str, bytes]  # A title and an SVG file.

# Each chart's title, and its metrics with their labels in the legend.
_CHARTS = {
    "Training accuracy": {"accuracy": ""},
    "Reward": {"reward": ""},
    "Loss": {"loss": "training", "eval_loss": "held out"},
    "Response length, tokens": {"response_length": ""},
    "Turns and calls in an episode": {"turns": "turns", "calls": "calls"},
    "Failed calls, and episodes at the turn limit": {
        "failed_calls": "calls",
        "turn_limit_fraction": "episodes",
    },
    "Tokens from tools in an episode": {"tool_tokens": ""},
    "Waiting for tools, seconds": {"tool_seconds": "an episode", "waiting_seconds": "the engine"},
    "Entropy per token": {"entropy": ""},
    "KL to the starting model": {"kl": ""},
    "KL to the teacher": {"teacher_kl": "training", "eval_teacher_kl": "held out"},
    "Value loss": {"value_loss": ""},
    "Explained variance": {"explained_variance": ""},
    "Gradient norm": {"grad_norm": "policy", "critic_grad_norm": "critic"},
    "Learning rate": {"learning_rate": ""},
    "Clipping, share of tokens": {"clip_high_fraction": "upper", "clip_low_fraction": "lower"},
    "Flat and truncated shares": {"flat_fraction": "groups", "truncated_fraction": "responses"},
    "Bubble, share of slots idle": {"bubble_ratio": ""},
    "Time by phase, seconds": {
        "rollout_seconds": "rollout",
        "update_seconds": "update",
        "reward_seconds": "reward",
    },
    "Waiting for the other side, seconds": {
        "learner_wait_seconds": "learner",
        "sampler_wait_seconds": "sampler",
    },
    "Largest sampler-learner gap": {"logprob_gap": ""},
}
_LINE_STYLES: tuple[Literal["-", "--", ":"], ...] = ("-", "--", ":")
_MOST_MARKERS = 20  # A curve of more points is drawn as a plain line.
_COLOURS = [*colormaps["tab10"](range(10)), *colormaps["tab20b"](range(20))]


class _Warning(NamedTuple):
    text: str
    run_names: list[str]


def write_report(runs: Sequence[str], output: str | None = None) -> str:
    """Writes the report on the runs in these folders, and returns the page's path.

    By default the page is report.html in the first run's folder.
    """
    records = [report_data.read_run(run) for run in dict.fromkeys(runs)]
    path = files.locate(output) if output else files.locate(runs[0]) / "report.html"
    if path.suffix != ".html":
        raise RljaxError(f"{output} doesn't end in .html. Name the page itself.")
    try:
        # A JSON file can hold half of a surrogate pair, and UTF-8 can't.
        path.write_bytes(render(records).encode(errors="backslashreplace"))
    except OSError as error:
        raise RljaxError(f"Can't write {path} ({error}). Name another with --output.") from error
    return str(path)


def render(runs: Sequence[RunRecord]) -> str:
    """Returns the page's HTML, with the charts embedded in it."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("rljax.training", "."), autoescape=True
    )
    environment.filters |= {"text": _format_value, "number": _format_number}
    sweeps = report_data.group_into_sweeps(runs)
    score_headings, score_rows = score_table(sweeps)
    return environment.get_template("report.html").render(
        runs=runs,
        sweeps=sweeps,
        labels=_sweep_labels(sweeps),
        colour=colour,
        score_headings=score_headings,
        score_rows=score_rows,
        warnings=[*_comparison_warnings(sweeps), *_health_warnings(sweeps)],
        differences=report_data.config_differences(sweeps),
        charts=[(title, base64.b64encode(svg).decode()) for title, svg in draw_charts(sweeps)],
    )


def _format_value(value: Any) -> str:
    """Returns a text as it is, a conversation as a line for each message, or else JSON."""
    if isinstance(value, str):
        return value
    if isinstance(value, list) and value and all(map(_is_message, value)):
        return "\n".join(f"{message['role']}: {message['content']}" for message in value)
    return json.dumps(value, ensure_ascii=False)


def _is_message(value: Any) -> bool:
    return isinstance(value, dict) and "role" in value


def _format_number(value: float | None) -> str:
    return "missing" if value is None else f"{value:.3g}"


def score_table(sweeps: Sequence[Sweep]) -> tuple[list[str], list[list[str]]]:
    """Returns the headings of the table of final scores, and a row for each sweep."""
    metrics = report_data.metric_names(sweeps)
    headings = {}
    for pattern, heading in _SCORE_COLUMNS.items():
        for metric in metrics:
            match = re.fullmatch(pattern, metric)
            if match and any(sweep.final(metric) for sweep in sweeps):
                headings[metric] = match.expand(heading)
    rows = [[_format_final_score(sweep, metric) for metric in headings] for sweep in sweeps]
    return list(headings.values()), rows


def _format_final_score(sweep: Sweep, metric: str) -> str:
    """Returns a text such as "41.0 ± 2.5%", or "41.0% (37.9% to 44.1%)" for a single seed."""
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
    low = sweep.runs[0].series(f"{metric}_low").get(steps[0])
    high = sweep.runs[0].series(f"{metric}_high").get(steps[0])
    if spread.std is None and low is not None and high is not None:
        text += f" ({low:.1%} to {high:.1%})"
    if steps != [sweep.last_step]:
        text += ", at step " + " and ".join(str(sweep.steps_before + step) for step in steps)
    return text


def _sweep_labels(sweeps: Sequence[Sweep]) -> list[str]:
    """Returns a label for each sweep: its folders, and any difference that their names may hide."""
    differing_fields = list(report_data.config_differences(sweeps))
    labels = []
    for sweep in sweeps:
        other_runs = [run for other in sweeps if other is not sweep for run in other.runs]
        label = _folder_names(sweep, other_runs)
        if notes := list(_label_notes(sweep.runs[0], other_runs, differing_fields)):
            label += f" ({'; '.join(notes)})"
        labels.append(label)
    return labels


def _folder_names(sweep: Sweep, other_runs: Sequence[RunRecord]) -> str:
    """Returns the sweep's glob, or a list of its runs if the glob would match another run."""
    pattern = ".*".join(map(re.escape, sweep.name.split("*")))
    if sweep.name.strip("*") and not any(re.fullmatch(pattern, run.name) for run in other_runs):
        return sweep.name
    return ", ".join(run.name for run in sweep.runs)


def _label_notes(
    run: RunRecord, other_runs: Sequence[RunRecord], differing_fields: Sequence[str]
) -> Iterator[str]:
    """Yields what sets a run apart: its Python objects, its code, or changes made on a resume."""
    for field in differing_fields:
        if match := _PYTHON_OBJECT.fullmatch(str(run.config.get(field))):
            text = match[1]
            is_long = len(text) > _LONGEST_OBJECT_IN_LABEL
            yield f"{text[:_LONGEST_OBJECT_IN_LABEL]}…" if is_long else text
    # Where the configs name the same rewards and plug-ins, only the digests tell runs apart.
    with_other_code = [
        other
        for other in other_runs
        if other.code != run.code and _function_names(other) == _function_names(run)
    ]
    if any(other.python == run.python for other in with_other_code):
        yield f"code {hashlib.sha256(run.code.encode()).hexdigest()[:6]}"
    if any(other.python != run.python for other in with_other_code):
        yield f"under {run.python or 'an unknown Python'}"
    if run.changes:
        steps = dict.fromkeys(str(change.step) for change in run.changes)
        yield f"changed after step {' and '.join(steps)}"


def _function_names(run: RunRecord) -> list[object]:
    """Returns the values of the config fields that name a run's rewards and plug-ins."""
    return [run.config.get(field) for field in (*PLUG_IN_FIELDS.values(), "rewards")]


def _comparison_warnings(sweeps: Sequence[Sweep]) -> list[_Warning]:
    """Returns the warnings that some curves or scores can't be compared."""
    warnings = []
    for sweep in sweeps:
        if sweep.changes:
            changes = "; ".join(change.describe() for change in sweep.changes)
            text = f"The method changed on the way: {changes}. A vertical line marks each change."
            warnings.append(_Warning(text, [run.name for run in sweep.runs]))
    runs = [run for sweep in sweeps for run in sweep.runs]
    evaluated = [run for run in runs if run.last_evaluation()]
    if len({run.held_out for run in evaluated}) > 1:
        warnings.append(_Warning(_OTHER_HELD_OUT, [run.name for run in evaluated]))
    versioned = [run for run in runs if run.python]
    if len({run.python for run in versioned}) > 1 and len({run.code for run in versioned}) > 1:
        warnings.append(_Warning(_OTHER_PYTHON, [run.name for run in versioned]))
    return warnings


def _health_warnings(sweeps: Sequence[Sweep]) -> list[_Warning]:
    """Returns each diagnosis once, with the first run's figures, and all the runs that have it."""
    by_diagnosis: dict[str, _Warning] = {}
    for sweep in sweeps:
        furthest_step = max(run.last_step for run in sweep.runs)
        for run in sweep.runs:
            texts = list(alarms.report_warnings(run))
            if run.last_step < furthest_step:
                texts.append(_SEED_IS_BEHIND)
            for text in texts:
                without_figures = re.sub(r"\d[\d.e+-]*", "", text)
                warning = by_diagnosis.setdefault(without_figures, _Warning(text, []))
                warning.run_names.append(run.name)
    return list(by_diagnosis.values())


def draw_charts(sweeps: Sequence[Sweep]) -> Iterator[Chart]:
    """Yields each chart that has something to show, starting with the held-out scores."""
    logged = metric_names(sweeps)
    yield from _held_out_charts(sweeps, logged)
    yield from _pass_at_k_charts(sweeps, logged)
    charts = dict(_CHARTS)
    for metric in logged:
        if match := re.fullmatch(r"(.+/|)rewards/(.+)", metric):
            prefix, reward = match.groups()
            held_out = f"{prefix}eval_rewards/{reward}"
            charts[f"Reward: {prefix}{reward}"] = {metric: "training", held_out: "held out"}
    for sweep in sweeps:
        for run in sweep.runs:
            charts |= {metric: {metric: ""} for metric in run.custom_metrics}
    for title, labels in charts.items():
        if shown := {metric: label for metric, label in labels.items() if metric in logged}:
            yield title, _plot_by_step(sweeps, shown)


def colour(sweep_index: int) -> str:
    """Returns a sweep's colour, as "#rrggbb"."""
    return colors.to_hex(_COLOURS[sweep_index % len(_COLOURS)])


def _held_out_charts(sweeps: Sequence[Sweep], logged: list[str]) -> Iterator[Chart]:
    """Yields the accuracy, the reward and the loss on each task and held-out set."""
    for score in ("accuracy", "reward", "loss"):
        for metric in logged:
            match = re.fullmatch(rf"(.+/|)eval_{score}", metric)
            # The loss over all the held-out rows is drawn beside the training loss.
            if match and metric != "eval_loss" and any(sweep.series(metric) for sweep in sweeps):
                yield _title(f"Held-out {score}", match[1]), _plot_by_step(sweeps, {metric: ""})


def _pass_at_k_charts(sweeps: Sequence[Sweep], logged: list[str]) -> Iterator[Chart]:
    """Yields two charts for each held-out set: one k by step, and the last evaluation by k."""
    runs = [run for sweep in sweeps for run in sweep.runs]
    sample_counts = {int(count) for run in runs for count in run.series("eval_k").values()}
    fewest_samples = min(sample_counts - {1}, default=1)
    if len(sample_counts) == 1:
        curve_k = fewest_samples
        curve_metric = "eval_pass_at_k"
    else:
        # A curve must have the same k throughout, so it takes a power of two that all have.
        curve_k = 2 ** (fewest_samples.bit_length() - 1)
        curve_metric = f"eval_pass_at_{curve_k}"

    ks_by_prefix: dict[str, list[int]] = {}
    for metric in logged:
        if match := re.fullmatch(r"(.+/|)eval_pass_at_(k|\d+)", metric):
            prefix, k = match.groups()
            ks = ks_by_prefix.setdefault(prefix, [])
            if k != "k":
                ks.append(int(k))
    for prefix, ks in ks_by_prefix.items():
        if curve_k > 1 and prefix + curve_metric in logged:
            title = _title(f"Held-out pass@{curve_k}", prefix)
            yield title, _plot_by_step(sweeps, {prefix + curve_metric: ""})
        if len(ks) > 1:
            yield _title("Final held-out pass@k", prefix), _plot_by_k(sweeps, prefix, sorted(ks))


def _title(subject: str, prefix: str) -> str:
    return f"{subject}: {prefix.removesuffix('/')}" if prefix else subject


def _plot_by_step(sweeps: Sequence[Sweep], labels: dict[str, str]) -> bytes:
    """Plots the metrics that `labels` names, with a vertical line where a run's method changed."""
    figure, axes = _new_figure("step")
    styles = _LINE_STYLES[: len(labels)]
    for index, sweep in enumerate(sweeps):
        for metric, style in zip(labels, styles, strict=True):
            series = sweep.series(metric)
            points = {sweep.steps_before + step: spread for step, spread in series.items()}
            _draw_curve(axes, points, colour(index), style)
        for change in sweep.changes:
            step = sweep.steps_before + change.step
            axes.axvline(step, color=colour(index), linestyle=":", linewidth=1)
    if len(labels) > 1:
        handles = [Line2D([], [], linestyle=style, color="grey") for style in styles]
        figure.legend(handles, labels.values(), loc="outside upper right", ncols=3, frameon=False)
    axes.xaxis.set_major_locator(ticker.MaxNLocator("auto", integer=True))
    return _as_svg(figure)


def _plot_by_k(sweeps: Sequence[Sweep], prefix: str, ks: list[int]) -> bytes:
    """Plots the last evaluation's pass@k against k."""
    figure, axes = _new_figure("k")
    for index, sweep in enumerate(sweeps):
        points = {}
        for k in ks:
            if final := sweep.final(f"{prefix}eval_pass_at_{k}"):
                _, points[k] = final
        _draw_curve(axes, points, colour(index), "-")
    axes.set_xscale("log", base=2)
    axes.set_xticks(ks, list(map(str, ks)))
    return _as_svg(figure)


def _new_figure(x_label: str) -> tuple[Figure, Axes]:
    figure = Figure(figsize=(4.2, 2.6), layout="constrained")
    axes = figure.subplots()
    axes.set_xlabel(x_label)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.2)
    return figure, axes


def _draw_curve(axes: Axes, points: dict[int, Spread], line_colour: str, style: str) -> None:
    """Draws the mean over the seeds, in a band from the lowest seed to the highest."""
    spreads = points.values()
    marker = "." if len(points) <= _MOST_MARKERS else ""
    means = [spread.mean for spread in spreads]
    axes.plot(list(points), means, linestyle=style, marker=marker, color=line_colour)
    if any(spread.std for spread in spreads):
        lows = [spread.low for spread in spreads]
        highs = [spread.high for spread in spreads]
        axes.fill_between(list(points), lows, highs, color=line_colour, alpha=0.15, linewidth=0)


def _as_svg(figure: Figure) -> bytes:
    svg = io.BytesIO()
    figure.savefig(svg, format="svg")
    return svg.getvalue()
