"""Frees tensors' memory and later refills it, in place.

Megatron's weights, master weights and gradients are views of shared buffers, with hooks tied to them, and moving
them would cut those ties. Emptying the storage underneath keeps every one. It is the same code on a CPU.
"""

from collections.abc import Iterable
from dataclasses import dataclass

from torch import Tensor, UntypedStorage


@dataclass(frozen=True)
class Parked:
    storage: UntypedStorage
    size: int
    copy: UntypedStorage | None


def park(tensors: Iterable[Tensor], scratch: Iterable[Tensor]) -> list[Parked]:
    """Keeps a copy of `tensors` in main memory. `scratch` comes back as zeros."""
    parked = []
    for group, keep in ((tensors, True), (scratch, False)):
        for storage in (tensor.untyped_storage() for tensor in group):
            if size := storage.nbytes():  # 0 if another view of it came first
                parked.append(Parked(storage, size, UntypedStorage(size).copy_(storage) if keep else None))
                storage.resize_(0)
    return parked


def unpark(parked: Iterable[Parked]) -> None:
    for item in parked:
        item.storage.resize_(item.size)
        if item.copy is None:
            item.storage.fill_(0)  # type: ignore[attr-defined]
        else:
            item.storage.copy_(item.copy)
