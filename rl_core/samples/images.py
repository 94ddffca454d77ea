"""Says where a sequence has images. All images have the same placeholder token, so ids alone cannot tell them apart."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from rl_core.samples.arrays import IMAGE_SLOTS, TokenArrays


@dataclass(frozen=True)
class PlacedImage:
    """An image whose first placeholder is the token `start`, and whose last one is before `end`.

    Other tokens may lie between them, such as those that name the tiles of a large image.
    """

    hash: str
    start: int
    end: int


def moved_images(images: Iterable[PlacedImage], offset: int) -> tuple[PlacedImage, ...]:
    """Returns the images as they lie once `offset` tokens are put before them."""
    return tuple(replace(image, start=image.start + offset, end=image.end + offset) for image in images)


def number_of(image_hash: str) -> int:
    """Returns a hash as the number that `IMAGE_SLOTS` holds."""
    return int.from_bytes(bytes.fromhex(image_hash), signed=True)


def hash_of(number: int) -> str:
    return int(number).to_bytes(8, signed=True).hex()


def image_slots(token_ids: ArrayLike, images: Sequence[PlacedImage]) -> NDArray[np.int64]:
    """Returns the array `IMAGE_SLOTS` for these tokens."""
    ids = np.asarray(token_ids)
    slots = np.zeros((len(ids), 2), np.int64)
    for image in images:
        span = ids[image.start : image.end]
        (places,) = np.nonzero(span == span[:1])
        slots[image.start + places, 0] = number_of(image.hash)
        slots[image.start + places, 1] = np.arange(len(places))
    return slots


def distinct_ids(token_ids: NDArray[Any], arrays: TokenArrays) -> NDArray[Any]:
    """Returns the input tokens with a number of 32 bits in the place of each image, so that sorting sees the images."""
    if IMAGE_SLOTS not in arrays:
        return token_ids
    numbers = arrays[IMAGE_SLOTS][: len(token_ids), 0]
    return np.where(numbers, numbers % 2**31 + 2**31, token_ids[: len(numbers)])


def image_arrays(input_ids: ArrayLike, images: Sequence[PlacedImage]) -> TokenArrays:
    """Returns the per-token arrays that tell the trainer of a sequence's images. Plain text has none."""
    return {IMAGE_SLOTS: image_slots(input_ids, images)} if images else {}
