"""The MLflow server of `winnow up`: `python -m deployments.mlflow_server PORT`.

It has no password. So it listens only on loopback, answers no other site's page, and runs no code.
`mlflow server` would let any local caller run shell commands through its assistant.
"""

import os
import re
import sys

import uvicorn
from starlette.datastructures import Headers
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from tasks.tracking.mlflow_client import embedded_folder, embedded_uri

_LOOPBACK = re.compile(r"(127\.0\.0\.1|localhost|\[::1\])(:\d+)?")  # An ssh tunnel may have another port.
_ASSISTANT = re.compile(r"/(ajax-)?api/[\d.]+/mlflow/assistant")


class OnlyTracking:
    """ASGI middleware that refuses other hosts, other origins and MLflow's assistant."""

    def __init__(self, app: ASGIApp) -> None:
        self.app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal = None if scope["type"] == "lifespan" else _refusal(scope)
        answer = PlainTextResponse(refusal, 403) if refusal else self.app
        await answer(scope, receive, send)


def _refusal(scope: Scope) -> str | None:
    headers = Headers(scope=scope)
    host = headers.get("host", "")
    own_origin = f"http://{host}"
    if not _LOOPBACK.fullmatch(host):
        return "This server answers only as 127.0.0.1 or localhost."
    if headers.get("origin", own_origin) != own_origin:
        return "This server answers only its own pages."
    if _ASSISTANT.match(scope["path"]):
        return "MLflow's assistant is off, because it runs commands and this server has no password."
    return None


def serve(port: int) -> None:
    # MLflow's app reads these as it is imported. `mlflow server` passes its flags on in the same way.
    os.environ |= {
        "_MLFLOW_SERVER_FILE_STORE": embedded_uri(),
        "_MLFLOW_SERVER_REGISTRY_STORE": embedded_uri(),
        "_MLFLOW_SERVER_ARTIFACT_ROOT": (embedded_folder() / "artifacts").as_uri(),
        "_MLFLOW_SGI_NAME": "uvicorn",
        "MLFLOW_ENABLE_AI_GATEWAY": "false",
        "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
    }
    from mlflow.server.fastapi_app import app

    uvicorn.run(OnlyTracking(app), host="127.0.0.1", port=port, log_level="warning")


if __name__ == "__main__":
    serve(int(sys.argv[1]))
