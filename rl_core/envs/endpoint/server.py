"""Serves the policy over HTTP. Each rollout has an address and a key of its own, which work only while it runs."""

import json
import secrets
import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial

from aiohttp import web

from rl_core.config.secrets import known_secrets
from rl_core.envs.context import ContextOverflow
from rl_core.envs.conversation import Conversation, derive_seed
from rl_core.envs.endpoint.anthropic import Messages
from rl_core.envs.endpoint.completions import ChatCompletions, GymCompletions
from rl_core.envs.endpoint.protocol import MODEL_NAME, ChatApi, Json
from rl_core.envs.endpoint.responses import Responses
from rl_core.envs.endpoint.rollout import Rollout
from rl_core.errors import BadInput, describe

TICKET = "winnow_rollout"
"""The key in a Gym request's `metadata` that holds its rollout's key. Gym passes it from the row to the policy."""
TRAIN_HEADER = "Winnow-Train"
"""A request that sets this header to `false` is answered, and not trained on."""
NO_ROLLOUT = "no-rollout"

_MAX_BODY_BYTES = 2**28
_KEEP_ALIVE_SECONDS = 75
_NOT_RUNNING = (
    "This address and key belong to no running rollout. Make the client during each rollout, and not at import: "
    "every rollout has its own."
)


class Endpoint:
    """Answers agents' requests, each in the rollout that its key names."""

    def __init__(self, token: str | None = None) -> None:
        self.token = token or secrets.token_urlsafe(32)
        """Gym sends it as its `policy_api_key`."""
        self.root = ""
        """The address without a path."""
        self._rollouts: dict[str, Rollout] = {}
        self._secrets = known_secrets()

    @property
    def url(self) -> str:
        """The base URL for Gym, which has one for all rollouts."""
        return f"{self.root}/v1"

    def variables(self, rollout: Rollout | None) -> dict[str, str]:
        """Returns the environment that leads OpenAI's and Anthropic's clients to a rollout, or to a clear error."""
        address = f"{self.root}/{rollout.id if rollout else NO_ROLLOUT}"
        key = rollout.key if rollout else NO_ROLLOUT
        return {
            "OPENAI_BASE_URL": f"{address}/v1",
            "OPENAI_API_KEY": key,
            "ANTHROPIC_BASE_URL": address,
            "ANTHROPIC_API_KEY": key,
        }

    @asynccontextmanager
    async def serving(self, host: str = "127.0.0.1", port: int = 0) -> AsyncIterator["Endpoint"]:
        """Serves HTTP while the block runs, and sets `root`."""
        try:
            listener = socket.create_server((host, port))
        except OSError as error:
            raise BadInput(f"Cannot serve the policy at {host}:{port}: {error.strerror}.") from None
        self.root = f"http://{host}:{listener.getsockname()[1]}"
        runner = web.AppRunner(
            self._application(),
            access_log=None,
            handler_cancellation=True,
            keepalive_timeout=_KEEP_ALIVE_SECONDS,
            shutdown_timeout=1,
        )
        await runner.setup()
        try:
            await web.SockSite(runner, listener, backlog=4096).start()
            yield self
        finally:
            await runner.cleanup()

    @asynccontextmanager
    async def expecting(self, conversation: Conversation) -> AsyncIterator[Rollout]:
        """Takes a rollout's requests while the block runs. A failure in the endpoint replaces the block's own."""
        rollout = Rollout(conversation, self._secrets)
        self._rollouts[rollout.key] = rollout
        try:
            yield rollout
        except Exception:
            await self._finish(rollout)
            raise
        else:
            await self._finish(rollout)
        finally:
            self._rollouts.pop(rollout.key, None)
            rollout.cancel()

    async def _finish(self, rollout: Rollout) -> None:
        del self._rollouts[rollout.key]
        await rollout.finish()
        rollout.check()

    def _application(self) -> web.Application:
        app = web.Application(client_max_size=_MAX_BODY_BYTES)
        apis: list[ChatApi] = [ChatCompletions(), Responses(), Messages()]
        for api in apis:
            app.router.add_post("/{rollout}" + api.route, partial(self._serve_agent, api))
        app.router.add_post("/{rollout}/v1/messages/count_tokens", self._count_tokens)
        app.router.add_post(GymCompletions.route, partial(self._serve_gym, GymCompletions()))
        app.router.add_get("/v1/models", _list_models)
        app.router.add_get("/{rollout}/v1/models", _list_models)
        app.router.add_route("*", "/{rollout}/{route:.*}", self._refuse_route)
        return app

    def _rollout_of(self, request: web.Request) -> Rollout | None:
        """Returns the running rollout that has both the request's address and its key."""
        key = request.headers.get("x-api-key") or request.headers.get("authorization", "").removeprefix("Bearer ")
        rollout = self._rollouts.get(key)
        return rollout if rollout and rollout.id == request.match_info["rollout"] else None

    async def _serve_agent(self, api: ChatApi, request: web.Request) -> web.Response:
        # The key is checked before the body is read, and again afterwards, when the rollout may have ended.
        body = await _read_object(request) if self._rollout_of(request) else {}
        rollout = self._rollout_of(request)
        if rollout is None:
            return _error(api, _NOT_RUNNING, 401)
        return await _answer(api, body, rollout, is_trained=request.headers.get(TRAIN_HEADER) != "false")

    async def _serve_gym(self, api: ChatApi, request: web.Request) -> web.Response:
        """A request needs the token, or a running rollout's key in its metadata."""
        body = await _read_object(request)
        metadata = body["metadata"] if isinstance(body.get("metadata"), dict) else {}
        if rollout := self._rollouts.get(str(metadata.get(TICKET))):
            return await _answer(api, body, rollout)
        authorization = request.headers.get("authorization", "").encode(errors="replace")
        if not secrets.compare_digest(authorization, f"Bearer {self.token}".encode()):
            return _error(api, "Winnow needs env.nemo_gym.token as the request's API key.", 401)
        if TICKET in metadata or not self._rollouts:
            return _error(api, "Winnow cannot take this request: it belongs to no running rollout")
        # A judge or a simulated user may use the policy too. It is answered, and nothing is recorded.
        other = next(iter(self._rollouts.values())).conversation
        unrecorded = Conversation(other.sampler, other.prompt, derive_seed(secrets.randbits(32)))
        return await _answer(api, body, Rollout(unrecorded))

    async def _count_tokens(self, request: web.Request) -> web.Response:
        api = Messages()
        rollout = self._rollout_of(request)
        if rollout is None:
            return _error(api, _NOT_RUNNING, 401)
        chat = rollout.conversation.sampler.chat
        try:
            asked = api.read(await _read_object(request))
            (ids,) = chat.encode([chat.render(asked.messages, asked.tools)])
        except BadInput as error:
            return _error(api, f"Winnow cannot take this request: {error}")
        return web.json_response({"input_tokens": len(ids)})

    async def _refuse_route(self, request: web.Request) -> web.Response:
        api = Messages()  # OpenAI's client reads this form of error too.
        rollout = self._rollout_of(request)
        if rollout is None:
            return _error(api, _NOT_RUNNING, 401)
        route = f"{request.method} /{request.match_info['route']:.100}"
        cause = f"the agent asked for {route}, which Winnow's endpoint does not serve"
        # A client that only looks for a route has lost no work by it.
        return _refuse(api, rollout, cause) if request.method == "POST" else _error(api, cause)


async def _answer(api: ChatApi, body: Json, rollout: Rollout, *, is_trained: bool = True) -> web.Response:
    """Answers one chat request. A failure is recorded on the rollout, and the agent gets HTTP 400."""
    answering = rollout if is_trained else rollout.untrained
    try:
        response = await answering.respond(api.read(body))
    except ContextOverflow as error:
        return web.json_response(api.overflow(error), status=400)
    except BadInput as error:
        return _refuse(api, rollout, str(error))
    except Exception as error:  # As a 500 it would be repeated, and then pass for the agent's fault.
        if answering.fatal:
            return _error(api, "Winnow's generator has failed, and the run's log has the cause.")
        return _refuse(api, rollout, f"the agent's request cannot be read ({describe(error)})")
    written = api.write(response, body)
    if body.get("stream"):
        return web.Response(body=b"".join(api.events(written, body)), content_type="text/event-stream")
    return web.json_response(written)


def _refuse(api: ChatApi, rollout: Rollout, cause: str) -> web.Response:
    rollout.refusal = rollout.refusal or cause
    return _error(api, f"Winnow cannot take this request: {cause}")


def _error(api: ChatApi, message: str, status: int = 400) -> web.Response:
    return web.json_response(api.error(message, status), status=status)


async def _list_models(request: web.Request) -> web.Response:
    model = {"id": MODEL_NAME, "object": "model", "type": "model", "created": 0, "owned_by": "winnow"}
    return web.json_response({"object": "list", "data": [model], "has_more": False})


async def _read_object(request: web.Request) -> Json:
    """Returns the request's JSON object, or an empty one if its body is anything else."""
    try:
        body = json.loads(await request.read())
    except (ValueError, RecursionError):
        return {}
    return body if isinstance(body, dict) else {}
