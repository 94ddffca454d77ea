"""Finds the images among a pack's tokens, and gives the tokens their positions under M-RoPE."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from rl_core.errors import RunFailed
from rl_core.samples.arrays import IMAGE_SLOTS
from rl_core.samples.images import hash_of
from rl_core.samples.sample import Ints
from rl_core.trainer.pack import Pack, Segment


@dataclass(frozen=True)
class ImageRun:
    """Consecutive placeholders of one image. Sequences that share the first share all, so one segment has them."""

    hash: str
    places: range
    segment: Segment


def image_runs(pack: Pack, segment: Segment) -> Iterator[ImageRun]:
    if IMAGE_SLOTS not in pack.arrays:
        return
    own = segment.own
    numbers, rows = pack.arrays[IMAGE_SLOTS][own.start : own.stop].T
    begins = (numbers[1:] != numbers[:-1]) | ((numbers[1:] != 0) & (rows[1:] == 0))
    for start, stop in pairwise([0, *(np.flatnonzero(begins) + 1), len(own)]):
        if numbers[start]:
            yield ImageRun(hash_of(numbers[start]), own[start:stop], segment)


def check_length(image_hash: str, placeholders: int, tokens: int) -> None:
    """Raises unless a sample has a placeholder for each token that the tower makes of an image."""
    if placeholders != tokens:
        raise RunFailed(
            f"The image {image_hash} has {placeholders} placeholders in a sample, and the vision tower makes {tokens} "
            "tokens of it. The sample was made with another processor, or with other policy.processor_kwargs."
        )


def grid_positions(pack: Pack, grid_of: Callable[[str], tuple[int, int]]) -> Ints:
    """Returns each token's position in time, height and width, as [3, tokens].

    An image lies at one time, and the text after it goes on from its largest position.
    """
    positions = np.tile(pack.positions, (3, 1))
    shift_after: dict[Segment | None, int] = {None: 0}
    for segment in pack.segments:
        shift = shift_after[segment.parent]
        positions[:, segment.own.start : segment.own.stop] += shift
        for run in image_runs(pack, segment):
            rows, columns = grid_of(run.hash)
            check_length(run.hash, len(run.places), rows * columns)
            first = run.places.start
            end = run.places.stop
            positions[:, first:end] = positions[0, first] + np.indices((1, rows, columns)).reshape(3, -1)
            change = max(rows, columns) - len(run.places)
            positions[:, end : segment.own.stop] += change
            shift += change
        shift_after[segment] = shift
    return positions
