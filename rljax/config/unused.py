"""The fields that act only under another, and would otherwise be ignored in silence."""

import operator
import re
from collections.abc import Callable, Iterator, Sequence

from rljax.config.annotations import annotations_by_name
from rljax.config.fields import Config
from rljax.config.recipes import is_preset
from rljax.errors import RljaxError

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


def warnings(config: Config) -> Iterator[str]:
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


def of_clipping(config: Config) -> Iterator[str]:
    """For the built-in losses, whose ratio is 1 in a step's first update."""
    updates = config.optimizer.minibatches * config.optimizer.epochs
    if updates == 1 and config.loss.old_logprobs == "learner":
        needed = "a second update in a step. Raise optimizer.minibatches or optimizer.epochs"
        yield from _chosen(config, ("loss.clip_", "loss.dual_clip"), needed)


def of_evaluation(config: Config) -> Iterator[str]:
    """For a run that has no held-out rows."""
    yield from _chosen(config, ("eval.",), "held-out rows. Set data.eval")


def _chosen(config: Config, prefixes: tuple[str, ...], needed: str) -> Iterator[str]:
    for field in annotations_by_name():
        if field.startswith(prefixes) and not is_preset(field, operator.attrgetter(field)(config)):
            yield f"{field} has no effect without {needed}."


def among_flags(command: str, fields: Sequence[str]) -> Iterator[str]:
    """A config has fields for every command, but a flag was meant for this one."""
    read, counterparts = _READ_BY[command]
    for field in fields:
        if field in counterparts or not field.startswith(read):
            instead = f" Set {counterparts[field]}." if counterparts.get(field) else ""
            yield f"{field} has no effect on `rljax {command}`.{instead}"
