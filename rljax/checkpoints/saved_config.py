"""A config as a run's folder holds it, and the part of it that goes with the model."""

import dataclasses
import json
import operator
import os
from collections.abc import Collection, Mapping
from typing import Any

from ml_collections import ConfigDict

from rljax import redaction
from rljax.checkpoints.run_folder import RunFolder
from rljax.config.conversion import annotations_by_name, assign, build
from rljax.config.fields import Config
from rljax.config.recipes import recipe
from rljax.errors import from_python
from rljax.importing import function_name
from rljax.models import hub
from rljax.rewards.endpoint import OPENAI_KEY_VARIABLE

_SOURCES = ("train", "eval")
# How a model was prompted in training, which is how it should be prompted later.
PROMPT_FIELDS = (
    *("model.chat_template", "model.template_kwargs"),
    *("data.system_prompt", "data.template", "rollout.stop"),
)


def as_json(config: Config) -> dict[str, Any]:
    """Returns config.json's content. Python objects are only named, and secrets are left out."""
    saved = dataclasses.asdict(dataclasses.replace(config, tasks=()))
    saved["tasks"] = [
        {name: source_name(x) if name in _SOURCES else x for name, x in task.items()}
        for task in config.tasks
    ]

    def describe(value: Any) -> Any:
        is_config = isinstance(value, ConfigDict)
        return value.to_dict() if is_config else from_python(function_name(value))

    return redaction.redacted_config(json.loads(json.dumps(saved, default=describe)))


def source_name(source: Any) -> Any:
    """Rows are left out, or they would be copied into the report and sent to Weights & Biases."""
    if source is None:
        return None
    if isinstance(source, Mapping | ConfigDict):
        return {name: source_name(each) for name, each in source.items()}
    is_name = isinstance(source, str | os.PathLike)
    return redaction.redacted_urls(str(source)) if is_name else from_python("rows")


def config_of(source: str | os.PathLike[str]) -> ConfigDict:
    """A run's own config, on today's devices. For a model, `lite_ppo` with its prompt settings."""
    run = RunFolder(source)
    if not run.is_run:
        return _with(recipe("lite_ppo"), prompt_settings(source))
    config, saved = recipe("lite_ppo"), run.config()
    records_plug_ins_defaults = run.record()["format_version"] >= 3
    for name in annotations_by_name():
        section, _, field = name.rpartition(".")
        values = saved.get(section, {}) if section else saved
        if field not in values or section in ("mesh", "hosts"):
            continue
        # An assigned default would beat a plug-in's own, which an older run had.
        if records_plug_ins_defaults or values[field] != config[name]:
            assign(config, name, values[field])
    # Earlier releases saved this name in every run, so it doesn't show that the user chose it.
    if config.judge.api_key_env == OPENAI_KEY_VARIABLE:
        config.judge.api_key_env = ""
    return config


def as_started(config: Config, assigned: Collection[str], run: RunFolder) -> Config:
    """Returns the config for resuming a run, which keeps the importance correction off if it was.

    The correction wasn't always the default, and a run's method mustn't change on the way.
    """
    has_begun = run.is_run and run.checkpoints.steps()
    is_set = "loss.importance_cap" in assigned or config.loss.importance_cap is None
    if is_set or not has_begun or run.config()["loss"]["importance_cap"] is not None:
        return config
    return dataclasses.replace(config, loss=dataclasses.replace(config.loss, importance_cap=None))


def prompt_settings(source: str | os.PathLike[str], revision: str = "") -> dict[str, Any]:
    """Those of a run, or of an export of one, that aren't the default."""
    if RunFolder(source).is_run:
        return of_prompts(build(Config, config_of(source)))
    notes = hub.locate(source, weights=False, revision=revision) / hub.EXPORT_NOTES
    stated = hub.read_json(notes).get("config", {}) if notes.exists() else {}
    return {name: stated[name] for name in PROMPT_FIELDS if name in stated}


def of_prompts(config: Config) -> dict[str, Any]:
    """The prompt settings that aren't the default. What all the tasks agree on counts too."""
    found: dict[str, Any] = {}
    for name in PROMPT_FIELDS:
        value, default = map(operator.attrgetter(name), (config, Config()))
        key = name.partition(".")[2]
        own = [task.get(key) for task in config.tasks]
        if own and own[0] is not None and all(each == own[0] for each in own):
            value = value | dict(own[0].items()) if isinstance(value, dict) else own[0]
        found |= {name: value} if value != default else {}
    return found


def inheriting(config: Config, source: str | os.PathLike[str]) -> tuple[Config, list[str]]:
    """With the source's prompt settings wherever it has the default, and the names of those."""
    own, values = of_prompts(config), dataclasses.asdict(dataclasses.replace(config, tasks=()))
    theirs = prompt_settings(source, "" if RunFolder(source).is_run else config.model.revision)
    taken = {name: value for name, value in theirs.items() if name not in own}
    for name, value in taken.items():
        section, field = name.split(".")
        values[section][field] = value
    return build(Config, values | {"tasks": config.tasks}), list(taken)


def with_tools_of(config: Config, source: str | os.PathLike[str]) -> Config:
    """Of a run. An export names none, since a downloaded model must not choose code to run."""
    if not RunFolder(source).is_run:
        return config
    saved = build(Config, config_of(source))
    return dataclasses.replace(
        config,
        tools=saved.tools,
        environment=saved.environment,
        episodes=saved.episodes,
        rollout=dataclasses.replace(config.rollout, max_turns=saved.rollout.max_turns),
    )


def prompted_as(values: ConfigDict, source: str | os.PathLike[str]) -> ConfigDict:
    """The same, for a config that flags may still change."""
    config, taken = inheriting(build(Config, values), source)
    return _with(values, {name: operator.attrgetter(name)(config) for name in taken})


def _with(config: ConfigDict, changes: Mapping[str, Any]) -> ConfigDict:
    for name, value in changes.items():
        assign(config, name, value)
    return config
