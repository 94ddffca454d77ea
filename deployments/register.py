"""Registers the pools, the deployments in `prefect.yaml` and the automations on a Prefect server."""

import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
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
from prefect.exceptions import ObjectNotFound

from deployments import automations
from deployments.work_pools import CPU_POOL, GPU_POOL, cpu_template, engine_variables, ensure_pool, template
from rl_core.cluster.project import is_git_url
from rl_core.config.secrets import scrub
from rl_core.errors import BadInput
from rl_core.experiments.nightly.suite import load_suite
from tasks.runtime.pools import register_engine
from tasks.tracking.mlflow_client import EXPECTED_SERVER_VARIABLE

DEFINITION = Path(__file__).with_name("prefect.yaml")
_SITE_VARIABLES = ("WINNOW_HOME", "WINNOW_PROJECT", "MLFLOW_TRACKING_URI", EXPECTED_SERVER_VARIABLE)


@dataclass(frozen=True)
class Nightly:
    """The options of the nightly deployment. A suite or a schedule that is None stays as in `prefect.yaml`."""

    suite: str | None = None
    cron: str | None = None
    on_gpu: bool = False
    notify: str | None = None

    @property
    def deployment(self) -> str:
        return "nightly/gpu" if self.on_gpu or self.suite == "gpu" else "nightly/cpu"

    def check(self, project: str | None) -> None:
        """Refuses a bad schedule or suite. A suite in a git project is not checked, because it is not fetched here."""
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
    secret: str | None = None
    engine_pools: Sequence[str] = ()
    nightly: Nightly = field(default_factory=Nightly)

    def check(self) -> None:
        """Refuses options that could not work, or that would publish credentials."""
        self._check_pool_flag("--image", self.image, needed=self.pool_type != "process")
        self._check_pool_flag("--volume-claim", self.volume_claim, needed=self.pool_type == "kubernetes")
        if self.pool_type != "kubernetes":
            self._check_pool_flag("--secret", self.secret, needed=False)
        # `scrub` hides the user name in ssh://git@host too, but that name is no credential.
        if self.project and scrub(self.project).replace("://***@", "://git@") != self.project:
            raise BadInput(
                "--project must hold no credentials. Give the workers a git credential helper or an ssh key."
            )
        self.nightly.check(self.project)

    def _check_pool_flag(self, flag: str, value: str | None, *, needed: bool) -> None:
        if needed and not value:
            raise BadInput(f"A {self.pool_type} pool needs {flag}.")
        if value and not needed:
            raise BadInput(f"A {self.pool_type} pool has no use for {flag}.")

    def environment(self) -> dict[str, str]:
        """Returns the environment variables of a deployment's runs.

        Anyone who can see a deployment can read these, so an MLflow address with a password is only announced.
        """
        variables = {"WINNOW_HOME": str(self.home), "WINNOW_PROJECT": self.project}
        if self.mlflow_uri:
            public = scrub(self.mlflow_uri)
            variables["MLFLOW_TRACKING_URI" if public == self.mlflow_uri else EXPECTED_SERVER_VARIABLE] = public
        return {name: value for name, value in variables.items() if value}

    def warnings(self) -> Iterator[str]:
        if not self.project:
            yield "Without --project, runs can name only bundled recipes and absolute paths."
        if self.mlflow_uri and "MLFLOW_TRACKING_URI" not in self.environment():
            yield "MLFLOW_TRACKING_URI holds credentials, so it was not registered. Set it on the process workers."
            if self.pool_type == "kubernetes":
                yield f"Pods take it from the key MLFLOW_TRACKING_URI of the Secret {self.secret or 'winnow'}."
        elif not self.mlflow_uri:
            yield f"MLFLOW_TRACKING_URI is not set. Unless the workers set it, runs go to a database in {self.home}."


def locate_project(project: str | None) -> str | None:
    """Returns a git URL as it is, and a folder as an absolute path."""
    if project is None or is_git_url(project):
        return project
    folder = Path(project).expanduser()
    if not folder.is_dir():
        raise BadInput(f"--project: {project} is neither a folder nor a git URL.")
    return os.path.abspath(folder)  # noqa: PTH100  (keeps symlinks, which the workers may have too)


def register(site: Site) -> list[str]:
    """Registers the pools, deployments and automations, and returns the deployments' names.

    A repeated call updates only what has changed.
    """
    nightly = site.nightly
    names = []
    with get_client(sync_client=True) as client:
        block = automations.find_block(client, nightly.notify) if nightly.notify else None
        _ensure_pools(client, site)
        definitions, schedule = _read_definitions()
        for definition in definitions:
            flow = resolve_name(definition["entrypoint"])
            name = f"{flow.name}/{definition['name']}"
            names.append(name)
            is_scheduled = name == nightly.deployment
            if is_scheduled:
                definition["schedule"] = schedule | {"cron": nightly.cron or schedule["cron"]}
                definition["parameters"]["suite"] = nightly.suite or definition["parameters"]["suite"]
            deployment = _create_deployment(client, definition, site)
            if block and is_scheduled:
                automations.notify_of_bad_nights(client, deployment, block)
        automations.mark_silent_runs_crashed(client)
    return names


def _ensure_pools(client: SyncPrefectClient, site: Site) -> None:
    defaults = {"home": str(site.home), "image": site.image, "volume_claim": site.volume_claim, "secret": site.secret}
    for pool in (GPU_POOL, *site.engine_pools):
        ensure_pool(client, pool, site.pool_type, template(site.pool_type, defaults), defaults)
        if job_variables := engine_variables(client, pool, template(site.pool_type, defaults)):
            register_engine(client, pool, job_variables)
    ensure_pool(client, CPU_POOL, "process", cpu_template(), {})


def _read_definitions() -> tuple[list[dict[str, Any]], dict[str, Any]]:
    """Returns the deployments in `prefect.yaml` without their schedules, and the file's only schedule."""
    definitions = yaml.safe_load(DEFINITION.read_text())["deployments"]
    schedules = []
    for definition in definitions:
        schedules.extend(definition.pop("schedules", []))
    (schedule,) = schedules
    return definitions, schedule


def _create_deployment(client: SyncPrefectClient, definition: dict[str, Any], site: Site) -> UUID:
    """Creates or updates a deployment. Job variables that were set by hand stay, and so does a pause."""
    flow = resolve_name(definition["entrypoint"])
    earlier = None
    with suppress(ObjectNotFound):
        earlier = client.read_deployment_by_name(f"{flow.name}/{definition['name']}")
    job_variables = earlier.job_variables if earlier else {}
    by_hand = {name: value for name, value in job_variables.get("env", {}).items() if name not in _SITE_VARIABLES}
    schedules = []
    if schedule := definition.get("schedule"):
        cron = CronSchedule(cron=schedule["cron"])
        is_active = all(each.active for each in earlier.schedules) if earlier else True
        schedules.append(DeploymentScheduleCreate(schedule=cron, slug=schedule["slug"], active=is_active))
    return client.create_deployment(
        client.create_flow(flow),
        name=definition["name"],
        description=flow.description.partition("\n")[0],
        entrypoint=definition["entrypoint"],
        pull_steps=[],
        work_pool_name=definition["work_pool"]["name"],
        job_variables=job_variables | {"env": by_hand | site.environment()},
        paused=earlier.paused if earlier else None,
        parameters=definition.get("parameters", {}),
        parameter_openapi_schema=flow.parameters.model_dump_for_openapi(),
        schedules=schedules,
        tags=definition["tags"],
    )
