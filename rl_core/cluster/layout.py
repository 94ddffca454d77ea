"""Which GPUs train and which generate, and whether the model can be split that way."""

from collections.abc import Iterator
from dataclasses import dataclass
from importlib.util import find_spec
from itertools import batched
from typing import Any, Literal

from rl_core.config.recipe import Recipe
from rl_core.errors import BadInput, install_hint

INSTALL_VLLM = install_hint("vllm")
_COLOCATED = "policy.generation.colocated"


@dataclass(frozen=True)
class Slot:
    node: int
    gpus: tuple[int, ...]


@dataclass(frozen=True)
class Layout:
    backend: Literal["vllm", "transformers"]
    trainer: list[Slot]
    """One for each node."""
    servers: list[Slot]
    """One for each vLLM server that Winnow starts."""
    takes_turns: bool = False
    """The servers and the trainer share GPUs."""
    warnings: tuple[str, ...] = ()

    @property
    def ranks(self) -> int:
        return sum(len(slot.gpus) for slot in self.trainer)


def plan_layout(recipe: Recipe, model_config: Any, gpus_here: int) -> Layout:
    cluster, generation = recipe.cluster, recipe.policy.generation
    if 0 < gpus_here < cluster.gpus_per_node and not cluster.trainer_pool:
        raise BadInput(
            f"cluster.gpus_per_node is {cluster.gpus_per_node}, but this run has {gpus_here} GPUs. On a work pool, "
            "ask for more with the job variable `gpus`."
        )
    nodes = [Slot(node, tuple(range(cluster.gpus_per_node))) for node in range(cluster.num_nodes)]
    if gpus_here and cluster.num_nodes > 1 and not (cluster.launcher or cluster.trainer_pool):
        raise BadInput("cluster.num_nodes is above 1, so cluster.launcher must say how to reach the other nodes.")
    has_vllm = bool(generation.vllm_cfg.command or find_spec("vllm"))
    if generation.backend == "transformers":
        layout = Layout("transformers", nodes, [])
    elif generation.vllm_cfg.urls:
        layout = Layout("vllm", nodes, [])
    elif cluster.generator_pool or (
        cluster.trainer_pool and (generation.backend == "vllm" or (gpus_here and has_vllm))
    ):
        layout = _pool_layout(recipe, nodes)
    elif generation.backend == "vllm" or (gpus_here and has_vllm):
        layout = _with_servers(
            recipe, nodes, gpus_here, warnings=() if has_vllm else (f"vLLM is missing. {INSTALL_VLLM}",)
        )
    else:
        warning = f"FALLING BACK to the transformers generator, which is far slower on a GPU than vLLM. {INSTALL_VLLM}"
        layout = Layout("transformers", nodes, [], warnings=(warning,) if gpus_here else ())
    if problem := next(_parallelism_errors(recipe, model_config, layout), None):
        raise BadInput(problem)
    return layout


def _pool_layout(recipe: Recipe, nodes: list[Slot]) -> Layout:
    """With a work pool, `cluster` describes the trainer alone, and generation's resources come on top."""
    colocated, size = recipe.policy.generation.colocated, recipe.policy.generation.vllm_cfg.tensor_parallel_size
    if colocated.enabled:
        raise BadInput(f"An engine on a work pool has GPUs of its own, so {_COLOCATED}.enabled cannot be true.")
    gpus = (colocated.resources.num_nodes or 1) * (colocated.resources.gpus_per_node or size)
    if gpus % size:
        raise BadInput(f"vllm_cfg.tensor_parallel_size ({size}) must divide generation's {gpus} GPUs.")
    own_jobs = recipe.cluster.generator_pool  # each job counts its GPUs from 0
    return Layout("vllm", nodes, [Slot(0, tuple(range(size)) if own_jobs else g) for g in batched(range(gpus), size)])


def _with_servers(recipe: Recipe, nodes: list[Slot], gpus_here: int, warnings: tuple[str, ...]) -> Layout:
    colocated, size = recipe.policy.generation.colocated, recipe.policy.generation.vllm_cfg.tensor_parallel_size
    asynchronous = recipe.grpo.async_grpo.enabled
    if colocated.enabled and asynchronous:
        raise BadInput(f"grpo.async_grpo generates while it trains, so {_COLOCATED}.enabled cannot be true.")
    takes_turns = not asynchronous if colocated.enabled is None else colocated.enabled
    if takes_turns or (not gpus_here and nodes == [Slot(0, (0,))] and not colocated.changed()):
        trainer, generating = nodes, nodes  # one CPU "GPU" needs no dividing
    elif len(nodes) == 1:
        (gpus,), taken = [node.gpus for node in nodes], colocated.resources.gpus_per_node or size
        trainer, generating = [Slot(0, gpus[:-taken])], [Slot(0, gpus[-taken:])]
    else:
        if colocated.resources.gpus_per_node not in (None, recipe.cluster.gpus_per_node):
            raise BadInput(f"With several nodes, generation takes whole ones: set {_COLOCATED}.resources.num_nodes.")
        taken = colocated.resources.num_nodes or 1
        trainer, generating = nodes[:-taken], nodes[-taken:]
    if not trainer or not trainer[0].gpus:
        raise BadInput(f"Generation takes all of the cluster's GPUs. Add some, or lower {_COLOCATED}.resources.")
    if len(generating[0].gpus) % size:
        raise BadInput(
            f"vllm_cfg.tensor_parallel_size ({size}) must divide generation's {len(generating[0].gpus)} GPUs."
        )
    servers = [Slot(slot.node, gpus) for slot in generating for gpus in batched(slot.gpus, size)]
    return Layout("vllm", trainer, servers, takes_turns, warnings)


def _parallelism_errors(recipe: Recipe, model: Any, layout: Layout) -> Iterator[str]:
    megatron = recipe.policy.megatron_cfg
    tensor, pipeline = megatron.tensor_model_parallel_size, megatron.pipeline_model_parallel_size
    if layout.ranks % (tensor * pipeline):
        yield (
            f"tensor_model_parallel_size × pipeline_model_parallel_size ({tensor} × {pipeline}) must divide the "
            f"trainer's {layout.ranks} ranks, which follow from cluster.num_nodes and cluster.gpus_per_node."
        )
    for dimension in ("num_key_value_heads", "intermediate_size", "vocab_size"):
        if (size := getattr(model, dimension)) % tensor:
            yield f"tensor_model_parallel_size ({tensor}) must divide the model's {dimension} ({size})."
    if pipeline > model.num_hidden_layers:
        yield f"pipeline_model_parallel_size ({pipeline}) is above the model's {model.num_hidden_layers} layers."
    if layout.servers and model.num_attention_heads % (size := len(layout.servers[0].gpus)):
        yield f"vllm_cfg.tensor_parallel_size ({size}) must divide the model's {model.num_attention_heads} heads."
