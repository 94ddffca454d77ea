"""Hosts a vLLM server or a node of the trainer on a work pool, for as long as the run that asked for it lives."""

import time
from contextlib import AbstractContextManager, closing, nullcontext
from pathlib import Path

from prefect import flow

from rl_core.cluster.children import Child, ProcessMonitor
from rl_core.cluster.jobs import job_command, read_job
from rl_core.cluster.lease import LeaseMonitor
from rl_core.errors import BadInput
from tasks.runtime.host import prepare_host
from tasks.runtime.interruption import PREEMPTED_FILE, expecting_warning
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
    with closing(ProcessMonitor()) as monitor, _passing_on_warning(Path(job)):
        if parent_lease.held():
            monitor.add(Child(Path(job).stem, job_command(Path(job)), Path(log)))
        while parent_lease.held():
            monitor.check()
            time.sleep(0.5)


def _passing_on_warning(job: Path) -> AbstractContextManager[None]:
    """A trainer's node that is preempted asks the run to stop, and stays until that has saved its checkpoint."""
    if not job.exists() or read_job(job).role != "trainer":
        return nullcontext()
    run_folder = job.parents[1]
    return expecting_warning((run_folder / PREEMPTED_FILE).touch)
