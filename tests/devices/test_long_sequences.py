from functools import partial

import jax

from rljax.devices import sharding
from rljax.models.kernels.dispatch import Kernels


def test_attention_is_blockwise_at_any_length():
    x, ends = jax.ShapeDtypeStruct((1, 16_000, 1, 8), "f4"), jax.ShapeDtypeStruct((1, 16_000), "i4")
    attend = partial(Kernels().attend_packed, sharding.make_mesh(1, 1))
    compiled = jax.jit(attend).lower(x, x, x, ends, ends).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 16_000**2 * 4 / 8
