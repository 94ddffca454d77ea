"""What a run leaves of its weights."""

from rl_core.run.export import write_model
from tasks.runtime.run import Run
from tasks.runtime.stage import stage


@stage("timing/checkpoint")
def save_checkpoint(run: Run) -> None:
    """Weights, optimizer, schedule and the position in the data."""
    run.folder.checkpoints.save(run.progress, run.engines.for_training().save, run.recipe.checkpointing)


@stage()
def save_final_weights(run: Run) -> None:
    """As a Hugging Face model, in the run's folder."""
    write_model(run.engines.for_training(), run.engines.plan.model, run.folder.tokenizer, run.folder.final)
