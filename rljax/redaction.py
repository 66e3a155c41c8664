"""Keeps API keys and passwords out of whatever a run saves, shows or sends to a tracker."""

import os
import re
from collections.abc import Mapping
from typing import Any

from rljax.errors import RljaxError

REDACTED = "<secret>"
_USERS_FIELDS = ("extra", "settings", "template_kwargs", "api_key_env")

# Any text under such a name is a secret.
_SECRET_NAME = re.compile(
    r"(^|_)(api_?(key|token)|(access|secret|private|subscription)_key|(access|auth|hf)_token"
    r"|secret|password|passwd|passphrase|authorization|credential|cookie)s?(_?\d*)$"
)
# These also name harmless settings, such as `answer_key` and `eos_token`, so the value decides.
_DOUBTFUL_NAME = re.compile(r"(key|token|secret|auth|bearer|pwd|(^|_)(pat|sig|signature))s?(_|$)")
_IDENTIFIER = re.compile(r"[A-Za-z_.]{1,24}\d{0,2}|[a-z]+(_[a-z]+\d?)+|[A-Z]+(_[A-Z]+)+")
_CREDENTIAL_CHARACTERS = re.compile(r"[\w.~+/=:!@#$%^&*-]{6,}")
_RANDOM_LETTERS = re.compile(r"(?=.*[a-z])(?=.*[A-Z])(?=.*\d.*\d)[A-Za-z\d]{24,}")

_VENDORS_KEY = re.compile(
    r"(?<![\w/.-])("
    r"(sk|pk|xai|nvapi|pplx|glpat|xox[abps])-[\w-]{8,}"
    r"|(hf|gh[pousr]|gsk|r8|github_pat)_[A-Za-z\d_]{20,}"
    r"|AIza[\w-]{20,}|A[KS]IA[A-Z\d]{16}|eyJ[\w-]{8,}\.[\w-]+\.[\w-]+)"
)
_BEARER_TOKEN = re.compile(r"(?<=\bBearer )[\w.~+/=-]{8,}")
_URL_LOGIN = re.compile(r"(?<=://)[^/?#\s]+(?=@)")
_URL_PARAMETER = re.compile(r"([?&]([\w.-]+)=)([^&#\s'\"]+)")
_SHORTEST_VARIABLE = 8  # A shorter value, such as vLLM's "EMPTY", could occur in any text.


def redacted(value: Any, name: str = "") -> Any:
    """Returns a user's setting, which may be nested, with REDACTED in place of each secret.

    A secret is known by its name, by its form, or as the value of an environment variable with a
    secret's name.
    """
    if isinstance(value, Mapping):
        return {key: redacted(item, _inner_name(name, key)) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [redacted(item, name) for item in value]
    if isinstance(value, str):
        return REDACTED if is_secret(name, value) else redacted_text(value)
    return value


def redacted_config(config: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a config, as JSON, without secrets. Only users' own settings are judged by name."""

    def field(name: str, value: Any) -> Any:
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
    could_be_credential = _CREDENTIAL_CHARACTERS.fullmatch(value) and not os.path.exists(value)
    is_doubtful = _DOUBTFUL_NAME.search(name)
    return bool(is_doubtful and could_be_credential and not _IDENTIFIER.fullmatch(value))


def redacted_text(text: str) -> str:
    """Returns any text, such as an error's message, without the keys that can be found in it."""
    for variable, value in os.environ.items():
        if len(value) >= _SHORTEST_VARIABLE and value in text and _holds_key(variable, value):
            text = text.replace(value, REDACTED)
    for pattern in (_VENDORS_KEY, _BEARER_TOKEN):
        text = pattern.sub(REDACTED, text)
    return redacted_urls(text)


def redacted_urls(text: str) -> str:
    """Returns the text without the logins of its URLs, and without their secret parameters."""

    def parameter(found: re.Match[str]) -> str:
        start, name, value = found.groups()
        is_key = is_secret(name, value) or name.lower() in ("key", "token")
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
