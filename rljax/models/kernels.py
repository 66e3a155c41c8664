"""Fused attention for long rows: Splash on a TPU, and cuDNN's flash attention on a GPU.

Neither has a mask for a shared prompt, so their rows hold whole sequences.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from rljax import sharding
from rljax.models import attention
from rljax.models.architecture import Architecture

BLOCK = 512  # A fused row's length is a multiple of this.
_TOLERANCE = 0.03  # Of the largest value. bfloat16's rounding stays well below it.


class Kernel(NamedTuple):
    # Queries [B, T, H, D], keys and values [B, T, K, D], sequence ids [B, T] → [B, T, H, D].
    attend: Callable[..., jax.Array]
    packs: bool  # If not, a row holds one sequence, and is padded at its end.


def splash(
    queries: jax.Array,
    keys: jax.Array,
    values: jax.Array,
    ids: jax.Array,
    *,
    interpret: bool = False,
) -> jax.Array:
    from jax.experimental.pallas.ops.tpu import splash_attention as library

    class Causal(library.CausalMask):
        """Splash reads the whole mask while tracing, which takes minutes at 128k tokens."""

        def __getitem__(self, index: tuple[slice, ...]) -> np.ndarray:
            rows, columns = (range(length)[part] for part in index)
            if rows[-1] < columns[0] or rows[0] >= columns[-1]:
                return np.full((len(rows), len(columns)), rows[0] >= columns[-1])
            return super().__getitem__(index)

    _, length, heads, head_dim = queries.shape
    names = ("q", "kv", "kv_compute", "q_dkv", "kv_dkv", "kv_dkv_compute", "q_dq", "kv_dq")
    kernel = library.make_splash_mha_single_device(
        library.MultiHeadMask([Causal((length, length))] * heads),
        block_sizes=library.BlockSizes(**{f"block_{name}": BLOCK for name in names}),  # type: ignore[arg-type]
        interpret=interpret,
    )
    by_head = (x.swapaxes(1, 2) for x in (queries * head_dim**-0.5, keys, values))
    return jax.vmap(kernel)(*by_head, library.SegmentIds(ids, ids)).swapaxes(1, 2)


def cudnn(queries: jax.Array, keys: jax.Array, values: jax.Array, ids: jax.Array) -> jax.Array:
    return jax.nn.dot_product_attention(
        queries, keys, values, is_causal=True, implementation="cudnn"
    )


KERNELS = {"splash": Kernel(splash, packs=True), "cudnn": Kernel(cudnn, packs=False)}


def attend(
    name: str, mesh: Mesh, queries: jax.Array, keys: jax.Array, values: jax.Array, ids: jax.Array
) -> jax.Array:
    """Runs the kernel on each device's own rows and heads."""
    heads = sharding.named(mesh, keys.shape, ("batch", None, "heads", None)).spec
    rows = sharding.named(mesh, ids.shape, ("batch", None)).spec
    return jax.shard_map(
        KERNELS[name].attend,
        mesh=mesh,
        in_specs=(heads, heads, heads, rows),
        out_specs=heads,
        check_vma=False,
    )(queries, keys, values, ids)


@functools.cache
def fault(name: str, arch: Architecture, dtype: str) -> str:
    """Tries a kernel on this host against the portable path, forward and backward.

    Returns what went wrong, or "" if they agree.
    """
    one = np.reshape(jax.local_devices()[:1], (1, 1, 1))  # type: ignore[arg-type]
    mesh = Mesh(one, ("data", "fsdp", "tensor"))
    rng, length = np.random.default_rng(0), 2 * BLOCK
    *inputs, cotangent = (
        jnp.asarray(rng.normal(size=(1, length, heads, arch.head_dim)), dtype)
        for heads in (arch.heads, arch.kv_heads, arch.kv_heads, arch.heads)
    )
    ids = 1 + (jnp.arange(length)[None] > length // 3) * KERNELS[name].packs

    def results(function: Callable[..., jax.Array]) -> list[np.ndarray]:
        output, backward = jax.vjp(jax.jit(lambda *x: function(*x).astype(dtype)), *inputs)
        return [np.asarray(x, np.float32) for x in (output, *backward(cotangent))]

    expected = results(lambda *x: attention.attend_packed(*x, ids, ids))  # type: ignore[call-arg]
    try:
        found = results(lambda *x: attend(name, mesh, *x, ids))  # type: ignore[call-arg]
    except Exception as error:
        return f"{type(error).__name__}: {str(error)[:200]}"
    gap = np.max(
        [np.abs(x - y).max() / np.abs(y).max() for x, y in zip(found, expected, strict=True)]
    )
    return "" if gap < _TOLERANCE else f"its results are off by {gap:.0%}"
