"""A model with the sizes of its work, from which its engine's sizes and its memory follow."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from types import MappingProxyType

from rljax import buckets
from rljax.checkpoints.model_source import ModelSource
from rljax.config import validation
from rljax.config.fields import Config, RolloutConfig
from rljax.devices import hardware, hosts, sharding
from rljax.learner import companions, memory
from rljax.learner.companions import Companion
from rljax.learner.settings import UpdateSettings
from rljax.models.spec import ModelSpec, warnings_of
from rljax.models.weights import abstract_params
from rljax.rollout.capacity import Capacity
from rljax.rollout.sampling import SamplingParams

_SHORTEST_RUNG = 64  # Sizes that aren't known beforehand double from here, so few are compiled.


@dataclass(frozen=True)
class Job:
    spec: ModelSpec
    rollout: RolloutConfig
    longest_prompt: int
    longest_response: int
    update: UpdateSettings | None = None  # None if it only samples.
    end_tokens: tuple[int, ...] = (0,)
    claimed_bytes: int = 0  # By the graders, on each device.
    companions: tuple[Companion, ...] = ()
    has_turns: bool = False

    @classmethod
    def of(
        cls,
        spec: ModelSpec,
        config: Config,
        longest_prompt: int,
        update: UpdateSettings | None,
        others: Sequence[Companion] = (),
    ) -> "Job":
        longest = config.rollout.max_new_tokens
        spec = replace(spec, arch=spec.arch.for_length(longest_prompt + longest))
        # Only training has adapters. Elsewhere they are merged into the weights.
        spec = replace(spec, lora=config.lora) if update else spec
        sized = tuple(each.beside(spec, longest_prompt + longest) for each in others)
        return cls(
            spec,
            config.rollout,
            longest_prompt,
            longest,
            update,
            companions=sized,
            has_turns=config.has_turns,
        )

    def holding(self, prompt: int, response: int) -> "Job":
        """The same, or a larger one if that is what these lengths need."""
        spec = replace(self.spec, arch=self.spec.arch.for_length(prompt + response))
        sized = tuple(each.beside(spec, prompt + response) for each in self.companions)
        response = max(response, self.longest_response)
        fits = prompt <= self.longest_prompt
        prompt = (
            self.longest_prompt if fits else buckets.round_up_by_doubling(_SHORTEST_RUNG, prompt)
        )
        job = replace(
            self, spec=spec, longest_prompt=prompt, longest_response=response, companions=sized
        )
        return self if job == self else job

    @staticmethod
    def sampling(rollout: RolloutConfig) -> SamplingParams:
        return SamplingParams(rollout.temperature, rollout.top_k, rollout.top_p)

    def capacity(self, rollout: RolloutConfig | None = None) -> Capacity:
        """Of an engine that samples as `rollout` says, in the memory that the job leaves free."""
        own, spec, update = self.rollout, self.spec, self._update_bytes()
        keeps = bool(self.update) and own.keeps_cache
        usable = hardware.USABLE_SHARE * spec.hardware.memory_bytes - self.claimed_bytes
        has_limit = keeps and not spec.hardware.is_cpu
        return Capacity(
            spec,
            self.sampling(rollout or own),
            self.end_tokens,
            slots=own.slots or own.prompts * own.group_size,
            parked=own.prompts * own.group_size * self.has_turns,
            max_length=self.longest_prompt + self.longest_response,
            cache_tokens=own.cache_tokens,
            held_bytes=update["weights"] + update["optimizer"] + self.claimed_bytes,
            most_cache_bytes=usable - sum(update.values()) if has_limit else math.inf,
            caches=1 + keeps,
            is_cast=bool(spec.lora.rank),
        )

    def needs(self) -> memory.Needs:
        """The worst case: a full cache, and a response that reaches the length limit."""
        update, capacity, keeps = self._update_bytes(), self.capacity(), self.rollout.keeps_cache
        pool = capacity.cache_bytes(capacity.pages)
        rollout = {
            "weights": update["weights"] + capacity.placement.copied_bytes,
            "optimizer": update["optimizer"],
            "cache": pool * (1 + keeps),
            "activations": capacity.working_bytes,
        }
        return memory.Needs(rollout, update | {"cache": pool * keeps})

    def _update_bytes(self) -> dict[str, int]:
        if self.update:
            return memory.of_update(self.spec, self.update, self.longest_prompt, self.companions)
        weights = abstract_params(self.spec.weights, self.spec.mesh)
        return {"weights": sharding.device_bytes(weights), "optimizer": 0}


def open_job(
    config: Config,
    model: ModelSource,
    longest_prompt: int,
    update: UpdateSettings | None,
    warn: Callable[[str], None],
    resumed: Mapping[str, ModelSource] = MappingProxyType({}),
) -> Job:
    """On the devices that are here. Every host must call it."""
    mesh = sharding.make_mesh(config.mesh.data, config.mesh.fsdp, config.mesh.tensor)
    spec_of = functools.partial(model.spec, mesh, warn)
    spec = spec_of()
    others = companions.find(config, model, update, spec_of, resumed) if update else ()
    job = Job.of(spec, config, longest_prompt, update, others)
    claimed = max(hosts.share(sum(hardware.claims.values())))
    job = replace(job, end_tokens=model.tokenizer.end_tokens, claimed_bytes=claimed)
    if update:
        update.optimizer.check(job.spec)
    for warning in (
        [*validation.unused_field_warnings(config)] * bool(update)
        + warnings_of(job.spec)
        + job.capacity().warnings
    ):
        warn(warning)
    return job
