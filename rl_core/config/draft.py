"""Merges settings from files, variables and overrides, and says where each error in them was made."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import yaml
from omegaconf import OmegaConf
from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException
from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from rl_core.config.base import Key, default_of, validate
from rl_core.config.environments import Env
from rl_core.config.known_datasets import KNOWN_DATASETS
from rl_core.config.paths import anchor_paths
from rl_core.config.size import check_references
from rl_core.config.yaml_text import parse_yaml
from rl_core.errors import BadInput, nearest
from rl_core.system.text import read_text

type Tree = dict[str, Any]

_OVERRIDE = re.compile(r"(?P<mode>~|\+{0,2})(?P<key>[^=\s~+][^=\s]*)(?:=(?P<value>.*))?", re.DOTALL)
BUNDLED = Path(__file__).parents[2] / "deployments" / "recipes"
_MAX_FILES = 100


def _multiply(left: Any, right: Any) -> Any:
    if not (isinstance(left, int | float) and isinstance(right, int | float)):  # Python would repeat a text or a list.
        raise TypeError("mul takes two numbers")
    return left * right


OmegaConf.register_resolver("add", lambda left, right: left + right, replace=True)
OmegaConf.register_resolver("mul", _multiply, replace=True)
OmegaConf.register_resolver("div", lambda left, right: left / right, replace=True)
OmegaConf.register_resolver("max", lambda left, right: max(left, right), replace=True)
_REPLACED_IN_DATASET: dict[str | int, tuple[str, ...]] = {
    "data_path": ("run", "query", "revision"),
    "run": ("data_path", "dataset_name", "subset", "split", "revision"),
    "query": ("revision",),
}
"""An override of a dataset's source removes these keys of the earlier source."""


@dataclass(frozen=True)
class Origin:
    """Where a setting came from."""

    label: str
    """The file and line, the variable or the override, as an error message names it."""
    folder: Path
    """The folder that a path in the setting is relative to."""


@dataclass(frozen=True)
class _AppliedOverride:
    label: str
    key: Key
    tree_before: Tree


@dataclass
class Draft:
    """Collects settings from files, variables and overrides, and remembers where each came from."""

    tree: Tree = field(default_factory=dict)
    library: Path | None = None
    """The folder of bundled recipes, which may be named without a path."""
    origins: dict[Key, Origin] = field(default_factory=dict)
    files_read: int = 0
    overrides: list[_AppliedOverride] = field(default_factory=list)

    def add_file(self, name: str, folder: Path, children: Sequence[Path] = ()) -> None:
        """Merges the files that a YAML file names in `defaults`, and then the file itself.

        `children` is the chain of files whose `defaults` led to this one.
        """
        path = self.find(name, folder, children)
        if path in children:
            raise BadInput(f"{children[-1]}: `defaults` leads back to {path}.")
        self.files_read += 1
        if self.files_read > _MAX_FILES:
            raise BadInput(f"{path}: `defaults` names more than {_MAX_FILES} files in all, counting repeats.")
        text = read_text(path)
        tree = parse_yaml(text, str(path))
        if not isinstance(tree, dict):
            raise BadInput(f"{path}: expected a mapping of sections, such as `policy:` and `data:`.")
        parents = tree.pop("defaults", None) or []
        if not isinstance(parents, list):
            parents = [parents]
        for parent in parents:
            self.add_file(str(parent), path.parent, [*children, path])
        self.merge(tree)
        for key, line in _line_numbers(yaml.compose(text, yaml.SafeLoader)):
            self.origins[key] = Origin(f"{path}, line {line}", path.parent)

    def merge(self, tree: Mapping[str, Any]) -> None:
        self.tree = _merge(self.tree, dict(tree))

    def set_defaults(self, values: Mapping[str, Any]) -> None:
        """Gives values to the dotted keys that nothing has set. It defines no environment that the settings lack."""
        for key, value in values.items():
            *sections, name = key.split(".")
            if sections[0] == "env" and sections[1] not in {*(self.tree.get("env") or {}), *Env.model_fields}:
                continue
            default = {name: value}
            for section in reversed(sections):
                default = {section: default}
            self.tree = _merge(default, self.tree)

    def find(self, name: str, folder: Path, children: Sequence[Path] = ()) -> Path:
        """Returns the file that `name` refers to: a path relative to `folder`, or else a bundled name."""
        path = folder / Path(name).expanduser()
        if path.is_file():
            return path.resolve()
        if in_checkout := children and find_in_checkout(name, folder):
            return in_checkout
        bundled = {file.stem: file for file in self.library.glob("*.yaml")} if self.library else {}
        if name in bundled:
            return bundled[name].resolve()
        named_by = f"{children[-1]}: defaults: " if children else ""
        raise BadInput(f"{named_by}{name} is not a file in {folder}, nor a bundled name.{nearest(name, bundled)}")

    def add_environment(self, folder: Path) -> None:
        """Applies each variable such as `WINNOW_GRPO__SEED` as an override."""
        for name, value in sorted(os.environ.items()):
            if name.startswith("WINNOW_") and "__" in name:
                key = name.removeprefix("WINNOW_").lower().replace("__", ".")
                self.add_override(f"{key}={value}", folder, name)

    def add_override(self, override: str, folder: Path, label: str | None = None) -> None:
        """Applies `a.b=value`, `+a.b=value`, `++a.b=value` or `~a.b`. Error messages call the override `label`."""
        match = _OVERRIDE.fullmatch(override.strip())
        # A deletion has no value, and every other override has one.
        if not match or (match["value"] is None) != (match["mode"] == "~"):
            raise BadInput(f"{override!r} is not an override. Write a.b=value, +a.b=value, ++a.b=value or ~a.b.")
        label = label or f"override {match['key']}"
        key = _parse_key(match["key"])
        value = parse_yaml(f"value: {match['value'] or ''}", label)["value"]
        self.overrides.append(_AppliedOverride(label, key, deepcopy(self.tree)))
        parent = self._container(key, label)
        name = key[-1]
        present = isinstance(parent, list) or name in parent
        if match["mode"] == "+" and present:
            raise BadInput(f"{label}: the recipe already sets this key. Drop the + to change it.")
        if match["mode"] == "~" and not present:
            raise BadInput(f"{label}: the recipe does not set this key, so it cannot be deleted.")
        if match["mode"] == "~":
            del parent[name]
            return
        old_value = parent[name] if present else None
        parent[name] = _merge(old_value, value)
        if name == "data_path" and isinstance(parent, dict):  # A file takes the place of a hub dataset.
            is_local_copy = str(parent.get("dataset_name")) in KNOWN_DATASETS
            for replaced in ("subset", "split") if is_local_copy else ("dataset_name", "subset", "split"):
                parent.pop(replaced, None)
        if key[0] == "data" and isinstance(parent, dict):
            for replaced in _REPLACED_IN_DATASET.get(name, ()):
                parent.pop(replaced, None)
        for earlier_key in list(self.origins):
            if _overwrites(key, value, earlier_key):
                del self.origins[earlier_key]
        self.origins[key] = Origin(label, folder)

    def _container(self, key: Key, label: str) -> Any:
        """Returns the mapping or list that holds `key`, and creates any section that is missing on the way.

        A lone dataset may be written as a path, a mapping or a list of one, and named with or without an index.
        """
        node: Any = self.tree
        part: Any
        for depth, part in enumerate(key[:-1], start=1):
            child = node[part] if isinstance(node, list) else node.get(part)
            next_part = key[depth]
            if isinstance(child, str) and key[0] == "data":
                child = {"data_path": child}
            if isinstance(next_part, int):
                if isinstance(child, dict):
                    child = [child]
                if not isinstance(child, list) or next_part >= len(child):
                    list_key = ".".join(map(str, key[:depth]))
                    raise BadInput(f"{label}: {list_key} has no entry {next_part}.")
            elif isinstance(child, list) and len(child) == 1 and isinstance(child[0], dict):
                child = child[0]
            elif isinstance(child, list) and next_part != "data_path":
                raise BadInput(f"{label}: {part} is a list. Name an entry, as in {part}.0.{next_part}.")
            elif not isinstance(child, dict):
                child = {}
            node[part] = child
            node = child
        return node

    def origin(self, key: Key) -> Origin | None:
        """Returns where `key` was set, or else where the nearest section that holds it was set."""
        for length in range(len(key), 0, -1):
            prefix = key[:length]
            without_index = tuple(part for part in prefix if part != 0)  # A lone dataset needs no list.
            for candidate in (prefix, without_index):
                if candidate in self.origins:
                    return self.origins[candidate]
        return None

    def resolve(self, defaults: Tree | None = None) -> Tree:
        """Returns the settings, merged over `defaults`, with every `${…}` replaced by its value."""
        merged = _merge(defaults or {}, self.tree)
        try:
            config = OmegaConf.create(merged)
            check_references(merged)
            tree: Any = OmegaConf.to_container(config, resolve=True, throw_on_missing=True)
        except MissingMandatoryValue as error:
            raise BadInput(f"{error.full_key} is mandatory (???): set it, as in {error.full_key}=VALUE.") from None
        except OmegaConfBaseException as error:
            cause = str(error).splitlines()[0].removeprefix("TooLarge raised while resolving interpolation: ")
            raise BadInput(f"{error.full_key}: {cause}") from None
        except RecursionError:
            raise BadInput("The references lead in a circle, or are nested too deeply.") from None
        return dict(tree)

    def build[T: BaseModel](self, model: type[T]) -> T:
        """Resolves the settings, makes their paths absolute and validates them as `model`."""
        tree = self.resolve(_defaults(model))
        tree = anchor_paths(tree, self._folder_of)
        return validate(model, tree, partial(self._blame, model))

    def anchored(self, key: str) -> Any:
        """Returns the value of a dotted key as it was written, or as an absolute path if it is a path."""
        names = _parse_key(key)
        value: Any = self.tree
        for name in names:
            value = value[name]
        return anchor_paths(value, self._folder_of, names)

    def _folder_of(self, key: Key) -> Path | None:
        origin = self.origin(key)
        return origin.folder if origin else None

    def _blame(self, model: type[BaseModel], error: ErrorDetails) -> str | None:
        """Names the override that brought an error in. If the files alone have the error, it names their line."""
        key = error["loc"]
        origin = self.origin(key)
        for override in reversed(self.overrides):
            is_related = _is_on_one_path(key, override.key)
            if origin and origin.label == override.label and len(override.key) <= len(key):
                break  # This override set the very value.
            errors_before = _errors_in(model, override.tree_before)
            if errors_before is None:
                if key and is_related:
                    return override.label
            elif (key, error["msg"]) not in errors_before and (key or not errors_before):
                return override.label
        if len(key) < 2:  # An error about a whole top-level section belongs to no single line.
            return None
        return origin.label if origin else None


def find_in_checkout(name: str, folder: Path) -> Path | None:
    """Finds a path under NeMo-RL's `examples/` from a recipe's folder, also in a copy that has another name."""
    _, marker, inside = name.rpartition("examples/")
    candidates = (above / start / inside for above in (folder, *folder.parents) for start in (marker, ""))
    return next((path.resolve() for path in candidates if marker and path.is_file()), None)


def _errors_in(model: type[BaseModel], tree: Tree) -> set[tuple[Key, str]] | None:
    """Returns the key and the message of each error in some settings, or None if they cannot even be resolved."""
    try:
        model.model_validate(Draft(tree).resolve(_defaults(model)))
    except ValidationError as failure:
        return {(error["loc"], error["msg"]) for error in failure.errors()}
    except BadInput:
        return None
    return set()


def _is_on_one_path(first: Key, second: Key) -> bool:
    """Tells whether one key is the other, or a section that holds it. List indices are passed over."""
    names = ([part for part in key if isinstance(part, str)] for key in (first, second))
    return all(one == other for one, other in zip(*names, strict=False))


def _parse_key(text: str) -> Key:
    """Splits `a.0.b` or `a[0].b` into names and list indices."""
    parts = [part for part in re.split(r"[.\[\]]+", text) if part]
    return tuple(int(part) if part.isdecimal() else part for part in parts)


def _merge(base: Any, change: Any) -> Any:
    """Returns `base` with `change` applied. Mappings merge at every depth, unless one has `_override_: true`."""
    if not isinstance(change, dict):
        return change
    merged = dict(base) if isinstance(base, dict) and not change.get("_override_") else {}
    for key, value in change.items():
        if key != "_override_":
            merged[key] = _merge(merged.get(key), value)
    return merged


def _defaults(model: type[BaseModel]) -> Tree:
    """Returns the schema's defaults, so that `${…}` can name a key that no file sets."""
    tree: Tree = {}
    for name, info in model.model_fields.items():
        if isinstance(info.annotation, type) and issubclass(info.annotation, BaseModel):
            tree[name] = _defaults(info.annotation)
        elif not info.is_required():
            tree[name] = default_of(info)
    return tree


def _overwrites(override_key: Key, value: Any, key: Key) -> bool:
    """Returns whether an override that puts `value` at `override_key` also sets or replaces `key`."""
    depth = len(override_key)
    if key[:depth] != override_key:
        return False
    for part in key[depth:]:
        if not isinstance(value, dict):
            return True
        if part not in value:
            return False
        value = value[part]
    return True


def _line_numbers(node: yaml.Node | None, key: Key = ()) -> Iterator[tuple[Key, int]]:
    """Yields each key and list entry under a YAML node, with the line on which it starts."""
    if isinstance(node, yaml.MappingNode):
        for name, value in node.value:
            child_key = (*key, name.value)
            yield child_key, name.start_mark.line + 1
            yield from _line_numbers(value, child_key)
    elif isinstance(node, yaml.SequenceNode):
        for index, item in enumerate(node.value):
            child_key = (*key, index)
            yield child_key, item.start_mark.line + 1
            yield from _line_numbers(item, child_key)
