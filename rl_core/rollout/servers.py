"""Starts `vllm serve` where the layout says."""

import json
from dataclasses import asdict
from functools import partial

import torch

from rl_core.cluster.children import answers
from rl_core.cluster.jobs import Job, Jobs
from rl_core.cluster.layout import Layout
from rl_core.config.policy import Generation
from rl_core.model.source import Model


def start_servers(generation: Generation, model: Model, layout: Layout, jobs: Jobs) -> list[str]:
    """Returns their addresses at once; `await_servers` waits for them to be ready."""
    command = serve_command(generation, model, sleeps=layout.takes_turns and torch.cuda.is_available())
    names = [f"vllm-{number}" for number in range(len(layout.servers))]
    for name, slot in zip(names, layout.servers, strict=True):
        environment = {"VLLM_SERVER_DEV_MODE": "1"}  # the routes for weight sync
        jobs.start(Job(name=name, role="generator", **asdict(slot), command=command, environment=environment))
    return [f"http://{jobs.address(name)}" for name in names]


def await_servers(urls: list[str], generation: Generation, jobs: Jobs) -> None:
    timeout = 10 if generation.vllm_cfg.urls else generation.vllm_cfg.startup_timeout_s
    for url in urls:
        health = f"{url.rstrip('/').removesuffix('/v1')}/health"
        jobs.watch.wait_for(partial(answers, health), timeout, f"vLLM at {url} to answer")


def serve_command(generation: Generation, model: Model, *, sleeps: bool) -> list[str]:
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
