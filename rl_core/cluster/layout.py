"""Decides which GPUs train and which generate, and checks that the model can be split that way."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from importlib.util import find_spec
from itertools import batched
from typing import Literal

from rl_core.cluster.transport import Transport, choose_transport, unmet_needs
from rl_core.config.policy.generation import Vllm
from rl_core.config.policy.parallelism import SplitLimits
from rl_core.config.recipe import Recipe
from rl_core.errors import BadInput, install_hint

INSTALL_VLLM = install_hint("vllm")
_COLOCATED = "policy.generation.colocated"


@dataclass(frozen=True)
class Slot:
    """Some of the GPUs of one node."""

    node: int
    gpus: tuple[int, ...]


@dataclass(frozen=True)
class Shares:
    """What the budget gives each engine of a GPU's memory. None leaves it to the recipe, or to the engine."""

    vllm: float | None = None
    """It is vLLM's `gpu_memory_utilization`."""
    cache_bytes: int | None = None
    """The size of vLLM's cache. vLLM cannot measure it while the trainer starts beside it."""
    sequences: int | None = None
    """The most sequences that vLLM runs at once."""
    trainer_bytes: int | None = None
    """The most that a rank's allocator may hold, so that it never takes what vLLM is about to need."""
    stays: Literal["nothing", "weights", "state"] = "nothing"
    """What the trainer leaves on the GPU in vLLM's turn. Its state is the weights, the reference and the optimizer."""


@dataclass(frozen=True)
class Layout:
    backend: Literal["vllm", "transformers", "none"]
    """The generator. A run on stored samples has none."""
    trainer: list[Slot]
    """The trainer has a slot on each of its nodes."""
    servers: list[Slot]
    """Each vLLM server that Winnow starts has a slot, on its first node."""
    takes_turns: bool = False
    """The engines do not fit on their shared GPUs together, so each makes room while the other works."""
    warnings: tuple[str, ...] = ()
    nodes_per_server: int = 1
    """A server that spans nodes also has the same GPUs on the nodes that follow its first."""
    shares_gpus: bool = False
    """The servers and the trainer are on the same GPUs."""
    weight_transport: Transport = "folder"
    shares: Shares = Shares()

    @property
    def ranks(self) -> int:
        return sum(len(slot.gpus) for slot in self.trainer)

    @property
    def works_side_by_side(self) -> bool:
        """Whether the trainer has processors of its own, which are idle while it waits for rollouts."""
        return self.backend == "vllm" and not self.shares_gpus

    @property
    def server_size(self) -> int:
        """The number of GPUs that each server has."""
        return len(self.servers[0].gpus) * self.nodes_per_server


def plan_layout(recipe: Recipe, limits: SplitLimits, gpus_here: int) -> Layout:
    """Places the engines on the recipe's cluster. `gpus_here` counts the GPUs that this process can see."""
    cluster = recipe.cluster
    if 0 < gpus_here < cluster.gpus_per_node and not cluster.trainer_pool:
        raise BadInput(
            f"cluster.gpus_per_node is {cluster.gpus_per_node}, but this run has {gpus_here} GPUs. On a work pool, "
            "ask for more with the job variable `gpus`."
        )
    if gpus_here and cluster.num_nodes > 1 and not (cluster.launcher or cluster.trainer_pool):
        raise BadInput("cluster.num_nodes is above 1, so cluster.launcher must say how to reach the other nodes.")
    layout = _choose_layout(recipe, gpus_here)
    if problem := next(_parallelism_errors(recipe, limits, layout), None):
        raise BadInput(problem)
    if recipe.policy.generates_in_fp8 and layout.backend != "vllm":
        raise BadInput(
            "policy.generation.vllm_cfg.precision is fp8, and this run has the embedded transformers generator. "
            "FP8 needs policy.generation.backend: vllm."
        )
    if recipe.policy.caches_in_fp8 and layout.backend != "vllm":
        raise BadInput(
            "policy.generation.vllm_cfg.kv_cache_dtype asks for an FP8 cache, and this run has the embedded "
            "transformers generator. It needs policy.generation.backend: vllm."
        )
    transport = choose_transport(recipe, layout)
    if need := next(unmet_needs(transport, recipe, layout, gpus_here), None):
        raise BadInput(
            f"policy.generation.weight_transport is {transport}, which needs {need} The `folder` transport does not."
        )
    return replace(layout, weight_transport=transport)


def gpus_of_flow(recipe: Recipe) -> int:
    """Returns how many GPUs the flow's own host needs. Engines on work pools ask for theirs themselves."""
    cluster = recipe.cluster
    generation = recipe.policy.generation
    generating = generation.colocated.resources.gpus_per_node or generation.vllm_cfg.tensor_parallel_size
    if not cluster.trainer_pool:
        return cluster.gpus_per_node
    return 0 if cluster.generator_pool or generation.vllm_cfg.urls or not recipe.generates else generating


def _choose_layout(recipe: Recipe, gpus_here: int) -> Layout:
    cluster = recipe.cluster
    generation = recipe.policy.generation
    nodes = [Slot(node, tuple(range(cluster.gpus_per_node))) for node in range(cluster.num_nodes)]
    if not recipe.generates:
        return Layout("none", nodes, servers=[])
    if generation.backend == "transformers":
        return Layout("transformers", nodes, servers=[])
    if generation.vllm_cfg.urls:
        return Layout("vllm", nodes, servers=[])

    has_vllm = bool(generation.vllm_cfg.command or find_spec("vllm"))
    wants_vllm = generation.backend == "vllm" or (gpus_here > 0 and has_vllm)
    if cluster.generator_pool or (cluster.trainer_pool and wants_vllm):
        return _pool_layout(recipe, nodes)
    if wants_vllm:
        warnings = () if has_vllm else (f"vLLM is missing. {INSTALL_VLLM}",)
        return _cluster_layout(recipe, nodes, gpus_here, warnings)
    warning = f"FALLING BACK to the transformers generator, which is far slower on a GPU than vLLM. {INSTALL_VLLM}"
    return Layout("transformers", nodes, servers=[], warnings=(warning,) if gpus_here else ())


def _pool_layout(recipe: Recipe, nodes: list[Slot]) -> Layout:
    """Places engines when one is on a work pool. `cluster` is then the trainer's, and generation comes on top."""
    colocated = recipe.policy.generation.colocated
    if colocated.enabled:
        raise BadInput(f"An engine on a work pool has GPUs of its own, so {_COLOCATED}.enabled cannot be true.")
    server_size = recipe.policy.generation.vllm_cfg.tensor_parallel_size
    gpus = (colocated.resources.num_nodes or 1) * (colocated.resources.gpus_per_node or server_size)
    servers = _divide_among_servers(Slot(0, tuple(range(gpus))), server_size)
    if not recipe.cluster.generator_pool:
        return Layout("vllm", nodes, servers)
    # Each node of each server is a job of its own, which counts its GPUs from 0.
    nodes_per_server = _nodes_per_server(server_size, colocated.resources.gpus_per_node or server_size)
    job = Slot(0, tuple(range(server_size // nodes_per_server)))
    return Layout("vllm", nodes, [job] * len(servers), nodes_per_server=nodes_per_server)


def _cluster_layout(recipe: Recipe, nodes: list[Slot], gpus_here: int, warnings: tuple[str, ...]) -> Layout:
    """Places the trainer and the vLLM servers on the same cluster, where they share its GPUs or divide them."""
    colocated = recipe.policy.generation.colocated
    asynchronous = recipe.grpo.async_grpo.enabled
    if colocated.enabled and asynchronous:
        raise BadInput(f"grpo.async_grpo generates while it trains, so {_COLOCATED}.enabled cannot be true.")
    shares_gpus = not asynchronous if colocated.enabled is None else colocated.enabled
    is_one_cpu_rank = not gpus_here and nodes == [Slot(0, (0,))] and not colocated.changed()
    server_size = recipe.policy.generation.vllm_cfg.tensor_parallel_size
    nodes_per_server = _nodes_per_server(server_size, recipe.cluster.gpus_per_node) if len(nodes) > 1 else 1
    if shares_gpus or is_one_cpu_rank:
        training = nodes
        generating = nodes
    else:
        training, generating = _divide_cluster(recipe, nodes, nodes_per_server)
    if len(generating) % nodes_per_server:
        raise BadInput(
            f"vllm_cfg.tensor_parallel_size ({server_size}) makes each server span {nodes_per_server} nodes, which "
            f"must divide generation's {len(generating)} nodes."
        )
    first_nodes = generating[::nodes_per_server]
    servers = [part for node in first_nodes for part in _divide_among_servers(node, server_size // nodes_per_server)]
    return Layout("vllm", training, servers, shares_gpus, warnings, nodes_per_server, shares_gpus)


def _nodes_per_server(server_size: int, gpus_per_node: int) -> int:
    if server_size > gpus_per_node and server_size % gpus_per_node:
        raise BadInput(
            f"A server that spans nodes takes whole ones, so vllm_cfg.tensor_parallel_size ({server_size}) must be a "
            f"multiple of a node's {gpus_per_node} GPUs."
        )
    return max(1, server_size // gpus_per_node)


def _divide_cluster(recipe: Recipe, nodes: list[Slot], nodes_per_server: int) -> tuple[list[Slot], list[Slot]]:
    """Returns the slots that train and those that generate. Generation takes the last GPUs, or the last nodes."""
    generation = recipe.policy.generation
    resources = generation.colocated.resources
    if len(nodes) == 1:
        taken = resources.gpus_per_node or generation.vllm_cfg.tensor_parallel_size
        training = [Slot(0, nodes[0].gpus[:-taken])]
        generating = [Slot(0, nodes[0].gpus[-taken:])]
    else:
        if resources.gpus_per_node not in (None, recipe.cluster.gpus_per_node):
            raise BadInput(f"With several nodes, generation takes whole ones: set {_COLOCATED}.resources.num_nodes.")
        taken = resources.num_nodes or nodes_per_server
        training = nodes[:-taken]
        generating = nodes[-taken:]
    if not training or not training[0].gpus:
        raise BadInput(f"Generation takes all of the cluster's GPUs. Add some, or lower {_COLOCATED}.resources.")
    return training, generating


def _divide_among_servers(slot: Slot, server_size: int) -> list[Slot]:
    if len(slot.gpus) % server_size:
        raise BadInput(f"vllm_cfg.tensor_parallel_size ({server_size}) must divide generation's {len(slot.gpus)} GPUs.")
    return [Slot(slot.node, gpus) for gpus in batched(slot.gpus, server_size)]


def _parallelism_errors(recipe: Recipe, limits: SplitLimits, layout: Layout) -> Iterator[str]:
    yield from recipe.policy.megatron_cfg.parallelism.errors(layout.ranks, limits)
    if layout.servers:
        yield from _server_errors(recipe.policy.generation.vllm_cfg, limits)


def _server_errors(settings: Vllm, limits: SplitLimits) -> Iterator[str]:
    """Yields each reason why a vLLM server cannot divide the model in this way."""
    size = settings.tensor_parallel_size
    must_divide = f"vllm_cfg.tensor_parallel_size ({size}) must divide the model's"
    if limits.attention_heads % size:
        yield f"{must_divide} {limits.attention_heads} heads."
    for heads in limits.key_value_heads:
        if heads % size and size % heads:
            yield f"{must_divide} num_key_value_heads ({heads}), or be a multiple of it."
    for dimension, length in limits.tensor_dimensions.items():
        if length % size and dimension != "vocab_size":  # vLLM pads the vocabulary.
            yield f"{must_divide} {dimension} ({length})."
    expert_size = settings.expert_parallel_size
    if expert_size == 1:
        if limits.expert_width % size:
            yield f"{must_divide} expert width ({limits.expert_width}), or vllm_cfg.expert_parallel_size must equal it."
    elif not limits.experts:
        yield f"vllm_cfg.expert_parallel_size is {expert_size}, and the model has no experts."
    elif expert_size != size:
        yield (
            f"vllm_cfg.expert_parallel_size ({expert_size}) must be 1 or vllm_cfg.tensor_parallel_size ({size}), "
            "because vLLM divides the experts among all of a server's GPUs."
        )
    elif limits.experts % expert_size:
        yield f"vllm_cfg.expert_parallel_size ({expert_size}) must divide the model's {limits.experts} experts."
