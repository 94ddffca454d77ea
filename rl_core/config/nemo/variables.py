"""Carries `${oc.env:…}` through a conversion unresolved, so that the result holds no value of this machine's."""

from typing import Any

from omegaconf import OmegaConf

from rl_core.config.yaml_text import literal

# These characters are for private use, so they stand for the ends of a reference and for nothing else.
_START = "\ue000"
_END = "\ue001"
_DECODED_START = "\ue002"
_RESOLVER = "unresolved_variable"


def unresolved(name: str, *default: Any) -> str:
    return _START + ",".join([name, *map(_as_argument, default)]) + _END


def _as_argument(value: Any) -> str:
    is_plain = not isinstance(value, str) or (value and not set(value) & set(",{}[]'\" "))
    return "null" if value is None else str(value) if is_plain else repr(value)


OmegaConf.register_resolver(_RESOLVER, unresolved, replace=True)
OmegaConf.register_resolver("unresolved_decode", lambda variable: _DECODED_START + variable + _END, replace=True)


def is_decoded_variable(value: Any) -> bool:
    """Tells whether a value is `${oc.decode:${oc.env:…}}`, whose type is known only where the recipe is loaded."""
    return isinstance(value, str) and value.startswith(_DECODED_START)


def hide_variables(tree: Any) -> Any:
    """Returns settings in which a reference to a variable resolves to a marked form of itself."""
    return _replace(tree, {"${oc.decode:${oc.env:": "${unresolved_decode:${oc.env:", "${oc.env:": f"${{{_RESOLVER}:"})


def restore_variables(tree: Any) -> Any:
    """Returns resolved settings as a recipe's file must hold them, with their variables as references again."""
    return _replace(literal(tree), {_DECODED_START: "${oc.decode:", _START: "${oc.env:", _END: "}"})


def _replace(node: Any, replacements: dict[str, str]) -> Any:
    if isinstance(node, dict):
        return {key: _replace(value, replacements) for key, value in node.items()}
    if isinstance(node, list):
        return [_replace(value, replacements) for value in node]
    if isinstance(node, str):
        for old, new in replacements.items():
            node = node.replace(old, new)
    return node
