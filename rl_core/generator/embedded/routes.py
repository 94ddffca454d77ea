"""Records which experts a transformers model sends each token to."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

type Routes = NDArray[np.int16]
"""[tokens, layers that have a router, top k], sorted along top k."""


class RouteRecorder:
    """Watches the input of each layer's experts. Routers differ by family, but all experts are called alike."""

    def __init__(self, model: nn.Module) -> None:
        self._chosen: list[Tensor] = []
        for name, module in model.named_modules():
            if name.endswith(".experts"):
                module.register_forward_pre_hook(self._record)

    def take(self) -> Routes:
        """Returns the routes of the one forward pass since the last call, row after row."""
        routes = torch.stack(self._chosen, 1).sort().values
        self.clear()
        return routes.cpu().numpy().astype(np.int16)

    def clear(self) -> None:
        self._chosen.clear()

    def _record(self, module: nn.Module, arguments: tuple[Any, ...]) -> None:
        _hidden, chosen, _weights = arguments
        self._chosen.append(chosen)
