"""Starts a run's trainer."""

from rl_core.cluster.jobs import Jobs
from rl_core.cluster.layout import Layout
from rl_core.config.recipe import Recipe
from rl_core.trainer.megatron import MegatronTrainer
from rl_core.trainer.protocol import Trainer, TrainerSpec
from rl_core.trainer.remote import RemoteTrainer


def start_trainer(recipe: Recipe, layout: Layout, jobs: Jobs, total_updates: int) -> Trainer:
    """Builds a single rank in this process if it can, and starts any other trainer through torchrun."""
    spec = TrainerSpec(policy=recipe.policy, loss=recipe.loss_fn, total_updates=total_updates)
    # A rank that is stuck in native code, as in NCCL, can be ended only if it has a process of its own.
    must_be_stoppable = jobs.cluster.changed("hang_timeout_s") or recipe.policy.generation.weight_transport == "nccl"
    if layout.ranks == 1 and not (jobs.cluster.trainer_pool or must_be_stoppable):
        return MegatronTrainer(spec, check=jobs.monitor.check)
    return RemoteTrainer(spec, layout.trainer, jobs)
