"""Keeps track of a sweep's runs, submits them to a work pool, and publishes the result."""

import json
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any
from uuid import UUID

import httpx
from prefect import get_client, task
from prefect.artifacts import create_markdown_artifact
from prefect.client.schemas.objects import State
from prefect.exceptions import ObjectNotFound

from rl_core.analysis.compare import inputs_of
from rl_core.config.recipe import Mlflow
from rl_core.config.secrets import scrub
from rl_core.experiments.ab.verdict import final_score
from rl_core.experiments.sweep import sweep_table
from rl_core.reports.formatting import markdown
from rl_core.store.folder import RunFolder
from rl_core.store.sweep import Sweep, SweepRun
from rl_core.system.files import write_text
from tasks.experiment import TRIAL_TAG, tagged_run
from tasks.runtime.messages import say, warn
from tasks.runtime.options import RUN_ONCE
from tasks.runtime.pools import cancel_flow_run, submit_run
from tasks.tracking.parent_run import finish_parent, naming_override, nesting_tag

_POLL_SECONDS = 2


def run_tags(sweep: Sweep, run: SweepRun) -> dict[str, str]:
    """Returns the MLflow tags that identify one of a sweep's runs and nest it under the sweep's."""
    return {TRIAL_TAG: f"{sweep.id}/{sweep.runs.index(run)}"} | nesting_tag(sweep.mlflow)


def folder_of(sweep: Sweep, run: SweepRun) -> RunFolder | None:
    return tagged_run(run_tags(sweep, run)[TRIAL_TAG])


def record_if_finished(sweep: Sweep, run: SweepRun) -> bool:
    """Takes the score of a run that has already finished, and tells whether it has."""
    folder = folder_of(sweep, run)
    if folder is None or folder.status != "finished":
        return False
    record(sweep, run, folder, error=None)
    return True


def record(sweep: Sweep, run: SweepRun, folder: RunFolder | None, error: str | None) -> None:
    run.run_dir = folder.path if folder else None
    run.score, run.error = final_score(folder.journal.series(), sweep.metric) if folder and not error else (None, error)
    sweep.save()
    if run.error:
        warn(f"{run.name} failed. {run.error}")
    else:
        say(f"{run.name} has finished, with {sweep.metric} at {run.score:.4g}.")


def run_side_by_side(
    sweep: Sweep, recipe: str, overrides: Sequence[str], deployment: str, job_variables: Mapping[str, Any] | None
) -> None:
    """Submits each unfinished run to a deployment of the training flow, and waits for all of them.

    A run that an earlier attempt submitted is waited for, and submitted again only if it ends without finishing.
    """
    waiting = list(sweep.runs)
    submitted: set[str | None] = set()
    try:
        while waiting:
            for run in list(waiting):
                with suppress(httpx.TransportError):  # The runs go on while Prefect cannot be reached.
                    state = _state_of(run)
                    if state and not state.is_final():
                        continue
                    if record_if_finished(sweep, run):
                        waiting.remove(run)
                    elif run.flow_run_id in submitted:
                        cause = scrub(f"Its flow run is {state.name}. {state.message}") if state else "It was deleted."
                        record(sweep, run, folder_of(sweep, run), cause)
                        waiting.remove(run)
                    else:
                        _submit(sweep, run, recipe, overrides, deployment, job_variables)
                        submitted.add(run.flow_run_id)
            time.sleep(_POLL_SECONDS if waiting else 0)
    finally:
        for run in waiting:
            if run.flow_run_id:
                cancel_flow_run(UUID(run.flow_run_id))


def _state_of(run: SweepRun) -> State[Any] | None:
    with suppress(ObjectNotFound), get_client(sync_client=True) as client:
        return client.read_flow_run(UUID(run.flow_run_id)).state if run.flow_run_id else None
    return None


def _submit(
    sweep: Sweep,
    run: SweepRun,
    recipe: str,
    overrides: Sequence[str],
    deployment: str,
    job_variables: Mapping[str, Any] | None,
) -> None:
    earlier = folder_of(sweep, run)
    parameters = {
        "recipe": recipe,
        "overrides": [*overrides, *run.overrides, naming_override(run.name, run_tags(sweep, run))],
        "resume": str(earlier.path) if earlier else None,
    }
    run.flow_run_id = str(submit_run(deployment, parameters, job_variables, flow_run_name=run.name))
    sweep.save()


def _inputs_have_changed(sweep: Sweep) -> bool:
    """Compares the runs that agree in every varied setting that may name a file."""
    inputs = defaultdict(set)
    for run in sweep.runs:
        if run.run_dir and run.score is not None:
            named = tuple(value for key, value in run.settings.items() if key.startswith(("data", "env", "grpo.gates")))
            inputs[named].add(frozenset(inputs_of(RunFolder(run.run_dir)).values()))
    return any(len(found) > 1 for found in inputs.values())


@task(**RUN_ONCE)
def publish_sweep(sweep: Sweep, settings: Mlflow) -> None:
    """Publishes the table of results in Prefect and MLflow."""
    if _inputs_have_changed(sweep):
        warn("The data or the code changed between this sweep's runs, so their scores may not be comparable.")
    header, rows = sweep_table(sweep)
    table = sweep.folder / "results.json"
    write_text(table, json.dumps({"columns": header, "data": rows}))
    summary = markdown([f"Sweep {sweep.id}"], header, rows)
    create_markdown_artifact(summary, description="The sweep's results")
    failed = sum(run.score is None for run in sweep.runs)
    finish_parent(
        sweep.mlflow,
        settings,
        failed=failed > 0,
        tags={"winnow.sweep": sweep.id, "mlflow.note.content": summary},
        metrics={"sweep/runs": len(sweep.runs), "sweep/failed": failed},
        files=[table],
    )
