"""Registers the pools, the deployments in `prefect.yaml` and the automations on a Prefect server."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from pkgutil import resolve_name
from typing import Any
from uuid import UUID

import yaml
from prefect import get_client
from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.actions import DeploymentScheduleCreate
from prefect.client.schemas.schedules import CronSchedule

from deployments import automations
from deployments.work_pools import CPU_POOL, GPU_POOL, cpu_template, ensure_pool, template
from rl_core.cluster.project import is_git_url
from rl_core.config.secrets import scrub
from rl_core.errors import BadInput
from rl_core.experiments.nightly.suite import load_suite

DEFINITION = Path(__file__).with_name("prefect.yaml")


@dataclass(frozen=True)
class Nightly:
    """What is null stays as in `prefect.yaml`."""

    suite: str | None = None
    cron: str | None = None
    on_gpu: bool = False
    notify: str | None = None

    @property
    def deployment(self) -> str:
        return "nightly/gpu" if self.on_gpu or self.suite == "gpu" else "nightly/cpu"

    def check(self, project: str | None) -> None:
        if self.cron:
            try:
                CronSchedule(cron=self.cron)
            except ValueError:
                raise BadInput(f"--cron: {self.cron!r} is not a cron schedule, such as '0 2 * * *'.") from None
        if self.suite and not (project and is_git_url(project)):
            load_suite(self.suite, project=Path(project or "."))


@dataclass(frozen=True)
class Site:
    """Where and how a team runs Winnow."""

    home: Path
    project: str | None = None
    mlflow_uri: str | None = None
    pool_type: str = "process"
    image: str | None = None
    volume_claim: str | None = None
    engine_pools: Sequence[str] = ()
    nightly: Nightly = field(default_factory=Nightly)

    def check(self) -> None:
        needed = {"--image": self.pool_type != "process", "--volume-claim": self.pool_type == "kubernetes"}
        for (flag, is_needed), given in zip(needed.items(), (self.image, self.volume_claim), strict=True):
            if is_needed != bool(given):
                raise BadInput(f"A {self.pool_type} pool {'needs' if is_needed else 'has no use for'} {flag}.")
        if self.project and scrub(self.project).replace("://***@", "://git@") != self.project:
            raise BadInput(
                "--project must hold no credentials. Give the workers a git credential helper or an ssh key."
            )
        self.nightly.check(self.project)

    def environment(self) -> dict[str, str]:
        """An address with a password stays out: anyone who can see a deployment can read this."""
        variables = {"WINNOW_HOME": str(self.home), "WINNOW_PROJECT": self.project}
        if self.mlflow_uri and scrub(self.mlflow_uri) == self.mlflow_uri:
            variables["MLFLOW_TRACKING_URI"] = self.mlflow_uri
        return {name: value for name, value in variables.items() if value}

    def warnings(self) -> Iterator[str]:
        if not self.project:
            yield "Without --project, runs can name only bundled recipes and absolute paths."
        if self.mlflow_uri and "MLFLOW_TRACKING_URI" not in self.environment():
            yield "MLFLOW_TRACKING_URI holds credentials, so it was not registered. Set it on the workers."
        elif not self.mlflow_uri:
            yield f"MLFLOW_TRACKING_URI is not set. Unless the workers set it, runs go to a database in {self.home}."


def locate_project(project: str | None) -> str | None:
    if project is None or is_git_url(project):
        return project
    if not (folder := Path(project).expanduser()).is_dir():
        raise BadInput(f"--project: {project} is neither a folder nor a git URL.")
    return os.path.abspath(folder)  # noqa: PTH100  (a link may be what the workers have too)


def register(site: Site) -> list[str]:
    """Returns the deployments' names. Doing it again changes only what has changed."""
    names, nightly = [], site.nightly
    with get_client(sync_client=True) as client:
        block = automations.find_block(client, nightly.notify) if nightly.notify else None
        defaults = {"home": str(site.home), "image": site.image, "volume_claim": site.volume_claim}
        for pool in (GPU_POOL, *site.engine_pools):
            ensure_pool(client, pool, site.pool_type, template(site.pool_type, defaults), defaults)
        ensure_pool(client, CPU_POOL, "process", cpu_template(), {})

        definitions = yaml.safe_load(DEFINITION.read_text())["deployments"]
        (schedule,) = [s for definition in definitions for s in definition.pop("schedules", [])]
        for definition in definitions:
            names.append(f"{resolve_name(definition['entrypoint']).name}/{definition['name']}")
            if names[-1] == nightly.deployment:
                definition["schedule"] = schedule | {"cron": nightly.cron or schedule["cron"]}
                definition["parameters"] = {"suite": nightly.suite or definition["parameters"]["suite"]}
            deployment = _create(client, definition, site)
            if block and names[-1] == nightly.deployment:
                automations.notify_of_bad_nights(client, deployment, block)
        automations.mark_silent_runs_crashed(client)
    return names


def _create(client: SyncPrefectClient, definition: dict[str, Any], site: Site) -> UUID:
    flow, schedule = resolve_name(definition["entrypoint"]), definition.get("schedule")
    schedules = [
        DeploymentScheduleCreate(schedule=CronSchedule(cron=s["cron"]), slug=s["slug"]) for s in [schedule] if s
    ]
    return client.create_deployment(
        client.create_flow(flow),
        name=definition["name"],
        description=flow.description.partition("\n")[0],
        entrypoint=definition["entrypoint"],
        pull_steps=[],
        work_pool_name=definition["work_pool"]["name"],
        job_variables={"env": site.environment()},
        parameters=definition.get("parameters", {}),
        parameter_openapi_schema=flow.parameters.model_dump_for_openapi(),
        schedules=schedules,
        tags=definition["tags"],
    )
