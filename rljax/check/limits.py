"""What the machine can do at best, and the least that a model needs of it."""

import math
import timeit
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from rljax.models.architecture import Architecture
from rljax.models.ops.products import contract
from rljax.models.weight_shapes import weight_table
from rljax.trajectories import Group, Response


class Work(NamedTuple):
    flops: float = 0.0
    bytes: float = 0.0


class Machine(NamedTuple):
    flops_per_second: float
    bytes_per_second: float

    def least_seconds(self, work: Work) -> float:
        return max(work.flops / self.flops_per_second, work.bytes / self.bytes_per_second)

    def __str__(self) -> str:
        return (
            f"{self.flops_per_second / 1e9:,.0f} GFLOP/s, {self.bytes_per_second / 1e9:,.0f} GB/s"
        )


def median_seconds(work: Callable[[], Any], repeats: int = 7) -> float:
    """Times a function until its arrays are ready. The first call compiles, and doesn't count."""
    times = timeit.repeat(lambda: jax.block_until_ready(work()), number=1, repeat=repeats + 1)
    return float(np.median(times[1:]))


def measure(dtype: str) -> Machine:
    """The median rates of a large matrix product, and of reading an array too big to cache."""
    # An accelerator needs several calls in a queue, or the time to launch one would count.
    side, rows, calls = (2048, 2**14, 1) if jax.default_backend() == "cpu" else (8192, 2**16, 4)
    square = jax.random.normal(jax.random.key(0), (side, side), dtype)
    large = jnp.ones((rows, 8192), jnp.float32)
    product = jax.jit(lambda x: contract("ik,kj->ij", x, x, dtype))
    read = jax.jit(lambda x: x.max(axis=1))
    product_seconds = median_seconds(lambda: [product(square) for _ in range(calls)]) / calls
    read_seconds = median_seconds(lambda: [read(large) for _ in range(calls)]) / calls
    return Machine(2 * side**3 / product_seconds, large.nbytes / read_seconds)


class Costs:
    """For a model like Llama. Only matrix products count, and no padding or recomputation."""

    def __init__(self, arch: Architecture, dtype: str) -> None:
        table, self._itemsize = weight_table(arch), jnp.dtype(dtype).itemsize
        self.parameters = sum(math.prod(weight.shape) for weight in table.values())
        self._layers = sum(math.prod(w.shape) for w in table.values() if len(w.shape) == 3)
        self._head = arch.vocab_size * arch.width
        self._flops_per_key = 4 * arch.layers * arch.heads * arch.head_dim
        self._cached_per_token = 2 * arch.layers * arch.kv_heads * arch.head_dim

    def forward_flops(self, first: int, count: int, *, head: bool = True) -> float:
        """For `count` tokens from position `first` on."""
        weights = self._layers + self._head * head
        return 2.0 * count * weights + self._flops_per_key * _keys_seen(first, count)

    def prefill(self, spans: list[tuple[int, int]]) -> Work:
        """Each sequence's first position and count. One pass over the weights would do."""
        flops = sum(self.forward_flops(*span, head=False) for span in spans)
        return Work(flops, self._layers * self._itemsize * bool(spans))

    def decode(self, spans: list[tuple[int, int]]) -> Work:
        """Each row's first position and count. Every step reads the weights and the rows' cache."""
        steps = max(count for _, count in spans)
        cached = self._cached_per_token * sum(_keys_seen(*span) for span in spans)
        read = steps * (self._layers + self._head) + cached
        return Work(sum(self.forward_flops(*span) for span in spans), read * self._itemsize)

    def training(self, responses: Sequence[tuple[Group, Response]]) -> Work:
        """Forward and backward are three forward passes, with each prompt counted once."""
        shared = {group.number: len(group.prompt.token_ids) - 1 for group, _ in responses}
        flops = sum(self.forward_flops(0, length, head=False) for length in shared.values())
        flops += sum(self.forward_flops(shared[group.number], len(x)) for group, x in responses)
        return Work(3 * flops)

    def adam(self) -> Work:
        """It reads four float32 values for each parameter, and writes three."""
        return Work(bytes=7 * 4 * self.parameters)


def _keys_seen(first: int, count: int) -> int:
    return count * first + count * (count + 1) // 2
