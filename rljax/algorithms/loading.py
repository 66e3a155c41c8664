"""Turns the names in a config, or the objects given for them, into the parts of a method."""

import contextlib
import functools
import inspect
import operator
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import optax

from rljax.algorithms import estimators, surrogates
from rljax.algorithms.advantage_plugin import Estimator, EstimatorInputs, TokenColumns
from rljax.config import validation
from rljax.config.conversion import annotations_by_name, check_value
from rljax.config.fields import PLUG_IN_FIELDS, SURROGATES, Config
from rljax.errors import (
    RljaxError,
    check_not_python_placeholder,
    is_python_placeholder,
    unknown_name_error,
)
from rljax.importing import function_name, import_object
from rljax.learner.optimizer import Optimizer
from rljax.learner.surrogate import ARRAYS, Surrogate
from rljax.plugins import Extra, Plugin, Setting, plugin_warnings
from rljax.tasks.order import Curriculum, Epochs

# The config's fields that a plug-in may name, and whether it gets them or keeps its defaults.

# The fields that each kind of plug-in may name.
FIELDS = {
    "advantage": [
        *("advantage.maq_beta", "advantage.recenter"),
        *("advantage.whitening_alpha", "advantage.whitening_warmup"),
        *("critic.gamma", "critic.lam", "critic.adaptive_lam"),
    ],
    "loss": ["loss.clip_low", "loss.clip_high", "loss.dual_clip"],
    "optimizer": ["optimizer.b1", "optimizer.b2", "optimizer.weight_decay"],
    "curriculum": ["data.shuffle"],
}
_NONE_IS_OWN_DEFAULT = ("loss.clip_low", "loss.clip_high")
_METHODS = ("init", "update", "pick", "observe")


def user_plugins(config: Config, given: Mapping[str, Any]) -> dict[str, Any]:
    """The plug-ins that aren't ours, by kind."""
    parts = {
        kind: operator.attrgetter(field)(config) if given.get(kind) is None else given[kind]
        for kind, field in PLUG_IN_FIELDS.items()
    }
    return {
        kind: import_object(part) if isinstance(part, str) else part
        for kind, part in parts.items()
        if not isinstance(part, str) or (":" in part and not is_python_placeholder(part))
    }


def with_plugin_values(
    saved: dict[str, Any], config: Config, assigned: Collection[str], given: Mapping[str, Any]
) -> dict[str, Any]:
    """Returns `saved`, which is the config as JSON, with the values that the plug-ins get."""
    for field, value in _own_settings(config, assigned, given).items():
        section, name = field.split(".")
        saved = saved | {section: saved[section] | {name: value}}
    return saved


def overriding_defaults(
    config: Config, assigned: Collection[str], given: Mapping[str, Any]
) -> list[str]:
    """Returns the fields that were set to the config's default, where a plug-in has another."""
    if_unset = _own_settings(config, (), given)
    as_set = _own_settings(config, assigned, given)
    return [
        field
        for field, value in if_unset.items()
        if field not in as_set and value != operator.attrgetter(field)(config)
    ]


def _own_settings(
    config: Config, assigned: Collection[str], given: Mapping[str, Any]
) -> dict[str, Any]:
    """Returns, by field, the values of their own that the user's plug-ins keep."""
    found = {}
    for kind, part in user_plugins(config, given).items():
        for setting in settings_of(config, FIELDS[kind], assigned):
            name = setting.field.partition(".")[2]
            annotation = annotations_by_name()[setting.field]
            for value in _own_values(
                part, name, with_defaults=not setting.overrides_plugin_default
            ):
                with contextlib.suppress(RljaxError):  # The field can't hold a schedule, say.
                    found[setting.field] = check_value(name, value, annotation)
    return found


def _own_values(part: Any, name: str, *, with_defaults: bool) -> Iterator[Any]:
    """Yields what the part or its methods have bound to this argument, or have as its default."""
    for function in (part, *(getattr(part, method, None) for method in _METHODS)):
        if name in getattr(function, "keywords", {}):
            yield function.keywords[name]  # type: ignore[union-attr]
        elif with_defaults and callable(function):
            with contextlib.suppress(KeyError, TypeError, ValueError):
                yield inspect.signature(function).parameters[name].default


def settings_of(
    config: Config, fields: list[str], assigned: Collection[str] = ()
) -> tuple[Setting, ...]:
    settings = []
    for field in fields:
        value, default = map(operator.attrgetter(field), (config, Config()))
        is_assigned = field in assigned and field not in _NONE_IS_OWN_DEFAULT
        settings.append(Setting(field, value, value == default, is_assigned))
    return tuple(settings)


# Turns the names in a config, or the objects given for them, into the parts of a method.


def adamw(
    learning_rate: optax.Schedule, b1: float, b2: float, weight_decay: float
) -> optax.GradientTransformation:
    # A plain rate leaves Adam's count as the only one in the state.
    return optax.adamw(learning_rate(0), b1, b2, weight_decay=weight_decay)


_BUILT_IN: dict[str, Mapping[str, Any]] = {
    "advantage": estimators.BY_NAME,
    "loss": {name: getattr(surrogates, name) for name in SURROGATES},
    "optimizer": {"adamw": adamw},
    "curriculum": {"": Epochs},
}
_NO_EXTRA = Extra({})


class PluginLoader:
    """A user's part is made anew for each run. Ours are kept, so runs share their programs.

    Args:
        assigned: the fields that the user has set, which beat a plug-in's own defaults.
    """

    def __init__(
        self,
        config: Config,
        warn: Callable[[str], None],
        assigned: Collection[str] = (),
        **given: Any,
    ) -> None:
        self.config, self.warn, self.given = config, warn, given
        self.assigned = assigned
        self.extra = Extra(config.extra)

    def recorded(self, saved: dict[str, Any]) -> dict[str, Any]:
        """Returns config.json's content with the values that the plug-ins get."""
        return with_plugin_values(saved, self.config, self.assigned, self.given)

    @functools.cached_property
    def policy_loss(self) -> Surrogate:
        """The loss that the config names, or that was given in its place."""
        return self.surrogate(columns=dict.fromkeys(self.config.added_columns, np.float32))

    def surrogate(self, loss: Any = None, columns: Mapping[str, Any] | None = None) -> Surrogate:
        """`columns` has the dtypes of those that the responses have beyond the usual ones."""
        label, part, settings = self._find("loss", loss)
        width = self.config.rollout.max_new_tokens
        if any(part is ours for ours in _BUILT_IN["loss"].values()):
            made = _our_surrogate(label, part, settings, width)
            self._warn_of(validation.unused_clipping_warnings(self.config))
        else:
            made = _surrogate(label, part, settings, width, self.extra, columns or {})
            made.check_responses_are_independent()
        self._warn_of(plugin_warnings(settings, made.plugin))
        if self.config.loss.kl_weight and "kl" in made.metrics:
            raise RljaxError(f"{label} logs 'kl', and so does loss.kl_weight. Rename it.")
        return made

    def estimator(self, dimensions: int) -> Estimator:
        (label, part, settings), rollout = self._find("advantage"), self.config.rollout
        trial = EstimatorInputs.dummy(rollout.prompts, rollout.group_size, dimensions)
        columns = TokenColumns(self.config.added_columns, rollout.max_new_tokens)
        made = Estimator(label, part, self.extra, settings, trial, columns)
        self._warn_of(made.warnings)
        return made

    def curricula(self, rows: list[list[Any]], all_rows: int) -> list[Curriculum]:
        """One for each task's rows. `all_rows` counts those that were dropped too."""
        label, part, settings = self._find("curriculum")
        if not callable(part) and list(map(len, rows)) != [all_rows]:
            raise RljaxError(
                f"{label} is one object, but the run has several tasks or has dropped prompts. "
                "Give its class, which is then made for each task with the `rows` that are left."
            )
        seed = self.config.seed
        made = [Curriculum(label, part, self.extra, settings, *x, seed) for x in enumerate(rows)]
        self._warn_of(made[0].warnings)
        return made

    @functools.cached_property
    def optimizer(self) -> Optimizer:
        (label, part, settings), config = self._find("optimizer"), self.config.optimizer
        if part is adamw:
            return _our_optimizer(label, settings, config.max_grad_norm)
        factory = (lambda: part) if hasattr(part, "update") else part
        plugin = Plugin(label, factory, ["learning_rate"], self.extra, settings)
        rate_fields = ["optimizer.learning_rate", "optimizer.warmup_steps", "optimizer.schedule"]
        if self.config.critic.enabled:
            rate_fields.append("critic.learning_rate")
        rate = settings_of(self.config, rate_fields)
        if "learning_rate" not in plugin.names:
            # These fields reach a plug-in through the one argument.
            changed = " and ".join(setting.field for setting in rate if not setting.is_default)
            self._warn_of(
                [f"{label} has a rate of its own, in place of {changed}."] * bool(changed)
            )
        self._warn_of(plugin_warnings(settings, plugin))
        return Optimizer(plugin, config.max_grad_norm)

    def _find(self, kind: str, part: Any = None) -> tuple[str, Any, tuple[Setting, ...]]:
        field, ours = PLUG_IN_FIELDS[kind], _BUILT_IN[kind]
        part = self.given.get(kind) if part is None else part
        part = operator.attrgetter(field)(self.config) if part is None else part
        label = f"The {kind} {part if isinstance(part, str) else function_name(part)!r}"
        if isinstance(part, str):
            check_not_python_placeholder(part, field)
            if part not in ours and ":" not in part:
                raise unknown_name_error(field, part, ours)
            part = ours[part] if part in ours else import_object(part)
        # Our defaults are the config's, so runs that assign them can still share their programs.
        is_ours = any(part is each for each in ours.values())
        assigned = () if is_ours else self.assigned
        fields = FIELDS[kind]
        return label, part, settings_of(self.config, fields, assigned)

    def _warn_of(self, warnings: Iterable[str]) -> None:
        for warning in warnings:
            self.warn(warning)


def _surrogate(
    label: str,
    function: Any,
    settings: tuple[Setting, ...],
    width: int,
    extra: Extra,
    columns: Mapping[str, Any],
) -> Surrogate:
    offered = [*ARRAYS, *columns, "step"]
    plugin = Plugin(label, function, offered, extra, settings, on_request=["ref_logprobs"])
    owners = function, getattr(function, "func", None)
    skips = any(getattr(owner, "skips_zero_advantages", False) for owner in owners)
    return Surrogate(plugin, width, columns, skips)


@functools.cache
def _our_surrogate(label: str, function: Any, settings: tuple, width: int) -> Surrogate:
    return _surrogate(label, function, settings, width, _NO_EXTRA, {})


@functools.cache
def _our_optimizer(label: str, settings: tuple, max_grad_norm: float) -> Optimizer:
    return Optimizer(Plugin(label, adamw, ["learning_rate"], _NO_EXTRA, settings), max_grad_norm)
