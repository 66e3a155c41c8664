"""A judge behind an OpenAI-compatible chat endpoint."""

import dataclasses
import email.utils
import http.client
import json
import logging
import math
import os
import random
import re
import time
import urllib.parse
import urllib.request
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from email.message import Message
from typing import Any, NamedTuple

from rljax.errors import RljaxError, printable
from rljax.rewards import contract
from rljax.rewards.contract import JudgeTally
from rljax.rewards.judges import CutOff
from rljax.rewards.workers import owners_clock_stopped

# Reads how long an HTTP server asks its client to wait.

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


# A judge behind an OpenAI-compatible chat endpoint.


_logger = logging.getLogger(__name__)
_MAX_REPLY_BYTES = 2**22
# Azure's version is the one query that can't be a key.
_URL = re.compile(r"(?P<base>https?://[^/@?#\s]+(?:/[^?#\s]*)?)(?P<query>\?api-version=[\w.-]+)?")
OPENAI_KEY_VARIABLE = "OPENAI_API_KEY"
_OPENAI = "https://api.openai.com/"
_LOOPBACK = ("localhost", "127.0.0.1", "::1")
# These statuses describe the server. Any other failure may be the fault of one conversation.
_UNAVAILABLE = (408, 429, 502, 503, 504, 529)
_UNAVAILABLE_TO_STOP = 16
_LONGEST_WAIT_SECONDS = 300
# A shorter key is a placeholder, such as vLLM's EMPTY, and may occur in a reply by chance.
_SHORTEST_SECRET = 8


class _Response(NamedTuple):
    status: int
    body: str
    retry_after: float


class _Outcome(NamedTuple):
    reply: str | None
    failure: str = ""  # Why there is no reply.


@dataclasses.dataclass(frozen=True)
class EndpointJudge:
    """Answers conversations through `POST {url}/chat/completions`, at temperature 0.

    A server that refuses `temperature` or `max_tokens`, as OpenAI does for its reasoning models,
    is asked again without the first, and with `max_completion_tokens` for the second.

    A conversation that gets no usable reply yields None and a logged warning. A fault that every
    request would meet raises RljaxError: a refused key, a spent quota, a wrong address, or a
    server that stays unavailable.

    Attributes:
        url: The API's base, such as `http://127.0.0.1:8000/v1`.
        model: The model's name on that server.
        api_key_env: The environment variable that holds the key. It is read for each request and
            never stored. By default OpenAI gets OPENAI_API_KEY, and no other server gets a key.
        concurrency: Requests in flight during one call.
        timeout: Seconds for one attempt.
        retries: Further attempts after a 408, 429, 5xx, time-out, lost connection or broken reply.
        backoff: Seconds before the first retry. It doubles each time. A longer wait that the
            server asks for, in Retry-After or retry-after-ms, takes its place.
        max_tokens: The longest reply. A judge that reasons first needs far more than the default.
    """

    url: str
    model: str
    _: dataclasses.KW_ONLY
    api_key_env: str = ""
    concurrency: int = 8
    timeout: float = 15.0
    retries: int = 2
    backoff: float = 1.0
    max_tokens: int = 16
    _refused: set[str] = dataclasses.field(
        default_factory=set, init=False, repr=False, compare=False
    )
    # The failure of each conversation that found the server unavailable since its last reply.
    _outage: list[str] = dataclasses.field(
        default_factory=list, init=False, repr=False, compare=False
    )

    def __post_init__(self) -> None:
        # These messages repeat neither value, in case a key was put there by mistake.
        if not _URL.fullmatch(self.url):
            raise RljaxError(
                "The judge's url must look like http://127.0.0.1:8000/v1, with no password, and "
                "no query but api-version. A key belongs in the variable named by api_key_env."
            )
        if not re.fullmatch(r"([A-Z_][A-Z0-9_]*)?", self.api_key_env):
            raise RljaxError(
                "api_key_env must be the name of an environment variable, in capitals, and not "
                "the key itself."
            )
        positive = min(self.concurrency, self.timeout, self.max_tokens) > 0
        if not positive or min(self.retries, self.backoff) < 0:
            raise RljaxError(
                "The judge's concurrency, timeout and max_tokens must be positive, and its "
                "retries and backoff not negative."
            )

    def __call__(self, conversations: Sequence[Sequence[Mapping[str, str]]]) -> list[str | None]:
        threads = ThreadPoolExecutor(self.concurrency)
        try:
            outcomes = list(threads.map(self._ask, conversations))
        except Exception:
            threads.shutdown()
            raise
        finally:
            threads.shutdown(wait=False)  # After a signal, the run is saved without waiting.
        for outcome in outcomes:
            if outcome.reply is None:
                contract.record(JudgeTally(unanswered=1, cause=outcome.failure))
            else:
                contract.record(JudgeTally(answered=1))
        return [outcome.reply for outcome in outcomes]

    def _ask(self, messages: Sequence[Mapping[str, str]]) -> _Outcome:
        """Sends one conversation until it gets a reply or the retries run out."""
        for attempt in range(self.retries + 1):
            retry_after = 0.0
            try:
                response = self._post_accepted(messages)
            except (OSError, http.client.HTTPException) as error:
                failure = f"{type(error).__name__}: {error}"
                is_unavailable = True
            else:
                if response.status == 200 and (reply := _reply_in(response.body)) is not None:
                    self._outage.clear()
                    return self._outcome_of(reply)
                self._raise_if_misconfigured(response)
                failure = f"HTTP {response.status}: {response.body}"
                is_unavailable = response.status in _UNAVAILABLE
                if 400 <= response.status < 500 and not is_unavailable:
                    break  # This conversation is at fault; it may be too long.
                retry_after = response.retry_after
            if attempt < self.retries:
                self._wait(attempt, retry_after)
        failure = self._quoted(failure)
        if is_unavailable:
            self._outage.append(failure)
            self._raise_if_down(failure)
        message = f"The judge at {self.url} gave no reply. {failure}"
        _logger.warning("%s", message)
        return _Outcome(None, message)

    def _outcome_of(self, reply: str) -> _Outcome:
        if isinstance(reply, CutOff) and not reply.strip():
            _logger.warning(CutOff.ADVICE)
            return _Outcome(None, CutOff.ADVICE)
        if len(self._key()) < _SHORTEST_SECRET:
            return _Outcome(reply)
        redacted = self._redact(reply)
        return _Outcome(CutOff(redacted) if isinstance(reply, CutOff) else redacted)

    def _wait(self, attempt: int, retry_after: float) -> None:
        """Sleeps for the back-off, or for as long as the server asked if that is longer."""
        if retry_after > _LONGEST_WAIT_SECONDS:
            raise RljaxError(
                f"The judge at {self.url} takes no request for the next {retry_after:.0f} seconds. "
                "Try again after that, or raise its rate limit."
            )
        # The jitter keeps requests that were refused together from returning together.
        backoff = self.backoff * 2**attempt * random.SystemRandom().uniform(1, 1.25)
        if not retry_after:
            time.sleep(backoff)
            return
        with owners_clock_stopped():  # Or scoring.timeout would cut the wait short.
            time.sleep(max(backoff, retry_after))

    def _post_accepted(self, messages: Sequence[Mapping[str, str]]) -> _Response:
        """Posts the conversation, and posts it again without any option that the server refuses."""
        limit = "max_completion_tokens" if "max_tokens" in self._refused else "max_tokens"
        options = {limit: self.max_tokens} | (
            {} if "temperature" in self._refused else {"temperature": 0}
        )
        response = self._post(
            {"model": self.model, "messages": list(map(dict, messages)), "stream": False, **options}
        )
        # A conversation that is too long may be told of max_tokens too.
        is_refusal = response.status == 400 and re.search(
            "(?i)unsupported|not support", response.body
        )
        refused = {
            name
            for name in ("max_tokens", "temperature")
            if name in options and name in response.body
        }
        if not (is_refusal and refused):
            return response
        self._refused.update(refused)
        return self._post_accepted(messages)

    def _post(self, payload: dict[str, Any]) -> _Response:
        base, query = _URL.fullmatch(self.url).groups("")  # type: ignore[union-attr]
        headers = {"Content-Type": "application/json", "User-Agent": "rljax"}
        if key := self._key():
            headers |= {"Authorization": f"Bearer {key}"} | ({"api-key": key} if query else {})
        address = base.rstrip("/").removesuffix("/chat/completions") + "/chat/completions" + query
        request = urllib.request.Request(address, json.dumps(payload).encode(), headers)
        deadline = time.monotonic() + self.timeout
        body = b""
        with self._opener().open(request, timeout=self.timeout) as response:
            # The socket's time-out alone would never end a reply that trickles in.
            while len(body) < _MAX_REPLY_BYTES and (chunk := response.read1(2**16)):
                body += chunk
                if time.monotonic() > deadline:
                    raise TimeoutError("timed out")
        retry_after = seconds_to_wait(response.headers)
        return _Response(response.status, body.decode(errors="replace"), retry_after)

    def _opener(self) -> urllib.request.OpenerDirector:
        """An opener with no handler for redirects, which would take the key to another host."""
        opener = urllib.request.OpenerDirector()
        opener.add_handler(urllib.request.HTTPHandler())
        if self.url.startswith("https"):
            opener.add_handler(urllib.request.HTTPSHandler())
        if urllib.parse.urlsplit(self.url).hostname not in _LOOPBACK:
            opener.add_handler(urllib.request.ProxyHandler())
        return opener

    def _raise_if_misconfigured(self, response: _Response) -> None:
        if response.status == 402 or "insufficient_quota" in response.body:
            advice = "The account's quota is spent. Add credit, or use another key."
        elif response.status in (401, 403):
            # The body is left out: servers quote parts of a key that they refuse.
            state = "was refused" if self._key() else "is not set"
            advice = f"The key in the environment variable {self._key_variable()} {state}."
            if not self._key_variable():
                advice = "No key was sent. Give the name of the key's variable as api_key_env."
        elif response.status in (404, 405):
            advice = (
                f"Check the url, which usually ends in /v1, and the model {self.model!r}. "
                f"The server said: {self._quoted(response.body)}"
            )
        elif 300 <= response.status < 400:
            advice = "Redirects are not followed, to keep the key safe. Give the final url."
        else:
            return
        raise RljaxError(f"The judge at {self.url} answered HTTP {response.status}. {advice}")

    def _raise_if_down(self, failure: str) -> None:
        # The requests that are in flight together may all meet one short outage.
        limit = max(_UNAVAILABLE_TO_STOP, 2 * self.concurrency)
        if len(self._outage) >= limit:
            raise RljaxError(
                f"The judge at {self.url} gave no reply to {limit} conversations in a row. Check "
                "the server and its rate limit, or raise judge.retries to outlast an outage. "
                f"The last failure was {failure}"
            )

    def _key_variable(self) -> str:
        return self.api_key_env or (OPENAI_KEY_VARIABLE if self.url.startswith(_OPENAI) else "")

    def _key(self) -> str:
        key = os.environ.get(self._key_variable(), "").strip()
        if not re.fullmatch(r"[!-~]*", key):  # http.client's own error would quote it.
            raise RljaxError(f"{self._key_variable()} holds characters that no API key has.")
        return key

    def _redact(self, text: str) -> str:
        """Replaces the key, also where it is escaped for JSON or for a URL."""
        key = self._key()
        if not key:
            return text
        for spelling in (key, key.replace("/", r"\/"), urllib.parse.quote(key, safe="")):
            text = text.replace(spelling, "[key]")
        return text

    def _quoted(self, text: str) -> str:
        """Returns the start of a server's text, made safe for a message."""
        return printable(self._redact(text)[:300])


def _reply_in(body: str) -> str | None:
    try:
        choice = json.loads(body)["choices"][0]
        content = choice["message"].get("content")
    except (ValueError, LookupError, TypeError, AttributeError):
        return None
    if choice.get("finish_reason") == "length" and isinstance(content, str | None):
        return CutOff(content or "")
    return content if isinstance(content, str) else None
