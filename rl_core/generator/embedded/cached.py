"""Decodes through transformers' own cache and attention, which is right for any kind of layer.

The prompts are padded on the left and computed once. Each reply then gets its own copy of its prompt's row.
"""

import math
from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import numpy as np
from torch import Tensor
from torch.nn.functional import pad
from transformers import DynamicCache

from rl_core.generator.embedded.decoding import PREFILL_TOKENS, DecodeBatch
from rl_core.model.families.family import key_heads
from rl_core.samples.sample import Flags


class CachedBatch(DecodeBatch):
    def cache_bytes(self) -> int:
        """It counts every layer as full attention. Windows and latent attention need less."""
        spec = self.decoder.spec
        length = max(map(len, self.prompts)) + max(reply.request.max_tokens for reply in self.live)
        entries_per_token = spec.config.num_hidden_layers * 2 * key_heads(spec.config) * spec.head_size
        return int(len(self.live) * length * entries_per_token * spec.dtype.itemsize)

    def _prefill(self) -> Tensor:
        width = max(map(len, self.prompts))
        paddings = [width - len(prompt) for prompt in self.prompts]
        ids = np.array([(0,) * (width - len(prompt)) + prompt for prompt in self.prompts])
        slots = np.zeros((*ids.shape, 2), np.int64)
        positions = np.zeros((len(self.positions[0]), *ids.shape), np.int64)
        for lane, padding in enumerate(paddings):
            slots[lane, padding:] = self.slots[lane]
            positions[:, lane, padding:] = self.positions[lane][:, :-1]
        is_token = self._tensor(np.arange(width) >= np.array(paddings)[:, None])
        vision = self.decoder.spec.vision
        sees_ahead = (slots[..., 0] != 0) & bool(vision and vision.is_bidirectional)
        self.cache = DynamicCache(config=self.model.config)
        recorder = self.decoder.recorder
        routes = []
        for start, end in _passes(sees_ahead):
            self.mask = is_token[:, :end]
            inputs = self._prompt_inputs(ids[:, start:end], slots[:, start:end], positions[..., start:end])
            if sees_ahead[:, start:end].any():
                inputs["token_type_ids"] = self._tensor(sees_ahead[:, :end]).long()
            logits = self._forward(inputs)
            if recorder:
                flat = recorder.take()
                routes.append(flat.reshape(len(ids), end - start, *flat.shape[1:]))
        if recorder:
            for lane, padded in enumerate(np.concatenate(routes, axis=1)):
                self._add_prompt_routes(lane, padded[paddings[lane] :])
        return logits[[self.lane_of[reply] for reply in self.live]]

    def _select_rows(self, rows: Tensor) -> None:
        self.cache.reorder_cache(rows)  # type: ignore[arg-type]
        self.mask = self.mask[rows]

    def _decode(self, ids: Tensor, positions: Tensor) -> Tensor:
        self.mask = pad(self.mask, (0, 1), value=True)
        return self._forward({"input_ids": ids, "position_ids": positions})

    def _forward(self, inputs: dict[str, Any]) -> Tensor:
        """Returns the logits that follow each row's last token."""
        output = self.model(**inputs, attention_mask=self.mask, cache=self.cache, use_cache=True, logits_to_keep=1)
        logits: Tensor = output.logits[:, -1]
        return logits


def _passes(sees_ahead: Flags) -> Iterator[tuple[int, int]]:
    """Divides the columns of the padded prompts into passes. None ends among tokens that must see one another."""
    width = sees_ahead.shape[1]
    count = min(width, math.ceil(sees_ahead.size / PREFILL_TOKENS))
    starts = [int(columns[0]) for columns in np.array_split(np.arange(width), count)]
    allowed = [start for start in starts if not (start and sees_ahead[:, start - 1].any())]
    return pairwise([*allowed, width])
