"""The arguments that several commands share."""

from typing import Annotated, Any

import typer

RECIPE_HELP = "A YAML file, or a bundled name such as demo or smoke."

Recipe = Annotated[str, typer.Argument(metavar="RECIPE", help=RECIPE_HELP)]
Overrides = Annotated[
    list[str] | None,
    typer.Argument(metavar="[OVERRIDE]...", help="Settings that override the recipe's, each as a.b=value."),
]
Run = Annotated[
    str, typer.Argument(metavar="RUN", help="A run's id, a prefix of it, its folder, its MLflow id or `latest`.")
]
Json = Annotated[bool, typer.Option("--json", help="Print the result as one JSON object on standard output.")]


def step_option(meaning: str) -> Any:
    return typer.Option(metavar="N|best", help=meaning)
