"""Loads a recipe. Later sources win: defaults, parent files, the file, `WINNOW_` variables, overrides."""

import json
import operator
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml
from omegaconf import OmegaConf
from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException
from pydantic import BaseModel

from rl_core.config.base import Key, validate
from rl_core.config.paths import anchor_paths
from rl_core.config.recipe import Recipe
from rl_core.errors import BadInput, nearest
from rl_core.system.machine import Places
from rl_core.system.text import read_text

type Tree = dict[str, Any]

_OVERRIDE = re.compile(r"(?P<mode>~|\+{0,2})(?P<key>[^=\s~+][^=\s]*)(?:=(?P<value>.*))?", re.DOTALL)
_ABSENT = object()
BUNDLED = Path(__file__).parents[2] / "deployments" / "recipes"

for _name, _function in {"add": operator.add, "mul": operator.mul, "div": operator.truediv, "max": max}.items():
    OmegaConf.register_resolver(_name, lambda x, y, function=_function: function(x, y), replace=True)


@dataclass(frozen=True)
class Origin:
    label: str
    folder: Path


@dataclass
class Draft:
    """Settings on their way to validation, and where each came from."""

    tree: Tree = field(default_factory=dict)
    library: Path | None = None
    """The folder of bundled recipes, which may be named without a path."""
    origins: dict[Key, Origin] = field(default_factory=dict)

    def add_file(self, name: str, folder: Path, children: Sequence[Path] = ()) -> None:
        path = self.find(name, folder, children)
        if path in children:
            raise BadInput(f"{children[-1]}: `defaults` leads back to {path}.")
        text = read_text(path)
        tree = parse_yaml(text, str(path))
        if not isinstance(tree, dict):
            raise BadInput(f"{path}: expected a mapping of sections, such as `policy:` and `data:`.")
        parents = tree.pop("defaults", None) or []
        for parent in parents if isinstance(parents, list) else [parents]:
            self.add_file(str(parent), path.parent, [*children, path])
        for section, value in tree.items():
            if isinstance(value, dict) and value.pop("_override_", False):
                self.tree.pop(section, None)
        self.merge(tree)
        for key, line in _lines(yaml.compose(text, yaml.SafeLoader)):
            self.origins[key] = Origin(f"{path}, line {line}", path.parent)
            if "_override_" in key and len(key) != 2:
                raise BadInput(f"{path}, line {line}: _override_ works only directly under a top-level section.")

    def merge(self, tree: Mapping[str, Any]) -> None:
        self.tree = _merge(self.tree, dict(tree))

    def find(self, name: str, folder: Path, children: Sequence[Path] = ()) -> Path:
        path = folder / Path(name).expanduser()
        bundled = {file.stem: file for file in self.library.glob("*.yaml")} if self.library else {}
        if path.is_file() or name in bundled:
            return (path if path.is_file() else bundled[name]).resolve()
        named_by = f"{children[-1]}: defaults: " if children else ""
        raise BadInput(f"{named_by}{name} is not a file in {folder}, nor a bundled name.{nearest(name, bundled)}")

    def add_environment(self, folder: Path) -> None:
        for name, value in sorted(os.environ.items()):
            if name.startswith("WINNOW_") and "__" in name:
                self.add_override(f"{name.removeprefix('WINNOW_').lower().replace('__', '.')}={value}", folder, name)

    def add_override(self, override: str, folder: Path, label: str | None = None) -> None:
        match = _OVERRIDE.fullmatch(override.strip())
        if not match or (match["value"] is None) != (match["mode"] == "~"):
            raise BadInput(f"{override!r} is not an override. Write a.b=value, +a.b=value, ++a.b=value or ~a.b.")
        label = label or f"override {match['key']}"
        key = tuple(int(part) if part.isdecimal() else part for part in re.split(r"[.\[\]]+", match["key"]) if part)
        value = parse_yaml(f"value: {match['value'] or ''}", label)["value"]
        parent = self._container(key, label)
        present = isinstance(parent, list) or key[-1] in parent
        if match["mode"] == "+" and present:
            raise BadInput(f"{label}: the recipe already sets this key. Drop the + to change it.")
        if match["mode"] == "~" and not present:
            raise BadInput(f"{label}: the recipe does not set this key, so it cannot be deleted.")
        if match["mode"] == "~":
            del parent[key[-1]]
            return
        parent[key[-1]] = _merge(parent[key[-1]] if present else None, value)
        if key[-1] == "data_path":  # a file takes the place of a hub dataset
            for replaced in ("dataset_name", "subset", "split"):
                parent.pop(replaced, None)
        self.origins = {k: origin for k, origin in self.origins.items() if _lookup(value, k, key) is _ABSENT}
        self.origins[key] = Origin(label, folder)

    def _container(self, key: Key, label: str) -> Any:
        """The mapping or list that holds `key`, made if need be."""
        node: Any = self.tree
        part: Any
        for depth, part in enumerate(key[:-1], start=1):
            child, following = node[part] if isinstance(node, list) else node.get(part), key[depth]
            if isinstance(child, str) and key[0] == "data":
                child = {"data_path": child}
            if isinstance(following, int):
                child = [child] if isinstance(child, dict) else child
                if not isinstance(child, list) or following >= len(child):
                    raise BadInput(f"{label}: {'.'.join(map(str, key[:depth]))} has no entry {following}.")
            elif isinstance(child, list) and len(child) == 1 and isinstance(child[0], dict):
                child = child[0]
            elif isinstance(child, list) and following != "data_path":
                raise BadInput(f"{label}: {part} is a list. Name an entry, as in {part}.0.{following}.")
            elif not isinstance(child, dict):
                child = {}
            node[part] = node = child
        return node

    def origin(self, key: Key) -> Origin | None:
        """Where `key`, or the nearest thing that holds it, was set. A lone dataset may be written without a list."""
        for length in range(len(key), 0, -1):
            for candidate in (key[:length], tuple(part for part in key[:length] if part != 0)):
                if candidate in self.origins:
                    return self.origins[candidate]
        return None

    def resolve(self, defaults: Tree | None = None) -> Tree:
        try:
            config = OmegaConf.create(_merge(defaults or {}, self.tree))
            tree: Any = OmegaConf.to_container(config, resolve=True, throw_on_missing=True)
        except MissingMandatoryValue as error:
            raise BadInput(f"{error.full_key} is mandatory (???): set it, as in {error.full_key}=VALUE.") from None
        except OmegaConfBaseException as error:
            raise BadInput(f"{error.full_key}: {str(error).splitlines()[0]}") from None
        return dict(tree)

    def build[T: BaseModel](self, model: type[T]) -> T:
        tree = anchor_paths(self.resolve(_defaults(model)), lambda key: at.folder if (at := self.origin(key)) else None)
        # A rule that spans a section is no one line's fault.
        return validate(model, tree, lambda key: at.label if key[1:] and (at := self.origin(key)) else None)


def load_recipe(source: str | Mapping[str, Any], overrides: Sequence[str] = ()) -> Recipe:
    """`source` is a file, a bundled recipe's name, or settings that a run stored."""
    project = Places().project
    draft = Draft(library=BUNDLED)
    if isinstance(source, str):
        draft.add_file(source, project)
    else:
        draft.merge(literal(source))
    draft.add_environment(project)
    for override in overrides:
        draft.add_override(override, project)
    return draft.build(Recipe)


def recipe_label(source: str) -> str:
    """A bundled name may hold a dot, so only a YAML suffix is cut."""
    return re.sub(r"\.ya?ml$", "", Path(source).name)


def parse_yaml(text: str, label: str) -> Any:
    """OmegaConf's YAML: `1e-5` is a number, and a key given twice is an error."""
    try:
        return OmegaConf.to_container(OmegaConf.create(text))
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark and "\n" in text else ""
        raise BadInput(f"{label}{line}: {error.problem}.{_likely_slip(text)}") from None
    except (yaml.YAMLError, OmegaConfBaseException, OSError, AssertionError, RecursionError) as error:
        raise BadInput(f"{label}: not a YAML mapping that can be read. {str(error).partition(chr(10))[0]}") from None


def _likely_slip(text: str) -> str:
    """What pasting leaves behind is often invisible, and the parser may trip only on a later line."""
    slips = {r"^ *\t": "is indented with a tab", "\xa0": "has a non-breaking space", "^```": "is a Markdown fence"}
    for pattern, slip in slips.items():
        if found := re.search(pattern, text, re.MULTILINE):
            return f" Line {text.count(chr(10), 0, found.start()) + 1} {slip}."
    return ""


def split_values(setting: str, flag: str) -> tuple[str, list[str]]:
    """`KEY=V1,V2` as the key and its values. A comma inside brackets or quotes belongs to its value."""
    key, found, listed = setting.partition("=")
    values = parse_yaml(f"values: [{listed}]", f"{flag} {key}")["values"] if found and key else []
    if not values:
        raise BadInput(f"Write {flag} as KEY=VALUE,VALUE, not as {setting!r}.")
    return key, [json.dumps(value, ensure_ascii=False) for value in values]


def literal(value: Any) -> Any:
    """Escapes `${` in settings that are already resolved."""
    if isinstance(value, Mapping):
        return {key: literal(item) for key, item in value.items()}
    if isinstance(value, list):
        return [literal(item) for item in value]
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", value) if isinstance(value, str) else value


def _merge(base: Any, change: Any) -> Any:
    """Mappings merge deeply and all else is replaced."""
    if not isinstance(change, dict):
        return change
    merged = dict(base) if isinstance(base, dict) else {}
    return merged | {key: _merge(merged.get(key), value) for key, value in change.items()}


def _defaults(model: type[BaseModel]) -> Tree:
    """The schema's defaults, so that `${…}` can name a key that no file sets."""
    tree: Tree = {}
    for name, info in model.model_fields.items():
        if isinstance(info.annotation, type) and issubclass(info.annotation, BaseModel):
            tree[name] = _defaults(info.annotation)
        elif not info.is_required():
            tree[name] = info.get_default(call_default_factory=True)
    return tree


def _lookup(value: Any, key: Key, root: Key) -> Any:
    """What an override that puts `value` at `root` puts at `key`."""
    if key[: len(root)] != root:
        return _ABSENT
    for part in key[len(root) :]:
        if isinstance(value, dict):
            value = value.get(part, _ABSENT)
    return value


def _lines(node: yaml.Node | None, key: Key = ()) -> Iterator[tuple[Key, int]]:
    children: list[tuple[str | int, yaml.Node, yaml.Node]] = []
    if isinstance(node, yaml.MappingNode):
        children = [(name.value, name, value) for name, value in node.value]
    elif isinstance(node, yaml.SequenceNode):
        children = [(number, item, item) for number, item in enumerate(node.value)]
    for part, marker, child in children:
        yield (*key, part), marker.start_mark.line + 1
        yield from _lines(child, (*key, part))
