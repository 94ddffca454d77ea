"""On-policy distillation. A token's advantage is the teacher's logprob minus the policy's."""

from collections.abc import Sequence
from itertools import compress
from typing import TYPE_CHECKING

import numpy as np

from rl_core.algorithm.advantages import Advantages, reward_advantages, with_penalties_and_clip
from rl_core.algorithm.objectives.protocol import Reads
from rl_core.config.objectives.sections import Distillation
from rl_core.config.recipe import Algorithm
from rl_core.samples.arrays import TEACHER_LOGPROBS, UNTRUNCATED_LOGPROBS
from rl_core.samples.sample import Flags, Floats, Sample

if TYPE_CHECKING:
    from rl_core.algorithm.masking import MaskedBatch

_PREFIX = "on_policy_distillation"


class DistillationObjective:
    reads: Reads = frozenset(["policy", "teacher"])
    needs_whole_groups = False

    def __init__(self, settings: Distillation, config: Algorithm) -> None:
        self.reward_weight = settings.reward_weight
        self.config = config
        self.is_groupwise = not settings.reward_weight or config.grpo.adv_estimator.name == "grpo"

    def advantages(self, samples: Sequence[Sample], rewards: Floats, in_baseline: Flags, trained: Flags) -> Advantages:
        values = _gaps(samples)
        if self.reward_weight:
            of_rewards = reward_advantages(samples, rewards, in_baseline, trained, self.config, by_token=True)
            values += self.reward_weight * of_rewards
        return with_penalties_and_clip(samples, values, in_baseline, self.config.grpo, by_token=True)

    def metrics(self, batch: "MaskedBatch") -> dict[str, float]:
        advantages = batch.advantages.values[batch.advantages.per_span(batch.trained)]
        if not len(advantages):
            return {}
        gaps = _gaps(list(compress(batch.samples, batch.trained)))
        return {
            f"{_PREFIX}/teacher_student_logprob_gap_mean": float(gaps.mean()),
            f"{_PREFIX}/adv_mean": float(advantages.mean()),
            f"{_PREFIX}/adv_std": float(advantages.std(ddof=1)) if len(advantages) > 1 else 0.0,
        }


def _gaps(samples: Sequence[Sample]) -> Floats:
    """Returns the gap at each of the samples' tokens. It is 0 where it is not known or not finite."""
    gaps = np.concatenate([np.zeros(0), *map(_gap, samples)])
    return np.where(np.isfinite(gaps), gaps, 0)


def _gap(sample: Sample) -> Floats:
    """Both logprobs are over the whole vocabulary, also where top-k or top-p has cut the policy's."""
    teacher = sample.arrays.get(TEACHER_LOGPROBS)
    if teacher is None or sample.policy_logprobs is None:
        return np.zeros(sample.length)
    policy: Floats = sample.arrays.get(UNTRUNCATED_LOGPROBS, sample.policy_logprobs)
    with np.errstate(invalid="ignore"):
        return teacher.astype(np.float64) - policy
