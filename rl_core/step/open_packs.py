"""Holds streamed groups back until they fill packs. On a GPU, a small pack takes nearly as long as a full one."""

from collections.abc import Sequence
from itertools import pairwise

from rl_core.samples.prefix_tree import common_length, sort_key
from rl_core.samples.sample import Ints, Sample

_FULL_SHARE = 7 / 8
"""Packs count as full if their tokens take this share of their room."""


class OpenPacks:
    """Groups that wait for others. The trainer lays them out itself, so this only counts their tokens."""

    def __init__(self, pack_tokens: int, *, shares_prefixes: bool) -> None:
        """With `pack_tokens` of 0, no group waits."""
        self._pack_tokens = pack_tokens
        self._shares_prefixes = shares_prefixes
        self._samples: list[Sample] = []
        self._tokens = 0

    def add(self, group: Sequence[Sample]) -> list[Sample]:
        """Adds a group, and returns the samples of the packs that this has filled."""
        if not self._pack_tokens:
            return list(group)
        full = []
        size = self._size(group)
        if self._room < size <= self._pack_tokens:  # A group that is larger than a pack is cut anyway.
            full += self._take()
            size = self._size(group)
        self._samples += group
        self._tokens += size
        if self._tokens >= _FULL_SHARE * (self._tokens + self._room):
            full += self._take()
        return full

    @property
    def _room(self) -> int:
        """The free tokens in the last pack that has any taken."""
        return -self._tokens % self._pack_tokens

    def _size(self, group: Sequence[Sample]) -> int:
        """Counts the tokens that a group adds, without the prefix that it shares with the sample before it."""
        inputs = [sample.token_ids[:-1] for sample in group if sample.length]
        if not self._shares_prefixes:
            return sum(map(len, inputs))
        earlier = [sample.token_ids[:-1] for sample in self._samples[-1:] if sample.length]
        return _distinct_tokens([*earlier, *inputs]) - _distinct_tokens(earlier)

    def _take(self) -> list[Sample]:
        samples = self._samples
        self._samples = []
        self._tokens = 0
        return samples


def _distinct_tokens(sequences: Sequence[Ints]) -> int:
    neighbours = pairwise(sorted(sequences, key=sort_key))
    return sum(map(len, sequences)) - sum(common_length(*pair) for pair in neighbours)
