"""From a step's scores to each response's advantage, and who counts in the loss."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import jax
import numpy as np

from rljax import advantages
from rljax.config import Config
from rljax.training.scoring import Scored
from rljax.training.tasks import Task

_GATE_OPENS_AT = 0.5

_ESTIMATORS: dict[str, Callable[[jax.Array, jax.Array], jax.Array]] = {
    "lite_ppo": lambda rewards, _: advantages.lite_ppo(rewards),
    "grpo": lambda rewards, _: advantages.grpo(rewards),
    "dr_grpo": lambda rewards, _: advantages.dr_grpo(rewards),
    "rloo": lambda rewards, _: advantages.rloo(rewards),
    "reinforce_pp": advantages.reinforce_pp,
}


class Shaped(NamedTuple):
    """A group's rewards as the advantage function reads them."""

    scored: Scored
    total: np.ndarray  # [G]: the weighted sum, and NaN where the main reward is missing.
    correct: np.ndarray  # [G]: the main reward is at full marks, before any shaping.
    counted: np.ndarray  # [G]: the response is in the loss, and in its denominator.
    has_signal: bool


class Credit(NamedTuple):
    """Each is [P, G]."""

    advantages: np.ndarray
    counted: np.ndarray
    positive: np.ndarray


def overlong_penalty(lengths: np.ndarray, limit: int, share: float) -> np.ndarray:
    """DAPO's: 0 until the last `share` of the limit, then falling linearly to −1."""
    return np.clip((limit - lengths) / (share * limit) - 1, -1, 0)


def shape(scored: Scored, task: Task, config: Config) -> Shaped:
    responses, raw = scored.group.responses, scored.scores
    truncated = np.array([response.truncated for response in responses])
    names, rewards = [reward.name for reward in task.rewards], raw.copy()
    for column, reward in enumerate(task.rewards):
        if reward.gate:
            gate = raw[:, names.index(reward.gate)]
            closed = gate < _GATE_OPENS_AT
            rewards[closed, column] = np.minimum(gate, raw[:, column])[closed]
    correct = raw[:, 0] >= task.full_marks
    if config.advantage.truncated == "zero":
        rewards[truncated] = 0
    missing = np.isnan(rewards[:, 0])
    rewards[missing] = np.nan

    total = _with_group_means(rewards) @ np.array([reward.weight for reward in task.rewards])
    if share := config.advantage.overlong_share:
        lengths = np.array([len(response) for response in responses])
        total += overlong_penalty(lengths, config.rollout.max_new_tokens, share)
    total = np.where(missing, np.nan, total).astype(np.float32)
    counted = ~missing & ~(truncated & (config.advantage.truncated == "mask"))
    return Shaped(scored, total, correct, counted, has_signal=len(set(total[~missing])) > 1)


def assign(batch: Sequence[Shaped], config: Config) -> Credit:
    """Under dynamic sampling, a group with no signal only fills a place: it counts nowhere."""
    kept = np.array([[s.has_signal or not config.rollout.dynamic_sampling] for s in batch])
    totals = np.where(kept, [shaped.total for shaped in batch], np.nan)
    lengths = np.array([list(map(len, shaped.scored.group.responses)) for shaped in batch])
    return Credit(
        advantages=np.asarray(_estimate(config.advantage.estimator, totals, lengths)),
        counted=kept & np.array([shaped.counted for shaped in batch]),
        positive=np.array([shaped.correct for shaped in batch]),
    )


@partial(jax.jit, static_argnums=0)
def _estimate(estimator: str, totals: jax.Array, lengths: jax.Array) -> jax.Array:
    return _ESTIMATORS[estimator](totals, lengths)


def _with_group_means(rewards: np.ndarray) -> np.ndarray:
    """A failed reward counts as its group's mean, which neither helps nor harms the response."""
    present = ~np.isnan(rewards)
    means = np.nansum(rewards, axis=0, dtype=np.float64) / np.maximum(present.sum(axis=0), 1)
    return np.where(present, rewards, means)
