"""The second half of a layer: an MLP, maybe with routed experts beside it, and then the layer's own embedding."""

import copy
import math
from functools import partial
from typing import Any

import torch
from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear
from megatron.core.transformer.mlp import MLPSubmodules
from megatron.core.transformer.module import MegatronModule
from torch import Tensor
from torch.nn.functional import rms_norm

from rl_core.model.families.family import WIDE_MLP, Experts
from rl_core.model.source import ModelSpec
from rl_core.trainer.kernels.layers import FusedMlp
from rl_core.trainer.layers.gemma4.inputs import OwnInput, input_width
from rl_core.trainer.layers.mixture import Mixture, MixtureParts, gated
from rl_core.trainer.layers.norm import Norm
from rl_core.trainer.layers.router import Router
from rl_core.trainer.layers.whole import whole_parameter
from rl_core.trainer.layout import Routing


class FeedForwardLayer(MegatronModule):  # type: ignore[misc]
    def __init__(
        self,
        model: ModelSpec,
        parts: MixtureParts | None,
        *,
        config: Any,
        layer_number: int,
        pg_collection: Any,
        **_: Any,
    ) -> None:
        super().__init__(config)
        self.layer_number = layer_number
        self.tp_group = pg_collection.tp
        symbol = model.family.layer_pattern(model.config)[layer_number - 1]
        self.pre_mlp_layernorm = _norm(config)
        self.mlp = _mlp(config, config.ffn_hidden_size * (2 if symbol == WIDE_MLP else 1), self.tp_group)
        if parts:
            self.mlp = _MlpWithExperts(self.mlp, parts, config, pg_collection)
            self.mlp.set_layer_number(layer_number)
        self.output_norm = _norm(config)
        self.own_input = OwnInput(config, input_width(model)) if input_width(model) else None
        self.register_buffer("layer_scalar", torch.empty(1))

    def forward(self, hidden: Tensor, embedding: Tensor | None, routing: Routing) -> Any:
        output, _ = self.mlp(self.pre_mlp_layernorm(hidden), residual=hidden, routing=routing)
        hidden = hidden + self.output_norm(output)
        if self.own_input:
            hidden = hidden + self.own_input(hidden, embedding)
        return hidden * self.layer_scalar


class _ScaledRouter(Router):
    """A router that normalises its own input, and has a trained factor on each expert's weight."""

    def __init__(self, config: Any, pg_collection: Any, experts: Experts) -> None:
        super().__init__(config, pg_collection, experts)
        self.scale = whole_parameter(config, config.hidden_size)
        self.expert_scale = whole_parameter(config, experts.count)

    def forward(self, tokens: Tensor, routing: Routing) -> tuple[Tensor, Tensor]:
        size = self.config.hidden_size
        normalised = rms_norm(tokens, [size], eps=self.config.layernorm_epsilon)
        chosen, weights = super().forward(normalised * self.scale / math.sqrt(size), routing)
        return chosen, weights * self.expert_scale.float().expand(len(chosen), -1).gather(1, chosen)


class _MlpWithExperts(Mixture):
    """The sum of an MLP and of routed experts, each with its own norms. It is called as Megatron's MLP is."""

    router_class = _ScaledRouter

    def __init__(self, dense: Any, parts: MixtureParts, config: Any, pg_collection: Any) -> None:
        super().__init__(parts, config=config, pg_collection=pg_collection)
        self.dense = dense
        self.dense_output_norm = _norm(config)
        self.routed_input_norm = _norm(config)
        self.routed_output_norm = _norm(config)

    def forward(self, hidden: Tensor, routing: Routing, residual: Tensor) -> tuple[Tensor, None]:  # type: ignore[override]
        dense, _ = self.dense(hidden)
        routed = self.route(self.routed_input_norm(residual), residual, routing)
        return self.dense_output_norm(dense) + self.routed_output_norm(routed), None


def _norm(config: Any) -> Norm:
    return Norm(config, config.hidden_size, config.layernorm_epsilon)


def _mlp(config: Any, width: int, group: Any) -> Any:
    config = copy.copy(config)  # Megatron takes the width of the second matrix from here, whatever it is told.
    config.ffn_hidden_size = width
    linears = MLPSubmodules(linear_fc1=ColumnParallelLinear, linear_fc2=RowParallelLinear)
    mlp = FusedMlp(config, linears, ffn_hidden_size=width, tp_group=group)
    mlp.swiglu = partial(gated, config.activation_func)  # Megatron's own would keep one more copy of the values.
    return mlp
