"""Describes a tool class's methods to the model, and checks the arguments that it gives them."""

import inspect
import json
from functools import cache
from typing import Any, get_type_hints

from pydantic import BaseModel, ValidationError, create_model

from rl_core.chat.schemas import Schema, inline_definitions, rewrite
from rl_core.errors import BadInput


def tool_schemas(tool_class: type) -> list[dict[str, Any]]:
    """Returns a schema for each public method but `reward`, built from its docstring and its type hints."""
    functions = inspect.getmembers(tool_class, inspect.isfunction)
    methods = {name: method for name, method in functions if not name.startswith("_")}
    reward = methods.pop("reward", None)
    if reward is None or not methods:
        raise BadInput(f"{tool_class.__name__} needs a method reward(self, completion), and at least one other.")
    return [tool_schema(name, method) for name, method in methods.items()]


def argument_problems(method: Any, arguments: dict[str, Any]) -> list[str]:
    """Says which of the given arguments do not fit the method's type hints. Nothing is converted to make it fit."""
    model = _arguments_model(method)
    optional = {name for name, field in model.model_fields.items() if field.default is None}
    checked = {name: value for name, value in arguments.items() if value is not None or name not in optional}
    problems = []
    try:
        model.model_validate_json(json.dumps(checked), strict=True)
    except ValidationError as invalid:
        for error in invalid.errors():
            place = error["loc"]
            if not place or place[0] in checked:
                problems.append(f"{'.'.join(map(str, place)) or 'arguments'}: {error['msg']}")
    return problems


def tool_schema(name: str, method: Any) -> dict[str, Any]:
    function = {"name": name, "description": inspect.getdoc(method) or "", "parameters": _parameters_schema(method)}
    return {"type": "function", "function": function}


def _parameters_schema(method: Any) -> dict[str, Any]:
    """Returns the JSON schema of a method's arguments, with its definitions in place and without pydantic's titles."""
    schema = _arguments_model(method).model_json_schema()
    return inline_definitions(rewrite(schema, _without_title))


def _without_title(schema: Schema) -> Schema:
    return {key: value for key, value in schema.items() if key != "title"}


@cache
def _arguments_model(method: Any) -> type[BaseModel]:
    hints = get_type_hints(method, include_extras=True)
    fields: dict[str, Any] = {}
    for name, parameter in inspect.signature(method).parameters.items():
        if name == "self":
            continue
        required = parameter.default is parameter.empty
        default = ... if required else parameter.default  # pydantic marks a required field with `...`
        fields[name] = (hints.get(name, Any), default)
    return create_model("Arguments", **fields)
