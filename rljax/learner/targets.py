"""What an update is to learn from each response, and the checks of what a user's loop gives."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from rljax.errors import RljaxError
from rljax.learner.packing import Example
from rljax.learner.surrogate import ARRAYS
from rljax.trajectories import COLUMNS, Group

_DEVICE_DTYPES = {"b": np.bool_, "i": np.int32, "u": np.int32, "f": np.float32}  # By NumPy's kind.


class TrainingTargets(NamedTuple):
    """Each field is indexed by group, and then by response."""

    advantages: Any  # A number, or one for each token.
    counted: Any  # The response is in the loss, and in its denominator.
    positive: Any  # The response is a good one, whose mastered tokens may be masked.
    returns: Any = None  # What a critic is to predict. A response with NaN is left out.


def examples_by_group(groups: Sequence[Group], targets: TrainingTargets) -> list[list[Example]]:
    """Returns each group's counted responses, with their columns under the names a loss knows."""
    by_group = zip(groups, targets.advantages, targets.counted, targets.positive, strict=True)
    result = []
    for group, *group_targets in by_group:
        examples = []
        for response, advantage, is_counted, is_positive in zip(
            group.responses, *group_targets, strict=True
        ):
            if is_counted and response.written.any():
                columns = response.columns | {
                    "mask": response.written,
                    "sampler_logprobs": response.logprobs,
                    "advantages": advantage,
                    "positive": is_positive,
                }
                examples.append(Example(group, response, columns))
        result.append(examples)
    return result


def check_groups(groups: Sequence[Group]) -> None:
    if (
        isinstance(groups, Group)
        or not groups
        or not all(isinstance(group, Group) and group.responses for group in groups)
    ):
        raise RljaxError("Give a list of groups from `sample`, each with a response.")


def checked_targets(
    groups: Sequence[Group], advantages: Any, counted: Any, positive: Any, returns: Any
) -> TrainingTargets:
    """Checks the arguments of `Policy.update`, and fills in those that are None."""
    check_groups(groups)
    advantages = _by_response(groups, advantages, "advantages", allow_per_token=True)
    if not all(np.isfinite(advantage).all() for group in advantages for advantage in group):
        raise RljaxError(
            "An advantage is NaN or infinite. Add a little to a std before dividing by it, "
            "and give a response that has no reward 0."
        )
    if counted is None:
        counted = [[True] * len(group) for group in advantages]
    else:
        counted = _by_response(groups, counted, "counted")
    if positive is None:
        positive = [[advantage.sum() > 0 for advantage in group] for group in advantages]
    else:
        positive = _by_response(groups, positive, "positive")
    if returns is not None:
        returns = _by_response(groups, returns, "returns", allow_per_token=True)
    return TrainingTargets(
        advantages=advantages, counted=counted, positive=positive, returns=returns
    )


def added_column_dtypes(groups: Sequence[Group]) -> dict[str, Any]:
    """Checks the responses' columns, and returns the device dtype of each that isn't standard."""
    responses = [response for group in groups for response in group.responses]
    names = dict.fromkeys(name for response in responses for name in response.columns)
    for name in names:
        if name not in COLUMNS and name in (*ARRAYS, "step", "extra"):
            raise RljaxError(f"A loss already has an argument {name!r}. Rename that column.")
        for response in responses:
            if np.shape(response.columns.get(name, 0)) != (len(response),):
                raise RljaxError(
                    f"Every response needs the column {name!r}, with a value for each token."
                )
    dtypes = {}
    for name in names.keys() - COLUMNS.keys():
        given = {np.asarray(response.columns[name]).dtype for response in responses}
        kind = np.result_type(*given).kind
        if kind not in _DEVICE_DTYPES:
            raise RljaxError(f"The column {name!r} must hold numbers.")
        dtypes[name] = _DEVICE_DTYPES[kind]
    return dtypes


def _by_response(
    groups: Sequence[Group], values: Any, name: str, *, allow_per_token: bool = False
) -> list[list[np.ndarray]]:
    """Nests `values` by group. They may be nested already, or one flat list over all responses."""
    group_sizes = [len(group.responses) for group in groups]
    lengths = [len(response) for group in groups for response in group.responses]
    if hasattr(values, "shape"):
        values = np.asarray(values)
    flat = _flattened(values, group_sizes)
    is_valid = len(flat) == len(lengths) and all(
        value.shape == () or (allow_per_token and value.shape == (length,))
        for value, length in zip(flat, lengths, strict=True)
    )
    if not is_valid:
        is_rectangular = len(set(group_sizes)) == 1
        wanted = [len(groups), group_sizes[0]] if is_rectangular else f"with G = {group_sizes}"
        found = f", not {list(values.shape)}" if hasattr(values, "shape") else ""
        message = f"`{name}` must have the shape [P, G], here {wanted}{found}."
        if allow_per_token:
            message += " Or give each response an array that is exactly as long as it is."
        raise RljaxError(message)
    remaining = iter(flat)
    return [[next(remaining) for _ in range(size)] for size in group_sizes]


def _flattened(values: Any, group_sizes: list[int]) -> list[np.ndarray]:
    """Returns one float32 array for each response, or an empty list if they aren't numbers."""
    try:
        is_nested = [len(group) for group in values] == group_sizes
    except TypeError:
        is_nested = False
    try:
        if is_nested:
            values = [value for group in values for value in group]
        return [np.asarray(value, np.float32) for value in values]
    except (TypeError, ValueError):
        return []
