"""Arranges a sample's turns as a tree, in which each turn follows the one whose tokens its context continues."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby

import numpy as np
from numpy.typing import ArrayLike

from rl_core.samples.prefix_tree import common_length
from rl_core.samples.sample import Turn


@dataclass(frozen=True)
class TurnNode:
    turn: Turn
    number: int
    """The turn's place in its sample, from 1."""
    follows: int | None
    """The number of the last turn that the model saw as it was sampled, or None if it saw none."""
    input_start: int
    """The tokens from here to the turn's start are those that the model saw after that turn."""
    depth: int
    """How many times the path to this turn has branched into another context."""


def turn_tree(token_ids: ArrayLike, turns: Sequence[Turn]) -> list[TurnNode]:
    """Returns a node for each turn. The contexts that branch from a turn come directly after it."""
    ids = np.asarray(token_ids)
    numbered = groupby(enumerate(turns, start=1), key=lambda item: item[1].context_start)
    contexts = [dict(context) for _, context in numbered]
    branches: dict[int | None, list[dict[int, Turn]]] = defaultdict(list)
    for place, context in enumerate(contexts):
        first = next(iter(context.values()))
        opening = ids[first.context_start : first.start]
        lengths: dict[int, int] = {}
        for earlier in contexts[:place]:
            start = next(iter(earlier.values())).context_start
            shared = common_length(opening, ids[start:])
            lengths |= {number: turn.end - start for number, turn in earlier.items() if turn.end - start <= shared}
        branches[max(lengths, key=lengths.__getitem__, default=None)].append(context)

    def walk(context: dict[int, Turn], follows: int | None, depth: int) -> Iterator[TurnNode]:
        for number, turn in context.items():
            seen = turns[follows - 1].end - turns[follows - 1].context_start if follows else 0
            yield TurnNode(turn, number, follows, turn.context_start + seen, depth)
            for branch in branches[number]:
                yield from walk(branch, number, depth + 1)
            follows = number

    return [node for context in branches[None] for node in walk(context, None, 0)]
