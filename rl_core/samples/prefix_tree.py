"""Arranges sequences as a tree, in which a prefix that several of them have is one branch."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray


@dataclass(frozen=True, eq=False)
class Branch:
    """The tokens `start:stop` of each of `members`. Their earlier tokens are in `parent` and its ancestors."""

    members: range
    """Indices into the sorted sequences."""
    start: int
    stop: int
    parent: "Branch | None"


def sort_key(ids: ArrayLike) -> bytes:
    """Sorting by this key makes neighbours of the sequences that have the longest prefixes in common."""
    return np.asarray(ids, dtype=">u4").tobytes()


def common_length(first: NDArray[Any], second: NDArray[Any]) -> int:
    """Counts the entries along the first dimension that are equal before the first difference."""
    length = min(len(first), len(second))
    if not length:
        return 0
    differs = (first[:length] != second[:length]).reshape(length, -1).any(axis=1)
    return int(differs.argmax()) if differs.any() else length


def prefix_tree(
    lengths: Sequence[int], common: Sequence[int], is_worth_sharing: Callable[[Branch], bool] = lambda branch: True
) -> Iterator[Branch]:
    """Yields each branch after its parent. No branch is empty.

    `common[i]` is the length of the prefix that the sorted sequences i and i + 1 share. The tokens of a branch that
    is not worth sharing go into each of its children instead.
    """
    waiting: deque[tuple[range, Branch | None]] = deque([(range(len(lengths)), None)])
    while waiting:
        members, parent = waiting.popleft()
        start = parent.stop if parent else 0
        stop = min(common[members.start : members.stop - 1], default=lengths[members.start])
        branch = Branch(members, start, stop, parent)
        is_kept = stop > start and (len(members) == 1 or is_worth_sharing(branch))
        if is_kept:
            yield branch
        if len(members) == 1:
            continue
        splits = [member + 1 for member in members[:-1] if common[member] == stop]
        children = [range(*bounds) for bounds in pairwise([members.start, *splits, members.stop])]
        if is_kept:
            waiting.extend((child, branch) for child in children)
        else:  # They come next, so that the branches with one parent still follow one another.
            waiting.extendleft((child, parent) for child in reversed(children))
