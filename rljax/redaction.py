"""Keeps API keys and passwords out of whatever a run saves, shows or sends to a tracker."""

import os
import re
from collections.abc import Mapping
from typing import Any

from rljax.errors import RljaxError

REDACTED = "<secret>"
# Config fields in which users choose the names, so a secret could be under any of them.
_FREE_FORM_FIELDS = ("extra", "settings", "api_key_env")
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
_AMBIGUOUS_NAME = re.compile(r"(key|token|auth|bearer|pwd|(^|_)(pass|pat|sig|signature))s?(_?\d*)$")
_CREDENTIAL_CHARACTERS = re.compile(r"[\w.~+/=:!@#$%^&*-]{6,}")
# Such as "rouge", "gpt4", "gsm8k", "groundTruth" or "MATH500". A harmless value is made of these.
_WORD = re.compile(r"([A-Z]?[a-z]{1,16}([A-Z][a-z]{2,16})*|[A-Z]{1,16}|)(\d{1,3}[A-Za-z]?)?")
_RANDOM_LETTERS = re.compile(r"(?=.*[a-z])(?=.*[A-Z])(?=.*\d.*\d)[A-Za-z\d]{24,}")

# Keys that have a well-known prefix, such as OpenAI's, Hugging Face's and AWS's, and JWTs.
_VENDOR_KEY = re.compile(
    r"(?<![\w/.-])("
    r"(sk|pk|xai|nvapi|pplx|glpat|xox[abps])-[\w-]{8,}"
    r"|(hf|gh[pousr]|gsk|r8|github_pat)_[A-Za-z\d_]{20,}"
    r"|AIza[\w-]{20,}|A[KS]IA[A-Z\d]{16}|eyJ[\w-]{8,}\.[\w-]+\.[\w-]+)"
)
_BEARER_TOKEN = re.compile(r"((?<=\bBearer )|(?<=Authorization: Basic ))[\w.~+/=-]{8,}")
# A name and its value, as in JSON, a header, a connection string or a command line.
_NAMED_VALUE = re.compile(
    r"((?<![\w-])([\w-]{1,40})[\"']?\s?[:=]\s?[\"']?|--([\w-]{1,40}) )(?=([^\s\"',;&]{1,400}))"
)
_URL_LOGIN = re.compile(r"(?<=://)[^/?#\s]+(?=@)")
_URL_PARAMETER = re.compile(r"([?&]([\w.-]+)=)([^&#\s'\"]+)")
_MIN_KEY_LENGTH = 8  # A shorter value, such as vLLM's "EMPTY", could occur in any text.


def redacted(value: Any, name: str = "") -> Any:
    """Returns a user's setting, which may be nested, with REDACTED in place of each secret.

    A secret is known by its name, by its form, or as the value of an environment variable with a
    secret's name.
    """
    if isinstance(value, Mapping):
        return {key: redacted(item, _name_of_item(name, key)) for key, item in value.items()}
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
    """Returns a config, as JSON, without secrets. Only free-form fields are judged by name."""

    def redacted_field(name: str, value: Any) -> Any:
        if name in _PROMPT_FIELDS:
            return value
        if name in _FREE_FORM_FIELDS:
            return redacted(value)
        if isinstance(value, Mapping):
            return redacted_config(value)
        if isinstance(value, list):
            return [redacted_field(name, item) for item in value]
        return redacted_urls(value) if isinstance(value, str) else value

    return {name: redacted_field(name, value) for name, value in config.items()}


def is_secret(name: str, value: Any) -> bool:
    """Returns whether the whole of a setting's value is a key or a password."""
    if not isinstance(value, str) or not value:
        return False
    name = _snake_case(name)
    if _SECRET_NAME.search(name) or _RANDOM_LETTERS.fullmatch(value):
        return True
    if _VENDOR_KEY.fullmatch(value):
        return True
    if not (_AMBIGUOUS_NAME.search(name) and _CREDENTIAL_CHARACTERS.fullmatch(value)):
        return False
    pieces = re.findall(r"[A-Za-z\d]+", value)
    return "secret" in value.lower() or not all(map(_WORD.fullmatch, pieces))


def redacted_text(text: str) -> str:
    """Returns any text, such as an error's message, without the keys that can be found in it."""
    for variable, value in os.environ.items():
        if len(value) >= _MIN_KEY_LENGTH and value in text and _is_secret_variable(variable, value):
            text = text.replace(value, REDACTED)
    for pattern in (_VENDOR_KEY, _BEARER_TOKEN):
        text = pattern.sub(REDACTED, text)
    for found in list(_NAMED_VALUE.finditer(text)):
        _, name, flag_name, value = found.groups()
        if len(value) >= _MIN_KEY_LENGTH and is_secret(name or flag_name, value):
            text = text.replace(value, REDACTED)
    return redacted_urls(text)


def redacted_urls(text: str) -> str:
    """Returns the text without the logins of its URLs, and without their secret parameters."""

    def redacted_parameter(found: re.Match[str]) -> str:
        start, name, value = found.groups()
        is_azure_key = name == "code" and is_secret("key", value)
        if is_secret(name, value) or name.lower() in ("key", "token") or is_azure_key:
            return start + REDACTED
        return found[0]

    return _URL_PARAMETER.sub(redacted_parameter, _URL_LOGIN.sub(REDACTED, text))


def check_not_redacted(value: Any, field: str) -> None:
    """Refuses a setting, which may be nested, that came from a run's folder without its secret."""
    if isinstance(value, str) and REDACTED in value:
        raise RljaxError(
            f"{field} held a key or a password, which a run's folder doesn't keep. Give it again: "
            "pass the config that the run was started with, or set that field."
        )
    if callable(getattr(value, "items", None)):
        for key, item in value.items():
            check_not_redacted(item, f"{field}.{key}")
    elif isinstance(value, list | tuple):
        for item in value:
            check_not_redacted(item, field)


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


def _is_secret_variable(variable: str, value: str) -> bool:
    """Returns whether an environment variable has both the name and the value of a secret."""
    name = _snake_case(variable)
    return bool(_SECRET_NAME.search(name) or _AMBIGUOUS_NAME.search(name)) and is_secret(
        name, value
    )


def _name_of_item(outer: str, key: Any) -> str:
    """Returns the name by which to judge a mapping's item.

    Everything in a mapping such as `api_keys` is a secret, so its items take the mapping's name.
    """
    return outer if _SECRET_NAME.search(_snake_case(outer)) else str(key)


def _snake_case(name: str) -> str:
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name)
    return re.sub(r"[^a-z\d]+", "_", spaced.lower())
