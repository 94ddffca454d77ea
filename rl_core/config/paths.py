"""Makes a recipe's paths absolute, each against the folder of whatever named it."""

import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from rl_core.config.base import Key

_ALWAYS = re.compile(
    r"data\.(train|validation|default)(\.\d+)?(\.(data_path|prompt_file|system_prompt_file))?"
    r"|policy\.generation\.weights_dir"
)
# These may also be a hub name, a program on PATH, or a file inside the Gym package.
_IF_FOUND = re.compile(
    r"policy\.(model_name|tokenizer\.name|generation\.vllm_cfg\.command\.0)|env\.nemo_gym\.(python|config_paths\.\d+)"
)
_CODE = re.compile(r"env\.[^.]+\.(function|tools)")


def anchor_paths(node: Any, folder_of: Callable[[Key], Path | None], key: Key = ()) -> Any:
    if isinstance(node, dict):
        return {name: anchor_paths(value, folder_of, (*key, name)) for name, value in node.items()}
    if isinstance(node, list):
        return [anchor_paths(value, folder_of, (*key, number)) for number, value in enumerate(node)]
    if node and isinstance(node, str) and (folder := folder_of(key)) and _is_path(key, node, folder):
        return os.path.normpath(folder / os.path.expanduser(node))  # noqa: PTH111  (Path's raises on an unknown user)
    return node


def _is_path(key: Key, value: str, folder: Path) -> bool:
    dotted = ".".join(map(str, key))
    if _IF_FOUND.fullmatch(dotted):
        return value.startswith((".", "~")) or (folder / value).exists()
    if _CODE.fullmatch(dotted):
        return ".py:" in value
    if dotted == "policy.tokenizer.chat_template":
        return value.endswith(".jinja")
    return _ALWAYS.fullmatch(dotted) is not None
