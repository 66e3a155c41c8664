"""Measures the real engine and learner on one device, with random weights and forced lengths."""

import math
import time
import timeit
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from rljax import assembly
from rljax.algorithms.loading import PluginLoader
from rljax.cli.check import synthetic
from rljax.cli.check.results import Finding
from rljax.cli.check.synthetic import LengthOf, long_tailed
from rljax.config.fields import Config, RolloutConfig
from rljax.devices import hardware
from rljax.learner.learner import Learner
from rljax.models.architecture import Architecture
from rljax.models.kernels.products import contract
from rljax.models.layout import weight_table
from rljax.models.spec import ModelSpec
from rljax.models.weights import Params
from rljax.rollout.engine import DeviceState
from rljax.rollout.forward_passes import Rows
from rljax.rollout.sampler import Sampler
from rljax.trajectories import Group, Prompt, Response, response_from_tokens

# What the machine can do at best, and the least that a model needs of it.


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


# Measures the real engine and learner on one device, with random weights and forced lengths.

_SCHEDULES = ("segment", "sorted")
_MEDIAN_SHARE = 0.18  # The median response, as a share of the length limit.


class _Workload(NamedTuple):
    """A run's sampler and learner for a random model, with no weights loaded."""

    sampler: Sampler
    learners: assembly.Learners
    description: str
    steps: int  # For each schedule.

    @property
    def spec(self) -> ModelSpec:
        return self.sampler.spec

    @property
    def rollout(self) -> RolloutConfig:
        return self.sampler.config

    @property
    def prompt_tokens(self) -> int:
        return self.learners.policy.longest_prompt

    @property
    def planned_peak_bytes(self) -> int:
        return sum(assembly.memory_needs(self.sampler, self.learners).peak.values())

    @property
    def length_of(self) -> LengthOf:
        limit = self.rollout.max_new_tokens
        return long_tailed(np.log(_MEDIAN_SHARE * limit), 2, limit, seed=0)

    @property
    def costs(self) -> Costs:
        return Costs(self.spec.arch, self.spec.dtype)


def measure_decode() -> Finding:
    """Times dispatches of a full batch, halfway through its responses."""
    workload = _workload()
    machine = measure(workload.spec.dtype)
    device, rows = _decoding(workload, synthetic.random_params(workload.spec))
    dispatches = 4  # Queued one behind the other, as in a run.
    seconds = median_seconds(lambda: [device.decode(rows) for _ in range(dispatches)])
    seconds /= dispatches
    work = workload.costs.decode(
        list(zip(rows.positions.tolist(), rows.budgets.tolist(), strict=True))
    )
    share = work.bytes / seconds / machine.bytes_per_second
    tokens_per_second = int(rows.budgets.sum() / seconds)
    detail = (
        f"{share:.0%} of the {machine.bytes_per_second / 1e9:,.0f} GB/s of a large read; "
        f"{tokens_per_second:,} tokens/s, for {len(rows.slots)} rows of {rows.positions[0]} tokens "
        f"on {workload.description}"
    )
    figures = {
        "model": workload.description,
        "decode_bandwidth_share": round(share, 4),
        "decode_tokens_per_second": tokens_per_second,
        "measured_bytes_per_second": int(machine.bytes_per_second),
    }
    return Finding(detail, figures)


def measure_training() -> Finding:
    """Times whole updates: packing, the gradient and the optimizer."""
    workload = _workload()
    machine = measure(workload.spec.dtype)
    learner = _learner(workload)
    groups = _groups(workload, workload.length_of)
    seconds = median_seconds(lambda: synthetic.update(learner, groups), repeats=3)
    flops = workload.costs.training([(group, r) for group in groups for r in group.responses]).flops
    share = flops / seconds / machine.flops_per_second
    tokens_per_second = int(sum(group.token_count for group in groups) / seconds)
    detail = (
        f"{share:.0%} of the {machine.flops_per_second / 1e12:,.2f} TFLOP/s of a large product; "
        f"{tokens_per_second:,} tokens/s"
    )
    figures = {
        "training_arithmetic_share": round(share, 4),
        "training_tokens_per_second": tokens_per_second,
        "measured_flops_per_second": int(machine.flops_per_second),
    }
    return Finding(detail, figures)


def measure_memory() -> Finding:
    """Runs the case that `rljax plan` estimates: a full cache, and the longest responses."""
    workload = _workload()
    learner = _learner(workload)
    device, rows = _decoding(workload, learner.params)
    jax.block_until_ready(device.decode(rows))
    device.unload(keep_pool=False)
    synthetic.update(learner, _groups(workload, lambda _: workload.rollout.max_new_tokens)[:1])
    estimate = workload.planned_peak_bytes
    peak = (jax.local_devices()[0].memory_stats() or {}).get("peak_bytes_in_use")
    measured = f"{peak / 2**30:.2f} GiB" if peak else "JAX reports no peak for this device"
    detail = f"{measured}; `rljax plan` estimates {estimate / 2**30:.3g} GiB"
    return Finding(detail, {"peak_bytes": peak, "planned_peak_bytes": estimate})


def measure_schedules() -> Finding:
    """Times rollouts alone. Tokens that are still in flight at the end don't count."""
    workload = _workload()
    params = synthetic.random_params(workload.spec)
    rates = {}
    for schedule in ("sync", *_SCHEDULES):
        config = replace(workload.rollout, schedule=schedule)  # type: ignore[arg-type]
        rollouts = synthetic.Rollouts(
            workload.spec,
            config,
            workload.prompt_tokens,
            workload.length_of,
            workload.sampler.capacity(),
        )
        rollouts.warm_up(params)
        started = time.perf_counter()
        groups = [group for _ in range(workload.steps) for group in rollouts.take(params)]
        rates[schedule] = sum(x.token_count for x in groups) / (time.perf_counter() - started)
        del rollouts  # The next one needs its cache's memory.
    gains = {schedule: round(rates[schedule] / rates["sync"], 2) for schedule in _SCHEDULES}
    listed = " and ".join(f"{schedule} {gain}×" for schedule, gain in gains.items())
    detail = f"{listed} the {rates['sync']:,.0f} tokens/s of sync"
    return Finding(detail, {"sync_tokens_per_second": int(rates["sync"]), "schedule_gains": gains})


def _workload() -> _Workload:
    """Returns the largest job that fits. The vocabulary shrinks in proportion to the layers."""
    devices = hardware.detect()
    if devices.is_cpu:
        sizes = {"width": 32, "mlp": 64, "heads": 2, "kv_heads": 1, "head_dim": 16}
        sampler, learners = _build(RolloutConfig(2, 4, 48), 8, vocab=256, layers=1, **sizes)
        return _Workload(sampler, learners, "a tiny model", steps=3)
    # Half of the layers compile in half the time.
    for layers in (14, 7, 3):
        sizes = {"width": 2048, "mlp": 6144, "heads": 16, "kv_heads": 8, "head_dim": 128}
        vocab = 151_936 * layers // 28 // 128 * 128
        rollout = RolloutConfig(16, 8, 1024)
        sampler, learners = _build(rollout, 128, vocab=vocab, layers=layers, **sizes)
        kernels = synthetic.describe_kernels(sampler.spec)
        description = f"Qwen3-1.7B cut to {layers} of its 28 layers, {kernels}"
        workload = _Workload(sampler, learners, description, steps=6)
        fits = workload.planned_peak_bytes <= hardware.USABLE_SHARE * devices.memory_bytes
        if fits and sampler.capacity().never_fills:
            break
    return workload


def _build(
    rollout: RolloutConfig, prompt_tokens: int, **sizes: int
) -> tuple[Sampler, assembly.Learners]:
    config = Config(rollout=rollout)
    spec = synthetic.spec_for(**sizes, qk_norm=True)
    learners = assembly.build_learners(spec, config, PluginLoader(config, print), prompt_tokens)
    sampler = assembly.build_sampler(spec, config, prompt_tokens, learners=learners, end_tokens=())
    return sampler, learners


def _decoding(workload: _Workload, params: Params) -> tuple[DeviceState, Rows]:
    """Returns an engine's state with its whole cache, and rows that share no pages."""
    capacity = workload.sampler.capacity()
    device = DeviceState(capacity)
    device.load(params)
    device.reserve(capacity.pages)
    rows = capacity.idle_rows(capacity.slots)
    rows.slots[:] = np.arange(capacity.slots)
    rows.positions[:] = workload.prompt_tokens + workload.rollout.max_new_tokens // 2
    rows.budgets[:] = capacity.decoding.steps
    rows.tables[:] = np.arange(rows.tables.size).reshape(rows.tables.shape) % capacity.pages
    return device, rows


def _learner(workload: _Workload) -> Learner:
    learner = workload.learners.policy
    learner.load(synthetic.random_params(workload.spec))
    return learner


def _groups(workload: _Workload, length_of: LengthOf) -> list[Group]:
    rng = np.random.default_rng(0)
    groups = []
    for number in range(workload.rollout.prompts):
        prompt = Prompt(
            0, 0, rng.integers(workload.spec.vocab_limit, size=workload.prompt_tokens).tolist()
        )
        lengths = [length_of((number, index)) for index in range(workload.rollout.group_size)]
        responses = [
            response_from_tokens(rng.integers(workload.spec.vocab_limit, size=n)) for n in lengths
        ]
        groups.append(Group(number, prompt, responses))
    return groups
