"""The training loop. There is no other: asynchronous training is this one with `ahead` above 0."""

from prefect import flow

from rl_core.errors import RunFailed
from tasks.checkpoints import save_checkpoint, save_final_weights
from tasks.dataset import prepare_dataset
from tasks.engines import start_engines
from tasks.logprobs import score_logprobs
from tasks.masking import mask_batch, write_ledger
from tasks.metrics import log_start, log_step
from tasks.rollouts import generate_rollouts, validate
from tasks.runtime.run import Run, open_run
from tasks.training import sync_weights, train_policy


@flow(name="grpo", persist_result=False)
def grpo(recipe: str | None = None, overrides: list[str] | None = None, resume: str | None = None) -> str:
    """Trains a model, and returns the run's folder.

    Args:
        recipe: A YAML file or a bundled name. Without one, a resumed run keeps its own.
        overrides: Settings such as `grpo.overlong_filtering=true`.
        resume: A run to continue from its latest checkpoint.
    """
    with open_run(recipe, overrides or [], resume) as run:
        prepare_dataset(run)
        start_engines(run)
        if run.progress.step == 0 and run.recipe.validates_at(0, last=False):
            log_start(run, validate(run, 0))
        for step in run.steps():
            train_step(run, step)
        save_final_weights(run)
    return str(run.folder.path)


def train_step(run: Run, step: int) -> None:
    rollouts = generate_rollouts(run, step, ahead=run.recipe.grpo.steps_ahead)
    scored = score_logprobs(run, rollouts)
    batch = mask_batch(run, scored)
    write_ledger(run, step, batch)
    metrics = train_policy(run, scored, batch)
    sync_weights(run, step)

    if run.recipe.validates_at(step, last=rollouts.last):
        metrics |= validate(run, step)
    stop = log_step(run, step, rollouts, batch, metrics)
    if stop or run.recipe.saves_at(step, last=rollouts.last):
        save_checkpoint(run)
    if stop:
        raise RunFailed(f"{stop} The checkpoint of step {step} is in {run.folder.checkpoints.folder}.")
