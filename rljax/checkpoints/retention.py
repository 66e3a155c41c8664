"""Decides which checkpoints a run keeps, and removes the others.

A checkpoint is removed for two reasons only: newer ones have filled the `checkpoint.keep` places,
or a better one has replaced it as the best. Resuming with other settings, such as a lower
`checkpoint.keep`, must not remove any. So before a run takes up new settings, the checkpoints that
the old settings were keeping go into kept.json, for good.
Orbax's preservation policies have no such memory: they apply the present settings to every step.

A save calls `before_saving`, then `Checkpoints.save_policy`, then `prune`.
"""

import json
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from rljax.checkpoints.files import read_lines, replace_file
from rljax.checkpoints.run_folder import RunFolder
from rljax.config.fields import CheckpointConfig
from rljax.errors import RljaxError

NO_STEP = -1


def before_saving(
    folder: RunFolder, step: int, config: CheckpointConfig, best: int = NO_STEP
) -> None:
    """Records in kept.json which steps are kept for good, `step` included, and which is the best.

    That comes before the save, so that no kill leaves a checkpoint unrecorded.
    """
    folder.checkpoints.wait()
    saved_steps = folder.checkpoints.steps()
    record = _read_kept(folder)
    kept = set(record["steps"] if record else saved_steps)
    kept.update(filter(config.is_permanent, [*saved_steps, step]))
    _write_kept(folder, kept, best)


def prune(folder: RunFolder, config: CheckpointConfig) -> None:
    """Removes the checkpoints that are neither among the newest, nor the best, nor in kept.json.

    It waits for a background save. If that has failed, it raises the error and removes nothing.
    """
    folder.checkpoints.wait()
    record = _read_kept(folder)
    if folder.writes and record:
        older = folder.checkpoints.steps()[: -config.keep]
        folder.checkpoints.remove(set(older) - {*record["steps"], record.get("best")})


def best_step(history: Sequence[Mapping[str, Any]], since: int) -> int:
    """Returns the step after `since` with the best evaluation, or NO_STEP if there is none.

    The held-out accuracy decides, and then the reward or the loss. Of equal steps, the first wins.
    """

    def rank(line: Mapping[str, Any]) -> tuple[float, float]:
        accuracy = line.get("eval_accuracy") or 0
        if reward := line.get("eval_reward"):
            return accuracy, reward
        loss = line.get("eval_loss") or 0
        return accuracy, -loss  # A lower loss ranks higher.

    evaluated = [
        line
        for line in history
        if line["step"] > since and (line.get("eval_loss") or "eval_accuracy" in line)
    ]
    return max(evaluated, key=rank)["step"] if evaluated else NO_STEP


def carry_over(folder: RunFolder, config: CheckpointConfig, *, keeps_best: bool) -> None:
    """Adds to kept.json the checkpoints that the old settings kept and `config` would remove.

    Call it before the folder records the new settings.

    Args:
        keeps_best: whether the best checkpoint so far stays too, because later evaluations may not
            compare with its evaluation.
    """
    steps = folder.checkpoints.steps()
    if not steps:
        return
    old_config = CheckpointConfig(**folder.config()["checkpoint"])
    history = read_lines(folder.path / "metrics.jsonl")
    saved_history = [line for line in history if line.get("step", 0) <= steps[-1]]
    best = best_step(saved_history, folder.record()["best_since"])
    record = _read_kept(folder)
    kept: set[int] = set()
    if record is None or ("best" not in record and not history):
        # Nothing says why the older checkpoints are there, so they all stay.
        kept.update(steps[: -old_config.keep])
        kept.update(filter(old_config.is_permanent, steps))
    record = record or {"steps": []}
    if config.keep < old_config.keep:
        kept.update(steps[-old_config.keep :])
    if keeps_best:
        kept.add(best)
    # The two differ if metrics.jsonl has lost the best step's line.
    if record.get("best", best) != best:
        kept.add(record["best"])
    _write_kept(folder, {*record["steps"], *kept.intersection(steps)}, best)


def _read_kept(folder: RunFolder) -> dict[str, Any] | None:
    """Returns the contents of kept.json, or None if there is no such file."""
    file = folder.path / "kept.json"
    try:
        record = json.loads(file.read_text(encoding="utf-8"))
        return record | {"steps": [int(step) for step in record["steps"]]}
    except FileNotFoundError:
        return None
    except (ValueError, TypeError, KeyError) as error:
        raise RljaxError(
            f"{folder.home / 'kept.json'} doesn't list the steps to keep ({error!r}). Write it as "
            '{"steps": [20, 40]}, or remove it, which keeps all the older checkpoints.'
        ) from error


def _write_kept(folder: RunFolder, kept: Collection[int], best: int) -> None:
    record = {"steps": sorted(kept), "best": best}
    if record != _read_kept(folder):
        replace_file(folder.path / "kept.json", json.dumps(record) + "\n")
        folder.publish()
