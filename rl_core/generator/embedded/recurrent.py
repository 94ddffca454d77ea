"""Holds the states of recurrent layers in transformers' cache, while attention's keys and values are held elsewhere."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import DynamicCache, DynamicLayer, LinearAttentionLayer

from rl_core.model.families.family import DELTA, MAMBA
from rl_core.model.source import ModelSpec


class _KeepNothing(DynamicLayer):
    """The cache of an attention layer that hands on the new keys and values alone."""

    def update(self, key_states: Tensor, value_states: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        return key_states, value_states


def empty_states(config: Any) -> DynamicCache:
    cache = DynamicCache(config=config)
    no_cache = _KeepNothing()  # type: ignore[no-untyped-call]
    cache.layers = [layer if isinstance(layer, LinearAttentionLayer) else no_cache for layer in cache.layers]
    return cache


def join_states(caches: Sequence[DynamicCache]) -> DynamicCache:
    """Appends the rows of the other caches to the first, and returns it."""
    for tables in zip(*map(_state_tables, caches), strict=True):
        for index in tables[0]:
            tables[0][index] = torch.cat([table[index] for table in tables])
    return caches[0]


@torch.inference_mode()
def measure_state_bytes(spec: ModelSpec, model: Any) -> int:
    """Returns the size of one sequence's recurrent states, after a pass over one token."""
    if not {DELTA, MAMBA} & set(spec.family.layer_pattern(spec.config)):
        return 0
    cache = DynamicCache(config=model.config)
    model(torch.zeros(1, 1, dtype=torch.long, device=model.device), cache=cache, use_cache=True)
    return sum(state.nbytes for table in _state_tables(cache) for state in table.values())


def _state_tables(cache: DynamicCache) -> Iterator[dict[int, Any]]:
    for layer in cache.layers:
        if isinstance(layer, LinearAttentionLayer):
            yield layer.conv_states
            yield layer.recurrent_states
