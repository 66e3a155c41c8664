"""Builds a run's tasks from its config, and checks their data and rewards before weights load.

`load_tasks` does that. `load_for_training` and `load_for_evaluation` call it for a run, with the
versions of the data sets and graders that the run started with.
"""

import functools
import inspect
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from ml_collections import ConfigDict

from rljax.checkpoints import pins, resumed_models
from rljax.checkpoints.model_source import ModelSource, naming_the_model
from rljax.checkpoints.pins import Pin
from rljax.checkpoints.run_folder import RunFolder
from rljax.config.conversion import build_dataclass
from rljax.config.fields import SELECTION_METRICS, Config, DataConfig, JsonMapping, Positive
from rljax.config.recipes import is_recipe_value
from rljax.data import sources
from rljax.data.rows import Columns, FaultKind, Row
from rljax.errors import (
    RljaxError,
    check_not_python_placeholder,
    format_row_numbers,
    unknown_name_error,
)
from rljax.importing import import_function
from rljax.models.tokenizer import PromptFormat
from rljax.rewards import contract, registry
from rljax.tasks import demonstrations
from rljax.tasks.local_graders import LocalJudge, RewardModel
from rljax.tasks.task import (
    ENVIRONMENT_ARGUMENTS,
    RUN_ARGUMENTS,
    Reward,
    RewardLoader,
    Task,
    takes_environments,
)
from rljax.tools.calling import ToolExecutor
from rljax.tools.toolbox import Toolbox
from rljax.trajectories import Episode

# This source of data gives rows with only a seed. The environment's `reset` writes their prompts.
_ENVIRONMENT_SOURCE = "environment"
_ENVIRONMENT_SEEDS = {"train": range(10_000), "test": range(10_000, 10_064)}
_ENVIRONMENT_REWARD = "environment"  # The name of the reward that `get_reward` gives.


def load_tasks(
    config: Config,
    *,
    data: Any = None,
    eval_data: Any = None,
    rewards: Any = None,
    training: bool = True,
    resumes: bool = False,
    **tool_arguments: Any,
) -> list[Task]:
    """Returns the tasks of `config.tasks`, or the single task of `config.data` and its rewards.

    Tasks that have only held-out rows come last.

    Args:
        data: replaces `data.train`, as `eval_data` does `data.eval`, and `rewards` the config's.
        training: if false, only the held-out rows are read.
        resumes: if true, faults in the rows that would stop a new run are only warnings.
        tool_arguments: `tools`, `environment_factory` or `parser`, in place of the config's.
    """
    overrides = _without_none(train=data, eval=eval_data, rewards=rewards)
    loader = _TaskLoader(config, training, resumes, tool_arguments)
    if config.tasks:
        sets_data = config.data.train != DataConfig.train or config.data.eval
        if overrides or sets_data or not is_recipe_value("rewards", config.rewards):
            raise RljaxError(
                "The config has `tasks`, so data.train, data.eval and rewards would be ignored. "
                "Put them into a task, or empty `tasks`."
            )
        tasks = [loader.load(entry, f"tasks[{index}].") for index, entry in enumerate(config.tasks)]
        if len({task.name for task in tasks}) < len(tasks):
            raise RljaxError("Two tasks have the same name. Give each its own `name`.")
        if training and not any(task.train for task in tasks):
            raise RljaxError("No task has data to train on. Set the `train` of one.")
        tasks.sort(key=lambda task: not task.train)
    else:
        entry = {"train": config.data.train, "eval": config.data.eval, "rewards": config.rewards}
        tasks = [loader.load(entry | overrides, "")]
    if training:
        warnings = (*tasks[0].warnings, *loader.rewards.unused_model_warnings())
        tasks[0] = replace(tasks[0], warnings=warnings)
    return tasks


@dataclass(frozen=True)
class _TaskFields:
    """The keys that an entry of `config.tasks` may have. Most default to the run's settings."""

    name: str = "default"
    train: Any = None
    eval: Any = None
    prompt_column: str = ""
    answer_column: str = ""
    weight: Positive = 1.0
    rewards: Any = None
    main_reward: str = ""
    full_marks: float | None = None
    system_prompt: str | None = None
    template: str | None = None
    template_kwargs: JsonMapping = field(default_factory=dict)
    tools: Any = None
    environment: Any = None


class _TaskLoader:
    """Loads the tasks of one run, which share their judge, reward model and tool caller."""

    def __init__(
        self, config: Config, training: bool, resumes: bool, tool_arguments: dict[str, Any]
    ) -> None:
        self._config = config
        self._training = training
        self._resumes = resumes
        self._tool_arguments = tool_arguments
        self.rewards = RewardLoader(config)
        self._executor = ToolExecutor(config.episodes)

    def load(self, entry: Any, prefix: str) -> Task:
        """Loads one task. `prefix` is its place in the config, or "" for a run's only task."""
        config = self._config
        fields = build_dataclass(_TaskFields, entry, prefix)
        train_name = f"{prefix or 'data.'}train"
        eval_name = f"{prefix or 'data.'}eval"
        eval_sources = _eval_sources(fields.train, fields.eval)
        if self._training and fields.train is None and not eval_sources:
            raise RljaxError(f"The task {fields.name!r} has no data. Set its `train`.")
        columns = Columns.from_config(
            config.data, fields.prompt_column, fields.answer_column, fields.template
        )
        task_tools = _without_none(tools=fields.tools, environment_factory=fields.environment)
        toolbox = Toolbox.from_config(config, self._executor, **self._tool_arguments | task_tools)

        train = sources.LoadedRows([], "")
        if self._training and fields.train is not None:
            train = self._read_split(
                fields.train, train_name, "train", columns, toolbox, allows_faults=self._resumes
            )
        # A run that has already trained on faulty rows may finish on them.
        allows_faults = self._resumes and bool(train.faults)
        splits = [train]
        eval_rows: list[Row] = []
        eval_sets = {}
        for set_name, source in eval_sources.items():
            name = _eval_set_field(eval_name, set_name)
            loaded_rows = self._read_split(source, name, "test", columns, toolbox, allows_faults)
            splits.append(loaded_rows)
            eval_sets[set_name] = range(len(eval_rows), len(eval_rows) + len(loaded_rows.rows))
            eval_rows += loaded_rows.rows

        rewards = self._load_rewards(fields, prefix, toolbox, splits)
        reward_names = [reward.name for reward in rewards]
        main_reward = fields.main_reward or config.main_reward
        if main_reward and main_reward not in reward_names:
            raise unknown_name_error("main_reward", main_reward, reward_names)

        task = Task(
            name=fields.name,
            train=train.rows,
            eval=eval_rows,
            rewards=rewards,
            weight=fields.weight,
            full_marks=config.full_marks if fields.full_marks is None else fields.full_marks,
            metric=self._load_selection_metric(toolbox),
            summaries=tuple(split.summary for split in splits if split.rows),
            warnings=tuple(warning for split in splits for warning in split.warnings),
            fingerprint=train.fingerprint,
            main=reward_names.index(main_reward) if main_reward else 0,
            prompt_format=self._prompt_format(fields, toolbox),
            toolbox=toolbox,
            eval_sets=eval_sets,
        )
        return task if config.data.supervised else with_rewards_checked(task, train_name, eval_name)

    def _read_split(
        self,
        source: Any,
        name: str,
        split: str,
        columns: Columns,
        toolbox: Toolbox | None,
        allows_faults: bool,
    ) -> sources.LoadedRows:
        """Reads the "train" or "test" rows of a source, which messages call `name`.

        With `allows_faults`, the faults that would stop a new run are only warnings.
        """
        config = self._config
        check_not_python_placeholder(source, name)
        if not _is_environment_source(source):
            loaded_rows = sources.read_source(source, columns, split, hashes=split == "train")
        elif _has_environment(toolbox):
            seeded = [{"prompt": "", "seed": seed} for seed in _ENVIRONMENT_SEEDS[split]]
            loaded_rows = sources.LoadedRows(
                seeded, f"{name}: the prompts are the environment's own."
            )
        else:
            raise RljaxError(f"{name} is {source!r}, but there is no environment. Set one.")
        if toolbox:
            toolbox.check_rows(loaded_rows.rows, name)

        if config.data.supervised:  # A reply to imitate may be any text.
            faults = (
                fault for fault in loaded_rows.faults if fault.kind != "answer among no options"
            )
            loaded_rows = loaded_rows._replace(faults=tuple(faults))
        loaded_rows = loaded_rows.raise_for_faults(
            [] if allows_faults else _refused_faults(toolbox)
        )

        rows = loaded_rows.rows
        if split == "test" and config.eval.prompts:
            rows = rows[: config.eval.prompts]
        if not config.data.supervised:
            return loaded_rows._replace(rows=rows)
        rows, summary = demonstrations.add_completions(rows, columns.answer, name)
        return loaded_rows._replace(rows=rows, summary=f"{loaded_rows.summary}\n{summary}")

    def _load_rewards(
        self,
        fields: _TaskFields,
        prefix: str,
        toolbox: Toolbox | None,
        splits: Sequence[sources.LoadedRows],
    ) -> tuple[Reward, ...]:
        """Loads the rewards that a task names, followed by its environment's, if that has one."""
        entries = fields.rewards
        if entries is None:
            entries = Config.rewards if self._config.rewards else ""
        rewards = self.rewards.load(entries, f"{prefix}rewards.")

        if toolbox and toolbox.has_environment:
            rewards = tuple(
                replace(reward, function=_in_process_if_needed(reward.function))
                for reward in rewards
            )
            if toolbox.has_reward:
                is_default = fields.rewards is None or fields.rewards == Config.rewards
                rows = (row for split in splits for row in split.rows)
                if is_default and all(row.get("answer") is None for row in rows):
                    rewards = ()  # The default reward would have no answer to compare with.
                if any(reward.name == _ENVIRONMENT_REWARD for reward in rewards):
                    raise RljaxError(
                        f"The reward {_ENVIRONMENT_REWARD!r} is get_reward's. Rename the other one."
                    )
                rewards = (*rewards, Reward(_ENVIRONMENT_REWARD, _environment_reward))
        _check_has_signal(self._config, rewards, self._training)
        return rewards

    def _load_selection_metric(self, toolbox: Toolbox | None) -> Any:
        """Returns the user's function that `selection.metric` names, or None."""
        name = self._config.selection.metric
        if not self._training or name in ("", *SELECTION_METRICS):
            return None
        metric = import_function(name)
        return _in_process_if_needed(metric) if _has_environment(toolbox) else metric

    def _prompt_format(self, fields: _TaskFields, toolbox: Toolbox | None) -> PromptFormat:
        """Returns the task's prompt settings, with the run's for those that the task leaves out."""
        data = self._config.data
        system_prompt = data.system_prompt if fields.system_prompt is None else fields.system_prompt
        return PromptFormat(
            system_prompt=system_prompt,
            template=data.template if fields.template is None else fields.template,
            template_kwargs=self._config.model.template_kwargs | fields.template_kwargs,
            tools=toolbox.schemas_for if toolbox else None,
        )


def with_rewards_checked(
    task: Task, train_name: str = "data.train", eval_name: str = "data.eval"
) -> Task:
    """Raises unless a task's rewards can read its rows, and notes those that evaluations skip.

    An evaluation needs only the main reward. Another reward that can't read the held-out rows is
    left out of evaluations, with a warning.
    """
    run_arguments = list(RUN_ARGUMENTS)
    if task.has_environment:
        run_arguments += ENVIRONMENT_ARGUMENTS
    all_arguments = [*run_arguments, *task.columns]
    if task.train:
        for reward in task.rewards:
            contract.check_arguments(reward.name, reward.function, all_arguments)
            _check_rows(reward, task.train, train_name)

    skipped = {}
    for set_name, indices in task.eval_sets.items():
        rows = task.eval[indices.start : indices.stop]
        for index, reward in enumerate(task.rewards):
            if index == task.main:
                arguments = all_arguments
            elif index in task.main_candidates:
                # It may replace the main reward, so it must score the sets that have its columns.
                arguments = [*run_arguments, *_column_names(task.eval)]
            else:
                arguments = [*run_arguments, *_column_names(rows)]
            try:
                contract.check_arguments(reward.name, reward.function, arguments)
                _check_rows(reward, rows, _eval_set_field(eval_name, set_name))
            except RljaxError as error:
                if index == task.main:
                    raise
                skipped[reward.name] = f"Evaluations leave out a reward. {error}"

    if task.metric and task.train:
        contract.check_arguments("selection.metric", task.metric, all_arguments)
    warnings = (*task.warnings, *skipped.values())
    return replace(task, skipped_in_eval=frozenset(skipped), warnings=warnings)


def _check_rows(reward: Reward, rows: Sequence[Row], source: str) -> None:
    """Raises if a built-in reward can't use some rows, which would otherwise show hours later."""
    check = registry.row_check(reward.function)
    if not check:
        return
    errors: dict[int, RljaxError] = {}
    for number, row in enumerate(rows, 1):
        try:
            check(row)
        except RljaxError as error:
            errors[number] = error
    if errors:
        raise RljaxError(
            f"The reward {reward.name!r} can't use {format_row_numbers(list(errors))} of {source}. "
            f"{errors[min(errors)]}"
        )


def _check_has_signal(config: Config, rewards: Sequence[Reward], training: bool) -> None:
    """Raises if a task has no weighted reward and no teacher, or a setting needs such a reward."""
    if not rewards and not training:
        raise RljaxError("There is no reward to score responses by. Set rewards, such as math.")
    if any(reward.weight for reward in rewards):
        return
    names = [reward.name for reward in rewards]
    fault = f"The rewards {names} all have weight 0" if names else "There is no reward"
    if not (config.teacher.name and config.teacher.weight):
        raise RljaxError(
            f"{fault}, and no teacher to learn from. Set teacher.name, with a teacher.weight "
            "above 0, or set a reward with a weight."
        )
    if training and (config.rollout.dynamic_sampling or config.selection.metric):
        raise RljaxError(f"{fault}, so leave rollout.dynamic_sampling and selection.metric unset.")
    if training and config.critic.enabled:
        raise RljaxError(f"{fault}, so a critic has nothing to predict. Unset critic.enabled.")


def _eval_sources(train: Any, held_out: Any) -> dict[str, Any]:
    """Returns the source of each held-out set by name. A single set has the name "".

    If no held-out data is given and the training rows are generated, so are the held-out rows.
    """
    if isinstance(held_out, Mapping | ConfigDict):
        if not all(isinstance(name, str) and name for name in held_out):
            raise RljaxError("Each held-out set needs a name, which is text.")
        if {"prompt", "messages", "question"} & set(held_out):
            raise RljaxError(
                "Held-out data is a list of rows, or a mapping from names to such lists."
            )
        return dict(sorted(held_out.items()))  # A ConfigDict sorts them, so a dict does too.
    is_unset = held_out is None or (isinstance(held_out, str) and not held_out)
    if not is_unset:
        return {"": held_out}
    if sources.is_generated(train) or _is_environment_source(train):
        return {"": train.removesuffix(sources.HELD_OUT_SUFFIX) + sources.HELD_OUT_SUFFIX}
    return {}


def _eval_set_field(eval_name: str, set_name: str) -> str:
    """Returns a held-out set's place in the config, such as "data.eval" or "data.eval.aime"."""
    return f"{eval_name}.{set_name}".rstrip(".")


def _refused_faults(toolbox: Toolbox | None) -> list[FaultKind]:
    """Returns the kinds of fault in the rows that stop a new run."""
    kinds: list[FaultKind] = ["media", "doubtful reading", "answer among no options"]
    if not _has_environment(toolbox):  # An environment's reset gets every column, and may show it.
        kinds.append("unseen column")
    return kinds


@contract.in_process
def _environment_reward(episodes: Sequence[Episode]) -> list[float | None]:
    """Returns what the environment's `get_reward` gave as each episode ended."""
    for episode in episodes:
        if episode.reward_error:
            raise RuntimeError(episode.reward_error)
    return [episode.reward for episode in episodes]


def _in_process_if_needed(function: Any) -> Any:
    """Keeps a function that takes `environments` in this process: they can't go to a worker."""
    return contract.in_process(function) if takes_environments(function) else function


def _is_environment_source(source: Any) -> bool:
    return (
        isinstance(source, str)
        and source.removesuffix(sources.HELD_OUT_SUFFIX) == _ENVIRONMENT_SOURCE
    )


def _has_environment(toolbox: Toolbox | None) -> bool:
    return bool(toolbox and toolbox.has_environment)


def _column_names(rows: Sequence[Row]) -> set[str]:
    return {name for row in rows for name in row}


def _without_none(**values: Any) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}


# The data sets and graders that a run started with. A grader is a local judge or a reward model. It
# is found by looking through the reward functions, so one that a user's code made is pinned too.


Grader = LocalJudge | RewardModel


class PinnedTasks(NamedTuple):
    """A run's tasks, with the versions of what they were loaded from."""

    tasks: list[Task]
    dataset_commits: dict[str, str]  # By hub name.
    graders: dict[str, Grader]  # By role.
    resumed_pins: dict[str, Pin]  # Of the graders that the run had pinned before.


def load_for_training(
    config: Config, run: RunFolder, *, resumes: bool, **given: Any
) -> PinnedTasks:
    """Loads the tasks. A resumed run's grader is refused if its weights aren't the same."""
    commits = run.record()["datasets"] if resumes else {}
    with sources.pinned_to(commits):
        tasks = load_tasks(config, resumes=resumes, **given)
    graders = _graders_by_role(config, tasks)
    recorded = pins.recorded(run) if resumes else {}
    resumed_pins = {}
    for role, grader in graders.items():
        if role in recorded:
            pin = _pin_as_before(role, grader, recorded[role])
            resumed_pins[role] = resumed_models.verify(run, role, pin, recorded[role])
            _switch_to(grader, pin)
    return PinnedTasks(
        tasks=tasks, dataset_commits=commits, graders=graders, resumed_pins=resumed_pins
    )


def load_for_evaluation(config: Config, run: RunFolder, **given: Any) -> list[Task]:
    """Loads the held-out tasks. The data sets and graders that a run used are at its versions."""
    commits = run.record()["datasets"] if run.is_run else {}
    with sources.pinned_to(commits):
        tasks = load_tasks(config, training=False, **given)
    recorded = pins.recorded(run) if run.is_run else {}
    for role, grader in _graders_by_role(config, tasks).items():
        if role in recorded and recorded[role].name == grader.source.pin().name:
            _switch_to(grader, _pin_as_before(role, grader, recorded[role]))
    return tasks


def _pin_as_before(role: str, grader: Grader, earlier: Pin) -> Pin:
    """Pins the grader's model, at the commit or step of `earlier` unless its name gives one."""
    with naming_the_model(role):
        return Pin.resolve(grader.name, earlier=earlier)


def _switch_to(grader: Grader, pin: Pin) -> None:
    if grader.source.pin() != pin:
        grader.use(ModelSource.from_pin(pin, grader.source.settings))


def _graders_by_role(config: Config, tasks: Sequence[Task]) -> dict[str, Grader]:
    """Returns the tasks' graders by the role under which run.json has their pins."""
    graders: dict[str, Grader] = {}
    for task in tasks:
        for reward in task.rewards:
            for number, grader in enumerate(_graders_in(reward.function), 1):
                role = _role_in_config(grader, config)
                is_taken = graders.get(role, grader) is not grader
                if not role or is_taken:
                    role = f"grader {number} of {task.name}/{reward.name}"
                graders[role] = grader
    return graders


def _role_in_config(grader: Grader, config: Config) -> str:
    """Returns the role in which the config names the grader's model, or "" if it doesn't."""
    if isinstance(grader, LocalJudge) and grader.name == config.judge.model:
        return "judge"
    if isinstance(grader, RewardModel) and grader.name == config.reward_model.name:
        return "reward model"
    return ""


def _graders_in(function: Any) -> Iterator[Grader]:
    """Yields the graders that a reward function is, wraps, was given or refers to by name."""
    for layer in contract.wrapper_chain(function):
        values = [layer]
        if isinstance(layer, functools.partial):
            values += [*layer.args, *layer.keywords.values()]
        elif inspect.isfunction(layer):
            values += _referred_to(layer)
        else:
            owner = getattr(layer, "__self__", layer)
            values += getattr(owner, "__dict__", {}).values()
        yield from (value for value in values if isinstance(value, Grader))


def _referred_to(function: Any) -> list[Any]:
    """Returns the values of a function's defaults, and of the outer variables that it names."""
    defaults = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
    try:
        variables = inspect.getclosurevars(function)
    except ValueError:  # One of the variables is assigned later.
        return defaults
    outer = {**variables.globals, **variables.nonlocals}
    return defaults + [outer[name] for name in sorted(outer)]
