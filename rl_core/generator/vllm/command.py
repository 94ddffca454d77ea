"""Writes the command line of `vllm serve`."""

import json
from typing import Any

import torch

from rl_core.cluster.layout import Layout
from rl_core.config.policy import Policy
from rl_core.generator.vllm.access import CHECK_FLAGS
from rl_core.model.source import ModelSpec
from rl_core.vllm_plugin import EXTENSION, IPC_BACKEND

_TRANSFER_BACKENDS = {"ipc": IPC_BACKEND, "nccl": "nccl", "patches": "sparse_disk"}


def serve_command(policy: Policy, model: ModelSpec, layout: Layout) -> list[str]:
    program = policy.generation.vllm_cfg.command or ["{python}", "-P", "-m", "vllm.entrypoints.cli.main"]
    # A hub model goes by its name and not by its folder here, because the server may be on another host.
    command = [*program, "serve", model.repository.name]
    arguments = {"host": "{host}", "port": "{port}", "disable_uvicorn_access_log": True}
    for name, value in (arguments | engine_arguments(policy, model, layout)).items():
        command += _as_flag(name.replace("_", "-"), value)
    return command + CHECK_FLAGS  # The last middleware sees each request first.


def engine_arguments(policy: Policy, model: ModelSpec, layout: Layout) -> dict[str, Any]:
    """Returns the arguments of vLLM's engine. None leaves one at vLLM's default."""
    generation = policy.generation
    settings = generation.vllm_cfg
    replays = policy.router_replay.enabled
    sleeps = layout.takes_turns and torch.cuda.is_available()
    transfer_backend = _TRANSFER_BACKENDS.get(layout.weight_transport)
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
        "gpu_memory_utilization": layout.shares.vllm or settings.share,
        "kv_cache_dtype": settings.kv_cache_dtype if policy.caches_in_fp8 else None,
        "kv_cache_memory_bytes": layout.shares.cache_bytes,
        "max_num_seqs": layout.shares.sequences,
        "enforce_eager": settings.enforce_eager or None,
        "enable_sleep_mode": sleeps or None,
        "weight_transfer_config": {"backend": transfer_backend} if transfer_backend else None,
        "mm_processor_kwargs": policy.processor_kwargs or None,
        "worker_extension_cls": EXTENSION,
    }
    if model.float32_logits:
        arguments["hf_overrides"] = arguments.get("hf_overrides", {}) | {"head_dtype": "float32"}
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
