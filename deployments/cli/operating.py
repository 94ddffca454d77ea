"""The commands `winnow up`, `winnow deploy` and `winnow deliver`."""

import os
import shlex
import signal
import sys
import time
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Annotated, Literal

import typer

from deployments.cli.arguments import Json
from deployments.cli.output import show, warn
from rl_core.errors import BadInput, RunFailed

Project = Annotated[
    str | None,
    typer.Option(metavar="DIR|GIT_URL", help="The folder or git repository that holds recipes, data and reward code."),
]
Suite = Annotated[str | None, typer.Option(metavar="FILE", help="The suite that the nightly deployment runs.")]
Cron = Annotated[str | None, typer.Option(help="The nightly's cron schedule, in UTC. The default is 02:00 every day.")]
OnGpu = Annotated[bool, typer.Option("--nightly-on-gpu", help="Schedule nightly/gpu instead of nightly/cpu.")]
Notify = Annotated[
    str | None,
    typer.Option(metavar="TYPE/NAME", help="A Prefect block to notify if a nightly fails, crashes or never starts."),
]
EnginePools = Annotated[
    list[str] | None,
    typer.Option("--engine-pool", metavar="NAME", help="A further GPU pool, for engines. May be given several times."),
]
_EXAMPLE_COMMAND = (
    "prefect deployment run grpo/cpu -p recipe=smoke -p 'overrides=[\"grpo.overlong_filtering=true\"]' --watch"
)


def up(
    prefect_port: Annotated[int, typer.Option(help="The Prefect server's port. 0 picks a free port.")] = 4200,
    mlflow_port: Annotated[int, typer.Option(help="The MLflow server's port. 0 picks a free port.")] = 5000,
    project: Project = ".",
    suite: Suite = None,
    cron: Cron = None,
    nightly_on_gpu: OnGpu = False,
    notify: Notify = None,
    engine_pools: EnginePools = None,
    as_json: Json = False,
) -> None:
    """Start Prefect, MLflow and workers on this machine, until Ctrl-C.

    Example: winnow up --prefect-port 4300
    """
    from deployments.cli.display import quiet
    from deployments.nightly_schedule import Nightly
    from deployments.register import Site, locate_project
    from deployments.stack import local_stack
    from rl_core.system.machine import home, program

    nightly = Nightly(suite, cron, nightly_on_gpu, notify)
    site = Site(home(), locate_project(project), engine_pools=engine_pools or (), nightly=nightly)
    site.check()
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job starts with it ignored
    with suppress(KeyboardInterrupt), ExitStack() as running:
        with quiet():
            stack = running.enter_context(local_stack(site, prefect_port, mlflow_port))
        api = stack.prefect.url
        variables = stack.prefect.environment()
        command = _EXAMPLE_COMMAND.replace("prefect", shlex.quote(program("prefect")), 1)
        lines = [
            f"Prefect: {api.removesuffix('/api')} (its password is PREFECT_API_AUTH_STRING, below)",
            f"MLflow:  {stack.runs_page()}",
            "In another terminal, try:",
            *(f"export {name}={shlex.quote(value)}" for name, value in variables.items()),
            command,
            "Ctrl-C stops all of it.",
        ]
        result = {"prefect_api_url": api, "mlflow_url": stack.mlflow_url, "deployments": stack.deployments}
        show(as_json, result | {"env": variables}, lines)
        sys.stdout.flush()
        while True:
            stack.monitor.check()
            time.sleep(1)


def deploy(
    project: Project = None,
    pool_type: Annotated[
        Literal["process", "docker", "kubernetes"], typer.Option(help="The type of the GPU work pools.")
    ] = "process",
    image: Annotated[str | None, typer.Option(help="The container image for Docker and Kubernetes pools.")] = None,
    volume_claim: Annotated[
        str | None, typer.Option(help="The volume claim that Kubernetes pools mount at WINNOW_HOME.")
    ] = None,
    secret: Annotated[
        str | None, typer.Option(help="The Kubernetes Secret that pods take variables from. The default is winnow.")
    ] = None,
    engine_pools: EnginePools = None,
    suite: Suite = None,
    cron: Cron = None,
    nightly_on_gpu: OnGpu = False,
    notify: Notify = None,
    as_json: Json = False,
) -> None:
    """Register pools, deployments and automations on the server at PREFECT_API_URL.

    WINNOW_HOME must be the absolute path at which every worker has the shared folder.

    Example: WINNOW_HOME=/shared/winnow winnow deploy --project /shared/project --suite suite.yaml
    """
    from deployments.cli.display import quiet
    from deployments.nightly_schedule import Nightly
    from deployments.prefect_server import find_api, using_api
    from deployments.register import Site, locate_project, register
    from deployments.work_pools import CPU_POOL, GPU_POOL

    home = Path(os.environ.get("WINNOW_HOME", "")).expanduser()
    if not home.is_absolute():
        raise BadInput("Set WINNOW_HOME to an absolute path that lasts, and that is the same on every worker.")
    api = find_api()
    if not api:
        raise BadInput("Set PREFECT_API_URL, or choose a Prefect profile. `winnow up` starts a server of its own.")
    if suite and not project and Path(suite).is_file():
        suite = str(Path(suite).absolute())
    site = Site(
        home=home,
        project=locate_project(project),
        mlflow_uri=os.environ.get("MLFLOW_TRACKING_URI"),
        pool_type=pool_type,
        image=image,
        volume_claim=volume_claim,
        secret=secret,
        engine_pools=engine_pools or (),
        nightly=Nightly(suite, cron, nightly_on_gpu, notify),
    )
    site.check()
    with quiet(Path(os.devnull)), using_api(api):  # WINNOW_HOME need not exist on this machine
        names = register(site)
    pools = [CPU_POOL, GPU_POOL, *site.engine_pools]
    warnings = list(site.warnings())
    warn(warnings)
    lines = [f"Registered {', '.join(names)}.", "Start a worker for each pool, where it has WINNOW_HOME:"]
    lines += [f"  prefect worker start --pool {pool}" for pool in pools]
    lines += ["Then try:", f"  {_EXAMPLE_COMMAND}"]
    show(as_json, {"deployments": names, "pools": pools, "warnings": warnings}, lines)


def deliver(
    run: Annotated[
        str | None,
        typer.Argument(metavar="RUN", help="Send only this run: anew if MLflow deleted it, and to its other trackers."),
    ] = None,
    as_json: Json = False,
) -> None:
    """Send MLflow whatever it missed while it was down, and close the runs whose process died.

    Example: winnow deliver
    """
    from deployments.cli.display import quiet
    from rl_core.store.folder import all_runs, find_run
    from tasks.tracking.delivery import DeletedInMlflow, Delivery, mend_link, send_anew, undelivered
    from tasks.tracking.extras import send_to_extras
    from tasks.tracking.links import link_damage
    from tasks.tracking.mlflow_client import explain_failure, uri_of

    if run:
        folders = [find_run(run)]
        mend_link(folders[0])
        warnings = []
    else:
        folders = [folder for folder, _ in undelivered()]
        warnings = list(filter(None, map(link_damage, all_runs())))
    delivered = []
    problems = []
    with quiet():
        for folder in folders:
            link = folder.mlflow
            if link is None or folder.status == "running":
                raise BadInput(f"The run {folder.path.name} is still going, or has not begun to log.")
            if run:
                problems += send_to_extras(folder)
            try:
                if run:
                    send_anew(folder, uri_of(link))
                else:
                    Delivery(folder, uri_of(link)).send(folder.status)
                delivered.append(folder.path.name)
            except DeletedInMlflow as deleted:  # Whoever deleted it does not miss the rest.
                folder.write_mlflow(link.model_copy(update={"delivered": True}))
                warnings.append(str(deleted))
            except Exception as error:
                problems.append(
                    f"{folder.path.name} is still waiting for {link.tracking_uri}. {explain_failure(error)}"
                )
    warn(warnings)
    if problems:
        raise RunFailed("\n".join([f"{len(delivered)} runs were delivered.", *problems]))
    message = f"Delivered {', '.join(delivered)}." if delivered else "Nothing is waiting."
    show(as_json, {"delivered": delivered, "warnings": warnings}, [message])
