"""The part of a family's declaration that says how it sees images. Every `config` here is a checkpoint's whole one."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Vision:
    """How an image becomes the embeddings of its placeholder tokens, and how the language model treats those."""

    tower: Mapping[str, str]
    """The modules of transformers' base model that encode an image, each with its name in vLLM."""
    patches_per_token: Callable[[Any], int]
    """Gives the number of the tower's own tokens that are pooled into one placeholder."""
    language_model: str = "language_model"
    """The module of the base model that holds the embedding and `layers`."""
    is_optional: bool = False
    """The generators can load the language model without the tower."""
    grid: Callable[[Any, Any], tuple[int, int]] | None = None
    """For M-RoPE: takes the config and a processed image, and gives the rows and columns of its tokens."""
    deepstack: Callable[[Any], int] = lambda config: 0
    """Gives the number of first layers to whose output the tower adds further features."""
    is_bidirectional: bool = False
    """The tokens of an image see one another in both directions."""
    vllm_arguments: Mapping[str, Any] = field(default_factory=dict)
    """The arguments of `vllm serve` that take the place of those for the language model alone."""
    vllm_splits: Mapping[str, int] = field(default_factory=dict)
    """The tower's modules that vLLM splits over ranks, by the last part of their names, with the dimension."""

    def tower_path(self, hf_name: str) -> tuple[str, str] | None:
        """Returns the module of `tower` that holds a checkpoint's tensor, and the tensor's name within that module.

        Checkpoints differ in whether they name the base model, and the wrapper that SigLIP once had.
        """
        match = re.fullmatch(r"(?:model\.)?(\w+)\.(?:vision_model\.)?(.+)", hf_name)
        return (match[1], match[2]) if match and match[1] in self.tower else None


SIGLIP_SPLITS = {"q_proj": 0, "k_proj": 0, "v_proj": 0, "out_proj": 1, "fc1": 0, "fc2": 1}
