"""Gives an argument its type, for the call formats that write every value as plain text."""

import ast
import json
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

from rl_core.chat.messages import Tool
from rl_core.chat.schemas import resolve

_PYTHON_CONSTANTS = ("True", "False", "None")
_UNREADABLE = (ValueError, SyntaxError, TypeError, RecursionError, MemoryError)
_JSON_TYPES = {
    str: "string",
    int: "integer",
    float: "number",
    bool: "boolean",
    list: "array",
    dict: "object",
    type(None): "null",
}


def parameter_types(tools: Sequence[Tool], name: str) -> dict[str, set[str]]:
    """Returns the JSON types that each parameter of a tool allows. An empty set allows any."""
    schemas = {tool["function"]["name"]: tool["function"].get("parameters") for tool in tools}
    schema = schemas.get(name)
    properties = schema.get("properties") if isinstance(schema, Mapping) else None
    if not isinstance(properties, Mapping):
        return {}
    return {key: _allowed_types(parameter, schema, followed=()) for key, parameter in properties.items()}


def typed_value(text: str, allowed: set[str]) -> Any:
    """Returns the value that a text stands for. Where a string is allowed too, another allowed type comes first."""
    if allowed == {"string"}:
        return text
    try:
        value = _read_value(text.strip())
    except _UNREADABLE:
        return text
    if isinstance(value, str):  # These formats do not quote a string, so the quotes are part of it.
        return text
    if "string" in allowed and _JSON_TYPES[type(value)] not in allowed:
        return text
    return value


def _read_value(text: str) -> Any:
    """Reads a JSON value, spelt in JSON or in Python. Jinja's `string` filter writes Python's spelling."""
    try:
        return json.loads(text, parse_constant=_refuse_constant)
    except ValueError:
        if text not in _PYTHON_CONSTANTS and not text.startswith(("[", "{")):
            raise
    with warnings.catch_warnings(action="ignore", category=SyntaxWarning):
        value = ast.literal_eval(text)
    if json.loads(json.dumps(value, allow_nan=False)) != value:
        raise ValueError("JSON has no tuples, and only strings as keys")
    return value


def _allowed_types(schema: Any, root: Any, followed: tuple[str, ...]) -> set[str]:
    """Collects the types that a JSON schema names. `followed` has the references that led here, which may loop."""
    if not isinstance(schema, Mapping):
        return set()
    types = {name for name in _as_list(schema.get("type")) if isinstance(name, str)}
    if "str" in types:  # Many function-calling datasets use Python's name.
        types.add("string")
    if "number" in types:
        types.add("integer")
    values = [schema["const"]] if "const" in schema else _as_list(schema.get("enum"))
    types |= {_JSON_TYPES[type(value)] for value in values if type(value) in _JSON_TYPES}
    for key in ("anyOf", "oneOf", "allOf"):
        for choice in _as_list(schema.get(key)):
            types |= _allowed_types(choice, root, followed)
    reference = schema.get("$ref")
    if isinstance(reference, str) and reference not in followed:
        types |= _allowed_types(resolve(reference, root), root, (*followed, reference))
    defaults_to_null = "default" in schema and schema["default"] is None
    if types and (schema.get("nullable") or defaults_to_null):
        types.add("null")
    return types


def _as_list(value: Any) -> list[Any]:
    if value is None:
        return []
    return value if isinstance(value, list) else [value]


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not JSON")
