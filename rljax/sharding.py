"""The device mesh, and the rules that place each logical axis on it."""

import math
from collections.abc import Sequence

import jax
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from rljax.errors import RljaxError

Axes = tuple[str | None, ...]

_RULES = {
    "batch": ("data", "fsdp"),
    "embed": ("fsdp",),
    "heads": ("tensor",),
    "mlp": ("tensor",),
    "vocab": ("tensor",),
}


def make_mesh(data: int = 0, fsdp: int = 0, tensor: int = 1) -> Mesh:
    """A (data, fsdp, tensor) mesh. A size of 0 takes the devices that are left, fsdp first."""
    available = jax.device_count()
    asked = (data or 1) * (fsdp or 1) * tensor
    if asked > available or (available % asked and not (data and fsdp)):
        raise RljaxError(
            f"mesh.data × mesh.fsdp × mesh.tensor is {asked}, which doesn't divide the "
            f"{available} device(s) that JAX sees. Lower them, or leave them at their defaults."
        )
    fsdp = fsdp or available // asked
    data = data or available // (fsdp * tensor)
    return jax.make_mesh(
        (data, fsdp, tensor),
        ("data", "fsdp", "tensor"),
        axis_types=(AxisType.Auto,) * 3,
        devices=jax.devices()[: data * fsdp * tensor],
    )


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
