"""Describes an engine's process in a file in the run folder, which any host that shares the folder can run.

    python -m rl_core.cluster.jobs FILE

A job picks its own address and port, and writes them beside the file for the flow to read.
"""

import os
import sys
from collections.abc import Callable
from pathlib import Path

from pydantic import BaseModel

from rl_core.cluster import slurm
from rl_core.cluster.children import Child, Process, ProcessMonitor, free_port
from rl_core.cluster.network import address_towards, interface_with, is_loopback_address, loopback_identity
from rl_core.cluster.supervisor import outlasting_sigterm
from rl_core.config.cluster import Cluster
from rl_core.config.recipe import Recipe
from rl_core.errors import BadInput
from rl_core.system.files import write_text
from rl_core.system.machine import NO_TELEMETRY, python_module

TERMINATED_FILE = "terminated"
"""A trainer's node that gets SIGTERM creates this file in the run's folder."""
_CORES_PER_API_PROCESS = 4
_MOST_API_PROCESSES = 4
_SET_ADDRESS = "Set cluster.address to the address at which the other nodes reach the flow's host."


class Job(BaseModel, frozen=True):
    """Says which command to run for an engine, on which node and on which GPUs."""

    name: str
    role: str
    """`trainer` or `generator`."""
    node: int
    gpus: tuple[int, ...]
    """Indices into the GPUs that the host gives the job."""
    command: list[str]
    """The command. The host that runs it fills in `{python}`, `{host}`, `{port}`, `{second_port}` and
    `{api_processes}`."""
    on_host: int = 1
    """The number of jobs like this one that share the host's cores."""
    environment: dict[str, str] = {}
    python_path: Path | None = None
    """A folder that goes first on the command's `PYTHONPATH`."""


class _JobFile(BaseModel):
    """Holds the content of a job's file."""

    job: Job
    flow_address: str
    flow_loopback: str
    """The flow's `loopback_identity`."""


type Launcher = Callable[[Job, Path, Path], Process | None]
"""A launcher starts a job somewhere, given its file and its log. It returns None to have it started as a child."""


class Jobs:
    """Starts a run's jobs, and finds out their addresses."""

    def __init__(
        self, folder: Path, logs: Path, cluster: Cluster, monitor: ProcessMonitor, launcher: Launcher | None = None
    ) -> None:
        self.folder = folder
        self.logs = logs
        self.cluster = cluster
        self.monitor = monitor
        self.launcher = launcher

    def start(self, job: Job) -> None:
        """Writes a job's file, launches the job, and adds its process to the monitor."""
        file = self.folder / f"{job.name}.json"
        file.with_suffix(".address").unlink(missing_ok=True)
        content = _JobFile(job=job, flow_address=self.cluster.address, flow_loopback=loopback_identity())
        write_text(file, content.model_dump_json())
        log = self.logs / f"{job.name}.log"
        process = self.launcher(job, file, log) if self.launcher else None
        if process is None:
            process = self._launch_child(job, file, log)
        self.monitor.add(process)

    def address(self, name: str) -> str:
        """Waits until a job has chosen its address, and returns it as `host:port`."""
        file = self.folder / f"{name}.address"
        self.monitor.wait_for(file.exists, self.cluster.startup_timeout_s, f"{name} to start")
        return file.read_text()

    def second_address(self, name: str) -> str:
        """Waits as `address` does, and returns the job's host with its second port."""
        self.address(name)
        return (self.folder / f"{name}.second-address").read_text()

    def _launch_child(self, job: Job, file: Path, log: Path) -> Process:
        """Starts a job as a child process. Node 0 is this host, and `cluster.launcher` reaches the others."""
        prefix = []
        if job.node != 0:
            prefix = [part.replace("{node}", str(job.node)) for part in self.cluster.launcher]
        return Child(job.name, job_command(file), log, prefix=prefix)


def placed_here(recipe: Recipe) -> Recipe:
    """Fills in the launcher and the address that depend on where the flow runs: in a Slurm job, or in a pod."""
    cluster = recipe.cluster
    if cluster.launcher == "slurm":
        cluster = slurm.in_allocation(cluster)
    elif (cluster.trainer_pool or cluster.generator_pool) and not cluster.changed("address"):
        cluster = cluster.model_copy(update={"address": os.environ.get("POD_IP", cluster.address)})
    elif _launches_on_other_hosts(cluster) and not cluster.changed("address"):
        raise BadInput(
            f"cluster.launcher starts other nodes, which cannot reach {cluster.address}. {_SET_ADDRESS} "
            "If all nodes are this host, set it to localhost."
        )
    return recipe.model_copy(update={"cluster": cluster})


def _launches_on_other_hosts(cluster: Cluster) -> bool:
    return cluster.num_nodes > 1 and any("{node}" in part for part in cluster.launcher)


def read_job(file: Path) -> Job:
    return _JobFile.model_validate_json(file.read_text()).job


def job_command(file: Path) -> list[str]:
    """Returns the command for a job's `Child`. A trainer outlasts SIGTERM, because the run needs it to save."""
    command = [*python_module("rl_core.cluster.jobs"), str(file)]
    if read_job(file).role != "trainer":
        return command
    run_folder = file.parents[1]
    return outlasting_sigterm(command, notice=run_folder / TERMINATED_FILE)


def visible_gpus(gpus: tuple[int, ...]) -> str:
    """Returns a job's `CUDA_VISIBLE_DEVICES`, given its indices into the GPUs that this process may use."""
    granted = os.environ.get("CUDA_VISIBLE_DEVICES")
    if granted is None:
        return ",".join(map(str, gpus))
    return ",".join(device for number, device in enumerate(granted.split(",")) if number in gpus)


def job_environment(job: Job, host: str) -> dict[str, str]:
    """Returns a job's environment variables. This process's override the defaults, and the job's override both."""
    defaults = {**NO_TELEMETRY, "VLLM_HOST_IP": host}
    if interface := interface_with(host):  # gloo would listen on whatever address the host's name has.
        defaults["GLOO_SOCKET_IFNAME"] = interface
    environment = {**defaults, **os.environ, **job.environment, "CUDA_VISIBLE_DEVICES": visible_gpus(job.gpus)}
    if job.python_path:
        folders = [str(job.python_path), environment.get("PYTHONPATH")]
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, folders))
    return environment


def _api_processes(job: Job) -> int:
    """Returns how many processes should answer a server's requests. One cannot keep up with 512 running replies."""
    cores = len(os.sched_getaffinity(0)) // job.on_host
    return min(max(1, cores // _CORES_PER_API_PROCESS), _MOST_API_PROCESSES)


def _run(file: Path) -> None:
    """Chooses and publishes a job's address, then replaces this process with the job's command."""
    job_file = _JobFile.model_validate_json(file.read_text())
    if job_file.job.role == "generator":
        file.unlink()  # Its command may hold a credential.
    host = address_towards(job_file.flow_address)
    if is_loopback_address(host) and loopback_identity() != job_file.flow_loopback:
        sys.exit(f"Error: the flow is on another host, so {job_file.flow_address} does not reach it. {_SET_ADDRESS}")
    port = free_port(host)
    second_port = free_port(host)
    write_text(file.with_suffix(".second-address"), f"{host}:{second_port}")
    write_text(file.with_suffix(".address"), f"{host}:{port}")

    command = job_file.job.command
    placeholders = {"{python}": sys.executable, "{host}": host, "{port}": str(port), "{second_port}": str(second_port)}
    placeholders["{api_processes}"] = str(_api_processes(job_file.job))
    for placeholder, value in placeholders.items():
        command = [part.replace(placeholder, value) for part in command]
    environment = job_environment(job_file.job, host)
    try:
        os.execvpe(command[0], command, environment)
    except OSError as error:
        sys.exit(f"Error: cannot start {command[0]}: {error.strerror}")


if __name__ == "__main__":
    _run(Path(sys.argv[1]))
