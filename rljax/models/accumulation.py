"""Adds each layer's gradient into running totals as the backward pass reaches it.

Autodiff would build a whole new stack of gradients for every micro-batch, which is one more copy of
the weights in memory. Here the stacked weights pass through the scan as its carry, so their
cotangent does too: `start_from` makes it the totals so far, and `take` adds one layer to it.
"""

from typing import Any

import jax


@jax.custom_vjp
def take(stacked: Any, layer: Any, index: jax.Array) -> tuple[Any, Any]:
    """The identity. `layer` is `stacked[index]`, and its gradient goes to that place."""
    return stacked, layer


def _take_backward(index: jax.Array, cotangents: tuple[Any, Any]) -> tuple:
    def add(total: jax.Array, new: jax.Array) -> jax.Array:
        # With the layers' axis kept, XLA fuses the three operations into one that works in place.
        layer_total = jax.lax.dynamic_slice_in_dim(total, index, 1)
        return jax.lax.dynamic_update_slice_in_dim(total, layer_total + new[None], index, 0)

    return jax.tree.map(add, *cotangents), None, None


take.defvjp(lambda stacked, layer, index: ((stacked, layer), index), _take_backward)


@jax.custom_vjp
def start_from(totals: Any, stacked: Any, x: jax.Array) -> jax.Array:
    """Returns `x`. The gradient of `stacked` starts from `totals`, and not from zero."""
    return x


start_from.defvjp(lambda totals, stacked, x: (x, totals), lambda totals, dx: (None, totals, dx))
