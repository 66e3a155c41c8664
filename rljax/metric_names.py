"""The names of rljax's own metrics. Any other name in a run's log is the user's."""

import re
from collections.abc import Collection

from rljax.errors import RljaxError

OF_SURROGATES = frozenset({"clip_low_fraction", "clip_high_fraction", "kl"})
_OF_EPISODES = (
    "turns",
    "calls",
    "failed_calls",
    "tool_tokens",
    "tool_seconds",
    "turn_limit_fraction",
)
_OWN = OF_SURROGATES | {
    *("step", "reward", "accuracy", "response_length", "truncated_fraction", "repeat_ratio"),
    *("entropy", "flat_fraction", "dropped_groups", "signal_fraction", "selected_fraction"),
    *("unscored_fraction", "missing_rewards", "reward_failures", "domination", "participation"),
    *("eta_proj", "eta_corr", "eta_eff", "loss", "grad_norm", "learning_rate", "updates"),
    *("skipped_updates", "mastered_fraction", "logprob_gap", "bubble_ratio", "decode_steps"),
    "importance_capped_fraction",
    *(f"{x}_tokens" for x in ("generated", "useful", "trained", "discarded", "reprefilled")),
    *("staleness", "max_staleness", "truncated_advantage"),
    *("value_loss", "explained_variance", "critic_grad_norm", "teacher_kl"),
    *(f"{x}_seconds" for x in ("step", "rollout", "reward", "update", "waiting")),
    *(*_OF_EPISODES, "restarted_episodes"),
}
# A task or a held-out set may come before it.
_OF_EVALUATIONS = re.compile(
    r"(.*/)?eval_(accuracy(_low|_high)?|pass_at_(k|\d+)|k|prompts|reward|rewards/.*|missing|loss"
    rf"|response_length|truncated_fraction|teacher_kl|{'|'.join(_OF_EPISODES)})"
)


def is_held_out(name: str) -> bool:
    return bool(_OF_EVALUATIONS.fullmatch(name))


def is_accuracy_or_pass_at_k(name: str) -> bool:
    return bool(re.fullmatch(r"accuracy|(.*/)?eval_(accuracy|pass_at_(k|\d+))", name))


def is_own(name: str, tasks: Collection[str] = ()) -> bool:
    plain = {name, *(name.removeprefix(f"{task}/") for task in tasks)}
    is_of_a_step = any(each in _OWN or each.startswith("rewards/") for each in plain)
    return is_of_a_step or is_held_out(name)


def check_free(who: str, names: Collection[str], tasks: Collection[str] = ()) -> None:
    for name in names:
        if not isinstance(name, str) or not name:
            raise RljaxError(f"{who} must name each metric by a string, not by {name!r}.")
        if is_own(name, tasks):
            raise RljaxError(f"{who} logs {name!r}, which is a metric of rljax's. Rename it.")
