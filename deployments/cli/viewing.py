"""The command `winnow view`."""

import signal
from contextlib import suppress
from typing import Annotated

import typer

from deployments.cli.arguments import Json, Run
from deployments.cli.output import show
from rl_core.reports.viewer import DEFAULT_PORT


def view(
    run: Run,
    port: Annotated[
        int | None,
        typer.Option(min=0, max=65535, help=f"The default is {DEFAULT_PORT} if it is free. 0 picks a free port."),
    ] = None,
    as_json: Json = False,
) -> None:
    """Serve a page on this machine for reading a run's replies, until Ctrl-C. It follows a run that is still going.

    Example: winnow view latest
    """
    from rl_core.reports.viewer.api import Api
    from rl_core.reports.viewer.server import Viewer
    from tasks.tracking.links import readable_link
    from tasks.tracking.lookup import locate_run
    from tasks.tracking.mlflow_client import how_to_open

    folder = locate_run(run)

    def mlflow() -> str | None:
        link = readable_link(folder)
        return how_to_open(link) if link else None

    viewer = Viewer(Api(folder, mlflow), port)
    for stopping in (signal.SIGINT, signal.SIGTERM):  # A shell's background job starts with the first ignored.
        signal.signal(stopping, signal.default_int_handler)
    with suppress(KeyboardInterrupt):
        show(as_json, {"run_id": folder.manifest.run_id, "url": viewer.url}, [viewer.url, "Ctrl-C stops it."])
        viewer.serve()
