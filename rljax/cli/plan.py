"""What `rljax plan` prints."""

import math
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import jax

from rljax.algorithms.loading import PluginLoader
from rljax.checkpoints import origin
from rljax.cli import accelerators, plan_compile
from rljax.config.fields import Config, MeshConfig
from rljax.devices import hardware, process, sharding
from rljax.devices.hardware import USABLE_SHARE
from rljax.errors import RljaxError
from rljax.learner import companions, memory
from rljax.models.architecture import Architecture
from rljax.models.spec import ModelSpec, make_spec, warnings_of
from rljax.policy_job import Job
from rljax.tasks.prompts import prompt_limit

_ASSUMED_PROMPT_TOKENS = 512
_MOST_DEVICES = 4096
_CROWDED = 16  # Slots for each response of full length that the cache holds.


def plan(
    config: Config,
    accelerator: str | None,
    count: int | None,
    *,
    compiles: bool = False,
    hlo: Path | None = None,
) -> Iterator[str]:
    """Yields each part as it is ready. Without an accelerator, it is for this host's devices."""
    if hlo and not compiles:
        raise RljaxError("--hlo writes the compiled programs. Add --compile.")
    process.ask_for_gpu_share()
    kind, count = _devices(accelerator, count)
    devices = accelerators.named(kind) if kind else hardware.detect()
    warnings = list[str]()
    model = origin.find(config, None, warnings.append).model
    arch, config = model.arch, model.settings
    prompt = config.data.max_prompt_tokens or min(_ASSUMED_PROMPT_TOKENS, arch.context // 8)
    prompt_limit(arch, prompt, config.rollout.max_new_tokens)

    spec = abstract_spec(config, arch, devices, count)
    target = plan_compile.on_target(spec, kind) if compiles else None
    update = PluginLoader(config, warnings.append).update_settings()
    others = companions.find(
        config, model, update, lambda x: abstract_spec(config, x, devices, count)
    )
    job = Job.of(spec, config, prompt, update, others)
    update.optimizer.check(job.spec)
    needs = job.needs()
    lines = [
        f"{config.model.name} on {spec.mesh.size} × {kind or devices.platform}, in {spec.dtype}",
        f"mesh: {', '.join(f'{axis} {size}' for axis, size in spec.mesh.shape.items())}; "
        f"up to {prompt} prompt and {config.rollout.max_new_tokens} new tokens",
        *(f"{x.role}: {x.source.name if x.source else 'from the policy'}" for x in others),
        *_rollout(job),
        f"\n{'GiB per device':16}{'rollout':>9}{'update':>9}",
        *(_row(part, *(phase.get(part, 0) for phase in needs)) for part in memory.REMEDIES),
        _row("total", *(sum(phase.values()) for phase in needs)),
        *warnings_of(spec),
        *warnings,
        *_verdict(job, config),
    ]
    yield "\n".join(lines)
    if target:
        yield from plan_compile.report(Job.of(target, config, prompt, update, others), hlo)


def abstract_spec(
    config: Config, arch: Architecture, devices: hardware.Hardware, count: int
) -> ModelSpec:
    sizes = sharding.axis_sizes(count, config.mesh.data, config.mesh.fsdp, config.mesh.tensor)
    spec = make_spec(arch, arch.vocab_size, sharding.abstract_mesh(sizes), config.model, devices)
    return replace(spec, lora=config.lora)


def _devices(accelerator: str | None, count: int | None) -> tuple[str | None, int]:
    kind, in_name = accelerators.split_name(accelerator) if accelerator else (None, None)
    if count is None:
        return kind, in_name or (1 if kind else jax.device_count())
    if count < 1:
        raise RljaxError(f"--count must be at least 1, not {count}.")
    if in_name not in (None, count):
        raise RljaxError(
            f"{accelerator} has {in_name} devices, but --count is {count}. Leave out --count, "
            f"or write --accelerator={kind}."
        )
    return kind, count


def _rollout(job: Job) -> Iterator[str]:
    spec, capacity = job.spec, job.capacity()
    split = spec.mesh.size // capacity.spec.mesh.shape["data"]
    if spec.mesh.size > 1:
        weights = f"split over {split} devices" if split > 1 else "whole on each device"
        yield f"rollouts: the weights are {weights}"
    yield from capacity.warnings
    held = min(capacity.replicas * (capacity.pages // capacity.table_width), capacity.slots)
    yield (
        f"cache: {capacity.cache_tokens:,} tokens, which hold {held:,} "
        f"response{'s' * (held != 1)} of full length, for {capacity.slots:,} slots"
    )
    if held * _CROWDED < capacity.slots and not job.rollout.cache_tokens:
        yield "Most slots will wait for room while responses are long. Use more devices."


def _verdict(job: Job, config: Config) -> Iterator[str]:
    spec, devices, peak = job.spec, job.spec.hardware, job.needs().peak

    def fits(config: Config, count: int) -> bool:
        other = abstract_spec(config, spec.arch, devices, count)
        needs = Job.of(other, config, job.longest_prompt, job.update, job.companions).needs()
        return sum(needs.peak.values()) <= USABLE_SHARE * devices.memory_bytes

    gib = devices.memory_bytes / 2**30
    room = f"{USABLE_SHARE:.0%} of the {gib:.1f} GiB that JAX gets on each device"
    if fits(config, spec.mesh.size):
        yield f"\nIt fits in {room}."
        return
    largest = max(peak, key=peak.__getitem__)
    yield f"\nIt doesn't fit in {room}."
    yield f"The largest part is the {largest}: {memory.REMEDIES[largest]}."
    kv_heads = math.gcd(spec.arch.kv_heads, *(x.spec.arch.kv_heads for x in job.companions))
    for flags, changed, count in _changes(config, kv_heads, spec.mesh.size):
        if fits(changed, count):
            yield f"It would fit with {flags}"
            if "--count" in flags:
                return


def _changes(config: Config, kv_heads: int, count: int) -> Iterator[tuple[str, Config, int]]:
    """Flags worth trying, with the config and the number of devices that they give."""
    if not config.lora.rank:
        yield "--config.lora.rank=16", replace(config, lora=replace(config.lora, rank=16)), count
    while count <= _MOST_DEVICES:
        for tensor in (n for n in range(1, kv_heads + 1) if count % n == kv_heads % n == 0):
            flags = f"--count={count} --config.mesh.tensor={tensor}"
            flags += " --config.mesh.data=0 --config.mesh.fsdp=0" * bool(
                config.mesh.data or config.mesh.fsdp
            )
            yield flags, replace(config, mesh=MeshConfig(tensor=tensor)), count
        count *= 2


def _row(name: str, rollout: int, update: int) -> str:
    return f"{name:16}{rollout / 2**30:9.2f}{update / 2**30:9.2f}"
