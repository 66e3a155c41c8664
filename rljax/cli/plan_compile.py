"""`rljax plan --compile`: the compiler's own figures for a run's programs.

The largest program of each kind is traced on shapes alone, and compiled for devices that needn't
be here. For a TPU it can only be lowered.
"""

import contextlib
import importlib.metadata
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import jax
from jax.experimental import topologies

from rljax.assembly import Learners, MemoryNeeds, memory_needs
from rljax.devices import hardware, sharding
from rljax.errors import RljaxError
from rljax.learner import memory, optimizer, packing
from rljax.learner.learner import Learner
from rljax.learner.objective import abstract_totals, accumulate_gradient, score_stack
from rljax.models.spec import ModelSpec
from rljax.models.weights import abstract_params
from rljax.rollout import forward_passes
from rljax.rollout.sampler import Sampler

_LOWERING_PLATFORMS = {"gpu": "cuda", "tpu": "tpu", "cpu": "cpu"}
_WRITTEN_BY_HLO_FLAG = ("prefill", "decode", "gradient")
# JAX's plug-in and NVIDIA's assembler, for CUDA 12 and for CUDA 13.
_GPU_COMPILERS = (
    ("jax-cuda12-plugin", "nvidia-cuda-nvcc-cu12"),
    ("jax-cuda13-plugin", "nvidia-cuda-nvcc"),
)
_HEADER = f"{'GiB per device':16}{'temporaries':>12}{'compiler':>10}{'estimate':>10}"


class Program(NamedTuple):
    """One of a run's programs, not yet traced."""

    phase: str  # "rollout" or "update".
    mesh: Any
    trace: Callable[[], jax.stages.Traced]
    other_bytes: int  # What each device holds meanwhile, beside the program's arguments.

    def lower(self, platform: str) -> jax.stages.Lowered:
        # A kernel asks the mesh which device it is for.
        with jax.sharding.use_abstract_mesh(self.mesh.abstract_mesh):
            return self.trace().lower(lowering_platforms=(platform,))


class CompiledProgram(NamedTuple):
    """A program's optimized HLO, and the bytes that it needs on each device."""

    text: str
    temporaries: int
    total: int  # With its arguments, its results, and whatever else the device holds.


def report(sampler: Sampler, learners: Learners, hlo: Path | None) -> Iterator[str]:
    """Yields the lines to print, and writes the main programs' text into the folder `hlo`."""
    if hlo:
        with _writing_in(hlo):  # A bad folder should fail before the wait.
            hlo.expanduser().mkdir(parents=True, exist_ok=True)
    spec = learners.policy.spec
    programs = programs_of_run(sampler, learners)
    try:
        if isinstance(spec.mesh, jax.sharding.AbstractMesh):
            yield from _report_lowered(programs, hlo)
        else:
            yield from _report_compiled(spec, programs, memory_needs(sampler, learners), hlo)
    except jax.errors.JaxRuntimeError as error:
        raise RljaxError(f"The run doesn't compile: {str(error)[:600]}") from error


def spec_on_target_mesh(spec: ModelSpec, kind: str | None) -> ModelSpec:
    """Returns the spec on a mesh of that kind of accelerator, or of the devices that are here."""
    sizes = tuple(spec.mesh.axis_sizes)
    if kind:
        return replace(spec, mesh=mesh_for(kind, sizes))
    if spec.mesh.size > jax.device_count():
        raise RljaxError(
            f"There are {jax.device_count()} device(s) here. To compile for {spec.mesh.size}, "
            "name them with --accelerator."
        )
    return replace(spec, mesh=sharding.make_mesh(*sizes))


def sampling_mesh(spec: ModelSpec, count: int, kind: str | None) -> Any:
    """Returns a mesh of `count` devices like the spec's, real or abstract, or None for 0."""
    sizes = (1, count, 1)
    if not count:
        return None
    if isinstance(spec.mesh, jax.sharding.AbstractMesh):
        return sharding.reshape_mesh(spec.mesh, sizes)
    if kind:
        return mesh_for(kind, sizes)
    return sharding.make_mesh(devices=sharding.split_devices(count)[1])


def mesh_for(kind: str, sizes: tuple[int, ...]) -> Any:
    """Returns a mesh of such devices to compile or lower for. No program can run on it."""
    if kind in hardware.TPUS:
        device = jax.sharding.AbstractDevice(
            hardware.TPUS[kind].name, hardware.TPUS[kind].cores, "tpu"
        )
        return sharding.abstract_mesh(sizes, device)
    _check_gpu_compiler_installed()
    count = math.prod(sizes)
    topology = topologies.get_topology_desc(
        kind, "cuda", target_config=_target_config(hardware.GPUS[kind]), topology=f"1x1x{count}"
    )
    return sharding.mesh_of(topology.devices, sizes)


def _check_gpu_compiler_installed() -> None:
    if not any(all(map(_is_installed, packages)) for packages in _GPU_COMPILERS):
        raise RljaxError(
            "--compile needs XLA's GPU compiler, which runs on Linux with no GPU. "
            'In the rljax folder, run: pip install ".[compile]"'
        )


def _is_installed(package: str) -> bool:
    try:
        importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return False
    return True


def _target_config(gpu: hardware.GpuModel) -> str:
    """Returns XLA's description of the GPU, in the text format of protocol buffers."""
    chip = gpu.chip
    major, minor = gpu.capability.split(".")
    extension = "ACCELERATED_FEATURES" if major == "9" else "NONE"
    version = f"major: {major} minor: {minor}"
    fields = {
        "core_count": chip.cores,
        "fpus_per_core": chip.units_per_core,
        "clock_rate_ghz": chip.gigahertz,
        "device_memory_size": int(gpu.gib * 2**30),
        "memory_bandwidth": gpu.bytes_per_second,
        "l2_cache_size": chip.cache_bytes,
        "shared_memory_per_core": chip.shared_bytes,
        "shared_memory_per_block": 48 * 1024,
        "shared_memory_per_block_optin": chip.shared_bytes - 1024,
        "registers_per_core_limit": 2**16,
        "registers_per_block_limit": 2**16,
        "threads_per_warp": 32,
        "threads_per_block_limit": 1024,
        "threads_per_core_limit": chip.threads_per_core,
        "block_dim_limit_x": 2**31 - 1,
        "block_dim_limit_y": 2**16 - 1,
        "block_dim_limit_z": 2**16 - 1,
        "cuda_compute_capability": f"{{ {version} feature_extension: {extension} }}",
    }
    listed = " ".join(f"{name}: {value}" for name, value in fields.items())
    return (
        f'platform_name: "CUDA" device_description_str: "{gpu.name}" '
        f"dnn_version_info {{ major: 9 minor: 10 }} gpu_device_info {{ {listed} }}"
    )


def programs_of_run(sampler: Sampler, learners: Learners) -> dict[str, Program]:
    """Returns the largest program of each kind that a run would compile, by name."""
    needs = memory_needs(sampler, learners)
    held_in_update = sum(needs.update[part] for part in ("weights", "optimizer", "cache"))
    programs = _rollout_programs(sampler, needs.rollout)
    programs |= _learner_programs(learners.policy, held_in_update)
    for learner in learners.auxiliary:
        for name, program in _learner_programs(learner, held_in_update).items():
            programs[f"{learner.role} {name}"] = program
    return programs


def compile_program(program: Program, platform: str) -> CompiledProgram:
    """Compiles a program for "gpu" or "cpu", and reads the compiler's analysis of its memory."""
    compiled = program.lower(_LOWERING_PLATFORMS[platform]).compile()
    sizes = compiled.memory_analysis()
    assert sizes is not None
    operands = sizes.argument_size_in_bytes + sizes.output_size_in_bytes - sizes.alias_size_in_bytes
    total = program.other_bytes + operands + sizes.temp_size_in_bytes
    return CompiledProgram(compiled.as_text() or "", sizes.temp_size_in_bytes, total)


def _rollout_programs(sampler: Sampler, needs: dict[str, int]) -> dict[str, Program]:
    """Returns the prefill and the decode program, at their largest buckets."""
    capacity = sampler.capacity()
    placement = capacity.placement
    mesh = capacity.spec.mesh
    weights = placement.abstract_weights()
    cache = capacity.abstract_cache(capacity.pages)
    newest_tokens = sharding.abstract_array(mesh, (capacity.slots,), "int32")
    rows = capacity.idle_rows(capacity.row_buckets[-1])
    blocks = capacity.idle_blocks(capacity.block_buckets[-1])
    held_bytes = needs["weights"] + needs["optimizer"] + needs["cache"]
    other_bytes = held_bytes - sharding.device_bytes((weights, cache))
    traces = {
        "prefill": lambda: forward_passes.prefill.trace(placement, weights, cache, blocks),
        "decode": lambda: forward_passes.decode.trace(
            placement, capacity.decoding, weights, cache, newest_tokens, rows
        ),
    }
    return {
        name: Program(phase="rollout", mesh=mesh, trace=trace, other_bytes=other_bytes)
        for name, trace in traces.items()
    }


def _learner_programs(learner: Learner, held_bytes: int) -> dict[str, Program]:
    """Returns one model's programs. `held_bytes` stay on each device throughout the update."""
    spec = learner.spec
    mesh = spec.mesh
    params: Any = abstract_params(spec.trained, mesh)
    frozen_params: Any = abstract_params(spec.base, mesh, spec.dtype)
    row_shapes = learner.row_shapes_for([])
    row_length = memory.peak_row_length(learner)
    objective = replace(learner.objective_for([]), remat=learner.remats(row_length))
    shape = (packing.STACK_DEPTH, row_shapes.rows_per_batch, row_length)
    batch = packing.Batch.filled_by(
        lambda dtype: sharding.abstract_array(mesh, shape, dtype, (None, "batch", None)),
        objective.columns if learner.trains else {},
    )
    if (empty_experts := spec.expert_column(0)) is not None:
        experts_shape = (*shape, empty_experts.shape[1])
        axes = (None, "batch", None, None)
        experts = sharding.abstract_array(mesh, experts_shape, empty_experts.dtype, axes)
        batch = batch._replace(experts=experts)

    def program(trace: Callable[[], jax.stages.Traced], held_arguments: Any) -> Program:
        other_bytes = held_bytes - sharding.device_bytes(held_arguments)
        return Program(phase="update", mesh=mesh, trace=trace, other_bytes=other_bytes)

    def trace_scores() -> jax.stages.Traced:
        return score_stack.trace(objective, frozen_params, batch, 1)

    if not learner.trains:
        return {"scores": program(trace_scores, frozen_params)}

    optimizer_state = learner.optimizer.abstract_state(spec)
    learner.load(params, frozen_params, optimizer_state)
    context = learner.context(objective, denominator=1.0)
    old_logprobs = None
    if learner.scores_before_updating(objective):
        old_logprobs = batch.columns["sampler_logprobs"]

    def trace_gradient() -> jax.stages.Traced:
        totals = abstract_totals(objective)
        return accumulate_gradient.trace(objective, totals, params, context, batch, old_logprobs, 1)

    def trace_optimizer() -> jax.stages.Traced:
        return optimizer.apply.trace(
            spec, learner.optimizer, params, optimizer_state, params, 0.0, 0.0
        )

    return {
        "gradient": program(trace_gradient, (params, context.reference, context.frozen)),
        "optimizer": program(trace_optimizer, (params, optimizer_state)),
    }


def _report_lowered(programs: dict[str, Program], hlo: Path | None) -> Iterator[str]:
    for name, program in programs.items():
        _write_program_text(hlo, name, program.lower("tpu").as_text())
    yield (
        f"\nLowered, not compiled: the {', '.join(programs)} programs, with their kernels.\n"
        "That checks their shapes and shardings, and Pallas's rules for this TPU. It can't check "
        "their memory, or that the TPU's own compiler takes them: that needs a TPU."
    )


def _report_compiled(
    spec: ModelSpec, programs: dict[str, Program], needs: MemoryNeeds, hlo: Path | None
) -> Iterator[str]:
    yield f"\nCompiling, which takes minutes for a large model.\n\n{_HEADER}"
    peaks = {"rollout": 0, "update": 0}
    for name, program in programs.items():
        compiled = compile_program(program, spec.hardware.platform)
        _write_program_text(hlo, name, compiled.text)
        peaks[program.phase] = max(peaks[program.phase], compiled.total)
        yield f"{name:16}{compiled.temporaries / 2**30:12.2f}{compiled.total / 2**30:10.2f}"
    for phase, peak in peaks.items():
        estimate = sum(getattr(needs, phase).values())
        figures = f"{peak / 2**30:10.2f}{estimate / 2**30:10.2f}  ({estimate / peak - 1:+.0%})"
        yield f"{phase + ' peak':28}{figures}"
    available = spec.hardware.memory_bytes
    verdict = "and fits" if max(peaks.values()) <= available else "but doesn't fit"
    yield f"\nIt compiles, {verdict} in {available / 2**30:.1f} GiB. Nothing was run."


def _write_program_text(folder: Path | None, name: str, text: str) -> None:
    """Writes a program's text into the folder that --hlo names, if it is one of the main three."""
    if folder and name in _WRITTEN_BY_HLO_FLAG:
        with _writing_in(folder):
            (folder.expanduser() / f"{name}.txt").write_text(text, encoding="utf-8")


@contextlib.contextmanager
def _writing_in(folder: Path) -> Iterator[None]:
    """Turns a failure to write in the folder into an error that names the flag."""
    try:
        yield
    except OSError as error:
        raise RljaxError(f"Can't write in {folder} ({error}). Name another for --hlo.") from error
