"""Plain warnings about a run that looks healthy and isn't."""

from collections.abc import Iterator
from statistics import fmean

from rljax.config.fields import ESTIMATORS
from rljax.runs.alarms import MANY_CUT_OFF, RECENT_STEPS, running_to_the_limit, stall_reason
from rljax.runs.report.records import Record

_ENTROPY_KEPT = 0.2
_FLAT_SHARE = 0.75
_MANY_UNSCORED = 0.1
_MOSTLY_LOOPS = 0.5
_LEAST_TREND = 0.1  # A smaller change, as a share of the first value, may be noise.
_FLOAT32_GAP = 0.01
_BFLOAT16_GAP = 0.5


def warnings(record: Record) -> Iterator[str]:
    for check in (_entropy_collapse, _flat_groups, _truncation, _unscored, _sampler_mismatch):
        if text := check(record):
            yield text


def _entropy_collapse(record: Record) -> str:
    start = fmean(_values(record, "entropy")[:RECENT_STEPS])
    entropy = _recent(record, "entropy")
    if entropy >= _ENTROPY_KEPT * start:
        return ""
    return (
        f"Entropy collapse: it fell from {start:.2f} to {entropy:.2f}, so the model explores "
        f"little. Lower optimizer.learning_rate{_or_set(record, 'loss.mask_mastered')}."
    )


def _flat_groups(record: Record) -> str:
    config = record.config
    estimator = config.get("advantage.estimator")
    is_users = estimator not in (None, *ESTIMATORS)
    flat_groups_can_teach = (
        estimator in ("reinforce_pp", "gae")
        or config.get("rollout.group_size") == 1
        or config.get("teacher.name")
        or (is_users and not config.get("rollout.dynamic_sampling"))
    )
    share = _recent(record, "flat_fraction")
    counted = "groups"
    if flat_groups_can_teach and record.series("signal_fraction"):
        share = 1 - _recent(record, "signal_fraction")
        counted = "responses"
    if share <= _FLAT_SHARE:
        return ""
    last = record.history[-1]
    advice = f"Raise rollout.group_size{_or_set(record, 'rollout.dynamic_sampling')}."
    if last.get("signal_fraction", 1 - last.get("flat_fraction", 0)) == 0:
        advice = f"In the last step, {stall_reason(last)}"
    return f"Flat groups: {share:.0%} of recent {counted} have no signal. {advice}"


def _truncation(record: Record) -> str:
    if paid := running_to_the_limit(record.history):
        return paid
    share = _recent(record, "truncated_fraction")
    if share <= MANY_CUT_OFF:
        return ""
    diagnosis = "."
    if trend := _trend(record, "response_length"):
        start, now = trend
        cut_off = _trend(record, "truncated_fraction")
        if now > start:
            diagnosis = f", and they have grown from {start:.0f} to {now:.0f} tokens."
        elif not cut_off or cut_off[1] < cut_off[0]:
            diagnosis = (
                f", and they have shrunk from {start:.0f} to {now:.0f} tokens, so the model may "
                "be learning to stop early."
            )
    advice = "Raise rollout.max_new_tokens."
    if _recent(record, "repeat_ratio") > _MOSTLY_LOOPS:
        advice = "Most of those cut off end in a loop, so add the reward repetition."
    return f"Truncation: {share:.0%} of recent responses are cut off{diagnosis} {advice}"


def _unscored(record: Record) -> str:
    shares = {"recent responses": _recent(record, "unscored_fraction")}
    evaluation = record.last_evaluation()
    if responses := evaluation.get("eval_prompts", 0) * evaluation.get("eval_k", 1):
        shares["the last evaluation's responses"] = evaluation.get("eval_missing", 0) / responses
    many = [f"{share:.0%} of {which}" for which, share in shares.items() if share > _MANY_UNSCORED]
    if not many:
        return ""
    return (
        f"Missing scores: {' and '.join(many)} have no main reward. Accuracy counts them as "
        "wrong, and the mean reward leaves them out. Check that function, and any judge it asks."
    )


def _sampler_mismatch(record: Record) -> str:
    gap = _recent(record, "logprob_gap")
    which = "a recent step"
    if record.config.get("rollout.keep_cache") and record.config.get("rollout.schedule") != "sync":
        gap = _values(record, "logprob_gap")[0]  # Later steps attend to the keys of older weights.
        which = "the first step"
    if gap <= (_FLOAT32_GAP if record.is_float32 else _BFLOAT16_GAP):
        return ""
    advice = "Check the engine" if record.is_float32 else "Set model.dtype to float32"
    return (
        f"Sampler mismatch: {which}'s largest gap in log-prob is about {gap:.2g}. "
        f"{advice}{_or_set(record, 'loss.importance_cap')}."
    )


def _trend(record: Record, metric: str) -> tuple[float, float] | None:
    """Returns the metric's first and recent means, if it has clearly moved and hasn't turned."""
    values = _values(record, metric)
    window = min(RECENT_STEPS, len(values) // 2)
    if window < 2:
        return None
    start = fmean(values[:window])
    before = fmean(values[-2 * window : -window])
    now = fmean(values[-window:])
    noise = _LEAST_TREND * start
    lately = (now - before, values[-1] - values[-window])
    if now > start + noise and min(lately) >= -noise:
        return start, now
    if now < start - noise and max(lately) <= _LEAST_TREND * now:
        return start, now
    return None


def _values(record: Record, metric: str) -> list[float]:
    return list(record.series(metric).values()) or [0.0]


def _recent(record: Record, metric: str) -> float:
    return fmean(_values(record, metric)[-RECENT_STEPS:])


def _or_set(record: Record, field: str) -> str:
    return "" if record.config.get(field) else f", or set {field}"
