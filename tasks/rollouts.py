"""Rollouts, for training and for validation."""

from typing import TYPE_CHECKING

from prefect import task

from rl_core.algorithm.metrics import Metrics, prefixed, validation_metrics
from rl_core.config.recipe import Recipe
from rl_core.rollout.collector import Rollouts
from rl_core.run.clock import timed
from rl_core.run.rollout_queue import RolloutQueue
from tasks.runtime.messages import warn
from tasks.runtime.options import RUN_ONCE

if TYPE_CHECKING:
    from rl_core.run.engines import Engines


@task(**RUN_ONCE)
@timed("timing/train/generation")
def generate_rollouts(engines: "Engines", queue: RolloutQueue, step: int) -> Rollouts:
    """Waits for this step's rollouts. Asynchronous training also submits those of the next steps here."""
    engines.for_generation(version=step - 1)
    return queue.take(step)


@task(**RUN_ONCE)
@timed("timing/validation")
def validate(engines: "Engines", queue: RolloutQueue, step: int, recipe: Recipe) -> Metrics:
    """Measures accuracy and pass@k on the validation prompts."""
    engines.for_generation(version=step)
    samples = queue.validate()
    if failed := [sample for sample in samples if not sample.has_reward]:
        cause = failed[0].failure or "its reward is not finite"
        warn(f"{len(failed)} of {len(samples)} validation samples have no reward, and count as wrong: {cause}")
    return prefixed("validation", validation_metrics(samples, recipe.grpo.val_num_generations_per_prompt))
