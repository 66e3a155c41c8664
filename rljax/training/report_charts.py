"""The report's charts, as SVG. A sweep has a colour, and each of a chart's metrics a line style."""

import io
import re
from collections.abc import Iterator, Sequence
from typing import Literal

from matplotlib import colormaps, colors, ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from rljax.training.report_data import Spread, Sweep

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
    "Time by phase, seconds": {f"{n}_seconds": n for n in ("rollout", "update", "reward")},
    "Largest sampler-learner gap": {"logprob_gap": ""},
}
_STYLES: tuple[Literal["-", "--", ":"], ...] = ("-", "--", ":")
_MOST_MARKERS = 20
_COLOURS = [*colormaps["tab10"](range(10)), *colormaps["tab20b"](range(20))]


def colour(index: int) -> str:
    return colors.to_hex(_COLOURS[index % len(_COLOURS)])


def metric_names(sweeps: Sequence[Sweep]) -> list[str]:
    lines = (line for sweep in sweeps for run in sweep.runs for line in run.history)
    return list(dict.fromkeys(name for line in lines for name, x in line.items() if x is not None))


def of(sweeps: Sequence[Sweep]) -> Iterator[tuple[str, bytes]]:
    """Each chart that has something to show, with its title."""
    names = metric_names(sweeps)
    yield from _held_out_charts(sweeps, names)
    yield from _pass_at_k_charts(sweeps, names)
    charts = dict(_CHARTS)
    for name in names:
        if found := re.fullmatch(r"(.+/)?rewards/(.+)", name):
            held_out = f"{found[1] or ''}eval_rewards/{found[2]}"
            charts[f"Reward: {found[1] or ''}{found[2]}"] = {name: "training", held_out: "held out"}
    charts |= {x: {x: ""} for sweep in sweeps for run in sweep.runs for x in run.users_metrics}
    for title, metrics in charts.items():
        if logged := {name: label for name, label in metrics.items() if name in names}:
            yield title, _by_step(sweeps, logged)


def _held_out_charts(sweeps: Sequence[Sweep], names: list[str]) -> Iterator[tuple[str, bytes]]:
    for score in ("accuracy", "reward", "loss"):
        for name in names:
            found = re.fullmatch(rf"(.+/|)eval_{score}", name)
            # The loss over all the held-out rows is drawn beside the training loss.
            if found and name != "eval_loss" and any(sweep.series(name) for sweep in sweeps):
                yield _titled(f"Held-out {score}", found[1]), _by_step(sweeps, {name: ""})


def _pass_at_k_charts(sweeps: Sequence[Sweep], names: list[str]) -> Iterator[tuple[str, bytes]]:
    """Yields two charts for each held-out set: one k by step, and the last evaluation by k."""
    runs = [run for sweep in sweeps for run in sweep.runs]
    sample_counts = {int(count) for run in runs for count in run.series("eval_k").values()}
    fewest = min(sample_counts - {1}, default=1)
    # A curve is of one k. Where the number of samples varies, it is a power of two that all have.
    curve_k = fewest if len(sample_counts) == 1 else 2 ** (fewest.bit_length() - 1)
    curve = "eval_pass_at_k" if len(sample_counts) == 1 else f"eval_pass_at_{curve_k}"
    ks_by_set: dict[str, list[int]] = {}
    for name in names:
        if found := re.fullmatch(r"(.+/|)eval_pass_at_(k|\d+)", name):
            ks = ks_by_set.setdefault(found[1], [])
            if found[2] != "k":
                ks.append(int(found[2]))
    for prefix, ks in ks_by_set.items():
        if curve_k > 1 and prefix + curve in names:
            title = _titled(f"Held-out pass@{curve_k}", prefix)
            yield title, _by_step(sweeps, {prefix + curve: ""})
        if len(ks) > 1:
            yield _titled("Final held-out pass@k", prefix), _by_k(sweeps, prefix, sorted(ks))


def _titled(title: str, prefix: str) -> str:
    return f"{title}: {prefix.removesuffix('/')}" if prefix else title


def _by_step(sweeps: Sequence[Sweep], metrics: dict[str, str]) -> bytes:
    figure, axes = _new("step")
    for index, sweep in enumerate(sweeps):
        for metric, style in zip(metrics, _STYLES, strict=False):
            series = {sweep.steps_before + step: x for step, x in sweep.series(metric).items()}
            _line(axes, series, index, style)
        for change in sweep.changes:
            step = sweep.steps_before + change.step
            axes.axvline(step, color=colour(index), linestyle=":", linewidth=1)
    if len(metrics) > 1:
        keys = [Line2D([], [], linestyle=style, color="grey") for style in _STYLES[: len(metrics)]]
        figure.legend(keys, metrics.values(), loc="outside upper right", ncols=3, frameon=False)
    axes.xaxis.set_major_locator(ticker.MaxNLocator("auto", integer=True))
    return _as_svg(figure)


def _by_k(sweeps: Sequence[Sweep], prefix: str, ks: list[int]) -> bytes:
    figure, axes = _new("k")
    for index, sweep in enumerate(sweeps):
        finals = {k: sweep.final(f"{prefix}eval_pass_at_{k}") for k in ks}
        _line(axes, {k: final[1] for k, final in finals.items() if final}, index, "-")
    axes.set_xscale("log", base=2)
    axes.set_xticks(ks, list(map(str, ks)))
    return _as_svg(figure)


def _new(label: str) -> tuple[Figure, Axes]:
    figure = Figure(figsize=(4.2, 2.6), layout="constrained")
    axes = figure.subplots()
    axes.set_xlabel(label)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.2)
    return figure, axes


def _line(axes: Axes, series: dict[int, Spread], index: int, style: str) -> None:
    marker = "." if len(series) <= _MOST_MARKERS else ""
    means = [x.mean for x in series.values()]
    axes.plot(list(series), means, linestyle=style, marker=marker, color=colour(index))
    if any(x.std for x in series.values()):
        low, high = [x.low for x in series.values()], [x.high for x in series.values()]
        axes.fill_between(list(series), low, high, color=colour(index), alpha=0.15, linewidth=0)


def _as_svg(figure: Figure) -> bytes:
    figure.savefig(image := io.BytesIO(), format="svg")
    return image.getvalue()
