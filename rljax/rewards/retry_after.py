"""Reads how long an HTTP server asks its client to wait."""

import email.utils
import math
from datetime import UTC, datetime
from email.message import Message

# OpenAI and Azure send these. They come first, because Retry-After is rounded beside them.
_MILLISECOND_HEADERS = ("retry-after-ms", "x-ms-retry-after-ms")


def seconds_to_wait(headers: Message) -> float:
    """Returns the wait that a response's headers ask for, or 0 if they ask for none."""
    for name in _MILLISECOND_HEADERS:
        milliseconds = _parse_number(headers.get(name, ""))
        if milliseconds is not None:
            return milliseconds / 1000
    retry_after = headers.get("Retry-After", "")
    seconds = _parse_number(retry_after)
    if seconds is not None:
        return seconds
    retry_at = _parse_date(retry_after)
    if retry_at is None:
        return 0.0
    # The date is by the server's clock, which may differ from this machine's.
    now = _parse_date(headers.get("Date", "")) or datetime.now(UTC)
    return max((retry_at - now).total_seconds(), 0.0)


def _parse_number(text: str) -> float | None:
    try:
        number = float(text)
    except ValueError:
        return None
    return number if 0 <= number < math.inf else None


def _parse_date(text: str) -> datetime | None:
    try:
        date = email.utils.parsedate_to_datetime(text)
    except (ValueError, OverflowError):
        return None
    return date if date.tzinfo else date.replace(tzinfo=UTC)
