"""Direct preference optimisation.

The loss averages over each sample's tokens, and then over the samples, of which a pair has two. So a token's advantage
is twice its sample's length times the slope of the pair's loss in that token's logprob, with the sign turned.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import TYPE_CHECKING

import numpy as np

from rl_core.algorithm.advantages import Advantages, by_turn
from rl_core.algorithm.objectives.protocol import Reads
from rl_core.algorithm.rewards import group_rows
from rl_core.config.objectives.sections import Dpo
from rl_core.samples.sample import Flags, Floats, Sample

if TYPE_CHECKING:
    from rl_core.algorithm.masking import MaskedBatch

_METRICS = ("loss", "preference_loss", "sft_loss", "accuracy", "rewards_chosen_mean", "rewards_rejected_mean")


@dataclass(frozen=True)
class Reply:
    """One side of a pair. Both numbers are sums over its tokens."""

    length: int = 0
    logprob: float = 0.0
    log_ratio: float = 0.0
    """The policy's logprob minus the reference's."""

    @classmethod
    def of(cls, policy: Floats | None, reference: Floats | None) -> "Reply":
        """Until the policy has scored a reply, it counts as equal to the reference."""
        if reference is None:
            return cls()
        reference_logprob = float(reference.sum(dtype=np.float64))
        logprob = reference_logprob if policy is None else float(policy.sum(dtype=np.float64))
        return cls(len(reference), logprob, logprob - reference_logprob)

    def token_weight(self, *, averages: bool) -> float:
        return 1 / max(1, self.length) if averages else 1.0


@dataclass(frozen=True)
class Pair:
    chosen: Reply
    rejected: Reply
    settings: Dpo

    def advantages(self) -> tuple[float, float]:
        """Returns the advantage of the chosen reply's tokens, and that of the rejected reply's."""
        settings = self.settings
        odds_against = math.exp(-_softplus(self._margin))  # σ(−margin)
        pull = settings.preference_loss_weight * settings.reference_policy_kl_penalty * odds_against
        averages = settings.preference_average_log_probs
        for_chosen = pull * self.chosen.token_weight(averages=averages)
        for_chosen += settings.sft_loss_weight * self.chosen.token_weight(averages=settings.sft_average_log_probs)
        for_rejected = -pull * self.rejected.token_weight(averages=averages)
        return 2 * self.chosen.length * for_chosen, 2 * self.rejected.length * for_rejected

    def metrics(self) -> dict[str, float]:
        settings = self.settings
        preference_loss = _softplus(-self._margin)
        sft_loss = 0.0
        if settings.sft_loss_weight:
            sft_loss = -self.chosen.logprob * self.chosen.token_weight(averages=settings.sft_average_log_probs)
        return {
            "loss": settings.preference_loss_weight * preference_loss + settings.sft_loss_weight * sft_loss,
            "preference_loss": preference_loss,
            "sft_loss": sft_loss,
            "accuracy": self._margin > 0,
            "rewards_chosen_mean": self._reward(self.chosen),
            "rewards_rejected_mean": self._reward(self.rejected),
        }

    @property
    def _margin(self) -> float:
        return self.settings.reference_policy_kl_penalty * (self._reward(self.chosen) - self._reward(self.rejected))

    def _reward(self, reply: Reply) -> float:
        return reply.log_ratio * reply.token_weight(averages=self.settings.preference_average_log_probs)


class DpoObjective:
    reads: Reads = frozenset(["policy", "reference"])
    is_groupwise = True
    needs_whole_groups = True

    def __init__(self, settings: Dpo) -> None:
        self.settings = settings

    def advantages(self, samples: Sequence[Sample], rewards: Floats, in_baseline: Flags, trained: Flags) -> Advantages:
        per_row = np.zeros(len(samples))
        for rows, pair in self._trained_pairs(samples, trained):
            per_row[rows] = pair.advantages()
        return by_turn(samples, per_row)

    def metrics(self, batch: "MaskedBatch") -> dict[str, float]:
        pairs = [pair.metrics() for _, pair in self._trained_pairs(batch.samples, batch.trained)]
        means = {name: fmean(pair[name] for pair in pairs) if pairs else 0.0 for name in _METRICS}
        return means | {"num_valid_samples": len(pairs)}

    def _trained_pairs(self, samples: Sequence[Sample], trained: Flags) -> Iterator[tuple[list[int], Pair]]:
        """Yields each pair that is trained on, after the rows of its chosen and its rejected reply."""
        for group in group_rows(samples):
            if not trained[group].all():
                continue
            rows = sorted(group, key=lambda row: not samples[row].preferred)
            if [samples[row].preferred for row in rows] != [True, False]:
                raise ValueError(f"The group {samples[rows[0]].group_id} is not a chosen and a rejected reply.")
            chosen, rejected = (Reply.of(samples[row].policy_logprobs, samples[row].reference_logprobs) for row in rows)
            yield rows, Pair(chosen, rejected, self.settings)


def _softplus(value: float) -> float:
    """Returns log(1 + exp(value)), which is −log σ(−value), without overflow."""
    return max(value, 0) + math.log1p(math.exp(-abs(value)))
