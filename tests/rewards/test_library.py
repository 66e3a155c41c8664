"""The built-in rewards, called as the trainer calls them."""

import contextlib
from functools import partial

from rljax.rewards.code_tests import python_tests
from rljax.rewards.instructions import ifeval
from rljax.rewards.judges import generative_verifier, rubrics
from rljax.rewards.shaping import cosine_length, length_reward, repetition, think_format
from rljax.rewards.workers import RewardPool


def test_every_reward_runs_in_a_worker_on_named_columns():
    def judge(conversations):
        return ["yes"] * len(conversations)

    expected = {
        partial(ifeval, mode="share"): 0.5,
        partial(python_tests, unsafe_no_sandbox=True): 1,
        partial(rubrics, judge=judge): 1,
        partial(generative_verifier, judge=judge): 1,
        length_reward: 0.75,
        cosine_length: -0.5,
        repetition: -0.5,
        think_format: 1,
    }
    row = {
        "prompts": [{"role": "user", "content": "Set x."}],
        "prompt_texts": "Set x.<think>",
        "completions": [{"role": "assistant", "content": "Easy.</think>\n```\nx = 2\n```"}],
        "completion_ids": [7] * 6,
        "max_new_tokens": 6,
        "answer": "3",
        "instruction_id_list": ["punctuation:no_comma", "startend:quotation"],
        "kwargs": [{}, {}],
        "tests": ["assert x == 2"],
        "rubrics": ["Sets x."],
        "reference_length": 4,
    }
    functions = {str(index): function for index, function in enumerate(expected)}
    columns = {name: [value] for name, value in row.items()}
    with contextlib.closing(RewardPool(functions, workers=1, timeout=60)) as pool:
        scores = [pool.submit(name, columns).result().values[0] for name in functions]
    assert scores == list(expected.values())
