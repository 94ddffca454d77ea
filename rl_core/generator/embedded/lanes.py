"""The fast way to decode, for models whose attention is plain: a prompt's keys and values are held only once.

A lane is one row of the KV cache, and each of its replies has a slot. After the prompt, the row holds one entry for
each slot at each decoding step, and a mask shows a reply only the prompt and its own slot's entries. The cache is
allocated once and never copied.

A recurrent layer's state differs for each reply, and starts as a copy of the prompt's final state.
"""

import math
from collections.abc import Callable, Iterator
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface, DynamicCache

from rl_core.generator.embedded.decoding import PREFILL_TOKENS, DecodeBatch, Decoder, Lanes
from rl_core.generator.embedded.recurrent import empty_states, join_states
from rl_core.model.families.family import ATTENTION, DELTA, MAMBA, MIXTURE, MLP
from rl_core.model.source import ModelSpec

_LANE_ATTENTION = "winnow_lanes"
_LANE_LAYERS = {ATTENTION, DELTA, MAMBA, MLP, MIXTURE}
_OTHER_ATTENTION = ("sliding_window", "s_aux", "softcap")
"""The options by which a transformers model asks for a window, for sinks, or for a cap on the scores."""

type Attend = Callable[[int, Tensor, Tensor, Tensor, float], Tensor]
"""Takes a layer's number, its queries, keys and values, and the scale. All tensors are [tokens, heads, head size]."""


class _NotPlainAttention(Exception):
    """A layer asked for something that lanes do not compute."""


def _attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, *_: Any, attend: Attend, scaling: float, **options: Any
) -> Any:
    """Adapts an `Attend` function to transformers, which passes [rows, heads, tokens, head size]."""
    if any(options.get(option) is not None for option in _OTHER_ATTENTION):
        raise _NotPlainAttention
    rows = len(query)
    query = query.transpose(1, 2).flatten(0, 1)
    key = key.transpose(1, 2).flatten(0, 1)
    value = value.transpose(1, 2).flatten(0, 1)
    output = attend(module.layer_idx, query, key, value, scaling)
    return output.unflatten(0, (rows, -1)), None


AttentionInterface.register(_LANE_ATTENTION, _attention)


@torch.inference_mode()
def switch_to_lanes(spec: ModelSpec, model: Any) -> bool:
    """Gives the model the lanes' attention if that is right for it, and returns whether it did.

    The family must declare only layers that lanes know. One token then shows what each layer asks of attention.
    """
    if not set(spec.family.layer_pattern(spec.config)) <= _LANE_LAYERS:
        return False
    own_attention = model.config._attn_implementation
    model.config._attn_implementation = _LANE_ATTENTION
    token = torch.zeros(1, 1, dtype=torch.long, device=model.device)
    try:
        model.model(token, use_cache=False, attend=lambda layer, query, *_: query)
    except _NotPlainAttention:
        model.config._attn_implementation = own_attention
        return False
    return True


class LaneBatch(DecodeBatch):
    def __init__(self, decoder: Decoder, lanes: Lanes) -> None:
        super().__init__(decoder, lanes)
        spec = decoder.spec
        self.slot_of = {reply: slot for lane in lanes for slot, reply in enumerate(lane)}
        self.num_slots = max(map(len, lanes))
        attending = [number for number, symbols in enumerate(spec.family.layers(spec.config)) if ATTENTION in symbols]
        self.cache_layer = {number: index for index, number in enumerate(attending)}
        self.logit_multiplier = spec.family.multipliers(spec.config).logits
        self.cache_used = max(map(len, self.prompts))
        """How many entries of each cache row are in use."""
        self.states: DynamicCache | None = None
        """The states of the recurrent layers, if there are any."""

    def cache_bytes(self) -> int:
        return math.prod(self._cache_shape()) * self.decoder.spec.dtype.itemsize

    def _cache_shape(self) -> tuple[int, ...]:
        """Returns [attention layers, keys and values, lanes, key heads, entries, head size]."""
        spec = self.decoder.spec
        steps = max(reply.request.max_tokens for reply in self.slot_of) - 1
        length = max(map(len, self.prompts)) + steps * self.num_slots
        return len(self.cache_layer), 2, len(self.lanes), spec.config.num_key_value_heads, length, spec.head_size

    def _prefill(self) -> Tensor:
        shape = self._cache_shape()
        self.cache = torch.empty(shape, dtype=self.decoder.spec.dtype, device=self.device)
        self.cache[..., : self.cache_used, :] = 0  # Masked entries must still be finite.
        self.bias = self._attention_bias(cache_length=shape[-2], replies_start=self.cache_used)
        if self.decoder.state_bytes:
            # Prompts cannot run end to end here, because a recurrent layer would carry one into the next.
            states = [empty_states(self.model.config) for _ in self.lanes]
            hidden = [self._prefill_lanes(range(row, row + 1), own) for row, own in enumerate(states)]
            self.states = join_states(states)
        else:
            hidden = [self._prefill_lanes(rows, None) for rows in self._prefill_batches()]
        return self._logits(torch.cat(hidden)[[self.lane_of[reply] for reply in self.live]])

    def _attention_bias(self, cache_length: int, replies_start: int) -> Tensor:
        """Returns 0 where a reply may see a cache entry, and minus infinity elsewhere.

        The shape is [lanes, 1, query heads per key head × slots, entries].
        """
        entries = self._tensor(np.arange(cache_length))
        slots = self._tensor(np.arange(self.num_slots))
        prompt_lengths = self._tensor([len(prompt) for prompt in self.prompts])
        slot_of_entry = (entries - replies_start) % self.num_slots
        in_own_reply = (entries >= replies_start) & (slot_of_entry == slots[:, None])  # [slots, entries]
        in_prompt = entries < prompt_lengths[:, None, None]  # [lanes, 1, entries]
        config = self.model.config
        queries_per_key = config.num_attention_heads // config.num_key_value_heads
        visible = (in_prompt | in_own_reply).repeat(1, queries_per_key, 1)[:, None]
        return torch.zeros_like(visible, dtype=self.cache.dtype).masked_fill_(~visible, -torch.inf)

    def _prefill_batches(self) -> Iterator[range]:
        """Splits the lanes into ranges of at most `PREFILL_TOKENS` prompt tokens. A longer prompt goes alone."""
        start = 0
        tokens = 0
        for row, prompt in enumerate(self.prompts):
            if tokens and tokens + len(prompt) > PREFILL_TOKENS:
                yield range(start, row)
                start = row
                tokens = 0
            tokens += len(prompt)
        yield range(start, len(self.prompts))

    def _prefill_lanes(self, rows: range, states: DynamicCache | None) -> Tensor:
        """Runs some lanes' prompts end to end and fills their cache rows. Returns each one's last hidden state."""
        lengths = [len(self.prompts[row]) for row in rows]

        def attend(layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
            # Each of these has a [heads, prompt tokens, head size] tensor for each lane.
            queries = query.transpose(0, 1).split(lengths, 1)
            keys = key.transpose(0, 1).split(lengths, 1)
            values = value.transpose(0, 1).split(lengths, 1)
            cache = self.cache[self.cache_layer[layer]]
            outputs = []
            for index, row in enumerate(rows):
                cache[0, row, :, : lengths[index]] = keys[index]
                cache[1, row, :, : lengths[index]] = values[index]
                output = scaled_dot_product_attention(
                    queries[index][None],
                    keys[index][None],
                    values[index][None],
                    is_causal=True,
                    scale=scale,
                    enable_gqa=True,
                )
                outputs.append(output[0].transpose(0, 1))
            return torch.cat(outputs)

        ids = [token for row in rows for token in self.prompts[row]]
        positions = [position for length in lengths for position in range(length)]
        hidden = self._forward(self._tensor([ids]), self._tensor([positions]), attend, states)
        ends = list(accumulate(lengths))
        if self.decoder.recorder:
            for row, routes in zip(rows, np.split(self.decoder.recorder.take(), ends[:-1]), strict=True):
                self._add_prompt_routes(row, routes)
        return hidden[[end - 1 for end in ends]]

    def _select_rows(self, rows: Tensor) -> None:
        if self.states is not None:
            self.states.reorder_cache(rows)  # type: ignore[arg-type]

    def _decode(self, ids: Tensor, positions: Tensor) -> Tensor:
        rows, slots = self._tensor([(self.lane_of[reply], self.slot_of[reply]) for reply in self.live]).T
        start = self.cache_used
        self.cache_used += self.num_slots
        new_entries = start + slots
        bias = self.bias[..., : self.cache_used].contiguous()
        cache = self.cache[..., : self.cache_used, :]
        cache[..., start:, :] = 0
        # Query heads that share a key head are folded into the query dimension, so its keys are read once.
        num_lanes, key_heads = cache.shape[2:4]
        queries_per_key = bias.shape[2] // self.num_slots
        queries = cache.new_zeros(num_lanes, key_heads, queries_per_key, self.num_slots, cache.shape[-1])

        def attend(layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
            keys, values = cache[self.cache_layer[layer]]
            keys[rows, :, new_entries] = key
            values[rows, :, new_entries] = value
            queries[rows, :, :, slots] = query.unflatten(1, (key_heads, queries_per_key))
            output = scaled_dot_product_attention(queries.flatten(2, 3), keys, values, bias, scale=scale)
            output = torch.unflatten(output, 2, (queries_per_key, self.num_slots))
            return output[rows, :, :, slots].flatten(1, 2)

        return self._logits(self._forward(ids, positions, attend, self.states))

    def _forward(self, ids: Tensor, positions: Tensor, attend: Attend, states: DynamicCache | None) -> Tensor:
        """Returns the last layer's output: [tokens, hidden size]."""
        output = self.model.model(ids, position_ids=positions, cache=states, use_cache=False, attend=attend)
        hidden: Tensor = output.last_hidden_state.flatten(0, 1)
        return hidden

    def _logits(self, hidden: Tensor) -> Tensor:
        logits: Tensor = self.model.lm_head(hidden)
        return logits if self.logit_multiplier == 1 else logits * self.logit_multiplier
