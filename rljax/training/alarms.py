"""Warns that a run isn't learning, or that its rewards are broken.

While a run goes on, `Alarms` looks at each step's scored groups, and `history_warnings` at the
metrics so far. `report_warnings` diagnoses a run from its folder, for the report.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from statistics import fmean

import numpy as np

from rljax.config.fields import ESTIMATORS
from rljax.errors import RljaxError
from rljax.tasks.scoring import ScoredGroup
from rljax.tasks.task import Task
from rljax.training.metrics import Metrics, exceeds_full_marks, has_accuracy, pooled_mean
from rljax.training.report_data import RunRecord

_RECENT_STEPS = 5  # How many steps a warning about "recent" responses looks at.
_HIGH_TRUNCATED_FRACTION = 0.25
_STALLED_STEPS_TO_WARN = 3
_UNSCORED_STEPS_TO_STOP = 3
_NEGLIGIBLE_ADVANTAGE = 1e-4  # Rounding can give this much.

# The thresholds of the report's warnings.
_LOW_ENTROPY_RATIO = 0.2  # Of the entropy at the start.
_HIGH_WAITING_SHARE = 0.2
_HIGH_FLAT_FRACTION = 0.75
_HIGH_UNSCORED_FRACTION = 0.1
_HIGH_REPEAT_RATIO = 0.5
_HIGH_FLOAT32_GAP = 0.01
_HIGH_ROUNDED_GAP = 0.5  # In 16 bits, or with an int8 KV cache.
_LEAST_TREND = 0.1  # A smaller change, as a share of the first value, may be noise.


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
    recent = [line for line in history[-_RECENT_STEPS:] if "truncated_advantage" in line]
    if len(recent) < 2 or not any(name.endswith("rewards/cosine_length") for name in recent[-1]):
        return ""
    share = pooled_mean(line["truncated_fraction"] for line in recent)
    advantage = sum(
        line["truncated_fraction"] * (line["truncated_advantage"] or 0) for line in recent
    )
    if share <= _HIGH_TRUNCATED_FRACTION or advantage <= _NEGLIGIBLE_ADVANTAGE:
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


def report_warnings(run: RunRecord) -> Iterator[str]:
    """Yields a warning, with advice, for each common way in which the run is going wrong."""
    for check in (
        _entropy_collapse_warning,
        _flat_groups_warning,
        _truncation_warning,
        _missing_scores_warning,
        _sampler_mismatch_warning,
        _unbalanced_devices_warning,
    ):
        if text := check(run):  # A check returns "" if all is well.
            yield text


def _entropy_collapse_warning(run: RunRecord) -> str:
    start = fmean(_values(run, "entropy")[:_RECENT_STEPS])
    entropy = _recent_mean(run, "entropy")
    if entropy >= _LOW_ENTROPY_RATIO * start:
        return ""
    return (
        f"Entropy collapse: it fell from {start:.2f} to {entropy:.2f}, so the model explores "
        f"little. Lower optimizer.learning_rate{_suggest_if_off(run, 'loss.mask_mastered')}."
    )


def _flat_groups_warning(run: RunRecord) -> str:
    """Warns if most groups are flat, which means that all their rewards are equal."""
    config = run.config
    estimator = config.get("advantage.estimator")
    is_custom_estimator = estimator not in (None, *ESTIMATORS)
    flat_groups_can_teach = (
        estimator in ("reinforce_pp", "gae")
        or config.get("rollout.group_size") == 1
        or config.get("teacher.name")
        or (is_custom_estimator and not config.get("rollout.dynamic_sampling"))
    )
    if flat_groups_can_teach and run.series("signal_fraction"):
        share = 1 - _recent_mean(run, "signal_fraction")
        unit = "responses"
    else:
        share = _recent_mean(run, "flat_fraction")
        unit = "groups"
    if share <= _HIGH_FLAT_FRACTION:
        return ""
    last = run.history[-1]
    if last.get("signal_fraction", 1 - last.get("flat_fraction", 0)) == 0:
        advice = f"In the last step, {stall_reason(last)}"
    else:
        advice = f"Raise rollout.group_size{_suggest_if_off(run, 'rollout.dynamic_sampling')}."
    return f"Flat groups: {share:.0%} of recent {unit} have no signal. {advice}"


def _truncation_warning(run: RunRecord) -> str:
    if warning := rewarded_truncation_warning(run.history):
        return warning
    share = _recent_mean(run, "truncated_fraction")
    if share <= _HIGH_TRUNCATED_FRACTION:
        return ""
    diagnosis = "."
    if length_trend := _trend(run, "response_length"):
        start, recent = length_trend
        truncation_trend = _trend(run, "truncated_fraction")
        if recent > start:
            diagnosis = f", and they have grown from {start:.0f} to {recent:.0f} tokens."
        elif not truncation_trend or truncation_trend[1] < truncation_trend[0]:
            diagnosis = (
                f", and they have shrunk from {start:.0f} to {recent:.0f} tokens, so the model may "
                "be learning to stop early."
            )
    if _recent_mean(run, "repeat_ratio") > _HIGH_REPEAT_RATIO:
        advice = "Most of those cut off end in a loop, so add the reward repetition."
    else:
        advice = "Raise rollout.max_new_tokens."
    return f"Truncation: {share:.0%} of recent responses are cut off{diagnosis} {advice}"


def _missing_scores_warning(run: RunRecord) -> str:
    shares = {"recent responses": _recent_mean(run, "unscored_fraction")}
    evaluation = run.last_evaluation()
    if responses := evaluation.get("eval_prompts", 0) * evaluation.get("eval_k", 1):
        shares["the last evaluation's responses"] = evaluation.get("eval_missing", 0) / responses
    too_high = [
        f"{share:.0%} of {description}"
        for description, share in shares.items()
        if share > _HIGH_UNSCORED_FRACTION
    ]
    if not too_high:
        return ""
    return (
        f"Missing scores: {' and '.join(too_high)} have no main reward. Accuracy counts them as "
        "wrong, and the mean reward leaves them out. Check that function, and any judge it asks."
    )


def _sampler_mismatch_warning(run: RunRecord) -> str:
    """Warns if the sampler's log-probs differ from the learner's by more than rounding explains."""
    if run.config.get("rollout.keep_cache") and run.config.get("rollout.schedule") != "sync":
        gap = _values(run, "logprob_gap")[0]  # Later steps attend to the keys of older weights.
        step = "the first step"
    else:
        gap = _recent_mean(run, "logprob_gap")
        step = "a recent step"
    if run.config.get("rollout.cache_dtype"):
        limit = _HIGH_ROUNDED_GAP
        advice = "Set rollout.cache_dtype to None"
    elif run.is_float32:
        limit = _HIGH_FLOAT32_GAP
        advice = "Check the engine"
    else:
        limit = _HIGH_ROUNDED_GAP
        advice = "Set model.dtype to float32"
    if gap <= limit:
        return ""
    return (
        f"Sampler mismatch: {step}'s largest gap in log-prob is about {gap:.2g}. "
        f"{advice}{_suggest_if_off(run, 'loss.importance_cap')}."
    )


def _unbalanced_devices_warning(run: RunRecord) -> str:
    """Says which side to give more devices, if the sampler and the learner have their own."""
    if not (run.config.get("rollout.devices") and run.config.get("rollout.asynchronous")):
        return ""

    def recent_seconds(metric: str) -> float:
        # The first step compiles, and has no earlier update to sample during.
        return sum(_values(run, metric)[1:][-_RECENT_STEPS:])

    total = recent_seconds("step_seconds")
    if not total:
        return ""
    learner_share = recent_seconds("learner_wait_seconds") / total
    sampler_share = recent_seconds("sampler_wait_seconds") / total
    reward_share = recent_seconds("reward_seconds") / total
    if learner_share - sampler_share > _HIGH_WAITING_SHARE:
        return (
            f"Idle learner: it waited for the sampler for {learner_share:.0%} of recent steps' "
            "time. Give the sampler more devices, by raising rollout.devices."
        )
    if sampler_share - learner_share <= _HIGH_WAITING_SHARE:
        return ""
    idle = f"Idle sampler: it waited for the learner for {sampler_share:.0%} of recent steps' time."
    if reward_share > sampler_share / 2:
        return f"{idle} The learner was waiting for scores, so raise scoring.workers."
    return f"{idle} Give the learner more devices, by lowering rollout.devices."


def _trend(run: RunRecord, metric: str) -> tuple[float, float] | None:
    """Returns the metric's first and recent means, if it has clearly moved and hasn't turned."""
    values = _values(run, metric)
    window = min(_RECENT_STEPS, len(values) // 2)
    if window < 2:
        return None
    start = fmean(values[:window])
    previous = fmean(values[-2 * window : -window])
    recent = fmean(values[-window:])
    noise = _LEAST_TREND * start
    latest_changes = (recent - previous, values[-1] - values[-window])
    is_rising = recent > start + noise and min(latest_changes) >= -noise
    is_falling = recent < start - noise and max(latest_changes) <= _LEAST_TREND * recent
    return (start, recent) if is_rising or is_falling else None


def _values(run: RunRecord, metric: str) -> list[float]:
    """Returns the metric's values in order, or a single 0 if it was never logged."""
    return list(run.series(metric).values()) or [0.0]


def _recent_mean(run: RunRecord, metric: str) -> float:
    return fmean(_values(run, metric)[-_RECENT_STEPS:])


def _suggest_if_off(run: RunRecord, field: str) -> str:
    """Returns a clause that suggests setting a config field, unless the run has it on already."""
    return "" if run.config.get(field) else f", or set {field}"
