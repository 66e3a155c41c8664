"""Splits each row into a prompt and the completion that supervised training imitates."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from rljax.data.messages import Message, as_messages, as_turns, is_assistant_turn, is_conversation
from rljax.data.rows import CONVERSATIONS, WORKED, Row, first_filled, normalize_name, parse_nested
from rljax.errors import ConversationError, RljaxError, errors_name_row, format_row_numbers

# A turn that the prompt began has this key, with the number of characters that the prompt gave.
PREFILL_LENGTH = "prefill_length"

_REPLY_COLUMNS = ("completion", "response", *WORKED)


class _Example(NamedTuple):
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


def _split_row(row: Row, answer_column: str) -> _Example:
    """Splits a row into its prompt and its completion."""
    cells = {normalize_name(name): value for name, value in row.items()}
    prompt = row["prompt"]
    # GSM8K's worked solution is the reply, and not the number that loading cut it down to.
    is_worked = "####" in str(cells.get("original_answer"))
    answer = "original_answer" if is_worked else "answer"
    if answer_column:
        names = [answer] if answer_column == "answer" else [answer_column, answer]
        column, reply = first_filled(cells, names)
        return _Example(column, _mask_context(prompt), _reply_turns(reply))

    column, given = first_filled(cells, CONVERSATIONS)
    conversation = as_messages(parse_nested(given)) or []
    if len(conversation) > 1 and is_assistant_turn(conversation[-1]):
        return _Example(column, prompt, conversation[-1:])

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
            return _Example(column, _mask_context(turns[:-1]), [last_turn])
        return _Example(column, _mask_context(prompt), completion)
    if assistant_indices and (reply is None or has_prefill):
        # The prompt is a whole conversation. Only a completion would finish its last turn.
        last = assistant_indices[-1]
        return _Example("prompt", turns[:last], [turns[last]])
    if not conversation:
        prompt = _mask_context(prompt)
    return _Example(column, prompt, _reply_turns(reply))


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


def _has_tool_calls(example: _Example) -> bool:
    return any("tool_calls" in turn for turn in [*as_turns(example.prompt), *example.completion])
