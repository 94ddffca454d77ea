"""Recognises the weights in a local folder, which no commit pins."""

import hashlib
from pathlib import Path

import torch
from torch import Tensor

from rl_core.model.files import TensorFolder

_SAMPLED_BYTES = 2**28
_BLOCK_BYTES = 2**12


def fingerprint(folder: Path) -> str:
    """Hashes each tensor's name, shape and type, and blocks from all over its values.

    It reads about 256 MiB, so it takes seconds for any model. How the tensors are divided among files does not matter.
    """
    tensors = TensorFolder(folder)
    blocks = max(1, _SAMPLED_BYTES // _BLOCK_BYTES // len(tensors))
    digest = hashlib.sha256()
    for name in sorted(tensors):
        tensor = tensors[name]
        digest.update(f"{name} {list(tensor.shape)} {tensor.dtype}".encode())
        digest.update(_sample(tensor, blocks).numpy().tobytes())
    return digest.hexdigest()


def _sample(tensor: Tensor, blocks: int) -> Tensor:
    data = tensor.flatten().view(torch.uint8)
    if len(data) <= blocks * _BLOCK_BYTES:
        return data
    return data.unfold(0, _BLOCK_BYTES, len(data) // blocks)
