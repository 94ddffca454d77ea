"""An engine's process as a file in the run folder, which any host that shares the folder can run.

    python -m rl_core.cluster.jobs FILE

A job picks its own address and port, and writes them beside the file for the flow to read.
"""

import ipaddress
import os
import socket
import sys
from collections.abc import Callable
from pathlib import Path

from pydantic import BaseModel

from rl_core.cluster.children import Child, Process, ProcessMonitor, free_port
from rl_core.config.policy import Cluster
from rl_core.system.files import write_text
from rl_core.system.machine import NO_TELEMETRY, python_module


class Job(BaseModel, frozen=True):
    name: str
    role: str
    """`trainer` or `generator`."""
    node: int
    gpus: tuple[int, ...]
    """Counted among the GPUs that the host gives the job."""
    command: list[str]
    """`{python}`, `{host}` and `{port}` are filled in where it runs."""
    environment: dict[str, str] = {}


class _Order(BaseModel):
    job: Job
    flow_address: str


type Launcher = Callable[[Job, Path, Path], Process | None]
"""Starts a job somewhere, given its file and its log; or returns None to have it started as a child."""


class Jobs:
    def __init__(
        self, folder: Path, logs: Path, cluster: Cluster, monitor: ProcessMonitor, launcher: Launcher | None = None
    ) -> None:
        self.folder, self.logs, self.cluster, self.monitor = folder, logs, cluster, monitor
        self.launcher = launcher

    def start(self, job: Job) -> None:
        file = self.folder / f"{job.name}.json"
        file.with_suffix(".address").unlink(missing_ok=True)
        write_text(file, _Order(job=job, flow_address=self.cluster.address).model_dump_json())
        log = self.logs / f"{job.name}.log"
        self.monitor.add((self.launcher and self.launcher(job, file, log)) or self._launch_child(job, file, log))

    def address(self, name: str) -> str:
        """`host:port`, once the job has chosen them."""
        file = self.folder / f"{name}.address"
        self.monitor.wait_for(file.exists, self.cluster.startup_timeout_s, f"{name} to start")
        return file.read_text()

    def _launch_child(self, job: Job, file: Path, log: Path) -> Process:
        """Node 0 is this host; `cluster.launcher` reaches the others."""
        prefix = [part.replace("{node}", str(job.node)) for part in self.cluster.launcher] if job.node else []
        return Child(job.name, job_command(file), log, prefix=prefix)


def job_command(file: Path) -> list[str]:
    return [*python_module("rl_core.cluster.jobs"), str(file)]


def visible_gpus(gpus: tuple[int, ...]) -> str:
    granted = os.environ.get("CUDA_VISIBLE_DEVICES")
    if granted is None:
        return ",".join(map(str, gpus))
    return ",".join(device for number, device in enumerate(granted.split(",")) if number in gpus)


def _run(file: Path) -> None:
    order = _Order.model_validate_json(file.read_text())
    with socket.socket(type=socket.SOCK_DGRAM) as route:  # connecting sends nothing; it only chooses an interface
        route.connect((order.flow_address, 1))
        host = route.getsockname()[0]
    values = {"{python}": sys.executable, "{host}": host, "{port}": str(free_port(host))}
    write_text(file.with_suffix(".address"), f"{host}:{values['{port}']}")
    command = order.job.command
    for placeholder, value in values.items():
        command = [part.replace(placeholder, value) for part in command]
    environment = {**NO_TELEMETRY, "VLLM_HOST_IP": host}
    if ipaddress.ip_address(host).is_loopback and sys.platform == "linux":
        environment["GLOO_SOCKET_IFNAME"] = "lo"
    environment |= {**os.environ, **order.job.environment, "CUDA_VISIBLE_DEVICES": visible_gpus(order.job.gpus)}
    try:
        os.execvpe(command[0], command, environment)
    except OSError as error:
        sys.exit(f"Error: cannot start {command[0]}: {error.strerror}")


if __name__ == "__main__":
    _run(Path(sys.argv[1]))
