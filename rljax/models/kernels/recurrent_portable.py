"""One token of the gated delta rule, in plain JAX. `delta_rule` gives the formula."""

import jax
import jax.numpy as jnp

from rljax.models.kernels.tiles import Tiles


def step(
    memory: jax.Array,
    slots: jax.Array,
    queries: jax.Array,
    keys: jax.Array,
    values: jax.Array,
    decay: jax.Array,
    strength: jax.Array,
    *,
    tiles: Tiles,
    on_cpu: bool,
) -> tuple[jax.Array, jax.Array]:
    """Returns each row's output, [B, K, G, value_dim], and the updated memory.

    `memory` is [N, K, G, key_dim, value_dim], and `slots` [B] has each row's state slot. A row
    whose slot is N changes nothing. Queries and keys are [B, K, key_dim], values are shaped like
    the output, and `decay` (e^g) and `strength` (β) are [B, K, G].
    """
    states = memory[slots] * decay[..., None, None]
    # The matrix products are delta as sums, since XLA fuses those with the gather.
    queries = queries[:, :, None, :, None]
    keys = keys[:, :, None, :, None]
    delta = strength[..., None] * (values - jnp.sum(states * keys, axis=3))
    output = jnp.sum(states * queries, axis=3) + jnp.sum(queries * keys, axis=3) * delta
    return output, memory.at[slots].set(states + keys * delta[..., None, :], mode="drop")
