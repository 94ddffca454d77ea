"""Passes tensors through a buffer of a fixed size. Their bytes follow one another, so a large one spans buckets."""

import math
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from rl_core.vllm_plugin.fingerprints import as_bytes

type Description = dict[str, Any]
"""A tensor's `name`, `dtype` and `shape`, as JSON."""


def describe_tensor(name: str, tensor: Tensor) -> Description:
    return {"name": name, "dtype": str(tensor.dtype).removeprefix("torch."), "shape": list(tensor.shape)}


def size_of(description: Description) -> int:
    return int(math.prod(description["shape"]) * getattr(torch, description["dtype"]).itemsize)


def fill_buckets(tensors: Iterable[Tensor], buffer: Tensor) -> Iterator[None]:
    """Copies the tensors into the buffer, and yields whenever it is full and more is to come."""
    room = buffer
    for tensor in tensors:
        remaining = as_bytes(tensor)
        while len(remaining):
            if not len(room):
                yield
                room = buffer
            remaining, room = _move(remaining, room)


class Unpacker:
    """Rebuilds the described tensors from the buckets, in memory of their own."""

    def __init__(self, descriptions: Iterable[Description], device: torch.device) -> None:
        self.device = device
        self._waiting = deque(descriptions)
        self._begun: tuple[Tensor, Tensor] | None = None
        """A tensor that the last bucket did not complete, and the bytes that it lacks."""

    def take(self, bucket: Tensor) -> list[tuple[str, Tensor]]:
        """Returns the tensors that this bucket completes."""
        completed = []
        while self._waiting and len(bucket):
            tensor, lacking = self._begun or self._allocate(self._waiting[0])
            bucket, lacking = _move(bucket, lacking)
            self._begun = (tensor, lacking) if len(lacking) else None
            if not self._begun:
                completed.append((self._waiting.popleft()["name"], tensor))
        return completed

    def _allocate(self, description: Description) -> tuple[Tensor, Tensor]:
        tensor = torch.empty(description["shape"], dtype=getattr(torch, description["dtype"]), device=self.device)
        return tensor, as_bytes(tensor)


def _move(source: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
    """Copies as many bytes as both have, and returns what is left of each."""
    length = min(len(source), len(target))
    target[:length].copy_(source[:length])
    return source[length:], target[length:]
