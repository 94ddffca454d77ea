"""What a recipe comes to on this machine."""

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


def plan_run(recipe: Recipe) -> Plan:
    model, gpus = describe_model(recipe.policy), torch.cuda.device_count()
    layout = plan_layout(recipe, model.config, gpus)
    device = torch.cuda.get_device_properties(0) if gpus else None
    hardware = f"{gpus} × {device.name}" if device else f"{os.cpu_count()} cores of {cpu_name()}"
    estimate = estimate_needs(recipe, model, layout)
    return Plan(
        model, Chat(recipe.policy, model), layout, estimate, hardware, device.total_memory / 2**30 if device else None
    )


def cpu_name() -> str:
    with suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.machine()
