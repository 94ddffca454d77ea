"""Reads and writes settings as the text of a file or of an override."""

import json
import re
from collections.abc import Mapping
from typing import Any

import yaml
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from rl_core.config.size import TooLarge, check_aliases
from rl_core.errors import BadInput

# Pasting leaves these behind. They are often invisible, and the parser may fail only on a later line.
_PASTE_MISTAKES = {
    r"^ *\t": "is indented with a tab",
    "\xa0": "has a non-breaking space",
    "^```": "is a Markdown fence",
}


def parse_yaml(text: str, label: str) -> Any:
    """Parses YAML as OmegaConf does: `1e-5` is a number, and a key given twice is an error."""
    try:
        check_aliases(text)
        return OmegaConf.to_container(OmegaConf.create(text))
    except TooLarge as error:
        raise BadInput(f"{label}: {error}.") from None
    except yaml.MarkedYAMLError as error:
        place = label
        if error.problem_mark and "\n" in text:
            place = f"{label}, line {error.problem_mark.line + 1}"
        raise BadInput(f"{place}: {error.problem}.{_paste_hint(text)}") from None
    except (yaml.YAMLError, OmegaConfBaseException, OSError, AssertionError, RecursionError) as error:
        first_line = str(error).partition("\n")[0]
        raise BadInput(f"{label}: not a YAML mapping that can be read. {first_line}") from None


def _paste_hint(text: str) -> str:
    """Returns a sentence that points at a mistake left by pasting, or an empty string if there is none."""
    for pattern, mistake in _PASTE_MISTAKES.items():
        if match := re.search(pattern, text, re.MULTILINE):
            line = text.count("\n", 0, match.start()) + 1
            return f" Line {line} {mistake}."
    return ""


def split_values(setting: str, flag: str) -> tuple[str, list[str]]:
    """Splits `KEY=V1,V2` into the key and its values. A comma inside brackets or quotes belongs to its value."""
    key, equals_sign, listed = setting.partition("=")
    values = []
    if key and equals_sign:
        values = parse_yaml(f"values: [{listed}]", f"{flag} {key}")["values"]
    if not values:
        raise BadInput(f"Write {flag} as KEY=VALUE,VALUE, not as {setting!r}.")
    return key, [json.dumps(value, ensure_ascii=False) for value in values]


def as_override(key: str, value: Any) -> str:
    """Writes a value as an override that gives exactly that value."""
    return f"{key}={json.dumps(literal(value), ensure_ascii=False)}"


def literal(value: Any) -> Any:
    """Escapes `${` in settings that are already resolved, so that loading them again leaves them as they are."""
    if isinstance(value, Mapping):
        return {key: literal(item) for key, item in value.items()}
    if isinstance(value, list):
        return [literal(item) for item in value]
    if isinstance(value, str):
        return re.sub(r"(\\*)\$\{", r"\1\1\\${", value)  # Backslashes just before `${` are doubled.
    return value
