"""Gives a network what it needs of a pack's images: their features at its input, and their places in every layer."""

from functools import lru_cache
from typing import Any

import numpy as np
import torch
from megatron.core import parallel_state
from torch import Tensor

from rl_core.chat.images import ImageProcessor
from rl_core.config.policy import Policy
from rl_core.model.source import ModelSpec
from rl_core.samples.arrays import IMAGE_SLOTS
from rl_core.samples.images import hash_of
from rl_core.samples.sample import Ints
from rl_core.trainer.kernels.upload import upload
from rl_core.trainer.pack import Pack
from rl_core.trainer.vision.deepstack import Deepstack, split_off_deepstack
from rl_core.trainer.vision.features import FrozenFeatures, trained_features
from rl_core.trainer.vision.places import ImageRun, check_length, grid_positions, image_runs

_KEPT_GRIDS = 2**16


class PackImages:
    def __init__(self, model: ModelSpec, policy: Policy, config: Any, device: torch.device) -> None:
        """`config` is Megatron's."""
        assert model.vision
        self.model = model
        self.vision = model.vision
        self.device = device
        self.processor = ImageProcessor(policy, model)
        self.is_frozen = policy.megatron_cfg.freeze_vision_tower
        self.recomputes = policy.megatron_cfg.activation_checkpointing
        # Tensor-parallel ranks sum the tower's gradient. Unless they divide the tokens, each has all of it already.
        self.share = 1.0 if config.sequence_parallel else 1 / parallel_state.get_tensor_model_parallel_world_size()
        self._frozen_features = FrozenFeatures(self._pixels, device)
        self._grid_of = lru_cache(_KEPT_GRIDS)(self._measure_grid)

    def positions(self, pack: Pack) -> Ints:
        """Returns the positions that RoPE takes, as [tokens] or under M-RoPE as [3, tokens]."""
        return grid_positions(pack, self._grid_of) if self.vision.grid else pack.positions

    def bidirectional(self, pack: Pack) -> list[ImageRun]:
        """Returns the stretches whose tokens see one another in both directions."""
        segments = pack.segments if self.vision.is_bidirectional else []
        return [run for segment in segments for run in image_runs(pack, segment)]

    def embed(self, network: Any, pack: Pack, stretch: range, own: range) -> tuple[Tensor, Deepstack | None]:
        """Returns the first layer's input for the tokens `own`. Tensor-parallel ranks embed `stretch` together."""
        slots = pack.arrays.get(IMAGE_SLOTS, np.zeros((len(pack.ids), 2), np.int64))
        places = np.flatnonzero(slots[own.start : own.stop, 0])
        numbers, rows = slots[own.start + places].T
        distinct, which = np.unique(numbers, return_inverse=True)
        hashes = list(map(hash_of, distinct))
        encoded, zero = self._encode(network.tower, hashes)

        ids = np.where(slots[:, 0], 0, pack.ids)  # A placeholder may lie beyond the vocabulary.
        embedded = network.embedding(upload(ids[stretch.start : stretch.stop], self.device)[None], None)
        if zero is not None:
            embedded = embedded + zero
        if not encoded:
            return embedded, None

        for number, features in zip(distinct, encoded, strict=True):
            check_length(hash_of(number), slots[slots[:, 0] == number, 1].max() + 1, len(features))
        first_rows = np.cumsum([0, *map(len, encoded)])
        features = torch.cat(encoded).index_select(0, upload(first_rows[which] + rows, self.device))
        on_device = upload(places, self.device)
        embedded = embedded.index_copy(0, on_device, features[:, :1])
        if features.shape[1] == 1:
            return embedded, None
        return split_off_deepstack(embedded, on_device, features[:, 1:])

    def _encode(self, tower: Any, hashes: list[str]) -> tuple[list[Tensor], Tensor | None]:
        if self.is_frozen:
            return [self._frozen_features(tower, image_hash) for image_hash in hashes], None
        return trained_features(tower, list(map(self._pixels, hashes)), share=self.share, recomputes=self.recomputes)

    def _pixels(self, image_hash: str) -> dict[str, Tensor]:
        return {name: upload(value.numpy(), self.device) for name, value in self.processor.pixels(image_hash).items()}

    def _measure_grid(self, image_hash: str) -> tuple[int, int]:
        assert self.vision.grid
        return self.vision.grid(self.model.whole_config, self.processor.pixels(image_hash))
