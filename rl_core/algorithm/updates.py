"""What a trainer is given. These types are closed, so nothing else about a sample can reach packing or the loss."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import batched

import numpy as np

from rl_core.algorithm.masking import MaskedBatch
from rl_core.samples.sample import Floats, Ints, Sample


@dataclass(frozen=True, eq=False)
class Tokens:
    """A sequence, and the positions in it whose logprobs are wanted."""

    ids: Ints
    positions: Ints
    group: str
    """Sequences of one group may share their common prefix."""

    @classmethod
    def of(cls, sample: Sample) -> "Tokens":
        return cls(sample.token_ids, sample.positions, sample.group_id)


@dataclass(frozen=True, eq=False)
class Row:
    """The loss's inputs for one trained sample, with an entry for each of `tokens.positions`."""

    tokens: Tokens
    advantages: Floats
    generation: Floats
    previous: Floats | None
    """Null if the policy has not changed since it would have been scored: the training pass then stands in."""
    reference: Floats | None


@dataclass(frozen=True)
class Denominators:
    """What the loss averages over. They span a whole update, so that micro-batches and ranks simply add up."""

    tokens: int
    samples: int


@dataclass(frozen=True)
class Update:
    """The trained samples of one optimizer step, by their row number in the batch."""

    rows: dict[int, Row]
    denominators: Denominators


def plan_updates(batch: MaskedBatch, samples_per_update: int) -> list[Update]:
    """Masking selects: a masked sample keeps its place in the split, and appears in no update."""
    parts = batched(np.flatnonzero(~batch.dropped).tolist(), samples_per_update)
    return [_update(batch, [number for number in part if batch.trained[number]]) for part in parts]


def _update(batch: MaskedBatch, numbers: Sequence[int]) -> Update:
    rows = {
        number: Row(
            Tokens.of(sample),
            batch.advantages.per_token(number).astype(np.float32),
            sample.generation_logprobs,
            sample.policy_logprobs,
            sample.reference_logprobs,
        )
        for number in numbers
        if (sample := batch.samples[number]).length
    }
    return Update(rows, Denominators(sum(len(row.advantages) for row in rows.values()), len(numbers)))
