"""Warns, while a run goes on, that it isn't learning or that its rewards are broken.

`Alarms` looks at each step's scored groups, and `history_warnings` at the metrics so far.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from rljax.errors import RljaxError
from rljax.tasks.scoring import ScoredGroup
from rljax.tasks.task import Task
from rljax.training.metrics import Metrics, exceeds_full_marks, has_accuracy, pooled_mean

RECENT_STEPS = 5  # How many steps a warning about "recent" responses looks at.
HIGH_TRUNCATED_FRACTION = 0.25
_STALLED_STEPS_TO_WARN = 3
_UNSCORED_STEPS_TO_STOP = 3
_NEGLIGIBLE_ADVANTAGE = 1e-4  # Rounding can give this much.


class Alarms:
    """Checks each step's scores and tool calls, and gives each warning once in a run."""

    def __init__(self, tasks: Sequence[Task], warn: Callable[[str], None]) -> None:
        self._tasks = tasks
        self._warn = warn
        self._warnings_given: set[tuple] = set()
        self._unscored_steps = 0  # In a row, up to the last step.

    def check_scores(self, scored: Sequence[ScoredGroup]) -> None:
        """Warns if many of a step's tool calls failed, or if a reward is missing or too high."""
        self._unscored_steps += 1
        for index, task in enumerate(self._tasks):
            groups = [group for group in scored if group.group.prompt.task == index]
            if not groups:
                continue
            is_scored = any(not np.isnan(group.main_scores).all() for group in groups)
            if is_scored or not task.is_rewarded:
                self._unscored_steps = 0
            self._warn_once(("failed calls", index), _failed_calls_warning(groups))
            for column in range(len(task.rewards)):
                too_high = _above_full_marks_warning(task, column, groups)
                self._warn_once(("above full marks", index, column), too_high)
                missing = _missing_reward_warning(task, column, groups)
                self._warn_once(("missing reward", index, column), missing)

    def raise_if_nothing_is_scored(self) -> None:
        """Stops a run whose main reward gives only None, as it may if its judge is down."""
        if self._unscored_steps >= _UNSCORED_STEPS_TO_STOP:
            raise RljaxError(
                f"The main reward was missing for every response of the last "
                f"{self._unscored_steps} steps. Check that function, and any judge that it asks."
            )

    def _warn_once(self, key: tuple, warning: str) -> None:
        """Gives the warning, unless it is empty or one with this key has been given."""
        if warning and key not in self._warnings_given:
            self._warnings_given.add(key)
            self._warn(warning)


def history_warnings(history: Sequence[Metrics]) -> Iterator[str]:
    """Yields the warnings that are due after the last step of `history`."""
    if history[-1].get("skipped_updates"):
        yield "An update was skipped, since its loss or gradient wasn't finite."

    stalled_steps = 0
    for line in reversed(history):
        if line.get("signal_fraction", 1):
            break
        stalled_steps += 1
    if stalled_steps and stalled_steps % _STALLED_STEPS_TO_WARN == 0:
        reason = stall_reason(history[-1])
        if any(stall_reason(line) != reason for line in history[-stalled_steps:]):
            reason = f"in the last of them, {reason}"
        yield f"No learning signal for {stalled_steps} steps: {reason}"

    warning = rewarded_truncation_warning(history)
    if warning and not rewarded_truncation_warning(history[:-1]):
        yield warning


def rewarded_truncation_warning(history: Sequence[Metrics]) -> str:
    """Returns a warning if the reward `cosine_length` has lately favoured truncation, or ""."""
    recent = [line for line in history[-RECENT_STEPS:] if "truncated_advantage" in line]
    if len(recent) < 2 or not any(name.endswith("rewards/cosine_length") for name in recent[-1]):
        return ""
    share = pooled_mean(line["truncated_fraction"] for line in recent)
    advantage = sum(
        line["truncated_fraction"] * (line["truncated_advantage"] or 0) for line in recent
    )
    if share <= HIGH_TRUNCATED_FRACTION or advantage <= _NEGLIGIBLE_ADVANTAGE:
        return ""
    return (
        f"The reward favours truncated responses: {share:.0%} of recent responses are cut "
        "off, and they rank above those that finish. cosine_length penalises a long wrong answer "
        "least. Start from a model that is right more often, or set rewards to math."
    )


def stall_reason(metrics: Metrics) -> str:
    """Returns why a step had nothing to learn from, and what to do about it."""
    unscored = metrics.get("unscored_fraction") or 0
    has_no_reward = "reward" in metrics and metrics["reward"] is None
    if has_no_reward and "teacher_kl" in metrics and not unscored:
        return "the model agrees with its teacher on every token. Use a stronger teacher."
    if has_no_reward or unscored == 1:
        return "the main reward is missing for every response. Check the reward function."
    if unscored >= 0.5:
        return "the main reward is missing for half of the responses or more. Check that function."
    if metrics.get("truncated_fraction") == 1:
        return "all responses are truncated. Raise rollout.max_new_tokens."
    if metrics.get("flat_fraction", 1) < 1:
        return (
            "the rewards differ, but no response in the loss has an advantage. Check the "
            "advantage function and advantage.truncated."
        )
    if metrics.get("accuracy") == 1:
        return "all responses are right. Use harder prompts."
    if metrics.get("accuracy") == 0:
        responses = "responses with a score" if unscored else "responses"
        return f"all {responses} are wrong. Read the samples, and try easier prompts."
    return "each group's rewards are equal. Raise rollout.group_size or the temperature."


def _failed_calls_warning(groups: Sequence[ScoredGroup]) -> str:
    """Returns a warning if most calls to tools or to the environment failed, or ""."""
    responses = [response for scored in groups for response in scored.group.responses]
    episodes = [response.episode for response in responses if response.episode]
    errors = Counter(error for episode in episodes for error in episode.errors)
    calls = sum(episode.calls for episode in episodes)
    if 2 * errors.total() <= calls:
        return ""
    commonest_error, _ = errors.most_common(1)[0]
    return (
        f"{errors.total()} of a step's {calls} calls to tools or the environment failed, most "
        f"often with: {commonest_error[:300]}"
    )


def _above_full_marks_warning(task: Task, column: int, groups: Sequence[ScoredGroup]) -> str:
    """Returns a warning if reward `column`, as a main reward, scored above full marks, or ""."""
    scores = np.concatenate([[], *(group.main_scores for group in groups if group.main == column)])
    if not exceeds_full_marks(task, scores):
        return ""
    if has_accuracy(task, groups):
        effect = "Accuracy counts any score at or above full marks as right"
    else:
        effect = "It looks continuous, so there is no accuracy"
    return (
        f"The main reward {task.rewards[column].name!r} gave {np.nanmax(scores):g}, above full "
        f"marks, which are {task.full_marks:g}. {effect}: set full_marks or main_reward."
    )


def _missing_reward_warning(task: Task, column: int, groups: Sequence[ScoredGroup]) -> str:
    """Returns a warning if reward `column` is missing for most responses, or ""."""

    def applies_to(group: ScoredGroup) -> bool:
        """Where several main rewards divide the rows, each gives None for the others' rows."""
        if column not in task.main_candidates or group.main == column or group.failures:
            return True
        return not np.isnan(group.scores[:, column]).all()

    scores = [group.scores[:, column] for group in groups if applies_to(group)]
    is_missing = np.isnan(np.concatenate([[], *scores]))
    if 2 * is_missing.sum() <= len(is_missing):
        return ""
    return (
        f"The reward {task.rewards[column].name!r} is missing for {is_missing.mean():.0%} of a "
        "step's responses, so little is learned from it. Check that function, and any judge that "
        "it asks."
    )
