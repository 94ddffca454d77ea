"""Trains the stages of a recipe in turn, each as a subflow. A stage that has finished is not trained again."""

import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from typing import Any
from unittest.mock import patch

from filelock import FileLock, Timeout
from prefect import Flow
from prefect.runtime import flow_run

from flows.subflows import as_new_subflow
from rl_core.cluster.event_loop import EventLoop
from rl_core.config.loading import recipe_label
from rl_core.config.stages import Stage, load_stages, stand_ins
from rl_core.errors import BadInput, RunFailed
from rl_core.run.lineage.models import with_models_of_runs
from rl_core.run.lineage.stages import find_stages
from rl_core.run.preflight import preflight
from rl_core.run.resume import changed_settings, recipe_for
from rl_core.store.folder import RunFolder
from rl_core.store.manifest import STAGE_TAG, STAGES_TAG, TRIAL_TAG
from rl_core.store.stages import Stages
from rl_core.system.machine import home
from tasks.runtime.host import fetch_project, prepare_host
from tasks.runtime.interruption import sharing_time_limit
from tasks.runtime.messages import say, warn
from tasks.runtime.pools import await_rehearsal
from tasks.tracking.parent_run import naming_override


def requested_stages(recipe: str | None, overrides: Sequence[str], resume: str | None) -> Stages | None:
    """Returns the stages that this flow run is to train, or None for a single run."""
    fetch_project()
    return find_stages(recipe, overrides, resume, flow_run.id)


def train_stages(record: Stages, train: Flow[..., str], *, rehearse: bool = False) -> str:
    """Returns the folder of the last stage's run."""
    with sharing_time_limit(), _in_project(record):
        stages = load_stages(record.recipe, record.overrides)
        if rehearse and not record.runs():
            for stage in stand_ins(stages).values():
                await_rehearsal(stage.source, stage.overrides)
        prepare_host()
        _check_later_stages(stages, record.runs())
        with _locked(record):
            return _train_in_turn(record, stages, train)


def _train_in_turn(record: Stages, stages: Sequence[Stage], train: Flow[..., str]) -> str:
    begun = record.runs()
    record.save()
    runs: dict[str, str] = {}
    for number, stage in enumerate(stages, start=1):
        say(f"Stage {number} of {len(stages)}: {stage.name}")
        parameters = _parameters(record, stage, runs, is_last=number == len(stages))
        run = begun.get(stage.name)
        if run and run.status == "finished":
            _skip(run, parameters)
            runs[stage.name] = str(run.path)
        else:
            resume = str(run.path) if run else None
            runs[stage.name] = _train(train, stage, parameters | {"resume": resume}, is_first=number == 1)
    record.model_copy(update={"finished": True}).save()
    return runs[stages[-1].name]


@contextmanager
def _in_project(record: Stages) -> Iterator[None]:
    """Lets stages that were started in one folder be resumed from another."""
    with patch.dict(os.environ, {"WINNOW_PROJECT": os.environ.get("WINNOW_PROJECT") or str(record.project)}):
        yield


@contextmanager
def _locked(record: Stages) -> Iterator[None]:
    with ExitStack() as stack:
        try:
            stack.enter_context(FileLock(record.folder / "lock", timeout=0))
        except Timeout:
            raise BadInput(f"The stages {record.id} are still going.") from None
        yield


def _check_later_stages(stages: Sequence[Stage], begun: dict[str, RunFolder]) -> None:
    """Finds a mistake in a later stage before the earlier ones have spent their hours."""
    for stage in list(stand_ins(stages).values())[1:]:
        if stage.name not in begun:
            try:
                recipe = with_models_of_runs(stage.recipe, begun.get(stages[0].name))
                with closing(EventLoop()) as loop:
                    preflight(recipe, loop, home() / "logs", servers=False)
            except BadInput as error:
                raise BadInput(f"The stage {stage.name}: {error}") from None


def _parameters(record: Stages, stage: Stage, runs: dict[str, str], *, is_last: bool) -> dict[str, Any]:
    mlflow = stage.recipe.logger.mlflow
    tags = {STAGES_TAG: record.id, STAGE_TAG: stage.name}
    if TRIAL_TAG in mlflow.tags and not is_last:  # A nightly looks for one run, which must be the result.
        tags[TRIAL_TAG] = ""
    name = f"{mlflow.run_name or recipe_label(record.recipe)}#{stage.name}"
    return {"recipe": stage.source, "overrides": [*stage.overrides_after(runs), naming_override(name, tags)]}


def _skip(run: RunFolder, parameters: dict[str, Any]) -> None:
    say(f"It has already finished, as {run.path.name}.")
    if changes := changed_settings(recipe_for(parameters["recipe"], parameters["overrides"], run), run):
        warn(f"It is not trained again, although it now has another {', '.join(changes)}.")


def _train(train: Flow[..., str], stage: Stage, parameters: dict[str, Any], *, is_first: bool) -> str:
    try:
        with as_new_subflow(train, f"stage {stage.name}") as subflow:
            return str(subflow(**parameters))
    except (BadInput, RunFailed) as error:
        advice = "" if is_first else " Resume any stage's run to go on from this stage."
        kind = BadInput if isinstance(error, BadInput) else RunFailed
        raise kind(f"The stage {stage.name}: {error}{advice}") from error
