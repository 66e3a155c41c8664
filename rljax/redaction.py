"""Keeps API keys and passwords out of whatever a run saves, shows or sends to a tracker."""

import os
import re
from collections.abc import Mapping
from typing import Any

from rljax.errors import RljaxError

REDACTED = "<secret>"
_USERS_FIELDS = ("extra", "settings", "api_key_env")
# The model reads these, so they must come back from a run's folder exactly as they were.
_PROMPT_FIELDS = ("system_prompt", "template", "template_kwargs", "stop")

# Any text under such a name is a secret.
_SECRET_NAME = re.compile(
    r"(^|_)(api_?(key|token)|password|passwd|passphrase|authorization|credential|cookie|secret(?=s?$)"
    r"|(access|account|auth|bearer|private|secret|subscription)_(key|token)"
    r"|(anthropic|azure|gemini|github|hf|hub|openai|wandb)_(key|token))s?\d*"
    r"($|_(?!(env|var|variable|name|file|path|length)$))"
)
# These also name harmless settings, such as `answer_key` and `eos_token`, so the value decides.
_DOUBTFUL_NAME = re.compile(r"(key|token|auth|bearer|pwd|(^|_)(pass|pat|sig|signature))s?(_?\d*)$")
_CREDENTIAL_CHARACTERS = re.compile(r"[\w.~+/=:!@#$%^&*-]{6,}")
# Such as "rouge", "gpt4", "gsm8k", "groundTruth" or "MATH500". A harmless value is made of these.
_WORD = re.compile(r"([A-Z]?[a-z]{1,16}([A-Z][a-z]{2,16})*|[A-Z]{1,16}|)(\d{1,3}[A-Za-z]?)?")
_RANDOM_LETTERS = re.compile(r"(?=.*[a-z])(?=.*[A-Z])(?=.*\d.*\d)[A-Za-z\d]{24,}")

_VENDORS_KEY = re.compile(
    r"(?<![\w/.-])("
    r"(sk|pk|xai|nvapi|pplx|glpat|xox[abps])-[\w-]{8,}"
    r"|(hf|gh[pousr]|gsk|r8|github_pat)_[A-Za-z\d_]{20,}"
    r"|AIza[\w-]{20,}|A[KS]IA[A-Z\d]{16}|eyJ[\w-]{8,}\.[\w-]+\.[\w-]+)"
)
_BEARER_TOKEN = re.compile(r"((?<=\bBearer )|(?<=Authorization: Basic ))[\w.~+/=-]{8,}")
# As in JSON, a header, a connection string or a command line.
_NAMED_VALUE = re.compile(
    r"((?<![\w-])([\w-]{1,40})[\"']?\s?[:=]\s?[\"']?|--([\w-]{1,40}) )(?=([^\s\"',;&]{1,400}))"
)
_URL_LOGIN = re.compile(r"(?<=://)[^/?#\s]+(?=@)")
_URL_PARAMETER = re.compile(r"([?&]([\w.-]+)=)([^&#\s'\"]+)")
_SHORTEST_KEY = 8  # A shorter value, such as vLLM's "EMPTY", could occur in any text.


def redacted(value: Any, name: str = "") -> Any:
    """Returns a user's setting, which may be nested, with REDACTED in place of each secret.

    A secret is known by its name, by its form, or as the value of an environment variable with a
    secret's name.
    """
    if isinstance(value, Mapping):
        return {key: redacted(item, _inner_name(name, key)) for key, item in value.items()}
    if isinstance(value, list | tuple):
        if len(value) == 2 and all(isinstance(item, str) for item in value):
            # A header and its value, a flag and its value, or a user and a password.
            is_login = _snake_case(name).endswith("auth")
            if is_login or is_secret(*value):
                return [redacted(value[0], name), REDACTED]
        return [redacted(item, name) for item in value]
    if type(value) is int and re.search(r"(password|passwd|passphrase)$", name.lower()):
        return REDACTED
    if isinstance(value, str):
        return REDACTED if is_secret(name, value) else redacted_text(value)
    return value


def redacted_config(config: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a config, as JSON, without secrets. Only users' own settings are judged by name."""

    def field(name: str, value: Any) -> Any:
        if name in _PROMPT_FIELDS:
            return value
        if name in _USERS_FIELDS:
            return redacted(value)
        if isinstance(value, Mapping):
            return redacted_config(value)
        if isinstance(value, list):
            return [field(name, item) for item in value]
        return redacted_urls(value) if isinstance(value, str) else value

    return {name: field(name, value) for name, value in config.items()}


def is_secret(name: str, value: Any) -> bool:
    """Returns whether the whole of a setting's value is a key or a password."""
    if not isinstance(value, str) or not value:
        return False
    name = _snake_case(name)
    if _SECRET_NAME.search(name) or _RANDOM_LETTERS.fullmatch(value):
        return True
    if _VENDORS_KEY.fullmatch(value):
        return True
    if not (_DOUBTFUL_NAME.search(name) and _CREDENTIAL_CHARACTERS.fullmatch(value)):
        return False
    pieces = re.findall(r"[A-Za-z\d]+", value)
    return "secret" in value.lower() or not all(map(_WORD.fullmatch, pieces))


def redacted_text(text: str) -> str:
    """Returns any text, such as an error's message, without the keys that can be found in it."""
    for variable, value in os.environ.items():
        if len(value) >= _SHORTEST_KEY and value in text and _holds_key(variable, value):
            text = text.replace(value, REDACTED)
    for pattern in (_VENDORS_KEY, _BEARER_TOKEN):
        text = pattern.sub(REDACTED, text)
    for found in list(_NAMED_VALUE.finditer(text)):
        name, value = found[2] or found[3], found[4]
        if len(value) >= _SHORTEST_KEY and is_secret(name, value):
            text = text.replace(value, REDACTED)
    return redacted_urls(text)


def redacted_urls(text: str) -> str:
    """Returns the text without the logins of its URLs, and without their secret parameters."""

    def parameter(found: re.Match[str]) -> str:
        start, name, value = found.groups()
        is_key = is_secret(name, value) or name.lower() in ("key", "token")
        is_key = is_key or (name == "code" and is_secret("key", value))  # Azure's name for one.
        return start + REDACTED if is_key else found[0]

    return _URL_PARAMETER.sub(parameter, _URL_LOGIN.sub(REDACTED, text))


def check_present(value: Any, field: str) -> None:
    """Refuses a setting, which may be nested, that came from a run's folder without its secret."""
    if isinstance(value, str) and REDACTED in value:
        raise RljaxError(
            f"{field} held a key or a password, which a run's folder doesn't keep. Give it again: "
            "pass the config that the run was started with, or set that field."
        )
    if callable(getattr(value, "items", None)):
        for key, item in value.items():
            check_present(item, f"{field}.{key}")
    elif isinstance(value, list | tuple):
        for item in value:
            check_present(item, field)


def without_secrets(value: Any) -> Any:
    """Returns redacted settings without the secrets' entries, for comparing two configs."""
    if isinstance(value, Mapping):
        return {
            key: without_secrets(item)
            for key, item in value.items()
            if item != REDACTED and not _SECRET_NAME.search(_snake_case(str(key)))
        }
    if isinstance(value, list):
        return [without_secrets(item) for item in value if item != REDACTED]
    return value


def _holds_key(variable: str, value: str) -> bool:
    name = _snake_case(variable)
    return bool(_SECRET_NAME.search(name) or _DOUBTFUL_NAME.search(name)) and is_secret(name, value)


def _inner_name(outer: str, key: Any) -> str:
    """Everything in a mapping such as `api_keys` is a secret, whatever its own name."""
    return outer if _SECRET_NAME.search(_snake_case(outer)) else str(key)


def _snake_case(name: str) -> str:
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name)
    return re.sub(r"[^a-z\d]+", "_", spaced.lower())
