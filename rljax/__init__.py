"""Reinforcement learning on language models, in JAX."""

import importlib
from typing import TYPE_CHECKING, Any

from rljax.errors import RljaxError

if TYPE_CHECKING:
    from rljax import advantages, data, diagnostics, losses, rewards
    from rljax.graders.judge import LocalJudge
    from rljax.graders.reward_model import RewardModel
    from rljax.models.model import load_model
    from rljax.recipes import recipe
    from rljax.training.results import evaluate, export
    from rljax.training.trainer import Trainer, train

__all__ = [
    "LocalJudge",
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
    "train",
]

_HOMES = {
    "LocalJudge": "graders.judge",
    "RewardModel": "graders.reward_model",
    "Trainer": "training.trainer",
    "evaluate": "training.results",
    "export": "training.results",
    "load_model": "models.model",
    "recipe": "recipes",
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
