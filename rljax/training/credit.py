"""From a step's rewards to each response's advantage, and who counts in the loss."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from rljax import advantages
from rljax.advantages import decorrelation, moments
from rljax.advantages.decorrelation import WhiteningState
from rljax.config import AdvantageConfig, Config
from rljax.training import selection, shaping
from rljax.training.scoring import Scored
from rljax.training.shaping import Shaped
from rljax.training.tasks import Task

_OF_THE_SUM: dict[str, Callable[[jax.Array, jax.Array], jax.Array]] = {
    "lite_ppo": lambda totals, _: advantages.lite_ppo(totals),
    "grpo": lambda totals, _: advantages.grpo(totals),
    "dr_grpo": lambda totals, _: advantages.dr_grpo(totals),
    "rloo": lambda totals, _: advantages.rloo(totals),
    "reinforce_pp": advantages.reinforce_pp,
}
# Whether each uses MAQ in place of z-scores, and whether it whitens.
_OF_EACH_REWARD = {
    "gdpo": (False, False),
    "maq": (True, False),
    "whitened_gdpo": (False, True),
    "rdpo": (True, True),
}


class Credit(NamedTuple):
    """Each is [P, G]."""

    advantages: np.ndarray
    counted: np.ndarray
    positive: np.ndarray


class Assigner:
    """Holds what the advantage functions carry from step to step."""

    def __init__(self, tasks: Sequence[Task], config: Config) -> None:
        self._tasks, self._config = tasks, config
        size = len(shaping.dimensions(tasks, config))
        self._whitening = jax.device_get(advantages.init_whitening(size))
        self._digest: selection.Digest = None

    def state(self) -> dict[str, Any]:
        whitening = {name: x.tolist() for name, x in self._whitening._asdict().items()}
        return {"whitening": whitening, "digest": self._digest}

    def restore(self, state: dict[str, Any]) -> None:
        fresh, self._digest = self._whitening._asdict(), state["digest"]
        saved = {name: np.array(state["whitening"][name], x.dtype) for name, x in fresh.items()}
        self._whitening = WhiteningState(**saved)  # type: ignore[arg-type]

    def shape(self, scored: Sequence[Scored], steps_done: int) -> list[Shaped]:
        shaped = [shaping.shape(group, self._tasks, self._config) for group in scored]
        shaped, self._digest = selection.apply(
            shaped, self._config.selection, self._digest, steps_done
        )
        return [group._replace(has_signal=self._has_signal(group)) for group in shaped]

    def _has_signal(self, shaped: Shaped) -> bool:
        reads_sum = self._config.advantage.estimator in _OF_THE_SUM
        values = (shaped.total[:, None] if reads_sum else shaped.rewards)[shaped.selected]
        return any(len(set(column[~np.isnan(column)])) > 1 for column in values.T)

    def assign(self, batch: Sequence[Shaped]) -> tuple[Credit, np.ndarray]:
        """The credit, and the [P, G, R] components that were summed."""
        # Under dynamic sampling, a group with no signal only fills a place: it counts nowhere.
        kept = np.array(
            [[s.has_signal or not self._config.rollout.dynamic_sampling] for s in batch]
        )
        read = kept & np.array([shaped.selected for shaped in batch])
        estimated = _estimate(
            self._config.advantage,
            self._whitening,
            np.where(read[..., None], [shaped.rewards for shaped in batch], np.nan),
            np.array([shaped.weights for shaped in batch]),
            np.where(read, [shaped.total for shaped in batch], np.nan),
            np.array([shaped.lengths for shaped in batch]),
        )
        values, components, self._whitening = jax.device_get(estimated)
        counted = kept & np.array([shaped.counted for shaped in batch])
        return Credit(values, counted, np.array([shaped.correct for shaped in batch])), components


@partial(jax.jit, static_argnums=0)
def _estimate(
    config: AdvantageConfig,
    state: WhiteningState,
    rewards: jax.Array,
    weights: jax.Array,
    totals: jax.Array,
    lengths: jax.Array,
) -> tuple[jax.Array, jax.Array, WhiteningState]:
    if config.estimator in _OF_THE_SUM:
        centred = jnp.where(jnp.isnan(rewards), jnp.nan, moments.deviations(rewards, 1))
        values = _OF_THE_SUM[config.estimator](totals, lengths)
        return values, decorrelation.weighted(centred, weights), state
    uses_maq, whitens = _OF_EACH_REWARD[config.estimator]
    scores = decorrelation.z_scores(rewards)
    if uses_maq:
        scores = advantages.maq(rewards, beta=config.maq_beta, recenter=config.recenter)
    if whitens:
        options = {"alpha": config.whitening_alpha, "warmup": config.whitening_warmup}
        scores, state = advantages.whiten(state, scores, **options)  # type: ignore[arg-type]
    components = decorrelation.weighted(scores, weights)
    return decorrelation.combine(components), components, state
