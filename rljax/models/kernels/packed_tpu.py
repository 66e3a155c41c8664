"""Attention over a packed row on a TPU, by JAX's Splash kernel.

Splash has no mask for a shared prompt, so each sequence in the row has its own copy of its prompt.
"""

from typing import Any

import jax
import numpy as np
from jax.experimental.pallas.ops.tpu import splash_attention as splash

from rljax import buckets
from rljax.models.kernels.products import COSTLY, at_full_precision, pad_to
from rljax.models.kernels.tiles import Tiles


def block_tokens(length: int, *, tiles: Tiles, on_cpu: bool) -> int:
    """Returns the number of tokens of which a row's length must be a multiple."""
    return max(tiles.packed.block, tiles.packed_backward.block)


def attend(
    queries: jax.Array,
    keys: jax.Array,
    values: jax.Array,
    ends: jax.Array,
    positions: jax.Array,
    *,
    window: int,
    tiles: Tiles,
    on_cpu: bool,
) -> jax.Array:
    """Returns the attention output for one packed row. `packed_portable.attend` has the shapes."""
    length, heads, head_dim = queries.shape
    mask = _CausalMask((length, length), (window - 1 if window else None, 0), offset=0)
    kernel = splash.make_splash_mha_single_device(
        splash.MultiHeadMask([mask] * heads),
        block_sizes=_block_sizes(tiles),
        residual_checkpoint_name=COSTLY,
        interpret=on_cpu,
    )
    by_head = [
        pad_to(array, buckets.round_up(head_dim, 128)).swapaxes(0, 1)
        for array in (queries * head_dim**-0.5, keys, values)
    ]
    # All the tokens of a sequence have the same end, so that serves as the sequence's id.
    output = at_full_precision(_call_kernel, *by_head, splash.SegmentIds(ends, ends), kernel)
    return output.swapaxes(0, 1)[..., :head_dim]


class _CausalMask(splash.LocalMask):
    """A causal mask, with an optional window, that is quick for blocks that are all true or false.

    Splash reads the whole mask while tracing, which otherwise takes minutes at 128k tokens.
    """

    def __getitem__(self, index: tuple[slice, ...]) -> np.ndarray:
        queries, keys = (range(self.shape[0])[part] for part in index)
        least_distance = queries[0] - keys[-1]
        most_distance = queries[-1] - keys[0]
        reach = self.shape[0] if self.window_size[0] is None else self.window_size[0]
        all_visible = least_distance >= 0 and most_distance <= reach
        none_visible = most_distance < 0 or least_distance > reach
        if all_visible or none_visible:
            return np.full((len(queries), len(keys)), all_visible)
        return super().__getitem__(index)


def _call_kernel(*inputs: Any) -> jax.Array:
    """Calls the last input on the others. A Splash kernel holds arrays, so it must be an input."""
    *arrays, kernel = inputs
    return kernel(*arrays)


def _block_sizes(tiles: Tiles) -> splash.BlockSizes:
    forward = tiles.packed
    backward = tiles.packed_backward
    return splash.BlockSizes(
        block_q=forward.block,
        block_kv=forward.step,
        block_kv_compute=forward.step,
        block_q_dkv=backward.step,
        block_kv_dkv=backward.block,
        block_kv_dkv_compute=backward.block,
        block_q_dq=backward.block,
        block_kv_dq=backward.step,
    )
