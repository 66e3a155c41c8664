"""The choices whose best value depends on the platform, all in one place."""

import os
import warnings
import weakref
from dataclasses import dataclass, replace

import jax

from rljax.errors import RljaxError

USABLE_SHARE = 0.9  # Of a device's memory. The rest is for fragmentation, and an estimate's error.

# The bytes on each device that a judge or a reward model will take. The cache leaves them free.
claims: weakref.WeakKeyDictionary[object, int] = weakref.WeakKeyDictionary()


@dataclass(frozen=True)
class Hardware:
    platform: str
    compute_dtype: str
    kernels: str  # The best that it runs.
    page_tokens: int  # The unit of the decode cache, and of prefill.
    prefill_pages: tuple[int, ...]  # The sizes of a prefill batch, for each replica.
    dispatches_ahead: int  # They are queued before the last one's tokens are read.
    micro_batch_tokens: int  # For each device.
    row_unit: int  # The longest row is a multiple of this.
    remat_from_tokens: int  # Rows this long recompute each layer in the backward pass.
    short_rows: tuple[int, ...] = ()  # A CPU step has few rows, so their padding is worth cutting.
    # A run compiles every size before its first step, on the host's idle cores. A CPU has none
    # idle, so it compiles only the sizes that the run meets.
    compiles_ahead: bool = True
    scans_layers: bool = False  # In a rollout. Training always does.
    generation: str = ""  # A GPU's, which selects its kernels' tile sizes.
    memory_bytes: int = 0  # What JAX may use of one device.

    @property
    def is_cpu(self) -> bool:
        return self.platform == "cpu"


_CPU = Hardware(
    "cpu",
    "float32",
    "portable",
    page_tokens=64,
    prefill_pages=(2,),
    dispatches_ahead=0,
    micro_batch_tokens=768,
    row_unit=64,
    remat_from_tokens=2048,
    short_rows=(256, 384, 512, 640, 768, 896, 1024),
    compiles_ahead=False,
    scans_layers=True,
)
GPU = Hardware(
    "gpu",
    "bfloat16",
    "gpu",
    page_tokens=128,
    prefill_pages=(4, 32),
    dispatches_ahead=1,
    micro_batch_tokens=2048,
    row_unit=512,
    remat_from_tokens=0,
)
TPU = replace(GPU, platform="tpu", kernels="tpu")
# Before compute capability 8 there is no bfloat16 arithmetic, and Triton has no support.
OLD_GPU = replace(GPU, compute_dtype="float32", kernels="portable", prefill_pages=(2, 8))

_ASSUMED_GIB = 11.25  # What JAX takes of a T4.


def gpu_with(capability: str) -> Hardware:
    """Returns the settings for a GPU of a CUDA compute capability, such as "9.0"."""
    major = capability.partition(".")[0]
    if major.isdecimal() and int(major) < 8:
        return OLD_GPU
    if major in ("9", "10"):
        return replace(GPU, generation="hopper")
    return replace(GPU, generation="ampere" if capability == "8.0" else "ada")


def detect() -> Hardware:
    """The devices that JAX runs on."""
    device = jax.local_devices()[0]
    kind = {"cpu": _CPU, "tpu": TPU}.get(device.platform, GPU)
    if kind is GPU:
        kind = gpu_with(str(getattr(device, "compute_capability", "")))
    if kind.is_cpu:
        host = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
        return replace(kind, memory_bytes=host // jax.local_device_count())
    if not (limit := (device.memory_stats() or {}).get("bytes_limit")):
        limit = int(_ASSUMED_GIB * 2**30)
        warnings.warn(
            f"JAX doesn't report this device's memory, so {_ASSUMED_GIB:.0f} GiB is assumed. "
            "For a larger cache, set rollout.cache_tokens.",
            stacklevel=2,
        )
    return replace(kind, memory_bytes=limit)


def with_kernels(devices: Hardware, choice: str) -> Hardware:
    """Applies `model.kernels`. A CPU that interprets kernels also decodes as their devices do."""
    if choice in ("auto", "portable"):
        return devices if choice == "auto" else replace(devices, kernels=choice)
    if devices.is_cpu:
        return replace(
            devices,
            kernels=choice,
            page_tokens=GPU.page_tokens,
            dispatches_ahead=GPU.dispatches_ahead,
            scans_layers=GPU.scans_layers,
        )
    if choice != devices.kernels:
        kind = "too old for them" if choice == devices.platform else f"{devices.platform.upper()}s"
        raise RljaxError(f"model.kernels is {choice}, but the devices are {kind}. Set it to auto.")
    return devices
