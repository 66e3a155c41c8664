"""Tasks: data with its rewards, read and checked before any weights load."""

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from ml_collections import ConfigDict

from rljax.config.conversion import build
from rljax.config.fields import SELECTION_METRICS, Config, DataConfig, Positive, Users
from rljax.config.recipes import is_preset
from rljax.data import replies, sources
from rljax.data.rows import Columns, FaultKind
from rljax.errors import RljaxError, check_not_from_python, unknown_name
from rljax.importing import import_function
from rljax.models.tokenizer import PromptFormat
from rljax.rewards import contract
from rljax.tasks.task import (
    OF_ENVIRONMENTS,
    OWN_REWARD,
    RUN_ARGUMENTS,
    Reward,
    RewardLoader,
    Task,
    check_rows,
    reads_environments,
)
from rljax.tools.calling import Caller
from rljax.tools.toolbox import Toolbox

# A task's training rows and its held-out sets, from whatever names them.

_FROM_ENVIRONMENT = "environment"  # As a source of data: prompts that are empty until the reset.
_SEEDS = {"train": range(10_000), "test": range(10_000, 10_064)}


def read_split(
    config: Config,
    columns: Columns,
    toolbox: Toolbox | None,
    allows_faults: bool,
    source: Any,
    name: str,
    split: str,
) -> sources.LoadedRows:
    """Reads one split. With `allows_faults`, what a new run would refuse is only a warning."""
    check_not_from_python(source, name)
    if not _is_from_environment(source):
        loaded = sources.read(source, columns, split, hashes=split == "train")
    elif toolbox and toolbox.has_environment:
        seeded = [{"prompt": "", "seed": seed} for seed in _SEEDS[split]]
        loaded = sources.LoadedRows(seeded, f"{name}: the prompts are the environment's own.")
    else:
        raise RljaxError(f"{name} is {source!r}, but there is no environment. Set one.")
    if toolbox:
        toolbox.check_rows(loaded.rows, name)
    if config.data.supervised:  # A reply to imitate may be any text.
        faults = (fault for fault in loaded.faults if fault.kind != "answer among no options")
        loaded = loaded._replace(faults=tuple(faults))
    loaded = loaded.refusing([] if allows_faults else _refused_faults(toolbox))
    rows = loaded.rows[: config.eval.prompts or None] if split == "test" else loaded.rows
    if not config.data.supervised:
        return loaded._replace(rows=rows)
    rows, summary = replies.completed(rows, columns.answer, name)
    return loaded._replace(rows=rows, summary=f"{loaded.summary}\n{summary}")


def _refused_faults(toolbox: Toolbox | None) -> list[FaultKind]:
    kinds: list[FaultKind] = ["media", "doubtful reading", "answer among no options"]
    if not (toolbox and toolbox.has_environment):  # Its reset gets every column, and may show it.
        kinds.append("unseen column")
    return kinds


def _is_from_environment(source: Any) -> bool:
    return isinstance(source, str) and source.removesuffix(sources.HELD_OUT) == _FROM_ENVIRONMENT


def held_out_sources(train: Any, given: Any) -> dict[str, Any]:
    """By name. A single one has the name ""."""
    if isinstance(given, Mapping | ConfigDict):
        if not all(isinstance(name, str) and name for name in given):
            raise RljaxError("Each held-out set needs a name, which is text.")
        if {"prompt", "messages", "question"} & set(given):
            raise RljaxError(
                "Held-out data is a list of rows, or a mapping from names to such lists."
            )
        return dict(sorted(given.items()))  # As a ConfigDict would.
    if given is not None and not (isinstance(given, str) and not given):
        return {"": given}
    is_generated = sources.is_generated(train) or _is_from_environment(train)
    return {"": train.removesuffix(sources.HELD_OUT) + sources.HELD_OUT} if is_generated else {}


# Tasks: data with its rewards, read and checked before any weights load.


@dataclass(frozen=True)
class _TaskFields:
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
    template_kwargs: Users = field(default_factory=dict)
    tools: Any = None
    environment: Any = None


def load_tasks(
    config: Config,
    *,
    data: Any = None,
    eval_data: Any = None,
    rewards: Any = None,
    training: bool = True,
    resumes: bool = False,
    **of_episodes: Any,
) -> list[Task]:
    """The keyword arguments stand in for `data.train`, `data.eval`, `rewards`, `tools` and so on.

    Without `training`, only the held-out rows are loaded. Tasks that only evaluate come last.
    """
    given = {"train": data, "eval": eval_data, "rewards": rewards}
    given = {name: value for name, value in given.items() if value is not None}
    loader = RewardLoader(config.judge, config.reward_model, config.model.kernels)
    caller = Caller(config.episodes)

    def toolbox_of(fields: _TaskFields) -> Toolbox | None:
        own = {"tools": fields.tools, "environment_factory": fields.environment}
        own = {name: value for name, value in own.items() if value is not None}
        return Toolbox.of(config, caller, **of_episodes | own)

    def warned(first: Task, *others: Task) -> list[Task]:
        unused = loader.warnings() if training else []
        return [replace(first, warnings=(*first.warnings, *unused)), *others]

    load = functools.partial(_load_task, config, loader, toolbox_of, training, resumes)
    if not config.tasks:
        stated = {"train": config.data.train, "eval": config.data.eval, "rewards": config.rewards}
        return warned(load(stated | given, ""))
    data_is_set = config.data.train != DataConfig.train or config.data.eval
    if given or data_is_set or not is_preset("rewards", config.rewards):
        raise RljaxError(
            "The config has `tasks`, so data.train, data.eval and rewards would be ignored. "
            "Put them into a task, or empty `tasks`."
        )
    tasks = [load(task, f"tasks[{index}].") for index, task in enumerate(config.tasks)]
    if len({task.name for task in tasks}) < len(tasks):
        raise RljaxError("Two tasks have the same name. Give each its own `name`.")
    if training and not any(task.train for task in tasks):
        raise RljaxError("No task has data to train on. Set the `train` of one.")
    return warned(*sorted(tasks, key=lambda task: not task.train))


def _load_task(
    config: Config,
    loader: RewardLoader,
    toolbox_of: Callable[[_TaskFields], Toolbox | None],
    training: bool,
    resumes: bool,
    values: Any,
    prefix: str,
) -> Task:
    fields = build(_TaskFields, values, prefix)
    train_name, eval_name = (f"{prefix or 'data.'}{split}" for split in ("train", "eval"))
    held_out = held_out_sources(fields.train, fields.eval)
    if training and fields.train is None and not held_out:
        raise RljaxError(f"The task {fields.name!r} has no data. Set its `train`.")
    columns = Columns.of(config.data, fields.prompt_column, fields.answer_column, fields.template)
    toolbox, metric = toolbox_of(fields), config.selection.metric
    read = functools.partial(read_split, config, columns, toolbox)
    is_trained = training and fields.train is not None
    train = sources.LoadedRows([], "")
    if is_trained:
        train = read(resumes, fields.train, train_name, "train")
    # Only an earlier release can have started a run on faulty rows, and such a run may finish.
    allows_faults = resumes and bool(train.faults)
    sets = {
        name: read(allows_faults, source, f"{eval_name}.{name}".rstrip("."), "test")
        for name, source in held_out.items()
    }
    parts, ends = [train, *sets.values()], itertools.accumulate(len(x.rows) for x in sets.values())
    usual = Config.rewards if config.rewards else ""
    rewards = loader.load(usual if fields.rewards is None else fields.rewards, f"{prefix}rewards.")
    if toolbox and toolbox.has_environment:
        has_answers = any(row.get("answer") is not None for x in parts for row in x.rows)
        is_usual = fields.rewards is None or fields.rewards == Config.rewards
        own = [OWN_REWARD] * toolbox.has_reward
        rewards = _beside_environments([] if own and is_usual and not has_answers else rewards, own)
    _check_has_signal(config, rewards, training)
    names = [reward.name for reward in rewards]
    if (main := fields.main_reward or config.main_reward) and main not in names:
        raise unknown_name("main_reward", main, names)
    task = Task(
        name=fields.name,
        train=train.rows,
        eval=[row for loaded in sets.values() for row in loaded.rows],
        rewards=rewards,
        weight=fields.weight,
        full_marks=config.full_marks if fields.full_marks is None else fields.full_marks,
        metric=import_function(metric)
        if training and metric not in ("", *SELECTION_METRICS)
        else None,
        summaries=tuple(part.summary for part in parts if part.rows),
        warnings=tuple(warning for part in parts for warning in part.warnings),
        fingerprint=train.fingerprint,
        main=names.index(main) if main else 0,
        wording=PromptFormat(
            config.data.system_prompt if fields.system_prompt is None else fields.system_prompt,
            config.data.template if fields.template is None else fields.template,
            config.model.template_kwargs | fields.template_kwargs,
            toolbox.schemas_for if toolbox else None,
        ),
        toolbox=toolbox,
        sets={
            name: range(end - len(sets[name].rows), end)
            for name, end in zip(sets, ends, strict=True)
        },
    )
    if task.metric and task.has_environment and reads_environments(task.metric):
        task = replace(task, metric=contract.in_process(task.metric))
    return task if config.data.supervised else with_rewards_checked(task, train_name, eval_name)


def _beside_environments(rewards: Sequence[Reward], own: list[Reward]) -> tuple[Reward, ...]:
    """An environment can't be sent to a worker, so a function that takes it runs here."""
    if own and own[0].name in (reward.name for reward in rewards):
        raise RljaxError(f"The reward {own[0].name!r} is get_reward's. Rename the other one.")
    here = (
        replace(x, function=contract.in_process(x.function))
        if reads_environments(x.function)
        else x
        for x in rewards
    )
    return (*here, *own)


def _check_has_signal(config: Config, rewards: Sequence[Reward], training: bool) -> None:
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


def with_rewards_checked(
    task: Task, train_name: str = "data.train", eval_name: str = "data.eval"
) -> Task:
    """Evaluation needs only the main reward, so it leaves out another that can't read its rows."""
    given = [*RUN_ARGUMENTS, *OF_ENVIRONMENTS * task.has_environment]
    available, left_out = [*given, *task.columns], {}
    for reward in task.rewards if task.train else ():
        contract.check_arguments(reward.name, reward.function, available)
        check_rows(reward, task.train, train_name)
    for (name, places), (index, reward) in itertools.product(
        task.sets.items(), enumerate(task.rewards)
    ):
        rows = task.eval[places.start : places.stop]
        # A reward that may take the main one's place must score the sets that have its columns.
        column_rows = task.eval if index in task.main_candidates else rows
        held_out = [*given, *{column for row in column_rows for column in row}]
        try:
            contract.check_arguments(
                reward.name, reward.function, available if index == task.main else held_out
            )
            check_rows(reward, rows, f"{eval_name}.{name}".rstrip("."))
        except RljaxError as fault:
            if index == task.main:
                raise
            left_out[reward.name] = f"Evaluations leave out a reward. {fault}"
    if task.metric and task.train:
        contract.check_arguments("selection.metric", task.metric, available)
    return replace(
        task, unevaluated=frozenset(left_out), warnings=(*task.warnings, *left_out.values())
    )
