"""Reinforcement learning on language models, in JAX."""

import importlib
from typing import TYPE_CHECKING, Any

from rljax.errors import RljaxError

if TYPE_CHECKING:
    from rljax import advantages, data, diagnostics, losses, rewards, tools
    from rljax.checkpoints.export import export
    from rljax.config.recipes import recipe
    from rljax.loaded_model import load_model
    from rljax.policy import Policy
    from rljax.tasks.local_graders import LocalJudge, RewardModel
    from rljax.training.evaluation import evaluate
    from rljax.training.trainer import Trainer, train

__all__ = [
    "LocalJudge",
    "Policy",
    "RewardModel",
    "RljaxError",
    "Trainer",
    "advantages",
    "data",
    "diagnostics",
    "evaluate",
    "export",
    "load_model",
    "losses",
    "recipe",
    "rewards",
    "tools",
    "train",
]

_HOMES = {
    "LocalJudge": "tasks.local_graders",
    "Policy": "policy",
    "RewardModel": "tasks.local_graders",
    "Trainer": "training.trainer",
    "evaluate": "training.evaluation",
    "export": "checkpoints.export",
    "load_model": "loaded_model",
    "recipe": "config.recipes",
    "train": "training.trainer",
}


def __getattr__(name: str) -> Any:
    """Imports on first use: the pure functions need no Flax, and reward workers no JAX."""
    if name in _HOMES:
        return getattr(importlib.import_module(f"rljax.{_HOMES[name]}"), name)
    if name in __all__:
        return importlib.import_module(f"rljax.{name}")
    raise AttributeError(f"module 'rljax' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
