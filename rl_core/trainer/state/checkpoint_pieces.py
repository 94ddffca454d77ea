"""Describes a rank's tensors as rectangular pieces of the whole model's tensors. Nothing here copies data."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from megatron.core.dist_checkpointing.mapping import ShardedTensorFactory
from torch import Tensor

Index = tuple[int, ...]


@dataclass(frozen=True)
class Piece:
    """A contiguous view of a rank's memory, with its place in the whole tensor that a checkpoint calls `key`."""

    key: str
    whole_shape: Index
    offset: Index
    data: Tensor

    def select(self, start: int, values: Tensor) -> Iterator["Piece"]:
        """Yields views of the flat `values`, placed where this piece's elements from `start` on are."""
        shapes = rectangles(tuple(self.data.shape), start, start + len(values))
        parts = values.split([math.prod(shape) for _, shape in shapes])
        for (corner, shape), part in zip(shapes, parts, strict=True):
            offset = tuple(outer + inner for outer, inner in zip(self.offset, corner, strict=True))
            yield replace(self, offset=offset, data=part.view(shape))

    def split(self, most_bytes: int) -> Iterator["Piece"]:
        """Yields the same elements in pieces of at most `most_bytes`."""
        length = most_bytes // self.data.element_size()
        for number, values in enumerate(self.data.view(-1).split(length)):
            yield from self.select(number * length, values)


def rectangles(shape: Index, start: int, stop: int) -> list[tuple[Index, Index]]:
    """Returns the corners and shapes of the rectangles that hold the elements `start:stop` of a flattened tensor.

    A matrix needs at most three: the end of a row, some whole rows, and the beginning of a row.
    """
    if not shape:
        return [((), ())]
    row_shape = shape[1:]
    row_length = math.prod(row_shape)
    found = []
    while start < stop:
        row, column = divmod(start, row_length)
        whole_rows = (stop - start) // row_length
        if column == 0 and whole_rows:
            found.append(((row, *[0] * len(row_shape)), (whole_rows, *row_shape)))
            start += whole_rows * row_length
        else:
            length = min(row_length - column, stop - start)
            for corner, inner_shape in rectangles(row_shape, column, column + length):
                found.append(((row, *corner), (1, *inner_shape)))
            start += length
    return found


def weight_pieces(sharded: Any) -> list[Piece]:
    """Returns the pieces of an entry in Megatron's sharded state dict, in the order of their elements.

    Most weights are one piece. A fused SwiGLU weight is two, because the whole tensor has every rank's gate rows first.
    """
    blocks = sharded.build() if isinstance(sharded, ShardedTensorFactory) else [sharded]
    pieces = []
    address = sharded.data.data_ptr()
    for block in blocks:
        if block.data.data_ptr() != address or not block.data.is_contiguous():
            raise NotImplementedError(f"Megatron does not shard {sharded.key} into consecutive views of it.")
        address += block.data.nbytes
        data = block.data.detach().view((1,) * block.prepend_axis_num + tuple(block.local_shape))
        pieces.append(Piece(block.key, tuple(block.global_shape), tuple(block.global_offset), data))
    return pieces


def state_pieces(weight: Sequence[Piece], prefix: str, state: Tensor, start: int) -> Iterator[Piece]:
    """Yields the pieces of an optimizer's tensor, which has a value for each of a weight's elements from `start` on."""
    values = state.detach().view(-1)
    for piece in weight:
        size = piece.data.numel()
        if start < size and len(values):
            own = values[: size - start]
            yield from replace(piece, key=f"{prefix}.{piece.key}").select(start, own)
            values = values[len(own) :]
        start = max(start - size, 0)
