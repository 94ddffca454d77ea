"""The update, and its way to the generator."""

from rl_core.algorithm.masking import MaskedBatch
from rl_core.algorithm.metrics import Metrics, prefixed
from rl_core.trainer.stages import Scored, train_batch
from tasks.runtime.run import Run
from tasks.runtime.stage import stage


@stage("timing/train/policy_training")
def train_policy(run: Run, scored: Scored, batch: MaskedBatch) -> Metrics:
    """One optimizer step for each global batch."""
    return prefixed("train", train_batch(run.engines.for_training(), batch, scored.held, run.recipe))


@stage("timing/train/weight_sync")
def sync_weights(run: Run, step: int) -> None:
    """Gives the generator the new weights, and fails unless it has them."""
    run.engines.sync(step)
