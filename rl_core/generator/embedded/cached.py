"""Decodes through transformers' own cache and attention, which is right for any kind of layer.

The prompts are padded on the left and computed once. Each reply then gets its own copy of its prompt's row.
"""

import math

import numpy as np
from torch import Tensor
from torch.nn.functional import pad
from transformers import DynamicCache

from rl_core.generator.embedded.decoding import PREFILL_TOKENS, DecodeBatch
from rl_core.model.families.family import key_heads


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
        ids = self._tensor([(0,) * (width - len(prompt)) + prompt for prompt in self.prompts])
        positions = self._tensor(np.arange(width) - np.array(paddings)[:, None])
        is_token = positions >= 0
        positions = positions.clamp(min=0)
        self.cache = DynamicCache(config=self.model.config)
        recorder = self.decoder.recorder
        routes = []
        passes = min(width, math.ceil(ids.numel() / PREFILL_TOKENS))
        for columns in np.array_split(np.arange(width), passes):
            start = int(columns[0])
            end = start + len(columns)
            self.mask = is_token[:, :end]
            logits = self._forward(ids[:, start:end], positions[:, start:end])
            if recorder:
                flat = recorder.take()
                routes.append(flat.reshape(len(ids), len(columns), *flat.shape[1:]))
        if recorder:
            for lane, padded in enumerate(np.concatenate(routes, axis=1)):
                self._add_prompt_routes(lane, padded[paddings[lane] :])
        return logits[[self.lane_of[reply] for reply in self.live]]

    def _select_rows(self, rows: Tensor) -> None:
        self.cache.reorder_cache(rows)  # type: ignore[arg-type]
        self.mask = self.mask[rows]

    def _decode(self, ids: Tensor, positions: Tensor) -> Tensor:
        self.mask = pad(self.mask, (0, 1), value=True)
        return self._forward(ids, positions)

    def _forward(self, ids: Tensor, positions: Tensor) -> Tensor:
        """Returns the logits that follow each row's last token."""
        output = self.model(
            ids, attention_mask=self.mask, position_ids=positions, cache=self.cache, use_cache=True, logits_to_keep=1
        )
        logits: Tensor = output.logits[:, -1]
        return logits
