"""`winnow ab` and `nightly`."""

import shutil
from pathlib import Path
from typing import Annotated

import typer

from deployments.cli.arguments import Json, Overrides, Recipe
from deployments.cli.output import show, table
from deployments.cli.training import warm_up
from deployments.process import tune_allocator
from rl_core.errors import BadInput


def ab(
    recipe: Recipe,
    vary: Annotated[str, typer.Option(metavar="KEY=A,B", help="The setting, and its value in each arm.")],
    overrides: Overrides = None,
    seeds: Annotated[int, typer.Option(help="How many, counted up from grpo.seed.")] = 3,
    metric: Annotated[
        str | None, typer.Option(help="Without it, validation/accuracy if there is one, else train/reward.")
    ] = None,
    lower_is_better: Annotated[bool, typer.Option("--lower-is-better", help="Of that metric.")] = False,
    collapse: Annotated[
        float, typer.Option(help="The fall of train/reward from a run's own best that counts as a collapse.")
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

    plan = plan_experiment(recipe, overrides or [], vary, seeds, metric, not lower_is_better, collapse)
    with running_flows(meanwhile=lambda: warm_up(*(load_recipe(recipe, arm) for arm in plan.arms))):
        from flows import ab as flow

        try:
            experiment = flow.ab(recipe, vary, seeds, overrides, metric, not lower_is_better, collapse)
        except flow.TrialsFailed as failure:
            experiment = failure.experiment
    from rl_core.experiments.ab.verdict import TRIAL_HEADER, in_words, trial_rows

    assert experiment.result
    report = experiment.folder / "report.html"
    result = experiment.result.model_dump() | experiment.model_dump(exclude={"result", "format_version", "plan_hash"})
    lines = [*in_words(experiment), f"Report: {report}"]
    show(as_json, result | {"report": report}, [table(TRIAL_HEADER, trial_rows(experiment)), *lines])
    raise typer.Exit(any(trial.error for trial in experiment.trials))


def nightly(
    suite: Annotated[str, typer.Argument(metavar="SUITE", help="A YAML file, or a bundled name: smoke or gpu.")],
    overrides: Overrides = None,
    junit: Annotated[Path | None, typer.Option(metavar="FILE", help="Also write the JUnit file here.")] = None,
    as_json: Json = False,
) -> None:
    """Run a regression suite, here.

    Example: winnow nightly smoke --junit results.xml
    """
    tune_allocator()
    from deployments.cli.display import running_flows
    from rl_core.experiments.nightly.suite import load_suite

    load_suite(suite, overrides or [])
    if junit and (junit.is_dir() or not junit.parent.is_dir()):
        raise BadInput(f"--junit: {junit} is not a file in a folder that exists.")
    with running_flows(meanwhile=warm_up):
        from flows import nightly as flow

        try:
            night = flow.nightly(suite, overrides)
        except flow.NightFailed as failure:
            night = failure.night
    written = night.folder / "junit.xml"
    written = Path(shutil.copyfile(written, junit)) if junit else written
    result = {"passed": night.passed, "checks": night.checks, "runs": night.runs, "junit": written}
    show(as_json, result, [table(night.HEADER, night.rows()), night.summary(), f"JUnit: {written}"])
    raise typer.Exit(not night.passed)
