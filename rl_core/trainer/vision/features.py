"""Runs the vision tower on a pack's images. It keeps a frozen tower's results, and gives a trained one its gradient."""

from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.func import functional_call
from torch.utils.checkpoint import checkpoint

from rl_core.model.operators import without_cudnn_attention
from rl_core.model.tower import Tower

type Pixels = Callable[[str], Mapping[str, Tensor]]
"""Gives what the tower takes for the image with this hash, on the tower's device."""

KEPT_BYTES = 2 * 2**30
"""A rank keeps this much of a frozen tower's results in main memory."""


class FrozenFeatures:
    """Encodes an image only if it is not among those that were used last, by the policy or by the reference."""

    def __init__(self, pixels: Pixels, device: torch.device, most_bytes: int = KEPT_BYTES) -> None:
        self._pixels = pixels
        self._device = device
        self._room = most_bytes
        self._kept: OrderedDict[str, Tensor] = OrderedDict()

    @torch.no_grad()
    def __call__(self, tower: Tower, image_hash: str) -> Tensor:
        if image_hash in self._kept:
            self._kept.move_to_end(image_hash)
            return self._kept[image_hash].to(self._device)
        features = encode(tower, {}, self._pixels(image_hash))
        self._kept[image_hash] = features.cpu()
        self._room -= features.nbytes
        while self._room < 0:
            _, dropped = self._kept.popitem(last=False)
            self._room += dropped.nbytes
        return features


def trained_features(
    tower: Tower, images: Sequence[Mapping[str, Tensor]], *, share: float, recomputes: bool
) -> tuple[list[Tensor], Tensor]:
    """Returns each image's features, and a zero that the caller must add to the pack's embeddings.

    Ranks sum their gradients in the order in which those arrive, and wait for all. Through the zero, all the tower's
    gradients arrive together, also from a pack without images. They are multiplied by `share`.
    """
    parameters = dict(tower.named_parameters())
    zero, *aliases = _Together.apply(share, *parameters.values())
    run: Callable[..., Tensor] = partial(encode, tower, dict(zip(parameters, aliases, strict=True)))
    if recomputes and torch.is_grad_enabled():
        run = partial(checkpoint, run, use_reentrant=False, preserve_rng_state=False)
    return [run(pixels) for pixels in images], zero


def encode(tower: Tower, parameters: dict[str, Tensor], pixels: Mapping[str, Tensor]) -> Tensor:
    """Runs the tower on one image, with these tensors in the place of its parameters of the same names."""
    with without_cudnn_attention():
        features: Tensor = functional_call(tower, parameters, (pixels,))
    return features


class _Together(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, share: float, *parameters: Tensor) -> tuple[Tensor, ...]:
        context.share = share
        return parameters[0].new_zeros(()), *(parameter.view_as(parameter) for parameter in parameters)

    @staticmethod
    def backward(context: Any, _of_zero: Tensor, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        return None, *(gradient * context.share for gradient in gradients)
