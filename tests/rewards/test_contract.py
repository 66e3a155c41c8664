"""How a reward function is called, and what it may return."""

import asyncio
import dataclasses
import functools
import math
import subprocess
import sys

import numpy as np
import pytest

from rljax.errors import RljaxError
from rljax.rewards import contract, in_process

ARGUMENTS = {"prompts": ["p", "p"], "completions": ["a", "bb"], "answer": [1, 2]}


def score(function):
    return contract.call_reward("mine", function, contract.wanted_arguments(function, ARGUMENTS), 2)


def test_a_function_gets_only_what_it_names():
    assert score(lambda answer, scale=3: [value * scale for value in answer]) == [3.0, 6.0]
    assert score(lambda completions, **others: [len(others)] * 2) == [2.0, 2.0]


def test_a_column_does_not_override_a_bound_setting():
    assert score(functools.partial(lambda answer, **_: [answer] * 2, answer=7)) == [7.0, 7.0]


def test_a_function_cannot_change_the_callers_lists():
    score(lambda answer: [answer.pop(), answer.pop()])
    assert ARGUMENTS["answer"] == [1, 2]


@pytest.mark.parametrize(
    "result", [[True, None], (1, math.nan), np.array([1, np.nan]), [np.True_, np.float32("nan")]]
)
def test_accepted_results(result):
    first, second = score(lambda: result)
    assert type(first) is float and first == 1.0 and math.isnan(second)


@pytest.mark.parametrize(
    "result",
    [[1], 1.0, None, "11", ["1", "1"], [1, math.inf], np.ones((2, 1)), np.float32(1), {0: 1, 1: 1}],
)
def test_a_broken_contract_names_the_function(result):
    with pytest.raises(RljaxError, match="'mine'"):
        score(lambda: result)


def test_async_functions_keep_their_loop_and_work_inside_another():
    loops = []

    async def lengths(completions):
        loops.append(asyncio.get_running_loop())
        return [len(text) for text in completions]

    async def notebook_cell():
        return score(lengths)

    assert score(lengths) == score(lengths) == asyncio.run(notebook_cell()) == [1.0, 2.0]
    assert loops[0] is loops[1]


def test_a_missing_argument_is_named_beside_the_available_ones():
    contract.check_arguments("mine", lambda answer, level=1, *args, **kwargs: [], ARGUMENTS)
    with pytest.raises(RljaxError, match=r"'mine'.*'solution'.*answer, completions, prompts"):
        contract.check_arguments("mine", lambda completions, solution: [], ARGUMENTS)
    with pytest.raises(RljaxError, match="by keyword"):
        contract.check_arguments("mine", lambda completions, /: [], ARGUMENTS)


@dataclasses.dataclass(frozen=True)
class Judge:
    def __call__(self, answer):
        return answer


@pytest.mark.parametrize(
    "function", [lambda answer: answer, Judge(), Judge().__call__, functools.partial(Judge())]
)
def test_the_in_process_mark_survives_partial(function):
    assert not contract.runs_in_process(function)
    marked = functools.partial(in_process(function))
    assert contract.runs_in_process(marked)
    assert score(marked) == [1.0, 2.0]


def test_rewards_import_nothing_slow():
    code = (
        "import sys, rljax.rewards.workers, rljax.rewards.registry; "
        "assert rljax.rewards.math_answer(['It is 3/4.'], ['0.75']) == [1.0]; "
        "print(*{'jax', 'transformers', 'sympy', 'urllib3'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == []
