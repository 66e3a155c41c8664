"""How a part of a method is called, be it ours or a user's: with the arguments that it names."""

import difflib
import inspect
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, NamedTuple

from rljax import redaction
from rljax.errors import RljaxError, described, unknown_name

# How a part of a method is called, be it ours or a user's: with the arguments that it names.


class Setting(NamedTuple):
    """A field of the config, which a plug-in may name as an argument."""

    field: str
    value: Any
    is_default: bool
    is_assigned: bool = False  # The user has set it, perhaps to its default.

    @property
    def beats_plug_ins_default(self) -> bool:
        return self.is_assigned or not self.is_default


class Extra(Mapping[str, Any]):
    """`config.extra`. It notes what is read, so that a misspelt flag doesn't go unnoticed."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        self._values, self.unread = values, set(values)

    def __getitem__(self, name: str) -> Any:
        if name not in self._values:
            raise KeyError(
                f"config.extra.{name} isn't set. It has: {', '.join(self._values) or 'nothing'}"
            )
        redaction.check_present(self._values[name], f"config.extra.{name}")
        self.unread.discard(name)
        return self._values[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)


class Plugin:
    """Equal only to itself, so what is compiled for one is never used for another.

    Args:
        label: how messages name it.
        offered: the arguments that it may name, beside `extra` and the settings.
        settings: a parameter's own default stands, unless the user has set that field.
        on_request: those of `offered` that are costly, and that `**kwargs` therefore doesn't get.
    """

    def __init__(
        self,
        label: str,
        function: Callable[..., Any],
        offered: Collection[str],
        extra: Extra,
        settings: Collection[Setting] = (),
        on_request: Collection[str] = (),
    ) -> None:
        self.label, self._function = label, function
        try:
            parameters = list(inspect.signature(function).parameters.values())
        except (TypeError, ValueError) as error:
            raise RljaxError(f"{label} must be a function, whose signature can be read.") from error
        by_name = {setting.field.rpartition(".")[2]: setting for setting in settings}
        known = [*offered, *by_name, "extra"]
        plain = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
        required = [p for p in plain if p.default is p.empty]
        for parameter in required:
            _check(label, parameter, known, by_name.get(parameter.name))
        names = {p.name for p in plain}
        self.warnings = [
            f"{label} has the argument {name!r}, which keeps its default. Did you mean {near[0]!r}?"
            for name in sorted(names - set(known) - getattr(function, "keywords", {}).keys())
            if (near := difflib.get_close_matches(name, set(known) - names, n=1, cutoff=0.85))
        ]
        if any(p.kind is p.VAR_KEYWORD for p in parameters):
            names |= set(known) - set(on_request)
        # What `functools.partial` has bound stays as it is.
        self.names = frozenset(names.intersection(known) - getattr(function, "keywords", {}).keys())
        stated = {p.name for p in required}
        stated |= {name for name, setting in by_name.items() if setting.beats_plug_ins_default}
        self._bound = {name: by_name[name].value for name in stated & by_name.keys()}
        self._bound["extra"] = extra

    def __call__(self, **offered: Any) -> Any:
        arguments = {name: x for name, x in (offered | self._bound).items() if name in self.names}
        try:
            return self._function(**arguments)
        except RljaxError:
            raise
        except Exception as error:
            raise RljaxError(f"{self.label} raised {described(error)}") from error


def warnings_of(settings: Collection[Setting], *plugins: Plugin) -> list[str]:
    """Of a part's functions, and for each changed field that none of them names."""
    return [warning for plugin in plugins for warning in plugin.warnings] + [
        f"{plugins[0].label} doesn't name {name!r}, so {setting.field} has no effect."
        for setting in settings
        if not setting.is_default
        and not any((name := setting.field.rpartition(".")[2]) in p.names for p in plugins)
    ]


def split_metrics(label: str, result: Any) -> tuple[Any, dict[str, Any]]:
    """A plug-in returns its values alone, or with a mapping of metrics."""
    if not isinstance(result, tuple):
        return result, {}
    if len(result) != 2 or not isinstance(result[1], Mapping):
        raise RljaxError(f"{label} returned a tuple, which must be (values, {{name: metric}}).")
    return result[0], dict(result[1])


def check_shape(label: str, what: str, values: Any, axes: str, shape: tuple[int, ...]) -> None:
    if getattr(values, "shape", None) != shape:
        has_shape = hasattr(values, "shape")
        found = f"shape {list(values.shape)}" if has_shape else f"a {type(values).__name__}"
        raise RljaxError(
            f"{label} must return {what}, of shape {axes}. For {list(shape)} it returned {found}."
        )


def _check(
    label: str, parameter: inspect.Parameter, known: list[str], setting: Setting | None
) -> None:
    name = parameter.name
    if parameter.kind is parameter.POSITIONAL_ONLY:
        raise RljaxError(f"{label} must accept {name!r} by keyword.")
    if name not in known:
        hint = str(unknown_name("argument", name, known))
        listed = f" It may name: {', '.join(known)}." * ("Did you mean" in hint)
        raise RljaxError(f"{label} can't be called. {hint}{listed}")
    if setting and setting.value is None:
        raise RljaxError(f"{label} needs {name!r}. Set {setting.field}, or give it a default.")


# The names of rljax's own metrics. Any other name in a run's log is the user's.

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
