"""Serves the policy to Gym as an OpenAI-style chat endpoint that continues each conversation token for token."""

import asyncio
import secrets
import socket
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import uvicorn
from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse

from rl_core.chat.messages import Message, chat_messages, chat_tools
from rl_core.envs.conversation import ContextOverflow, Conversation, derive_seed
from rl_core.envs.endpoint.openai import MODEL_NAME, chat_completion, error_response, max_tokens
from rl_core.envs.endpoint.options import check_options
from rl_core.errors import BadInput

TICKET = "winnow_rollout"
"""The key in a request's `metadata` that ties it to its sample. Gym passes it from the row to the policy."""


@dataclass
class Rollout:
    """Holds what the endpoint knows about one running rollout."""

    conversation: Conversation
    ticket: str = field(default_factory=lambda: secrets.token_hex(16))
    failure: str | None = None
    """Why the agent's request was refused. It fails only this sample."""
    fatal: Exception | None = None
    """An error of the generator. It fails the whole run."""
    last_messages: list[Message] = field(default_factory=list)
    last_response: dict[str, Any] | None = None
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)


class Endpoint:
    """Answers the agents' chat requests, each from the conversation that its ticket names."""

    def __init__(self, token: str | None = None) -> None:
        self.token = token or secrets.token_urlsafe(32)
        """Gym sends it as its `policy_api_key`."""
        self.rollouts: dict[str, Rollout] = {}
        self.url = ""
        self.app = FastAPI(openapi_url=None)
        self.app.post("/v1/chat/completions")(self._complete)
        self.app.get("/v1/models")(lambda: {"object": "list", "data": [{"id": MODEL_NAME, "object": "model"}]})

    @asynccontextmanager
    async def serving(self, host: str, port: int) -> AsyncIterator[None]:
        """Serves HTTP while the block runs, and sets `url`."""
        try:
            listener = socket.create_server((host, port), backlog=4096)
        except OSError as error:
            raise BadInput(f"env.nemo_gym: cannot serve the policy at {host}:{port}: {error.strerror}.") from None
        self.url = f"http://{host}:{listener.getsockname()[1]}/v1"
        config = uvicorn.Config(self.app, log_config=None, access_log=False, timeout_graceful_shutdown=1)
        server = uvicorn.Server(config)
        server.capture_signals = nullcontext  # type: ignore[assignment,method-assign]
        task = asyncio.create_task(server.serve([listener]))
        try:
            yield
        finally:
            server.should_exit = True
            await task

    @contextmanager
    def expecting(self, conversation: Conversation) -> Iterator[Rollout]:
        """Gives a conversation a ticket, and accepts requests with that ticket while the block runs."""
        rollout = Rollout(conversation)
        self.rollouts[rollout.ticket] = rollout
        try:
            yield rollout
        finally:
            del self.rollouts[rollout.ticket]

    async def _complete(self, request: Request) -> JSONResponse:
        """Handles one chat request. A failure is recorded on the rollout, and the agent gets HTTP 400."""
        body = await _read_object(request)
        metadata = body.get("metadata")
        if not isinstance(metadata, dict):
            metadata = {}
        if not self._admits(request.headers.get("authorization", ""), metadata):
            return error_response("Winnow needs env.nemo_gym.token as the request's API key.", 401)
        try:
            rollout = self._rollout_for(metadata)
        except ValueError as error:
            return error_response(f"Winnow cannot take this request: {error}")
        async with rollout.lock:
            try:
                return JSONResponse(await _next_turn(rollout, body))
            except ContextOverflow:  # Gym knows this wording, and scores the rollout as it stands
                return error_response(
                    f"This model's maximum context length is {rollout.conversation.sampler.context} tokens."
                )
            except BadInput as error:
                rollout.failure = rollout.failure or str(error)
                return error_response(f"Winnow cannot take this request: {error}")
            except Exception as error:  # as a 500, it would pass for the agent's fault
                rollout.fatal = error
        return error_response("Winnow has failed this rollout; its ledger has the cause.")

    def _admits(self, authorization: str, metadata: dict[str, Any]) -> bool:
        """A request needs the token, or a running rollout's ticket, which is a secret too."""
        has_token = secrets.compare_digest(authorization.encode(), f"Bearer {self.token}".encode())
        return has_token or str(metadata.get(TICKET)) in self.rollouts

    def _rollout_for(self, metadata: dict[str, Any]) -> Rollout:
        """Returns the rollout that a request's ticket names, or a temporary one if it has no ticket."""
        if str(metadata.get(TICKET)) in self.rollouts:
            return self.rollouts[metadata[TICKET]]
        if TICKET in metadata or not self.rollouts:
            raise ValueError("it belongs to no running rollout")
        # A judge or a simulated user may use the policy too. It is answered, and nothing is recorded.
        other = next(iter(self.rollouts.values())).conversation
        return Rollout(Conversation(other.sampler, other.prompt, derive_seed(secrets.randbits(32))))


async def _read_object(request: Request) -> dict[str, Any]:
    """Returns the request's JSON object, or an empty one if its body is anything else."""
    try:
        body = await request.json()
    except ValueError:
        return {}
    return body if isinstance(body, dict) else {}


async def _next_turn(rollout: Rollout, body: dict[str, Any]) -> dict[str, Any]:
    """Adds a request's new messages to the conversation, and returns the policy's reply as a chat completion."""
    check_options(body)
    conversation = rollout.conversation
    messages = body.get("messages")
    if not isinstance(messages, list) or not all(isinstance(message, dict) for message in messages):
        raise BadInput("the agent's request has no list of messages")
    if rollout.last_response and messages == rollout.last_messages:  # Gym repeats a request whose answer was lost
        return rollout.last_response
    tools = chat_tools(body.get("tools"))
    added = _added_messages(rollout, messages) if conversation.turns and tools == conversation.tools else None
    if added:
        conversation.observe(chat_messages(added))
    else:
        conversation.restart(chat_messages(messages), tools)
    reply = await conversation.reply(max_tokens(body))
    response = chat_completion(conversation, reply, parallel_calls=body.get("parallel_tool_calls") is not False)
    rollout.last_messages = messages
    rollout.last_response = response
    return response


def _added_messages(rollout: Rollout, messages: list[Message]) -> list[Message] | None:
    """Returns the messages after the last reply, or None if the rest is not what the policy saw and said."""
    seen_count = len(rollout.last_messages)
    if messages[:seen_count] != rollout.last_messages:
        return None

    # One reply may come back as several assistant messages. They must come first among the added messages.
    added = messages[seen_count:]
    replies = [message for message in added if message.get("role") == "assistant"]
    if not replies or added[: len(replies)] != replies:
        return None

    last_reply = replies[-1]
    token_ids = [*(last_reply.get("prompt_token_ids") or []), *(last_reply.get("generation_token_ids") or [])]
    return added[len(replies) :] if token_ids == rollout.conversation.token_ids else None
