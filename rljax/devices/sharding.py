"""The device mesh, and the rules that place each logical axis on it."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental import mesh_utils
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from rljax.errors import RljaxError

Axes = tuple[str | None, ...]

_AXES = ("data", "fsdp", "tensor"), (AxisType.Auto,) * 3
_RULES = {
    "batch": ("data", "fsdp"),
    "embed": ("fsdp",),
    "experts": ("tensor", "fsdp"),
    "heads": ("tensor",),
    # Of a projection back to the model's width. Gathering its last axis would have XLA transpose
    # the whole stack, and its gradient.
    "inputs": ("tensor", "fsdp"),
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
    return mesh_of(arrange(devices[: math.prod(sizes)], sizes), sizes)


def arrange(devices: Sequence[Any], sizes: tuple[int, int, int]) -> np.ndarray:
    """Returns the devices as a [data, fsdp, tensor] array, with the fastest links on the last axes.

    A slice is a node of GPUs, or a TPU slice. The slow links between slices go to the data axis
    first, and the tensor axis stays inside a slice if it divides one. `jax.make_mesh` refuses
    several slices, and also any axis that is shorter than a side of a TPU's torus.
    """

    def slice_of(device: Any) -> int:
        return getattr(device, "slice_index", 0)

    data, fsdp, tensor = sizes
    slices = len(set(map(slice_of, devices)))
    data_slices = math.gcd(data, slices)
    across = (data_slices, slices // data_slices, 1)
    within = (data // across[0], fsdp // across[1], tensor)
    try:
        if slices == 1:
            return mesh_utils.create_device_mesh(sizes, devices, allow_split_physical_axes=True)
        if math.prod(within) * slices == len(devices):
            return mesh_utils.create_hybrid_device_mesh(
                within, across, devices, allow_split_physical_axes=True
            )
    except (AssertionError, NotImplementedError, ValueError):
        pass  # The devices form no box, such as 6 of a host's 8. Any order works, if more slowly.
    return np.reshape(sorted(devices, key=lambda device: (slice_of(device), device.id)), sizes)


def abstract_mesh(sizes: tuple[int, ...], device: Any = None) -> Any:
    """A mesh of devices that aren't here, which is enough for shapes and for lowering."""
    return jax.sharding.AbstractMesh(sizes, *_AXES, abstract_device=device)


@functools.cache
def unplaced() -> Any:
    """For code that runs on whatever mesh its caller has. It pins no sharding."""
    return abstract_mesh((1, 1, 1))


def mesh_of(devices: Any, sizes: tuple[int, ...]) -> Mesh:
    return Mesh(np.reshape(devices, sizes), *_AXES)


def reshaped(mesh: Any, sizes: tuple[int, ...]) -> Mesh:
    """The same devices in the same order, on axes of other sizes."""
    if isinstance(mesh, Mesh):
        return mesh_of(mesh.devices, sizes)
    return abstract_mesh(sizes, mesh.abstract_device)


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
    """The sharding of an array with these logical axes.

    Each takes as many of its rule's mesh axes as divide it, of those that aren't taken yet.
    """
    rules = {} if mesh == unplaced() else _RULES
    spec: list[tuple[str, ...]] = []
    for size, axis in zip(shape, axes, strict=True):
        names = [n for n in rules.get(axis or "", ()) if not any(n in taken for taken in spec)]
        while size % math.prod(mesh.shape[name] for name in names):
            names.pop()
        spec.append(tuple(names))
    return NamedSharding(mesh, PartitionSpec(*(names or None for names in spec)))


def spec_of(mesh: Mesh, array: Any, axes: Axes) -> PartitionSpec:
    return named(mesh, array.shape, axes).spec


def mesh_axes(spec: PartitionSpec, dimension: int) -> tuple[str, ...]:
    """The mesh axes that cut one dimension of an array."""
    names = spec[dimension] or ()
    return (names,) if isinstance(names, str) else tuple(names)


def abstract(mesh: Mesh, shape: Sequence[int], dtype: Any, axes: Axes = ()) -> Any:
    """An array's shape, dtype and sharding. With no axes, it is whole on each device."""
    placed = named(mesh, shape, axes or (None,) * len(shape))
    return jax.ShapeDtypeStruct(tuple(shape), np.dtype(dtype), sharding=placed)


def device_bytes(tree: Any) -> int:
    """What each device holds of some arrays, real or abstract."""
    return sum(
        math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in jax.tree.leaves(tree)
    )


def zeros(tree: Any) -> Any:
    """Real arrays for abstract ones."""
    return jax.tree.map(lambda x: jax.numpy.zeros(x.shape, x.dtype, device=x.sharding), tree)


def constrain(array: jax.Array, mesh: Mesh, axes: Axes) -> jax.Array:
    if mesh == unplaced():
        return array
    return jax.lax.with_sharding_constraint(array, named(mesh, array.shape, axes))


def replicated(mesh: Mesh) -> NamedSharding:
    return NamedSharding(mesh, PartitionSpec())


def put(array: np.ndarray, mesh: Mesh, axes: Axes) -> jax.Array:
    """Sends each device its share of an array that every host has."""
    return jax.make_array_from_callback(
        array.shape, named(mesh, array.shape, axes), array.__getitem__
    )
