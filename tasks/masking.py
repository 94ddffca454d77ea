"""The gates, and the record of what they did."""

from rl_core.algorithm import masking
from rl_core.trainer.stages import Scored
from tasks.runtime.run import Run
from tasks.runtime.stage import stage


@stage("timing/train/masking")
def mask_batch(run: Run, scored: Scored) -> masking.MaskedBatch:
    """Decides each sample's fate and advantage."""
    return masking.mask_batch(scored.samples, run.recipe)


@stage("timing/train/ledger")
def write_ledger(run: Run, step: int, batch: masking.MaskedBatch) -> None:
    """Comes before training, so that the batch that breaks a trainer is on record."""
    run.folder.ledger.write(step, batch)
