"""The two models that read a policy's responses: a critic, which learns, and a frozen teacher.

Each is a second `Learner` on the policy's mesh. What trains is saved in the checkpoints. Frozen
weights are read from their source again on a resume, so they must still be the same.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from rljax.checkpoints import pins
from rljax.checkpoints.model_source import ModelSource, naming_the_model, stored_critic_architecture
from rljax.config.fields import (
    Config,
    CriticConfig,
    ModelConfig,
    OptimizerConfig,
    TeacherConfig,
)
from rljax.devices import sharding
from rljax.errors import RljaxError
from rljax.learner.learner import Learner
from rljax.learner.objective import AnyObjective, ValueObjective
from rljax.learner.targets import TrainingTargets
from rljax.models import lora
from rljax.models.architecture import Architecture, is_classifier
from rljax.models.spec import ModelSpec
from rljax.models.weights import Params
from rljax.trajectories import Group, Response

_LONGEST_TOKEN_SHOWN = 40
_ROUNDING = 1e-4  # Returns that differ by less are equal rewards, summed in another order.


class AuxiliaryModel(NamedTuple):
    """A critic's or a teacher's description. None of its weights have been read."""

    spec: ModelSpec
    source: ModelSource | None  # None for a critic that starts from the policy's weights.


class AuxiliaryLearner(Learner):
    """What a critic and a teacher have in common.

    Attributes:
        role: the model's section of the config, and its name in run.json and the checkpoints.
        fingerprint: of the frozen weights that were read from `source`, if there are any.
    """

    def __init__(
        self, objective: AnyObjective, source: ModelSource | None, policy: Learner
    ) -> None:
        self.source = source
        self.fingerprint: str | None = None
        sequence_tokens = policy.longest_prompt + policy.config.rollout.max_new_tokens
        self._check_fits_context(objective.spec.arch, sequence_tokens)
        spec = replace(
            objective.spec,
            mesh=policy.spec.mesh,
            arch=objective.spec.arch.for_length(sequence_tokens),
        )
        if self.trains:
            spec = spec.for_training(policy.spec.lora)
        objective = replace(objective, spec=spec)
        super().__init__(objective, policy.optimizer, policy.config, policy.longest_prompt)

    @property
    def has_frozen_params(self) -> bool:
        """Whether it has frozen weights of its own, rather than none or the policy's."""
        return bool(self.source) and (not self.trains or bool(self.spec.lora.rank))

    def read_frozen_params(self, policy: Learner, source: ModelSource | None) -> Params | None:
        """Returns the weights that don't train: the policy's base model, or those of `source`."""
        if not (source and self.has_frozen_params):
            return policy.frozen_params if self.spec.lora.rank else None
        arch = self._stored_architecture(source)
        self.fingerprint = source.fingerprint(arch)
        if not self.trains:
            return source.frozen_params(self.spec)
        return source.params(arch, self.spec.mesh, self.spec.dtype, self.spec.quantize)

    def load_initial_weights(self, policy: Learner) -> None:
        raise NotImplementedError

    def check_can_read(self, sequence_tokens: int) -> None:
        self._check_fits_context(self.spec.arch, sequence_tokens)

    def _check_fits_context(self, arch: Architecture, sequence_tokens: int) -> None:
        if self.source and sequence_tokens > arch.context:
            raise RljaxError(
                f"The {self.role} has a context of {arch.context} tokens, and must read "
                f"up to {sequence_tokens}. Lower data.max_prompt_tokens or max_new_tokens."
            )

    def _stored_architecture(self, source: ModelSource) -> Architecture:
        return self.spec.arch

    def _architecture_for(self, groups: Sequence[Group]) -> Architecture:
        sequence_tokens = self._sequence_tokens(groups)
        self.check_can_read(sequence_tokens)
        return self.spec.arch.for_length(sequence_tokens)


class Teacher(AuxiliaryLearner):
    """A frozen language model, which only scores the policy's tokens."""

    role = "teacher"
    trains = False

    def __init__(self, model: AuxiliaryModel, policy: Learner) -> None:
        super().__init__(replace(policy.objective, spec=model.spec), model.source, policy)

    def load_initial_weights(self, policy: Learner) -> None:
        self.load({}, self.read_frozen_params(policy, self.source), optimizer_state={})


class Critic(AuxiliaryLearner):
    """A model with a scalar head, which learns to predict each token's return."""

    role = "critic"

    def __init__(self, model: AuxiliaryModel, policy: Learner) -> None:
        objective = ValueObjective(model.spec, policy.config.critic.clip, policy.objective.width)
        super().__init__(objective, model.source, policy)

    @property
    def optimizer_config(self) -> OptimizerConfig:
        return replace(self.config.optimizer, learning_rate=self.config.critic.learning_rate)

    @property
    def idle_steps(self) -> int:
        return 0

    def load_initial_weights(self, policy: Learner) -> None:
        self.load(self._initial_params(policy.params))
        self.frozen_params = self.read_frozen_params(policy, self.source)

    def update(
        self,
        groups: Sequence[Group],
        targets: TrainingTargets,
        objective: AnyObjective | None = None,
    ) -> dict[str, Any]:
        """Fits the values to `targets.returns`, which each response also gets as a column."""
        counted = []
        fitted_responses = []
        for group, group_returns, group_counted in zip(
            groups, targets.returns, targets.counted, strict=True
        ):
            is_fitted = [
                bool(is_counted) and not np.isnan(returns).any()
                for is_counted, returns in zip(group_counted, group_returns, strict=True)
            ]
            counted.append(is_fitted)
            for response, returns, fits in zip(
                group.responses, group_returns, is_fitted, strict=True
            ):
                response.columns["returns"] = np.full(len(response), returns, np.float32)
                if fits:
                    fitted_responses.append(response)
        metrics = super().update(groups, targets._replace(counted=counted), objective)

        def written_tokens(column: str) -> np.ndarray:
            parts = [response.columns[column][response.written] for response in fitted_responses]
            return np.concatenate([[], *parts])

        return {
            "value_loss": metrics["loss"] if fitted_responses else math.nan,
            "explained_variance": _explained_variance(
                written_tokens("returns"), written_tokens("values")
            ),
            "critic_grad_norm": metrics["grad_norm"],
            "skipped_updates": metrics["skipped_updates"],
        }

    def _initial_params(self, policy_params: Params) -> Params:
        """Returns the weights that train. Only a reward model brings a head of its own."""
        spec = self.spec
        source = self.source
        width = spec.arch.width
        # With a std of 1 / (width + 1), a new head's values start near 0.
        head = np.random.default_rng(self.config.seed).normal(0, 1 / (width + 1), (1, width))
        params = {"head": sharding.put(head.astype(np.float32), spec.mesh, (None, None))}
        if spec.lora.rank:
            if source and is_classifier(source.description):
                arch = self._stored_architecture(source)
                stored_head = source.params(arch, spec.mesh, spec.dtype, spec.quantize)["head"]
                params = {"head": stored_head.astype(jnp.float32)}
            return params | lora.init_adapters(
                spec.arch, spec.mesh, spec.lora.rank, self.config.seed + 1
            )
        if source:
            return params | source.params(self._stored_architecture(source), spec.mesh)
        body = {name: weight for name, weight in policy_params.items() if name != "head"}
        return params | jax.tree.map(jnp.copy, body)

    def _stored_architecture(self, source: ModelSource) -> Architecture:
        return stored_critic_architecture(source.arch, source.description)


def open_auxiliary_models(
    config: Config,
    policy: ModelSource,
    spec_for: Callable[[Architecture], ModelSpec],
    pinned_sources: Mapping[str, ModelSource],
) -> dict[str, AuxiliaryModel]:
    """Opens the critic and the teacher that the config asks for, and returns them by role.

    Args:
        pinned_sources: by role, the versions of them that a resumed run began with.
    """
    models = {}
    if config.critic.enabled:
        with naming_the_model("critic"):
            source = None
            if config.critic.name:
                source = _open(config.critic, policy, pinned_sources.get("critic"))
            arch = (source or policy).arch.with_scalar_head()
            models["critic"] = AuxiliaryModel(spec_for(arch), source)
    if config.teacher.name:
        with naming_the_model("teacher"):
            source = _open(config.teacher, policy, pinned_sources.get("teacher"))
            if is_classifier(source.description):
                raise RljaxError(f"{source.name} is a reward model. Name a language model.")
            # Both must spread their probability over the same tokens, so padding is left out.
            spec = replace(spec_for(source.arch), vocab_limit=_usable_tokens(policy))
            models["teacher"] = AuxiliaryModel(source.frozen_spec(spec), source)
    return models


def _open(
    config: CriticConfig | TeacherConfig, policy: ModelSource, source: ModelSource | None
) -> ModelSource:
    """Opens the model unless `source` gives it, and checks that it reads the policy's tokens."""
    name, step = pins.run_and_step(config.name)
    if source is None:
        source = ModelSource(name, step, Config(model=ModelConfig(revision=config.revision)))
    if config.revision and source.step is not None:
        raise RljaxError(f"{name} is a run, which has no revisions. For a step, write RUN@STEP.")
    _check_same_vocabulary(policy.tokenizer.vocabulary(), source.tokenizer.vocabulary(), name)
    if source.arch.vocab_size < _usable_tokens(policy):
        raise RljaxError(
            f"{name} has weights for only {source.arch.vocab_size} tokens, and the policy can "
            f"write {_usable_tokens(policy)}."
        )
    return source


def _check_same_vocabulary(policy: Mapping[int, str], other: Mapping[int, str], name: str) -> None:
    if policy == other:
        return
    token_id = min(key for key in policy.keys() | other.keys() if policy.get(key) != other.get(key))

    def shown(vocabulary: Mapping[int, str]) -> str:
        if token_id not in vocabulary:
            return "missing"
        return repr(vocabulary[token_id][:_LONGEST_TOKEN_SHOWN])

    raise RljaxError(
        f"{name} must read the policy's token ids, but has another tokenizer. The first "
        f"token that differs is {token_id}: {shown(policy)} for the policy, and "
        f"{shown(other)} there."
    )


def _usable_tokens(model: ModelSource) -> int:
    return min(model.arch.vocab_size, model.tokenizer.vocab_size)


def _explained_variance(returns: np.ndarray, values: np.ndarray) -> float:
    """Returns 1 − Var(returns − values) / Var(returns), or NaN if the returns don't vary."""
    if not returns.size or not np.ptp(returns) > _ROUNDING * np.abs([returns, values]).max():
        return math.nan
    return float(1 - np.var(returns - values) / np.var(returns))


def teacher_metrics(responses: Sequence[Response]) -> dict[str, float]:
    """Returns the mean of log π_sampler − log π_teacher, if a teacher has scored the responses."""
    if not all("teacher_logprobs" in response.columns for response in responses):
        return {}
    gaps = np.concatenate(
        [
            (response.logprobs - response.columns["teacher_logprobs"])[response.written]
            for response in responses
        ]
    )
    return {"teacher_kl": float(gaps.sum(dtype=np.float64) / max(gaps.size, 1))}
