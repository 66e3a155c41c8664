"""Builds a config's Sampler and Learners. Training, evaluation and `rljax plan` all use this.

Nothing here reads weights or allocates device memory, so it also works on an abstract mesh.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from types import MappingProxyType
from typing import Any, NamedTuple

import jax
from jax.sharding import Mesh

from rljax.algorithms.loading import PluginLoader
from rljax.checkpoints.model_source import ModelSource
from rljax.config.fields import Config
from rljax.devices import hardware, hosts, sharding
from rljax.errors import RljaxError
from rljax.learner import memory
from rljax.learner.critic_and_teacher import AuxiliaryLearner, AuxiliaryModel, Critic, Teacher
from rljax.learner.learner import Learner
from rljax.models.spec import ModelSpec
from rljax.rollout.ahead import abstract_copy, weight_copies
from rljax.rollout.recorder import Detokenize
from rljax.rollout.sampler import ReservedMemory, Sampler, StatefulSchedule, weight_bytes

# With no learner, weights that take more of a device's memory than this aren't copied for decoding.
_MOST_COPIED_SHARE = 1 / 3


class Learners(NamedTuple):
    """The policy's learner, and those of the models that read its responses."""

    policy: Learner
    critic: Critic | None = None
    teacher: Teacher | None = None

    @property
    def auxiliary(self) -> list[AuxiliaryLearner]:
        return [learner for learner in (self.critic, self.teacher) if learner]

    @property
    def all(self) -> list[Learner]:
        return [self.policy, *self.auxiliary]


class MemoryNeeds(NamedTuple):
    """The bytes on each device, by part, in the two phases, which may have separate devices."""

    rollout: dict[str, int]
    update: dict[str, int]

    @property
    def peak(self) -> dict[str, int]:
        return max(self, key=lambda parts: sum(parts.values()))


def spec_on_devices(
    model: ModelSource, warn: Callable[[str], None], devices: Sequence[Any] = ()
) -> ModelSpec:
    """Returns a model's spec on the mesh that its config asks for. Every host must call it.

    Args:
        devices: those that the mesh may use, by default all.
    """
    axes = model.settings.mesh
    return model.spec(sharding.make_mesh(axes.data, axes.fsdp, axes.tensor, devices=devices), warn)


def split_devices(config: Config) -> tuple[list[Any], Mesh | None]:
    """Returns the devices that train, and the sampler's mesh if it has devices of its own."""
    if not config.rollout.devices or config.data.supervised:
        return jax.devices(), None
    training, sampling = sharding.split_devices(config.rollout.devices)
    try:
        sharding.axis_sizes(len(training), config.mesh.data, config.mesh.fsdp, config.mesh.tensor)
    except RljaxError as error:
        raise RljaxError(f"rollout.devices takes {len(sampling)} to sample. {error}") from error
    return training, sharding.make_mesh(devices=sampling)


def grader_bytes() -> int:
    """Returns the bytes that local judges and reward models hold on each device, on any host."""
    return max(hosts.all_gather(sum(hardware.reserved_bytes.values())))


def build_learners(
    spec: ModelSpec,
    config: Config,
    plugins: PluginLoader,
    longest_prompt: int,
    auxiliary_models: Mapping[str, AuxiliaryModel] = MappingProxyType({}),
    grader_bytes: int = 0,
) -> Learners:
    """Returns learners whose micro-batches fit beside the `grader_bytes` on each device."""
    spec = _with_rope_for(spec, config, longest_prompt).for_training(config.lora)
    has_own_sampler = not (config.data.supervised or config.rollout.engine)
    if spec.arch.experts and config.learner.router_replay and has_own_sampler:
        spec = replace(spec, replays_router=True)
    optimizer = plugins.optimizer
    policy = Learner.for_policy(spec, config, plugins.policy_loss, optimizer, longest_prompt)
    policy.keeps_reference = plugins.advantage_reads_reference
    critic = auxiliary_models.get("critic")
    teacher = auxiliary_models.get("teacher")
    learners = Learners(
        policy,
        Critic(critic, policy) if critic else None,
        Teacher(teacher, policy) if teacher else None,
    )
    other_bytes = grader_bytes
    if not config.rollout.devices:
        other_bytes += _copied_weight_bytes(learners, policy.spec)
    micro_batch_tokens = memory.choose_micro_batch_tokens(learners.all, other_bytes)
    for learner in learners.all:
        learner.micro_batch_tokens = micro_batch_tokens
    return learners


def build_sampler(
    spec: ModelSpec,
    config: Config,
    longest_prompt: int,
    *,
    learners: Learners | None = None,
    mesh: Mesh | None = None,
    schedule: StatefulSchedule | None = None,
    end_tokens: tuple[int, ...] = (0,),
    detokenize: Detokenize | None = None,
    grader_bytes: int = 0,
    given_dtype: str = "float32",
) -> Sampler:
    """Returns a sampler whose KV cache takes the memory that the learners and graders leave.

    Args:
        mesh: of the devices that only sample, if the learners' don't.
        given_dtype: of the matrices that it will be given, if there are no learners.
    """
    params_mesh = None
    uses_given_weights = False
    if learners:
        spec = learners.policy.spec
        if mesh:
            params_mesh = spec.mesh
            spec = replace(spec, mesh=mesh)
        reserved = reserved_memory(learners, spec, grader_bytes)
    else:
        spec = _with_rope_for(spec, config, longest_prompt)
        given_bytes = weight_bytes(spec, given_dtype)
        reserved = ReservedMemory(given_bytes + grader_bytes)
        # A copy that is laid out for decoding is faster, so one is made wherever it fits.
        is_large = given_bytes > _MOST_COPIED_SHARE * spec.hardware.memory_bytes
        uses_given_weights = given_dtype == spec.dtype and is_large
    return Sampler(
        spec,
        config.rollout,
        longest_prompt=longest_prompt,
        end_tokens=end_tokens,
        params_mesh=params_mesh,
        seed=config.seed,
        schedule=schedule,
        detokenize=detokenize,
        reserved=reserved,
        is_multi_turn=config.is_multi_turn,
        model_name=config.model.name,
        is_cast=uses_given_weights,
    )


def reserved_memory(
    learners: Learners, sampler_spec: ModelSpec, grader_bytes: int
) -> ReservedMemory:
    """Returns what a sampler's KV cache must leave free on its devices."""
    held_bytes = grader_bytes + _copied_weight_bytes(learners, sampler_spec)
    if learners.policy.config.rollout.devices:
        return ReservedMemory(always=held_bytes, during_update=held_bytes)
    parts = memory.update_bytes(learners.all)
    return ReservedMemory(
        always=parts["weights"] + parts["optimizer"] + held_bytes,
        during_update=sum(parts.values()) + held_bytes,
    )


def memory_needs(sampler: Sampler, learners: Learners) -> MemoryNeeds:
    """Estimates the worst case: a full KV cache, and a response that reaches the length limit."""
    update = memory.update_bytes(learners.all)
    capacity = sampler.capacity()
    cache_bytes = capacity.cache_bytes(capacity.pages)
    kept_cache_bytes = cache_bytes if sampler.config.keeps_cache else 0
    copied_bytes = _copied_weight_bytes(learners, sampler.spec)
    rollout = {
        "weights": copied_bytes + capacity.placement.copied_bytes,
        "optimizer": 0,
        # An evaluation allocates a second KV cache, beside any that the schedule keeps.
        "cache": cache_bytes + kept_cache_bytes,
        "activations": capacity.working_bytes,
    }
    if not sampler.shares_devices:
        return MemoryNeeds(rollout, update | {"cache": 0})
    rollout["weights"] += update["weights"]
    rollout["optimizer"] = update["optimizer"]
    update["weights"] += copied_bytes
    return MemoryNeeds(rollout, update | {"cache": kept_cache_bytes})


def _copied_weight_bytes(learners: Learners, sampler_spec: ModelSpec) -> int:
    """Returns the bytes on each of a sampler's devices of its own copies of the weights."""
    config = learners.policy.config.rollout
    copy = abstract_copy(sampler_spec, shares_devices=not config.devices)
    return weight_copies(config) * sharding.device_bytes(copy)


def _with_rope_for(spec: ModelSpec, config: Config, longest_prompt: int) -> ModelSpec:
    """Under LongRoPE, the longest sequence decides which factors apply."""
    arch = spec.arch.for_length(longest_prompt + config.rollout.max_new_tokens)
    return replace(spec, arch=arch)
