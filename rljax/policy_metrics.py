"""A step's metrics of its responses: their cost and staleness, episodes and the teacher."""

from collections.abc import Sequence

import numpy as np

from rljax.rollout.scheduler import RolloutCounters
from rljax.trajectories import Group, Response

_OF_TURNS = ("restarted_episodes", "waiting_seconds")


def of_staleness(groups: Sequence[Group], version: int) -> dict[str, float]:
    versions = [r.versions[r.written] for group in groups for r in group.responses]
    lags = version - np.concatenate(versions)
    return {
        "useful_tokens": len(lags),
        "staleness": float(lags.sum() / max(len(lags), 1)),
        "max_staleness": int(lags.max(initial=0)),
    }


def of_counters(counters: RolloutCounters, slots: int, has_turns: bool) -> dict[str, float]:
    places = counters.decode_steps * slots
    return {
        "bubble_ratio": 1 - counters.generated_tokens / places if places else 0.0,
        **{name: x for name, x in vars(counters).items() if has_turns or name not in _OF_TURNS},
    }


def of_teacher(responses: Sequence[Response]) -> dict[str, float]:
    """The mean of log π_sampler − log π_teacher, if a teacher has scored them."""
    if not all("teacher_logprobs" in response.columns for response in responses):
        return {}
    gaps = np.concatenate(
        [(r.logprobs - r.columns["teacher_logprobs"])[r.written] for r in responses]
    )
    return {"teacher_kl": float(gaps.sum(dtype=np.float64) / max(gaps.size, 1))}


def of_episodes(responses: Sequence[Response]) -> dict[str, float]:
    """Means over those that had something to answer them, and the share of calls that failed."""
    own = {response: response.episode for response in responses if response.episode}
    if not own:
        return {}
    calls = sum(episode.calls for episode in own.values())
    totals = {
        "turns": sum(episode.turns for episode in own.values()),
        "calls": calls,
        "tool_tokens": sum(len(x) - x.length - int(x.written.argmax()) for x in own),
        "tool_seconds": sum(episode.seconds for episode in own.values()),
        "turn_limit_fraction": sum(episode.is_out_of_turns for episode in own.values()),
    }
    failed = sum(len(episode.errors) for episode in own.values()) / max(calls, 1)
    return {name: total / len(own) for name, total in totals.items()} | {"failed_calls": failed}
