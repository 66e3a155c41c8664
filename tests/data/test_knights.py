import itertools
import re

import pytest

from rljax import data
from rljax.rewards.puzzles import knights_and_knaves


def as_python(statement):
    """Reads the English back, so that the check shares nothing with the generator."""
    text = re.sub(r"(\w) is a (\w+)", r'(roles["\1"] == "\2")', statement)
    text = re.sub(r"If (.*), then (.*)", r"not \1 or \2", text)
    return text.replace(", or both", "").replace("if and only if", "==")


def test_each_puzzle_has_exactly_its_answer():
    rows = data.load("knights:eval")
    assert {row["people"] for row in rows} == {3, 4, 5, 6, 7}
    for row in rows:
        said = {
            name: as_python(text)
            for name, text in re.findall(r'(\w) says: "(.*)\."', row["prompt"])
        }
        worlds = [
            dict(zip(said, r, strict=True))
            for r in itertools.product(("knight", "knave"), repeat=row["people"])
        ]
        rule = compile(
            " and ".join(f'({s}) == (roles["{n}"] == "knight")' for n, s in said.items()),
            "",
            "eval",
        )
        assert [roles for roles in worlds if eval(rule, {"roles": roles})] == [row["answer"]]
    assert not {row["prompt"] for row in rows} & {row["prompt"] for row in data.load("knights")}


@pytest.mark.parametrize(
    ("text", "score"),
    [
        ("A is a knight\nB is a knave", 1),
        ("Suppose A is a knave. No: **A** is a Knight, and B: knave.", 1),
        ("A is a knight", 0),
        ("A is a knight\nB is a knave\nB is a knight", 0),
        ("A is a knight or a knave. B is a knave", 0),
        ("<think>A is a knight. B is a knave.</think> No idea.", 0),
    ],
)
def test_the_reward(text, score):
    assert knights_and_knaves([text], [{"A": "knight", "B": "knave"}]) == [score]
