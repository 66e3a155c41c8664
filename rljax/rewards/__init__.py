"""Reward functions, in TRL's calling convention."""

# `contract` defines how a function is called, `workers` runs the calls in other processes, and
# `registry` maps a config's names to functions. `response_text` takes the thinking out of what
# they read. The other modules are the built-in rewards.
#
# Worker processes import this package, so it must stay free of JAX and other slow imports.

from typing import TYPE_CHECKING, Any

from rljax.rewards.code_tests import python_tests
from rljax.rewards.contract import in_process
from rljax.rewards.instructions import ifeval
from rljax.rewards.judges import generative_verifier, rubrics
from rljax.rewards.math_reward import math_answer
from rljax.rewards.puzzles import knights_and_knaves, reasoning_gym
from rljax.rewards.shaping import cosine_length, length_reward, repetition, think_format

if TYPE_CHECKING:
    from rljax.rewards.endpoint import EndpointJudge

__all__ = [
    "EndpointJudge",
    "cosine_length",
    "generative_verifier",
    "ifeval",
    "in_process",
    "knights_and_knaves",
    "length_reward",
    "math_answer",
    "python_tests",
    "reasoning_gym",
    "repetition",
    "rubrics",
    "think_format",
]


def __getattr__(name: str) -> Any:
    """Imports `EndpointJudge` on first use, so that most workers start without an HTTP client."""
    if name == "EndpointJudge":
        from rljax.rewards.endpoint import EndpointJudge

        return EndpointJudge
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
