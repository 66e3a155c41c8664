"""Between ConfigDicts and dataclasses, by each field's annotation."""

import copy
import dataclasses
import json
import math
import numbers
import os
import types
import typing
from collections.abc import Mapping
from typing import Annotated, Any, Literal, TypeVar

from ml_collections import ConfigDict, config_dict

from rljax.config.fields import Config, Location, Locations, Rule, Strings, Users
from rljax.errors import RljaxError, unknown_name

# Our fields, under the names that TRL, verl and Tunix give them.

_THEIRS = {
    "steps": "max_steps total_training_steps num_train_epochs total_epochs",
    "workdir": "output_dir default_local_dir",
    "model.name": "model_name_or_path model_name path",
    "model.revision": "model_revision",
    "model.template_kwargs": "chat_template_kwargs apply_chat_template_kwargs",
    "lora.rank": "lora_r lora_rank r",
    "lora.alpha": "lora_alpha",
    "data.train": "train_dataset train_files dataset_name",
    "data.eval": "eval_dataset val_files",
    "data.prompt_column": "prompt_key",
    "data.max_prompt_tokens": "max_prompt_length",
    "rewards": "reward_funcs reward_fns reward_weights custom_reward_function",
    "rollout.prompts": (
        "batch_size train_batch_size generation_batch_size per_device_train_batch_size"
    ),
    "rollout.group_size": "num_generations n",
    "rollout.max_new_tokens": (
        "max_completion_length max_response_length max_tokens_to_generate response_length"
    ),
    "rollout.stop": "stop_strings",
    "advantage.estimator": "adv_estimator scale_rewards",
    "advantage.truncated": "mask_truncated_completions",
    "loss.kl_weight": "beta kl_loss_coef kl_coef",
    "loss.kl_estimator": "kl_loss_type",
    "loss.clip_low": "epsilon clip_ratio clip_ratio_low",
    "loss.clip_high": "epsilon_high clip_ratio_high",
    "loss.dual_clip": "clip_ratio_c",
    "loss.aggregation": "loss_type loss_agg_mode",
    "loss.entropy_weight": "entropy_coeff entropy_coef",
    "optimizer.learning_rate": "lr",
    "optimizer.schedule": "lr_scheduler_type warmup_style",
    "optimizer.final_share": "min_lr_ratio min_lr_rate",
    "optimizer.warmup_steps": "lr_warmup_steps warmup_ratio",
    "optimizer.b1": "adam_beta1",
    "optimizer.b2": "adam_beta2",
    "optimizer.max_grad_norm": "grad_clip",
    "optimizer.epochs": "num_iterations ppo_epochs",
    "optimizer.minibatches": "ppo_mini_batch_size mini_batch_size steps_per_generation",
    "learner.micro_batch_tokens": "gradient_accumulation_steps ppo_max_token_len_per_gpu",
    "learner.remat": "gradient_checkpointing enable_gradient_checkpointing",
    "eval.every": "eval_steps test_freq",
    "eval.samples": "num_generations_eval",
    "checkpoint.every": "save_steps save_freq",
    "checkpoint.keep": "save_total_limit max_actor_ckpt_to_keep",
    "wandb.project": "project_name report_to",
}


def field_meant_by(name: str, fields: list[str]) -> list[str]:
    """The fields that end as this name does, or that another library calls so."""
    last = name.lstrip("-").rpartition(".")[2].replace("-", "_")
    alike = [field for field in fields if field.rpartition(".")[2] == last]
    return alike or [field for field, names in _THEIRS.items() if last in names.split()]


# Between ConfigDicts and dataclasses, by each field's annotation.

Section = TypeVar("Section")
_UNASSIGNED = "_unassigned"


class _Open(ConfigDict):
    """It takes new fields inside a locked config."""

    def lock(self) -> ConfigDict:
        return self


class _Section(ConfigDict):
    """It suggests a field for a misspelt one, and knows which fields have never been assigned."""

    def __setitem__(self, key: str, value: Any) -> None:
        is_unknown = self.is_locked and "." not in key and key not in self
        if is_unknown and (fields := field_meant_by(key, list(annotations_by_name()))):
            raise KeyError(f"There is no field {key} here. Did you mean {' or '.join(fields)}?")
        super().__setitem__(key, value)
        object.__setattr__(self, _UNASSIGNED, _unassigned(self) - {key})

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        object.__setattr__(self, _UNASSIGNED, state.get(_UNASSIGNED, frozenset()))


def _unassigned(values: Any) -> frozenset[str]:
    return getattr(values, "__dict__", {}).get(_UNASSIGNED, frozenset())


def assigned_fields(values: ConfigDict | Mapping[str, Any], prefix: str = "") -> frozenset[str]:
    """Returns the dotted names of the fields that were set, even if to their defaults.

    In a mapping that didn't come from `defaults`, every field counts as set.
    """
    found: set[str] = set()
    for name, value in values.items():
        if isinstance(value, ConfigDict | Mapping):
            found |= assigned_fields(value, f"{prefix}{name}.")
        elif name not in _unassigned(values):
            found.add(f"{prefix}{name}")
    return frozenset(found)


def defaults(section: type = Config) -> ConfigDict:
    fields = {}
    for field in dataclasses.fields(section):
        if dataclasses.is_dataclass(field.default):
            fields[field.name] = defaults(type(field.default))
        elif field.type == Users:
            fields[field.name] = config_dict.FieldReference(_Open(), object)
        elif field.default is None:
            fields[field.name] = config_dict.placeholder(_unwrap(field.type)[0])
        else:
            # Left untyped, a tuple field takes a list too, and a location takes a Path.
            is_loose = field.type in (tuple, Strings, Location, Locations)
            fields[field.name] = (
                config_dict.FieldReference(field.default, object) if is_loose else field.default
            )
    values = _Section(fields)
    object.__setattr__(values, _UNASSIGNED, frozenset(fields))
    return values


def build(section: type[Section], values: Any, prefix: str = "") -> Section:
    """A dataclass from a mapping, with each value checked against its field's annotation."""
    if not isinstance(values, ConfigDict | Mapping):
        raise RljaxError(f"{prefix.rstrip('.')} must be a mapping of fields, not {values!r}.")
    annotations = section.__annotations__
    fields: dict[str, Any] = {}
    for name, value in values.items():
        if name not in annotations:
            raise unknown_name("config field", prefix + name, (prefix + n for n in annotations))
        if dataclasses.is_dataclass(annotation := annotations[name]):
            fields[name] = build(typing.cast(type, annotation), value, f"{prefix}{name}.")
        else:
            fields[name] = checked(prefix + name, value, annotation)
    return section(**fields)


def checked(name: str, value: Any, annotation: Any) -> Any:
    if annotation == Users:
        return _as_saved(name, value)
    if annotation == Locations:
        if not isinstance(value, ConfigDict | Mapping):
            return checked(name, value, Location)
        return {str(key): checked(f"{name}.{key}", x, Location) for key, x in value.items()}
    kind, rule, optional = _unwrap(annotation)
    value = (value,) if annotation == Strings and isinstance(value, str) else value
    if annotation == Location and isinstance(value, os.PathLike):
        value = os.fspath(value)
    if kind is Any or (value is None and optional):
        return value
    if typing.get_origin(kind) is Literal:
        if value not in typing.get_args(kind):
            raise unknown_name(name, str(value), typing.get_args(kind))
        return value
    accepted, wording = {
        int: (numbers.Integral, "a whole number"),
        float: (numbers.Real, "a finite number"),
        bool: (bool, "true or false"),
        str: (str, "text"),
        tuple: ((tuple, list), "a list"),
    }[kind]
    wrong_type = not isinstance(value, accepted) or isinstance(value, bool) != (kind is bool)  # type: ignore[arg-type]
    if wrong_type or (kind is float and not math.isfinite(value)):
        raise RljaxError(f"{name} must be {wording}, not {value!r}.")
    if rule and not rule.holds(value):
        raise RljaxError(f"{name} must be {rule.wording}, not {value!r}.")
    return kind(value)


def annotations_by_name(section: type = Config, prefix: str = "") -> dict[str, Any]:
    """The annotation of every field, under its dotted name."""
    found = {}
    for field in dataclasses.fields(section):
        if dataclasses.is_dataclass(field.default):
            found.update(annotations_by_name(type(field.default), f"{prefix}{field.name}."))
        else:
            found[prefix + field.name] = field.type
    return found


def flatten(values: ConfigDict | Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Each value under its dotted name."""
    flat = {}
    for name, value in values.items():
        nested = isinstance(value, ConfigDict | Mapping)
        flat.update(flatten(value, f"{prefix}{name}.") if nested else {f"{prefix}{name}": value})
    return flat


def assign(values: ConfigDict, name: str, value: Any) -> None:
    """Replaces the field of that dotted name, also where it holds a mapping."""
    section, _, field = name.rpartition(".")
    is_open = annotations_by_name()[name] == Users
    (values[section] if section else values)[field] = _Open(value) if is_open else value


def _as_saved(name: str, values: Any) -> dict[str, Any]:
    """As they will come back from the run's folder, so that a resume sees the same."""

    def plain(value: Any) -> Any:
        if isinstance(value, ConfigDict | os.PathLike):
            return value.to_dict() if isinstance(value, ConfigDict) else os.fspath(value)
        return value.tolist()

    if not isinstance(values, ConfigDict | Mapping):
        raise RljaxError(f"{name} must be a mapping of names to values, not {values!r}.")
    saved = {}
    for key, value in values.items():
        try:
            saved[key] = json.loads(json.dumps(value, default=plain))
        except (AttributeError, TypeError, ValueError):
            raise RljaxError(
                f"{name}.{key} is saved with the run, so it must be made of numbers, text, lists "
                f"and mappings, not a {type(value).__name__}."
            ) from None
    return saved


def _unwrap(annotation: Any) -> tuple[Any, Rule | None, bool]:
    """The plain type, its rule, and whether None is allowed."""
    optional = typing.get_origin(annotation) in (typing.Union, types.UnionType)
    if optional:
        annotation = typing.get_args(annotation)[0]
    if typing.get_origin(annotation) is Annotated:
        kind, rule = typing.get_args(annotation)
        return kind, rule, optional
    return annotation, None, optional


# Notices changes to a ConfigDict after it was read, which would otherwise be ignored.


class ConfigWatcher:
    def __init__(self, values: ConfigDict) -> None:
        self._values = values
        self._before = self._now()

    def changed(self) -> list[str]:
        """The fields that have changed since it was made."""
        before, now = self._before, self._now()
        return sorted(n for n in before | now if repr(before.get(n)) != repr(now.get(n)))

    def _now(self) -> dict[str, Any]:
        flat = flatten(self._values)
        # A task's rows may be many, so anything but a name or a number counts by its identity.
        tasks = flat.pop("tasks", ())
        flat["tasks"] = [
            {name: x if isinstance(x, str | int | float) else id(x) for name, x in task.items()}
            for task in tasks
        ]
        return copy.deepcopy(flat)
