"""Supervised fine-tuning. Every advantage is 1, so the loss is minus the mean logprob of the trained tokens."""

from collections.abc import Sequence
from itertools import compress
from typing import TYPE_CHECKING

import numpy as np

from rl_core.algorithm.advantages import Advantages, by_turn
from rl_core.algorithm.objectives.protocol import Reads
from rl_core.samples.sample import Flags, Floats, Sample

if TYPE_CHECKING:
    from rl_core.algorithm.masking import MaskedBatch


class SftObjective:
    reads: Reads = frozenset()
    is_groupwise = True
    needs_whole_groups = False

    def advantages(self, samples: Sequence[Sample], rewards: Floats, in_baseline: Flags, trained: Flags) -> Advantages:
        return by_turn(samples, np.ones(len(samples)))

    def metrics(self, batch: "MaskedBatch") -> dict[str, float]:
        trained = list(compress(batch.samples, batch.trained))
        tokens = sum(sample.length for sample in trained)
        logprobs = [sample.policy_logprobs for sample in trained if sample.policy_logprobs is not None]
        total = sum(float(own.sum(dtype=np.float64)) for own in logprobs)
        loss = -total / tokens if tokens else 0.0
        return {"loss": loss, "num_unmasked_tokens": tokens, "num_valid_samples": len(trained)}
