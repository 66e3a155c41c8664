"""The host's own work at an accelerator's sizes, with the device stubbed out.

The scheduler, the sampler, the packing and the checkpoint are the real ones.
"""

import contextlib
import itertools
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

from experiments import tables
from experiments.speed.forced_lengths import ForcedLengths, long_tailed
from rljax.algorithms.loading import PluginLoader
from rljax.assembly import build_learners
from rljax.checkpoints.store import Checkpoints, PolicyCheckpoint
from rljax.cli import accelerators
from rljax.config.fields import Config, RolloutConfig
from rljax.devices import sharding
from rljax.errors import unknown_name_error
from rljax.learner import packing
from rljax.models import rope
from rljax.models.architecture import Architecture
from rljax.models.spec import ModelSpec, make_spec
from rljax.rollout import engine
from rljax.rollout.capacity import Capacity
from rljax.rollout.forward_passes import DISPATCH_STEPS, Drawn, Rows
from rljax.rollout.sampling import SamplingParams
from rljax.rollout.scheduler import Scheduler, SchedulerState
from rljax.trajectories import Group, Prompt, response_from_tokens

_DIVISORS = {"full": 1, "tiny": 64}  # Of the numbers of slots and responses.
_GROUP, _PROMPT_TOKENS, _LIMIT, _DEVICES, _VOCAB = 8, 512, 8192, 8, 151_936
_LENGTHS = long_tailed(7.3, 16, _LIMIT, seed=0)
_STEPS = 5


class _NoDevice:
    """Every row draws its whole budget at once."""

    def __init__(self, capacity: Capacity) -> None:
        self.reserve = self.prefill = self.copy = lambda *_: None

    def decode(self, rows: Rows) -> Drawn:
        tokens = np.ones((len(rows.slots), DISPATCH_STEPS), np.int32)
        return Drawn(rows.budgets, tokens, *np.zeros((2, *tokens.shape), np.float32))


class _Dispatched(Exception):
    pass


def report(size: str) -> None:
    if size not in _DIVISORS:
        raise unknown_name_error("size", size, _DIVISORS)
    slots = 1024 // _DIVISORS[size]
    rows = [*_dispatching(slots), *_filling(4 * slots), *_packing(8 * slots), *_in_flight(slots)]
    print(tables.markdown(["the host's work, with no device", "measured", "aim"], rows), flush=True)


def _spec() -> ModelSpec:
    """Qwen3-4B on eight H100s."""
    rotary = rope.from_parameters({"rope_theta": 1e6}, 128)
    arch = Architecture(_VOCAB, 2560, 9728, 36, 32, 8, 128, 2**18, 1e-6, rotary, tied_head=True)
    mesh = sharding.abstract_mesh((1, _DEVICES, 1))
    return make_spec(arch, _VOCAB, mesh, devices=accelerators.named("h100"))


def _prompts() -> Iterator[Prompt]:
    rng = np.random.default_rng(0)
    return (
        Prompt(0, 0, rng.integers(0, _VOCAB, _PROMPT_TOKENS).tolist()) for _ in itertools.count()
    )


def _sampler(slots: int, limit: int = _LIMIT) -> engine.Engine:
    """Its cache has room for every slot, so that they all run."""
    sizes: dict[str, Any] = {"slots": slots, "max_length": _PROMPT_TOKENS + limit}
    capacity = Capacity(_spec(), SamplingParams(), (), cache_tokens=2**40, **sizes)
    with mock.patch.object(engine, "DeviceState", _NoDevice):
        return engine.Engine(capacity, (0,))


def _dispatching(slots: int) -> Iterator[list[str]]:
    """All the host's time between dispatches, though a queued one would hide it."""
    config = RolloutConfig(slots // _GROUP, _GROUP, _LIMIT, schedule="sorted", keep_cache=True)
    # Drawn beforehand, since a run spends no time on either.
    groups = range(4 * _STEPS * config.prompts)
    lengths = {each: _LENGTHS(each) for each in itertools.product(groups, range(_GROUP))}  # type: ignore[arg-type]
    prompts = iter(list(itertools.islice(_prompts(), len(groups))))
    sampler, times = ForcedLengths(_sampler(slots), lengths.__getitem__), []
    scheduler = Scheduler(
        config,
        sampler,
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


def _until_the_first_dispatch(scheduler: Scheduler, sampler: Any, count: int) -> float:
    started = time.perf_counter()
    stopping = mock.patch.object(sampler, "collect", side_effect=_Dispatched)
    with stopping, contextlib.suppress(_Dispatched):
        scheduler.next_batch(count)
    return time.perf_counter() - started


def _filling(slots: int) -> Iterator[list[str]]:
    config, sampler = RolloutConfig(slots // _GROUP, _GROUP, _LIMIT), _sampler(slots)
    prompts = _prompts()
    seconds = _until_the_first_dispatch(
        Scheduler(config, sampler, lambda *_: next(prompts)), sampler, config.prompts
    )
    yield [f"filling {slots:,} slots", f"{seconds:.2f} s", "0.5 s"]


def _packing(responses: int) -> Iterator[list[str]]:
    groups = [
        Group(n, prompt, [response_from_tokens(np.zeros(_LENGTHS((n, m)))) for m in range(_GROUP)])
        for n, prompt in zip(range(responses // _GROUP), _prompts(), strict=False)
    ]
    examples = [packing.Example(group, r) for group in groups for r in group.responses]
    config = Config(rollout=RolloutConfig(max_new_tokens=_LIMIT))
    learners = build_learners(_spec(), config, PluginLoader(config, print), _PROMPT_TOKENS)
    layout = learners.policy.row_shapes_for([])
    started = time.perf_counter()
    packing.plan_rows(examples, layout)
    yield [
        f"planning the rows of {responses:,} responses",
        f"{time.perf_counter() - started:.2f} s",
        "0.5 s",
    ]
    held = sum(s.depth * s.batch.tokens[0].size for s in packing.pack(examples, layout))
    necessary = sum(_PROMPT_TOKENS - 1 + group.token_count for group in groups)
    yield ["those rows' tokens ÷ the necessary ones", f"{held / necessary:.3f}", "1.1"]


def _in_flight(responses: int, length: int = 38_100) -> Iterator[list[str]]:
    """A step's end pauses every response, and takes the state that a checkpoint would hold."""
    config = RolloutConfig(responses // _GROUP, _GROUP, 2**17, schedule="segment")
    sampler, rng = _sampler(responses, 2**17), np.random.default_rng(0)
    prompts = _prompts()
    groups = [Group(n, p, []) for n, p in zip(range(config.prompts), prompts, strict=False)]
    for group, _ in itertools.product(groups, range(_GROUP)):
        group.responses.append(
            response_from_tokens(rng.integers(0, _VOCAB, length), -rng.random(length))
        )
        group.responses[-1].entropy[:], group.responses[-1].finished = rng.random(length), False
    scheduler = Scheduler(config, sampler, lambda *_: next(prompts))
    scheduler.restore(SchedulerState(1, len(groups), groups))
    resuming = _until_the_first_dispatch(scheduler, sampler, config.prompts)
    started = time.perf_counter()
    scheduler.advance()
    state = scheduler.state()
    tokens, ended = f"{responses * length / 1e6:.0f}M tokens in flight", time.perf_counter()
    yield [f"ending a step with {tokens}", f"{ended - started:.2f} s", "0.2 s"]
    yield ["queueing their prefill, which the device would overlap", f"{resuming:.2f} s", ""]
    with tempfile.TemporaryDirectory() as folder:
        Checkpoints(Path(folder)).save_policy(PolicyCheckpoint({}, {}, state, {}))
        yield ["saving them", f"{time.perf_counter() - ended:.1f} s", "10 s"]
