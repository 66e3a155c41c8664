"""How the weights are sharded and laid out for decoding, on the sampler's devices.

The devices are divided into replicas. Each replica has all the weights, split over as few devices
as will hold them.
"""

import math
from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from rljax.devices import sharding
from rljax.models.architecture import LayerKind
from rljax.models.layout import (
    JOINED,
    UNSTACKED,
    Weight,
    index_in_stack,
    joined_name,
    name_in_layer,
)
from rljax.models.spec import ModelSpec
from rljax.models.weights import Params, abstract_params

# The shares of the free memory that the weights may take. The rest is for the KV cache.
_PREFERRED_SHARE = 0.5  # If they can be split that far.
_MOST_SHARE = 0.95  # With one sequence's cache, if the other choice is to gather them.
_OPTIONAL_COPY_SHARE = 0.25  # For a copy that decoding could do without.


class RolloutWeights(NamedTuple):
    """The weights as decoding reads them, with the matrices in the compute dtype.

    `shared` has those outside the layers. If `layers` is empty, it has the stacked layers too.
    """

    shared: dict[str, Any]
    layers: tuple[dict[str, Any], ...] = ()


@dataclass(frozen=True)
class Placement:
    """A mesh and a layout for the weights. `choose_placement` picks one."""

    spec: ModelSpec  # On the rollout's mesh.
    unstacked: bool  # Otherwise each layer is copied out of its stack, at every token.
    is_copy: bool = True  # Otherwise the weights are used as they are given.

    def abstract_weights(self) -> RolloutWeights:
        """Returns the shapes, dtypes and shardings of the laid-out weights."""
        spec = self.spec
        if not self.unstacked:
            return RolloutWeights(abstract_params(spec.weights, spec.mesh, spec.dtype))
        shared = abstract_params(_shared_table(spec), spec.mesh, spec.dtype)
        kinds = [spec.arch.kind(index) for index in range(spec.arch.layers)]
        by_kind = {kind: _abstract_layer(spec, kind) for kind in set(kinds)}
        layers = (by_kind[kind] for kind in kinds)
        return RolloutWeights(shared, tuple(layers))

    @property
    def copied_bytes(self) -> int:
        """What each device needs beside the weights that it was given."""
        return sharding.device_bytes(self.abstract_weights()) if self.is_copy else 0

    @property
    def unrolled(self) -> bool:
        """Whether the layers are traced one by one, and not under a scan."""
        return self.unstacked and self.spec.unrolls_layers

    @property
    def gathers(self) -> bool:
        """Whether every token fetches the weights from other devices."""
        return self.spec.mesh.shape["fsdp"] > 1 and not self.spec.arch.experts

    def lay_out(self, params: Params) -> RolloutWeights:
        """Casts and reshards the learner's weights for decoding.

        It works one layer at a time, so that there is never a third copy of the model.
        """
        wanted = self.abstract_weights()
        shared = _cast_and_reshard(params, wanted.shared)
        stacked = {name: array for name, array in params.items() if name not in UNSTACKED}
        layers = []
        for index, wanted_layer in enumerate(wanted.layers):
            layer = _take_layer(self.spec, self.spec.arch.kind(index), stacked, index)
            layers.append(_cast_and_reshard(layer, wanted_layer))
        return RolloutWeights(shared, tuple(layers))


def choose_placement(
    spec: ModelSpec, free_bytes: float, max_length: int, *, is_cast: bool
) -> Placement:
    """Returns the placement with the most replicas whose weights leave room for a KV cache.

    Args:
        free_bytes: on each device.
        is_cast: the weights will be given in the compute dtype already.
    """
    options = _placements(spec)
    without_gathers = [option for option in options if not option.gathers]
    smallest = min(without_gathers, key=lambda option: option.copied_bytes)
    sequence_bytes = _sequence_cache_bytes(smallest.spec, max_length)
    if smallest.copied_bytes + sequence_bytes <= _MOST_SHARE * free_bytes:
        options = without_gathers
    roomy = (option for option in options if option.copied_bytes <= _PREFERRED_SHARE * free_bytes)
    placement = next(roomy, None) or min(options, key=lambda option: option.copied_bytes)

    if spec.mesh.size == 1 and is_cast:  # Decoding could read the weights where they are.
        # Quantization is chosen to save memory, as LoRA is on a CPU, and a copy would undo that.
        must_save_memory = spec.quantize or (spec.hardware.is_cpu and spec.lora.rank)
        if must_save_memory or placement.copied_bytes > _OPTIONAL_COPY_SHARE * free_bytes:
            return replace(placement, unstacked=False, is_copy=False)
    return placement


def _placements(spec: ModelSpec) -> list[Placement]:
    """Returns a placement for each possible number of devices in a replica, the fewest first."""
    device_count = spec.mesh.size
    placements = []
    for per_replica in range(1, device_count + 1):
        if device_count % per_replica:
            continue
        tensor = math.gcd(per_replica, spec.arch.kv_head_groups)
        shape = (device_count // per_replica, per_replica // tensor, tensor)
        mesh = sharding.reshape_mesh(spec.mesh, shape)
        placement = Placement(replace(spec, mesh=mesh), unstacked=True)
        # Layers that must be gathered stay stacked, or XLA would gather them all before it began.
        # So do quantized layers, which are read from their stacks with no copy.
        placements.append(replace(placement, unstacked=not (placement.gathers or spec.quantize)))
    return placements


def _sequence_cache_bytes(spec: ModelSpec, length: int) -> float:
    """Returns the bytes on each device of one sequence's keys and values."""
    arch = spec.arch
    numbers = 0
    for cache, sizes in arch.caches.items():
        if cache != "recurrent":
            tokens = min(length, sizes.kinds[0].window or length)
            layers = len(arch.layers_that_write(cache))
            numbers += 2 * layers * sizes.kv_heads * sizes.head_dim * tokens
    itemsize = 1 if spec.kernels.int8_cache else jnp.dtype(spec.dtype).itemsize
    return numbers * (itemsize / spec.mesh.shape["tensor"])


def _cast_and_reshard(arrays: Params, wanted: dict[str, Any]) -> Params:
    """Returns the arrays that `wanted` names, with its dtypes and shardings."""
    placed = {
        name: _reshard(arrays[name].astype(like.dtype), like.sharding)
        for name, like in wanted.items()
    }
    return jax.block_until_ready(placed)


def _reshard(array: jax.Array, target: jax.sharding.Sharding) -> jax.Array:
    if array.sharding == target:
        return array
    if array.sharding.is_equivalent_to(target, array.ndim):
        return jax.device_put(array, target)
    # By a compiled program, since `device_put` would gather the shards through the host.
    return jax.jit(_unchanged, out_shardings=target)(array)


def _unchanged(array: jax.Array) -> jax.Array:
    return array


@partial(jax.jit, static_argnums=(0, 1))
def _take_layer(spec: ModelSpec, kind: LayerKind, stacked: Params, index: int) -> Params:
    """Slices one layer out of the stacked weights, and fuses the matrices that share an input.

    A fused matrix is [out, in], and each device's rows of its parts lie together.
    """
    layer = {
        name_in_layer(name): stacked[name][index_in_stack(spec.weights[name].layers, index)]
        for name in _layer_weight_names(spec, kind)
    }
    for names in _joined_groups(layer):
        parts = [layer.pop(name).T for name in names]
        shards = math.gcd(spec.mesh.shape["tensor"], *map(len, parts))
        by_shard = [part.reshape(shards, -1, part.shape[1]) for part in parts]
        layer[joined_name(names)] = jax.lax.collapse(jnp.concatenate(by_shard, axis=1), 0, 2)
    wanted = _abstract_layer(spec, kind)
    return {name: array.astype(wanted[name].dtype) for name, array in layer.items()}


def _abstract_layer(spec: ModelSpec, kind: LayerKind) -> dict[str, Any]:
    """Returns the shapes and shardings of an unstacked layer of this kind."""
    table = {}
    for name in _layer_weight_names(spec, kind):
        weight = spec.weights[name]
        table[name_in_layer(name)] = Weight("", weight.shape[1:], _decoding_axes(spec, weight)[1:])
    for names in _joined_groups(table):
        parts = [table.pop(name) for name in names]
        shape = (sum(part.shape[1] for part in parts), parts[0].shape[0])
        table[joined_name(names)] = Weight("", shape, parts[0].axes[::-1])
    return abstract_params(table, spec.mesh, spec.dtype)


def _layer_weight_names(spec: ModelSpec, kind: LayerKind) -> list[str]:
    layer = spec.arch.kinds.index(kind)
    return [name for name, weight in spec.weights.items() if layer in weight.layers]


def _joined_groups(layer: Collection[str]) -> list[tuple[str, ...]]:
    """Returns the groups of `JOINED`, each with only the projections that a layer has."""
    groups = [tuple(name for name in names if name in layer) for names in JOINED]
    return [names for names in groups if names]


def _shared_table(spec: ModelSpec) -> dict[str, Weight]:
    """Returns the table of the weights outside the layers."""
    return {
        name: weight._replace(axes=_decoding_axes(spec, weight))
        for name, weight in spec.weights.items()
        if name in UNSTACKED
    }


def _decoding_axes(spec: ModelSpec, weight: Weight) -> sharding.Axes:
    """Returns a weight's logical axes for decoding."""
    if not spec.arch.experts:
        return tuple(weight.axes)
    # Only the experts use the fsdp axis, since they can be spread without being gathered.
    renamed: dict = {"embed": None, "inputs": "heads"}
    return tuple(renamed.get(axis, axis) for axis in weight.axes)
