"""Measures rljax's speed: python -m experiments.benchmark. Run nothing else meanwhile.

--config.parts=phases,peers    some parts only
--config.workload=long         those two on responses of up to 1,024 tokens
--config.parts=accelerator     on a GPU or TPU, the speed measurements of `rljax check`
"""

import sys
from collections.abc import Callable
from pathlib import Path

from ml_collections import ConfigDict

from experiments import arguments, data_loading
from experiments.reference_step import comparison, workload
from experiments.speed import (
    advantage,
    checkpoint,
    episodes,
    growth,
    host,
    phases,
    rewards,
    start_up,
)
from rljax.cli.check import runner
from rljax.devices import process
from rljax.errors import RljaxError, unknown_name_error
from rljax.models import hub


def _work(config: ConfigDict) -> workload.Workload:
    if config.workload not in workload.WORKLOADS:
        raise unknown_name_error("workload", config.workload, workload.WORKLOADS)
    chosen = workload.WORKLOADS[config.workload]
    return chosen._replace(model=config.model or chosen.model)


def _model(config: ConfigDict) -> Path:
    return hub.locate(_work(config).model, weights=True)


def _small_parts(config: ConfigDict) -> None:
    if sys.platform == "linux":
        data_loading.report(config.rows)
    print(f"\nRDPO on 512 × 16 × 6 rewards: {advantage.rdpo_milliseconds():.1f} ms\n", flush=True)


def _accelerator(config: ConfigDict) -> None:
    if not runner.run(only=[check.name for check in runner.SPEED], seconds=config.seconds):
        raise RljaxError("A measurement has failed, as the table says.")


PARTS: dict[str, Callable[[ConfigDict], None]] = {
    "peers": lambda c: comparison.compare(c.workload, _model(c), c.libraries.split(","), c.rounds),
    "start_up": lambda c: start_up.report(str(_model(c))),
    "phases": lambda c: phases.report_phases(_work(c), c.steps),
    "skipping": lambda c: phases.report_skipping(_work(c), c.steps),
    "growth": lambda c: growth.report(c.growth_tokens),
    "host": lambda c: host.report(c.size),
    "rewards": lambda c: rewards.report(c.size),
    "checkpoint": lambda c: checkpoint.report(c.size),
    "episodes": lambda c: episodes.report(_work(c).model, c.size, c.rounds),
    "small": _small_parts,
    "accelerator": _accelerator,
}


def main(config: ConfigDict) -> None:
    parts = [part.strip() for part in config.parts.split(",")]
    if unknown := [part for part in parts if part not in PARTS]:
        raise unknown_name_error("part", unknown[0], PARTS)
    least = {"steps": 2, "rounds": 1, "rows": 10, "growth_tokens": 4, "seconds": 1}
    arguments.check_at_least(config, least)
    process.set_up_jax()
    # The accelerator's processes go first, since this one would keep the device to itself.
    for part in sorted(parts, key=lambda part: part != "accelerator"):
        PARTS[part](config)


if __name__ == "__main__":
    arguments.run(
        main,
        parts=",".join(part for part in PARTS if part != "accelerator"),
        workload="reference",
        model="",
        libraries="rljax,trl,tunix",
        rounds=3,
        steps=3,
        rows=1_000_000,
        growth_tokens=workload.WORKLOADS["reference"].max_new_tokens,
        size="full",
        seconds=420,
    )
