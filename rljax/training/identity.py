"""Whether a run that is resumed still has its data, its held-out rows and its rewards."""

import dataclasses
import hashlib
import json
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from rljax.algorithms.loading import user_plugins
from rljax.checkpoints import saved_config
from rljax.checkpoints.files import read_lines
from rljax.checkpoints.run_folder import RunFolder, default_values
from rljax.config.conversion import flatten
from rljax.config.fields import PLUG_INS, Config, EvalConfig
from rljax.errors import from_python, is_from_python
from rljax.importing import function_name
from rljax.learner.optimizer import learning_rate
from rljax.rewards import contract
from rljax.tasks.order import Epochs, next_task
from rljax.tasks.task import Task
from rljax.training import code_digest
from rljax.training.preparation import Prepared

# Whether a run that is resumed still has its data, its held-out rows and its rewards.

_STEPS_COMPARED = 20
_AFFECT_SCORES = ("judge.model", "judge.url", "scoring.timeout", "episodes.timeout", "tasks")


def describe_run(config: Config, tasks: Sequence[Task], plug_ins: dict[str, Any]) -> dict[str, Any]:
    """What run.json keeps. `data` is of the records as given, and `rows` of how they were read."""
    sampling = dataclasses.asdict(dataclasses.replace(config.eval, every=0))
    parts = user_plugins(config, plug_ins)
    if toolboxes := tuple(task.toolbox.code for task in tasks if task.toolbox):
        parts["tools or the environment"] = toolboxes
    return {
        "data": {task.name: task.fingerprint for task in tasks if task.train},
        "rows": {task.name: _digest(task.train) for task in tasks if task.train},
        "held_out": _digest([sampling, *(row for task in tasks for row in task.eval)]),
        "python": sys.implementation.cache_tag,  # Code is compared as compiled.
        "plug_ins": {kind: _fingerprint(x) for kind, x in parts.items()},
        "rewards": {
            task.prefix(tasks) + reward.name: _fingerprint(reward.function)
            for task in tasks
            for reward in task.rewards
        },
    }


def compare(folder: RunFolder, now: dict[str, Any], prepared: Prepared) -> tuple[list[str], int]:
    """Returns warnings, and the step after which evaluations compare. Other data is refused."""
    if not (steps := folder.checkpoints.steps()):
        return [], 0
    before, warnings = folder.record(), []
    # Format 1 has only the rows as they were read.
    if before.get("rows", before["data"]) != now["rows"]:
        is_same = (
            before["data"] == now["data"] if "rows" in before else _draws_alike(folder, prepared)
        )
        if not is_same:
            raise folder.refusal(["  the rows of the training data"])
        warnings.append(
            "The training data doesn't give the same rows as when the run was last started. It "
            "goes on with today's: see them with `rljax data show`."
        )
    changes = ["The held-out rows or the settings in `eval`"] * (
        before.get("held_out", now["held_out"]) != now["held_out"]
    )
    changes += [f"The code of the reward {name!r}" for name in _edited(before, now, "rewards")]
    warnings += [
        f"The code or the arguments of the {kind} changed since the run was last started."
        for kind in _edited(before, now, "plug_ins")
    ]
    changes += _other_changes_to_evaluation(folder, now, prepared.setup.config)
    config, earlier = prepared.setup.config, folder.config()["steps"]
    if config.optimizer.schedule != "constant" and config.steps != earlier:
        was, now_at = (
            learning_rate(config.optimizer, steps[-1] + 1, n, config.idle_steps)
            for n in (earlier, config.steps)
        )
        warnings.append(
            f"The decay now ends after step {config.steps}, not {earlier}, so the next step's "
            f"learning rate is {now_at:.3g}, where it would have been {was:.3g}."
        )
    afresh = "changed since the run was last started, so its best evaluation is chosen afresh."
    warnings += [f"{change} {afresh}" for change in changes]
    return warnings, steps[-1] if changes else before.get("best_since", 0)


def changes_so_far(
    folder: RunFolder, now: dict[str, Any], settings: Sequence[str]
) -> list[dict[str, Any]]:
    """Returns run.json's list of the steps after which the method changed, with what changed.

    Args:
        settings: the fields whose effect changes with this start.
    """
    if not (steps := folder.checkpoints.steps()):
        return []
    before = folder.record()
    changed = [f"the {kind}" for kind in _edited(before, now, "plug_ins")]
    changed += [f"the reward {name!r}" for name in _edited(before, now, "rewards")]
    changed += settings
    if before.get("rows", now["rows"]) != now["rows"]:
        changed.append("how the training data is read")
    new = [{"step": steps[-1], "changed": changed}] if changed else []
    return before.get("changes", []) + new


def _fingerprint(part: Any) -> str:
    """Returns a hash of the code, and after a hyphen a hash of the arguments, if it has any."""
    code = code_digest.digest(part)
    arguments = code_digest.describe_arguments(part)
    return f"{code}-{_digest([arguments])}" if arguments else code


def _edited(before: dict[str, Any], now: dict[str, Any], key: str) -> list[str]:
    """Returns the names of the rewards or plug-ins that have other code or other arguments."""
    edited = []
    for name, fingerprint in now[key].items():
        old_code, _, old_arguments = before.get(key, {}).get(name, fingerprint).partition("-")
        code, _, arguments = fingerprint.partition("-")
        has_other_code = before.get("python") == now["python"] and old_code != code
        has_other_arguments = before["format_version"] >= 3 and old_arguments != arguments
        if has_other_code or has_other_arguments:
            edited.append(name)
    return edited


def may_score_differently(folder: RunFolder, now: dict[str, Any], config: dict[str, Any]) -> bool:
    """Whether anything that could affect an evaluation has changed, or can't be compared."""
    if not folder.checkpoints.steps():
        return False
    before = folder.record()
    if any(before.get(key) != now[key] for key in ("held_out", "python", "rewards", "plug_ins")):
        return True
    old_values = default_values() | flatten(folder.config())
    return any(
        old_values.get(name) != value
        for name, value in flatten(config).items()
        if name.startswith(_AFFECT_SCORES)
    )


def _other_changes_to_evaluation(
    folder: RunFolder, now: dict[str, Any], config: Config
) -> list[str]:
    """Names what has changed, beside the held-out rows and rewards, that evaluations depend on."""
    before = folder.record()
    changes = []
    if "held_out" not in before:  # Format 1 has only the settings.
        sampling = EvalConfig(**folder.config()["eval"] | {"every": config.eval.every})
        if sampling != config.eval:
            changes.append("The settings in `eval`")
    if before.get("python") == now["python"]:
        for kind in ("tools or the environment", "chat template"):
            if before["plug_ins"].get(kind) != now["plug_ins"].get(kind):
                changes.append(f"The {kind}")
    return changes


def _digest(values: Iterable[Any]) -> str:
    digest = hashlib.sha256()
    for value in values:
        digest.update(json.dumps(value, default=str).encode())
    return digest.hexdigest()[:16]


def _draws_alike(folder: RunFolder, prepared: Prepared) -> bool:
    """Format 1 kept no count of the rows. But with another, the order of prompts would differ."""
    files = sorted((folder.home / "samples").glob("step_*.jsonl"))[:_STEPS_COMPARED]
    drawn = {s["group"]: contract.text_of(s["prompt"]) for file in files for s in read_lines(file)}
    tasks = [task for task in prepared.tasks if task.train]
    for rows in ([task.train for task in tasks], prepared.usable_rows):
        prompts = list(
            zip(range(max(drawn, default=0) + 1), _prompts(prepared, rows), strict=False)
        )
        same = sum(drawn[number] in prompt for number, prompt in prompts if number in drawn)
        if 3 * same >= 2 * len(drawn):
            return True
    return False


def _prompts(prepared: Prepared, rows: Sequence[Sequence[Any]]) -> Iterator[str]:
    config, counts = prepared.setup.config, [0] * len(rows)
    orders = [
        Epochs(own, config.seed, index, config.data.shuffle) for index, own in enumerate(rows)
    ]
    while True:
        task = next_task(counts, [task.weight for task in prepared.tasks if task.train])
        yield contract.text_of(rows[task][orders[task].pick(counts[task])]["prompt"])
        counts[task] += 1


# The settings that a run records in config.json.


def settings_to_record(
    config: Config,
    plug_ins: Mapping[str, Any],
    sources: Mapping[str, Any],
    rewards: Any,
    tasks: Sequence[Task],
) -> dict[str, Any]:
    """Returns the config as JSON, with a description of whatever came from Python.

    Args:
        sources: the `train` and `eval` data that were given in place of the config's, or None.
        rewards: those that were given in place of the config's, or None.
    """
    saved = saved_config.as_json(config)
    for name, source in sources.items():
        saved["data"][name] = saved_config.source_name(source) or saved["data"][name]
    if rewards is not None:
        names = " + ".join(reward.name for reward in tasks[0].rewards)
        saved["rewards"] = rewards if isinstance(rewards, str) else from_python(names)
    for kind, part in plug_ins.items():
        section, field = PLUG_INS[kind].split(".")
        if is_from_python(saved[section][field]) and (
            arguments := code_digest.describe_arguments(part)
        ):
            saved[section][field] = from_python(f"{function_name(part)}({arguments})")
    return saved
