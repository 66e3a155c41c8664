"""The device mesh, and the rules that place each logical axis on it."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from rljax.errors import RljaxError

Axes = tuple[str | None, ...]

_AXES = ("data", "fsdp", "tensor"), (AxisType.Auto,) * 3
_RULES = {
    "batch": ("data", "fsdp"),
    "embed": ("fsdp",),
    "experts": ("tensor",),
    "heads": ("tensor",),
    "mlp": ("tensor",),
    "tokens": ("tensor",),
    "vocab": ("tensor",),
}


def make_mesh(data: int = 0, fsdp: int = 0, tensor: int = 1, *, local: bool = False) -> Mesh:
    """A mesh over the devices of every host, or only of this one."""
    devices = jax.local_devices() if local else jax.devices()
    sizes = axis_sizes(len(devices), data, fsdp, tensor)
    if math.prod(sizes) < len(devices) and jax.process_count() > 1:
        raise RljaxError(
            f"The mesh must use all {len(devices)} devices of the hosts. Set mesh.fsdp to 0."
        )
    return jax.make_mesh(sizes, *_AXES, devices=devices[: math.prod(sizes)])


def abstract_mesh(available: int, data: int, fsdp: int, tensor: int) -> Any:
    """The same for devices that aren't here, which is enough for shapes and for lowering."""
    return jax.sharding.AbstractMesh(axis_sizes(available, data, fsdp, tensor), *_AXES)


def axis_sizes(available: int, data: int, fsdp: int, tensor: int) -> tuple[int, int, int]:
    """A size of 0 takes the devices that are left, fsdp first."""
    asked = (data or 1) * (fsdp or 1) * tensor
    if asked > available or (available % asked and not (data and fsdp)):
        raise RljaxError(
            f"mesh.data × mesh.fsdp × mesh.tensor is {asked}, which doesn't divide the "
            f"{available} device(s). Lower them, or leave them at their defaults."
        )
    fsdp = fsdp or available // asked
    return data or available // (fsdp * tensor), fsdp, tensor


def shard_count(mesh: Mesh, axis: str) -> int:
    """The number of pieces into which the mesh cuts a logical axis."""
    return math.prod(mesh.shape[name] for name in _RULES[axis])


def named(mesh: Mesh, shape: Sequence[int], axes: Axes) -> NamedSharding:
    """The sharding of an array with these logical axes. One that doesn't divide stays whole."""
    spec = [
        _RULES[axis] if axis and size % shard_count(mesh, axis) == 0 else None
        for size, axis in zip(shape, axes, strict=True)
    ]
    return NamedSharding(mesh, PartitionSpec(*spec))


def constrain(array: jax.Array, mesh: Mesh, axes: Axes) -> jax.Array:
    return jax.lax.with_sharding_constraint(array, named(mesh, array.shape, axes))


def replicated(mesh: Mesh) -> NamedSharding:
    return NamedSharding(mesh, PartitionSpec())


def put(array: np.ndarray, mesh: Mesh, axes: Axes) -> jax.Array:
    """Sends each device its share of an array that every host has."""
    return jax.make_array_from_callback(
        array.shape, named(mesh, array.shape, axes), array.__getitem__
    )
