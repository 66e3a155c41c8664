"""Packs responses into rows of a fixed length, with each prompt once per row.

A row holds a prompt less its last token, and then its responses. Each response begins with that
last token, so every input of a response has a target, and no output of the prompt is needed.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from rljax import buckets
from rljax.models.kernels import Kernel
from rljax.rollout.buffer import Group, Response

STACK_DEPTH = 16
_LONG_ROW_UNIT = 1024  # Attention cuts such a row into equal blocks.


class Example(NamedTuple):
    group: Group
    response: Response
    advantage: float = 0.0
    positive: bool = False

    @property
    def length(self) -> int:
        return len(self.group.prompt.tokens) - 1 + len(self.response)


class Batch(NamedTuple):
    """Each is [..., rows, T]."""

    tokens: Any
    targets: Any
    positions: Any
    group_ids: Any  # 0 for padding.
    response_ids: Any  # 0 for padding and prompts.
    versions: Any
    advantages: Any
    positive: Any
    sampler_logprobs: Any


class Stack(NamedTuple):
    """Up to STACK_DEPTH micro-batches, which one dispatch works through."""

    batch: Batch
    depth: int
    places: list[tuple[Example, tuple[int, int, slice]]]


def row_lengths(shortest: int, longest_example: int) -> list[int]:
    """They double, but the last is no longer than it must be: it sets the peak of memory."""
    needed = buckets.ceil_div(longest_example, _LONG_ROW_UNIT) * _LONG_ROW_UNIT
    return buckets.ladder(
        shortest, max(shortest, min(needed, buckets.doubled_to(shortest, longest_example)))
    )


def pack(
    examples: Sequence[Example],
    lengths: Sequence[int],
    rows_per_batch: int,
    kernel: Kernel | None = None,
    short_rows: Sequence[int] = (),
) -> list[Stack]:
    """Rows beyond the shortest length are laid out for the fused kernel, if there is one.

    A row that isn't full is cut down to the first of `short_rows` that holds it.
    """
    if kernel is None:
        parts = [examples]
    else:
        long = [e._replace(group=replace(e.group)) for e in examples if e.length > lengths[0]]
        parts = [[e for e in examples if e.length <= lengths[0]]]
        parts += [long] if kernel.packs else [[example] for example in long]
    by_length = defaultdict(list)
    for part in parts:
        for length, used, row in _plan_rows(part, lengths):
            by_length[buckets.fit([*short_rows, length], used)].append(row)
    step = STACK_DEPTH * rows_per_batch
    return [
        write_stack(rows[start : start + step], length, rows_per_batch)
        for length, rows in sorted(by_length.items(), key=lambda item: -item[0])
        for start in range(0, len(rows), step)
    ]


def _plan_rows(
    examples: Sequence[Example], lengths: Sequence[int]
) -> Iterator[tuple[int, int, list[Example]]]:
    """First fit, longest first. Yields each row's length, the part in use and its examples."""
    left = defaultdict(list)
    for example in sorted(examples, key=lambda example: -example.length):
        left[example.group].append(example)
    while left:
        order = sorted(left, key=lambda group: -left[group][0].length)
        length = room = buckets.fit(lengths, left[order[0]][0].length)
        row = []
        for group in order:
            prompt_cost, unplaced = len(group.prompt.tokens) - 1, []
            if left[group][-1].length > room:
                continue
            for example in left.pop(group):
                if prompt_cost + len(example.response) <= room:
                    row.append(example)
                    room, prompt_cost = room - prompt_cost - len(example.response), 0
                else:
                    unplaced.append(example)
            if unplaced:
                left[group] = unplaced
        yield length, length - room, row


def write_stack(rows: Sequence[list[Example]], length: int, rows_per_batch: int) -> Stack:
    shape = (STACK_DEPTH, rows_per_batch, length)
    batch = Batch(*(np.zeros(shape, dtype) for dtype in [np.int32] * 6 + [np.float32] * 3))
    places = []
    for index, examples in enumerate(rows):
        where = divmod(index, rows_per_batch)
        row = Batch(*(column[where] for column in batch))
        end, group_id, group = 0, 0, None
        for response_id, example in enumerate(examples, 1):
            prompt, response = np.asarray(example.group.prompt.tokens), example.response
            shared = len(prompt) - 1
            if example.group is not group:
                group, group_id = example.group, response_id
                span = slice(end, end := end + shared)
                row.tokens[span], row.positions[span] = prompt[:-1], np.arange(shared)
                row.group_ids[span] = group_id
            span = slice(end, end := end + len(response))
            row.tokens[span] = np.concatenate([prompt[-1:], response.tokens[:-1]])
            row.targets[span], row.positions[span] = (
                response.tokens,
                shared + np.arange(len(response)),
            )
            row.group_ids[span], row.response_ids[span] = group_id, response_id
            row.versions[span], row.sampler_logprobs[span] = response.versions, response.logprobs
            row.advantages[span], row.positive[span] = example.advantage, example.positive
            places.append((example, (*where, span)))
    return Stack(batch, buckets.ceil_div(len(rows), rows_per_batch), places)
