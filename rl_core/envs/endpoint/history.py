"""Remembers what an agent has asked and been told, so that a request which extends that is recognised."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from rl_core.chat.messages import Message, Tool
from rl_core.chat.reasoning import split_reasoning, with_reasoning
from rl_core.envs.endpoint.protocol import ChatRequest, Response
from rl_core.errors import BadInput


@dataclass(frozen=True)
class Extension:
    """A request is an earlier one, its response, and further messages."""

    response: Response
    added: Sequence[Message]


class History:
    def __init__(self) -> None:
        self._responses: dict[bytes, list[Response]] = {}
        """By the digest of their request."""
        self._stored: dict[str, list[Message]] = {}
        """The messages up to and including each stored response, by its id."""

    def completed(self, request: ChatRequest) -> ChatRequest:
        """Returns a request with the messages of the stored response that it follows."""
        if request.follows is None:
            return request
        if request.follows not in self._stored:
            raise BadInput("previous_response_id names no stored response of this rollout")
        messages = list(request.messages)
        messages[request.instructions : request.instructions] = self._stored[request.follows]
        return replace(request, messages=messages)

    def add(self, request: ChatRequest, asked: bytes, response: Response) -> None:
        """Records a response. `asked` is the digest of its request."""
        if response.stop is None:  # Otherwise its tokens hold the stop string, which the agent has not seen.
            self._responses.setdefault(asked, []).append(response)
        if request.is_stored:
            self._stored[response.id] = [*request.messages[request.instructions :], _as_message(response)]

    def extension(self, request: ChatRequest) -> Extension | None:
        """Returns what a request extends, or None if its history is not what the policy saw and said."""
        messages = request.messages
        end = len(messages)
        while end and messages[end - 1]["role"] != "assistant":
            end -= 1
        start = end
        while start and messages[start - 1]["role"] == "assistant":  # One reply may come back as several messages.
            start -= 1
        if start == end or end == len(messages):
            return None
        candidates = self._responses.get(digest(messages[:start], request.tools), [])
        matching = [each for each in candidates if _is_echoed(each, messages[start:end], request.echoed_ids)]
        if not matching:
            return None
        unanswered = [each for each in matching if each.context.ends_with(each.number)]
        return Extension((unanswered or matching)[-1], messages[end:])


def digest(messages: Sequence[Message], tools: Sequence[Tool]) -> bytes:
    """Hashes what a chat template may show of a request. Calls' ids are left out, because clients make them up."""
    shown = [[message["role"], message["content"], message.get("name"), _calls(message)] for message in messages]
    return hashlib.blake2b(json.dumps([tools, shown], sort_keys=True).encode(), digest_size=16).digest()


def _calls(message: Message) -> list[tuple[str, Any]]:
    return [(call["function"]["name"], call["function"]["arguments"]) for call in message.get("tool_calls", ())]


def _is_echoed(response: Response, echo: Sequence[Message], ids: list[int] | None) -> bool:
    """Clients strip an answer's spaces, and most leave the reasoning out. Neither makes it another reply."""
    if ids is not None:
        return ids == response.context.token_ids[: response.turn.end]
    reasoning, answer = split_reasoning("".join(message["content"] for message in echo))
    calls = [call for message in echo for call in _calls(message)]
    return (
        answer.strip() == response.answer.strip()
        and reasoning.strip() in ("", response.reasoning.strip())
        and calls == [(call.name, call.arguments) for call in response.calls]
    )


def _as_message(response: Response) -> Message:
    message: Message = {"role": "assistant", "content": with_reasoning(response.reasoning, response.answer)}
    if response.calls:
        message["tool_calls"] = [
            {"type": "function", "id": call.id, "function": {"name": call.name, "arguments": call.arguments}}
            for call in response.calls
        ]
    return message
