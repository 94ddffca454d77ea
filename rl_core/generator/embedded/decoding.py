"""Decodes a batch of requests with a transformers model, a token at a time.

Requests with the same prompt form a lane, which is one row of the KV cache. The prompt is prefilled once, and its
keys and values are held once. Each of the lane's replies has a slot. After the prompt, the row holds one entry for
each slot at each decoding step, and a mask shows a reply only the prompt and its own slot's entries.

The cache is allocated once and never copied, and a finished reply leaves the batch.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

from rl_core.generator.embedded.sampling import sample_tokens
from rl_core.generator.protocol import Completion, Request, Stops

LANE_ATTENTION = "winnow_lanes"
_PREFILL_TOKENS = 2048

type Attend = Callable[[int, Tensor, Tensor, Tensor], Tensor]
"""Takes a layer's number and its queries, keys and values. All tensors are [tokens, heads, head size]."""


def _attention(module: Any, query: Tensor, key: Tensor, value: Tensor, *_: Any, attend: Attend, **__: Any) -> Any:
    """Adapts an `Attend` function to transformers, which passes [1, heads, tokens, head size]."""
    query = query[0].transpose(0, 1)
    key = key[0].transpose(0, 1)
    value = value[0].transpose(0, 1)
    output = attend(module.layer_idx, query, key, value)
    return output[None], None


AttentionInterface.register(LANE_ATTENTION, _attention)


@dataclass(eq=False)
class DecodeState:
    """One request and the reply generated for it so far."""

    request: Request
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    completion: Completion | None = None
    abandoned: bool = False

    def __post_init__(self) -> None:
        self.random = np.random.default_rng(self.request.seed)


def cache_shape(config: Any, head_size: int, lanes: Sequence[Sequence[DecodeState]]) -> tuple[int, ...]:
    """Returns the shape of the KV cache: [layers, keys and values, lanes, key heads, entries, head size]."""
    longest_prompt = max(len(lane[0].request.prompt) for lane in lanes)
    steps = max(reply.request.max_tokens for lane in lanes for reply in lane) - 1
    slots = max(map(len, lanes))
    length = longest_prompt + steps * slots
    return config.num_hidden_layers, 2, len(lanes), config.num_key_value_heads, length, head_size


class DecodeBatch:
    """Lanes that are decoded together. Call `advance` until `live` is empty."""

    def __init__(
        self,
        model: Any,
        head_size: int,
        lanes: Sequence[Sequence[DecodeState]],
        stops: Stops,
        detokenise: Callable[[list[int]], str],
    ) -> None:
        self.model = model
        self.head_size = head_size
        self.lanes = lanes
        self.stops = stops
        self.detokenise = detokenise
        self.prompts = [lane[0].request.prompt for lane in lanes]
        self.row_and_slot: dict[DecodeState, tuple[int, int]] = {}
        for row, lane in enumerate(lanes):
            for slot, reply in enumerate(lane):
                self.row_and_slot[reply] = (row, slot)
        self.live = list(self.row_and_slot)
        self.num_slots = max(map(len, lanes))
        self.cache_used = 0
        """How many entries of each cache row are in use. It is 0 until the prefill."""

    @torch.inference_mode()
    def advance(self) -> list[DecodeState]:
        """Samples one more token of every live reply, and returns the replies that it finished."""
        hidden = self._decode() if self.cache_used else self._prefill()
        temperatures = self._tensor([reply.request.temperature for reply in self.live])
        uniforms = self._tensor(np.array([reply.random.random(2) for reply in self.live]))
        tokens, logprobs = sample_tokens(self.model.lm_head(hidden), temperatures, uniforms)
        for reply, token, logprob in zip(self.live, tokens.tolist(), logprobs.tolist(), strict=True):
            reply.token_ids.append(token)
            reply.logprobs.append(logprob)
            stopped = self._ends_with_stop(reply.token_ids)
            if stopped or len(reply.token_ids) == reply.request.max_tokens:
                reply.completion = Completion(reply.token_ids, reply.logprobs, "stop" if stopped else "length")
        finished = [reply for reply in self.live if reply.completion]
        self.live = [reply for reply in self.live if not (reply.completion or reply.abandoned)]
        return finished

    def _prefill(self) -> Tensor:
        """Allocates the cache and runs the prompts. Returns each live reply's hidden state: [replies, hidden size]."""
        shape = cache_shape(self.model.config, self.head_size, self.lanes)
        self.cache = torch.empty(shape, dtype=self.model.dtype, device=self.model.device)
        self.cache_used = max(map(len, self.prompts))
        self.cache[..., : self.cache_used, :] = 0  # Masked entries must still be finite.
        self.bias = self._attention_bias(cache_length=shape[-2], replies_start=self.cache_used)
        hidden = torch.cat([self._prefill_lanes(rows) for rows in self._prefill_batches()])
        return hidden[[self.row_and_slot[reply][0] for reply in self.live]]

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
        return torch.zeros_like(visible, dtype=self.model.dtype).masked_fill_(~visible, -torch.inf)

    def _prefill_batches(self) -> Iterator[range]:
        """Splits the lanes into ranges of at most `_PREFILL_TOKENS` prompt tokens. A longer prompt goes alone."""
        start = 0
        tokens = 0
        for row, prompt in enumerate(self.prompts):
            if tokens and tokens + len(prompt) > _PREFILL_TOKENS:
                yield range(start, row)
                start = row
                tokens = 0
            tokens += len(prompt)
        yield range(start, len(self.prompts))

    def _prefill_lanes(self, rows: range) -> Tensor:
        """Runs some lanes' prompts end to end and fills their cache rows. Returns each one's last hidden state."""
        lengths = [len(self.prompts[row]) for row in rows]

        def attend(layer: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
            # Each of these has a [heads, prompt tokens, head size] tensor for each lane.
            queries = query.transpose(0, 1).split(lengths, 1)
            keys = key.transpose(0, 1).split(lengths, 1)
            values = value.transpose(0, 1).split(lengths, 1)
            outputs = []
            for index, row in enumerate(rows):
                self.cache[layer, 0, row, :, : lengths[index]] = keys[index]
                self.cache[layer, 1, row, :, : lengths[index]] = values[index]
                output = scaled_dot_product_attention(
                    queries[index][None], keys[index][None], values[index][None], is_causal=True, enable_gqa=True
                )
                outputs.append(output[0].transpose(0, 1))
            return torch.cat(outputs)

        ids = [token for row in rows for token in self.prompts[row]]
        positions = [position for length in lengths for position in range(length)]
        hidden = self._forward(ids, positions, attend)
        last_tokens = [end - 1 for end in accumulate(lengths)]
        return hidden[last_tokens]

    def _decode(self) -> Tensor:
        """Runs the latest token of each live reply, and returns its hidden state: [replies, hidden size]."""
        rows, slots = self._tensor([self.row_and_slot[reply] for reply in self.live]).T
        start = self.cache_used
        self.cache_used += self.num_slots
        new_entries = start + slots
        bias = self.bias[..., : self.cache_used].contiguous()
        cache = self.cache[..., : self.cache_used, :]
        cache[..., start:, :] = 0
        # Query heads that share a key head are folded into the query dimension, so its keys are read once.
        num_lanes, key_heads = cache.shape[2:4]
        queries_per_key = bias.shape[2] // self.num_slots
        queries = cache.new_zeros(num_lanes, key_heads, queries_per_key, self.num_slots, self.head_size)

        def attend(layer: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
            keys, values = cache[layer]
            keys[rows, :, new_entries] = key
            values[rows, :, new_entries] = value
            queries[rows, :, :, slots] = query.unflatten(1, (key_heads, queries_per_key))
            output = scaled_dot_product_attention(queries.flatten(2, 3), keys, values, bias)
            output = torch.unflatten(output, 2, (queries_per_key, self.num_slots))
            return output[rows, :, :, slots].flatten(1, 2)

        positions = [len(reply.request.prompt) + len(reply.token_ids) - 1 for reply in self.live]
        return self._forward([reply.token_ids[-1] for reply in self.live], positions, attend)

    def _forward(self, ids: list[int], positions: list[int], attend: Attend) -> Tensor:
        output = self.model.model(
            self._tensor([ids]), position_ids=self._tensor([positions]), use_cache=False, attend=attend
        )
        hidden: Tensor = output.last_hidden_state[0]
        return hidden

    def _ends_with_stop(self, ids: list[int]) -> bool:
        if ids[-1] in self.stops.token_ids:
            return True
        for string in self.stops.strings:
            # A token holds at least one byte, so a stop string lies within as many tokens as it has bytes.
            window = len(string.encode()) + 1
            if string in self.detokenise(ids[-window:]):
                return True
        return False

    def _tensor(self, values: Any) -> Tensor:
        return torch.as_tensor(values, device=self.model.device)
