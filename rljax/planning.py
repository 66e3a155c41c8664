"""`rljax plan`: whether a config fits some accelerators, with no weights and no such hardware."""

from collections.abc import Iterator
from dataclasses import replace

import jax

from rljax import hardware, sharding
from rljax.config import Config, MeshConfig
from rljax.errors import RljaxError
from rljax.models import hub
from rljax.models.architecture import Architecture, read_architecture
from rljax.models.decoder import ModelSpec
from rljax.models.model import make_spec, unsharded_warning
from rljax.training import memory

_ASSUMED_PROMPT_TOKENS = 512
_USABLE = 0.9  # The rest is for fragmentation and for the estimate's error.
_MOST_DEVICES = 4096


def plan(config: Config, accelerator: str | None, count: int | None) -> str:
    """Without an accelerator, the report is for this host's devices."""
    devices = hardware.named(accelerator) if accelerator else hardware.detect()
    if count is None:
        count = 1 if accelerator else jax.device_count()
    if count < 1:
        raise RljaxError(f"--count must be at least 1, not {count}.")
    arch = read_architecture(hub.locate(config.model.name, weights=False), config.model.yarn_factor)
    prompt = config.data.max_prompt_tokens or min(_ASSUMED_PROMPT_TOKENS, arch.context // 8)
    if prompt + config.rollout.max_new_tokens > arch.context:
        raise RljaxError(
            f"{prompt} + {config.rollout.max_new_tokens} tokens don't fit the model's context of "
            f"{arch.context}. Lower rollout.max_new_tokens or data.max_prompt_tokens, "
            "or set model.yarn_factor."
        )

    def fits(config: Config, count: int) -> bool:
        needs = memory.estimate(abstract_spec(config, arch, devices, count), config, prompt)
        return sum(needs.peak.values()) <= _USABLE * devices.memory_bytes

    spec = abstract_spec(config, arch, devices, count)
    needs = memory.estimate(spec, config, prompt)
    lines = [
        f"{config.model.name} on {spec.mesh.size} × {accelerator or jax.default_backend()}, "
        f"in {spec.dtype}",
        f"mesh: {', '.join(f'{axis} {size}' for axis, size in spec.mesh.shape.items())}; "
        f"up to {prompt} prompt and {config.rollout.max_new_tokens} new tokens\n",
        f"{'GiB per device':16}{'rollout':>9}{'update':>9}",
        *(_row(part, *(phase.get(part, 0) for phase in needs)) for part in memory.REMEDIES),
        _row("total", *(sum(phase.values()) for phase in needs)),
    ]
    lines += filter(None, [unsharded_warning(spec)])
    room = (
        f"{_USABLE:.0%} of the {devices.memory_bytes / 2**30:.1f} GiB that JAX gets on each device"
    )
    if fits(config, count):
        return "\n".join([*lines, f"\nIt fits in {room}."])
    largest = max(needs.peak, key=needs.peak.__getitem__)
    lines.append(
        f"\nIt doesn't fit in {room}.\n"
        f"The largest part is the {largest}: {memory.REMEDIES[largest]}."
    )
    options = {
        flags: fits(changed, n) for flags, changed, n in _changes(config, arch, spec.mesh.size)
    }
    working = [flags for flags, works in options.items() if works]
    larger = [flags for flags in working if "--count" in flags]
    lines += [f"It would fit with {flags}" for flags in working if flags not in larger[1:]]
    return "\n".join(lines)


def abstract_spec(
    config: Config, arch: Architecture, devices: hardware.Hardware, count: int
) -> ModelSpec:
    mesh = sharding.abstract_mesh(count, config.mesh.data, config.mesh.fsdp, config.mesh.tensor)
    spec = make_spec(arch, arch.vocab_size, mesh, config.model.dtype, devices)
    return replace(spec, lora=config.lora)


def _changes(config: Config, arch: Architecture, count: int) -> Iterator[tuple[str, Config, int]]:
    """Flags worth trying, with the config and the number of devices that they give."""
    if not config.lora.rank:
        yield "--config.lora.rank=16", replace(config, lora=replace(config.lora, rank=16)), count
    while count <= _MOST_DEVICES:
        for tensor in (
            n for n in range(1, arch.kv_heads + 1) if count % n == arch.kv_heads % n == 0
        ):
            flags = f"--count={count} --config.mesh.tensor={tensor}"
            flags += " --config.mesh.data=0 --config.mesh.fsdp=0" * bool(
                config.mesh.data or config.mesh.fsdp
            )
            yield flags, replace(config, mesh=MeshConfig(tensor=tensor)), count
        count *= 2


def _row(name: str, rollout: int, update: int) -> str:
    return f"{name:16}{rollout / 2**30:9.2f}{update / 2**30:9.2f}"
