"""Frees tensors' memory and later refills it, in place.

Megatron's weights, master weights and gradients are views of shared buffers, and have hooks. Moving them would
detach them from both. Emptying the storage underneath keeps the views and the hooks. A CPU runs the same code.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

PAGE_BYTES = 2**26
"""The size of one host buffer. It is a power of two, because torch rounds each pinned allocation up to one."""


@dataclass(frozen=True)
class _Parked:
    contents: Tensor
    """The whole of an emptied storage, as bytes."""
    offset: int | None
    """Where its copy starts in the pages, if one was kept."""


class Offloader:
    """Holds the copies in host pages, which are pinned on a GPU's host, and which every later offload reuses."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.pages: list[Tensor] = []
        self._parked: list[_Parked] = []
        self._used = 0

    def park(self, tensors: Iterable[Tensor], scratch: Iterable[Tensor]) -> None:
        """Frees the memory of `tensors` and `scratch`. Only `tensors` are first copied to main memory."""
        for contents in _storages(tensors):
            for piece, host in self._pieces(contents, self._used):
                host.copy_(piece, non_blocking=True)
            self._parked.append(_Parked(contents, self._used))
            self._used += len(contents)
        self._wait()
        self._free()
        self._parked += [_Parked(contents, None) for contents in _storages(scratch)]
        self._free()

    def unpark(self) -> None:
        """Allocates each storage again and restores its contents. One without a copy is filled with zeros."""
        for item in self._parked:
            item.contents.untyped_storage().resize_(len(item.contents))
            if item.offset is None:
                item.contents.zero_()
                continue
            for piece, host in self._pieces(item.contents, item.offset):
                piece.copy_(host, non_blocking=True)
        self._wait()
        self._parked = []
        self._used = 0

    def _pieces(self, contents: Tensor, offset: int) -> Iterator[tuple[Tensor, Tensor]]:
        """Cuts `contents` at the pages' ends, and yields each piece with its place in a page."""
        done = 0
        while done < len(contents):
            page, start = divmod(offset + done, PAGE_BYTES)
            if page == len(self.pages):
                self.pages.append(torch.empty(PAGE_BYTES, dtype=torch.uint8, pin_memory=self.device.type == "cuda"))
            length = min(len(contents) - done, PAGE_BYTES - start)
            yield contents[done : done + length], self.pages[page][start : start + length]
            done += length

    def _free(self) -> None:
        for item in self._parked:
            item.contents.untyped_storage().resize_(0)

    def _wait(self) -> None:
        """Waits for the copies, so that no stream can see a page or a storage that is still being written."""
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)


def _storages(tensors: Iterable[Tensor]) -> Iterator[Tensor]:
    """Yields each storage that holds memory once, as a tensor of bytes."""
    seen = set()
    for tensor in tensors:
        storage = tensor.untyped_storage()
        if storage.nbytes() and storage not in seen:
            seen.add(storage)
            yield tensor.new_empty(0, dtype=torch.uint8).set_(storage)
