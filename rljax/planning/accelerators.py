"""The accelerators that a run can be planned for, by name."""

import os
import re
from dataclasses import replace
from typing import NamedTuple

from rljax.devices import hardware
from rljax.errors import RljaxError, unknown_name

_FRACTION_VARIABLES = ("XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION")


class Chip(NamedTuple):
    """What XLA needs to compile for a GPU, as it lists it in backends/gpu/target_config/specs."""

    name: str
    bytes_per_second: int
    capability: int
    cores: int
    units_per_core: int
    gigahertz: float
    shared_bytes: int  # For each core.
    cache_bytes: int


class Gpu(NamedTuple):
    gib: float
    chip: Chip | None = None
    kind: hardware.Hardware = hardware.GPU


class Tpu(NamedTuple):
    gib: float
    name: str  # As JAX knows it.
    cores: int  # Of one device. A slice's name counts them.


_AMPERE = (8, 108, 64, 1.41, 167936, 41943040)
_HOPPER = (9, 132, 128, 1.98, 233472, 52428800)
GPUS = {
    "t4": Gpu(15, kind=hardware.OLD_GPU),
    "l4": Gpu(22.5),
    "a100-40": Gpu(39.4, Chip("NVIDIA A100-SXM4-40GB", 1555200000000, *_AMPERE)),
    "a100-80": Gpu(79.3, Chip("NVIDIA A100-SXM4-80GB", 2039040000000, *_AMPERE)),
    "h100": Gpu(79.1, Chip("NVIDIA H100 80GB HBM3", 3352320000000, *_HOPPER)),
    "h200": Gpu(141, Chip("NVIDIA H200", 4800000000000, *_HOPPER)),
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
    return replace(gpu.kind, memory_bytes=int(_gpu_fraction() * gpu.gib * 2**30))


def _gpu_fraction() -> float:
    """The share of a GPU's memory that JAX takes."""
    for variable in _FRACTION_VARIABLES:
        if text := os.environ.get(variable):
            if not (re.fullmatch(r"\s*(\d+\.?\d*|\.\d+)\s*", text) and 0 < float(text) <= 1):
                raise RljaxError(f"{variable} must be above 0 and at most 1, not {text!r}.")
            return float(text)
    return 0.75
