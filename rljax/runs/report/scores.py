"""The report's table of final scores."""

import re
from collections.abc import Sequence

from rljax.metric_names import is_accuracy_or_pass_at_k
from rljax.runs.report.charts import metric_names
from rljax.runs.report.sweeps import Sweep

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


def table(sweeps: Sequence[Sweep]) -> tuple[list[str], list[list[str]]]:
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
