"""The host's own work at an accelerator's sizes, with the device stubbed out.

The scheduler, the engine, the packing and the checkpoint are the real ones.
"""

import contextlib
import itertools
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from unittest import mock

import numpy as np

from experiments import tables
from experiments.speed.forced_lengths import ForcedLengths, long_tailed
from rljax.algorithms.loading import PluginLoader
from rljax.assembly import build_learners
from rljax.checkpoints.store import Checkpoints, PolicyCheckpoint
from rljax.config.fields import Config, RolloutConfig
from rljax.devices import hardware, sharding
from rljax.errors import unknown_name_error
from rljax.learner import packing
from rljax.models import rope
from rljax.models.architecture import Architecture
from rljax.models.spec import ModelSpec, make_spec
from rljax.rollout.capacity import Capacity
from rljax.rollout.engine import Engine
from rljax.rollout.forward_passes import DISPATCH_STEPS, DecodeOutput, Rows
from rljax.rollout.sampling import SamplingParams
from rljax.rollout.scheduler import Scheduler
from rljax.trajectories import Group, Prompt, Response, SchedulerState, response_from_tokens

_DIVISORS = {"full": 1, "tiny": 64}  # Of the numbers of slots and responses.
_GROUP_SIZE = 8
_PROMPT_TOKENS = 512
_LIMIT = 8192
_DEVICES = 8
_VOCAB = 151_936
_STEPS = 5
_length_of = long_tailed(7.3, 16, _LIMIT, seed=0)

TableRow = list[str]  # The work, its measured cost, and the most that it should cost.


class _NoDevice:
    """Stands in for `DeviceState`. Every row draws its whole budget at once."""

    def __init__(self, capacity: Capacity) -> None:
        self.reserve = self.prefill = self.copy = lambda *_: None

    def decode(self, rows: Rows) -> DecodeOutput:
        tokens = np.ones((len(rows.slots), DISPATCH_STEPS), np.int32)
        zeros = np.zeros(tokens.shape, np.float32)
        return DecodeOutput(counts=rows.budgets, tokens=tokens, logprobs=zeros, entropy=zeros)


class _Dispatched(Exception):
    """Interrupts the scheduler when it first waits for a dispatch."""


def report(size: str) -> None:
    if size not in _DIVISORS:
        raise unknown_name_error("size", size, _DIVISORS)
    slots = 1024 // _DIVISORS[size]
    rows = [
        *_time_dispatches(slots),
        *_time_filling_slots(4 * slots),
        *_time_packing(8 * slots),
        *_time_ending_a_step(slots),
    ]
    print(tables.markdown(["the host's work, with no device", "measured", "aim"], rows), flush=True)


def _time_dispatches(slots: int) -> Iterator[TableRow]:
    """Times all the host's work between dispatches, though a queued dispatch would hide it."""
    config = RolloutConfig(
        prompts=slots // _GROUP_SIZE,
        group_size=_GROUP_SIZE,
        max_new_tokens=_LIMIT,
        schedule="sorted",
        keep_cache=True,
    )
    # The lengths and prompts are drawn beforehand, since a run spends no time on either.
    group_count = 4 * _STEPS * config.prompts
    requests = itertools.product(range(group_count), range(_GROUP_SIZE))
    lengths = {request: _length_of(request) for request in requests}
    prompts = iter(list(itertools.islice(_prompts(), group_count)))
    times = []
    scheduler = Scheduler(
        config,
        ForcedLengths(_engine(slots), lengths.__getitem__),
        lambda *_: next(prompts),
        on_dispatch=lambda _: times.append(time.perf_counter()),
    )
    for _ in range(_STEPS):
        scheduler.next_batch(config.prompts)
        scheduler.advance()
    gaps = 1000 * np.diff(times)
    figures = (
        f"{gaps.mean():.1f} ms on average, and {np.quantile(gaps, 0.99):.1f} at the 99th percentile"
    )
    yield [f"a dispatch of {DISPATCH_STEPS} tokens at {slots:,} slots", figures, "3 ms"]


def _time_filling_slots(slots: int) -> Iterator[TableRow]:
    config = RolloutConfig(slots // _GROUP_SIZE, _GROUP_SIZE, _LIMIT)
    engine = _engine(slots)
    prompts = _prompts()
    scheduler = Scheduler(config, engine, lambda *_: next(prompts))
    seconds = _seconds_to_first_dispatch(scheduler, engine, config.prompts)
    yield [f"filling {slots:,} slots", f"{seconds:.2f} s", "0.5 s"]


def _time_packing(response_count: int) -> Iterator[TableRow]:
    groups = []
    for number, prompt in enumerate(itertools.islice(_prompts(), response_count // _GROUP_SIZE)):
        lengths = [_length_of((number, index)) for index in range(_GROUP_SIZE)]
        responses = [response_from_tokens(np.zeros(length)) for length in lengths]
        groups.append(Group(number, prompt, responses))
    examples = [
        packing.Example(group, response) for group in groups for response in group.responses
    ]
    config = Config(rollout=RolloutConfig(max_new_tokens=_LIMIT))
    learners = build_learners(_spec(), config, PluginLoader(config, print), _PROMPT_TOKENS)
    row_shapes = learners.policy.row_shapes_for([])

    started = time.perf_counter()
    packing.plan_rows(examples, row_shapes)
    seconds = time.perf_counter() - started
    yield [f"planning the rows of {response_count:,} responses", f"{seconds:.2f} s", "0.5 s"]

    stacks = packing.pack(examples, row_shapes)
    packed = sum(stack.depth * stack.batch.tokens[0].size for stack in stacks)
    necessary = sum(_PROMPT_TOKENS - 1 + group.token_count for group in groups)
    yield ["those rows' tokens ÷ the necessary ones", f"{packed / necessary:.3f}", "1.1"]


def _time_ending_a_step(response_count: int, length: int = 38_100) -> Iterator[TableRow]:
    """Times a step's end, which preempts every response and takes the state for a checkpoint."""
    limit = 2**17
    config = RolloutConfig(response_count // _GROUP_SIZE, _GROUP_SIZE, limit, schedule="segment")
    engine = _engine(response_count, limit)
    rng = np.random.default_rng(0)
    prompts = _prompts()
    groups = []
    for number in range(config.prompts):
        responses = [_unfinished_response(rng, length) for _ in range(_GROUP_SIZE)]
        groups.append(Group(number, next(prompts), responses))
    scheduler = Scheduler(config, engine, lambda *_: next(prompts))
    scheduler.restore(SchedulerState(1, len(groups), groups))
    resuming = _seconds_to_first_dispatch(scheduler, engine, config.prompts)

    started = time.perf_counter()
    scheduler.advance()
    state = scheduler.state()
    ended = time.perf_counter()
    tokens = f"{response_count * length / 1e6:.0f}M tokens in flight"
    yield [f"ending a step with {tokens}", f"{ended - started:.2f} s", "0.2 s"]
    yield ["queueing their prefill, which the device would overlap", f"{resuming:.2f} s", ""]
    with tempfile.TemporaryDirectory() as folder:
        Checkpoints(Path(folder)).save_policy(PolicyCheckpoint({}, {}, state, {}))
        yield ["saving them", f"{time.perf_counter() - ended:.1f} s", "10 s"]


def _spec() -> ModelSpec:
    """Returns Qwen3-4B on eight H100s."""
    rotary = rope.from_parameters({"rope_theta": 1e6}, 128)
    arch = Architecture(
        vocab_size=_VOCAB,
        width=2560,
        mlp_width=9728,
        layers=36,
        heads=32,
        kv_heads=8,
        head_dim=128,
        context=2**18,
        norm_eps=1e-6,
        rope=rotary,
        tied_head=True,
    )
    mesh = sharding.abstract_mesh((1, _DEVICES, 1))
    return make_spec(arch, _VOCAB, mesh, devices=hardware.of_accelerator("h100"))


def _prompts() -> Iterator[Prompt]:
    rng = np.random.default_rng(0)
    return (
        Prompt(0, 0, rng.integers(0, _VOCAB, _PROMPT_TOKENS).tolist()) for _ in itertools.count()
    )


def _unfinished_response(rng: np.random.Generator, length: int) -> Response:
    response = response_from_tokens(rng.integers(0, _VOCAB, length), -rng.random(length))
    response.entropy[:] = rng.random(length)
    response.finished = False
    return response


def _engine(slots: int, limit: int = _LIMIT) -> Engine:
    """Returns an engine with no device, whose KV cache has room for every slot."""
    max_length = _PROMPT_TOKENS + limit
    capacity = Capacity(
        _spec(), SamplingParams(), (), slots=slots, max_length=max_length, cache_tokens=2**40
    )
    with mock.patch("rljax.rollout.engine.DeviceState", _NoDevice):
        return Engine(capacity, (0,))


def _seconds_to_first_dispatch(scheduler: Scheduler, engine: Engine, count: int) -> float:
    started = time.perf_counter()
    interrupting = mock.patch.object(engine, "collect", side_effect=_Dispatched)
    with interrupting, contextlib.suppress(_Dispatched):
        scheduler.next_batch(count)
    return time.perf_counter() - started
