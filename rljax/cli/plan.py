"""`rljax plan`: whether a config fits some accelerators, worked out without its weights.

For asynchronous rollouts it also suggests how many of the devices should sample: `_suggest_split`.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import jax

from rljax import assembly, buckets
from rljax.algorithms.loading import PluginLoader
from rljax.assembly import Learners
from rljax.checkpoints.model_source import open_for_training
from rljax.cli import plan_compile
from rljax.config.fields import Config, LoraConfig, MeshConfig
from rljax.config.validation import unused_field_warnings
from rljax.devices import hardware, process, sharding
from rljax.devices.hardware import USABLE_SHARE
from rljax.errors import RljaxError
from rljax.learner.critic_and_teacher import open_auxiliary_models
from rljax.learner.memory import REMEDIES
from rljax.models import hub, lora
from rljax.models.architecture import Architecture
from rljax.models.layout import weight_table
from rljax.models.spec import ModelSpec, make_spec, spec_warnings
from rljax.models.weights import abstract_params
from rljax.rollout.sampler import Sampler
from rljax.tasks.prompts import prompt_limit

_ASSUMED_PROMPT_TOKENS = 512
_MOST_DEVICES = 4096
_QUANTIZATIONS: list[Any] = [None, "int8", "int4"]  # From the most exact to the smallest.
_SUGGESTED_RANK = 16
_MOST_SLOTS_PER_FULL_RESPONSE = 16  # Past this, most slots wait for room in the KV cache.

# For `_suggest_split`.
# Peak FLOP/s in the compute dtype ÷ bytes/s of memory, from the makers' data sheets.
_FLOPS_PER_BYTE = {
    **{"t4": 203, "l4": 403, "a100-40": 201, "a100-80": 153, "h100": 295, "h200": 206},
    **{"v4": 229, "v5e": 240, "v5p": 166, "v6e": 560},
}
_USUAL_FLOPS_PER_BYTE = 250
# The shares of those peaks that each side is assumed to reach.
_BANDWIDTH_SHARE = 0.7
_ARITHMETIC_SHARE = 0.4
_FLOPS_PER_WEIGHT_TRAINED = 8  # For each token: a forward pass, its recomputation, and a backward.
_FLOPS_PER_WEIGHT_SCORED = 2
_MOST_SPLITS_TRIED = 16
_TPUS_PER_HOST = 4
_GPUS_PER_HOST = 8

# Takes a value of `rollout.devices`, and returns the run's two sides, or None if they don't fit.
BuildSplit = Callable[[int], tuple[Sampler, Learners] | None]


def plan(
    config: Config,
    accelerator: str | None,
    count: int | None,
    *,
    compiles: bool = False,
    hlo: Path | None = None,
) -> Iterator[str]:
    """Yields the text to print, as each part is ready. By default it plans for this host."""
    if hlo and not compiles:
        raise RljaxError("--hlo writes the compiled programs. Add --compile.")
    process.ask_for_gpu_share()
    kind, count = _kind_and_count(accelerator, count)
    devices = hardware.of_accelerator(kind) if kind else hardware.detect()
    warnings: list[str] = []
    model, _ = open_for_training(config, None, warnings.append)
    arch = model.arch
    config = model.settings
    prompt_tokens = config.data.max_prompt_tokens or min(_ASSUMED_PROMPT_TOKENS, arch.context // 8)
    prompt_limit(arch, prompt_tokens, config.rollout.max_new_tokens)
    if config.lora.init_from:
        _check_starting_adapter(config.lora, arch)

    if config.data.supervised:  # Nothing samples, so every device trains.
        config = _with_sampling_devices(config, 0)
    spec = abstract_spec(config, arch, devices, count)
    target_spec = plan_compile.spec_on_target_mesh(spec, kind) if compiles else None
    plugins = PluginLoader(config, warnings.append)
    if not config.data.supervised:  # It may need a reference model, and give the loss columns.
        plugins.estimator(dimensions=_reward_count(config))
    opened_sources: dict[str, Any] = {}  # So that each variant of the config needn't open them.

    def build(spec: ModelSpec, config: Config) -> tuple[Sampler, Learners]:
        def spec_for(other_arch: Architecture) -> ModelSpec:
            total = spec.mesh.size + config.rollout.devices
            return abstract_spec(config, other_arch, devices, total)

        auxiliary_models = open_auxiliary_models(config, model, spec_for, opened_sources)
        for role, auxiliary in auxiliary_models.items():
            opened_sources[role] = auxiliary.source
        learners = assembly.build_learners(spec, config, plugins, prompt_tokens, auxiliary_models)
        mesh = plan_compile.sampling_mesh(spec, config.rollout.devices, kind)
        sampler = assembly.build_sampler(spec, config, prompt_tokens, learners=learners, mesh=mesh)
        return sampler, learners

    def build_if_fits(config: Config, count: int) -> tuple[Sampler, Learners] | None:
        sides = build(abstract_spec(config, arch, devices, count), config)
        peak_bytes = sum(assembly.memory_needs(*sides).peak.values())
        return sides if peak_bytes <= USABLE_SHARE * spec.hardware.memory_bytes else None

    def build_split(sampling: int) -> tuple[Sampler, Learners] | None:
        mesh = MeshConfig(tensor=config.mesh.tensor)
        if (count - sampling) % mesh.tensor:
            return None
        return build_if_fits(_with_sampling_devices(replace(config, mesh=mesh), sampling), count)

    plugins.check_optimizer(spec.for_training(config.lora))
    sampler, learners = build(spec, config)
    needs = assembly.memory_needs(sampler, learners)
    used_count = spec.mesh.size + config.rollout.devices
    lines = [
        f"{config.model.name} on {used_count} × {kind or devices.platform}, "
        f"in {_precision(learners.policy.spec)}",
        f"mesh: {', '.join(f'{axis} {size}' for axis, size in spec.mesh.shape.items())}; "
        f"up to {prompt_tokens} prompt and {config.rollout.max_new_tokens} new tokens",
    ]
    for learner in learners.auxiliary:
        origin = learner.source.name if learner.source else "from the policy"
        quantized = f", with {learner.spec.quantize} weights" if learner.spec.quantize else ""
        lines.append(f"{learner.role}: {origin}{quantized}")
    lines.append(_describe_micro_batches(learners))
    lines += _describe_rollouts(sampler)
    lines += _memory_table(needs)
    lines += [*unused_field_warnings(model.settings), *spec_warnings(spec), *warnings]
    lines += _verdict(config, learners, needs, build_if_fits)
    lines += _caveats(config, spec)
    may_split = config.rollout.asynchronous or config.rollout.devices
    if count > 1 and may_split and not config.data.supervised:
        lines += _suggest_split(config, build_split, count, kind, devices.platform)
    yield "\n".join(lines)
    if target_spec:
        yield from plan_compile.report(*build(target_spec, config), hlo)


def abstract_spec(
    config: Config, arch: Architecture, devices: hardware.Hardware, count: int
) -> ModelSpec:
    """Returns a model's spec on those of `count` such devices that train. They needn't be here."""
    sharding.check_split(config.rollout.devices, count, config.hosts.count)
    count -= config.rollout.devices
    sizes = sharding.axis_sizes(count, config.mesh.data, config.mesh.fsdp, config.mesh.tensor)
    mesh = sharding.abstract_mesh(sizes)
    return make_spec(arch, arch.vocab_size, mesh, config.model, devices, config.rollout.cache_dtype)


def _check_starting_adapter(config: LoraConfig, arch: Architecture) -> None:
    """Refuses a `lora.init_from` that isn't an adapter of this model's sizes and `lora.rank`."""
    # The small files come first, so that a whole model is refused before its weights download.
    hub.check_is_adapter(config.init_from, hub.locate(config.init_from, weights=False))
    adapters = lora.read_peft_adapter(hub.locate(config.init_from, weights=True), arch)
    lora.check_rank_suffices(adapters, config)


def _with_sampling_devices(config: Config, count: int) -> Config:
    return replace(config, rollout=replace(config.rollout, devices=count))


def _reward_count(config: Config) -> int:
    """Counts the dimensions of a run's rewards, without loading the rewards or their models."""
    names: set[str] = set()
    for entries in [task.get("rewards", "") for task in config.tasks] or [config.rewards]:
        if isinstance(entries, str):
            entries = entries.split(",")
        names.update(map(str, entries) if isinstance(entries, Iterable) else [str(entries)])
    return len(names) + (1 if config.advantage.overlong_share else 0)


def _kind_and_count(accelerator: str | None, count: int | None) -> tuple[str | None, int]:
    """Reads --accelerator and --count. A TPU slice's name, such as v5e-8, has a count in it."""
    kind, count_in_name = (
        hardware.parse_accelerator_name(accelerator) if accelerator else (None, None)
    )
    if count is None:
        return kind, count_in_name or (1 if kind else jax.device_count())
    if count < 1:
        raise RljaxError(f"--count must be at least 1, not {count}.")
    if count_in_name not in (None, count):
        raise RljaxError(
            f"{accelerator} has {count_in_name} devices, but --count is {count}. Leave out "
            f"--count, or write --accelerator={kind}."
        )
    return kind, count


def _precision(spec: ModelSpec) -> str:
    parts = [spec.dtype]
    if spec.quantize:
        parts.append(f"with {spec.quantize} weights")
    if spec.kernels.int8_cache:
        parts.append("with an int8 KV cache")
    return ", ".join(parts)


def _describe_micro_batches(learners: Learners) -> str:
    lengths = learners.policy.row_shapes_for([]).lengths
    longest = f", or up to {lengths[-1]:,} for a long response" if len(lengths) > 1 else ""
    return f"micro-batches: {lengths[0]:,} tokens on each device{longest}"


def _describe_rollouts(sampler: Sampler) -> Iterator[str]:
    capacity = sampler.capacity()
    device_count = sampler.spec.mesh.size
    if not sampler.shares_devices:
        yield f"rollouts: on {device_count} device(s) of their own, beside the mesh"
    if device_count > 1:
        split = device_count // capacity.spec.mesh.shape["data"]
        layout = f"split over {split} devices" if split > 1 else "whole on each device"
        yield f"rollouts: the weights are {layout}"
    yield from capacity.warnings
    full_responses = min(capacity.full_sequences, capacity.slots)
    noun = "response" if full_responses == 1 else "responses"
    yield (
        f"cache: {capacity.cache_tokens:,} tokens, which hold {full_responses:,} "
        f"{noun} of full length, for {capacity.slots:,} slots"
    )
    will_preempt_often = full_responses * _MOST_SLOTS_PER_FULL_RESPONSE < capacity.slots
    if will_preempt_often and not sampler.config.cache_tokens:
        advice = "Use" if sampler.config.cache_dtype else "Set rollout.cache_dtype to int8, or use"
        yield f"Most slots will wait for room while responses are long. {advice} more devices."


def _memory_table(needs: assembly.MemoryNeeds) -> Iterator[str]:
    def row(name: str, rollout_bytes: int, update_bytes: int) -> str:
        return f"{name:16}{rollout_bytes / 2**30:9.2f}{update_bytes / 2**30:9.2f}"

    yield f"\n{'GiB per device':16}{'rollout':>9}{'update':>9}"
    for part in REMEDIES:
        yield row(part, needs.rollout.get(part, 0), needs.update.get(part, 0))
    yield row("total", sum(needs.rollout.values()), sum(needs.update.values()))


def _verdict(
    config: Config,
    learners: Learners,
    needs: assembly.MemoryNeeds,
    fits: Callable[[Config, int], object],
) -> Iterator[str]:
    """Says whether the run fits, and if not, which flags would make it."""
    spec = learners.policy.spec
    gib = spec.hardware.memory_bytes / 2**30
    room = f"{USABLE_SHARE:.0%} of the {gib:.1f} GiB that JAX gets on each device"
    present_count = spec.mesh.size + config.rollout.devices
    if fits(config, present_count):
        yield f"\nIt fits in {room}."
        return
    largest = max(needs.peak, key=needs.peak.__getitem__)
    yield f"\nIt doesn't fit in {room}."
    yield f"The largest part is the {largest}: {REMEDIES[largest]}."
    for changed, flags in _smaller_configs(config):
        if fits(changed, present_count):
            yield f"It would fit with {flags}"
            break

    kv_heads = math.gcd(*(learner.spec.arch.kv_head_groups for learner in learners.all))
    for mesh_size, tensor in _larger_meshes(spec.mesh.size, kv_heads):
        sampling = config.rollout.devices * mesh_size // spec.mesh.size  # Both sides grow.
        larger = _with_sampling_devices(replace(config, mesh=MeshConfig(tensor=tensor)), sampling)
        if fits(larger, mesh_size + sampling):
            flags = f"--count={mesh_size + sampling} --config.mesh.tensor={tensor}"
            if sampling:
                flags += f" --config.rollout.devices={sampling}"
            yield f"It would fit with {flags}{_flags_to_unset_mesh(config)}"
            return


def _flags_to_unset_mesh(config: Config) -> str:
    """Returns the flags that let the mesh follow another number of devices, if any are needed."""
    is_set = config.mesh.data or config.mesh.fsdp
    return " --config.mesh.data=0 --config.mesh.fsdp=0" if is_set else ""


def _caveats(config: Config, spec: ModelSpec) -> Iterator[str]:
    """Yields what may stop a run whose steps would fit."""
    if config.init_from or config.model.adapter:
        float32_bytes = sharding.device_bytes(abstract_params(weight_table(spec.arch), spec.mesh))
        if float32_bytes > USABLE_SHARE * spec.hardware.memory_bytes:
            yield (
                f"The model won't load, though: init_from and model.adapter need it in float32, "
                f"which takes {float32_bytes / 2**30:.1f} GiB. To go on training an adapter, set "
                "lora.init_from."
            )
    if (config.judge.model and not config.judge.url) or config.reward_model.name:
        yield "This leaves out the local judge or reward model, whose weights must fit too."


def _smaller_configs(config: Config) -> Iterator[tuple[Config, str]]:
    """Yields configs that need less memory with their flags, from the least change to the most."""
    rank = config.lora.rank
    quantize = config.model.quantize
    cache_dtype = config.rollout.cache_dtype
    weight_options = [(rank, quantize)]
    if not rank and config.teacher.name and not quantize:
        weight_options.append((0, "int8"))  # This quantizes only the teacher.
    for coarser in _QUANTIZATIONS[_QUANTIZATIONS.index(quantize) :]:
        weight_options.append((rank or _SUGGESTED_RANK, coarser))
    for new_rank, new_quantize in dict.fromkeys(weight_options):
        for new_cache_dtype in dict.fromkeys([cache_dtype, "int8"]):
            settings = {
                "lora.rank": (rank, new_rank),
                "model.quantize": (quantize, new_quantize),
                "rollout.cache_dtype": (cache_dtype, new_cache_dtype),
            }
            flags = [
                f"--config.{name}={new}" for name, (old, new) in settings.items() if new != old
            ]
            changed = replace(
                config,
                lora=replace(config.lora, rank=new_rank),
                model=replace(config.model, quantize=new_quantize),
                rollout=replace(config.rollout, cache_dtype=new_cache_dtype),
            )
            if flags:
                yield changed, " ".join(flags)


def _larger_meshes(count: int, kv_heads: int) -> Iterator[tuple[int, int]]:
    """Yields each number of devices to try, from `count` up, with each legal `mesh.tensor`."""
    while count <= _MOST_DEVICES:
        for tensor in range(1, kv_heads + 1):
            if count % tensor == 0 and kv_heads % tensor == 0:
                yield count, tensor
        count *= 2


def _suggest_split(
    config: Config, build: BuildSplit, count: int, kind: str | None, platform: str
) -> Iterator[str]:
    """Yields the split of `count` devices with the shortest step, and how sharing compares.

    Decoding is taken to be bound by memory traffic, and training by arithmetic. Only the ratio of
    the two sides' times matters, so a time is counted in the bytes that a device could read in it.
    """
    flops_per_byte = _FLOPS_PER_BYTE.get(kind or "", _USUAL_FLOPS_PER_BYTE)
    stride = buckets.round_up(math.ceil(count / _MOST_SPLITS_TRIED), config.hosts.count)
    times = {}
    for sampling in range(0, count, stride):
        if sides := build(sampling):
            sampler, learners = sides
            both = _sampling_time(sampler, learners), _training_time(learners, flops_per_byte)
            times[sampling] = max(both) if sampling else sum(both)
    shared = times.pop(0, None)
    if not times:
        yield f"\nNo split of the {count} devices fits."
        return
    best = min(times, key=times.__getitem__)
    flags = f"--config.rollout.devices={best}"
    if not config.rollout.asynchronous:  # The estimate has the two sides work at once.
        flags += " --config.rollout.asynchronous"
    yield (
        "\nBy a rough estimate, with responses of half the limit on average, the best split is "
        + flags
        + _flags_to_unset_mesh(config)
    )
    devices_per_host = _TPUS_PER_HOST if platform == "tpu" else _GPUS_PER_HOST
    if config.hosts.count == 1 and count > devices_per_host:
        yield "If the devices are on several hosts, round that to a multiple of their number."
    if shared:
        yield (
            f"A step then takes {times[best] / shared:.2f} times as long as on shared devices, "
            "without the time for scoring."
        )


def _sampling_time(sampler: Sampler, learners: Learners) -> float:
    config = sampler.config
    capacity = sampler.capacity()
    responses = config.prompts * config.group_size
    mean_length = config.max_new_tokens / 2
    mean_context = learners.policy.longest_prompt + mean_length * 2 / 3  # Long ones count longer.
    at_once = min(capacity.slots, capacity.cache_tokens / mean_context)
    steps = responses * mean_length / at_once
    if config.schedule == "sync":  # It waits for the longest response.
        steps = max(steps, config.max_new_tokens)
    weight_bytes = sharding.device_bytes(capacity.placement.abstract_weights())
    token_bytes = (capacity.cache_bytes(1) - capacity.cache_bytes(0)) / capacity.page_tokens
    cache_bytes = responses * mean_length * mean_context * token_bytes / capacity.replicas
    return (steps * weight_bytes + cache_bytes) / _BANDWIDTH_SHARE


def _training_time(learners: Learners, flops_per_byte: float) -> float:
    policy = learners.policy
    config = policy.config
    group_tokens = config.rollout.group_size * config.rollout.max_new_tokens / 2
    tokens = config.rollout.prompts * (policy.longest_prompt + group_tokens)
    flops = 0.0
    for learner in learners.all:
        per_weight = _FLOPS_PER_WEIGHT_SCORED
        if learner.trains:
            per_weight = _FLOPS_PER_WEIGHT_TRAINED * config.optimizer.epochs
        flops += tokens * per_weight * _active_weights(learner.spec.arch)
    return flops / (policy.spec.mesh.size * flops_per_byte * _ARITHMETIC_SHARE)


def _active_weights(arch: Architecture) -> float:
    """Counts the weights that multiply one token, which uses only some of any experts."""
    share = arch.experts.active / arch.experts.total if arch.experts else 1
    return sum(
        math.prod(weight.shape) * (share if "experts" in weight.axes else 1)
        for weight in weight_table(arch).values()
    )
