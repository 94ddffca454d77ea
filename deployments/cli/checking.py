"""The command `winnow check`."""

from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.console import RenderableType

from deployments.cli.arguments import RECIPE_HELP, Json, Overrides
from deployments.cli.output import show, table
from rl_core.errors import BadInput
from rl_core.reports.formatting import shortened

if TYPE_CHECKING:
    from rl_core.config.recipe import Recipe
    from rl_core.data.stored.marked import FirstRow
    from rl_core.run.memory.fit import Fit
    from rl_core.run.preflight import Preflight

_MAX_PROMPT_CHARACTERS = 600


@dataclass(frozen=True)
class _Checked:
    result: dict[str, Any]
    lines: list[RenderableType]
    fits: bool


def check(
    recipe: Annotated[str, typer.Argument(metavar="RECIPE", help=f"{RECIPE_HELP} It may be a nightly suite's file.")],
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
    from rl_core.experiments.nightly.suite import is_suite
    from rl_core.run.cards import card_gib

    if gpu and offline:
        raise BadInput("--gpu needs the model's config, so it cannot be combined with --offline.")
    if gpu:
        card_gib(gpu)  # An unknown card is refused before the data is prepared.
    check_one = _check_suite if is_suite(recipe) else _check_stages
    checked = check_one(recipe, overrides or [], offline, gpu)
    show(as_json, checked.result, checked.lines)
    raise typer.Exit(0 if checked.fits else 1)


def run_preflight(recipe: "Recipe", **options: bool) -> "Preflight":
    """Runs the preflight, and stops the environments again."""
    from rl_core.cluster.event_loop import EventLoop
    from rl_core.run.preflight import preflight
    from rl_core.system.machine import home

    with closing(EventLoop()) as loop:
        return preflight(recipe, loop, home() / "logs", **options)


def _check_suite(suite: str, overrides: Sequence[str], offline: bool, gpu: str | None) -> _Checked:
    from rl_core.experiments.nightly.metric_names import check_metric_names
    from rl_core.experiments.nightly.suite import load_suite

    entries = load_suite(suite, overrides)
    check_metric_names(entries)
    recipes = {}
    lines: list[RenderableType] = []
    for entry in entries:
        try:
            recipes[entry.label] = _check_stages(entry.recipe, entry.overrides, offline, gpu)
        except BadInput as error:
            raise BadInput(f"The recipe {entry.label}: {error}") from None
        lines += [f"\nRecipe {entry.label}", *recipes[entry.label].lines]
    results = {label: checked.result for label, checked in recipes.items()}
    return _Checked({"recipes": results}, lines, all(checked.fits for checked in recipes.values()))


def _check_stages(recipe: str, overrides: Sequence[str], offline: bool, gpu: str | None) -> _Checked:
    """Checks each of a recipe's stages, or its only run."""
    from rl_core.config.stages import has_stages, load_stages, stand_ins

    if not has_stages(recipe):
        return _check_recipe(recipe, overrides, offline, gpu)
    stages = {}
    lines: list[RenderableType] = []
    for name, stage in stand_ins(load_stages(recipe, overrides)).items():
        try:
            stages[name] = _check_recipe(stage.source, stage.overrides, offline, gpu)
        except BadInput as error:
            raise BadInput(f"The stage {name}: {error}") from None
        lines += [f"\nStage {name}", *stages[name].lines]
    results = {name: checked.result for name, checked in stages.items()}
    return _Checked({"stages": results}, lines, all(checked.fits for checked in stages.values()))


def _check_recipe(recipe: str, overrides: Sequence[str], offline: bool, gpu: str | None) -> _Checked:
    from deployments.cli.display import quiet
    from rl_core.config.loading import load_recipe
    from rl_core.data.stored.marked import first_rows_of
    from rl_core.run.lineage.models import with_models_of_runs
    from tasks.tracking.extras import missing_extras
    from tasks.tracking.mlflow_client import tracking_warnings

    settings = load_recipe(recipe, overrides)
    # NCCL is refused on a machine without GPUs. With --gpu, the estimate checks it on the recipe's own cluster instead.
    here = load_recipe(recipe, [*overrides, "policy.generation.weight_transport=folder"]) if gpu else settings
    with quiet():
        if not offline:
            settings = with_models_of_runs(settings)
            here = with_models_of_runs(here)
        checked = run_preflight(here, model=not offline, servers=not offline, needs_weights=not gpu)
        plan = checked.plan
        checked.warnings.extend(missing_extras(settings.logger))
        if not offline:
            checked.warnings.extend(tracking_warnings(settings.logger.mlflow))
        fit = None
        if gpu and plan:
            from rl_core.run.memory.fit import check_fit

            fit = check_fit(settings, plan.model, gpu)
    first_rows = list(first_rows_of(checked.datasets, plan.chat)) if plan else []
    result = {
        "datasets": checked.datasets.reports,
        "gates": checked.gates,
        "warnings": checked.warnings,
        "examples": checked.reward_probes,
        "first_rows": first_rows,
        "agents": checked.agent_probes,
        "steps": checked.prompts.total_steps,
        "context": plan.model.context if plan else None,
        "layout": plan.layout if plan else None,
        "estimate": plan.estimate if plan else None,
        "fit": fit,
    }
    return _Checked(result, list(_describe_preflight(checked, first_rows, fit)), fits=fit is None or fit.fits)


def _describe_preflight(
    checked: "Preflight", first_rows: Sequence["FirstRow"], fit: "Fit | None"
) -> Iterator[RenderableType]:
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
    for row in first_rows:
        yield from _describe_first_row(row)
    for agent in checked.agent_probes:
        counts = f"calls: {agent.calls}, contexts: {agent.contexts}"
        yield f"\nThe agent of env.{agent.environment} ran on {agent.prompt_id} with made-up replies ({counts})."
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
        for frozen in plan.model.frozen:
            parameters = frozen.model.family.count_parameters(frozen.model.config)
            yield f"The {frozen.role}, {frozen.policy.model_name}, has {parameters / 1e6:,.1f}M parameters."
        yield f"A sample may have {plan.model.context:,} tokens, prompt included."
        yield f"Trainer ranks: {layout.ranks}. Generator: {layout.backend}{servers}."
        yield (
            f"Estimated: {estimate.trainer_gib_per_gpu:.1f} GiB of memory a rank, "
            f"and {estimate.disk_gib:.1f} GiB of disk."
        )
        if layout.backend != "none":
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


def _describe_first_row(row: "FirstRow") -> Iterator[RenderableType]:
    reply = f", with its {row.reply} reply," if row.reply else ""
    yield f"\nThe first row of {row.name} ({row.split}){reply} trains the {row.trained_tokens:,} tokens in ⟦ ⟧:"
    for number, context in enumerate(row.contexts):
        if number:
            yield "The chat template rewrites the history here, so the next turn has a context of its own:"
        pieces = [(shortened(piece.text, _MAX_PROMPT_CHARACTERS), piece.trained) for piece in context]
        text = "".join(f"⟦{text}⟧" if trained else text for text, trained in pieces)
        yield "\n".join(f"  | {line}" for line in text.splitlines())


def _describe_fit(fit: "Fit") -> Iterator[RenderableType]:
    places = {
        "a trainer's GPU": fit.training_gib,
        "a vLLM GPU": fit.generation_gib,
        "within vLLM's share": fit.vllm_gib,
        "a GPU in a sync": fit.sync_gib,
        "the host": fit.host_gib,
    }
    for place, parts in places.items():
        if parts:
            rows = [(part.replace("_", " "), round(gib, 1)) for part, gib in parts.items() if gib]
            yield table([place, "GiB"], [*rows, ("total", round(sum(parts.values()), 1))])
    yield f"The budget has {fit.budget}. The weight transport is {fit.weight_transport}."
    verdict = "fits" if fit.fits else "does not fit"
    yield f"By this estimate, the recipe {verdict} {fit.card}, which has {fit.card_gib} GiB."
    yield from fit.problems
    if fit.advice:
        yield fit.advice
