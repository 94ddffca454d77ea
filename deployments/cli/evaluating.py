"""The command `winnow eval`."""

from typing import Annotated

import typer

from deployments.cli.arguments import Json, Overrides, Recipe, step_option
from deployments.cli.output import show, table
from deployments.process import import_for_good, tune_allocator
from rl_core.errors import BadInput


def evaluate(
    recipe: Recipe,
    overrides: Overrides = None,
    model: Annotated[
        list[str] | None,
        typer.Option(
            metavar="RUN_OR_MODEL",
            help="A run, a hub name or a folder. Two are compared. The default is the recipe's own.",
        ),
    ] = None,
    samples: Annotated[int | None, typer.Option(metavar="K", help="The number of samples for each prompt.")] = None,
    step: Annotated[
        list[str] | None, step_option("Take this checkpoint of a run. Of two, each goes with the --model in its place.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Measure accuracy and pass@k on a recipe's validation prompts, without a trainer.

    Example: winnow eval smoke --model latest --samples 8
    """
    tune_allocator()
    from deployments.cli.display import running_flows
    from rl_core.reports.evaluation import accuracy_table, evaluation_lines
    from rl_core.run.evaluation import evaluation_recipe

    models: list[str | None] = [*model] if model else [None]
    steps = step or []
    for option, values in (("--model", models), ("--step", steps)):
        if len(values) > 2:
            raise BadInput(f"{option} can be given once or twice, not {len(values)} times.")
    if len(steps) > len(models):  # Two steps of one run are compared.
        models *= 2
    evaluation_recipe(recipe, overrides or [], samples)  # refuses a bad recipe before Prefect starts
    with running_flows(meanwhile=lambda: import_for_good("flows.evaluation", "rl_core.run.generator")):
        from flows import evaluation as flow

        second_model = models[1] if len(models) == 2 else None
        first_step, second_step, *_ = *steps, None, None
        evaluation = flow.evaluate(recipe, models[0], second_model, samples, first_step, overrides, second_step)
    result = evaluation.models[0].model_dump() | evaluation.model_dump(exclude={"format_version"})
    show(as_json, result, [table(*accuracy_table(evaluation)), *evaluation_lines(evaluation)])
