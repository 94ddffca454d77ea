"""Turns a reply into an OpenEnv action, and an observation into text."""

import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from rl_core.chat.marks import as_mere_text, store_image
from rl_core.chat.messages import content_text

_NOT_FOR_THE_MODEL = "metadata"


@dataclass(frozen=True)
class ActionFormat:
    """An action with one field to fill in is the reply itself. Any other is a JSON object in the reply."""

    schema: Mapping[str, Any]

    @property
    def fields(self) -> dict[str, Any]:
        return {name: each for name, each in self.schema.get("properties", {}).items() if name != _NOT_FOR_THE_MODEL}

    @property
    def only_field(self) -> str | None:
        names = self.schema.get("required") or list(self.fields)
        return names[0] if len(names) == 1 else None

    @property
    def instruction(self) -> str:
        if self.only_field:
            return ""
        schema = {key: self.schema[key] for key in ("required", "$defs") if key in self.schema}
        return f"Reply with a JSON object of this schema: {json.dumps({'properties': self.fields} | schema)}"

    def read(self, text: str) -> dict[str, Any] | None:
        """Returns the action that a reply's text gives, or None if it should have a JSON object and has none."""
        found = _last_object(text)
        name = self.only_field
        if name is None or (found and name in found and found.keys() <= self.fields.keys()):
            return found
        if self.fields[name].get("type") in ("array", "object"):
            with suppress(ValueError, RecursionError):
                return {name: json.loads(text)}
        return {name: text}  # The server reads a number or a truth value from its text.


def observation_text(observation: Mapping[str, Any]) -> str:
    """Returns an observation of one text as that text, and any other as JSON. Its metadata is left out.

    A field that is an image's data URL is shown as that image.
    """
    shown = {name: _with_image_stored(value) for name, value in observation.items() if name != _NOT_FOR_THE_MODEL}
    match list(shown.values()):
        case []:
            return ""
        case [str() as text]:
            return text
    return json.dumps(shown, ensure_ascii=False)


def tool_output(observation: Mapping[str, Any]) -> str:
    """Returns the text of an MCP tool's result."""
    match observation:
        case {"error": {"message": message}}:
            return as_mere_text(f"Error: {message}")
        case {"result": {"content": list() as parts}}:
            return "\n".join(map(_part_text, parts))
        case {"result": result}:
            return observation_text({"result": result})
    return observation_text(observation)


def _with_image_stored(value: Any) -> Any:
    if isinstance(value, str) and value.startswith("data:image/") and not value.startswith("data:image/svg"):
        return store_image(value)
    return json.loads(as_mere_text(json.dumps(value)))


def _part_text(part: Mapping[str, Any]) -> str:
    return content_text(part if part.get("type") == "image" else str(part.get("text", f"[{part.get('type')}]")))


def _last_object(text: str) -> dict[str, Any] | None:
    decoder = json.JSONDecoder(strict=False)
    found = None
    start = text.find("{")
    while start >= 0:
        end = start + 1
        with suppress(ValueError, RecursionError):
            found, end = decoder.raw_decode(text, start)
        start = text.find("{", end)
    return found
