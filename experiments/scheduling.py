"""Compares the schedules, with the real scheduler: python -m experiments.scheduling

First in a simulation, where every decode step costs the same, as on an accelerator. Then on the
real engine with a small random model. It writes results.md and occupancy.png into the workdir.
"""

import dataclasses
import itertools
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from matplotlib.figure import Figure
from ml_collections import ConfigDict

from experiments import arguments
from experiments.speed.forced_lengths import ForcedLengths, SimulatedSampler, long_tailed
from rljax.config.fields import RolloutConfig
from rljax.devices import sharding
from rljax.models import rope
from rljax.models.architecture import Architecture
from rljax.models.spec import check_kernels, make_spec
from rljax.models.weights import abstract_params
from rljax.rollout.capacity import Capacity
from rljax.rollout.engine import Engine
from rljax.rollout.sampling import SamplingParams
from rljax.rollout.scheduler import Scheduler
from rljax.trajectories import Prompt

# The tokens that an accelerator is taken to prefill, or train on, in the time of a decode step.
PREFILL_RATE, TRAINING_RATE = 400, 100
SCHEDULES: dict[str, dict[str, Any]] = {
    "sync": {},
    "2 segments": {"schedule": "segment", "segments": 2},
    "4 segments": {"schedule": "segment", "segments": 4},
    "sorted, on-policy": {"schedule": "sorted", "overlap_cohorts": False, "max_staleness": 0},
    "sorted, partial": {"schedule": "sorted", "overlap_cohorts": False},
    "sorted, overlapping": {"schedule": "sorted"},
    "sorted, overlapping, cache kept": {"schedule": "sorted", "keep_cache": True},
}
REPORTED = {
    "sync": "bubble 74%",
    "2 segments": "1.6×",
    "4 segments": "2.06×",
    "sorted, on-policy": "bubble 5.81%",
    "sorted, partial": "bubble 3.37%",
}


class Result(NamedTuple):
    dispatches: np.ndarray  # [dispatches, 2]: decode steps and tokens.
    useful: int
    discarded: int
    prefilled: int
    seconds: float

    @property
    def steps(self) -> int:
        return self.dispatches[:, 0].sum()

    @property
    def generated(self) -> int:
        return self.dispatches[:, 1].sum()


def run(
    rollout: RolloutConfig,
    sampler: ForcedLengths,
    prompt_tokens: int,
    updates: int,
    new_weights: Callable[[], None] = lambda: None,
) -> Result:
    rng = np.random.default_rng(0)
    prompts = (
        Prompt(0, 0, rng.integers(0, 1000, prompt_tokens).tolist()) for _ in itertools.count()
    )
    scheduler, useful, discarded = Scheduler(rollout, sampler, lambda *_: next(prompts)), 0, 0
    started = time.perf_counter()
    for _ in range(updates):
        new_weights()
        useful += sum(group.token_count for group in scheduler.next_batch(rollout.prompts))
        discarded += scheduler.advance().discarded_tokens
    seconds = time.perf_counter() - started
    return Result(
        np.array(sampler.dispatches), useful, discarded, sampler.prefilled_tokens, seconds
    )


def simulate(name: str, updates: int, seed: int) -> Result:
    rollout = RolloutConfig(prompts=16, group_size=8, max_new_tokens=8192, **SCHEDULES[name])
    sampler = ForcedLengths(SimulatedSampler(128, ahead=1), long_tailed(7.3, 16, 8192, seed))
    return run(rollout, sampler, 128, updates)


def measure(config: ConfigDict) -> dict[str, Result]:
    """The schedules take turns, and each keeps its run with the median time."""
    rotary = rope.from_parameters({"rope_theta": 1e4}, 64)
    arch = Architecture(4096, config.width, 3 * config.width, 4, 4, 2, 64, 4096, 1e-6, rotary, True)
    spec = check_kernels(make_spec(arch, arch.vocab_size, sharding.make_mesh(1, 1)), print)
    rng = np.random.default_rng(config.seed)
    params = {
        name: jax.device_put(rng.normal(0, 0.05, x.shape).astype(x.dtype), x.sharding)
        for name, x in abstract_params(spec.trained, spec.mesh).items()
    }
    capacity = Capacity(spec, SamplingParams(), (), slots=32, max_length=16 + 256)
    first = Engine(capacity, (config.seed,))
    first.load(params)
    first.warm_up(capacity.max_length)
    rollout = RolloutConfig(prompts=4, group_size=8, max_new_tokens=256)

    def once(name: str) -> Result:
        inner = Engine(capacity, (config.seed,))
        sampler = ForcedLengths(inner, long_tailed(3.87, 2, 256, config.seed))

        def new_weights() -> None:
            inner.unload()
            inner.load(params)

        chosen = dataclasses.replace(rollout, **SCHEDULES[name])
        return run(chosen, sampler, 16, config.engine_updates, new_weights)

    rounds = [{name: once(name) for name in SCHEDULES} for _ in range(config.rounds)]
    return {
        name: sorted((r[name] for r in rounds), key=lambda r: r.seconds)[config.rounds // 2]
        for name in SCHEDULES
    }


def table(
    results: dict[str, Result], slots: int, rates: dict[str, Callable[[Result], float]]
) -> str:
    lines = [["schedule", "bubble", "discarded", "prefilled ÷ decoded", *rates]]
    lines.append(["---"] * len(lines[0]))
    for name, result in results.items():
        shares = (
            1 - result.generated / (slots * result.steps),
            result.discarded / result.generated,
        )
        speeds = (
            f"{rate(result):,.0f} ({rate(result) / rate(results['sync']):.2f}×)"
            for rate in rates.values()
        )
        label = f"{name} (paper: {REPORTED[name]})" if name in REPORTED and slots == 128 else name
        lines.append(
            [
                label,
                *(f"{x:.1%}" for x in shares),
                f"{result.prefilled / result.generated:.2f}",
                *speeds,
            ]
        )
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def draw(results: dict[str, Result], path: Path) -> None:
    figure = Figure(figsize=(8, 7), layout="constrained")
    figure.suptitle("Slots in use, of 128 (simulation)")
    shown = {name: result for name, result in results.items() if "cache kept" not in name}
    for axes, (name, result) in zip(
        figure.subplots(len(shown), sharex=True), shown.items(), strict=True
    ):
        steps, tokens = result.dispatches.T
        axes.stairs(tokens / steps, np.append(0, steps.cumsum()), fill=True)
        axes.set(ylim=(0, 128), yticks=(0, 128), xlim=(0, min(r.steps for r in shown.values())))
        axes.set_title(name, loc="left", fontsize=10)
    axes.set_xlabel("decode steps")
    figure.savefig(path, dpi=100)


def main(config: ConfigDict) -> None:
    folder = Path(config.workdir)
    folder.mkdir(parents=True, exist_ok=True)
    simulated = {name: simulate(name, config.updates, config.seed) for name in SCHEDULES}
    draw(simulated, folder / "occupancy.png")

    def per_step(result: Result) -> float:
        return result.useful / result.steps

    def per_step_charged(result: Result) -> float:
        other = result.prefilled / config.prefill_rate + result.useful / config.training_rate
        return result.useful / (result.steps + other)

    rates: dict[str, Callable[[Result], float]] = {
        "useful tokens per decode step": per_step,
        "with prefill and training charged": per_step_charged,
    }
    text = (
        f"Simulation: 128 slots, {config.updates} updates of 16 × 8. The last column takes one "
        f"decode step to last as long as prefilling {config.prefill_rate} tokens, or training on "
        f"{config.training_rate}.\n\n{table(simulated, 128, rates)}\n"
    )
    print(text, flush=True)
    measured = measure(config)
    mean_length = measured["sync"].useful / (32 * config.engine_updates)
    rates = {
        "useful tokens per decode step": per_step,
        "useful tokens per second": lambda r: r.useful / r.seconds,
    }
    second = (
        f"Real engine, on {jax.devices()[0].device_kind}: 32 slots, "
        f"{config.engine_updates} rollouts of 4 × 8, mean length {mean_length:.0f}.\n\n"
        f"{table(measured, 32, rates)}"
    )
    print(second)
    (folder / "results.md").write_text(text + second, encoding="utf-8")


if __name__ == "__main__":
    arguments.run(
        main,
        workdir="runs/scheduling",
        updates=40,
        seed=0,
        prefill_rate=PREFILL_RATE,
        training_rate=TRAINING_RATE,
        width=256,
        engine_updates=12,
        rounds=1,
    )
