"""The checks that concern several fields at once."""

import dataclasses
import operator
import re
from collections.abc import Mapping
from typing import Any

from ml_collections import ConfigDict

from rljax import redaction
from rljax.config.annotations import build
from rljax.config.fields import (
    ESTIMATORS,
    OF_EPISODES,
    PLUG_INS,
    SELECTION_METRICS,
    SURROGATES,
    Config,
)
from rljax.errors import RljaxError, from_python, is_from_python, unknown_name
from rljax.importing import function_name

ONE_HOST = (
    "Tools and environments run on one host only: each host would get its answers at other times, "
    "and decode other responses. Use one host, with any number of devices."
)
_BUILT_IN = {
    "selection.metric": ("", *SELECTION_METRICS),
    "advantage.estimator": ESTIMATORS,
    "loss.surrogate": SURROGATES,
    "optimizer.name": ("adamw",),
    "data.curriculum": ("",),
}


def validate(values: ConfigDict | Mapping[str, Any], **parts: Any) -> Config:
    """`parts` are plug-ins from Python, by keyword. Their fields then hold their names."""
    if not isinstance(values, ConfigDict | Mapping):
        raise RljaxError(f"A config is a ConfigDict from rljax.recipe(name), not {values!r}.")
    config = build(Config, values)
    config = naming(config, **parts)
    _check_names(config)
    estimator = config.advantage.estimator
    rollout, loss, selection, hosts = config.rollout, config.loss, config.selection, config.hosts
    compares_in_groups = estimator in ESTIMATORS and estimator not in ("reinforce_pp", "gae")
    has_own_cap = loss.importance_cap not in (None, Config.loss.importance_cap)
    for broken, message in (
        (not config.workdir, "workdir is empty. Name a folder for the run."),
        (
            rollout.temperature == 0,
            "rollout.temperature is 0, so a group's responses would all be the same. "
            "Raise it; for greedy evaluation, set eval.temperature to 0.",
        ),
        (
            rollout.group_size == 1 and compares_in_groups and not config.data.supervised,
            f"rollout.group_size is 1, but {estimator} compares a response with "
            "the rest of its group. Raise it, or use the recipe reinforce_pp or ppo.",
        ),
        (
            rollout.group_size == 1 and rollout.dynamic_sampling,
            "rollout.dynamic_sampling would drop every group of 1. Raise rollout.group_size.",
        ),
        (
            selection.metric and not 2 <= selection.keep <= rollout.group_size,
            f"selection.keep is {selection.keep}, but must be from 2 to rollout.group_size, "
            f"which is {rollout.group_size}. Change one of them.",
        ),
        (
            selection.adaptive and not selection.metric,
            "selection.adaptive would do nothing. Set selection.metric, for example to shortest.",
        ),
        # This text is saved with the run, whether or not a judge is used. Neither is repeated.
        (
            not re.fullmatch(r"([A-Z_][A-Z0-9_]*)?", config.judge.api_key_env)
            or redaction.redacted_text(config.judge.api_key_env) != config.judge.api_key_env
            or re.search(r"@|\?(?!api-version=[\w.-]+$)", config.judge.url),
            "A key or password must not be in the config. Put it in an environment variable, and "
            "give that variable's name, in capitals, as judge.api_key_env.",
        ),
        (
            config.optimizer.minibatches > rollout.prompts,
            f"optimizer.minibatches is more than the {rollout.prompts} groups of a step. "
            "Lower it, or raise rollout.prompts.",
        ),
        (
            loss.dual_clip is not None and loss.surrogate in SURROGATES[1:],
            f"loss.dual_clip is for ppo_clip, not {loss.surrogate}. Set it to None.",
        ),
        (
            has_own_cap and loss.old_logprobs == "sampler",
            "loss.importance_cap would do nothing, since π_old is already the sampler. "
            "Set loss.old_logprobs to learner.",
        ),
        (
            config.data.supervised and (has_own_cap or loss.old_logprobs == "sampler"),
            "Supervised data has no sampler. Leave loss.old_logprobs and loss.importance_cap "
            "unset.",
        ),
        (
            config.data.supervised and config.added_columns,
            "Supervised training has no advantages. Leave critic.enabled and teacher.name unset.",
        ),
        (
            config.init_from and (config.model.adapter or config.model.revision),
            "init_from gives the weights, so model.adapter and model.revision can't. Empty them.",
        ),
        (
            (hosts.coordinator or hosts.count > 1)
            and not re.fullmatch(r".+:\d+", hosts.coordinator),
            "Several hosts need hosts.coordinator, as ADDRESS:PORT of the host whose index is 0.",
        ),
        (
            config.lora.rank and rollout.engine,
            "The engine from rollout.engine wouldn't apply the adapters. Set lora.rank to 0.",
        ),
        (config.has_turns and not config.data.supervised and hosts.count > 1, ONE_HOST),
        (
            config.model.template_file and not config.model.chat_template,
            "model.template_file is set, but model.chat_template is false. Change one of them.",
        ),
        (
            hosts.index >= hosts.count,
            f"hosts.index counts from 0, so it must be below hosts.count, which is {hosts.count}.",
        ),
        (
            hosts.detect and hosts.coordinator,
            "hosts.detect finds the coordinator by itself. Give only one of the two.",
        ),
    ):
        if broken:
            raise RljaxError(message)
    return config


def naming(config: Config, **parts: Any) -> Config:
    """With the names of plug-ins from Python, by keyword, in their fields."""
    for keyword, part in parts.items():
        if part is not None:
            section, _, name = (PLUG_INS | OF_EPISODES)[keyword].rpartition(".")
            changes = {name: _name_of(part)}
            if section:
                changes = {section: dataclasses.replace(getattr(config, section), **changes)}
            config = dataclasses.replace(config, **changes)
    return config


def _name_of(part: Any) -> Any:
    if isinstance(part, Mapping):
        return {str(key): _name_of(each) for key, each in part.items()}
    if type(part) in (list, tuple):
        return ",".join(str(_name_of(each)) for each in part)
    module = getattr(part, "__module__", None) or ""  # None for a function from `exec`.
    if module.startswith("rljax.tools."):
        return function_name(part)
    return part if isinstance(part, str) else from_python(function_name(part))


def _check_names(config: Config) -> None:
    for field, known in _BUILT_IN.items():
        name = operator.attrgetter(field)(config)
        if name not in known and ":" not in name and not is_from_python(name):
            cause = (
                unknown_name(field, name, filter(None, known))
                if any(known)
                else f"Unknown {field} {name!r}."
            )
            raise RljaxError(f"{cause} For your own, write file.py:function or module:function.")
