"""The checkpoints and the final weights that a run leaves."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

from prefect import task

from rl_core.run.export import write_adapter, write_model
from rl_core.step.clock import timed
from rl_core.store.checkpoints import Progress
from tasks.runtime.options import SAFE_TO_REPEAT
from tasks.runtime.run import Run

if TYPE_CHECKING:
    from rl_core.run.engines import Engines


def is_checkpoint_due(run: Run, progress: Progress, *, last: bool) -> bool:
    """A step is saved when its period says so, and when its validation would be among the best checkpoints."""
    recipe = run.recipe
    if recipe.saves_at(progress.step, last=last):
        return True
    is_ranked = recipe.checkpointing.enabled and recipe.validates_at(progress.step, last=last)
    return is_ranked and run.folder.checkpoints.would_be_among_best(progress.score, recipe.checkpointing)


@task(**SAFE_TO_REPEAT)
@timed("timing/checkpoint")
def save_checkpoint(run: Run, engines: "Engines", progress: Progress, source_state: Mapping[str, int]) -> None:
    """Saves the weights, the optimizer, the schedule and the position in the data."""
    run.folder.checkpoints.save(progress, engines.for_training().save, run.recipe.checkpointing, source_state)


@task(**SAFE_TO_REPEAT)
def save_final_weights(run: Run, engines: "Engines", step: int) -> None:
    """Writes the weights into the run's folder, as a Hugging Face model, and LoRA's adapter beside them."""
    trainer = engines.for_training()
    write_model(trainer, engines.plan.model, run.recipe.policy.tokenizer, run.folder, step, run.folder.final)
    if run.recipe.policy.megatron_cfg.peft.enabled:
        write_adapter(trainer, run.folder, run.folder.final_adapter)
