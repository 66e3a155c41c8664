"""The real engine, scheduler and learner, over random weights and responses of forced lengths."""

import itertools
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import numpy as np

from rljax.algorithms.loading import PluginLoader
from rljax.assembly import build_learners
from rljax.config.fields import Config, RolloutConfig
from rljax.devices import sharding
from rljax.learner.learner import Learner
from rljax.learner.targets import TrainingTargets
from rljax.models import rope
from rljax.models.architecture import Architecture
from rljax.models.decoder import constrain_params
from rljax.models.kernels import checks
from rljax.models.spec import ModelSpec, check_kernels, make_spec
from rljax.models.weights import Params, abstract_params
from rljax.rollout.capacity import Capacity
from rljax.rollout.engine import Engine
from rljax.rollout.interfaces import Decoded, EngineInterface, RequestId
from rljax.rollout.sampling import SamplingParams
from rljax.rollout.scheduler import Scheduler
from rljax.trajectories import Group, Prompt, Tokens

# Ends responses at lengths chosen beforehand, since a random model has no lengths of its own.

LengthOf = Callable[[RequestId], int]


def long_tailed(log_median: float, shortest: int, longest: int, seed: int) -> LengthOf:
    """A prompt draws μ ~ N(log_median, 0.65), and each response exp(N(μ, 0.5)), clipped."""

    def length_of(identity: RequestId) -> int:
        mu = np.random.default_rng([seed, 0, identity[0]]).normal(log_median, 0.65)
        length = np.exp(np.random.default_rng([seed, 1, *identity]).normal(mu, 0.5))
        return int(np.clip(length, shortest, longest))

    return length_of


class ForcedLengths:
    """Ends another sampler's responses at the chosen lengths, and records the slots in use."""

    def __init__(self, inner: EngineInterface, length_of: LengthOf) -> None:
        self._inner, self._length_of = inner, length_of
        self._left = np.zeros(inner.slots, int)
        self.slots, self.ahead = inner.slots, inner.ahead
        self.stop, self.preemption_candidates, self.dispatch = (
            inner.stop,
            inner.preemption_candidates,
            inner.dispatch,
        )
        self.park, self.free_parked = inner.park, inner.free_parked
        self.prefilled_tokens = 0
        self.dispatches: list[tuple[int, int]] = []  # Each one's decode steps and tokens.

    def start(
        self, slot: int, identity: RequestId, prompt: Tokens, so_far: Tokens, max_tokens: int
    ) -> int | None:
        self._left[slot] = left = self._length_of(identity) - len(so_far)
        prefilled = self._inner.start(slot, identity, prompt, so_far, min(max_tokens, left))
        self.prefilled_tokens += prefilled or 0
        return prefilled

    def collect(self) -> Decoded:
        decoded = self._inner.collect()
        if len(decoded.slots):
            self.dispatches.append((decoded.counts.max(), decoded.counts.sum()))
        self._left[decoded.slots] -= decoded.counts
        return decoded._replace(ended=decoded.ended | (self._left[decoded.slots] == 0))


# The real engine, scheduler and learner, over random weights and responses of forced lengths.


def architecture(
    *,
    width: int,
    mlp: int,
    heads: int,
    kv_heads: int,
    head_dim: int,
    vocab: int = 256,
    layers: int = 1,
    qk_norm: bool = False,
) -> Architecture:
    """A model like Llama, with a tied head."""
    return Architecture(
        vocab_size=vocab,
        width=width,
        mlp_width=mlp,
        layers=layers,
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        context=2**15,
        norm_eps=1e-6,
        rope=rope.from_parameters({"rope_theta": 1e6}, head_dim),
        tied_head=True,
        qk_norm=qk_norm,
    )


def spec_for(**sizes: Any) -> ModelSpec:
    """Returns that `architecture` on the first device, in its usual precision."""
    arch = architecture(**sizes)
    return check_kernels(make_spec(arch, arch.vocab_size, sharding.make_mesh(1, 1)), print)


def failed_kernels(spec: ModelSpec) -> list[str]:
    """Names the kernels that failed at start-up, and were replaced by their portable versions."""
    wanted = make_spec(spec.arch, spec.vocab_limit, spec.mesh, devices=spec.hardware).kernels
    return [
        checks.OPERATION_NAMES[operation]
        for operation in checks.operations_with_kernels(wanted, spec.arch)
        if getattr(spec.kernels, operation) == "portable"
    ]


def describe_kernels(spec: ModelSpec) -> str:
    failed = failed_kernels(spec)
    if failed:
        return f"WITHOUT the kernel for {' and '.join(failed)}, which failed"
    return f"with the {spec.hardware.kernels} kernels"


@partial(jax.jit, static_argnums=0)
def random_params(spec: ModelSpec) -> Params:
    params = {}
    for index, (name, x) in enumerate(abstract_params(spec.trained, spec.mesh).items()):
        noise = 0.02 * jax.random.normal(jax.random.key(index), x.shape, x.dtype)
        params[name] = noise + name.endswith("_norm")
    return constrain_params(spec, params)


class Rollouts:
    def __init__(
        self,
        spec: ModelSpec,
        config: RolloutConfig,
        prompt_tokens: int,
        length_of: LengthOf,
        capacity: Capacity | None = None,
    ) -> None:
        slots, longest = config.prompts * config.group_size, prompt_tokens + config.max_new_tokens
        held = sharding.device_bytes(abstract_params(spec.trained, spec.mesh))
        capacity = capacity or Capacity(
            spec, SamplingParams(), (), slots=slots, max_length=longest, held_bytes=held
        )
        rng, self._prompts = np.random.default_rng(0), config.prompts
        prompts = (
            Prompt(0, 0, rng.integers(0, spec.vocab_limit, prompt_tokens).tolist())
            for _ in itertools.count()
        )
        self._sampler = Engine(capacity, (0,))
        forced = ForcedLengths(self._sampler, length_of)
        self._scheduler = Scheduler(config, forced, lambda *_: next(prompts))

    def warm_up(self, params: Params) -> None:
        self._sampler.load(params)
        self._sampler.warm_up(self._sampler.capacity.max_length)
        self._sampler.unload()

    def take(self, params: Params) -> list[Group]:
        """One step's groups, with the weights loaded and unloaded as the loop does it."""
        self._sampler.load(params)
        groups = self._scheduler.next_batch(self._prompts)
        self._scheduler.advance()
        self._sampler.unload()
        return groups


def learner_for(spec: ModelSpec, params: Params, prompt_tokens: int, new_tokens: int) -> Learner:
    """Returns a learner of the default recipe, with room for sequences of these lengths."""
    config = Config(rollout=RolloutConfig(max_new_tokens=new_tokens))
    learner = build_learners(spec, config, PluginLoader(config, print), prompt_tokens).policy
    learner.load(params)
    return learner


def update(learner: Learner, groups: list[Group]) -> None:
    """Every response has a gradient."""
    advantages = np.random.default_rng(0).normal(size=(len(groups), len(groups[0].responses)))
    everyone = np.ones(advantages.shape, bool)
    learner.update(groups, TrainingTargets(advantages, everyone, everyone))
