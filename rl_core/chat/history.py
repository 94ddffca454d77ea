"""Rewrites a conversation's earlier messages into the shape that one chat template takes."""

import json
import re
from collections.abc import Sequence
from enum import Enum, auto

from rl_core.chat.calls import GEMMA, HARMONY, CallFormat
from rl_core.chat.messages import Message, ToolCall
from rl_core.system.files import hash_json

_SHORT_ID = re.compile(r"[A-Za-z0-9]{9}")
_LEADING_THOUGHT = re.compile(r"\s*<think>(.*?)</think>(.*)", re.DOTALL)


class ArgumentForm(Enum):
    """How a template takes a call's arguments. Most take a mapping, and DeepSeek's take JSON text."""

    MAPPING = auto()
    TEXT = auto()


def calling_message(calls: Sequence[ToolCall]) -> Message:
    """Returns an assistant's message that holds only these calls."""
    entries = [{"type": "function", "function": {"name": call.name, "arguments": call.arguments}} for call in calls]
    return {"role": "assistant", "content": "", "tool_calls": entries}


def fit_messages(messages: Sequence[Message], call_format: CallFormat, form: ArgumentForm | None) -> list[Message]:
    """Returns the messages as a template of this format takes them. The originals are left unchanged."""
    fitted = list(messages)
    if form is ArgumentForm.TEXT:
        fitted = [_with_text_arguments(message) if message.get("tool_calls") else message for message in fitted]
    if call_format is HARMONY:
        fitted = [_with_thinking_apart(message) for message in fitted]
    if call_format is GEMMA:
        fitted = _with_named_results([_with_reasoning_apart(message) for message in fitted])
    return _with_short_ids(fitted) if call_format.short_ids else fitted


def _with_text_arguments(message: Message) -> Message:
    calls = []
    for call in message["tool_calls"]:
        function = call["function"]
        if not isinstance(function["arguments"], str):
            function = function | {"arguments": json.dumps(function["arguments"], ensure_ascii=False)}
        calls.append(call | {"function": function})
    return message | {"tool_calls": calls}


def _with_thinking_apart(message: Message) -> Message:
    """Moves a leading `<think>` block to where harmony's template looks for the analysis channel."""
    parts = _LEADING_THOUGHT.fullmatch(message["content"])
    if message["role"] != "assistant" or parts is None:
        return message
    thought, rest = parts.groups()
    if message.get("tool_calls"):  # Beside a call, the template puts the content on that channel.
        return message | {"content": thought + rest}
    return message | {"thinking": thought, "content": rest}


def _with_reasoning_apart(message: Message) -> Message:
    """Moves a leading `<think>` block to where Gemma's template looks for a thought."""
    if message["role"] != "assistant" or not isinstance(message["content"], str):
        return message
    parts = _LEADING_THOUGHT.fullmatch(message["content"])
    return message | {"reasoning_content": parts[1].strip(), "content": parts[2]} if parts else message


def _with_named_results(messages: Sequence[Message]) -> list[Message]:
    """Gives each result its tool's name: its own, or that of the call with its id, or that of the next open call."""
    fitted = []
    calls: list[Message] = []
    answered = 0
    for message in messages:
        if message["role"] != "tool":
            calls = message.get("tool_calls") or []
            answered = 0
        else:
            with_its_id = [call for call in calls if call.get("id") and call["id"] == message.get("tool_call_id")]
            names = [call["function"]["name"] for call in (*with_its_id, *calls[answered:])]
            name = message.get("name") or next(iter(names), None)
            # The template prefers the name of a call with the same id, and takes two absent ids to be the same.
            message = message | {"name": name, "tool_call_id": "answered by name"}
            answered += 1
        fitted.append(message)
    return fitted


def _with_short_ids(messages: Sequence[Message]) -> list[Message]:
    """Gives each call and result an id of nine characters. A result without an id answers the next open call."""
    fitted = []
    open_ids: list[str] = []
    for place, message in enumerate(messages):
        if calls := message.get("tool_calls"):
            open_ids = [_short_id(call.get("id") or f"{place}.{index}") for index, call in enumerate(calls)]
            calls = [call | {"id": call_id} for call, call_id in zip(calls, open_ids, strict=True)]
            message = message | {"tool_calls": calls}
        elif message["role"] == "tool":
            next_id = open_ids.pop(0) if open_ids else place
            message = message | {"tool_call_id": _short_id(message.get("tool_call_id") or next_id)}
        fitted.append(message)
    return fitted


def _short_id(call_id: object) -> str:
    text = str(call_id)
    return text if _SHORT_ID.fullmatch(text) else hash_json(text)[:9]
