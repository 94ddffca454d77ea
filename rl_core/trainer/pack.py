"""A pack: one micro-batch, which holds several sequences as a tree in a single row of tokens."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rl_core.samples.arrays import TokenArrays
from rl_core.samples.sample import Ints


@dataclass(frozen=True, eq=False)
class Segment:
    """A stretch of a pack. Its tokens see all that its parent's last token sees, and then one another causally."""

    own: range
    parent: "Segment | None" = None
    sequences: int = 1
    """The number of the pack's sequences that hold these tokens."""

    @property
    def lineage(self) -> list[range]:
        """The places of its ancestors, the root's first, and then its own."""
        places = []
        segment: Segment | None = self
        while segment:
            places.append(segment.own)
            segment = segment.parent
        return places[::-1]

    @property
    def prefix_length(self) -> int:
        return sum(map(len, self.lineage[:-1]))

    @property
    def visible(self) -> Ints:
        """The places in the pack that the segment's last token can see."""
        return np.concatenate([np.arange(part.start, part.stop) for part in self.lineage])


@dataclass(frozen=True)
class Pack:
    ids: Ints
    positions: Ints
    """Each token's position in its own sequence."""
    segments: list[Segment]
    """They are in the order of their places. A parent comes before its children, which follow one another."""
    rows: list[int]
    """The numbers that the pack's sequences have in the batch."""
    sources: Ints
    """For each wanted logprob, row after row: the place in the pack whose output predicts it."""
    targets: Ints
    """For each wanted logprob: the token that it is the logprob of."""
    arrays: TokenArrays = field(default_factory=dict)
    """An array over input tokens lines up with `ids`, and one over generated tokens with `targets`."""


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
