"""Checks what a user's own loop passes in: prompts, advantages and columns."""

import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from rljax.config.conversion import build, checked
from rljax.config.fields import CountOrZero, RolloutConfig
from rljax.data import sources
from rljax.data.rows import Columns, Row
from rljax.errors import RljaxError, unknown_name
from rljax.learner.learner import TrainingTargets
from rljax.learner.surrogate import ARRAYS
from rljax.tools.toolbox import Toolbox
from rljax.trajectories import COLUMNS, Group

_SAMPLING = ("group_size", "max_new_tokens", "temperature", "top_k", "top_p", "stop", "max_turns")


def as_rows(prompts: Any, columns: Columns, toolbox: Toolbox | None = None) -> list[Row]:
    """From strings, lists of messages or rows. A row keeps all its columns."""
    if isinstance(prompts, str | Mapping) or not isinstance(prompts, Iterable):
        raise RljaxError("Give a list of prompts. For one, write [prompt].")
    rows = [each if isinstance(each, Mapping) else {"prompt": each} for each in prompts]
    if not rows:
        raise RljaxError("The list of prompts is empty.")
    if rows[0].keys() >= {"role", "content"}:
        raise RljaxError("This is one conversation. Give a list of them: [messages].")
    if toolbox and toolbox.has_environment and all(row.get("prompt") == "" for row in rows):
        return list(map(dict, rows))  # Each reset gives the prompt.
    for number, row in enumerate(rows, 1):
        if not row.get("prompt", True):
            raise RljaxError(f"Prompt {number} is empty. Remove it.")
    are_bare = all(row.keys() == {"prompt"} for row in rows)
    loaded = sources.read(rows, Columns() if are_bare else columns)
    # A batch is too small to settle how its answers are written, so those faults only warn.
    has_environment = toolbox and toolbox.has_environment
    loaded = loaded.refusing(["media"] if has_environment else ["media", "unseen column"])
    if len(loaded.rows) < len(rows):
        raise RljaxError("One of the rows is empty. Remove it.")
    for warning in loaded.warnings if not are_bare else ():
        warnings.warn(warning, stacklevel=4)
    return loaded.rows


def sampled_as(
    rollout: RolloutConfig, changes: Mapping[str, Any], seed: int | None
) -> RolloutConfig:
    checked("seed", seed or 0, CountOrZero)
    for name in changes.keys() - set(_SAMPLING):
        raise unknown_name("sampling setting", name, _SAMPLING)
    return build(RolloutConfig, {**vars(rollout), **changes})


def temperature_of(groups: Sequence[Group], default: float) -> float:
    """The learner scores a response at the temperature that sampled it."""
    found = {default if group.temperature is None else group.temperature for group in groups}
    if len(found) > 1 or 0 in found:
        raise RljaxError(
            f"These groups were sampled at the temperatures {sorted(found)}. "
            "An update needs one, above 0."
        )
    return found.pop()


def long_rope_of(groups: Sequence[Group]) -> bool | None:
    """Returns whether LongRoPE's long factors sampled the groups, or None if nothing did."""
    found = {group.long_rope for group in groups} - {None}
    if len(found) > 1:
        raise RljaxError(
            "Some of these groups were sampled with LongRoPE's short factors, and some with its "
            "long ones. Sample them in one call, or set data.max_prompt_tokens and "
            "rollout.max_new_tokens to the largest lengths, so that the long ones always apply."
        )
    return found.pop() if found else None


def check_groups(groups: Sequence[Group]) -> None:
    if (
        isinstance(groups, Group)
        or not groups
        or not all(isinstance(group, Group) and group.responses for group in groups)
    ):
        raise RljaxError("Give a list of groups from `sample`, each with a response.")


def credit_of(
    groups: Sequence[Group], advantages: Any, counted: Any, positive: Any, returns: Any
) -> TrainingTargets:
    check_groups(groups)
    values = _by_response(groups, advantages, "advantages", per_token=True)
    if not all(np.isfinite(value).all() for own in values for value in own):
        raise RljaxError(
            "An advantage is NaN or infinite. Add a little to a std before dividing by it, "
            "and give a response that has no reward 0."
        )
    everyone = [[True] * len(own) for own in values]
    favoured = [[value.sum() > 0 for value in own] for own in values]
    return TrainingTargets(
        values,
        everyone if counted is None else _by_response(groups, counted, "counted"),
        favoured if positive is None else _by_response(groups, positive, "positive"),
        None if returns is None else _by_response(groups, returns, "returns", per_token=True),
    )


def check_for_critic(groups: Sequence[Group], credit: TrainingTargets, *, has_critic: bool) -> None:
    if not has_critic and credit.returns is not None:
        raise RljaxError("`returns` are for a critic, and there is none. Set critic.enabled.")
    is_assessed = all("values" in r.columns for group in groups for r in group.responses)
    if has_critic and (credit.returns is None or not is_assessed):
        raise RljaxError(
            "This policy has a critic. Call policy.assess(groups) for its values, and then give "
            "`update` the `returns` that it is to predict."
        )


def own_columns(groups: Sequence[Group]) -> dict[str, Any]:
    """The dtypes, on the devices, of the columns that a user has added to the responses."""
    responses = [response for group in groups for response in group.responses]
    names = dict.fromkeys(name for response in responses for name in response.columns)
    for name in names:
        if name not in COLUMNS and name in (*ARRAYS, "step", "extra"):
            raise RljaxError(f"A loss already has an argument {name!r}. Rename that column.")
        if any(np.shape(r.columns.get(name, 0)) != (len(r),) for r in responses):
            raise RljaxError(
                f"Every response needs the column {name!r}, with a value for each token."
            )
    narrow = {"b": np.bool_, "i": np.int32, "u": np.int32, "f": np.float32}
    dtypes = {}
    for name in names.keys() - COLUMNS.keys():
        kind = np.result_type(*{np.asarray(r.columns[name]).dtype for r in responses}).kind
        if kind not in narrow:
            raise RljaxError(f"The column {name!r} must hold numbers.")
        dtypes[name] = narrow[kind]
    return dtypes


def _by_response(
    groups: Sequence[Group], values: Any, name: str, *, per_token: bool = False
) -> list[list[np.ndarray]]:
    """From values that are nested by group, or that are one flat list over all the responses."""
    sizes, lengths = (
        [len(g.responses) for g in groups],
        [len(r) for g in groups for r in g.responses],
    )
    values = np.asarray(values) if hasattr(values, "shape") else values
    try:
        is_nested = [len(own) for own in values] == sizes
    except TypeError:
        is_nested = False
    try:
        flat = [x for own in values for x in own] if is_nested else values
        flat = [np.asarray(x, np.float32) for x in flat]
    except (TypeError, ValueError):
        flat = []
    shapes = [{(), (n,) * per_token} for n in lengths]
    if len(flat) != len(shapes) or any(x.shape not in s for x, s in zip(flat, shapes, strict=True)):
        found = f", not {list(values.shape)}" if hasattr(values, "shape") else ""
        other = " Or give each response an array that is exactly as long as it is." * per_token
        shape = [len(sizes), sizes[0]] if len(set(sizes)) == 1 else f"with G = {sizes}"
        raise RljaxError(f"`{name}` must have the shape [P, G], here {shape}{found}.{other}")
    each = iter(flat)
    return [[next(each) for _ in range(size)] for size in sizes]
