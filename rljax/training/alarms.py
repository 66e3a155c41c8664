"""Warnings, while a run goes on, that its rewards may not be what its user thinks."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from rljax.errors import RljaxError
from rljax.tasks.scoring import ScoredGroup
from rljax.tasks.task import Task
from rljax.training import metrics as accuracy
from rljax.training.metrics import Metrics, mean

_IDLE_STEPS_TO_WARN = 3
_UNSCORED_STEPS_TO_STOP = 3
RECENT_STEPS = 5
MANY_CUT_OFF = 0.25
_ROUNDING = 1e-4


class Alarms:
    def __init__(self, tasks: Sequence[Task], warn: Callable[[str], None]) -> None:
        self._tasks = tasks
        self._warn = warn
        self._raised: set[tuple[int, int, str]] = set()
        self._unscored_steps = 0

    def check_scores(self, scored: Sequence[ScoredGroup]) -> None:
        """Warns about a step's groups. Each warning is given once in a run."""
        self._unscored_steps += 1
        for index, task in enumerate(self._tasks):
            own = [each for each in scored if each.group.prompt.task == index]
            is_scored = any(not np.isnan(group.main_scores).all() for group in own)
            if is_scored or (own and not task.is_rewarded):
                self._unscored_steps = 0
            for text in _of_calls(own) if (index, -1, "calls") not in self._raised else ():
                self._raised.add((index, -1, "calls"))
                self._warn(text)
            for column in range(len(task.rewards) if own else 0):
                for kind, text in _of_reward(task, column, own):
                    if (index, column, kind) not in self._raised:
                        self._raised.add((index, column, kind))
                        self._warn(text)

    def raise_if_nothing_is_scored(self) -> None:
        """Stops a run whose reward gives only None, as one does that hides its judge's outage."""
        if self._unscored_steps >= _UNSCORED_STEPS_TO_STOP:
            raise RljaxError(
                f"The main reward was missing for every response of the last "
                f"{self._unscored_steps} steps. Check that function, and any judge that it asks."
            )


def of_history(history: Sequence[Metrics]) -> Iterator[str]:
    if history[-1].get("skipped_updates"):
        yield "An update was skipped, since its loss or gradient wasn't finite."
    idle = 0
    for metrics in reversed(history):
        if metrics.get("signal_fraction", 1):
            break
        idle += 1
    if idle and idle % _IDLE_STEPS_TO_WARN == 0:
        reason = stall_reason(history[-1])
        if any(stall_reason(metrics) != reason for metrics in history[-idle:]):
            reason = f"in the last of them, {reason}"
        yield f"No learning signal for {idle} steps: {reason}"
    if (text := running_to_the_limit(history)) and not running_to_the_limit(history[:-1]):
        yield text


def running_to_the_limit(history: Sequence[Metrics]) -> str:
    """Returns a warning if a length-scaled reward has lately paid for being cut off."""
    recent = [line for line in history[-RECENT_STEPS:] if "truncated_advantage" in line]
    if len(recent) < 2 or not any(x.endswith("rewards/cosine_length") for x in recent[-1]):
        return ""
    share = mean([[line["truncated_fraction"] for line in recent]])
    gain = sum(line["truncated_fraction"] * (line["truncated_advantage"] or 0) for line in recent)
    if share <= MANY_CUT_OFF or gain <= _ROUNDING:
        return ""
    return (
        f"The model is being paid to run to the limit: {share:.0%} of recent responses are cut "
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


def _of_calls(scored: Sequence[ScoredGroup]) -> Iterator[str]:
    episodes = [x.episode for each in scored for x in each.group.responses if x.episode]
    errors = Counter(error for episode in episodes for error in episode.errors)
    if 2 * errors.total() > (calls := sum(episode.calls for episode in episodes)):
        yield (
            f"{errors.total()} of a step's {calls} calls to tools or the environment failed, most "
            f"often with: {errors.most_common(1)[0][0][:300]}"
        )


def _of_reward(task: Task, column: int, scored: Sequence[ScoredGroup]) -> Iterator[tuple[str, str]]:
    name = task.rewards[column].name
    as_main = np.concatenate([[], *(each.main_scores for each in scored if each.main == column)])
    if accuracy.exceeds_full_marks(task, as_main):
        effect = "Accuracy counts any score from there up"
        if not accuracy.has_accuracy(task, scored):
            effect = "It looks continuous, so there is no accuracy"
        yield (
            "over",
            (
                f"The main reward {name!r} gave {np.nanmax(as_main):g}, above full marks, which "
                f"are {task.full_marks:g}. {effect}: set full_marks or main_reward."
            ),
        )
    # One of several that share the rows out isn't missing where another applies.
    applying = [
        each.scores[:, column]
        for each in scored
        if column not in task.main_candidates
        or each.main == column
        or each.failures
        or not np.isnan(each.scores[:, column]).all()
    ]
    missing = np.isnan(np.concatenate([[], *applying]))
    if 2 * missing.sum() > len(missing):
        yield (
            "missing",
            (
                f"The reward {name!r} is missing for {missing.mean():.0%} of a step's responses, "
                "so little is learned from it. Check that function, and any judge that it asks."
            ),
        )
