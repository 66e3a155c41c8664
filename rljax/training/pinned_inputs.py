"""Loads a run's tasks with the versions of the data sets and graders that it started with.

A grader is a local judge or a reward model. It is found by looking through the reward functions,
so one that a user's code made is pinned too.
"""

import functools
import inspect
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from rljax.checkpoints import pins, resumed_models
from rljax.checkpoints.model_source import ModelSource, naming_the_model
from rljax.checkpoints.pins import Pin
from rljax.checkpoints.run_folder import RunFolder
from rljax.config.fields import Config
from rljax.data import sources
from rljax.rewards import contract
from rljax.tasks.loading import load_tasks
from rljax.tasks.local_graders import LocalJudge, RewardModel
from rljax.tasks.task import Task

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
