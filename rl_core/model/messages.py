"""Brings OpenAI's two message formats, Responses and Chat Completions, into the one that chat templates take."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from rl_core.errors import BadInput

type Message = dict[str, Any]
type Tool = dict[str, Any]

_ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant", "tool": "tool"}


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: dict[str, Any]


@dataclass(frozen=True)
class Reply:
    text: str
    content: str
    """The text without its tool calls."""
    tool_calls: tuple[ToolCall, ...]
    invalid_tool_call: bool
    malformed_thinking: bool


def chat_messages(items: Sequence[Any]) -> list[Message]:
    messages: list[Message] = []
    thinking = ""
    for item in items:
        if not isinstance(item, Mapping):
            raise BadInput(f"a message should have a role and content, not be {item!r:.60}.")
        match item.get("type") or "message":
            case "message":
                messages.append(_message(item))
            case "reasoning":
                thinking += f"<think>{_content(item.get('summary') or item.get('content'))}</think>"
            case "function_call":
                if not messages or messages[-1]["role"] != "assistant":
                    messages.append({"role": "assistant", "content": ""})
                messages[-1].setdefault("tool_calls", []).append(_call(item))
            case "function_call_output":
                messages.append({"role": "tool", "content": _content(item.get("output"))})
            case other:
                raise BadInput(f"input items of the type {other} are not supported.")
        if thinking and item.get("type") != "reasoning" and messages[-1]["role"] == "assistant":
            messages[-1]["content"], thinking = thinking + messages[-1]["content"], ""
    return messages


def chat_tools(tools: Any) -> list[Tool]:
    converted = []
    for tool in tools or []:
        function = (tool.get("function") or tool) if isinstance(tool, Mapping) else None
        if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
            raise BadInput(f"only function tools are supported, not {tool!r:.80}.")
        fields = {key: function[key] for key in ("name", "description", "parameters") if function.get(key) is not None}
        converted.append({"type": "function", "function": fields})
    return converted


def _message(item: Mapping[str, Any]) -> Message:
    role = _ROLES.get(str(item.get("role")).lower())
    if role is None:
        raise BadInput(f"a message's role should be one of {', '.join(_ROLES)}, not {item.get('role')!r}.")
    message: Message = {"role": role, "content": _content(item.get("content"))}
    if calls := item.get("tool_calls"):
        message["tool_calls"] = [_call(call) for call in (calls if isinstance(calls, list) else [calls])]
    return message


def _call(call: Any) -> dict[str, Any]:
    function = (call.get("function") or call) if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping) or "name" not in function:
        raise BadInput(f"a tool call has no name: {call!r:.80}.")
    arguments: Any = function.get("arguments") or {}
    with suppress(TypeError, ValueError, RecursionError):
        arguments = json.loads(arguments)  # templates take a mapping
    return {"type": "function", "function": {"name": function["name"], "arguments": arguments}}


def _content(content: Any) -> str:
    if isinstance(content, list):
        return "".join(map(_content, content))
    if not isinstance(content, Mapping):
        return "" if content is None else str(content)
    if not isinstance(content.get("text"), str):
        raise BadInput(
            f"content of the type {content.get('type')} is not supported: Winnow trains on text, not images or audio."
        )
    return str(content["text"])
