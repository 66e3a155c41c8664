"""The accelerators that a run can be planned for, by name."""

import importlib.metadata
from dataclasses import replace
from typing import Any, NamedTuple

import jax
from jax.experimental import topologies

from rljax.devices import hardware, process, sharding
from rljax.errors import RljaxError, unknown_name_error

# The accelerators that a run can be planned for, by name.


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
        cause = unknown_name_error("accelerator", name, known)
        raise RljaxError(f"{cause} Give the number of devices with --count.")
    return name, None


def named(kind: str) -> hardware.Hardware:
    if kind in TPUS:
        return replace(hardware.TPU, memory_bytes=int(TPUS[kind].gib * 2**30))
    gpu = GPUS[kind]
    if (share := process.gpu_share()) > 1:  # A run can have that, with unified memory.
        raise RljaxError(f"XLA_PYTHON_CLIENT_MEM_FRACTION must be at most 1 to plan, not {share}.")
    memory_bytes = int(share * gpu.gib * 2**30)
    return replace(hardware.gpu_for_capability(gpu.capability), memory_bytes=memory_bytes)


# Devices that aren't here: GPUs that XLA can compile for, and TPUs that JAX can lower for.


def mesh_for(kind: str, sizes: tuple[int, ...]) -> Any:
    if kind in TPUS:
        device = jax.sharding.AbstractDevice(TPUS[kind].name, TPUS[kind].cores, "tpu")
        return sharding.abstract_mesh(sizes, device)
    if not GPUS[kind].chip:
        described = [name for name, gpu in GPUS.items() if gpu.chip]
        raise RljaxError(
            f"There is no description of {kind} to compile for. Leave out --compile, "
            f"or name one of: {', '.join([*described, *TPUS])}."
        )
    _check_installed()
    count = sizes[0] * sizes[1] * sizes[2]
    found = topologies.get_topology_desc(
        kind, "cuda", target_config=_description(GPUS[kind]), topology=f"1x1x{count}"
    )
    return sharding.mesh_of(found.devices, sizes)


def _check_installed() -> None:
    try:
        for package in ("jax-cuda12-plugin", "nvidia-cuda-nvcc-cu12"):
            importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError as error:
        raise RljaxError(
            "--compile needs XLA's GPU compiler, which runs on Linux with no GPU. "
            'In the rljax folder, run: pip install ".[compile]"'
        ) from error


def _description(gpu: Gpu) -> str:
    chip = gpu.chip
    assert chip
    major, minor = gpu.capability.split(".")
    extension = "ACCELERATED_FEATURES" if major == "9" else "NONE"
    version = f"major: {major} minor: {minor}"
    fields = {
        "core_count": chip.cores,
        "fpus_per_core": chip.units_per_core,
        "clock_rate_ghz": chip.gigahertz,
        "device_memory_size": int(gpu.gib * 2**30),
        "memory_bandwidth": chip.bytes_per_second,
        "l2_cache_size": chip.cache_bytes,
        "shared_memory_per_core": chip.shared_bytes,
        "shared_memory_per_block": 48 * 1024,
        "shared_memory_per_block_optin": chip.shared_bytes - 1024,
        "registers_per_core_limit": 2**16,
        "registers_per_block_limit": 2**16,
        "threads_per_warp": 32,
        "threads_per_block_limit": 1024,
        "threads_per_core_limit": 2048,
        "block_dim_limit_x": 2**31 - 1,
        "block_dim_limit_y": 2**16 - 1,
        "block_dim_limit_z": 2**16 - 1,
        "cuda_compute_capability": f"{{ {version} feature_extension: {extension} }}",
    }
    listed = " ".join(f"{name}: {value}" for name, value in fields.items())
    return (
        f'platform_name: "CUDA" device_description_str: "{chip.name}" '
        f"dnn_version_info {{ major: 9 minor: 10 }} gpu_device_info {{ {listed} }}"
    )
