"""Makes a recipe's paths absolute. Each is relative to the folder of the file or override that set it."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from rl_core.config.base import Key
from rl_core.config.meaning import PathKind, path_kind
from rl_core.config.recipe import Recipe


def anchor_paths(node: Any, folder_of: Callable[[Key], Path | None], key: Key = ()) -> Any:
    """Returns `node`, the settings at `key`, with every path in it made absolute.

    `folder_of` gives the folder that a key's value is relative to, or None to leave the value as it is.
    """
    if isinstance(node, dict):
        node = _with_recipe_folder(node, folder_of, key)
        return {name: anchor_paths(value, folder_of, (*key, name)) for name, value in node.items()}
    if isinstance(node, list):
        return [anchor_paths(value, folder_of, (*key, index)) for index, value in enumerate(node)]
    if not node or not isinstance(node, str):
        return node
    folder = folder_of(key)
    if folder is None or not _is_path(key, node, folder):
        return node
    expanded = os.path.expanduser(node)  # noqa: PTH111  (Path.expanduser raises on an unknown user)
    return os.path.normpath(folder / expanded)


def _with_recipe_folder(section: dict[str, Any], folder_of: Callable[[Key], Path | None], key: Key) -> dict[str, Any]:
    """Fills in a section's `folder`, if that is marked as `RECIPE_FOLDER`, from where its first key was set."""
    if not section or section.get("folder"):
        return section
    if path_kind(Recipe, ".".join(map(str, (*key, "folder")))) is not PathKind.RECIPE_FOLDER:
        return section
    folder = folder_of((*key, next(iter(section))))
    return section | {"folder": str(folder)} if folder else section


def _is_path(key: Key, value: str, folder: Path) -> bool:
    dotted_key = ".".join(map(str, key))
    match path_kind(Recipe, dotted_key):
        case PathKind.ALWAYS | PathKind.RECIPE_FOLDER:
            return True
        case PathKind.IF_FOUND:
            return _names_local_file(value, folder)
        case PathKind.COMMAND:
            return dotted_key.endswith(".0") and _names_local_file(value, folder)
        case PathKind.CODE:
            return ".py:" in value
        case PathKind.TEMPLATE:
            return value.endswith(".jinja")
        case None:
            return False


def _names_local_file(value: str, folder: Path) -> bool:
    return value.startswith((".", "~")) or (folder / value).exists()
