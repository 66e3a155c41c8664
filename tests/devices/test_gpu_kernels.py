"""The kernels compile for each generation of GPU. CI runs this on the oldest and the newest JAX."""

import dataclasses

import jax
import pytest

from rljax.cli import plan_compile
from rljax.devices import hardware, sharding
from rljax.models.kernels import tiles
from rljax.models.kernels.dispatch import Kernels, QuantizedMatrix
from rljax.models.layout import Weight

pytestmark = pytest.mark.slow

KERNEL_NAMES = (
    "flash_attention_forward",
    "flash_attention_queries",
    "flash_attention_keys",
    "paged_attention",
    "grouped_product_gradient",
    "delta_rule_step",
    "quantized_product",
)


def compile_kernels(gpu, head_dim, dtype, tiles_override=None):
    """Compiles every kernel for a GPU that needn't be present, and returns the program's text."""
    mesh = plan_compile.mesh_for(gpu, (1, 1, 1))
    kernels = Kernels(
        packed="gpu",
        paged="gpu",
        grouped="gpu",
        recurrent="gpu",
        quantized="gpu",
        on_cpu=False,
        generation=hardware.of_accelerator(gpu).generation,
        tiles_override=tiles_override,
    )

    def array(*shape, dtype=dtype):
        return sharding.abstract_array(mesh, shape, dtype)

    def with_gradient(function, *inputs):
        output, backward = jax.vjp(function, *inputs)
        return backward(output)

    def program(queries, keys, cache, tokens, matrices, memory, integers):
        # Nothing is run, so any array of the right shape and dtype will do for an argument.
        tables = integers[:, :4]
        per_row = integers[:, 0]

        def packed(queries, keys):
            return kernels.attend_packed(mesh, queries, keys, keys, integers, integers)

        def paged(queries, keys, kernels=kernels):
            pages = kernels.as_pages(cache, cache)
            output, _ = kernels.attend_paged(mesh, queries, keys, keys, pages, tables, per_row)
            return output

        def grouped(tokens, matrices):
            return kernels.multiply_grouped(tokens, matrices, per_row, 128)

        def recurrent(memory):
            values = memory[:, :, :, 0]
            keys = values[:, :, 0]
            gates = values[..., 0]
            return kernels.recurrent_step(memory, per_row, keys, keys, values, gates, gates)

        def quantized(bits):
            codes = matrices[:, : 256 * bits].astype("uint8")
            scales = matrices[:, : {8: 16, 4: 64}[bits]].astype("bfloat16")
            matrix = QuantizedMatrix([codes, scales, scales], per_row[0])
            layout = Weight("", codes.shape, (None, None, None), bits=bits)
            return kernels.project_quantized(mesh, tokens[:64, None], matrix, layout)

        return (
            with_gradient(packed, queries, keys),
            paged(queries, keys),  # A prefill.
            paged(queries[:, :1], keys[:, :1]),  # A decode step.
            paged(queries, keys, dataclasses.replace(kernels, int8_cache=True)),
            quantized(bits=8),
            quantized(bits=4),
            with_gradient(grouped, tokens, matrices),
            recurrent(memory),
        )

    inputs = {
        "queries": array(4, 128, 8, head_dim),
        "keys": array(4, 128, 2, head_dim),
        "cache": array(16, 2, 128, head_dim),
        "tokens": array(1024, 2048),
        "matrices": array(4, 2048, 768),
        "memory": array(4, 16, 2, 128, 128, dtype="float32"),
        "integers": array(4, 128, dtype="int32"),
    }
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        lowered = jax.jit(program).trace(**inputs).lower(lowering_platforms=("cuda",))
    return lowered.compile({"xla_gpu_disable_gpuasm_optimizations": False}).as_text()


@pytest.mark.parametrize(
    ("gpu", "head_dim", "dtype"),
    [
        ("l4", 512, "bfloat16"),  # Gemma 4's global layers.
        ("l4", 256, "bfloat16"),
        ("l4", 128, "float32"),
        ("l4", 128, "bfloat16"),
        ("a100-40", 256, "bfloat16"),
        ("a100-40", 128, "bfloat16"),
        ("h100", 256, "bfloat16"),
    ],
)
def test_each_kernel_fits_the_gpus_shared_memory(gpu, head_dim, dtype):
    text = compile_kernels(gpu, head_dim, dtype)
    assert all(name in text for name in KERNEL_NAMES)


def test_the_compiler_refuses_a_tile_that_does_not_fit():
    too_large = tiles.BY_GENERATION["ada"]._replace(packed=tiles.Tile(128, 128, stages=4))
    with pytest.raises(jax.errors.JaxRuntimeError, match="available: 101376"):
        compile_kernels("l4", 128, "bfloat16", too_large)
