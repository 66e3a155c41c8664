"""What a check's process reports, in a form that is safe to post."""

import contextlib
import getpass
import os
import re
import socket
import sys
from dataclasses import dataclass, field
from typing import Any

_MOST_DETAIL_CHARACTERS = 2000


class CheckFailed(Exception):
    """A check ran to its end, and found a wrong result."""


@dataclass
class Finding:
    """What a check that passes has to say."""

    detail: str = ""
    figures: dict[str, Any] = field(default_factory=dict)


def anonymous(text: str) -> str:
    """Cuts each path down to its last part, and removes the user's and the host's names."""
    # These go first, since they may have spaces in them.
    for folder in sorted({os.path.expanduser("~"), os.getcwd(), sys.prefix}, key=len, reverse=True):
        if folder != os.sep:
            text = re.sub(rf"{re.escape(folder)}(?![\w.-])", "/folder", text)
    text = re.sub(r"(?<![\w.)\]])/(?:[^\s/'\"]+/)*(?=[^\s/'\"])", "", text)
    names = {socket.gethostname(): "HOST"}
    with contextlib.suppress(KeyError, OSError):  # A container's user may have no name.
        names[getpass.getuser()] = "USER"
    for name, stand_in in names.items():
        text = re.sub(rf"\b{re.escape(name)}\b", stand_in, text)
    return text[:_MOST_DETAIL_CHARACTERS]
