import numpy as np
import pytest

from experiments.speed.forced_lengths import long_tailed
from rljax.learner import packing
from rljax.learner.packing import Example, RowShapes
from tests import tiny


def examples_of(*groups):
    return [Example(group, response) for group in groups for response in group.responses]


@pytest.mark.parametrize(("shares_prompts", "prompts", "rows"), [(True, 2, 2), (False, 6, 3)])
def test_a_prompt_is_packed_once_per_row_if_the_kernel_can_share_it(shares_prompts, prompts, rows):
    group = tiny.group(range(100, 131), [tiny.response([5] * 20) for _ in range(6)])
    (stack,) = packing.pack(examples_of(group), RowShapes([128], shares_prompts=shares_prompts))
    assert stack.depth == rows
    assert (stack.batch.tokens > 0).sum() == prompts * 30 + 6 * 20


def test_a_token_is_attended_to_until_the_last_response_that_follows_from_it_ends():
    group = tiny.group([3, 4, 5], [tiny.response([6, 7, 8]), tiny.response([9])])
    (stack,) = packing.pack(examples_of(group), RowShapes([8]))
    assert stack.batch.tokens[0, 0].tolist() == [3, 4, 5, 6, 7, 5, 0, 0]
    assert stack.batch.ends[0, 0].tolist() == [6, 6, 5, 5, 5, 6, 7, 8]


def test_a_row_that_is_not_full_is_cut_down():
    group = tiny.group([5] * 11, [tiny.response([7] * 100) for _ in range(8)])
    stacks = packing.pack(examples_of(group), RowShapes([512], short_rows=(256, 384)))
    assert [(stack.row_length, len(stack.places)) for stack in stacks] == [(512, 5), (384, 3)]


def test_the_longest_row_is_not_doubled_for_a_prompt():
    assert packing.row_lengths(2048, 131072 + 500, 512)[-3:] == [65536, 131072, 131584]
    assert packing.row_lengths(512, 300, 512) == [512]


@pytest.mark.parametrize("prompt", [16, 128, 512])
def test_long_tailed_rows_hold_little_more_than_they_must(prompt):
    length_of = long_tailed(7.3, 16, 8192, seed=1)
    groups = []
    for number in range(128):
        responses = [tiny.response(np.ones(length_of((number, index)))) for index in range(8)]
        groups.append(tiny.group([5] * prompt, responses))
    shapes = RowShapes(packing.row_lengths(2048, prompt + 8191, 512), one_length=True)
    stacks = packing.pack(examples_of(*groups), shapes)
    assert sum(len(stack.places) for stack in stacks) == 1024
    packed = sum(stack.depth * stack.batch.tokens[0].size for stack in stacks)
    assert packed <= 1.1 * sum(prompt - 1 + group.token_count for group in groups)
