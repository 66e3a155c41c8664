"""The checks of speed on one device: decoding, training, memory, the schedules and the tile sizes.

They run the real engine and learner on a synthetic workload. Speed is reported against a roofline:
`Costs` gives the least `Work` that a model needs, and `Machine` the rates that the device reaches.

`measure_tiles` times each kernel with a few tile sizes, to find the best for `kernels/tiles.py`.
"""

import math
import time
import timeit
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from rljax import assembly
from rljax.algorithms.loading import PluginLoader
from rljax.cli.check import CheckFailed, Finding, anonymize, synthetic
from rljax.cli.check.synthetic import LengthOf, long_tailed
from rljax.config.fields import Config, RolloutConfig
from rljax.devices import hardware, sharding
from rljax.learner.learner import Learner
from rljax.models.architecture import Architecture
from rljax.models.kernels import tiles
from rljax.models.kernels.dispatch import Kernels, Pages, QuantizedMatrix
from rljax.models.kernels.products import contract
from rljax.models.kernels.tiles import Tile
from rljax.models.layout import Weight, weight_table
from rljax.models.quantization import quantize
from rljax.models.spec import ModelSpec
from rljax.models.weights import Params
from rljax.rollout.device_state import DeviceState
from rljax.rollout.forward_passes import Rows
from rljax.rollout.sampler import Sampler
from rljax.trajectories import Group, Prompt, Response, response_from_tokens

_PARTIAL_SCHEDULES = ("segment", "sorted")  # They are compared with "sync".
_MEDIAN_SHARE = 0.18  # The median response's length, as a share of the limit.
_TINY_SIZES = {"width": 32, "mlp": 64, "heads": 2, "kv_heads": 1, "head_dim": 16}
_QWEN3_SIZES = {"width": 2048, "mlp": 6144, "heads": 16, "kv_heads": 8, "head_dim": 128}
_QWEN3_LAYERS = 28
_QWEN3_VOCAB = 151_936

_CALLS_PER_PROGRAM = 8  # So that the time to launch the program hardly counts.
_CANDIDATES_ON_CPU = 2


def measure_decode() -> Finding:
    """Measures decoding's share of the memory bandwidth, halfway through a full batch."""
    workload = _largest_workload()
    machine = measure_machine(workload.spec.dtype)
    device, rows = _prepare_decoding(workload, synthetic.random_params(workload.spec))
    dispatches = 4  # Queued one behind the other, as in a run.
    seconds = median_seconds(lambda: [device.decode(rows) for _ in range(dispatches)])
    seconds /= dispatches
    spans = list(zip(rows.positions.tolist(), rows.budgets.tolist(), strict=True))
    work = workload.costs.decode(spans)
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
    """Measures the share of the device's FLOP/s in a whole update: packing, gradient, optimizer."""
    workload = _largest_workload()
    machine = measure_machine(workload.spec.dtype)
    learner = _loaded_learner(workload)
    groups = _random_groups(workload, workload.length_of)
    seconds = median_seconds(
        lambda: synthetic.update_with_random_advantages(learner, groups), repeats=3
    )
    responses = [(group, response) for group in groups for response in group.responses]
    share = workload.costs.training(responses).flops / seconds / machine.flops_per_second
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
    """Measures the peak that `rljax plan` estimates: a full KV cache, and the longest responses."""
    workload = _largest_workload()
    learner = _loaded_learner(workload)
    device, rows = _prepare_decoding(workload, learner.params)
    jax.block_until_ready(device.decode(rows))
    device.unload(keep_cache=False)
    longest_groups = _random_groups(workload, lambda _: workload.rollout.max_new_tokens)
    synthetic.update_with_random_advantages(learner, longest_groups[:1])
    estimate = workload.planned_peak_bytes
    peak = (jax.local_devices()[0].memory_stats() or {}).get("peak_bytes_in_use")
    measured = f"{peak / 2**30:.2f} GiB" if peak else "JAX reports no peak for this device"
    detail = f"{measured}; `rljax plan` estimates {estimate / 2**30:.3g} GiB"
    return Finding(detail, {"peak_bytes": peak, "planned_peak_bytes": estimate})


def measure_schedules() -> Finding:
    """Measures each schedule's tokens per second, without training. Only finished groups count."""
    workload = _largest_workload()
    params = synthetic.random_params(workload.spec)
    rates = {}
    for schedule in ("sync", *_PARTIAL_SCHEDULES):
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
        groups = [group for _ in range(workload.steps) for group in rollouts.next_batch(params)]
        seconds = time.perf_counter() - started
        rates[schedule] = sum(group.token_count for group in groups) / seconds
        del rollouts  # The next schedule's KV cache needs this one's memory.
    gains = {schedule: round(rates[schedule] / rates["sync"], 2) for schedule in _PARTIAL_SCHEDULES}
    listed = " and ".join(f"{schedule} {gain}×" for schedule, gain in gains.items())
    detail = f"{listed} the {rates['sync']:,.0f} tokens/s of sync"
    return Finding(detail, {"sync_tokens_per_second": int(rates["sync"]), "schedule_gains": gains})


class Work(NamedTuple):
    """The arithmetic and the memory traffic of a computation."""

    flops: float = 0.0
    bytes: float = 0.0


class Machine(NamedTuple):
    """The best rates of arithmetic and of memory traffic that a device reaches."""

    flops_per_second: float
    bytes_per_second: float

    def least_seconds(self, work: Work) -> float:
        """Returns the roofline time: that of the arithmetic or the traffic, whichever is longer."""
        return max(work.flops / self.flops_per_second, work.bytes / self.bytes_per_second)

    def __str__(self) -> str:
        return (
            f"{self.flops_per_second / 1e9:,.0f} GFLOP/s, {self.bytes_per_second / 1e9:,.0f} GB/s"
        )


def median_seconds(function: Callable[[], Any], repeats: int = 7) -> float:
    """Times a function until its arrays are ready. The first call compiles, and doesn't count."""
    times = timeit.repeat(lambda: jax.block_until_ready(function()), number=1, repeat=repeats + 1)
    return float(np.median(times[1:]))


def measure_machine(dtype: str) -> Machine:
    """Measures the device's rates, on a large matrix product and on an array too big to cache."""
    is_cpu = jax.default_backend() == "cpu"
    side = 2048 if is_cpu else 8192
    rows = 2**14 if is_cpu else 2**16
    # An accelerator needs several calls in a queue, or the time to launch one would count.
    calls = 1 if is_cpu else 4
    square = jax.random.normal(jax.random.key(0), (side, side), dtype)
    large = jnp.ones((rows, 8192), jnp.float32)
    product = jax.jit(lambda matrix: contract("ik,kj->ij", matrix, matrix, dtype))
    read = jax.jit(lambda array: array.max(axis=1))
    product_seconds = median_seconds(lambda: [product(square) for _ in range(calls)]) / calls
    read_seconds = median_seconds(lambda: [read(large) for _ in range(calls)]) / calls
    return Machine(2 * side**3 / product_seconds, large.nbytes / read_seconds)


class Costs:
    """The least work that a model like Llama needs for each phase of a step.

    Only matrix products count, without padding or recomputation. A span is the position of a
    sequence's first new token, and the number of its new tokens.
    """

    def __init__(self, arch: Architecture, dtype: str) -> None:
        shapes = [weight.shape for weight in weight_table(arch).values()]
        self.parameters = sum(math.prod(shape) for shape in shapes)
        self._itemsize = jnp.dtype(dtype).itemsize
        # The layers' matrices are stacked, so they have three axes.
        self._layer_weights = sum(math.prod(shape) for shape in shapes if len(shape) == 3)
        self._head_weights = arch.vocab_size * arch.width
        self._flops_per_key = 4 * arch.layers * arch.heads * arch.head_dim
        self._cached_per_token = 2 * arch.layers * arch.kv_heads * arch.head_dim

    def forward_flops(self, first: int, count: int, *, head: bool = True) -> float:
        """Returns the FLOPs of a forward pass over `count` tokens from position `first` on."""
        weights = self._layer_weights
        if head:
            weights += self._head_weights
        return 2.0 * count * weights + self._flops_per_key * _keys_seen(first, count)

    def prefill(self, spans: list[tuple[int, int]]) -> Work:
        """Returns the work of prefilling the spans, which needs one read of the layers' weights."""
        if not spans:
            return Work()
        flops = sum(self.forward_flops(*span, head=False) for span in spans)
        return Work(flops, self._layer_weights * self._itemsize)

    def decode(self, spans: list[tuple[int, int]]) -> Work:
        """Returns the work of decoding the spans. Each step reads the weights and the KV cache."""
        steps = max(count for _, count in spans)
        weights_read = steps * (self._layer_weights + self._head_weights)
        cache_read = self._cached_per_token * sum(_keys_seen(*span) for span in spans)
        flops = sum(self.forward_flops(*span) for span in spans)
        return Work(flops, (weights_read + cache_read) * self._itemsize)

    def training(self, responses: Sequence[tuple[Group, Response]]) -> Work:
        """Returns the work of a gradient: three forward passes, with each prompt counted once."""
        # A prompt's last token predicts the first of each response, so it counts with those.
        prefixes = {group.number: len(group.prompt.token_ids) - 1 for group, _ in responses}
        flops = sum(self.forward_flops(0, length, head=False) for length in prefixes.values())
        for group, response in responses:
            flops += self.forward_flops(prefixes[group.number], len(response))
        return Work(3 * flops)

    def adam(self) -> Work:
        """Returns the work of Adam, which reads four float32 values per weight and writes three."""
        return Work(bytes=7 * 4 * self.parameters)


def _keys_seen(first: int, count: int) -> int:
    """Returns how many keys `count` tokens from position `first` on attend to, in all."""
    return count * first + count * (count + 1) // 2


class _Workload(NamedTuple):
    """A run's sampler and learner for a random model, with no weights loaded."""

    sampler: Sampler
    learners: assembly.Learners
    description: str
    steps: int  # How many steps to time each schedule for.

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
        return long_tailed(np.log(_MEDIAN_SHARE * limit), shortest=2, longest=limit, seed=0)

    @property
    def costs(self) -> Costs:
        return Costs(self.spec.arch, self.spec.dtype)


def _largest_workload() -> _Workload:
    """Returns a workload of Qwen3-1.7B cut to fit the device, or of a tiny model on a CPU."""
    devices = hardware.detect()
    if devices.is_cpu:
        rollout = RolloutConfig(prompts=2, group_size=4, max_new_tokens=48)
        sampler, learners = _build(rollout, prompt_tokens=8, vocab=256, layers=1, **_TINY_SIZES)
        return _Workload(sampler=sampler, learners=learners, description="a tiny model", steps=3)
    rollout = RolloutConfig(prompts=16, group_size=8, max_new_tokens=1024)
    # Even the first try has only half of the layers, so that it compiles in half the time.
    for layers in (14, 7, 3):
        # The vocabulary shrinks with the layers, so that the head keeps its share of the work.
        vocab = _QWEN3_VOCAB * layers // _QWEN3_LAYERS // 128 * 128
        sampler, learners = _build(
            rollout, prompt_tokens=128, vocab=vocab, layers=layers, **_QWEN3_SIZES
        )
        kernels = synthetic.describe_kernels(sampler.spec)
        description = f"Qwen3-1.7B cut to {layers} of its {_QWEN3_LAYERS} layers, {kernels}"
        workload = _Workload(sampler=sampler, learners=learners, description=description, steps=6)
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


def _prepare_decoding(workload: _Workload, params: Params) -> tuple[DeviceState, Rows]:
    """Returns an engine's state with the whole KV cache, and a full batch that shares no pages."""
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


def _loaded_learner(workload: _Workload) -> Learner:
    learner = workload.learners.policy
    learner.load(synthetic.random_params(workload.spec))
    return learner


def _random_groups(workload: _Workload, length_of: LengthOf) -> list[Group]:
    """Returns one step's groups, made of random tokens."""
    rng = np.random.default_rng(0)
    vocab = workload.spec.vocab_limit
    groups = []
    for number in range(workload.rollout.prompts):
        prompt = Prompt(0, 0, rng.integers(vocab, size=workload.prompt_tokens).tolist())
        lengths = [length_of((number, index)) for index in range(workload.rollout.group_size)]
        responses = [response_from_tokens(rng.integers(vocab, size=length)) for length in lengths]
        groups.append(Group(number, prompt, responses))
    return groups


# The tile sizes.


class _KernelSizes(NamedTuple):
    """The sizes of the arrays that the kernels are timed on."""

    row_tokens: int
    heads: int
    kv_heads: int
    head_dim: int
    decode_rows: int
    pages_per_row: int
    width: int
    experts: int


_FULL_KERNEL_SIZES = _KernelSizes(
    row_tokens=8192,
    heads=16,
    kv_heads=8,
    head_dim=128,
    decode_rows=128,
    pages_per_row=8,
    width=2048,
    experts=64,
)
_TINY_KERNEL_SIZES = _KernelSizes(
    row_tokens=128,
    heads=2,
    kv_heads=1,
    head_dim=16,
    decode_rows=2,
    pages_per_row=1,
    width=32,
    experts=2,
)


class _Trial(NamedTuple):
    """A call of one kernel, whose output can be its next input."""

    function: Callable[..., Any]  # (kernels, carry, *constants) -> a new carry of the same shapes.
    carry: Any
    constants: tuple[jax.Array, ...] = ()


def measure_tiles() -> Finding:
    """Times each kernel with the table's tile and a few others, and reports the fastest."""
    devices = hardware.detect()
    version = "gpu" if devices.is_cpu else devices.kernels
    sizes = _TINY_KERNEL_SIZES if devices.is_cpu else _FULL_KERNEL_SIZES
    kernels = Kernels(
        packed=version,
        paged=version,
        grouped=version,
        recurrent=version,
        quantized=version,
        on_cpu=devices.is_cpu,
        generation=devices.generation,
    )
    table_tiles = kernels.tiles_of("packed")
    figures: dict[str, dict[str, Any]] = {}
    lines = []
    errors = []
    for name, make_trial in _TRIALS.items():
        if name in ("recurrent", "quantized") and version == "tpu":
            continue
        table_tile = getattr(table_tiles, name)
        candidates = tiles.candidates(version, name, table_tile)  # The table's comes first.
        if devices.is_cpu:
            candidates = candidates[:_CANDIDATES_ON_CPU]
        variants = [
            replace(kernels, tiles_override=table_tiles._replace(**{name: tile}))
            for tile in candidates
        ]
        timings = dict(zip(candidates, _time_variants(make_trial(sizes), variants), strict=True))
        figures[name] = {"tried": [tile._asdict() | timing for tile, timing in timings.items()]}
        if "error" in timings[table_tile]:
            errors.append(f"The table's tile for {name} fails: {timings[table_tile]['error']}")
            continue
        seconds = {
            tile: timing["seconds"] for tile, timing in timings.items() if "seconds" in timing
        }
        fastest = min(seconds, key=seconds.__getitem__)
        figures[name]["fastest"] = fastest._asdict()
        lines.append(_describe_fastest(name, fastest, seconds[table_tile] / seconds[fastest]))
    if errors:
        raise CheckFailed("\n".join([*errors, *lines]))
    if devices.is_cpu:
        lines.append("These are the interpreter's times, which say nothing of a GPU's.")
    return Finding("\n".join(lines), {"tiles": figures})


def _describe_fastest(name: str, fastest: Tile, gain: float) -> str:
    verdict = "is the table's" if gain == 1 else f"is {gain:.2f}× as fast as the table's"
    return f"{name}: {fastest} {verdict}"


def _time_variants(trial: _Trial, variants: list[Kernels]) -> list[dict[str, Any]]:
    """Returns each variant's `seconds` for one call, or its `error` if its tile is too large."""

    def repeated(kernels: Kernels, carry: Any, *constants: Any) -> Any:
        def call(_: Any, carry: Any) -> Any:
            return trial.function(kernels, carry, *constants)

        return jax.lax.fori_loop(0, _CALLS_PER_PROGRAM, call, carry)

    def program_or_error(kernels: Kernels) -> Callable | str:
        arguments = (trial.carry, *trial.constants)
        try:
            program = jax.jit(partial(repeated, kernels)).lower(*arguments).compile()
            jax.block_until_ready(program(*arguments))
        except jax.errors.JaxRuntimeError as error:
            return anonymize(str(error)[:200])
        return partial(program, *arguments)

    # They compile in parallel, and are then timed one at a time.
    with ThreadPoolExecutor() as pool:
        outcomes = list(pool.map(program_or_error, variants))
    timings: list[dict[str, Any]] = []
    for outcome in outcomes:
        if callable(outcome):
            timings.append({"seconds": median_seconds(outcome) / _CALLS_PER_PROGRAM})
        else:
            timings.append({"error": outcome})
    return timings


def _normal(*shape: int, dtype: str = "bfloat16") -> jax.Array:
    return 0.1 * jax.random.normal(jax.random.key(0), shape, dtype)


def _attend_packed(kernels: Kernels, queries: jax.Array, keys: jax.Array) -> jax.Array:
    """Runs attention over a packed row of four sequences of equal length."""
    length = queries.shape[1] // 4
    indices = np.arange(queries.shape[1], dtype=np.int32)[None]
    ends = jnp.asarray((indices // length + 1) * length)
    positions = jnp.asarray(indices % length)
    return kernels.attend_packed(
        sharding.unconstrained_mesh(), queries, keys, keys, ends, positions
    )


def _packed_trial(sizes: _KernelSizes) -> _Trial:
    queries = _normal(1, sizes.row_tokens, sizes.heads, sizes.head_dim)
    keys = _normal(1, sizes.row_tokens, sizes.kv_heads, sizes.head_dim)
    return _Trial(_attend_packed, queries, (keys,))


def _with_gradient(function: Callable, kernels: Kernels, inputs: tuple) -> tuple:
    """Runs the function forward and backward, and returns gradients shaped like `inputs`."""
    output, backward = jax.vjp(partial(function, kernels), *inputs)
    return backward(output)


def _packed_backward_trial(sizes: _KernelSizes) -> _Trial:
    forward = _packed_trial(sizes)
    return _Trial(partial(_with_gradient, _attend_packed), (forward.carry, *forward.constants))


def _paged_trial(sizes: _KernelSizes) -> _Trial:
    rows = sizes.decode_rows
    page_tokens = hardware.GPU.page_tokens
    tables = np.arange(rows * sizes.pages_per_row, dtype=np.int32).reshape(rows, -1)
    starts = np.full(rows, sizes.pages_per_row * page_tokens - 1, np.int32)

    def decode(kernels: Kernels, state: tuple[jax.Array, Pages], new_keys: jax.Array) -> tuple:
        queries, pages = state
        mesh = sharding.unconstrained_mesh()
        return kernels.attend_paged(
            mesh, queries, new_keys, new_keys, pages, jnp.asarray(tables), jnp.asarray(starts)
        )

    cache = _normal(tables.size, sizes.kv_heads, page_tokens, sizes.head_dim)
    queries = _normal(rows, 1, sizes.heads, sizes.head_dim)
    new_keys = _normal(rows, 1, sizes.kv_heads, sizes.head_dim)
    return _Trial(decode, (queries, Pages(cache, cache)), (new_keys,))


def _grouped_trial(sizes: _KernelSizes) -> _Trial:
    blocks_per_expert = 2
    block_rows = 128

    def multiply(kernels: Kernels, rows: jax.Array, matrices: jax.Array) -> jax.Array:
        group_blocks = jnp.full(sizes.experts, blocks_per_expert)
        return kernels.multiply_grouped(rows, matrices, group_blocks, block_rows)

    rows = _normal(sizes.experts * blocks_per_expert * block_rows, sizes.width)
    matrices = _normal(sizes.experts, sizes.width, sizes.width // 2)
    return _Trial(partial(_with_gradient, multiply), (rows, matrices))


def _recurrent_trial(sizes: _KernelSizes) -> _Trial:
    rows = sizes.decode_rows
    value_heads = (rows, sizes.heads, 2)  # Two for each key head.

    def decode(kernels: Kernels, state: tuple[jax.Array, jax.Array], keys: jax.Array) -> tuple:
        values, memory = state
        gates = jnp.full(value_heads, 0.5)
        return kernels.recurrent_step(memory, jnp.arange(rows), keys, keys, values, gates, gates)

    values = _normal(*value_heads, sizes.head_dim, dtype="float32")
    memory = _normal(*value_heads, sizes.head_dim, sizes.head_dim, dtype="float32")
    keys = _normal(rows, sizes.heads, sizes.head_dim, dtype="float32")
    return _Trial(decode, (values, memory), (keys,))


def _quantized_trial(sizes: _KernelSizes) -> _Trial:
    """Decodes a few rows with a square 4-bit matrix."""
    matrices = _normal(1, 2 * sizes.width, 2 * sizes.width)
    layout = Weight("", matrices.shape, (None, None, None), bits=4)

    def decode(kernels: Kernels, inputs: jax.Array, *stacks: jax.Array) -> jax.Array:
        matrix = QuantizedMatrix(list(stacks), jnp.int32(0))
        output = kernels.project_quantized(sharding.unconstrained_mesh(), inputs, matrix, layout)
        return output.astype(inputs.dtype)

    inputs = _normal(max(sizes.decode_rows // 4, 1), 1, 2 * sizes.width)
    return _Trial(decode, inputs, jax.jit(quantize, static_argnums=1)(matrices, layout.bits))


# By the kernel's field in `tiles.Tiles`.
_TRIALS = {
    "packed": _packed_trial,
    "packed_backward": _packed_backward_trial,
    "paged": _paged_trial,
    "grouped": _grouped_trial,
    "recurrent": _recurrent_trial,
    "quantized": _quantized_trial,
}
