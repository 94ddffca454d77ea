"""Serves the policy to Gym as an OpenAI-style chat endpoint that continues each conversation token for token."""

import asyncio
import json
import secrets
import socket
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import uvicorn
from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse

from rl_core.envs.conversation import ContextOverflow, Conversation, derive_seed
from rl_core.errors import BadInput
from rl_core.model.messages import Message, Reply, chat_messages, chat_tools

TICKET = "winnow_rollout"
"""The key in a request's `metadata` that ties it to its sample. Gym passes it from the row to the policy."""
MODEL_NAME = "policy"


@dataclass
class Rollout:
    conversation: Conversation
    ticket: str = field(default_factory=lambda: secrets.token_hex(16))
    failure: str | None = None
    fatal: Exception | None = None
    """The generator's own failure, which is the run's and not the sample's."""
    asked: list[Message] = field(default_factory=list)
    answered: dict[str, Any] | None = None
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)


class Endpoint:
    def __init__(self) -> None:
        self.rollouts: dict[str, Rollout] = {}
        self.url = ""
        self.app = FastAPI(openapi_url=None)
        self.app.post("/v1/chat/completions")(self._complete)
        self.app.get("/v1/models")(lambda: {"object": "list", "data": [{"id": MODEL_NAME, "object": "model"}]})

    @asynccontextmanager
    async def serving(self, host: str, port: int) -> AsyncIterator[None]:
        try:
            listener = socket.create_server((host, port), backlog=4096)
        except OSError as error:
            raise BadInput(f"env.nemo_gym: cannot serve the policy at {host}:{port}: {error.strerror}.") from None
        self.url = f"http://{host}:{listener.getsockname()[1]}/v1"
        server = uvicorn.Server(
            uvicorn.Config(self.app, log_config=None, access_log=False, timeout_graceful_shutdown=1)
        )
        server.capture_signals = nullcontext  # type: ignore[assignment,method-assign]
        task = asyncio.create_task(server.serve([listener]))
        try:
            yield
        finally:
            server.should_exit = True
            await task

    @contextmanager
    def expecting(self, conversation: Conversation) -> Iterator[Rollout]:
        rollout = Rollout(conversation)
        self.rollouts[rollout.ticket] = rollout
        try:
            yield rollout
        finally:
            del self.rollouts[rollout.ticket]

    async def _complete(self, request: Request) -> JSONResponse:
        try:
            body = await request.json()
            rollout = self._rollout_for(body.get("metadata") or {})
        except (ValueError, AttributeError, TypeError) as error:
            return _refusal(f"Winnow cannot take this request: {error}")
        async with rollout.lock:
            try:
                return JSONResponse(await _next_turn(rollout, body))
            except ContextOverflow:  # Gym knows this wording, and scores the rollout as it stands
                return _refusal(
                    f"This model's maximum context length is {rollout.conversation.sampler.context} tokens."
                )
            except BadInput as error:
                rollout.failure = rollout.failure or str(error)
            except Exception as error:  # as a 500, it would pass for the agent's fault
                rollout.fatal = error
        return _refusal("Winnow has failed this rollout; its ledger has the cause.")

    def _rollout_for(self, metadata: dict[str, Any]) -> Rollout:
        if metadata.get(TICKET) in self.rollouts:
            return self.rollouts[metadata[TICKET]]
        if TICKET in metadata or not self.rollouts:
            raise ValueError("it belongs to no running rollout")
        # A judge or a simulated user may use the policy too. It is answered, and nothing is recorded.
        other = next(iter(self.rollouts.values())).conversation
        return Rollout(Conversation(other.sampler, other.prompt, derive_seed(secrets.randbits(32))))


async def _next_turn(rollout: Rollout, body: dict[str, Any]) -> dict[str, Any]:
    conversation, messages = rollout.conversation, body.get("messages")
    if not isinstance(messages, list) or not all(isinstance(message, dict) for message in messages):
        raise BadInput("the agent's request has no list of messages")
    if rollout.answered and messages == rollout.asked:  # Gym repeats a request whose answer was lost
        return rollout.answered
    tools = chat_tools(body.get("tools"))
    if not conversation.turns:
        conversation.restart(chat_messages(messages), tools)
    elif tools != conversation.tools:
        raise BadInput("the agent rewrote history: it changed the tools in mid-conversation")
    else:
        conversation.observe(chat_messages(_new_messages(rollout, messages)))
    limits = [body.get(key) for key in ("max_tokens", "max_completion_tokens")]
    reply = await conversation.reply(min((n for n in limits if isinstance(n, int) and n > 0), default=None))
    rollout.asked, rollout.answered = messages, _completion(conversation, reply)
    return rollout.answered


def _new_messages(rollout: Rollout, messages: list[Message]) -> list[Message]:
    """What follows the last reply, once it is certain that all before it is what the policy has seen and said."""
    known = len(rollout.asked)
    if messages[:known] != rollout.asked:
        raise BadInput("the agent rewrote history: it changed or removed earlier messages")
    replies = [place for place in range(known, len(messages)) if messages[place].get("role") == "assistant"]
    if not replies or replies != list(range(known, known + len(replies))):
        raise BadInput("the agent rewrote history: the policy's last reply is not where it was")
    last = messages[replies[-1]]
    if "generation_token_ids" not in last:
        raise BadInput("the agent sent a reply back without its token ids; set return_token_id_information in Gym")
    if [*last.get("prompt_token_ids", []), *last["generation_token_ids"]] != rollout.conversation.token_ids:
        raise BadInput("the agent rewrote history: its token ids are not those that were sampled")
    if not messages[replies[-1] + 1 :]:
        raise BadInput("the agent asked for another reply without adding a message")
    return messages[replies[-1] + 1 :]


def _completion(conversation: Conversation, reply: Reply) -> dict[str, Any]:
    turn, number = conversation.turns[-1], len(conversation.turns)
    size = turn.end - turn.start
    calls = [
        {
            "id": f"call_{number}_{n}",
            "type": "function",
            "function": {"name": c.name, "arguments": json.dumps(c.arguments)},
        }
        for n, c in enumerate(reply.tool_calls)
    ]
    message = {
        "role": "assistant",
        "content": reply.content,
        "prompt_token_ids": conversation.token_ids[: turn.start],
        "generation_token_ids": conversation.token_ids[turn.start :],
        # JSON has no NaN. The sample keeps the true values, and its gate sees them.
        "generation_log_probs": [p if p > -1e4 else -1e4 for p in conversation.logprobs[-size:]],
    } | ({"tool_calls": calls} if calls else {})
    reason = "tool_calls" if calls and turn.finish_reason == "stop" else turn.finish_reason
    return {
        "id": f"chatcmpl-{secrets.token_hex(8)}",
        "object": "chat.completion",
        "created": int(time.time()),
        "model": MODEL_NAME,
        "choices": [{"index": 0, "finish_reason": reason, "message": message}],
        "usage": {"prompt_tokens": turn.start, "completion_tokens": size, "total_tokens": turn.end},
    }


def _refusal(message: str) -> JSONResponse:
    return JSONResponse({"error": {"message": message, "type": "invalid_request_error", "code": 400}}, 400)
