"""The advantages, masks and returns that `Policy.update` is given, and their validation."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from rljax.errors import RljaxError
from rljax.learner.objective import ARRAYS
from rljax.learner.packing import Example
from rljax.trajectories import COLUMNS, EXPERTS, MODEL_COLUMNS, Group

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
    arrays_by_name = defaultdict(list)
    for group in groups:
        for response in group.responses:
            for name, column in response.columns.items():
                if name == EXPERTS and np.ndim(column) == 2:
                    continue  # The decoder reads it, and a loss can't.
                if np.shape(column) != (len(response),):
                    raise _incomplete_column_error(name)
                arrays_by_name[name].append(column)
    dtypes = {}
    # A loss computes `ref_logprobs` for itself, so that column isn't offered to it.
    for name in arrays_by_name.keys() - {*COLUMNS, "ref_logprobs"}:
        if name not in MODEL_COLUMNS and is_reserved_column(name):
            raise RljaxError(f"A loss already has an argument {name!r}. Rename that column.")
        dtypes[name] = column_dtype(name, arrays_by_name[name])
    return dtypes


def check_have_columns(groups: Sequence[Group], names: Collection[str]) -> None:
    """Raises unless every response has these columns, which the loss names."""
    for name in names:
        if any(name not in response.columns for group in groups for response in group.responses):
            raise _incomplete_column_error(name)


def is_reserved_column(name: str) -> bool:
    """Says whether a response or a loss has something else of this name."""
    return name in (*COLUMNS, *MODEL_COLUMNS, *ARRAYS, "step", "extra")


def column_dtype(name: str, arrays: Sequence[Any]) -> Any:
    """Returns the dtype in which a loss gets a column that is given as these arrays."""
    dtype = np.result_type(*{np.asarray(array).dtype for array in arrays})
    kind = "f" if jnp.issubdtype(dtype, jnp.floating) else dtype.kind  # NumPy's misses bfloat16.
    if kind not in _DEVICE_DTYPES:
        raise RljaxError(f"The column {name!r} must hold numbers.")
    return _DEVICE_DTYPES[kind]


def _incomplete_column_error(name: str) -> RljaxError:
    return RljaxError(f"Every response needs the column {name!r}, with a value for each token.")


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
