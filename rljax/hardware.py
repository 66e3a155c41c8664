"""The choices whose best value depends on the platform, all in one place."""

import os
from dataclasses import dataclass

import jax


@dataclass(frozen=True)
class Tuning:
    compute_dtype: str
    page_tokens: int  # The unit of the decode cache, and the smallest prefill chunk.
    micro_batch_tokens: int  # For each device.
    remat_from_tokens: int  # Rows this long recompute each layer in the backward pass.


_CPU = Tuning("float32", page_tokens=32, micro_batch_tokens=512, remat_from_tokens=1024)
_ACCELERATOR = Tuning("bfloat16", page_tokens=128, micro_batch_tokens=2048, remat_from_tokens=0)


def tuning() -> Tuning:
    return _CPU if jax.default_backend() == "cpu" else _ACCELERATOR


def memory_bytes(mesh: jax.sharding.Mesh) -> int:
    """The memory of all the mesh's devices together."""
    stats = mesh.local_devices[0].memory_stats()
    if stats and "bytes_limit" in stats:
        return stats["bytes_limit"] * mesh.size
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
