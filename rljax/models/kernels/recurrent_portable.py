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
    the output, and `decay` and `strength` are [B, K, G].
    """
    states = memory[slots] * decay[..., None, None]
    # Sums in place of products, which XLA fuses with the gather.
    queries, keys = (x[:, :, None, :, None] for x in (queries, keys))
    written = strength[..., None] * (values - jnp.sum(states * keys, axis=3))
    mixed = jnp.sum(states * queries, axis=3) + jnp.sum(queries * keys, axis=3) * written
    return mixed, memory.at[slots].set(states + keys * written[..., None, :], mode="drop")
