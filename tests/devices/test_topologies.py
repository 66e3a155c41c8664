"""Meshes over stand-ins for clusters of GPUs and for TPU slices."""

import dataclasses
import itertools
import math

import jax
import numpy as np
import pytest

from rljax.devices import sharding


# This can't be a NamedTuple, since NumPy would take a tuple for an array.
@dataclasses.dataclass(frozen=True, kw_only=True)
class FakeDevice:
    id: int
    platform: str
    device_kind: str
    process_index: int
    slice_index: int
    coords: tuple = ()
    core_on_chip: int = 0


def gpu_nodes(nodes, per_node=8, *, interleaved=False):
    """Returns the GPUs of some nodes. `interleaved` numbers them as Slurm's cyclic order does."""
    devices = []
    for number in range(nodes * per_node):
        node = number % nodes if interleaved else number // per_node
        devices.append(
            FakeDevice(
                id=number,
                platform="gpu",
                device_kind="NVIDIA H100",
                process_index=node,
                slice_index=node,
            )
        )
    return devices


def tpu_slices(kind, shape, slices=1):
    """Returns the chips of TPU slices of this shape, with four chips to a host."""
    chips = itertools.product(range(slices), *map(range, shape[::-1]))
    return [
        FakeDevice(
            id=number,
            platform="tpu",
            device_kind=kind,
            process_index=number // 4,
            slice_index=slice_index,
            coords=tuple(coords[::-1]),
        )
        for number, (slice_index, *coords) in enumerate(chips)
    ]


TOPOLOGIES = {
    "2 nodes": gpu_nodes(2),
    "3 nodes": gpu_nodes(3),
    "4 nodes, interleaved": gpu_nodes(4, interleaved=True),
    "v5e-8": tpu_slices("TPU v5 lite", (2, 4, 1)),
    "6 chips of a v5e-8": tpu_slices("TPU v5 lite", (2, 4, 1))[:6],
    "3 chips of a v4-8": tpu_slices("TPU v4", (2, 2, 1))[:3],
    "v6e-16": tpu_slices("TPU v6 lite", (4, 4, 1)),
    "v6e-64": tpu_slices("TPU v6 lite", (8, 8, 1)),
    "v5p 4×4×4": tpu_slices("TPU v5", (4, 4, 4)),
    "two v6e-16": tpu_slices("TPU v6 lite", (4, 4, 1), slices=2),
}


def mesh_over(monkeypatch, devices, sizes):
    monkeypatch.setattr(jax, "devices", lambda: devices)
    monkeypatch.setattr(sharding, "mesh_of", np.reshape)  # A Mesh takes only real devices.
    return sharding.make_mesh(*sizes)


@pytest.mark.parametrize("name", TOPOLOGIES)
def test_every_mesh_is_built_with_its_tensor_axis_inside_a_slice(monkeypatch, name):
    devices = TOPOLOGIES[name]
    per_slice = sum(device.slice_index == 0 for device in devices)
    divisors = [n for n in range(1, len(devices) + 1) if len(devices) % n == 0]
    for sizes in itertools.product(divisors, repeat=3):
        if math.prod(sizes) != len(devices):
            continue
        mesh = mesh_over(monkeypatch, devices, sizes)
        assert sorted(device.id for device in mesh.flat) == list(range(len(devices)))
        tensor = sizes[2]
        if per_slice % tensor == 0:
            for group in mesh.reshape(-1, tensor):
                assert len({device.slice_index for device in group}) == 1, sizes


@pytest.mark.parametrize("name", ["2 nodes", "two v6e-16"])
def test_the_links_between_slices_go_to_the_data_axis(monkeypatch, name):
    mesh = mesh_over(monkeypatch, TOPOLOGIES[name], (2, 0, 2))
    assert [{device.slice_index for device in replica.flat} for replica in mesh] == [{0}, {1}]


def test_a_tensor_axis_joins_neighbouring_chips(monkeypatch):
    mesh = mesh_over(monkeypatch, TOPOLOGIES["v5p 4×4×4"], (0, 0, 2))
    for first, second in mesh.reshape(-1, 2):
        assert np.abs(np.subtract(first.coords, second.coords)).sum() == 1
