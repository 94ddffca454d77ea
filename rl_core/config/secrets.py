"""Keeps credentials out of what a run stores, logs and sends to MLflow."""

import os
import re
from collections.abc import Mapping
from typing import Any

HIDDEN = "***"
_SECRET_NAME = re.compile(
    r"(^|[_.-])(password|passwd|secret|credentials?|token|(api|access|secret)_?key|auth_string)$", re.I
)
_NOT_SECRET = re.compile(r"(bos|eos|pad|unk|sep)_token$")
_URL_PASSWORD = re.compile(r"(?<=://)[^/\s]+(?=@)")
_URL_PARAMETER = re.compile(r"([?&]\w*(?:token|key|password|secret)=)[^&\s]+", re.I)
_MIN_SECRET_LENGTH = 8  # Hiding a shorter value wherever it occurs would garble ordinary text.


def redact(value: Any, name: str = "") -> Any:
    """Returns the settings with every credential hidden. `name` is the key that holds `value`."""
    if isinstance(value, Mapping):
        return {key: redact(item, str(key)) for key, item in value.items()}
    if isinstance(value, list):
        return [redact(item, name) for item in value]
    if isinstance(value, str):
        return HIDDEN if _is_secret(name) else scrub(value)
    return value


def scrub(text: str) -> str:
    """Hides the passwords in URLs, and the values of environment variables that are named like credentials."""
    for name, value in os.environ.items():
        if len(value) >= _MIN_SECRET_LENGTH and value in text and _is_secret(name):
            text = text.replace(value, HIDDEN)
    text = _URL_PASSWORD.sub(HIDDEN, text)
    return _URL_PARAMETER.sub(rf"\1{HIDDEN}", text)


def _is_secret(name: str) -> bool:
    return bool(_SECRET_NAME.search(name)) and not _NOT_SECRET.search(name)
