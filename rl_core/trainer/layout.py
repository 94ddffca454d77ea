"""What the layers need to know about the pack that they are given."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from megatron.core.packed_seq_params import PackedSeqParams
from torch import Tensor

from rl_core.trainer.kernels.upload import upload
from rl_core.trainer.pack import Segment
from rl_core.trainer.vision.deepstack import Deepstack
from rl_core.trainer.vision.places import ImageRun


@dataclass(frozen=True)
class Routing:
    """What a router needs to know about this rank's tokens."""

    real_tokens: int = 0
    """The tokens after this many are padding."""
    replayed: Tensor | None = None
    """The experts that the generator chose: [tokens, routers, top k]."""
    aux_loss_weight: float = 0.0
    """The auxiliary loss's coefficient, divided by the number of tokens in all packs of the update."""
    sequences: Tensor | None = None
    """For each real token, the number of sequences that share it. None means one for all."""


class PackLayout(PackedSeqParams):  # type: ignore[misc]
    """A pack's segments, rotary embeddings and routes.

    Megatron passes it to each layer in place of its own `PackedSeqParams`, also when it computes a layer again.
    """

    def __init__(self, segments: Sequence[Segment], cos: Tensor, sin: Tensor, routing: Routing | None = None) -> None:
        super().__init__(qkv_format="thd")
        self.segments = segments
        self.routing = routing or Routing()
        self.cos = cos[:, None]
        half = sin.shape[-1] // 2
        self.sin = torch.cat([-sin[:, :half], sin[:, half:]], dim=-1)[:, None]
        self.windowed: PackLayout | None = None
        """The layout of the layers with a sliding window, if those have other angles."""
        self.bidirectional: Sequence[ImageRun] = ()
        """The images whose tokens see one another in both directions."""
        self.deepstack: Deepstack | None = None
        self._derived: dict[tuple[Any, ...], Any] = {}

    def rotate(self, heads: Tensor) -> Tensor:
        """Applies RoPE to the first entries of [tokens, heads, head size]: as many as there are angles, maybe none."""
        width = self.cos.shape[-1]
        if width == 0:
            return heads
        if width < heads.shape[-1]:
            rotary, plain = heads.tensor_split([width], dim=-1)
            return torch.cat([self.rotate(rotary), plain], dim=-1)
        # The sign of the half rotation is already in `self.sin`.
        return torch.addcmul(heads * self.cos, heads.roll(width // 2, dims=-1), self.sin)

    def derived[T](self, build: Callable[..., T], *arguments: Any) -> T:
        """Returns `build(self, *arguments)`. It is computed once, and all layers share it."""
        key = (build, *arguments)
        if key not in self._derived:
            self._derived[key] = build(self, *arguments)
        result: T = self._derived[key]
        return result

    def tensor(self, values: Any) -> Tensor:
        """Puts indices on the pack's device."""
        return upload(np.asarray(values), self.cos.device)
