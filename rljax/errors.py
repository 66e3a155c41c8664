"""The one exception that rljax raises on purpose."""

import difflib
from collections.abc import Iterable


class RljaxError(Exception):
    """A fault that the user can fix. The message gives the cause and the fix.

    The command line prints it without a traceback.
    """


def unknown_name(kind: str, name: str, known: Iterable[str]) -> RljaxError:
    """An error that suggests the nearest known name, or lists them all."""
    names = list(known)
    nearest = difflib.get_close_matches(name, names, n=1)
    hint = f"Did you mean {nearest[0]!r}?" if nearest else f"Choose from: {', '.join(names)}."
    return RljaxError(f"Unknown {kind} {name!r}. {hint}")
