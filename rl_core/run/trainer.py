"""Starts a run's trainer."""

from rl_core.cluster.jobs import Jobs
from rl_core.cluster.layout import Layout
from rl_core.config.recipe import Recipe
from rl_core.trainer.megatron import MegatronTrainer
from rl_core.trainer.protocol import Trainer, TrainerSpec
from rl_core.trainer.remote import RemoteTrainer


def start_trainer(recipe: Recipe, layout: Layout, jobs: Jobs, total_updates: int) -> Trainer:
    """Builds a single rank in this process, and starts any other trainer through torchrun."""
    spec = TrainerSpec(policy=recipe.policy, loss=recipe.loss_fn, total_updates=total_updates)
    if layout.ranks == 1 and not jobs.cluster.trainer_pool:
        return MegatronTrainer(spec, check=jobs.monitor.check)
    return RemoteTrainer(spec, layout.trainer, jobs)
