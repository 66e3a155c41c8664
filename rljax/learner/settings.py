"""All that decides an update, apart from the model and the responses."""

import abc
from dataclasses import dataclass

from rljax.config.fields import LearnerConfig, LossConfig, OptimizerConfig
from rljax.devices import sharding
from rljax.learner import packing
from rljax.learner.objective import Objective, ValueObjective
from rljax.learner.optimizer import Optimizer
from rljax.learner.surrogate import Surrogate
from rljax.models.spec import ModelSpec

AnyObjective = Objective | ValueObjective


@dataclass(frozen=True)
class Settings(abc.ABC):
    optimizer: Optimizer
    updates: OptimizerConfig
    rows: LearnerConfig
    max_new_tokens: int
    steps: int  # Over which the learning rate decays.
    idle_steps: int  # Before the first update. The rate's warm-up waits for them.

    @abc.abstractmethod
    def objective(self, spec: ModelSpec, width: int, row_length: int) -> AnyObjective: ...

    @property
    def aggregation(self) -> str:
        return "token"

    @property
    def needs_reference(self) -> bool:
        return False

    @property
    def needs_zero_advantages(self) -> bool:
        return True

    @property
    def scores_first(self) -> bool:
        """Whether π_old takes a pass of its own."""
        return False

    def row_shapes(self, spec: ModelSpec, longest_sequence: int) -> packing.RowShapes:
        devices = spec.hardware
        shortest = self.rows.micro_batch_tokens or devices.micro_batch_tokens
        lengths = packing.row_lengths(shortest, longest_sequence - 1, devices.row_unit)
        return packing.RowShapes(
            lengths,
            sharding.shard_count(spec.mesh, "batch"),
            [x for x in devices.short_rows if x < lengths[-1] and x not in lengths],
            spec.shares_prompts,
            # A long row costs a token no more, unless it brings recomputation or Splash's mask.
            one_length=spec.shares_prompts and not devices.remat_from_tokens,
        )

    def remats(self, spec: ModelSpec, row_length: int) -> bool:
        by_length = row_length >= spec.hardware.remat_from_tokens
        return by_length if self.rows.remat is None else self.rows.remat


@dataclass(frozen=True)
class UpdateSettings(Settings):
    """A policy's."""

    surrogate: Surrogate
    loss: LossConfig
    temperature: float

    def objective(self, spec: ModelSpec, width: int, row_length: int) -> Objective:
        remat = self.remats(spec, row_length)
        return Objective(spec, self.loss, self.surrogate, self.temperature, width, remat)

    @property
    def aggregation(self) -> str:
        return self.loss.aggregation

    @property
    def needs_reference(self) -> bool:
        return bool(self.loss.kl_weight) or "ref_logprobs" in self.surrogate.names

    @property
    def needs_zero_advantages(self) -> bool:
        other_terms = self.loss.kl_weight or self.loss.entropy_weight
        return bool(other_terms) or not self.surrogate.skips_zero_advantages

    @property
    def scores_first(self) -> bool:
        """A step's only update has π_old for nothing, and so has one that takes the sampler's."""
        is_read = "old_logprobs" in self.surrogate.names or self.loss.importance_cap is not None
        is_read = is_read and self.loss.old_logprobs == "learner"
        return is_read and self.updates.minibatches * self.updates.epochs > 1


@dataclass(frozen=True)
class ValueSettings(Settings):
    """A critic's."""

    clip: float | None

    def objective(self, spec: ModelSpec, width: int, row_length: int) -> ValueObjective:
        return ValueObjective(spec, self.clip, self.remats(spec, row_length))
