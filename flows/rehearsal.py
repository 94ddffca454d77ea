"""The flow that rehearses a recipe: it trains a tiny twin of the model for two steps, on this host's CPU."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch

from prefect import flow

from flows.in_turn import attempt
from rl_core.config.loading import load_recipe, recipe_label
from rl_core.config.recipe import Recipe
from rl_core.errors import RunFailed
from rl_core.run.lineage.models import with_models_of_runs
from rl_core.run.rehearsal.findings import Rehearsal
from rl_core.run.rehearsal.outcome import check_rollouts, gates_that_left_nothing
from rl_core.store.folder import RunFolder
from rl_core.store.manifest import REHEARSAL_TAG
from tasks.rehearsal import conclude_rehearsal, prepare_rehearsal
from tasks.runtime.host import prepare_host
from tasks.runtime.pools import submit_run
from tasks.tracking.parent_run import naming_override


@flow(name="rehearse", persist_result=False)
def rehearse(
    recipe: str,
    overrides: list[str] | None = None,
    gpu: str | None = None,
    then: str | None = None,
    job_variables: dict[str, Any] | None = None,
) -> Rehearsal:
    """Rehearses a recipe without its GPUs or its weights, and fails with the cause if anything is wrong.

    Args:
        recipe: A YAML file or a bundled name.
        overrides: Settings such as `data.train.data_path=mine.parquet`.
        gpu: A card that the real run must fit, such as `h100-80gb`.
        then: A deployment, such as `grpo/gpu`, to which the real run is submitted if the rehearsal passes.
        job_variables: The job variables of that run, such as `{"gpus": 8}`.
    """
    prepare_host()
    settings = with_models_of_runs(load_recipe(recipe, overrides or []))
    with tempfile.TemporaryDirectory() as scratch, _without_recipe_variables():
        twin_file = Path(scratch, f"{recipe_label(recipe)}.yaml")
        found = prepare_rehearsal(settings, gpu, twin_file)
        found = conclude_rehearsal(_train_twin(twin_file, settings, found), settings, found)
    if then:
        submit_run(then, {"recipe": recipe, "overrides": overrides}, job_variables, as_subflow=False)
    return found


def _train_twin(twin_file: Path, recipe: Recipe, found: Rehearsal, gates_off: tuple[str, ...] = ()) -> RunFolder:
    """Trains one step, and resumes on the other layout for the second. Gates that leave nothing are turned off."""
    from rl_core.run.rehearsal.twin_recipe import layout_overrides  # It loads torch.

    run = None
    for step, layout in enumerate(found.layouts, start=1):
        changes = [*gates_off, *layout_overrides(layout), f"{recipe.course.key}.max_num_steps={step}"]
        name = f"rehearsal of {twin_file.stem}"
        changes.append(naming_override(name, {REHEARSAL_TAG: "true"}))
        resume = str(run.path) if run else None
        outcome = attempt(name, {"recipe": str(twin_file), "overrides": changes, "resume": resume})
        run = outcome.run
        if run:
            check_rollouts(run)
            further = [change for change in gates_that_left_nothing(run, step, recipe) if change not in gates_off]
            if further:
                found.not_proved.append(f"Masking, because random replies trained only with {' '.join(further)}.")
                return _train_twin(twin_file, recipe, found, (*gates_off, *further))
        if outcome.error:
            raise RunFailed(f"Step {step} of the rehearsal failed. {outcome.error}")
    assert run
    return run


@contextmanager
def _without_recipe_variables() -> Iterator[None]:
    """A variable such as `WINNOW_CLUSTER__LAUNCHER` has been applied, and must not reach the twin's recipe."""
    with patch.dict(os.environ):
        for name in [name for name in os.environ if name.startswith("WINNOW_") and "__" in name]:
            del os.environ[name]
        yield
