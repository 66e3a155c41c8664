"""The models that read a policy's responses: a critic, which learns, and a frozen teacher."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from types import MappingProxyType

from rljax.checkpoints import pins
from rljax.checkpoints.model_source import ModelSource, naming_the_model
from rljax.config.fields import Config, CriticConfig, LoraConfig, ModelConfig, TeacherConfig
from rljax.errors import RljaxError
from rljax.learner.settings import Settings, UpdateSettings, ValueSettings
from rljax.models.architecture import Architecture, is_classifier
from rljax.models.spec import ModelSpec

SpecOf = Callable[[Architecture], ModelSpec]
_LONGEST_SHOWN = 40


@dataclass(frozen=True)
class Companion:
    role: str  # Its section of the config.
    spec: ModelSpec
    settings: Settings
    source: ModelSource | None = field(
        compare=False
    )  # None if it starts from the policy's weights.

    @property
    def learns(self) -> bool:
        return isinstance(self.settings, ValueSettings)

    @property
    def has_own_base(self) -> bool:
        """Whether it reads frozen weights that aren't the policy's."""
        return bool(self.source) and (not self.learns or bool(self.spec.lora.rank))

    def beside(self, policy: ModelSpec, length: int) -> "Companion":
        """On the policy's mesh, and adapted if that is, for sequences of that many tokens."""
        if self.source and length > self.spec.arch.context:
            raise RljaxError(
                f"The {self.role} has a context of {self.spec.arch.context} tokens, and must read "
                f"up to {length}. Lower data.max_prompt_tokens or max_new_tokens."
            )
        arch = self.spec.arch.for_length(length)
        lora = policy.lora if self.learns else LoraConfig()
        return replace(self, spec=replace(self.spec, mesh=policy.mesh, arch=arch, lora=lora))


def find(
    config: Config,
    model: ModelSource,
    update: UpdateSettings,
    spec_of: SpecOf,
    resumed: Mapping[str, ModelSource] = MappingProxyType({}),
) -> tuple[Companion, ...]:
    """It reads only their configs and tokenizers. `resumed` has a run's pinned ones, by role."""
    found = []
    if config.critic.enabled:
        with naming_the_model("critic"):
            named = config.critic.name
            start = _open(config.critic, model, resumed.get("critic")) if named else None
            found.append(_critic(config.critic, start, model, update, spec_of))
    if config.teacher.name:
        with naming_the_model("teacher"):
            source = _open(config.teacher, model, resumed.get("teacher"))
            if is_classifier(source.description):
                raise RljaxError(f"{source.name} is a reward model. Name a language model.")
            # Both spread their probability over the same tokens, so any padding is left out.
            spec = replace(spec_of(source.arch), vocab_limit=_known_tokens(model))
            found.append(Companion("teacher", spec, update, source))
    return tuple(found)


def _critic(
    own: CriticConfig,
    source: ModelSource | None,
    model: ModelSource,
    update: UpdateSettings,
    spec_of: SpecOf,
) -> Companion:
    spec = spec_of((source or model).arch.with_scalar_head())
    updates = replace(update.updates, learning_rate=own.learning_rate)
    settings = ValueSettings(
        update.optimizer, updates, update.rows, update.max_new_tokens, update.steps, 0, own.clip
    )
    return Companion("critic", spec, settings, source)


def _open(
    own: CriticConfig | TeacherConfig, model: ModelSource, source: ModelSource | None
) -> ModelSource:
    """Opens the model unless `source` gives it, and checks that it reads the policy's tokens."""
    name, step = pins.run_and_step(own.name)
    if source is None:
        source = ModelSource(name, step, Config(model=ModelConfig(revision=own.revision)))
    if own.revision and source.step is not None:
        raise RljaxError(f"{name} is a run, which has no revisions. For a step, write RUN@STEP.")
    ours, theirs = model.tokenizer.vocabulary(), source.tokenizer.vocabulary()
    for index in sorted(ours.keys() | theirs.keys()) if ours != theirs else ():
        if ours.get(index) != theirs.get(index):
            here, there = (
                repr(x[index][:_LONGEST_SHOWN]) if index in x else "missing" for x in (ours, theirs)
            )
            raise RljaxError(
                f"It reads the policy's token ids, but {name} has another tokenizer. The first "
                f"token that differs is {index}: {here} for the policy, and {there} there."
            )
    if source.arch.vocab_size < _known_tokens(model):
        raise RljaxError(
            f"{name} has weights for only {source.arch.vocab_size} tokens, and the policy can "
            f"write {_known_tokens(model)}."
        )
    return source


def _known_tokens(model: ModelSource) -> int:
    return min(model.arch.vocab_size, model.tokenizer.vocab_size)
