"""Makes a vLLM server refuse every request that lacks a token. vLLM's `--api-key` leaves the weight routes open."""

import hashlib
import hmac
import os
from collections.abc import Awaitable, Callable
from typing import Any

DIGEST_VARIABLE = "WINNOW_VLLM_TOKEN_SHA256"
"""A server that Winnow starts gets only the token's hash, so the token itself is in no file and no environment."""
KEY_VARIABLE = "VLLM_API_KEY"
"""This holds the token of a server that someone else starts."""


def digest(token: bytes) -> str:
    return hashlib.sha256(token).hexdigest()


class RequireToken:
    """ASGI middleware, for `vllm serve --middleware`."""

    def __init__(self, app: Callable[..., Awaitable[None]]) -> None:
        self.app = app
        if os.environ.get(DIGEST_VARIABLE):
            self.expected = os.environ[DIGEST_VARIABLE]
        elif os.environ.get(KEY_VARIABLE):
            self.expected = digest(os.environ[KEY_VARIABLE].encode())
        else:
            raise ValueError(f"Winnow's token check needs {KEY_VARIABLE} in the server's environment.")

    async def __call__(self, scope: dict[str, Any], receive: Any, send: Any) -> None:
        if scope["type"] == "lifespan" or self._admits(scope):
            await self.app(scope, receive, send)
        elif scope["type"] == "websocket":
            await send({"type": "websocket.close"})
        else:
            headers = [(b"content-type", b"application/json"), (b"www-authenticate", b"Bearer")]
            await send({"type": "http.response.start", "status": 401, "headers": headers})
            await send({"type": "http.response.body", "body": b'{"error": "Unauthorized"}'})

    def _admits(self, scope: dict[str, Any]) -> bool:
        authorization = dict(scope["headers"]).get(b"authorization", b"")
        token = authorization.removeprefix(b"Bearer ")
        return hmac.compare_digest(digest(token), self.expected)
