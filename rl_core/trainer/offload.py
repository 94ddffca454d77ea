"""Frees tensors' memory and later refills it, in place.

Megatron's weights, master weights and gradients are views of shared buffers, and have hooks. Moving them would
detach them from both. Emptying the storage underneath keeps the views and the hooks. A CPU runs the same code.
"""

from collections.abc import Iterable
from dataclasses import dataclass

from torch import Tensor, UntypedStorage


@dataclass(frozen=True)
class Parked:
    """An emptied storage, with its size in bytes and a copy of its contents, if they were kept."""

    storage: UntypedStorage
    size: int
    copy: UntypedStorage | None


def park(tensors: Iterable[Tensor], scratch: Iterable[Tensor]) -> list[Parked]:
    """Frees the memory of `tensors` and `scratch`. Only `tensors` are first copied to main memory."""
    return _free(tensors, keep_copy=True) + _free(scratch, keep_copy=False)


def _free(tensors: Iterable[Tensor], *, keep_copy: bool) -> list[Parked]:
    parked = []
    for tensor in tensors:
        storage = tensor.untyped_storage()
        size = storage.nbytes()
        if size == 0:  # Another view of this storage has already freed it.
            continue
        copy = UntypedStorage(size).copy_(storage) if keep_copy else None
        parked.append(Parked(storage, size, copy))
        storage.resize_(0)
    return parked


def unpark(parked: Iterable[Parked]) -> None:
    """Allocates each storage again and restores its contents. One without a copy is filled with zeros."""
    for item in parked:
        item.storage.resize_(item.size)
        if item.copy is None:
            item.storage.fill_(0)  # type: ignore[attr-defined]
        else:
            item.storage.copy_(item.copy)
