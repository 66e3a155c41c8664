"""What the model should say to each row, for supervised training."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from rljax.data import rows as values
from rljax.data.messages import Message, as_messages, as_turns, is_assistants, is_conversation
from rljax.data.rows import CONVERSATIONS, WORKED, Row, key
from rljax.errors import ConversationError, RljaxError, listing, naming_row

# A turn that the prompt began has this key, with the number of characters that the prompt gave.
PREFILL_LENGTH = "prefill_length"

_REPLIES = ("completion", "response", *WORKED)


class _Example(NamedTuple):
    column: str  # Where the completion is from.
    prompt: str | list[Message]
    completion: list[Message]  # Empty if the row has nothing to imitate.


def completed(rows: Sequence[Row], stated: str, source: str) -> tuple[list[Row], str]:
    """Returns rows whose "completion" has the turns that follow the prompt, and a summary.

    `stated` is data.answer_column.
    """
    found = []
    used = Counter[str]()
    for number, row in enumerate(rows, 1):
        with naming_row(f"Row {number} of {source}"):
            example = _example(row, key(stated))
        used[example.column] += 1
        completed_row = row | {"prompt": example.prompt, "completion": example.completion}
        if row.get("functions") and not row.get("tools") and _has_calls(example):
            completed_row["tools"] = row["functions"]  # OpenAI's earlier name for them.
        found.append(completed_row)
    if lacking := [number for number, row in enumerate(found, 1) if not row["completion"]]:
        raise RljaxError(
            f"There is nothing to imitate in {listing(lacking)} of {source}. Give messages with an "
            "assistant's turn, or a prompt and a completion; data.answer_column names another "
            "column."
        )
    return found, f"{source}: the replies to imitate are from {' and '.join(map(repr, used))}."


def _example(row: Row, stated: str) -> _Example:
    """Splits a row into its prompt and completion. A worked answer comes before its number."""
    cells = {key(name): value for name, value in row.items()}
    prompt = row["prompt"]
    is_worked = "####" in str(cells.get("original_answer"))
    answer = "original_answer" if is_worked else "answer"
    if stated:
        column, reply = values.first(cells, [answer] if stated == "answer" else [stated, answer])
        return _Example(column, _masked(prompt), _reply_turns(reply))

    column, given = values.first(cells, CONVERSATIONS)
    conversation = as_messages(values.structure(given)) or []
    if len(conversation) > 1 and is_assistants(conversation[-1]):
        return _Example(column, prompt, conversation[-1:])

    column, reply = values.first(cells, [*_REPLIES, answer])
    turns = as_turns(prompt)
    spoken = [index for index, turn in enumerate(turns) if index and is_assistants(turn)]
    is_begun = bool(spoken) and spoken[-1] == len(turns) - 1
    if column == "completion":
        completion = _reply_turns(reply)
        if is_begun and completion and not _is_messages(reply) and "tool_calls" not in turns[-1]:
            return _Example(column, _masked(turns[:-1]), [_finished(turns[-1], completion[0])])
        return _Example(column, _masked(prompt), completion)
    if spoken and (reply is None or is_begun):
        # The prompt is a whole conversation. Only a completion would finish its last turn.
        return _Example("prompt", turns[: spoken[-1]], [turns[spoken[-1]]])
    return _Example(column, prompt if conversation else _masked(prompt), _reply_turns(reply))


def _masked(prompt: str | list[Message]) -> str | list[Message]:
    """Marks the assistant's turns in a prompt as context, which isn't trained."""
    if isinstance(prompt, str):
        return prompt
    return [turn | {"loss": False} if is_assistants(turn) else turn for turn in prompt]


def _finished(begun: Message, rest: Message) -> Message:
    """Joins the turn that a prompt began with the rest of it."""
    content = begun["content"] + rest["content"]
    return begun | rest | {"content": content, PREFILL_LENGTH: len(begun["content"])}


def _is_messages(reply: Any) -> bool:
    """Says whether a reply is messages, and not the content of one. Text may well be other JSON."""
    return is_conversation([reply] if isinstance(reply, Mapping) else reply)


def _reply_turns(reply: Any) -> list[Message]:
    if reply is None or reply == []:
        return []
    if _is_messages(reply):
        given = [reply] if isinstance(reply, Mapping) else values.structure(reply)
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


def _has_calls(example: _Example) -> bool:
    return any("tool_calls" in turn for turn in [*as_turns(example.prompt), *example.completion])
