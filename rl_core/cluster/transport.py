"""Chooses the way in which weights reach the generator, and says what each way needs."""

from collections.abc import Iterator
from importlib.util import find_spec
from typing import TYPE_CHECKING, Literal
from urllib.parse import urlsplit

from rl_core.config.recipe import Recipe
from rl_core.errors import install_hint
from rl_core.vllm_plugin import EXTENSION, EXTENSION_CLASS

if TYPE_CHECKING:
    from rl_core.cluster.layout import Layout

type Transport = Literal["ipc", "folder", "patches", "nccl"]


def choose_transport(recipe: Recipe, layout: "Layout") -> Transport:
    generation = recipe.policy.generation
    if generation.weight_transport != "auto":
        return generation.weight_transport
    if generation.weights_dir or not layout.servers:
        return "folder"
    if layout.shares_gpus and _keeps_extension(recipe):
        return "ipc"
    # In float32 an update changes every entry, and a patch would be larger than the weights.
    return "folder" if recipe.cluster.on_one_host or recipe.policy.precision == "float32" else "patches"


def unmet_needs(transport: Transport, recipe: Recipe, layout: "Layout", gpus_here: int) -> Iterator[str]:
    if transport != "folder" and layout.backend != "vllm":
        yield "vLLM, and this run has the embedded transformers generator."
    if transport == "ipc" and layout.servers and not layout.shares_gpus:
        yield "vLLM and the trainer on the same GPUs."
    if transport == "ipc" and not _keeps_extension(recipe):
        yield f"a vllm_kwargs.worker_extension_cls that extends {EXTENSION}, under the same class name."
    if transport == "nccl":
        yield from _unmet_nccl_needs(recipe, layout, gpus_here)


def _keeps_extension(recipe: Recipe) -> bool:
    """vLLM takes one extension, so the recipe's own takes the place of Winnow's."""
    arguments = {name.replace("-", "_"): value for name, value in recipe.policy.generation.vllm_kwargs.items()}
    return str(arguments.get("worker_extension_cls", EXTENSION)).endswith(EXTENSION_CLASS)


def _unmet_nccl_needs(recipe: Recipe, layout: "Layout", gpus_here: int) -> Iterator[str]:
    cluster = recipe.cluster
    has_servers_here = layout.servers and not cluster.generator_pool
    if not gpus_here and (has_servers_here or not cluster.trainer_pool):
        yield "GPUs, and this host has none."
    if layout.shares_gpus:
        yield "vLLM and the trainer on separate GPUs. Set policy.generation.colocated.enabled to false."
    if not cluster.trainer_pool and not find_spec("vllm"):
        yield f"vLLM in the trainer's environment too. {install_hint('vllm')}"
    server_hosts = [urlsplit(url).hostname or "" for url in recipe.policy.generation.vllm_cfg.urls]
    if is_loopback(cluster.address) and not all(map(is_loopback, server_hosts)):
        yield "the servers to reach the trainer. Set cluster.address to this host's address as they reach it."


def is_loopback(host: str) -> bool:
    return host in ("localhost", "::1") or host.startswith("127.")
