"""Stores `${oc.env:NAME}` in the place of a variable's value, so that a run can resume without holding a secret.

Paths and names are the exception. A run shows and records them anyway, and opens without their variables.
"""

import json
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import takewhile
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from rl_core.config.base import Key
from rl_core.config.meaning import PathKind, path_kind
from rl_core.config.recipe import Recipe
from rl_core.config.secrets import (
    HIDDEN,
    Secrets,
    is_credential_variable,
    is_secret,
    known_secrets,
    mark_secret,
    replace_url_secrets,
)
from rl_core.config.yaml_text import literal, parse_yaml
from rl_core.errors import BadInput
from rl_core.system.files import hash_json

REFERENCE = re.compile(r"\$\{oc\.env:(\w+)\}")
_NAMED_VARIABLE = re.compile(r"""\$\{oc\.env:\s*["']?(\w+)""")
_ESCAPED_REFERENCE = re.compile(r"\\(\$\{oc\.env:(\w+)\})")
_TOKEN_IN_PATH = re.compile(r"/[\w-]{16,}")  # as in a webhook's address
_DIGEST_LENGTH = 5


def with_references(recipe: Recipe, unresolved: Mapping[str, Any]) -> Recipe:
    """Returns a recipe that remembers which variables its texts came from. Their values become known secrets."""
    public = set()
    references = {}
    for key, text in _texts(unresolved):
        names = [name for name in _NAMED_VARIABLE.findall(text) if os.environ.get(name)]
        if names and _may_stay_unresolved(recipe, key):
            references[key] = names
        else:
            public.update(names)
    for name in {name for names in references.values() for name in names} - public:
        if not _is_place(os.environ[name]):
            mark_secret(name)
    return recipe.with_variables(references)


def variable_digests(recipe: Recipe) -> dict[str, str]:
    """Returns, by dotted key, a digest of the variables that it refers to. It is too short to give a value away.

    Credentials are left out, because a new one changes nothing about a run.
    """
    values: dict[str, list[str]] = {}
    for key, names in recipe.variables.items():
        dotted = ".".join(map(str, takewhile(lambda part: isinstance(part, str), key)))
        if not is_secret(dotted):
            own = [os.environ.get(name, "") for name in names if not is_credential_variable(name)]
            values.setdefault(dotted, []).extend(own)
    return {key: hash_json([key, own])[:_DIGEST_LENGTH] for key, own in values.items() if own}


def stored_settings(recipe: Recipe) -> dict[str, Any]:
    """Returns a recipe as a run folder stores it. A credential that came from no variable is hidden."""
    secrets = known_secrets()
    credentials = {name: value for name, value in secrets.items() if is_credential_variable(name)}

    def stored(key: Key, text: str) -> str:
        own = {name: os.environ[name] for name in recipe.variables.get(key, ()) if os.environ.get(name)}
        others = credentials if _is_path_or_name(key) else secrets
        return _hide_the_rest(key, _as_references(text, {**own, **others}), lambda _: HIDDEN)

    return dict(_map_texts(recipe.model_dump(mode="json"), stored))


def identifying_settings(recipe: Recipe) -> list[Any]:
    """Returns what tells a recipe from others, whatever its credentials are."""
    return [stored_settings(recipe), variable_digests(recipe)]


def loadable(settings: Mapping[str, Any]) -> Any:
    """Escapes stored settings, except for references to variables that are set. Reading a run needs no others."""

    def unescape(found: re.Match[str]) -> str:
        return found[1] if found[2] in os.environ else found[0]

    return _map_texts(literal(settings), lambda _, text: _ESCAPED_REFERENCE.sub(unescape, text))


def conceal(overrides: Sequence[str] | None) -> list[str]:
    """Moves the credentials in overrides into this process's environment, because Prefect stores a flow's arguments."""
    return [_conceal(override) for override in overrides or []]


def _conceal(override: str) -> str:
    name, _, text = override.partition("=")
    try:
        value = parse_yaml(f"value: {text}", name)["value"]
    except BadInput:  # Loading the recipe reports it, before any flow starts.
        return override
    secrets = known_secrets()

    def concealed(key: Key, leaf: str) -> str:
        variables = _variables_for(key)
        return _hide_the_rest(key, _as_references(leaf, secrets), lambda secret: _export(next(variables), secret))

    changed = _map_texts(value, concealed, tuple(name.strip().lstrip("+").split(".")))
    return override if changed == value else f"{name}={json.dumps(changed, ensure_ascii=False)}"


def _variables_for(key: Key) -> Iterator[str]:
    """Yields names for the credentials of one key, such as `WINNOW_SECRET_ENV_NEMO_GYM_TOKEN`."""
    name = "_".join(["WINNOW_SECRET", *re.findall(r"[A-Z0-9]+", str(key).upper())])
    while True:
        yield name
        name += "_NEXT"


def _export(variable: str, secret: str) -> str:
    os.environ[variable] = secret
    mark_secret(variable)
    return _reference(variable)


def _reference(variable: str) -> str:
    return f"${{oc.env:{variable}}}"


def _as_references(text: str, variables: Secrets) -> str:
    """Replaces each variable's value by a reference to it. Of two variables with one value, the first is named."""
    names = {value: name for name, value in reversed(list(variables.items()))}
    if not names:
        return text
    values = "|".join(map(re.escape, sorted(names, key=len, reverse=True)))
    return re.sub(values, lambda found: _reference(names[found[0]]), text)


def _hide_the_rest(key: Key, text: str, hide: Callable[[str], str]) -> str:
    """Hides what a key's name or a URL shows to be a credential, unless it is already a reference."""

    def unless_reference(secret: str) -> str:
        return secret if "${" in secret else hide(secret)

    last_name = next((part for part in reversed(key) if isinstance(part, str)), "")
    return unless_reference(text) if is_secret(last_name) else replace_url_secrets(text, unless_reference)


def _is_place(text: str) -> bool:
    """Tells whether a text is a path or a server's address, which messages must be able to name."""
    if "://" in text:
        return not _TOKEN_IN_PATH.search(text.partition("://")[2])
    return text.startswith(("~/", "./", "../")) or any(text.startswith(f"{folder}/") for folder in Path("/").iterdir())


def _is_path_or_name(key: Key) -> bool:
    is_path = path_kind(Recipe, ".".join(map(str, key))) not in (None, PathKind.COMMAND)
    is_name = len(key) <= 3 and str(key[-1]).endswith(("_name", "revision"))
    return key[0] == "data" or is_path or is_name


def _may_stay_unresolved(recipe: Recipe, key: Key) -> bool:
    """Tells whether a key takes any text, and is neither a path nor a name."""
    if _is_path_or_name(key):
        return False
    settings = recipe.model_dump(mode="json")
    trial = _map_texts(settings, lambda own, text: _reference("NAME") if own == key else text)
    try:
        Recipe.model_validate(trial)
    except ValidationError:
        return False
    return bool(trial != settings)


def _texts(node: Any) -> list[tuple[Key, str]]:
    texts = []

    def note(key: Key, text: str) -> str:
        texts.append((key, text))
        return text

    _map_texts(node, note)
    return texts


def _map_texts(node: Any, change: Callable[[Key, str], str], key: Key = ()) -> Any:
    if isinstance(node, Mapping):
        return {name: _map_texts(value, change, (*key, name)) for name, value in node.items()}
    if isinstance(node, list):
        return [_map_texts(value, change, (*key, index)) for index, value in enumerate(node)]
    return change(key, node) if isinstance(node, str) else node
