"""Fills in a dataset's `prompt_file`."""

import re
from collections.abc import Mapping
from typing import Any

from rl_core.chat.marks import is_mark
from rl_core.chat.messages import Message
from rl_core.data.cells import as_text
from rl_core.data.names import lookup
from rl_core.errors import BadInput

# A template's placeholders and doubled braces are as in str.format, except that LaTeX such as \boxed{} is left alone.
_TEMPLATE_PART = re.compile(r"(?P<brace>\{\{|\}\})|\\[A-Za-z]+\{\w*\}|\{(?P<column>[\w .-]*)\}")


def placeholders(template: str) -> list[str]:
    """Returns the columns that a template names, with "" for `{}`."""
    return [part["column"] for part in _TEMPLATE_PART.finditer(template) if part["column"] is not None]


def apply_template(template: str, messages: list[Message], row: Mapping[str, Any]) -> None:
    """Rewrites the last user message with the template. `{}` is that message, and `{column}` is the row's column."""
    user_messages = [message for message in messages if message["role"] == "user"]
    if not user_messages:
        raise BadInput("prompt_file needs a user message to fill in, and this row has none.")
    last = user_messages[-1]

    def fill(part: re.Match[str]) -> str:
        if part["brace"]:  # a doubled brace stands for one
            return part["brace"][0]
        if part["column"] is None:  # LaTeX
            return part[0]
        if part["column"] == "":
            return str(last["content"])
        cell = lookup(row, part["column"])
        are_images = isinstance(cell, list) and bool(cell) and all(map(is_mark, cell))
        return "".join(cell) if are_images else as_text(cell)

    last["content"] = _TEMPLATE_PART.sub(fill, template)
