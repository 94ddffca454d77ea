"""Lays sequences out in packs that hold each group's common prefix once, and shares the packs among ranks."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rl_core.algorithm.updates import Tokens
from rl_core.config.policy import SequencePacking
from rl_core.samples.arrays import TokenArray, TokenArrays, check_arrays
from rl_core.samples.sample import Ints


@dataclass(frozen=True)
class Segment:
    """A stretch of a pack. Its tokens see the prefix, if there is one, and then one another causally."""

    own: range
    prefix: range = range(0)

    @property
    def visible(self) -> Ints:
        """The places in the pack that the segment's last token can see."""
        return np.concatenate([np.arange(part.start, part.stop) for part in (self.prefix, self.own)])


@dataclass(frozen=True)
class Pack:
    """One micro-batch: several sequences in a single row of tokens."""

    ids: Ints
    positions: Ints
    """Each token's position in its own sequence."""
    segments: list[Segment]
    rows: list[int]
    """The numbers that the pack's sequences have in the batch."""
    sources: Ints
    """For each wanted logprob, row after row: the place in the pack whose output predicts it."""
    targets: Ints
    """For each wanted logprob: the token that it is the logprob of."""
    arrays: TokenArrays = field(default_factory=dict)
    """An array over input tokens lines up with `ids`, and one over generated tokens with `targets`."""


@dataclass(frozen=True)
class _Block:
    """Sequences that share a prefix, and so stay in one pack."""

    members: dict[int, Tokens]

    @cached_property
    def prefix_length(self) -> int:
        """The prefix ends at the first token whose id, or whose entry in a per-token array, differs among members."""
        first, *others = self.members.values()
        length = min(map(_input_length, self.members.values()))
        differs = np.zeros(length, dtype=bool)
        for other in others:
            differs |= other.ids[:length] != first.ids[:length]
            for array, values in _input_arrays(first).items():
                unequal = other.arrays[array][:length] != values[:length]
                differs |= unequal.reshape(length, -1).any(axis=1)
        return int(differs.argmax()) if differs.any() else length

    @cached_property
    def size(self) -> int:
        own_tokens = sum(_input_length(tokens) - self.prefix_length for tokens in self.members.values())
        return self.prefix_length + own_tokens

    def cost(self, hidden_size: int) -> float:
        """Estimates the work in tokens. Attending to 6 × hidden_size tokens costs about as much as one more token."""
        prefix_square = self.prefix_length**2
        own_squares = sum(_input_length(tokens) ** 2 - prefix_square for tokens in self.members.values())
        attended_pairs = (prefix_square + own_squares) / 2
        return self.size + attended_pairs / (6 * hidden_size)


def plan_packs(
    sequences: Mapping[int, Tokens], config: SequencePacking, ranks: int, hidden_size: int
) -> list[list[Pack]]:
    """Returns each data-parallel rank's packs. Their number may differ from rank to rank, and may be 0."""
    blocks = sorted(_make_blocks(sequences, config, ranks), key=lambda block: -block.cost(hidden_size))
    shares: list[list[_Block]] = [[] for _ in range(ranks)]
    loads = np.zeros(ranks)
    for block in blocks:
        rank = int(loads.argmin())
        shares[rank].append(block)
        loads[rank] += block.cost(hidden_size)
    capacity = config.train_mb_tokens if config.enabled else 0
    return [list(map(_lay_out, _first_fit(share, capacity))) for share in shares]


def idle_pack() -> Pack:
    """Returns a pack for a rank that has nothing to train on, but must still join the other ranks."""
    one_token = np.zeros(1, dtype=np.int64)
    segments = [Segment(range(1))]
    return Pack(ids=one_token, positions=one_token, segments=segments, rows=[], sources=one_token, targets=one_token)


def pad_pack(pack: Pack, multiple: int) -> Pack:
    """Appends a segment that predicts nothing, so that this many ranks can divide the pack's tokens."""
    length = len(pack.ids)
    extra = -length % multiple
    if not extra:
        return pack

    def padded(values: NDArray[Any]) -> NDArray[Any]:
        return np.concatenate([values, np.zeros((extra, *values.shape[1:]), values.dtype)])

    arrays = {
        array: padded(values) if array.covers == "input_tokens" else values for array, values in pack.arrays.items()
    }
    segments = [*pack.segments, Segment(range(length, length + extra))]
    return replace(pack, ids=padded(pack.ids), positions=padded(pack.positions), segments=segments, arrays=arrays)


def _input_length(tokens: Tokens) -> int:
    """Counts the tokens that the model must read. The last wanted token, and all after it, predict nothing."""
    return int(tokens.positions[-1])


def _input_arrays(tokens: Tokens) -> TokenArrays:
    return {array: values for array, values in tokens.arrays.items() if array.covers == "input_tokens"}


def _make_blocks(sequences: Mapping[int, Tokens], config: SequencePacking, ranks: int) -> Iterator[_Block]:
    """Yields a block for each group. A group is split if no pack can hold it, or if other ranks would have no work."""
    shares_prompts = config.enabled and config.share_prompts
    members: dict[object, dict[int, Tokens]] = defaultdict(dict)
    for row, tokens in sequences.items():
        members[tokens.group if shares_prompts else row][row] = tokens
    groups = list(map(_Block, members.values()))
    capacity = config.train_mb_tokens
    if len(groups) < ranks:
        fair_share = sum(group.size for group in groups) // ranks + 1
        capacity = min(capacity, fair_share)
    for group in groups:
        yield from _split(group, capacity)


def _split(group: _Block, capacity: int) -> Iterator[_Block]:
    members: dict[int, Tokens] = {}
    size = group.prefix_length
    for row, tokens in group.members.items():
        own_tokens = _input_length(tokens) - group.prefix_length
        if members and size + own_tokens > capacity:
            yield _Block(members)
            members = {}
            size = group.prefix_length
        members[row] = tokens
        size += own_tokens
    yield _Block(members)


def _first_fit(blocks: Sequence[_Block], capacity: int) -> list[list[_Block]]:
    """Puts each block into the first bin that has room for it, or else into a new one."""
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
    builder = _PackBuilder()
    for block in blocks:
        first = next(iter(block.members.values()))
        shared = builder.add_segment(first, 0, block.prefix_length, prefix=range(0))
        for row, tokens in block.members.items():
            segment = builder.add_segment(tokens, block.prefix_length, _input_length(tokens), prefix=shared.own)
            builder.add_targets(row, tokens, segment)
    return builder.build()


class _PackBuilder:
    """Collects the pieces of a pack's arrays."""

    def __init__(self) -> None:
        self.length = 0
        self.ids: list[Ints] = []
        self.positions: list[Ints] = []
        self.segments: list[Segment] = []
        self.rows: list[int] = []
        self.sources: list[Ints] = []
        self.targets: list[Ints] = []
        self.arrays: dict[TokenArray, list[NDArray[Any]]] = defaultdict(list)

    def add_segment(self, tokens: Tokens, start: int, stop: int, prefix: range) -> Segment:
        """Appends the tokens `start:stop` of a sequence, which continue the tokens at `prefix` in the pack."""
        length = stop - start
        segment = Segment(range(self.length, self.length + length), prefix)
        self.length += length
        self.ids.append(tokens.ids[start:stop])
        self.positions.append(np.arange(start, stop))
        for array, values in _input_arrays(tokens).items():
            self.arrays[array].append(values[start:stop])
        if length:
            self.segments.append(segment)
        return segment

    def add_targets(self, row: int, tokens: Tokens, segment: Segment) -> None:
        """Asks for the logprobs of a sequence whose last tokens are in `segment`."""
        self.rows.append(row)
        self.sources.append(segment.visible[tokens.positions - 1])
        self.targets.append(tokens.ids[tokens.positions])
        for array, values in tokens.arrays.items():
            if array.covers == "generated_tokens":
                self.arrays[array].append(values)

    def build(self) -> Pack:
        pack = Pack(
            ids=np.concatenate(self.ids, dtype=np.int64),
            positions=np.concatenate(self.positions, dtype=np.int64),
            segments=self.segments,
            rows=self.rows,
            sources=np.concatenate(self.sources, dtype=np.int64),
            targets=np.concatenate(self.targets, dtype=np.int64),
            arrays={array: np.concatenate(pieces) for array, pieces in self.arrays.items()},
        )
        # If only some sequences had an array, its entries would not line up with the pack's tokens.
        check_arrays(pack.arrays, input_tokens=len(pack.ids), generated_tokens=len(pack.targets))
        return pack
