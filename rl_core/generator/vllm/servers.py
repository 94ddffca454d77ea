"""Starts `vllm serve` where the layout says, and watches its health."""

import json
import time
from contextlib import suppress
from dataclasses import asdict
from functools import partial
from pathlib import Path

import httpx
import torch

from rl_core.cluster.children import answers, last_error
from rl_core.cluster.jobs import Job, Jobs
from rl_core.cluster.layout import Layout
from rl_core.config.policy import Generation
from rl_core.config.secrets import scrub
from rl_core.errors import RunFailed
from rl_core.generator.vllm.client import server_root
from rl_core.model.source import ModelSpec

_HEALTH_SECONDS, _REFUSALS = 5, 4


def start_servers(generation: Generation, model: ModelSpec, layout: Layout, jobs: Jobs) -> list[str]:
    """Returns their addresses at once; `await_servers` waits for them to be ready."""
    command = serve_command(generation, model, sleeps=layout.takes_turns and torch.cuda.is_available())
    names = [f"vllm-{number}" for number in range(len(layout.servers))]
    for name, slot in zip(names, layout.servers, strict=True):
        environment = {"VLLM_SERVER_DEV_MODE": "1"}  # the routes for weight sync
        jobs.start(Job(name=name, role="generator", **asdict(slot), command=command, environment=environment))
    return [f"http://{jobs.address(name)}" for name in names]


def await_servers(urls: list[str], generation: Generation, jobs: Jobs) -> None:
    """From then on, the run watches their health too."""
    attached = bool(generation.vllm_cfg.urls)
    for number, url in enumerate(urls):
        health = Health(url, None if attached else jobs.logs / f"vllm-{number}.log")
        timeout = 10 if attached else generation.vllm_cfg.startup_timeout_s
        jobs.monitor.wait_for(partial(answers, health.url), timeout, f"vLLM at {scrub(url)} to answer")
        jobs.monitor.add(health)


class Health:
    """A server whose engine has died stays up for as long as a request waits on it, and that request never ends."""

    def __init__(self, url: str, log: Path | None) -> None:
        self.url, self.log = f"{server_root(url)}/health", log
        self._asked, self._refusals = time.monotonic(), 0

    def check(self) -> None:
        if time.monotonic() - self._asked < _HEALTH_SECONDS:
            return
        self._asked = time.monotonic()
        with suppress(httpx.TimeoutException):  # a busy server is slow, and not dead
            try:
                healthy = httpx.get(self.url, timeout=2, verify=self.url.startswith("https")).is_success
            except (httpx.NetworkError, httpx.ProtocolError):
                healthy = False
            self._refusals = 0 if healthy else self._refusals + 1
        if self._refusals >= _REFUSALS:
            raise RunFailed(scrub(f"vLLM no longer answers {self.url}. {last_error(self.log) if self.log else ''}"))

    def stop(self) -> None:
        pass


def serve_command(generation: Generation, model: ModelSpec, *, sleeps: bool) -> list[str]:
    settings = generation.vllm_cfg
    arguments = {
        "host": "{host}",
        "port": "{port}",
        "dtype": model.precision,
        "max_model_len": model.context,
        "logprobs_mode": "processed_logprobs",  # after temperature
        "generation_config": "vllm",  # not the model's own sampling defaults
        "tensor_parallel_size": settings.tensor_parallel_size,
        "gpu_memory_utilization": settings.gpu_memory_utilization,
        "enforce_eager": settings.enforce_eager,
        "enable_sleep_mode": sleeps,
        "disable_uvicorn_access_log": True,
    } | generation.vllm_kwargs
    command = [*(settings.command or ["{python}", "-P", "-m", "vllm.entrypoints.cli.main"]), "serve"]
    command.append(model.location)  # not the folder that a hub model has here: the server may be on another host
    for name, value in arguments.items():
        flag = name.replace("_", "-")
        if isinstance(value, bool):
            command += [f"--{flag}"] if value else [f"--no-{flag}"] if name in generation.vllm_kwargs else []
        elif isinstance(value, list):
            command += [f"--{flag}", *map(str, value)]
        elif value is not None:
            command += [f"--{flag}", json.dumps(value) if isinstance(value, dict) else str(value)]
    return command
