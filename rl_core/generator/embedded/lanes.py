"""The fast way to decode, for models whose attention is plain: a prompt's keys and values are held only once.

A lane is one row of the KV cache, and each of its replies has a slot. After the prompt, the row holds one entry for
each slot at each decoding step, and a mask shows a reply only the prompt and its own slot's entries. The cache is
allocated once and never copied.

A recurrent layer's state differs for each reply, and starts as a copy of the prompt's final state.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from copy import deepcopy
from itertools import accumulate, pairwise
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
from rl_core.samples.prefix_tree import Branch, common_length, prefix_tree

_LANE_ATTENTION = "winnow_lanes"
_LANE_LAYERS = {ATTENTION, DELTA, MAMBA, MLP, MIXTURE}
_OTHER_ATTENTION = ("sliding_window", "s_aux", "softcap")
"""The options by which a transformers model asks for a window, for sinks, or for a cap on the scores."""
_TOKENS_PER_BRANCH = 2
_TOKENS_PER_PASS = 32
"""One more branch in a pass, and one more pass through the model, cost about as much as this many tokens."""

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
    if spec.vision and spec.vision.is_bidirectional:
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


def _attend_causally(query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
    """Takes [heads, tokens, head size], and returns [tokens, heads, head size]. The last keys are the queries' own."""
    earlier = key.shape[1] - query.shape[1]
    mask = query.new_ones(query.shape[1], key.shape[1], dtype=torch.bool).tril(earlier) if earlier else None
    output = scaled_dot_product_attention(
        query[None], key[None], value[None], mask, is_causal=not earlier, scale=scale, enable_gqa=True
    )
    return output[0].transpose(0, 1)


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
        hidden = self._prefill_tree()
        return self._logits(torch.stack([hidden[self.lane_of[reply]] for reply in self.live]))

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

    def _prefill_tree(self) -> dict[int, Tensor]:
        """Computes each common prefix of the prompts once. Returns each lane's last hidden state."""
        # Two images have the same placeholders, so a token is compared together with its image.
        by_lane = [
            np.column_stack([prompt, slots[:, 0]]) for prompt, slots in zip(self.prompts, self.slots, strict=True)
        ]
        order = sorted(range(len(by_lane)), key=lambda row: by_lane[row].astype(">u8").tobytes())
        prompts = [by_lane[row] for row in order]
        common = [common_length(*neighbours) for neighbours in pairwise(prompts)]
        hidden: dict[int, Tensor] = {}
        states: dict[Branch | None, DynamicCache] = {None: empty_states(self.model.config)}
        last_states: dict[int, DynamicCache] = {}
        for branches in self._passes(prefix_tree(list(map(len, prompts)), common, self._is_worth_sharing)):
            rows = [[order[member] for member in branch.members] for branch in branches]
            own_states = None
            if self.decoder.state_bytes:
                (branch,) = branches
                own_states = deepcopy(states[branch.parent])
                states[branch] = own_states
                last_states |= dict.fromkeys(rows[0], own_states)
            for lanes, last_hidden in zip(rows, self._prefill_branches(branches, rows, own_states), strict=True):
                hidden |= dict.fromkeys(lanes, last_hidden)
        if last_states:
            self.states = join_states([last_states[row] for row in range(len(self.lanes))])
        return hidden

    def _is_worth_sharing(self, branch: Branch) -> bool:
        saving = (branch.stop - branch.start) * (len(branch.members) - 1)
        return saving >= (_TOKENS_PER_PASS if self.decoder.state_bytes else _TOKENS_PER_BRANCH)

    def _passes(self, branches: Iterable[Branch]) -> Iterator[list[Branch]]:
        """Groups branches to run end to end. With recurrent layers each goes alone, or it would carry into the next."""
        limit = 0 if self.decoder.state_bytes else PREFILL_TOKENS
        together: list[Branch] = []
        tokens = 0
        for branch in branches:
            if together and tokens + branch.stop - branch.start > limit:
                yield together
                together = []
                tokens = 0
            together.append(branch)
            tokens += branch.stop - branch.start
        yield together

    def _prefill_branches(self, branches: list[Branch], rows: list[list[int]], states: DynamicCache | None) -> Tensor:
        """Fills the cache rows of the lanes that have each branch. Returns each branch's last hidden state."""
        lengths = [branch.stop - branch.start for branch in branches]
        row_tensors = list(map(self._tensor, rows))

        def attend(layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
            # Each of these has a [heads, tokens, head size] tensor for each branch.
            queries, keys, values = (heads.transpose(0, 1).split(lengths, 1) for heads in (query, key, value))
            cached_keys, cached_values = self.cache[self.cache_layer[layer]]
            outputs = []
            for index, branch in enumerate(branches):  # A parent comes first, so its entries are there by now.
                cached_keys[row_tensors[index], :, branch.start : branch.stop] = keys[index]
                cached_values[row_tensors[index], :, branch.start : branch.stop] = values[index]
                seen = (rows[index][0], slice(None), slice(branch.stop))
                outputs.append(_attend_causally(queries[index], cached_keys[seen], cached_values[seen], scale))
            return torch.cat(outputs)

        pieces = [(own[0], slice(branch.start, branch.stop)) for branch, own in zip(branches, rows, strict=True)]
        ids = np.concatenate([self.prompts[lane][part] for lane, part in pieces])
        slots = np.concatenate([self.slots[lane][part] for lane, part in pieces])
        positions = np.concatenate([self.positions[lane][:, part] for lane, part in pieces], axis=1)
        hidden = self._forward(self._prompt_inputs(ids[None], slots[None], positions[:, None]), attend, states)
        ends = list(accumulate(lengths))
        if self.decoder.recorder:
            for lanes, routes in zip(rows, np.split(self.decoder.recorder.take(), ends[:-1]), strict=True):
                for lane in lanes:
                    self._add_prompt_routes(lane, routes)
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

        return self._logits(self._forward({"input_ids": ids, "position_ids": positions}, attend, self.states))

    def _forward(self, inputs: dict[str, Any], attend: Attend, states: DynamicCache | None) -> Tensor:
        """Returns the last layer's output: [tokens, hidden size]."""
        output = self.model.model(**inputs, cache=states, use_cache=False, attend=attend)
        hidden: Tensor = output.last_hidden_state.flatten(0, 1)
        return hidden

    def _logits(self, hidden: Tensor) -> Tensor:
        logits: Tensor = self.model.lm_head(hidden)
        return logits if self.logit_multiplier == 1 else logits * self.logit_multiplier
