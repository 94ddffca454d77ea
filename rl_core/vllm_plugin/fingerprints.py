"""Checksums that are computed on the device that holds the tensors. The trainer and vLLM's workers both use them.

A tensor's bytes are read as rows of 32-bit words. Each word is multiplied by an odd weight of its column and one of
its row, and the products are added modulo 2**64. So one changed bit always changes the sum, and words that change
places do so unless their weights' difference cancels by chance.
"""

import hashlib
from collections import defaultdict
from collections.abc import Hashable

import torch
import torch.nn.functional as F
from torch import Tensor

_SIDE = 4096
"""The rows and the columns of a block. Only one block's products, 128 MiB, exist at a time."""
_WORD_BYTES = 4
_ROW_BYTES = _SIDE * _WORD_BYTES


def as_bytes(tensor: Tensor) -> Tensor:
    return tensor.detach().contiguous().view(-1).view(torch.uint8)


class Fingerprints[Key: Hashable]:
    """Takes tensors one by one, and waits for the device only in `result`."""

    def __init__(self) -> None:
        self._weights: dict[torch.device, Tensor] = {}
        self._sums: list[tuple[Key, int, Tensor]] = []

    def add(self, key: Key, tensor: Tensor) -> None:
        if tensor.device not in self._weights:
            self._weights[tensor.device] = _odd_weights().to(tensor.device)
        column_weights, row_weights = self._weights[tensor.device]
        for block in as_bytes(tensor).split(_SIDE * _ROW_BYTES):
            row_sums = (_as_rows(block) * column_weights).sum(dim=1)
            total = (row_sums * row_weights[: len(row_sums)]).sum()
            self._sums.append((key, len(block), total))

    def result(self) -> dict[Key, str]:
        if not self._sums:
            return {}
        (device, *_) = self._weights
        totals = torch.stack([total.to(device) for _, _, total in self._sums]).tolist()
        blocks = defaultdict(list)
        for (key, length, _), total in zip(self._sums, totals, strict=True):
            blocks[key].append(f"{length:x}.{total % 2**64:x}")
        return {key: "-".join(parts) for key, parts in blocks.items()}


def _as_rows(block: Tensor) -> Tensor:
    padding = -len(block) % _ROW_BYTES
    if padding or block.storage_offset() % _WORD_BYTES:
        block = F.pad(block, (0, padding))
    return block.view(torch.int32).view(-1, _SIDE)


def _odd_weights() -> Tensor:
    """Returns the columns' and the rows' weights. They come from a hash, so they are the same in every torch."""
    noise = hashlib.shake_128(b"winnow").digest(2 * _SIDE * torch.int64.itemsize)
    return torch.frombuffer(bytearray(noise), dtype=torch.int64).view(2, _SIDE) | 1
