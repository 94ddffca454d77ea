"""The trainer's passes, the update of the weights, and their way to the generator."""

from dataclasses import replace
from typing import TYPE_CHECKING

from prefect import task

from rl_core.algorithm.masking import MaskedBatch
from rl_core.algorithm.metrics import prefixed
from rl_core.config.recipe import Recipe
from rl_core.samples.sample import Samples
from rl_core.step.clock import timed
from rl_core.step.passes import Passes
from rl_core.step.updates import HeldGradient, Trained, train_batch
from tasks.runtime.options import RUN_ONCE

if TYPE_CHECKING:
    from rl_core.run.engines import Engines


@task(**RUN_ONCE)
@timed("timing/train/logprobs")
def finish_passes(passes: Passes, samples: Samples) -> tuple[Samples, HeldGradient | None]:
    """Adds the trainer's logprobs to the samples. The schedule may also leave their gradient in the trainer."""
    return passes.finish(samples)


@task(**RUN_ONCE)
@timed("timing/train/policy_training")
def train_policy(engines: "Engines", batch: MaskedBatch, gradient: HeldGradient | None, recipe: Recipe) -> Trained:
    """Takes one optimizer step for each global batch. It reuses the held gradient if that is still the batch's."""
    trained = train_batch(engines.for_training(), batch, gradient, recipe)
    return replace(trained, metrics=prefixed("train", trained.metrics))


@task(**RUN_ONCE)
@timed("timing/train/weight_sync")
def sync_weights(engines: "Engines", step: int, recipe: Recipe) -> None:
    """Gives the generator the new weights, and fails unless it has them."""
    engines.sync(step, in_flight=recipe.grpo.syncs_in_flight)
