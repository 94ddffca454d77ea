"""Describes a tool class's methods to the model."""

import inspect
from typing import Any, get_type_hints

from pydantic import create_model

from rl_core.errors import BadInput


def tool_schemas(tool_class: type) -> list[dict[str, Any]]:
    """Returns a schema for each public method but `reward`, built from its docstring and its type hints."""
    functions = inspect.getmembers(tool_class, inspect.isfunction)
    methods = {name: method for name, method in functions if not name.startswith("_")}
    reward = methods.pop("reward", None)
    if reward is None or not methods:
        raise BadInput(f"{tool_class.__name__} needs a method reward(self, completion), and at least one other.")
    return [_tool_schema(name, method) for name, method in methods.items()]


def _tool_schema(name: str, method: Any) -> dict[str, Any]:
    function = {"name": name, "description": inspect.getdoc(method) or "", "parameters": _parameters_schema(method)}
    return {"type": "function", "function": function}


def _parameters_schema(method: Any) -> dict[str, Any]:
    """Returns the JSON schema of a method's arguments, without the titles that pydantic adds."""
    hints = get_type_hints(method, include_extras=True)
    fields: dict[str, Any] = {}
    for name, parameter in inspect.signature(method).parameters.items():
        if name == "self":
            continue
        required = parameter.default is parameter.empty
        default = ... if required else parameter.default  # pydantic marks a required field with `...`
        fields[name] = (hints.get(name, Any), default)
    model = create_model("Arguments", **fields)
    schema: dict[str, Any] = model.model_json_schema()
    for part in (schema, *schema["properties"].values()):
        part.pop("title", None)
    return schema
