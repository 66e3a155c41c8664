"""Reward functions, in TRL's calling convention.

Worker processes import this package, so it must stay free of JAX and other slow imports.
"""

from rljax.rewards.code_tests import python_tests
from rljax.rewards.contract import in_process, think_format
from rljax.rewards.endpoint import EndpointJudge
from rljax.rewards.instructions import ifeval
from rljax.rewards.judges import generative_verifier, rubrics
from rljax.rewards.length_and_repetition import cosine_length, length_reward, repetition
from rljax.rewards.math_reward import math_answer
from rljax.rewards.puzzles import knights_and_knaves, reasoning_gym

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
