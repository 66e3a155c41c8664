"""Checkpoints what an object plug-in changes on itself, outside its `state`."""

import contextlib
import json
from collections.abc import Collection
from typing import Any

from rljax import plain_state, redaction
from rljax.errors import RljaxError

_LONGEST_WITH_A_KEY = 10_000  # Characters of JSON. Searching more at every step would be slow.


class Attributes:
    """Tracks the attributes that are made of what `plain_state` can hold.

    Args:
        ignored: objects that are too large to compare at every step, such as the rows.
    """

    def __init__(self, part: Any, ignored: Collection[Any] = ()) -> None:
        self._part = part
        self._ignored = {id(value) for value in ignored}
        self._first = self._encoded()

    def changed(self) -> dict[str, Any]:
        """Returns, as JSON, the attributes that are new or differ from when tracking began."""
        return {
            name: json.loads(text)
            for name, text in self._encoded().items()
            if text != self._first.get(name) and not self._holds_secret(name, text)
        }

    def restore(self, changed: dict[str, Any]) -> None:
        """Puts the object back as it was when `changed` was taken."""
        for name in self.changed().keys() | changed.keys():
            if name not in changed and name not in self._first:
                delattr(self._part, name)
                continue
            saved = changed[name] if name in changed else json.loads(self._first[name])
            value = plain_state.decode(saved, None)
            setattr(self._part, name, plain_state.into(getattr(self._part, name, None), value))

    def _holds_secret(self, name: str, text: str) -> bool:
        """A key is never saved, so a resume leaves the plug-in to fetch today's."""
        if len(text) > _LONGEST_WITH_A_KEY:
            return False
        return redaction.REDACTED in repr(redaction.redacted(getattr(self._part, name), name))

    def _encoded(self) -> dict[str, str]:
        encoded = {}
        for name, value in getattr(self._part, "__dict__", {}).items():
            if name != "state" and id(value) not in self._ignored:
                with contextlib.suppress(RljaxError):  # A function, a client or an open file.
                    encoded[name] = json.dumps(plain_state.encode(value, None, ""))
        return encoded
