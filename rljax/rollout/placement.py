"""Where a rollout's weights lie: on the training mesh's devices, but laid out for decoding.

Each replica has all the weights, split over as few devices as will hold them.
"""

import math
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from rljax.devices import sharding
from rljax.models.layout import JOINED, UNSTACKED, Weight, index_in_stack, joined_name
from rljax.models.spec import ModelSpec
from rljax.models.weights import Params, abstract_params

_WEIGHTS_SHARE = (
    0.5  # Of the free memory, if they can be split that far. The rest is for the cache.
)
_MOST_SHARE = 0.95  # The same, with one sequence's cache, if the other choice is to gather them.
_SPARE_COPY_SHARE = 0.25  # The same, for a copy that decoding could do without.


class RolloutWeights(NamedTuple):
    """Matrices are in the compute dtype. With no `layers`, `shared` has them all, stacked."""

    shared: dict[str, Any]
    layers: tuple[dict[str, Any], ...] = ()


@dataclass(frozen=True)
class Placement:
    spec: ModelSpec  # On the rollout's mesh.
    unstacked: bool  # Otherwise each layer is copied out of its stack, at every token.
    is_copy: bool = True  # If not, the weights are used as they are given.

    def abstract(self) -> RolloutWeights:
        spec = self.spec
        if not self.unstacked:
            return RolloutWeights(abstract_params(spec.weights, spec.mesh, spec.dtype))
        arch = spec.arch
        shared = abstract_params(_tables(spec, False)[0], spec.mesh, spec.dtype)
        sorts = [abstract_params(_tables(spec, x)[1], spec.mesh, spec.dtype) for x in (False, True)]
        return RolloutWeights(
            shared, tuple(sorts[arch.kind(n).recurrent] for n in range(arch.layers))
        )

    @property
    def copied_bytes(self) -> int:
        """What each device needs beside the weights that it was given."""
        return sharding.device_bytes(self.abstract()) if self.is_copy else 0

    @property
    def unrolled(self) -> bool:
        return self.unstacked and self.spec.unrolls_layers

    @property
    def gathers(self) -> bool:
        """Whether every token fetches the weights from other devices."""
        return self.spec.mesh.shape["fsdp"] > 1 and not self.spec.arch.experts

    def lay_out(self, params: Params) -> RolloutWeights:
        """One layer at a time, so that there is never a third copy of the model."""
        wanted = self.abstract()

        def place(arrays: Params, like: Any) -> Params:
            moved = {n: _moved(arrays[n].astype(x.dtype), x.sharding) for n, x in like.items()}
            return jax.block_until_ready(moved)

        stacked = {name: x for name, x in params.items() if name not in UNSTACKED}
        layers = (
            place(_layer(self.spec, self.spec.arch.kind(index).recurrent, stacked, index), like)
            for index, like in enumerate(wanted.layers)
        )
        return RolloutWeights(place(params, wanted.shared), tuple(layers))


def choose(spec: ModelSpec, free_bytes: float, max_length: int, *, is_cast: bool) -> Placement:
    """`is_cast` says that the weights will be given in the compute dtype already."""
    count, arch, options = spec.mesh.size, spec.arch, []
    for split in (n for n in range(1, count + 1) if count % n == 0):
        tensor = math.gcd(split, arch.kv_heads)
        mesh = sharding.reshape_mesh(spec.mesh, (count // split, split // tensor, tensor))
        option = Placement(replace(spec, mesh=mesh), unstacked=True)
        # Layers that must be gathered stay stacked, or XLA would gather them all before it began.
        options.append(replace(option, unstacked=not option.gathers))

    def size(option: Placement) -> int:
        return option.copied_bytes

    smallest = min((option for option in options if not option.gathers), key=size)
    sequence = 2 * len(arch.layers_that(recur=False)) * arch.kv_heads * arch.head_dim * max_length
    sequence *= jnp.dtype(spec.dtype).itemsize / smallest.spec.mesh.shape["tensor"]
    if size(smallest) + sequence <= _MOST_SHARE * free_bytes:
        options = [option for option in options if not option.gathers]
    roomy = (option for option in options if size(option) <= _WEIGHTS_SHARE * free_bytes)
    placement = next(roomy, None) or min(options, key=size)
    # On a CPU, LoRA is chosen to save that much memory.
    saves = spec.hardware.is_cpu and spec.lora.rank
    if (
        count == 1
        and is_cast
        and (saves or placement.copied_bytes > _SPARE_COPY_SHARE * free_bytes)
    ):
        return replace(placement, unstacked=False, is_copy=False)
    return placement


def _moved(x: jax.Array, target: jax.sharding.Sharding) -> jax.Array:
    """By a program, since `device_put` would gather the shards through the host."""
    if x.sharding.is_equivalent_to(target, x.ndim):
        return jax.device_put(x, target)
    return jax.jit(_identity, out_shardings=target)(x)


def _identity(x: jax.Array) -> jax.Array:
    return x


def _of_layer(spec: ModelSpec, recurrent: bool) -> list[str]:
    """The names of the weights in a layer of that sort."""
    layers = set(spec.arch.layers_that(recur=recurrent))
    return [name for name, weight in spec.weights.items() if layers & set(weight.layers)]


def _tables(spec: ModelSpec, recurrent: bool) -> tuple[dict[str, Weight], dict[str, Weight]]:
    """The weights outside the layers, and one layer's."""
    shared, layer, own = {}, {}, _of_layer(spec, recurrent)
    # Experts can be spread without being gathered for each token. The rest is then off that axis.
    renamed: dict = {"embed": None, "inputs": "heads"} if spec.arch.experts else {}
    for name, weight in spec.weights.items():
        axes = tuple(renamed.get(axis, axis) for axis in weight.axes)
        if name in UNSTACKED:
            shared[name] = weight._replace(axes=axes)
        elif name in own:
            layer[name] = Weight("", weight.shape[1:], axes[1:])
    for names in (names for names in JOINED if names[0] in layer):
        parts = [layer.pop(name) for name in names]
        shape = (sum(part.shape[1] for part in parts), parts[0].shape[0])
        layer[joined_name(names)] = Weight("", shape, parts[0].axes[::-1])
    return shared, layer


@partial(jax.jit, static_argnums=(0, 1))
def _layer(spec: ModelSpec, recurrent: bool, stacked: Params, index: int) -> Params:
    """A joined matrix is [out, in], and each device's rows of its parts lie together."""
    layer = {
        name: stacked[name][index_in_stack(spec.weights[name].layers, index)]
        for name in _of_layer(spec, recurrent)
    }
    for names in (names for names in JOINED if names[0] in layer):
        parts = [layer.pop(name).T for name in names]
        shards = math.gcd(spec.mesh.shape["tensor"], *map(len, parts))
        joined = jnp.concatenate([x.reshape(shards, -1, x.shape[1]) for x in parts], axis=1)
        layer[joined_name(names)] = jax.lax.collapse(joined, 0, 2)
    wanted = abstract_params(_tables(spec, recurrent)[1], spec.mesh, spec.dtype)
    return {name: x.astype(wanted[name].dtype) for name, x in layer.items()}
