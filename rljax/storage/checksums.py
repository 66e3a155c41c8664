"""Checksums of a checkpoint's contents. Orbax has none over an array's values."""

import json
import zlib
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

_ODD = (0x9E3779B1, 0x85EBCA77, 0xC2B2AE3D, 0x27D4EB2F, 0x165667B1)


def of_tree(tree: Any) -> list[int]:
    """One for each array. Those on devices are summed there, alike under any sharding."""
    # Each is read before the next begins: a mesh of CPUs deadlocks with dozens of programs queued.
    return [
        int(_on_devices(x).addressable_data(0)) if isinstance(x, jax.Array) else _on_host(x)
        for x in jax.tree.leaves(tree)
    ]


def of_json(value: Any) -> int:
    return of_text(json.dumps(value))


def of_text(text: str) -> int:
    return zlib.crc32(text.encode())


def _on_host(array: np.ndarray) -> int:
    return zlib.crc32(np.ascontiguousarray(array).data)


@jax.jit
def _on_devices(array: jax.Array) -> jax.Array:
    """Each value is mixed with its place, so values that have changed places are found too."""
    array = array.astype(jnp.uint8) if array.dtype == bool else array
    unsigned = jnp.dtype(f"uint{8 * min(array.dtype.itemsize, 4)}")
    bits = jax.lax.bitcast_convert_type(array, unsigned).astype(jnp.uint32)
    for axis in range(bits.ndim):
        places = jax.lax.broadcasted_iota(jnp.uint32, bits.shape, axis)
        bits += places * np.uint32(_ODD[axis % len(_ODD)])
    return jnp.sum((bits ^ (bits >> 15)) * np.uint32(_ODD[0]), dtype=jnp.uint32)
