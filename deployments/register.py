"""Registers the pools, the deployments in `prefect.yaml` and the automations on a Prefect server."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

import yaml
from prefect import get_client
from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.actions import DeploymentUpdate

from deployments import automations
from deployments.nightly_schedule import CPU_NIGHTLY, Nightly, set_up_nightly
from deployments.work_pools import CPU_POOL, GPU_POOL, cpu_template, engine_variables, ensure_pool, template
from rl_core.cluster.project import is_git_url
from rl_core.config.secrets import scrub
from rl_core.errors import BadInput
from tasks.runtime.pools import find_deployment, register_engine
from tasks.tracking.mlflow_client import EXPECTED_SERVER_VARIABLE

DEFINITION = Path(__file__).with_name("prefect.yaml")
_SITE_VARIABLES = ("WINNOW_HOME", "WINNOW_PROJECT", "MLFLOW_TRACKING_URI", EXPECTED_SERVER_VARIABLE)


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

    A repeated call keeps what people have added or changed, except where the site's options say otherwise.
    """
    nightly = site.nightly
    with get_client(sync_client=True) as client:
        block = automations.find_block(client, nightly.notify) if nightly.notify else None
        _ensure_pools(client, site)
        definitions, default_cron = _read_definitions()
        is_first = find_deployment(client, CPU_NIGHTLY) is None
        for name, definition in definitions.items():
            _save_deployment(client, name, definition, site)
        scheduled = set_up_nightly(client, nightly, default_cron, is_first=is_first)
        if block:
            automations.notify_of_bad_nights(client, scheduled, block)
        automations.mark_silent_runs_crashed(client)
    return list(definitions)


def _ensure_pools(client: SyncPrefectClient, site: Site) -> None:
    defaults = {"home": str(site.home), "image": site.image, "volume_claim": site.volume_claim, "secret": site.secret}
    for pool in (GPU_POOL, *site.engine_pools):
        ensure_pool(client, pool, site.pool_type, template(site.pool_type, defaults), defaults)
        if job_variables := engine_variables(client, pool, template(site.pool_type, defaults)):
            register_engine(client, pool, job_variables)
    ensure_pool(client, CPU_POOL, "process", cpu_template(), {})


def _read_definitions() -> tuple[dict[str, dict[str, Any]], str]:
    """Returns the deployments in `prefect.yaml` by their full names, and the cron of the file's only schedule."""
    definitions = {}
    schedules = []
    for definition in yaml.safe_load(DEFINITION.read_text())["deployments"]:
        flow = resolve_name(definition["entrypoint"])
        definitions[f"{flow.name}/{definition['name']}"] = definition
        schedules.extend(definition.get("schedules", []))
    (schedule,) = schedules
    return definitions, schedule["cron"]


def _save_deployment(client: SyncPrefectClient, name: str, definition: dict[str, Any], site: Site) -> None:
    """Creates a deployment, or updates what Winnow owns of it. Creating it again would reset all the rest."""
    flow = resolve_name(definition["entrypoint"])
    pool = definition["work_pool"]["name"]
    parameters = definition.get("parameters", {})
    fields = {
        "description": flow.description.partition("\n")[0],
        "entrypoint": definition["entrypoint"],
        "parameter_openapi_schema": flow.parameters.model_dump_for_openapi(),
    }
    earlier = find_deployment(client, name)
    if earlier is None:
        client.create_deployment(
            client.create_flow(flow),
            name=definition["name"],
            pull_steps=[],
            work_pool_name=pool,
            job_variables={"env": site.environment()},
            parameters=parameters,
            tags=definition["tags"],
            **fields,
        )
        return
    variables = earlier.job_variables.get("env", {})
    by_hand = {variable: value for variable, value in variables.items() if variable not in _SITE_VARIABLES}
    fields["job_variables"] = earlier.job_variables | {"env": by_hand | site.environment()}
    fields["tags"] = sorted({*earlier.tags, *definition["tags"]})
    if not parameters.keys() <= earlier.parameters.keys():
        fields["parameters"] = parameters | earlier.parameters
    is_on_teams_pool = earlier.work_pool_name not in (None, CPU_POOL, GPU_POOL)
    if earlier.work_pool_name != pool and not is_on_teams_pool:  # Naming the pool also resets the queue.
        fields["work_pool_name"] = pool
    client.update_deployment(earlier.id, DeploymentUpdate(**fields))
