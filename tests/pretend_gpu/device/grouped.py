"""The grouped matrix product, with the rules that only CUDA's kernel has. Torch checks the others on any device."""

from typing import Any

import torch
from torch import Tensor

from .state import Gpu

_ALIGNMENT_BYTES = 16


def grouped_product(gpu: Gpu, left: Tensor, right: Tensor, ends: Tensor | None = None, *options: Any) -> Tensor:
    for matrix in (left, right):
        if matrix.storage_offset() * matrix.itemsize % _ALIGNMENT_BYTES:
            raise RuntimeError("expected data_ptr to be aligned to 16 bytes")
        if matrix.dim() == 3 and matrix.stride(0) * matrix.itemsize % _ALIGNMENT_BYTES:
            raise RuntimeError("batch stride must yield 16-byte-aligned per-batch pointers")
    if ends is not None and left.dtype != torch.bfloat16:  # CUDA then reads the offsets, and loops over the groups.
        gpu.wait("_grouped_mm")
    output = torch._grouped_mm(left, right, ends, *options)
    if (left.dim(), right.dim()) == (2, 3) and not output.is_meta:
        output[int(ends[-1]) :] = torch.nan  # The kernel does not write the rows after the last group.
    return output
