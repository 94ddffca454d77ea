"""Records an A/B experiment in MLflow and Prefect."""

from prefect import task
from prefect.artifacts import create_markdown_artifact

from rl_core.config.operation.logger import Mlflow
from rl_core.experiments.ab.verdict import TRIAL_HEADER, in_words, trial_rows
from rl_core.reports.formatting import markdown
from rl_core.store.experiment import Experiment
from rl_core.system.files import write_text
from tasks.runtime.messages import warn
from tasks.runtime.options import RUN_ONCE
from tasks.tracking.parent_run import finish_parent, start_parent


def open_parent(experiment: Experiment, settings: Mlflow) -> None:
    """Starts the experiment's parent run in MLflow unless it has one, and saves the experiment."""
    experiment.mlflow = experiment.mlflow or start_parent(f"A/B of {experiment.key}", settings)
    experiment.save()


@task(**RUN_ONCE)
def publish_verdict(experiment: Experiment, settings: Mlflow) -> None:
    """Writes the experiment's report, and publishes its verdict in Prefect and MLflow."""
    from rl_core.reports.report import experiment_report  # loads matplotlib

    result = experiment.result
    report = experiment.folder / "report.html"
    assert result
    write_text(report, experiment_report(experiment))
    open_parent(experiment, settings)
    for warning in result.warnings:
        warn(warning)
    summary = markdown([*in_words(experiment), *result.warnings], TRIAL_HEADER, trial_rows(experiment))
    create_markdown_artifact(summary, description="The verdict")
    low, high = result.interval or (None, None)
    metrics = {
        "difference": result.difference,
        "interval_low": low,
        "interval_high": high,
        "pairs": result.pairs,
        "seeds_needed": result.seeds_needed,
    }
    for arm, count in result.collapses.items():
        metrics[f"collapses_{arm}"] = count
    finish_parent(
        experiment.mlflow,
        settings,
        failed=any(trial.error for trial in experiment.trials),
        tags={"winnow.verdict": result.verdict, "winnow.experiment": experiment.id, "mlflow.note.content": summary},
        metrics={f"ab/{name}": value for name, value in metrics.items() if value is not None},
        files=[report],
    )
