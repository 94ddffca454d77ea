"""transformers' own vision tower and projection, without the language model."""

import copy
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModel
from transformers.initialization import no_init_weights

from rl_core.model.source import ModelSpec


class Tower(torch.nn.Module):
    """It is built without its weights. `Vision.tower_path` gives a checkpoint's tensor its name in `base`."""

    def __init__(self, model: ModelSpec) -> None:
        super().__init__()
        assert model.vision
        config = copy.deepcopy(model.whole_config)
        config.get_text_config().update({"num_hidden_layers": 0, "vocab_size": 1, "pad_token_id": None})
        config.vision_config.dtype = model.dtype
        with no_init_weights():
            self.base: Any = AutoModel.from_config(config, dtype=model.dtype)
        delattr(self.base, model.vision.language_model)
        self.eval()

    def forward(self, pixels: Mapping[str, Tensor]) -> Tensor:
        return image_features(self.base, pixels)


def image_features(base: Any, pixels: Mapping[str, Tensor]) -> Tensor:
    """Encodes one image, as [its placeholder tokens, 1 + the levels of deepstack, hidden size]."""
    encoded = base.get_image_features(**pixels, return_dict=True)
    levels = [encoded.pooler_output, *(getattr(encoded, "deepstack_features", None) or [])]
    return torch.stack([torch.cat(list(pieces)) for pieces in levels], dim=1)
