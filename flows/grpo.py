"""The training loop. Asynchronous training runs the same loop, with the rollouts of later steps submitted ahead."""

from typing import TYPE_CHECKING

from prefect import flow

from flows.savepoint import Savepoint
from flows.stages import requested_stages, train_stages
from rl_core.rollout.source import SampleSource
from rl_core.step.clock import step_clock
from rl_core.step.passes import Passes
from rl_core.store.checkpoints import Progress
from tasks.checkpoints import save_final_weights
from tasks.dataset import prepare_dataset, record_run_start
from tasks.engines import start_engines
from tasks.masking import mask_batch, measure_own_gates, record_zeroed, write_ledger
from tasks.metrics import lacks_validation, log_late_validation, log_start, log_step
from tasks.outcome import check_outcome
from tasks.progress import advance, check_guards
from tasks.runtime.options import forgetting_task_results, naming_tasks_by_step
from tasks.runtime.run import Run, open_run, prepare_request
from tasks.samples import draw_samples, open_source, validate
from tasks.training import finish_passes, sync_weights, train_policy

if TYPE_CHECKING:
    from rl_core.run.engines import Engines


@flow(name="grpo", persist_result=False)
def grpo(
    recipe: str | None = None,
    overrides: list[str] | None = None,
    resume: str | None = None,
    rehearse: bool = False,
    step: int | str | None = None,
) -> str:
    """Trains a model, and returns the run's folder.

    Args:
        recipe: A YAML file or a bundled name. A resumed run that is given none uses its stored recipe.
        overrides: Settings such as `grpo.overlong_filtering=true`.
        resume: A run to continue from its latest checkpoint.
        rehearse: Wait for a rehearsal on `rehearse/cpu`, and claim the GPUs only if it passes.
        step: Start a new run from the resumed run's checkpoint of this step, or of its `best`.
    """
    if step is None and (stages := requested_stages(recipe, overrides or [], resume)):
        return train_stages(stages, grpo, rehearse=rehearse)  # Each stage is a run of this flow.
    request = prepare_request(recipe, overrides or [], resume, rehearse, step)
    with open_run(request) as run:
        run.data = prepare_dataset(run, request)  # This is the whole preflight, and it starts the environments.
        checkpoint = record_run_start(run, request)
        engines = start_engines(run, checkpoint)
        source = open_source(run, engines, checkpoint)
        start = checkpoint.progress if checkpoint else Progress()
        savepoint = Savepoint(run, engines, source, start)
        with step_clock(), savepoint.guarding():  # A failure or a preemption saves the last finished step.
            if run.recipe.validates_at_start and not run.folder.journal.history():
                log_start(run, start.step, validate(run, engines, source, start.step))
            elif checkpoint and lacks_validation(run, start.step, last=not source.has_step_after(start)):
                log_late_validation(run, checkpoint, validate(run, engines, source, start.step))
            while source.has_step_after(savepoint.progress):
                with naming_tasks_by_step(savepoint.progress.step + 1), forgetting_task_results():
                    train_step(run, engines, source, savepoint)
        check_outcome(run.folder)
        save_final_weights(run, engines, savepoint.progress.step)
    return str(run.folder.path)


def train_step(run: Run, engines: "Engines", source: SampleSource, savepoint: Savepoint) -> None:
    """Trains the step after the savepoint's, and moves the savepoint to it."""
    recipe = run.recipe
    progress = savepoint.progress
    step = progress.step + 1

    passes = Passes(engines.for_training, engines.schedule, recipe)
    draw = draw_samples(engines, source, step, on_groups=passes.while_waiting)
    samples, gradient = finish_passes(passes, draw.samples)
    samples = measure_own_gates(run, samples)
    batch = mask_batch(samples, recipe)
    write_ledger(run.folder, step, batch)  # It records each sample as trained, masked or dropped.

    savepoint.leave()
    trained = train_policy(engines, batch, gradient, recipe)
    metrics = draw.metrics | trained.metrics
    with savepoint.postponing_errors():
        record_zeroed(run.folder, step, trained.zeroed)
        sync_weights(engines, step, recipe)
        if recipe.validates_at(step, last=draw.last):
            metrics |= validate(run, engines, source, step)
    metrics = log_step(run, step, batch, metrics)
    guards = check_guards(progress, batch, metrics, recipe)
    savepoint.reach(advance(progress, draw, guards, metrics, recipe), draw.state)
    savepoint.stop_or_save(draw.error or guards.stop_cause, last=draw.last)
