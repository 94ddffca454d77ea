"""The training loop. There is no other: asynchronous training is this loop with rollouts submitted ahead."""

from typing import TYPE_CHECKING

from prefect import flow

from rl_core.errors import RunFailed
from rl_core.run.clock import step_clock
from rl_core.run.rollout_queue import RolloutQueue
from rl_core.store.checkpoints import Progress
from tasks.checkpoints import save_checkpoint, save_final_weights
from tasks.dataset import begin_run, prepare_dataset
from tasks.engines import start_engines
from tasks.logprobs import precompute_gradient, score_logprobs, score_reference
from tasks.masking import mask_batch, write_ledger
from tasks.metrics import log_start, log_step
from tasks.progress import advance, check_guards
from tasks.rollouts import generate_rollouts, validate
from tasks.runtime.run import Run, open_run, resolve_request
from tasks.training import sync_weights, train_policy

if TYPE_CHECKING:
    from rl_core.run.engines import Engines


@flow(name="grpo", persist_result=False)
def grpo(recipe: str | None = None, overrides: list[str] | None = None, resume: str | None = None) -> str:
    """Trains a model, and returns the run's folder.

    Args:
        recipe: A YAML file or a bundled name. Without one, a resumed run keeps its own.
        overrides: Settings such as `grpo.overlong_filtering=true`.
        resume: A run to continue from its latest checkpoint.
    """
    request = resolve_request(recipe, overrides or [], resume)
    with open_run(request) as run:
        data = prepare_dataset(run)
        checkpoint = begin_run(run, request, data)
        engines = start_engines(run, data, checkpoint)
        progress = checkpoint.progress if checkpoint else Progress()
        queue = RolloutQueue(run.recipe, data, engines.generator, progress)
        with step_clock():
            if progress.step == 0 and run.recipe.validates_at(0, last=False):
                log_start(run, queue.total_steps, validate(engines, queue, 0, run.recipe))
            while data.has_step_after(progress):
                progress = train_step(run, engines, queue, progress)
        save_final_weights(run.folder, engines)
    return str(run.folder.path)


def train_step(run: Run, engines: "Engines", queue: RolloutQueue, progress: Progress) -> Progress:
    """Trains the step after `progress`, and returns where the run then stands."""
    recipe = run.recipe
    step = progress.step + 1

    rollouts = generate_rollouts(engines, queue, step)
    samples = score_reference(engines, rollouts.samples, recipe)
    gradient = precompute_gradient(engines, samples, recipe)
    samples = score_logprobs(engines, samples, gradient)
    batch = mask_batch(samples, recipe)
    write_ledger(run.folder, step, batch)
    metrics = train_policy(engines, batch, gradient, recipe)
    sync_weights(engines, step, recipe)

    if recipe.validates_at(step, last=rollouts.last):
        metrics |= validate(engines, queue, step, recipe)
    metrics = log_step(run, step, queue.total_steps, batch, metrics)
    guards = check_guards(progress, batch, metrics, recipe)
    progress = advance(progress, rollouts, guards, metrics, recipe)

    stop_cause = rollouts.shortfall or guards.stop_cause
    if stop_cause or recipe.saves_at(step, last=rollouts.last):
        save_checkpoint(run, engines, progress)
    if stop_cause:
        raise RunFailed(f"{stop_cause} The checkpoint of step {step} is in {run.folder.checkpoints.folder}.")
    return progress
