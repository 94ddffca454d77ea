"""The arguments that several commands share."""

from collections import Counter
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from rl_core.errors import BadInput

RECIPE_HELP = "A YAML file, or a bundled name such as demo or smoke."


def _concealed(overrides: list[str] | None) -> list[str] | None:
    from rl_core.config.references import conceal  # It loads the recipe's schema.

    return overrides and conceal(overrides)


class SingleUseOptions(TyperCommand):
    """A command that refuses an option which is given twice and can hold only one value."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        _, _, given = self.make_parser(ctx).parse_args(args=list(args))
        for option, count in Counter(given).items():
            if count > 1 and not (option.multiple or getattr(option, "is_flag", False)):
                raise BadInput(f"{option.opts[0]} is given {count} times, and takes one value.")
        return super().parse_args(ctx, args)


Recipe = Annotated[str, typer.Argument(metavar="RECIPE", help=RECIPE_HELP)]
Overrides = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="[OVERRIDE]...", help="Settings that override the recipe's, each as a.b=value.", callback=_concealed
    ),
]
Run = Annotated[
    str, typer.Argument(metavar="RUN", help="A run's id, a prefix of it, its folder, its MLflow id or `latest`.")
]
Json = Annotated[bool, typer.Option("--json", help="Print the result as one JSON object on standard output.")]


def step_option(meaning: str) -> Any:
    return typer.Option(metavar="N|best", help=meaning)
