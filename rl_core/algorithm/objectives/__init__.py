"""What a run learns from. An objective only gives each token its advantage, and all of them share one loss."""

from rl_core.algorithm.objectives.distillation import DistillationObjective
from rl_core.algorithm.objectives.dpo import DpoObjective
from rl_core.algorithm.objectives.grpo import GrpoObjective
from rl_core.algorithm.objectives.protocol import Objective
from rl_core.algorithm.objectives.sft import SftObjective
from rl_core.config.recipe import Algorithm


def objective_of(config: Algorithm) -> Objective:
    if config.sft:
        return SftObjective()
    if config.dpo:
        return DpoObjective(config.dpo)
    if config.distillation:
        return DistillationObjective(config.distillation, config)
    return GrpoObjective(config)
