"""Conversations as tokens to imitate: those of the assistant's turns, with their end tokens."""

import bisect
import re
from array import array
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from rljax.data.rows import Row
from rljax.errors import ConversationError, RljaxError, listing, naming_row
from rljax.models.tokenizer import Tokenizer
from rljax.tasks.assistant_spans import SpanFinder, TrainedText
from rljax.tasks.prompts import EncodedPrompts, Reply
from rljax.tasks.task import Task
from rljax.trajectories import Group, Prompt, given

_ROWS_AT_ONCE = 256
_SURROGATE = re.compile("[\ud800-\udfff]")


class Limits(NamedTuple):
    prompt: int
    reply: int  # From the first token of the assistant's to the last.
    context: int


def encode_split(
    tokenizer: Tokenizer,
    tasks: Sequence[Task],
    split: str,
    limits: Limits,
    warn: Callable[[str], None],
) -> EncodedPrompts:
    """`split` is "train" or "eval". A row over a limit is dropped and reported, never cut."""
    prompts = []
    replies = {}
    for index, task in enumerate(tasks):
        rows = getattr(task, split)
        source = f"data.{split}" + task.label(tasks)
        dropped = []
        encoded = _encode_rows(tokenizer.worded(task.wording), rows, source)
        for number, (prompt, reply) in enumerate(encoded):
            lengths = len(prompt), len(reply.token_ids), len(prompt) + len(reply.token_ids)
            if any(length > limit for length, limit in zip(lengths, limits, strict=True)):
                dropped.append(number + 1)
            else:
                prompts.append(Prompt(index, number, array("i", prompt)))
                replies[index, number] = reply
        advice = (
            f"over data.max_prompt_tokens, the {limits.reply} of rollout.max_new_tokens, or the "
            f"context of {limits.context}"
        )
        if dropped and len(dropped) == len(rows):
            raise RljaxError(f"Every row of {source} is {advice}. Raise the limit.")
        if dropped:
            warn(
                f"Dropped {len(dropped)} of {len(rows)} rows of {source} for being {advice}: "
                f"{listing(dropped)}."
            )
    return EncodedPrompts(prompts, [getattr(task, split) for task in tasks], replies)


def group_of(encoded: EncodedPrompts, prompt: Prompt, number: int = 0) -> Group:
    reply = encoded.replies[prompt.task, prompt.row]
    response = given(reply.token_ids)
    response.written[:] = reply.written
    response.versions[:] = -1  # No weights sampled it.
    return Group(number, prompt, [response], encoded.row_of(prompt), temperature=1.0)


def _encode_rows(
    tokenizer: Tokenizer, rows: Sequence[Row], source: str
) -> Iterator[tuple[list[int], Reply]]:
    """Yields each row's tokens up to the first trained one, and the rest as its reply."""
    finder = SpanFinder(tokenizer)
    for start in range(0, len(rows), _ROWS_AT_ONCE):
        batch = {}
        for number, row in enumerate(rows[start : start + _ROWS_AT_ONCE], start + 1):
            place = f"Row {number} of {source}"
            with naming_row(place):
                batch[place] = finder.trained_text(row)
                if _SURROGATE.search(batch[place].text):
                    raise ConversationError("it has half of a Unicode surrogate pair. Remove that.")
        tokenized = tokenizer.located([trained.text for trained in batch.values()])
        for (place, trained), (ids, ends) in zip(batch.items(), tokenized, strict=True):
            with naming_row(place):
                _check_has_no_unknown_token(tokenizer, trained.text, ids, ends)
            yield _split_tokens(tokenizer, trained, ids, ends)


def _check_has_no_unknown_token(
    tokenizer: Tokenizer, text: str, ids: list[int], ends: list[int]
) -> None:
    if tokenizer.unknown is None or tokenizer.unknown not in ids:
        return
    spelling = tokenizer.as_seen([tokenizer.unknown])
    for token, start, end in zip(ids, [0, *ends], ends, strict=False):
        if token == tokenizer.unknown and start < end and spelling not in text[start:end]:
            raise ConversationError(
                f"the tokenizer has no token for {text[start:end]!r:.60}, and would give the model "
                f"{spelling} in its place. Rewrite that text, or remove the row."
            )


def _split_tokens(
    tokenizer: Tokenizer, trained: TrainedText, ids: list[int], ends: list[int]
) -> tuple[list[int], Reply]:
    """Trains each token that has some of a span's text. `ends` are the tokens' ends in the text."""
    written = np.zeros(len(ids), bool)
    for span in trained.spans:
        first = bisect.bisect_right(ends, span.start)
        last = bisect.bisect_right(ends, span.end)
        if 0 < last < len(ends) and ends[last - 1] < span.end:  # A token straddles the end.
            last += 1
        # A header's special token may swallow the white space with which the turn begins.
        is_blank = first < last and trained.text[span.start : ends[first]].isspace()
        if is_blank and tokenizer.as_seen([ids[first]]) in tokenizer.special_tokens:
            first += 1
        written[first:last] = True
    if not (written[-1] and ids[-1] in tokenizer.end_tokens):
        if not tokenizer.end_tokens:
            raise RljaxError("The model has no end token to learn. Set its tokenizer's eos_token.")
        # Sampling would stop at no other, whatever the template closes a turn with.
        ids = [*ids, tokenizer.end_tokens[0] if tokenizer.eos is None else tokenizer.eos]
        written = np.append(written, True)
    start = max(int(written.argmax()), 1)
    return ids[:start], Reply(np.array(ids[start:], np.int32), written[start:])
