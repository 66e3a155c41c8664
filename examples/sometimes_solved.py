"""A curriculum that favours the prompts which are sometimes solved, as their rewards vary.

rljax train --config.data.curriculum=examples/sometimes_solved.py:SometimesSolved
"""

from collections.abc import Sequence

import numpy as np


class SometimesSolved:
    def __init__(self, rows: Sequence[dict]) -> None:
        # Each row starts with one success and one failure, so an unseen row counts as half solved.
        self.state = {"solved": np.ones(len(rows)), "tried": np.full(len(rows), 2.0)}

    def pick(self, rng: np.random.Generator) -> int:
        rate = self.state["solved"] / self.state["tried"]
        variance = rate * (1 - rate)
        return rng.choice(len(rate), p=variance / variance.sum())

    def observe(self, index: int, correct: np.ndarray) -> None:
        self.state["solved"][index] += correct.sum()
        self.state["tried"][index] += len(correct)
