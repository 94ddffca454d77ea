"""Gives the trainer the set of tokens that top-k and top-p kept at each position. The set has no gradient."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rl_core.algorithm.truncation import Truncation
from rl_core.samples.arrays import NO_TOKEN
from rl_core.trainer.kernels.upload import upload
from rl_core.trainer.state.weights import gather


class KeptSets:
    """A position's set is the generator's if that reported one, and else the trainer's own plus the sampled token."""

    def __init__(self, truncation: Truncation, reported: NDArray[np.int32], group: Any, device: torch.device) -> None:
        """`reported` is the array `KEPT_TOKENS`, and `group` has the ranks that share the vocabulary."""
        self.truncation = truncation
        self.group = group
        self.is_unreported = reported[:, 0] == NO_TOKEN
        self.reported = upload(reported.astype(np.int64), device)
        self._lowest_kept: dict[int, Tensor] = {}

    def mask(self, logits: Tensor, targets: Tensor, chunk: slice) -> Tensor:
        """Returns True for each kept token of a chunk of positions. `logits` is this rank's part of the vocabulary."""
        width = logits.shape[1]
        columns = torch.cat([self.reported[chunk], targets[:, None]], dim=1) - self.group.rank() * width
        columns = columns.where((columns >= 0) & (columns < width), width)  # The others mark a spare column.
        is_named = logits.new_zeros(len(logits), width + 1, dtype=torch.bool).scatter_(1, columns, True)
        if chunk.start not in self._lowest_kept:  # The backward pass must see the same sets.
            self._lowest_kept[chunk.start] = self._find_own_sets(logits, self.is_unreported[chunk])
        return is_named[:, :width] | (logits >= self._lowest_kept[chunk.start])

    def _find_own_sets(self, logits: Tensor, is_unreported: NDArray[np.bool_]) -> Tensor:
        """Returns each position's lowest kept logit. It is infinite where the generator's set counts instead."""
        lowest = logits.new_full((len(logits), 1), torch.inf)
        if not is_unreported.any():
            return lowest
        # Each rank takes as many rows at a time as leaves the gathered logits no larger than its own.
        for rows in np.array_split(np.flatnonzero(is_unreported), self.group.size()):
            if len(rows):
                index = upload(rows, logits.device)
                whole = gather(logits[index], self.group).transpose(0, 1).flatten(1)
                lowest[index] = self.truncation.lowest_kept(whole)
        return lowest
