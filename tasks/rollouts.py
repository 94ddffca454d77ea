"""Rollouts, for training and for validation."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from prefect import task

from rl_core.algorithm.metrics import Metrics, prefixed, validation_metrics
from rl_core.config.recipe import Recipe
from rl_core.rollout.collector import Rollouts
from rl_core.run.rollout_queue import RolloutQueue
from rl_core.step.clock import timed
from rl_core.step.stages import HeldGradient
from rl_core.step.streaming import StreamedStep
from tasks.runtime.messages import warn
from tasks.runtime.options import RUN_ONCE
from tasks.runtime.run import Run

if TYPE_CHECKING:
    from rl_core.run.engines import Engines


@dataclass(frozen=True)
class Generated:
    rollouts: Rollouts
    metrics: Metrics
    is_scored: bool = False
    """The trainer has scored the samples while they were generated."""
    gradient: HeldGradient | None = None
    """It has also put them through the backward pass."""


@task(**RUN_ONCE)
@timed("timing/train/generation")
def generate_rollouts(engines: "Engines", queue: RolloutQueue, step: int, recipe: Recipe) -> Generated:
    """Waits for this step's rollouts. Asynchronous training also submits those of the next steps here.

    A trainer that would otherwise be idle works on each group as it finishes.
    """
    engines.for_generation(version=step - 1)
    # Dynamic sampling decides only at the end which groups belong to the step.
    streams = engines.work_side_by_side and recipe.grpo.stream_groups and not recipe.grpo.use_dynamic_sampling
    streamed = StreamedStep(engines.for_training(), recipe) if streams else None
    rollouts = queue.take(step, meanwhile=streamed.add if streamed else None)
    metrics = prefixed("train/generator", engines.generator.take_metrics())
    if recipe.grpo.skip_settled_prompts:
        metrics["train/prompts/skipped"] = rollouts.skipped_prompts
        metrics["train/prompts/settled"] = len(queue.settled.streaks)
    samples, gradient = streamed.finish() if streamed else (None, None)
    if not samples:
        return Generated(rollouts, metrics)
    return Generated(replace(rollouts, samples=samples), metrics, is_scored=True, gradient=gradient)


@task(**RUN_ONCE)
@timed("timing/validation")
def validate(run: Run, engines: "Engines", queue: RolloutQueue, step: int) -> Metrics:
    """Measures accuracy and pass@k on the validation prompts, and stores the replies."""
    engines.for_generation(version=step)
    samples = queue.validate()
    run.folder.validation.write_samples(step, samples)
    if failed := [sample for sample in samples if not sample.has_reward]:
        cause = failed[0].failure or "its reward is not finite"
        warn(f"{len(failed)} of {len(samples)} validation samples have no reward, and count as wrong: {cause}")
    return prefixed("validation", validation_metrics(samples, run.recipe.grpo.val_num_generations_per_prompt))
