"""Converts OpenAI's two message formats, Responses and Chat Completions, into the one that chat templates take."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from rl_core.chat.marks import EMPTY_MARK, IMAGE_PARTS, as_mere_text, source_of, store_image
from rl_core.errors import BadInput

type Message = dict[str, Any]
type Tool = dict[str, Any]

_ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant", "tool": "tool"}
_DETAILS = ("name", "tool_call_id", "reasoning_content", "reasoning", "thinking")

PREFILL = "prefill"
"""The key that marks a prompt's last message as the start of the reply, which the model continues."""


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: dict[str, Any]
    id: str | None = field(default=None, compare=False)
    """The id that the model wrote, in a format that has ids."""


@dataclass(frozen=True)
class Reply:
    """Holds one turn of the policy, decoded and parsed."""

    text: str
    content: str
    """The text without its tool calls. Reasoning is in `<think>` tags, however the model marked it."""
    graded: str
    """What a built-in grader reads: the text with any `<think>` that the template opened, or the final channel."""
    tool_calls: tuple[ToolCall, ...]
    invalid_tool_call: bool
    malformed_thinking: bool


def chat_messages(items: Sequence[Any]) -> list[Message]:
    """Converts Chat Completions messages, or Responses items, into the messages that chat templates take.

    A reasoning item becomes a `<think>` block at the start of the next assistant message.
    """
    messages: list[Message] = []
    thinking = ""
    for item in items:
        if not isinstance(item, Mapping):
            raise BadInput(f"a message should have a role and content, not be {item!r:.60}.")
        match item.get("type") or "message":
            case "message":
                messages.append(_message(item))
            case "reasoning":
                reasoning = content_text(item.get("summary") or item.get("content"))
                thinking += f"<think>{reasoning}</think>"
            case "function_call":
                if not messages or messages[-1]["role"] != "assistant":
                    messages.append({"role": "assistant", "content": ""})
                messages[-1].setdefault("tool_calls", []).append(_tool_call(item))
            case "function_call_output":
                messages.append({"role": "tool", "content": content_text(item.get("output"))})
            case other:
                raise BadInput(f"input items of the type {other} are not supported.")
        if thinking and item.get("type") != "reasoning" and messages[-1]["role"] == "assistant":
            messages[-1]["content"] = thinking + messages[-1]["content"]
            thinking = ""
    return messages


def chat_tools(tools: Any) -> list[Tool]:
    """Converts tool definitions of either format into those that chat templates take."""
    converted = []
    for tool in tools or []:
        function = _function_fields(tool)
        if function is None or not isinstance(function.get("name"), str):
            raise BadInput(f"only function tools are supported, not {tool!r:.80}.")
        fields = {key: function[key] for key in ("name", "description", "parameters") if function.get(key) is not None}
        converted.append({"type": "function", "function": fields})
    return converted


def without_details(message: Message) -> Message:
    """Returns a message with only its role, its content and its tool calls. Names, ids and reasoning are left out."""
    plain = {"role": message["role"], "content": message["content"]}
    if "tool_calls" in message:
        plain["tool_calls"] = [{"type": "function", "function": call["function"]} for call in message["tool_calls"]]
    return plain


def _function_fields(item: Any) -> Mapping[str, Any] | None:
    """Returns the fields of a tool or a tool call. Chat Completions nests them under `function`; Responses does not."""
    if not isinstance(item, Mapping):
        return None
    function = item.get("function") or item
    return function if isinstance(function, Mapping) else None


def _message(item: Mapping[str, Any]) -> Message:
    role = _ROLES.get(str(item.get("role")).lower())
    if role is None:
        raise BadInput(f"a message's role should be one of {', '.join(_ROLES)}, not {item.get('role')!r}.")
    message: Message = {"role": role, "content": content_text(item.get("content"))}
    message |= {key: item[key] for key in _DETAILS if item.get(key) is not None}
    if calls := item.get("tool_calls") or item.get("function_call"):
        if not isinstance(calls, list):
            calls = [calls]
        message["tool_calls"] = [_tool_call(call) for call in calls]
    return message


def _tool_call(call: Any) -> dict[str, Any]:
    function = _function_fields(call)
    if function is None or "name" not in function:
        raise BadInput(f"a tool call has no name: {call!r:.80}.")
    arguments: Any = function.get("arguments") or {}
    with suppress(TypeError, ValueError, RecursionError):
        arguments = json.loads(arguments)  # templates take a mapping
    converted = {"type": "function", "function": {"name": function["name"], "arguments": arguments}}
    if call.get("id") and function is not call:  # In Responses, `id` names the item and not the call.
        converted["id"] = call["id"]
    return converted


def content_text(content: Any) -> str:
    """Returns the text of a message's content, which may be a string, a part or a list of parts.

    An image is stored, and the text has its mark. It has no other marks.
    """
    if isinstance(content, list):
        return "".join(map(content_text, content))
    if not isinstance(content, Mapping):
        return "" if content is None else as_mere_text(str(content))
    if content.get("type") in IMAGE_PARTS:
        source = source_of(content)
        return EMPTY_MARK if source is None else store_image(source)
    text = content.get("text")
    if isinstance(text, str):
        return as_mere_text(text)
    if str(content.get("type")).endswith("text"):
        raise BadInput(f"a part of the type {content['type']} needs a string under `text`, not {text!r:.60}.")
    raise BadInput(
        f"content of the type {content.get('type')} is not supported: Winnow trains on text and images, "
        "not on video or audio."
    )
