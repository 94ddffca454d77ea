"""Moves the rows of a tensor between two orders. Both ways gather, in the backward pass too.

The backward pass of `index_select` adds atomically. On a GPU that is slow, and rounds after each addition.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor

type SumRows = Callable[[Tensor, Tensor], Tensor]


def sum_rows(rows: Tensor, places: Tensor) -> Tensor:
    """Returns, for each line of `places`, the sum of the rows that it names. This is the plain path."""
    return torch.unflatten(rows.index_select(0, places.flatten()), 0, places.shape).sum(1)


@dataclass(frozen=True)
class Moves:
    """Connects tokens and rows. Each token has the same number of rows, and any further rows are spare.

    A spare row holds anything, and so does its gradient. Neither may reach another row.
    """

    sources: Tensor
    """The token of each row."""
    places: Tensor
    """The rows of each token: [tokens, rows of a token]."""
    add: SumRows = sum_rows

    @classmethod
    def sorting(cls, keys: Tensor, spare_rows: int = 0) -> Self:
        """Gives each of `keys` one row, in ascending order of the keys."""
        order = keys.argsort(stable=True)
        places = torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=order.device))
        return cls(torch.nn.functional.pad(order, (0, spare_rows)), places[:, None])

    def grouped(self, size: int, add: SumRows) -> "Moves":
        """Returns the moves in which each `size` consecutive tokens of these are one token."""
        return Moves(self.sources // size, self.places.view(-1, size), add)

    def spread(self, tokens: Tensor) -> Tensor:
        """Copies each token to its rows."""
        rows: Tensor = _Linear.apply(tokens, self._to_rows, self._to_tokens)
        return rows

    def collect(self, rows: Tensor) -> Tensor:
        """Sums each token's rows."""
        tokens: Tensor = _Linear.apply(rows, self._to_tokens, self._to_rows)
        return tokens

    def _to_rows(self, tokens: Tensor) -> Tensor:
        if not len(tokens):  # There may still be spare rows.
            return tokens.new_zeros(len(self.sources), *tokens.shape[1:])
        return tokens.index_select(0, self.sources)

    def _to_tokens(self, rows: Tensor) -> Tensor:
        if self.places.shape[1] == 1:
            return rows.index_select(0, self.places[:, 0])
        return self.add(rows, self.places)


class _Linear(torch.autograd.Function):
    """A linear map, given with its transpose."""

    @staticmethod
    def forward(context: Any, tensor: Tensor, apply: Callable[[Tensor], Tensor], transpose: Any) -> Tensor:
        context.transpose = transpose
        return apply(tensor)

    @staticmethod
    def backward(context: Any, upstream: Tensor) -> tuple[Tensor, None, None]:
        return context.transpose(upstream), None, None
