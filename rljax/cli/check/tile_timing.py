"""Times each kernel with a few tile sizes, to find what the table should hold for this device."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from rljax.cli.check import speed
from rljax.cli.check.results import CheckFailed, Finding, anonymous
from rljax.devices import hardware, sharding
from rljax.models.kernels import tiles
from rljax.models.kernels.dispatch import Kernels, Pages
from rljax.models.kernels.tiles import Tile

_CALLS = 8  # In one program, so that its launch doesn't count.


class _Sizes(NamedTuple):
    row_tokens: int
    heads: int
    kv_heads: int
    head_dim: int
    decode_rows: int
    pages_per_row: int
    width: int
    experts: int


_FULL = _Sizes(8192, 16, 8, 128, decode_rows=128, pages_per_row=8, width=2048, experts=64)
_TINY = _Sizes(128, 2, 1, 16, decode_rows=2, pages_per_row=1, width=32, experts=2)

# A function from some kernels and arrays to new arrays like the first, and the arrays.
_Trial = tuple[Callable[..., Any], tuple]


def measure_tiles() -> Finding:
    devices = hardware.detect()
    version = "gpu" if devices.is_cpu else devices.kernels
    kernels = Kernels(version, version, version, version, devices.is_cpu, devices.generation)
    listed = kernels.tiles_of("packed")
    figures: dict[str, dict[str, Any]] = {}
    lines = []
    errors = []
    for name, make_trial in _TRIALS.items():
        if name == "recurrent" and version == "tpu":
            continue
        current = getattr(listed, name)
        candidates = tiles.candidates(version, name, current)[: 2 if devices.is_cpu else None]
        variants = [
            replace(kernels, tiles_override=listed._replace(**{name: x})) for x in candidates
        ]
        timings = _time(make_trial(_TINY if devices.is_cpu else _FULL), variants)
        tried = [tile._asdict() | timing for tile, timing in zip(candidates, timings, strict=True)]
        figures[name] = {"tried": tried}
        if "error" in timings[0]:
            errors.append(f"The table's tile for {name} fails: {timings[0]['error']}")
        seconds = {
            x: t["seconds"] for x, t in zip(candidates, timings, strict=True) if "seconds" in t
        }
        if current in seconds:
            fastest = min(seconds, key=seconds.__getitem__)
            figures[name]["fastest"] = fastest._asdict()
            lines.append(_describe(name, fastest, seconds[current] / seconds[fastest]))
    if errors:
        raise CheckFailed("\n".join([*errors, *lines]))
    if devices.is_cpu:
        lines.append("These are the interpreter's times, which say nothing of a GPU's.")
    return Finding("\n".join(lines), {"tiles": figures})


def _describe(name: str, fastest: Tile, gain: float) -> str:
    verdict = "is the table's" if gain == 1 else f"is {gain:.2f}× as fast as the table's"
    return f"{name}: {fastest} {verdict}"


def _time(trial: _Trial, variants: list[Kernels]) -> list[dict[str, Any]]:
    """Returns the `seconds` of one call for each, or the `error` of a tile that is too large."""
    function, (first, *others) = trial

    def repeated(kernels: Kernels, first: Any, *others: Any) -> Any:
        return jax.lax.fori_loop(0, _CALLS, lambda _, x: function(kernels, x, *others), first)

    def compiled(kernels: Kernels) -> Callable | str:
        try:
            program = jax.jit(partial(repeated, kernels)).lower(first, *others).compile()
            jax.block_until_ready(program(first, *others))
        except jax.errors.JaxRuntimeError as error:
            return anonymous(str(error)[:200])
        return partial(program, first, *others)

    with ThreadPoolExecutor() as pool:
        programs = list(pool.map(compiled, variants))
    return [
        {"seconds": speed.median_seconds(x) / _CALLS} if callable(x) else {"error": x}
        for x in programs
    ]


def _normal(*shape: int, dtype: str = "bfloat16") -> jax.Array:
    return 0.1 * jax.random.normal(jax.random.key(0), shape, dtype)


def _attend_packed(kernels: Kernels, queries: jax.Array, keys: jax.Array) -> jax.Array:
    """Attention over a row of four sequences."""
    length = queries.shape[1] // 4
    places = np.arange(queries.shape[1], dtype=np.int32)[None]
    ends = jnp.asarray((places // length + 1) * length)
    positions = jnp.asarray(places % length)
    return kernels.attend_packed(
        sharding.unconstrained_mesh(), queries, keys, keys, ends, positions
    )


def _packed(sizes: _Sizes) -> _Trial:
    queries = _normal(1, sizes.row_tokens, sizes.heads, sizes.head_dim)
    keys = _normal(1, sizes.row_tokens, sizes.kv_heads, sizes.head_dim)
    return _attend_packed, (queries, keys)


def _with_gradient(function: Callable, kernels: Kernels, inputs: tuple) -> tuple:
    output, backward = jax.vjp(partial(function, kernels), *inputs)
    return backward(output)


def _packed_backward(sizes: _Sizes) -> _Trial:
    return partial(_with_gradient, _attend_packed), (_packed(sizes)[1],)


def _paged(sizes: _Sizes) -> _Trial:
    rows = sizes.decode_rows
    page_tokens = hardware.GPU.page_tokens
    tables = np.arange(rows * sizes.pages_per_row, dtype=np.int32).reshape(rows, -1)
    starts = np.full(rows, sizes.pages_per_row * page_tokens - 1, np.int32)

    def decode(kernels: Kernels, state: tuple[jax.Array, Pages], new: jax.Array) -> tuple:
        queries, pages = state
        mesh = sharding.unconstrained_mesh()
        return kernels.attend_paged(
            mesh, queries, new, new, pages, jnp.asarray(tables), jnp.asarray(starts)
        )

    pool = _normal(tables.size, sizes.kv_heads, page_tokens, sizes.head_dim)
    queries = _normal(rows, 1, sizes.heads, sizes.head_dim)
    return decode, ((queries, Pages(pool, pool)), _normal(rows, 1, sizes.kv_heads, sizes.head_dim))


def _grouped(sizes: _Sizes) -> _Trial:
    def multiply(kernels: Kernels, x: jax.Array, matrices: jax.Array) -> jax.Array:
        return kernels.multiply_grouped(x, matrices, jnp.full(sizes.experts, 2), 128)

    x = _normal(sizes.experts * 2 * 128, sizes.width)
    matrices = _normal(sizes.experts, sizes.width, sizes.width // 2)
    return partial(_with_gradient, multiply), ((x, matrices),)


def _recurrent(sizes: _Sizes) -> _Trial:
    rows = sizes.decode_rows
    heads = (rows, sizes.heads, 2)

    def decode(kernels: Kernels, state: tuple[jax.Array, jax.Array], keys: jax.Array) -> tuple:
        values, memory = state
        gates = jnp.full(heads, 0.5)
        return kernels.recurrent_step(memory, jnp.arange(rows), keys, keys, values, gates, gates)

    values = _normal(*heads, sizes.head_dim, dtype="float32")
    memory = _normal(*heads, sizes.head_dim, sizes.head_dim, dtype="float32")
    return decode, ((values, memory), _normal(rows, sizes.heads, sizes.head_dim, dtype="float32"))


_TRIALS = {
    "packed": _packed,
    "packed_backward": _packed_backward,
    "paged": _paged,
    "grouped": _grouped,
    "recurrent": _recurrent,
}
