"""`rljax plan --compile`: the compiler's own figures for a run's programs."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import jax

from rljax.cli import accelerators
from rljax.devices import sharding
from rljax.errors import RljaxError
from rljax.learner import gradient, memory, optimizer, packing
from rljax.learner.learner import Learner, Weights
from rljax.learner.settings import Settings
from rljax.models.layout import weight_table
from rljax.models.spec import ModelSpec
from rljax.models.weights import abstract_params
from rljax.policy_job import Job
from rljax.rollout import forward_passes, kv_cache

# The largest program of each kind that a run would compile, traced on shapes alone.


class Program(NamedTuple):
    phase: str
    mesh: Any
    trace: Callable[[], jax.stages.Traced]
    beside: int  # The bytes that each device holds meanwhile, and that the program isn't given.

    def lower(self, platform: str) -> jax.stages.Lowered:
        # A kernel asks the mesh which device it is for.
        with jax.sharding.use_abstract_mesh(self.mesh.abstract_mesh):
            return self.trace().lower(lowering_platforms=(platform,))


def of_run(job: Job) -> dict[str, Program]:
    needs = job.needs()
    assert job.update
    held = sum(needs.update[part] for part in ("weights", "optimizer", "cache"))
    programs = _of_rollout(job, needs.rollout)
    programs |= _of_model(job.spec, job.update, job.longest_prompt, held, learns=True)
    for each in job.companions:
        own = _of_model(each.spec, each.settings, job.longest_prompt, held, learns=each.learns)
        programs |= {f"{each.role} {name}": program for name, program in own.items()}
    return programs


def _of_rollout(job: Job, parts: dict[str, int]) -> dict[str, Program]:
    capacity = job.capacity()
    placement, mesh = capacity.placement, capacity.spec.mesh
    state = placement.abstract(), kv_cache.abstract(placement, capacity.pages, capacity.cells)
    newest = sharding.abstract(mesh, (capacity.slots,), "int32")
    rows, blocks = (
        capacity.idle_rows(capacity.row_rungs[-1]),
        capacity.idle_blocks(capacity.block_rungs[-1]),
    )
    beside = parts["weights"] + parts["optimizer"] + parts["cache"] - sharding.device_bytes(state)
    traces = {
        "prefill": lambda: forward_passes.prefill.trace(placement, *state, blocks),
        "decode": lambda: forward_passes.decode.trace(
            placement, capacity.decoding, *state, newest, rows
        ),
    }
    return {name: Program("rollout", mesh, trace, beside) for name, trace in traces.items()}


def _of_model(
    spec: ModelSpec, settings: Settings, longest_prompt: int, held: int, *, learns: bool
) -> dict[str, Program]:
    """`held` is the bytes that stay on each device throughout the update."""
    mesh = spec.mesh
    trained: Any = abstract_params(spec.trained, mesh)
    start: Any = abstract_params(weight_table(spec.arch), mesh, spec.dtype)
    state = settings.optimizer.abstract_state(spec)
    learner = Learner(spec, settings, Weights(trained, state, start), longest_prompt)
    shape = (packing.STACK_DEPTH, learner.row_shapes.rows_per_batch, learner.row_shapes.lengths[-1])
    objective, context = learner.objective(shape[-1]), learner.context(1.0, 1)
    batch = packing.Batch.of(
        lambda dtype: sharding.abstract(mesh, shape, dtype, (None, "batch", None)),
        objective.columns if learns else {},
    )

    def program(trace: Callable[[], jax.stages.Traced], *given: Any) -> Program:
        return Program("update", mesh, trace, held - sharding.device_bytes(given))

    if not learns:
        return {
            "scores": program(lambda: gradient.score_all.trace(objective, start, batch, 1), start)
        }
    starts = batch.columns["sampler_logprobs"] if settings.scores_first else None
    totals = gradient.abstract_totals(objective)
    return {
        "gradient": program(
            lambda: gradient.accumulate.trace(
                objective, totals, trained, context, batch, starts, 1
            ),
            *(trained, context.reference, context.frozen),
        ),
        "optimizer": program(
            lambda: optimizer.apply.trace(
                spec, settings.optimizer, trained, state, trained, 0.0, 0.0
            ),
            *(trained, state),
        ),
    }


# `rljax plan --compile`: the compiler's own figures for a run's programs.

_PLATFORMS = {"gpu": "cuda", "tpu": "tpu", "cpu": "cpu"}
_WRITTEN = ("prefill", "decode", "gradient")
_HEADER = f"{'GiB per device':16}{'temporaries':>12}{'compiler':>10}{'estimate':>10}"


class Compiled(NamedTuple):
    text: str
    temporaries: int
    total: int  # On each device, with all that it holds beside the program.


def on_target(spec: ModelSpec, kind: str | None) -> ModelSpec:
    """The spec on a mesh of that accelerator, or of the devices here."""
    sizes = tuple(spec.mesh.axis_sizes)
    if kind:
        return replace(spec, mesh=accelerators.mesh_for(kind, sizes))
    if spec.mesh.size > jax.device_count():
        raise RljaxError(
            f"There are {jax.device_count()} device(s) here. To compile for {spec.mesh.size}, "
            "name them with --accelerator."
        )
    return replace(spec, mesh=sharding.make_mesh(*sizes))


def compiled(program: Program, platform: str) -> Compiled:
    result = program.lower(_PLATFORMS[platform]).compile()
    sizes = result.memory_analysis()
    assert sizes is not None
    kept = sizes.argument_size_in_bytes + sizes.output_size_in_bytes - sizes.alias_size_in_bytes
    temporaries = sizes.temp_size_in_bytes
    return Compiled(result.as_text() or "", temporaries, program.beside + kept + temporaries)


def report(job: Job, hlo: Path | None) -> Iterator[str]:
    _write(hlo, None)
    spec, found = job.spec, of_run(job)
    try:
        if isinstance(spec.mesh, jax.sharding.AbstractMesh):
            yield from _lowered(found, hlo)
        else:
            yield from _compiled(spec, found, job.needs(), hlo)
    except jax.errors.JaxRuntimeError as error:
        raise RljaxError(f"The run doesn't compile: {str(error)[:600]}") from error


def _lowered(found: dict[str, Program], hlo: Path | None) -> Iterator[str]:
    for name, program in found.items():
        _write(hlo, name, program.lower("tpu").as_text())
    yield (
        f"\nLowered, not compiled: the {', '.join(found)} programs, with their kernels.\n"
        "That checks their shapes and shardings, and Pallas's rules for this TPU. It can't check "
        "their memory, or that the TPU's own compiler takes them: that needs a TPU."
    )


def _compiled(
    spec: ModelSpec, found: dict[str, Program], needs: memory.Needs, hlo: Path | None
) -> Iterator[str]:
    yield f"\nCompiling, which takes minutes for a large model.\n\n{_HEADER}"
    peaks = dict.fromkeys(needs._fields, 0)
    for name, program in found.items():
        result = compiled(program, spec.hardware.platform)
        _write(hlo, name, result.text)
        peaks[program.phase] = max(peaks[program.phase], result.total)
        yield f"{name:16}{result.temporaries / 2**30:12.2f}{result.total / 2**30:10.2f}"
    for phase, peak in peaks.items():
        estimate = sum(getattr(needs, phase).values())
        figures = f"{peak / 2**30:10.2f}{estimate / 2**30:10.2f}  ({estimate / peak - 1:+.0%})"
        yield f"{phase + ' peak':28}{figures}"
    available = spec.hardware.memory_bytes
    verdict = "and fits" if max(peaks.values()) <= available else "but doesn't fit"
    yield f"\nIt compiles, {verdict} in {available / 2**30:.1f} GiB. Nothing was run."


def _write(folder: Path | None, name: str | None, text: str = "") -> None:
    """With no name it only makes the folder, so that a bad one fails before the wait."""
    try:
        if folder:
            folder.expanduser().mkdir(parents=True, exist_ok=True)
        if folder and name in _WRITTEN:
            (folder.expanduser() / f"{name}.txt").write_text(text, encoding="utf-8")
    except OSError as error:
        raise RljaxError(f"Can't write in {folder} ({error}). Name another for --hlo.") from error
