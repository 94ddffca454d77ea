"""Works out what a recipe means on this machine: the model, its chat format, the layout and the memory."""

from dataclasses import dataclass

import torch

from rl_core.chat.template import Chat
from rl_core.chat.tokenizer import tokenizer_repository
from rl_core.cluster.layout import Layout, plan_layout
from rl_core.config.recipe import Recipe
from rl_core.model.checkpoint import check_weights
from rl_core.model.hub import Repository
from rl_core.model.source import ModelSpec, describe_model
from rl_core.run.memory.estimate import Estimate, estimate_needs
from rl_core.system.hardware import describe_hardware


@dataclass(frozen=True)
class Plan:
    model: ModelSpec
    tokenizer_source: Repository
    chat: Chat
    layout: Layout
    estimate: Estimate
    hardware: str
    gpu_gib: float | None
    """The memory of each GPU, if this machine has any."""
    replays_routes: bool
    """The generator must return the experts that it chose."""


def plan_run(recipe: Recipe) -> Plan:
    model = describe_model(recipe.policy)
    check_weights(model)
    gpus = torch.cuda.device_count()
    layout = plan_layout(recipe, model.split_limits, gpus)
    return Plan(
        model=model,
        tokenizer_source=tokenizer_repository(recipe.policy.tokenizer, model),
        chat=Chat(recipe.policy, model),
        layout=layout,
        estimate=estimate_needs(recipe, model, layout),
        hardware=describe_hardware(),
        gpu_gib=torch.cuda.get_device_properties(0).total_memory / 2**30 if gpus else None,
        replays_routes=recipe.policy.router_replay.enabled,
    )
