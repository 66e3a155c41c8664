"""The choices whose best value depends on the platform, all in one place."""

import os
from dataclasses import dataclass, replace

import jax

from rljax.errors import unknown_name


@dataclass(frozen=True)
class Hardware:
    compute_dtype: str
    page_tokens: int  # The unit of the decode cache. A prefill chunk is two or more.
    micro_batch_tokens: int  # For each device.
    remat_from_tokens: int  # Rows this long recompute each layer in the backward pass.
    attention_kernel: str  # For rows longer than a micro-batch. "" is the portable path.
    unrolled_decode: bool = False  # A CPU would copy each layer out of a stack, at every token.
    short_rows: tuple[int, ...] = ()  # A CPU step has few rows, so their padding is worth cutting.
    memory_bytes: int = 0  # What JAX may use of one device.


_CPU = Hardware(
    "float32",
    32,
    micro_batch_tokens=512,
    remat_from_tokens=1024,
    attention_kernel="",
    unrolled_decode=True,
    short_rows=(256, 384),
)
_TPU = Hardware(
    "bfloat16", 128, micro_batch_tokens=2048, remat_from_tokens=0, attention_kernel="splash"
)
_GPU = replace(_TPU, attention_kernel="cudnn")

# In GiB. JAX takes three quarters of a GPU's, unless XLA_PYTHON_CLIENT_MEM_FRACTION is set.
_GPU_MEMORY = {"t4": 15, "l4": 22.5, "a100-40": 40, "a100-80": 80, "h100": 79.6, "h200": 140}
_TPU_MEMORY = {"v4": 30.75, "v5e": 15.75, "v5p": 95, "v6e": 31.25}
ACCELERATORS = {
    **{name: replace(_GPU, memory_bytes=int(0.75 * x * 2**30)) for name, x in _GPU_MEMORY.items()},
    **{name: replace(_TPU, memory_bytes=int(x * 2**30)) for name, x in _TPU_MEMORY.items()},
}


def detect() -> Hardware:
    """The devices that JAX runs on."""
    kind = {"cpu": _CPU, "tpu": _TPU}.get(jax.default_backend(), _GPU)
    stats = jax.local_devices()[0].memory_stats() or {}
    host = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return replace(kind, memory_bytes=stats.get("bytes_limit", host // jax.local_device_count()))


def named(name: str) -> Hardware:
    if name.lower() not in ACCELERATORS:
        raise unknown_name("accelerator", name, ACCELERATORS)
    return ACCELERATORS[name.lower()]
