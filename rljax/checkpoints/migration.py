"""Reads a checkpoint of format 1 as one of today's."""

from typing import Any

import jax
import numpy as np

from rljax import plugin_state
from rljax.trajectories import Group, Prompt, Response, SchedulerState, given


def is_one(saved: dict[str, Any]) -> bool:
    return "loop" in saved


def adam(leaves: dict[str, Any]) -> dict[str, Any]:
    """Today's flat state of AdamW, nested as `count`, `mu` and `nu`. Each leaf is its flat name."""
    nested: dict[str, Any] = {}
    for name in leaves:
        *_, owner, last = name.split("-")
        (nested.setdefault(owner, {}) if owner in ("mu", "nu") else nested)[last] = name
    return nested


def flat(names: dict[str, Any], nested: dict[str, Any]) -> dict[str, Any]:
    return dict(zip(jax.tree.leaves(names), jax.tree.leaves(nested), strict=True))


def scheduler(saved: dict[str, Any]) -> SchedulerState:
    """It had every column as a list, in the JSON."""

    def response(fields: dict[str, Any]) -> Response:
        made = given(fields["tokens"], fields["logprobs"])
        made.entropy[:], made.versions[:] = fields["entropy"], fields["versions"]
        return Response(made.columns, fields["finished"], fields["truncated"])

    def group(number: int, prompt: dict[str, Any], responses: list) -> Group:
        drawn = Prompt(prompt["task"], prompt["row"], prompt["tokens"])
        return Group(number, drawn, list(map(response, responses)))

    own = saved["loop"]["scheduler"]
    return SchedulerState(own["version"], own["next_number"], [group(**g) for g in own["groups"]])


def state(saved: dict[str, Any]) -> dict[str, Any]:
    """Every run had RDPO's state, whether or not it used it."""
    drawn, advantage = saved["loop"]["drawn"], saved["loop"]["advantage"]
    dtypes = {"covariance": np.float32, "estimated": np.bool_, "calls": np.int32}
    leaves: list[np.ndarray] = [
        np.array(advantage["whitening"][name], dtype) for name, dtype in dtypes.items()
    ]
    estimator = {"leaves": [plugin_state.encode(leaf, None, "RDPO") for leaf in leaves]}
    loop = {
        "prompts": {"drawn": drawn, "curricula": [None] * len(drawn)},
        "advantage": {"estimator": estimator, "digest": advantage["digest"]},
    }
    run = {"loop": loop, "unlogged": saved["unlogged"]}
    return {"starting_model": saved["starting_model"], "sampled": 0, "run": run}
