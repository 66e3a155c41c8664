"""Packs responses into rows of a fixed length, with each prompt once per row.

A row holds a prompt less its last token, and then its responses. Each response begins with that
last token, so every input of a response has a target, and no output of the prompt is needed.
"""

import bisect
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from rljax import buckets
from rljax.trajectories import Group, Response

# Packs responses into rows of a fixed length, with each prompt once per row.
#
# A row holds a prompt less its last token, and then its responses. Each response begins with that
# last token, so every input of a response has a target, and no output of the prompt is needed.

STACK_DEPTH = 16
_NONE: Mapping[str, Any] = MappingProxyType({})


class Example(NamedTuple):
    group: Group
    response: Response
    columns: Mapping[str, Any] = _NONE  # For each name, a value for each token or one for all.

    @property
    def length(self) -> int:
        return len(self.group.prompt.token_ids) - 1 + len(self.response)


class Batch(NamedTuple):
    """Each is [..., rows, T]."""

    tokens: Any
    targets: Any
    positions: Any
    ends: Any  # The first place from which a token can't be seen.
    response_ids: Any  # 0 for padding and prompts.
    starts: Any  # At i, the first place of the response whose id is i + 1.
    columns: dict[str, Any]  # Each at the places of its targets, and 0 elsewhere.

    @classmethod
    def filled_by(cls, make: Callable[[Any], Any], columns: Mapping[str, Any]) -> "Batch":
        """`columns` has each one's dtype, and `make` gives an array of a dtype."""
        own = {name: make(np.int32) for name in cls._fields[:-1]}
        return cls(**own, columns={name: make(dtype) for name, dtype in columns.items()})


class Stack(NamedTuple):
    """Up to STACK_DEPTH micro-batches, which one dispatch works through."""

    batch: Batch
    depth: int
    places: list[tuple[Example, tuple[int, int, slice]]]

    @property
    def row_length(self) -> int:
        return self.batch.tokens.shape[-1]


class RowShapes(NamedTuple):
    lengths: Sequence[int]  # A new row takes the first that holds its first example.
    rows_per_batch: int = 1
    short_rows: Sequence[int] = ()  # A row that isn't full may be cut down to one of these too.
    shares_prompts: bool = True
    one_length: bool = False  # Every row is as long as the longest, so fewer prompts are repeated.


@dataclass
class Row:
    room: int
    used: int = 0
    parts: list[list[Example]] = field(default_factory=list)  # Each has one copy of a prompt.


def row_lengths(shortest: int, longest_example: int, unit: int) -> list[int]:
    """They double, but the last is no longer than it must be: it sets the peak of memory."""
    needed = min(
        buckets.round_up(longest_example, unit),
        buckets.round_up_by_doubling(shortest, longest_example),
    )
    return buckets.bucket_sizes(shortest, max(shortest, needed))


def pack(
    examples: Sequence[Example], shapes: RowShapes, columns: Mapping[str, Any] = _NONE
) -> list[Stack]:
    by_length = defaultdict(list)
    lengths = sorted([*shapes.short_rows, *shapes.lengths])
    for row in plan_rows(examples, shapes):
        by_length[buckets.bucket_for(lengths, row.used)].append(row)
    step = STACK_DEPTH * shapes.rows_per_batch
    return [
        write_stack(rows[start : start + step], length, shapes.rows_per_batch, columns)
        for length, rows in sorted(by_length.items(), key=lambda item: -item[0])
        for start in range(0, len(rows), step)
    ]


def plan_rows(examples: Sequence[Example], shapes: RowShapes) -> list[Row]:
    """Best fit, a group at a time and the longest first. A row that has the prompt is preferred."""
    families = defaultdict(list)
    for example in sorted(examples, key=lambda example: -example.length):
        families[example.group if shapes.shares_prompts else example.response].append(example)
    longest = max((family[0].length for family in families.values()), default=0)
    rows: list[Row] = []
    by_room: list[tuple[int, int]] = []  # Sorted: each row's room and index.
    for family in families.values():
        own: dict[int, list[Example]] = {}  # Its rows, which are out of `by_room` meanwhile.
        for example in family:
            cost = len(example.response)
            fitting = [index for index in own if rows[index].room >= cost]
            if fitting and shapes.shares_prompts:
                index = min(fitting, key=lambda index: rows[index].room)
            else:
                cost = example.length
                place = bisect.bisect_left(by_room, (cost, 0))
                index = by_room.pop(place)[1] if place < len(by_room) else len(rows)
                if index == len(rows):
                    needed = longest if shapes.one_length else cost
                    rows.append(Row(buckets.bucket_for(shapes.lengths, needed)))
                own[index] = []
                rows[index].parts.append(own[index])
            own[index].append(example)
            rows[index].room -= cost
            rows[index].used += cost
        for index in own:
            bisect.insort(by_room, (rows[index].room, index))
    return rows


def write_stack(
    rows: Sequence[Row], length: int, rows_per_batch: int, columns: Mapping[str, Any]
) -> Stack:
    batch = Batch.filled_by(
        lambda dtype: np.zeros((STACK_DEPTH, rows_per_batch, length), dtype), columns
    )
    batch.ends[:] = np.arange(length) + 1
    places = []
    for index, planned in enumerate(rows):
        where, end, response_id = divmod(index, rows_per_batch), 0, 0
        row = Batch._make([*(x[where] for x in batch[:-1]), {}])
        for examples in planned.parts:
            prompt = np.asarray(examples[0].group.prompt.token_ids)
            shared = slice(end, end := end + len(prompt) - 1)
            row.tokens[shared], row.positions[shared] = prompt[:-1], np.arange(len(prompt) - 1)
            for example in examples:
                response, response_id = example.response, response_id + 1
                span = slice(end, end := end + len(response))
                row.tokens[span] = np.concatenate([prompt[-1:], response.token_ids[:-1]])
                row.targets[span] = response.token_ids
                row.positions[span] = len(prompt) - 1 + np.arange(len(response))
                row.ends[span], row.response_ids[span] = end, response_id
                row.starts[response_id - 1] = span.start
                for name, column in batch.columns.items():
                    column[*where, span] = example.columns[name]
                places.append((example, (*where, span)))
            row.ends[shared] = end
    return Stack(batch, buckets.ceil_div(len(rows), rows_per_batch), places)


# Takes the responses out of packed rows, a few at a time, each into a row of its own.


PLACES_PER_TOKEN = 8  # It bounds the memory, however many responses a row holds.


def responses_per_chunk(batch: Batch, width: int) -> int:
    """How many of each packed row's responses are taken out at once."""
    length = batch.tokens.shape[-1]
    return min(max(PLACES_PER_TOKEN * length // width, 1), length)


def response_chunks(batch: Batch, width: int) -> jax.Array:
    return -(-batch.response_ids.max() // responses_per_chunk(batch, width))


def unpack_responses(
    batch: Batch, arrays: dict[str, jax.Array], turn: jax.Array, width: int
) -> dict[str, jax.Array]:
    """[rows, T] → [rows × per_turn, width]. Each response starts at 0, and zeros follow it."""
    count, rows = responses_per_chunk(batch, width), len(batch.tokens)
    indices = turn * count + jnp.arange(count)
    places = jnp.take(batch.starts, indices, axis=1, mode="clip")[..., None] + jnp.arange(width)

    def gathered(x: jax.Array) -> jax.Array:
        flat = jnp.take_along_axis(x, places.reshape(rows, -1), axis=1, mode="clip")
        return flat.reshape(places.shape)

    is_own = gathered(batch.response_ids) == indices[:, None] + 1
    is_own &= places < batch.tokens.shape[-1]
    return {
        name: jnp.where(is_own, gathered(x), jnp.zeros((), x.dtype)).reshape(-1, width)
        for name, x in arrays.items()
    }
