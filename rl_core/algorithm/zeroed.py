"""Accounts for trained samples whose advantage does not reach the gradient. They stay in the loss's denominators."""

from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass

REASONS = ("seq-mask-tis", "icepop", "importance_weight", "ratio_clip", "non_finite_gradient")


@dataclass(frozen=True)
class Zeroed:
    """The tokens of one sample that have an advantage and no policy gradient."""

    tokens: dict[str, int]
    """Their number for each of the `REASONS` that applies."""
    is_whole: bool
    """They are all of its tokens that have an advantage."""


def zeroed_metrics(samples: Collection[Zeroed]) -> dict[str, float]:
    """Counts the tokens, and the samples that have no policy gradient at all, each under its first reason."""
    counts = Counter({"zeroed/samples": 0, "zeroed/tokens": 0})
    for sample in samples:
        for reason, tokens in sample.tokens.items():
            counts.update({"zeroed/tokens": tokens, f"zeroed/{reason}/tokens": tokens})
        if sample.is_whole:
            counts.update(["zeroed/samples", f"zeroed/{next(iter(sample.tokens))}/samples"])
    return dict(counts)
