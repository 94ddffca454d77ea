"""Lists the changes of settings that may make a recipe fit, mildest first. None changes what the run learns."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import combinations, product

from rl_core.config.recipe import Recipe
from rl_core.model.source import ModelSpec

type Settings = dict[str, bool | int | float | str]

_MEGATRON = "policy.megatron_cfg"
_VLLM = "policy.generation.vllm_cfg"
_MOST_GPUS_PER_NODE = 8
_MOST_NODES = 128
_MOST_STAGES = 8
_MOST_CONTEXT_RANKS = 8


def trainer_changes(recipe: Recipe, model: ModelSpec) -> Iterator[Settings]:
    """Yields no change first, and then the changes of one setting, of two, and so on.

    An optimizer on the host slows every update, so the changes that have it come after all the others.
    """
    policy = recipe.policy
    megatron = policy.megatron_cfg
    parallelism = megatron.parallelism
    packing = policy.sequence_packing
    has_fixed_packs = packing.enabled and packing.train_mb_tokens != "auto"
    gpus = recipe.cluster.num_nodes * recipe.cluster.gpus_per_node
    experts = model.experts.count if model.experts else 0
    divides_tokens = megatron.sequence_parallel or model.experts is not None
    choices: dict[str, Sequence[bool | int | str]] = {
        "policy.kernels": ["auto"] if policy.kernels == "plain" else [],
        f"{_MEGATRON}.optimizer.use_distributed_optimizer": _switch(megatron.optimizer.use_distributed_optimizer),
        "policy.sequence_packing.train_mb_tokens": ["auto"] if has_fixed_packs else [],
        f"{_MEGATRON}.activation_checkpointing": _switch(megatron.activation_checkpointing),
        f"{_MEGATRON}.sequence_parallel": _switch(divides_tokens) if parallelism.tensor > 1 else [],
        f"{_MEGATRON}.expert_model_parallel_size": _doubles(parallelism.expert, min(experts, gpus)),
        f"{_MEGATRON}.tensor_model_parallel_size": _doubles(parallelism.tensor, recipe.cluster.gpus_per_node),
        f"{_MEGATRON}.pipeline_model_parallel_size": _doubles(parallelism.pipeline, _MOST_STAGES),
        f"{_MEGATRON}.context_parallel_size": _doubles(parallelism.context, min(_MOST_CONTEXT_RANKS, gpus)),
    }
    yield from _fewest_first(choices)
    if not megatron.optimizer.optimizer_cpu_offload:
        del choices[f"{_MEGATRON}.optimizer.use_distributed_optimizer"]  # The host's state is sharded anyway.
        for change in _fewest_first(choices):
            yield {f"{_MEGATRON}.optimizer.optimizer_cpu_offload": True} | change


def generator_changes(recipe: Recipe) -> Iterator[Settings]:
    """Yields no change first."""
    vllm = recipe.policy.generation.vllm_cfg
    gpus = recipe.cluster.num_nodes * recipe.cluster.gpus_per_node
    choices: dict[str, Sequence[int | str]] = {
        f"{_VLLM}.gpu_memory_utilization": ["auto"] if vllm.changed("gpu_memory_utilization") else [],
        "policy.generation.weight_transport": ["auto"] if recipe.policy.generation.weight_transport == "ipc" else [],
        f"{_VLLM}.tensor_parallel_size": _doubles(vllm.tensor_parallel_size, gpus),
    }
    for change in _fewest_first(choices):
        size = change.get(f"{_VLLM}.tensor_parallel_size")
        has_whole_experts = vllm.expert_parallel_size > 1
        yield change | {f"{_VLLM}.expert_parallel_size": size} if size and has_whole_experts else change


def cluster_changes(recipe: Recipe) -> Iterator[Settings]:
    """Yields the recipe's own cluster, then fuller nodes, and then more of them."""
    cluster = recipe.cluster
    fullest: Settings = {}
    yield fullest
    for gpus in _doubles(cluster.gpus_per_node, _MOST_GPUS_PER_NODE):
        fullest = {"cluster.gpus_per_node": gpus}
        yield fullest
    for nodes in _doubles(cluster.num_nodes, _MOST_NODES):
        yield fullest | {"cluster.num_nodes": nodes}


def _fewest_first(choices: Mapping[str, Sequence[bool | int | float | str]]) -> Iterator[Settings]:
    for count in range(len(choices) + 1):
        for keys in combinations(choices, count):
            for values in product(*(choices[key] for key in keys)):
                yield dict(zip(keys, values, strict=True))


def _switch(is_on: bool) -> list[bool]:
    return [] if is_on else [True]


def _doubles(start: int, limit: int) -> list[int]:
    """Returns the powers of two that are above `start`, up to `limit`."""
    return [2**power for power in range(start.bit_length(), limit.bit_length())]
