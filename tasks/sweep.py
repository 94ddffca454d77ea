"""Records how a sweep's runs have ended, and publishes the result."""

import json
from collections import defaultdict

from prefect import task
from prefect.artifacts import create_markdown_artifact

from rl_core.analysis.compare import inputs_of
from rl_core.config.operation.logger import Mlflow
from rl_core.experiments.ab.verdict import final_score
from rl_core.experiments.sweep import sweep_table
from rl_core.reports.formatting import markdown
from rl_core.store.folder import RunFolder
from rl_core.store.sweep import Sweep, SweepRun
from rl_core.system.files import write_text
from tasks.runtime.messages import say, warn
from tasks.runtime.options import RUN_ONCE
from tasks.tracking.parent_run import finish_parent

_INPUT_KEYS = ("data", "env", "grpo.gates", "sft.gates", "dpo.gates")


def record(sweep: Sweep, run: SweepRun, folder: RunFolder | None, error: str | None) -> None:
    run.run_dir = folder.path if folder else None
    run.score, run.error = final_score(folder.journal.series(), sweep.metric) if folder and not error else (None, error)
    sweep.save()
    if run.error:
        warn(f"{run.name} failed. {run.error}")
    else:
        say(f"{run.name} has finished, with {sweep.metric} at {run.score:.4g}.")


def _inputs_have_changed(sweep: Sweep) -> bool:
    """Compares the runs that agree in every varied setting that may name a file."""
    inputs = defaultdict(set)
    for run in sweep.runs:
        if run.run_dir and run.score is not None:
            named = tuple(value for key, value in run.settings.items() if key.startswith(_INPUT_KEYS))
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
