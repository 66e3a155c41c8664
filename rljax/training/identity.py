"""Whether a run that is resumed still has its data, its held-out rows and its rewards."""

import contextlib
import dataclasses
import hashlib
import json
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from rljax.algorithms.loading import PluginLoader, overriding_defaults, user_plugins
from rljax.checkpoints import pins, resumed_models, retention, saved_config
from rljax.checkpoints.files import read_lines
from rljax.checkpoints.origin import Origin
from rljax.checkpoints.run_folder import RunFolder, default_values
from rljax.config.conversion import flatten
from rljax.config.fields import PLUG_IN_FIELDS, Config, EvalConfig
from rljax.devices import hosts
from rljax.errors import RljaxError, is_python_placeholder, python_placeholder
from rljax.importing import function_name
from rljax.learner.optimizer import learning_rate
from rljax.models import hub
from rljax.policy import Policy
from rljax.rewards import contract
from rljax.tasks.order import Epochs, next_task
from rljax.tasks.prompts import EncodedPrompts
from rljax.tasks.task import Task
from rljax.training import code_digest
from rljax.training.pinned_inputs import PinnedTasks
from rljax.training.progress import Display

_STEPS_COMPARED = 20
_AFFECT_SCORES = ("judge.model", "judge.url", "scoring.timeout", "episodes.timeout", "tasks")


class RunIdentity:
    """What config.json and run.json record of a run, and whether it continues its folder's.

    Making one refuses a config that differs from the folder's, and hosts that disagree.

    Args:
        settings: from `settings_to_record`.
    """

    def __init__(
        self,
        folder: RunFolder,
        settings: dict[str, Any],
        origin: Origin,
        inputs: PinnedTasks,
        plugins: PluginLoader,
    ) -> None:
        self._folder = folder
        self._config = origin.model.settings
        self._inputs = inputs
        self._settings = plugins.recorded(settings)
        self._record = describe_run(self._config, inputs.tasks, plugins.given)
        self._pins = {**origin.pins, **inputs.resumed_pins}
        self._verified_fields = resumed_models.fields_of(self._pins)
        resumes = folder.is_run and bool(folder.checkpoints.steps())

        self._compared_settings = self._settings
        self._changed_fields: list[str] = []
        if resumes and folder.record()["format_version"] < 3:
            # That run recorded the config's defaults, and its plug-ins kept their own.
            self._compared_settings = settings
            self._changed_fields = overriding_defaults(
                self._config, plugins.assigned, plugins.given
            )
        hosts.run_on_all(
            lambda: folder.check_can_resume(self._compared_settings, self._verified_fields)
        )
        _check_hosts_agree(self._settings, [self._record["rows"], self._record["held_out"]])

        # A chat template may write the date, which must stay that of the run's first start.
        tokenizer = origin.model.tokenizer
        date = folder.record().get("date", tokenizer.now) if resumes else tokenizer.now
        tokenizer.now = hosts.all_gather(date)[0]
        self._record |= {"date": tokenizer.now, "origin": origin.record}
        if tokenizer.custom_template:
            self._record["plug_ins"]["chat template"] = code_digest.digest(
                tokenizer.custom_template
            )

    def warnings(self, training: EncodedPrompts) -> list[str]:
        """Returns what has changed since the run was last started. Other data is refused."""
        warnings, _ = hosts.run_on_all(lambda: self._compare(training))[0]
        return warnings + [
            f"From now on the plug-in gets {field}, not its own default."
            for field in self._changed_fields
        ]

    def claim_folder(
        self,
        policy: Policy,
        training: EncodedPrompts,
        display: Display,
        stack: contextlib.ExitStack,
    ) -> None:
        """Pins the run's models, locks its folder until `stack` closes, and records the run."""
        checksums = hosts.run_on_all(lambda: self._pin_models(policy, display))
        if any(other != checksums[0] for other in checksums):
            raise RljaxError("The hosts read different weights. Give them all the same.")
        hosts.run_on_all(lambda: self._write(policy, training, stack))
        if not all(hosts.all_gather(self._folder.is_published)):
            raise RljaxError("Not every host sees the workdir. Use a shared folder or a bucket.")

    def _pin_models(self, policy: Policy, display: Display) -> dict[str, str]:
        """Pins each model that has no pin yet, which downloads it. Returns all the checksums."""
        if "model" not in self._pins and not self._config.init_from:
            model = self._config.model
            is_on_disk = hub.has_weights_on_disk(model.name, model.revision)
            display.long_phase(f"{'Reading' if is_on_disk else 'Downloading'} {model.name}")
        self._pins = policy.storage.model_pins(self._pins)
        for role, grader in self._inputs.graders.items():
            if role not in self._pins:
                self._pins[role] = grader.source.pin().with_checksum()
        return {role: pin.checksum for role, pin in self._pins.items()}

    def _write(self, policy: Policy, training: EncodedPrompts, stack: contextlib.ExitStack) -> None:
        folder = self._folder
        stack.enter_context(folder.locked())
        folder.check_can_resume(self._compared_settings, self._verified_fields)
        _, best_since = self._compare(training)
        record = self._record | {
            "best_since": best_since,
            "changes": changes_so_far(folder, self._record, self._changed_fields),
            "models": pins.as_json(self._pins),
            "datasets": self._inputs.dataset_commits,
        }
        keeps_best = may_score_differently(folder, self._record, self._settings)
        retention.carry_over(folder, self._config.checkpoint, keeps_best=keeps_best)
        policy.storage.describe_in(folder, self._settings, record)
        self._compared_settings = self._settings
        self._changed_fields = []
        critic = policy.learners.critic
        if critic and critic.source and not critic.has_frozen_params:
            folder.keep_critic_description(critic.source.description)

    def _compare(self, training: EncodedPrompts) -> tuple[list[str], int]:
        return compare(self._folder, self._record, self._config, self._inputs.tasks, training)


def _check_hosts_agree(settings: dict[str, Any], rows: list[Any]) -> None:
    """Refuses hosts whose settings or data differ: they would run different programs and hang."""
    compared = {name: value for name, value in settings.items() if name != "hosts"}
    first, *others = hosts.all_gather(compared | {"the rows": rows})
    if differing := [name for name in first if any(other[name] != first[name] for other in others)]:
        raise RljaxError(f"The hosts differ in {', '.join(differing)}. Give them all the same.")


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
            task.metric_prefix(tasks) + reward.name: _fingerprint(reward.function)
            for task in tasks
            for reward in task.rewards
        },
    }


def compare(
    folder: RunFolder,
    now: dict[str, Any],
    config: Config,
    tasks: Sequence[Task],
    training: EncodedPrompts,
) -> tuple[list[str], int]:
    """Returns warnings, and the step after which evaluations compare. Other data is refused."""
    if not (steps := folder.checkpoints.steps()):
        return [], 0
    before, warnings = folder.record(), []
    # Format 1 has only the rows as they were read.
    if before.get("rows", before["data"]) != now["rows"]:
        is_same = (
            before["data"] == now["data"]
            if "rows" in before
            else _draws_alike(folder, config, tasks, training)
        )
        if not is_same:
            raise folder.settings_changed_error(["  the rows of the training data"])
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
    changes += _other_changes_to_evaluation(folder, now, config)
    earlier = folder.config()["steps"]
    if config.optimizer.schedule != "constant" and config.steps != earlier:
        was, now_at = (
            learning_rate(config.optimizer, steps[-1] + 1, n, config.critic_only_steps)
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


def _draws_alike(
    folder: RunFolder, config: Config, tasks: Sequence[Task], training: EncodedPrompts
) -> bool:
    """Format 1 kept no count of the rows. But with another, the order of prompts would differ."""
    files = sorted((folder.home / "samples").glob("step_*.jsonl"))[:_STEPS_COMPARED]
    drawn = {s["group"]: contract.text_of(s["prompt"]) for file in files for s in read_lines(file)}
    tasks = [task for task in tasks if task.train]
    usable_rows = [
        [training.row_of(prompt) for prompt in training.prompts if prompt.task == index]
        for index in range(len(tasks))
    ]
    for rows in ([task.train for task in tasks], usable_rows):
        prompts = list(
            zip(range(max(drawn, default=0) + 1), _prompts(config, tasks, rows), strict=False)
        )
        same = sum(drawn[number] in prompt for number, prompt in prompts if number in drawn)
        if 3 * same >= 2 * len(drawn):
            return True
    return False


def _prompts(config: Config, tasks: Sequence[Task], rows: Sequence[Sequence[Any]]) -> Iterator[str]:
    counts = [0] * len(rows)
    orders = [
        Epochs(own, config.seed, index, config.data.shuffle) for index, own in enumerate(rows)
    ]
    while True:
        task = next_task(counts, [task.weight for task in tasks])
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
    saved = saved_config.config_as_json(config)
    for name, source in sources.items():
        saved["data"][name] = saved_config.source_name(source) or saved["data"][name]
    if rewards is not None:
        names = " + ".join(reward.name for reward in tasks[0].rewards)
        saved["rewards"] = rewards if isinstance(rewards, str) else python_placeholder(names)
    for kind, part in plug_ins.items():
        section, field = PLUG_IN_FIELDS[kind].split(".")
        if is_python_placeholder(saved[section][field]) and (
            arguments := code_digest.describe_arguments(part)
        ):
            saved[section][field] = python_placeholder(f"{function_name(part)}({arguments})")
    return saved
