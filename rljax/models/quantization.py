"""Stores frozen matrices as 8-bit or 4-bit integers, as QLoRA does (arXiv 2305.14314).

A matrix [in, out] is cut along its inputs into groups, and each group has a scale and an offset:

    weight ≈ code × scale + offset

In `params`, the codes take the matrix's place, and the other two are beside it as `NAME_scales` and
`NAME_offsets`. The embedding, the head and a router aren't quantized. In kernels/portable.py,
`pack_codes` packs the codes into bytes, and `dequantize` turns them back into weights.

The GPU's kernel reads this layout in place, so it is defined here and not by a library.
"""

import math
from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from rljax.devices import sharding
from rljax.errors import RljaxError
from rljax.models.kernels.portable import pack_codes
from rljax.models.layout import PROJECTIONS, Weight, name_in_layer

_BITS = {"int8": 8, "int4": 4}
_GROUP_SIZES = {8: 128, 4: 32}  # By bits. A matrix whose inputs they don't divide has smaller ones.
_QUANTIZED = (*PROJECTIONS, "expert_gate", "expert_up", "expert_down")
_REFITS = {8: 0, 4: 8}  # With 8 bits, a group's least and largest weight give a good enough grid.


def quantized_table(table: dict[str, Weight], quantize: str | None) -> dict[str, Weight]:
    """Returns the layout of these weights under `model.quantize`."""
    if not quantize:
        return table
    stored = dict(table)
    for name, weight in table.items():
        if name_in_layer(name) in _QUANTIZED:
            stored |= _quantized_parts(name, weight, _BITS[quantize])
    return stored


def part_names(name: str) -> tuple[str, str, str]:
    """Returns the names in `params` of a quantized matrix's codes, scales and offsets."""
    return name, f"{name}_scales", f"{name}_offsets"


def quantize_stack(
    name: str, table: dict[str, Weight], mesh: Mesh, read_layer: Callable[[int], jax.Array]
) -> dict[str, jax.Array]:
    """Quantizes a weight one layer at a time, so that it is never whole in any other form.

    Args:
        table: a `quantized_table`.
        read_layer: returns one layer's matrix, on the mesh.
    """
    parts = tuple(table[part] for part in part_names(name))
    stacks = sharding.zeros(
        [sharding.abstract_array(mesh, part.shape, part.dtype, part.axes) for part in parts]
    )
    for index in range(len(table[name].layers)):
        # Waiting keeps the layers that have been read from piling up.
        stacks = jax.block_until_ready(_with_layer(mesh, parts, stacks, read_layer(index), index))
    return dict(zip(part_names(name), stacks, strict=True))


def quantize(matrix: jax.Array, bits: int) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Returns the packed codes, the scales and the offsets of [..., in, out] matrices.

    A group's grid first spans its weights. It is then refitted a few times: each weight is rounded
    to the grid, and the scale and offset become the least-squares line through the codes.
    """
    *leading, inputs, outputs = matrix.shape
    groups = matrix.astype(jnp.float32).reshape(*leading, -1, _group_size(inputs, bits), outputs)
    largest_code = 2**bits - 1
    mean = partial(jnp.mean, axis=-2, keepdims=True)

    def codes_on(scales: jax.Array, offsets: jax.Array) -> jax.Array:
        steps = (groups - offsets) / jnp.where(scales > 0, scales, 1.0)
        return jnp.clip(jnp.round(steps), 0, largest_code)

    def refit(_: int, grid: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        codes = codes_on(*grid)
        centered = codes - mean(codes)
        variance = mean(centered**2)
        scales = mean(centered * groups) / jnp.where(variance > 0, variance, 1.0)
        return scales, mean(groups) - scales * mean(codes)

    least = groups.min(-2, keepdims=True)
    grid = (groups.max(-2, keepdims=True) - least) / largest_code, least
    grid = jax.lax.fori_loop(0, _REFITS[bits], refit, grid)
    # The codes are for the grid as it is stored. XLA may leave out a cast, but not this rounding.
    scales, offsets = (jax.lax.reduce_precision(part, 8, 7) for part in grid)
    codes = pack_codes(codes_on(scales, offsets).astype(jnp.uint8), bits)
    return codes, scales.squeeze(-2).astype(jnp.bfloat16), offsets.squeeze(-2).astype(jnp.bfloat16)


def _quantized_parts(name: str, weight: Weight, bits: int) -> dict[str, Weight]:
    *leading, inputs, outputs = weight.shape
    if inputs * bits % 8:
        raise RljaxError(
            f"int4 packs a matrix's inputs in pairs, but the model's {name} has {inputs}. "
            "Set model.quantize to int8."
        )
    codes = weight._replace(shape=(*leading, inputs * bits // 8, outputs), dtype="uint8", bits=bits)
    per_group = weight._replace(
        shape=(*leading, inputs // _group_size(inputs, bits), outputs), dtype="bfloat16"
    )
    return dict(zip(part_names(name), (codes, per_group, per_group), strict=True))


def _group_size(inputs: int, bits: int) -> int:
    return math.gcd(inputs, _GROUP_SIZES[bits])


@partial(jax.jit, static_argnums=(0, 1), donate_argnums=2)
def _with_layer(
    mesh: Mesh, parts: tuple[Weight, ...], stacks: list[jax.Array], matrix: jax.Array, index: int
) -> list[jax.Array]:
    """Quantizes one layer's matrix into the stacks of codes, scales and offsets."""
    layer = quantize(matrix, parts[0].bits)
    return [
        sharding.constrain(stack.at[index].set(values), mesh, part.axes)
        for part, stack, values in zip(parts, stacks, layer, strict=True)
    ]
