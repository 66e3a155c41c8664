"""The checks that concern several fields at once."""

import dataclasses
import operator
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from ml_collections import ConfigDict

from rljax import redaction
from rljax.config.conversion import annotations_by_name, build
from rljax.config.fields import (
    ESTIMATORS,
    OF_EPISODES,
    PLUG_INS,
    SELECTION_METRICS,
    SURROGATES,
    Config,
)
from rljax.config.recipes import is_preset
from rljax.errors import RljaxError, from_python, is_from_python, unknown_name
from rljax.importing import function_name

# The checks that concern several fields at once.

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


# The fields that act only under another, and would otherwise be ignored in silence.

_ESCAPED_NEWLINE = re.compile(r"\\n(?!(e|eq|eg|u|ot|otin|abla|ewline|mid|leq|geq)\b)")  # Not LaTeX.
_NO_LINE_BREAK = (
    "has a backslash and an n, which is no line break. For one in a shell, write $'…\\n…'."
)
_OF_SAMPLING = tuple(
    name
    for name in annotations_by_name()
    if name.startswith(("rollout.", "episodes.", "advantage.", "selection.", "keep_all_samples"))
    and name not in ("rollout.prompts", "rollout.max_new_tokens", "rollout.stop")
)
_OF_EPISODES = tuple(
    name for name in annotations_by_name() if name.startswith(("episodes.", "rollout.max_turns"))
)
# What each needs, in words and as a test.
_NEEDS: list[tuple[tuple[str, ...], str, Callable[[Config], object]]] = [
    (("selection.keep",), "selection.metric", lambda c: c.selection.metric),
    (("selection.warmup_steps",), "selection.adaptive", lambda c: c.selection.adaptive),
    (("optimizer.final_share",), "a decay", lambda c: c.optimizer.schedule != "constant"),
    (
        ("optimizer.schedule",),
        "more steps than optimizer.warmup_steps",
        lambda c: c.steps - c.idle_steps > c.optimizer.warmup_steps,
    ),
    (
        _OF_SAMPLING,
        "rollouts, which supervised training has none of",
        lambda c: not c.data.supervised,
    ),
    (
        tuple(f"critic.{x}" for x in ("name", "learning_rate", "clip", "warmup_steps")),
        "critic.enabled",
        lambda c: c.critic.enabled,
    ),
    (_OF_EPISODES, "tools or an environment", lambda c: c.has_turns),
    (("critic.revision",), "critic.name", lambda c: c.critic.name),
    (("teacher.revision", "teacher.weight"), "teacher.name", lambda c: c.teacher.name),
    (("lora.alpha",), "lora.rank", lambda c: c.lora.rank),
    (("model.yarn_original",), "model.yarn_factor", lambda c: c.model.yarn_factor),
    (("loss.kl_estimator",), "loss.kl_weight", lambda c: c.loss.kl_weight),
    (
        ("loss.mastered_threshold", "loss.target_entropy"),
        "loss.mask_mastered",
        lambda c: c.loss.mask_mastered,
    ),
    (("rollout.dynamic_rounds",), "rollout.dynamic_sampling", lambda c: c.rollout.dynamic_sampling),
    (("rollout.segments",), "the schedule segment", lambda c: c.rollout.schedule == "segment"),
    (("rollout.overlap_cohorts",), "the schedule sorted", lambda c: c.rollout.schedule == "sorted"),
    (
        ("rollout.cohort_batches", "rollout.max_staleness"),
        "the schedule segment or sorted",
        lambda c: c.rollout.schedule != "sync",
    ),
    (("rollout.keep_cache",), "responses that outlast a step", lambda c: c.rollout.keeps_cache),
    (("judge.timeout", "judge.retries", "judge.api_key_env"), "judge.url", lambda c: c.judge.url),
    (("reward_model.low", "reward_model.high"), "reward_model.name", lambda c: c.reward_model.name),
]
_OF_A_MODEL = (
    *("seed", "model.", "mesh.", "data.system_prompt", "data.template"),
    *("rollout.max_new_tokens", "rollout.temperature", "rollout.stop"),
    *("tools", "environment", *_OF_EPISODES),
)
_SAMPLING = ("max_new_tokens", "temperature", "top_k", "top_p")
# The fields that each command reads, and others with what to set in their place.
_READ_BY = {
    "eval": (
        (
            *_OF_A_MODEL,
            *("eval.", "data.", "tasks", "rewards", "main_reward", "full_marks", "hosts."),
            *("scoring.", "judge.", "reward_model.", "learner."),
            *("rollout.slots", "rollout.cache_tokens", "rollout.prompts"),
        ),
        {f"rollout.{name}": f"eval.{name}" for name in ("top_k", "top_p")}
        | {"rollout.group_size": "eval.samples", "model.name": "", "eval.every": ""},
    ),
    "generate": (
        (*_OF_A_MODEL, "rollout.top_k", "rollout.top_p"),
        {f"eval.{name}": f"rollout.{name}" for name in _SAMPLING} | {"model.name": ""},
    ),
}


def unused_field_warnings(config: Config) -> Iterator[str]:
    for fields, needed, holds in _NEEDS:
        for field in fields if not holds(config) else ():
            value, default = map(operator.attrgetter(field), (config, Config()))
            if value != default:
                yield f"{field} has no effect without {needed}."
    if config.idle_steps >= config.steps > 0:
        yield "Only the critic will learn, since `steps` doesn't go past critic.warmup_steps."
    if "\\n" in config.data.system_prompt and "\n" not in config.data.system_prompt:
        yield f"data.system_prompt {_NO_LINE_BREAK}"


def check_quoting(config: Config) -> None:
    """Refuses a template or a stop string that a shell has changed, which would never match."""
    texts = [("data.template", config.data.template)]
    texts += [("rollout.stop", string) for string in config.rollout.stop]
    for field, text in texts:
        if _ESCAPED_NEWLINE.search(text) and "\n" not in text:
            raise RljaxError(f"{field} {_NO_LINE_BREAK}")
        if field == "rollout.stop" and re.fullmatch(r"\[[^][]+,[^][]+\]", text):
            raise RljaxError(
                f"rollout.stop has the one string {text!r}. In a list, quote each string, and "
                "quote the whole list for the shell."
            )


def unused_clipping_warnings(config: Config) -> Iterator[str]:
    """For the built-in losses, whose ratio is 1 in a step's first update."""
    updates = config.optimizer.minibatches * config.optimizer.epochs
    if updates == 1 and config.loss.old_logprobs == "learner":
        needed = "a second update in a step. Raise optimizer.minibatches or optimizer.epochs"
        yield from _chosen(config, ("loss.clip_", "loss.dual_clip"), needed)


def unused_evaluation_warnings(config: Config) -> Iterator[str]:
    """For a run that has no held-out rows."""
    yield from _chosen(config, ("eval.",), "held-out rows. Set data.eval")


def _chosen(config: Config, prefixes: tuple[str, ...], needed: str) -> Iterator[str]:
    for field in annotations_by_name():
        if field.startswith(prefixes) and not is_preset(field, operator.attrgetter(field)(config)):
            yield f"{field} has no effect without {needed}."


def unused_flag_warnings(command: str, fields: Sequence[str]) -> Iterator[str]:
    """A config has fields for every command, but a flag was meant for this one."""
    read, counterparts = _READ_BY[command]
    for field in fields:
        if field in counterparts or not field.startswith(read):
            instead = f" Set {counterparts[field]}." if counterparts.get(field) else ""
            yield f"{field} has no effect on `rljax {command}`.{instead}"
