"""Rollouts, for training and for validation."""

from rl_core.algorithm.metrics import Metrics, prefixed, validation_metrics
from rl_core.rollout.collector import Rollouts
from tasks.runtime.messages import warn
from tasks.runtime.run import Run
from tasks.runtime.stage import stage


@stage("timing/train/generation")
def generate_rollouts(run: Run, step: int, *, ahead: int) -> Rollouts:
    """Submits this step's rollouts and those of the next `ahead` steps, and waits for this step's."""
    run.engines.for_generation(version=step - 1)
    run.rollouts.submit(range(step, step + ahead + 1))
    return run.rollouts.take(step)


@stage("timing/validation")
def validate(run: Run, step: int) -> Metrics:
    """Accuracy and pass@k on the validation prompts."""
    run.engines.for_generation(version=step)
    samples = run.rollouts.validate()
    if failed := [sample for sample in samples if not sample.has_reward]:
        cause = failed[0].failure or "its reward is not finite"
        warn(f"{len(failed)} of {len(samples)} validation samples have no reward, and count as wrong: {cause}")
    return prefixed("validation", validation_metrics(samples, run.recipe.grpo.val_num_generations_per_prompt))
