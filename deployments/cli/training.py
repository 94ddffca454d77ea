"""The commands `winnow train`, `winnow check` and `winnow export`."""

from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich.console import RenderableType

from deployments.cli.arguments import RECIPE_HELP, Json, Overrides, Recipe, Run, step_option
from deployments.cli.output import show, table
from deployments.process import import_for_good, tune_allocator
from rl_core.errors import BadInput
from rl_core.reports.formatting import shortened

if TYPE_CHECKING:
    from rl_core.config import recipe as config
    from rl_core.run.memory.fit import Fit
    from rl_core.run.preflight import Preflight
    from rl_core.store.folder import RunFolder

_MAX_PROMPT_CHARACTERS = 600


def train(
    recipe: Annotated[
        str | None, typer.Argument(metavar="RECIPE", help=f"{RECIPE_HELP} Optional with --resume.")
    ] = None,
    overrides: Overrides = None,
    resume: Annotated[
        str | None, typer.Option(metavar="RUN", help="Continue this run from its latest checkpoint.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Train a model on this machine.

    Example: winnow train demo grpo.overlong_filtering=true data.train.data_path=mine.csv
    """
    tune_allocator()
    from deployments.cli.display import running_flows
    from rl_core.run.pins import pinned_recipe
    from rl_core.run.resume import plan_changes, recipe_for
    from rl_core.store.folder import RunFolder, find_run

    changes = overrides or []
    if recipe and _is_override(recipe):  # with --resume, the first argument need not be a recipe
        changes.insert(0, recipe)
        recipe = None
    resumed = find_run(resume) if resume else None
    settings = recipe_for(recipe, changes, resumed)
    if resumed:
        plan_changes(settings, resumed)
        settings = pinned_recipe(settings, resumed)
    with running_flows(meanwhile=lambda: warm_up(settings, resuming=resumed is not None)):
        from flows.grpo import grpo

        resume_path = str(resumed.path) if resumed else None
        run = RunFolder(Path(grpo(recipe, changes, resume_path)))
    result = {
        "run_id": run.manifest.run_id,
        "run_dir": run.path,
        "mlflow": run.mlflow,
        "history": run.journal.history(),
    }
    show(as_json, result, _describe_finished_run(run))


def _is_override(argument: str) -> bool:
    """Returns whether an argument has the form `a.b=value` or `~a.b`, and names no file."""
    sets_key = "=" in argument
    deletes_key = argument.startswith("~") and "/" not in argument
    return (sets_key or deletes_key) and not Path(argument).exists()


def warm_up(*recipes: "config.Recipe", resuming: bool = False) -> None:
    """Prepares the data, downloads the weights and imports the engines' code. This also finds bad input early."""
    for recipe in recipes:
        plan = _preflight(recipe, model=True, servers=False, resuming=resuming).plan
        assert plan
        plan.model.weights_folder()
    import_for_good("flows.grpo", "rl_core.run.engines")


def check(
    recipe: Recipe,
    overrides: Overrides = None,
    offline: Annotated[bool, typer.Option("--offline", help="Skip the checks that need a model or a server.")] = False,
    gpu: Annotated[
        str | None, typer.Option(metavar="CARD", help="Estimate whether the recipe fits this card, such as h100-80gb.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Check a recipe, its data, its rewards and its gates, without loading weights.

    With --gpu, the exit status is 1 if the recipe does not fit the card.

    Example: winnow check demo data.train.data_path=mine.csv
    """
    from deployments.cli.display import quiet
    from rl_core.config.loading import load_recipe
    from rl_core.run.cards import card_gib
    from tasks.tracking.mlflow_client import tracking_warnings

    settings = load_recipe(recipe, overrides or [])
    if gpu and offline:
        raise BadInput("--gpu needs the model's config, so it cannot be combined with --offline.")
    if gpu:
        card_gib(gpu)  # An unknown card is refused before the data is prepared.
    # NCCL is refused on a machine without GPUs. With --gpu, the estimate checks it on the recipe's own cluster instead.
    here = load_recipe(recipe, [*(overrides or []), "policy.generation.weight_transport=folder"]) if gpu else settings
    with quiet():
        checked = _preflight(here, model=not offline, servers=not offline)
        if not offline:
            checked.warnings.extend(tracking_warnings(settings.logger.mlflow))
        fit = None
        if gpu and checked.plan:
            from rl_core.run.memory.fit import check_fit

            fit = check_fit(settings, checked.plan.model, gpu)
    result = {"datasets": checked.datasets.reports, "gates": checked.gates, "warnings": checked.warnings}
    plan = checked.plan
    details = {
        "examples": checked.reward_probes,
        "steps": checked.prompts.total_steps,
        "layout": plan.layout if plan else None,
        "estimate": plan.estimate if plan else None,
        "fit": fit,
    }
    show(as_json, result | details, _describe_preflight(checked, fit))
    raise typer.Exit(1 if fit and not fit.fits else 0)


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
    from rl_core.run.export import export_run, merge_warnings
    from tasks.tracking.lookup import locate_run

    source = locate_run(run)
    target = folder.expanduser().resolve()
    with quiet():
        exported = export_run(source, target, None if step is None else resolve_step(source, step), adapter=adapter)
    warnings = [] if adapter else merge_warnings(source, exported)
    lines = [f"The weights of step {exported} are in {target}.", *(f"Warning: {warning}" for warning in warnings)]
    show(as_json, {"path": target, "step": exported, "warnings": warnings}, lines)


def _preflight(recipe: "config.Recipe", *, model: bool, servers: bool, resuming: bool = False) -> "Preflight":
    from rl_core.cluster.event_loop import EventLoop
    from rl_core.run.preflight import preflight
    from rl_core.system.machine import home

    with closing(EventLoop()) as loop:
        return preflight(recipe, loop, home() / "logs", model=model, servers=servers, resuming=resuming)


def _describe_preflight(checked: "Preflight", fit: "Fit | None") -> Iterator[RenderableType]:
    for report in checked.datasets.reports:
        yield report.summary()
    for example in checked.reward_probes:
        yield f"\nThe first prompt of {example.name} ({example.split}):"
        prompt = shortened(example.prompt, _MAX_PROMPT_CHARACTERS)
        yield "\n".join(f"  | {line}" for line in prompt.splitlines())
        references = " or ".join(map(repr, example.references)) or "none"
        yield f"Its reference: {shortened(references, _MAX_PROMPT_CHARACTERS)}"
        if example.reward is not None:
            yield f"That answer gets the reward {example.reward:g}."
    rows = [
        (gate.name, gate.key or "always on", gate.enabled, gate.threshold or None, gate.catches)
        for gate in checked.gates
    ]
    yield table(["gate", "key", "on", "threshold", "masks a planted sample"], rows)
    if plan := checked.plan:
        estimate = plan.estimate
        layout = plan.layout
        servers = f" on {len(layout.servers)} servers" if layout.servers else ""
        active = f", of which a token uses {estimate.active_parameters / 1e6:,.1f}M" if plan.model.experts else ""
        yield f"{estimate.parameters / 1e6:,.1f}M parameters in {plan.model.precision}{active}."
        yield f"Trainer ranks: {layout.ranks}. Generator: {layout.backend}{servers}."
        yield (
            f"Estimated: {estimate.trainer_gib_per_gpu:.1f} GiB of memory a rank, "
            f"and {estimate.disk_gib:.1f} GiB of disk."
        )
        yield (
            f"A weight sync moves {estimate.weight_sync_gib:,.1f} GiB, "
            f"in tensors of up to {estimate.largest_tensor_gib:.1f} GiB."
        )
    for warning in checked.warnings:
        yield f"Warning: {warning}"
    if fit:
        yield from _describe_fit(fit)
    if fit is None or fit.fits:
        yield f"The recipe is ready for {checked.prompts.total_steps:,} steps."


def _describe_fit(fit: "Fit") -> Iterator[RenderableType]:
    places = {
        "a trainer's GPU": fit.training_gib,
        "a vLLM GPU": fit.generation_gib,
        "within vLLM's share": fit.vllm_gib,
        "the host": fit.host_gib,
    }
    for place, parts in places.items():
        if parts:
            rows = [(part.replace("_", " "), round(gib, 1)) for part, gib in parts.items() if gib]
            yield table([place, "GiB"], [*rows, ("total", round(sum(parts.values()), 1))])
    verdict = "fits" if fit.fits else "does not fit"
    yield f"By this estimate, the recipe {verdict} {fit.card}, which has {fit.card_gib} GiB."
    yield from fit.problems
    if fit.advice:
        yield fit.advice


def _describe_finished_run(run: "RunFolder") -> Iterator[RenderableType]:
    from rl_core.reports.summary import GATE_HEADER, gate_rows, outcome_lines
    from rl_core.system.machine import program
    from tasks.tracking.mlflow_client import how_to_open

    series = run.journal.series()
    yield table(GATE_HEADER, gate_rows(series))
    yield from outcome_lines(series)
    yield f"Weights: {run.final}"
    yield f"Samples: {program('winnow')} explain {run.manifest.run_id}"
    if run.mlflow:
        yield f"MLflow:  {how_to_open(run.mlflow)}"
