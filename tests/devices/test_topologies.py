"""Meshes over stand-ins for clusters of GPUs and for TPU slices."""

import itertools
import math
from typing import NamedTuple

import jax
import numpy as np
import pytest

from rljax.devices import sharding


class Device(NamedTuple):
    id: int
    platform: str
    device_kind: str
    process_index: int
    slice_index: int
    coords: tuple = ()
    core_on_chip: int = 0


class StandIn:
    """NumPy would take a tuple for an array."""

    def __init__(self, *fields):
        vars(self).update(Device(*fields)._asdict())


def gpu_nodes(nodes, per_node=8, *, interleaved=False):
    """Slurm's cyclic distribution numbers the GPUs across the nodes."""
    count = nodes * per_node
    node_of = (lambda n: n % nodes) if interleaved else (lambda n: n // per_node)
    return [StandIn(n, "gpu", "NVIDIA H100", node_of(n), node_of(n)) for n in range(count)]


def tpu_slices(kind, shape, slices=1):
    chips = itertools.product(range(slices), *map(range, shape[::-1]))
    return [
        StandIn(n, "tpu", kind, n // 4, index, tuple(coords[::-1]))
        for n, (index, *coords) in enumerate(chips)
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


def made(monkeypatch, devices, sizes):
    monkeypatch.setattr(jax, "devices", lambda: devices)
    monkeypatch.setattr(sharding, "mesh_of", np.reshape)  # A Mesh takes only real devices.
    return sharding.make_mesh(*sizes)


@pytest.mark.parametrize("name", TOPOLOGIES)
def test_every_mesh_is_built_with_its_tensor_axis_inside_a_slice(monkeypatch, name):
    devices = TOPOLOGIES[name]
    per_slice = sum(device.slice_index == 0 for device in devices)
    divisors = [n for n in range(1, len(devices) + 1) if len(devices) % n == 0]
    for sizes in itertools.product(divisors, repeat=3):
        if math.prod(sizes) == len(devices):
            mesh = made(monkeypatch, devices, sizes)
            assert sorted(device.id for device in mesh.flat) == list(range(len(devices)))
            if per_slice % sizes[2] == 0:
                groups = mesh.reshape(-1, sizes[2])
                assert all(len({x.slice_index for x in group}) == 1 for group in groups), sizes


@pytest.mark.parametrize("name", ["2 nodes", "two v6e-16"])
def test_the_links_between_slices_go_to_the_data_axis(monkeypatch, name):
    mesh = made(monkeypatch, TOPOLOGIES[name], (2, 0, 2))
    assert [{device.slice_index for device in replica.flat} for replica in mesh] == [{0}, {1}]


def test_a_tensor_axis_joins_neighbouring_chips(monkeypatch):
    for first, second in made(monkeypatch, TOPOLOGIES["v5p 4×4×4"], (0, 0, 2)).reshape(-1, 2):
        assert np.abs(np.subtract(first.coords, second.coords)).sum() == 1
