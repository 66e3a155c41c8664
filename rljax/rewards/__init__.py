"""Reward functions, in TRL's calling convention.

Worker processes import this package, so it must stay free of JAX and other slow imports.
"""

from rljax.rewards.contract import in_process
from rljax.rewards.math_reward import math_answer

__all__ = ["in_process", "math_answer"]
