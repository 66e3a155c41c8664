"""A judge behind an OpenAI-compatible chat endpoint.

urllib3 sends the requests and retries them. It is used without `requests`, which would replace
the key with a password from ~/.netrc, and the system's certificates with a bundle of its own.
"""

import contextlib
import dataclasses
import email.utils
import json
import logging
import math
import os
import random
import re
import sys
import threading
import time
import urllib.parse
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from typing import Any, NamedTuple, Self
from urllib.request import getproxies, proxy_bypass

import urllib3
from urllib3 import BaseHTTPResponse
from urllib3.exceptions import HTTPError, InvalidHeader

from rljax.errors import RljaxError, printable
from rljax.rewards import contract
from rljax.rewards.contract import JudgeTally
from rljax.rewards.judges import CutOff
from rljax.rewards.workers import timeout_paused

OPENAI_KEY_VARIABLE = "OPENAI_API_KEY"
_OPENAI_URL = "https://api.openai.com/"
# Azure's version is the one query that can't be a key.
_URL = re.compile(r"https?://[^/@?#\s]+(?:/[^?#\s]*)?(?:\?api-version=[\w.-]+)?")
_LOOPBACK_HOSTS = ("localhost", "127.0.0.1", "::1")
_RETRIED_STATUSES = frozenset([408, 429, *range(500, 600)])
# These statuses describe the server. Any other failure may be the fault of one conversation.
_UNAVAILABLE_STATUSES = (408, 429, 502, 503, 504, 529)
_UNAVAILABLE_TO_STOP = 16  # Conversations in a row.
# OpenAI and Azure send these. They come first, because Retry-After is rounded beside them.
_MILLISECOND_HEADERS = ("retry-after-ms", "x-ms-retry-after-ms")
_MAX_WAIT_SECONDS = 300
_MAX_BODY_BYTES = 2**22
# A shorter key is a placeholder, such as vLLM's EMPTY, and may occur in a reply by chance.
_MIN_SECRET_LENGTH = 8
_THREAD_NAME = "rljax-judge"

_logger = logging.getLogger(__name__)


class _Response(NamedTuple):
    status: int
    body: str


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
    # The options of a request that the server has refused.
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
        """Returns the reply to each conversation, or None where there is no usable one."""
        threads = ThreadPoolExecutor(self.concurrency, thread_name_prefix=_THREAD_NAME)
        try:
            outcomes = list(threads.map(self._ask, conversations))
        except Exception:
            threads.shutdown()
            raise
        finally:
            threads.shutdown(wait=False)  # After a signal, the run is saved without waiting.
        for outcome in outcomes:
            if outcome.reply is None:
                contract.record_tally(JudgeTally(unanswered=1, cause=outcome.failure))
            else:
                contract.record_tally(JudgeTally(answered=1))
        return [outcome.reply for outcome in outcomes]

    def _ask(self, messages: Sequence[Mapping[str, str]]) -> _Outcome:
        """Returns the reply to one conversation, or the reason why there is none."""
        try:
            with _http_client(self.url) as client:
                response = self._request(client, messages)
        except HTTPError as error:
            cause = _root_cause(error)
            failure = f"{type(cause).__name__}: {cause}"
            is_unavailable = True
        else:
            reply = _reply_in(response)
            if reply is not None:
                self._outage.clear()
                return self._outcome_of(reply)
            failure = f"HTTP {response.status}: {response.body}"
            is_unavailable = response.status in _UNAVAILABLE_STATUSES
        failure = self._safe_excerpt(failure)
        if is_unavailable:
            self._outage.append(failure)
            self._raise_if_down(failure)
        message = f"The judge at {self.url} gave no reply. {failure}"
        _logger.warning("%s", message)
        return _Outcome(None, message)

    def _request(
        self, client: urllib3.PoolManager, messages: Sequence[Mapping[str, str]]
    ) -> _Response:
        """Posts a conversation and returns the last response, or raises urllib3's HTTPError.

        urllib3 retries lost connections, time-outs and error statuses inside `_post`. It decides
        before it has the body, so this loop handles what only the body shows: a body that breaks
        off or holds no reply, which uses up the same retries, and an option that is refused.
        """
        retry = _Retry.for_judge(self)
        while True:
            options = self._sampling_options()
            stream = self._post(client, messages, options, retry)
            assert isinstance(stream.retries, _Retry)
            retry = stream.retries
            try:
                response = retry.read_response(stream)
            except (HTTPError, TimeoutError) as error:
                retry = retry.increment("POST", error=error)  # Raises if no retry is left.
                retry.sleep()
                continue
            if refused := _refused_options(response, options):
                self._refused.update(refused)
                retry = retry.new()  # The attempt starts again, and isn't counted.
                continue
            if _reply_in(response) is not None:
                return response
            self._raise_if_misconfigured(response)
            if response.status >= 400 or retry.total == 0:
                return response
            retry = retry.increment("POST")
            retry.sleep(stream)

    def _sampling_options(self) -> dict[str, int]:
        """Returns the length limit and the temperature, in the form that the server accepts."""
        limit_name = "max_completion_tokens" if "max_tokens" in self._refused else "max_tokens"
        options = {limit_name: self.max_tokens}
        if "temperature" not in self._refused:
            options["temperature"] = 0
        return options

    def _post(
        self,
        client: urllib3.PoolManager,
        messages: Sequence[Mapping[str, str]],
        options: Mapping[str, int],
        retry: "_Retry",
    ) -> BaseHTTPResponse:
        """Sends one chat request, with urllib3's retries. The response's body is left unread."""
        base, question_mark, azure_query = self.url.partition("?")
        base = base.rstrip("/").removesuffix("/chat/completions")
        headers = {"Content-Type": "application/json", "User-Agent": "rljax", "Connection": "close"}
        if key := self._key():
            headers["Authorization"] = f"Bearer {key}"
            if azure_query:
                headers["api-key"] = key
        payload = {"model": self.model, "messages": list(map(dict, messages)), "stream": False}
        return client.request(
            "POST",
            f"{base}/chat/completions{question_mark}{azure_query}",
            body=json.dumps({**payload, **options}).encode(),
            headers=headers,
            timeout=self.timeout,
            retries=retry,
            redirect=False,  # A redirect would take the key to another address.
            preload_content=False,
            decode_content=False,
            enforce_content_length=False,  # A short body is a broken reply, and not an outage.
        )

    def _outcome_of(self, reply: str) -> _Outcome:
        """Returns a reply without the key, or a failure if it was cut off before any text."""
        if isinstance(reply, CutOff) and not reply.strip():
            _logger.warning(CutOff.ADVICE)
            return _Outcome(None, CutOff.ADVICE)
        if len(self._key()) < _MIN_SECRET_LENGTH:
            return _Outcome(reply)
        redacted = self._redact(reply)
        return _Outcome(CutOff(redacted) if isinstance(reply, CutOff) else redacted)

    def _raise_if_misconfigured(self, response: _Response) -> None:
        """Raises RljaxError if the response shows a fault that every request would meet."""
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
                f"The server said: {self._safe_excerpt(response.body)}"
            )
        elif 300 <= response.status < 400:
            advice = "Redirects are not followed, to keep the key safe. Give the final url."
        else:
            return
        raise RljaxError(f"The judge at {self.url} answered HTTP {response.status}. {advice}")

    def _raise_if_down(self, failure: str) -> None:
        """Raises RljaxError if too many conversations in a row found the server unavailable."""
        # The requests that are in flight together may all meet one short outage.
        limit = max(_UNAVAILABLE_TO_STOP, 2 * self.concurrency)
        if len(self._outage) >= limit:
            raise RljaxError(
                f"The judge at {self.url} gave no reply to {limit} conversations in a row. Check "
                "the server and its rate limit, or raise judge.retries to outlast an outage. "
                f"The last failure was {failure}"
            )

    def _key_variable(self) -> str:
        """Returns the name of the environment variable that holds the key, or "" for no key."""
        if self.api_key_env:
            return self.api_key_env
        return OPENAI_KEY_VARIABLE if self.url.startswith(_OPENAI_URL) else ""

    def _key(self) -> str:
        key = os.environ.get(self._key_variable(), "").strip()
        if not re.fullmatch(r"[!-~]*", key):  # The HTTP client's own error would quote it.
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

    def _safe_excerpt(self, text: str) -> str:
        """Returns the start of a server's text, made safe for a message."""
        return printable(self._redact(text)[:300])


class _Retry(urllib3.Retry):
    """urllib3's retry policy, with the judge's waits and its time limit for one attempt.

    urllib3 makes a new instance for each attempt, by calling `increment` and then `sleep`.
    """

    RETRY_AFTER_STATUS_CODES = frozenset()  # By default a 413 with Retry-After would be retried.

    def __init__(self, judge: EndpointJudge, **settings: Any) -> None:
        super().__init__(**settings)
        self._judge = judge
        self._attempt_start = time.monotonic()

    @classmethod
    def for_judge(cls, judge: EndpointJudge) -> Self:
        return cls(
            judge,
            total=judge.retries,
            backoff_factor=judge.backoff,
            status_forcelist=_RETRIED_STATUSES,
            allowed_methods=["POST"],
            raise_on_status=False,  # The last response is quoted in the warning.
            retry_after_max=sys.maxsize,  # `sleep` reports a long wait, and doesn't shorten it.
        )

    def new(self, **changes: Any) -> Self:
        return super().new(judge=self._judge, **changes)

    def read_response(self, stream: BaseHTTPResponse) -> _Response:
        """Reads a response's body within the attempt's time limit, and closes the response."""
        # urllib3's time-out is for each read of the socket, so it never ends a body that trickles.
        deadline = self._attempt_start + self._judge.timeout
        body = b""
        with contextlib.closing(stream):
            while len(body) < _MAX_BODY_BYTES and (chunk := stream.read1(2**16)):
                body += chunk
                if time.monotonic() > deadline:
                    raise TimeoutError("timed out")
        return _Response(stream.status, body.decode(errors="replace"))

    def increment(self, *args: Any, **kwargs: Any) -> Self:
        """Counts a failed attempt. Raises RljaxError if its body says that the quota is spent."""
        next_retry = super().increment(*args, **kwargs)
        if (stream := kwargs.get("response")) is not None:
            # urllib3 would discard this body unseen, and with no limit on the time that takes.
            with contextlib.suppress(HTTPError, TimeoutError):
                self._judge._raise_if_misconfigured(self.read_response(stream))
        return next_retry

    def sleep(self, response: BaseHTTPResponse | None = None) -> None:
        """Sleeps for the back-off, or for as long as the server asked if that is longer."""
        retry_after = None if response is None else self.get_retry_after(response)
        if not retry_after:
            time.sleep(self.get_backoff_time())
        elif retry_after > _MAX_WAIT_SECONDS:
            raise RljaxError(
                f"The judge at {self._judge.url} takes no request for the next {retry_after:.0f} "
                "seconds. Try again after that, or raise its rate limit."
            )
        else:
            with timeout_paused():  # Or scoring.timeout would cut the wait short.
                time.sleep(max(self.get_backoff_time(), retry_after))
        self._attempt_start = time.monotonic()

    def get_backoff_time(self) -> float:
        """Returns the back-off in seconds, which doubles with each failed attempt."""
        # urllib3's formula has no wait before the first retry, and its jitter would draw from
        # the global generator, which a user's code may have seeded. The jitter keeps requests
        # that were refused together from returning together.
        jitter = random.SystemRandom().uniform(1, 1.25)
        return self.backoff_factor * 2 ** (len(self.history) - 1) * jitter

    def get_retry_after(self, response: BaseHTTPResponse) -> float | None:
        """Returns the seconds that a response asks its client to wait, or None."""
        # urllib3 reads only whole seconds, and compares a date with this machine's clock. Servers
        # also send milliseconds and fractions, and their clocks may differ from ours.
        headers = response.headers
        for name in _MILLISECOND_HEADERS:
            milliseconds = _parse_duration(headers.get(name, ""))
            if milliseconds is not None:
                return milliseconds / 1000
        seconds = _parse_duration(headers.get("Retry-After", ""))
        if seconds is not None:
            return seconds
        retry_at = _parse_date(headers.get("Retry-After", ""))
        server_time = _parse_date(headers.get("Date", ""))
        if retry_at and server_time:
            return max((retry_at - server_time).total_seconds(), 0.0)
        try:
            return super().get_retry_after(response)
        except InvalidHeader:
            return None


def _parse_duration(text: str) -> float | None:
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


def _http_client(url: str) -> urllib3.PoolManager:
    """Returns a client for `url`, which uses the environment's proxy unless the host is local."""
    # urllib3 reads neither the proxy variables nor a password in the proxy's address.
    address = urllib.parse.urlsplit(url)
    proxy = getproxies().get(address.scheme)
    if not proxy or address.hostname in _LOOPBACK_HOSTS or proxy_bypass(address.netloc):
        return urllib3.PoolManager()
    scheme, _, authority = proxy.rpartition("://")
    credentials, _, host = authority.rpartition("@")
    headers = {}
    if credentials:
        headers = urllib3.make_headers(proxy_basic_auth=urllib.parse.unquote(credentials))
    return urllib3.ProxyManager(f"{scheme or 'http'}://{host}", proxy_headers=headers)


def _reply_in(response: _Response) -> str | None:
    """Returns the text of a chat completion, or None if the response isn't one."""
    if response.status != 200:
        return None
    try:
        choice = json.loads(response.body)["choices"][0]
        content = choice["message"].get("content")
    except (ValueError, LookupError, TypeError, AttributeError):
        return None
    if choice.get("finish_reason") == "length" and isinstance(content, str | None):
        return CutOff(content or "")
    return content if isinstance(content, str) else None


def _refused_options(response: _Response, options: Mapping[str, int]) -> set[str]:
    """Returns the options of a request that the response says are not supported."""
    # The name alone isn't enough: a conversation that is too long may be told of max_tokens too.
    if response.status != 400 or not re.search("(?i)unsupported|not support", response.body):
        return set()
    sent = {"max_tokens", "temperature"} & options.keys()
    return {name for name in sent if name in response.body}


def _root_cause(error: BaseException) -> BaseException:
    """Returns the error, such as ConnectionRefusedError, that urllib3's own errors wrap."""
    if isinstance(error, HTTPError):
        for wrapped in (error.__cause__, *error.args):
            if isinstance(wrapped, BaseException):
                return _root_cause(wrapped)
    return error


def _is_outside_judge(record: logging.LogRecord) -> bool:
    return not threading.current_thread().name.startswith(_THREAD_NAME)


# urllib3's warnings quote a server's malformed lines, which may repeat the key. The judge logs
# its failures itself, without the key.
logging.getLogger("urllib3.connection").addFilter(_is_outside_judge)
logging.getLogger("urllib3.connectionpool").addFilter(_is_outside_judge)
