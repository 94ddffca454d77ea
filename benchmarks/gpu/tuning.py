"""Finds the micro-batch size at which a baseline is fastest."""

import gc
from collections.abc import Callable
from typing import Any

import torch


def fastest_micro_batch(seconds_at: Callable[[int], float], smallest: int, largest: int) -> dict[str, Any]:
    """Doubles the size until it runs out of memory. Returns the best `size`, and the `seconds` of each that ran."""
    seconds = {}
    size = smallest
    while size <= largest:
        try:
            seconds[size] = seconds_at(size)
        except torch.OutOfMemoryError:
            if not seconds:
                raise
            break
        gc.collect()
        torch.cuda.empty_cache()
        size *= 2
    return {"size": min(seconds, key=seconds.__getitem__), "seconds": seconds}


def wait_for_gpu() -> None:
    if torch.cuda.is_available():
        torch.cuda.synchronize()
