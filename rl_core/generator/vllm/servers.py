"""The processes of vLLM's servers: those that Winnow starts where the layout says, and those that it attaches to."""

import threading
from collections.abc import Callable
from contextvars import copy_context
from dataclasses import asdict
from functools import partial
from http import HTTPStatus
from typing import Protocol

import httpx

from rl_core.cluster.children import Child, ProcessMonitor, last_error
from rl_core.cluster.jobs import Job, Jobs
from rl_core.cluster.layout import Layout
from rl_core.cluster.supervisor import TERMINATED_STATUS
from rl_core.config.policy import Policy
from rl_core.config.secrets import scrub
from rl_core.errors import RunFailed
from rl_core.generator.vllm import access
from rl_core.generator.vllm.command import serve_command
from rl_core.model.copies import served_model
from rl_core.model.source import ModelSpec
from rl_core.vllm_plugin import EXTENSION_CLASS

_ATTACH_TIMEOUT_SECONDS = 10


class ServerProcess(Protocol):
    url: str
    token: str | None
    can_restart: bool
    has_extension: bool | None
    """Whether its workers have Winnow's extension. With None, the server must be asked."""

    def await_ready(self, monitor: ProcessMonitor) -> None:
        """Waits until the server first answers. From then on, its death no longer fails the run."""

    def why_ended(self) -> str | None:
        """Says why the server's process has ended, if that is known."""

    def last_error(self) -> str:
        """Quotes the server's log, if there is one."""

    def restart(self) -> None:
        """Ends the server, starts it again, and waits until it answers. `url` may change."""

    def stop(self) -> None: ...

    def retire(self) -> None:
        """Stops the server for good. A restart that is under way in another thread fails."""


class AttachedServer:
    """A server that someone else started. Only its answers say anything about it."""

    can_restart = False
    has_extension: bool | None = None

    def __init__(self, url: str) -> None:
        self.url = url.rstrip("/").removesuffix("/v1")  # Users often give the address of a server's OpenAI routes.
        self.token = access.attached_token(url)

    def await_ready(self, monitor: ProcessMonitor) -> None:
        _await_answer(self, monitor, _ATTACH_TIMEOUT_SECONDS)

    def why_ended(self) -> None:
        return None

    def last_error(self) -> str:
        return ""

    def restart(self) -> None:
        raise RunFailed(f"vLLM at {scrub(self.url)} was not started by Winnow.")

    def stop(self) -> None:
        pass

    def retire(self) -> None:
        pass


class LaunchedServer:
    """A server that Winnow runs, as one job on each of its nodes."""

    can_restart = True

    def __init__(self, first_job: Job, nodes: int, jobs: Jobs, startup_timeout: float) -> None:
        token = access.new_token()
        environment = first_job.environment | access.check_environment(token)
        self.token: str | None = token
        self.first_job = first_job.model_copy(update={"environment": environment})
        self.has_extension: bool | None = any(part.endswith(EXTENSION_CLASS) for part in first_job.command)
        self.nodes = nodes
        self.startup_timeout = startup_timeout
        self.url = ""
        self._jobs = Jobs(jobs.folder, jobs.logs, jobs.cluster, ProcessMonitor(), jobs.launcher)
        self._context = copy_context()
        self._is_ready = False
        self._is_stopped = False
        self._is_retired = False
        self._changing = threading.Lock()

    def start_first_node(self) -> None:
        self._start_node(self.first_job, 0, "{host}:{second_port}")

    def start_other_nodes(self) -> None:
        first = self.first_job
        for rank in range(1, self.nodes):
            job = first.model_copy(update={"name": f"{first.name}-node-{rank}", "node": first.node + rank})
            self._start_node(job, rank, self._jobs.second_address(first.name))
        self.url = f"http://{self._jobs.address(first.name)}"

    def check(self) -> None:
        if not self._is_ready:
            self._jobs.monitor.check()

    def await_ready(self, monitor: ProcessMonitor) -> None:
        _await_answer(self, monitor, self.startup_timeout)
        self._is_ready = True

    def why_ended(self) -> str | None:
        if self._is_stopped:
            return f"it was stopped. {self.last_error()}"
        try:
            self._in_context(self._jobs.monitor.check)
        except RunFailed as error:
            if self._was_terminated():  # A restart would hold up the run's last checkpoint.
                self.can_restart = False
            return str(error)
        return None

    def last_error(self) -> str:
        return last_error(self._jobs.logs / f"{self.first_job.name}.log")

    def restart(self) -> None:
        self.stop()
        with self._changing:
            if self._is_retired:
                raise RunFailed("The run has ended.")
            self._is_stopped = False
            self._in_context(self.start_first_node)
        self._in_context(self.start_other_nodes)
        what = f"{self.first_job.name} to answer"
        self._in_context(partial(self._jobs.monitor.wait_for, self._answers_again, self.startup_timeout, what))

    def stop(self) -> None:
        with self._changing:
            self._is_stopped = True
            self._in_context(self._jobs.monitor.close)

    def retire(self) -> None:
        self._is_retired = True
        self.stop()

    def _was_terminated(self) -> bool:
        """Tells whether all of the server's processes got SIGTERM, as they do when Slurm takes a node away."""
        children = [process for process in self._jobs.monitor.processes if isinstance(process, Child)]
        return any(child.process.returncode == TERMINATED_STATUS for child in children)

    def _in_context(self, work: Callable[[], None]) -> None:
        """A job on a work pool needs the context of the task that started it, and other threads lack that."""
        self._context.copy().run(work)

    def _answers_again(self) -> bool:
        if self._is_stopped:
            raise RunFailed("The run has ended.")
        return _is_healthy(self)

    def _start_node(self, job: Job, node_rank: int, rendezvous: str) -> None:
        flags = _node_flags(self.nodes, node_rank, rendezvous)
        if node_rank == 0 and "--api-server-count" not in job.command:
            flags += ["--api-server-count", "{api_processes}"]
        self._jobs.start(job.model_copy(update={"command": job.command + flags}))


def start_servers(policy: Policy, model: ModelSpec, layout: Layout, jobs: Jobs) -> list[ServerProcess]:
    """Starts the servers, and does not wait until they are ready."""
    command = serve_command(policy, served_model(model), layout)
    environment = {"VLLM_SERVER_DEV_MODE": "1"}  # This turns on the routes for weight sync.
    if stop_strings := policy.generation.stop_strings:
        environment["VLLM_MAX_STOP_STRINGS"] = str(len(stop_strings))
    if model.generates_in_fp8:
        environment["VLLM_USE_DEEP_GEMM"] = "0"  # It would quantise the weights again, which checksums see.
    has_own_python = bool(policy.generation.vllm_cfg.command)
    python_path = access.copy_plugin(jobs.folder / "plugin") if has_own_python else None
    common = {"command": command, "environment": environment, "python_path": python_path}
    servers = []
    for number, slot in enumerate(layout.servers):
        on_host = 1 if jobs.cluster.generator_pool else sum(other.node == slot.node for other in layout.servers)
        job = Job(name=f"vllm-{number}", role="generator", on_host=on_host, **(asdict(slot) | common))
        timeout = policy.generation.vllm_cfg.startup_timeout_s
        servers.append(jobs.monitor.add(LaunchedServer(job, layout.nodes_per_server, jobs, timeout)))
        servers[-1].start_first_node()
    for server in servers:
        server.start_other_nodes()
    return list(servers)


def _await_answer(server: ServerProcess, monitor: ProcessMonitor, timeout: float) -> None:
    monitor.wait_for(partial(_is_healthy, server), timeout, f"vLLM at {scrub(server.url)} to answer")


def _is_healthy(server: ServerProcess) -> bool:
    headers = access.authorization(server.token)
    is_https = server.url.startswith("https")
    try:
        response = httpx.get(f"{server.url}/health", headers=headers, timeout=5, verify=is_https, trust_env=False)
    except httpx.HTTPError:
        return False
    if response.status_code == HTTPStatus.UNAUTHORIZED:
        raise RunFailed(f"vLLM at {scrub(server.url)} answers 401. Set VLLM_API_KEY to the server's token.")
    return response.is_success


def _node_flags(nodes: int, node_rank: int, rendezvous: str) -> list[str]:
    """Returns the flags by which the nodes of one server meet at the first. Only that one answers requests."""
    if nodes == 1:
        return []
    host, port = rendezvous.rsplit(":", 1)
    flags = ["--distributed-executor-backend=mp", f"--nnodes={nodes}", f"--node-rank={node_rank}"]
    flags += [f"--master-addr={host}", f"--master-port={port}"]
    return [*flags, "--headless"] if node_rank else flags
