"""Where a step's time goes, and what it takes when responses can be skipped."""

import contextlib
import io
import statistics
import tempfile
from collections.abc import Iterator
from typing import Any

import rljax
from experiments import tables
from experiments.reference_step import with_rljax
from experiments.reference_step.workload import Workload
from experiments.speed.meter import PHASES, Meter
from rljax.cli.check import speed
from rljax.devices import process
from rljax.models import hub
from rljax.models.architecture import read_architecture
from rljax.training.metrics import Metrics, pooled_mean

_GFPO = {"selection.metric": "shortest", "selection.keep": 4, "rollout.group_size": 16}
_VARIANTS: dict[str, dict[str, Any]] = {
    "right or wrong": {"rewards": "math"},
    "GFPO 4/16": {**_GFPO, "rewards": rljax.recipe("gfpo").rewards},
}


def report_phases(work: Workload, steps: int) -> None:
    """Prints each phase's time, and how near it comes to the machine's limits."""
    process.reuse_freed_memory()
    before = speed.measure_machine("float32")
    with _metered(work, steps, {}) as (meter, _):
        seconds = {**meter.seconds, "host": meter.elapsed - sum(meter.seconds.values())}
    after = speed.measure_machine("float32")
    machine = speed.Machine(*map(statistics.mean, zip(before, after, strict=True)))
    total_seconds = sum(seconds.values())

    def row(phase: str) -> list[str]:
        cells = [
            phase,
            f"{seconds[phase] / (steps - 1):.2f}",
            f"{seconds[phase] / total_seconds:.1%}",
        ]
        if phase not in PHASES or not meter.work[phase]:
            return [*cells, "", ""]
        done = meter.total(phase)
        is_compute_bound = machine.least_seconds(done) == machine.least_seconds(
            done._replace(bytes=0)
        )
        reached = meter.least_seconds(phase, machine) / seconds[phase]
        return [*cells, "arithmetic" if is_compute_bound else "bandwidth", f"{reached:.0%}"]

    header = ["phase", "seconds per step", "share", "its limit", "reached"]
    utilization = meter.total().flops / total_seconds / machine.flops_per_second
    print(f"This machine: {machine}.\n\n{tables.markdown(header, map(row, seconds))}")
    print(
        f"The necessary arithmetic runs at {utilization:.0%} of the large product's rate.\n",
        flush=True,
    )


def report_skipping(work: Workload, steps: int) -> None:
    """Prints the cost of steps in which some responses have no gradient, and are skipped."""
    rows = []
    for name, changes in _VARIANTS.items():
        with _metered(work, steps, changes) as (meter, history):
            seconds = meter.elapsed / len(history)
        generated = pooled_mean(metrics["generated_tokens"] for metrics in history)
        trained = pooled_mean(metrics["trained_tokens"] for metrics in history)
        figures = f"{seconds:.1f}", f"{generated:,.0f}", f"{trained:,.0f}"
        rows.append([name, *figures, f"{1000 * seconds / generated:.1f}"])
    header = ["step", "seconds", "generated tokens", "trained tokens", "ms per generated token"]
    print(tables.markdown(header, rows), flush=True)


@contextlib.contextmanager
def _metered(
    work: Workload, steps: int, changes: dict[str, Any]
) -> Iterator[tuple[Meter, list[Metrics]]]:
    """Trains, and then yields the meter and the metrics of every step but the first."""
    arch = read_architecture(hub.locate(work.model, weights=False))
    meter = Meter(speed.Costs(arch, "float32"))
    with contextlib.ExitStack() as stack:
        workdir = stack.enter_context(tempfile.TemporaryDirectory())
        stack.enter_context(contextlib.redirect_stdout(io.StringIO()))
        stack.enter_context(meter.running())
        run = iter(with_rljax.trainer(work, work.model, steps, workdir, changes))
        stack.callback(run.close)  # type: ignore[attr-defined]
        next(run)
        meter.reset()
        yield meter, [next(run) for _ in range(steps - 1)]
