"""Validates a config, and finds the settings that would have no effect.

`validate` refuses fields that contradict each other. The type and limits of a single field are
declared in `fields`. The functions named `unused_*_warnings` yield warnings for callers to print.
"""

import dataclasses
import operator
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from ml_collections import ConfigDict

from rljax import redaction
from rljax.config.conversion import build_dataclass
from rljax.config.fields import (
    EPISODE_PLUG_IN_FIELDS,
    ESTIMATORS,
    PLUG_IN_FIELDS,
    SCHEDULES,
    SELECTION_METRICS,
    SURROGATES,
    Config,
    JudgeConfig,
    RolloutConfig,
    fields_by_name,
)
from rljax.errors import RljaxError, is_python_placeholder, python_placeholder, unknown_name_error
from rljax.importing import function_name

# The built-in values of the fields that also take `file.py:function`.
_BUILT_IN_NAMES = {
    "selection.metric": ("", *SELECTION_METRICS),
    "advantage.estimator": ESTIMATORS,
    "loss.surrogate": SURROGATES,
    "optimizer.name": ("adamw",),
    "data.curriculum": ("",),
    "rollout.schedule": SCHEDULES,
}

# A backslash and an n, unless they start a LaTeX command such as \neq.
_ESCAPED_NEWLINE = re.compile(r"\\n(?!(e|eq|eg|u|ot|otin|abla|ewline|mid|leq|geq)\b)")
_ESCAPED_NEWLINE_MESSAGE = (
    "has a backslash and an n, which is no line break. For one in a shell, write $'…\\n…'."
)

# The fields that supervised training doesn't read.
_RL_ONLY_FIELDS = tuple(
    name
    for name in fields_by_name()
    if name.startswith(("rollout.", "episodes.", "advantage.", "selection.", "keep_all_samples"))
    and name
    not in ("rollout.prompts", "rollout.max_new_tokens", "rollout.stop", "rollout.cache_dtype")
)
_EPISODE_FIELDS = tuple(
    name for name in fields_by_name() if name.startswith(("episodes.", "rollout.max_turns"))
)

# The fields that `rljax eval` and `rljax generate` read, as prefixes of their dotted names.
_READ_BY_BOTH_COMMANDS = (
    "seed",
    "model.",
    "mesh.",
    "data.system_prompt",
    "data.template",
    "rollout.max_new_tokens",
    "rollout.temperature",
    "rollout.stop",
    "rollout.cache_dtype",
    "tools",
    "environment",
    *_EPISODE_FIELDS,
)
_READ_BY_COMMAND = {
    "eval": (
        *_READ_BY_BOTH_COMMANDS,
        "eval.",
        "data.",
        "tasks",
        "rewards",
        "main_reward",
        "full_marks",
        "hosts.",
        "scoring.",
        "judge.",
        "reward_model.",
        "learner.",
        "rollout.slots",
        "rollout.cache_tokens",
        "rollout.prompts",
    ),
    "generate": (*_READ_BY_BOTH_COMMANDS, "rollout.top_k", "rollout.top_p"),
}
# Fields that a command ignores even if a prefix above matches, with the field to set instead.
_IGNORED_BY_COMMAND: dict[str, dict[str, str | None]] = {
    "eval": {
        "rollout.top_k": "eval.top_k",
        "rollout.top_p": "eval.top_p",
        "rollout.group_size": "eval.samples",
        "model.name": None,
        "eval.every": None,
    },
    "generate": {
        "eval.max_new_tokens": "rollout.max_new_tokens",
        "eval.temperature": "rollout.temperature",
        "eval.top_k": "rollout.top_k",
        "eval.top_p": "rollout.top_p",
        "model.name": None,
    },
}


def validate(values: ConfigDict | Mapping[str, Any], **plug_ins: Any) -> Config:
    """Checks a config and returns it as frozen dataclasses, or raises an RljaxError with the fix.

    Args:
        values: a config from `rljax.recipe`, or a nested mapping of fields.
        plug_ins: Python objects, by their keywords in `Trainer`, such as `loss=my_loss`. In the
            result, the field that a plug-in replaces holds the plug-in's name.
    """
    if not isinstance(values, ConfigDict | Mapping):
        raise RljaxError(f"A config is a ConfigDict from rljax.recipe(name), not {values!r}.")
    config = _with_plug_in_names(build_dataclass(Config, values), plug_ins)
    _check_built_in_names(config)
    if not config.workdir:
        raise RljaxError("workdir is empty. Name a folder for the run.")
    _check_groups(config)
    _check_overlap(config.rollout)
    _check_judge_has_no_secret(config.judge)
    _check_update(config)
    _check_model(config)
    _check_hosts(config)
    return config


def _with_plug_in_names(config: Config, plug_ins: Mapping[str, Any]) -> Config:
    """Returns the config with each plug-in's name in the field that the plug-in replaces."""
    field_by_keyword = PLUG_IN_FIELDS | EPISODE_PLUG_IN_FIELDS
    for keyword, plug_in in plug_ins.items():
        if plug_in is None:
            continue
        section, _, field = field_by_keyword[keyword].rpartition(".")
        changes = {field: _plug_in_name(plug_in)}
        if section:
            changes = {section: dataclasses.replace(getattr(config, section), **changes)}
        config = dataclasses.replace(config, **changes)
    return config


def _plug_in_name(plug_in: Any) -> Any:
    """Returns what the config records for a plug-in, or for a list or a mapping of plug-ins."""
    if isinstance(plug_in, Mapping):
        return {str(key): _plug_in_name(entry) for key, entry in plug_in.items()}
    if type(plug_in) in (list, tuple):  # Not isinstance: an optax optimizer is a named tuple.
        return ",".join(str(_plug_in_name(entry)) for entry in plug_in)
    if isinstance(plug_in, str):
        return plug_in
    module = getattr(plug_in, "__module__", None) or ""  # It is None for a function from `exec`.
    if module.startswith("rljax.tools."):  # A built-in tool can be loaded again by its name.
        return function_name(plug_in)
    return python_placeholder(function_name(plug_in))


def _check_built_in_names(config: Config) -> None:
    """Refuses an estimator, loss or other plug-in that is neither built in nor the user's."""
    for field, built_in_names in _BUILT_IN_NAMES.items():
        name = operator.attrgetter(field)(config)
        if name in built_in_names or ":" in name or is_python_placeholder(name):
            continue
        choices = [choice for choice in built_in_names if choice]
        cause = (
            unknown_name_error(field, name, choices) if choices else f"Unknown {field} {name!r}."
        )
        raise RljaxError(f"{cause} For your own, write file.py:function or module:function.")


def _check_groups(config: Config) -> None:
    """Refuses settings under which a group's responses can't be compared or selected."""
    rollout = config.rollout
    selection = config.selection
    estimator = config.advantage.estimator
    if rollout.temperature == 0:
        raise RljaxError(
            "rollout.temperature is 0, so a group's responses would all be the same. "
            "Raise it; for greedy evaluation, set eval.temperature to 0."
        )
    compares_within_group = estimator in ESTIMATORS and estimator not in ("reinforce_pp", "gae")
    if rollout.group_size == 1 and compares_within_group and not config.data.supervised:
        raise RljaxError(
            f"rollout.group_size is 1, but {estimator} compares a response with "
            "the rest of its group. Raise it, or use the recipe reinforce_pp or ppo."
        )
    if rollout.group_size == 1 and rollout.dynamic_sampling:
        raise RljaxError(
            "rollout.dynamic_sampling would drop every group of 1. Raise rollout.group_size."
        )
    if selection.metric and not 2 <= selection.keep <= rollout.group_size:
        raise RljaxError(
            f"selection.keep is {selection.keep}, but must be from 2 to rollout.group_size, "
            f"which is {rollout.group_size}. Change one of them."
        )
    if selection.adaptive and not selection.metric:
        raise RljaxError(
            "selection.adaptive would do nothing. Set selection.metric, for example to shortest."
        )


def _check_overlap(rollout: RolloutConfig) -> None:
    """Refuses settings with which sampling can't overlap training."""
    if rollout.spare_staleness < 0:
        raise RljaxError(
            "rollout.max_staleness is 0, but rollout.asynchronous makes every token one step old. "
            "Set it to 1, with which unfinished responses are still discarded after each step."
        )
    if rollout.engine and (rollout.asynchronous or rollout.devices):
        raise RljaxError(
            "The engine from rollout.engine needs the learner's own weights and devices. Leave "
            "rollout.asynchronous and rollout.devices unset."
        )


def _check_judge_has_no_secret(judge: JudgeConfig) -> None:
    """Refuses a key in the judge's fields, which are saved even if the run uses no judge."""
    is_variable_name = re.fullmatch(r"([A-Z_][A-Z0-9_]*)?", judge.api_key_env)
    looks_like_key = redaction.redacted_text(judge.api_key_env) != judge.api_key_env
    # A login or a query may hold a key. A lone api-version, which Azure needs, doesn't.
    url_may_hold_key = re.search(r"@|\?(?!api-version=[\w.-]+$)", judge.url)
    if not is_variable_name or looks_like_key or url_may_hold_key:
        # The message leaves the value out, so that the key doesn't reach a log.
        raise RljaxError(
            "A key or password must not be in the config. Put it in an environment variable, and "
            "give that variable's name, in capitals, as judge.api_key_env."
        )


def _check_update(config: Config) -> None:
    """Refuses settings of the optimizer and the loss that can't apply."""
    loss = config.loss
    if config.optimizer.minibatches > config.rollout.prompts:
        raise RljaxError(
            f"optimizer.minibatches is more than the {config.rollout.prompts} groups of a step. "
            "Lower it, or raise rollout.prompts."
        )
    if loss.dual_clip is not None and loss.surrogate in SURROGATES and loss.surrogate != "ppo_clip":
        raise RljaxError(f"loss.dual_clip is for ppo_clip, not {loss.surrogate}. Set it to None.")
    has_custom_cap = loss.importance_cap not in (None, Config.loss.importance_cap)
    if has_custom_cap and loss.old_logprobs == "sampler":
        raise RljaxError(
            "loss.importance_cap would do nothing, since π_old is already the sampler. "
            "Set loss.old_logprobs to learner."
        )
    if config.data.supervised and (has_custom_cap or loss.old_logprobs == "sampler"):
        raise RljaxError(
            "Supervised data has no sampler. Leave loss.old_logprobs and loss.importance_cap unset."
        )
    if config.data.supervised and (config.critic.enabled or config.teacher.name):
        raise RljaxError(
            "Supervised training has no advantages. Leave critic.enabled and teacher.name unset."
        )


def _check_model(config: Config) -> None:
    """Refuses contradictions about the model's weights and its chat template."""
    model = config.model
    if config.init_from and (model.adapter or model.revision):
        raise RljaxError(
            "init_from gives the weights, so model.adapter and model.revision can't. Empty them."
        )
    if config.lora.init_from and not config.lora.rank:
        raise RljaxError("lora.init_from names an adapter. Set lora.rank to its rank, or higher.")
    if config.lora.init_from and (config.init_from or model.adapter):
        raise RljaxError(
            "lora.init_from needs the adapter's own base as model.name, with nothing merged into "
            "it. Empty init_from and model.adapter."
        )
    if config.lora.rank and config.rollout.engine:
        raise RljaxError(
            "The engine from rollout.engine wouldn't apply the adapters. Set lora.rank to 0."
        )
    if config.rollout.cache_dtype and config.rollout.engine:
        raise RljaxError(
            "The engine from rollout.engine has a KV cache of its own, to which "
            "rollout.cache_dtype can't apply. Set it to None."
        )
    if model.template_file and not model.chat_template:
        raise RljaxError(
            "model.template_file is set, but model.chat_template is false. Change one of them."
        )


def _check_hosts(config: Config) -> None:
    """Refuses a multi-host setup that can't work."""
    hosts = config.hosts
    needs_coordinator = hosts.coordinator or hosts.count > 1
    if needs_coordinator and not re.fullmatch(r".+:\d+", hosts.coordinator):
        raise RljaxError(
            "Several hosts need hosts.coordinator, as ADDRESS:PORT of the host whose index is 0."
        )
    if hosts.index >= hosts.count:
        raise RljaxError(
            f"hosts.index counts from 0, so it must be below hosts.count, which is {hosts.count}."
        )
    if hosts.detect and hosts.coordinator:
        raise RljaxError("hosts.detect finds the coordinator by itself. Give only one of the two.")


def check_quantizes_frozen_weights(config: Config) -> None:
    """Refuses `model.quantize` for training in which it could only mean the weights that train."""
    has_local_judge = config.judge.model and not config.judge.url
    has_other_model = config.teacher.name or has_local_judge or config.reward_model.name
    if config.model.quantize and not (config.lora.rank or has_other_model):
        raise RljaxError(
            f"model.quantize is {config.model.quantize}, but all the weights train, and rounding "
            "would undo their updates. Set lora.rank, to train adapters on a frozen base."
        )


def check_quoting(config: Config) -> None:
    """Refuses a template or a stop string that was quoted wrongly for the shell."""
    _check_no_escaped_newline("data.template", config.data.template)
    for stop_string in config.rollout.stop:
        _check_no_escaped_newline("rollout.stop", stop_string)
        if re.fullmatch(r"\[[^][]+,[^][]+\]", stop_string):  # A list that lost its quotes: [a, b]
            raise RljaxError(
                f"rollout.stop has the one string {stop_string!r}. In a list, quote each string, "
                "and quote the whole list for the shell."
            )


def _check_no_escaped_newline(field: str, text: str) -> None:
    if _ESCAPED_NEWLINE.search(text) and "\n" not in text:
        raise RljaxError(f"{field} {_ESCAPED_NEWLINE_MESSAGE}")


def unused_field_warnings(config: Config) -> Iterator[str]:
    """Yields a warning for each field that was changed but needs another setting to act."""
    for fields, requirement in _unmet_requirements(config):
        for field in fields:
            if _differs_from_default(config, field):
                yield f"{field} has no effect without {requirement}."
    if config.rollout.devices and not config.rollout.asynchronous and not config.data.supervised:
        yield (
            "With rollout.devices, the sampler's devices and the learner's each stand idle while "
            "the others work. Set rollout.asynchronous to overlap them."
        )
    if config.critic_only_steps >= config.steps > 0:
        yield "Only the critic will learn, since `steps` doesn't go past critic.warmup_steps."
    if "\\n" in config.data.system_prompt and "\n" not in config.data.system_prompt:
        yield f"data.system_prompt {_ESCAPED_NEWLINE_MESSAGE}"


def _unmet_requirements(config: Config) -> Iterator[tuple[Sequence[str], str]]:
    """Yields the fields that can't act in this config, with what they would need, in words."""
    if not config.selection.metric:
        yield ["selection.keep"], "selection.metric"
    if not config.selection.adaptive:
        yield ["selection.warmup_steps"], "selection.adaptive"
    if config.optimizer.schedule == "constant":
        yield ["optimizer.final_share"], "a decay"
    if config.steps - config.critic_only_steps <= config.optimizer.warmup_steps:
        yield ["optimizer.schedule"], "more steps than optimizer.warmup_steps"
    if config.data.supervised:
        yield _RL_ONLY_FIELDS, "rollouts, which supervised training has none of"
    if not config.critic.enabled:
        fields = ["critic.name", "critic.learning_rate", "critic.clip", "critic.warmup_steps"]
        yield fields, "critic.enabled"
    if not config.is_multi_turn:
        yield _EPISODE_FIELDS, "tools or an environment"
    if not config.critic.name:
        yield ["critic.revision"], "critic.name"
    if not config.teacher.name:
        yield ["teacher.revision", "teacher.weight"], "teacher.name"
    if not config.lora.rank:
        yield ["lora.alpha"], "lora.rank"
    if not config.model.yarn_factor:
        yield ["model.yarn_original"], "model.yarn_factor"
    if not config.loss.kl_weight:
        yield ["loss.kl_estimator"], "loss.kl_weight"
    if not config.loss.mask_mastered:
        yield ["loss.mastered_threshold", "loss.target_entropy"], "loss.mask_mastered"
    if not config.rollout.dynamic_sampling:
        yield ["rollout.dynamic_rounds"], "rollout.dynamic_sampling"
    # What a user's schedule ignores is found from its arguments.
    if config.rollout.schedule in ("sync", "sorted"):
        yield ["rollout.segments"], "the schedule segment"
    if config.rollout.schedule in ("sync", "segment"):
        yield ["rollout.overlap_cohorts"], "the schedule sorted"
    if config.rollout.schedule == "sync":
        yield ["rollout.cohort_batches"], "the schedule segment or sorted"
        if not config.rollout.asynchronous:
            yield ["rollout.max_staleness"], "the schedule segment or sorted"
    if not config.rollout.keeps_cache:
        yield ["rollout.keep_cache"], "responses that outlast a step"
    if not config.judge.url:
        yield ["judge.timeout", "judge.retries", "judge.api_key_env"], "judge.url"
    if not config.reward_model.name:
        yield ["reward_model.low", "reward_model.high"], "reward_model.name"


def unused_clipping_warnings(config: Config, set_by_user: Collection[str]) -> Iterator[str]:
    """Yields a warning for each clipping range that a built-in loss would never reach.

    If π_old is the learner's, the ratio is exactly 1 in a step's first update.
    """
    updates_per_step = config.optimizer.minibatches * config.optimizer.epochs
    if updates_per_step == 1 and config.loss.old_logprobs == "learner":
        for field in _changed_fields(config, set_by_user, ("loss.clip_", "loss.dual_clip")):
            yield (
                f"{field} has no effect without a second update in a step. "
                "Raise optimizer.minibatches or optimizer.epochs."
            )


def unused_evaluation_warnings(config: Config, set_by_user: Collection[str]) -> Iterator[str]:
    """Yields a warning for each `eval` field that the user set, for a run with no held-out rows."""
    for field in _changed_fields(config, set_by_user, ("eval.",)):
        yield f"{field} has no effect without held-out rows. Set data.eval."


def unused_rewards_warnings(config: Config, set_by_user: Collection[str]) -> Iterator[str]:
    """Yields a warning if the user set `rewards` for a run whose tasks each have their own."""
    if config.tasks and _changed_fields(config, set_by_user, ("rewards",)):
        yield "rewards has no effect beside `tasks`. Give each task its rewards."


def _changed_fields(
    config: Config, set_by_user: Collection[str], prefixes: tuple[str, ...]
) -> list[str]:
    """Returns the fields with these prefixes that the user set to other than their defaults."""
    return [
        field
        for field in fields_by_name()
        if field.startswith(prefixes)
        and field in set_by_user
        and _differs_from_default(config, field)
    ]


def _differs_from_default(config: Config, field: str) -> bool:
    get_value = operator.attrgetter(field)
    return bool(get_value(config) != get_value(Config()))


def unused_flag_warnings(command: str, fields: Sequence[str]) -> Iterator[str]:
    """Yields a warning for each field, given as a flag, that `eval` or `generate` doesn't read.

    Only flags are warned of, because a config file may serve several commands.
    """
    ignored = _IGNORED_BY_COMMAND[command]
    for field in fields:
        if field in ignored or not field.startswith(_READ_BY_COMMAND[command]):
            advice = f" Set {ignored[field]}." if ignored.get(field) else ""
            yield f"{field} has no effect on `rljax {command}`.{advice}"
