"""Splash attention over a packed row. It has no mask for a shared prompt: sequences are whole."""

from typing import Any

import jax
import numpy as np
from jax.experimental.pallas.ops.tpu import splash_attention as splash

from rljax import buckets
from rljax.models.kernels.products import COSTLY, at_full_precision, pad_to
from rljax.models.kernels.tiles import Tiles


class _Band(splash.LocalMask):
    """Splash reads the whole mask while tracing, which takes minutes at 128k tokens."""

    def __getitem__(self, index: tuple[slice, ...]) -> np.ndarray:
        rows, columns = (range(self.shape[0])[part] for part in index)
        nearest, farthest = rows[0] - columns[-1], rows[-1] - columns[0]
        reach = self.shape[0] if self.window_size[0] is None else self.window_size[0]
        if (is_inside := nearest >= 0 and farthest <= reach) or farthest < 0 or nearest > reach:
            return np.full((len(rows), len(columns)), is_inside)
        return super().__getitem__(index)


def block_tokens(length: int, *, tiles: Tiles, on_cpu: bool) -> int:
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
    """Queries [T, H, D], keys and values [T, K, D], and ends and positions [T] → [T, H, D]."""
    length, heads, head_dim = queries.shape
    band = _Band((length, length), (window - 1 if window else None, 0), offset=0)
    kernel = splash.make_splash_mha_single_device(
        splash.MultiHeadMask([band] * heads),
        block_sizes=_block_sizes(tiles),
        residual_checkpoint_name=COSTLY,
        interpret=on_cpu,
    )
    by_head = (
        pad_to(x, buckets.round_up(head_dim, 128)).swapaxes(0, 1)
        for x in (queries * head_dim**-0.5, keys, values)
    )
    # A whole sequence's tokens share their end, so that serves as its id.
    mixed = at_full_precision(_call, *by_head, splash.SegmentIds(ends, ends), kernel)
    return mixed.swapaxes(0, 1)[..., :head_dim]


def _call(*inputs: Any) -> jax.Array:
    """The kernel holds arrays of its own, so it is the last of the inputs."""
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
