"""Runs an engine's job as a child run on a work pool, which the flow watches and always cancels."""

import logging
import time
import uuid
from pathlib import Path

import httpx
from prefect import get_client
from prefect.deployments import run_deployment
from prefect.exceptions import ObjectNotFound
from prefect.states import Cancelled, Cancelling

from rl_core.cluster.jobs import Job, Launcher
from rl_core.cluster.lease import Lease
from rl_core.config.policy import Cluster
from rl_core.errors import BadInput, RunFailed, nearest
from rl_core.system.machine import home

ENGINE_FLOW = "engine"
TAG = "winnow"
"""On every deployment, so that automations can tell Winnow's runs from others."""
_POLL_SECONDS = 2


def pool_launcher(cluster: Cluster) -> Launcher:
    pools = {"trainer": cluster.trainer_pool, "generator": cluster.generator_pool}

    def launch(job: Job, file: Path, log: Path) -> "PoolJob | None":
        pool = pools[job.role]
        return PoolJob(job, file, log, pool) if pool else None

    return launch


class PoolJob:
    def __init__(self, job: Job, file: Path, log: Path, pool: str) -> None:
        self.name, self._checked = f"{job.name} on the pool {pool}", 0.0
        deployment = _register(pool, f"cluster.{job.role}_pool")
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

    def check(self) -> None:
        """Prefect does not raise when a child run fails, so its state is read here."""
        if time.monotonic() - self._checked < _POLL_SECONDS:
            return
        self._checked = time.monotonic()
        try:
            with get_client(sync_client=True) as client:
                state = client.read_flow_run(self.id).state
        except httpx.HTTPError:  # an outage of Prefect's is not the engine's death
            return
        if state and (state.is_final() or state.is_cancelling()):
            raise RunFailed(f"{self.name} is {state.name}. {state.message or ''}".strip())

    def stop(self) -> None:
        """The released lease ends the job even if Prefect cannot be told."""
        try:
            with get_client(sync_client=True) as client:
                run = client.read_flow_run(self.id)
                if run.state and not run.state.is_final():
                    ending = Cancelled if run.state.is_scheduled() else Cancelling
                    client.set_flow_run_state(self.id, ending(message="Its parent has ended."))
        except (httpx.HTTPError, ObjectNotFound):
            logging.getLogger(__name__).warning("Could not cancel %s.", self.name, exc_info=True)
        finally:
            self.lease.release()


def _register(pool: str, key: str) -> uuid.UUID:
    """A deployment belongs to one pool, so each pool that a recipe names gets its own."""
    with get_client(sync_client=True) as client:
        if pool not in (pools := [known.name for known in client.read_work_pools()]):
            raise BadInput(f"{key}: the Prefect server has no work pool {pool}.{nearest(pool, pools)}")
        return client.create_deployment(
            client.create_flow_from_name(ENGINE_FLOW),
            name=pool,
            work_pool_name=pool,
            entrypoint="flows.engine.engine",
            pull_steps=[],
            tags=[TAG],
            enforce_parameter_schema=False,
            description="Hosts a vLLM server or a trainer node for a run. The run starts it; do not run it by hand.",
        )
