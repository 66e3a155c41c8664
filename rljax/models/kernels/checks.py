"""Tries each kernel on this host against its portable version, at a model's own sizes."""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from rljax.devices import sharding
from rljax.models.architecture import Architecture
from rljax.models.kernels.dispatch import Kernels

_TOLERANCE = 0.03  # Of the largest value. bfloat16's rounding stays well below it.
_LONG_CONTEXT_TOLERANCE = 0.008  # Rounding gives about half of it, at any length.
_PAGE_TOKENS = 128
_WINDOW = 200  # Shorter than the trials' sequences, as a model's own seldom is.
NAMES = {
    "packed": "flash attention",
    "paged": "paged attention",
    "grouped": "experts",
    "recurrent": "delta rule",
}


def operations(kernels: Kernels, arch: Architecture) -> list[str]:
    """Returns the operations that the model would run on a kernel."""
    unused = {"grouped": not arch.experts, "recurrent": not arch.layers_that(recur=True)}
    return [x for x in NAMES if getattr(kernels, x) != "portable" and not unused.get(x)]


@functools.cache
def fault(operation: str, kernels: Kernels, arch: Architecture, dtype: str) -> str:
    """What went wrong, or "" if the two agree."""

    def results(tried: Kernels) -> list[np.ndarray]:
        rng = np.random.default_rng(0)

        def normal(*shape: int) -> jax.Array:
            return jnp.asarray(rng.standard_normal(shape, np.float32), dtype)

        found = _TRIALS[operation](tried, arch, normal, kernels.shares_prompts)
        return [np.asarray(x, np.float32) for x in jax.tree.leaves(found)]

    return _compare(results, kernels, _largest_gap, _TOLERANCE)


def long_context_fault(kernels: Kernels, tokens: int) -> str:
    """The same for one decode step in bfloat16, whose error mustn't grow with the context."""
    rng = np.random.default_rng(0)
    pool = jnp.asarray(rng.standard_normal((2, 64, 1, _PAGE_TOKENS, 128), np.float32), "bfloat16")
    # JAX's kernel for TPUs has another path where a key-value head has 8 query heads.
    queries = jnp.asarray(rng.standard_normal((1, 1, 8, 128), np.float32), "bfloat16")
    tables = rng.integers(64, size=(1, tokens // _PAGE_TOKENS), dtype=np.int32)

    def results(tried: Kernels) -> list[np.ndarray]:
        attend = jax.jit(functools.partial(tried.attend_paged, _one_device()))
        new = queries[:, :, :1]
        starts = np.array([tokens - 1], np.int32)
        mixed, _ = attend(queries, new, new, tried.as_pages(*pool), tables, starts)
        return [np.asarray(mixed, np.float32)]

    return _compare(results, kernels, _root_mean_square_gap, _LONG_CONTEXT_TOLERANCE)


def _compare(
    results: Callable[[Kernels], list[np.ndarray]],
    kernels: Kernels,
    gap_of: Callable[[np.ndarray, np.ndarray], float],
    tolerance: float,
) -> str:
    expected = results(Kernels(on_cpu=kernels.on_cpu))
    try:
        found = results(kernels)
    except Exception as error:
        return f"{type(error).__name__}: {str(error)[:400]}"
    gap = np.max([gap_of(x, y) for x, y in zip(found, expected, strict=True)])
    return "" if gap < tolerance else f"its results are off by {100 * gap:.3g}%"


def _largest_gap(found: np.ndarray, expected: np.ndarray) -> float:
    return np.abs(found - expected).max() / np.abs(expected).max()


def _root_mean_square_gap(found: np.ndarray, expected: np.ndarray) -> float:
    return float(np.linalg.norm(found - expected) / np.linalg.norm(expected))


def _windows(arch: Architecture) -> list[int]:
    return sorted({_WINDOW * bool(kind.window) for kind in arch.kinds})


def _one_device() -> Any:
    return sharding.mesh_of(jax.local_devices()[:1], (1, 1, 1))


def _with_gradients(function: Callable[..., jax.Array], inputs: list, cotangent: jax.Array) -> Any:
    def both(inputs: list, cotangent: jax.Array) -> Any:
        output, backward = jax.vjp(function, *inputs)
        return output, backward(cotangent)

    return jax.jit(both)(inputs, cotangent)


def _packed(kernels: Kernels, arch: Architecture, normal: Callable, shares_prompts: bool) -> Any:
    """A prompt with two responses, a whole sequence, and padding."""
    sizes = [150, 400, 170, 300, 1, 1, 1, 1]
    ends = np.cumsum(sizes)
    ends[0] = ends[2 if shares_prompts else 0]
    heads = (arch.heads, arch.kv_heads, arch.kv_heads, arch.heads)
    *inputs, cotangent = (normal(1, sum(sizes), count, arch.head_dim) for count in heads)
    positions = [np.arange(size) for size in sizes]
    positions[1:3] = (x + sizes[0] * shares_prompts for x in positions[1:3])
    row: dict[str, Any] = {"ends": np.repeat(ends, sizes), "positions": np.concatenate(positions)}
    row = {name: jnp.asarray(x[None]) for name, x in row.items()}
    attend = functools.partial(kernels.attend_packed, _one_device(), **row)
    return [
        _with_gradients(functools.partial(attend, window=window), inputs, cotangent)
        for window in _windows(arch)
    ]


def _paged(kernels: Kernels, arch: Architecture, normal: Callable, _: bool) -> Any:
    """A decode step and a prefill, over shuffled pages. Two rows share one, and one is idle."""
    tables = np.array([[0] * 5, [3, 1, 6, 2, 5], [3, 4, 0, 0, 0], [7, 0, 0, 0, 0]], np.int32)
    pages = kernels.as_pages(*normal(2, 8, arch.kv_heads, _PAGE_TOKENS, arch.head_dim))
    steps = (1, [-1, 600, 128, 5]), (_PAGE_TOKENS, [-_PAGE_TOKENS, 512, 128, 0])
    results = []
    for window, (tokens, starts) in itertools.product(_windows(arch), steps):
        attend = jax.jit(functools.partial(kernels.attend_paged, _one_device(), window=window))
        heads = (arch.heads, arch.kv_heads, arch.kv_heads)
        inputs = (normal(len(tables), tokens, count, arch.head_dim) for count in heads)
        # One by one, since a long row's values are far smaller than a short one's.
        results += list(attend(*inputs, pages, tables, np.array(starts, np.int32))[0][1:])
    return results


def _grouped(kernels: Kernels, arch: Architecture, normal: Callable, _: bool) -> Any:
    """The smallest and largest blocks, with an empty group and an unused block."""
    blocks, results = jnp.array([2, 0, 1]), []
    for size, inputs, outputs in (
        (16, arch.width, arch.mlp_width),
        (128, arch.mlp_width, arch.width),
    ):

        def multiply(x: jax.Array, matrices: jax.Array, size: int = size) -> jax.Array:
            padded = jnp.pad(x, ((0, size), (0, 0)))
            return kernels.multiply_grouped(padded, matrices, blocks, size)[: len(x)]

        arguments = [normal(3 * size, inputs), normal(len(blocks), inputs, outputs)]
        results.append(_with_gradients(multiply, arguments, normal(3 * size, outputs)))
    return results


def _recurrent(kernels: Kernels, arch: Architecture, normal: Callable, _: bool) -> Any:
    """Three rows over four states, of which one row is idle."""
    sizes = arch.recurrence
    assert sizes
    heads = sizes.key_heads, sizes.group
    memory = normal(4, *heads, sizes.key_dim, sizes.value_dim)
    queries, keys = normal(2, 3, sizes.key_heads, sizes.key_dim)
    values = normal(3, *heads, sizes.value_dim)
    decay, strength = normal(2, 3, *heads)

    @jax.jit
    def step(*inputs: jax.Array) -> tuple[jax.Array, jax.Array]:
        memory, *others = (x.astype(jnp.float32) for x in inputs)
        mixed, memory = kernels.recurrent_step(memory, jnp.array([2, 0, 4]), *others)
        return mixed[:2], memory

    return step(memory, queries, keys, values, decay, strength)


_TRIALS = {"packed": _packed, "paged": _paged, "grouped": _grouped, "recurrent": _recurrent}
