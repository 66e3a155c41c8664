"""Checks what a user's own loop passes in: prompts, advantages and columns."""

import warnings
from collections.abc import Iterable, Mapping
from typing import Any

from rljax.data import sources
from rljax.data.rows import Columns, Row
from rljax.errors import RljaxError
from rljax.tools.toolbox import Toolbox

_SAMPLING = ("group_size", "max_new_tokens", "temperature", "top_k", "top_p", "stop", "max_turns")


def as_rows(prompts: Any, columns: Columns, toolbox: Toolbox | None = None) -> list[Row]:
    """From strings, lists of messages or rows. A row keeps all its columns."""
    if isinstance(prompts, str | Mapping) or not isinstance(prompts, Iterable):
        raise RljaxError("Give a list of prompts. For one, write [prompt].")
    rows = [each if isinstance(each, Mapping) else {"prompt": each} for each in prompts]
    if not rows:
        raise RljaxError("The list of prompts is empty.")
    if rows[0].keys() >= {"role", "content"}:
        raise RljaxError("This is one conversation. Give a list of them: [messages].")
    if toolbox and toolbox.has_environment and all(row.get("prompt") == "" for row in rows):
        return list(map(dict, rows))  # Each reset gives the prompt.
    for number, row in enumerate(rows, 1):
        if not row.get("prompt", True):
            raise RljaxError(f"Prompt {number} is empty. Remove it.")
    are_bare = all(row.keys() == {"prompt"} for row in rows)
    loaded = sources.read(rows, Columns() if are_bare else columns)
    # A batch is too small to settle how its answers are written, so those faults only warn.
    has_environment = toolbox and toolbox.has_environment
    loaded = loaded.refusing(["media"] if has_environment else ["media", "unseen column"])
    if len(loaded.rows) < len(rows):
        raise RljaxError("One of the rows is empty. Remove it.")
    for warning in loaded.warnings if not are_bare else ():
        warnings.warn(warning, stacklevel=4)
    return loaded.rows
