"""Lays sequences out in packs that hold each common prefix once, and shares the packs among ranks."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise

import numpy as np

from rl_core.algorithm.updates import Tokens
from rl_core.config.policy.trainer import SequencePacking
from rl_core.samples.arrays import IMAGE_SLOTS, TokenArrays, check_arrays
from rl_core.samples.images import distinct_ids
from rl_core.samples.prefix_tree import Branch, common_length, prefix_tree, sort_key
from rl_core.samples.sample import Ints
from rl_core.trainer.pack import Pack, Segment

_OPEN_PACKS = 8
"""A block may go into any of this many of the newest packs."""
_KEYS_PER_TOKEN = 16
"""A branch costs a copy of its prefix's keys and values. This many of those cost about as much as one more token."""


@dataclass(frozen=True, eq=False)
class _Input:
    """What the model must read of one context of a row. The last wanted token, and all after it, predict nothing."""

    ids: Ints
    arrays: TokenArrays
    positions: Ints
    """The positions, in this context, of the tokens whose logprobs are wanted."""

    @cached_property
    def key(self) -> bytes:
        return sort_key(distinct_ids(self.ids, self.arrays))

    def common_with(self, other: "_Input") -> int:
        """A prefix ends at the first token whose id, or whose entry in a per-token array, differs."""
        lengths = [common_length(values, other.arrays[array]) for array, values in self.arrays.items()]
        return min([common_length(self.ids, other.ids), *lengths])


@dataclass(frozen=True)
class _Block:
    """Rows that stay in one pack, each with its inputs."""

    rows: dict[int, list[_Input]]
    shares: bool

    @cached_property
    def inputs(self) -> list[_Input]:
        return sorted((each for inputs in self.rows.values() for each in inputs), key=lambda each: each.key)

    @cached_property
    def common(self) -> list[int]:
        """The length of the prefix that each of `inputs` shares with the next."""
        return [first.common_with(second) if self.shares else 0 for first, second in pairwise(self.inputs)]

    @cached_property
    def size(self) -> int:
        return sum(len(each.ids) for each in self.inputs) - sum(self.common)

    def size_after(self, earlier: "_Block") -> int:
        """Returns the most tokens that this block adds to a pack that has the other."""
        return self.size - (self.inputs[0].common_with(earlier.inputs[-1]) if self.shares else 0)

    def cost(self, hidden_size: int) -> float:
        """Estimates the work in tokens. Attending to 6 × hidden_size tokens costs about as much as one more token."""
        squares = sum(len(each.ids) ** 2 for each in self.inputs) - sum(length**2 for length in self.common)
        return self.size + squares / 2 / (6 * hidden_size)


def plan_packs(
    sequences: Mapping[int, Tokens], config: SequencePacking, ranks: int, hidden_size: int, *, in_rounds: bool = False
) -> list[list[Pack]]:
    """Returns each data-parallel rank's packs. Their number may differ from rank to rank, and may be 0.

    `in_rounds` is for ranks that wait for each other in every pack, and not only after the last.
    """
    if any(IMAGE_SLOTS in tokens.arrays for tokens in sequences.values()):
        sequences = {row: _with_image_slots(tokens) for row, tokens in sequences.items()}
    if len({frozenset(tokens.arrays) for tokens in sequences.values()}) > 1:
        raise ValueError("Only some sequences have a per-token array, so its entries would not line up with a pack's.")
    blocks = sorted(_make_blocks(sequences, config, ranks), key=lambda block: -block.cost(hidden_size))
    capacity = config.tokens if config.enabled else 0
    divide = _even_rounds if in_rounds and ranks > 1 else _even_totals
    shares = divide(blocks, capacity, ranks, hidden_size)
    return [[_lay_out(block, sequences, capacity) for block in share] for share in shares]


def _with_image_slots(tokens: Tokens) -> Tokens:
    """Gives a sequence without images the array that says so."""
    if IMAGE_SLOTS in tokens.arrays:
        return tokens
    return replace(tokens, arrays={**tokens.arrays, IMAGE_SLOTS: np.zeros((len(tokens.ids), 2), IMAGE_SLOTS.dtype)})


def _even_totals(blocks: Sequence[_Block], capacity: int, ranks: int, hidden_size: int) -> list[list[_Block]]:
    """Gives the ranks about equal work in all. The blocks come costliest first."""
    shares: list[list[_Block]] = [[] for _ in range(ranks)]
    loads = np.zeros(ranks)
    for block in blocks:
        rank = int(loads.argmin())
        shares[rank].append(block)
        loads[rank] += block.cost(hidden_size)
    return [_fewest_packs(share, capacity) for share in shares]


def _even_rounds(blocks: Sequence[_Block], capacity: int, ranks: int, hidden_size: int) -> list[list[_Block]]:
    """Gives the ranks packs of about equal cost in each round. The blocks come costliest first."""
    rounds = math.ceil(len(_fewest_packs(blocks, capacity)) / ranks)
    while (packs := _spread(blocks, capacity, rounds * ranks, hidden_size)) is None:
        rounds += 1
    packs.sort(key=lambda pack: -pack.cost(hidden_size))
    return [packs[rank::ranks] for rank in range(ranks)]


def _spread(blocks: Sequence[_Block], capacity: int, count: int, hidden_size: int) -> list[_Block] | None:
    """Puts each block into the cheapest of `count` packs that has room for it. Returns None if none has."""
    packs = [[block] for block in blocks[:count]]
    room = np.array([capacity - block.size for block in blocks[:count]])
    costs = np.array([block.cost(hidden_size) for block in blocks[:count]])
    for block in blocks[count:]:
        for number in costs.argsort(kind="stable"):
            size = block.size_after(packs[number][-1])
            if capacity and size <= room[number]:
                packs[number].append(block)
                room[number] -= size
                costs[number] += block.cost(hidden_size)
                break
        else:
            return None
    return list(map(_joined, packs))


def _inputs_of(tokens: Tokens) -> list[_Input]:
    """A row has several inputs if its agent rewrote the history."""
    inputs = []
    for start, end in pairwise([*tokens.context_starts, len(tokens.ids)]):
        positions = tokens.positions[(tokens.positions >= start) & (tokens.positions < end)]
        read = slice(start, int(positions[-1]))
        arrays = {array: values[read] for array, values in tokens.arrays.items() if array.covers == "input_tokens"}
        inputs.append(_Input(tokens.ids[read], arrays, positions - start))
    return inputs


def _make_blocks(sequences: Mapping[int, Tokens], config: SequencePacking, ranks: int) -> Iterator[_Block]:
    """Yields a block for each group. A group is split if no pack can hold it, or if other ranks would have no work."""
    shares = config.enabled and config.share_prompts
    members: dict[object, dict[int, list[_Input]]] = defaultdict(dict)
    for row, tokens in sequences.items():
        members[tokens.group if shares else row][row] = _inputs_of(tokens)
    groups = [_Block(rows, shares) for rows in members.values()]
    capacity = config.tokens
    if len(groups) < ranks:
        fair_share = sum(group.size for group in groups) // ranks + 1
        capacity = min(capacity, fair_share)
    for group in groups:
        if group.size <= capacity:
            yield group
        else:
            yield from _fewest_packs([_Block({row: inputs}, shares) for row, inputs in group.rows.items()], capacity)


def _fewest_packs(blocks: Sequence[_Block], capacity: int) -> list[_Block]:
    """Joins blocks in the order of their tokens, in which common prefixes meet, or by size if that saves a pack."""
    by_tokens = _fill_packs(sorted(blocks, key=lambda block: block.inputs[0].key), capacity)
    if not capacity or len(by_tokens) <= 2:
        return by_tokens
    by_size = _fill_packs(sorted(blocks, key=lambda block: -block.size), capacity)
    return min(by_tokens, by_size, key=len)


def _fill_packs(blocks: Iterable[_Block], capacity: int) -> list[_Block]:
    """Joins blocks up to the capacity, in the order in which they come."""
    packs: list[list[_Block]] = []
    room: list[int] = []
    for block in blocks:
        for number in reversed(range(len(packs))[-_OPEN_PACKS:]):
            size = block.size_after(packs[number][-1])
            if capacity and size <= room[number]:
                packs[number].append(block)
                room[number] -= size
                break
        else:
            packs.append([block])
            room.append(capacity - block.size)
    return list(map(_joined, packs))


def _joined(blocks: Sequence[_Block]) -> _Block:
    rows = {row: inputs for block in blocks for row, inputs in block.rows.items()}
    return _Block(dict(sorted(rows.items())), blocks[0].shares)


def _branches(block: _Block, capacity: int) -> list[Branch]:
    """Returns a pack's tree. It leaves out branches that save too little, as far as the pack has room to spare."""
    spare = capacity - block.size

    def is_worth_sharing(branch: Branch) -> bool:
        nonlocal spare
        saving = (branch.stop - branch.start) * (len(branch.members) - 1)
        if saving * _KEYS_PER_TOKEN >= branch.start or saving > spare:
            return True
        spare -= saving
        return False

    return list(prefix_tree([len(each.ids) for each in block.inputs], block.common, is_worth_sharing))


def _lay_out(block: _Block, sequences: Mapping[int, Tokens], capacity: int) -> Pack:
    branches = _branches(block, capacity)
    segments: dict[Branch, Segment] = {}
    last_segments: dict[_Input, Segment] = {}
    length = 0
    for branch in branches:
        own = range(length, length + branch.stop - branch.start)
        length = own.stop
        segments[branch] = Segment(own, segments[branch.parent] if branch.parent else None, len(branch.members))
        last_segments |= {block.inputs[member]: segments[branch] for member in branch.members}

    pieces = [(block.inputs[branch.members.start], slice(branch.start, branch.stop)) for branch in branches]
    rows = [sequences[row] for row in block.rows]
    sources = [last_segments[each].visible[each.positions - 1] for inputs in block.rows.values() for each in inputs]
    arrays = {}
    for array in rows[0].arrays:
        if array.covers == "input_tokens":
            arrays[array] = np.concatenate([each.arrays[array][part] for each, part in pieces])
        else:
            arrays[array] = np.concatenate([tokens.arrays[array] for tokens in rows])
    pack = Pack(
        ids=np.concatenate([each.ids[part] for each, part in pieces], dtype=np.int64),
        positions=np.concatenate([np.arange(branch.start, branch.stop) for branch in branches], dtype=np.int64),
        segments=list(segments.values()),
        rows=list(block.rows),
        sources=np.concatenate(sources, dtype=np.int64),
        targets=np.concatenate([tokens.ids[tokens.positions] for tokens in rows], dtype=np.int64),
        arrays=arrays,
    )
    check_arrays(pack.arrays, input_tokens=len(pack.ids), generated_tokens=len(pack.targets))
    return pack
