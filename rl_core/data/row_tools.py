"""Reads the tools that a row defines, and removes the nulls that Arrow adds to them."""

from collections.abc import Mapping
from typing import Any

from rl_core.data.cells import unpack

_MAY_BE_NULL = ("default", "const")


def tool_list(value: Any) -> list[Any] | None:
    """Returns a cell's tools as a list, or None if it holds something else. The list or its items may be text."""
    if isinstance(value, list):
        return [unpack(tool) for tool in value]
    unpacked = unpack(value)
    tools = [unpack(tool) for tool in unpacked] if isinstance(unpacked, list) else [unpacked]
    if all(isinstance(tool, Mapping) and ("name" in tool or "function" in tool) for tool in tools):
        return tools
    return None


def restore_schema(tool: Any, *, from_arrow: bool) -> Any:
    """Returns a tool with the `parameters` that its author wrote: not as text, and without added nulls."""
    if not isinstance(tool, Mapping):
        return tool
    if isinstance(tool.get("function"), Mapping):
        return {**tool, "function": restore_schema(tool["function"], from_arrow=from_arrow)}
    if isinstance(tool.get("parameters"), str):
        return {**tool, "parameters": unpack(tool["parameters"])}
    if isinstance(tool.get("parameters"), Mapping):
        return {**tool, "parameters": _without_added_nulls(tool["parameters"], from_arrow)}
    return tool


def without_nulls(value: Any) -> Any:
    """Removes every null field, at any depth. Arrow gives each struct of a column the fields of all the others."""
    if isinstance(value, list):
        return [without_nulls(item) for item in value]
    if isinstance(value, Mapping):
        return {key: without_nulls(member) for key, member in value.items() if member is not None}
    return value


def _without_added_nulls(schema: Any, from_arrow: bool) -> Any:
    """Removes the nulls that JSON Schema does not allow. A file that was exported from Arrow has them too.

    An author may write `default: null`. Arrow adds that as well, so there it stays only if the type allows null.
    """
    if isinstance(schema, list):
        return [_without_added_nulls(item, from_arrow) for item in schema]
    if not isinstance(schema, Mapping):
        return schema
    kept = {}
    for key, value in schema.items():
        if key in _MAY_BE_NULL and not from_arrow:
            kept[key] = value
        elif value is not None or (key == "default" and _allows_null(schema)):
            kept[key] = _without_added_nulls(value, from_arrow)
    return kept


def _allows_null(schema: Mapping[str, Any]) -> bool:
    options = schema.get("anyOf") or [schema]
    return any(isinstance(option, Mapping) and "null" in str(option.get("type")) for option in options)
