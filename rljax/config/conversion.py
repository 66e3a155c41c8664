"""Converts between the ConfigDict that users edit and the frozen dataclasses of `fields`.

`build_dataclass` makes the dataclasses, and checks each value's type and limits with pydantic.
`default_config_dict` goes the other way. The rest reads and writes a ConfigDict by dotted names.
"""

import copy
import dataclasses
import functools
import json
import numbers
import os
import types
import typing
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, Literal, TypeVar

import pydantic
from annotated_types import Interval
from ml_collections import ConfigDict, config_dict

from rljax.config.fields import Config, JsonMapping, Location, Locations, Strings, fields_by_name
from rljax.errors import RljaxError, unknown_name_error

Section = TypeVar("Section")

TYPE_DESCRIPTIONS = {
    int: "a whole number",
    float: "a finite number",
    bool: "true or false",
    str: "text",
    tuple: "a list",
}
_ORIGINS_ATTRIBUTE = "_origins"

# What TRL, verl, vLLM and Tunix call our fields. These names are used only for hints.
_NAMES_IN_OTHER_LIBRARIES = {
    "steps": "max_steps total_training_steps num_train_epochs total_epochs",
    "workdir": "output_dir default_local_dir",
    "model.name": "model_name_or_path model_name path",
    "model.revision": "model_revision",
    "model.dtype": "bf16 fp16 torch_dtype",
    "model.quantize": "load_in_4bit load_in_8bit quantization",
    "model.template_kwargs": "chat_template_kwargs apply_chat_template_kwargs",
    "lora.rank": "lora_r lora_rank r",
    "lora.alpha": "lora_alpha",
    "data.train": "train_dataset train_files dataset_name",
    "data.eval": "eval_dataset val_files",
    "data.prompt_column": "prompt_key",
    "data.max_prompt_tokens": "max_prompt_length max_model_len",
    "rewards": "reward_funcs reward_fns reward_weights custom_reward_function",
    "rollout.prompts": (
        "batch_size train_batch_size generation_batch_size per_device_train_batch_size"
    ),
    "rollout.group_size": "num_generations n",
    "rollout.max_new_tokens": (
        "max_completion_length max_response_length max_tokens_to_generate response_length "
        "max_tokens max_model_len"
    ),
    "rollout.slots": "max_num_seqs",
    "rollout.cache_tokens": (
        "gpu_memory_utilization vllm_gpu_memory_utilization rollout_vllm_hbm_utilization"
    ),
    "rollout.cache_dtype": "kv_cache_dtype",
    "mesh.tensor": "tensor_parallel_size tensor_model_parallel_size vllm_tensor_parallel_size",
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


def build_dataclass(section: type[Section], values: Any, prefix: str = "") -> Section:
    """Makes a dataclass from a mapping, checking each value against its field's annotation.

    Args:
        section: the dataclass. Fields that are dataclasses themselves are built recursively.
        values: a ConfigDict or a mapping. Fields that it lacks keep their defaults.
        prefix: what error messages put before a field's name, such as `tasks[0].`.
    """
    # We walk the fields, since pydantic's strict mode makes no dataclass from a mapping, and its
    # lax mode would take "3" or True for a number.
    if not _is_mapping(values):
        raise RljaxError(f"{prefix.rstrip('.')} must be a mapping of fields, not {values!r}.")
    annotations = section.__annotations__
    fields: dict[str, Any] = {}
    for name, value in values.items():
        if name not in annotations:
            known_names = [prefix + known for known in annotations]
            raise unknown_name_error("config field", prefix + name, known_names)
        annotation = annotations[name]
        if dataclasses.is_dataclass(annotation):
            fields[name] = build_dataclass(typing.cast(type, annotation), value, f"{prefix}{name}.")
        else:
            fields[name] = check_value(prefix + name, value, annotation)
    return section(**fields)


def check_value(name: str, value: Any, annotation: Any) -> Any:
    """Returns `value` as the annotation's type, or raises an RljaxError that names the field."""
    if annotation is Any:
        return value
    if annotation == JsonMapping:
        return _round_trip_through_json(name, value)
    if annotation == Locations:
        if not _is_mapping(value):
            return check_value(name, value, Location)
        return {
            str(key): check_value(f"{name}.{key}", path, Location) for key, path in value.items()
        }
    if annotation == Location and isinstance(value, os.PathLike):
        value = os.fspath(value)
    if annotation == Strings and isinstance(value, str):
        value = (value,)
    return _validate_strictly(name, value, annotation)


def _validate_strictly(name: str, value: Any, annotation: Any) -> Any:
    """Validates a value with pydantic, and rewords pydantic's error as one sentence."""
    expected_type = base_type(annotation)
    # Even strict mode takes anything with __float__ for a float, such as an array.
    if expected_type is float and not isinstance(value, numbers.Real | None):
        raise RljaxError(f"{name} must be {TYPE_DESCRIPTIONS[float]}, not {value!r}.")

    # Strict mode would refuse NumPy's integers, and a list for a tuple.
    converted = value
    if isinstance(value, numbers.Integral) and not isinstance(value, bool):
        converted = int(value)
    elif isinstance(value, list):
        converted = tuple(value)

    try:
        return _type_adapter(annotation).validate_python(converted)
    except pydantic.ValidationError as error:
        problem = error.errors()[0]

    if expected_type is Literal:
        raise unknown_name_error(name, str(value), choices(annotation))
    if problem["type"].startswith(("greater_than", "less_than")):
        expected = describe_limits(annotation)
    elif problem["loc"]:  # The fault is in one item of a `Strings`.
        expected = "strings that aren't empty"
    else:
        expected = TYPE_DESCRIPTIONS[expected_type]
    raise RljaxError(f"{name} must be {expected}, not {value!r}.")


@functools.cache
def _type_adapter(annotation: Any) -> "pydantic.TypeAdapter[Any]":
    # The return type is quoted so that pydantic loads its validators on first use, not on import.
    return pydantic.TypeAdapter(annotation, config={"strict": True, "allow_inf_nan": False})


def _round_trip_through_json(name: str, values: Any) -> dict[str, Any]:
    """Returns a mapping as it will be read back from config.json, so a resume sees the same."""

    def to_json(value: Any) -> Any:
        if isinstance(value, ConfigDict):
            return value.to_dict()
        if isinstance(value, os.PathLike):
            return os.fspath(value)
        return value.tolist()  # An array or a NumPy scalar.

    if not _is_mapping(values):
        raise RljaxError(f"{name} must be a mapping of names to values, not {values!r}.")
    saved = {}
    for key, value in values.items():
        try:
            saved[key] = json.loads(json.dumps(value, default=to_json))
        except (AttributeError, TypeError, ValueError):
            raise RljaxError(
                f"{name}.{key} is saved with the run, so it must be made of numbers, text, lists "
                f"and mappings, not a {type(value).__name__}."
            ) from None
    return saved


def annotations_by_name() -> dict[str, Any]:
    """Returns the annotation of every config field by its dotted name."""
    return {name: field.type for name, field in fields_by_name().items()}


def base_type(annotation: Any) -> Any:
    """Returns an annotation's type without limits, item types or None: `int` for `Count | None`."""
    annotation = _without_none(annotation)
    if typing.get_origin(annotation) is Annotated:
        annotation = typing.get_args(annotation)[0]
    return typing.get_origin(annotation) or annotation


def choices(annotation: Any) -> list[str]:
    """Returns the values of a `Literal` as a flag spells them, with None if that is allowed."""
    values = list(typing.get_args(_without_none(annotation)))
    return values if annotation is _without_none(annotation) else [*values, "None"]


def describe_limits(annotation: Any) -> str:
    """Returns a number's limits in words, such as "above 0 and at most 1", or "" if it has none."""
    metadata = getattr(_without_none(annotation), "__metadata__", ())
    limits = next((item for item in metadata if isinstance(item, Interval)), Interval())
    if limits.ge is not None and limits.le is not None:
        return f"from {limits.ge} to {limits.le}"
    bounds = {"above": limits.gt, "at least": limits.ge, "below": limits.lt, "at most": limits.le}
    return " and ".join(f"{words} {bound}" for words, bound in bounds.items() if bound is not None)


def _without_none(annotation: Any) -> Any:
    """Returns `T` for `T | None`, and any other annotation unchanged."""
    if typing.get_origin(annotation) in (typing.Union, types.UnionType):
        return typing.get_args(annotation)[0]
    return annotation


def default_config_dict(section: type = Config) -> ConfigDict:
    """Returns an unlocked ConfigDict that holds every field's default."""
    fields = {}
    for field in dataclasses.fields(section):
        if dataclasses.is_dataclass(field.default):
            fields[field.name] = default_config_dict(type(field.default))
        elif field.type == JsonMapping:
            fields[field.name] = config_dict.FieldReference(_NeverLockedDict(), object)
        elif field.default is None:
            value_type = base_type(field.type)
            fields[field.name] = config_dict.placeholder(
                str if value_type is Literal else value_type
            )
        elif field.type in (tuple, Strings, Location, Locations):
            # ConfigDict would insist on the default's type, but these also take a list or a Path.
            fields[field.name] = config_dict.FieldReference(field.default, object)
        else:
            fields[field.name] = field.default
    values = _SectionDict(fields)
    _set_origins(values, dict.fromkeys(fields, "default"))
    return values


def mark_as_recipe(values: ConfigDict) -> None:
    """Records that the fields which have been set so far are a recipe's, and not the user's."""
    _set_origins(values, dict.fromkeys(values, "recipe") | _get_origins(values))
    for value in values.values():
        if isinstance(value, _SectionDict):
            mark_as_recipe(value)


class _NeverLockedDict(ConfigDict):
    """A ConfigDict that takes new keys even inside a locked config, as `extra` must."""

    def lock(self) -> ConfigDict:
        return self


class _SectionDict(ConfigDict):
    """A ConfigDict that suggests our field for TRL's name, and tracks which fields were set."""

    def __setitem__(self, key: str, value: Any) -> None:
        if self.is_locked and "." not in key and key not in self:
            suggestions = " or ".join(suggest_fields(key))
            if suggestions:
                raise KeyError(f"There is no field {key} here. Did you mean {suggestions}?")
        super().__setitem__(key, value)
        origins = _get_origins(self)
        _set_origins(self, {name: origins[name] for name in origins if name != key})

    def __setstate__(self, state: dict[str, Any]) -> None:
        # Copies and pickles pass through here, and ConfigDict restores only its own attributes.
        super().__setstate__(state)
        _set_origins(self, state.get(_ORIGINS_ATTRIBUTE, {}))


def _get_origins(values: Any) -> dict[str, str]:
    """Returns "default" or "recipe" for each key of a `_SectionDict` that the user hasn't set."""
    return getattr(values, "__dict__", {}).get(_ORIGINS_ATTRIBUTE, {})


def _set_origins(values: ConfigDict, origins: dict[str, str]) -> None:
    # A plain assignment would make the attribute a config field.
    object.__setattr__(values, _ORIGINS_ATTRIBUTE, origins)


def suggest_fields(unknown: str) -> list[str]:
    """Returns the dotted names of the fields that an unknown field name or flag may mean.

    These are the fields with the same last part, or else those that another library calls so.
    """
    last_part = unknown.lstrip("-").rpartition(".")[2].replace("-", "_")
    same_ending = [name for name in fields_by_name() if name.rpartition(".")[2] == last_part]
    if same_ending:
        return same_ending
    return [
        name
        for name, other_names in _NAMES_IN_OTHER_LIBRARIES.items()
        if last_part in other_names.split()
    ]


def set_field(values: ConfigDict, name: str, value: Any) -> None:
    """Sets the field with this dotted name. A mapping replaces the old one, and isn't merged."""
    if annotations_by_name()[name] == JsonMapping:
        value = _NeverLockedDict(value)
    section_name, _, field_name = name.rpartition(".")
    section = values[section_name] if section_name else values
    section[field_name] = value


def assigned_fields(values: ConfigDict | Mapping[str, Any]) -> frozenset[str]:
    """Returns the dotted names of the fields that the recipe or the user set, even to a default."""
    return frozenset(name for name, origin in _origins_by_field(values) if origin != "default")


def fields_set_by_user(values: ConfigDict | Mapping[str, Any]) -> frozenset[str]:
    """Returns the dotted names of the fields that were set after the recipe had been applied."""
    return frozenset(name for name, origin in _origins_by_field(values) if origin == "user")


def _origins_by_field(
    values: ConfigDict | Mapping[str, Any], prefix: str = ""
) -> Iterator[tuple[str, str]]:
    """Yields each field's dotted name and origin. In a plain mapping, all are the user's."""
    for name, value in values.items():
        if _is_mapping(value):
            yield from _origins_by_field(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", _get_origins(values).get(name, "user")


def flatten(values: ConfigDict | Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Returns every value of a nested mapping by its dotted name."""
    flat = {}
    for name, value in values.items():
        if _is_mapping(value):
            flat.update(flatten(value, f"{prefix}{name}."))
        else:
            flat[f"{prefix}{name}"] = value
    return flat


def _is_mapping(value: Any) -> bool:
    return isinstance(value, ConfigDict | Mapping)  # A ConfigDict isn't a Mapping.


class ConfigWatcher:
    """Detects edits to a ConfigDict after it was validated, which would otherwise be ignored."""

    def __init__(self, values: ConfigDict) -> None:
        self._values = values
        self._original = self._snapshot()

    def changed_fields(self) -> list[str]:
        """Returns the dotted names of the fields that have changed since the watcher was made."""
        current = self._snapshot()
        return sorted(
            name
            for name in self._original | current
            if repr(self._original.get(name)) != repr(current.get(name))
        )

    def _snapshot(self) -> dict[str, Any]:
        flat = flatten(self._values)
        # A task may hold many rows, so anything but a name or a number is compared by its id.
        flat["tasks"] = [
            {
                name: value if isinstance(value, str | int | float) else id(value)
                for name, value in task.items()
            }
            for task in flat.get("tasks", ())
        ]
        return copy.deepcopy(flat)
