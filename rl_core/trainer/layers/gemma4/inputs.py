"""Per-layer embeddings: the first pipeline stage makes one for each layer, which mixes it into the hidden state."""

import math
from typing import Any

import torch
from megatron.core import tensor_parallel
from megatron.core.transformer.module import MegatronModule
from torch import Tensor

from rl_core.model.source import ModelSpec
from rl_core.trainer.layers.norm import Norm
from rl_core.trainer.layers.whole import WholeLinear


def input_width(model: ModelSpec) -> int:
    """Returns the width of one layer's embedding, which is 0 in a model without them."""
    return int(model.config.hidden_size_per_layer_input or 0)


def attach_layer_inputs(network: Any, model: ModelSpec, device: torch.device) -> None:
    """Makes the network's embedding append all layers' embeddings to its output."""
    if not input_width(model):
        return

    def append(embedding: Any, _arguments: Any, options: dict[str, Any], embedded: Tensor) -> Tensor:
        return torch.cat([embedded, embedding.layer_inputs(options["input_ids"], embedded)], dim=-1)

    network.embedding.layer_inputs = _LayerInputs(model, network.config, network.pg_collection.tp).to(device)
    network.embedding.register_forward_hook(append, with_kwargs=True)


class _LayerInputs(MegatronModule):  # type: ignore[misc]
    def __init__(self, model: ModelSpec, config: Any, group: Any) -> None:
        super().__init__(config)
        self.tp_group = group
        self.width = input_width(model)
        all_layers = model.config.num_hidden_layers * self.width
        options = {"config": config, "init_method": config.init_method, "tp_group": group}
        self.table = tensor_parallel.VocabParallelEmbedding(model.config.vocab_size, all_layers, **options)
        self.projection = tensor_parallel.ColumnParallelLinear(config.hidden_size, all_layers, bias=False, **options)
        self.norm = Norm(config, self.width, config.layernorm_epsilon)

    def forward(self, ids: Tensor, embedded: Tensor) -> Tensor:
        """Takes [1, tokens] and this rank's [tokens, 1, hidden size], and returns [tokens, 1, layers × width]."""
        looked_up = self._own_tokens(self.table(ids.T)) * math.sqrt(self.width)
        columns, _ = self.projection(embedded)
        projected = self._own_tokens(tensor_parallel.gather_from_tensor_model_parallel_region(columns, self.tp_group))
        by_layer = torch.unflatten(projected / math.sqrt(self.config.hidden_size), -1, (-1, self.width))
        normalised: Tensor = self.norm(by_layer).flatten(-2)
        return (normalised + looked_up) / math.sqrt(2)

    def _own_tokens(self, whole: Tensor) -> Tensor:
        if not self.config.sequence_parallel:
            return whole
        own: Tensor = tensor_parallel.scatter_to_sequence_parallel_region(whole, self.tp_group)
        return own


class OwnInput(torch.nn.Module):
    """Gives what a layer adds to the hidden state from its own embedding."""

    def __init__(self, config: Any, width: int) -> None:
        super().__init__()
        self.activation = config.activation_func
        self.per_layer_input_gate = WholeLinear(config, config.hidden_size, width)
        self.per_layer_projection = WholeLinear(config, width, config.hidden_size)
        self.norm = Norm(config, config.hidden_size, config.layernorm_epsilon)

    def forward(self, hidden: Tensor, embedding: Tensor) -> Any:
        gated = self.activation(self.per_layer_input_gate(hidden)) * embedding
        return self.norm(self.per_layer_projection(gated))
