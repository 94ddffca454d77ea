"""Works out what a recipe means on this machine: the model, its chat format, the layout and the memory."""

import os
import platform
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import torch

from rl_core.cluster.layout import Layout, plan_layout
from rl_core.config.recipe import Recipe
from rl_core.model.chat import Chat
from rl_core.model.source import ModelSpec, describe_model
from rl_core.run.estimate import Estimate, estimate_needs


@dataclass(frozen=True)
class Plan:
    model: ModelSpec
    chat: Chat
    layout: Layout
    estimate: Estimate
    hardware: str
    gpu_gib: float | None
    """The memory of each GPU, if this machine has any."""


def plan_run(recipe: Recipe) -> Plan:
    model = describe_model(recipe.policy)
    gpus = torch.cuda.device_count()
    layout = plan_layout(recipe, model.split_limits, gpus)
    estimate = estimate_needs(recipe, model, layout)
    chat = Chat(recipe.policy, model)
    if not gpus:
        return Plan(model, chat, layout, estimate, f"{os.cpu_count()} cores of {cpu_name()}", gpu_gib=None)
    gpu = torch.cuda.get_device_properties(0)
    return Plan(model, chat, layout, estimate, f"{gpus} × {gpu.name}", gpu_gib=gpu.total_memory / 2**30)


def cpu_name() -> str:
    with suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.machine()
