"""The commands `winnow ab`, `winnow sweep` and `winnow nightly`."""

import shutil
from pathlib import Path
from typing import Annotated

import typer

from deployments.cli.arguments import Json, Overrides, Recipe
from deployments.cli.output import show, table
from deployments.cli.training import warm_up
from deployments.process import tune_allocator
from rl_core.errors import BadInput

Seeds = Annotated[int, typer.Option(help="The number of seeds, counted up from the recipe's.")]
Metric = Annotated[
    str | None,
    typer.Option(help="The metric to compare. The default is validation/accuracy, or train/reward without validation."),
]
LowerIsBetter = Annotated[bool, typer.Option("--lower-is-better", help="Treat a lower value of --metric as better.")]


def ab(
    recipe: Recipe,
    vary: Annotated[str, typer.Option(metavar="KEY=A,B", help="The setting to vary, and its value in each arm.")],
    overrides: Overrides = None,
    seeds: Seeds = 3,
    metric: Metric = None,
    lower_is_better: LowerIsBetter = False,
    collapse: Annotated[
        float,
        typer.Option(
            help="A run has collapsed if its train/reward falls this far below its own best, and beyond its noise."
        ),
    ] = 0.2,
    as_json: Json = False,
) -> None:
    """Train with two values of one setting and the same seeds, and say whether it matters.

    Run the same command again to continue an interrupted experiment.

    Example: winnow ab smoke --vary grpo.overlong_filtering=false,true --seeds 3
    """
    tune_allocator()
    from deployments.cli.display import running_flows
    from rl_core.config.loading import load_recipe
    from rl_core.experiments.ab.plan import plan_experiment

    higher_is_better = not lower_is_better
    plan = plan_experiment(recipe, overrides or [], vary, seeds, metric, higher_is_better, collapse)
    with running_flows(meanwhile=lambda: warm_up(*(load_recipe(recipe, arm) for arm in plan.arms))):
        from flows import ab as flow

        try:
            experiment = flow.ab(recipe, vary, seeds, overrides, metric, higher_is_better, collapse)
        except flow.TrialsFailed as failure:
            experiment = failure.experiment
    from rl_core.experiments.ab.verdict import TRIAL_HEADER, in_words, trial_rows

    assert experiment.result
    report = experiment.folder / "report.html"
    result = experiment.result.model_dump()
    result |= experiment.model_dump(exclude={"result", "format_version", "plan_hash"})
    lines = [*in_words(experiment), f"Report: {report}"]
    show(as_json, result | {"report": report}, [table(TRIAL_HEADER, trial_rows(experiment)), *lines])
    raise typer.Exit(any(trial.error for trial in experiment.trials))


def sweep(
    recipe: Recipe,
    vary: Annotated[list[str], typer.Option(metavar="KEY=A,B", help="A setting and its values. Give one or several.")],
    overrides: Overrides = None,
    seeds: Seeds = 3,
    metric: Metric = None,
    lower_is_better: LowerIsBetter = False,
    as_json: Json = False,
) -> None:
    """Train every combination of some settings with the same seeds, and tabulate the results.

    Run the same command again to continue a sweep that was stopped, or to repeat its failed runs.

    Example: winnow sweep smoke --vary policy.megatron_cfg.optimizer.lr=1e-4,5e-4 --seeds 2
    """
    tune_allocator()
    from deployments.cli.display import running_flows
    from rl_core.experiments.sweep import plan_sweep, sweep_rows, sweep_table

    plan = plan_sweep(recipe, overrides or [], vary, seeds, metric, not lower_is_better)
    with running_flows(meanwhile=lambda: warm_up(plan.recipes[0])):
        from flows import sweep as flow

        try:
            done = flow.sweep(recipe, vary, seeds, overrides, metric, not lower_is_better)
        except flow.SweepFailed as failure:
            done = failure.sweep
    result = {"rows": sweep_rows(done), **done.model_dump(include={"id", "metric", "runs", "mlflow"})}
    show(as_json, result, [table(*sweep_table(done)), f"Sweep: {done.folder}"])
    raise typer.Exit(not done.is_finished)


def nightly(
    suite: Annotated[
        str, typer.Argument(metavar="SUITE", help="A YAML file, or a bundled name: smoke, objectives, gpu or cluster.")
    ],
    overrides: Overrides = None,
    junit: Annotated[Path | None, typer.Option(metavar="FILE", help="Also write the JUnit file to this path.")] = None,
    as_json: Json = False,
) -> None:
    """Run a regression suite on this machine.

    Example: winnow nightly smoke --junit results.xml
    """
    tune_allocator()
    from deployments.cli.display import running_flows
    from rl_core.experiments.nightly.suite import load_suite

    load_suite(suite, overrides or [])  # refuses a bad suite before Prefect starts
    if junit and (junit.is_dir() or not junit.parent.is_dir()):
        raise BadInput(f"--junit: {junit} is not a file in a folder that exists.")
    with running_flows():
        from flows import nightly as flow

        try:
            suite_result = flow.nightly(suite, overrides)
        except flow.NightFailed as failure:
            suite_result = failure.night
    junit_path = suite_result.folder / "junit.xml"
    if junit:
        junit_path = Path(shutil.copyfile(junit_path, junit))
    result = {
        "passed": suite_result.passed,
        "checks": suite_result.checks,
        "runs": suite_result.runs,
        "changes": suite_result.changes,
        "junit": junit_path,
    }
    checks_table = table(suite_result.HEADER, suite_result.rows())
    show(as_json, result, [checks_table, suite_result.summary(), f"JUnit: {junit_path}"])
    raise typer.Exit(not suite_result.passed)
