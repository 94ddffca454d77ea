"""Keeps credentials out of what a run stores, logs and sends to MLflow."""

import os
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import lru_cache
from typing import Any

HIDDEN = "***"
_MARKED = "WINNOW_HIDDEN_VARIABLES"
"""It lists the variables that hold credentials although their names do not say so. Child processes inherit it."""
_SECRET_NAME = re.compile(
    r"(^|[_.-])(password|passwd|secret|credentials?|token|(api|access|secret)_?key|auth_string)$", re.I
)
_MAYBE_SECRET_NAME = re.compile(r"_KEY$|(^|_)SECRET_")
_NOT_SECRET = re.compile(r"(bos|eos|pad|unk|sep)_token$")
_URL_SECRET = re.compile(
    r"(?<=://)(?P<password>[^/\s]+)(?=@)|(?P<parameter>[?&]\w*(?:token|key|password|secret)=)(?P<value>[^&\s]+)", re.I
)
_TRACKING_VARIABLE = re.compile(r"(MLFLOW|DATABRICKS|PREFECT|WANDB|WINNOW)_")
_LOGIN_VARIABLE = re.compile(r"USERNAME|HEADERS|CERT")
MIN_SECRET_LENGTH = 8  # Hiding a shorter value wherever it occurs would garble ordinary text.
_MIN_KEY_LENGTH = 16  # A variable such as SORT_KEY holds a word.

type Secrets = Mapping[str, str]
"""Each credential's value, by the name of its environment variable, or of its part of one."""

# The ways in which a recipe can take a variable's text apart.
_READINGS = {"decoded": "${oc.decode:${text}}", "created": "${oc.create:${text}}", "listed": "${oc.decode:'[${text}]'}"}


def variable_parts(variable: str) -> dict[str, Any]:
    """Returns the values that a variable spells, by names such as `JUDGE/decoded/headers/0`."""
    return dict(_parts(variable, os.environ[variable])) if variable in os.environ else {}


@lru_cache
def _parts(variable: str, text: str) -> list[tuple[str, Any]]:
    from omegaconf import OmegaConf  # Workers import this module, and rarely need these.

    from rl_core.config.yaml_text import literal

    parts: list[tuple[str, Any]] = []
    for reading, expression in _READINGS.items():
        with suppress(Exception):  # Each parser has errors of its own for a text that is not in its form.
            read: Any = OmegaConf.to_container(
                OmegaConf.create({"text": literal(text), "value": expression}), resolve=True
            )
            parts += _named_leaves(f"{variable}/{reading}", read["value"])
    return parts


def _named_leaves(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    if not isinstance(value, dict | list):
        yield name, value
        return
    for step, item in value.items() if isinstance(value, dict) else enumerate(value):
        yield from _named_leaves(name + path_step(step), item)


def path_step(key: object) -> str:
    """Writes a key or an index as it appears in the name of a variable's part."""
    return "/" + re.sub(r"[^\w-]", lambda odd: f"%{ord(odd[0]):X}.", str(key), flags=re.ASCII)


def variable_value(name: str) -> Any:
    """Returns the value of a variable or of a part of one. It is None if there is none."""
    variable, is_part, _ = name.partition("/")
    return variable_parts(variable).get(name) if is_part else os.environ.get(name)


def is_credential_variable(name: str) -> bool:
    """Tells whether a variable's name says that it holds a credential."""
    variable = name.partition("/")[0]
    return is_secret(variable) or bool(_MAYBE_SECRET_NAME.search(variable))


def known_secrets() -> dict[str, str]:
    """Returns the credentials in this process's environment, longest first, because one may contain another."""
    least_lengths = {}
    for name in os.environ:
        if is_secret(name):
            least_lengths[name] = MIN_SECRET_LENGTH
        elif _MAYBE_SECRET_NAME.search(name) and "__" not in name:  # With `__`, it sets a key such as `input_key`.
            least_lengths[name] = _MIN_KEY_LENGTH
    least_lengths |= dict.fromkeys(os.environ.get(_MARKED, "").split(), MIN_SECRET_LENGTH)
    values = {name: str(variable_value(name) or "") for name in least_lengths}
    names = [name for name, least in least_lengths.items() if len(values[name]) >= least]
    names.sort(key=lambda name: -len(values[name]))
    return {name: values[name] for name in names}


def mark_secret(variable: str) -> None:
    """Adds a variable, or a part of one, to the known secrets."""
    marked = {*os.environ.get(_MARKED, "").split(), variable}
    os.environ[_MARKED] = " ".join(sorted(marked))


def redact(value: Any, name: str = "", secrets: Secrets | None = None, *, spare_words: bool = False) -> Any:
    """Returns JSON values with every credential hidden. `name` is the key that holds `value`.

    With `spare_words`, a key's name alone does not hide a plain word, such as the `yes` of `first_token: yes`.
    """
    secrets = known_secrets() if secrets is None else secrets
    if isinstance(value, Mapping):
        return {key: redact(item, str(key), secrets, spare_words=spare_words) for key, item in value.items()}
    if isinstance(value, list):
        return [redact(item, name, secrets, spare_words=spare_words) for item in value]
    if isinstance(value, str):
        is_word = len(value) < MIN_SECRET_LENGTH or (value.strip().isalpha() and len(value) < _MIN_KEY_LENGTH)
        return HIDDEN if is_secret(name) and not (spare_words and is_word) else scrub(value, secrets)
    return value


def scrub(text: str, secrets: Secrets | None = None) -> str:
    """Hides the known secrets, and the passwords in URLs."""
    return replace_url_secrets(hide_known(text, secrets), lambda _: HIDDEN)


def hide_known(text: str, secrets: Secrets | None = None) -> str:
    for value in (known_secrets() if secrets is None else secrets).values():
        text = text.replace(value, HIDDEN)
    return text


def replace_url_secrets(text: str, replacement: Callable[[str], str]) -> str:
    """Replaces each URL's user and password, and each of its parameters that is named like a credential."""

    def replace(found: re.Match[str]) -> str:
        return (found["parameter"] or "") + replacement(found["password"] or found["value"])

    return _URL_SECRET.sub(replace, text)


def is_secret(name: str) -> bool:
    """Tells whether a key or a variable is named like a credential."""
    return bool(_SECRET_NAME.search(name)) and not _NOT_SECRET.search(name)


def tracking_credentials() -> set[str]:
    """Returns the variables by which this process logs in to Prefect and the trackers. Users' code gets none."""
    secrets = known_secrets()
    credentials = set()
    for name, value in os.environ.items():
        is_login = _LOGIN_VARIABLE.search(name) or redact(value, name, secrets) != value
        if is_login and _TRACKING_VARIABLE.match(name):
            credentials.add(name)
    return credentials
