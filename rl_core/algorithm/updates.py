"""What a trainer is given. These types are closed, so nothing else about a sample can reach packing or the loss."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import batched
from typing import TYPE_CHECKING

import numpy as np

from rl_core.algorithm.masking import MaskedBatch
from rl_core.samples.arrays import UNTRUNCATED_LOGPROBS, TokenArrays, arrays_used_by
from rl_core.samples.images import image_arrays
from rl_core.samples.sample import Floats, Ints, Sample

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True, eq=False)
class Tokens:
    """A sequence, and the positions in it whose logprobs are wanted."""

    ids: Ints
    positions: Ints
    group: str
    """The sequences of one group stay in one pack if they fit, because they have the most in common."""
    arrays: TokenArrays = field(default_factory=dict)
    """The per-token arrays that the forward pass uses."""
    context_starts: tuple[int, ...] = (0,)
    """A token sees no further back than the last of these before it."""

    @classmethod
    def of(cls, sample: Sample) -> "Tokens":
        inputs = sample.token_ids[: sample.turns[-1].end - 1] if sample.turns else ()
        arrays = {**arrays_used_by("forward", sample.arrays), **image_arrays(inputs, sample.images)}
        return cls(sample.token_ids, sample.positions, sample.group_id, arrays, sample.context_starts)


@dataclass(frozen=True, eq=False)
class Row:
    """The loss's inputs for one trained sample, with an entry for each of `tokens.positions`."""

    tokens: Tokens
    advantages: Floats
    generation: Floats | None
    """The generator's logprobs. A stored sample has none."""
    previous: Floats | None
    """The policy's logprobs before the step's first update. With None, those of the training pass stand in."""
    reference: Floats | None
    """The reference policy's logprobs, if the recipe has a reference."""
    arrays: TokenArrays = field(default_factory=dict)
    """The per-token arrays that the loss uses."""
    open_as_chosen: bool | None = None
    """For a reply of a pair that is not scored yet, whether it is the chosen one. Its advantages are stand-ins then,
    which the trainer replaces. See `open_pairs.py`."""

    @property
    def scored(self) -> Floats | None:
        """`previous`, in the form in which the trainer returned it."""
        if self.previous is None or UNTRUNCATED_LOGPROBS not in self.arrays:
            return self.previous
        return np.stack([self.previous, self.arrays[UNTRUNCATED_LOGPROBS]], axis=1)


def split_logprobs[T: (Floats, "Tensor")](logprobs: T) -> tuple[T, T | None]:
    """Returns the policy's logprobs as it samples, and those over the whole vocabulary if the trainer gave both.

    It gives both, as two columns, when top-k or top-p meets a KL penalty or a teacher, because those compare whole
    distributions.
    """
    if logprobs.ndim == 1:
        return logprobs, None
    return logprobs[:, 0], logprobs[:, 1]


@dataclass(frozen=True)
class Denominators:
    """What the loss averages over. They span a whole update, so that micro-batches and ranks simply add up."""

    tokens: int
    samples: int

    def __add__(self, other: "Denominators") -> "Denominators":
        return Denominators(self.tokens + other.tokens, self.samples + other.samples)


@dataclass(frozen=True)
class Update:
    """The trained samples of one optimizer step, by their row number in the batch."""

    rows: dict[int, Row]
    denominators: Denominators

    @property
    def is_open(self) -> bool:
        """Whether the trainer must compute the advantages itself."""
        return any(row.open_as_chosen is not None for row in self.rows.values())


def plan_updates(batch: MaskedBatch, samples_per_update: int) -> list[Update]:
    """Splits a batch into updates. A masked sample keeps its place in the split, but appears in no update."""
    updates = []
    for numbers in batched(np.flatnonzero(~batch.dropped).tolist(), samples_per_update):
        trained = [number for number in numbers if batch.trained[number]]
        updates.append(_update(batch, trained))
    return updates


def _update(batch: MaskedBatch, numbers: Sequence[int]) -> Update:
    rows = {number: _row(batch, number) for number in numbers if batch.samples[number].length}
    tokens = sum(len(row.advantages) for row in rows.values())
    return Update(rows, Denominators(tokens, samples=len(numbers)))


def _row(batch: MaskedBatch, number: int) -> Row:
    sample = batch.samples[number]
    return Row(
        tokens=Tokens.of(sample),
        advantages=batch.advantages.per_token(number).astype(np.float32),
        generation=sample.generation_logprobs,
        previous=sample.policy_logprobs,
        reference=sample.reference_logprobs,
        arrays=arrays_used_by("loss", sample.arrays),
        open_as_chosen=sample.preferred if sample.policy_logprobs is None else None,
    )
