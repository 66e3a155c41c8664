"""Where a step's time goes, and what it takes when responses can be skipped."""

import contextlib
import io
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
    process.reuse_freed_memory()
    before = speed.measure("float32")
    with _metered(work, steps, {}) as (meter, _):
        seconds = {**meter.seconds, "host": meter.elapsed - sum(meter.seconds.values())}
    after = speed.measure("float32")
    machine = speed.Machine(*((a + b) / 2 for a, b in zip(before, after, strict=True)))
    whole = sum(seconds.values())

    def row(phase: str) -> list[str]:
        cells = [phase, f"{seconds[phase] / (steps - 1):.2f}", f"{seconds[phase] / whole:.1%}"]
        if phase not in PHASES or not meter.work[phase]:
            return [*cells, "", ""]
        done = meter.total(phase)
        by_flops = machine.least_seconds(done) == machine.least_seconds(done._replace(bytes=0))
        reached = meter.least_seconds(phase, machine) / seconds[phase]
        return [*cells, "arithmetic" if by_flops else "bandwidth", f"{reached:.0%}"]

    header = ["phase", "seconds per step", "share", "its limit", "reached"]
    use = meter.total().flops / whole / machine.flops_per_second
    print(f"This machine: {machine}.\n\n{tables.markdown(header, map(row, seconds))}")
    print(f"The necessary arithmetic runs at {use:.0%} of the large product's rate.\n", flush=True)


def report_skipping(work: Workload, steps: int) -> None:
    rows = []
    for name, changes in _VARIANTS.items():
        with _metered(work, steps, changes) as (meter, timed):
            seconds = meter.elapsed / len(timed)
        generated, trained = (
            pooled_mean(m[f"{n}_tokens"] for m in timed) for n in ("generated", "trained")
        )
        figures = f"{seconds:.1f}", f"{generated:,.0f}", f"{trained:,.0f}"
        rows.append([name, *figures, f"{1000 * seconds / generated:.1f}"])
    header = ["step", "seconds", "generated tokens", "trained tokens", "ms per generated token"]
    print(tables.markdown(header, rows), flush=True)


@contextlib.contextmanager
def _metered(
    work: Workload, steps: int, changes: dict[str, Any]
) -> Iterator[tuple[Meter, list[Metrics]]]:
    """Enters after the last step, with the steps after the first on the meter, logging and all."""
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
