"""The commands `winnow train` and `winnow export`."""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich.console import RenderableType

from deployments.cli.arguments import RECIPE_HELP, Json, Overrides, Run, step_option
from deployments.cli.checking import run_preflight
from deployments.cli.output import show, table
from deployments.process import import_for_good, tune_allocator

if TYPE_CHECKING:
    from rl_core.config import recipe as config
    from rl_core.store.folder import RunFolder


def train(
    recipe: Annotated[
        str | None, typer.Argument(metavar="RECIPE", help=f"{RECIPE_HELP} Optional with --resume.")
    ] = None,
    overrides: Overrides = None,
    resume: Annotated[
        str | None, typer.Option(metavar="RUN", help="Continue this run from its latest checkpoint.")
    ] = None,
    step: Annotated[str | None, step_option("Start a new run from this checkpoint of the resumed run.")] = None,
    as_json: Json = False,
) -> None:
    """Train a model on this machine.

    Example: winnow train demo grpo.overlong_filtering=true data.train.data_path=mine.csv
    """
    tune_allocator()
    from deployments.cli.display import running_flows
    from rl_core.config.references import conceal
    from rl_core.store.folder import RunFolder
    from rl_core.store.stages import stages_of

    changes = overrides or []
    if recipe and _is_override(recipe):  # with --resume, the first argument need not be a recipe
        changes[:0] = conceal([recipe])
        recipe = None
    resume_path, prepare = _check_request(recipe, changes, resume, step)
    with running_flows(meanwhile=prepare):
        from flows.grpo import grpo

        run = RunFolder(Path(grpo(recipe, changes, resume_path, step=step)))
    stages = stages_of(run)
    result = {
        "run_id": run.manifest.run_id,
        "run_dir": run.path,
        "mlflow": run.mlflow,
        "history": run.journal.history(),
        "stages": {name: each.path for name, each in stages.runs().items()} if stages else {},
    }
    show(as_json, result, _describe_finished_run(run))


def _check_request(
    recipe: str | None, changes: list[str], resume: str | None, step: str | None
) -> tuple[str | None, Callable[[], None]]:
    """Refuses a bad request. Returns the folder to resume, and what to do while Prefect starts."""
    from rl_core.cluster import slurm
    from rl_core.run.lineage.stages import find_stages
    from rl_core.run.pins import pinned_recipe
    from rl_core.run.resume import branch_step_of, plan_changes, recipe_for, requeued_run
    from rl_core.store.folder import find_run

    requeued = requeued_run(slurm.job_key(recipe, changes))  # By now, `latest` may be another job's run.
    resumed = requeued or (find_run(resume) if resume else None)
    resume_path = str(resumed.path) if resumed else None
    branching = not requeued and branch_step_of(resumed, step) is not None
    if not branching and find_stages(recipe, changes, resume_path):
        return resume_path, warm_up
    settings = recipe_for(recipe, changes, resumed, branching=branching, again=requeued is not None)
    if resumed:
        plan_changes(settings, resumed, branching=branching)
        settings = pinned_recipe(settings, resumed)
    return resume_path, partial(warm_up, settings, resuming=resumed is not None)


def _is_override(argument: str) -> bool:
    """Returns whether an argument has the form `a.b=value` or `~a.b`, and names no file."""
    sets_key = "=" in argument
    deletes_key = argument.startswith("~") and "/" not in argument
    return (sets_key or deletes_key) and not Path(argument).exists()


def warm_up(*recipes: "config.Recipe", resuming: bool = False) -> None:
    """Prepares the data, downloads the weights and imports the engines' code. This also finds bad input early."""
    from rl_core.run.lineage.models import with_models_of_runs

    for recipe in recipes:
        plan = run_preflight(with_models_of_runs(recipe), servers=False, resuming=resuming).plan
        assert plan
        plan.model.weights_folder()
    import_for_good("flows.grpo", "rl_core.run.starting")


def export(
    run: Run,
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="A new or empty folder.")],
    step: Annotated[str | None, step_option("Take this step's checkpoint instead of the last weights.")] = None,
    adapter: Annotated[bool, typer.Option("--adapter", help="Write LoRA's adapter alone, for peft or vLLM.")] = False,
    as_json: Json = False,
) -> None:
    """Write a run's weights as a Hugging Face model, with its tokenizer.

    Example: winnow export latest my-model
    """
    from deployments.cli.display import quiet
    from rl_core.analysis.best import resolve_step
    from rl_core.run.export import export_run
    from tasks.tracking.lookup import locate_run

    source = locate_run(run)
    target = folder.expanduser().resolve()
    with quiet():
        exported = export_run(source, target, None if step is None else resolve_step(source, step), adapter=adapter)
    show(as_json, {"path": target, "step": exported}, [f"The weights of step {exported} are in {target}."])


def _describe_finished_run(run: "RunFolder") -> Iterator[RenderableType]:
    from rl_core.analysis.audit.finding import stored_audit
    from rl_core.reports.findings import finding_lines
    from rl_core.reports.summary import GATE_HEADER, gate_rows, outcome_lines
    from rl_core.system.machine import program
    from tasks.tracking.mlflow_client import how_to_open

    series = run.journal.series()
    yield table(GATE_HEADER, gate_rows(series))
    yield from outcome_lines(series)
    audit = stored_audit(run)
    yield from finding_lines(audit) if audit else []
    yield f"Weights: {run.final}"
    if audit and audit.findings:
        yield f"Audit:   {program('winnow')} audit {run.manifest.run_id}"
    yield f"Samples: {program('winnow')} explain {run.manifest.run_id}"
    if run.mlflow:
        yield f"MLflow:  {how_to_open(run.mlflow)}"
