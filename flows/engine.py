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
    """All three are files in the run's folder."""
    if not Path(log).parent.is_dir():
        raise BadInput(f"{Path(log).parent} is not on this host. Every pool must mount WINNOW_HOME at the same path.")
    prepare_host(cpu_will_do=True)
    parent = LeaseMonitor(Path(lease))
    with closing(ProcessMonitor()) as monitor:
        if parent.held():
            monitor.add(Child(Path(job).stem, job_command(Path(job)), Path(log)))
        while parent.held():
            monitor.check()
            time.sleep(0.5)
