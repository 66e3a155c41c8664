"""One-step word problems with small numbers, which a 135M model solves some of the time."""

import random
from collections.abc import Callable

_THINGS = ("apples", "books", "coins", "pens", "shells", "stamps")
# Each gives the two numbers in the text and the answer, from two random ones.
_FORMS: dict[str, Callable[[int, int], tuple[int, int, int]]] = {
    "A box holds {0} {2}, and {1} more are added. How many {2} are in it now?": lambda a, b: (
        (a, b, a + b)
    ),
    "A shop has {0} {2} and sells {1}. How many {2} are left?": lambda a, b: (a + b, b, a),
    "There are {0} bags with {1} {2} in each. How many {2} are there?": lambda a, b: (a, b, a * b),
    "{0} {2} are shared equally among {1} children. How many does each get?": lambda a, b: (
        (a * b, b, a)
    ),
}


def distinct(count: int, generator: random.Random) -> list[dict[str, str]]:
    def pick(size: int) -> int:  # Only random() is promised to repeat across Python versions.
        return int(generator.random() * size)

    problems: dict[str, int] = {}
    while len(problems) < count:
        text, numbers = list(_FORMS.items())[pick(len(_FORMS))]
        first, second, answer = numbers(2 + pick(11), 2 + pick(8))
        problems[text.format(first, second, _THINGS[pick(len(_THINGS))])] = answer
    return [{"prompt": prompt, "answer": str(answer)} for prompt, answer in problems.items()]
