"""RljaxError, which reports what a user can fix, and helpers that write its messages."""

import contextlib
import difflib
import os
import re
import traceback
from collections.abc import Iterable, Iterator

_PACKAGE_FOLDER = os.path.dirname(__file__) + os.sep
_PLACEHOLDER_SUFFIX = " from Python>"
_MAX_ROWS_LISTED = 10
_MAX_MESSAGE_CHARACTERS = 600
# Terminal controls, marks that change the direction of text, and halves of surrogate pairs.
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
# TensorStore and cloud storage clients give the system's error only as text.
_ADVICE = {
    "no space left|quota exceeded": "Check the free disk space.",
    r"permission.?(denied|error)|not permitted|forbidden": "Check the permissions of that path.",
    "read-only file system": "The file system is read-only, so use another.",
    "too many open files": "Raise the limit on open files, with `ulimit -n`.",
    "no such file|not a directory|is a directory|name too long": "Check the path.",
}


class RljaxError(Exception):
    """An error that the user can fix. The message gives the cause and the fix.

    The command line prints it without a traceback.
    """


class ConversationError(RljaxError):
    """A conversation can't be read, or wouldn't reach the model as it is written."""


def python_placeholder(name: str) -> str:
    """Returns the placeholder "<name from Python>", which a saved config holds for an object."""
    return f"<{name}{_PLACEHOLDER_SUFFIX}"


def is_python_placeholder(value: object) -> bool:
    """Returns whether a config value is the placeholder of a Python object."""
    return isinstance(value, str) and value.endswith(_PLACEHOLDER_SUFFIX)


def check_not_python_placeholder(value: object, field: str) -> None:
    """Raises if a config field holds a placeholder where the Python object itself is needed."""
    if is_python_placeholder(value):
        raise RljaxError(
            f"The run's {field} is {value}, which a run's folder can't hold. "
            "Give it again, in the config or as an argument."
        )


def unknown_name_error(kind: str, name: str, known: Iterable[str]) -> RljaxError:
    """Returns an error that suggests the nearest known name, or lists all the known names."""
    names = list(known)
    # difflib's usual cutoff misses a short name whose letters are swapped.
    anagrams = [candidate for candidate in names if sorted(candidate) == sorted(name)]
    if anagrams:
        nearest = difflib.get_close_matches(name, anagrams, n=1, cutoff=0)
    else:
        nearest = difflib.get_close_matches(name, names, n=1)
    hint = f"Did you mean {nearest[0]!r}?" if nearest else f"Choose from: {', '.join(names)}."
    return RljaxError(f"Unknown {kind} {name!r}. {hint}")


def format_row_numbers(numbers: list[int]) -> str:
    """Formats row numbers for a message, as "row 3" or "rows 1, 2, ..., 10 and 5 more"."""
    noun = "rows" if len(numbers) > 1 else "row"
    text = f"{noun} {', '.join(map(str, numbers[:_MAX_ROWS_LISTED]))}"
    if len(numbers) > _MAX_ROWS_LISTED:
        text += f" and {len(numbers) - _MAX_ROWS_LISTED} more"
    return text


@contextlib.contextmanager
def errors_name_row(place: str) -> Iterator[None]:
    """Prefixes a ConversationError's message with `place`, such as "Row 3 of train.jsonl"."""
    try:
        yield
    except ConversationError as error:
        raise RljaxError(f"{place}: {error}") from error


def printable(text: str) -> str:
    """Escapes the control characters, which a terminal would obey. JSON stays valid."""
    return _UNPRINTABLE.sub(lambda found: f"\\u{ord(found[0]):04x}", text)


def describe_error(error: BaseException) -> str:
    """Returns an exception's type and message, with the last line of user code that led to it."""
    frames = traceback.extract_tb(error.__traceback__)[1:]
    user_frames = [
        frame
        for frame in frames
        if "-packages" not in frame.filename and not frame.filename.startswith(_PACKAGE_FOLDER)
    ]
    place = f" ({user_frames[-1].filename}, line {user_frames[-1].lineno})" if user_frames else ""
    return f"{type(error).__name__}{place}: {str(error)[:_MAX_MESSAGE_CHARACTERS]}"


def advice_for(error: BaseException, otherwise: str = "") -> str:
    """Returns a sentence on how to fix a failed read or write, or `otherwise` if none is known."""
    cause: BaseException | None = error
    while cause is not None:
        text = f"{type(cause).__name__}: {cause}"
        for pattern, advice in _ADVICE.items():
            if re.search(pattern, text, re.IGNORECASE):
                return advice
        cause = cause.__cause__
    return otherwise
