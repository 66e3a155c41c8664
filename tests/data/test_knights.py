"""The built-in Knights and Knaves puzzles, and their reward."""

import itertools
import re

import pytest

from rljax import data
from rljax.rewards.puzzles import knights_and_knaves


def as_python(statement):
    """Translates a statement to Python, so that the check shares no code with the generator."""
    text = re.sub(r"(\w) is a (\w+)", r'(roles["\1"] == "\2")', statement)
    text = re.sub(r"If (.*), then (.*)", r"not \1 or \2", text)
    return text.replace(", or both", "").replace("if and only if", "==")


def test_each_puzzle_has_exactly_its_answer():
    rows = data.load("knights:eval")
    assert {row["people"] for row in rows} == {3, 4, 5, 6, 7}
    for row in rows:
        statements = dict(re.findall(r'(\w) says: "(.*)\."', row["prompt"]))
        # A statement is true exactly if its speaker is a knight.
        conditions = [
            f'({as_python(statement)}) == (roles["{speaker}"] == "knight")'
            for speaker, statement in statements.items()
        ]
        is_solution = compile(" and ".join(conditions), "", "eval")
        assignments = [
            dict(zip(statements, roles, strict=True))
            for roles in itertools.product(("knight", "knave"), repeat=row["people"])
        ]
        solutions = [roles for roles in assignments if eval(is_solution, {"roles": roles})]
        assert solutions == [row["answer"]]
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
def test_the_reward_wants_one_right_role_for_every_person(text, score):
    assert knights_and_knaves([text], [{"A": "knight", "B": "knave"}]) == [score]
