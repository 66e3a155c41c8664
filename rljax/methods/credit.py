"""From a step's scores to advantages, and who counts in the loss."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from rljax.advantages import moments
from rljax.config.fields import SelectionConfig
from rljax.learner.learner import Credit
from rljax.methods import selection, token_credit
from rljax.methods.estimation import Estimate, Estimator, Inputs
from rljax.methods.weighing import Weighed, Weigher
from rljax.tasks.scoring import Scored


class Assigner:
    """Holds what selection and the estimator carry from step to step."""

    def __init__(
        self,
        weigher: Weigher,
        chosen: SelectionConfig,
        estimator: Estimator,
        drops_flat: bool,
        teachers_weight: float = 0.0,
    ) -> None:
        self._weigher, self._selection, self._estimator = weigher, chosen, estimator
        self._drops_flat, self._teachers_weight = drops_flat, teachers_weight
        self._digest: selection.Digest = None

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

    def weigh(self, scored: Sequence[Scored], step: int) -> list[Weighed]:
        weighed = list(map(self._weigher, scored))
        weighed, self._digest = selection.apply(weighed, self._selection, self._digest, step - 1)
        return [group._replace(has_signal=self._has_signal(group)) for group in weighed]

    def assign(self, batch: Sequence[Weighed], step: int) -> tuple[Credit, Estimate]:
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
            advantages = token_credit.by_token(groups, advantages)
            if self._teachers_weight:
                token_credit.add_teachers(advantages, groups, self._teachers_weight)
            estimate = estimate._replace(advantages=token_credit.means(advantages, groups))
        for group, own in zip(groups, estimate.advantages, strict=True):
            group.advantages = own
        returns = None if returns is None else token_credit.by_token(groups, returns)
        return Credit(advantages, counted, inputs.correct, returns), estimate

    def _has_signal(self, group: Weighed) -> bool:
        values = group.rewards if self._estimator.reads_each_reward else group.total[:, None]
        return any(len(set(column[~np.isnan(column)])) > 1 for column in values[group.selected].T)


@jax.jit
def _terms_of_the_sum(rewards: jax.Array, weights: jax.Array) -> jax.Array:
    return jnp.where(jnp.isnan(rewards), jnp.nan, moments.deviations(rewards, 1)) * weights[:, None]
