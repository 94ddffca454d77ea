"""Records an A/B experiment in MLflow and Prefect."""

from prefect import task
from prefect.artifacts import create_markdown_artifact

from rl_core.config.recipe import Mlflow
from rl_core.experiments.ab.verdict import TRIAL_HEADER, in_words, trial_rows
from rl_core.reports.formatting import markdown
from rl_core.store.experiment import Experiment, Trial
from rl_core.store.folder import RunFolder, all_runs
from rl_core.system.files import write_text
from tasks.runtime.messages import warn
from tasks.runtime.options import RUN_ONCE
from tasks.tracking.parent_run import finish_parent, nesting_tag, start_parent

TRIAL_TAG = "winnow.trial"


def open_parent(experiment: Experiment, settings: Mlflow) -> None:
    """Starts the experiment's parent run in MLflow unless it has one, and saves the experiment."""
    experiment.mlflow = experiment.mlflow or start_parent(f"A/B of {experiment.key}", settings)
    experiment.save()


def trial_tags(experiment: Experiment, trial: Trial) -> dict[str, str]:
    """Returns the MLflow tags that identify a trial's run and nest it under the experiment's parent run."""
    tags = {TRIAL_TAG: f"{experiment.id}/{trial.arm}/{trial.seed}", "winnow.arm": trial.arm}
    return tags | nesting_tag(experiment.mlflow)


def earlier_run(experiment: Experiment, trial: Trial) -> RunFolder | None:
    """Returns the latest run that an interrupted experiment made for this trial, if any."""
    return tagged_run(trial_tags(experiment, trial)[TRIAL_TAG])


def tagged_run(trial_tag: str) -> RunFolder | None:
    """Returns the latest run with this value of `TRIAL_TAG`, which begins with an experiment's or a sweep's id."""
    # All ids have their time at the start, so older runs are skipped without being read.
    start_time = "-".join(trial_tag.split("-")[1:3])
    for run in reversed(all_runs()):
        if run.path.name < start_time:
            continue
        tags = run.settings["logger"]["mlflow"]["tags"]
        if tags.get(TRIAL_TAG) == trial_tag:
            return run
    return None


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
