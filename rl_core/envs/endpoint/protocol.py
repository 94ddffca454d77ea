"""Defines what the endpoint's chat APIs have in common: a request, its response, and how each API spells them."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Protocol

from rl_core.chat.messages import Message, Tool, ToolCall
from rl_core.envs.context import Context, ContextOverflow
from rl_core.samples.sample import Turn

type Json = dict[str, Any]

MODEL_NAME = "policy"


@dataclass(frozen=True)
class ChatRequest:
    messages: list[Message]
    """As chat templates take them. An assistant's reasoning is in `<think>` tags at the start of its content."""
    tools: list[Tool]
    max_tokens: int | None = None
    stops: Sequence[str] = ()
    parallel_calls: bool = True
    echoed_ids: list[int] | None = None
    """The tokens up to the end of the last reply, if the client has sent them back."""
    follows: str | None = None
    """The id of a stored response, whose messages come before these."""
    instructions: int = 0
    """This many of the first messages are for this request alone. They stay in front, and are not stored."""
    is_stored: bool = False


@dataclass(frozen=True)
class Response:
    """One turn of the policy, as the agent is told it."""

    id: str
    content: str
    """The reasoning in `<think>` tags, and the answer."""
    reasoning: str
    answer: str
    calls: Sequence[ToolCall]
    """Each has an id."""
    stop: str | None
    """The request's stop string at which the turn ended."""
    context: Context
    number: int
    """The turn's place in its context."""

    @property
    def turn(self) -> Turn:
        return self.context.turns[self.number]

    @property
    def ending(self) -> Literal["stop", "length", "tool_calls"]:
        return "tool_calls" if self.calls and self.turn.finish_reason == "stop" else self.turn.finish_reason


class ChatApi(Protocol):
    """`body` is always the request as it arrived."""

    route: str

    def read(self, body: Json) -> ChatRequest:
        """Raises `BadInput` for whatever the endpoint would not serve."""

    def write(self, response: Response, body: Json) -> Json: ...

    def events(self, written: Json, body: Json) -> Iterator[bytes]:
        """Yields what `write` returned as a stream of server-sent events."""

    def error(self, message: str, status: int) -> Json: ...

    def overflow(self, error: ContextOverflow) -> Json:
        """Returns the error by which this API's clients recognise a full context."""


def event(data: Json, *, named: bool = True) -> bytes:
    """Formats a server-sent event. Its name is the data's type."""
    name = f"event: {data['type']}\n" if named else ""
    return f"{name}data: {json.dumps(data)}\n\n".encode()
