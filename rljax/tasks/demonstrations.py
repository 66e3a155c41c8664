"""Turns rows into demonstrations for SFT, in which the assistant's turns are the trained tokens.

`add_completions` finds the turns to imitate in each row, and `encode_split` tokenizes them. The
loss mask is what TRL calls `assistant_only_loss`, or `completion_only_loss` for a completion.

A demonstration is split at its first trained token, into a prompt and a reply. The learner then
gets it as a group with one response, like those that the sampler gives.
"""

import bisect
import re
from array import array
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from rljax.data.messages import Message, as_messages, as_turns, is_assistant_turn, is_conversation
from rljax.data.rows import CONVERSATIONS, WORKED, Row, first_filled, normalize_name, parse_nested
from rljax.errors import ConversationError, RljaxError, errors_name_row, format_row_numbers
from rljax.models.tokenizer import PromptFormat, Tokenizer
from rljax.tasks.assistant_spans import PREFILL_LENGTH, SpanFinder, TrainedText
from rljax.tasks.prompts import EncodedPrompts, Reply
from rljax.tasks.task import Task
from rljax.trajectories import Group, Prompt, response_from_tokens

_REPLY_COLUMNS = ("completion", "response", *WORKED)

_ROWS_PER_BATCH = 256  # In one call of the tokenizer.
_SURROGATE = re.compile("[\ud800-\udfff]")


class _SplitRow(NamedTuple):
    column: str  # Where the completion is from.
    prompt: str | list[Message]
    completion: list[Message]  # Empty if the row has nothing to imitate.


def add_completions(rows: Sequence[Row], answer_column: str, source: str) -> tuple[list[Row], str]:
    """Adds "completion", the turns that follow the prompt, to each row.

    Returns the new rows, and a sentence that says which columns the completions are from.
    `answer_column` is data.answer_column, and `source` names the data in messages.
    """
    new_rows = []
    column_counts = Counter[str]()
    for number, row in enumerate(rows, 1):
        with errors_name_row(f"Row {number} of {source}"):
            example = _split_row(row, normalize_name(answer_column))
        column_counts[example.column] += 1
        completed_row = row | {"prompt": example.prompt, "completion": example.completion}
        if row.get("functions") and not row.get("tools") and _has_tool_calls(example):
            completed_row["tools"] = row["functions"]  # OpenAI's earlier name for them.
        new_rows.append(completed_row)
    lacking = [number for number, row in enumerate(new_rows, 1) if not row["completion"]]
    if lacking:
        raise RljaxError(
            f"There is nothing to imitate in {format_row_numbers(lacking)} "
            f"of {source}. Give messages with an "
            "assistant's turn, or a prompt and a completion; data.answer_column names another "
            "column."
        )
    return (
        new_rows,
        f"{source}: the replies to imitate are from {' and '.join(map(repr, column_counts))}.",
    )


def _split_row(row: Row, answer_column: str) -> _SplitRow:
    """Splits a row into its prompt and its completion."""
    cells = {normalize_name(name): value for name, value in row.items()}
    prompt = row["prompt"]
    # GSM8K's worked solution is the reply, and not the number that loading cut it down to.
    is_worked = "####" in str(cells.get("original_answer"))
    answer = "original_answer" if is_worked else "answer"
    if answer_column:
        names = [answer] if answer_column == "answer" else [answer_column, answer]
        column, reply = first_filled(cells, names)
        return _SplitRow(column, _mask_context(prompt), _reply_turns(reply))

    column, given = first_filled(cells, CONVERSATIONS)
    conversation = as_messages(parse_nested(given)) or []
    if len(conversation) > 1 and is_assistant_turn(conversation[-1]):
        return _SplitRow(column, prompt, conversation[-1:])

    column, reply = first_filled(cells, [*_REPLY_COLUMNS, answer])
    turns = as_turns(prompt)
    assistant_indices = [
        index for index, turn in enumerate(turns) if index > 0 and is_assistant_turn(turn)
    ]
    has_prefill = bool(assistant_indices) and assistant_indices[-1] == len(turns) - 1
    if column == "completion":
        completion = _reply_turns(reply)
        continues_turn = has_prefill and completion and not _is_messages(reply)
        if continues_turn and "tool_calls" not in turns[-1]:
            last_turn = _finish_prefill(turns[-1], completion[0])
            return _SplitRow(column, _mask_context(turns[:-1]), [last_turn])
        return _SplitRow(column, _mask_context(prompt), completion)
    if assistant_indices and (reply is None or has_prefill):
        # The prompt is a whole conversation. Only a completion would finish its last turn.
        last = assistant_indices[-1]
        return _SplitRow("prompt", turns[:last], [turns[last]])
    if not conversation:
        prompt = _mask_context(prompt)
    return _SplitRow(column, prompt, _reply_turns(reply))


def _mask_context(prompt: str | list[Message]) -> str | list[Message]:
    """Marks the assistant's turns in a prompt as context, which isn't trained."""
    if isinstance(prompt, str):
        return prompt
    return [turn | {"loss": False} if is_assistant_turn(turn) else turn for turn in prompt]


def _finish_prefill(prefill: Message, rest: Message) -> Message:
    """Joins the assistant's turn that a prompt began with the rest of that turn."""
    content = prefill["content"] + rest["content"]
    return prefill | rest | {"content": content, PREFILL_LENGTH: len(prefill["content"])}


def _is_messages(reply: Any) -> bool:
    """Returns whether a reply is messages, and not one message's content, which may be JSON too."""
    return is_conversation([reply] if isinstance(reply, Mapping) else reply)


def _reply_turns(reply: Any) -> list[Message]:
    """Returns a reply as messages, or an empty list if there is no reply."""
    if reply is None or reply == []:
        return []
    if _is_messages(reply):
        given = [reply] if isinstance(reply, Mapping) else parse_nested(reply)
    elif isinstance(reply, list | tuple) and len(reply) > 1 and isinstance(reply[0], str):
        raise ConversationError(
            f"the reply is the list {reply!r:.80}. Give the one text that the model should write."
        )
    else:
        is_structured = isinstance(reply, list | tuple | Mapping | bytes)
        given = [{"role": "assistant", "content": reply if is_structured else str(reply)}]
    turns = as_messages(given)
    if turns is None:
        raise ConversationError(
            f'the reply is {reply!r:.80}. Give each of its messages a "role" and "content".'
        )
    return turns


def _has_tool_calls(example: _SplitRow) -> bool:
    return any("tool_calls" in turn for turn in [*as_turns(example.prompt), *example.completion])


class LengthLimits(NamedTuple):
    """The most tokens that a demonstration may have."""

    prompt: int
    reply: int  # From the assistant's first token to its last.
    context: int  # The prompt and the reply together.

    def allows(self, prompt_tokens: int, reply_tokens: int) -> bool:
        return (
            prompt_tokens <= self.prompt
            and reply_tokens <= self.reply
            and prompt_tokens + reply_tokens <= self.context
        )


def encode_split(
    tokenizer: Tokenizer,
    tasks: Sequence[Task],
    split: str,
    limits: LengthLimits,
    warn: Callable[[str], None],
) -> EncodedPrompts:
    """Encodes the "train" or "eval" rows of all tasks as prompts with their replies.

    A row over a limit is dropped with a warning, and never cut.
    """
    too_long = (
        f"over data.max_prompt_tokens, the {limits.reply} of rollout.max_new_tokens, or the "
        f"context of {limits.context}"
    )
    prompts = []
    replies = {}
    for task_index, task in enumerate(tasks):
        rows = getattr(task, split)
        source = f"data.{split}" + task.message_suffix(tasks)
        dropped = []
        encoded = _encode_rows(tokenizer.with_prompt_format(task.prompt_format), rows, source)
        for row_index, (prompt_ids, reply) in enumerate(encoded):
            if limits.allows(len(prompt_ids), len(reply.token_ids)):
                prompts.append(Prompt(task_index, row_index, array("i", prompt_ids)))
                replies[task_index, row_index] = reply
            else:
                dropped.append(row_index + 1)
        if dropped and len(dropped) == len(rows):
            raise RljaxError(f"Every row of {source} is {too_long}. Raise the limit.")
        if dropped:
            warn(
                f"Dropped {len(dropped)} of {len(rows)} rows of {source} for being {too_long}: "
                f"{format_row_numbers(dropped)}."
            )
    return EncodedPrompts(prompts, [getattr(task, split) for task in tasks], replies)


def make_group(encoded: EncodedPrompts, prompt: Prompt, number: int = 0) -> Group:
    """Returns a group whose only response is the prompt's demonstrated reply."""
    reply = encoded.replies[prompt.task, prompt.row]
    response = response_from_tokens(reply.token_ids)
    response.written[:] = reply.written
    response.versions[:] = -1  # No weights sampled these tokens.
    return Group(number, prompt, [response], encoded.row_of(prompt), temperature=1.0)


def closing_token(tokenizer: Tokenizer) -> int:
    """Returns the end token of an assistant's turn. A chat template's may not be the EOS."""
    row = {"prompt": "?", "completion": [{"role": "assistant", "content": "."}]}
    ((_, reply),) = _encode_rows(tokenizer.with_prompt_format(PromptFormat()), [row], "a trial")
    return int(reply.token_ids[-1])


def _encode_rows(
    tokenizer: Tokenizer, rows: Sequence[Row], source: str
) -> Iterator[tuple[list[int], Reply]]:
    """Yields each row's tokens up to the first trained one, and the rest as its reply."""
    finder = SpanFinder(tokenizer)
    for start in range(0, len(rows), _ROWS_PER_BATCH):
        batch = {}
        for number, row in enumerate(rows[start : start + _ROWS_PER_BATCH], start + 1):
            row_name = f"Row {number} of {source}"
            with errors_name_row(row_name):
                batch[row_name] = finder.trained_text(row)
                if _SURROGATE.search(batch[row_name].text):
                    raise ConversationError("it has half of a Unicode surrogate pair. Remove that.")
        tokenized = tokenizer.encode_with_offsets(
            [trained_text.text for trained_text in batch.values()]
        )
        for (row_name, trained_text), (ids, ends) in zip(batch.items(), tokenized, strict=True):
            with errors_name_row(row_name):
                _check_has_no_unknown_token(tokenizer, trained_text.text, ids, ends)
            yield _split_tokens(tokenizer, trained_text, ids, ends)


def _check_has_no_unknown_token(
    tokenizer: Tokenizer, text: str, ids: list[int], ends: list[int]
) -> None:
    """Raises if the tokenizer gave its unknown token for text that doesn't spell that token."""
    if tokenizer.unknown is None or tokenizer.unknown not in ids:
        return
    spelling = tokenizer.decode_verbatim([tokenizer.unknown])
    for token, start, end in zip(ids, [0, *ends], ends, strict=False):
        if token == tokenizer.unknown and start < end and spelling not in text[start:end]:
            raise ConversationError(
                f"the tokenizer has no token for {text[start:end]!r:.60}, and would give the model "
                f"{spelling} in its place. Rewrite that text, or remove the row."
            )


def _split_tokens(
    tokenizer: Tokenizer, trained: TrainedText, ids: list[int], ends: list[int]
) -> tuple[list[int], Reply]:
    """Splits a conversation's ids into a prompt and a reply, which ends with an end token.

    A token is trained if it has some of a span's text. `ends` are the tokens' ends in the text.
    """
    written = np.zeros(len(ids), bool)
    for span in trained.spans:
        first = bisect.bisect_right(ends, span.start)
        last = bisect.bisect_right(ends, span.end)
        if 0 < last < len(ends) and ends[last - 1] < span.end:  # A token straddles the end.
            last += 1
        # A header's special token may swallow the white space with which the turn begins.
        is_blank = first < last and trained.text[span.start : ends[first]].isspace()
        if is_blank and tokenizer.decode_verbatim([ids[first]]) in tokenizer.special_tokens:
            first += 1
        written[first:last] = True
    if not (written[-1] and ids[-1] in tokenizer.end_tokens):
        if not tokenizer.end_tokens:
            raise RljaxError("The model has no end token to learn. Set its tokenizer's eos_token.")
        # Sampling stops only at an end token, whatever the template closes a turn with.
        ids = [*ids, tokenizer.end_tokens[0] if tokenizer.eos is None else tokenizer.eos]
        written = np.append(written, True)
    start = max(int(written.argmax()), 1)  # A prompt needs at least one token.
    return ids[:start], Reply(np.array(ids[start:], np.int32), written[start:])
