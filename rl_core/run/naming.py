"""Gives a run the name that it has in Winnow, MLflow and Prefect."""

import re
from collections.abc import Sequence
from pathlib import PurePath

from rl_core.config.loading import recipe_label
from rl_core.config.secrets import HIDDEN, redact

_MAX_CHARACTERS = 120
_MAX_VALUE_CHARACTERS = 40
_VAGUE_NAMES = ("enabled", "function", "name", "threshold", "weight")


def run_name(recipe_name: str, overrides: Sequence[str]) -> str:
    """Returns a name such as `qwen3-8b lr=1e-6 async_grpo.enabled=true`."""
    changes = [_short_override(override) for override in overrides if not override.lstrip("+~").startswith("logger")]
    name = " ".join([recipe_label(recipe_name), *changes])
    return _cut("".join(filter(str.isprintable, name)), _MAX_CHARACTERS)


def _short_override(override: str) -> str:
    key, equals, value = override.partition("=")
    if not equals:
        return key
    names = key.lstrip("+").split(".")
    short_key = ".".join(names[-2:] if names[-1] in _VAGUE_NAMES else names[-1:])
    if redact(value) != value or _names_a_secret(override):
        value = HIDDEN
    elif value.startswith(("/", ".", "~")):
        value = PurePath(value).name
    return f"{short_key}={_cut(value, _MAX_VALUE_CHARACTERS)}"


def _names_a_secret(override: str) -> bool:
    """Tells whether the override's key, or a key inside its value, is named like a credential."""
    return any(redact("", word) == HIDDEN for word in re.findall(r"[\w.-]+", override))


def _cut(text: str, limit: int) -> str:
    return text if len(text) <= limit else f"{text[: limit - 1]}…"
