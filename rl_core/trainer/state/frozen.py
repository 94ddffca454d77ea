"""One rank's part of a model that only scores: a teacher, or a reference that the recipe names."""

from dataclasses import replace

import torch

from rl_core.config.policy import Precision
from rl_core.model.frozen.spec import FrozenSpec
from rl_core.trainer.forward import PackForward
from rl_core.trainer.kernels.choice import choose_kernels
from rl_core.trainer.model import build_network, kernel_shape
from rl_core.trainer.protocol import TrainerSpec
from rl_core.trainer.state.weights import WeightMap


class FrozenModel:
    """It may be of another family than the policy, so it has kernels and a forward pass of its own."""

    def __init__(self, frozen: FrozenSpec, spec: TrainerSpec, precision: Precision, device: torch.device) -> None:
        settings = frozen.policy.megatron_cfg
        model = replace(frozen.fetched().model, precision=precision)
        self.kernels = choose_kernels(frozen.policy.kernels, kernel_shape(model, settings, device))
        self.network = build_network(model, settings, device, self.kernels).requires_grad_(False)
        WeightMap(self.network, model).load()
        own_spec = spec.model_copy(update={"policy": frozen.policy})
        self.forward = PackForward(model, own_spec, self.network.config, device, self.kernels)
