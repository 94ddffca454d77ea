"""Adds further features of images to the outputs of the first layers, as Qwen3-VL does."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor


@dataclass(frozen=True)
class Deepstack:
    places: Tensor
    """The placeholders among this rank's tokens."""
    levels: list[Tensor]
    """For each of the first layers, what is added at those places: [places, 1, hidden size]."""


def split_off_deepstack(embedded: Tensor, places: Tensor, features: Tensor) -> tuple[Tensor, Deepstack]:
    """Takes `features` as [places, levels, hidden size], and returns the embeddings with which the layers must begin.

    A recomputed layer has a backward pass of its own, which would run through the whole tower. So the layers get
    detached levels, whose gradients go on to the tower together with that of the embeddings.
    """
    levels = [level.requires_grad_(features.requires_grad) for level in features.detach().split(1, dim=1)]
    if features.requires_grad:
        embedded = _PassOnGradients.apply(embedded, features, levels)
    return embedded, Deepstack(places, levels)


def add_deepstack(layers: Sequence[Any]) -> None:
    """Makes each of these layers add its level, which it finds in the pack's layout."""
    for level, layer in enumerate(layers):
        layer.register_forward_hook(partial(_add_level, level), with_kwargs=True)


def _add_level(level: int, _layer: Any, _inputs: Any, options: dict[str, Any], output: tuple[Tensor, Any]) -> Any:
    deepstack = options["packed_seq_params"].deepstack
    if deepstack is None:
        return output
    hidden, context = output
    return hidden.index_add(0, deepstack.places, deepstack.levels[level]), context


class _PassOnGradients(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, embedded: Tensor, _features: Tensor, levels: list[Tensor]) -> Tensor:
        context.levels = levels
        return embedded.clone()

    @staticmethod
    def backward(context: Any, upstream: Tensor) -> tuple[Tensor, Tensor, None]:
        return upstream, torch.cat([level.grad for level in context.levels], dim=1), None
