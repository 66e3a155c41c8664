"""The built-in arithmetic task: sums of two numbers."""

import random
from typing import Any

_LARGEST = 20
_HELD_OUT_PAIRS = 64


def rows(held_out: bool) -> list[dict[str, Any]]:
    """The training or the held-out rows. No sum is in both, in either order of its terms."""
    generator = random.Random(0)
    pairs = [(a, b) for a in range(1, _LARGEST + 1) for b in range(a, _LARGEST + 1)]
    pairs.sort(key=lambda _: generator.random())
    pairs = [pair if generator.random() < 0.5 else pair[::-1] for pair in pairs]
    chosen = pairs[:_HELD_OUT_PAIRS] if held_out else pairs[_HELD_OUT_PAIRS:]
    return [
        {"prompt": f"What is {a} + {b}? Answer with a number.", "answer": str(a + b)}
        for a, b in chosen
    ]
