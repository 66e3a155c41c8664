"""The kernels compile for each generation of GPU. CI runs this on the oldest and the newest JAX."""

import jax
import pytest

from rljax.cli import accelerators
from rljax.devices import sharding
from rljax.models.kernels import tiles
from rljax.models.kernels.dispatch import Kernels

pytestmark = pytest.mark.slow

KERNELS = (
    *("flash_attention_forward", "flash_attention_queries", "flash_attention_keys"),
    *("paged_attention", "grouped_product_gradient", "delta_rule_step"),
)


def compile_kernels(gpu, head_dim, dtype, tried_tiles=None):
    mesh = accelerators.mesh_for(gpu, (1, 1, 1))
    options = {"generation": accelerators.named(gpu).generation, "tried_tiles": tried_tiles}
    kernels = Kernels("gpu", "gpu", "gpu", "gpu", on_cpu=False, **options)

    def array(*shape, dtype=dtype):
        return sharding.abstract(mesh, shape, dtype)

    def with_gradient(function, *inputs):
        output, backward = jax.vjp(function, *inputs)
        return backward(output)

    def program(queries, keys, pool, x, matrices, memory, numbers):
        pages = kernels.as_pages(pool, pool)
        tables, starts = numbers[:, :4], numbers[:, 0]
        vectors = memory[:, :, :, 0]
        return (
            with_gradient(
                lambda q, k: kernels.attend_packed(mesh, q, k, k, numbers, numbers), queries, keys
            ),
            *(
                kernels.attend_paged(mesh, q, k, k, pages, tables, starts)[0]
                for q, k in ((queries, keys), (queries[:, :1], keys[:, :1]))
            ),
            with_gradient(lambda *xs: kernels.multiply_grouped(*xs, starts, 128), x, matrices),
            kernels.recurrent_step(
                memory, starts, *[vectors[:, :, 0]] * 2, vectors, *[vectors[..., 0]] * 2
            ),
        )

    inputs = {
        "queries": array(4, 128, 8, head_dim),
        "keys": array(4, 128, 2, head_dim),
        "pool": array(16, 2, 128, head_dim),
        "x": array(1024, 2048),
        "matrices": array(4, 2048, 768),
        "memory": array(4, 16, 2, 128, 128, dtype="float32"),
        "numbers": array(4, 128, dtype="int32"),
    }
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        lowered = jax.jit(program).trace(**inputs).lower(lowering_platforms=("cuda",))
    return lowered.compile({"xla_gpu_disable_gpuasm_optimizations": False}).as_text()


@pytest.mark.parametrize(
    ("gpu", "head_dim", "dtype"),
    [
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
    assert all(kernel in text for kernel in KERNELS)


def test_the_compiler_refuses_a_tile_that_does_not_fit():
    too_large = tiles.BY_GENERATION["ada"]._replace(packed=tiles.Tile(128, 128, stages=4))
    with pytest.raises(jax.errors.JaxRuntimeError, match="available: 101376"):
        compile_kernels("l4", 128, "bfloat16", too_large)
