"""Loads a method's plug-ins: its advantage estimator, loss, optimizer, curriculum and schedule.

A plug-in's definition is the function, class or object behind it. It comes from a built-in name in
the config, from `file.py:name` in the config, or from an argument in Python, which beats both.
`PluginLoader` wraps each definition for the code that calls it. The functions after it work out
which values of the config's fields a user's plug-ins really use, for the run's config.json.
"""

import contextlib
import functools
import inspect
import operator
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import optax

from rljax.algorithms import builtin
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
from rljax.learner.objective import ARRAYS, Surrogate
from rljax.learner.optimizer import Optimizer
from rljax.models.spec import ModelSpec
from rljax.plugins import Extra, Plugin, Setting, plugin_warnings
from rljax.rollout import schedules
from rljax.rollout.sampler import StatefulSchedule
from rljax.tasks.order import Curriculum, Epochs

# The config fields that each kind of plug-in may name as arguments.
_FIELDS_BY_KIND = {
    "advantage": [
        *("advantage.maq_beta", "advantage.recenter"),
        *("advantage.whitening_alpha", "advantage.whitening_warmup"),
        *("critic.gamma", "critic.lam", "critic.adaptive_lam", "advantage.kl_penalty"),
    ],
    "loss": ["loss.clip_low", "loss.clip_high", "loss.dual_clip"],
    "optimizer": ["optimizer.b1", "optimizer.b2", "optimizer.weight_decay"],
    "curriculum": ["data.shuffle"],
    "schedule": [f"rollout.{name}" for name in schedules.SETTINGS],
}
# For these fields, None means "use the loss's default", even if the user has assigned it.
_NONE_KEEPS_PLUGIN_DEFAULT = ("loss.clip_low", "loss.clip_high")
# The methods of a plug-in object that are called with the arguments that they name.
_PLUGIN_METHODS = ("init", "update", "pick", "observe", "admit", "choose")
_NO_EXTRA = Extra({})


def adamw(
    learning_rate: optax.Schedule, b1: float, b2: float, weight_decay: float
) -> optax.GradientTransformation:
    """Returns the built-in optimizer."""
    # Given a schedule, optax would keep a second count of updates in the state, beside Adam's.
    return optax.adamw(learning_rate(0), b1, b2, weight_decay=weight_decay)


_BUILT_IN: dict[str, Mapping[str, Any]] = {
    "advantage": builtin.ESTIMATORS_BY_NAME,
    "loss": {name: getattr(builtin, name) for name in SURROGATES},
    "optimizer": {"adamw": adamw},
    "curriculum": {"": Epochs},
    "schedule": schedules.BY_NAME,
}


class PluginLoader:
    """Makes the plug-ins of one run.

    A user's plug-in is made anew for each run. The built-in losses and the built-in optimizer are
    cached, so that the runs in one process share their compiled programs.

    Args:
        warn: is called with each warning, such as for a setting that a plug-in ignores.
        assigned: the fields that the recipe or the user has set, which beat a plug-in's defaults.
        set_by_user: those of them that aren't the recipe's.
        given: definitions from Python, by kind, such as `loss=my_loss`. None counts as not given.
    """

    def __init__(
        self,
        config: Config,
        warn: Callable[[str], None],
        assigned: Collection[str] = (),
        set_by_user: Collection[str] = (),
        **given: Any,
    ) -> None:
        self.config = config
        self.warn = warn
        self.assigned = assigned
        self.set_by_user = set_by_user
        self.given = given
        self.extra = Extra(config.extra)
        self._estimator: Estimator | None = None

    @functools.cached_property
    def policy_loss(self) -> Surrogate:
        """The loss that the config names, or that was given in its place.

        It may name the columns that the advantage returns, so call `estimator` first.
        """
        columns = dict.fromkeys(self.config.added_columns, np.float32)
        estimator = self._estimator
        if estimator is None:
            return self.surrogate(columns=columns)
        if estimator.column_dtypes is None:
            # The estimator had no trial call. Its first step must return what the loss names.
            _, definition, _ = self._resolve("loss")
            return self.surrogate(columns=columns | _unknown_arguments(definition))
        surrogate = self.surrogate(columns=columns | estimator.column_dtypes)
        for name in sorted(estimator.column_dtypes.keys() - surrogate.names):
            self.warn(f"{estimator.label} returns {name!r}, but the loss doesn't name it.")
        return surrogate

    @property
    def advantage_reads_reference(self) -> bool:
        """Whether the estimator, if one has been made, names `ref_logprobs`."""
        return bool(self._estimator and self._estimator.reads_reference)

    @functools.cached_property
    def schedule(self) -> StatefulSchedule:
        """The schedule that the config names, or that was given in its place."""
        label, definition, settings = self._resolve("schedule")
        schedule = StatefulSchedule(label, definition, self.config.rollout, self.extra, settings)
        if not _is_built_in("schedule", definition):  # Validation warns for those.
            self._warn_all(schedule.warnings)
        return schedule

    def surrogate(self, loss: Any = None, columns: Mapping[str, Any] | None = None) -> Surrogate:
        """Returns a per-token loss, ready for the learner.

        Args:
            loss: a name or a function. By default, the run's loss.
            columns: the dtypes of the per-token columns that responses have beyond the usual ones.
        """
        label, definition, settings = self._resolve("loss", loss)
        width = self.config.rollout.max_new_tokens
        if _is_built_in("loss", definition):
            surrogate = _built_in_surrogate(label, definition, settings, width)
            self._warn_all(validation.unused_clipping_warnings(self.config, self.set_by_user))
        else:
            surrogate = _make_surrogate(
                label, definition, settings, width, self.extra, columns or {}
            )
            surrogate.check_responses_are_independent()
        self._warn_all(plugin_warnings(settings, surrogate.plugin))
        if self.config.loss.kl_weight and "kl" in surrogate.metrics:
            raise RljaxError(f"{label} logs 'kl', and so does loss.kl_weight. Rename it.")
        return surrogate

    def estimator(self, dimensions: int) -> Estimator:
        """Returns the advantage estimator, for rewards with this number of dimensions."""
        label, definition, settings = self._resolve("advantage")
        if definition is builtin.ESTIMATORS_BY_NAME["gae"] and self.config.advantage.kl_penalty:
            definition = builtin.gae_with_kl_penalty  # Only this one needs a reference model.
        rollout = self.config.rollout
        trial_inputs = EstimatorInputs.dummy(rollout.prompts, rollout.group_size, dimensions)
        columns = TokenColumns(self.config.added_columns, rollout.max_new_tokens)
        estimator = Estimator(label, definition, self.extra, settings, trial_inputs, columns)
        self._warn_all(estimator.warnings)
        self._estimator = estimator
        return estimator

    def curricula(self, rows_by_task: list[list[Any]], total_rows: int) -> list[Curriculum]:
        """Returns a curriculum for each task. `total_rows` counts the dropped rows too."""
        label, definition, settings = self._resolve("curriculum")
        is_one_whole_task = [len(rows) for rows in rows_by_task] == [total_rows]
        if not callable(definition) and not is_one_whole_task:
            raise RljaxError(
                f"{label} is one object, but the run has several tasks or has dropped prompts. "
                "Give its class, which is then made for each task with the `rows` that are left."
            )
        curricula = [
            Curriculum(label, definition, self.extra, settings, task, rows, self.config.seed)
            for task, rows in enumerate(rows_by_task)
        ]
        self._warn_all(curricula[0].warnings)
        return curricula

    @functools.cached_property
    def optimizer(self) -> Optimizer:
        """The optimizer that the config names, or that was given in its place."""
        label, definition, settings = self._resolve("optimizer")
        max_grad_norm = self.config.optimizer.max_grad_norm
        if definition is adamw:
            return _built_in_optimizer(label, settings, max_grad_norm)
        is_transformation = hasattr(definition, "update")
        factory = (lambda: definition) if is_transformation else definition
        plugin = Plugin(label, factory, ["learning_rate"], self.extra, settings)
        if "learning_rate" not in plugin.names:
            self._warn_of_ignored_rate(label)
        self._warn_all(plugin_warnings(settings, plugin))
        return Optimizer(plugin, max_grad_norm)

    def check_optimizer(self, spec: ModelSpec) -> None:
        """Tries a user's optimizer on the shapes of this model's weights."""
        _, definition, _ = self._resolve("optimizer")
        if not _is_built_in("optimizer", definition):
            self.optimizer.check(spec)

    def with_plugin_values(self, config_json: dict[str, Any]) -> dict[str, Any]:
        """Returns the config's JSON, with the values that the user's plug-ins keep in its place."""
        for field, value in _values_kept_by_plugins(self.config, self.assigned, self.given).items():
            section, name = field.split(".")
            config_json = config_json | {section: config_json[section] | {name: value}}
        return config_json

    def _resolve(self, kind: str, choice: Any = None) -> tuple[str, Any, tuple[Setting, ...]]:
        """Returns a plug-in's label for messages, its definition, and the settings it may name."""
        if choice is None:
            choice = _chosen_plugin(kind, self.config, self.given)
        if isinstance(choice, str):
            label = f"The {kind} {choice!r}"
            definition = _definition_named(kind, choice)
        else:
            label = f"The {kind} {function_name(choice)!r}"
            definition = choice
        # A built-in's defaults are the config's, so runs that assign them still share programs.
        assigned = () if _is_built_in(kind, definition) else self.assigned
        return label, definition, _read_settings(self.config, _FIELDS_BY_KIND[kind], assigned)

    def _warn_of_ignored_rate(self, label: str) -> None:
        """Warns of the set fields that reach an optimizer only through `learning_rate`."""
        fields = ["optimizer.learning_rate", "optimizer.warmup_steps", "optimizer.schedule"]
        if self.config.critic.enabled:
            fields.append("critic.learning_rate")
        settings = _read_settings(self.config, fields)
        changed = " and ".join(setting.field for setting in settings if not setting.is_default)
        if changed:
            self.warn(f"{label} has a rate of its own, in place of {changed}.")

    def _warn_all(self, warnings: Iterable[str]) -> None:
        for warning in warnings:
            self.warn(warning)


def user_plugins(config: Config, given: Mapping[str, Any]) -> dict[str, Any]:
    """Returns, by kind, the definitions that were given in Python or named as `file.py:name`."""
    definitions = {}
    for kind in PLUG_IN_FIELDS:
        choice = _chosen_plugin(kind, config, given)
        if not isinstance(choice, str):
            definitions[kind] = choice
        elif ":" in choice and not is_python_placeholder(choice):
            definitions[kind] = import_object(choice)
    return definitions


def fields_overriding_plugin_defaults(
    config: Config, assigned: Collection[str], given: Mapping[str, Any]
) -> list[str]:
    """Returns the fields that were assigned the config's default, where a plug-in has another."""
    kept_if_unassigned = _values_kept_by_plugins(config, (), given)
    kept = _values_kept_by_plugins(config, assigned, given)
    return [
        field
        for field, value in kept_if_unassigned.items()
        if field not in kept and value != operator.attrgetter(field)(config)
    ]


def _values_kept_by_plugins(
    config: Config, assigned: Collection[str], given: Mapping[str, Any]
) -> dict[str, Any]:
    """Returns, by field, the values that the user's plug-ins use in place of the config's."""
    kept = {}
    for kind, definition in user_plugins(config, given).items():
        for setting in _read_settings(config, _FIELDS_BY_KIND[kind], assigned):
            annotation = annotations_by_name()[setting.field]
            for value in _preset_values(definition, setting):
                # A default that the field can't hold, such as a schedule, isn't recorded.
                with contextlib.suppress(RljaxError):
                    kept[setting.field] = check_value(setting.argument, value, annotation)
    return kept


def _preset_values(definition: Any, setting: Setting) -> Iterator[Any]:
    """Yields the values that a definition and its methods keep for a setting's argument.

    A value that `functools.partial` has bound always stands. A parameter's default stands unless
    the setting overrides it.
    """
    methods = [getattr(definition, name, None) for name in _PLUGIN_METHODS]
    for function in (definition, *methods):
        bound_by_partial = getattr(function, "keywords", {})
        if setting.argument in bound_by_partial:
            yield bound_by_partial[setting.argument]
        elif callable(function) and not setting.overrides_plugin_default:
            with contextlib.suppress(KeyError, TypeError, ValueError):
                yield inspect.signature(function).parameters[setting.argument].default


def _read_settings(
    config: Config, fields: list[str], assigned: Collection[str] = ()
) -> tuple[Setting, ...]:
    """Returns each field's value in the config, and whether the user has chosen it."""
    defaults = Config()
    settings = []
    for field in fields:
        read = operator.attrgetter(field)
        value = read(config)
        is_default = value == read(defaults)
        is_assigned = field in assigned and field not in _NONE_KEEPS_PLUGIN_DEFAULT
        settings.append(Setting(field, value, is_default=is_default, is_assigned=is_assigned))
    return tuple(settings)


def _chosen_plugin(kind: str, config: Config, given: Mapping[str, Any]) -> Any:
    """Returns what was given in Python for this kind of plug-in, or else the config's name."""
    if given.get(kind) is not None:
        return given[kind]
    return operator.attrgetter(PLUG_IN_FIELDS[kind])(config)


def _definition_named(kind: str, name: str) -> Any:
    """Returns the built-in definition of this name, or imports `file.py:name`."""
    field = PLUG_IN_FIELDS[kind]
    check_not_python_placeholder(name, field)
    if name in _BUILT_IN[kind]:
        return _BUILT_IN[kind][name]
    if ":" not in name:
        raise unknown_name_error(field, name, _BUILT_IN[kind])
    return import_object(name)


def _is_built_in(kind: str, definition: Any) -> bool:
    return any(definition is built_in for built_in in _BUILT_IN[kind].values())


def _unknown_arguments(loss: Any) -> dict[str, Any]:
    """Returns, as float32 columns, the required arguments of a loss that rljax doesn't provide."""
    settings = (field.rpartition(".")[2] for field in _FIELDS_BY_KIND["loss"])
    known = {*ARRAYS, *settings, "step", "extra"}
    try:
        parameters = inspect.signature(loss).parameters.values()
    except (TypeError, ValueError):  # `Plugin` will say that it is no function.
        return {}
    return {
        parameter.name: np.float32
        for parameter in parameters
        if parameter.default is parameter.empty
        and parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
        and parameter.name not in known
    }


def _make_surrogate(
    label: str,
    function: Any,
    settings: tuple[Setting, ...],
    width: int,
    extra: Extra,
    columns: Mapping[str, Any],
) -> Surrogate:
    offered = [*ARRAYS, *columns, "step"]
    plugin = Plugin(label, function, offered, extra, settings, on_request=["ref_logprobs"])
    # `functools.partial` doesn't pass on the attributes of the function that it wraps.
    wrapped = getattr(function, "func", None)
    skips_zero_advantages = any(
        getattr(owner, "skips_zero_advantages", False) for owner in (function, wrapped)
    )
    return Surrogate(plugin, width, columns, skips_zero_advantages)


@functools.cache
def _built_in_surrogate(label: str, function: Any, settings: tuple, width: int) -> Surrogate:
    return _make_surrogate(label, function, settings, width, _NO_EXTRA, {})


@functools.cache
def _built_in_optimizer(label: str, settings: tuple, max_grad_norm: float) -> Optimizer:
    return Optimizer(Plugin(label, adamw, ["learning_rate"], _NO_EXTRA, settings), max_grad_norm)
