"""Makes a Gym server refuse every request that lacks the run's token. It runs in Gym's interpreter.

Winnow sends the token as a header. Gym's servers get it as the first part of each other's addresses, because an
agent may hand such an address to a program that sends no header of ours.
"""

import hmac
import os
from collections.abc import Callable
from typing import Any

TOKEN_VARIABLE = "WINNOW_GYM_TOKEN"


class RequireToken:
    """ASGI middleware. The app never sees the token in a path."""

    def __init__(self, app: Any, token: str) -> None:
        self.app = app
        self.header = f"Bearer {token}".encode()
        self.prefix = f"/{token}".encode()

    async def __call__(self, scope: dict[str, Any], receive: Any, send: Any) -> None:
        length = len(self.prefix)
        if scope["type"] == "lifespan":
            await self.app(scope, receive, send)
        elif hmac.compare_digest(scope["raw_path"][:length], self.prefix):
            paths = {"path": scope["path"][length:] or "/", "raw_path": scope["raw_path"][length:] or b"/"}
            await self.app(scope | paths, receive, send)
        elif hmac.compare_digest(dict(scope["headers"]).get(b"authorization", b""), self.header):
            await self.app(scope, receive, send)
        elif scope["type"] == "websocket":
            await send({"type": "websocket.close"})
        else:
            await send({"type": "http.response.start", "status": 401, "headers": []})
            await send({"type": "http.response.body", "body": b"This Gym server needs its run's token."})


def install() -> None:
    """Guards the server that Gym is about to run, and adds the token to the addresses that Gym builds."""
    import uvicorn
    from nemo_gym import server_utils

    token = os.environ[TOKEN_VARIABLE]
    run = uvicorn.run

    def run_guarded(app: Any, **options: Any) -> None:
        run(RequireToken(app, token), **options)

    def with_token(address_of: Callable[..., str]) -> Callable[..., str]:
        return lambda *arguments, **options: f"{address_of(*arguments, **options)}/{token}"

    uvicorn.run = run_guarded
    server_utils.get_server_url = with_token(server_utils.get_server_url)
    server_utils.ServerClient._build_server_base_url = with_token(server_utils.ServerClient._build_server_base_url)
