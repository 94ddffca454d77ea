"""Describes a tool class's methods to the model."""

import inspect
from typing import Any, get_type_hints

from pydantic import create_model

from rl_core.errors import BadInput


def tool_schemas(tool_class: type) -> list[dict[str, Any]]:
    """Every public method but `reward` is a tool, described by its docstring and its type hints."""
    methods = {name: f for name, f in inspect.getmembers(tool_class, inspect.isfunction) if not name.startswith("_")}
    if methods.pop("reward", None) is None or not methods:
        raise BadInput(f"{tool_class.__name__} needs a method reward(self, completion), and at least one other.")
    return [
        {
            "type": "function",
            "function": {"name": name, "description": inspect.getdoc(f) or "", "parameters": _parameters(f)},
        }
        for name, f in methods.items()
    ]


def _parameters(method: Any) -> dict[str, Any]:
    hints = get_type_hints(method, include_extras=True)
    fields: dict[str, Any] = {
        name: (hints.get(name, Any), ... if parameter.default is parameter.empty else parameter.default)
        for name, parameter in inspect.signature(method).parameters.items()
        if name != "self"
    }
    model = create_model("Arguments", **fields)
    schema: dict[str, Any] = model.model_json_schema()
    for part in (schema, *schema["properties"].values()):
        part.pop("title", None)
    return schema
