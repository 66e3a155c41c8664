"""Where a run's weights come from: a published model, or with `init_from` another run's step."""

import dataclasses
from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

from rljax.checkpoints import resumed_models, saved_config
from rljax.checkpoints.model_source import ModelSource, naming_the_model
from rljax.checkpoints.pins import Pin, run_and_step
from rljax.checkpoints.run_folder import RunFolder
from rljax.checkpoints.starting_model import KeptStart, Start
from rljax.config.fields import Config, ModelConfig
from rljax.errors import RljaxError
from rljax.models.pretrained import Pretrained


class Origin(NamedTuple):
    model: ModelSource  # Only its config and tokenizer. In a branch, the name is the parent's.
    start: Start | None = None  # None for the published model.
    record: dict[str, Any] | None = None  # Of the parent, for run.json.
    # A resumed run has these two by role: its verified pins, and its critic and teacher at those.
    pins: Mapping[str, Pin] = MappingProxyType({})
    auxiliary_sources: Mapping[str, ModelSource] = MappingProxyType({})


def find_origin(config: Config, own: RunFolder | None, warn: Callable[[str], None]) -> Origin:
    """A run that has begun needs nothing of its parent's."""
    if own and own.is_run and own.config() and (own.checkpoints.steps() or own.start.steps()):
        return _of_begun_run(config, own)
    if not config.init_from:
        given = config.model
        published = Pretrained(given.name, given.revision, given.adapter).pinned()
        model = ModelSource(given.name, None, config, published.description(), published.commits)
        _warn_of_prompts(config, given.name, warn)
        return Origin(model)

    parent, run, step = _parent(config.init_from)
    if own and own.address == run.address:
        raise RljaxError("init_from names this run's own workdir. Give the new run another.")
    parents = run.config()
    if config.model.name not in (ModelConfig.name, name := parents["model"]["name"]):
        warn(f"model.name has no effect, since the model is that of {run.home}: {name}.")
    _warn_of_prompts(config, parent.name, warn)
    earlier = run.record().get("origin")
    record = {
        "run": run.address,
        "step": step,
        "checksum": parent.pin().with_checksum().checksum,
        "steps_before": step + (earlier["steps_before"] if earlier else 0),
        "experiment": run.experiment_id(),
    }
    return Origin(ModelSource(name, None, _named(config, name), parent.description), parent, record)


def _of_begun_run(config: Config, run: RunFolder) -> Origin:
    saved = run.config()
    has_checkpoints = bool(run.checkpoints.steps())
    if not has_checkpoints and saved.get("init_from") != config.init_from:
        raise RljaxError(
            f"{run.home} holds the first weights of a branch from {saved.get('init_from')}, which "
            "may be their only copy. Choose another workdir, or remove its folder start/."
        )
    pins = resumed_models.find(run, config) if has_checkpoints else {}
    if config.init_from:
        config = _named(config, saved["model"]["name"])
    return Origin(
        model=ModelSource(config.model.name, None, config, run.model),
        start=KeptStart(run) if run.start.steps() else None,
        record=run.record().get("origin"),
        pins=pins,
        auxiliary_sources=_companions(config, run, pins),
    )


def _companions(config: Config, run: RunFolder, pins: Mapping[str, Pin]) -> dict[str, ModelSource]:
    """Opens the critic and the teacher. Without LoRA, the run's folder has all of the critic."""
    sources = {}
    for role in ("critic", "teacher"):
        if role in pins:
            is_in_folder = role == "critic" and not config.lora.rank and run.critic.is_dir()
            with naming_the_model(role):
                description = run.critic if is_in_folder else None
                sources[role] = ModelSource.of_pin(pins[role], Config(), description)
    return sources


def _parent(init_from: str) -> tuple[ModelSource, RunFolder, int]:
    name, step = run_and_step(init_from)
    if not (run := RunFolder(name)).is_run:
        raise RljaxError(
            f"init_from is {init_from!r}, but {name} isn't a run's folder. Write RUN or RUN@STEP; "
            "a model or an export goes in model.name."
        )
    step = run.saved_step(step)
    return ModelSource(name, step), run, step


def _named(config: Config, name: str) -> Config:
    return dataclasses.replace(config, model=dataclasses.replace(config.model, name=name))


def _warn_of_prompts(config: Config, source: Any, warn: Callable[[str], None]) -> None:
    if lacking := ", ".join(saved_config.inherit_prompt_settings(config, source)[1]):
        warn(f"{source} was trained with {lacking} set, and this run has the default.")
