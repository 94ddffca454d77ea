"""Lets DPO's one training pass supply the logprobs from which its own advantages are computed.

A pair's advantages need the policy's logprobs of both replies. The forward pass of a pack that holds both has them
before its backward pass begins, so the policy needs no scoring pass.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from rl_core.algorithm.objectives.dpo import Pair, Reply
from rl_core.algorithm.updates import Row, Update
from rl_core.config.objectives.sections import Dpo
from rl_core.samples.sample import Floats


def settle_pairs(rows: Sequence[Row], logprobs: Sequence[Floats], settings: Dpo) -> list[Row]:
    """Gives open rows their advantages. Each pair must be whole, except for a reply that has no token."""
    replies = {}
    for row, own in zip(rows, logprobs, strict=True):
        replies[row.tokens.group, row.open_as_chosen] = Reply.of(own, row.reference)
    settled = []
    for row in rows:
        chosen, rejected = (replies.get((row.tokens.group, side), Reply()) for side in (True, False))
        for_chosen, for_rejected = Pair(chosen, rejected, settings).advantages()
        advantages = np.full(len(row.advantages), for_chosen if row.open_as_chosen else for_rejected, np.float32)
        settled.append(replace(row, advantages=advantages, open_as_chosen=None))
    return settled


def settle_update(update: Update, logprobs: Mapping[int, Floats], settings: Dpo) -> Update:
    """Returns the update as the trainer settled it, given the logprobs that its pass returned."""
    rows = settle_pairs(list(update.rows.values()), [logprobs[number] for number in update.rows], settings)
    return replace(update, rows=dict(zip(update.rows, rows, strict=True)))


def splits_a_pair(update: Update, packs: Iterable[Sequence[int]]) -> bool:
    """Tells whether two of the packs, given by their rows, have replies of the same pair."""
    groups = [group for rows in packs for group in {update.rows[number].tokens.group for number in rows}]
    return len(groups) > len(set(groups))
