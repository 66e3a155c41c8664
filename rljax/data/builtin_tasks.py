"""The built-in arithmetic task: sums of two numbers."""

import itertools
import random
from collections.abc import Callable
from typing import Any

import numpy as np

# The built-in arithmetic task: sums of two numbers.

_LARGEST = 20
_HELD_OUT_PAIRS = 64


def arithmetic_rows(held_out: bool) -> list[dict[str, Any]]:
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


# Knights and Knaves puzzles with 3 to 7 people and one solution each (arXiv 2410.23123).

_NAMES = "ABCDEFG"
_ROWS, _HELD_OUT_ROWS = 2000, 100
_LINKS: dict[str, Callable[[np.ndarray, np.ndarray], np.ndarray]] = {
    "{}": lambda p, _: p,
    "{} and {}": lambda p, q: p & q,
    "{} or {}, or both": lambda p, q: p | q,
    "If {}, then {}": lambda p, q: ~p | q,
    "{} if and only if {}": lambda p, q: p == q,
}


def knights_rows(held_out: bool) -> list[dict[str, Any]]:
    """The training or the held-out puzzles. No puzzle appears twice."""
    generator = random.Random(0)
    puzzles: dict[str, dict[str, Any]] = {}
    while len(puzzles) < _HELD_OUT_ROWS + (0 if held_out else _ROWS):
        row = puzzle(generator, people=3 + len(puzzles) % 5)
        puzzles[row["prompt"]] = row
    return list(puzzles.values())[0 if held_out else _HELD_OUT_ROWS :]


def puzzle(generator: random.Random, people: int) -> dict[str, Any]:
    """Draws one statement for each person, until exactly one assignment of roles fits them all."""
    names = _NAMES[:people]
    worlds = np.array(list(itertools.product((False, True), repeat=people)))

    def pick(count: int) -> int:  # Only random() is promised to repeat across Python versions.
        return int(generator.random() * count)

    def claim(person: int) -> tuple[str, np.ndarray]:
        is_knight = bool(pick(2))
        return f"{names[person]} is a {_role(is_knight)}", worlds[:, person] == is_knight

    while True:
        lines, possible = [], np.ones(len(worlds), bool)
        for speaker in range(people):
            first = (speaker + 1 + pick(people - 1)) % people
            second = (first + 1 + pick(people - 1)) % people
            (one, p), (other, q) = claim(first), claim(second)
            wording, link = list(_LINKS.items())[pick(len(_LINKS))]
            lines.append(f'{names[speaker]} says: "{wording.format(one, other)}."')
            possible &= link(p, q) == worlds[:, speaker]
        if possible.sum() == 1:
            break
    opening = (
        f"Each of {', '.join(names[:-1])} and {names[-1]} is a knight, who always tells the truth, "
        "or a knave, who always lies."
    )
    question = (
        'Who is what? End with one line for each, in the form "X is a knight" or "X is a knave".'
    )
    answer = dict(zip(names, map(_role, worlds[possible][0]), strict=True))
    return {"prompt": "\n".join([opening, *lines, question]), "answer": answer, "people": people}


def _role(is_knight: bool) -> str:
    return "knight" if is_knight else "knave"
