"""Starts `vllm serve` where the layout says, and watches the health of each server."""

import json
import time
from contextlib import suppress
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

import httpx
import torch

from rl_core.cluster.children import answers, last_error
from rl_core.cluster.jobs import Job, Jobs
from rl_core.cluster.layout import Layout, Slot
from rl_core.config.policy import Generation, Policy
from rl_core.config.secrets import scrub
from rl_core.errors import RunFailed
from rl_core.generator.vllm.client import server_root
from rl_core.model.copies import fp8_copy
from rl_core.model.source import ModelSpec

_HEALTH_PERIOD_SECONDS = 5
_FAILED_CHECKS_ALLOWED = 3
_ATTACH_TIMEOUT_SECONDS = 10


def start_servers(policy: Policy, model: ModelSpec, layout: Layout, jobs: Jobs) -> list[str]:
    """Starts the servers and returns their addresses at once. `await_servers` waits until they are ready."""
    served = fp8_copy(model) if model.generates_in_fp8 else model
    command = serve_command(policy, served, sleeps=layout.takes_turns and torch.cuda.is_available())
    environment = {"VLLM_SERVER_DEV_MODE": "1"}  # This turns on the routes for weight sync.
    if model.generates_in_fp8:
        environment["VLLM_USE_DEEP_GEMM"] = "0"  # It would quantise the weights again, which checksums see.

    def start_node(name: str, slot: Slot, flags: list[str]) -> None:
        jobs.start(Job(name=name, role="generator", **asdict(slot), command=command + flags, environment=environment))

    names = [f"vllm-{number}" for number in range(len(layout.servers))]
    servers = dict(zip(names, layout.servers, strict=True))
    for name, slot in servers.items():
        flags = _node_flags(layout, 0, "{host}:{second_port}")
        start_node(name, slot, flags)
    for name, slot in servers.items():
        for node_rank in range(1, layout.nodes_per_server):
            flags = _node_flags(layout, node_rank, jobs.second_address(name))
            start_node(f"{name}-node-{node_rank}", replace(slot, node=slot.node + node_rank), flags)
    return [f"http://{jobs.address(name)}" for name in names]


def _node_flags(layout: Layout, node_rank: int, rendezvous: str) -> list[str]:
    """Returns the flags by which the nodes of one server meet at the first. Only that one answers requests."""
    if layout.nodes_per_server == 1:
        return []
    host, port = rendezvous.rsplit(":", 1)
    flags = ["--distributed-executor-backend=mp", f"--nnodes={layout.nodes_per_server}", f"--node-rank={node_rank}"]
    flags += [f"--master-addr={host}", f"--master-port={port}"]
    return [*flags, "--headless"] if node_rank else flags


def await_servers(urls: list[str], generation: Generation, jobs: Jobs) -> None:
    """Waits until every server answers. From then on, the run's monitor also checks their health."""
    attached = bool(generation.vllm_cfg.urls)
    timeout = _ATTACH_TIMEOUT_SECONDS if attached else generation.vllm_cfg.startup_timeout_s
    for number, url in enumerate(urls):
        health = HealthCheck(url, log=None if attached else jobs.logs / f"vllm-{number}.log")
        jobs.monitor.wait_for(partial(answers, health.url), timeout, f"vLLM at {scrub(url)} to answer")
        jobs.monitor.add(health)


class HealthCheck:
    """Finds a server whose engine has died. Its process stays up while a request waits, and the request never ends."""

    def __init__(self, url: str, log: Path | None) -> None:
        self.url = f"{server_root(url)}/health"
        self.log = log
        self._checked_at = time.monotonic()
        self._failed_checks = 0

    def check(self) -> None:
        if time.monotonic() - self._checked_at < _HEALTH_PERIOD_SECONDS:
            return
        self._checked_at = time.monotonic()
        with suppress(httpx.TimeoutException):  # A busy server is slow, and not dead.
            self._failed_checks = 0 if self._is_healthy() else self._failed_checks + 1
        if self._failed_checks > _FAILED_CHECKS_ALLOWED:
            cause = last_error(self.log) if self.log else ""
            raise RunFailed(scrub(f"vLLM no longer answers {self.url}. {cause}"))

    def stop(self) -> None:
        """Does nothing, because the server's process has an entry of its own in the monitor."""

    def _is_healthy(self) -> bool:
        try:
            return httpx.get(self.url, timeout=2, verify=self.url.startswith("https")).is_success
        except (httpx.NetworkError, httpx.ProtocolError):
            return False


def serve_command(policy: Policy, model: ModelSpec, *, sleeps: bool) -> list[str]:
    program = policy.generation.vllm_cfg.command or ["{python}", "-P", "-m", "vllm.entrypoints.cli.main"]
    # A hub model goes by its name and not by its folder here, because the server may be on another host.
    command = [*program, "serve", model.repository.name]
    arguments = {"host": "{host}", "port": "{port}", "disable_uvicorn_access_log": True}
    for name, value in (arguments | engine_arguments(policy, model, sleeps=sleeps)).items():
        command += _as_flag(name.replace("_", "-"), value)
    return command


def engine_arguments(policy: Policy, model: ModelSpec, *, sleeps: bool) -> dict[str, Any]:
    """Returns the arguments of vLLM's engine. None leaves one at vLLM's default."""
    generation = policy.generation
    settings = generation.vllm_cfg
    replays = policy.router_replay.enabled
    arguments: dict[str, Any] = {
        **model.family.serving.arguments,
        "revision": model.repository.commit,
        "tokenizer_revision": model.repository.commit,
        "dtype": model.precision,
        "max_model_len": model.context,
        "logprobs_mode": "processed_logprobs",  # These are the logprobs after temperature.
        "generation_config": "vllm",  # This ignores the model's own sampling defaults.
        "tensor_parallel_size": settings.tensor_parallel_size,
        "enable_expert_parallel": settings.expert_parallel_size > 1 or None,
        "moe_backend": "triton" if model.experts else None,  # The others rearrange the experts, which checksums see.
        "enable_return_routed_experts": replays or None,
        "enable_prefix_caching": replays or None,  # vLLM keeps the routes by the blocks of that cache.
        "gpu_memory_utilization": settings.gpu_memory_utilization,
        "enforce_eager": settings.enforce_eager or None,
        "enable_sleep_mode": sleeps or None,
        "weight_transfer_config": {"backend": "nccl"} if generation.weight_transport == "nccl" else None,
    }
    for flag, value in generation.vllm_kwargs.items():
        name = flag.replace("-", "_")
        both_are_mappings = isinstance(value, dict) and isinstance(arguments.get(name), dict)
        arguments[name] = arguments[name] | value if both_are_mappings else value
    return arguments


def _as_flag(name: str, value: Any) -> list[str]:
    match value:
        case None:
            return []
        case bool():
            return [f"--{name}" if value else f"--no-{name}"]
        case list():
            return [f"--{name}", *map(str, value)]
        case dict():
            return [f"--{name}", json.dumps(value)]
    return [f"--{name}", str(value)]
