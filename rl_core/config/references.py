"""Stores `${oc.env:NAME}` in the place of a variable's value, so that a run can resume without holding a secret.

A text inside a decoded variable is stored as `${env_part:NAME/decoded/KEY}`.

Paths and names are the exception. A run shows and records them anyway, and opens without their variables.
"""

import json
import os
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from functools import reduce
from itertools import takewhile
from operator import getitem
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf
from omegaconf.resolvers import oc
from pydantic import ValidationError

from rl_core.config.base import Key
from rl_core.config.draft import Draft
from rl_core.config.meaning import PathKind, path_kind
from rl_core.config.recipe import Recipe
from rl_core.config.secrets import (
    HIDDEN,
    MIN_SECRET_LENGTH,
    Secrets,
    is_credential_variable,
    is_secret,
    known_secrets,
    mark_secret,
    path_step,
    replace_url_secrets,
    variable_parts,
    variable_value,
)
from rl_core.config.yaml_text import literal, parse_yaml
from rl_core.errors import BadInput
from rl_core.system.files import hash_json

REFERENCE = re.compile(r"\$\{(?:oc\.env|env_part):([\w.-]+)(/[\w%./-]+)?\}")
_ESCAPED_REFERENCE = re.compile(rf"\\({REFERENCE.pattern})")
_TOKEN_IN_PATH = re.compile(r"/[\w-]{16,}")  # as in a webhook's address
_INDEX = re.compile(r"\d{1,3}")
_DIGEST_LENGTH = 5
_variables_read: ContextVar[list[str]] = ContextVar("variables_read")


def _read_variable(name: str, *default: Any) -> Any:
    _variables_read.get([]).append(name)
    return oc.env(name, *default)


def _read_part(name: str) -> Any:
    variable = name.partition("/")[0]
    _variables_read.get([]).append(variable)
    if (value := variable_value(name)) is None:
        raise LookupError(f"the variable {variable} has no part {name}")
    return value


OmegaConf.register_resolver("oc.env", _read_variable, replace=True)
OmegaConf.register_resolver("env_part", _read_part, replace=True)


def with_references(recipe: Recipe, unresolved: Mapping[str, Any]) -> Recipe:
    """Returns a recipe that remembers which variables its values came from. Their values become known secrets."""
    settings = recipe.model_dump(mode="json")
    read = dict(_variables_by_key(settings, unresolved))
    steps = {path_step(step) for key, _ in _leaves(settings) for step in key}
    public = set()
    references = {}
    for key, value in _leaves(settings):
        variables = next((names for start, names in read.items() if _is_within(key, start)), [])
        names = _sources(key, value, variables, _nameable_parts(variables, steps))
        if names is None:
            continue
        if _may_stay_unresolved(settings, key):
            references[key] = names
        else:
            public.update(names)
    for name in {name for names in references.values() for name in names} - public:
        if not _is_place(str(variable_value(name))):
            mark_secret(name)
    return recipe.with_variables(references)


def _variables_by_key(settings: Mapping[str, Any], unresolved: Mapping[str, Any]) -> Iterator[tuple[Key, list[str]]]:
    """Resolves each reference again, to see which variables it reads, whichever keys and resolvers lie between."""
    keys = [key for key, value in _leaves(unresolved) if "${" in str(value)]
    if not keys:
        return
    draft = Draft(literal(settings))
    draft.merge(unresolved)
    config: Any = OmegaConf.create(draft.tree)
    for key in keys:
        names: list[str] = []
        before = _variables_read.set(names)
        try:
            value = reduce(getitem, key, config)
            if OmegaConf.is_config(value):
                OmegaConf.to_container(value, resolve=True)
        finally:
            _variables_read.reset(before)
        yield key, [name for name in names if os.environ.get(name)]


def _is_within(key: Key, section: Key) -> bool:
    return list(map(str, key[: len(section)])) == list(map(str, section))


def _nameable_parts(variables: Sequence[str], steps: Collection[str]) -> Iterator[tuple[str, Any]]:
    """Yields the parts whose names show only indices and the recipe's own keys. Any other key may be the secret."""
    for variable in variables:
        for name, part in variable_parts(variable).items():
            path = name.split("/")[2:]
            if all(f"/{step}" in steps or _INDEX.fullmatch(step) for step in path):
                yield name, part


def _sources(key: Key, value: Any, variables: Sequence[str], parts: Iterable[tuple[str, Any]]) -> list[str] | None:
    """Names the variables, or the parts of them, that a value holds. It is None if the value gives none away.

    The list is empty for a piece of a variable that no reference can name.
    """
    # Of two equal parts, the one in this place is named.
    parts = sorted(parts, key=lambda part: -_shared_ending(key, part[0]))
    if isinstance(value, int) and len(str(value)) >= MIN_SECRET_LENGTH:
        return [name for name, part in parts if part == value][:1] or None
    if not isinstance(value, str):
        return None
    texts = {name: os.environ[name] for name in variables}
    is_piece = len(value) >= MIN_SECRET_LENGTH and any(value in text for text in texts.values())
    texts |= {name: part for name, part in parts if isinstance(part, str) and part}
    names = ["".join(name) for name in REFERENCE.findall(_as_references(value, texts))]
    return [name for name in names if name in texts] or ([] if is_piece else None)


def _shared_ending(key: Key, part: str) -> int:
    """Counts the last names that a key and a variable's part have in common."""
    return sum(part.endswith("".join(map(path_step, key[start:]))) for start in range(len(key)))


def variable_digests(recipe: Recipe) -> dict[str, str]:
    """Returns, by dotted key, a digest of the variables that it refers to. It is too short to give a value away.

    Credentials are left out, because a new one changes nothing about a run.
    """
    values: dict[str, list[str]] = {}
    for key, names in recipe.variables.items():
        dotted = ".".join(map(str, takewhile(lambda part: isinstance(part, str), key)))
        if not is_secret(dotted):
            own = [variable_value(name) or "" for name in names if not is_credential_variable(name)]
            values.setdefault(dotted, []).extend(own)
    return {key: hash_json([key, own])[:_DIGEST_LENGTH] for key, own in values.items() if own}


def stored_settings(recipe: Recipe) -> dict[str, Any]:
    """Returns a recipe as a run folder stores it. A credential that came from no variable is hidden."""
    secrets = known_secrets()
    credentials = {name: value for name, value in secrets.items() if is_credential_variable(name)}

    def stored(key: Key, value: Any) -> Any:
        names = recipe.variables.get(key)
        if names == []:
            return HIDDEN
        if not isinstance(value, str):
            return _reference(names[0]) if names else value
        own = {name: text for name in names or () if (text := variable_value(name))}
        others = credentials if _is_path_or_name(key) else secrets
        return _hide_the_rest(key, _as_references(value, {**own, **others}), lambda _: HIDDEN)

    return dict(_map_leaves(recipe.model_dump(mode="json"), stored))


def identifying_settings(recipe: Recipe) -> list[Any]:
    """Returns what tells a recipe from others, whatever its credentials are."""
    return [stored_settings(recipe), variable_digests(recipe)]


def loadable(settings: Mapping[str, Any]) -> Any:
    """Escapes stored settings, except for references to variables that are set. Reading a run needs no others."""

    def unescape(found: re.Match[str]) -> str:
        return found[0] if variable_value(found[2] + (found[3] or "")) is None else found[1]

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


def _reference(name: str) -> str:
    return f"${{env_part:{name}}}" if "/" in name else f"${{oc.env:{name}}}"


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


def _may_stay_unresolved(settings: Mapping[str, Any], key: Key) -> bool:
    """Tells whether a key takes any text, and is not a path, a name or a part of the exported model's config."""
    if _is_path_or_name(key) or key[:2] == ("policy", "hf_config_overrides"):
        return False
    try:
        Recipe.model_validate(_map_leaves(settings, lambda own, value: _reference("NAME") if own == key else value))
    except ValidationError:
        return False
    return True


def _leaves(node: Any) -> list[tuple[Key, Any]]:
    leaves: list[tuple[Key, Any]] = []
    _map_leaves(node, lambda key, value: leaves.append((key, value)))
    return leaves


def _map_texts(node: Any, change: Callable[[Key, str], str], key: Key = ()) -> Any:
    return _map_leaves(node, lambda own, value: change(own, value) if isinstance(value, str) else value, key)


def _map_leaves(node: Any, change: Callable[[Key, Any], Any], key: Key = ()) -> Any:
    if isinstance(node, Mapping):
        return {name: _map_leaves(value, change, (*key, name)) for name, value in node.items()}
    if isinstance(node, list):
        return [_map_leaves(value, change, (*key, index)) for index, value in enumerate(node)]
    return change(key, node)
