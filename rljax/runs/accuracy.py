"""Decides whether a main reward says which responses are right, and so has an accuracy."""

from collections.abc import Sequence

import numpy as np

from rljax.config.fields import Config
from rljax.graders.reward_model import RewardModel
from rljax.rewards import contract, registry
from rljax.tasks.scoring import Scored
from rljax.tasks.task import Task

WRONG_SCORES = (0.0, -1.0)  # What a pass-or-fail reward gives for a wrong response.
# A verdict plus a bonus, such as 0, 0.1, 1 and 1.1, passes full marks and still has an accuracy.
_MOST_LEVELS_WITH_A_BONUS = 4


def may_have_accuracy(task: Task) -> bool:
    """Returns False if the task's main reward is known not to say whether a response is right."""
    if not task.rewards:
        return False
    if _has_own_full_marks(task):
        return True
    function = task.rewards[task.main].function
    if registry.built_in_name(function) == "think_format":
        return len(task.rewards) == 1  # Alone, the format is the whole task.
    is_reward_model = any(isinstance(layer, RewardModel) for layer in contract.layers(function))
    return not (is_reward_model or registry.is_shaping(function))


def has_accuracy(task: Task, groups: Sequence[Scored]) -> bool:
    """Returns whether the share of the task's responses that reach full marks is an accuracy.

    It isn't for a continuous reward: one that gives partial scores and never full marks, or one
    whose scores run on past full marks. The answer depends on these groups alone, so that a
    resumed run and `rljax eval` agree with an unbroken run.
    """
    if not may_have_accuracy(task):
        return False
    if _has_own_full_marks(task):
        return True
    scores = np.concatenate([group.main_scores for group in groups])
    levels = np.unique(scores[~np.isnan(scores)])
    if not task.is_right(levels).any():
        return any(np.all(levels == wrong) for wrong in WRONG_SCORES)
    return not exceeds_full_marks(task, levels) or len(levels) <= _MOST_LEVELS_WITH_A_BONUS


def exceeds_full_marks(task: Task, scores: np.ndarray) -> bool:
    return bool(np.any(scores > task.full_marks + 1e-6))


def tasks_with_accuracy(tasks: Sequence[Task], groups: Sequence[Scored]) -> set[int]:
    """Returns the indices of the tasks that have an accuracy over their groups among `groups`."""
    found = set()
    for index, task in enumerate(tasks):
        task_groups = [scored for scored in groups if scored.group.prompt.task == index]
        if task_groups and has_accuracy(task, task_groups):
            found.add(index)
    return found


def _has_own_full_marks(task: Task) -> bool:
    """A user who sets `full_marks` has said which scores are right, whatever the reward."""
    return task.full_marks != Config.full_marks
