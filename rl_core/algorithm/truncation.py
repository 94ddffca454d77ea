"""Top-k and top-p: which tokens a sampler keeps. The embedded generator and the trainer both use this rule."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

from rl_core.config.policy.generation import Generation

if TYPE_CHECKING:  # Environments import this module, and start seconds sooner without torch.
    from torch import Tensor

_FIRST_CANDIDATES = 256
_WIDENING = 16


@dataclass(frozen=True)
class Truncation:
    """Temperature comes first, then top-k, and then top-p among the tokens that top-k kept."""

    top_k: int | None = None
    top_p: float = 1.0

    @classmethod
    def for_training(cls, generation: Generation) -> Truncation:
        return cls(_positive_or_none(generation.top_k), generation.top_p)

    @classmethod
    def for_validation(cls, generation: Generation) -> Truncation:
        top_k = generation.top_k if generation.val_top_k is None else generation.val_top_k
        return cls(_positive_or_none(top_k), generation.val_top_p or generation.top_p)

    def __bool__(self) -> bool:
        return self.top_k is not None or self.top_p < 1

    def lowest_kept(self, logits: Tensor) -> Tensor:
        """Returns the lowest logit that each row keeps, as [rows, 1]. Tokens that tie with it are kept too."""
        vocabulary = logits.shape[1]
        if self.top_k is not None:
            likeliest = logits.topk(min(self.top_k, vocabulary)).values
            if self.top_p == 1:
                return likeliest[:, -1:]
            normalisers = logits.masked_fill(logits < likeliest[:, -1:], -math.inf).logsumexp(1, keepdim=True)
            return self._edge(likeliest, (likeliest - normalisers).exp().cumsum(1))
        normalisers = logits.logsumexp(1, keepdim=True)
        return self._search_edge(logits, normalisers, _FIRST_CANDIDATES)

    def _search_edge(self, logits: Tensor, normalisers: Tensor, candidates: int) -> Tensor:
        """Sorts only the likeliest tokens, and more of them for the rows in which those do not reach `top_p`."""
        likeliest = logits.topk(min(candidates, logits.shape[1])).values
        cumulative = (likeliest - normalisers).exp().cumsum(1)
        edges = self._edge(likeliest, cumulative)
        if candidates < logits.shape[1]:
            (short,) = (cumulative[:, -1] < self.top_p).nonzero(as_tuple=True)
            if len(short):
                edges[short] = self._search_edge(logits[short], normalisers[short], candidates * _WIDENING)
        return edges

    def _edge(self, likeliest: Tensor, cumulative: Tensor) -> Tensor:
        """Returns the logit with which the cumulative probability reaches `top_p`, or else the last one."""
        before_edge = (cumulative[:, :-1] < self.top_p).sum(1, keepdim=True)
        return likeliest.gather(1, before_edge)


def _positive_or_none(top_k: int | None) -> int | None:
    return top_k if top_k and top_k > 0 else None
