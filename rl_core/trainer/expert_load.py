"""Adds up what the routers counted in an update, for the metrics and for the experts' biases."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from rl_core.model.source import ModelSpec
from rl_core.trainer.layers.router import Router


class ExpertLoad:
    """The load of the tokens in the held gradient. Each sequence counts whole, however it was packed."""

    def __init__(self, network: Any, model: ModelSpec, device: torch.device) -> None:
        self.routers = [module for module in network.modules() if isinstance(module, Router)]
        self.all_routers = len(model.family.router_layers(model.config))
        self.experts = model.experts.count if model.experts else 0
        self.device = device

    def clear(self) -> None:
        for router in self.routers:
            router.tally = None

    def finish(self, bias_update_rate: float) -> dict[str, float]:
        """Moves each expert's bias against its load, and returns the metrics. All ranks must call it together."""
        if not self.all_routers:
            return {}
        tallies = torch.zeros(self.all_routers, self.experts + 2, dtype=torch.int64, device=self.device)
        for router in self.routers:
            if router.tally is not None:
                tallies[router.number] = router.tally
        dist.all_reduce(tallies)
        if bias_update_rate:
            for router in self.routers:
                counts = tallies[router.number, : self.experts]
                router.expert_bias += bias_update_rate * (counts.sum() - counts * self.experts).sign()
        return _metrics(tallies.cpu().double())


def _metrics(tallies: Tensor) -> dict[str, float]:
    counts, replayed, rerouted = tallies.tensor_split([-2, -1], dim=1)
    if not counts.any():
        return {}
    busiest = counts.amax(1) / counts.mean(1)
    metrics = {
        "moe/peak_load_mean": busiest.mean(),
        "moe/peak_load_max": busiest.max(),
        "moe/idle_experts": (counts == 0).double().mean(),
    }
    if replayed.any():
        metrics["moe/rerouted_share"] = rerouted.sum() / replayed.sum()
    return {name: value.item() for name, value in metrics.items()}
