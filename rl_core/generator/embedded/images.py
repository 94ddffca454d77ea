"""Encodes a prompt's images with the vision tower, and gives the language model their features and positions."""

from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rl_core.chat.images import ImageProcessor
from rl_core.model.source import ModelSpec
from rl_core.model.tower import image_features
from rl_core.samples.images import PlacedImage, hash_of
from rl_core.samples.sample import Ints

_MAX_KEPT_BYTES = 2**29


@dataclass(frozen=True)
class _Encoded:
    features: Tensor
    """[placeholders, 1 + the levels of deepstack, hidden size]."""
    grid: tuple[int, int] | None
    """The rows and columns of its placeholders, if the model gives them positions in two dimensions."""


class ImageEncoder:
    """Keeps the features of recent images, so that each is encoded once for its group and for all of its turns."""

    def __init__(self, spec: ModelSpec, whole: Any, processor: ImageProcessor) -> None:
        """`whole` is transformers' model, with its tower."""
        assert spec.vision
        self.vision = spec.vision
        self._spec = spec
        self._whole = whole
        self._processor = processor
        self._kept: OrderedDict[str, _Encoded] = OrderedDict()
        self._kept_bytes = 0

    def forget(self) -> None:
        """Call it when the tower's weights have changed."""
        self._kept.clear()
        self._kept_bytes = 0

    def positions(self, length: int, images: Sequence[PlacedImage]) -> Ints:
        """Returns a prompt's positions: [1, tokens], or with M-RoPE [frame and row and column, tokens].

        There, an image takes as many positions as its longer side has tokens.
        """
        if self.vision.grid is None:
            return np.arange(length)[None]
        positions = np.tile(np.arange(length), (3, 1))
        for image in images:
            grid = self._encode(image.hash).grid
            assert grid
            first = positions[0, image.start]
            positions[:, image.start : image.end] = first + np.indices((1, *grid)).reshape(3, -1)
            positions[:, image.end :] -= image.end - image.start - max(grid)
        return positions

    def inputs(self, ids: Tensor, slots: Ints) -> dict[str, Any]:
        """Returns what the language model takes in the place of these ids. `slots` is their `IMAGE_SLOTS`."""
        numbers, rows = slots[slots[..., 0] != 0].T
        is_image = torch.as_tensor(slots[..., 0] != 0, device=ids.device)
        embeddings = self._whole.get_input_embeddings()(ids.masked_fill(is_image, 0))
        levels = self.vision.deepstack(self._spec.whole_config)
        features = embeddings.new_empty(len(numbers), 1 + levels, embeddings.shape[-1])
        for number in np.unique(numbers):
            own = numbers == number
            features[own] = self._encode(hash_of(number)).features[rows[own]].to(features.dtype)
        embeddings[is_image] = features[:, 0]
        if not levels:
            return {"inputs_embeds": embeddings}
        further = list(features[:, 1:].unbind(1))
        return {"inputs_embeds": embeddings, "visual_pos_masks": is_image, "deepstack_visual_embeds": further}

    def _encode(self, image_hash: str) -> _Encoded:
        if image_hash not in self._kept:
            self._kept[image_hash] = self._run_tower(image_hash)
            self._kept_bytes += self._kept[image_hash].features.nbytes
        self._kept.move_to_end(image_hash)
        while self._kept_bytes > _MAX_KEPT_BYTES and len(self._kept) > 1:
            _, oldest = self._kept.popitem(last=False)
            self._kept_bytes -= oldest.features.nbytes
        return self._kept[image_hash]

    def _run_tower(self, image_hash: str) -> _Encoded:
        pixels = self._processor.pixels(image_hash)
        on_device = {name: tensor.to(self._whole.device) for name, tensor in pixels.items()}
        grid = self.vision.grid(self._spec.whole_config, pixels) if self.vision.grid else None
        return _Encoded(image_features(self._whole.model, on_device), grid)
