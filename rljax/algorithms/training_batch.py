"""From a step's scores to advantages, and who counts in the loss."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from fastdigest import TDigest

from rljax import advantages
from rljax.advantages import moments
from rljax.algorithms import advantage_plugin
from rljax.algorithms.advantage_plugin import Estimate, Estimator, Inputs
from rljax.config.fields import AdvantageConfig, SelectionConfig
from rljax.learner.learner import TrainingTargets
from rljax.tasks.scoring import ScoredGroup
from rljax.tasks.task import MAIN, Task
from rljax.trajectories import Group

# From a group's scores to the rewards that an advantage function reads.

_GATE_OPENS_AT = 0.5


class RewardedGroup(NamedTuple):
    """R counts the rewards of all the run's tasks, and then the overlong penalty if it is on."""

    scored: ScoredGroup
    rewards: np.ndarray  # [G, R]: NaN where missing, where the task lacks it, or at weight 0.
    weights: np.ndarray  # [R]
    total: np.ndarray  # [G]: the weighted sum, and NaN where the main reward is missing.
    correct: np.ndarray  # [G]: the main reward is at full marks, before any shaping.
    counted: np.ndarray  # [G]: the response is in the loss, and in its denominator.
    selected: np.ndarray  # [G]: the advantage function reads its rewards.
    has_signal: bool = True  # What that function reads isn't constant.

    @property
    def group(self) -> Group:
        return self.scored.group

    @property
    def lengths(self) -> np.ndarray:
        return np.array([response.length for response in self.group.responses])


def overlong_penalty(lengths: np.ndarray, limit: int, share: float) -> np.ndarray:
    """DAPO's: 0 until the last `share` of the limit, then falling linearly to −1."""
    return np.clip((limit - lengths) / (share * limit) - 1, -1, 0)


class RewardCombiner:
    def __init__(self, tasks: Sequence[Task], config: AdvantageConfig, max_new_tokens: int) -> None:
        self._tasks, self._config, self._max_new_tokens = tasks, config, max_new_tokens
        # Tasks share a dimension where their rewards have the same name.
        names = dict.fromkeys(reward.name for task in tasks for reward in task.rewards)
        self.dimensions = [*names, *["overlong penalty"] * bool(config.overlong_share)] or ["none"]

    def __call__(self, scored: ScoredGroup) -> RewardedGroup:
        config = self._config
        task, responses = self._tasks[scored.group.prompt.task], scored.group.responses
        raw = {
            reward.name: scores
            for reward, scores in zip(task.rewards, scored.scores.T, strict=True)
        }
        main = raw[MAIN] = scored.main_scores
        truncated = np.array([response.truncated for response in responses])
        zeroed = truncated & (config.truncated == "zero")
        missing = np.isnan(main) & ~zeroed & task.is_rewarded

        names = self.dimensions
        rewards, weights = (
            np.full((len(responses), len(names)), np.nan, np.float32),
            np.zeros(len(names)),
        )
        for reward in task.rewards:
            values = raw[reward.name]
            if reward.gate:
                gate = raw[reward.gate]
                values = np.where(gate < _GATE_OPENS_AT, np.minimum(gate, values), values)
            # Where rewards are negative, a plain 0 would pay a response for being cut off.
            floor = np.nanmin(values[~zeroed], initial=0)
            column = names.index(reward.name)
            rewards[:, column], weights[column] = np.where(zeroed, floor, values), reward.weight
        if share := config.overlong_share:
            lengths = np.array([len(response) for response in responses])
            rewards[:, -1], weights[-1] = (
                overlong_penalty(lengths, self._max_new_tokens, share),
                1,
            )
        rewards[missing[:, None] | (weights == 0)] = np.nan

        unrewarded = missing | ~weights.any()  # With no weight at all, there is only a teacher.
        total = np.where(unrewarded, np.nan, (_with_group_means(rewards) * weights).sum(axis=1))
        counted = ~missing & ~(truncated & (config.truncated == "mask"))
        correct = task.is_right(main)
        return RewardedGroup(
            scored, rewards, weights, total.astype(np.float32), correct, counted, ~unrewarded
        )


def _with_group_means(rewards: np.ndarray) -> np.ndarray:
    """A failed reward counts as its group's mean, which neither helps nor harms the response."""
    present = ~np.isnan(rewards)
    means = np.nansum(rewards, axis=0, dtype=np.float64) / np.maximum(present.sum(axis=0), 1)
    return np.where(present, rewards, means)


# GFPO's filter: which of a group's responses the advantage function reads.


Digest = dict[str, Any] | None  # A t-digest of every group's mean reward so far, as JSON.

METRICS: dict[str, Callable[[RewardedGroup], np.ndarray]] = {
    "shortest": lambda weighed: -weighed.lengths,
    "token_efficiency": lambda weighed: weighed.total / weighed.lengths,
}
_KEPT_BY_QUARTILE = np.array([1, 1, 0.75, 0.5])  # From the hardest: 8, 8, 6 and 4 for k = 8.
_ROUNDING = 1e-6

_gfpo = jax.jit(advantages.gfpo)


def select_responses(
    groups: Sequence[RewardedGroup], config: SelectionConfig, digest: Digest, steps_done: int
) -> tuple[list[RewardedGroup], Digest]:
    if not config.metric:
        return list(groups), digest
    counts = np.full(len(groups), config.keep)
    if config.adaptive:
        means = np.array(
            [g.total[g.selected].mean() if g.selected.any() else np.nan for g in groups]
        )
        adapted, digest = adaptive_counts(means, config.keep, digest)
        counts = adapted if steps_done >= config.warmup_steps else counts
    filtered = []
    for weighed, count in zip(groups, counts, strict=True):
        scores = METRICS.get(config.metric, _users_metric)(weighed)
        # Only the mask is kept, since any estimator may follow.
        _, keep = _gfpo(weighed.total[None], scores[None], count)
        filtered.append(weighed._replace(selected=np.asarray(keep)[0]))
    return filtered, digest


def _users_metric(weighed: RewardedGroup) -> np.ndarray:
    return weighed.scored.metric


def adaptive_counts(means: np.ndarray, keep: int, digest: Digest) -> tuple[np.ndarray, Digest]:
    """Adds the groups' mean rewards to the digest, and then gives each group its k.

    The digest is rebuilt from JSON each time, so a resumed run has the very same one.
    """
    sketch = TDigest.from_dict(digest) if digest else TDigest()
    sketch.batch_update(means[~np.isnan(means)].tolist())
    if sketch.is_empty():
        return np.full(len(means), keep), None
    quartiles = np.array(sketch.quantile_vec([0.25, 0.5, 0.75]))
    # A mean equal to a quartile goes to the harder bucket.
    buckets = np.sum(means[:, None] > quartiles + _ROUNDING * np.abs(quartiles), axis=1)
    return np.maximum(np.ceil(keep * _KEPT_BY_QUARTILE[buckets]), 2).astype(int), sketch.to_dict()


# From a step's scores to advantages, and who counts in the loss.


class AdvantageComputer:
    """Holds what selection and the estimator carry from step to step."""

    def __init__(
        self,
        weigher: RewardCombiner,
        chosen: SelectionConfig,
        estimator: Estimator,
        drops_flat: bool,
        teachers_weight: float = 0.0,
    ) -> None:
        self._weigher, self._selection, self._estimator = weigher, chosen, estimator
        self._drops_flat, self._teachers_weight = drops_flat, teachers_weight
        self._digest: Digest = None

    def state(self) -> dict[str, Any]:
        return {
            "estimator": self._estimator.state(),
            "attributes": self._estimator.attributes.changed(),
            "digest": self._digest,
        }

    def restore(self, state: dict[str, Any]) -> None:
        self._estimator.restore(state["estimator"])
        self._estimator.attributes.restore(state.get("attributes", {}))
        self._digest = state["digest"]

    def weigh(self, scored: Sequence[ScoredGroup], step: int) -> list[RewardedGroup]:
        weighed = list(map(self._weigher, scored))
        weighed, self._digest = select_responses(weighed, self._selection, self._digest, step - 1)
        return [group._replace(has_signal=self._has_signal(group)) for group in weighed]

    def assign(self, batch: Sequence[RewardedGroup], step: int) -> tuple[TrainingTargets, Estimate]:
        """The estimate is for the metrics: it has each response's mean advantage."""
        # Under dynamic sampling, a group with no signal only fills a place: it counts nowhere.
        kept = np.array([[group.has_signal or not self._drops_flat] for group in batch])
        read, groups = kept & np.array([w.selected for w in batch]), [w.group for w in batch]
        inputs = Inputs(
            np.where(read, [w.total for w in batch], np.nan),
            np.where(read[..., None], [w.rewards for w in batch], np.nan),
            np.array([w.weights for w in batch]),
            np.array([w.lengths for w in batch]),
            np.array([[response.truncated for response in group.responses] for group in groups]),
            np.array([w.correct for w in batch]),
        )
        counted = kept & np.array([w.counted for w in batch])
        estimate = self._estimator(inputs, groups, step, counted)
        if estimate.components is None and not self._estimator.reads_each_reward:
            terms = _terms_of_the_sum(inputs.reward_vectors, inputs.weights)
            estimate = estimate._replace(components=np.asarray(terms))
        advantages: Any = estimate.advantages
        returns: Any = estimate.returns
        if advantages.ndim == 3 or self._teachers_weight:
            advantages = advantage_plugin.per_token_advantages(groups, advantages)
            if self._teachers_weight:
                advantage_plugin.add_teacher_advantages(advantages, groups, self._teachers_weight)
            estimate = estimate._replace(
                advantages=advantage_plugin.mean_advantages(advantages, groups)
            )
        for group, own in zip(groups, estimate.advantages, strict=True):
            group.advantages = own
        returns = (
            None if returns is None else advantage_plugin.per_token_advantages(groups, returns)
        )
        return TrainingTargets(advantages, counted, inputs.correct, returns), estimate

    def _has_signal(self, group: RewardedGroup) -> bool:
        values = group.rewards if self._estimator.reads_each_reward else group.total[:, None]
        return any(len(set(column[~np.isnan(column)])) > 1 for column in values[group.selected].T)


@jax.jit
def _terms_of_the_sum(rewards: jax.Array, weights: jax.Array) -> jax.Array:
    return jnp.where(jnp.isnan(rewards), jnp.nan, moments.deviations(rewards, 1)) * weights[:, None]
