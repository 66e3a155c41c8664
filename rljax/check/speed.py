"""Measures the real engine and learner on one device, with random weights and forced lengths."""

import time
from dataclasses import replace
from typing import NamedTuple

import jax
import numpy as np

from rljax.check import limits, synthetic
from rljax.check.forced_lengths import LengthOf, long_tailed
from rljax.check.results import Finding
from rljax.config.fields import Config, RolloutConfig
from rljax.devices import hardware
from rljax.learner.learner import Learner, Weights
from rljax.methods.parts import Parts
from rljax.models.weights import Params
from rljax.policy.job import Job
from rljax.rollout.device import DeviceState
from rljax.rollout.forward_passes import Rows
from rljax.trajectories import Group, Prompt, given

_SCHEDULES = ("segment", "sorted")
_MEDIAN_SHARE = 0.18  # The median response, as a share of the length limit.


class _Workload(NamedTuple):
    job: Job
    description: str
    steps: int  # For each schedule.

    @property
    def length_of(self) -> LengthOf:
        limit = self.job.rollout.max_new_tokens
        return long_tailed(np.log(_MEDIAN_SHARE * limit), 2, limit, seed=0)

    @property
    def costs(self) -> limits.Costs:
        return limits.Costs(self.job.spec.arch, self.job.spec.dtype)


def measure_decode() -> Finding:
    """Times dispatches of a full batch, halfway through its responses."""
    workload = _workload()
    machine = limits.measure(workload.job.spec.dtype)
    device, rows = _decoding(workload.job, synthetic.random_params(workload.job.spec))
    dispatches = 4  # Queued one behind the other, as in a run.
    seconds = limits.median_seconds(lambda: [device.decode(rows) for _ in range(dispatches)])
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
    machine = limits.measure(workload.job.spec.dtype)
    learner = _learner(workload.job)
    groups = _groups(workload.job, workload.length_of)
    seconds = limits.median_seconds(lambda: synthetic.update(learner, groups), repeats=3)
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
    job = _workload().job
    learner = _learner(job)
    device, rows = _decoding(job, learner.weights.params)
    jax.block_until_ready(device.decode(rows))
    device.unload(keep_pool=False)
    synthetic.update(learner, _groups(job, lambda _: job.rollout.max_new_tokens)[:1])
    estimate = sum(job.needs().peak.values())
    peak = (jax.local_devices()[0].memory_stats() or {}).get("peak_bytes_in_use")
    measured = f"{peak / 2**30:.2f} GiB" if peak else "JAX reports no peak for this device"
    detail = f"{measured}; `rljax plan` estimates {estimate / 2**30:.3g} GiB"
    return Finding(detail, {"peak_bytes": peak, "planned_peak_bytes": estimate})


def measure_schedules() -> Finding:
    """Times rollouts alone. Tokens that are still in flight at the end don't count."""
    workload = _workload()
    job = workload.job
    params = synthetic.random_params(job.spec)
    rates = {}
    for schedule in ("sync", *_SCHEDULES):
        config = replace(job.rollout, schedule=schedule)  # type: ignore[arg-type]
        rollouts = synthetic.Rollouts(
            job.spec, config, job.longest_prompt, workload.length_of, job.capacity()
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
        job = _job(RolloutConfig(2, 4, 48), 8, vocab=256, layers=1, **sizes)
        return _Workload(job, "a tiny model", steps=3)
    # Half of the layers compile in half the time.
    for layers in (14, 7, 3):
        sizes = {"width": 2048, "mlp": 6144, "heads": 16, "kv_heads": 8, "head_dim": 128}
        vocab = 151_936 * layers // 28 // 128 * 128
        job = _job(RolloutConfig(16, 8, 1024), 128, vocab=vocab, layers=layers, **sizes)
        fits = sum(job.needs().peak.values()) <= hardware.USABLE_SHARE * devices.memory_bytes
        if fits and job.capacity().never_fills:
            break
    kernels = synthetic.describe_kernels(job.spec)
    return _Workload(job, f"Qwen3-1.7B cut to {layers} of its 28 layers, {kernels}", steps=6)


def _job(rollout: RolloutConfig, prompt_tokens: int, **sizes: int) -> Job:
    config = Config(rollout=rollout)
    spec = synthetic.spec_for(**sizes, qk_norm=True)
    job = Job.of(spec, config, prompt_tokens, Parts(config, print).update_settings())
    return replace(job, end_tokens=())


def _decoding(job: Job, params: Params) -> tuple[DeviceState, Rows]:
    """Returns an engine's state with its whole cache, and rows that share no pages."""
    capacity = job.capacity()
    device = DeviceState(capacity)
    device.load(params)
    device.reserve(capacity.pages)
    rows = capacity.idle_rows(capacity.slots)
    rows.slots[:] = np.arange(capacity.slots)
    rows.positions[:] = job.longest_prompt + job.rollout.max_new_tokens // 2
    rows.budgets[:] = capacity.decoding.steps
    rows.tables[:] = np.arange(rows.tables.size).reshape(rows.tables.shape) % capacity.pages
    return device, rows


def _learner(job: Job) -> Learner:
    assert job.update
    weights = Weights.fresh(job.spec, job.update, synthetic.random_params(job.spec))
    return Learner(job.spec, job.update, weights, job.longest_prompt)


def _groups(job: Job, length_of: LengthOf) -> list[Group]:
    rng = np.random.default_rng(0)
    groups = []
    for number in range(job.rollout.prompts):
        prompt = Prompt(0, 0, rng.integers(job.spec.vocab_limit, size=job.longest_prompt).tolist())
        lengths = [length_of((number, index)) for index in range(job.rollout.group_size)]
        responses = [given(rng.integers(job.spec.vocab_limit, size=n)) for n in lengths]
        groups.append(Group(number, prompt, responses))
    return groups
