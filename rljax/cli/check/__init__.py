"""`rljax check`: whether this host's devices run rljax correctly, and how fast.

    runner.py       lists the checks, starts a process for each, and reports their results
    correctness.py  checks the kernels and short training runs
    speed.py        measures decoding, training, memory, the schedules and the kernels' tiles
    synthetic.py    makes random models, and responses of forced lengths

A check is a function that returns a `Finding` or raises `CheckFailed`. Both are defined here, since
a worker runs runner.py as `__main__`, and a class defined there would exist twice.
"""

import contextlib
import getpass
import os
import re
import socket
import sys
from dataclasses import dataclass, field
from typing import Any

_MAX_DETAIL_CHARACTERS = 2000
# An absolute path up to its last part. The slash in "GB/s" or "a / b" is no path.
_LEADING_FOLDERS = re.compile(r"(?<![\w.)\]])/(?:[^\s/'\"]+/)*(?=[^\s/'\"])")


class CheckFailed(Exception):
    """A check ran to its end, and found a wrong result."""


@dataclass
class Finding:
    """The result of a check that passed: text for the table, and figures for the JSON file."""

    detail: str = ""
    figures: dict[str, Any] = field(default_factory=dict)


def anonymize(text: str) -> str:
    """Makes text safe to post: cuts each path to its last part, and hides the user and the host."""
    # These folders go first, since a space in one would end the pattern's match.
    known_folders = {os.path.expanduser("~"), os.getcwd(), sys.prefix} - {os.sep}
    for folder in sorted(known_folders, key=len, reverse=True):
        text = re.sub(rf"{re.escape(folder)}(?![\w.-])", "/folder", text)
    text = _LEADING_FOLDERS.sub("", text)
    placeholders = {socket.gethostname(): "HOST"}
    with contextlib.suppress(KeyError, OSError):  # A container's user may have no name.
        placeholders[getpass.getuser()] = "USER"
    for name, placeholder in placeholders.items():
        text = re.sub(rf"\b{re.escape(name)}\b", placeholder, text)
    return text[:_MAX_DETAIL_CHARACTERS]
