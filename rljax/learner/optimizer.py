"""Clipping and then the optimizer plug-in. A non-finite gradient changes nothing."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import optax

from rljax.config.fields import OptimizerConfig
from rljax.devices import sharding
from rljax.errors import RljaxError, describe_error
from rljax.models.decoder import constrain_params
from rljax.models.spec import ModelSpec
from rljax.models.weights import Params, abstract_params
from rljax.plugins import Plugin

State = dict[str, jax.Array]  # The leaves of optax's state, by their paths, as they are saved.


class Optimizer:
    """The plug-in may name `learning_rate`, and returns an optax transformation."""

    def __init__(self, plugin: Plugin, max_grad_norm: float) -> None:
        self._plugin, self._max_grad_norm = plugin, max_grad_norm
        self.reads_rate = "learning_rate" in plugin.names

    def at(self, rate: Any) -> optax.GradientTransformation:
        """The rate follows the run's steps. Optax would count updates, and some steps have none."""
        try:
            made = self._plugin(learning_rate=optax.constant_schedule(rate))
        except RljaxError as error:
            hint = " The learning_rate is a schedule, not a number." * ("'function'" in str(error))
            raise RljaxError(f"{error}{hint}") from error
        if not (hasattr(made, "init") and hasattr(made, "update")):
            raise RljaxError(
                f"{self._plugin.label} must return an optax transformation, "
                f"not a {type(made).__name__}."
            )
        return optax.chain(optax.clip_by_global_norm(self._max_grad_norm), made)

    def check(self, spec: ModelSpec) -> None:
        label, params = self._plugin.label, abstract_params(spec.trained, spec.mesh)
        transformation = self.at(1.0)
        try:
            updates, _ = jax.eval_shape(
                lambda x: transformation.update(x, transformation.init(x), x), params
            )
        except Exception as error:
            cause = describe_error(error)
            raise RljaxError(f"{label} can't take a step from gradients: {cause}") from error
        if jax.tree.map(jnp.shape, updates) != jax.tree.map(jnp.shape, params):
            raise RljaxError(f"{label} must give an update of the same shape for each weight.")

    def abstract_state(self, spec: ModelSpec) -> State:
        """What has a weight's name and shape is sharded as that is, and the rest is whole."""
        params, state = abstract_params(spec.trained, spec.mesh), {}
        for path, x in jax.tree.leaves_with_path(jax.eval_shape(self.at(1.0).init, params)):
            owners = [params[key.key] for key in path if getattr(key, "key", None) in params]
            is_alike = owners and owners[-1].shape == x.shape
            placed = owners[-1].sharding if is_alike else sharding.replicated(spec.mesh)
            state[_name(path)] = jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=placed)
        return state  # type: ignore[return-value]


def learning_rate(config: OptimizerConfig, step: int, steps: int, idle: int = 0) -> float:
    """Steps count from 1. The first already moves, and so does the last: a decay ends after it."""
    peak, step, steps = max(config.warmup_steps, 1), max(step - idle, 0), steps - idle
    if step <= peak or config.schedule == "constant":
        return config.learning_rate * min(1.0, step / peak)
    length, end = max(steps + 1 - peak, 1), config.final_share
    decays = {
        "cosine": optax.cosine_decay_schedule(1.0, length, end),
        "linear": optax.linear_schedule(1.0, end, length),
    }
    return config.learning_rate * float(decays[config.schedule](step - peak))


@partial(jax.jit, static_argnums=(0, 1))
def init(spec: ModelSpec, optimizer: Optimizer, params: Params, rate: float) -> State:
    return _as_state(spec, optimizer, optimizer.at(rate).init(params))


@partial(jax.jit, static_argnums=(0, 1), donate_argnums=(2, 3))
def apply(
    spec: ModelSpec,
    optimizer: Optimizer,
    params: Params,
    state: State,
    grads: Params,
    loss: jax.Array,
    rate: float,
) -> tuple[Params, State, jax.Array, jax.Array]:
    """Returns the new weights and state, the gradient's norm, and whether it was applied."""
    transformation, norm = optimizer.at(rate), optax.tree.norm(grads)
    shapes = jax.eval_shape(transformation.init, params)
    nested = jax.tree.map_with_path(lambda path, _: state[_name(path)], shapes)
    updates, nested = transformation.update(grads, nested, params)
    moved = optax.apply_updates(params, updates), _as_state(spec, optimizer, nested)
    finite = jnp.isfinite(norm) & jnp.isfinite(loss)
    params, state = optax.tree.where(finite, moved, (params, state))
    return constrain_params(spec, params), _placed(spec, optimizer, state), norm, finite


def _as_state(spec: ModelSpec, optimizer: Optimizer, nested: Any) -> State:
    leaves = {_name(path): jnp.asarray(x) for path, x in jax.tree.leaves_with_path(nested)}
    return _placed(spec, optimizer, leaves)


def _placed(spec: ModelSpec, optimizer: Optimizer, state: State) -> State:
    return {
        name: jax.lax.with_sharding_constraint(state[name].astype(like.dtype), like.sharding)
        for name, like in optimizer.abstract_state(spec).items()
    }


def _name(path: Any) -> str:
    return jax.tree_util.keystr(path, simple=True, separator="-")
