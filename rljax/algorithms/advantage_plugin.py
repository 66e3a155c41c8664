"""The contract of an advantage plug-in: what it may name, what it returns, and its state."""

import copy
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from rljax import buckets, plugin_state
from rljax import plugins as metric_names
from rljax.errors import RljaxError
from rljax.plugin_state import Attributes
from rljax.plugins import Extra, Plugin, Setting, check_shape, split_metrics, warnings_of
from rljax.trajectories import Group

# Advantages that differ from token to token: what they are made from, and a teacher's share.

# By the name that an advantage plug-in gives it: a response's column, and what it takes to have it.
COLUMNS = {
    "mask": ("written", ""),
    "sampler_logprobs": ("logprobs", ""),
    "entropy": ("entropy", ""),
    "values": ("values", "critic.enabled"),
    "teacher_logprobs": ("teacher_logprobs", "teacher.name"),
}

Ragged = list[list[np.ndarray]]  # By group and response, each as long as its response.


class TokenColumns(NamedTuple):
    """The responses' columns as [P, G, T] arrays, padded with zeros."""

    added: Collection[str]  # By a critic or a teacher.
    width: int

    def check(self, label: str, names: Collection[str]) -> None:
        for name in names:
            if (field := COLUMNS[name][1]) and name not in self.added:
                raise RljaxError(f"{label} reads {name!r}, which this run lacks. Set {field}.")

    def of(self, groups: Sequence[Group], names: Collection[str], counted: Any) -> dict[str, Any]:
        """`counted` is [P, G]. The other responses' rows are left empty."""
        # A response may begin with its own part of the prompt, and so pass the limit.
        width = buckets.round_up_by_doubling(
            self.width, max(len(r) for g in groups for r in g.responses)
        )
        arrays = {
            name: np.zeros((*counted.shape, width), bool if name == "mask" else np.float32)
            for name in names
        }
        for index, member in np.argwhere(counted):
            response = groups[index].responses[member]
            for name, array in arrays.items():
                array[index, member, : len(response)] = response.columns[COLUMNS[name][0]]
        return arrays

    def made_up(self, names: Collection[str], lengths: np.ndarray) -> dict[str, Any]:
        mask = np.arange(self.width) < lengths[..., None]
        numbers = np.random.default_rng(0).random(mask.shape, np.float32) * mask
        signed = {name: -numbers if "logprobs" in name else numbers for name in names}
        return signed | ({"mask": mask} if "mask" in names else {})


def per_token_advantages(groups: Sequence[Group], values: np.ndarray) -> Ragged:
    """From [P, G] or [P, G, T]. A token that the model didn't write gets 0."""
    return [
        [
            np.where(response.written, x[: len(response)] if x.ndim else x, np.float32(0))
            for response, x in zip(group.responses, own, strict=True)
        ]
        for group, own in zip(groups, values, strict=True)
    ]


def add_teacher_advantages(advantages: Ragged, groups: Sequence[Group], weight: float) -> None:
    """weight · (log π_teacher − log π_sampler), which is minus a sample of the reverse KL."""
    for group, own in zip(groups, advantages, strict=True):
        for response, x in zip(group.responses, own, strict=True):
            gain = response.columns["teacher_logprobs"] - response.logprobs
            x += np.where(response.written, weight * gain, 0)


def mean_advantages(advantages: Ragged, groups: Sequence[Group]) -> np.ndarray:
    """[P, G], over the tokens that the model wrote."""
    counts = np.array([[response.written.sum() for response in g.responses] for g in groups])
    return np.array([[x.sum() for x in own] for own in advantages]) / np.maximum(counts, 1)


# The contract of an advantage plug-in: what it may name, what it returns, and its state.


class Inputs(NamedTuple):
    """NaN marks a reward that is missing, or that selection has rejected."""

    rewards: Any  # [P, G]: the weighted sum.
    reward_vectors: Any  # [P, G, R]
    weights: Any  # [P, R]
    lengths: Any  # [P, G], like the next two.
    truncated: Any
    correct: Any

    @classmethod
    def made_up(cls, prompts: int, group_size: int, dimensions: int) -> "Inputs":
        vectors = np.random.default_rng(0).random((prompts, group_size, dimensions), np.float32)
        first, weights = vectors[..., 0], np.ones((prompts, dimensions))
        return cls(first, vectors, weights, (first * 9 + 1).astype(int), first < 0.2, first > 0.5)


class Estimate(NamedTuple):
    advantages: np.ndarray  # [P, G] or [P, G, T]
    components: np.ndarray | None  # [P, G, R]: the terms of a sum, if the plug-in gave them.
    metrics: dict[str, float]
    returns: np.ndarray | None = None  # What a critic is to predict, shaped as advantages may be.


class Estimator:
    """Making one tries the plug-in on made-up rewards, so that a fault shows before any rollout."""

    def __init__(
        self,
        label: str,
        part: Any,
        extra: Extra,
        settings: Collection[Setting],
        trial: Inputs,
        columns: TokenColumns,
    ) -> None:
        self.label, offered, plugins = label, [*Inputs._fields, *COLUMNS, "step", "groups"], []
        if isinstance(part, type):
            plugins.append(Plugin(label, part, (), extra, settings))
            part = plugins[0]()
        self.attributes = Attributes(getattr(part, "__self__", part))
        self._keeps_state, self._first = hasattr(part, "init") and hasattr(part, "update"), None
        if self._keeps_state:
            plugins.append(Plugin(f"{label}, in init,", part.init, Inputs._fields, extra, settings))
            self._first = plugins[-1](**jax.tree.map(jnp.zeros_like, trial._asdict()))
            part, offered = part.update, [*offered, "state"]
        elif not callable(part):
            raise RljaxError(f"{label} must be a function, or have an `init` and an `update`.")
        self._plugin = Plugin(label, part, offered, extra, settings, on_request=COLUMNS)
        self._columns, self._per_token = columns, sorted(self._plugin.names & COLUMNS.keys())
        columns.check(label, self._per_token)
        self.warnings = warnings_of(settings, self._plugin, *plugins)
        if "values" in columns.added and not self._plugin.names & {"values", "groups"}:
            self.warnings.append(
                f"{label} doesn't name 'values', so it makes no use of the critic."
            )
        self.reads_each_reward = "reward_vectors" in self._plugin.names
        self._state = copy.deepcopy(self._first)
        if "groups" not in self._plugin.names:  # No made-up group would be like the user's.
            self._call(trial, columns.made_up(self._per_token, trial.lengths), [], 1)
            self.attributes.restore({})
        self.state()
        self._state = copy.deepcopy(self._first)

    def state(self) -> Any:
        return plugin_state.encode(self._state, self._first, self.label)

    def restore(self, saved: Any) -> None:
        self._state = plugin_state.decode(saved, self._first) if self._keeps_state else None

    def __call__(
        self, inputs: Inputs, groups: Sequence[Group], step: int, counted: np.ndarray
    ) -> Estimate:
        columns = self._columns.of(groups, self._per_token, counted & ~np.isnan(inputs.rewards))
        return self._call(inputs, columns, groups, step)

    def _call(
        self, inputs: Inputs, columns: dict[str, Any], groups: Sequence[Group], step: int
    ) -> Estimate:
        label, arrays = self.label, jax.tree.map(jnp.asarray, inputs._asdict() | columns)
        result = self._plugin(**arrays, groups=groups, step=step, state=self._state)
        if self._keeps_state:
            is_pair = isinstance(result, tuple) and len(result) == 2
            if not is_pair or (
                isinstance(result[1], dict) and not isinstance(self._first, dict | None)
            ):
                raise RljaxError(
                    f"{label} must return (advantages, state) from its `update`, "
                    "or ((advantages, metrics), state)."
                )
            result, self._state = result
        values, metrics = split_metrics(label, result)
        advantages = self._checked("advantage", values, inputs, columns, unread=0)
        returns = metrics.pop("returns", None)
        if "values" in self._columns.added:
            returns = inputs.rewards if returns is None else returns
            returns = self._checked("return", returns, inputs, columns, unread=np.nan)
        elif returns is not None:
            raise RljaxError(f"{label} gives 'returns', which are a critic's. Set critic.enabled.")
        if (components := metrics.pop("components", None)) is not None:
            components, shape = _as_array(components), inputs.reward_vectors.shape
            check_shape(label, "its components", components, "[P, G, R]", shape)
        metric_names.check_free(label, metrics)
        for name, value in metrics.items():
            check_shape(label, f"the metric {name!r}", _as_array(value), "[]", ())
        numbers = {name: float(value) for name, value in metrics.items()}
        return Estimate(advantages, components, numbers, returns)

    def _checked(
        self, what: str, values: Any, inputs: Inputs, columns: dict[str, Any], unread: float
    ) -> np.ndarray:
        """With `unread` for each response that has no reward."""
        values, is_read = _as_array(values), ~np.isnan(inputs.rewards)
        if getattr(values, "ndim", 0) == 3 and columns:
            shape, is_read = next(iter(columns.values())).shape, is_read[..., None]
            check_shape(self.label, f"each token's {what}", values, "[P, G, T]", shape)
            values = np.where(columns.get("mask", True), values, np.float32(0))
        else:
            check_shape(self.label, f"each response's {what}", values, "[P, G]", is_read.shape)
        if not np.isfinite(values).all(where=is_read):
            raise RljaxError(
                f"{self.label} gave NaN or infinity as a response's {what}. "
                "A missing reward is NaN, so use nanmean and nanstd, and add a little to a std "
                "before dividing by it."
            )
        return np.where(is_read, values, np.float32(unread))


def _as_array(values: Any) -> Any:
    """Or the thing itself, for the message that says what it should have been."""
    try:
        return values if values is None else np.asarray(values, np.float32)
    except (TypeError, ValueError):
        return values
