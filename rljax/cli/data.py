"""`rljax data profile` and `rljax data clean`. Neither overwrites any file."""

import dataclasses
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from rljax.checkpoints import saved_config
from rljax.checkpoints.files import check_is_new, write_lines
from rljax.checkpoints.model_source import ModelSource
from rljax.config.fields import Config
from rljax.data import cleaning, sources
from rljax.data.row_maker import for_saving
from rljax.data.rows import Columns, Row
from rljax.devices import process
from rljax.errors import RljaxError
from rljax.tasks import local_graders
from rljax.tasks.loading import load_tasks
from rljax.training import evaluation
from rljax.training.progress import Display


def profile(model: str, source: str, output: Path, config: Config) -> str:
    check_is_new(output)
    process.set_up_jax()
    rows = _profiled(model, _load(source, config), config)
    _write(output, rows)
    solved = sum(row["reference_length"] is not None for row in rows)
    return f"Wrote {len(rows)} rows to {output}. The model solved {solved} of them at least once."


def clean(
    source: str,
    output: Path,
    config: Config,
    *,
    solver: str | None,
    voters: Sequence[str],
    max_answer_chars: int,
) -> str:
    check_is_new(output)
    process.set_up_jax()
    rejects = output.with_name(f"{output.name.removesuffix('.jsonl')}.dropped.jsonl")
    check_is_new(rejects)
    if len(set(voters)) == 1:
        raise RljaxError(
            "One model can't outvote a reference. Give --voter two or more different ones."
        )
    rows, voting = _load(source, config), []
    for voter in voters:
        model, _, url = voter.partition("@http")
        changes = {
            "model": model,
            "url": url and f"http{url}",
            "max_tokens": config.rollout.max_new_tokens,
        }
        settings = dataclasses.replace(config.judge, **changes)  # type: ignore[arg-type]
        voting.append(local_graders.local_judge_from_config(settings, config.model.kernels))

    def pass_rates(left: list[Row]) -> list[float | None]:
        return [row["pass_rate"] for row in _profiled(str(solver), left, config)]

    kept, dropped = cleaning.clean(
        rows,
        max_answer_chars=max_answer_chars,
        judge=local_graders.local_judge_from_config(config.judge, config.model.kernels)
        if config.judge.model
        else None,
        pass_rates=pass_rates if solver else None,
        voters=voting,
    )
    _write(rejects, dropped)
    _write(output, kept)
    lines = [f"Kept {len(kept)} of {len(rows)} rows in {output}. The others are in {rejects}."]
    lines += [
        f"  {n} × {why}" for why, n in Counter(row["dropped_reason"] for row in dropped).items()
    ]
    lines += ["Not checked, without --solver: questions that are too easy."] * (not solver)
    lines += ["Not checked, without --voter: references that are wrong."] * (not voters)
    return "\n".join(lines)


def _load(source: str, config: Config) -> list[Row]:
    # Cleaning drops a row whose answer is none of its options, and profiling refuses it later.
    loaded = sources.read(source, Columns.of(config.data))
    loaded = loaded.refusing(["unseen column", "doubtful reading"])
    for warning in loaded.warnings:
        Display(stderr=True).warn(warning)
    return loaded.rows


def _profiled(model: str, rows: list[Row], config: Config) -> list[Row]:
    """Both columns are None for a prompt that is too long to sample, or that got no score."""
    # The rows have been read once, and their decimal commas are points by now.
    data = dataclasses.replace(
        config.data, prompt_column="prompt", answer_column="", supervised=False, decimal_comma=False
    )
    config = saved_config.inheriting(dataclasses.replace(config, data=data), model)[0]
    (task,) = load_tasks(config, eval_data=list(map(for_saving, rows)), training=False)
    others = {x.name for i, x in enumerate(task.rewards) if i not in task.main_candidates}
    task = dataclasses.replace(task, unevaluated=task.unevaluated | others)
    profiled = [row | {"pass_rate": None, "reference_length": None} for row in rows]
    for scored in evaluation.sample_model(ModelSource(model, None, config), [task]):
        if np.isnan(scored.main_scores).all():
            continue
        right = task.is_right(scored.main_scores)
        lengths = [
            r.length for r, is_right in zip(scored.group.responses, right, strict=True) if is_right
        ]
        profiled[scored.group.prompt.row].update(
            pass_rate=float(right.mean()),
            reference_length=sum(lengths) / len(lengths) if lengths else None,
        )
    return profiled


def _write(path: Path, rows: Sequence[Row]) -> None:
    write_lines(path, list(map(for_saving, rows)))
