"""Devices that aren't here: GPUs that XLA can compile for, and TPUs that JAX can lower for."""

import importlib.metadata
from typing import Any

import jax
from jax.experimental import topologies

from rljax.devices import sharding
from rljax.errors import RljaxError
from rljax.planning.accelerators import GPUS, TPUS, Gpu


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
