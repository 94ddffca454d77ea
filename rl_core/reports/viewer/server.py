"""Serves the page on loopback. Only a request that has the token gets anything of the run."""

import math
import secrets
import socket
from collections.abc import Mapping
from dataclasses import is_dataclass
from pathlib import Path
from typing import Any

import uvicorn
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import FileResponse, JSONResponse, Response
from starlette.routing import Mount, Route
from starlette.staticfiles import StaticFiles

from rl_core.config.base import validate
from rl_core.errors import BadInput, WinnowError, describe
from rl_core.reports.formatting import printable
from rl_core.reports.viewer import DEFAULT_PORT
from rl_core.reports.viewer.api import Api

_STATIC = Path(__file__).with_name("static")
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src data:; base-uri 'none'; frame-ancestors 'none'",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}


class Viewer:
    """Listens from the moment it is made, and answers while `serve` runs."""

    def __init__(self, api: Api, port: int | None = None) -> None:
        """Without a port, it takes the default one if that is free, and otherwise any."""
        self._api = api
        self._token = secrets.token_urlsafe(24)
        self._socket = _listen(port)
        self.url = f"http://127.0.0.1:{self._socket.getsockname()[1]}/?token={self._token}"
        routes = [
            Route("/", self._page),
            Route("/api/{name}", self._answer),
            Mount("/static", StaticFiles(directory=_STATIC)),
        ]
        config = uvicorn.Config(
            Starlette(routes=routes),
            headers=list(_HEADERS.items()),
            log_level="error",
            lifespan="off",
            ws="none",
            timeout_graceful_shutdown=1,
        )
        self._server = uvicorn.Server(config)

    def serve(self) -> None:
        """Answers until Ctrl-C, or until another thread calls `stop`."""
        with self._socket:
            self._server.run([self._socket])

    def stop(self) -> None:
        self._server.should_exit = True

    def _has_token(self, request: Request) -> bool:
        given = request.query_params.get("token") or request.headers.get("Authorization", "").removeprefix("Bearer ")
        return secrets.compare_digest(given.encode(errors="replace"), self._token.encode())

    def _page(self, request: Request) -> Response:
        """The page holds nothing of the run. Without a token it is sent too, because the browser may have kept one."""
        return FileResponse(_STATIC / "index.html", 200 if self._has_token(request) else 401)

    def _answer(self, request: Request) -> Response:
        if not self._has_token(request):
            return JSONResponse({"error": "Open the address that `winnow view` printed, with its token."}, 401)
        if request.path_params["name"] not in self._api.routes:
            return JSONResponse({"error": "There is no such route."}, 404)
        parameters, answer = self._api.routes[request.path_params["name"]]
        try:
            return JSONResponse(_shown(answer(validate(parameters, dict(request.query_params)))))
        except WinnowError as error:
            return JSONResponse({"error": printable(str(error))}, 400)
        except OSError as error:  # A resume may move a file away.
            return JSONResponse({"error": printable(describe(error))}, 503)


def _listen(port: int | None) -> socket.socket:
    try:
        return socket.create_server(("127.0.0.1", DEFAULT_PORT if port is None else port))
    except OSError as error:
        if port is None:
            return _listen(0)
        raise BadInput(f"Cannot listen on port {port}: {error.strerror}. --port 0 picks a free one.") from None


def _shown(value: Any) -> Any:
    """Converts a value to types that JSON has. Control characters become escapes, and NaN and infinity become text."""
    if is_dataclass(value):
        return _shown(vars(value))
    if isinstance(value, Mapping):
        return {printable(str(key)): _shown(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_shown(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)
    return printable(value) if isinstance(value, str) else value
