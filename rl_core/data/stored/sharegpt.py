"""Converts ShareGPT's turns, and Alpaca's history, into chat messages."""

from collections.abc import Mapping
from typing import Any

from rl_core.chat.messages import Message
from rl_core.chat.reasoning import split_reasoning, with_reasoning
from rl_core.data.cells import as_text, unpack
from rl_core.errors import BadInput

_ROLES = {
    "human": "user",
    "gpt": "assistant",
    "chatgpt": "assistant",
    "model": "assistant",
    "bot": "assistant",
    "observation": "tool",
    "function_response": "tool",
}
_SPEAKERS = {*_ROLES, *_ROLES.values(), "system", "developer", "function_call"}


def as_messages(cell: Any) -> list[Any] | None:
    """Returns the messages that a cell holds, in OpenAI's format, or None if it holds none."""
    value = unpack(cell)
    items = [value] if isinstance(value, Mapping) else value
    if not isinstance(items, list) or not any(map(_is_turn, items)):
        return None
    if isinstance(cell, str) and not all(_is_turn(item) and _speaker(item) in _SPEAKERS for item in items):
        return None  # It is a text that happens to be JSON.
    return [_converted(item) if _is_turn(item) else item for item in items]


def history_messages(cell: Any) -> list[Message]:
    """Returns the earlier turns of an Alpaca row, which are pairs of an instruction and a reply."""
    pairs = unpack(cell) if as_text(cell).strip() else []
    if not isinstance(pairs, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
        raise BadInput(f"history should be a list of [instruction, reply] pairs, not {cell!r:.60}.")
    roles = ("user", "assistant")
    return [{"role": role, "content": as_text(text)} for pair in pairs for role, text in zip(roles, pair, strict=True)]


def _is_turn(item: Any) -> bool:
    if not isinstance(item, Mapping):
        return False
    return {"from", "value"} <= item.keys() or ("role" in item and bool(item.keys() & {"content", "tool_calls"}))


def _speaker(turn: Mapping[str, Any]) -> str:
    return str(turn.get("from") or turn.get("role")).lower()


def _converted(turn: Mapping[str, Any]) -> Message:
    message = {key: value for key, value in turn.items() if key not in ("from", "value")}
    if turn.get("from") is not None:
        message |= {"role": turn["from"], "content": turn.get("value")}
    role = _speaker(turn)
    if role == "function_call":
        return message | _calling(as_text(message["content"]))
    return message | {"role": _ROLES.get(role, message.get("role"))}


def _calling(text: str) -> Message:
    """Reads a turn whose text is a call, or a list of calls, in JSON. A thought may come first."""
    reasoning, rest = split_reasoning(text)
    calls = unpack(rest)
    if isinstance(calls, str):
        raise BadInput(f'a function_call should be JSON with "name" and "arguments", not {text!r:.80}.')
    return {"role": "assistant", "content": with_reasoning(reasoning, ""), "tool_calls": calls}
