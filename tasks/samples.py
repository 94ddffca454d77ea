"""A step's samples, and those of a validation."""

from typing import TYPE_CHECKING

from prefect import task

from rl_core.algorithm.metrics import Metrics, prefixed, stored_validation_metrics, validation_metrics
from rl_core.rollout.source import Draw, OnGroups, SampleSource
from rl_core.rollout.stored import StoredSource
from rl_core.step.clock import timed
from rl_core.step.passes import Passes
from rl_core.step.schedule import PLAIN
from rl_core.store.checkpoints import Checkpoint, Progress
from tasks.runtime.messages import warn
from tasks.runtime.options import RUN_ONCE
from tasks.runtime.run import Run

if TYPE_CHECKING:
    from rl_core.run.engines import Engines


def open_source(run: Run, engines: "Engines", checkpoint: Checkpoint | None) -> SampleSource:
    """Returns the source of the steps after the checkpoint's."""
    if not run.recipe.generates:
        start = checkpoint.progress if checkpoint else Progress()
        return StoredSource(run.data.prompts, run.data.datasets, run.data.plan.chat.replies, start)

    def while_waiting() -> None:
        run.interruption.check()
        engines.catch_up()

    return run.data.rollouts(engines.generator, checkpoint, while_waiting)


@task(**RUN_ONCE)
@timed("timing/train/generation")
def draw_samples(engines: "Engines", source: SampleSource, step: int, on_groups: OnGroups | None) -> Draw:
    """Waits for this step's samples. Asynchronous training also submits the rollouts of the next steps here."""
    engines.for_generation(version=step - 1)
    return source.draw(step, on_groups)


@task(**RUN_ONCE)
@timed("timing/validation")
def validate(run: Run, engines: "Engines", source: SampleSource, step: int) -> Metrics:
    """Measures accuracy and pass@k on the validation prompts, or the loss on stored samples, and keeps the samples."""
    engines.for_generation(version=step)
    samples = source.validate()
    if not run.recipe.generates:
        samples, _ = Passes(engines.for_training, PLAIN, run.recipe).finish(samples)
        run.folder.validation.write_samples(step, samples)
        metrics = stored_validation_metrics(samples, run.recipe)
        if "loss" not in metrics:
            warn(f"Some validation samples have logprobs that are not finite, so step {step} has no validation loss.")
        return prefixed("validation", metrics)
    run.folder.validation.write_samples(step, samples)
    if unscored := [sample for sample in samples if sample.had_outage]:
        warn(
            f"An outage left {len(unscored)} of {len(samples)} validation samples unscored, so step {step} has no "
            f"accuracy: {unscored[0].failure}"
        )
    elif failed := [sample for sample in samples if not sample.has_reward]:
        cause = failed[0].failure or "its reward is not finite"
        warn(f"{len(failed)} of {len(samples)} validation samples have no reward, and count as wrong: {cause}")
    return prefixed("validation", validation_metrics(samples, run.recipe.grpo.val_num_generations_per_prompt))
