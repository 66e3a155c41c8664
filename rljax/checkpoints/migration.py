"""Reads run folders of formats 1 and 2, so that the rest of the package sees only format 3.

Format 1 differs in its checkpoints. They have no checksums, hold the responses in flight as JSON
lists, and nest AdamW's state. A resumed run keeps them, so one folder may have both kinds.

Formats 1 and 2 differ in config.json. It may hold secrets, and has the config's default even where
a plug-in had a default of its own.
"""

import json
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np
from ml_collections import ConfigDict

from rljax import plugin_state, redaction
from rljax.errors import RljaxError
from rljax.trajectories import Group, Prompt, Response, SchedulerState, response_from_tokens

OLDEST_FORMAT_VERSION = 1
_LARGEST_WEIGHT = 1e8
_OLD_DEFAULT_KEY_VARIABLE = "OPENAI_API_KEY"
_WHITENING_DTYPES = {"covariance": np.float32, "estimated": np.bool_, "calls": np.int32}

# Takes abstract trees by name, and returns those trees of a checkpoint and its JSON state.
LoadTrees = Callable[[dict[str, Any]], tuple[dict[str, Any], dict[str, Any]]]


def upgrade_config(saved: dict[str, Any]) -> dict[str, Any]:
    """Returns config.json without the secrets that formats 1 and 2 saved in it."""
    return redaction.redacted_config(saved)


def should_assign(record: Mapping[str, Any], defaults: ConfigDict, name: str, value: Any) -> bool:
    """Whether to assign a value from config.json to the field `name`, to rebuild a run's config.

    An assigned value overrides a plug-in's own default. Before format 3, a plug-in kept its default
    while config.json recorded the config's, so such a value must stay unassigned.

    Args:
        record: the contents of run.json.
    """
    return record["format_version"] >= 3 or value != defaults[name]


def clear_old_defaults(config: ConfigDict) -> None:
    """Clears the judge's key variable if it is the one that earlier releases saved in every run."""
    if config.judge.api_key_env == _OLD_DEFAULT_KEY_VARIABLE:
        config.judge.api_key_env = ""


def is_old_checkpoint(state: dict[str, Any]) -> bool:
    """Whether a checkpoint's JSON state is that of format 1."""
    return "loop" in state


def saved_checksums(custom_metadata: Mapping[str, str]) -> dict[str, list[int]]:
    """Returns a checkpoint's checksums by tree. A checkpoint of format 1 has none."""
    return json.loads(custom_metadata.get("checksums", "{}"))


def verify_arrays(path: Any, trees: dict[str, Any]) -> None:
    """Refuses a checkpoint of format 1 with a huge value or a NaN, as damage usually leaves."""
    floats = [array for array in jax.tree.leaves(trees) if array.dtype.kind == "f"]
    if not all(abs(array).max() < _LARGEST_WEIGHT for array in floats):
        raise RljaxError(
            f"The checkpoint {path} holds numbers that no weight has. Move it out of "
            f"{path.parent}, and the one before it is used."
        )


def load_policy(
    load: LoadTrees, params: dict[str, Any], optimizer: dict[str, Any]
) -> dict[str, Any]:
    """Loads a checkpoint of format 1, and returns the fields of a `PolicyCheckpoint`.

    Args:
        params: the abstract weights.
        optimizer: the abstract state of AdamW, as a flat dict.
    """
    flat_names = _nested_adam_names(optimizer)
    trees, state = load({"params": params, "optimizer": jax.tree.map(optimizer.get, flat_names)})
    named_arrays = zip(
        jax.tree.leaves(flat_names), jax.tree.leaves(trees["optimizer"]), strict=True
    )
    return {
        "params": trees["params"],
        "optimizer": dict(named_arrays),
        "in_flight": _upgrade_in_flight(state["loop"]["scheduler"]),
        "state": _upgrade_state(state),
    }


def _nested_adam_names(optimizer: dict[str, Any]) -> dict[str, Any]:
    """Returns the names of AdamW's arrays, nested as in format 1: `count`, `mu` and `nu`."""
    nested: dict[str, Any] = {}
    for flat_name in optimizer:
        *_, parent, leaf = flat_name.split("-")
        if parent in ("mu", "nu"):
            nested.setdefault(parent, {})[leaf] = flat_name
        else:
            nested[leaf] = flat_name
    return nested


def _upgrade_in_flight(saved: dict[str, Any]) -> SchedulerState:
    """Rebuilds the groups in flight, whose columns format 1 has as JSON lists."""

    def upgrade_response(entry: dict[str, Any]) -> Response:
        response = response_from_tokens(entry["tokens"], entry["logprobs"])
        response.entropy[:] = entry["entropy"]
        response.versions[:] = entry["versions"]
        return Response(response.columns, entry["finished"], entry["truncated"])

    def upgrade_group(entry: dict[str, Any]) -> Group:
        prompt = Prompt(entry["prompt"]["task"], entry["prompt"]["row"], entry["prompt"]["tokens"])
        responses = [upgrade_response(response) for response in entry["responses"]]
        return Group(entry["number"], prompt, responses)

    groups = [upgrade_group(entry) for entry in saved["groups"]]
    return SchedulerState(saved["version"], saved["next_number"], groups)


def _upgrade_state(saved: dict[str, Any]) -> dict[str, Any]:
    """Converts the JSON state. In format 1 it has RDPO's whitening, whatever the estimator was."""
    drawn = saved["loop"]["drawn"]
    advantage = saved["loop"]["advantage"]
    leaves = [
        plugin_state.encode(np.array(advantage["whitening"][name], dtype), None, "RDPO")
        for name, dtype in _WHITENING_DTYPES.items()
    ]
    loop = {
        "prompts": {"drawn": drawn, "curricula": [None] * len(drawn)},
        "advantage": {"estimator": {"leaves": leaves}, "digest": advantage["digest"]},
    }
    run = {"loop": loop, "unlogged": saved["unlogged"]}
    return {"starting_model": saved["starting_model"], "sampled": 0, "run": run}
