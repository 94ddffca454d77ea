"""Decodes a batch of requests with a transformers model, a token at a time.

Requests with the same prompt form a lane: the prompt is prefilled once, and its keys and values are held once.
The lane's replies follow it in the cache, interleaved, and a mask shows each reply only its own. The cache is
allocated once and never copied, and a finished reply leaves the batch.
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

ATTENTION = "winnow_lanes"
_PREFILL_TOKENS = 2048

type Attend = Callable[[int, Tensor, Tensor, Tensor], Tensor]
"""Takes a layer's number and its queries, keys and values. All tensors are [tokens, heads, head size]."""


def _attention(module: Any, query: Tensor, key: Tensor, value: Tensor, *_: Any, attend: Attend, **__: Any) -> Any:
    return attend(module.layer_idx, *(heads[0].transpose(0, 1) for heads in (query, key, value)))[None], None


AttentionInterface.register(ATTENTION, _attention)


@dataclass(eq=False)
class DecodeState:
    request: Request
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    completion: Completion | None = None
    abandoned: bool = False

    def __post_init__(self) -> None:
        self.random = np.random.default_rng(self.request.seed)


def cache_shape(config: Any, head_size: int, lanes: Sequence[Sequence[DecodeState]]) -> tuple[int, ...]:
    prompt = max(len(lane[0].request.prompt) for lane in lanes)
    steps = max(reply.request.max_tokens for lane in lanes for reply in lane) - 1
    length = prompt + steps * max(map(len, lanes))
    return config.num_hidden_layers, 2, len(lanes), config.num_key_value_heads, length, head_size


class DecodeBatch:
    """Lanes that are decoded together. Call `advance` until `live` is empty."""

    def __init__(
        self,
        model: Any,
        head_size: int,
        lanes: Sequence[Sequence[DecodeState]],
        stops: Stops,
        decode: Callable[[list[int]], str],
    ) -> None:
        self.model, self.head_size, self.lanes, self.stops, self.decode = model, head_size, lanes, stops, decode
        self.prompts = [lane[0].request.prompt for lane in lanes]
        self.seats = {reply: (row, seat) for row, lane in enumerate(lanes) for seat, reply in enumerate(lane)}
        self.live = list(self.seats)
        self.width = max(map(len, lanes))
        self.end = 0

    @torch.inference_mode()
    def advance(self) -> list[DecodeState]:
        """Samples one more token of every live reply, and returns the replies that it finished."""
        hidden = self._decode() if self.end else self._prefill()
        temperatures = self._tensor([reply.request.temperature for reply in self.live])
        chances = self._tensor(np.array([reply.random.random(2) for reply in self.live]))
        tokens, logprobs = sample_tokens(self.model.lm_head(hidden), temperatures, chances)
        for reply, token, logprob in zip(self.live, tokens.tolist(), logprobs.tolist(), strict=True):
            reply.token_ids.append(token)
            reply.logprobs.append(logprob)
            if (stopped := self._stops(reply.token_ids)) or len(reply.token_ids) == reply.request.max_tokens:
                reply.completion = Completion(reply.token_ids, reply.logprobs, "stop" if stopped else "length")
        finished = [reply for reply in self.live if reply.completion]
        self.live = [reply for reply in self.live if not (reply.completion or reply.abandoned)]
        return finished

    def _prefill(self) -> Tensor:
        shape = cache_shape(self.model.config, self.head_size, self.lanes)
        self.cache = torch.empty(shape, dtype=self.model.dtype, device=self.model.device)
        self.end = max(map(len, self.prompts))
        self.cache[..., : self.end, :] = 0  # hidden entries must still be finite
        places, lengths = self._tensor(np.arange(shape[-2])), self._tensor([len(prompt) for prompt in self.prompts])
        own = (places >= self.end) & ((places - self.end) % self.width == self._tensor(np.arange(self.width))[:, None])
        visible = (places < lengths[:, None, None]) | own
        config = self.model.config
        visible = visible.repeat(1, config.num_attention_heads // config.num_key_value_heads, 1)[:, None]
        self.bias = torch.zeros_like(visible, dtype=self.model.dtype).masked_fill_(~visible, -torch.inf)
        last = torch.cat([self._prefill_lanes(rows) for rows in self._prefill_batches()])
        return last[[self.seats[reply][0] for reply in self.live]]

    def _prefill_batches(self) -> Iterator[range]:
        start = tokens = 0
        for row, prompt in enumerate(self.prompts):
            if tokens and tokens + len(prompt) > _PREFILL_TOKENS:
                yield range(start, row)
                start, tokens = row, 0
            tokens += len(prompt)
        yield range(start, len(self.prompts))

    def _prefill_lanes(self, rows: range) -> Tensor:
        lengths = [len(self.prompts[row]) for row in rows]

        def attend(layer: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
            outputs = []
            for row, *heads in zip(
                rows, *(x.transpose(0, 1).split(lengths, 1) for x in (query, key, value)), strict=True
            ):
                length = heads[0].shape[1]
                self.cache[layer, 0, row, :, :length], self.cache[layer, 1, row, :, :length] = heads[1:]
                output = scaled_dot_product_attention(
                    heads[0][None], heads[1][None], heads[2][None], is_causal=True, enable_gqa=True
                )
                outputs.append(output[0].transpose(0, 1))
            return torch.cat(outputs)

        ids = [token for row in rows for token in self.prompts[row]]
        hidden = self._forward(ids, [place for length in lengths for place in range(length)], attend)
        return hidden[[end - 1 for end in accumulate(lengths)]]

    def _decode(self) -> Tensor:
        rows, seats = self._tensor([self.seats[reply] for reply in self.live]).T
        start, self.end = self.end, self.end + self.width
        places, bias = start + seats, self.bias[..., : self.end].contiguous()
        cache = self.cache[..., : self.end, :]
        cache[..., start:, :] = 0
        # Query heads that share a key head are folded into the query dimension, so its keys are read once.
        grid = cache.new_zeros(*cache.shape[2:4], bias.shape[2] // self.width, self.width, self.head_size)

        def attend(layer: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
            keys, values = cache[layer]
            keys[rows, :, places], values[rows, :, places] = key, value
            grid[rows, :, :, seats] = query.unflatten(1, grid.shape[1:3])
            output = scaled_dot_product_attention(grid.flatten(2, 3), keys, values, bias)
            return torch.unflatten(output, 2, grid.shape[2:4])[rows, :, :, seats].flatten(1, 2)

        positions = [len(reply.request.prompt) + len(reply.token_ids) - 1 for reply in self.live]
        return self._forward([reply.token_ids[-1] for reply in self.live], positions, attend)

    def _forward(self, ids: list[int], positions: list[int], attend: Attend) -> Tensor:
        output = self.model.model(
            self._tensor([ids]), position_ids=self._tensor([positions]), use_cache=False, attend=attend
        )
        hidden: Tensor = output.last_hidden_state[0]
        return hidden

    def _stops(self, ids: list[int]) -> bool:
        if ids[-1] in self.stops.token_ids:
            return True
        # A token holds at least one byte, so a stop string lies within as many tokens as it has bytes.
        return any(string in self.decode(ids[-len(string.encode()) - 1 :]) for string in self.stops.strings)

    def _tensor(self, values: Any) -> Tensor:
        return torch.as_tensor(values, device=self.model.device)
