"""Applies the nightly's flags to its two deployments. Winnow owns one schedule, and leaves all others alone."""

from dataclasses import dataclass
from pathlib import Path
from uuid import UUID

from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.actions import DeploymentScheduleCreate, DeploymentUpdate
from prefect.client.schemas.objects import DeploymentSchedule
from prefect.client.schemas.responses import DeploymentResponse
from prefect.client.schemas.schedules import CronSchedule

from rl_core.cluster.project import is_git_url
from rl_core.errors import BadInput
from rl_core.experiments.nightly.suite import load_suite

CPU_NIGHTLY = "nightly/cpu"
GPU_NIGHTLY = "nightly/gpu"
_SLUG = "nightly"


@dataclass(frozen=True)
class Nightly:
    """The options of the nightly deployment. A suite or a schedule that is None stays as it is."""

    suite: str | None = None
    cron: str | None = None
    on_gpu: bool = False
    notify: str | None = None

    @property
    def deployment(self) -> str | None:
        """The deployment that the options choose, if they choose one."""
        if self.on_gpu or self.suite == "gpu":
            return GPU_NIGHTLY
        return CPU_NIGHTLY if self.suite else None

    def check(self, project: str | None) -> None:
        """Refuses a bad schedule or suite. A suite in a git project is not checked, because it is not fetched here."""
        if self.cron:
            try:
                CronSchedule(cron=self.cron)
            except ValueError:
                raise BadInput(f"--cron: {self.cron!r} is not a cron schedule, such as '0 2 * * *'.") from None
        if self.suite and not (project and is_git_url(project)):
            load_suite(self.suite, project=Path(project or "."))


def set_up_nightly(client: SyncPrefectClient, nightly: Nightly, default_cron: str, *, is_first: bool) -> UUID:
    """Gives one nightly deployment the suite and the schedule, and returns its id.

    A schedule that somebody has deleted comes back only if an option asks for one.
    """
    deployments = {name: client.read_deployment_by_name(name) for name in (CPU_NIGHTLY, GPU_NIGHTLY)}
    holder_name = GPU_NIGHTLY if _own_schedule(deployments[GPU_NIGHTLY]) else CPU_NIGHTLY
    holder = deployments[holder_name]
    chosen = deployments[nightly.deployment or holder_name]
    if nightly.suite:
        client.update_deployment(chosen.id, DeploymentUpdate(parameters=chosen.parameters | {"suite": nightly.suite}))
    if not (is_first or nightly.cron or nightly.deployment):
        return chosen.id

    wanted = DeploymentScheduleCreate(schedule=CronSchedule(cron=default_cron), slug=_SLUG)
    if earlier := _own_schedule(holder):
        kept = {"schedule": earlier.schedule, "active": earlier.active, "parameters": earlier.parameters}
        wanted = wanted.model_copy(update=kept)
    if nightly.cron:
        wanted = wanted.model_copy(update={"schedule": CronSchedule(cron=nightly.cron)})
    for deployment in deployments.values():
        if schedule := _own_schedule(deployment):
            client.delete_deployment_schedule(deployment.id, schedule.id)
    # The client's own method can give a schedule neither a slug nor parameters.
    body = [wanted.model_dump(mode="json", exclude_unset=True)]
    client.request("POST", "/deployments/{id}/schedules", path_params={"id": chosen.id}, json=body)
    return chosen.id


def _own_schedule(deployment: DeploymentResponse) -> DeploymentSchedule | None:
    return next((schedule for schedule in deployment.schedules if schedule.slug == _SLUG), None)
