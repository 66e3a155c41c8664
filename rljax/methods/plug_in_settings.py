"""The config's fields that a plug-in may name, and whether it gets them or keeps its defaults."""

import contextlib
import inspect
import operator
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from rljax.config.annotations import annotations_by_name, checked
from rljax.config.fields import PLUG_INS, Config
from rljax.errors import RljaxError, is_from_python
from rljax.importing import import_object
from rljax.plugins import Setting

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


def users_parts(config: Config, given: Mapping[str, Any]) -> dict[str, Any]:
    """The plug-ins that aren't ours, by kind."""
    parts = {
        kind: operator.attrgetter(field)(config) if given.get(kind) is None else given[kind]
        for kind, field in PLUG_INS.items()
    }
    return {
        kind: import_object(part) if isinstance(part, str) else part
        for kind, part in parts.items()
        if not isinstance(part, str) or (":" in part and not is_from_python(part))
    }


def recorded(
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
    for kind, part in users_parts(config, given).items():
        for setting in settings_of(config, FIELDS[kind], assigned):
            name = setting.field.partition(".")[2]
            annotation = annotations_by_name()[setting.field]
            for value in _own_values(part, name, with_defaults=not setting.beats_plug_ins_default):
                with contextlib.suppress(RljaxError):  # The field can't hold a schedule, say.
                    found[setting.field] = checked(name, value, annotation)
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
