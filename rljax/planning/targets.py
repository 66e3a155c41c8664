"""Devices that aren't here: GPUs that XLA can compile for, and TPUs that JAX can lower for."""

import importlib.metadata
from typing import Any

import jax
from jax.experimental import topologies

from rljax.devices import sharding
from rljax.errors import RljaxError
from rljax.planning.accelerators import GPUS, TPUS, Chip


def mesh_for(kind: str, sizes: tuple[int, ...]) -> Any:
    if kind in TPUS:
        device = jax.sharding.AbstractDevice(TPUS[kind].name, TPUS[kind].cores, "tpu")
        return sharding.abstract_mesh(sizes, device)
    if not (chip := GPUS[kind].chip):
        described = [name for name, gpu in GPUS.items() if gpu.chip]
        raise RljaxError(
            f"There is no description of {kind} to compile for. Leave out --compile, "
            f"or name one of: {', '.join([*described, *TPUS])}."
        )
    _check_installed()
    count = sizes[0] * sizes[1] * sizes[2]
    found = topologies.get_topology_desc(
        kind, "cuda", target_config=_description(chip, GPUS[kind].gib), topology=f"1x1x{count}"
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


def _description(gpu: Chip, gib: float) -> str:
    extension = "ACCELERATED_FEATURES" if gpu.capability == 9 else "NONE"
    fields = {
        "core_count": gpu.cores,
        "fpus_per_core": gpu.units_per_core,
        "clock_rate_ghz": gpu.gigahertz,
        "device_memory_size": int(gib * 2**30),
        "memory_bandwidth": gpu.bytes_per_second,
        "l2_cache_size": gpu.cache_bytes,
        "shared_memory_per_core": gpu.shared_bytes,
        "shared_memory_per_block": 48 * 1024,
        "shared_memory_per_block_optin": gpu.shared_bytes - 1024,
        "registers_per_core_limit": 2**16,
        "registers_per_block_limit": 2**16,
        "threads_per_warp": 32,
        "threads_per_block_limit": 1024,
        "threads_per_core_limit": 2048,
        "block_dim_limit_x": 2**31 - 1,
        "block_dim_limit_y": 2**16 - 1,
        "block_dim_limit_z": 2**16 - 1,
        "cuda_compute_capability": f"{{ major: {gpu.capability} feature_extension: {extension} }}",
    }
    listed = " ".join(f"{name}: {value}" for name, value in fields.items())
    return (
        f'platform_name: "CUDA" device_description_str: "{gpu.name}" '
        f"dnn_version_info {{ major: 9 minor: 10 }} gpu_device_info {{ {listed} }}"
    )
