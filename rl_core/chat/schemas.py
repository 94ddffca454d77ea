"""Rewrites a tool's JSON schema, so that a chat template shows the model all of its fields and choices."""

import json
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from rl_core.chat.messages import Tool

type Schema = dict[str, Any]
type _Writer = Callable[[Tool], str | None]

_DEFINITIONS = ("$defs", "definitions")
# The keywords that hold schemas: by name, and alone or in a list.
_NAMED_CHILDREN = ("properties", "patternProperties", *_DEFINITIONS)
_CHILDREN = ("items", "prefixItems", "additionalProperties", "propertyNames", "anyOf", "oneOf", "allOf", "not")
_NULL = {"type": "null"}


def resolve(reference: str, root: Any) -> Any:
    """Returns the part of a schema that a reference such as `#/$defs/Point` names, or None."""
    part = root
    for key in reference.split("/")[1:]:
        part = part.get(key) if isinstance(part, Mapping) else None
    return part


def rewrite(schema: Any, change: Callable[[Schema], Schema]) -> Any:
    """Returns a copy in which `change` was applied to the schema and to each one within it, the innermost first."""
    if isinstance(schema, list):
        return [rewrite(item, change) for item in schema]
    if not isinstance(schema, Mapping):
        return schema
    copy = dict(schema)
    for key, value in schema.items():
        if key in _CHILDREN:
            copy[key] = rewrite(value, change)
        elif key in _NAMED_CHILDREN and isinstance(value, Mapping):
            copy[key] = {name: rewrite(child, change) for name, child in value.items()}
    return change(copy)


def inline_definitions(root: Schema) -> Schema:
    """Writes each definition in the place of its references. One that refers to itself stays a definition."""

    def inline(schema: Schema) -> Schema:
        schema.pop("discriminator", None)  # It names definitions, and only repeats what the choices say.
        reference = schema.get("$ref")
        definition = resolve(reference, root) if isinstance(reference, str) else None
        if not isinstance(definition, Mapping) or reference in _reachable(definition, root):
            return schema
        del schema["$ref"]
        return {**rewrite(definition, inline), **schema}

    inlined = rewrite(root, inline)
    body = {key: value for key, value in inlined.items() if key not in _DEFINITIONS}
    return body | _definitions_for(body, inlined)


def fit_tool(tool: Tool, write: _Writer) -> Tool:
    """Returns a tool in a form of which a template shows every field and choice. That may be the tool as it is.

    `write` returns the prompt that the template writes for a tool, or None if it refuses the tool.
    """
    function = tool["function"]
    root = function.get("parameters")
    if not isinstance(root, dict) or not isinstance(root.get("properties"), Mapping):
        return tool

    def is_shown(parameters: Schema) -> bool:
        marked, marks = _with_marks(parameters)
        text = write({**tool, "function": {**function, "parameters": marked}})
        return text is not None and all(mark in text for mark in marks)

    if not _with_marks(root)[1] or is_shown(root):
        return tool
    root = inline_definitions(root)
    properties = {name: _fit_parameter(name, root, is_shown) for name in root["properties"]}
    return {**tool, "function": {**function, "parameters": {**root, "properties": properties}}}


def _fit_parameter(name: str, root: Schema, is_shown: Callable[[Schema], bool]) -> Any:
    """Returns a parameter as it is, or without unions, or else with its schema in its description."""
    schema = root["properties"][name]
    if not isinstance(schema, Mapping):
        return schema
    definitions = _definitions_for(schema, root)
    simple = rewrite(schema, _without_union)
    for form in (schema, simple):
        if is_shown({"type": "object", "properties": {name: form}, **definitions}):
            return form
    details = {key: value for key, value in schema.items() if key != "description"} | definitions
    spelt = json.dumps(details, ensure_ascii=False, default=str)
    description = f"{schema.get('description') or ''} JSON schema: {spelt}".lstrip()
    kept = {key: simple[key] for key in ("type", "nullable", "default") if key in simple}
    return {**kept, "description": description}


def _without_union(schema: Schema) -> Schema:
    """Turns a union of plain types into a list of types, and an optional value into a nullable one."""
    key = "allOf" if "allOf" in schema else "anyOf"
    choices = schema.get(key)
    if not isinstance(choices, list) or not all(isinstance(choice, dict) for choice in choices):
        return schema
    rest = {name: value for name, value in schema.items() if name != key}
    if len(choices) == 1:
        return {**choices[0], **rest}
    if key == "allOf":
        return schema
    if all(choice.keys() == {"type"} and isinstance(choice["type"], str) for choice in choices):
        return {"type": [choice["type"] for choice in choices], **rest}
    others = [choice for choice in choices if choice != _NULL]
    return {**others[0], "nullable": True, **rest} if len(others) == 1 else schema


def _with_marks(root: Schema) -> tuple[Schema, list[str]]:
    """Adds a mark of its own to each inner field and each choice. Returns that schema, and the marks."""
    marks: list[str] = []

    def marked(word: Any) -> str:
        marks.append(f"_w{len(marks)}w")
        return f"{word}{marks[-1]}"

    def mark(schema: Schema) -> Schema:
        if isinstance(schema.get("properties"), Mapping):
            schema["properties"] = {marked(name): field for name, field in schema["properties"].items()}
        if isinstance(schema.get("enum"), list):
            schema["enum"] = [marked(value) for value in schema["enum"]]
        if "const" in schema:
            schema["const"] = marked(schema["const"])
        if isinstance(schema.get("anyOf"), list):
            schema["anyOf"] = [*schema["anyOf"], {"type": "string", "enum": [marked("")]}]
        return schema

    copy = dict(root)
    for key in _NAMED_CHILDREN:
        if isinstance(root.get(key), Mapping):
            copy[key] = {name: rewrite(child, mark) for name, child in root[key].items()}
    return copy, marks


def _definitions_for(schema: Any, root: Schema) -> Schema:
    """Returns the part of the root's definitions that a schema needs, under the root's keywords."""
    needed = _reachable(schema, root)
    found: Schema = {}
    for key in _DEFINITIONS:
        for name in root[key] if isinstance(root.get(key), Mapping) else ():
            if f"#/{key}/{name}" in needed:
                found.setdefault(key, {})[name] = root[key][name]
    return found


def _reachable(schema: Any, root: Schema) -> set[str]:
    """Returns the references in a schema, and in all that they lead to."""
    found = set()
    waiting = list(_references(schema))
    while waiting:
        reference = waiting.pop()
        if reference not in found:
            found.add(reference)
            waiting += _references(resolve(reference, root))
    return found


def _references(value: Any) -> Iterator[str]:
    if isinstance(value, Mapping):
        if isinstance(value.get("$ref"), str):
            yield value["$ref"]
        value = list(value.values())
    if isinstance(value, list):
        for item in value:
            yield from _references(item)
