"""Decides whether a request to train is one for stages, and whether it goes on with stages that have begun."""

from collections.abc import Sequence

from rl_core.cluster import slurm
from rl_core.config.references import conceal
from rl_core.config.stages import has_stages
from rl_core.errors import BadInput
from rl_core.store.folder import find_run, new_id
from rl_core.store.stages import Stages, all_stages, stages_of
from rl_core.system.machine import Places


def find_stages(
    recipe: str | None, overrides: Sequence[str], resume: str | None, prefect_run_id: str | None = None
) -> Stages | None:
    """Returns the stages to train, or None for a single run. It writes nothing.

    Resuming any run of unfinished stages resumes them all. So does a flow run or a Slurm job that starts again.
    """
    if recipe and not has_stages(recipe):
        return None
    slurm_job = slurm.job_key(recipe, list(overrides))
    if again := _started_before(prefect_run_id, slurm_job):
        return again
    begun = stages_of(find_run(resume)) if resume else None
    if not recipe:
        if not begun or begun.finished:
            return None
        changes = [*begun.overrides, *conceal(overrides)]
        return begun.model_copy(update={"overrides": changes, "prefect_run_id": prefect_run_id, "slurm_job": slurm_job})
    if resume and not begun:
        raise BadInput(f"{recipe} has stages, and the run {resume} is not one of a recipe with stages.")
    return Stages(
        id=begun.id if begun else new_id(),
        recipe=recipe,
        overrides=conceal(overrides),
        project=Places().project,
        prefect_run_id=prefect_run_id,
        slurm_job=slurm_job,
    )


def _started_before(prefect_run_id: str | None, slurm_job: str | None) -> Stages | None:
    for stages in reversed(all_stages()):
        is_retry = prefect_run_id and stages.prefect_run_id == prefect_run_id
        if is_retry or (slurm.was_requeued() and stages.slurm_job == slurm_job):
            return stages
    return None
