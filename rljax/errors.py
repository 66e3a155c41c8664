"""RljaxError, and the wording of its messages."""

import contextlib
import difflib
import os
import re
import traceback
from collections.abc import Iterable, Iterator

_OURS = os.path.dirname(__file__) + os.sep
_FROM_PYTHON = " from Python>"


class RljaxError(Exception):
    """A fault that the user can fix. The message gives the cause and the fix.

    The command line prints it without a traceback.
    """


def from_python(what: str) -> str:
    """What a saved config holds in place of a Python object."""
    return f"<{what}{_FROM_PYTHON}"


def is_from_python(value: object) -> bool:
    return isinstance(value, str) and value.endswith(_FROM_PYTHON)


def check_not_from_python(value: object, field: str) -> None:
    if is_from_python(value):
        raise RljaxError(
            f"The run's {field} is {value}, which a run's folder can't hold. "
            "Give it again, in the config or as an argument."
        )


def unknown_name(kind: str, name: str, known: Iterable[str]) -> RljaxError:
    """An error that suggests the nearest known name, or lists them all."""
    names = list(known)
    reordered = [each for each in names if sorted(each) == sorted(name)]  # difflib misses these.
    nearest = difflib.get_close_matches(name, reordered or names, 1, 0 if reordered else 0.6)
    hint = f"Did you mean {nearest[0]!r}?" if nearest else f"Choose from: {', '.join(names)}."
    return RljaxError(f"Unknown {kind} {name!r}. {hint}")


def listing(numbers: list[int]) -> str:
    more = f" and {len(numbers) - 10} more" if len(numbers) > 10 else ""
    return f"row{'s' * (len(numbers) > 1)} {', '.join(map(str, numbers[:10]))}{more}"


class ConversationError(RljaxError):
    """A conversation can't be read, or wouldn't reach the model as it is written."""


@contextlib.contextmanager
def naming_row(place: str) -> Iterator[None]:
    """Puts the row's place before the message of a ConversationError."""
    try:
        yield
    except ConversationError as error:
        raise RljaxError(f"{place}: {error}") from error


def printable(text: str) -> str:
    """Spells out the control characters, which a terminal would obey. JSON stays valid."""
    controls = "[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]"
    return re.sub(controls, lambda found: f"\\u{ord(found[0]):04x}", text)


def described(error: BaseException) -> str:
    """The error, and the last line that led to it outside any library."""
    frames = traceback.extract_tb(error.__traceback__)[1:]
    own = [
        frame
        for frame in frames
        if "-packages" not in frame.filename and not frame.filename.startswith(_OURS)
    ]
    place = f" ({own[-1].filename}, line {own[-1].lineno})" if own else ""
    return f"{type(error).__name__}{place}: {str(error)[:600]}"


# TensorStore and the buckets' clients give the system's error only as text.
_ADVICE = {
    "no space left|quota exceeded": "Check the free disk space.",
    r"permission.?(denied|error)|not permitted|forbidden": "Check the permissions of that path.",
    "read-only file system": "The file system is read-only, so use another.",
    "too many open files": "Raise the limit on open files, with `ulimit -n`.",
    "no such file|not a directory|is a directory|name too long": "Check the path.",
}


def advice_for(error: BaseException, otherwise: str = "") -> str:
    """Returns a sentence on how to fix a failed read or write, or `otherwise` if none is known."""
    cause: BaseException | None = error
    while cause is not None:
        text = f"{type(cause).__name__}: {cause}"
        for signs, advice in _ADVICE.items():
            if re.search(signs, text, re.IGNORECASE):
                return advice
        cause = cause.__cause__
    return otherwise
