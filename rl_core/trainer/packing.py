"""Lays sequences out in packs, each group's common prefix once, and shares the work among ranks."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from rl_core.algorithm.updates import Tokens
from rl_core.config.policy import SequencePacking
from rl_core.samples.sample import Ints


@dataclass(frozen=True)
class Segment:
    """A stretch of a pack. Its tokens see the prefix, if there is one, and then one another causally."""

    own: range
    prefix: range = range(0)

    @property
    def visible(self) -> Ints:
        return np.concatenate([np.arange(part.start, part.stop) for part in (self.prefix, self.own)])


@dataclass(frozen=True)
class Pack:
    ids: Ints
    positions: Ints
    """Each token's position in its own sequence."""
    segments: list[Segment]
    rows: list[int]
    sources: Ints
    """For each wanted logprob, row after row: the place in the pack whose output predicts it."""
    targets: Ints


@dataclass(frozen=True)
class _Block:
    """Sequences that share a prefix, and stay together."""

    members: dict[int, Tokens]
    prefix: int

    @cached_property
    def size(self) -> int:
        return self.prefix + sum(_fed(tokens) - self.prefix for tokens in self.members.values())

    def cost(self, hidden_size: int) -> float:
        """In tokens' worth of matrix products: to see 6 × hidden_size others costs about as much as one more token."""
        pairs = self.prefix**2 + sum(_fed(tokens) ** 2 - self.prefix**2 for tokens in self.members.values())
        return self.size + pairs / (12 * hidden_size)


def plan_packs(
    sequences: Mapping[int, Tokens], config: SequencePacking, ranks: int, hidden_size: int
) -> list[list[Pack]]:
    """Each data-parallel rank's packs. Their number may differ from rank to rank, and may be 0."""
    blocks = list(_blocks(sequences, config, ranks))
    shares: list[list[_Block]] = [[] for _ in range(ranks)]
    loads = np.zeros(ranks)
    for block in sorted(blocks, key=lambda block: -block.cost(hidden_size)):
        rank = int(loads.argmin())
        shares[rank].append(block)
        loads[rank] += block.cost(hidden_size)
    capacity = config.train_mb_tokens if config.enabled else 0
    return [[_lay_out(bin_) for bin_ in _first_fit(share, capacity)] for share in shares]


def idle_pack() -> Pack:
    """A rank with nothing to train on must still join the gradient reduction. It runs this, with zero weight."""
    one = np.zeros(1, dtype=np.int64)
    return Pack(ids=one, positions=one, segments=[Segment(range(1))], rows=[], sources=one, targets=one)


def _fed(tokens: Tokens) -> int:
    """The last wanted token, and whatever follows it, predicts nothing and need not be fed."""
    return int(tokens.positions[-1])


def _blocks(sequences: Mapping[int, Tokens], config: SequencePacking, ranks: int) -> Iterator[_Block]:
    groups: dict[object, dict[int, Tokens]] = defaultdict(dict)
    for row, tokens in sequences.items():
        groups[tokens.group if config.enabled and config.share_prompts else row][row] = tokens
    wholes = [_Block(members, _common_prefix(list(members.values()))) for members in groups.values()]
    fair_share = sum(block.size for block in wholes) // ranks + 1
    for whole in wholes:
        # A group is split when a pack cannot hold it, or when other ranks would otherwise have nothing to do.
        capacity = min(config.train_mb_tokens, fair_share) if len(wholes) < ranks else config.train_mb_tokens
        part: dict[int, Tokens] = {}
        size = whole.prefix
        for row, tokens in whole.members.items():
            if part and size + _fed(tokens) - whole.prefix > capacity:
                yield _Block(part, _common_prefix(list(part.values())))
                part, size = {}, whole.prefix
            part[row] = tokens
            size += _fed(tokens) - whole.prefix
        yield _Block(part, _common_prefix(list(part.values())))


def _common_prefix(members: Sequence[Tokens]) -> int:
    length = min(map(_fed, members))
    differs = np.any([tokens.ids[:length] != members[0].ids[:length] for tokens in members], axis=0)
    return int(differs.argmax()) if differs.any() else length


def _first_fit(blocks: Sequence[_Block], capacity: int) -> list[list[_Block]]:
    bins: list[list[_Block]] = []
    room: list[int] = []
    for block in blocks:
        chosen = next((number for number, free in enumerate(room) if block.size <= free), len(bins))
        if chosen == len(bins):
            bins.append([])
            room.append(capacity)
        bins[chosen].append(block)
        room[chosen] -= block.size
    return bins


def _lay_out(blocks: Sequence[_Block]) -> Pack:
    ids, positions, segments, rows, sources, targets = [], [], [], [], [], []
    end = 0

    def place(tokens: Tokens, start: int, stop: int, prefix: range) -> Segment:
        nonlocal end
        segment = Segment(range(end, end := end + stop - start), prefix)
        ids.append(tokens.ids[start:stop])
        positions.append(np.arange(start, stop))
        if segment.own:
            segments.append(segment)
        return segment

    for block in blocks:
        shared = place(next(iter(block.members.values())), 0, block.prefix, range(0))
        for row, tokens in block.members.items():
            rows.append(row)
            sources.append(place(tokens, block.prefix, _fed(tokens), shared.own).visible[tokens.positions - 1])
            targets.append(tokens.ids[tokens.positions])
    return Pack(_join(ids), _join(positions), segments, rows, _join(sources), _join(targets))


def _join(arrays: Sequence[Ints]) -> Ints:
    return np.concatenate(arrays, dtype=np.int64)
