"""GRPO and its relatives, whose advantages come from rewards."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from rl_core.algorithm.advantages import Advantages, estimate_advantages
from rl_core.algorithm.objectives.protocol import Reads
from rl_core.config.recipe import Algorithm
from rl_core.samples.sample import Flags, Floats, Sample

if TYPE_CHECKING:
    from rl_core.algorithm.masking import MaskedBatch


class GrpoObjective:
    needs_whole_groups = False

    def __init__(self, config: Algorithm) -> None:
        self.config = config
        self.reads: Reads = frozenset(["policy", "reference"] if config.loss_fn.kl_reward_coefficient else [])
        self.is_groupwise = config.grpo.adv_estimator.name == "grpo"  # The others standardise over the step.

    def advantages(self, samples: Sequence[Sample], rewards: Floats, in_baseline: Flags, trained: Flags) -> Advantages:
        return estimate_advantages(samples, rewards, in_baseline, trained, self.config)

    def metrics(self, batch: "MaskedBatch") -> dict[str, float]:
        return {}
