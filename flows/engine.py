"""Hosts a vLLM server or a node of the trainer on a work pool, for as long as the run that asked for it lives."""

import time
from contextlib import closing
from pathlib import Path

from prefect import flow

from rl_core.cluster.children import Child, ProcessMonitor
from rl_core.cluster.jobs import job_command
from rl_core.cluster.lease import LeaseMonitor
from rl_core.errors import BadInput
from tasks.runtime.host import prepare_host
from tasks.runtime.pools import ENGINE_FLOW


@flow(name=ENGINE_FLOW, persist_result=False)
def engine(job: str, log: str, lease: str) -> None:
    """Runs an engine's job until the parent run gives up its lease.

    Args:
        job: The file in the run's folder that describes the job.
        log: The file in the run's folder that receives the job's output.
        lease: The file in the run's folder by which the parent run shows that it is alive.
    """
    if not Path(log).parent.is_dir():
        raise BadInput(f"{Path(log).parent} is not on this host. Every pool must mount WINNOW_HOME at the same path.")
    prepare_host(allow_cpu=True)
    parent_lease = LeaseMonitor(Path(lease))
    with closing(ProcessMonitor()) as monitor:
        if parent_lease.held():
            monitor.add(Child(Path(job).stem, job_command(Path(job)), Path(log)))
        while parent_lease.held():
            monitor.check()
            time.sleep(0.5)
