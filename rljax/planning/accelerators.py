"""The accelerators that a run can be planned for, by name."""

from dataclasses import replace
from typing import NamedTuple

from rljax.devices import hardware, process
from rljax.errors import RljaxError, unknown_name


class Chip(NamedTuple):
    """What XLA needs to compile for a GPU, in the terms of its backends/gpu/target_config/specs."""

    name: str
    bytes_per_second: int
    cores: int
    units_per_core: int
    gigahertz: float
    shared_bytes: int  # For each core.
    cache_bytes: int


class Gpu(NamedTuple):
    gib: float
    capability: str
    chip: Chip | None = None


class Tpu(NamedTuple):
    gib: float
    name: str  # As JAX knows it.
    cores: int  # Of one device. A slice's name counts them.


_AMPERE = (108, 64, 1.41, 167936, 41943040)
_HOPPER = (132, 128, 1.98, 233472, 52428800)
_ADA = (58, 128, 2.04, 102400, 50331648)
GPUS = {
    "t4": Gpu(15, "7.5"),
    "l4": Gpu(22.5, "8.9", Chip("NVIDIA L4", 300000000000, *_ADA)),
    "a100-40": Gpu(39.4, "8.0", Chip("NVIDIA A100-SXM4-40GB", 1555200000000, *_AMPERE)),
    "a100-80": Gpu(79.3, "8.0", Chip("NVIDIA A100-SXM4-80GB", 2039040000000, *_AMPERE)),
    "h100": Gpu(79.1, "9.0", Chip("NVIDIA H100 80GB HBM3", 3352320000000, *_HOPPER)),
    "h200": Gpu(141, "9.0", Chip("NVIDIA H200", 4800000000000, *_HOPPER)),
}
TPUS = {
    "v4": Tpu(30.75, "TPU v4", 2),
    "v5e": Tpu(15.75, "TPU v5 lite", 1),
    "v5p": Tpu(95, "TPU v5", 2),
    "v6e": Tpu(31.25, "TPU v6 lite", 1),
}


def split_name(name: str) -> tuple[str, int | None]:
    """An accelerator's kind, and the number of devices if it names a TPU slice such as v5e-8."""
    name = name.lower().replace("v5litepod", "v5e")
    kind, _, size = name.partition("-")
    if kind in TPUS and size.isdecimal():
        chips, odd = divmod(int(size), TPUS[kind].cores)
        if chips and not odd:
            return kind, chips
    if name not in (known := [*GPUS, *TPUS]):
        cause = unknown_name("accelerator", name, known)
        raise RljaxError(f"{cause} Give the number of devices with --count.")
    return name, None


def named(kind: str) -> hardware.Hardware:
    if kind in TPUS:
        return replace(hardware.TPU, memory_bytes=int(TPUS[kind].gib * 2**30))
    gpu = GPUS[kind]
    if (share := process.gpu_share()) > 1:  # A run can have that, with unified memory.
        raise RljaxError(f"XLA_PYTHON_CLIENT_MEM_FRACTION must be at most 1 to plan, not {share}.")
    memory_bytes = int(share * gpu.gib * 2**30)
    return replace(hardware.gpu_with(gpu.capability), memory_bytes=memory_bytes)
