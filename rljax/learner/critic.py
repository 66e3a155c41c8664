"""A critic's first weights, and its update."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from rljax.devices import sharding
from rljax.learner.companions import Companion
from rljax.learner.learner import Learner, TrainingTargets
from rljax.models import lora
from rljax.models.architecture import Architecture, is_classifier
from rljax.models.weights import Params
from rljax.trajectories import Group

_ROUNDING = 1e-4  # Returns that differ by less are equal rewards, summed in another order.


def read(critic: Companion, matrices: str = "float32") -> Params:
    """The weights of the model that it starts from. Only a reward model's have a head."""
    assert critic.source
    return critic.source.params(stored_arch(critic), critic.spec.mesh, matrices)


def stored_arch(critic: Companion) -> Architecture:
    assert critic.source
    arch = critic.source.arch
    is_scalar = is_classifier(critic.source.description)
    return arch.with_scalar_head() if is_scalar else replace(arch, tied_head=True)


def first_params(critic: Companion, policy: Params, seed: int) -> Params:
    """Those that train. A new head has a std of 1 / (width + 1), so its values start near 0."""
    spec, width = critic.spec, critic.spec.arch.width
    head = np.random.default_rng(seed).normal(0, 1 / (width + 1), (1, width)).astype(np.float32)
    params = {"head": sharding.put(head, spec.mesh, (None, None))}
    if not spec.lora.rank:
        copied = (item for item in policy.items() if item[0] != "head")
        return params | (read(critic) if critic.source else jax.tree.map(jnp.copy, dict(copied)))
    if critic.source and stored_arch(critic).scalar_head:
        params = {"head": read(critic, spec.dtype)["head"].astype(jnp.float32)}
    return params | lora.init(spec.arch, spec.mesh, spec.lora.rank, seed + 1)


def update(
    learner: Learner, groups: Sequence[Group], credit: TrainingTargets, step: int
) -> dict[str, Any]:
    """Each response needs its `values`, and is given its `returns`."""
    counted, known = [], []
    for group, returns, is_counted in zip(groups, credit.returns, credit.counted, strict=True):
        counted.append(
            [bool(c) and not np.isnan(x).any() for c, x in zip(is_counted, returns, strict=True)]
        )
        for response, own, counts in zip(group.responses, returns, counted[-1], strict=True):
            response.columns["returns"] = np.full(len(response), own, np.float32)
            known += [response] * counts
    learned = learner.update(groups, credit._replace(counted=counted), step)
    returns, values = (
        np.concatenate([[], *(response.columns[name][response.written] for response in known)])
        for name in ("returns", "values")
    )
    varies = returns.size and np.ptp(returns) > _ROUNDING * np.abs([returns, values]).max()
    return {
        "value_loss": learned["loss"] if known else math.nan,
        "explained_variance": float(1 - np.var(returns - values) / np.var(returns))
        if varies
        else math.nan,
        "critic_grad_norm": learned["grad_norm"],
        "skipped_updates": learned["skipped_updates"],
    }
