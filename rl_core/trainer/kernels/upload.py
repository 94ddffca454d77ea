"""Copies arrays to the trainer's device."""

from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor


def upload(array: NDArray[Any], device: torch.device) -> Tensor:
    """Returns the array as a tensor on `device`, without waiting for the GPU's earlier work.

    The pinned copy may be dropped at once: torch reuses its memory only after the transfer has ended.
    """
    tensor = torch.from_numpy(array)
    if device.type == "cpu":
        return tensor
    return tensor.pin_memory().to(device, non_blocking=True)
