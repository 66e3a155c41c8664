"""What rljax knows of each kind of device: the settings that suit it, and its size by its name.

Every setting whose best value depends on the platform (CPU, GPU or TPU) is in `Hardware`. `detect`
gives it for the devices that are here, and `of_accelerator` for one of `GPUS` or `TPUS`.
"""

import os
import warnings
import weakref
from dataclasses import dataclass, replace
from typing import NamedTuple

import jax

from rljax.devices import process
from rljax.errors import RljaxError, unknown_name_error

# The share of a device's memory that plans may use. The rest covers fragmentation and their error.
USABLE_SHARE = 0.9
_ASSUMED_GIB = 11.25  # For a device that doesn't report its memory. It is what JAX takes of a T4.

# The bytes on each device that a judge or a reward model will take. The KV cache leaves them.
reserved_bytes: weakref.WeakKeyDictionary[object, int] = weakref.WeakKeyDictionary()


@dataclass(frozen=True)
class Hardware:
    """What rljax knows of one kind of device, and the sizes that suit it."""

    platform: str  # "cpu", "gpu" or "tpu".
    compute_dtype: str  # What model.dtype = "auto" means.
    kernels: str  # The fastest kernels that it runs: "portable", "gpu" or "tpu".
    page_tokens: int  # The tokens in a page of the KV cache, which is also the unit of prefill.
    prefill_pages: tuple[int, ...]  # The bucket sizes of a prefill batch, in pages per replica.
    dispatches_ahead: int  # The decode dispatches that are queued before the last one is read.
    # In tokens for each device. A run takes the longest that suits its batch and the memory.
    micro_batch_choices: tuple[int, ...]
    row_unit: int  # The longest packed row is a multiple of this many tokens.
    remat_from_tokens: int  # Rows this long recompute each layer in the backward pass.
    # More bucket sizes for packed rows. A CPU step has few rows, so their padding is worth cutting.
    short_rows: tuple[int, ...] = ()
    # A run compiles every size before its first step, on the host's idle cores. A CPU has none
    # idle, so it compiles only the sizes that the run meets.
    compiles_ahead: bool = True
    scans_layers: bool = False  # Whether a rollout scans over the layers. Training always does.
    generation: str = ""  # A GPU's, which selects its kernels' tile sizes.
    memory_bytes: int = 0  # What JAX may use of one device.

    @property
    def is_cpu(self) -> bool:
        return self.platform == "cpu"


_CPU = Hardware(
    platform="cpu",
    compute_dtype="float32",
    kernels="portable",
    page_tokens=64,
    prefill_pages=(2,),
    dispatches_ahead=0,
    micro_batch_choices=(768,),
    row_unit=64,
    remat_from_tokens=2048,
    short_rows=(256, 384, 512, 576, 640, 704, 768, 896, 1024),
    compiles_ahead=False,
    scans_layers=True,
)
GPU = Hardware(
    platform="gpu",
    compute_dtype="bfloat16",
    kernels="gpu",
    page_tokens=128,
    prefill_pages=(4, 32),
    dispatches_ahead=1,
    micro_batch_choices=(2048, 4096, 8192),
    row_unit=512,
    remat_from_tokens=0,
)
# Splash attention reads every block of a row, so a longer row costs more for each token.
TPU = replace(GPU, platform="tpu", kernels="tpu", micro_batch_choices=(2048,))
# Before compute capability 8 there is no bfloat16 arithmetic, and Triton has no support.
OLD_GPU = replace(GPU, compute_dtype="float16", kernels="portable", prefill_pages=(2, 8))


def gpu_for_capability(capability: str) -> Hardware:
    """Returns the settings for a GPU of a CUDA compute capability, such as "9.0"."""
    major = capability.partition(".")[0]
    if major.isdecimal() and int(major) < 8:
        return OLD_GPU
    if major in ("9", "10"):
        return replace(GPU, generation="hopper")
    return replace(GPU, generation="ampere" if capability == "8.0" else "ada")


def detect() -> Hardware:
    """Returns the settings for the devices that JAX runs on, with the memory of one device."""
    device = jax.local_devices()[0]
    if device.platform == "cpu":
        host_bytes = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
        return replace(_CPU, memory_bytes=host_bytes // jax.local_device_count())
    if device.platform == "tpu":
        settings = TPU
    else:
        settings = gpu_for_capability(str(getattr(device, "compute_capability", "")))
    limit = (device.memory_stats() or {}).get("bytes_limit")
    if not limit:
        limit = int(_ASSUMED_GIB * 2**30)
        warnings.warn(
            f"JAX doesn't report this device's memory, so {_ASSUMED_GIB:.0f} GiB is assumed. "
            "For a larger cache, set rollout.cache_tokens.",
            stacklevel=2,
        )
    return replace(settings, memory_bytes=limit)


def with_kernels(devices: Hardware, choice: str) -> Hardware:
    """Returns the settings with `model.kernels` applied, or raises if the devices can't run it."""
    if choice == "auto":
        return devices
    if choice == "portable":
        return replace(devices, kernels=choice)
    if devices.is_cpu:  # It interprets the kernels, and decodes as an accelerator does.
        return replace(
            devices,
            kernels=choice,
            page_tokens=GPU.page_tokens,
            dispatches_ahead=GPU.dispatches_ahead,
            scans_layers=GPU.scans_layers,
        )
    if choice != devices.kernels:
        reason = (
            "too old for them" if choice == devices.platform else f"{devices.platform.upper()}s"
        )
        raise RljaxError(
            f"model.kernels is {choice}, but the devices are {reason}. Set it to auto."
        )
    return devices


class Chip(NamedTuple):
    """What XLA needs to compile for a GPU, in the terms of its backends/gpu/target_config/specs."""

    cores: int
    units_per_core: int
    gigahertz: float
    shared_bytes: int  # For each core.
    cache_bytes: int
    threads_per_core: int = 2048


class GpuModel(NamedTuple):
    """A model of GPU. The last three fields are needed only to compile for it."""

    gib: float
    capability: str  # CUDA's compute capability.
    name: str
    bytes_per_second: int
    chip: Chip


class TpuModel(NamedTuple):
    """A generation of TPU."""

    gib: float
    name: str  # As JAX knows it.
    cores: int  # Of one device. The number in a slice's name counts cores.


_TURING = Chip(
    cores=40,
    units_per_core=64,
    gigahertz=1.59,
    shared_bytes=64 * 2**10,
    cache_bytes=4 * 2**20,
    threads_per_core=1024,
)
_AMPERE = Chip(
    cores=108, units_per_core=64, gigahertz=1.41, shared_bytes=164 * 2**10, cache_bytes=40 * 2**20
)
_HOPPER = Chip(
    cores=132, units_per_core=128, gigahertz=1.98, shared_bytes=228 * 2**10, cache_bytes=50 * 2**20
)
_ADA = Chip(
    cores=58,
    units_per_core=128,
    gigahertz=2.04,
    shared_bytes=100 * 2**10,
    cache_bytes=48 * 2**20,
    threads_per_core=1536,
)
GPUS = {
    "t4": GpuModel(15, "7.5", name="Tesla T4", bytes_per_second=320_000_000_000, chip=_TURING),
    "l4": GpuModel(22.5, "8.9", name="NVIDIA L4", bytes_per_second=300_000_000_000, chip=_ADA),
    "a100-40": GpuModel(
        39.4, "8.0", name="NVIDIA A100-SXM4-40GB", bytes_per_second=1_555_200_000_000, chip=_AMPERE
    ),
    "a100-80": GpuModel(
        79.3, "8.0", name="NVIDIA A100-SXM4-80GB", bytes_per_second=2_039_040_000_000, chip=_AMPERE
    ),
    "h100": GpuModel(
        79.1, "9.0", name="NVIDIA H100 80GB HBM3", bytes_per_second=3_352_320_000_000, chip=_HOPPER
    ),
    "h200": GpuModel(
        141, "9.0", name="NVIDIA H200", bytes_per_second=4_800_000_000_000, chip=_HOPPER
    ),
}
TPUS = {
    "v4": TpuModel(30.75, "TPU v4", 2),
    "v5e": TpuModel(15.75, "TPU v5 lite", 1),
    "v5p": TpuModel(95, "TPU v5", 2),
    "v6e": TpuModel(31.25, "TPU v6 lite", 1),
}


def parse_accelerator_name(name: str) -> tuple[str, int | None]:
    """Returns an accelerator's kind, and the device count if it names a TPU slice like v5e-8."""
    name = name.lower().replace("v5litepod", "v5e")
    kind, _, size = name.partition("-")
    if kind in TPUS and size.isdecimal():
        chips, spare_cores = divmod(int(size), TPUS[kind].cores)
        if chips and not spare_cores:
            return kind, chips
    known = [*GPUS, *TPUS]
    if name not in known:
        cause = unknown_name_error("accelerator", name, known)
        raise RljaxError(f"{cause} Give the number of devices with --count.")
    return name, None


def of_accelerator(kind: str) -> Hardware:
    """Returns the description of one such device, with the memory that a run would get on it."""
    if kind in TPUS:
        return replace(TPU, memory_bytes=int(TPUS[kind].gib * 2**30))
    gpu = GPUS[kind]
    share = process.gpu_share()
    if share > 1:  # A run may ask for that, with unified memory, but a plan can't count on it.
        raise RljaxError(f"XLA_PYTHON_CLIENT_MEM_FRACTION must be at most 1 to plan, not {share}.")
    memory_bytes = int(share * gpu.gib * 2**30)
    return replace(gpu_for_capability(gpu.capability), memory_bytes=memory_bytes)
