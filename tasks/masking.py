"""The gates, and the record of what they did."""

from collections.abc import Mapping

from prefect import task

from rl_core.algorithm import masking
from rl_core.algorithm.masking import MaskedBatch
from rl_core.algorithm.zeroed import Zeroed
from rl_core.config.recipe import Recipe
from rl_core.envs.own_gates import gate_failures
from rl_core.samples.sample import Samples
from rl_core.step.clock import timed
from rl_core.store.folder import RunFolder
from tasks.runtime.messages import warn
from tasks.runtime.options import RUN_ONCE, SAFE_TO_REPEAT
from tasks.runtime.run import Run


@task(**RUN_ONCE)
@timed("timing/train/masking")
def measure_own_gates(run: Run, samples: Samples) -> Samples:
    """Runs the functions of the user's own gates, which may read the trainer's logprobs."""
    if not run.recipe.course.gates:
        return samples
    measured = run.data.measure_own_gates(samples)
    for failure in gate_failures(measured):
        warn(failure)
    return measured


@task(**RUN_ONCE)
@timed("timing/train/masking")
def mask_batch(samples: Samples, recipe: Recipe) -> MaskedBatch:
    """Decides whether each sample is trained on, and computes its advantage."""
    return masking.mask_batch(samples, recipe)


@task(**SAFE_TO_REPEAT)
@timed("timing/train/ledger")
def write_ledger(folder: RunFolder, step: int, batch: MaskedBatch) -> None:
    """Records each sample's fate. This comes before training, so that a batch that breaks the trainer is on record."""
    folder.ledger.write(step, batch)


@task(**SAFE_TO_REPEAT)
@timed("timing/train/ledger")
def record_zeroed(folder: RunFolder, step: int, zeroed: Mapping[int, Zeroed]) -> None:
    """Adds to the step's ledger which advantages did not reach the gradient. Only the update can tell."""
    if zeroed:
        folder.ledger.record_zeroed(step, zeroed)
