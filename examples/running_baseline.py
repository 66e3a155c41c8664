"""An advantage estimator with state: the reward minus a running mean of the earlier steps' rewards.

rljax train --config.advantage.estimator=examples/running_baseline.py:RunningBaseline
"""

from collections.abc import Mapping

import jax
import jax.numpy as jnp

State = dict[str, jax.Array]


class RunningBaseline:
    def init(self) -> State:
        return {"total": jnp.zeros(()), "weight": jnp.zeros(())}

    def update(
        self, rewards: jax.Array, state: State, extra: Mapping[str, float]
    ) -> tuple[jax.Array, State]:
        """Returns advantages and the next state. Rewards are [prompts, group], NaN if missing."""
        decay = extra.get("decay", 0.9)
        baseline = state["total"] / jnp.maximum(state["weight"], 1)
        total = decay * state["total"] + jnp.nansum(rewards)
        weight = decay * state["weight"] + jnp.sum(~jnp.isnan(rewards))
        return rewards - baseline, {"total": total, "weight": weight}
