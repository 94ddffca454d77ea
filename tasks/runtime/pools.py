"""Runs engines, rehearsals and training as child runs on work pools. The parent monitors and cancels them."""

import logging
import os
import re
import threading
import time
import uuid
from collections.abc import Mapping, Sequence
from contextvars import copy_context
from pathlib import Path
from typing import Any

import httpx
from prefect import get_client
from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.actions import DeploymentUpdate
from prefect.client.schemas.responses import DeploymentResponse
from prefect.deployments import run_deployment
from prefect.exceptions import ObjectNotFound
from prefect.states import Cancelled, Cancelling

from rl_core.cluster.jobs import Job, Launcher
from rl_core.cluster.lease import Lease
from rl_core.config.cluster import Cluster
from rl_core.config.secrets import redact
from rl_core.errors import BadInput, RunFailed, nearest
from rl_core.system.machine import home

ENGINE_FLOW = "engine"
TAG = "winnow"
"""The tag on every deployment, so that automations can tell Winnow's runs from others."""
HEARTBEAT_SECONDS = 30
"""A run with that tag must send heartbeats this often, or it is marked as crashed. Prefect's default is 180."""
_POLL_SECONDS = 2
_REQUEST_SECONDS = 10


def pool_launcher(cluster: Cluster) -> Launcher:
    """Returns a launcher that starts a job on the pool for its role. The launcher returns None if there is none."""
    pools = {"trainer": cluster.trainer_pool, "generator": cluster.generator_pool}

    def launch(job: Job, file: Path, log: Path) -> "PoolJob | None":
        pool = pools[job.role]
        return PoolJob(job, file, log, pool) if pool else None

    return launch


class PoolJob:
    """An engine's job that runs as a child flow run on a work pool."""

    def __init__(self, job: Job, file: Path, log: Path, pool: str) -> None:
        self.name = f"{job.name} on the pool {pool}"
        self._ending: str | None = None
        self._stopped = threading.Event()
        deployment = _engine_deployment(pool, f"cluster.{job.role}_pool")
        self.lease = Lease(file.with_suffix(f".lease-{uuid.uuid4().hex[:8]}"))
        try:
            self.id = run_deployment(  # type: ignore[union-attr]
                deployment,
                parameters={"job": str(file), "log": str(log), "lease": str(self.lease.path)},
                job_variables={"gpus": len(job.gpus), "env": {"WINNOW_HOME": str(home())}},
                flow_run_name=f"{job.name}-{file.parents[1].name}",
                timeout=0,
                _sync=True,  # type: ignore[call-arg]
            ).id
        except BaseException:
            self.lease.release()
            raise
        threading.Thread(target=copy_context().run, args=[self._watch], daemon=True).start()

    def check(self) -> None:
        """Raises if the child run has ended or is being cancelled. Prefect itself raises nothing when a child fails."""
        if self._ending:
            raise RunFailed(f"{self.name} {self._ending}")

    def stop(self) -> None:
        """Cancels the child run and releases its lease. The release ends the job even if Prefect is unreachable."""
        self._stopped.set()
        try:
            cancel_flow_run(self.id)
        finally:
            self.lease.release()

    def _watch(self) -> None:
        """Polls until the child run ends. This has a thread, because in an outage one request can take a minute."""
        with _own_client() as client:
            while not (self._ending or self._stopped.wait(_POLL_SECONDS)):
                self._ending = _ending_of(client, self.id)


def _ending_of(client: SyncPrefectClient, flow_run_id: uuid.UUID) -> str | None:
    """Says how a flow run has ended, if it is known to have."""
    try:
        state = client.read_flow_run(flow_run_id).state
    except ObjectNotFound:
        return "was deleted from Prefect."
    except (httpx.HTTPError, ValueError):  # The engine may run on while Prefect is unreachable, or a gateway answers.
        return None
    if state and (state.is_final() or state.is_cancelling()):
        return f"is {state.name}. {state.message or ''}".strip()
    return None


def _own_client() -> SyncPrefectClient:
    """Returns a new client. The flow's has reached Prefect before, so it would retry a refused connection for 62 s."""
    return get_client(httpx_settings={"timeout": _REQUEST_SECONDS}, sync_client=True)


def submit_run(
    deployment: str, parameters: dict[str, Any], job_variables: Mapping[str, Any] | None, **options: Any
) -> uuid.UUID:
    """Submits a run to a deployment, and returns its id without waiting. `options` are those of `run_deployment`."""
    variables = dict(job_variables or {})
    variables["env"] = _winnow_variables() | variables.get("env", {})
    try:
        flow_run: Any = run_deployment(
            deployment,
            parameters=parameters,
            job_variables=variables,
            timeout=0,
            _sync=True,  # type: ignore[call-arg]
            **options,
        )
    except ObjectNotFound:
        raise _no_such_deployment(deployment) from None
    return uuid.UUID(str(flow_run.id))


def require_deployment(deployment: str) -> None:
    try:
        with get_client(sync_client=True) as client:
            client.read_deployment_by_name(deployment)
    except (ObjectNotFound, ValueError):
        raise _no_such_deployment(deployment) from None


def _no_such_deployment(deployment: str) -> BadInput:
    return BadInput(f"The Prefect server has no deployment {deployment}.")


def _winnow_variables() -> dict[str, str]:
    """A child run gets this run's folders and settings, but no credential, because job variables are public."""
    own = {name: value for name, value in os.environ.items() if re.fullmatch(r"WINNOW_(HOME|PROJECT|\w+__\w+)", name)}
    return {name: value for name, value in own.items() if redact(value, name) == value}


def await_rehearsal(recipe: str | None, overrides: Sequence[str]) -> None:
    """Rehearses a recipe on the CPU pool, and raises with the cause unless that passes."""
    if recipe is None:
        raise BadInput("`rehearse` needs the recipe to be named.")
    parameters = {"recipe": recipe, "overrides": list(overrides)}
    flow_run_id = submit_run("rehearse/cpu", parameters, job_variables=None)
    try:
        with get_client(sync_client=True) as client:
            state = None
            while not (state and state.is_final()):
                time.sleep(_POLL_SECONDS)
                state = client.read_flow_run(flow_run_id).state
    finally:
        cancel_flow_run(flow_run_id)
    if not state.is_completed():
        raise RunFailed(f"The rehearsal is {state.name}, so no GPU was claimed. {state.message}")


def cancel_flow_run(flow_run_id: uuid.UUID) -> None:
    """Cancels a child run that has not ended. A failure to do so is only logged."""
    try:
        with _own_client() as client:
            run = client.read_flow_run(flow_run_id)
            if run.state and not run.state.is_final():
                new_state = Cancelled if run.state.is_scheduled() else Cancelling
                client.set_flow_run_state(flow_run_id, new_state(message="Its parent has ended."))
    except (httpx.HTTPError, ObjectNotFound):
        logging.getLogger(__name__).warning("Could not cancel the flow run %s.", flow_run_id, exc_info=True)


def _engine_deployment(pool: str, key: str) -> uuid.UUID:
    """Returns the engine flow's deployment on a pool, and registers it if `winnow deploy` has not.

    `key` is the setting that named the pool, for the error message.
    """
    with get_client(sync_client=True) as client:
        pools = [known.name for known in client.read_work_pools()]
        if pool not in pools:
            raise BadInput(f"{key}: the Prefect server has no work pool {pool}.{nearest(pool, pools)}")
        return register_engine(client, pool, {})


def find_deployment(client: SyncPrefectClient, name: str) -> DeploymentResponse | None:
    try:
        return client.read_deployment_by_name(name)
    except ObjectNotFound:
        return None


def register_engine(client: SyncPrefectClient, pool: str, job_variables: Mapping[str, Any]) -> uuid.UUID:
    """A deployment belongs to one pool, so each pool gets its own. One that exists only gains these job variables."""
    earlier = find_deployment(client, f"{ENGINE_FLOW}/{pool}")
    if earlier and earlier.work_pool_name == pool:
        if job_variables:
            merged = earlier.job_variables | dict(job_variables)
            client.update_deployment(earlier.id, DeploymentUpdate(job_variables=merged))
        return earlier.id
    return client.create_deployment(
        client.create_flow_from_name(ENGINE_FLOW),
        name=pool,
        work_pool_name=pool,
        entrypoint="flows.engine.engine",
        pull_steps=[],
        tags=[TAG],
        job_variables=dict(job_variables),
        enforce_parameter_schema=False,
        description="Hosts a vLLM server or a trainer node for a run. The run starts it; do not run it by hand.",
    )
