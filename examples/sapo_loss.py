"""SAPO (arXiv 2511.20347): a soft gate on the ratio, in place of PPO's clip.

rljax train --config.loss.surrogate=examples/sapo_loss.py:sapo --config.extra.tau_negative=1.05
"""

from collections.abc import Mapping

import jax
import jax.numpy as jnp


def sapo(
    logprobs: jax.Array, old_logprobs: jax.Array, advantages: jax.Array, extra: Mapping[str, float]
) -> tuple[jax.Array, dict[str, jax.Array]]:
    """Returns −A·(4/τ)·sigmoid(τ·(ρ − 1)) for each token, and a metric. Each array is [B, T]."""
    tau = jnp.where(advantages > 0, extra.get("tau_positive", 1.0), extra.get("tau_negative", 1.05))
    gate = jax.nn.sigmoid(tau * (jnp.exp(logprobs - old_logprobs) - 1))
    return -advantages * 4 / tau * gate, {"gate_slope": 4 * gate * (1 - gate)}
