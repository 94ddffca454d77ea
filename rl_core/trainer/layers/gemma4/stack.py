"""A pipeline stage whose layers also hand on per-layer embeddings, and keys and values that later layers share.

Megatron sends one tensor between stages. So a stage appends to the hidden state all that later stages will need, and
the next one takes it apart. Gradients return by the same way.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import batched
from typing import Any

import torch
from megatron.core import tensor_parallel
from megatron.core.models.hybrid.hybrid_block import HybridStack, HybridStackSubmodules
from megatron.core.transformer import ModuleSpec
from torch import Tensor

from rl_core.model.families.family import SHARING_ATTENTION, SHARING_GLOBAL_ATTENTION
from rl_core.model.source import ModelSpec
from rl_core.trainer.layers.attention import Attend
from rl_core.trainer.layers.gemma4.attention import AttentionLayer
from rl_core.trainer.layers.gemma4.feed_forward import FeedForwardLayer
from rl_core.trainer.layers.gemma4.inputs import input_width
from rl_core.trainer.layers.mixture import MixtureParts
from rl_core.trainer.layers.norm import Norm
from rl_core.trainer.layout import PackLayout


def stack_spec(model: ModelSpec, attend: Attend, windows: Sequence[int | None], parts: MixtureParts | None) -> Any:
    feed_forward = ModuleSpec(FeedForwardLayer, params={"model": model, "parts": parts})
    layers = HybridStackSubmodules(
        attention_layer=ModuleSpec(AttentionLayer, params={"model": model, "attend": attend, "windows": windows}),
        mlp_layer=feed_forward,
        moe_layer=feed_forward,
        final_norm=Norm,
    )
    return ModuleSpec(_Stack, params={"model": model}, submodules=layers)


@dataclass
class _Stream:
    """All that passes between two layers. The keys are the numbers of the checkpoint's layers."""

    hidden: Tensor
    embeddings: dict[int, Tensor]
    """Those of the layers that are still to come."""
    keys_and_values: dict[int, Tensor]
    """Those of earlier layers that a layer to come shares."""


class _Stack(HybridStack):  # type: ignore[misc]
    def __init__(self, *arguments: Any, model: ModelSpec, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.model = model
        self.sources = _sources(model)
        self.first = (self.layers[0].layer_number - 1) // 2

    def forward(self, hidden_states: Tensor, *_: Any, packed_seq_params: PackLayout, **__: Any) -> Any:
        stream = self._take_apart(hidden_states if self.pre_process else self.input_tensor)
        for number, halves in enumerate(batched(self.layers, 2), self.first):
            self._advance(stream, number, halves, packed_seq_params)
        return self.final_norm(stream.hidden) if self.post_process else self._join(stream, end=number + 1)

    def _advance(self, stream: _Stream, number: int, halves: Sequence[Any], layout: PackLayout) -> None:
        attention, feed_forward = halves
        is_source = number in self.sources.values()

        def layer(hidden: Tensor, embedding: Tensor | None, shared: Tensor | None) -> tuple[Tensor, ...]:
            hidden, keys_and_values = attention(hidden, shared, layout)
            hidden = feed_forward(hidden, embedding, layout.routing)
            return (hidden, keys_and_values) if is_source else (hidden,)

        is_recomputed = self.config.recompute_granularity == "full" and self.training
        run = partial(tensor_parallel.checkpoint, layer, False) if is_recomputed else layer
        shared = stream.keys_and_values[self.sources[number]] if number in self.sources else None
        outputs = run(stream.hidden, stream.embeddings.pop(number, None), shared)
        stream.hidden = outputs[0]
        if is_source:
            stream.keys_and_values[number] = outputs[1]

    def _join(self, stream: _Stream, end: int) -> Tensor:
        """Keys and values are divided by heads and not by tokens, so they only take the shape of the hidden state."""
        rows = len(stream.hidden)
        shared = [stream.keys_and_values[source].reshape(rows, 1, -1) for source in self._crossing(end)]
        return torch.cat([stream.hidden, *stream.embeddings.values(), *shared], dim=-1)

    def _take_apart(self, joined: Tensor) -> _Stream:
        model = self.model
        ranks = self.tp_group.size()
        tokens_per_row = ranks if self.config.sequence_parallel else 1
        embedded = range(self.first, model.config.num_hidden_layers) if input_width(model) else range(0)
        head_shapes = {}
        for source in self._crossing(self.first):
            heads = model.family.heads(model.config, model.family.layers(model.config)[source][0])
            head_shapes[source] = (max(1, heads.keys // ranks), heads.size)
        widths = [self.config.hidden_size] + [input_width(model)] * len(embedded)
        widths += [2 * tokens_per_row * count * size for count, size in head_shapes.values()]
        pieces = iter(joined.split(widths, dim=-1))
        return _Stream(
            hidden=next(pieces).contiguous(),
            embeddings={number: next(pieces) for number in embedded},
            keys_and_values={source: next(pieces).reshape(2, -1, *shape) for source, shape in head_shapes.items()},
        )

    def _crossing(self, boundary: int) -> list[int]:
        """Returns the layers before this one whose keys and values it or a later one shares."""
        return sorted({source for layer, source in self.sources.items() if source < boundary <= layer})


def _sources(model: ModelSpec) -> dict[int, int]:
    """Maps each layer that has no keys and values of its own to the last one with the same window that has."""
    sources = {}
    last_by_window: dict[int | None, int] = {}
    for number, symbols in enumerate(model.family.layers(model.config)):
        window = model.family.window(model.config, number)
        if symbols[0] in (SHARING_ATTENTION, SHARING_GLOBAL_ATTENTION):
            sources[number] = last_by_window[window]
        else:
            last_by_window[window] = number
    return sources
