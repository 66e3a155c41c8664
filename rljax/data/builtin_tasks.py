"""The built-in tasks: sums of two numbers, and Knights and Knaves puzzles (arXiv 2410.23123).

Both draw only with `Random.random()`, the one method whose results Python promises to keep.
"""

import itertools
import random
from collections.abc import Callable
from typing import Any

import numpy as np

_LARGEST_TERM = 20
_HELD_OUT_SUMS = 64

_PEOPLE = "ABCDEFG"
_TRAINING_PUZZLES = 2000
_HELD_OUT_PUZZLES = 100
# The forms of a statement, each with its truth as a function of the truth of its two claims.
_STATEMENTS: dict[str, Callable[[np.ndarray, np.ndarray], np.ndarray]] = {
    "{}": lambda p, _: p,
    "{} and {}": lambda p, q: p & q,
    "{} or {}, or both": lambda p, q: p | q,
    "If {}, then {}": lambda p, q: ~p | q,
    "{} if and only if {}": lambda p, q: p == q,
}


def arithmetic_rows(held_out: bool) -> list[dict[str, Any]]:
    """Returns the training or the held-out sums. No sum is in both, in either order of terms."""
    generator = random.Random(0)
    pairs = [(a, b) for a in range(1, _LARGEST_TERM + 1) for b in range(a, _LARGEST_TERM + 1)]
    pairs.sort(key=lambda _: generator.random())
    pairs = [pair if generator.random() < 0.5 else pair[::-1] for pair in pairs]
    chosen = pairs[:_HELD_OUT_SUMS] if held_out else pairs[_HELD_OUT_SUMS:]
    return [
        {"prompt": f"What is {a} + {b}? Answer with a number.", "answer": str(a + b)}
        for a, b in chosen
    ]


def knights_rows(held_out: bool) -> list[dict[str, Any]]:
    """Returns the training or the held-out puzzles, for 3 to 7 people. None appears twice."""
    generator = random.Random(0)
    # The held-out puzzles are drawn first in both cases, so that training can leave them out.
    count = _HELD_OUT_PUZZLES if held_out else _HELD_OUT_PUZZLES + _TRAINING_PUZZLES
    by_prompt: dict[str, dict[str, Any]] = {}
    while len(by_prompt) < count:
        row = _draw_puzzle(generator, people=3 + len(by_prompt) % 5)
        by_prompt[row["prompt"]] = row
    rows = list(by_prompt.values())
    return rows if held_out else rows[_HELD_OUT_PUZZLES:]


def _draw_puzzle(generator: random.Random, people: int) -> dict[str, Any]:
    """Draws one statement for each person, until exactly one assignment of roles fits them all."""
    names = _PEOPLE[:people]
    # Every assignment of roles, of shape [2**people, people]. True is a knight.
    assignments = np.array(list(itertools.product((False, True), repeat=people)))

    def draw_below(count: int) -> int:
        return int(generator.random() * count)

    def draw_claim(person: int) -> tuple[str, np.ndarray]:
        """Returns a claim about a person's role, and its truth under each assignment."""
        is_knight = bool(draw_below(2))
        return f"{names[person]} is a {_role(is_knight)}", assignments[:, person] == is_knight

    while True:
        lines = []
        fits = np.ones(len(assignments), bool)
        for speaker in range(people):
            first = (speaker + 1 + draw_below(people - 1)) % people
            second = (first + 1 + draw_below(people - 1)) % people
            first_claim, first_truth = draw_claim(first)
            second_claim, second_truth = draw_claim(second)
            form, truth_of = list(_STATEMENTS.items())[draw_below(len(_STATEMENTS))]
            lines.append(f'{names[speaker]} says: "{form.format(first_claim, second_claim)}."')
            fits &= truth_of(first_truth, second_truth) == assignments[:, speaker]
        if fits.sum() == 1:
            break
    opening = (
        f"Each of {', '.join(names[:-1])} and {names[-1]} is a knight, who always tells the truth, "
        "or a knave, who always lies."
    )
    question = (
        'Who is what? End with one line for each, in the form "X is a knight" or "X is a knave".'
    )
    answer = dict(zip(names, map(_role, assignments[fits][0]), strict=True))
    return {"prompt": "\n".join([opening, *lines, question]), "answer": answer, "people": people}


def _role(is_knight: bool) -> str:
    return "knight" if is_knight else "knave"
