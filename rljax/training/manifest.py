"""Records a run's settings, data and code at its start, and checks them for changes on a resume.

config.json has the settings. run.json has fingerprints of what the settings only name: the training
data, the held-out rows, and the code of the rewards and plug-ins. Other settings or other training
data refuse a resume. Any other change gives a warning, and is marked for the report.
"""

import contextlib
import dataclasses
import hashlib
import json
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from rljax.algorithms.loading import PluginLoader, fields_overriding_plugin_defaults, user_plugins
from rljax.checkpoints import migration, pins, resumed_models, run_folder, saved_config
from rljax.checkpoints.model_source import ModelSource
from rljax.checkpoints.pins import Pin
from rljax.checkpoints.run_folder import RunFolder, default_values
from rljax.config.conversion import flatten
from rljax.config.fields import PLUG_IN_FIELDS, Config
from rljax.devices import hosts
from rljax.errors import RljaxError, is_python_placeholder, python_placeholder
from rljax.importing import function_name
from rljax.learner.optimizer import learning_rate
from rljax.models import hub
from rljax.policy import Policy
from rljax.rewards import response_text
from rljax.tasks.loading import PinnedTasks
from rljax.tasks.order import Epochs, next_task
from rljax.tasks.prompts import EncodedPrompts
from rljax.tasks.task import Task
from rljax.training import code_digest
from rljax.training.progress import Display

# The prefixes of the fields that may change on a resume, and may then change an evaluation.
# `judge.model` isn't marked `may_change_on_resume`, but a resume accepts a new name for a local
# judge whose weights are the same. That copy may have another tokenizer or chat template.
_AFFECT_SCORES = ("judge.model", "judge.url", "scoring.timeout", "episodes.timeout", "tasks")
# In run.json, these two are listed among the plug-ins.
_TOOLS = "tools or the environment"
_CHAT_TEMPLATE = "chat template"


class RunManifest:
    """What config.json and run.json record of a run, and whether it continues its folder's run.

    Making one refuses a config that differs from the folder's, and hosts that disagree.

    Args:
        settings: from `settings_to_record`.
        origin: what run.json says of a branch's parent.
        pinned: a resumed run's verified models, by role.
    """

    def __init__(
        self,
        folder: RunFolder,
        settings: dict[str, Any],
        *,
        model: ModelSource,
        origin: dict[str, Any] | None,
        pinned: Mapping[str, Pin],
        inputs: PinnedTasks,
        plugins: PluginLoader,
    ) -> None:
        self._folder = folder
        self._config = model.settings
        self._inputs = inputs
        self._settings = plugins.with_plugin_values(settings)
        self._record = _fingerprints(self._config, inputs.tasks, plugins.given)
        self._pins = {**pinned, **inputs.resumed_pins}
        self._verified_fields = resumed_models.fields_naming(self._pins)
        resumes = folder.is_run and bool(folder.checkpoints.steps())

        self._compared_settings = self._settings
        self._newly_effective_fields: list[str] = []
        if resumes:
            self._compared_settings, self._newly_effective_fields = migration.settings_to_compare(
                folder.record(),
                self._settings,
                settings,
                lambda: fields_overriding_plugin_defaults(
                    self._config, plugins.assigned, plugins.given
                ),
            )
        hosts.run_on_all(
            lambda: folder.check_can_resume(self._compared_settings, self._verified_fields)
        )
        _check_hosts_agree(self._settings, [self._record["rows"], self._record["held_out"]])

        # A chat template may write the date, which must stay that of the run's first start.
        tokenizer = model.tokenizer
        first_date = folder.record()["date"] if resumes else None
        tokenizer.now = hosts.all_gather(first_date or tokenizer.now)[0]
        self._record |= {"date": tokenizer.now, "origin": origin}
        if tokenizer.custom_template:
            self._record["plug_ins"][_CHAT_TEMPLATE] = code_digest.digest(tokenizer.custom_template)

    def warnings(self, training: EncodedPrompts) -> list[str]:
        """Returns what has changed since the run was last started. Other data is refused."""
        warnings = hosts.run_on_all(lambda: self._resume_warnings(training))[0]
        return warnings + [
            f"From now on the plug-in gets {field}, not its own default."
            for field in self._newly_effective_fields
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
        hosts.run_on_all(lambda: self._lock_and_write(policy, training, stack))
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

    def _lock_and_write(
        self, policy: Policy, training: EncodedPrompts, stack: contextlib.ExitStack
    ) -> None:
        folder = self._folder
        stack.enter_context(folder.locked())
        # The checks are repeated, since another run may have used the folder before the lock.
        folder.check_can_resume(self._compared_settings, self._verified_fields)
        best_since = 0  # The best evaluation is chosen among those after this step.
        changes = []
        keeps_best = False
        if steps := folder.checkpoints.steps():
            self._check_same_data(training)
            before = self._previous_record()
            best_since = steps[-1] if self._evaluation_changes(before) else before["best_since"]
            changes = before["changes"]
            if changed := self._method_changes(before):
                changes.append({"step": steps[-1], "changed": changed})
            keeps_best = self._may_score_differently()
        record = self._record | {
            "best_since": best_since,
            "changes": changes,
            "models": pins.as_json(self._pins),
            "datasets": self._inputs.dataset_commits,
        }
        run_folder.carry_over_kept_steps(folder, self._config.checkpoint, keeps_best=keeps_best)
        policy.storage.describe_in(folder, self._settings, record)
        self._compared_settings = self._settings
        self._newly_effective_fields = []
        critic = policy.learners.critic
        if critic and critic.source and not critic.has_frozen_params:
            folder.keep_critic_description(critic.source.description)

    def _previous_record(self) -> dict[str, Any]:
        """Returns the folder's run.json, to compare with today's record."""
        return migration.comparable_record(self._folder.record(), self._record)

    def _resume_warnings(self, training: EncodedPrompts) -> list[str]:
        steps = self._folder.checkpoints.steps()
        if not steps:
            return []
        self._check_same_data(training)
        warnings = []
        if self._folder.record()["rows"] != self._record["rows"]:
            warnings.append(
                "The training data doesn't give the same rows as when the run was last started. It "
                "goes on with today's: see them with `rljax data show`."
            )
        before = self._previous_record()
        for kind in _edited_names(before, self._record, "plug_ins"):
            warnings.append(
                f"The code or the arguments of the {kind} changed since the run was last started."
            )
        warnings += _decay_warnings(self._config, self._folder.config()["steps"], steps[-1] + 1)
        for change in self._evaluation_changes(before):
            warnings.append(
                f"{change} changed since the run was last started, so its best evaluation is "
                "chosen afresh."
            )
        return warnings

    def _check_same_data(self, training: EncodedPrompts) -> None:
        """Refuses other training data. The same data may be read into other rows than before."""
        folder = self._folder
        record = folder.record()
        if record["rows"] == self._record["rows"]:
            return
        orders = _prompt_orders(self._config, self._inputs.tasks, training)
        if not migration.has_same_data(record, self._record, folder.home, orders):
            raise folder.settings_changed_error(["  the rows of the training data"])

    def _evaluation_changes(self, before: dict[str, Any]) -> list[str]:
        """Names the changes after which an evaluation can't be compared with the earlier ones."""
        now = self._record
        changes = []
        if before["held_out"] != now["held_out"]:
            changes.append("The held-out rows or the settings in `eval`")
        for name in _edited_names(before, now, "rewards"):
            changes.append(f"The code of the reward {name!r}")
        changes += migration.unrecorded_evaluation_changes(
            before, self._folder.config(), self._config.eval
        )
        if before["python"] == now["python"]:
            for kind in (_TOOLS, _CHAT_TEMPLATE):
                if before["plug_ins"].get(kind) != now["plug_ins"].get(kind):
                    changes.append(f"The {kind}")
        return changes

    def _method_changes(self, before: dict[str, Any]) -> list[str]:
        """Names the changes to how the run trains, which run.json lists for the report."""
        now = self._record
        changed = [f"the {kind}" for kind in _edited_names(before, now, "plug_ins")]
        changed += [f"the reward {name!r}" for name in _edited_names(before, now, "rewards")]
        changed += self._newly_effective_fields
        if before["rows"] != now["rows"]:
            changed.append("how the training data is read")
        return changed

    def _may_score_differently(self) -> bool:
        """Whether anything that could affect an evaluation has changed, or can't be compared."""
        record = self._folder.record()
        for key in ("held_out", "python", "rewards", "plug_ins"):
            if record[key] != self._record[key]:
                return True
        old_values = default_values() | flatten(self._folder.config())
        return any(
            old_values.get(name) != value
            for name, value in flatten(self._settings).items()
            if name.startswith(_AFFECT_SCORES)
        )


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
    for kind, plugin in plug_ins.items():
        section, field = PLUG_IN_FIELDS[kind].split(".")
        if not is_python_placeholder(saved[section][field]):
            continue
        if arguments := code_digest.describe_arguments(plugin):
            saved[section][field] = python_placeholder(f"{function_name(plugin)}({arguments})")
    return saved


def _fingerprints(
    config: Config, tasks: Sequence[Task], given_plugins: dict[str, Any]
) -> dict[str, Any]:
    """Returns run.json's fingerprints. `data` is of the data as given, and `rows` as it is read."""
    eval_settings = dataclasses.asdict(dataclasses.replace(config.eval, every=0))
    plugins = user_plugins(config, given_plugins)
    if tool_code := tuple(task.toolbox.code for task in tasks if task.toolbox):
        plugins[_TOOLS] = tool_code
    return {
        "data": {task.name: task.fingerprint for task in tasks if task.train},
        "rows": {task.name: _digest(task.train) for task in tasks if task.train},
        "held_out": _digest([eval_settings, *(row for task in tasks for row in task.eval)]),
        "python": sys.implementation.cache_tag,  # Code is compared as compiled.
        "plug_ins": {kind: _code_fingerprint(plugin) for kind, plugin in plugins.items()},
        "rewards": {
            task.metric_prefix(tasks) + reward.name: _code_fingerprint(reward.function)
            for task in tasks
            for reward in task.rewards
        },
    }


def _code_fingerprint(function: Any) -> str:
    """Returns a hash of the code, and after a hyphen a hash of the arguments, if it has any."""
    code = code_digest.digest(function)
    arguments = code_digest.describe_arguments(function)
    return f"{code}-{_digest([arguments])}" if arguments else code


def _digest(values: Iterable[Any]) -> str:
    digest = hashlib.sha256()
    for value in values:
        digest.update(json.dumps(value, default=str).encode())
    return digest.hexdigest()[:16]


def _edited_names(before: dict[str, Any], now: dict[str, Any], key: str) -> list[str]:
    """Returns the names under `key`, "rewards" or "plug_ins", with other code or arguments."""
    edited = []
    for name, fingerprint in now[key].items():
        if name not in before[key]:
            continue
        old_code, _, old_arguments = before[key][name].partition("-")
        code, _, arguments = fingerprint.partition("-")
        has_other_code = before["python"] == now["python"] and old_code != code
        if has_other_code or old_arguments != arguments:
            edited.append(name)
    return edited


def _decay_warnings(config: Config, earlier_steps: int, next_step: int) -> list[str]:
    """Returns a warning if another value of `steps` changes a decaying learning rate."""
    optimizer = config.optimizer
    if optimizer.schedule == "constant" or config.steps == earlier_steps:
        return []
    old_rate = learning_rate(optimizer, next_step, earlier_steps, config.critic_only_steps)
    rate = learning_rate(optimizer, next_step, config.steps, config.critic_only_steps)
    return [
        f"The decay now ends after step {config.steps}, not {earlier_steps}, so the next step's "
        f"learning rate is {rate:.3g}, where it would have been {old_rate:.3g}."
    ]


def _check_hosts_agree(settings: dict[str, Any], rows: list[Any]) -> None:
    """Refuses hosts whose settings or data differ: they would run different programs and hang."""
    compared = {name: value for name, value in settings.items() if name != "hosts"}
    first, *others = hosts.all_gather(compared | {"the rows": rows})
    differing = [name for name in first if any(other[name] != first[name] for other in others)]
    if differing:
        raise RljaxError(f"The hosts differ in {', '.join(differing)}. Give them all the same.")


def _prompt_orders(
    config: Config, tasks: Sequence[Task], training: EncodedPrompts
) -> Iterator[Iterator[str]]:
    """Yields the order in which prompts are drawn from all the rows, then from those that fit."""
    tasks = [task for task in tasks if task.train]
    yield _drawn_prompts(config, tasks, [task.train for task in tasks])
    fitting_rows = [
        [training.row_of(prompt) for prompt in training.prompts if prompt.task == index]
        for index in range(len(tasks))
    ]
    yield _drawn_prompts(config, tasks, fitting_rows)


def _drawn_prompts(
    config: Config, tasks: Sequence[Task], rows_by_task: Sequence[Sequence[Any]]
) -> Iterator[str]:
    """Yields without end the text of each prompt that a run with no curriculum would draw."""
    weights = [task.weight for task in tasks]
    orders = [
        Epochs(rows, config.seed, index, config.data.shuffle)
        for index, rows in enumerate(rows_by_task)
    ]
    counts = [0] * len(tasks)
    while True:
        task = next_task(counts, weights)
        row = rows_by_task[task][orders[task].pick(counts[task])]
        yield response_text.text_of(row["prompt"])
        counts[task] += 1
